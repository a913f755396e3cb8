"""Predictions against closed forms, and the ways in which new rows could silently get wrong ones."""

import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
import pytest
from checks import assert_mean, assert_moments
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist

X = np.arange(1, 6)
TRAIN = pd.DataFrame({"town": ["b", "a", "c"] * 4, "y": [0, -5, 5, 0.4, -5.2, 5.1] * 2, "note": "unused"})


@pytest.mark.slow
def test_the_next_value_of_a_normal_sample():
    @bd.model
    def sample_of(x=None):
        bd.observe("x", dist.Normal(bd.sample("mu", dist.Flat()), bd.sample("sd", dist.LogFlat())), x)

    fit = bd.fit(sample_of([1.2, -0.4, 2.3, 0.9, 1.7, 0.1, 3.1, 1.4]), seed=0, ess=4000)
    drawn = bd.predict(sample_of(), fit, seed=0)["x"]
    assert drawn.shape == fit["mu"].shape
    assert_mean(drawn, 1.2875)
    assert_mean((drawn > -1.541922264) & (drawn < 4.116922264), 0.95)


def line(transform):
    @bd.model
    def model(x, y=None):
        a, b = bd.sample("a", dist.Normal(0, 10)), bd.sample("b", dist.Normal(0, 10))
        mean = bd.deterministic("mean", a + b * transform(x))
        bd.deterministic("noise", bd.observe("y", dist.Normal(mean, 1), y) - mean)

    return model


@pytest.mark.slow
@pytest.mark.parametrize("y", [None, [0.0, 0.0]])
def test_new_rows_with_outcomes_bound_or_not(y):
    model = line(lambda x: x - 3)
    drawn = bd.predict(model([6, 7], y), bd.fit(model(X, 2 * X), seed=0), seed=0)
    assert_mean(drawn["y"], [11.982, 13.980], rounding=1e-3)
    assert_moments(drawn["noise"], 0, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "transform",
    [
        lambda x: x - x.mean(),
        lambda x: jnp.asarray(x) / jnp.max(jnp.asarray(x)),
        lambda x: x - np.median(x),
        lambda x: x - x.min(),
        lambda x: stats.rankdata(x),
        lambda x: x / len(x),
        lambda x: x - x[0],
        lambda x: x + np.arange(len(x)),
    ],
)
def test_centring_is_never_done_afresh(transform):
    model = line(transform)
    fit = bd.fit(model(X, 2 * X), seed=0, draws=500)
    for new in ([6, 7], [6.5], X + 1.0):
        with pytest.raises(bd.ModelError, match=r"depends on the other rows.*outside the model"):
            bd.predict(model(new), fit)
    expected = fit["mean"].mean(("chain", "draw"))
    np.testing.assert_allclose(bd.predict(model(X), fit)["mean"].mean(("chain", "draw")), expected)


@pytest.mark.slow
def test_a_series_may_go_on_from_the_fitted_rows_but_not_start_again():
    model = line(lambda day: (day - day.min()) / np.timedelta64(1, "D"))
    days = pd.Series(pd.date_range("2020-01-01", periods=7))
    with pytest.raises(bd.ModelError, match="depends on the other rows in 'x'"):
        bd.predict(model(days[5:]), bd.fit(model(days[:5], 2 * X), seed=0))
    model = line(lambda x: np.cumsum(x) - 3)
    assert_mean(
        bd.predict(model(np.ones(7)), bd.fit(model(np.ones(5), 2 * X), seed=0), seed=0)["y"][..., 5:],
        [11.982, 13.980],
        1e-3,
    )


@pytest.mark.slow
def test_a_matrix_with_other_columns_is_refused_and_a_frame_read_by_name_is_not():
    frame, as_matrix, by_name = (
        pd.DataFrame({"u": X, "v": X % 2}),
        line(lambda f: f @ np.array([1, 9])),
        line(lambda f: f["u"] - 3),
    )
    with pytest.raises(bd.ModelError, match=r"x.columns is \['v', 'u'\]"):
        bd.predict(as_matrix(frame[["v", "u"]]), bd.fit(as_matrix(frame, 2 * X), seed=0))
    drawn = bd.predict(by_name(pd.DataFrame({"w": [0], "u": [6]})), bd.fit(by_name(frame, 2 * X), seed=0), seed=0)
    assert_mean(drawn["y"], 11.982, 1e-3)


