"""Each value stays with its label, and the alphabet never sets the order of time."""

import unicodedata

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest

import bayesdsl as bd
from bayesdsl import dist

EFFECTS = {"a": 1.0, "b": 2.0, "c": 4.0}
SIZES = pd.Series({"c": 30.0, "a": 10.0, "b": 20.0})
ROWS = ["b", "c", "a", "c"]


def levels(m, dim="g"):
    return m.statements.coords[dim].tolist()


def density(m, effects=EFFECTS):
    with jax.enable_x64():
        return float(bd.log_density(m)({"u": np.array([effects[label] for label in levels(m)])}))


def effects():
    return bd.sample("u", dist.Flat(), dims="g")


@bd.model
def by_group(group, order=None):
    bd.factor("f", effects_of(group, order).sum())


def effects_of(group, order=None):
    codes = bd.index("g", group, levels=order)
    return effects()[codes]


@pytest.mark.parametrize("kind", [list, np.array, pd.Series, pd.Categorical, pl.Series])
def test_spaces_and_unicode_forms_make_no_new_level(kind):
    m = by_group(kind(["Zürich", " Zürich", unicodedata.normalize("NFD", "Zürich"), "Bern\xa0", "\ufeffBern"]))
    assert sorted(levels(m)) == ["Bern", "Zürich"]
    assert density(m, {"Bern": 1.0, "Zürich": 10.0}) == 32


def test_labels_that_differ_only_in_case_must_be_listed():
    with pytest.raises(bd.ModelError, match=r"'AA' and, in row 1, 'Aa'.*levels="):
        by_group(["AA", "Aa", "aa"])
    assert levels(by_group(["AA", "Aa", "aa"], ["aa", "Aa", "AA"])) == ["aa", "Aa", "AA"]


