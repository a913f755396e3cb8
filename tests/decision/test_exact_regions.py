"""Exact regions against worked numbers, closed forms and SciPy's distribution functions."""

import math

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayesdsl as bd

Z = stats.norm.ppf(0.975)
SAMPLE = np.array([1.2, -0.4, 2.3, 0.9, 1.7, 0.1, 3.1, 1.4])
SQUARES = float(SAMPLE.var() * 8)
ARCSINE = math.sin(0.475 * math.pi / 2) ** 2
SMALL_POLE = stats.beta(0.1, 0.1).ppf(0.475)


def mixture(weights, components):
    return nd.MixtureSameFamily(nd.Categorical(jnp.array(weights)), components)


def root(distribution):
    return nd.TransformedDistribution(distribution, nd.transforms.PowerTransform(0.5))


KNOWN = {
    "mean": (lambda: nd.StudentT(7, SAMPLE.mean(), math.sqrt(SQUARES / 56)), [0.3443592454, 2.230640755]),
    "variance": (lambda: nd.InverseGamma(3.5, SQUARES / 2), [0.374405879, 4.148770487]),
    "sd": (lambda: root(nd.InverseGamma(3.5, SQUARES / 2)), [0.6626852845, 2.067047068]),
    "log-normal": (lambda: nd.LogNormal(1, 1), [0.07092406026, 14.09958759]),
    "pareto": (lambda: nd.Pareto(3.4, 6), [3.4, 5.601666506]),
    "exponential": (lambda: nd.Exponential(1), [0, math.log(20)]),
    "arcsine": (lambda: nd.Beta(0.5, 0.5), [0, ARCSINE, 1 - ARCSINE, 1]),
    "sharp poles": (lambda: nd.Beta(0.1, 0.1), [0, SMALL_POLE, 1 - SMALL_POLE, 1]),
    "sharper pole": (lambda: nd.Gamma(0.01, 1), [0, stats.gamma(0.01).ppf(0.95)]),
    "cauchy": (lambda: nd.Cauchy(), stats.cauchy.interval(0.95)),
    "heavier": (lambda: nd.StudentT(0.3), stats.t(0.3).interval(0.95)),
    "narrow": (lambda: nd.Normal(0, 1e-9), [-Z * 1e-9, Z * 1e-9]),
    "flat": (lambda: nd.Uniform(2, 4), [2.05, 3.95]),
    "truncated": (lambda: nd.TruncatedNormal(0.0, 1.0, low=10.0), [10, stats.truncnorm(10, np.inf).ppf(0.95)]),
    "far apart": (
        lambda: mixture([0.5, 0.5], nd.Normal(jnp.array([0.0, 1e4]), 0.01)),
        [-Z / 100, Z / 100, 1e4 - Z / 100, 1e4 + Z / 100],
    ),
    "steps": (
        lambda: nd.MixtureGeneral(
            nd.Categorical(jnp.array([0.75, 0.25])), [nd.Uniform(0, 1), nd.Uniform(1, 2)], support=nd.constraints.real
        ),
        [0, 1.8],
    ),
    "levy": (lambda: nd.Levy(2.0, 1.0), 2 + np.ravel(bd.hpd(stats.levy(), 0.95).intervals)),
    "histogram": (lambda: stats.rv_histogram(([1, 3, 0, 2], np.arange(5.0)), density=True)(), [0.3, 2, 3, 4]),
    "vague gamma": (lambda: stats.gamma(0.001), [0, stats.gamma(0.001).ppf(0.95)]),
    "scipy": (lambda: stats.invgamma(3.5, scale=SQUARES / 2), [0.374405879, 4.148770487]),
    "inner pole": (lambda: stats.dgamma(0.5, loc=3), stats.dgamma(0.5, loc=3).interval(0.95)),
}


