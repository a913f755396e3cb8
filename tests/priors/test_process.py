"""The Dirichlet process."""

import jax
import numpy as np
import pytest
from checks import assert_mean, assert_moments
from numpy.testing import assert_allclose
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.numerics.arrays import float64
from bayesdsl.priors import DirichletProcess

X = [1.2, -0.4, 2.3, 0.9, 1.7, 0.1, 3.1, 1.4]
PRIOR = DirichletProcess(2, dist.Normal(0, 1))
POSTERIOR = PRIOR.update(X[:3]).update(X[3:])


def test_worked_figures():
    law = POSTERIOR.cdf(1)
    assert_allclose([law.concentration1, law.concentration0], [4.682689492, 5.317310508], 1e-9)
    with float64():
        assert_allclose([law.mean, law.variance], [0.4682689492, 0.02263574004], 1e-9)
    assert POSTERIOR.predictive.cdf(1) == pytest.approx(0.4682689492, rel=1e-9)
    assert (POSTERIOR.predictive.prob_new, POSTERIOR.mass, PRIOR.mass) == (0.2, 10, 2)
    assert PRIOR.expected_distinct(8) == pytest.approx(3.657936508, rel=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("process", [PRIOR, POSTERIOR])
def test_random_measures_follow_the_beta_law(process):
    measures, law = process.sample(4000, seed=0), process.cdf([0.0, 0.9])
    assert_allclose(measures.weights.sum(1), 1)
    assert_moments(measures.cdf([0.0, 0.9])[None], law.mean, law.variance**0.5)
    assert_mean(measures.mean()[None], process.predictive.mean)


@pytest.mark.slow
def test_the_predictive_repeats_values():
    draws = np.asarray(POSTERIOR.predictive.sample(jax.random.key(0), (1, 4000)))
    assert_mean(np.isin(draws, np.float32(X)), 0.8)
    assert_moments(draws, POSTERIOR.predictive.mean, POSTERIOR.predictive.variance**0.5)


@pytest.mark.slow
def test_a_discrete_base_has_a_predictive_mass_function():
    predictive = DirichletProcess(2, dist.Poisson(3.0)).update([1, 1, 4]).predictive
    assert predictive.prob_new == pytest.approx(0.4 * (1 - stats.poisson.pmf([1, 4], 3).sum()))
    assert_allclose(np.exp(predictive.log_prob(np.arange(2))), (2 * stats.poisson.pmf([0, 1], 3) + [0, 2]) / 5, 1e-5)


@pytest.mark.parametrize(
    ("request_", "reason"),
    [
        (lambda: DirichletProcess(0, dist.Normal()), "above 0"),
        (lambda: DirichletProcess(1, dist.Flat()), "proper"),
        (lambda: DirichletProcess(1, dist.Exponential()).update([-1]), "outside the support"),
        (lambda: PRIOR.update([1, np.nan]), "no gaps"),
        (lambda: POSTERIOR.predictive.log_prob(1.0), "no density"),
        (lambda: DirichletProcess(1e9, dist.Normal()).sample(), "too many"),
    ],
)
def test_bad_requests(request_, reason):
    with pytest.raises(bd.ModelError, match=reason):
        request_()
