"""Priors of greatest entropy, and the tables that hold those of no standard family."""

import math

import jax
import numpy as np
import pytest
from checks import assert_moments, grid_moments
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.numerics.arrays import float64

C = dist.constraints
max_entropy = bd.priors.max_entropy


def itself(t):
    return t


@pytest.mark.slow
def test_a_loaded_die():
    die = max_entropy(C.integer_interval(1, 6), [(itself, 4.5)])
    chances = [0.05435316783, 0.07877154563, 0.1141599772, 0.1654468031, 0.2397744404, 0.3474940658]
    with float64():
        assert_allclose(np.exp(die.log_prob(np.arange(8))), [0, *chances, 0], rtol=1e-9)
    assert die.entropy() == pytest.approx(1.613581098)
    assert bd.hpd(die, 0.5).mass == pytest.approx(sum(chances[-2:]))

    @bd.model
    def thrown(y):
        bd.observe("y", dist.Normal(bd.sample("face", die), 1.0), y)

    assert_moments(bd.simulate(thrown(2.0), draws=5000, seed=0)["face"], 4.5, math.sqrt(die.variance))
    moments = grid_moments(lambda face: np.log(chances) - (face - 2) ** 2 / 2, np.arange(1, 7))
    assert_moments(bd.fit(thrown(2.0), seed=0)["face"], *moments)


@pytest.mark.parametrize(
    ("support", "moments", "multipliers", "family"),
    [
        (C.nonnegative_integer, [(itself, 12 / 11)], [-0.6505875661], dist.GeometricProbs),
        (C.positive_integer, [(itself, 12 / 11)], [-2.48490665], None),
        (C.positive_integer, [(itself, 1e7)], [np.log1p(-1e-7)], None),
        (C.positive_integer, [(np.log, 0.5699609930945)], [-2], None),  # -zeta'(2) / zeta(2)
        (C.unit_interval, [(itself, 0.3)], [-2.672103855], None),
        (C.unit_interval, [(np.log, -2 * np.log(2)), (lambda t: np.log1p(-t), -2 * np.log(2))], [-0.5] * 2, dist.Beta),
        (C.unit_interval, [(lambda t: np.log1p(-t), -5)], [-0.8], dist.Beta),
        (C.real, [(itself, 1), (np.square, 3)], [0.5, -0.25], dist.Normal),
        (C.real, [(itself, 1e-9), (np.square, 3e-18)], [0.5e9, -0.25e18], dist.Normal),
        (C.real, [(lambda t: (t - 1e6) ** 2, 1e-4)], [-5000], dist.Normal),
        (C.real, [(lambda t: math.log1p(t**2), 2 * np.log(2))], [-1], None),
        (C.positive, [(itself, 1e9)], [-1e-9], dist.Exponential),
        (C.positive, [(itself, 1), (np.square, 2)], [-1, 0], dist.Exponential),
        (C.positive, [(itself, 1.5), (np.log, special.digamma(3) - math.log(2))], [-2, 2], dist.Gamma),
        (C.interval(0, 10), [(lambda t: 1 if t < 3 else 0, 0.5)], [math.log(7 / 3)], None),
    ],
)
def test_multipliers(support, moments, multipliers, family):
    prior = max_entropy(support, moments)
    assert_allclose(prior.multipliers, multipliers, rtol=1e-7)
    assert type(prior) is family or (family is None and np.isfinite(prior.entropy()))


def test_a_reference_is_tilted():
    prior = max_entropy(C.real, [(itself, 1)], reference=dist.Normal(0, 2))
    assert_allclose([*prior.multipliers, prior.loc, prior.scale], [0.25, 1, 2], rtol=1e-10)
    assert max_entropy(C.nonnegative_integer, [(itself, 5)], dist.Poisson(2.0)).rate == pytest.approx(5, rel=1e-10)


@pytest.mark.parametrize(
    ("support", "moments", "reason"),
    [
        (C.real, [(itself, 1)], "escape to infinity"),
        (C.positive, [(itself, 1), (np.square, 3)], "escape to infinity"),
        (C.unit_interval, [(itself, 0.5), (np.square, 0.2)], "contradict"),
        (C.integer_interval(1, 6), [(itself, 6)], "strictly between"),
        (C.positive, [(itself, 0)], "strictly between"),
        (C.real, [(np.log, 1)], "undefined"),
        (C.simplex, [], "scalar constraint"),
        (C.real, [1.0], "pairs"),
    ],
)
def test_no_solution(support, moments, reason):
    with pytest.raises(bd.ModelError, match=reason):
        max_entropy(support, moments)


@pytest.mark.slow
def test_a_table_built_inside_a_model():
    @bd.model
    def coin(heads):
        p = bd.sample("p", max_entropy(C.unit_interval, [(itself, 0.3)]))
        bd.observe("heads", dist.Binomial(10, p), heads)

    prior = stats.truncexpon(2.672103855273386, scale=1 / 2.672103855273386)

    def log_joint(p):
        return prior.logpdf(p) + stats.binom.logpmf(7, 10, p)

    m = coin(7)
    assert jax.jit(bd.log_density(m))({"p": 0.4}) == pytest.approx(log_joint(0.4), rel=1e-5)
    assert_moments(bd.simulate(m, draws=5000, seed=0)["p"], prior.mean(), prior.std())
    fit = bd.fit(m, seed=0)
    assert_moments(fit["p"], *grid_moments(log_joint, np.linspace(0, 1, 2001)))
    evidence = bd.evidence(m, fit=fit, seed=0)
    exact = np.log(integrate.quad(lambda p: np.exp(log_joint(p)), 0, 1)[0])
    assert abs(evidence.log - exact) < 4.5 * evidence.mcse + 1e-7


@pytest.mark.slow
def test_a_table_has_exact_quantiles_and_regions():
    prior, exact = max_entropy(C.real, [(abs, 2)]), stats.laplace(scale=2)
    levels = np.array([1e-9, 0.2, 0.5, 0.999])
    with float64():
        assert_allclose(prior.icdf(levels), exact.ppf(levels), atol=1e-8)
        assert_allclose(prior.cdf(exact.ppf(levels)), levels, rtol=1e-9)
        assert prior.log_prob(1e5) == pytest.approx(-5e4 - np.log(4), rel=1e-10)
    assert bd.hpd(prior, 0.9).size == pytest.approx(2 * exact.ppf(0.95), rel=1e-7)
