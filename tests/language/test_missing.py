"""Imputed and censored cells against closed forms and quadrature."""

import numpy as np
import pandas as pd
import pytest
from checks import assert_mean, assert_moments, grid_moments, step_for
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist

NAN = np.nan


@bd.model
def mean_of(y, where=None):
    bd.observe("y", dist.Normal(bd.sample("mu", dist.Flat()), 1), y, missing="impute", where=where)


@pytest.mark.parametrize(
    "y", [[1, NAN, 3, NAN], pd.Series([1, None, 3, None], dtype="Int8"), np.ma.masked_equal([1, 9, 3, 9], 9)]
)
def test_missing_outcomes_are_drawn_after_the_sweep(y):
    assert step_for(bd.plan(mean_of(y)), "y (missing)").kind == "prior"
    fit = bd.fit(mean_of(y), seed=0)
    assert list(fit) == ["mu", "y"]
    assert fit.summary().index.tolist() == ["mu", "y[1]", "y[3]"]
    assert_moments(fit["y"], [1, 2, 3, 2], [0, 1.5**0.5, 0, 1.5**0.5])
    np.testing.assert_array_equal(fit.observed["y"], [1, NAN, 3, NAN])


def test_cells_that_do_not_exist_are_not_imputed():
    fit = bd.fit(mean_of([[1, NAN], [3, NAN]], where=np.array([[True, True], [True, False]])), seed=0)
    assert_moments(fit["y"][..., 0, 1], 2, 1.5**0.5)
    assert fit["y"][..., 1, 1].isnull().all()
    assert fit.summary().index.tolist() == ["mu", "y[0,1]"]


@pytest.mark.slow
def test_a_missing_predictor_learns_from_the_outcome():
    @bd.model
    def regression(x, kind, y):
        x = bd.observe("x", dist.Normal(0, 1), x, missing="impute")
        kind = bd.observe("kind", dist.Bernoulli(0.3), kind, missing="impute")
        bd.observe("y", dist.Normal(2 * x + 3 * kind, 1), y)

    m = regression([NAN, 1, 0.5], [0, NAN, 1], [3, 4, 0])
    assert all(step.exact for step in bd.plan(m).steps)
    fit = bd.fit(m, seed=0)
    odds = 0.3 * stats.norm.pdf(4, 5) / (0.7 * stats.norm.pdf(4, 2))
    assert_moments(fit["x"][..., 0], 6 / 5, 5**-0.5)
    assert fit["kind"].dtype.kind == "i"
    assert_mean(fit["kind"], [0, odds / (1 + odds), 1])
    assert bd.simulate(m, draws=500, seed=0)["x"].std("draw").min() > 0.8


@pytest.mark.parametrize(
    ("law", "frozen"),
    [
        (lambda k: dist.OrderedLogistic(k, np.array([0.0, 1, 2])), None),
        (lambda k: dist.StudentT(9, k, 2), lambda k: stats.t(9, k, 2)),
        (lambda k: dist.LogNormal(k / 3, 0.3), lambda k: stats.lognorm(0.3, scale=np.exp(k / 3))),
        (lambda k: dist.TruncatedNormal(k, 1, low=0), lambda k: stats.truncnorm(-k, np.inf, k)),
        (lambda k: dist.NegativeBinomial2(1 + k, 2), lambda k: stats.nbinom(2, 2 / (3 + k))),
        (
            lambda k: dist.MixtureSameFamily(
                dist.Categorical(np.ones(3) / 3), dist.Normal(k[:, None] + np.arange(3) - 1)
            ),
            lambda k: stats.norm(k),
        ),
    ],
)
def test_each_missing_cell_gets_its_own_parameters(law, frozen):
    k = np.array([0.0, 1, 3])
    fit = bd.fit(bd.model(lambda y: bd.observe("y", law(k), y, missing="impute"))([NAN, 1, NAN]), seed=0)
    expected = stats.logistic.sf(np.arange(3) - k[:, None]).sum(1) if frozen is None else frozen(k).mean()
    assert_mean(fit["y"], [expected[0], 1, expected[2]])


