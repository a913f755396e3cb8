"""Truncated, censored and ordered distributions inside models."""

import jax
import numpy as np
import pytest
from checks import assert_mean, assert_moments, grid_moments
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist

NAN = np.nan


@pytest.mark.slow
def test_censored_counts_in_ragged_data():
    @bd.model
    def m(y, least, exists):
        rate = bd.sample("rate", dist.Gamma(2, 0.5))
        bd.observe("y", dist.Poisson(rate), y, censored=(least, None), where=exists)

    def exact(rate):
        return stats.gamma.logpdf(rate, 2, 0, 2) + stats.poisson.logpmf(3, rate) + stats.poisson.logsf(5, rate)

    fit = bd.fit(m([3, NAN, NAN], [NAN, 6, NAN], [True, True, False]), seed=0)
    assert_moments(fit["rate"], *grid_moments(exact, np.linspace(0.01, 30, 3001)))


def test_errors_name_the_censored_family():
    @bd.model
    def m(y, probs):
        bd.observe("y", dist.Binomial(bd.sample("n", dist.Poisson(9)), probs), y, censored=(2, None))

    with pytest.raises(bd.ModelError, match="probs of Binomial"):
        m([1, NAN], -1.0)
    with pytest.raises(bd.ModelError, match="outside the support of Binomial in row 0"):
        m([-1, NAN], 0.5)


@pytest.mark.slow
def test_truncated_steps_of_a_chain():
    @bd.model
    def m():
        step = lambda previous: dist.Truncated(dist.Normal(0, 2), low=previous)  # noqa: E731
        bd.sample("x", dist.Markov(dist.Normal(np.zeros(2), 1), step, 3))

    x = np.array([[0.1, 0.5, 2], [-1, 3, 4]])
    steps = stats.norm(0, 2).logpdf(x[:, 1:]) - stats.norm(0, 2).logsf(x[:, :-1])
    assert bd.log_density(m())({"x": x}) == pytest.approx(stats.norm.logpdf(x[:, 0]).sum() + steps.sum(), rel=1e-5)
    assert (np.diff(bd.fit(m(), seed=0)["x"]) >= 0).all()


def test_a_chain_that_stays_above_a_fixed_bound():
    @bd.model
    def m():
        bd.sample("x", dist.Markov(dist.HalfNormal(1), lambda x: dist.Truncated(dist.LogNormal(x, 1), low=0.5), 4))

    step = stats.lognorm(1, scale=np.e)
    expected = stats.halfnorm.logpdf(1) + 3 * (step.logpdf(1) - step.logsf(0.5))
    assert bd.log_density(m())({"x": np.ones(4)}) == pytest.approx(expected, rel=1e-5)


def test_truncated_parts_of_a_mixture():
    @bd.model
    def m():
        parts = [dist.Truncated(dist.Normal(), high=0), dist.Truncated(dist.Exponential(1), low=1)]
        bd.sample("x", dist.MixtureGeneral(dist.Categorical(np.ones(2)), parts, support=dist.constraints.real))

    found = jax.vmap(bd.log_density(m()))({"x": np.array([-1, 0.5, 3])})
    np.testing.assert_allclose(found, [stats.norm.logpdf(1), -np.inf, np.log(0.5) - 2], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("is_one_family", [True, False])
def test_a_mixture_spans_the_bounds_of_all_its_parts(is_one_family):
    @bd.model
    def m():
        ends = np.array([[2, 3], [0, 1]])
        parts = [dist.Truncated(dist.Uniform(0, 4), *pair) for pair in ([ends.T] if is_one_family else ends)]
        bd.sample("x", dist.Mixture(dist.Categorical(np.ones(2)), parts[0] if is_one_family else parts))

    found = jax.vmap(bd.log_density(m()))({"x": np.array([0.5, 1.5, 2.5, 3.5])})
    np.testing.assert_allclose(np.exp(found), [0.5, 0, 0.5, 0], rtol=1e-5)
    assert_mean(bd.fit(m(), seed=0)["x"], 1.5)


@pytest.mark.slow
def test_a_scale_of_zero_in_a_cell_that_does_not_exist_leaves_the_gradient_alone():
    @bd.model
    def m(y, size):
        scale = bd.sample("scale", dist.Flat(dist.constraints.positive)) * size
        bd.observe("y", dist.Truncated(dist.Weibull(scale, 2), low=0.5), y, censored=(2, None), where=size > 0)

    slope = jax.grad(bd.log_density(m([1, NAN, NAN], [1, 1, 0])))({"scale": 1.0})["scale"]
    assert slope == pytest.approx(-2 + 2 * (0.75 + 3.75), rel=1e-5)


@pytest.mark.slow
def test_ordered_within_an_unknown_bound():
    @bd.model
    def m():
        top = bd.sample("top", dist.Uniform(1, 3))
        x = bd.sample("x", dist.Ordered(dist.Uniform(0, top), 3))
        bd.observe("y", dist.Bernoulli(x[0] / top), 1)

    fit = bd.fit(m(), seed=0)
    assert_mean(fit["top"], 2)
    assert_mean(fit["x"], 2 * np.array([2, 3, 4]) / 5)  # the success is one more uniform, below them all


def test_ordered_density_and_forward_draws():
    @bd.model
    def m():
        bd.sample("x", dist.Ordered(dist.Exponential(np.array([1, 2])), 3))
        bd.sample("heavy", dist.Levy(1, 2))

    x = np.array([[0.1, 0.5, 2], [1, 3, 4]])
    expected = 2 * np.log(6) + stats.expon(0, [[1], [0.5]]).logpdf(x).sum() + stats.levy(1, 2).logpdf(3)
    density = bd.log_density(m())
    assert density({"x": x, "heavy": 3.0}) == pytest.approx(expected, rel=1e-5)
    assert density({"x": x[:, ::-1], "heavy": 3.0}) == -np.inf
    fit = bd.fit(m(), seed=0)
    assert_mean(fit["x"], np.cumsum([1 / 3, 1 / 2, 1]) / [[1], [2]])
    assert_mean(stats.levy(1, 2).cdf(fit["heavy"]), 0.5)
