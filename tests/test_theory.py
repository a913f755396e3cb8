"""Worked examples of the theory, through the public interface. Those about one verb are among that verb's tests.

The figures come from closed forms and quadrature.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import LARGEST_Z, assert_mean
from numpy.testing import assert_allclose
from scipy import special, stats

import bayesdsl as bd
from bayesdsl import dist

X = np.array([1.2, -0.4, 2.3, 0.9, 1.7, 0.1, 3.1, 1.4])


@bd.model
def one_unknown(prior, family, x):
    bd.observe("x", family(bd.sample("t", prior)), x)


@bd.model
def vague_normal(x):
    mu, variance = bd.sample("mu", dist.Flat()), bd.sample("variance", dist.LogFlat())
    bd.observe("x", dist.Normal(mu, variance**0.5), x)


def densities(m, **points):
    """The joint density at points that broadcast to one shape."""
    arrays = np.broadcast_arrays(*points.values())
    with jax.enable_x64():
        logs = jax.jit(jax.vmap(bd.log_density(m)))({k: a.ravel() for k, a in zip(points, arrays, strict=True)})
    return np.exp(np.asarray(logs)).reshape(arrays[0].shape)


def null_factor(m, value=0):
    return bd.bayes_factor(bd.fix(m, t=value), against=m, seed=0)


def assert_log(found, expected):
    assert abs(found.log - expected) < LARGEST_Z * found.mcse + 1e-7 < 0.2


@pytest.mark.parametrize(("rows", "expected"), [(8, 5.065449191e-06), (2, 0.3125)])
def test_an_improper_prior_gives_a_finite_integral_from_two_rows_on(rows, expected):
    logs, z = np.linspace(-8, 40, 481)[:, None], np.linspace(-10, 10, 81)
    sd = np.exp(logs / 2)
    joint = densities(vague_normal(X[:rows]), mu=X[:rows].mean() + z * sd / rows**0.5, variance=sd**2)
    # dσ/σ is half of dv/v, and the cells are 0.1 in log v by 0.25 in z.
    assert (joint * sd**3 / rows**0.5).sum() * 0.1 * 0.25 / 2 == pytest.approx(expected, rel=1e-6)


def test_one_row_tied_rows_and_no_successes_under_haldanes_prior_are_improper():
    haldane = one_unknown(dist.Flat(), lambda t: dist.Binomial(5, logits=t), 0)
    for m in (vague_normal([1.2]), vague_normal([2, 2, 2]), haldane):
        with pytest.raises(bd.ModelError, match="improper"):
            bd.plan(m)


def test_a_normal_gamma_prior_is_updated_by_one_value():
    @bd.model
    def first():
        w = bd.sample("w", dist.Gamma(3, 2))
        bd.observe("x", dist.Normal(bd.sample("mu", dist.Normal(0.5, (2 * w) ** -0.5)), w**-0.5), X[:1])

    w, mu = bd.posterior(first()).values()
    k = w.rate / w.concentration / mu.scale**2
    assert_allclose([mu.loc, k, w.concentration, w.rate], [0.7333333333, 3, 3.5, 2.163333333])


@pytest.mark.slow
def test_a_normal_sample_gives_its_statistics_the_tails_of_its_variance_and_its_predictive():
    found = bd.posterior(vague_normal(X))
    mu, variance = found["mu"], found["variance"]
    assert_allclose([mu.loc, 8 * mu.scale**2], [1.2875, 1.272678571])
    tails = stats.invgamma(variance.concentration, scale=variance.rate).interval(0.95)
    assert_allclose(tails, [0.5563530348, 5.271857787])

    fit = bd.fit(vague_normal(X), seed=0, ess=4000)
    assert_mean(stats.norm.pdf(3, fit["mu"], fit["variance"] ** 0.5), 0.1152505393)
    new = bd.predict(vague_normal([0.0]), fit, seed=0)["x"][..., 0]
    assert_mean(new, 1.2875)
    assert_mean(abs(new - X.mean()) < stats.norm.ppf(0.975) * X.std(), 0.8724763537)


@pytest.mark.parametrize(
    ("to_p", "support", "expected"),
    [
        (lambda p: p, dist.constraints.unit_interval, 0.2),
        (jax.nn.sigmoid, dist.constraints.real, 0.25),
        (lambda odds: odds / (1 + odds), dist.constraints.positive, 0.1666666667),
        (lambda angle: jnp.sin(angle) ** 2, dist.constraints.interval(0, np.pi / 2), 0.2272727273),
    ],
    ids=["p", "logit", "odds", "arcsine"],
)
def test_the_mode_depends_on_the_parametrisation(to_p, support, expected):
    @bd.model
    def uniform_in_p():
        t = bd.sample("t", dist.Flat(support))
        bd.factor("jacobian", jnp.log(jax.grad(to_p)(t)))
        bd.observe("x", dist.Binomial(10, bd.deterministic("p", to_p(t))), 2)

    assert bd.map_estimate(uniform_in_p()).values["p"] == pytest.approx(expected)


def test_the_evidence_of_a_poisson_mixture_with_one_component():
    assert_log(bd.evidence(one_unknown(dist.Gamma(1, 0.2), dist.Poisson, [0, 1, 1, 2, 7, 9, 10])), -25.27226197)


@pytest.mark.parametrize(
    ("prior", "expected"),
    [
        (dist.Flat(dist.constraints.positive), [0.05939602562, 0.04336490335, 0.4353182362, 0.245356279, 0.2165645559]),
        (dist.LogFlat(), [0.1063199039, 0.06939886911, 0.4283168851, 0.2239588063, 0.1720055357]),
    ],
    ids=["flat", "log flat"],
)
def test_the_change_point_of_the_marginalisation_paradox(prior, expected):
    @bd.model
    def waits():
        r, j = bd.sample("r", prior), bd.sample("j", dist.DiscreteUniform(1, 5))
        bd.observe("x", dist.Exponential(r * jnp.where(np.arange(6) < j, 1, 3)), [1.9, 0.8, 2.6, 0.3, 0.5, 0.2])

    assert_mean(bd.fit(waits(), seed=0, draws=5000)["j"].values[..., None] == np.arange(1, 6), expected)


@pytest.mark.parametrize(("power", "expected"), [(1, 2.349964007), (2, 2.659615203)])
def test_the_standardised_difference_of_the_marginalisation_paradox(power, expected):
    @bd.model
    def difference():
        mu, precision = bd.sample("mu", dist.Flat(), shape=2), bd.sample("precision", dist.LogFlat())
        bd.factor("prior", (power - 1) / 2 * jnp.log(precision))
        bd.observe("u", dist.Normal(mu, precision**-0.5), [3.0, 1.0])
        bd.observe("s2", dist.Gamma(2, 2 * precision), 0.8**2)
        bd.deterministic("xi", (mu[0] - mu[1]) * precision**0.5)

    assert_mean(bd.fit(difference(), seed=0, ess=4000)["xi"], expected)


def test_the_means_of_random_effects():
    @bd.model
    def effects():
        u = bd.sample("u", dist.Normal(bd.sample("mu", dist.Flat()), 1), shape=3)
        bd.observe("ybar", dist.Normal(u, 2 / np.sqrt([2, 5, 10])), [2.1, 3.9, 5.2])

    assert_allclose(bd.posterior(effects())["u"].mean, [3.436633663, 3.991089109, 4.887128713], rtol=1e-6)


@pytest.mark.slow
def test_the_laplace_ellipse_and_evidence_fall_short_of_the_true_ones():
    @bd.model
    def counts():
        b0, b1 = bd.sample("b0", dist.Flat()), bd.sample("b1", dist.Flat())
        bd.observe("y", dist.Poisson(np.array([4, 5]) * jnp.exp(jnp.stack([b0, b0 + b1]))), [12, 20])

    m = counts()
    normal = bd.laplace(m)
    peak = np.log(densities(m, **normal.mode))
    assert peak + np.linalg.slogdet(2 * np.pi * normal.covariance)[1] / 2 == pytest.approx(-5.491748083)
    grid = np.arange(-3, 4, 0.05)
    assert np.log(densities(m, b0=grid[:, None], b1=grid).sum() * 0.05**2) == pytest.approx(-5.480638923)
    first, second = np.log(np.random.default_rng(0).gamma([12, 20], [1 / 4, 1 / 5], (200_000, 2))).T  # exact draws
    assert_mean(normal.region(0.95).contains(np.column_stack([first, second - first]))[None], 0.9396932605)


def test_a_one_sided_test_turns_where_the_null_has_one_chance_in_twenty():
    t = bd.posterior(one_unknown(dist.Normal(0.5, 2), dist.Normal, 1.714002261))["t"]
    assert stats.norm.cdf(0, t.loc, t.scale) == pytest.approx(1 / (1 + 19))


def test_the_probability_of_a_point_null():
    factor = null_factor(one_unknown(dist.Beta(1, 1), lambda p: dist.Binomial(20, p), 15), 0.5)
    assert special.expit(factor.log) == pytest.approx(0.2369331082)


@pytest.mark.parametrize(
    ("n", "lindley", "under_null", "under_alternative"),
    [
        (1, 0.5412757587, 0.09657359028, 0.03407359028),
        (10, 0.5785477575, 0.7444021819, -0.3919614545),
        (100, 1.500469532, 1.812510753, -10.56372687),
        (10_000, 14.65251868, 4.105270178, -1245.769742),
    ],
)
def test_a_bayes_factor_finds_a_true_null_slowly_and_a_false_one_fast(n, lindley, under_null, under_alternative):
    # The log factor is linear in the square of the mean, so its expectation is its value at the root mean square.
    means = np.sqrt([1.96**2 / n, 1 / n, 0.5**2 + 1 / n])
    logs = [null_factor(one_unknown(dist.Normal(0, 1), lambda t: dist.Normal(t, n**-0.5), x)).log for x in means]
    assert_allclose(logs, [np.log(lindley), under_null, under_alternative])


@pytest.mark.slow
def test_a_bayes_factor_grows_with_the_width_of_the_prior_and_a_flat_one_is_refused():
    for width, uniform, normal in [
        (10, 1.07981933, 1.387303921),
        (100, 10.7981933, 13.53691182),
        (1000, 107.981933, 135.3356216),
    ]:
        joint = densities(one_unknown(dist.Uniform(-width, width), dist.Normal, 2.0), t=np.arange(-9.5, 10, 0.5))
        assert stats.norm.pdf(2) / (joint.sum() * 0.5) == pytest.approx(uniform)
        assert_log(null_factor(one_unknown(dist.Normal(0, width), dist.Normal, 2.0)), np.log(normal))
    assert_log(null_factor(one_unknown(dist.Uniform(-1000, 1000), dist.Normal, 2.0)), np.log(107.981933))
    with pytest.raises(bd.ModelError, match="improper"):
        null_factor(one_unknown(dist.Flat(), dist.Normal, 2.0))


@pytest.mark.slow
def test_the_fractional_factor_of_a_line_over_a_constant():
    @bd.model
    def polynomial(columns):
        beta, sd = bd.sample("beta", dist.Flat(), shape=columns), bd.sample("sd", dist.LogFlat())
        mean = np.vander(np.arange(-3.5, 4), columns, increasing=True) @ beta
        bd.observe("y", dist.Normal(mean, sd), [-1.6, -1.9, 0.4, 0.2, 1.9, 1.7, 3.6, 3.5])

    found = bd.bayes_factor(polynomial(2), against=polynomial(1), method="fractional", fraction=0.5)
    assert_log(found, -4.648218148 + 9.187811644)


def test_normal_or_cauchy_and_the_spread_of_the_likelihood_under_the_prior():
    @bd.model
    def located(family):
        mu, log_scale = bd.sample("mu", dist.Normal(0, 2)), bd.sample("log_scale", dist.Normal(0, 0.5))
        bd.observe("x", family(mu, jnp.exp(log_scale)), [-0.8, 0.1, 0.4, 1.0, 6.0])

    mu, log_scale = np.arange(-12, 12, 0.02)[:, None], np.arange(-4, 4, 0.05)
    prior = stats.norm.pdf(mu, 0, 2) * stats.norm.pdf(log_scale, 0, 0.5)
    joints = np.array([densities(located(f), mu=mu, log_scale=log_scale) for f in (dist.Normal, dist.Cauchy)])
    mean, square = joints.sum((1, 2)) * 0.001, (joints**2 / prior).sum((1, 2)) * 0.001
    assert mean[0] / mean[1] == pytest.approx(0.08670588599)
    assert_allclose(np.sqrt(square / mean**2 - 1), [3.079379536, 1.495205278], rtol=1e-6)


def test_the_evidence_that_a_test_of_fit_starts_from():
    waits = one_unknown(dist.Gamma(2, 2), dist.Exponential, [0.7, 0.9, 1.0, 1.1, 1.2, 1.4, 0.8, 1.6])
    assert_log(bd.evidence(waits), -9.514315573)  # the embedding's follows from the factor, in test_choosing.py


@pytest.mark.slow
def test_posterior_means_where_the_support_moves():
    x = np.array([2.1, 0.7, 3.4, 1.5, 2.9, 1.0])
    assert bd.posterior(one_unknown(dist.LogFlat(), lambda t: dist.Uniform(0, t), x))["t"].mean == pytest.approx(4.08)

    @bd.model
    def two_sided():
        low, width = bd.sample("low", dist.Flat()), bd.sample("width", dist.LogFlat())
        bd.observe("x", dist.Uniform(low, bd.deterministic("high", low + width)), x)

    @bd.model
    def shifted():
        r, t = bd.sample("r", dist.LogFlat()), bd.sample("t", dist.Flat())
        bd.observe("x", dist.Truncated(dist.Laplace(t, 1 / r), low=t), x)

    for m, means in [(two_sided(), {"low": 0.025, "high": 4.075}), (shifted(), {"r": 0.6756756757, "t": 0.3916666667})]:
        fit = bd.fit(m, seed=0)
        for name, mean in means.items():
            assert_mean(fit[name], mean)


def test_plain_monte_carlo_of_a_tail_has_the_binomial_variance():
    m = bd.model(lambda: bd.sample("t", dist.Normal(0, 1)))()
    found = bd.importance(m, {"t": dist.Normal(0, 1)}, draws=400_000, seed=0)
    variance = found.mcse(lambda draw: draw["t"] > 3) ** 2 * 400_000
    assert variance == pytest.approx(0.001348075807, abs=LARGEST_Z * np.sqrt(0.00135 / 400_000))


@pytest.mark.slow
def test_the_acceptance_rates_of_random_walks_and_independent_proposals():
    @bd.model
    def normals():
        for name in kernels:
            bd.sample(name, dist.Normal(0, 1))

    scales = [1.5, 2.4, 10]
    kernels = {f"walk {s}": bd.kernels.RandomWalk(s) for s in scales}
    kernels |= {f"independent {s}": bd.kernels.Independence(dist.Normal(0, s)) for s in scales}
    fit = bd.fit(normals(), seed=0, draws=10_000, kernels=kernels)
    moved = np.stack([fit[name].diff("draw") != 0 for name in kernels], axis=-1)
    assert_mean(moved, [0.5903344706, 0.4422841232, 0.1256659164, 0.7486681672, 0.5026636655, 0.1269020697])


def test_the_transitions_of_metropolis_hastings_on_three_states():
    q, weights = np.array([[0, 0.5, 0.5], [0.8, 0, 0.2], [0.3, 0.7, 0]]), np.array([1, 2, 5]) / 8
    m = bd.model(lambda: bd.sample("k", dist.Categorical(weights)))()
    kernel = bd.kernels.Metropolis(lambda k: dist.Categorical(jnp.asarray(q)[k]))
    states = np.eye(3)[bd.fit(m, seed=0, draws=10_000, kernels={"k": kernel})["k"]]
    transition = np.array([[0, 0.5, 0.5], [0.25, 0.55, 0.2], [0.1, 0.08, 0.82]])
    assert_mean(states[:, :-1, :, None] * states[:, 1:, None, :], weights[:, None] * transition)


@pytest.mark.slow
def test_gibbs_on_a_bivariate_normal_is_an_autoregression():
    @bd.model
    def pair():
        bd.sample("b", dist.Normal(0.9 * bd.sample("a", dist.Normal(0, 1)), 0.19**0.5))

    kernels = {
        "a": bd.kernels.Gibbs(lambda values: dist.Normal(0.9 * values["b"], 0.19**0.5)),
        "b": bd.kernels.Gibbs(lambda values: dist.Normal(0.9 * values["a"], 0.19**0.5)),
    }
    fit = bd.fit(pair(), seed=0, draws=25_000, kernels=kernels)
    a, b = fit["a"].values, fit["b"].values
    assert_mean((a - 0.9 * b) ** 2, 0.19)
    assert_mean(a[:, 1:] * a[:, :-1] - 0.81 * a[:, :-1] ** 2, 0)
    # An ESS summed over about 50 lags either way has a relative variance of 2 * 101 / draws.
    assert fit.summary().loc["a", "ess_bulk"] / a.size == pytest.approx(
        0.1049723757, rel=LARGEST_Z * (202 / a.size) ** 0.5
    )


@pytest.mark.slow
def test_a_hierarchy_of_normal_means_and_variances():
    @bd.model
    def rows(x):
        m, tau = bd.sample("m", dist.Normal(0, 5)), bd.sample("tau", dist.LogNormal(0, 0.5))
        mu, v = bd.sample("mu", dist.Normal(m, tau), shape=3), bd.sample("v", dist.InverseGamma(3, 2), shape=3)
        bd.observe("x", dist.Normal(mu[:, None], v[:, None] ** 0.5), x)

    fit = bd.fit(rows([[1.2, 0.4, 2.0, 1.1], [3.1, 2.2, 4.5, 2.6], [-0.3, 0.9, 0.2, 0.6]]), seed=0, ess=4000)
    assert_mean(fit["m"], 1.469530973)
    assert_mean(fit["tau"], 1.241237848)
    assert_mean(fit["mu"], [1.215350407, 2.79868418, 0.498359837])
    assert_mean(fit["v"], [0.744479055, 1.063879636, 0.6970210518])
