"""Modes with missing data integrated out, against likelihoods that are summed or integrated by SciPy."""

import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import bayesdsl as bd
from bayesdsl import dist

pytestmark = pytest.mark.slow

ROWS = 60
GRID = np.linspace(-12, 12, 4801)[:, None]


def with_gaps(values, rng, share=0.3):
    return np.where(rng.random(np.shape(values)) < share, np.nan, values)


def assert_maximum(found, log_likelihood, names):
    """The maxima agree, and SciPy finds nothing higher nearby."""
    at = np.concatenate([found.values[name] for name in names], axis=None)
    maximum = found.log_likelihood if hasattr(found, "log_likelihood") else found.log_density
    assert maximum == pytest.approx(log_likelihood(at), abs=0.02)
    assert_allclose(at, optimize.minimize(lambda at: -log_likelihood(at), at).x, atol=3e-3)


def over(values, log_chances, x, log_outcome):
    """The log likelihood of rows whose predictor is one of the `values` where it is missing."""
    is_gap = np.isnan(x)
    return special.logsumexp(log_chances + log_outcome(values), axis=0)[is_gap].sum() + (
        log_outcome(np.where(is_gap, 1, x))[~is_gap].sum()
    )


def test_a_linear_regression_has_the_mode_curvature_and_evidence_of_its_marginal_form():
    rng = np.random.default_rng(0)
    x = rng.normal(1000, 50, ROWS)
    y, x = rng.normal(0.04 * (x - 1000)), with_gaps(x, rng)

    @bd.model
    def line(x, y, imputes):
        mean, slope = bd.sample("mean", dist.Normal(900, 200)), bd.sample("slope", dist.Normal(0, 1))
        sd, seen = bd.sample("sd", dist.HalfNormal(3)), ~np.isnan(np.asarray(x))
        if imputes:
            filled, spread = bd.observe("x", dist.Normal(mean, 50), x, missing="impute"), sd
        else:
            bd.observe("x", dist.Normal(mean, 50), x, where=seen)
            filled, spread = jnp.where(seen, np.nan_to_num(x), mean), jnp.sqrt(sd**2 + ~seen * (50 * slope) ** 2)
        bd.observe("y", dist.Normal(slope * (filled - 1000), spread), y)

    found, right = (bd.laplace(line(x, y, imputes)) for imputes in (True, False))
    assert found.names == ("mean", "slope", "sd")
    assert dict(found.mode) == pytest.approx(dict(right.mode))
    assert_allclose(found.covariance, right.covariance, rtol=1e-6)
    assert found.log_evidence == pytest.approx(right.log_evidence)


@pytest.mark.parametrize(
    ("law", "values", "reference"),
    [
        (dist.Normal(0.3, 1), GRID, stats.norm(0.3)),
        (dist.Gamma(3, 3), GRID[2401:], stats.gamma(3, scale=1 / 3)),
        (dist.Bernoulli(0.4), np.arange(2)[:, None], stats.bernoulli(0.4)),
        (dist.Poisson(1.5), np.arange(40)[:, None], stats.poisson(1.5)),
    ],
    ids=["normal", "positive", "binary", "count"],
)
def test_a_logistic_regression(law, values, reference):
    rng = np.random.default_rng(0)
    x = reference.rvs(ROWS, random_state=rng)
    y, x = rng.binomial(1, special.expit(1.5 * x - 1)), with_gaps(x, rng)

    @bd.model
    def logistic(x, y):
        b = bd.sample("b", dist.Normal(0, 3), shape=2)
        bd.observe("y", dist.Bernoulli(logits=b[0] + b[1] * bd.observe("x", law, x, missing="impute")), y)

    log_law, width = (reference.logpmf, 1) if law.is_discrete else (reference.logpdf, 0.005)

    def log_likelihood(b):
        rows = over(
            values, log_law(values) + np.log(width), x, lambda x: special.log_expit((2 * y - 1) * (b[0] + b[1] * x))
        )
        return rows + log_law(x[~np.isnan(x)]).sum()

    assert_maximum(bd.mle(logistic(x, y)), log_likelihood, ["b"])


def test_a_gap_with_two_likely_values_has_both_counted():
    rng = np.random.default_rng(0)
    x = rng.normal(0.3, 1, ROWS)
    y, x = rng.normal(x**2, 0.2), with_gaps(x, rng)

    @bd.model
    def parabola(x, y):
        x = bd.observe("x", dist.Normal(0.3, 1), x, missing="impute")
        bd.observe("y", dist.Normal(bd.sample("a", dist.Normal(1, 0.5)) * x**2, 0.2), y)

    def log_density(a):
        rows = over(
            GRID, stats.norm.logpdf(GRID, 0.3) + np.log(0.005), x, lambda x: stats.norm.logpdf(y, a * x**2, 0.2)
        )
        return rows + np.nansum(stats.norm.logpdf(x, 0.3)) + stats.norm.logpdf(a[0], 1, 0.5)

    assert_maximum(bd.map_estimate(parabola(x, y)), log_density, ["a"])


