import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_mean
from scipy import integrate, special, stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.dist import constraints as sets
from bayesdsl.priors import jeffreys, reference

PAIRS = np.array([[1.0, 2.2], [4.1, 3.3], [0.2, -1.4], [5.0, 5.9], [2.5, 1.1]])


def density(prior, *values):
    with jax.enable_x64(True):
        return np.exp(np.asarray(prior.log_prob(np.array(values, float))))


def assert_proportional(prior, values, expected, rtol=1e-5):
    ratios = density(prior, *values) / expected
    np.testing.assert_allclose(ratios, ratios[0], rtol=rtol)


def model_of(prior, family, y):
    @bd.model
    def model(y):
        bd.observe("y", family(bd.sample("theta", prior)), y)

    return model(y)


@pytest.mark.parametrize(
    ("family", "theta", "root"),
    [
        (dist.Bernoulli, 0.2, 2.5),
        (lambda t: dist.Bernoulli(logits=t), special.logit(0.2), 0.4),
        (dist.Poisson, 3, 0.5773502692),
        (lambda t: dist.Normal(t[:3], t[3]), [0, 0, 0, 2], 0.1530931089),
        (lambda t: dist.Normal(t[:3], t[3] ** 0.5), [0, 0, 0, 4], 0.03827327723),
        (lambda t: dist.Cauchy(t[0], t[1]), [0, 2], 0.125),
    ],
)
def test_root_determinants(family, theta, root):
    assert np.linalg.det(np.atleast_2d(bd.fisher_information(family, theta))) ** 0.5 == pytest.approx(root)


@pytest.mark.slow
def test_standard_families_are_recognised():
    beta = jeffreys(dist.Bernoulli, sets.unit_interval)
    assert (type(beta), beta.concentration1, beta.concentration0) == (dist.Beta, 0.5, 0.5)
    assert type(jeffreys(lambda v: dist.Normal(0, math.sqrt(v)), sets.positive)) is dist.LogFlat
    assert type(jeffreys(dist.Cauchy, sets.real)) is type(dist.Flat())
    assert list(jeffreys(dist.Categorical, sets.simplex, size=3).concentration) == [0.5] * 3
    assert density(jeffreys(dist.Poisson, sets.positive), 3) == pytest.approx(0.5773502692)


@pytest.mark.slow
def test_a_proper_prior_is_normalised_drawn_from_and_fitted():
    def family(t):
        return dist.Binomial(10, logits=t)

    prior, p = jeffreys(family, sets.real), np.array([1e-9, 0.2, 0.5, 0.99])
    np.testing.assert_allclose(density(prior, *special.logit(p)), np.sqrt(p * (1 - p)) / np.pi, rtol=1e-4)
    assert stats.kstest(special.expit(prior.sample(jax.random.key(0), (2000,))), stats.arcsine.cdf).pvalue > 1e-3
    assert_mean(special.expit(bd.fit(model_of(prior, family, 3), seed=0)["theta"]), 3.5 / 11)


@pytest.mark.slow
def test_a_bounded_support_makes_it_proper():
    prior = jeffreys(dist.Exponential, sets.interval(1e-3, 50))
    np.testing.assert_allclose(density(prior, 0.01, 7), 1 / np.array([0.01, 7]) / np.log(5e4), rtol=1e-5)


@pytest.mark.slow
def test_an_improper_prior_is_marked():
    m = model_of(jeffreys(dist.Poisson, sets.positive), dist.Poisson, np.array([3, 0, 2]))
    for verb in (bd.simulate, bd.evidence):
        with pytest.raises(bd.ModelError, match="improper"):
            verb(m)
    assert_mean(bd.fit(m, seed=0)["theta"], 5.5 / 3)
    log_rate = jeffreys(lambda t: dist.Poisson(jnp.exp(t)), sets.real)
    assert_proportional(log_rate, [-20, 0, 9], np.exp([-10, 0, 4.5]), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("groups", "shape", "variance"), [([range(6)], 5, 0.463125), ([5], 2.5, 1.235)])
def test_neyman_scott(groups, shape, variance):
    def family(t):
        return dist.Normal(t[:5, None], t[5]).expand([5, 2])

    prior = reference(family, [sets.real] * 5 + [sets.positive], groups)
    sigma = bd.fit(model_of(prior, family, PAIRS), seed=0)["theta"][..., 5]
    assert_mean(
        sigma**-2, shape / (shape - 1) / variance
    )  # the variance is inverse Gamma, with too heavy a tail to test