SPELLINGS = {
    "by its codes": lambda u, codes, size: u[codes] * size[codes],
    "by level first": lambda u, codes, size: (u * size)[codes],
    "as an array": lambda u, codes, size: u[codes] * jnp.asarray(size.values)[codes],
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("order", [None, ["b", "c", "a"]])
def test_a_series_that_is_indexed_by_level(spelling, order):
    @bd.model
    def m(group, size):
        codes = bd.index("g", group, levels=order)
        bd.factor("f", SPELLINGS[spelling](effects(), codes, size))

    assert density(m(ROWS, SIZES)) == sum(EFFECTS[label] * SIZES[label] for label in ROWS) == 290


def test_such_a_series_in_an_outer_variable():
    @bd.model
    def m(group):
        codes = bd.index("g", group)
        bd.factor("f", (effects() * SIZES.to_numpy())[codes])

    assert density(m(ROWS)) == 290


def weighted(spelling):
    @bd.model
    def m(group, size, *others):
        codes = bd.index("g", group)
        bd.factor("f", SPELLINGS[spelling](effects(), codes, size))

    return m


def test_counts_by_number_and_a_table_with_more_labels():
    ids = pd.Series([7, 5, 7, 6, 7, 6])
    assert density(weighted("by level first")(ids, ids.value_counts()), {5: 100.0, 6: 10.0, 7: 1.0}) == 149
    more = pd.concat([pd.Series({"z": 99.0}), SIZES])
    assert density(weighted("by its codes")(ROWS, more)) == 290


@pytest.mark.parametrize(
    ("body", "data", "words"),
    [
        (weighted("by level first"), (ROWS, SIZES, np.ones(3)), "has the same length but no labels"),
        (weighted("by level first"), (ROWS, SIZES.rename({"b": "bb"})), "has 'bb' and lacks 'b'"),
        (weighted("by level first"), ([0, 1, 2, 2], pd.Series([1.0, 2, 3], [2, 0, 1])), "rename_axis"),
        (weighted("by its codes"), (ROWS, pd.Series({"a": 1.0, "b": 2, "y": 3, "z": 4})), "no label 'c'"),
        (
            bd.model(lambda group, size: bd.factor("f", (bd.sample("b", dist.Flat()) * size)[bd.index("g", group)])),
            (ROWS, pd.concat([pd.Series({"z": 99.0}), SIZES])),
            "levels=size.index",
        ),
    ],
)
def test_a_series_whose_order_cannot_be_told(body, data, words):
    with pytest.raises(bd.ModelError, match=words):
        body(*data)


def by_position(labels, size):
    bd.index("g", labels)
    bd.factor("f", effects() * size)


def both_ways(labels, size):
    codes = bd.index("g", labels)
    u = effects()
    bd.factor("f", (u * size + u[codes] * size) / 2)


def by_row(labels, size):
    bd.factor("f", effects_of(labels) * size)


@pytest.mark.parametrize("body", [by_position, both_ways, by_row])
def test_one_row_for_each_level(body):
    frame = SIZES.rename_axis("g").reset_index(name="x")
    for m in (
        bd.model(body)(["c", "a", "b"], SIZES),
        bd.model(body)(["b", "a", "c"], SIZES),
        bd.model(body)(frame["g"], frame["x"]),
        bd.model(lambda size: body(size.index, size))(SIZES),
        bd.model(lambda f: body(f["g"], f["x"]))(frame),
        bd.model(lambda f: body(f["g"], f["x"]))(pl.DataFrame(frame.to_dict("list"))),
    ):
        assert density(m) == pytest.approx(170)
        assert body is not by_row or levels(m) == ["a", "b", "c"]


def test_plain_arrays_beside_a_list_of_the_levels():
    assert density(bd.model(by_row)(["c", "a", "b"], [30.0, 10, 20])) == 170
    with pytest.raises(bd.ModelError, match=r"by position.*Give levels="):
        bd.model(by_position)(["c", "a", "b"], [30.0, 10, 20])


def test_coefficients_keep_the_names_of_their_columns():
    def regression(names):
        @bd.model
        def m(frame):
            bd.index("g", frame.columns if names is None else names)
            bd.factor("f", frame @ effects())

        return m(SIZES.to_frame().T.reset_index(drop=True))

    assert [density(regression(names)) for names in (None, ["a", "b", "c"], ROWS)] == [170] * 3


def markov(**options):
    return bd.sample("x", dist.Markov(dist.Normal(), lambda x: dist.Normal(x, 1), 4), **options)


def noise(**options):
    return bd.sample("z", dist.Normal(), **options)


def differences(x):
    bd.factor("smooth", -(jnp.diff(x) ** 2))
    return x


SERIES = {
    "Markov": lambda t: markov(dims="t")[t],
    "Markov with no dims": lambda t: markov()[t],
    "a random walk": lambda t: bd.sample("x", dist.GaussianRandomWalk(1.0, 4), dims="t")[t],
    "a running sum": lambda t: jnp.cumsum(2 * noise(dims="t"))[t],
    "a running sum from 0": lambda t: jnp.concatenate([jnp.zeros(1), jnp.cumsum(noise(shape=3))])[t],
    "one for each group": lambda t: jnp.cumsum(noise(shape=(2, 4)), axis=1)[np.arange(6) % 2, t],
    "a scan": lambda t: jax.lax.scan(lambda x, z: (x / 2 + z,) * 2, 0.0, noise(dims="t"))[1][t],
    "differences": lambda t: differences(noise(dims="t"))[t],
    "rising effects": lambda t: bd.sample("x", dist.Ordered(dist.Normal(), 4), dims="t")[t],
    "a matrix of sums": lambda t: (np.tril(np.ones((4, 4))) @ noise(dims="t"))[t],
    "a lag by codes": lambda t: (z := noise(shape=4))[t] + z[np.maximum(t - 1, 0)] / 2,
    "a change point": lambda t: 1.0 * (t >= bd.sample("k", dist.DiscreteUniform(0, 3))),
    "a trend": lambda t: noise() * (t - t.mean()),
}
TIMES = np.array([0, 1, 2, 3, 1, 3])


def over_time(series):
    @bd.model
    def m(labels, order=None):
        bd.observe("y", dist.Normal(SERIES[series](bd.index("t", labels, levels=order)), 1), 0.7 * TIMES**2)

    return m


@pytest.mark.parametrize("series", SERIES)
def test_a_series_never_runs_in_the_order_of_the_alphabet(series):
    weeks, m = np.array(["week 8", "week 9", "week 10", "week 11"]), over_time(series)
    with pytest.raises(bd.ModelError, match=r"'t' are text.*order of the alphabet.*levels="):
        m(weeks[TIMES])
    assert levels(m(weeks[TIMES], weeks), "t") == weeks.tolist()


@pytest.mark.parametrize(
    ("labels", "is_in_order"),
    [
        (["Jan", "Feb", "Mar", "Apr"], False),
        (["9/1/2024", "10/1/2024", "11/1/2024", "12/1/2024"], False),
        (["30.01.2024", "31.01.2024", "01.02.2024", "02.02.2024"], False),
        (["Q3 2023", "Q4 2023", "Q1 2024", "Q2 2024"], False),
        (["2023-12-31", "2024-01-01", "2024-01-02", "2024-02-01"], True),
        (["2023Q3", "2023Q4", "2024Q1", "2024Q2"], True),
        (["week 08", "week 09", "week 10", "week 11"], True),
        (["09:30", "09:45", "10:00", "10:15"], True),
        (["0-9", "10-19", "20-29", "30-39"], True),
    ],
)
def test_which_text_is_in_order(labels, is_in_order):
    m, column = over_time("Markov"), pd.Series(np.array(labels)[TIMES])
    assert levels(m(column.astype(pd.CategoricalDtype(labels, ordered=True))), "t") == labels
    for data in (column, column.astype("category")):
        if is_in_order:
            assert levels(m(data), "t") == labels
        else:
            with pytest.raises(bd.ModelError, match="order of the alphabet"):
                m(data)


def test_a_series_by_date_runs_forward_whatever_the_order_of_its_rows():
    @bd.model
    def m(frame):
        bd.index("t", frame["day"])
        bd.observe("y", dist.Normal(markov(dims="t"), 1), frame["y"], dims="t")

    frame = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=4), "y": [0.0, 1, 3, 9]})
    for other in (frame[::-1], frame.iloc[[2, 0, 3, 1]].set_index("day", drop=False)):
        assert m(other).fingerprint == m(frame).fingerprint