def test_a_row_that_lacks_a_number_and_a_label():
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=ROWS), rng.binomial(1, 0.4, ROWS)
    y, x, z = rng.normal(x + 2 * z), with_gaps(x, rng), with_gaps(z, rng)

    @bd.model
    def both(x, z, y):
        b, p = bd.sample("b", dist.Normal(0, 3), shape=2), bd.sample("p", dist.Beta(1, 1))
        x = bd.observe("x", dist.Normal(0, 1), x, missing="impute")
        bd.observe("y", dist.Normal(b[0] * x + b[1] * bd.observe("z", dist.Bernoulli(p), z, missing="impute"), 1), y)

    def log_likelihood(at):
        labels, sd = np.arange(2)[:, None], np.hypot(1, at[0] * np.isnan(x))
        chances = stats.bernoulli.logpmf(labels, at[2])
        rows = over(labels, chances, z, lambda z: stats.norm.logpdf(y, at[0] * np.nan_to_num(x) + at[1] * z, sd))
        return rows + np.nansum(stats.norm.logpdf(x)) + np.nansum(stats.bernoulli.logpmf(z, at[2]))

    assert_maximum(bd.mle(both(x, z, y)), log_likelihood, ["b", "p"])


def test_a_series_with_gaps():
    rng = np.random.default_rng(0)
    lags = np.abs(np.subtract.outer(*[np.arange(ROWS)] * 2))
    y = with_gaps(rng.multivariate_normal(np.zeros(ROWS), 0.7**lags), rng)

    @bd.model
    def series(y):
        rho, sd = bd.sample("rho", dist.Uniform(-1, 1)), bd.sample("sd", dist.HalfNormal(2))
        law = dist.Markov(dist.Normal(0, sd), lambda last: dist.Normal(rho * last, sd * jnp.sqrt(1 - rho**2)), ROWS)
        bd.observe("y", law, y, missing="impute")

    def log_likelihood(at):
        seen = ~np.isnan(y)
        return stats.multivariate_normal(cov=at[1] ** 2 * at[0] ** lags[np.ix_(seen, seen)]).logpdf(y[seen])

    assert_maximum(bd.mle(series(y)), log_likelihood, ["rho", "sd"])


def test_a_discrete_series_with_a_long_gap():
    states = np.cumsum(np.random.default_rng(0).random(ROWS) < 0.15) % 2.0
    states[[3, 7, 8, *range(20, 45)]] = np.nan

    @bd.model
    def switches(states):
        p = bd.sample("p", dist.Beta(1, 1))
        law = dist.Markov(dist.Bernoulli(0.5), lambda last: dist.Bernoulli(jnp.where(last == 1, 1 - p, p)), ROWS)
        bd.observe("states", law, states, missing="impute")

    def log_likelihood(p):
        (times,) = np.nonzero(~np.isnan(states))
        signs = 1 - 2 * np.abs(np.diff(states[times]))
        return np.log(0.5) + np.log((1 + signs * (1 - 2 * np.clip(p, 0.01, 0.99)) ** np.diff(times)) / 2).sum()

    assert_maximum(bd.mle(switches(states)), log_likelihood, ["p"])


def test_vectors_that_are_partly_missing():
    rng = np.random.default_rng(0)
    shape = np.eye(10) + 1
    y = with_gaps(rng.multivariate_normal(np.ones(10), shape, 8), rng)

    @bd.model
    def vectors(y):
        mean, sd = bd.sample("mean", dist.Normal(0, 5)), bd.sample("sd", dist.HalfNormal(2))
        bd.observe("y", dist.MultivariateNormal(mean * jnp.ones(10), sd**2 * shape), y, missing="impute")

    def log_likelihood(at):
        rows = [(row[seen] - at[0], shape[np.ix_(seen, seen)]) for row, seen in zip(y, ~np.isnan(y), strict=True)]
        return sum(stats.multivariate_normal(cov=at[1] ** 2 * own).logpdf(row) for row, own in rows)

    assert_maximum(bd.mle(vectors(y)), log_likelihood, ["mean", "sd"])


def test_numpyro_s_masked_observations_are_gaps():
    y, seen = np.array([1.0, 0, 3, 0, 0, 4]), np.array([1, 0, 1, 0, 0, 1], bool)

    @bd.model
    def masked():
        sd = numpyro.sample("sd", dist.Flat(dist.constraints.positive))
        numpyro.sample("y", dist.Normal(0, sd).expand([6]), obs=y, obs_mask=seen)

    assert bd.map_estimate(masked()).values == {"sd": pytest.approx(np.sqrt(26 / 3))}


def test_gaps_that_are_too_entangled_are_refused():
    @bd.model
    def centred(x):
        x = bd.observe("x", dist.Normal(0, 1), x, missing="impute")
        bd.observe("y", dist.Bernoulli(logits=bd.sample("b", dist.Normal(0, 1)) * (x - x.mean())), np.arange(40) % 2)

    with pytest.raises(bd.ModelError, match=r"'x \(missing\)' cannot be integrated out, since up to 20"):
        bd.mle(centred(np.r_[np.arange(20) / 10, np.full(20, np.nan)]))
