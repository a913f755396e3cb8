import math

import numpy as np
import pytest
from checks import LARGEST_Z, assert_mean
from numpy.testing import assert_allclose
from numpyro.distributions.transforms import AffineTransform
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist


@bd.model
def standard():
    bd.sample("t", dist.Normal(0, 1))


def assert_estimates(found, f, expected, normalise=True):
    assert np.all(np.abs(found.mean(f, normalise) - expected) <= LARGEST_Z * found.mcse(f, normalise))


@pytest.mark.slow
def test_a_wide_proposal():
    found = bd.importance(standard(), {"t": dist.Normal(0, 2)}, draws=100_000, seed=0)
    t = found["t"].to_numpy()[0]
    assert_allclose(found.log_weights, stats.norm.logpdf(t) - stats.norm.logpdf(t, 0, 2), atol=1e-12)
    assert_allclose(found.ess / 100_000, 0.6614378278, rtol=0.01)
    assert found.pareto_k < 0.5
    assert_estimates(found, lambda draw: [draw["t"] ** 2, math.cos(draw["t"])], [1, math.exp(-0.5)])
    assert_mean(found.resample(10_000, seed=0)["t"] ** 2, 1)
    with pytest.raises(bd.ModelError, match="posterior must be"):
        bd.hypothesis(found, lambda draw: draw["t"] > 0)


def test_a_proposal_for_a_tail_serves_that_tail_alone():
    shifted = dist.TransformedDistribution(dist.Exponential(3.0), AffineTransform(3.0, 1.0))
    found = bd.importance(standard(), {"t": shifted}, draws=100_000, seed=0)
    assert_estimates(found, lambda draw: draw["t"] > 3, 0.001349898032, normalise=False)
    assert_allclose(found.mcse(lambda draw: draw["t"] > 3, normalise=False) ** 2 * 1e5, 4.368158349e-08, rtol=0.05)
    for ask in (found.resample, lambda: found.mean(lambda d: d["t"]), lambda: found.mean(lambda d: d["t"] > 2, False)):
        with pytest.raises(bd.ModelError, match="'t' does not cover"):
            ask()


@pytest.mark.slow
def test_a_proposal_need_cover_only_what_the_data_allow():
    @bd.model
    def uniform(x):
        bd.observe("x", dist.Uniform(0, bd.sample("t", dist.LogFlat())), x)

    m = uniform([2.1, 0.7, 3.4, 1.5, 2.9, 1.0])
    assert_estimates(bd.importance(m, {"t": dist.Pareto(3.4, 3.0)}, draws=5000, seed=0), lambda d: d["t"], 4.08)
    with pytest.raises(bd.ModelError, match="weights are zero"):
        bd.importance(m, {"t": dist.Uniform(0, 3)}, draws=100)
    with pytest.raises(bd.ModelError, match="'t' is improper"):
        bd.importance(m, {}, draws=100)


@pytest.mark.slow
def test_priors_fill_in_and_impossible_draws_have_no_weight():
    @bd.model
    def nested():
        rate, k = bd.sample("rate", dist.Gamma(3, 2), shape=2), bd.sample("k", dist.Bernoulli(0.3))
        bd.deterministic("log", dist.Normal(0, rate).log_prob(0.0))
        bd.sample("n", dist.Normal(rate, rate))
        bd.observe("y", dist.Normal(k, 1), 1.0)

    found = bd.importance(nested(), {"rate": dist.StudentT(3, 1.5, 1), "k": dist.Bernoulli(0.5)}, draws=20_000, seed=0)
    joint = np.array([0.7, 0.3]) * stats.norm.pdf([1, 0])
    assert found["k"].dtype == np.int64
    assert_estimates(found, lambda draw: draw["n"], [1.5, 1.5])
    assert_estimates(found, lambda draw: draw["k"], joint[1] / joint.sum())
    assert_estimates(found, lambda draw: 1, joint.sum(), normalise=False)
    assert np.isfinite(found.mean(lambda draw: draw["log"])).all()
    with pytest.raises(bd.ModelError, match="'k' does not cover"):
        bd.importance(nested(), {"rate": dist.HalfNormal(3), "k": dist.Bernoulli(1.0)}, draws=100).resample()


@pytest.mark.slow
def test_the_stated_error_is_the_real_one():
    runs = [bd.importance(standard(), {"t": dist.Normal(1, 2)}, draws=500, seed=seed) for seed in range(60)]
    scores = [run.mean(lambda d: d["t"]) / run.mcse(lambda d: d["t"]) for run in runs]
    assert_mean(np.square([scores]), 1)


def test_a_poor_proposal_is_warned_of():
    with pytest.warns(bd.FitWarning):
        found = bd.importance(standard(), {"t": dist.Normal(2, 0.2)}, draws=10_000, seed=0)
    assert [problem.kind for problem in found.problems] == ["pareto_k"]


@pytest.mark.parametrize(
    "proposal",
    [
        dist.Normal(),
        {"u": dist.Normal()},
        {"t": 1.0},
        {"t": dist.Poisson(1.0)},
        {"t": dist.Normal(np.zeros(2))},
        {"t": dist.Flat()},
    ],
)
def test_a_bad_proposal_is_refused(proposal):
    with pytest.raises(bd.ModelError, match=r"The proposal|For 't' you gave"):
        bd.importance(standard(), proposal, draws=10)


@pytest.mark.slow
def test_a_chain_is_drawn_from_its_prior():
    @bd.model
    def walk(y):
        x = bd.sample("x", dist.Markov(dist.Normal(), lambda previous: dist.Normal(previous, 1), 3))
        bd.observe("y", dist.Normal(x, 1), y)

    y, prior = np.array([1.0, 2, 0]), np.minimum.outer([1, 2, 3], [1, 2, 3])
    found = bd.importance(walk(y), {}, draws=5000, seed=0)
    assert_estimates(found, lambda draw: draw["x"], prior @ np.linalg.solve(prior + np.eye(3), y))
    assert_estimates(found, lambda draw: 1, stats.multivariate_normal.pdf(y, cov=prior + np.eye(3)), normalise=False)


@pytest.mark.slow
def test_unweighted_draws_are_not_taken_for_the_posterior():
    m = bd.model(lambda: bd.observe("y", dist.Normal(bd.sample("x", dist.Normal()), 1), 2.0))()
    weighted = bd.importance(m, {"x": dist.StudentT(4, 0, 2)}, draws=2000, seed=0)
    with pytest.raises(bd.ModelError, match="resample"):
        bd.hpd(weighted["x"])
    assert bd.hpd(weighted.resample(seed=0)["x"]).contains(1.0)


@pytest.mark.slow
def test_a_hole_in_the_proposal_is_refused():
    proposal = dist.MixtureGeneral(
        dist.Categorical(np.ones(2) / 2),
        [dist.Uniform(-9, 0), dist.Uniform(0.3, 9)],
        support=dist.constraints.real,
    )
    weighted = bd.importance(bd.model(lambda: bd.sample("x", dist.Normal()))(), {"x": proposal}, draws=2000, seed=0)
    with pytest.raises(bd.ModelError, match="does not cover"):
        weighted.mean(lambda draw: draw["x"])
