"""The Laplace approximation and BIC say when they are off, and only then."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist

pytestmark = pytest.mark.slow


@bd.model
def regression(x, y):
    v = bd.sample("v", dist.InverseGamma(1, 1))
    bd.observe("y", dist.Normal(x @ bd.sample("b", dist.Normal(0, 3 * v**0.5), shape=x.shape[1]), v**0.5), y)


def regression_and_its_evidence(rows, columns):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns))
    y = rng.normal(x.sum(axis=1))
    return regression(x, y), stats.multivariate_t(shape=np.eye(rows) + 9 * x @ x.T, df=2).logpdf(y)


def test_a_poor_evidence_is_said_with_a_better_one_and_always_alike():
    m, exact = regression_and_its_evidence(30, 20)
    with pytest.warns(bd.FitWarning):
        first, second = (bd.evidence(m, method="laplace") for _ in range(2))
    assert first.problems == second.problems
    assert first.problems[0].kind == "poor_approximation"
    assert abs(first.log - exact) > 2
    assert float(re.search(r"about (\S+)\. ", first.problems[0])[1]) == pytest.approx(exact, abs=1)


def test_a_good_evidence_raises_no_alarm():
    m, exact = regression_and_its_evidence(600, 10)
    assert bd.laplace(m).log_evidence == pytest.approx(exact, abs=0.2)


def test_many_small_errors_raise_no_alarm_though_plain_importance_sampling_would_fail():
    @bd.model
    def rates():
        bd.sample("rates", dist.Gamma(60, 1), shape=200)

    assert bd.laplace(rates()).log_evidence == pytest.approx(0, abs=0.3)


def test_a_funnel_is_said():
    @bd.model
    def schools(y, se):
        mu, tau = bd.sample("mu", dist.Normal(0, 5)), bd.sample("tau", dist.HalfNormal(20))
        bd.observe("y", dist.Normal(mu + tau * bd.sample("z", dist.Normal(0, 1), shape=8), se), y)

    with pytest.warns(bd.FitWarning):
        found = bd.laplace(schools([28, 8, -3, 7, -1, 1, 18, 12.0], [15, 10, 16, 11, 9, 11, 10, 18.0]))
    assert "not_normal" in [problem.kind for problem in found.problems]
    assert found.mode["tau"] > 10  # the posterior median is about 5


def test_a_skewed_posterior_is_said():
    with pytest.warns(bd.FitWarning):
        found = bd.laplace(bd.model(lambda: bd.sample("x", dist.LogNormal(0, 1.5)))())
    assert [(problem.kind, problem.sites) for problem in found.problems] == [("not_normal", ("x",))]


@bd.model
def coin(prior):
    bd.observe("heads", dist.Binomial(10_000, bd.sample("p", prior)), 5070)


@pytest.mark.parametrize("method", ["laplace", "bic"])
def test_a_bayes_factor_against_a_model_with_no_unknowns(method):
    m = coin(dist.Beta(1, 1))
    exact = -np.log(10_001) - stats.binom.logpmf(5070, 10_000, 0.5)
    assert bd.bayes_factor(m, against=bd.fix(m, p=0.5), method=method).log == pytest.approx(exact, abs=0.3)


def test_bic_is_said_to_ignore_a_sharp_prior():
    m = coin(dist.Beta(3000, 3000))
    exact = stats.betabinom.logpmf(5070, 10_000, 3000, 3000) - stats.binom.logpmf(5070, 10_000, 0.5)
    with pytest.warns(bd.FitWarning, match=f"a check gives about {exact:.1f}"):
        bd.bayes_factor(m, against=bd.fix(m, p=0.5), method="bic")


def test_an_error_that_both_models_share_is_no_problem_for_their_ratio():
    y = np.random.default_rng(0).normal(size=(40, 2))

    @bd.model
    def means():
        both = [bd.sample("vague", dist.Normal(0, 1000)), bd.sample("effect", dist.Normal(0, 1))]
        bd.observe("y", dist.Normal(jnp.stack(both), 1), y)

    with pytest.warns(bd.FitWarning):
        assert bd.evidence(means(), method="bic").problems[0].kind == "poor_approximation"
    exact = stats.multivariate_normal(cov=np.eye(40) + 1).logpdf(y[:, 1]) - stats.norm.logpdf(y[:, 1]).sum()
    found = bd.bayes_factor(means(), against=bd.fix(means(), effect=0), method="bic")
    assert found.log == pytest.approx(20 * y[:, 1].mean() ** 2 - np.log(80) / 2)
    assert abs(found.log - exact) < 1


@pytest.mark.parametrize("slab", [0.0, 400.0], ids=["about the spike", "a low second mode"])
def test_mass_that_is_spread_thin_is_said(slab):
    prior = dist.MixtureSameFamily(
        dist.Categorical(np.array([0.1, 0.9])), dist.Normal(np.array([0, slab]), np.array([0.01, 100]))
    )
    m = bd.model(lambda: bd.observe("y", dist.Normal(bd.sample("x", prior), 1000), 0.0))()
    with pytest.warns(bd.FitWarning):
        found = bd.evidence(m, method="laplace")
    assert found.problems[0].kind in ("poor_approximation", "not_normal", "other_mode")
    assert found.log < np.log(0.9 * stats.norm.pdf(slab, 0, np.hypot(100, 1000))) - 1
