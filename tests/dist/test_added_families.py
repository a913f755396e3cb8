"""The families that NumPyro lacks, against SciPy; and their fits, against quadrature."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy import special, stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.dist import variates
from bayesdsl.dist.masses import log_tails
from bayesdsl.numerics.arrays import float64


def halved(df, scale):
    whole = stats.t(df, scale=scale)
    mean = 2 * whole.expect(lb=0)
    return SimpleNamespace(
        logpdf=lambda x: whole.logpdf(x) + np.log(2),
        cdf=lambda x: stats.f.cdf((x / scale) ** 2, 1, df),
        sf=lambda x: 2 * whole.sf(x),
        ppf=lambda q: whole.isf((1 - q) / 2),
        stats=lambda _: (mean, whole.var() - mean**2),
    )


FAMILIES = {
    "HalfStudentT": (halved, [(3.0, 2.5), (30.0, 0.1)]),
    "SkewNormal": (lambda loc, scale, a: stats.skewnorm(a, loc, scale), [(1.0, 2.0, 4.0), (0.0, 1.0, -0.5), (0, 1, 0)]),
    "ExGaussian": (lambda m, s, rate: stats.exponnorm(1 / (s * rate), m, s), [(0.4, 0.05, 5.0), (0.0, 2.0, 3.0)]),
    "InverseGaussian": (lambda m, shape: stats.invgauss(m / shape, scale=shape), [(2.0, 3.0), (0.5, 200.0)]),
    "GeneralizedExtremeValue": (
        lambda loc, scale, xi: stats.genextreme(-xi, loc, scale),
        [(1.0, 2.0, 0.2), (0.0, 1.0, -0.4), (0.0, 1.0, 0.0), (0.0, 1.0, 0.004)],
    ),
    "Hypergeometric": (stats.hypergeom, [(50, 20, 40), (100_000, 3000, 2000), (9, 8, 4)]),
}


def at_once(name, function):
    """For all the members of a family, as one batch."""
    with float64():
        found = jax.jit(lambda at: function(getattr(dist, name)(*at)))(np.array(FAMILIES[name][1]).T)
    make, members = FAMILIES[name]
    return [make(*each) for each in members], jax.tree.map(np.asarray, found)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_density_tails_moments_and_variates_are_scipys(name):
    make, members = FAMILIES[name]
    shares = np.array([1e-7, 0.02, 0.3, 0.5, 0.8, 0.999, 1 - 1e-7])
    x = np.array([make(*each).ppf(shares) for each in members]).T

    def everything(d):
        draws = variates.sample(jax.random.key(0), d.expand((20_000, *d.batch_shape)))
        return d.log_prob(x), *log_tails(d, x), d.mean, d.variance, d.icdf(shares[1:-1, None]), draws

    laws, found = at_once(name, everything)
    for k, law in enumerate(laws):
        density, below, above, mean, variance, quantiles, draws = (each[..., k] for each in found)
        is_count = name == "Hypergeometric"
        np.testing.assert_allclose(density, (law.logpmf if is_count else law.logpdf)(x[:, k]), 1e-8, 1e-8)
        np.testing.assert_allclose(np.exp([below, above]), [law.cdf(x[:, k]), law.sf(x[:, k])], 1e-6)
        np.testing.assert_allclose([mean, variance], law.stats("mv"), 1e-5, 1e-12)
        np.testing.assert_allclose(quantiles, x[1:-1, k], 1e-6, 1e-9)
        tried = np.unique(draws)[:: 1 if is_count else 200]
        gaps = stats.ecdf(draws).cdf.evaluate(tried) - law.cdf(tried)
        assert np.abs(gaps).max() < stats.kstwo.isf(1e-4, len(draws))


def compiled(function):
    with float64():
        return jax.tree.map(np.asarray, jax.jit(function)())


def test_ends_of_the_support_and_moments_that_do_not_exist():
    def at_the_ends():
        half, bounded = dist.HalfStudentT(3, 2), dist.GeneralizedExtremeValue(0.0, 1.0, np.array([0.5, -0.5]))
        outside = half.log_prob(-1.0), dist.InverseGaussian(1, 1).log_prob(0.0), *bounded.log_prob(np.array([-2, 3]))
        return (
            half.log_prob(0.0),
            outside,
            bounded.cdf(np.array([-3, 3])),
            (dist.HalfStudentT(1).mean, bounded.variance[0]),
        )

    at_zero, outside, shares, moments = compiled(at_the_ends)
    assert at_zero == pytest.approx(np.log(2 * stats.t.pdf(0, 3, scale=2)))
    assert np.isneginf(outside).all() and shares.tolist() == [0, 1] and np.isposinf(moments).all()


def test_zero_one_inflated_beta_has_probabilities_at_its_ends():
    x, inner = np.array([0, 0.3, 1]), stats.beta(0.4, 1.6)

    def facts():
        d = dist.ZeroOneInflatedBeta(0.2, 2.0, 0.3, 0.25)
        return d.log_prob(x), d.cdf(x), (d.mean, d.variance)

    (logs, shares, moments), (mean, square) = compiled(facts), (0.075 + 0.7 * inner.moment(k) for k in (1, 2))
    np.testing.assert_allclose(np.exp(logs), [0.225, 0.7 * inner.pdf(0.3), 0.075])
    np.testing.assert_allclose(shares, [0.225, 0.225 + 0.7 * inner.cdf(0.3), 1])
    np.testing.assert_allclose(moments, [mean, square - mean**2])


@pytest.mark.parametrize(
    ("law", "y", "words"),
    [
        (lambda: dist.Hypergeometric(10, 12, 3), 1, "successes of Hypergeometric must be at most its total"),
        (lambda: dist.Hypergeometric(10, 8, 5), 2, "not a whole number from 3 to 5"),
        (lambda: dist.InverseGaussian(1, 1), 0.0, "outside the support of InverseGaussian"),
        (lambda: dist.ZeroOneInflatedBeta(0.5, 2, 0.1, 0.5), 1.5, "not a number from 0 to 1"),
    ],
)
def test_bad_parameters_and_data_are_named(law, y, words):
    with pytest.raises(bd.ModelError, match=words):
        bd.model(lambda y: bd.observe("y", law(), y))(y)


def assert_fits(m, name, grid, log_density):
    fit, weights = bd.fit(m, seed=0), special.softmax(log_density)
    row = fit.summary().loc[name]
    assert not fit.problems and abs(row["mean"] - weights @ grid) < 4 * row["mcse"]


@pytest.mark.slow
def test_the_shape_of_censored_maxima_moves_their_support():
    y = stats.genextreme.rvs(0.2, size=40, random_state=0)

    @bd.model
    def floods(y):
        xi = bd.sample("xi", dist.SkewNormal(0, 0.4, -1))
        bd.observe("y", dist.GeneralizedExtremeValue(0, 1, xi), y, censored=(2, None))

    xi = np.linspace(-1, 1, 2001)
    seen = stats.genextreme.logpdf(y[y < 2, None], -xi).sum(0) + (y >= 2).sum() * stats.genextreme.logsf(2, -xi)
    assert_fits(floods(np.where(y < 2, y, np.nan)), "xi", xi, seen + stats.skewnorm.logpdf(xi, -1, 0, 0.4))


@pytest.mark.slow
def test_the_size_of_a_population_from_recaptures():
    @bd.model
    def recapture(marked_again):
        size = bd.sample("size", dist.DiscreteUniform(20, 300))
        bd.observe("marked_again", dist.Hypergeometric(size, 30, 25), marked_again)

    size = np.arange(47, 301)
    assert_fits(recapture(8), "size", size, stats.hypergeom.logpmf(8, size, 30, 25))
