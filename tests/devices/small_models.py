"""Models with known posteriors, for the tests of where chains run."""

import numpy as np

import bayesdsl as bd
from bayesdsl import dist

HOURS = [94.3, 15.7, 62.9, 126, 5.24, 31.4, 1.05, 1.05, 2.1, 10.5]
FAILURES = [5, 1, 5, 14, 3, 19, 1, 1, 4, 22]
PUMP_MEANS = {"alpha": 0.697168642, "beta": 0.9268070524}  # by quadrature


@bd.model
def pumps(hours=HOURS, failures=FAILURES):
    alpha = bd.sample("alpha", dist.Exponential(1.0))
    beta = bd.sample("beta", dist.Gamma(0.1, 1.0))
    rate = bd.sample("rate", dist.Gamma(alpha, beta), shape=len(hours))
    bd.observe("failures", dist.Poisson(rate * np.asarray(hours)), failures)


@bd.model
def normal_mean():
    """The posterior is Normal(2, 1 / 2 ** 0.5)."""
    mu = bd.sample("mu", dist.Normal(0, 1))
    bd.observe("y", dist.Normal(mu, 1), 4.0)


@bd.model
def _mixture(y):
    w = bd.sample("w", dist.Dirichlet(np.ones(6)))
    mu = bd.sample("mu", dist.Normal(8.0 * np.arange(6), 1.0))
    z = bd.sample("z", dist.Categorical(w), shape=len(y))
    bd.observe("y", dist.Normal(mu[z], 1), y)


def mixture(rows):
    rng = np.random.default_rng(0)
    return _mixture(rng.normal(8.0 * rng.integers(6, size=rows)))
