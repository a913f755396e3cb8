"""Predictive checks by a statistic or with a bar for each value, and forecasts with their history."""

import numpy as np
import pandas as pd
import pytest
from plot.artists import drawn, texts
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.results.angles import ORIGIN


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def replicates(values):
    return {"y": bd.as_draws(values, chains=False)}


def heights(figure):
    return [bar.get_height() for bar in figure.axes[0].patches]


def test_a_statistic_is_placed_among_its_replicates(rng):
    values, data = rng.normal(size=(4000, 25)), np.r_[np.nan, np.full(24, 0.3)]
    figure = bd.plot.predictive(replicates(values), data, stat="mean")
    counts, edges, _ = drawn(figure, "replicates").get_data()
    np.testing.assert_allclose(counts.cumsum() / 4000, stats.norm.cdf(edges[1:] * 24**0.5), atol=0.03)
    assert drawn(figure, "observed").get_xdata()[0] == pytest.approx(0.3)
    assert f"observed 0.3; {np.mean(values[:, 1:].mean(axis=1) > 0.3):.1%} of replicates above" in texts(figure)


def test_each_statistic_of_each_group_has_a_panel_and_ties_are_told_apart():
    values = np.array([[0, 0, 1, 1], [0, 1, 1, 1], [1, 1, 0, 0], [1, 1, 1, 1]]).repeat(25, axis=0)
    figure = bd.plot.predictive(replicates(values), [0, 1, 5, 6], by=list("aabb"), stat={"$0$": "zeros", "top": max})
    assert [ax.get_xlabel() for ax in figure.axes] == ["$0$ of y", "top of y"] * 2
    assert "observed 1; 25.0% of replicates above,\n25.0% equal" in texts(figure)


def test_a_statistic_gets_a_table_in_its_shape(rng):
    figure = bd.plot.predictive(replicates(rng.normal(size=(100, 3, 2))), np.eye(3, 2), stat=lambda y: y[:, 1].sum())
    assert drawn(figure, "observed").get_xdata()[0] == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [({"stat": "skew"}, "'sd'"), ({"stat": np.sort}, "one finite number"), ({"stat": "sd", "x": [1, 2]}, "leave x=")],
)
def test_a_bad_statistic_is_named(options, words, rng):
    with pytest.raises(bd.ModelError, match=words):
        bd.plot.predictive(replicates(rng.normal(size=(100, 2))), [0, 1], **options)


def test_zeros_keep_their_own_bar_beside_a_long_tail(rng):
    data = np.r_[np.zeros(40), rng.integers(1, 50, 55), [70, 90, 200, 400, 900]]
    figure = bd.plot.predictive(replicates(rng.negative_binomial(0.5, 0.02, (200, 100))), data)
    assert heights(figure) == np.bincount(data.astype(int).clip(max=60)).tolist()
    assert "60+" in texts(figure)


LEVELS = ["poor", "$fair$", "good", "best"]
RATINGS = pd.Categorical(["good", "poor", "good", None, "$fair$"], LEVELS, ordered=True)


def test_ordered_categories_get_their_bars_in_their_order(rng):
    figure = bd.plot.predictive(replicates(rng.integers(4, size=(100, 5))), RATINGS)
    assert heights(figure) == [1, 1, 2, 0]
    assert [each.get_text() for each in figure.axes[0].get_xticklabels()] == LEVELS and texts(figure)


@pytest.mark.slow
def test_a_saved_fit_remembers_the_categories(tmp_path):
    @bd.model
    def rated(y=None):
        bd.observe("y", dist.Categorical(bd.sample("p", dist.Dirichlet(np.ones(4)))), y, shape=4)

    bd.fit(rated(RATINGS.dropna()), seed=0).save(tmp_path / "fit.nc")
    fit = bd.load(tmp_path / "fit.nc")
    figure = bd.plot.predictive(bd.predict(rated(), fit, seed=0), fit)
    assert heights(figure) == [1, 1, 2, 0] and set(LEVELS) <= set(texts(figure))


def test_a_series_indexed_by_dates_is_the_history_of_later_dates(rng):
    dates = pd.date_range("2020", periods=30)
    history = pd.Series(rng.normal(size=24), dates[:24])
    figure = bd.plot.predictive(replicates(rng.normal(size=(200, 6))), history, x=dates[24:])
    days, values = drawn(figure, "observed").get_data()
    np.testing.assert_array_equal(values, history)
    np.testing.assert_array_equal(drawn(figure, "median").get_xdata(), days[-1] + np.arange(1, 7))


def test_fewer_data_are_not_taken_for_a_history_without_a_reason(rng):
    with pytest.raises(bd.ModelError, match="observed has shape"):
        bd.plot.predictive(replicates(rng.normal(size=(200, 30))), pd.Series(rng.normal(size=24)), x=np.arange(30))


