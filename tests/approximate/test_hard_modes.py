"""Nonlinear least squares, ODEs, and labels that are summed out, against SciPy and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import bayesdsl as bd
from bayesdsl import dist

POSITIVE = dist.Flat(dist.constraints.positive)
TIMES, DECAYED = np.arange(6.0), np.array([3.1, 1.75, 1.15, 0.62, 0.43, 0.22])


@bd.model
def curve(f, x, y, prior, count):
    b = [bd.sample(f"b{k}", prior) for k in range(count)]
    bd.observe("y", dist.Normal(f(b, x, jnp), bd.sample("sd", dist.LogFlat())), y)


def saturating(b, x, xp):
    return b[0] * (1 - xp.exp(-b[1] * x))


def logistic(b, x, xp):
    return b[0] / (1 + xp.exp((b[1] - x) / b[2]))


def peak(b, x, xp):
    return b[0] * xp.exp(-(((x - b[1]) / b[2]) ** 2))


def least_squares(f, truth, x, noise):
    """Made-up data, and the fit to them from the truth."""
    y = f(truth, x, np) + noise * np.random.default_rng(0).normal(size=len(x))
    found = optimize.least_squares(lambda t: (f(t * truth, x, np) - y) / noise, np.ones(len(truth)), method="lm")
    return y, found.x * truth


@pytest.mark.slow
@pytest.mark.parametrize(
    ("f", "truth", "x", "noise", "prior"),
    [
        (saturating, [2e-7, 3e6], np.linspace(1e-7, 1e-6, 14), 2e-9, POSITIVE),
        (saturating, [239, 5.5e-4], np.linspace(80, 760, 14), 0.1, POSITIVE),
        (logistic, [3e8, 1950, 30], np.linspace(1800, 2000, 21), 4e6, dist.Flat()),
        (peak, [0.4, 451, 4], np.linspace(400, 500, 35), 0.007, dist.LogNormal(0, 0.1)),
    ],
)
def test_least_squares_in_awkward_units_and_far_from_the_prior(f, truth, x, noise, prior):
    y, expected = least_squares(f, truth, x, noise)
    found = bd.mle(curve(f, x, y, prior, len(truth)))
    assert_allclose([found.values[f"b{k}"] for k in range(len(truth))], expected, rtol=1e-4)
    assert not found.problems


@pytest.mark.slow
@pytest.mark.parametrize(
    ("y", "cause"), [(5 - TIMES**2 / 50, "'b1' goes to infinity"), (1 + TIMES + TIMES**2 / 9, "rising.*'b0'")]
)
def test_data_that_no_saturating_curve_fits_best_are_refused(y, cause):
    with pytest.raises(bd.ModelError, match=cause):
        bd.mle(curve(saturating, 1 + TIMES, y, POSITIVE, 2))


def test_a_mode_very_near_a_bound_stays_inside():
    found = bd.map_estimate(bd.model(lambda: bd.sample("x", dist.Gamma(np.array([1 + 1e-6, 3]), 1)))())
    assert_allclose(found.values["x"], [1e-6, 2], rtol=1e-5)
    assert not found.boundary


def solved(start, rate):
    return odeint(lambda u, t, rate: -rate * u, start, TIMES, rate, rtol=1e-6, atol=1e-6)


@jax.custom_vjp
def called_back(start, rate):
    shape = jax.ShapeDtypeStruct(TIMES.shape, jnp.result_type(rate))
    return jax.pure_callback(lambda a, k: (a * np.exp(-k * TIMES)).astype(k.dtype), shape, start, rate)


called_back.defvjp(
    lambda start, rate: ((path := called_back(start, rate)), (start, path)),
    lambda kept, g: (g @ kept[1] / kept[0], -g @ (TIMES * kept[1])),
)


@pytest.mark.slow
@pytest.mark.parametrize("path", [solved, called_back])
def test_a_density_with_only_a_reverse_mode_derivative(path):
    @bd.model
    def decay():
        bd.observe("y", dist.Normal(path(bd.sample("a", dist.Normal(0, 10)), bd.sample("k", POSITIVE)), 0.05), DECAYED)

    a, k = optimize.curve_fit(lambda t, a, k: a * np.exp(-k * t), TIMES, DECAYED, [3, 0.5])[0]
    e = np.exp(-k * TIMES)
    first, second = np.array([e, -a * TIMES * e]), np.array([[0 * e, -TIMES * e], [-TIMES * e, a * TIMES**2 * e]])
    found = bd.mle(decay())
    assert_allclose([found.values["a"], found.values["k"]], [a, k], rtol=1e-4)
    assert_allclose(found.information, (first @ first.T - second @ (DECAYED - a * e)) / 0.05**2, rtol=1e-3)


@pytest.mark.slow
def test_a_ridge_in_an_ode_is_said():
    @bd.model
    def two_exits():
        bd.observe("y", dist.Normal(solved(3.0, bd.sample("k", POSITIVE, shape=2).prod()), 0.05), DECAYED)

    with pytest.warns(bd.FitWarning, match="ridge in 'k'"):
        bd.mle(two_exits())


def test_init_is_checked_and_breaks_a_tie():
    @bd.model
    def mirrored():
        bd.observe("y", dist.Normal(bd.sample("x", dist.Uniform(-5, 5)) ** 2, 0.1), 4.0)

    for verb in (bd.map_estimate, bd.mle):
        assert_allclose([verb(mirrored(), init={"x": x}).values["x"] for x in (-1, 1)], [-2, 2])
    for init, cause in (
        ({"x": 7}, "outside its support"),
        ({"w": 1}, "'w'"),
        ([1], "maps sites"),
        ({"x": [1, 2]}, "shape"),
    ):
        with pytest.raises(bd.ModelError, match=cause):
            bd.laplace(mirrored(), init=init)


@pytest.mark.slow
def test_the_labels_of_a_mixture_are_summed_out():
    y = np.random.default_rng(0).normal(np.repeat([-1.5, 1.5], [40, 20]))

    @bd.model
    def mixture():
        w, mu = bd.sample("w", dist.Beta(2, 2)), bd.sample("mu", dist.Normal(np.array([-2.0, 2]), 1))
        bd.observe("y", dist.Normal(mu[bd.sample("z", dist.Bernoulli(w), shape=60)], 1), y)

    def likelihood(t):
        return np.log(stats.norm.pdf(y[:, None], t[1:]) @ [1 - t[0], t[0]]).sum()

    def posterior(t):
        return likelihood(t) + stats.beta.logpdf(t[0], 2, 2) + stats.norm.logpdf(t[1:], [-2, 2]).sum()

    best = [
        optimize.minimize(lambda t, f=f: -f(t), [0.3, -1, 1], method="Nelder-Mead", tol=1e-9)
        for f in (likelihood, posterior)
    ]
    found, normal = bd.mle(mixture()), bd.laplace(mixture())
    assert_allclose([found.log_likelihood, normal.log_density], [-each.fun for each in best])
    assert_allclose(np.sort(found.values["mu"]), best[0].x[1:], rtol=1e-5)
    assert normal.names == ("w", "mu[0]", "mu[1]")


@pytest.mark.slow
def test_hidden_states_are_summed_out():
    y = np.random.default_rng(0).normal(3.0 * (np.arange(80) // 10 % 2))

    @bd.model
    def regimes():
        mu, stay = bd.sample("mu", dist.Normal(0, 10), shape=2), bd.sample("stay", dist.Beta(1, 1))
        z = bd.sample(
            "z", dist.Markov(dist.Bernoulli(0.01), lambda z: dist.Bernoulli(jnp.where(z, stay, 1 - stay)), 80)
        )
        bd.observe("y", dist.Normal(mu[z], 1), y)

    def cost(t):
        stay, emitted, forward = special.expit(t[2]), stats.norm.pdf(y[:, None], t[:2]), np.array([0.99, 0.01])
        for each in emitted:
            forward = (forward * each) @ [[stay, 1 - stay], [1 - stay, stay]]
        return -np.log(forward.sum())

    best, found = optimize.minimize(cost, [0, 3, 2]), bd.mle(regimes())
    assert_allclose([*found.values["mu"], special.logit(found.values["stay"])], best.x, atol=1e-4)
    assert_allclose(found.log_likelihood, -best.fun)


@pytest.mark.slow
def test_probabilities_that_are_lost_in_rounding_make_no_corner():
    cuts = np.linspace(-12, 12, 25)[:, None] + np.array([-0.5, 0.0, 0.7])
    truth = np.linspace(-9, 9, 4)
    grades = (np.random.default_rng(0).logistic(truth[:, None], 1 / 3, (4, 25))[..., None] > cuts).sum(-1)

    def chances(theta, sigmoid, xp):
        return -xp.diff(sigmoid(3 * (theta[:, None, None] - cuts)), axis=-1, prepend=1.0, append=0.0)

    @bd.model
    def graded():
        theta = bd.sample("theta", dist.Normal(0, 10), shape=4)
        bd.observe("grade", dist.Categorical(chances(theta, jax.nn.sigmoid, jnp)), grades)

    def cost(theta):
        return -np.log(np.take_along_axis(chances(theta, special.expit, np), grades[..., None], -1)).sum()

    expected, found = optimize.minimize(cost, truth).x, bd.mle(graded())
    curvatures = [
        (cost(expected + step) - 2 * cost(expected) + cost(expected - step)) / 1e-6 for step in np.eye(4) / 1e3
    ]
    assert_allclose(found.values["theta"], expected, atol=1e-4)
    assert_allclose(np.diag(found.information), curvatures, rtol=1e-3)
    assert not found.problems
