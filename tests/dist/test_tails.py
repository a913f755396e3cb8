"""Distribution functions and truncated variates against SciPy, far into the tails."""

import jax
import numpy as np
import pytest
from scipy import integrate, special, stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.dist import transforms, variates
from bayesdsl.dist.masses import log_cdf, log_mass, log_sf
from bayesdsl.dist.scoring import unvalidated
from bayesdsl.numerics.random import RandomStream

POINTS = np.array([-np.inf, -30, -1, 0, 1e-9, 0.3, 0.999, 1, 2.5, 7, 30, 200, np.inf])
# Each is a function of a parameter, and SciPy's at 2.
LAWS = {
    "Normal": (lambda s: dist.Normal(1, s), stats.norm(1, 2)),
    "LogNormal": (lambda s: dist.LogNormal(0, s), stats.lognorm(2)),
    "Weibull": (lambda s: dist.Weibull(3, s), stats.weibull_min(2, 0, 3)),
    "Exponential": (dist.Exponential, stats.expon(0, 0.5)),
    "Gamma": (lambda s: dist.Gamma(s, s), stats.gamma(2, 0, 0.5)),
    "InverseGamma": (lambda s: dist.InverseGamma(s, 3), stats.invgamma(2, 0, 3)),
    "Beta": (lambda s: dist.Beta(s, 10 * s), stats.beta(2, 20)),
    "StudentT": (lambda s: dist.StudentT(s, s - 1.7, 3), stats.t(2, 0.3, 3)),
    "Cauchy": (lambda s: dist.Cauchy(1, s), stats.cauchy(1, 2)),
    "Laplace": (lambda s: dist.Laplace(1, s), stats.laplace(1, 2)),
    "SoftLaplace": (lambda s: dist.SoftLaplace(1, s), stats.hypsecant(1, 2)),
    "AsymmetricLaplace": (lambda s: dist.AsymmetricLaplace(1, 3, s), stats.laplace_asymmetric(2, 1, 3)),
    "Logistic": (lambda s: dist.Logistic(1, s), stats.logistic(1, 2)),
    "Gumbel": (lambda s: dist.Gumbel(1, s), stats.gumbel_r(1, 2)),
    "Gompertz": (lambda s: dist.Gompertz(s, 0.1), stats.gompertz(2, 0, 10)),
    "Pareto": (lambda s: dist.Pareto(0.5, s), stats.pareto(2, 0, 0.5)),
    "Dagum": (lambda s: dist.Dagum(s, 3, 4), stats.burr(3, 2, 0, 4)),
    "Levy": (lambda s: dist.Levy(0, s), stats.levy(0, 2)),
    "HalfNormal": (dist.HalfNormal, stats.halfnorm(0, 2)),
    "HalfCauchy": (dist.HalfCauchy, stats.halfcauchy(0, 2)),
    "Uniform": (lambda s: dist.Uniform(-1, s), stats.uniform(-1, 3)),
    "Poisson": (lambda s: dist.Poisson(10 * s), stats.poisson(20)),
    "Binomial": (lambda s: dist.Binomial(40, s / 5), stats.binom(40, 0.4)),
    "Geometric": (lambda s: dist.Geometric(s / 5), stats.geom(0.4, -1)),
    "NegativeBinomial2": (lambda s: dist.NegativeBinomial2(3, s), stats.nbinom(2, 0.4)),
    "BetaBinomial": (lambda s: dist.BetaBinomial(s, 3, 9), stats.betabinom(9, 2, 3)),
    "folded": (lambda s: dist.FoldedDistribution(dist.Normal(1, s)), stats.foldnorm(0.5, 0, 2)),
    "reflected": (
        lambda s: dist.TransformedDistribution(dist.Weibull(3, s), transforms.AffineTransform(1, -1)),
        stats.weibull_max(2, 1, 3),
    ),
    "mixture": (
        lambda s: dist.Mixture(dist.Categorical(np.ones(2)), dist.Exponential(s * np.ones(2))),
        stats.expon(0, 0.5),
    ),
    "truncated": (lambda s: dist.Truncated(dist.Normal(-60, s), 0.1, 3), stats.truncnorm(30.05, 31.5, -60, 2)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LAWS)
def test_both_tails_and_their_slopes(name):
    make, law = LAWS[name]

    def tails(s, x, upper):
        return jax.numpy.where(upper, log_sf(make(s), x), log_cdf(make(s), x))

    with jax.enable_x64(), unvalidated(), np.errstate(all="ignore"):
        x, upper = np.tile(POINTS, 2), np.repeat([False, True], len(POINTS))
        run = jax.jit(jax.vmap(jax.value_and_grad(tails), (None, 0, 0)))
        (values, slopes), (more, _), (less, _) = (map(np.asarray, run(s, x, upper)) for s in (2.0, 2 + 1e-6, 2 - 1e-6))
        expected, differences = np.where(upper, law.logsf(x), law.logcdf(x)), (more - less) / 2e-6
    known = np.isfinite(expected)  # SciPy underflows sooner
    np.testing.assert_allclose(values[known], expected[known], rtol=1e-7, atol=1e-12)
    assert (values[~known] < -700).all() and np.isfinite(slopes).all()
    np.testing.assert_allclose(slopes[known], differences[known], rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_tails_beyond_the_least_float():
    with jax.enable_x64():
        assert log_sf(dist.Gamma(2.0, 1.0), 5000.0) == pytest.approx(np.log(5001) - 5000, rel=1e-13)
        counts = stats.poisson(3).logpmf(np.arange(1001, 1100))
        assert log_sf(dist.Poisson(3.0), 1000) == pytest.approx(special.logsumexp(counts), rel=1e-12)
        assert log_cdf(dist.Poisson(1e6), 1e6) == pytest.approx(stats.poisson(1e6).logcdf(1e6), rel=1e-7)


@pytest.mark.parametrize("name", ["Normal", "Gamma"])
def test_intervals_wide_and_narrow(name):
    make, law = LAWS[name]
    low = np.array([0.5, 0.5, 0.5, 60, 60])
    high = low + np.array([2, 1e-5, 1e-13, 1, 1e-10])
    means = [
        integrate.quad(lambda t, a=a, b=b: law.pdf(a + t * (b - a)), 0, 1)[0] for a, b in zip(low, high, strict=True)
    ]
    with jax.enable_x64():
        found = jax.jit(lambda: log_mass(make(2.0), low, high))()
    np.testing.assert_allclose(found, np.log(means * (high - low)), rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        ("Normal", 61, np.inf),
        ("Weibull", 30, np.inf),
        ("LogNormal", 0, 1e-20),
        ("Gamma", 100, 101),
        ("StudentT", -5, 2),
        ("Cauchy", -5, 200),
        ("Poisson", 99.5, 103),
        ("Binomial", 0, 2),
    ],
)
def test_truncated_variates(name, low, high):
    make, law = LAWS[name]
    with jax.enable_x64():
        d = jax.tree.map(lambda leaf: leaf, dist.Truncated(make(2.0), low, high)).expand((4000,))
        draws = np.asarray(jax.jit(lambda key: variates.draw(RandomStream(key), d))(np.uint64(1)))
    assert (low <= draws).all() and (draws <= high).all()
    tail = law.sf if low > law.median() else law.cdf
    start = np.ceil(low) - 1 if d.is_discrete else low
    points = np.unique(draws)
    expected = (tail(points) - tail(start)) / (tail(high) - tail(start))
    gap = np.abs(np.searchsorted(np.sort(draws), points, "right") / len(draws) - expected).max()
    assert gap < stats.kstwo(len(draws)).isf(1e-5)


def test_a_family_with_no_distribution_function_is_refused():
    with pytest.raises(bd.ModelError, match="VonMises has no distribution function"):
        dist.Truncated(dist.VonMises(0, 1), low=0)
    with pytest.raises(bd.ModelError, match="Only a scalar"):
        dist.Truncated(dist.Dirichlet(np.ones(3)), low=0)
