"""Variates against SciPy's distribution functions. Each comparison fails by chance once in 100,000."""

import jax
import numpy as np
import pytest
from numpyro.distributions.distribution import validation_enabled
from scipy import special, stats

from bayesdsl import dist
from bayesdsl.dist import variates
from bayesdsl.numerics.random import RandomStream

SIZE, LEVEL = 20_000, 1e-5
COV = np.array([[2.0, 0.6], [0.6, 1.0]])


def drawn(function):
    with jax.enable_x64():
        return np.asarray(jax.jit(lambda key: function(RandomStream(key)))(np.uint64(1)))


def draws_of(make):
    with validation_enabled(False):
        return drawn(lambda random: variates.draw(random, make().expand((SIZE,))))


CONTINUOUS = {
    "Normal": (lambda: dist.Normal(1, 2), stats.norm(1, 2)),
    "StudentT": (lambda: dist.StudentT(0.7, 1, 2), stats.t(0.7, 1, 2)),
    "Gamma": (lambda: dist.Gamma(0.3, 2), stats.gamma(0.3, 0, 0.5)),
    "large Gamma": (lambda: dist.Gamma(1e12, 1), stats.norm(1e12, 1e6)),
    "InverseGamma": (lambda: dist.InverseGamma(3, 2), stats.invgamma(3, 0, 2)),
    "Beta": (lambda: dist.Beta(0.05, 2), stats.beta(0.05, 2)),
    "far tail": (lambda: dist.TruncatedNormal(0, 1, low=50), stats.truncnorm(50, np.inf)),
    "far interval": (lambda: dist.TruncatedNormal(0, 1, low=-11, high=-10), stats.truncnorm(-11, -10)),
    "middle": (lambda: dist.TruncatedNormal(1, 2, high=2), stats.truncnorm(-np.inf, 0.5, 1, 2)),
    "mixture": (
        lambda: dist.Mixture(dist.Categorical(np.array([1, 1])), dist.Beta(np.array([1, 2]), np.array([2, 1]))),
        stats.uniform(),
    ),
    "mixture of families": (
        lambda: dist.MixtureGeneral(
            dist.Categorical(np.array([1, 3])), [dist.Uniform(0, 1), dist.Uniform(1, 4)], support=dist.constraints.real
        ),
        stats.uniform(0, 4),
    ),
}
DISCRETE = {
    "Poisson": (lambda: dist.Poisson(3), stats.poisson(3)),
    "Poisson below the switch": (lambda: dist.Poisson(30), stats.poisson(30)),
    "Poisson above the switch": (lambda: dist.Poisson(30.7), stats.poisson(30.7)),
    "Poisson by jax.random": (lambda: type("Own", (dist.Poisson,), {})(3.0), stats.poisson(3)),
    "large Poisson": (lambda: dist.Poisson(1e8), stats.poisson(1e8)),
    "Bernoulli": (lambda: dist.Bernoulli(0.3), stats.bernoulli(0.3)),
    "Binomial": (lambda: dist.Binomial(10, 0.7), stats.binom(10, 0.7)),
    "large Binomial": (lambda: dist.Binomial(10**8, 0.3), stats.binom(10**8, 0.3)),
    "rare Binomial": (lambda: dist.Binomial(10**10, logits=-22.0), stats.binom(10**10, special.expit(-22))),
    "Geometric": (lambda: dist.Geometric(0.2), stats.geom(0.2, -1)),
    "NegativeBinomial": (lambda: dist.NegativeBinomial(3, 0.4), stats.nbinom(3, 0.6)),
    "NegativeBinomial2": (lambda: dist.NegativeBinomial2(1e8, 1e8), stats.nbinom(1e8, 0.5)),
    "Categorical": (lambda: dist.Categorical(np.array([1, 2, 1, 0])), stats.binom(2, 0.5)),
    "zero-inflated": (lambda: dist.ZeroInflatedPoisson(0.0, 1e8), stats.poisson(1e8)),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous(name):
    make, law = CONTINUOUS[name]
    assert stats.kstest(draws_of(make), law.cdf).pvalue > LEVEL


@pytest.mark.slow
@pytest.mark.parametrize("name", DISCRETE)
def test_discrete(name):
    make, law = DISCRETE[name]
    draws = draws_of(make)
    assert draws.dtype == np.int64
    spread_over_each_step = law.cdf(draws - 1) + np.random.default_rng(0).random(SIZE) * law.pmf(draws)
    assert stats.kstest(spread_over_each_step, "uniform").pvalue > LEVEL


def test_a_vast_poisson_rate_is_not_rounded():
    draws = draws_of(lambda: dist.Poisson(2.0**60))
    assert stats.kstest((draws - 2**60) / 2**30, "norm").pvalue > LEVEL
    assert stats.chisquare(np.bincount(draws % 8)).pvalue > LEVEL


def test_a_tiny_gamma_shape_gives_no_zero():
    draws = draws_of(lambda: dist.Gamma(0.001, 1))
    assert draws.min() > 0
    for point in (1e-250, 1e-20, 0.01):
        assert stats.binomtest((draws < point).sum(), SIZE, special.gammainc(0.001, point)).pvalue > LEVEL


@pytest.mark.slow
def test_dirichlet_and_multinomial():
    shares = draws_of(lambda: dist.Dirichlet(np.array([0.1, 1, 2])))
    assert stats.kstest(shares[:, 0], stats.beta(0.1, 3).cdf).pvalue > LEVEL
    counts = draws_of(lambda: dist.Multinomial(10**8, np.array([1, 0, 3])))
    assert (counts.sum(1) == 10**8).all()
    assert stats.kstest(counts[:, 0], stats.binom(10**8, 0.25).cdf).pvalue > LEVEL


@pytest.mark.slow
def test_wisharts():
    v, freedom, matrices = np.array([1.0, -2]), np.full(SIZE, 3.5), np.broadcast_to(COV, (SIZE, 2, 2))
    precision = np.linalg.inv(COV)
    for draws, scale in [
        (draws_of(lambda: dist.Wishart(3.5, COV)), COV),
        (np.linalg.inv(draws_of(lambda: dist.InverseWishart(3.5, COV))), precision),
        (drawn(lambda random: variates.wishart(random, freedom, matrices)), precision),
        (np.linalg.inv(drawn(lambda random: variates.inverse_wishart(random, freedom, matrices))), precision),
    ]:
        assert stats.kstest(draws @ v @ v / (v @ scale @ v), stats.chi2(3.5).cdf).pvalue > LEVEL
