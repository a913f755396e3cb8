"""Vectors of states, some of which have no noise, fitted and forecast against a Kalman filter."""

import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_mean, assert_moments
from scipy import special, stats

import bayesdsl as bd
from bayesdsl import dist

Y, AHEAD = np.cumsum(np.random.default_rng(0).normal(size=25)), 3
FORMS = {
    "smooth trend": lambda theta, xp: (xp.array([[1.0, 1], [0, 1]]), xp.sqrt(xp.array([0, theta]))),
    "lag": lambda theta, xp: (xp.array([[theta, 0.3], [1, 0]]), np.array([1.0, 0])),
}


def kalman(move, noise):
    """The log likelihood, and the mean and variance of the last forecast."""
    mean, covariance, log_likelihood = np.zeros(2), np.eye(2), 0.0
    for y in [*Y, *[None] * (AHEAD - 1)]:
        if y is not None:
            variance = covariance[0, 0] + 1
            log_likelihood += stats.norm.logpdf(y, mean[0], variance**0.5)
            gain = covariance[0] / variance
            mean, covariance = mean + gain * (y - mean[0]), covariance - np.outer(gain, gain) * variance
        mean, covariance = move @ mean, move @ covariance @ move.T + np.diag(noise**2)
    return log_likelihood, mean[0], covariance[0, 0] + 1


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_the_fit_and_the_forecast_are_those_of_the_filter(form):
    @bd.model
    def series(length, y=None):
        move, noise = FORMS[form](bd.sample("theta", dist.Uniform(0, 1)), jnp)
        first = dist.Normal(jnp.zeros(2), 1).to_event(1)
        x = bd.sample("x", dist.Markov(first, lambda x: dist.Normal(move @ x, noise).to_event(1), length))
        bd.observe("y", dist.Normal(x[:, 0], 1), y)

    grid = np.linspace(0, 1, 401)[1::2]
    logs, means, variances = np.transpose([kalman(*FORMS[form](theta, np)) for theta in grid])
    weights, fit = special.softmax(logs), bd.fit(series(len(Y), Y), seed=0)
    assert_mean(fit["theta"], weights @ grid)
    forecast, mean = bd.predict(series(len(Y) + AHEAD), fit, seed=0), weights @ means
    np.testing.assert_array_equal(forecast["x"][:, :, : len(Y)], fit["x"])
    assert_moments(forecast["y"][..., -1], mean, np.sqrt(weights @ (variances + (means - mean) ** 2)))
