"""What R-hat and the ESS do not show: diluted burn-in, frozen discrete sites, and a few divergences in a funnel."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_mean, assert_moments
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.kernels import NUTS, RandomWalk
from bayesdsl.results.convergence import burn_in


@bd.model
def normal_mean():
    bd.observe("y", dist.Normal(bd.sample("mu", dist.Flat()), 1), 3.0)


FROM_AFAR = {"seed": 0, "warmup": 0, "init": {"mu": 60.0}, "kernels": {"mu": RandomWalk(2.0)}}


def test_an_extended_run_drops_its_burn_in():
    fit = bd.fit(normal_mean(), **FROM_AFAR)
    assert fit.warmup > 50
    assert fit["mu"].max() < 9
    assert_moments(fit["mu"], 3, 1)
    longer = bd.fit(normal_mean(), resume=fit, draws=100)
    assert longer.warmup == fit.warmup
    assert longer["mu"][:, :-100].equals(fit["mu"])


def test_burn_in_within_the_draws_and_warm_up_that_were_asked_for_is_a_problem():
    with pytest.warns(bd.FitWarning):
        fit = bd.fit(normal_mean(), draws=50_000, **FROM_AFAR)
    assert [problem.kind for problem in fit.problems] == ["burn_in"]
    assert fit.summary().loc["mu", "r_hat"] < 1.01
    assert fit["mu"].shape == (4, 50_000)


def test_a_checkpoint_goes_on_from_a_resumed_fit_whose_burn_in_was_dropped(tmp_path):
    with pytest.warns(bd.FitWarning):
        short = bd.fit(normal_mean(), draws=300, **FROM_AFAR)
    first, again = (bd.fit(normal_mean(), resume=short, checkpoint=tmp_path / "run.nc") for _ in range(2))
    assert first["mu"].max() < 9
    assert first.dataset.equals(again.dataset)


@pytest.mark.parametrize("law", [stats.norm, stats.cauchy, stats.lognorm(3), stats.poisson(30)])
def test_sticky_chains_that_start_in_the_posterior_have_no_burn_in(law):
    noise = np.random.default_rng(0).normal(size=(4, 1000, 300))
    for step in range(1, 1000):
        noise[:, step] = 0.9 * noise[:, step - 1] + 0.19**0.5 * noise[:, step]
    draws = np.interp(noise, (grid := np.linspace(-6, 6, 500)), law.ppf(stats.norm.cdf(grid)))
    assert not burn_in(draws).any()
    draws[2, :17, 5] = law.ppf(0.5) + 1e4 * np.ptp(draws)
    assert burn_in(draws).tolist() == [0] * 5 + [17] + [0] * 294


def observed_sum():
    bd.observe("y", dist.Normal(bd.sample("t", dist.Poisson(3.0)) + bd.sample("u", dist.Poisson(9.0)), 0.01), 20)


def observed_product():
    bd.observe("y", dist.Delta(bd.sample("t", dist.Poisson(3.5)) * bd.sample("u", dist.Poisson(3.5))), 12)


def chosen_range():
    t = bd.sample("t", dist.Bernoulli(0.5))
    bd.observe("y", dist.Normal(bd.sample("x", dist.Uniform(t, t + 1)), 1), 1.0)


FROZEN = {
    observed_sum: {"t": 5, "u": 15},
    observed_product: {"t": 3, "u": 4},
    chosen_range: {"t": 0, "x": 0.5},
}


@pytest.mark.slow
@pytest.mark.parametrize("function", FROZEN)
def test_a_discrete_site_that_its_neighbours_hold_in_place_is_a_problem(function):
    with pytest.warns(bd.FitWarning):
        fit = bd.fit(bd.model(function)(), seed=0, init=FROZEN[function])
    assert any(problem.kind == "frozen" and "t" in problem.sites for problem in fit.problems)


def occupancy():
    t = bd.sample("t", dist.Bernoulli(bd.sample("psi", dist.Beta(1, 1))), shape=5)
    bd.observe("y", dist.Binomial(4, t * bd.sample("p", dist.Beta(1, 1))), [2, 0, 1, 0, 3])


def survival():
    alive = dist.Markov(dist.Bernoulli(0.9), lambda before: dist.Bernoulli(0.8 * before), 6)
    bd.observe("y", dist.Bernoulli(0.5 * bd.sample("t", alive)), [0, 0, 0, 1, 0, 0])


def sum_at_its_most():
    bd.observe("y", dist.Delta(bd.sample("t", dist.Binomial(100, 0.99), shape=2).sum()), 200)


def sharp_change():
    bd.observe(
        "y", dist.Normal(10.0 * (jnp.arange(8) >= bd.sample("t", dist.DiscreteUniform(0, 8))), 1), [0] * 3 + [10] * 5
    )


@pytest.mark.slow
@pytest.mark.parametrize("function", [occupancy, survival, sum_at_its_most, sharp_change])
def test_one_that_is_certain_is_not(function):
    fit = bd.fit(bd.model(function)(), seed=0, init={"t": 100} if function is sum_at_its_most else None)
    assert (fit["t"].std(("chain", "draw")) == 0).any()
    assert fit.problems == []


@pytest.mark.slow
def test_nuts_in_a_funnel_is_right_or_says_that_it_diverged():
    @bd.model
    def funnel():
        scale = bd.sample("scale", dist.HalfNormal(1))
        bd.observe("y", dist.Normal(bd.sample("x", dist.Normal(0, scale), shape=2).sum(), 1e3), 0.0)

    with warnings.catch_warnings(action="ignore"):
        fit = bd.fit(funnel(), seed=0, draws=4000, kernels={("scale", "x"): NUTS()})
    if not any(problem.kind == "divergences" for problem in fit.problems):
        assert_mean(fit["scale"] < 0.05, stats.halfnorm.cdf(0.05))
