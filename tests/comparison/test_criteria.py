"""BIC, AIC, DIC and LOO are those of the model, however it is written; or NaN, with the true reason."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from scipy import special, stats

import bayesdsl as bd
from bayesdsl import dist

pytestmark = pytest.mark.slow

Y = np.random.default_rng(0).normal(1, 1, 24)
MAXIMUM = stats.norm.logpdf(Y, Y.mean()).sum()
MONTE_CARLO = 0.2
"""Over four times the error of a mean deviance with one parameter, at the draws that `compare` takes."""


@bd.model
def mean_of(law, y=Y, weights=1.0, **options):
    mu = bd.sample("mu", dist.Normal(0, 1))
    with numpyro.handlers.scale(scale=weights):
        bd.observe("y", law(mu), y, **options)


def exact_loo(y, covariance):
    """Of the cells of a Normal vector with mean 0."""
    precision = np.linalg.inv(covariance)
    return stats.norm.logpdf(precision @ y / np.diag(precision), 0, np.diag(precision) ** -0.5).sum()


def test_one_model_written_four_ways():
    table = bd.compare(
        {
            "rows": mean_of(dist.Normal),
            "vector": mean_of(lambda mu: dist.MultivariateNormal(mu * jnp.ones(24), np.eye(24))),
            "two long": mean_of(lambda mu: dist.MultivariateNormal(mu * jnp.ones(12), np.eye(12)), Y.reshape(2, 12)),
            "masked": mean_of(dist.Normal, np.r_[Y, np.nan], where=np.arange(25) < 24),
        },
        seed=0,
    )
    np.testing.assert_allclose(table["bic"], np.log(24) - 2 * MAXIMUM)
    np.testing.assert_allclose(table["elpd_loo"], exact_loo(Y, np.eye(24) + 1), atol=MONTE_CARLO)
    np.testing.assert_allclose(table["elpd_se"], table["elpd_se"].iloc[0], rtol=0.03)


def test_equal_correlations_score_as_random_intercepts_do():
    @bd.model
    def intercepts():
        u = bd.sample("u", dist.Normal(0, 0.5), shape=(8, 1))
        bd.observe("y", dist.Normal(bd.sample("mu", dist.Normal(0, 1)) + u, 1), Y.reshape(8, 3))

    joint = mean_of(lambda mu: dist.MultivariateNormal(mu * jnp.ones(3), np.eye(3) + 0.25), Y.reshape(8, 3))
    table = bd.compare({"intercepts": intercepts(), "joint": joint}, seed=0)
    right = exact_loo(Y, np.eye(24) + 1 + np.kron(np.eye(8), np.full((3, 3), 0.25)))
    np.testing.assert_allclose(table["elpd_loo"], right, atol=2 * MONTE_CARLO)
    assert "likelihood alone does not determine 'u', 'mu'" in table.loc["intercepts", "note"]


def test_the_cells_of_a_student_vector_with_gaps():
    shape, y = np.eye(6) + 0.5, np.r_[Y[:5], np.nan]
    m = mean_of(
        lambda mu: dist.MultivariateStudentT(4, mu * jnp.ones(6), np.linalg.cholesky(shape)), y, missing="impute"
    )
    m = bd.fix(m, mu=1)
    fit = bd.fit(m, seed=0, progress=False)
    whole = stats.multivariate_t(np.ones(5), shape[1:, 1:], 4).logpdf(Y[:5])
    others = [stats.multivariate_t(np.ones(4), shape[2:, 2:], 4).logpdf(np.delete(Y[:5], k)) for k in range(5)]
    np.testing.assert_allclose(bd.log_likelihood(m, fit).log_likelihood["y"], whole)
    row = bd.compare({"m": m}, fits={"m": fit}, seed=0).iloc[0]
    assert row["elpd_loo"] == pytest.approx(5 * whole - sum(others))
    assert row["bic"] == pytest.approx(-2 * whole, abs=0.04)


@pytest.mark.parametrize(
    ("law", "y", "options", "count"),
    [
        (lambda mu: dist.Binomial(np.array([30, 50]), logits=mu), [12, 31], {}, 80),
        (lambda mu: dist.Binomial(30, logits=mu), [12, np.nan, 17], {"missing": "impute"}, 60),
        (lambda mu: dist.Multinomial(20, logits=mu * np.arange(3)), [[4, 7, 9], [5, 5, 10]], {}, 40),
        (lambda mu: dist.BetaBinomial(3 * jnp.exp(mu), 3, 30), [12, 20, 17, 9], {}, 4),
        (lambda mu: dist.NegativeBinomial(30, logits=mu), [22, 40, 37], {}, 3),
        (lambda mu: dist.Markov(dist.Normal(mu), lambda last: dist.Normal(mu + last / 2), 6), Y.reshape(4, 6), {}, 24),
        (dist.Normal, [0.5, 1, np.nan], {"censored": (1, None)}, 3),
    ],
    ids=["binomial", "a missing total", "multinomial", "beta-binomial", "negative binomial", "series", "censored"],
)
def test_the_observations_that_bic_counts(law, y, options, count, recwarn):
    m = mean_of(law, y, **options)
    assert bd.evidence(m, method="bic").log == pytest.approx(bd.mle(m).log_likelihood - np.log(count) / 2)


def test_frequency_weights_are_rows():
    values, counts = np.array([0.0, 1, 2]), np.array([5, 12, 7])
    rows = np.repeat(values, counts)
    table = bd.compare({"table": mean_of(dist.Normal, values, counts), "rows": mean_of(dist.Normal, rows)}, seed=0)
    np.testing.assert_allclose(table["bic"], np.log(24) - 2 * stats.norm.logpdf(rows, rows.mean()).sum())
    np.testing.assert_allclose(table["elpd_loo"], exact_loo(rows, np.eye(24) + 1), atol=MONTE_CARLO)
    with pytest.raises(bd.ModelError, match=r"different data \(24 and 3"):
        bd.compare({"table": mean_of(dist.Normal, values, counts), "once": mean_of(dist.Normal, values)})
    row = bd.compare({"m": mean_of(dist.Normal, Y, 0.5)}, seed=0).iloc[0]
    assert row[["bic", "aic", "dic", "elpd_loo"]].isna().all()
    assert "not whole numbers" in row["note"]


def test_a_missing_predictor_is_no_parameter():
    x = np.where(np.arange(24) % 3 == 0, np.nan, np.arange(24) % 2)
    y = Y + 2 * (np.arange(24) % 2)

    @bd.model
    def shifted():
        shift = 2 * bd.observe("x", dist.Bernoulli(0.5), x, missing="impute")
        bd.observe("y", dist.Normal(bd.sample("mu", dist.Normal(0, 1)) + shift, 1), y)

    mu = np.arange(-1, 3, 0.001)[:, None]
    either = np.log((stats.norm.pdf(y, mu) + stats.norm.pdf(y, mu + 2)) / 2)
    terms = np.where(np.isnan(x), either, stats.norm.logpdf(y, mu + 2 * x))
    deviance = -2 * (terms.sum(axis=1) + 16 * np.log(0.5))
    posterior = special.softmax(stats.norm.logpdf(mu[:, 0]) - deviance / 2)
    row = bd.compare({"m": shifted()}, seed=0).iloc[0]
    assert [row["aic"], row["bic"]] == pytest.approx(deviance.min() + np.array([2, np.log(40)]), abs=1e-4)
    at_the_mean = np.interp(posterior @ mu[:, 0], mu[:, 0], deviance)
    assert row["dic"] == pytest.approx(2 * posterior @ deviance - at_the_mean, abs=2 * MONTE_CARLO)
    assert row["elpd_loo"] == pytest.approx(
        16 * np.log(0.5) - np.log(posterior @ np.exp(-terms)).sum(), abs=MONTE_CARLO
    )
    assert row["note"] == ""


def test_a_factor_is_never_left_out_in_silence():
    @bd.model
    def with_factor(weight):
        mu = bd.sample("mu", dist.Normal(0, 1))
        bd.observe("y", dist.Normal(mu, 1), Y)
        bd.factor("extra", weight(mu))

    table = bd.compare(
        {
            "normaliser": with_factor(lambda mu: -24 * jax.scipy.stats.norm.logcdf(mu + 2)),
            "constraint": with_factor(lambda mu: jnp.where(mu > -1, 0, -jnp.inf)),
        },
        seed=0,
    )
    assert table.loc["normaliser", ["bic", "aic", "dic", "elpd_loo"]].isna().all()
    assert "LOO cannot tell whether the factor 'extra'" in table.loc["normaliser", "note"]
    m = with_factor(lambda mu: -(mu**2))
    with pytest.warns(bd.FitWarning, match="'extra' is in no row's term"):
        bd.log_likelihood(m, bd.fit(m, seed=0, progress=False))
    assert table.loc["constraint", "bic"] == pytest.approx(np.log(24) - 2 * MAXIMUM)
    assert table.loc["constraint", "elpd_loo"] == pytest.approx(exact_loo(Y, np.eye(24) + 1), abs=MONTE_CARLO)


def test_the_reasons_in_the_notes():
    @bd.model
    def hierarchy():
        u = bd.sample("u", dist.Normal(0, bd.sample("v", dist.InverseGamma(3, 2)) ** 0.5), shape=(8, 1))
        bd.observe("y", dist.Normal(u, 1), Y.reshape(8, 3))

    @bd.model
    def pooled_prior():
        prior = bd.priors.pool([dist.Normal(0, 1), dist.Normal(1, 2)], [0.5, 0.5])
        bd.observe("y", dist.Normal(bd.sample("mu", prior), 1), Y)

    table = bd.compare({"hierarchy": hierarchy(), "pooled prior": pooled_prior()}, seed=0)
    assert "a hierarchy: the effects are pooled through 'v'" in table.loc["hierarchy", "note"]
    assert table.loc["pooled prior", "bic"] == pytest.approx(np.log(24) - 2 * MAXIMUM)
    row = bd.compare({"m": mean_of(dist.Normal, 0.3)}, seed=0).iloc[0]
    assert row[["bic", "elpd_loo", "elpd_se"]].isna().all()
    assert "single observation" in row["note"]


def test_parameters_that_cannot_be_counted():
    @bd.model
    def own_means():
        bd.observe("y", dist.Normal(bd.sample("true", dist.Normal(0, 1), shape=24), 1), Y)

    @bd.model
    def redundant():
        bd.observe("y", dist.Laplace(bd.sample("b", dist.Normal(0, 1), shape=2).sum(), 1), Y[:23])

    with pytest.raises(bd.ModelError, match="'true' has a value for every observation"):
        bd.evidence(own_means(), method="bic")
    with pytest.raises(bd.ModelError, match="likelihood alone does not determine 'b'"):
        bd.evidence(redundant(), method="bic")
