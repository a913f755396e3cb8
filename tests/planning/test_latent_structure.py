"""Labels, change points, counts and switches, against answers worked out by enumeration."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_mean, assert_moments, step_for
from scipy import special, stats

import bayesdsl as bd
from bayesdsl import dist

ESS = 4000


def normalised(logs):
    return np.exp(logs - special.logsumexp(logs))


def all_states(size, values=2):
    return np.array(list(itertools.product(range(values), repeat=size)))


YEARS = np.arange(1900, 1940)
COUNTS = np.random.default_rng(0).poisson(np.where(YEARS < 1922, 3.0, 1.5))
SWITCHES = {
    "where": lambda year, k, early, late: jnp.where(year < k, early, late),
    "mirrored": lambda year, k, early, late: jnp.where(k - 1 < year, late, early),
    "index": lambda year, k, early, late: jnp.array([early, late])[(year >= k).astype(int)],
    "sums": lambda year, k, early, late: (year < k) * early + (year >= k) * late,
    "complement": lambda year, k, early, late: (year < k) * early + (1 - (year < k)) * late,
}


@pytest.mark.parametrize("switch", SWITCHES)
def test_a_change_point(switch):
    order = np.random.default_rng(1).permutation(len(YEARS))

    @bd.model
    def change(year, y):
        k = bd.sample("k", dist.DiscreteUniform(1900, 1940))
        early, late = (bd.sample(name, dist.Exponential(1.0)) for name in ("early", "late"))
        bd.observe("y", dist.Poisson(SWITCHES[switch](year, k, early, late)), y)

    fit = bd.fit(change(YEARS[order], COUNTS[order]), seed=0, ess=ESS)
    rows, before = np.arange(41), np.r_[0, np.cumsum(COUNTS)]
    sides = ((1 + before, 1 + rows), (1 + COUNTS.sum() - before, 41 - rows))
    chance = normalised(sum(special.gammaln(shape) - shape * np.log(rate) for shape, rate in sides))
    assert "running sums" in step_for(fit, "k").kernel
    assert all(step_for(fit, name).exact for name in fit)
    assert_moments(fit["k"] - 1900, chance @ rows, np.sqrt(chance @ rows**2 - (chance @ rows) ** 2))
    assert_mean(fit["early"], chance @ ((1 + before) / (1 + rows)))


@pytest.mark.slow
def test_two_change_points_in_a_long_normal_series():
    """The second is bounded by the first. Scoring each value over all rows would take 10^8 operations a sweep."""
    time = np.arange(10_000)
    y = np.random.default_rng(0).normal(np.select([time < 3000, time < 7000], [0.0, 0.5], -0.3))

    @bd.model
    def changes(time, y):
        first = bd.sample("first", dist.DiscreteUniform(1, 9998))
        second = bd.sample("second", dist.DiscreteUniform(first + 1, 9999))
        bd.observe("y", dist.Normal(jnp.where(time < first, 0.0, jnp.where(time < second, 0.5, -0.3)), 1), y)

    fit = bd.fit(changes(time, y), seed=0)
    assert all("running sums" in step.kernel for step in fit.steps)
    for name, (before, after), near in (
        ("first", (0, 0.5), np.arange(2500, 3500)),
        ("second", (0.5, -0.3), np.arange(6500, 7500)),
    ):
        gain = np.r_[0, np.cumsum(stats.norm.logpdf(y, before) - stats.norm.logpdf(y, after))][near]
        assert_mean(fit[name], normalised(gain - np.log(9999 - near) * (name == "first")) @ near)


def test_an_ising_field():
    field = np.random.default_rng(0).normal(size=(4, 4))

    def energy(on):
        spin = 2 * on - 1
        pairs = (spin[..., 1:, :] * spin[..., :-1, :]).sum((-2, -1)) + (spin[..., 1:] * spin[..., :-1]).sum((-2, -1))
        return 0.4 * pairs + (field * spin).sum((-2, -1))

    fit = bd.fit(
        bd.model(lambda: bd.factor("energy", energy(bd.sample("on", dist.Bernoulli(0.5), shape=(4, 4)))))(),
        seed=0,
        ess=ESS,
    )
    states = all_states(16).reshape(-1, 4, 4)
    chance = normalised(energy(states))
    assert "in 2 colours" in fit.steps[0].kernel
    assert_mean(fit["on"], np.tensordot(chance, states, 1))
    assert_mean(fit["on"][..., 0, 0] * fit["on"][..., 0, 1], chance @ (states[:, 0, 0] * states[:, 0, 1]))


@pytest.mark.slow
@pytest.mark.parametrize("prior", [dist.Poisson(6.0), dist.DiscreteUniform(0, 60)], ids=["unbounded", "finite"])
def test_a_bound_that_is_another_site(prior):
    @bd.model
    def nested(y):
        bd.observe("y", dist.Poisson(0.5 + bd.sample("k", dist.DiscreteUniform(0, bd.sample("n", prior)))), y)

    fit = bd.fit(nested(7), seed=0, ess=ESS)
    n, k = np.mgrid[:61, :61]
    chance = normalised(
        np.where(k <= n, np.asarray(prior.log_prob(n)) - np.log(n + 1) + stats.poisson.logpmf(7, 0.5 + k), -np.inf)
    )
    assert_mean(fit["n"], (chance * n).sum())
    assert_mean(fit["k"], (chance * k).sum())


@pytest.mark.slow
def test_a_population_size():
    caught = np.array([53, 57, 66, 67, 72])

    @bd.model
    def population(caught):
        size, chance = bd.sample("size", dist.NegativeBinomial2(150, 3)), bd.sample("chance", dist.Beta(2, 2))
        bd.observe("caught", dist.Binomial(size, chance), caught)

    fit = bd.fit(population(caught), seed=0)
    size = np.arange(72, 5000)
    ways = np.log(special.comb(size[:, None], caught)).sum(1) + special.betaln(
        2 + caught.sum(), 2 + 5 * size - caught.sum()
    )
    assert_mean(np.log(fit["size"]), normalised(ways + stats.nbinom.logpmf(size, 3, 3 / 153)) @ np.log(size))


@pytest.mark.slow
def test_occupancy_where_no_prior_draw_is_feasible():
    rng = np.random.default_rng(0)
    seen = rng.binomial(1, 0.3 * rng.binomial(1, 0.6, (400, 1)), (400, 4))

    @bd.model
    def occupancy(seen):
        share, detection = (bd.sample(name, dist.Uniform(0, 1)) for name in ("share", "detection"))
        present = bd.sample("present", dist.Bernoulli(share), shape=len(seen))
        bd.observe("seen", dist.Bernoulli(present[:, None] * detection), seen)

    fit = bd.fit(occupancy(seen), seed=0)
    share, detection = np.mgrid[0.001:0.999:400j, 0.001:0.999:400j]
    found, hits = seen.any(1).sum(), seen.sum()
    missed = (400 - found) * np.log(1 - share + share * (1 - detection) ** 4)
    chance = normalised(
        missed + found * np.log(share) + hits * np.log(detection) + (4 * found - hits) * np.log1p(-detection)
    )
    assert step_for(fit, "present").kind == "summed_out"
    assert_mean(fit["share"], (chance * share).sum())
    assert_mean(fit["detection"], (chance * detection).sum())


DESIGN = (
    np.random.default_rng(0).normal(size=(40, 6)) + np.random.default_rng(1).normal(size=(40, 1)) + [20, 5, 0, 0, 0, 0]
)
OUTCOME = -20 + DESIGN @ [1.0, 0.4, 0, 0, -0.3, 0] + np.random.default_rng(2).normal(size=40)
MEANS = {
    "product": lambda X, on, b: X @ (on * b),
    "where": lambda X, on, b: X @ jnp.where(on == 1, b, 0),
    "columns": lambda X, on, b: (X * on) @ b,
    "sum": lambda X, on, b: (X * on * b).sum(-1),
    "narrow spike": lambda X, on, b: X @ b,
}


@pytest.mark.slow
@pytest.mark.parametrize("mean", MEANS)
def test_variable_selection(mean):
    spike = 0.05 if mean == "narrow spike" else 0.0

    @bd.model
    def selection(X, y):
        on = bd.sample("on", dist.Bernoulli(bd.sample("p", dist.Beta(1, 2))), shape=6)
        b = bd.sample("b", dist.Normal(0, jnp.where(on == 1, 2.0, spike) if spike else 2.0), shape=6)
        bd.observe("y", dist.Normal(bd.sample("a", dist.Normal(0, 30)) + MEANS[mean](X, on, b), 1), y)

    fit = bd.fit(selection(DESIGN, OUTCOME), seed=0, ess=ESS)
    states = all_states(6)
    covariances = [np.eye(40) + 900 + DESIGN * np.where(on, 4, spike**2) @ DESIGN.T for on in states]
    evidence = [stats.multivariate_normal.logpdf(OUTCOME, cov=covariance) for covariance in covariances]
    chance = normalised(evidence + special.betaln(1 + states.sum(1), 8 - states.sum(1)))
    effects = [
        4 * on * (DESIGN.T @ np.linalg.solve(each, OUTCOME)) for on, each in zip(states, covariances, strict=True)
    ]
    assert "'a' summed out too" in fit.steps[0].kernel
    assert_mean(fit["a"], chance @ [900 * np.linalg.solve(each, OUTCOME).sum() for each in covariances])
    assert_mean(fit["on"][..., 1:], (chance @ states)[1:])
    assert_mean(fit["on"].values * fit["b"].values, chance @ effects)


@pytest.mark.slow
def test_a_thousand_beta_binomial_units():
    rng = np.random.default_rng(0)
    y = rng.binomial(12, rng.beta(6, 14, 1000))

    @bd.model
    def units(y):
        a, b = (bd.sample(name, dist.Exponential(0.1)) for name in "ab")
        bd.observe("y", dist.Binomial(12, bd.sample("p", dist.Beta(a, b), shape=len(y))), y)

    fit = bd.fit(units(y), seed=0, monitor=["a", "b"])
    a, b = np.mgrid[2:20:300j, 4:50:300j]
    chance = normalised(
        stats.betabinom.logpmf(np.arange(13), 12, a[..., None], b[..., None]) @ np.bincount(y, minlength=13)
        - (a + b) / 10
    )
    assert "with 'p' summed out" in fit.steps[0].kernel
    assert_mean(fit["a"], (chance * a).sum())
    assert_mean(fit["p"][..., 0], (chance * (a + y[0]) / (a + b + 12)).sum())
