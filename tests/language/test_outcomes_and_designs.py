"""Ordered categories as an outcome, one axis used twice, and design matrices from formulas."""

import formulaic
import numpy as np
import pandas as pd
import patsy
import polars as pl
import pytest
from scipy import special, stats

import bayesdsl as bd
from bayesdsl import dist

LEVELS, SEEN = ["low", "mid", "high"], ["high", "low", "low", "mid"]
CUTS = np.array([-0.3, 1.2])


@bd.model
def ordinal(y, missing="raise"):
    bd.observe("y", dist.OrderedLogistic(bd.sample("shift", dist.Flat()), CUTS), y, missing=missing)


@pytest.mark.parametrize(
    "y",
    [
        pd.Categorical(SEEN, LEVELS, ordered=True),
        pd.Series(pd.Categorical(SEEN, LEVELS, ordered=True)),
        pl.Series(SEEN, dtype=pl.Enum(LEVELS)),
        pd.Categorical([3, 1, 1, 2], ordered=True),
        pd.cut([9, 1, 2, 5], 3),
    ],
    ids=["categorical", "series", "polars", "ratings", "intervals"],
)
def test_ordered_categories_count_in_their_declared_order(y):
    chances = np.diff(np.r_[0, special.expit(CUTS), 1])
    assert float(bd.log_density(ordinal(y))({"shift": 0.0})) == pytest.approx(np.log(chances[[2, 0, 0, 1]]).sum(), 1e-5)


def test_a_missing_category_is_a_gap():
    y = pd.Categorical(["high", None, "low"], LEVELS, ordered=True)
    np.testing.assert_array_equal(ordinal(y, "impute").statements.observed["y"].value, [2, np.nan, 0])
    with pytest.raises(bd.ModelError, match="row 1"):
        ordinal(y)


def test_categories_that_are_counts_stay_counts():
    @bd.model
    def counts(y):
        bd.observe("y", dist.Poisson(bd.sample("rate", dist.LogFlat())), y)

    assert counts(pd.Categorical([4, 7], ordered=True)).statements.observed["y"].value.tolist() == [4, 7]


@pytest.mark.parametrize(
    ("y", "words"),
    [
        (pd.Categorical(SEEN, LEVELS), "ordered=True"),
        (pd.Categorical(SEEN, [*LEVELS, "top"], ordered=True), "4 ordered categories.*3 possible values"),
    ],
)
def test_categories_that_do_not_suit_the_distribution_are_refused(y, words):
    with pytest.raises(bd.ModelError, match=words):
        ordinal(y)


def test_an_axis_used_twice_has_its_labels_both_times():
    @bd.model
    def correlated(terms):
        bd.index("term", terms, levels=terms)
        bd.sample("R", dist.LKJ(3, 2.0), dims=("term", "term"))
        bd.sample("flow", dist.Normal(0, 1), dims=("term", "term"))

    draws = bd.simulate(correlated(["b", "c", "a"]), draws=2, seed=0)
    for name in ("R", "flow"):
        assert draws[name].dims[2:] == ("term", "term_2")
        assert draws[name].term_2.values.tolist() == ["b", "c", "a"]
    np.testing.assert_array_equal(draws["R"].sel(term="c", term_2="a"), draws["R"][..., 1, 2])


RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"x": RNG.normal(size=30), "g": np.tile(["u", "v", "w"], 10), "age": RNG.normal(size=30)})
ROWS["y"] = 3 * ROWS["x"] + RNG.normal(size=30)
FORMULA = "y ~ x + g + age"
DESIGNS = {
    "formulaic": lambda: formulaic.model_matrix(FORMULA, ROWS),
    "formulaic numpy": lambda: formulaic.model_matrix(FORMULA, ROWS, output="numpy"),
    "formulaic sparse": lambda: formulaic.model_matrix(FORMULA, ROWS, output="sparse"),
    "patsy": lambda: patsy.dmatrices(FORMULA, ROWS),
    "patsy frame": lambda: patsy.dmatrices(FORMULA, ROWS, return_type="dataframe"),
}


@bd.model
def linear(X, y=None):
    bd.index("term", X.columns)
    bd.observe("y", dist.Normal(X @ bd.sample("b", dist.Flat(), dims="term"), 1), y)


@pytest.mark.parametrize("maker", DESIGNS)
def test_the_columns_of_a_design_matrix_label_the_coefficients(maker):
    y, X = DESIGNS[maker]()
    m, b = linear(X, y), {"Intercept": 0.5, "x": 3.0, "g[T.v]": -1.0, "g[T.w]": 2.0, "age": 0.25}
    mean = 0.5 + 3 * ROWS["x"] + ROWS["g"].map({"u": 0, "v": -1, "w": 2}) + 0.25 * ROWS["age"]
    found = bd.log_density(m)({"b": [b[term] for term in m.statements.coords["term"]]})
    assert float(found) == pytest.approx(stats.norm.logpdf(ROWS["y"], mean).sum(), 1e-5)


def test_a_design_matrix_that_is_an_array_keeps_the_meaning_of_numpys_methods():
    @bd.model
    def spread(X):
        bd.deterministic("sd", X.std() + 0 * bd.sample("z", dist.Normal(0, 1)))

    X = patsy.dmatrix("x + age", ROWS)
    assert bd.simulate(spread(X), draws=1)["sd"].item() == pytest.approx(np.asarray(X).std())


@pytest.mark.slow
@pytest.mark.parametrize("maker", ["formulaic", "patsy"])
def test_new_rows_are_predicted_by_the_names_of_the_columns(maker):
    y, X = DESIGNS[maker]()
    fit, new = bd.fit(linear(X, y), seed=0), ROWS.iloc[[1, 4]]
    X_new = X.model_spec.get_model_matrix(new) if maker == "formulaic" else patsy.dmatrix(X.design_info, new)
    least_squares = np.asarray(X_new) @ np.linalg.lstsq(np.asarray(X), ROWS["y"])[0]
    np.testing.assert_allclose(
        bd.predict(linear(X_new), fit, seed=0)["y"].mean(("chain", "draw")), least_squares, atol=0.1
    )
    with pytest.raises(bd.ModelError, match="columns"):  # coded afresh, the new rows lack two levels of g
        bd.predict(linear(patsy.dmatrix("x + g + age", new)), fit, seed=0)


def test_derived_coefficients_are_labelled_in_the_order_of_the_columns():
    @bd.model
    def shrunk(X, y):
        bd.index("term", X.columns)
        b = bd.deterministic("b", 2 * bd.sample("raw", dist.Normal(0, 1), shape=X.shape[1]), dims="term")
        bd.observe("y", dist.Normal(X @ b, 1), y)

    y, X = DESIGNS["formulaic"]()
    assert shrunk(X, y).statements.coords["term"].tolist() == X.columns.tolist()
