"""Priors from moments, quantiles and pools of experts, and conjugate priors."""

import numpy as np
import pytest
from checks import assert_mean, assert_moments
from numpy.testing import assert_allclose
from scipy import integrate, optimize, special, stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.numerics.arrays import float64
from bayesdsl.priors import conjugate, from_moments, from_quantiles, pool

EXPERTS = [dist.Beta(2, 6), dist.Beta(8, 3)]


def coin(make_prior):
    @bd.model
    def tossed(heads):
        bd.observe("heads", dist.Binomial(10, bd.sample("p", make_prior())), heads)

    return tossed(7)


def test_worked_elicitations():
    gamma, beta = from_moments(dist.Gamma, mean=2, variance=4), from_moments(dist.Beta, mean=0.3, variance=0.01)
    assert_allclose([gamma.concentration, gamma.rate, beta.concentration1, beta.concentration0], [1, 0.5, 6, 14], 1e-12)
    normal, gamma = (from_quantiles(family, {0.1: 1, 0.9: 5}) for family in (dist.Normal, dist.Gamma))
    assert_allclose([normal.loc, normal.scale], [3, 1.560608292], 1e-9)
    assert_allclose([gamma.concentration, gamma.rate], [2.88617505, 1.032756145], 1e-9)


@pytest.mark.parametrize(
    "family",
    [
        dist.Normal,
        dist.Laplace,
        dist.Logistic,
        dist.Gumbel,
        dist.Uniform,
        dist.InverseGamma,
        dist.LogNormal,
        dist.NegativeBinomial2,
        dist.Weibull,
        dist.Pareto,
    ],
)
def test_moments_are_met(family):
    prior = from_moments(family, mean=2e5, variance=1e9)
    with float64():
        assert_allclose([prior.mean, prior.variance], [2e5, 1e9], 1e-9)


@pytest.mark.slow
def test_quantiles_at_odd_scales_and_with_a_held_parameter():
    beta = from_quantiles(dist.Beta, {0.1: 1e-6, 0.9: 5e-6})
    assert_allclose(stats.beta.cdf([1e-6, 5e-6], beta.concentration1, beta.concentration0), [0.1, 0.9], 1e-8)
    t = from_quantiles(dist.StudentT, {0.1: 1e6, 0.9: 1e6 + 1}, df=4)
    assert_allclose(stats.t.cdf([1e6, 1e6 + 1], 4, t.loc, t.scale), [0.1, 0.9], 1e-8)


def test_too_many_quantiles_are_met_by_least_squares():
    p, q = [0.1, 0.5, 0.9], [1, 2, 5]
    best = optimize.least_squares(
        lambda v: stats.gamma.cdf(q, v[0], scale=1 / v[1]) - p, [3, 1], "3-point", ftol=1e-15, xtol=1e-15, gtol=1e-15
    )
    found = from_quantiles(dist.Gamma, dict(zip(p, q, strict=True)))
    assert_allclose([found.concentration, found.rate], best.x, 1e-7)


@pytest.mark.parametrize(
    ("request_", "reason"),
    [
        (lambda: from_moments(dist.Beta, mean=0.3, variance=0.5), "variance below"),
        (lambda: from_moments(dist.Gamma, mean=-1, variance=1), "mean above 0"),
        (lambda: from_moments(dist.Gamma, mean=1), "cannot determine"),
        (lambda: from_moments(dist.Cauchy, mean=1, variance=1), "No Cauchy"),
        (lambda: from_moments(dist.Exponential, mean=1, variance=2), "No Exponential"),
        (lambda: from_quantiles(dist.Gamma, {0.1: 5, 0.9: 1}), "out of order"),
        (lambda: from_quantiles(dist.Gamma, {0.1: -1, 0.9: 1}), "inside its support"),
        (lambda: from_quantiles(dist.Gamma, {10: 1, 90: 5}), "between 0 and 1"),
        (lambda: pool(EXPERTS, [1, -1]), "at least 0"),
        (lambda: pool([dist.Uniform(0, 1), dist.Uniform(2, 3)], method="log"), "overlap"),
        (lambda: pool([dist.Flat(), dist.Normal()]), "improper"),
    ],
)
def test_no_solution(request_, reason):
    with pytest.raises(bd.ModelError, match=reason):
        request_()


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize(
    ("make", "a", "b"),
    [
        (lambda: pool([dist.Beta(2, 6), dist.Beta(8, 3)], [0.7, 0.3], method="log"), 3.8, 5.1),
        (lambda: pool([dist.Beta(2.1, 6), dist.Uniform(0, 1)], method="log"), 1.55, 3.5),
        (lambda: from_moments(dist.Beta, mean=0.3, variance=0.02), 2.85, 6.65),
        (lambda: from_quantiles(dist.Beta, {p: stats.beta.ppf(p, 2.1, 3.3) for p in (0.2, 0.7)}), 2.1, 3.3),
    ],
)
def test_a_standard_answer_keeps_exact_steps(make, a, b, is_inside):
    built = make()
    evidence = bd.evidence(coin(make if is_inside else lambda: built))
    assert evidence.method == "exact"
    assert evidence.log == pytest.approx(stats.betabinom.logpmf(7, 10, a, b), abs=1e-10)


