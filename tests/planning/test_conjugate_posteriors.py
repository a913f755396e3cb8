"""Each conjugate pair gets an exact step, and gives the posterior of the textbook formula."""

import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_mean, assert_moments
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist

COUNTS = np.array([3, 0, 4, 1, 2])
HOURS = np.array([1.0, 0.0, 2.5, 0.5, 2.0])
AMOUNTS = np.array([0.3, 1.5, 0.9, 1.1, 0.2])
SQUARES = ((AMOUNTS - 1) ** 2).sum()
POSITIVE = dist.constraints.positive

PAIRS = {
    "Beta-Binomial": (dist.Beta(2, 3), lambda p: dist.Binomial(5, p), COUNTS, stats.beta(12, 18)),
    "Beta-Bernoulli": (dist.Beta(0.5, 0.5), dist.Bernoulli, COUNTS > 1, stats.beta(3.5, 2.5)),
    "Uniform-Bernoulli": (dist.Uniform(0, 1), dist.Bernoulli, COUNTS > 1, stats.beta(4, 3)),
    "Beta-negative binomial": (
        dist.Beta(2, 3),
        lambda p: dist.NegativeBinomialProbs(4, 1 - p),
        COUNTS,
        stats.beta(22, 13),
    ),
    "Beta-Geometric": (dist.Beta(2, 3), dist.Geometric, COUNTS, stats.beta(7, 13)),
    "Gamma-Poisson": (dist.Gamma(2, 3), lambda t: dist.Poisson(t * HOURS), COUNTS, stats.gamma(12, scale=1 / 9)),
    "Chi2-Poisson": (dist.Chi2(3), dist.Poisson, COUNTS, stats.gamma(11.5, scale=1 / 5.5)),
    "LogFlat-Poisson": (dist.LogFlat(), dist.Poisson, COUNTS, stats.gamma(10, scale=1 / 5)),
    "Gamma-Gamma": (dist.Gamma(2, 3), lambda t: dist.Gamma(1.5, t), AMOUNTS, stats.gamma(9.5, scale=1 / 7)),
    "Gamma-Exponential": (dist.Exponential(3), dist.Exponential, AMOUNTS, stats.gamma(6, scale=1 / 7)),
    "InverseGamma-Exponential mean": (
        dist.InverseGamma(4, 3),
        lambda t: dist.Exponential(1 / t),
        AMOUNTS,
        stats.invgamma(9, scale=7),
    ),
    "Gamma-InverseGamma": (
        dist.Gamma(2, 3),
        lambda t: dist.InverseGamma(2, t),
        1 / AMOUNTS,
        stats.gamma(12, scale=1 / 7),
    ),
    "Gamma-Pareto": (dist.Gamma(2, 3), lambda t: dist.Pareto(1, t), np.exp(AMOUNTS), stats.gamma(7, scale=1 / 7)),
    "Normal-Normal": (dist.Normal(2, 0.5), lambda m: dist.Normal(m, 1), AMOUNTS, stats.norm(12 / 9, 1 / 3)),
    "Flat-LogNormal": (dist.Flat(), lambda m: dist.LogNormal(m, 1), np.exp(AMOUNTS), stats.norm(0.8, 5**-0.5)),
    "InverseGamma-variance": (
        dist.InverseGamma(6, 3),
        lambda v: dist.Normal(1, jnp.sqrt(v)),
        AMOUNTS,
        stats.invgamma(8.5, scale=3 + SQUARES / 2),
    ),
    "Gamma-precision": (
        dist.Gamma(2, 3),
        lambda t: dist.Normal(1, t**-0.5),
        AMOUNTS,
        stats.gamma(4.5, scale=1 / (3 + SQUARES / 2)),
    ),
    "Gamma-HalfNormal": (
        dist.Gamma(2, 3),
        lambda t: dist.HalfNormal(t**-0.5),
        np.abs(AMOUNTS - 1),
        stats.gamma(4.5, scale=1 / (3 + SQUARES / 2)),
    ),
    "Flat-precision": (
        dist.Flat(POSITIVE),
        lambda t: dist.Normal(1, t**-0.5),
        AMOUNTS,
        stats.gamma(3.5, scale=2 / SQUARES),
    ),
    "InverseGamma-scaled covariance": (
        dist.InverseGamma(6, 3),
        lambda v: dist.MultivariateNormal(jnp.ones(5), v * 2 * jnp.eye(5)),
        AMOUNTS,
        stats.invgamma(8.5, scale=3 + SQUARES / 4),
    ),
    "Pareto-Uniform": (dist.Pareto(0.5, 4), lambda t: dist.Uniform(0, t), AMOUNTS, stats.pareto(9, scale=1.5)),
    "LogFlat-Uniform": (dist.LogFlat(), lambda t: dist.Uniform(0, t), np.tile(AMOUNTS, 2), stats.pareto(10, scale=1.5)),
}