@pytest.mark.parametrize("name", KNOWN)
def test_known_regions(name):
    build, ends = KNOWN[name]
    region = bd.hpd(build(), 0.95)
    assert_allclose(np.ravel(region.intervals), ends, rtol=1e-7)
    assert region.mass == 0.95
    assert not region.mcse.any()


@pytest.mark.parametrize("law", [stats.beta(0.5, 0.5), stats.gamma(0.01), stats.dgamma(0.5, loc=3), stats.t(0.3)])
def test_the_mass_is_exact_at_poles_and_in_heavy_tails(law):
    assert np.diff(law.cdf(bd.hpd(law, 0.9).intervals)).sum() == pytest.approx(0.9, abs=1e-12)


def test_far_location_keeps_its_width():
    assert_allclose(np.ravel(bd.hpd(nd.Normal(1e9, 1), 0.95).intervals) - 1e9, [-Z, Z], atol=1e-6)


@pytest.mark.parametrize("prob", [1e-6, 0.5, 1 - 1e-7])
def test_any_prob(prob):
    assert_allclose(bd.hpd(stats.norm(), prob).size, 2 * stats.norm.isf((1 - prob) / 2), rtol=1e-7)


def test_two_modes():
    region = bd.hpd(mixture([0.6, 0.4], nd.Normal(jnp.array([-2.0, 2]), jnp.array([0.5, 1]))), 0.9)
    assert_allclose(region.intervals, [[-2.996269638, -0.9968328986], [0.668467322, 3.331529107]], rtol=1e-7)
    assert_allclose(region.level, 0.06576193217, rtol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("measure", [lambda e: 1 / e, lambda e: math.exp(-math.log(e))])
def test_measure_follows_a_reparametrisation(measure):
    assert_allclose(
        bd.hpd(nd.LogNormal(1, 1), 0.95, measure=measure).intervals, [[0.3829066763, 19.29727674]], rtol=1e-7
    )


@pytest.mark.parametrize("build", [lambda: nd.VonMises(math.pi, 8), lambda: stats.vonmises(8, loc=math.pi)])
def test_arc_stays_one_piece(build):
    region = bd.hpd(build(), 0.95, circular=True)
    assert_allclose(region.intervals, [math.pi + np.array(stats.vonmises(8).interval(0.95))], rtol=1e-7)
    assert region.contains([-3, 3, 0]).tolist() == [True, True, False]


@pytest.mark.parametrize("build", [lambda: nd.Poisson(3.5), lambda: stats.poisson(3.5)])
def test_counts(build):
    region = bd.hpd(build(), 0.8)
    assert region.values.tolist() == [1, 2, 3, 4, 5]
    assert_allclose(region.mass, 0.8274161697, rtol=1e-9)


def test_labels_with_gaps():
    labels = nd.Categorical(jnp.array([0.5, 0.2, 0, 0, 0, 0, 0, 0.3]))
    assert bd.hpd(labels, 0.95).values.tolist() == [0, 1, 7]
    assert bd.hpd(labels, 0.8).values.tolist() == [0, 7]


def test_large_counts():
    ((low, high),) = bd.hpd(nd.Poisson(1e9), 0.95).intervals
    assert_allclose([low, high], stats.poisson(1e9).interval(0.95), atol=2, rtol=0)


@pytest.mark.parametrize(
    ("build", "measure", "message"),
    [
        (lambda: nd.Normal(jnp.zeros(3), 1), None, "scalar distribution"),
        (lambda: stats.norm([0, 1]), None, "scalar distribution"),
        (lambda: stats.norm(0, -1), None, "not valid"),
        (lambda: nd.Normal(0, -1, validate_args=False), None, "scale"),
        (lambda: nd.ImproperUniform(nd.constraints.positive, (), ()), None, "improper"),
        (stats.norm, lambda x: x, "positive density"),
    ],
)
def test_refusals(build, measure, message):
    with pytest.raises(bd.ModelError, match=message):
        bd.hpd(build(), 0.95, measure=measure)
