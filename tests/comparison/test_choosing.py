"""Tables of models, averaged draws and goodness of fit, against worked answers and closed forms."""

from unittest.mock import Mock

import numpy as np
import pytest
from checks import LARGEST_Z, assert_mean
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.dist.constructed import tilt
from bayesdsl.sampling.call import Call

GRID = np.arange(-3.5, 4)
Y = np.array([-1.6, -1.9, 0.4, 0.2, 1.9, 1.7, 3.6, 3.5])


@bd.model
def polynomial(columns):
    v = bd.sample("v", dist.InverseGamma(2, 1))
    b = bd.sample("b", dist.Normal(0, (10 * v) ** 0.5), shape=columns)
    bd.observe("y", dist.Normal(GRID[:, None] ** np.arange(columns) @ b, v**0.5), Y)


@pytest.mark.slow
def test_a_choice_among_regressions():
    table = bd.compare({k: polynomial(k) for k in (1, 2, 3)}, prior={1: 2, 2: 1, 3: 1}, seed=0)
    logs = np.array([-21.50250304, -12.59534099, -16.30373651])
    np.testing.assert_allclose(table["log_evidence"], logs, rtol=1e-8)
    np.testing.assert_allclose(table["probability"], [2, 1, 1] * np.exp(logs) / (np.exp(logs) @ [2, 1, 1]), rtol=1e-6)
    np.testing.assert_allclose(table["bic"], [37.56162068, 18.96825361, 20.98032458], rtol=1e-7)
    np.testing.assert_allclose(table["aic"], [37.4027376, 18.72992898, 20.66255841], rtol=1e-7)


@bd.model
def mean_of(y, prior=lambda: dist.Normal(0, 2)):
    bd.observe("y", dist.Normal(bd.sample("mu", prior()), 2), y)


@pytest.mark.slow
def test_loo_and_dic_and_what_is_undefined():
    table = bd.compare({"flat": mean_of(Y, dist.Flat), "null": bd.fix(mean_of(Y), mu=0)}, seed=0)
    flat, null = table.loc["flat"], table.loc["null"]
    # The deviance is a chi-square of one degree, and the error of LOO is below that of its mean.
    error = LARGEST_Z * np.sqrt(2 / 1000)
    assert flat["elpd_loo"] == pytest.approx(stats.norm.logpdf(Y, (Y.sum() - Y) / 7, (32 / 7) ** 0.5).sum(), abs=error)
    assert flat["dic"] == pytest.approx(flat["aic"], abs=2 * error)
    assert np.isnan(flat[["log_evidence", "probability"]].astype(float)).all()
    assert "improper" in flat["note"]
    assert [null["log_evidence"], null["elpd_loo"], -null["bic"] / 2, -null["dic"] / 2] == pytest.approx(
        [stats.norm.logpdf(Y, 0, 2).sum()] * 4
    )


@pytest.mark.slow
def test_the_number_of_components():
    @bd.model
    def poissons(count):
        w, rates = bd.sample("w", dist.Dirichlet(np.ones(count))), bd.sample("rates", dist.Gamma(1, 0.2), shape=count)
        bd.observe("x", dist.Poisson(rates[bd.sample("z", dist.Categorical(w), shape=7)]), [0, 1, 1, 2, 7, 9, 10])

    table = bd.compare({k: poissons(k) for k in (1, 2, 3)}, seed=0)
    np.testing.assert_allclose(table["probability"], [0.00100121355, 0.401914412, 0.5970843744], rtol=1e-6)
    assert table.loc[2, ["bic", "dic"]].isna().all()
    assert "mixture" in table.loc[2, "note"]


@pytest.mark.slow
def test_loo_sums_out_the_label_of_a_row():
    @bd.model
    def known_components():
        bd.observe("y", dist.Normal(3.0 * bd.sample("z", dist.Bernoulli(0.3), shape=8), 1), Y)

    row = bd.compare({"m": known_components()}, seed=0).loc["m"]
    assert [row["elpd_loo"], row["log_evidence"]] == pytest.approx(
        [np.log(0.7 * stats.norm.pdf(Y) + 0.3 * stats.norm.pdf(Y, 3)).sum()] * 2
    )