@pytest.mark.parametrize("pair", PAIRS)
def test_scalar_pair(pair):
    prior, child, data, posterior = PAIRS[pair]
    fit = bd.fit(bd.model(lambda y: bd.observe("y", child(bd.sample("t", prior)), y))(data), seed=0)
    assert fit.steps[0].exact
    assert stats.kstest(fit["t"].values.ravel(), posterior.cdf).pvalue > 1e-5


def test_truncated_pairs_and_their_evidence():
    priors = {
        "Beta-Binomial": (dist.Truncated(dist.Beta(2, 3), low=0.7), 0.7, 1),
        "Uniform-Bernoulli": (dist.Uniform(0.2, 0.5), 0.2, 0.5),
        "InverseGamma-variance": (dist.Truncated(dist.InverseGamma(6, 3), high=0.3), 0, 0.3),
        "Normal-Normal": (dist.TruncatedNormal(2, 0.5, high=-1), -np.inf, -1),
    }

    def model(names):
        for name in names:
            bd.observe(f"y {name}", PAIRS[name][1](bd.sample(name, priors[name][0])), PAIRS[name][2])

    fit = bd.fit(bd.model(model)(list(priors)), seed=0)
    assert all(step.exact for step in fit.steps)
    for name, (_, low, high) in priors.items():
        cdf = PAIRS[name][3].cdf
        shares = (cdf(fit[name].values.ravel()) - cdf(low)) / (cdf(high) - cdf(low))
        assert stats.kstest(shares, "uniform").pvalue > 1e-4, name
    whole = stats.multivariate_normal(np.full(5, 2), np.eye(5) + 0.25).logpdf(AMOUNTS)
    kept = PAIRS["Normal-Normal"][3].logcdf(-1) - stats.norm(2, 0.5).logcdf(-1)
    assert bd.evidence(bd.model(model)(["Normal-Normal"])).log == pytest.approx(whole + kept)


def test_a_truncated_mean_of_effects_moves_with_them_summed_out():
    @bd.model
    def groups(y):
        mean, scale = bd.sample("mean", dist.TruncatedNormal(0, 1, low=0)), bd.sample("scale", dist.HalfNormal(1))
        bd.observe("y", dist.Normal(bd.sample("effect", dist.Normal(mean, scale), shape=5), 1), y)

    assert bd.plan(groups(AMOUNTS)).steps[0].sites == ("mean", "scale")


def test_dirichlet_with_several_children():
    @bd.model
    def shares(labels, counts):
        w = bd.sample("w", dist.Dirichlet(jnp.array([0.5, 1, 2])))
        bd.observe("labels", dist.Categorical(w), labels)
        bd.observe("counts", dist.Multinomial(counts.sum(-1), w), counts)

    fit = bd.fit(shares([0, 0, 2], [[1, 2, 0], [0, 4, 3]]), seed=0)
    posterior = stats.dirichlet([3.5, 7, 6])
    assert fit.steps[0].exact
    assert_moments(fit["w"], posterior.mean(), np.sqrt(posterior.var()))