@pytest.mark.slow
def test_a_predictor_by_level_stays_with_its_level():
    def by_level(transform):
        @bd.model
        def model(town, size, y=None):
            town = bd.index("town", town)
            effect = bd.sample("effect", dist.Normal(0, 1), dims="town")
            bd.observe("y", dist.Normal(effect[town] + bd.deterministic("used", transform(size)[town]), 1), y)

        return model, bd.fit(model(TRAIN["town"], [1.0, 5, 2], TRAIN["y"]), seed=0)

    model, fit = by_level(lambda size: size)
    for labels, sizes in ((["Z", "a", "b"], [20.0, 1, 5]), (["b", "c"], [5.0, 2]), (["c"], [2.0])):
        assert bd.predict(model(labels, sizes), fit, new_levels="sample")["used"][0, 0].values.tolist() == sizes
    model, fit = by_level(lambda size: size - size.mean())
    for labels, sizes in ((["b", "c", "c"], [5.0, 2]), (["c"], [2.0])):
        with pytest.raises(bd.ModelError, match="other levels of 'town' in 'size'"):
            bd.predict(model(labels, sizes), fit)


@pytest.mark.slow
def test_a_forecast_by_dates_needs_no_permission_and_may_skip_none():
    @bd.model
    def monthly(month, y=None):
        month = bd.index("month", month)
        level = bd.sample("level", dist.Markov(dist.Normal(), lambda x: dist.Normal(x, 1), len(month)), dims="month")
        bd.observe("y", dist.Normal(level[month], 1), y)

    months = pd.Series(pd.date_range("2020-01-01", periods=7, freq="MS"))
    fit = bd.fit(monthly(months[:5], X), seed=0)
    assert_moments(bd.predict(monthly(months), fit, seed=0)["level"][..., 6] - fit["level"][..., 4].values, 0, 2**0.5)
    for wrong, words in ((months.drop(5), "skip steps"), (months[5:], "fitted ones followed by")):
        with pytest.raises(bd.ModelError, match=words):
            bd.predict(monthly(wrong), fit)


def towns(sizes=lambda town: {"dims": "town"}):
    @bd.model
    def model(frame, levels=None):
        town = bd.index("town", frame["town"], levels=levels)
        effect = bd.sample("effect", dist.Normal(bd.sample("mu", dist.Normal(0, 5)), 4), **sizes(town))
        bd.deterministic("own", effect[town])
        bd.observe("y", dist.Normal(effect[town], 0.5), frame.get("y"))

    return model


