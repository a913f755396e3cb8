"""A probability that rounds to 0 or 1 still has its exact logarithm."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_moments, grid_moments
from jax.scipy.special import erf, ndtr
from scipy import special, stats

import bayesdsl as bd
from bayesdsl import dist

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


def test_a_softmax_that_underflows():
    m = bd.model(lambda: bd.observe("y", dist.Categorical(jax.nn.softmax(bd.sample("t", dist.Flat(), shape=2))), 1))()
    assert bd.log_density(m)({"t": [900.0, 0]}) == pytest.approx(-900)


def test_a_probit_with_an_outlier():
    x, y = np.r_[np.ones(2000), 20], np.arange(2001) < 1900
    m = bd.model(lambda: bd.observe("y", dist.Bernoulli(ndtr(bd.sample("t", dist.Normal(0, 10)) * x)), y))()

    def log_density(t):
        return 1900 * special.log_ndtr(t) + 100 * special.log_ndtr(-t) + special.log_ndtr(-20 * t) - t**2 / 200

    assert_moments(bd.fit(m, seed=0)["t"], *grid_moments(log_density, np.linspace(0, 2, 2000)))