def test_each_series_of_a_forecast_gets_a_panel(rng):
    history = np.where(np.arange(8) < 6, rng.normal(size=(2, 8)), np.nan)
    y = bd.as_draws(rng.normal(size=(100, 2, 8)), chains=False)
    y = y.assign_coords({"dim_0": ["south", "north"], "y (history)": (("dim_0", "dim_1"), history)})
    figure = bd.plot.predictive({"y": y})
    assert [ax.get_title("left") for ax in figure.axes] == ["south", "north"]
    np.testing.assert_array_equal(drawn(figure.axes[1], "observed").get_ydata(), history[1, :6])


def test_weighted_rows_are_not_tallied_as_if_each_were_one(rng):
    y = replicates(rng.poisson(1, (100, 3)))["y"].assign_coords({"y (weights)": ("dim_0", [40, 35, 15])})
    with pytest.raises(bd.ModelError, match="have weights"):
        bd.plot.predictive({"y": y}, [0, 1, 2])


@bd.model
def trend(t, y=None):
    bd.observe("y", dist.Normal(bd.sample("slope", dist.Normal(0, 1)) * t, 1), y)


@pytest.mark.slow
def test_a_forecast_has_its_history_and_wholly_new_rows_have_none(rng):
    t = np.arange(30.0)
    y = rng.normal(0.2 * t)
    fit = bd.fit(trend(t[:24], y[:24]), seed=0)
    predicted = bd.predict(trend(t), fit, seed=0)
    for arguments in [(predicted,), (predicted, fit), (predicted["y"][..., 24:], fit), (predicted["y"][..., 20:], fit)]:
        figure = bd.plot.predictive(*arguments)
        np.testing.assert_array_equal(drawn(figure, "observed").get_data(), [t[:24], y[:24]])
        assert drawn(figure, "start").get_xdata()[0] == 23.5 and drawn(figure, "median").get_xdata()[-1] == 29
    figure = bd.plot.predictive(predicted, y, x=2000 + t)
    np.testing.assert_array_equal(drawn(figure, "held out").get_data(), [2000 + t[24:], y[24:]])
    with pytest.raises(bd.ModelError, match="observed has shape"):
        bd.plot.predictive(bd.predict(trend(t / 2), fit, seed=0), fit, x=t / 2)


def test_text_names_an_axis_or_a_column_and_is_never_one_label_for_all(rng):
    predicted = {"y": bd.as_draws(rng.normal(size=(100, 4)), chains=False)}
    frame = pd.DataFrame({"y": [0.0, 1, 2, 3], "arm": list("abab")})
    assert [ax.get_title("left") for ax in bd.plot.predictive(predicted, frame, by="arm").axes] == ["a", "b"]
    assert len(bd.plot.predictive(predicted, frame["y"], by=predicted["y"].dims[-1]).axes) == 4
    for what in ("x", "by"):
        with pytest.raises(bd.ModelError, match=rf"{what}=data\['arm'\]"):
            bd.plot.predictive(predicted, frame["y"], **{what: "arm"})


def test_a_statistic_may_compare_an_ordered_outcome_with_its_labels(rng):
    predicted = replicates(rng.integers(3, size=(100, 4)))
    data = pd.Series(pd.Categorical(["poor", "good", "fair", "good"], ["poor", "fair", "good"], ordered=True))
    shares = [lambda y: np.mean(y == "good"), lambda y: (y >= "fair").mean(), lambda y: np.isin(y, ["poor"]).mean()]
    figure = bd.plot.predictive(predicted, data, stat=[*shares, "var", "median"])
    assert [ax.lines[0].get_xdata()[0] for ax in figure.axes] == pytest.approx([0.5, 0.75, 0.25, 11 / 12, 1.5])
    with pytest.raises(bd.ModelError, match="'Good', which is not among"):
        bd.plot.predictive(predicted, data, stat=lambda y: np.mean(y == "Good"))


def test_angles_are_not_cut_at_the_end_of_the_turn(rng):
    def angles(centres):
        predicted = replicates(rng.vonmises(centres, 30, (2000, len(centres))))
        predicted["y"].encoding[ORIGIN] = -np.pi
        return predicted, rng.vonmises(centres, 30)

    predicted, data = angles(np.full(40, np.pi))
    mean, sd = (ax.lines[0].get_xdata()[0] for ax in bd.plot.predictive(predicted, data, stat=["mean", "sd"]).axes)
    assert (mean % (2 * np.pi), sd) == pytest.approx((stats.circmean(data), stats.circstd(data)), abs=0.01)
    turning = np.linspace(2, 9, 40)
    figure = bd.plot.predictive(*angles(turning), x=turning)
    np.testing.assert_allclose(*drawn(figure, "median").get_xydata().T, atol=0.03)
    np.testing.assert_allclose(*drawn(figure, "observed").get_offsets().T, atol=0.8)
