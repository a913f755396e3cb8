"""XLA's older emitters would end the process on this model, whose search has a barrier inside a small loop."""

import numpy as np
import pytest
from checks import assert_mean
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist


@pytest.mark.slow
def test_a_small_sum_over_states_compiles():
    @bd.model
    def summed(y):
        z = bd.sample("z", dist.ZeroInflatedDistribution(dist.Beta(1.5, 3.5), gate=0.2))
        bd.observe("y", dist.Normal(z + bd.sample("h", dist.Binomial(12, 0.6)), 1), y)

    z, h = np.r_[0, (np.arange(1000) + 0.5) / 1000][:, None], np.arange(13)
    prior = np.where(z == 0, 0.2, 0.8 * stats.beta.pdf(z, 1.5, 3.5) / 1000) * stats.binom.pmf(h, 12, 0.6)
    weights = prior * stats.norm.pdf(8, z + h)
    assert_mean(bd.fit(summed(np.array([8.0])), seed=0)["z"], (weights * z).sum() / weights.sum())


@pytest.mark.slow
def test_a_point_mass_at_the_end_of_the_support_is_no_underflow():
    @bd.model
    def unread():
        bd.sample("z", dist.ZeroInflatedDistribution(dist.Beta(2, 3), gate=0.2))

    fit = bd.fit(unread(), seed=0)
    assert not fit.problems
    assert_mean(fit["z"], 0.8 * 0.4)
