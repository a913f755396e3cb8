"""Counts under linear constraints get a start and moves that keep them, against closed forms and enumeration."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_mean, assert_moments
from scipy import sparse, stats
from scipy.sparse.csgraph import connected_components

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.numerics.lattice import null_vectors


def margins(rows, columns):
    return np.vstack([np.kron(np.eye(rows), np.ones(columns)), np.kron(np.ones(rows), np.eye(columns))])


FIBRES = {
    "weights": (np.array([[2, 3, 5, 7]]), 6),
    "switches with weights": (np.array([[1, 1, 1, 2, 2, 3]]), 2),
    "differences": (np.array([[1, -1, 2, 0], [0, 1, 1, -1]]), 5),
    "a table of switches": (margins(3, 4), 2),
    "a table with no diagonal": (margins(3, 3)[:, ~np.eye(3, dtype=bool).ravel()], 4),
}


@pytest.mark.parametrize("case", FIBRES)
def test_the_directions_connect_all_solutions_within_a_box(case):
    matrix, values = FIBRES[case]
    size = matrix.shape[1]
    vectors, dimension = null_vectors(sparse.csr_array(matrix), np.ones(size))
    steps = np.array([[vector.get(k, 0) for k in range(size)] for vector in vectors])
    assert dimension == size - np.linalg.matrix_rank(matrix)
    assert not (matrix @ steps.T).any()
    points = np.array(list(itertools.product(range(values), repeat=size)))
    start, which = np.nonzero((((moved := points[:, None] + steps) >= 0) & (moved < values)).all(axis=-1))
    end = np.ravel_multi_index(moved[start, which].T, (values,) * size)
    edges = sparse.coo_array((np.ones(start.size), (start, end)), shape=(len(points),) * 2)
    assert connected_components(edges, directed=False)[0] == len(np.unique(points @ matrix.T, axis=0))


SPELLINGS = {
    "Delta": lambda x: bd.observe("y", dist.Delta(x[0] + x[1] + x[2]), 60),
    "a mean": lambda x: bd.observe("y", dist.Delta(x.mean()), 20.0),
    "a product": lambda x: bd.observe("y", dist.Delta(np.ones((1, 3)) @ x), [60]),
    "groups": lambda x: bd.observe("y", dist.Delta(jax.ops.segment_sum(x, np.array([0, 1, 0]), 2)), [40, 20]),
    "a gap": lambda x: bd.observe("y", dist.Delta(jnp.cumsum(x)), [0, 7, 60], where=np.arange(3) > 0),
    "where": lambda x: bd.factor("y", jnp.where(x.sum() == 60, 0, -jnp.inf)),
    "where not": lambda x: bd.factor("y", jnp.where(x.sum() != 60, -jnp.inf, 0.0)),
    "a penalty": lambda x: bd.factor("y", jnp.where(x.sum() - 60 == 0, 0.0, -1e10)),
    "a tolerance": lambda x: bd.factor("y", jnp.where(jnp.abs(x.sum() - 60.0) < 1e-6, 0, -jnp.inf)),
    "the ones trick": lambda x: bd.observe("y", dist.Bernoulli(1.0 * (x.sum() == 60)), 1),
    "a log": lambda x: bd.factor("y", jnp.log(jnp.all(x[:2] == 30 - x[1:]) & (x[0] > 1))),
}


@pytest.mark.parametrize("case", SPELLINGS)
def test_each_spelling_of_a_constraint_is_found(case):
    (step,) = bd.plan(bd.model(lambda: SPELLINGS[case](bd.sample("x", dist.Poisson(3.0), shape=3)))()).steps
    assert "keep the sums" in step.kernel


def test_an_equality_that_may_fail_is_no_constraint():
    @bd.model
    def either():
        x = bd.sample("x", dist.Poisson(3.0), shape=2)
        bd.factor("or", jnp.where((x.sum() == 4) | (x[0] > 2), 0, -jnp.inf))
        bd.factor("bonus", jnp.where(x.sum() == 5, 0, -2.0))

    assert "keep the sums" not in bd.plan(either()).steps[0].kernel


def assert_law(draws, law):
    assert_moments(draws, law.mean(), law.std())


def fitted(function):
    fit = bd.fit(bd.model(function)(), seed=0)
    assert fit.problems == []
    return fit


@pytest.mark.slow
def test_observed_sums_by_row_from_none_to_thousands():
    y = np.array([0, 1, 20, 9000])

    def rows():
        a, b = bd.sample("a", dist.Poisson(3.0), shape=4), bd.sample("b", dist.Poisson(9.0), shape=4)
        bd.observe("y", dist.Delta(a + b), y)

    fit = fitted(rows)
    assert (fit["a"].values + fit["b"].values == y).all()
    assert_law(fit["a"][..., 1:], stats.binom(y[1:], 0.25))


@pytest.mark.slow
def test_counts_that_the_constraints_settle_are_no_problem():
    def settled():
        a, b = bd.sample("a", dist.Poisson(3.0)), bd.sample("b", dist.Poisson(9.0))
        bd.observe("y", dist.Delta(jnp.stack([a + b, a - b])), [10, 4])
        bd.observe("none", dist.Delta(bd.sample("c", dist.Poisson(np.zeros(2))).sum()), 0)

    assert (fitted(settled)["a"] == 7).all()


@pytest.mark.slow
def test_a_multinomial_whose_total_has_a_rate_of_its_own():
    shares, seen = np.array([0.2, 0.3, 0.0, 0.5]), np.array([500, 600, 0, 900])

    def parts():
        total = bd.sample("total", dist.Poisson(bd.sample("rate", dist.Gamma(2.0, 0.001))))
        x = bd.sample("x", dist.Multinomial(total, shares, total_count_max=20_000))
        bd.observe("seen", dist.Binomial(x, 0.05), seen)

    fit = fitted(parts)
    assert (fit["x"].values.sum(-1) == fit["total"].values).all()
    assert_law(fit["rate"], stats.gamma(2002, scale=1 / 0.051))
    assert_law(fit["total"], stats.nbinom(2002, 0.051 / 1.001, loc=2000))


@pytest.mark.slow
def test_weights_differences_and_families_against_enumeration():
    def weighted():
        a, b = bd.sample("a", dist.NegativeBinomialProbs(3, 0.6)), bd.sample("b", dist.Binomial(9, 0.4))
        c, on = bd.sample("c", dist.Poisson(2.0)), bd.sample("on", dist.Bernoulli(0.3))
        bd.factor("y", jnp.where(2 * a + 3 * b - 5 * c + 7 * on == 11, 0, -jnp.inf))

    a, b, c, on = np.indices((80, 10, 30, 2))
    weights = stats.nbinom.pmf(a, 3, 0.4) * stats.binom.pmf(b, 9, 0.4) * stats.poisson.pmf(c, 2) * (0.7 - 0.4 * on)
    weights *= 2 * a + 3 * b - 5 * c + 7 * on == 11
    fit = fitted(weighted)
    for name, values in {"a": a, "b": b, "c": c, "on": on}.items():
        assert_mean(fit[name], np.average(values, weights=weights))


@pytest.mark.slow
def test_a_table_with_both_margins_is_hypergeometric():
    rows, columns = np.array([4, 900, 2100]), np.array([10, 494, 1000, 1500])

    def table():
        x = bd.sample("x", dist.Multinomial(rows, np.full(4, 0.25)))
        bd.observe("columns", dist.Delta(x.sum(0)), columns)

    assert_law(fitted(table)["x"], stats.hypergeom(rows.sum(), rows[:, None], columns))


@pytest.mark.slow
def test_large_counts_with_unknown_rates():
    def split():
        a = bd.sample("a", dist.Poisson(bd.sample("first", dist.Gamma(2.0, 0.001))))
        bd.observe("y", dist.Delta(a + bd.sample("b", dist.Poisson(bd.sample("second", dist.Gamma(3.0, 0.001))))), 5000)

    assert_law(fitted(split)["a"], stats.betabinom(5000, 2, 3))


@pytest.mark.slow
def test_rates_that_are_not_conjugate_follow_their_counts():
    def split():
        rate, logit = bd.sample("rate", dist.LogNormal(9.0, 0.5)), bd.sample("logit", dist.Logistic(0.0, 1.0))
        a, b = bd.sample("a", dist.Poisson(rate)), bd.sample("b", dist.Binomial(20_000, logits=logit))
        bd.observe("y", dist.Delta(a + b), 15_000)

    # b is uniform, so the rate has its prior, less the part where a would pass the sum.
    rates = np.arange(1.0, 17_000)
    weights = stats.lognorm.pdf(rates, 0.5, scale=np.exp(9)) * stats.poisson.cdf(15_000, rates)
    mean = np.average(rates, weights=weights)
    assert_moments(fitted(split)["rate"], mean, np.average((rates - mean) ** 2, weights=weights) ** 0.5)


@pytest.mark.slow
def test_a_tight_chain_of_counts_and_a_sum_with_a_small_error():
    seen = np.array([280, 300, 330])

    def loose():
        x = bd.sample("x", dist.Binomial(bd.sample("n", dist.Poisson(500.0), shape=seen.size), 0.999))
        bd.observe("seen", dist.Binomial(x, 0.5), seen)
        bd.observe("y", dist.Normal(bd.sample("a", dist.Poisson(3.0)) + bd.sample("b", dist.Poisson(9.0)), 0.01), 20)

    fit = fitted(loose)
    assert_law(fit["n"], stats.poisson(500 * (1 - 0.999 * 0.5), loc=seen))
    assert_law(fit["a"], stats.binom(20, 0.25))


@bd.model
def two_sources(y):
    a, b = bd.sample("a", dist.Poisson(3.0), shape=6), bd.sample("b", dist.Poisson(9.0), shape=6)
    bd.observe("y", dist.Delta(a + b), y)


@pytest.mark.slow
def test_an_observed_sum_is_simulated_and_predicted():
    assert_law(bd.simulate(two_sources(None), draws=2000, seed=0)["y"], stats.poisson(12))
    fit = bd.fit(model := two_sources(np.arange(10, 16)), seed=0, init={"a": 2})
    assert (bd.predict(model, fit, seed=0)["y"].values == np.arange(10, 16)).all()
    assert_law(bd.fit(two_sources(None), seed=0)["y"], stats.poisson(12))


@pytest.mark.slow
def test_the_evidence_of_observed_sums():
    found = bd.evidence(two_sources(y := np.arange(10, 40, 5)), seed=0)
    assert found.problems == ()
    assert abs(found.log - stats.poisson.logpmf(y, 12).sum()) < 4 * found.mcse < 0.1


def too_many():
    a, b = bd.sample("a", dist.Binomial(4, 0.5), shape=3), bd.sample("b", dist.Binomial(3, 0.5), shape=3)
    bd.observe("y", dist.Delta(a + b), [2, 8, 7])


def odd():
    bd.observe("y", dist.Delta(2 * bd.sample("a", dist.Poisson(4.0)) - 4 * bd.sample("b", dist.Poisson(3.0))), 7)


def fractional():
    bd.observe("y", dist.Delta(bd.sample("x", dist.Poisson(4.0), shape=(2, 2)).sum(1)), [3.0, 2.5])


def unequal_margins():
    x = bd.sample("x", dist.Poisson(5.0), shape=(2, 2))
    bd.observe("rows", dist.Delta(x.sum(1)), [3, 4])
    bd.observe("columns", dist.Delta(x.sum(0)), [3, 5])


def continuous():
    bd.observe("y", dist.Delta(bd.sample("a", dist.Normal()) + bd.sample("b", dist.Normal())), 1.0)


REFUSALS = {
    too_many: "'y' is impossible in row 1, .* support of 'a', 'b'",
    odd: "'y' is impossible, .* no whole numbers",
    fractional: "'y' is impossible in row 1",
    unequal_margins: "'(rows|columns)' is impossible .* together with '(rows|columns)'",
    continuous: "continuous 'a' meets with probability zero",
}


@pytest.mark.parametrize("function", REFUSALS)
def test_a_constraint_that_cannot_hold_is_refused(function):
    with pytest.raises(bd.ModelError, match=REFUSALS[function]):
        bd.fit(bd.model(function)(), seed=0)
