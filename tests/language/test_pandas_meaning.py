"""A Series or a frame means in the body what it means in pandas, which gives the right values here."""

import datetime
import pickle
import unicodedata

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist

FRAME = pd.DataFrame({"age": [31.0, 58, 44, 70], "dose": [0.5, 2.5, 1, 2], "n": [3, 1, 4, 1]}, list("dbca"))
GAPPY = FRAME.assign(dose=[0.5, np.nan, 1, 2])
DOSES = np.array([1.0, 2, 3])
DAYS = pd.Series(pd.to_datetime(["2024-01-01", "2024-01-02", "2024-02-01"]))


def in_the_body(function, *data):
    seen = []

    @bd.model
    def m(*data):
        seen.append(function(*data))
        bd.sample("a", dist.Normal())

    m(*data)
    return np.asarray(seen[0])


USES = {
    **{
        name: lambda f, name=name: getattr(f, name)()
        for name in ("mean", "std", "var", "sum", "prod", "min", "max", "median", "cumsum", "cumprod", "any", "all")
    },
    "standardised": lambda f: (f - f.mean()) / f.std(),
    "twice over": lambda f: ((f - f.min()) * 2).round(1).std(),
    "by row": lambda f: f.mean(axis=1) + f.std(axis="columns"),
    "chosen columns": lambda f: f[["dose", "age"]].max(),
    "chosen rows": lambda f: f[f["n"] > 1].sum() + f[1:].var(),
    "a column": lambda f: f["dose"].std() + np.log(f.dose).var() + f.dose.argmax(),
    "a derived column": lambda f: (f / f.max())["dose"] + f.mean()["age"],
    "ddof given": lambda f: f.std(ddof=0),
    "gaps kept": lambda f: f.mean(skipna=False),
    "NumPy's functions": lambda f: [np.std(f.dose), np.mean(f.dose), np.median(f.dose), np.nanstd(f.dose)],
    "as an array": lambda f: [f.values.std(), f.to_numpy().mean(), f["age"].values.std()],
    "transposed": lambda f: f.T.mean(),
    "a product": lambda f: (f[["age", "n"]] @ np.ones(2)).std(),
    "aligned by name": lambda f: (f[["age", "n"]] - f[["n", "age"]].mean(), f[["age", "n"]] / f[["n", "age"]]),
    "a product by name": lambda f: f[["age", "n"]].dot(f[["n", "age"]].max()),
    "over its names": lambda f: [f[name].sum() for name in f],
    "rows taken": lambda f: f.take([2, 0]).mean() + f[["age"]].squeeze().std(),
    "by label": lambda f: [f["age"]["c"], *f["age"][["a", "d"]], "c" in f["age"]],
    "converted": lambda f: f[["age", "n"]].astype(int).copy().mean(),
    "SciPy": lambda f: stats.zscore(f["age"]),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("frame", [FRAME, GAPPY], ids=["whole", "gappy"])
def test_methods_and_operators(use, frame):
    np.testing.assert_allclose(in_the_body(USES[use], frame), np.asarray(USES[use](frame), float), rtol=1e-12)


def test_polars_and_a_frame_with_text_agree_and_arrays_keep_numpys_meaning():
    expected = [GAPPY["dose"].std(), *GAPPY[["age", "dose"]].mean()]
    for frame in (GAPPY.assign(town="Oslo"), pl.DataFrame(GAPPY.to_dict("list")).fill_nan(None)):
        got = in_the_body(lambda f: [f["dose"].std(), *f[["age", "dose"]].mean()], frame)
        np.testing.assert_allclose(got, expected)
    assert in_the_body(lambda x: x.std(), FRAME.to_numpy()) == FRAME.to_numpy().std()


def test_whole_numbers_as_names_and_labels():
    frame = pd.DataFrame(np.arange(9.0).reshape(3, 3))
    assert in_the_body(lambda f: f[1], frame).tolist() == [1, 4, 7]
    price = pd.Series([30.0, 10, 20], [2, 0, 1])
    assert in_the_body(lambda s, k: s[k], price.rename_axis("id"), [0, 2]).tolist() == [10, 30]
    assert in_the_body(lambda s, k: s[k], pd.Series([1.0, 2, 3], [7, 8, 9]), [0, 2]).tolist() == [1, 3]
    with pytest.raises(bd.ModelError, match="both a position and the label"):
        in_the_body(lambda s, k: s[k], price, [0, 2])


@pytest.mark.parametrize("name", ["size", "shape", "T", "mean", "values"])
def test_a_column_named_like_an_attribute_of_a_frame(name):
    frame = pd.DataFrame({name: [1.0, 2, 4], "x": [0.0, 1, 0]})

    @bd.model
    def m(frame):
        b = bd.sample("b", dist.Flat(), shape=2)
        bd.factor("f", frame @ b + jnp.dot(frame, b) + np.asarray(frame).sum(1) + b[0] * frame[name])

    assert bd.log_density(m(frame))({"b": np.array([1.0, 10])}) == pytest.approx(17 + 17 + 8 + 7)
    with pytest.raises(bd.ModelError, match=rf"Write frame\['{name}'\]"):
        in_the_body(
            {
                "size": lambda f: f.size,
                "shape": lambda f: f.shape,
                "T": lambda f: (f * 2).T,
                "mean": lambda f: f.mean,
                "values": lambda f: f.values,
            }[name],
            frame,
        )


def test_a_column_named_like_an_attribute_of_an_array_alone():
    frame = pd.DataFrame({"base": [1.0, 2], "real": [3.0, 4], "item": [5.0, 6]})
    assert in_the_body(lambda f: f.base + f.real + f.item, frame).tolist() == [9, 12]


GRADES = pd.Series(pd.Categorical(["low", "high", "mid"], ["low", "mid", "high"], ordered=True))
COMPARISONS = [
    (DAYS, lambda d: d == "2024-01-02"),
    (DAYS, lambda d: d != "Jan 2, 2024"),
    (DAYS, lambda d: (d >= "2024-01-02") & (d < "2024-02")),
    (DAYS, lambda d: d == pd.Timestamp("2024-02-01")),
    (DAYS, lambda d: d > datetime.datetime(2024, 1, 1)),
    (DAYS, lambda d: d - d.min() > "2 days"),
    (DAYS.dt.tz_localize("Europe/Oslo"), lambda d: d == "2024-01-02"),
    (DAYS.dt.to_period("M"), lambda d: d == "2024-01"),
    (DAYS.astype(str), lambda d: d >= "2024-01-02"),
    (GRADES, lambda g: g >= "mid"),
    (GRADES, lambda g: g == g.max()),
    (DAYS, lambda d: d > d[d.argsort()[1]]),
    (pd.Series(pd.Categorical([1, 3, 2], [3, 2, 1], ordered=True)), lambda g: g > 2),
]


@pytest.mark.parametrize(("column", "comparison"), COMPARISONS)
def test_comparisons(column, comparison):
    assert in_the_body(comparison, column).tolist() == comparison(column).tolist()


@pytest.mark.parametrize("days", [DAYS, DAYS.dt.date, DAYS.to_numpy(), pl.Series(DAYS.dt.date.tolist())])
def test_dates_in_any_form(days):
    for day in ("2024-01-02", datetime.date(2024, 1, 2), np.datetime64("2024-01-02")):
        assert in_the_body(lambda d, day=day: [d == day, d.isin([day]), d > day], days).tolist() == [
            [0, 1, 0],
            [0, 1, 0],
            [0, 0, 1],
        ]


@pytest.mark.parametrize("kind", [list, np.array, pd.Series, pd.Categorical, pl.Series])
def test_spaces_and_unicode_forms_compare_equal(kind):
    towns = kind(["Orléans", "Orléans\xa0", unicodedata.normalize("NFD", " Orléans"), "Nice"])
    assert in_the_body(lambda town: town == "Orléans", towns).tolist() == [True, True, True, False]


@pytest.mark.parametrize(
    ("column", "comparison", "words"),
    [
        (["1", "2"], lambda k: k == 1, "no row can match"),
        ([1, 2], lambda k: k == "1", "no row can match"),
        ([1, 2], lambda k: k != "1", "no row can match"),
        (DAYS, lambda k: k == 2024, "no row can match"),
        (DAYS, lambda k: k == "soon", "no row can match"),
        (DAYS.astype(str), lambda k: k == datetime.date(2024, 1, 1), "no row can match"),
        (["Drug", "Placebo"], lambda k: k == "drug", "only in case"),
        (["drug", "Drug"], lambda k: k.isin(["drug"]), "only in case"),
        (["9/1/2024", "10/1/2024"], lambda k: k > "9/15/2024", "order of the alphabet"),
        (GRADES, lambda k: k > "medium", "none of its categories"),
    ],
)
def test_comparisons_that_cannot_be_meant(column, comparison, words):
    with pytest.raises(bd.ModelError, match=words):
        in_the_body(comparison, pd.Series(column))


@bd.model
def treatment(arm, y=None, label="drug"):
    bd.observe("y", dist.Normal(bd.sample("b", dist.Normal(0, 10)) * (arm == label), 0.01), y)


@pytest.mark.slow
def test_a_label_that_no_row_has_is_refused_for_fitting_and_not_for_prediction():
    arm, y = pd.Series(["drug", "none"]), [5.0, 0]
    for verb in (bd.fit, bd.mle, bd.evidence):
        with pytest.raises(bd.ModelError, match="'durg', which no row has"):
            verb(treatment(arm, y, "durg"))
    fit = bd.fit(treatment(arm, y), seed=0)
    for outcomes in (None, [0.0]):
        assert abs(bd.predict(treatment(arm[1:], outcomes), fit, seed=0)["y"]).max() < 0.1
    assert bd.posterior(treatment(pd.Categorical(["none"], ["none", "drug"]), [0.0])) is not None


@pytest.mark.parametrize("kind", [list, pd.Series, np.array, lambda cells: pl.Series(cells, strict=False)])
@pytest.mark.parametrize(
    "body",
    [
        lambda x: bd.observe("y", dist.Normal(bd.sample("a", dist.Normal())), x),
        lambda x: bd.observe("y", dist.Normal(bd.sample("a", dist.Normal()) * x), np.zeros(3)),
        lambda x: bd.observe("y", dist.Normal(bd.sample("a", dist.Normal()) * np.log(x)), np.zeros(3)),
        lambda x: bd.observe("y", dist.Normal(bd.sample("a", dist.Normal()) * np.asarray(x, float)), np.zeros(3)),
    ],
)
def test_text_among_numbers_is_named_by_row(kind, body):
    with pytest.raises(bd.ModelError, match="'<0,5' in row 1"):
        bd.model(body)(kind([1.5, "<0,5", 2.0]))


@bd.model
def graded(frame):
    grade = bd.index("grade", frame["grade"])
    mean = bd.sample("u", dist.Normal(), dims="grade")[grade] * (frame["grade"] > "low")
    bd.observe("y", dist.Normal(mean + frame["y"].std(), DOSES), frame["y"])


def test_the_meaning_survives_the_way_to_a_worker():
    m = graded(pd.DataFrame({"grade": GRADES, "y": [1.0, 2, 6]}))
    with jax.enable_x64():
        got = bd.log_density(pickle.loads(pickle.dumps(m)))({"u": np.array([1.0, 2, 3])})
    means = np.array([0, 3, 2]) + 7**0.5
    assert got == pytest.approx(stats.norm.logpdf([1, 2, 3]).sum() + stats.norm.logpdf([1, 2, 6], means, DOSES).sum())


def test_text_in_a_frame_that_serves_as_a_matrix():
    with pytest.raises(bd.ModelError, match="'dose' has 'n/a' in row 2"):
        in_the_body(lambda f: f @ np.ones(3), FRAME.assign(dose=["1", "2", "n/a", "4"]))


@pytest.mark.parametrize("kind", [jnp.array, np.float32, lambda t: pd.DataFrame({"t": t}, dtype="float32")])
def test_times_that_float32_has_blurred_give_a_warning(kind):
    with pytest.warns(UserWarning, match="float32.*already rounded"):
        in_the_body(len, kind(1.7e9 + np.arange(1000.0)))


@pytest.mark.filterwarnings("error")
def test_float32_that_has_lost_nothing_of_note_gives_none():
    for data in (jnp.array([0.5, 1234567, np.nan]), np.float32([0.1, 0.7]), np.float32([3e7, 9e8])):
        assert in_the_body(len, data) == len(data)
