"""A probability that rounds to 0 or 1 still has its exact logarithm."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from checks import assert_moments, grid_moments
from jax.scipy.special import erf, ndtr
from scipy import special, stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.graph.evaluate import evaluate_on_host
from bayesdsl.numerics.arrays import float64
from bayesdsl.program.program import Program

LINKS = {
    "ndtr": (ndtr, stats.norm),
    "cdf": (lambda t: dist.Normal(0, 1).cdf(t), stats.norm),
    "erf": (lambda t: (1 + erf(t / np.sqrt(2))) / 2, stats.norm),
    "complement": (lambda t: 1 - jax.nn.sigmoid(-t), stats.logistic),
    "tanh": (lambda t: 0.5 + 0.5 * jnp.tanh(t / 2), stats.logistic),
    "cloglog": (lambda t: 1 - jnp.exp(-jnp.exp(t)), stats.gumbel_l),
    "cloglog by expm1": (lambda t: -jnp.expm1(-jnp.exp(t)), stats.gumbel_l),
}
AT = np.array([-60.0, -36, -9, -0.3, 0, 0.3, 9, 36, 60])


@pytest.mark.parametrize("link", LINKS)
def test_log_density_and_gradient_far_in_both_tails(link):
    function, law = LINKS[link]
    for y, sign, exact in ((1, 1, law.logcdf), (0, -1, law.logsf)):
        m = bd.model(lambda y: bd.observe("y", dist.Bernoulli(function(bd.sample("t", dist.Flat()))), y))(y)
        with jax.enable_x64():
            value, slope = map(
                np.array, jax.jit(jax.vmap(jax.value_and_grad(lambda t, m=m: bd.log_density(m)({"t": t}))))(AT)
            )
        np.testing.assert_allclose(value, exact(AT), rtol=1e-11, atol=1e-14)
        np.testing.assert_allclose(slope[:-2], sign * np.exp(law.logpdf(AT) - exact(AT))[:-2], rtol=1e-8, atol=1e-14)


def three(t):
    return jnp.stack([t, 0 * t, -t], -1)[None]


def share(t):
    return mp.exp(t) / (mp.exp(t) + 1 + mp.exp(-t))


def expit(t):
    return 1 / (1 + mp.exp(-t))


sigmoid = jax.nn.sigmoid
SPELLINGS = {
    "softmax": (lambda t: jax.nn.softmax(three(t))[0, 0], share),
    "one minus softmax": (lambda t: 1 - jax.nn.softmax(three(t))[0, 0], lambda t: 1 - share(t)),
    "softmax by hand": (lambda t: (jnp.exp(three(t)) / jnp.exp(three(t)).sum(1, keepdims=True))[0, 0], share),
    "log_softmax": (lambda t: jnp.exp(jax.nn.log_softmax(three(t)))[0, 0], share),
    "logsumexp": (lambda t: jnp.exp(three(t) - jax.nn.logsumexp(three(t), 1, keepdims=True))[0, 0], share),
    "two shares": (lambda t: (p := jax.nn.softmax(three(t)))[0, 1] + p[0, 2], lambda t: 1 - share(t)),
    "a sum of shares": (lambda t: jax.nn.softmax(three(t))[:, 1:].sum(-1)[0], lambda t: 1 - share(t)),
    "the last share": (lambda t: 1 - (p := jax.nn.softmax(three(t)))[0, 1] - p[0, 2], share),
    "Bradley-Terry": (lambda t: jnp.exp(t) / (jnp.exp(t) + jnp.exp(-t)), lambda t: expit(2 * t)),
    "Elo": (lambda t: 1 / (1 + 10 ** (-t)), lambda t: expit(t * mp.log(10))),
    "both": (lambda t: sigmoid(t) * ndtr(t / 3), lambda t: expit(t) * mp.ncdf(t / 3)),
    "either": (lambda t: 1 - (1 - sigmoid(t)) * (1 - sigmoid(2 * t)), lambda t: 1 - expit(-t) * expit(-2 * t)),
    "either by parts": (
        lambda t: sigmoid(t) + sigmoid(2 * t) - sigmoid(t) * sigmoid(2 * t),
        lambda t: 1 - expit(-t) * expit(-2 * t),
    ),
    "any of three": (lambda t: 1 - (1 - sigmoid(t)) ** 3, lambda t: 1 - expit(-t) ** 3),
    "guessing": (
        lambda t: (guess := jnp.sin(t) ** 2 / 2) + (1 - guess) * sigmoid(t),
        lambda t: 1 - (1 - mp.sin(t) ** 2 / 2) * expit(-t),
    ),
    "an average": (lambda t: 0.25 * sigmoid(t) + 0.75 * sigmoid(2 * t), lambda t: (expit(t) + 3 * expit(2 * t)) / 4),
    "a choice": (lambda t: jnp.where(t > 5, sigmoid(t), 1 - sigmoid(-t)), expit),
    "a table": (lambda t: jnp.stack([1 - sigmoid(t), sigmoid(t)])[(t < 100).astype(int)], expit),
    "between cutpoints": (lambda t: ndtr(t / 3 + 1) - ndtr(t / 3), lambda t: mp.ncdf(t / 3 + 1) - mp.ncdf(t / 3)),
    "differences": (
        lambda t: jnp.diff(jnp.r_[0.0, sigmoid(t + np.arange(2)), 1.0])[(t < 100).astype(int)],
        lambda t: expit(t + 1) - expit(t),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("y", [0, 1])
def test_other_spellings_of_a_probability(name, y):
    function, chance = SPELLINGS[name]

    def exact(t):
        return mp.log(chance(t) if y else 1 - chance(t))

    m = bd.model(lambda: bd.observe("y", dist.Bernoulli(function(bd.sample("t", dist.Flat()))), y))()
    with float64():
        value, slope = jax.jit(jax.vmap(jax.value_and_grad(lambda t: bd.log_density(m)({"t": t}))))(AT)
        sums = Program.of(m.statements).conditional(["t"])
        sampled = np.array([evaluate_on_host([sums], {"t": t})[0] for t in AT])
    with mp.workdps(150):
        expected, slopes = np.array([[exact(mp.mpf(t)), mp.diff(exact, t)] for t in AT], float).T
    np.testing.assert_allclose(value, expected, rtol=1e-10, atol=1e-14)
    np.testing.assert_allclose(slope, slopes, rtol=1e-8, atol=1e-13)
    np.testing.assert_allclose(sampled - sampled[4], expected - expected[4], rtol=1e-10, atol=1e-13)


def test_a_softmax_that_underflows():
    m = bd.model(lambda: bd.observe("y", dist.Categorical(jax.nn.softmax(bd.sample("t", dist.Flat(), shape=2))), 1))()
    assert bd.log_density(m)({"t": [900.0, 0]}) == pytest.approx(-900)


@pytest.mark.slow
def test_a_probit_with_an_outlier():
    x, y = np.r_[np.ones(2000), 20], np.arange(2001) < 1900
    m = bd.model(lambda: bd.observe("y", dist.Bernoulli(ndtr(bd.sample("t", dist.Normal(0, 10)) * x)), y))()

    def log_density(t):
        return 1900 * special.log_ndtr(t) + 100 * special.log_ndtr(-t) + special.log_ndtr(-20 * t) - t**2 / 200

    assert_moments(bd.fit(m, seed=0)["t"], *grid_moments(log_density, np.linspace(0, 2, 2000)))
