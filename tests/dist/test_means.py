"""Means against SciPy, and against sums and integrals of SciPy's densities."""

import jax
import numpy as np
import pytest
from scipy import stats

from bayesdsl import dist
from bayesdsl.dist.means import mean_of
from bayesdsl.numerics.arrays import float64

T = dist.transforms


def within(law, low=None, high=None):
    return law.expect(lb=low, ub=high, conditional=True)


def mixture(*parts):
    return dist.MixtureGeneral(dist.Categorical(np.array([0.3, 0.7])), list(parts), support=dist.constraints.real)


CASES = {
    "a Normal far in its tail": (
        lambda: dist.Truncated(dist.Normal(1.0, 2.0), 61),
        stats.truncnorm(30, np.inf, 1, 2).mean,
    ),
    "NumPyro's truncated Normal": (
        lambda: dist.TruncatedNormal(1.0, 2.0, low=0, high=2.5),
        lambda: within(stats.norm(1, 2), 0, 2.5),
    ),
    "a Student t above": (
        lambda: dist.Truncated(dist.StudentT(2.5, 1.0, 2.0), 0),
        lambda: within(stats.t(2.5, 1, 2), 0),
    ),
    "a Cauchy between": (lambda: dist.Truncated(dist.Cauchy(1.0, 2.0), 0, 9), lambda: within(stats.cauchy(1, 2), 0, 9)),
    "a Weibull above": (
        lambda: dist.Truncated(dist.Weibull(2.0, 0.7), 1),
        lambda: within(stats.weibull_min(0.7, scale=2), 1),
    ),
    "a LogNormal below": (
        lambda: dist.Truncated(dist.LogNormal(0.0, 1.0), None, 3),
        lambda: within(stats.lognorm(1), 0, 3),
    ),
    "a positive Poisson": (lambda: dist.Truncated(dist.Poisson(0.8), 1), lambda: 0.8 / -np.expm1(-0.8)),
    "a negative binomial between": (
        lambda: dist.Truncated(dist.NegativeBinomial2(3.0, 2.0), 1, 6),
        lambda: within(stats.nbinom(2, 0.4), 1, 6),
    ),
    "a binomial between": (
        lambda: dist.Truncated(dist.Binomial(12, 0.3), 2, 7),
        lambda: within(stats.binom(12, 0.3), 2, 7),
    ),
    "a geometric above": (lambda: dist.Truncated(dist.Geometric(0.25), 2), lambda: 5),
    "a half-Normal above": (lambda: dist.Truncated(dist.HalfNormal(2.0), 1), lambda: within(stats.halfnorm(0, 2), 1)),
    "Gompertz": (lambda: dist.Gompertz(0.01, 0.1), stats.gompertz(0.01, scale=10).mean),
    "zero-inflated": (lambda: dist.ZeroInflatedDistribution(dist.Gamma(3.0, 2.0), gate=0.2), lambda: 1.2),
    "a hurdle": (lambda: dist.HurdlePoisson(0.2, 1.5), lambda: 0.8 * 1.5 / -np.expm1(-1.5)),
    "a truncated mixture": (
        lambda: dist.Truncated(mixture(dist.Normal(0.0, 1.0), dist.Exponential(1.0)), 0),
        lambda: (0.15 * np.sqrt(2 / np.pi) + 0.7) / 0.85,
    ),
    "folded": (lambda: dist.FoldedDistribution(dist.Normal(1.0, 2.0)), stats.foldnorm(0.5, scale=2).mean),
    "logit-Normal": (
        lambda: dist.TransformedDistribution(dist.Normal(1.0, 2.0), T.SigmoidTransform()),
        lambda: stats.norm(1, 2).expect(lambda x: (1 + np.tanh(x / 2)) / 2),
    ),
    "log-logistic": (
        lambda: dist.TransformedDistribution(dist.Logistic(0.0, 0.5), T.ExpTransform()),
        stats.fisk(2).mean,
    ),
}
NONE = {
    "a Cauchy above": lambda: dist.Truncated(dist.Cauchy(0.0, 1.0), 0),
    "a Student t above": lambda: dist.Truncated(dist.StudentT(0.9), 0),
    "log-t": lambda: dist.TransformedDistribution(dist.StudentT(30.0, 0.0, 0.1), T.ExpTransform()),
    "log-logistic": lambda: dist.TransformedDistribution(dist.Logistic(0.0, 1.0), T.ExpTransform()),
    "a mixture with a Cauchy": lambda: mixture(dist.Normal(), dist.Cauchy()),
}


def mean(make):
    with float64():
        return float(jax.jit(lambda: mean_of(make()))())


@pytest.mark.parametrize("name", CASES)
def test_the_mean_is_right(name):
    make, exact = CASES[name]
    assert mean(make) == pytest.approx(exact(), rel=1e-6)


@pytest.mark.parametrize("name", NONE)
def test_tails_that_are_too_heavy_give_no_number(name):
    assert not np.isfinite(mean(NONE[name]))