def test_rows_of_a_transition_table():
    @bd.model
    def chain(states):
        table = bd.sample("table", dist.Dirichlet(jnp.ones(2)), shape=2)
        bd.observe("next", dist.Categorical(table[states[:-1]]), states[1:])

    fit = bd.fit(chain([0, 0, 0, 1, 1, 0, 0]), seed=0)
    assert fit.steps[0].kind == "conjugate"
    assert_mean(fit["table"], [[4 / 6, 2 / 6], [0.5, 0.5]])


def test_normal_with_both_unknown():
    @bd.model
    def normal(y):
        variance = bd.sample("variance", dist.InverseGamma(5, 3))
        mean = bd.sample("mean", dist.Normal(2, jnp.sqrt(variance / 3)))
        bd.observe("y", dist.Normal(mean, jnp.sqrt(variance)), y)

    fit = bd.fit(normal(AMOUNTS), seed=0)
    shape, scale = 7.5, 3 + 5 * AMOUNTS.var() / 2 + 15 * 1.2**2 / 16
    assert all(step.exact for step in fit.steps)
    assert_moments(fit["variance"], stats.invgamma.mean(shape, scale=scale), stats.invgamma.std(shape, scale=scale))
    assert_moments(fit["mean"], 10 / 8, np.sqrt(scale / (shape - 1) / 8))


@pytest.mark.slow
def test_inverse_wishart_by_group():
    y, group = np.random.default_rng(0).normal(size=(30, 2)), np.arange(30) % 2

    @bd.model
    def scatter(y, group):
        covariance = bd.sample("covariance", dist.InverseWishart(6.0, scale_matrix=jnp.eye(2)), shape=2)
        bd.observe("y", dist.MultivariateNormal(jnp.zeros(2), covariance[group]), y)

    fit = bd.fit(scatter(y, group), seed=0)
    posteriors = [stats.invwishart(21, np.eye(2) + y[k::2].T @ y[k::2]) for k in (0, 1)]
    assert fit.steps[0].kind == "conjugate"
    assert_moments(
        fit["covariance"], [each.mean() for each in posteriors], np.sqrt([each.var() for each in posteriors])
    )


@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (1e8, 1), (0, 1e-9), (0, 1e9)])
@pytest.mark.parametrize("shrunk", [False, True])
def test_regression_on_raw_years_at_any_scale(offset, unit, shrunk):
    """Powers of the year are so collinear that their cross-products lose every digit."""
    year = np.linspace(1990, 2020, 60)
    y = np.sin(year / 9) + np.random.default_rng(0).normal(0, 0.3, 60)

    @bd.model
    def trend(year, y):
        b = bd.sample("b", dist.Flat(), shape=4)
        sigma = bd.sample("sigma", dist.LogFlat())
        if shrunk:  # two further scalars in the precision, which change nothing
            for name in "uv":
                bd.observe(f"{name}_far", dist.Normal(b[0], 1e30 * bd.sample(name, dist.Gamma(9, 9))), 0.0)
        mean = bd.deterministic("mean", b[0] + b[1] * year + b[2] * year**2 + b[3] * year**3)
        bd.observe("y", dist.Normal(mean, sigma), y)

    fit = bd.fit(trend(year, offset + unit * y), seed=0)
    basis = np.linalg.qr(np.vander(year - 2005, 4))[0]
    fitted = basis @ (basis.T @ y)
    variance = ((y - fitted) ** 2).sum() / (60 - 4 - 2)
    assert fit.steps[0].exact
    assert_moments((fit["mean"] - offset) / unit, fitted, np.sqrt(variance * (basis**2).sum(1)))
    assert_mean((fit["sigma"] / unit) ** 2, variance)
