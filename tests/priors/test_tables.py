"""Priors of no standard family, against SciPy on densities that are hard to integrate."""

import jax
import numpy as np
import pytest
from checks import assert_mean
from numpy.testing import assert_allclose
from scipy import stats

import bayesdsl as bd
from bayesdsl.dist import constraints
from bayesdsl.numerics.arrays import float64


def table_of(log_density, support):
    return bd.priors.conjugate(lambda t: -log_density(t), 0, 1, support=support)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("law", "support", "error"),
    [
        pytest.param(stats.beta(0.3, 0.4, 2, 1), constraints.interval(2, 3), 1e-9, id="poles far from 0"),
        pytest.param(stats.weibull_min(0.3), constraints.positive, 1e-13, id="a pole at 0"),
        pytest.param(stats.t(3), constraints.real, 1e-13, id="heavy tails"),
        pytest.param(stats.logistic(1e6, 1e-3), constraints.real, 1e-6, id="a spike far from 0"),
        pytest.param(stats.expon(1e9), constraints.greater_than(1e9), 1e-6, id="all mass near a far end"),
        pytest.param(stats.dgamma(8), constraints.real, 1e-13, id="two modes"),
    ],
)
def test_hard_densities(law, support, error):
    prior, levels = table_of(law.logpdf, support), np.array([1e-3, 0.02, 0.3, 0.9, 0.999])
    x = law.ppf(levels)
    with float64():
        assert_allclose(prior.cdf(x), law.cdf(x), atol=error, rtol=0)
        assert_allclose(prior.icdf(law.cdf(x)), x, rtol=1e-10)
        assert_allclose(prior.log_prob(x), law.logpdf(x), atol=1e-6)
    assert abs(prior.mean - law.mean()) < error * law.std()
    assert_allclose([prior.variance, prior.entropy()], [law.var(), law.entropy()], rtol=1e-6)


@pytest.mark.slow
def test_a_pole_is_scored_and_drawn_from_in_32_bits():
    law = stats.beta(0.3, 0.3, 0, 2)
    prior, x = table_of(law.logpdf, constraints.interval(0, 2)), np.array([1e-37, 1e-5, 1.0, 1.99], np.float32)
    assert_allclose(jax.jit(lambda x: prior.log_prob(x))(x), law.logpdf(x.astype(float)), rtol=1e-4)
    assert stats.kstest(jax.jit(lambda key: prior.sample(key, (2000,)))(jax.random.key(0)), law.cdf).pvalue > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [bd.kernels.NUTS(), bd.kernels.Slice()], ids=["NUTS", "slice"])
def test_a_sampler_is_not_trapped_where_values_round_onto_a_pole(kernel):
    prior = table_of(stats.beta(0.3, 0.4, 2, 1).logpdf, constraints.interval(2, 3))

    @bd.model
    def coin(heads):
        bd.observe("heads", bd.dist.Binomial(10, bd.sample("t", prior) - 2), heads)

    assert_mean(bd.fit(coin(10), kernels={"t": kernel}, seed=0)["t"], 2 + 10.3 / 10.7)


def test_moments_that_do_not_exist():
    prior = table_of(stats.t(0.7).logpdf, constraints.real)
    assert np.isnan(prior.mean)
    assert prior.variance == np.inf


def test_a_jump_just_inside_the_edge_of_a_panel():
    prior = bd.priors.max_entropy(constraints.interval(0, 10), [(lambda t: t < 4.001, 0.5)])
    assert prior.multipliers == pytest.approx([np.log(5.999 / 4.001)], rel=1e-10)


@pytest.mark.parametrize(
    ("log_density", "support", "cause"),
    [
        (lambda t: -np.log(t * np.log(t) ** 2), constraints.interval(0, 0.5), "too much mass"),
        (stats.t(0.1).logpdf, constraints.real, "too much mass"),
        (lambda t: np.log(-t), constraints.unit_interval, "zero or undefined"),
    ],
)
def test_what_cannot_be_normalised_is_refused(log_density, support, cause):
    with pytest.raises(bd.ModelError, match=cause):
        table_of(log_density, support)