def test_the_reference_prior_gains_the_most_information():
    def gained(prior):
        a, b, x = prior.concentration1, prior.concentration0, np.arange(101)
        return stats.beta(a, b).entropy() - stats.betabinom(100, a, b).pmf(x) @ stats.beta(a + x, b + 100 - x).entropy()

    assert gained(reference(lambda p: dist.Binomial(100, p), sets.unit_interval)) == pytest.approx(2.081600475)
    assert gained(dist.Beta(1, 1)) == pytest.approx(1.90033819)


@pytest.mark.slow
def test_the_order_of_the_groups_matters():
    points = np.array([[0.5, 1], [3, 2], [40, 0.1]])
    shape, rate = points.T
    trigamma = special.polygamma(1, shape)
    for groups, of_shape in (([0], trigamma - 1 / shape), ([1], trigamma), ([[0, 1]], shape * trigamma - 1)):
        prior = reference(lambda t: dist.Gamma(t[0], t[1]), sets.positive, groups)
        assert_proportional(prior, points, np.sqrt(of_shape) / rate)
    cells = reference(dist.Categorical, sets.simplex, [1, 0], size=3)
    assert density(cells, [0.2, 0.3, 0.5]) == pytest.approx((0.3 * 0.7 * 0.2 * 0.5) ** -0.5 / np.pi**2)


@pytest.mark.slow
def test_logistic_regression_is_normalised_and_fitted():
    design = np.array([[1, 20.0], [1, 50.0]])

    def family(b):
        return dist.Binomial(8, logits=design @ b)

    prior, b = jeffreys(family, sets.real_vector), np.array([1, -0.02])
    p = special.expit(design @ b)  # two cells, so each chance is Beta(1/2, 1/2)
    assert density(prior, b) == pytest.approx(30 * np.prod(np.sqrt(p * (1 - p)) / np.pi), rel=5e-3)
    draws = bd.fit(model_of(prior, family, np.array([0, 5])), seed=0)["theta"].values
    assert_mean(special.expit(draws @ design.T), np.array([0.5, 5.5]) / 9)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [lambda t: dist.Kumaraswamy(t[0], t[1]), lambda t: dist.Truncated(dist.Normal(t[0], t[1]), low=1.0)],
    ids=["two ends", "one end"],
)
def test_information_without_a_formula_is_integrated_inside_the_prior(family):
    points = [[1.5, 2.0], [2.8, 1.1], [1.2, 1.2]]
    roots = [np.linalg.det(bd.fisher_information(family, point)) ** 0.5 for point in points]
    assert_proportional(jeffreys(family, [sets.interval(1, 3)] * 2), points, roots, 1e-3)


@pytest.mark.slow
def test_a_reference_prior_that_does_not_factor():
    def family(t):
        return dist.Bernoulli(jnp.array([t[0] * t[1], t[1]]))

    def expected(a, b):
        def of_nuisance(b):
            return np.sqrt(a / (b * (1 - a * b)) + 1 / (b * (1 - b)))

        def weighted(b):
            return of_nuisance(b) * np.log(1 / (a * (1 - a * b) * (1 - b)) / of_nuisance(b) ** 2) / 2

        total = integrate.quad(of_nuisance, 0, 1)[0]
        return of_nuisance(b) / total * np.exp(integrate.quad(weighted, 0, 1)[0] / total)

    points = [[0.2, 0.5], [0.7, 0.1], [0.95, 0.9]]
    assert_proportional(reference(family, [sets.unit_interval] * 2), points, [expected(*p) for p in points], 2e-3)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: jeffreys(lambda t: dist.Uniform(0, t), sets.positive), "not regular"),
        (lambda: jeffreys(lambda t: dist.Normal(t[0] + t[1]), sets.real_vector), "singular"),
        (lambda: jeffreys(dist.Poisson, sets.real), "rate"),
        (lambda: jeffreys(dist.Poisson, sets.positive_integer), "continuous"),
        (lambda: jeffreys(dist.Categorical, sets.simplex), "size="),
        (lambda: reference(lambda t: dist.Normal(*t), [sets.real, sets.positive], [2]), "positions"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(bd.ModelError, match=words):
        call()


@pytest.mark.slow
def test_a_form_that_changes_at_a_vast_scale():
    """The information about an excess variance t, over one of 1e16, is 1 / (2 (t + 1e16)²)."""
    prior = bd.priors.jeffreys(lambda t: dist.Normal(0, jnp.sqrt(t + 1e16)), dist.constraints.positive)
    at = np.array([1.0, 1e16, 1e19])
    np.testing.assert_allclose(np.diff(prior.log_prob(at)), -np.diff(np.log(at + 1e16)), atol=1e-3)
