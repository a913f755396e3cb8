"""An exact posterior keeps its digits in JAX's default precision, and is still its family."""

import copy

import jax
import numpy as np
import pytest
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist

pytestmark = pytest.mark.slow


@bd.model
def coin(prior, tosses, heads):
    bd.observe("heads", dist.Binomial(tosses, bd.sample("p", prior)), heads)


def test_a_density_from_many_trials():
    law = bd.posterior(coin(dist.Beta(1, 1), 10**7, 3 * 10**6))["p"]
    right, at = stats.beta(3e6 + 1, 7e6 + 1), np.array([0.2999, 0.3002])
    np.testing.assert_allclose(law.log_prob(at), right.logpdf(at), atol=1e-6)
    assert copy.deepcopy(law).entropy() == pytest.approx(stats.norm.entropy(scale=right.std()), abs=1e-6)


def test_a_time_stamp():
    m = bd.model(lambda: bd.observe("y", dist.Normal(bd.sample("t", dist.Flat()), 0.5), 1.7e9 + 33))()
    law = bd.posterior(m)["t"]
    assert law.mean - 1.7e9 == pytest.approx(33)
    assert law.cdf(1.7e9 + 33.5) == pytest.approx(stats.norm.cdf(1))
    assert law.icdf(0.975) - 1.7e9 == pytest.approx(stats.norm.ppf(0.975, 33, 0.5))
    assert stats.kstest(law.sample(jax.random.key(0), (1000,)) - 1.7e9, stats.norm(33, 0.5).cdf).pvalue > 1e-4


def test_it_serves_as_the_next_prior_and_under_transformations():
    law = bd.posterior(coin(dist.Beta(1, 1), 10, 3))["p"]
    later = bd.posterior(coin(law, 10, 6))["p"]
    assert isinstance(later, dist.Beta)
    assert (later.concentration1, later.concentration0) == (10, 12)
    assert bd.priors.pool([law, later], [0.5, 0.5], method="log").concentration1 == pytest.approx(7)
    assert jax.grad(law.log_prob)(0.5) == pytest.approx(-8)
    assert jax.jit(lambda: law.log_prob(0.5))() == pytest.approx(stats.beta.logpdf(0.5, 4, 8), rel=1e-4)
    assert bd.hpd(law).size == pytest.approx(bd.hpd(dist.Beta(4, 8)).size)