@pytest.fixture(scope="module")
def by_town():
    return bd.fit(towns()(TRAIN), seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("levels", [None, ["c", "b"]])
def test_known_levels_keep_their_draws_in_any_order(by_town, levels):
    drawn = bd.predict(towns()(pd.DataFrame({"town": ["c", "b", "c"]}), levels), by_town, seed=0)
    np.testing.assert_array_equal(drawn["own"], by_town["effect"].sel(town=["c", "b", "c"]))


@pytest.mark.slow
@pytest.mark.parametrize("levels", [None, ["new", "a"]])
def test_a_new_level_is_refused_by_name_or_drawn_once_for_all_its_rows(by_town, levels):
    m = towns()(pd.DataFrame({"town": ["new", "a", "new"]}), levels)
    with pytest.raises(bd.ModelError, match=r"never seen 'new' on the axis 'town'.*new_levels='sample'"):
        bd.predict(m, by_town)
    drawn = bd.predict(m, by_town, new_levels="sample", seed=0)
    np.testing.assert_array_equal(drawn["own"][..., 0], drawn["own"][..., 2])
    np.testing.assert_array_equal(drawn["own"][..., 1], by_town["effect"].sel(town="a"))
    assert_moments(drawn["effect"].sel(town="new") - by_town["mu"], 0, 4)


@pytest.mark.slow
def test_sites_that_are_sized_by_the_largest_code():
    model = towns(lambda town: {"shape": town.max() + 1})
    fit = bd.fit(model(TRAIN), seed=0)
    np.testing.assert_array_equal(
        bd.predict(model(pd.DataFrame({"town": ["b"]})), fit)["own"][..., 0], fit["effect"][..., 1]
    )
    with pytest.raises(bd.ModelError, match="dims='town'"):
        bd.predict(model(pd.DataFrame({"town": ["b"]}), ["c", "b", "a"]), fit)


@pytest.mark.slow
def test_a_numpyro_model_with_integer_codes():
    @bd.model
    def coded(group, y=None):
        with numpyro.plate("groups", int(group.max()) + 1):
            effect = numpyro.sample("effect", dist.Normal(0, 3))
        numpyro.sample("y", dist.Normal(effect[group], 0.01), obs=y)

    fit = bd.fit(coded([0, 1, 2], [-1.0, 0, 1]), seed=0)
    assert_mean(bd.predict(coded([1, 0]), fit, seed=0)["y"], [0, -1], rounding=1e-4)
    with pytest.raises(bd.ModelError, match="never seen level 3"):
        bd.predict(coded([3]), fit)
    assert_moments(bd.predict(coded([3]), fit, new_levels="sample", seed=0)["y"], 0, 3)


def test_labels_that_the_body_numbers_itself_are_refused():
    @bd.model
    def homemade(town, y=None):
        codes, names = pd.factorize(np.asarray(town))
        bd.observe("y", dist.Normal(bd.sample("effect", dist.Normal(0, 5), shape=len(names))[codes], 1), y)

    fit = bd.fit(homemade(TRAIN["town"], TRAIN["y"]), seed=0)
    with pytest.raises(bd.ModelError, match="numbers the labels in 'town' itself"):
        bd.predict(homemade(pd.Series(["a", "b", "c"])), fit)
    fit = bd.fit(homemade([11, 25, 37], [0, 1, 2]), seed=0)
    with pytest.raises(bd.ModelError, match="numbers the labels in 'town' itself"):
        bd.predict(homemade([25]), fit)


@pytest.mark.slow
def test_an_unknown_for_each_row_is_kept_for_the_same_rows_and_drawn_for_new_ones():
    @bd.model
    def rates(hours, failures=None):
        rate = bd.sample("rate", dist.Gamma(2, bd.sample("beta", dist.Gamma(400, 400))), shape=len(hours))
        bd.observe("failures", dist.Poisson(rate * hours), failures)

    fit = bd.fit(rates([100.0, 100.0], [10, 500]), seed=0)
    np.testing.assert_array_equal(bd.predict(rates([100.0, 100.0]), fit)["rate"], fit["rate"])
    assert_mean(bd.predict(rates([1.0]), fit, seed=0)["rate"] * fit["beta"], 2)
    with pytest.raises(bd.ModelError, match="unclear whether these are the fitted rows"):
        bd.predict(rates([1.0, 2.0]), fit)
    assert_mean(bd.predict(rates([1.0, 2.0]), fit, new_levels="sample", seed=0)["rate"] * fit["beta"], 2)


@pytest.mark.slow
def test_a_markov_site_is_forecast_past_its_end():
    @bd.model
    def series(push, y=None, seen=None):
        level = bd.sample(
            "level", dist.Markov(dist.Normal(0, 9), lambda x, u: dist.Normal(x + u, 1), len(push), inputs=push)
        )
        bd.observe("y", dist.Normal(level, 0.5), y)
        bd.observe("seen", dist.Markov(dist.Normal(0, 1), lambda x: dist.Normal(x / 2, 1), len(push)), seen)

    fit = bd.fit(series([0.0, 0, 0], [4, 5, 6], [0, 1, 8]), seed=0)
    drawn = bd.predict(series([0.0, 0, 2, 3, 0]), fit, seed=0)
    np.testing.assert_array_equal(drawn["level"][..., :3], fit["level"])
    assert_moments(drawn["level"][..., 3:].values - fit["level"][..., 2:].values, [2, 5], [1, 2**0.5])
    assert_moments(drawn["seen"], [0, 1, 8, 4, 2], [0, 0, 0, 1, 1.25**0.5])
    with pytest.raises(bd.ModelError, match="fitted steps followed by the new"):
        bd.predict(series([1.0, 1.0]), fit)


@pytest.mark.slow
def test_an_imputed_predictor_keeps_its_data():
    @bd.model
    def model(x, y=None):
        x = bd.observe("x", dist.Normal(bd.sample("mu", dist.Normal(3, 0.01)), 1), x, missing="impute")
        bd.deterministic("used", x)
        bd.observe("y", dist.Normal(x, 0.1), y)

    fit = bd.fit(model([1, np.nan], [1, 5]), seed=0)
    same = bd.predict(model([1, np.nan]), fit, seed=0)
    np.testing.assert_array_equal(same["used"], fit["x"])
    assert_mean(same["x"] - fit["mu"], 0)
    new = bd.predict(model([np.nan, -4, 9], [0, 0, 0]), fit, seed=0)
    assert_mean(new["y"][..., 1:], [-4, 9])
    assert_moments(new["used"][..., 0] - fit["mu"], 0, 1)


@pytest.mark.slow
def test_new_data_that_bear_on_an_imputed_cell_are_not_ignored():
    @bd.model
    def model(z, x, y=None):
        z = bd.observe("z", dist.Bernoulli(bd.sample("p", dist.Beta(1, 1))), z, missing="impute")
        bd.observe("x", dist.Normal(10 * z, 1), x)
        bd.observe("y", dist.Normal(z, 0.1), y)

    fit = bd.fit(model([0, 1], [0, 10], [0, 1]), seed=0)
    assert_mean(bd.predict(model([1], [10]), fit, seed=0)["y"], 1)
    with pytest.raises(bd.ModelError, match=r"'x' bear on 'z \(missing\)'"):
        bd.predict(model([np.nan], [10]), fit)


@pytest.mark.slow
def test_only_the_sites_that_are_needed_must_have_been_kept():
    new = towns()(pd.DataFrame({"town": ["a"]}))
    assert "mu" not in bd.predict(new, bd.fit(towns()(TRAIN), seed=0, keep=["effect"]))
    with pytest.raises(bd.ModelError, match="'effect', which the fit did not store"):
        bd.predict(new, bd.fit(towns()(TRAIN), seed=0, keep=["mu"]))


def test_another_models_fit_is_refused(by_town):
    with pytest.raises(bd.ModelError, match="none of them"):
        bd.predict(line(np.sqrt)([1.0]), by_town)


@pytest.mark.slow
def test_shifted_rows_are_not_taken_for_the_fitted_ones_because_centring_hides_the_shift():
    by_value = line(lambda x: x - x.mean())
    by_index = line(lambda x: (x.index - x.index.min()) / np.timedelta64(1, "D"))
    days = pd.Series(1.0, pd.date_range("2020-01-01", periods=5))
    for model, old, new in ((by_value, X, X + 10), (by_index, days, days.shift(10, freq="D"))):
        with pytest.raises(bd.ModelError, match="depends on the other rows"):
            bd.predict(model(new, 2 * X), bd.fit(model(old, 2 * X), seed=0))


def test_new_rows_may_differ_from_the_fit_in_spaces_but_not_in_case(by_town):
    drawn = bd.predict(towns()(pd.DataFrame({"town": ["c ", " a"]})), by_town, seed=0)
    np.testing.assert_array_equal(drawn["own"], by_town["effect"].sel(town=["c", "a"]))
    with pytest.raises(bd.ModelError, match="only in case"):
        bd.predict(towns()(pd.DataFrame({"town": ["C"]})), by_town, new_levels="sample")


@pytest.mark.slow
def test_a_table_with_a_row_for_each_level_keeps_its_labels():
    @bd.model
    def model(frame):
        bd.index("town", frame["town"])
        bd.observe("y", dist.Normal(bd.sample("effect", dist.Flat(), dims="town"), frame["se"]), frame.get("y"))

    frame = pd.DataFrame({"town": ["c", "a", "b"], "se": 0.1, "y": [3.0, 1, 2]})
    fit = bd.fit(model(frame), seed=0)
    assert_mean(fit["effect"].sel(town=["a", "b", "c"]), [1, 2, 3])
    for rows in ([2, 0], [1, 2, 0], [2, 1, 0]):
        assert_mean(bd.predict(model(frame.iloc[rows, :2]), fit, seed=0)["y"], frame["y"][rows].to_numpy())