@pytest.mark.slow
def test_loo_sums_out_the_label_of_a_first_step_and_leaves_the_other_steps():
    @bd.model
    def series():
        first = dist.Normal(3.0 * bd.sample("z", dist.Bernoulli(0.3)), 1)
        bd.observe("y", dist.Markov(first, lambda last: dist.Normal(last, 1), 8), Y)

    first = np.log(0.7 * stats.norm.pdf(Y[0]) + 0.3 * stats.norm.pdf(Y[0], 3))
    found = bd.compare({"m": series()}, seed=0).loc["m", "elpd_loo"]
    assert found == pytest.approx(first + stats.norm.logpdf(np.diff(Y)).sum())


def test_averaged_draws_have_an_atom_at_a_point_null():
    odds = stats.multivariate_normal(cov=4 * np.eye(8) + 4).pdf(Y) / stats.norm.pdf(Y, 0, 2).prod()
    averaged = bd.model_average({"null": bd.fix(mean_of(Y), mu=0), "free": mean_of(Y)}, seed=0)["mu"]
    assert_mean(averaged == 0, 1 / (1 + odds))
    assert_mean(averaged, odds / (1 + odds) * Y.sum() / 9)


def test_refusals():
    with pytest.raises(bd.ModelError, match=r"'a' and 'b' observe different data \(8 and 7"):
        bd.compare({"a": mean_of(Y), "b": mean_of(Y[1:])})
    with pytest.raises(bd.ModelError, match="prior must give each"):
        bd.compare({"a": mean_of(Y), "b": mean_of(Y[::-1])}, prior={"a": 1})
    with pytest.raises(bd.ModelError, match="discrete"):
        bd.goodness_of_fit(bd.model(lambda: bd.observe("k", dist.Poisson(1), [2]))(), "k")


@pytest.mark.slow
def test_goodness_of_fit_and_its_picture():
    @bd.model
    def waits():
        bd.observe("x", dist.Exponential(bd.sample("r", dist.Gamma(2, 2))), [0.7, 0.9, 1.0, 1.1, 1.2, 1.4, 0.8, 1.6])

    assert tilt(np.array([0.5, -0.3]), np.array(0.5), np) == pytest.approx(0.15 * 5**0.5 - 0.1355479323, rel=1e-8)
    found = bd.goodness_of_fit(waits(), "x", order=2, seed=0)
    assert abs(found.log - np.log(0.08042268257)) < LARGEST_Z * found.mcse < 0.1
    assert np.trapezoid(found.departure["mean"], dx=0.01) == pytest.approx(1, abs=0.01)
    (ax,) = bd.plot.goodness_of_fit(found).axes
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), found.departure["mean"])
    drawn = bd.simulate(found.embedding, given={"r": 1, "x (departure)": [0.5, 0]}, seed=0)["x"]
    slope = 3**0.5
    assert_mean(1 - np.exp(-drawn), 1 / (1 - np.exp(-slope)) - 1 / slope)


@pytest.mark.slow
def test_one_fit_serves_the_evidence_and_the_criteria(monkeypatch):
    calls = Mock(wraps=Call.of)
    monkeypatch.setattr(Call, "of", calls)
    row = bd.compare({"heavy": mean_of(Y, lambda: dist.Logistic(0, 1))}, seed=0).loc["heavy"]
    mu = np.linspace(-10, 10, 2001)
    joint = stats.logistic.pdf(mu) * stats.norm.pdf(Y, mu[:, None], 2).prod(axis=1)
    assert row["log_evidence"] == pytest.approx(np.log(np.trapezoid(joint, mu)), abs=LARGEST_Z * row["mcse"])
    assert np.isfinite(row["elpd_loo"])
    assert calls.call_count == 1