@pytest.mark.slow
def test_gaps_inside_a_vector_or_a_series():
    @bd.model
    def joint(pairs, series, states):
        bd.observe(
            "pairs", dist.MultivariateNormal(np.zeros(2), np.array([[1, 0.8], [0.8, 1]])), pairs, missing="impute"
        )
        bd.observe(
            "series", dist.Markov(dist.Normal(1000, 1), lambda x: dist.Normal(x, 1), 4), series, missing="impute"
        )
        chain = dist.Markov(dist.Bernoulli(0.5), lambda s: dist.Bernoulli(0.1 + 0.8 * s), 3)
        bd.observe("states", chain, states, missing="impute")

    m = joint([[2, NAN], [NAN, NAN]], [1000, NAN, 1004, NAN], [1, NAN, 1])
    fit = bd.fit(m, seed=0)
    assert_moments(fit["pairs"], [[2, 1.6], [0, 0]], [[0, 0.6], [1, 1]])
    assert_moments(fit["series"], [1000, 1002, 1004, 1004], [0, 0.5**0.5, 0, 1])
    assert_mean(fit["states"], [1, 81 / 82, 1])
    assert np.isnan(fit.observed["series"][1])


def test_nan_that_is_read_past_the_imputation_is_refused():
    @bd.model
    def careless(x, y):
        bd.observe("x", dist.Normal(0, 1), x, missing="impute")
        bd.observe("y", dist.Normal(bd.sample("b", dist.Normal()) * x), y)

    with pytest.raises(bd.ModelError, match=r"'x' is NaN or missing in row 1.*the array that observe returns"):
        careless([1, NAN], [1, 2])


@pytest.mark.slow
def test_right_left_and_interval_censoring():
    @bd.model
    def measured(y, low, high, missing):
        bd.observe("y", dist.Normal(bd.sample("mu", dist.Normal(0, 5)), 1), y, censored=(low, high), missing=missing)

    def log_density(mu):
        masses = (
            stats.norm.logsf(3, mu) + stats.norm.logcdf(1, mu) + np.log(stats.norm.cdf(2.5, mu) - stats.norm.cdf(2, mu))
        )
        return masses + stats.norm.logpdf(0.5, mu) + stats.norm.logpdf(mu, 0, 5)

    data = ([0.5, NAN, NAN, NAN], [NAN, 3, -np.inf, 2], [NAN, np.inf, 1, 2.5])
    assert float(bd.log_density(measured(*data, "raise"))({"mu": 1.0})) == pytest.approx(log_density(1.0), rel=1e-5)
    for missing in ("raise", "impute"):
        fit = bd.fit(measured(*data, missing), seed=0)
        assert_moments(fit["mu"], *grid_moments(log_density, np.linspace(-2, 6, 2001)))
    assert (
        (fit["y"][..., 1] >= 3).all() and (fit["y"][..., 2] <= 1).all() and (abs(fit["y"][..., 3] - 2.25) <= 0.25).all()
    )
    with pytest.raises(bd.ModelError, match="censored in row 1, where the bounds"):
        measured([1, NAN], [0, NAN], None, "raise")


@pytest.mark.slow
def test_weibull_survival_with_delayed_entry_far_in_the_tail():
    entry, time, last_seen = np.array([0, 7, 9.0]), [1.0, 7.2, NAN], np.array([0, 0, 10.0])

    @bd.model
    def survival(entry, time, last_seen):
        scale = bd.sample("scale", dist.LogNormal(0, 0.1))
        bd.observe("time", dist.Truncated(dist.Weibull(scale, 2.0), low=entry), time, censored=(last_seen, None))

    def log_density(scale):
        hazards = np.log(2 * 1.0 / scale**2) + np.log(2 * 7.2 / scale**2)
        return hazards - (1 + 7.2**2 - 49 + 100 - 81) / scale**2 + stats.lognorm.logpdf(scale, 0.1)

    m = survival(entry, time, last_seen)
    fit = bd.fit(m, seed=0)
    assert_moments(fit["scale"], *grid_moments(log_density, np.linspace(0.5, 3, 2001)))
    assert (bd.predict(m, fit, seed=0)["time"] >= entry).all()
