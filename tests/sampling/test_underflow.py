"""Draws nearer to 0 or 1 than a float can be do not bias their parents, and are a problem on the fit."""

import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_moments, grid_moments
from scipy import special, stats

import bayesdsl as bd
from bayesdsl import dist

pytestmark = pytest.mark.slow
GRID = np.linspace(-16, 4, 801)


def fit_with_clipped_draws(m):
    with pytest.warns(bd.FitWarning):
        fit = bd.fit(m, seed=0, ess=400)
    assert [problem.kind for problem in fit.problems] == ["underflow"]
    return fit


def assert_log_concentration(draws, log_likelihood):
    """Under a LogNormal(-3, 2) prior."""
    exact = grid_moments(lambda u: stats.norm.logpdf(u, -3, 2) + [log_likelihood(k) for k in np.exp(u)], GRID)
    assert_moments(np.log(draws), *exact)


@bd.model
def imperfect_tests(y):
    k = bd.sample("k", dist.LogNormal(-3, 2))
    p = bd.sample("p", dist.Beta(0.6 * k, 0.4 * k), shape=len(y))
    bd.observe("y", dist.Binomial(8, 0.1 + 0.8 * p), y)


POSITIVES = np.array([0, 1, 0, 2, 8, 7, 7, 8, 6, 1, 8, 7])


def test_beta_effects_under_a_likelihood_that_is_not_conjugate():
    truly = np.arange(9)
    seen = np.array(
        [np.convolve(stats.binom.pmf(truly, n, 0.9), stats.binom.pmf(truly, 8 - n, 0.1))[:9] for n in truly]
    )
    assert_log_concentration(
        fit_with_clipped_draws(imperfect_tests(POSITIVES))["k"],
        lambda k: np.log(stats.betabinom.pmf(truly, 8, 0.6 * k, 0.4 * k) @ seen[:, POSITIVES]).sum(),
    )


def test_such_a_fit_resumes_to_the_draws_of_an_unbroken_run():
    m = imperfect_tests(POSITIVES)
    with pytest.warns(bd.FitWarning):
        whole, part = (bd.fit(m, seed=0, draws=draws) for draws in (600, 400))
        resumed = bd.fit(m, resume=part, draws=200)
    assert resumed.state.plan == "lumped_tails"
    assert resumed.dataset.equals(whole.dataset)


def test_gamma_effects_over_a_background():
    y = np.array([0, 1, 0, 0, 2, 1, 0, 0, 1, 0])

    @bd.model
    def sources(y):
        k = bd.sample("k", dist.LogNormal(-3, 2))
        bd.observe("y", dist.Poisson(0.5 + bd.sample("rate", dist.Gamma(k, 0.2), shape=len(y))), y)

    def log_likelihood(k):
        own = np.arange(3)[:, None]
        return np.log((stats.nbinom.pmf(own, k, 0.2 / 1.2) * stats.poisson.pmf(y - own, 0.5)).sum(0)).sum()

    assert_log_concentration(fit_with_clipped_draws(sources(y))["k"], log_likelihood)


def test_conjugate_dirichlet_effects_whose_concentrations_are_too_many_to_sum_them_out():
    y = np.array([[5, 0, 0], [0, 5, 0], [5, 0, 0], [0, 0, 5]])

    @bd.model
    def topics(y):
        k = bd.sample("k", dist.LogNormal(-3, 2), shape=9)
        p = bd.sample("p", dist.Dirichlet(k[:, None, None] * jnp.ones(3)), shape=(9, 4))
        bd.observe("y", dist.Multinomial(5, p), y)

    def log_likelihood(k):
        return (special.gammaln(k + y) - special.gammaln(k)).sum() - 4 * np.log(special.poch(3 * k, 5))

    assert_log_concentration(fit_with_clipped_draws(topics(np.tile(y, (9, 1, 1))))["k"], log_likelihood)


def test_a_simplex_keeps_weights_far_below_the_rounding_of_one():
    @bd.model
    def shares():
        bd.observe("y", dist.Normal(bd.sample("p", dist.Dirichlet(np.full(3, 0.05)))[0], 1e3), 0.5)

    draws = bd.fit(shares(), seed=0)["p"]
    sd = np.sqrt(special.polygamma(1, 0.05) - special.polygamma(1, 0.15))
    assert_moments(np.log(draws), special.digamma(0.05) - special.digamma(0.15), sd)


def test_a_small_concentration_that_floats_can_follow_is_no_problem():
    @bd.model
    def rare(y):
        bd.observe("y", dist.Poisson(bd.sample("rate", dist.Gamma(0.05, 1))), y)

    draws = bd.fit(rare([0, 0]), seed=0)["rate"]
    assert_moments(np.log(draws), special.digamma(0.05) - np.log(3), special.polygamma(1, 0.05) ** 0.5)