@pytest.mark.slow
def test_a_linear_pool():
    logs = [bd.evidence(coin(lambda expert=expert: expert)).log for expert in EXPERTS]
    assert_allclose(special.softmax(np.log([0.7, 0.3]) + logs), [0.2244184645, 0.7755815355], 1e-9)
    m = coin(lambda: pool(EXPERTS, [0.7, 0.3]))
    assert_mean(bd.fit(m, seed=0)["p"], 0.6661960433)
    assert_mean(bd.simulate(m, seed=0)["p"], 0.7 * 2 / 8 + 0.3 * 8 / 11)


def test_a_linear_pool_spans_its_supports():
    pooled = pool([dist.Uniform(0, 1), dist.Uniform(2, 5)], [1, 1])
    assert bd.hpd(pooled, 0.5).size == pytest.approx(1)
    assert pooled.support(np.array([0.5, 4, 6])).tolist() == [True, True, False]


@pytest.mark.slow
def test_log_pools():
    normal = pool([dist.Normal(0, 1), dist.Normal(5, 2)], method="log")
    assert_allclose([normal.loc, normal.scale], [1, 0.625**-0.5], 1e-12)

    def density(x):
        return np.sqrt(stats.gamma.pdf(x, 2) * stats.norm.pdf(x, 3))

    mixed = pool([dist.Gamma(2.0, 1.0), dist.Normal(3.0, 1.0)], method="log")
    with float64():
        assert np.exp(mixed.log_prob(2.0)) == pytest.approx(density(2) / integrate.quad(density, 0, 40)[0], rel=1e-8)


@pytest.mark.slow
def test_moments_may_be_unknowns():
    @bd.model
    def rates():
        bd.sample("rate", from_moments(dist.Gamma, mean=bd.sample("level", dist.Uniform(1, 3)), variance=1))

    assert_moments(bd.simulate(rates(), draws=4000, seed=0)["rate"], 2, (4 / 3) ** 0.5)


@pytest.mark.slow
def test_the_canonical_poisson():
    x, prior = [3, 0, 2, 4, 1], conjugate(np.exp, s=1, k=0.5)
    posterior = prior.update(x)
    assert (posterior.s, posterior.k, posterior.is_proper) == (11, 5.5, True)
    assert posterior.mean == pytest.approx(0.6470044968, rel=1e-9)

    def log_marginal(before, data):
        """Bayes' rule, at t = 0."""
        with float64():
            return float(stats.poisson.logpmf(data, 1).sum() + before.log_prob(0.0) - before.update(data).log_prob(0.0))

    assert log_marginal(prior, x) == pytest.approx(-10.0039241, rel=1e-8)
    predictive = [np.exp(log_marginal(posterior, [y])) for y in range(3)]
    assert_allclose(predictive, [0.1591998526, 0.2694151352, 0.248690894], 1e-8)

    @bd.model
    def counts(x):
        bd.observe("x", dist.Poisson(np.e ** bd.sample("t", prior)), x)

    assert_moments(np.exp(bd.fit(counts(x), seed=0)["t"]), 2, 11**0.5 / 5.5)


@pytest.mark.parametrize(
    ("s", "k", "is_proper"), [(1, 3, True), (0, 3, False), (3, 3, False), (4, 3, False), (0, 0, False)]
)
def test_propriety_needs_a_mean_inside_the_range_of_the_data(s, k, is_proper):
    prior = conjugate(lambda t: np.log1p(np.exp(t)), s, k)
    assert prior.is_proper == is_proper
    assert prior.update([0, 1, 0]).is_proper


def test_an_improper_conjugate_prior_has_no_evidence():
    @bd.model
    def counts(x):
        bd.observe("x", dist.Poisson(np.e ** bd.sample("t", conjugate(np.exp, 0, 1))), x)

    with pytest.raises(bd.ModelError, match="improper"):
        bd.evidence(counts([1, 2]))


def test_a_conjugate_prior_in_another_parameter():
    prior = conjugate(lambda rate: rate, 1, 0.5, support=dist.constraints.positive, natural=np.log).update([3, 4])
    assert type(prior) is dist.Gamma
    assert_allclose([prior.concentration, prior.rate], [9, 2.5], 1e-12)
