"""Small posteriors that samplers are known to get wrong, under default settings."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from checks import assert_mean, assert_moments, grid_moments
from numpyro.contrib.control_flow import scan
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.kernels import NUTS, Independence, Metropolis, Slice

ROUNDING = 5e-4


def one_site(prior, child, data):
    return bd.model(lambda y: bd.observe("y", child(bd.sample("t", prior)), y))(data)


DOSES = np.r_[np.ones(200), 100]
CASES = {
    "large offset": (dist.Normal(0, 100), lambda t: dist.Normal(1e9 + t, 1), 1e9 + np.array([3, 5, 4, 6, 2]), 4, 0.447),
    "Pareto": (dist.Pareto(0.5, 2), lambda t: dist.Uniform(0, t), [0.3, 1.5, 0.9, 1.1, 0.2], 1.75, 0.296),
    "support from 3": (dist.DiscreteUniform(3, 6), dist.Poisson, 5, 4.667, 1.050),
    "invalid parameter": (dist.Beta(1, 1), lambda t: dist.Binomial(10, 2 * t), 10, 0.458, 0.038),
    "outlier": (
        dist.Normal(0, 10),
        lambda t: dist.Bernoulli(probs=jax.nn.sigmoid(t * DOSES)),
        np.arange(201) < 190,
        0.060,
        0.059,
    ),
    "far truncation": (
        dist.Normal(0, 1),
        lambda t: dist.TruncatedNormal(t, 1, low=10, high=11),
        [10.1, 10.3, 10.05],
        0.149,
        0.985,
    ),
    "fixed total": (
        dist.Multinomial(10, np.array([0.2, 0.3, 0.5])),
        lambda z: dist.Normal(z, 1),
        [5, 3, 2],
        [4.309, 3.032, 2.659],
        None,
    ),
    "far from the prior": (dist.Cauchy(0, 1), lambda t: dist.Normal(t, 1), [1e9], 1e9, 1),
    "narrow window": (
        dist.Normal(0, 1e4),
        lambda t: dist.Uniform(t - 0.5, t + 0.5),
        [1000.1, 1000.7],
        1000.4,
        0.4 / 12**0.5,
    ),
    "population size": (dist.Poisson(5), lambda n: dist.Binomial(n, 0.5), 400, 402.5, 2.5**0.5),
}


@pytest.mark.parametrize("case", CASES)
def test_known_posterior(case):
    *parts, mean, sd = CASES[case]
    draws = bd.fit(one_site(*parts), seed=0, ess=4000)["t"]
    assert_mean(draws, mean, ROUNDING) if sd is None else assert_moments(draws, mean, sd, ROUNDING)


@pytest.mark.parametrize("kernels", [None, {"t": Slice()}])
def test_a_vague_gamma_prior_with_no_events(kernels):
    m = one_site(dist.Gamma(0.001, 0.001), dist.Poisson, [0] * 5)
    with pytest.warns(bd.FitWarning):
        fit = bd.fit(m, seed=0, draws=50_000, kernels=kernels)
    assert [problem.kind for problem in fit.problems] == ["underflow"]
    draws = fit["t"]
    assert (draws > 0).all()
    assert_mean(draws, 0.001 / 5.001)


@pytest.mark.parametrize(
    "kernel", [Independence(dist.Exponential(0.3)), Metropolis(lambda t: dist.LogNormal(jnp.log(t), 0.7)), NUTS()]
)
def test_proposal_ratios_and_jacobians(kernel):
    fit = bd.fit(one_site(dist.Gamma(2, 1), dist.Poisson, [3, 5]), seed=0, kernels={"t": kernel})
    assert_moments(fit["t"], 10 / 3, 10**0.5 / 3)
    assert 0.1 < fit.steps[0].acceptance_rate < 1


def test_tied_labels_do_not_freeze():
    @bd.model
    def one_of_two(y):
        bd.observe("y", dist.Normal(bd.sample("a", dist.Bernoulli(0.3)) + bd.sample("b", dist.Bernoulli(0.6)), 0.01), y)

    fit = bd.fit(one_of_two(1.0), seed=0)
    assert fit["a"].dtype.kind == "i"
    assert_mean(fit["a"], 2 / 9)


def test_an_angle_crosses_its_seam_in_every_chain():
    draws = bd.fit(one_site(dist.Uniform(-np.pi, np.pi), lambda t: dist.VonMises(t, 4), [3.0, -3.1, 3.1]), seed=0)["t"]
    for chain in draws.values:
        assert_mean(chain[None] > 0, 0.564, ROUNDING)


def test_a_certain_site_is_no_problem():
    fit = bd.fit(one_site(dist.Bernoulli(0.5), lambda z: dist.Bernoulli(0.5 * z), 1), seed=0)
    assert (fit["t"] == 1).all()
    assert fit.problems == []


def test_an_unobserved_child_still_limits_its_parent():
    @bd.model
    def limited():
        bd.sample("count", dist.Binomial(3, 2 * bd.sample("t", dist.Beta(1, 1))))

    assert_moments(bd.fit(limited(), seed=0)["t"], 0.25, 0.5 / 12**0.5)


def test_a_funnel_with_no_data_is_drawn_forward():
    @bd.model
    def funnel():
        bd.observe("x", dist.Normal(0, jnp.exp(bd.sample("v", dist.Normal(0, 3)) / 2)), None, shape=9)

    fit = bd.fit(funnel(), seed=0)
    assert all(step.exact for step in fit.steps)
    assert_moments(fit["v"], 0, 3)
    assert_moments(fit["x"] / np.exp(fit["v"] / 2), 0, 1)


@pytest.mark.slow
def test_eight_schools_in_the_centred_form():
    effect, error = np.array([28, 8, -3, 7, -1, 1, 18, 12]), np.array([15, 10, 16, 11, 9, 11, 10, 18])

    @bd.model
    def schools(effect, error):
        mu, tau = bd.sample("mu", dist.Normal(0, 5)), bd.sample("tau", dist.HalfCauchy(5))
        bd.observe("effect", dist.Normal(bd.sample("theta", dist.Normal(mu, tau), shape=8), error), effect)

    def log_density(log_tau):
        marginal = [
            stats.multivariate_normal.logpdf(effect, cov=25 + np.diag(error**2 + np.exp(2 * t))) for t in log_tau
        ]
        return marginal + stats.halfcauchy.logpdf(np.exp(log_tau), scale=5) + log_tau

    fit = bd.fit(schools(effect, error), seed=0, ess=10_000)
    assert_moments(np.log(fit["tau"]), *grid_moments(log_density, np.linspace(-14, 6, 600)))


@pytest.mark.slow
def test_a_ridge_between_steps_goes_to_hmc():
    x = 1000 + np.linspace(-1, 1, 50)
    y = 3 + 0.5 * x + np.random.default_rng(0).normal(size=50)

    @bd.model
    def line(x, y):
        slope, intercept = bd.sample("slope", dist.Flat()), bd.sample("intercept", dist.StudentT(1e6, 0, 1e7))
        bd.observe("y", dist.Normal(intercept + slope * x, 1), y)

    fit = bd.fit(line(x, y), seed=0)
    assert fit.steps[0].kind == "hmc"
    assert_moments(fit["slope"], np.polyfit(x, y, 1)[0], 1 / np.sqrt(50 * x.var()))


@pytest.mark.slow
def test_a_numpyro_scan_against_the_kalman_smoother():
    y = np.array([0.5, 1.2, 0.7, 2.0, 2.4, 1.8])

    def walk(y):
        def step(level, seen):
            level = numpyro.sample("level", dist.Normal(level, 0.6))
            numpyro.sample("y", dist.Normal(level, 0.4), obs=seen)
            return level, None

        scan(step, 0.0, y)

    prior = 0.36 * np.minimum.outer(np.arange(1, 7), np.arange(1, 7))
    covariance = np.linalg.inv(np.linalg.inv(prior) + np.eye(6) / 0.16)
    fit = bd.fit(bd.model(walk)(y), seed=0)
    assert fit.steps[0].kind == "gaussian"
    assert_moments(fit["level"], covariance @ y / 0.16, np.sqrt(np.diag(covariance)))


@pytest.mark.parametrize("is_count", [False, True])
def test_numpyro_obs_mask(is_count):
    def gappy(y, seen):
        t = numpyro.sample("t", dist.Gamma(1, 1) if is_count else dist.Normal(0, 1))
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Poisson(t) if is_count else dist.Normal(t, 1), obs=y, obs_mask=seen)

    fit = bd.fit(bd.model(gappy)([3, 0, 5, 0, 1], [True, False, True, False, True]), seed=0)
    assert_moments(fit["t"], *((2.5, 10**0.5 / 4) if is_count else (2.25, 0.5)))


def test_a_runaway_site_is_named_where_no_proof_refuses_it():
    with pytest.warns(bd.FitWarning):
        fit = bd.fit(one_site(dist.HalfNormal(), lambda t: dist.Normal(0, t), [0.0, 0, 0]), seed=0)
    assert any("t" in problem.sites for problem in fit.problems)


@pytest.mark.slow
def test_separate_modes_are_a_problem():
    with pytest.warns(bd.FitWarning):
        fit = bd.fit(
            one_site(dist.Normal(0, 1), lambda t: dist.Normal(t**2, 1e-7), 1.0),
            seed=0,
            chains=12,
            kernels={"t": NUTS()},
            draws=100,
        )
    assert any(problem.kind == "r_hat" and "several modes" in problem for problem in fit.problems)


def collinear():
    b = bd.sample("b", dist.Flat(), shape=2)
    bd.observe("y", dist.Normal(b[0] + 2 * b[1], 1), [1.0, 2, 3])


def collinear_beside_switches():
    b, on = bd.sample("b", dist.Flat(), shape=2), bd.sample("on", dist.Bernoulli(0.5), shape=3)
    effect = on * bd.sample("size", dist.Normal(0, 1), shape=3)
    bd.observe("y", dist.Normal(b[0] + 2 * b[1] + (np.eye(3) + 0.5) @ effect, 1), [1.0, 2, 3])


def no_events():
    bd.observe("y", dist.Poisson(bd.sample("b", dist.LogFlat())), [0, 0])


def effects(scale):
    bd.observe("y", dist.Normal(bd.sample("u", dist.Normal(0, scale), shape=4), 1), [1.0, -2, 3, 0])


def log_flat_scale():
    effects(bd.sample("b", dist.LogFlat()))


def flat_log_scale():
    effects(jnp.exp(bd.sample("b", dist.Flat())))


def never_used():
    bd.sample("b", dist.Flat(dist.constraints.positive))
    effects(1.0)


@pytest.mark.parametrize(
    "function", [collinear, collinear_beside_switches, no_events, log_flat_scale, flat_log_scale, never_used]
)
def test_an_improper_posterior_is_refused(function):
    with pytest.raises(bd.ModelError, match=r"(?s)(?=.*improper)(?=.*'b')"):
        bd.fit(bd.model(function)(), seed=0)


def test_impossible_data_are_refused_with_their_row():
    with pytest.raises(bd.ModelError, match=r"'y' stays impossible in row 1"):
        bd.fit(one_site(dist.Uniform(0, 1), lambda t: dist.Uniform(0, t), [0.5, 2.0]), seed=0)
