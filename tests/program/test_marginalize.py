"""The marginal density and its gradient, against SciPy or a sum over every state, for each kind of closed form."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.graph.evaluate import evaluate, evaluate_on_host
from bayesdsl.graph.jacobian import sparsity
from bayesdsl.numerics.arrays import float64
from bayesdsl.program.initialize import StartFinder
from bayesdsl.program.marginalize import closed_forms, compatible, marginalize, sites_of
from bayesdsl.program.program import Program

Y = np.array([1.2, -0.4, 2.3, 0.9, 1.7, 0.1])
COUNTS = np.array([3, 0, 2, 7, 1, 4])
HOURS = np.array([1.0, 0.5, 2, 3, 1, 2])
SERIES = np.random.default_rng(0).poisson(np.repeat([4, 1], 15))
TIMES = np.arange(1, 31)
DETECTIONS = np.array([[1, 0, 1], [0, 0, 0], [0, 1, 0], [0, 0, 0]])
SIGHTINGS = np.pad(DETECTIONS, ((0, 0), (1, 9)))
PAIRS = np.array(list(itertools.product([0, 1], repeat=2)))


class Case(NamedTuple):
    body: Callable
    """Declares the site `x`, and the data, given the site `t` that stays."""
    by_group: Callable
    """The log density of the data given `t`, for each independent group of `x`."""


def case(by_group):
    return lambda body: Case(body, by_group)


@case(lambda t: stats.nbinom.logpmf(COUNTS, t[0], t[1] / (t[1] + HOURS)))
def gamma_poisson(t):
    bd.observe("y", dist.Poisson(bd.sample("x", dist.Gamma(t[0], t[1]), shape=6) * HOURS), COUNTS)


@case(lambda t: stats.betabinom.logpmf(COUNTS, 9, t[0], t[1]))
def beta_binomial(t):
    bd.observe("y", dist.Binomial(9, bd.sample("x", dist.Beta(t[0], t[1]), shape=6)), COUNTS)


@case(lambda t: stats.multivariate_t(np.full(6, t[0]), np.eye(6) * t[1] / 3, 6).logpdf(Y))
def variance(t):
    bd.observe("y", dist.Normal(t[0], bd.sample("x", dist.InverseGamma(3, t[1])) ** 0.5), Y)


@case(lambda t: stats.dirichlet_multinomial.logpmf([2, 5], t, 7))
def dirichlet(t):
    bd.observe("y", dist.Multinomial(7, bd.sample("x", dist.Dirichlet(t))), [2, 5])


@case(lambda t: stats.multivariate_t(t, np.eye(2) / 3 / t[0], 3).logpdf(Y[:2]))
def wishart(t):
    precision = bd.sample("x", dist.Wishart(4.0, t[0] * np.eye(2)))
    bd.observe("y", dist.MultivariateNormal(t, precision_matrix=precision), Y[:2])


@case(lambda t: np.log(t[1] * t[0] ** t[1] / (t[1] + 2) / max(t[0], 1.5) ** (t[1] + 2)))
def pareto(t):
    bd.observe("y", dist.Uniform(0, bd.sample("x", dist.Pareto(t[0], t[1]))), [0.3, 1.5])


@case(
    lambda t: stats.multivariate_normal(
        cov=t[0] ** 2 * np.kron(np.eye(2), np.ones((3, 3))) + t[1] ** 2 * np.eye(6)
    ).logpdf(Y)
)
def random_intercepts(t):
    bd.observe("y", dist.Normal(bd.sample("x", dist.Normal(0, t[0]), shape=2)[np.arange(6) // 3], t[1]), Y)


@case(
    lambda t: stats.multivariate_normal(cov=t[0] ** 2 * np.minimum.outer(TIMES, TIMES) + t[1] ** 2 * np.eye(30)).logpdf(
        SERIES
    )
)
def random_walk(t):
    walk = bd.sample("x", dist.Markov(dist.Normal(0, t[0]), lambda last: dist.Normal(last, t[0]), 30))
    bd.observe("y", dist.Normal(walk, t[1]), SERIES)


@case(lambda t: np.log(0.7 * stats.norm.pdf(Y, 0, t[1]) + 0.3 * stats.norm.pdf(Y, t[0], t[1])))
def mixture(t):
    bd.observe("y", dist.Normal(t[0] * bd.sample("x", dist.Bernoulli(0.3), shape=6), t[1]), Y)


def occupancy_by_site(t):
    occupied, detects = special.expit(t)
    return np.log(occupied * stats.bernoulli.pmf(DETECTIONS, detects).prod(1) + (1 - occupied) * ~DETECTIONS.any(1))


@case(occupancy_by_site)
def occupancy(t):
    present = bd.sample("x", dist.Bernoulli(logits=t[0]), shape=(4, 1))
    bd.observe("y", dist.Bernoulli(present * jax.nn.sigmoid(t[1])), DETECTIONS)


@case(lambda t: stats.binom.logpmf(COUNTS, 12, special.expit(t).prod()))
def thinned_counts(t):
    present = bd.sample("x", dist.Binomial(12, logits=t[0]), shape=6)
    bd.observe("y", dist.Binomial(present, logits=t[1]), COUNTS)


@case(lambda t: np.log(stats.norm.pdf(Y[:3, None], PAIRS @ t).mean(axis=1)))
def tied_labels(t):
    bd.observe("y", dist.Normal((bd.sample("x", dist.Bernoulli(0.5), shape=(3, 2)) * t).sum(axis=1), 1), Y[:3])


@case(lambda t: np.log(stats.poisson.pmf(SERIES, np.where(TIMES[:, None] >= TIMES, *t)).prod(axis=1).mean()))
def change_point(t):
    before = bd.sample("x", dist.DiscreteUniform(1, 30)) >= TIMES
    bd.observe("y", dist.Poisson(jnp.where(before, t[0], t[1])), SERIES)


def by_every_path(t):
    paths, stays = np.array(list(itertools.product([0, 1], repeat=15))), special.expit(t[0])
    priors = np.log(0.5) + np.log(np.where(np.diff(paths), 1 - stays, stays)).sum(axis=1)
    rates = 1 + t[1] * paths
    return [special.logsumexp(priors + stats.poisson.logpmf(y, rates).sum(axis=1)) for y in SERIES.reshape(2, 15)]


@case(by_every_path)
def hidden_markov(t):
    law = dist.Markov(dist.Bernoulli(0.5), lambda last: dist.Bernoulli(logits=t[0] * (2 * last - 1)), 15)
    bd.observe("y", dist.Poisson(1 + t[1] * bd.sample("x", law, shape=2)), SERIES.reshape(2, 15))


def survival_by_animal(t):
    (survives, detects), paths = special.expit(t), np.array(list(itertools.product([0, 1], repeat=13)))
    priors = stats.bernoulli.pmf(paths, survives * np.c_[np.ones(len(paths)), paths[:, :-1]]).prod(axis=1)
    return np.log(stats.bernoulli.pmf(SIGHTINGS[:, None], detects * paths).prod(axis=2) @ priors)


@case(survival_by_animal)
def capture_recapture(t):
    """Some states are impossible, by a probability of zero that reads a parameter."""
    survives, detects = jax.nn.sigmoid(t)
    law = dist.Markov(dist.Bernoulli(survives), lambda alive: dist.Bernoulli(alive * survives), 13)
    bd.observe("y", dist.Bernoulli(detects * bd.sample("x", law, shape=4)), SIGHTINGS)


@case(
    lambda t: np.log(
        stats.poisson.pmf(COUNTS[:, None], t[1] * np.arange(13))
        @ stats.binom.pmf(np.arange(13), 12, special.expit(-t[0]))
    )
)
def rate_by_head(t):
    bd.observe("y", dist.Poisson(t[1] * bd.sample("x", dist.Binomial(12, logits=-t[0]), shape=6)), COUNTS)


CASES = {name: each for name, each in globals().items() if isinstance(each, Case)}


@pytest.fixture(autouse=True)
def _in_double_precision():
    with float64():
        yield


def program_of(body):
    program = Program.of(bd.model(body)().statements)
    return program, [StartFinder(program, {}).find(np.random.default_rng(seed)) for seed in range(2)]


def without_x(body):
    program, points = program_of(body)
    (form,) = closed_forms(program, ["x"], points)
    rewrite = marginalize(program, form, points[0])
    assert rewrite.after == (form,)
    return rewrite.program


def log_density(program, values, evaluator=evaluate_on_host):
    return sum(each.sum() for each in evaluator([factor.terms for factor in program.factors.values()], values))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_marginal_and_its_gradient(name):
    body, by_group = CASES[name]
    program = without_x(lambda: body(bd.sample("t", dist.LogNormal(), shape=2)))
    assert list(program.sites) == ["t"]

    def expected(t):
        return np.sum(by_group(t)) + stats.lognorm.logpdf(t, 1).sum()

    value_and_grad = jax.jit(jax.value_and_grad(lambda t: log_density(program, {"t": t}, evaluate)))
    for t in np.array([[0.7, 1.6], [3.1, 0.4]]):
        value, gradient = value_and_grad(t)
        assert value == pytest.approx(expected(t), rel=1e-11)
        assert_allclose(gradient, [(expected(t + h) - expected(t - h)) / 2e-5 for h in 1e-5 * np.eye(2)], rtol=1e-6)
    terms = list(program.factors.values())[-1].terms
    assert terms.size == np.size(by_group(t))
    if name != "hidden_markov":  # whose uniform first state reads nothing, and so stays apart
        assert_allclose(evaluate_on_host([terms], {"t": t})[0], by_group(t), rtol=1e-11)


@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
def test_a_rate_that_moves_far_from_the_start_keeps_its_digits(unit):
    def body():
        rate = bd.sample("x", dist.Gamma(3, bd.sample("t", dist.LogFlat())), shape=6)
        bd.observe("y", dist.Exponential(rate), HOURS)

    expected = stats.lomax.logpdf(HOURS, 3, scale=unit).sum() - np.log(unit)
    assert log_density(without_x(body), {"t": unit}) == pytest.approx(expected, rel=1e-12)


def test_rows_that_read_no_label_stay_and_the_others_stay_independent():
    def body():
        labels = jnp.concatenate([np.array([0, 1, 1]), bd.sample("x", dist.Bernoulli(0.3), shape=3)])
        bd.observe("y", dist.Normal(bd.sample("u", dist.Laplace(), shape=6) + labels, 1), Y)

    program, u = without_x(body), np.linspace(-1, 1, 6)
    known = stats.norm.logpdf(Y - u - [0, 1, 1, 0, 0, 0])[:3]
    summed = np.log(0.7 * stats.norm.pdf(Y - u) + 0.3 * stats.norm.pdf(Y - u - 1))[3:]
    assert log_density(program, {"u": u}) == pytest.approx(known.sum() + summed.sum() + stats.laplace.logpdf(u).sum())
    assert_allclose(sparsity(list(program.factors.values())[-1].terms, {"u": 6}).toarray(), np.eye(6)[3:])


def test_a_child_of_the_site_stays_a_site_that_can_be_started():
    def body():
        child = bd.sample("child", dist.Normal(bd.sample("x", dist.Normal(1, 2)), 1))
        bd.observe("y", dist.Cauchy(child, 1), 0.5)

    program = without_x(body)
    start = StartFinder(program, {}).find(np.random.default_rng(0))
    expected = stats.norm.logpdf(start["child"], 1, 5**0.5) + stats.cauchy.logpdf(0.5, start["child"])
    assert log_density(program, start) == pytest.approx(expected)


def test_only_forms_that_do_not_read_each_other_go_together():
    def body():
        mean, precision = bd.sample("mean", dist.Normal()), bd.sample("precision", dist.Gamma(2, 2))
        bd.observe("y", dist.Normal(mean, precision**-0.5), Y)
        bd.observe("counts", dist.Poisson(bd.sample("rate", dist.Gamma(2, 2))), COUNTS)

    program, points = program_of(body)
    forms = closed_forms(program, list(program.sites), points)
    assert list(map(sites_of, forms)) == [("mean",), ("precision",), ("rate",)]
    assert list(map(sites_of, compatible(program, forms))) == [("mean",), ("rate",)]


def test_a_site_that_bounds_another_has_no_closed_form():
    def body():
        total = bd.sample("total", dist.DiscreteUniform(1, 5))
        bd.observe("y", dist.Normal(bd.sample("part", dist.Uniform(0, total)), 1), 0.5)

    program, points = program_of(body)
    assert closed_forms(program, ["total"], points) == []
