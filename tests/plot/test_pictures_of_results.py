"""What the pictures of decisions and predictions contain."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from plot.artists import drawn, texts
from scipy import stats

import bayesdsl as bd

THETA = {"theta": np.random.default_rng(0).normal(size=2000)}
X = np.linspace(0, 10, 100)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def replicates(values):
    return bd.as_draws(values, chains=False).rename("$y$")


def test_listed_actions_are_ranked_with_their_paired_errors():
    actions = {"_far": 2, r"$\best$": 0, "never": 9, "near": 0.5}
    result = bd.decide(THETA, lambda draw, a: (draw["theta"] - a) ** 2 if a < 9 else np.inf, actions)
    figure, table = bd.plot.decision(result), result.table.loc[[r"$\best$", "near", "_far"]]
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == [*table.index, "never"]
    np.testing.assert_allclose([bar.get_width() for bar in figure.axes[0].patches], table["regret"])
    widths = [np.ptp(each[:, 0]) for each in drawn(figure, "errors").get_segments()]
    np.testing.assert_allclose(widths, 4 * table["regret_mcse"])
    assert "forbidden" in texts(figure)


@pytest.mark.parametrize("choice", [{"bounds": (-3, 3)}, {"actions": np.linspace(3, -3, 200).tolist()}])
def test_a_range_of_numbers_gives_a_curve(choice):
    result = bd.decide(THETA, lambda draw, a: (draw["theta"] - a) ** 2, **choice)
    figure = bd.plot.decision(result)
    actions, losses = drawn(figure, "loss").get_data()
    np.testing.assert_allclose(losses, THETA["theta"].var() + (np.sort(actions) - THETA["theta"].mean()) ** 2)
    assert drawn(figure, "best").get_xydata().tolist() == [[result.action, result.expected_loss]]


def test_counts_are_tallied_without_the_gaps(rng):
    data = pd.Series([0, 1, 1, None, 2, None], dtype="Int8")
    predicted = replicates(np.where(data.isna(), 50, rng.binomial(2, 0.5, (2000, 6))))
    figure = bd.plot.predictive(predicted, data)
    assert [bar.get_height() for bar in figure.axes[0].patches] == [1, 2, 1]
    assert drawn(figure, "median").get_ydata().tolist() == stats.binom.median(4, [0.25, 0.5, 0.25]).tolist()
    assert "$y$" in texts(figure)


def test_an_outlier_is_counted_and_does_not_set_the_scale(rng):
    figure = bd.plot.predictive(replicates(rng.normal(size=(200, 100))), np.r_[rng.normal(size=99), 1e6])
    assert drawn(figure, "observed").get_ydata().sum() == 100
    assert figure.axes[0].get_xlim()[1] < 10
    assert "the end bins include 1 beyond the axis" in texts(figure)


def test_bands_follow_a_predictor_in_any_order(rng):
    x = rng.permutation(X)
    data = np.where(np.arange(100) < 5, np.nan, rng.normal(x))
    figure = bd.plot.predictive(replicates(rng.normal(x, 1, (4000, 100))), data, x=x, prob=0.9)
    np.testing.assert_array_equal(drawn(figure, "observed").get_offsets(), np.column_stack([x, data])[5:])
    along, edge = drawn(figure, "band").get_paths()[0].vertices.T
    error = np.sqrt(0.05 * 0.95 / 4000) / stats.norm.pdf(1.645)
    np.testing.assert_allclose(np.abs(edge - along), 1.645, atol=4.5 * error)


def test_zeros_and_ones_are_shown_as_shares(rng):
    outcomes = rng.random((2001, 100)) < X / 10
    figure = bd.plot.predictive(replicates(outcomes[1:]), outcomes[0], x=X)
    np.testing.assert_allclose(drawn(figure, "observed").get_offsets()[:, 1], outcomes[0].reshape(5, 20).mean(axis=1))
    x, chances = drawn(bd.plot.predictive(replicates(outcomes), x=X), "chance").get_data()
    np.testing.assert_allclose(chances, x / 10, atol=4.5 * 0.5 / np.sqrt(2000))


def test_labels_dates_and_panels(rng):
    predicted, labels = replicates(rng.normal(X, 1, (200, 100))), np.where(X < 5, r"$\low$", "_high")
    assert {r"$\low$", "_high"} <= set(texts(bd.plot.predictive(predicted, X, x=labels)))
    figure = bd.plot.predictive(predicted, x=pd.date_range("2020", periods=100, tz="UTC"), by=pd.Series(labels))
    assert [ax.get_title("left") for ax in figure.axes] == [r"$\low$", "_high"]
    assert "Feb" in texts(figure)


def test_labelled_data_are_matched_by_label(rng):
    predicted = replicates(rng.normal([0, 10], 1, (200, 2))).assign_coords(dim_0=["a", "b"])
    figure = bd.plot.predictive(predicted, xr.DataArray([10, 0], {"dim_0": ["b", "a"]}), x=[1, 2])
    assert drawn(figure, "observed").get_offsets().tolist() == [[1, 0], [2, 10]]


@pytest.mark.slow
def test_the_outcome_of_a_ragged_fit_is_found():
    @bd.model
    def ragged(y, exists):
        bd.observe("y", bd.dist.Normal(bd.sample("mu", bd.dist.Normal()), 1), y, where=exists)

    m = ragged([[0.5, 1.5], [-0.5, 99]], np.array([[True, True], [True, False]]))
    fit = bd.fit(m, seed=0)
    figure = bd.plot.predictive(bd.predict(m, fit, seed=0), fit, x=[1, 2])
    assert drawn(figure, "observed").get_offsets().tolist() == [[1, 0.5], [2, 1.5], [1, -0.5]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda y: bd.plot.decision(y), "result of bd.decide"),
        (lambda y: bd.plot.predictive(y, X[:, None]), "observed has shape"),
        (lambda y: bd.plot.predictive(y, X, x=X[1:]), "x has shape"),
        (lambda y: bd.plot.predictive(y, X * np.nan), "No cell"),
        (lambda y: bd.plot.predictive(y, ["a"] * 100), "must hold numbers"),
        (lambda y: bd.plot.predictive(y, X, by=X), "100 labels"),
        (lambda y: bd.plot.predictive({"a": y, "b": y}, X), "name="),
        (lambda y: bd.plot.predictive({"a": y}, X, "b"), "no predictions of 'b'"),
    ],
)
def test_bad_input_is_named(call, message, rng):
    with pytest.raises(bd.ModelError, match=message):
        call(replicates(rng.normal(size=(50, 100))))


def test_seasons_are_followed_and_another_predictors_noise_is_pooled(rng):
    month = np.arange(240)
    seasons, noise = (
        replicates(rng.normal(mean, 1, (500, 240))) for mean in (5 * np.sin(month / 2), rng.normal(0, 3, 240))
    )
    assert len(set(drawn(bd.plot.predictive(seasons, x=month), "median").get_xdata())) == 240
    assert len(drawn(bd.plot.predictive(noise, x=month), "median").get_xdata()) < 20


@pytest.mark.slow
def test_a_choice_of_several_numbers_has_a_row_for_each_rival(rng):
    posterior = {"need": bd.as_draws(rng.normal([1, 2], 0.1, (400, 2)), chains=False)}
    choice = bd.decide(posterior, lambda draw, stock: ((stock - draw["need"]) ** 2).sum(), bounds=[(0, 4), (0, 4)])
    figure = bd.plot.decision(choice)
    best = [float(each) for each in figure.axes[0].get_yticklabels()[0].get_text().split(",")]
    np.testing.assert_allclose(best, posterior["need"].mean(("chain", "draw")), atol=0.005)
    assert max(bar.get_width() for bar in figure.axes[0].patches) == pytest.approx((4 - best[0]) ** 2, abs=0.05)