RATINGS = ["poor", "good", "fair", "good"]


@pytest.mark.parametrize(
    "law",
    [
        lambda: dist.OrderedLogistic(0.0, bd.sample("c", dist.Ordered(dist.Normal(), 2))),
        lambda: dist.Categorical(
            jnp.diff(jax.nn.sigmoid(bd.sample("c", dist.Ordered(dist.Normal(), 2))), prepend=0, append=1)
        ),
        lambda: dist.Binomial(2, logits=noise()),
    ],
)
def test_ordered_outcomes_need_their_order(law):
    m = bd.model(lambda rating, order: bd.observe("y", law(), bd.index("r", rating, levels=order)))
    assert levels(m(RATINGS, ["poor", "fair", "good"]), "r") == ["poor", "fair", "good"]
    with pytest.raises(bd.ModelError, match="order of the alphabet"):
        m(RATINGS, None)


@pytest.mark.parametrize(
    "body",
    [
        lambda g: bd.observe("y", dist.Categorical(bd.sample("p", dist.Dirichlet(np.ones(4)), dims="g")), g),
        lambda g: bd.observe("y", dist.Normal(noise(dims="g")[g]), np.array([1.0, 3, 0, 2, 3, 1])),
        lambda g: bd.observe("y", dist.Normal(noise(dims="g")[g] + markov()[TIMES]), TIMES),
        lambda g: bd.observe("y", dist.Normal(markov(dims="g", shape=4)[g, TIMES]), TIMES),
        lambda g: bd.observe("y", dist.Normal(jnp.cumsum(noise(shape=(4, 4), dims="g"), 1)[g, TIMES]), TIMES),
        lambda g: bd.observe("y", dist.Normal(jnp.concatenate([jnp.zeros(1), noise(shape=3)])[g]), TIMES),
        lambda g: bd.observe("y", dist.Normal(jnp.append(z := noise(shape=3), -z.sum())[g]), TIMES),
        lambda g: bd.observe("y", dist.Normal(jnp.append((z := noise(dims="g"))[:-1], -z[:-1].sum())[g]), TIMES),
        lambda g: bd.observe("y", dist.Normal((z := noise(dims="g"))[g] - z[g[::-1]]), TIMES),
    ],
)
@pytest.mark.parametrize("names", [["Bonn", "Oslo", "Pisa", "Turku"], ["Apr", "Feb", "Jan", "Mar"]])
def test_groups_have_no_order_to_get_wrong(body, names):
    assert levels(bd.model(lambda groups: body(bd.index("g", groups)))(np.array(names)[[1, 3, 0, 2, 3, 1]])) == names
