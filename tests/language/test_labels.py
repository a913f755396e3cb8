"""Frames of any usual type, and labels as named axes."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from checks import assert_mean

import bayesdsl as bd
from bayesdsl import dist

TOWNS = ["Oslo", "Århus", "Oslo", "Bonn", "Bonn", "Oslo"]
X = [1, 0, 2, 5, 3, 1]
Y = [1.5, 4.0, 2.5, -3.0, -1.0, 2.0]


@bd.model
def by_town(frame, levels=None):
    town = bd.index("town", frame["town"], levels=levels)
    effect = bd.sample("effect", dist.Normal(0, 2), dims="town")
    bd.observe("y", dist.Normal(effect[town] + 0.5 * frame.x, 1), frame["y"])


def frames():
    clean = {"town": TOWNS, "x": X, "y": Y}
    clutter = {
        "note": [None, "a", "b", None, "", "c"],
        "seen": [datetime.date(2020, 1, k + 1) for k in range(6)],
        "gap": [np.nan] * 6,
    }
    for town in ("object", "string", "category"):
        yield pd.DataFrame(clean | clutter, index=list("fedcba")).astype({"town": town, "x": "UInt8", "y": "Float32"})
    yield pd.DataFrame(clean).astype({"x": "category", "y": object})
    yield pd.DataFrame(clean | {"y": [Decimal(str(y)) for y in Y]})
    for town in (pl.String, pl.Categorical):
        yield pl.DataFrame(clean | clutter, strict=False).cast({"town": town, "x": pl.UInt16, "y": pl.Decimal(5, 2)})


@pytest.mark.parametrize("frame", list(frames()))
def test_frames_as_people_hold_them_are_one_model(frame):
    assert by_town(frame).fingerprint == by_town(pd.DataFrame({"town": TOWNS, "x": X, "y": Y})).fingerprint


def test_labels_reach_the_draws_and_the_summary_and_unused_levels_are_kept():
    fit = bd.fit(by_town(pd.DataFrame({"town": TOWNS, "x": X, "y": Y}), ["Oslo", "Pisa", "Bonn", "Århus"]), seed=0)
    assert fit.summary().index.tolist() == ["effect[Oslo]", "effect[Pisa]", "effect[Bonn]", "effect[Århus]"]
    assert_mean(fit["effect"].sel(town=["Bonn", "Pisa", "Oslo"]), [-8 / 2.25, 0, 4 / 3.25])


def levels_of(labels, **options):
    @bd.model
    def effects(labels):
        bd.index("g", labels, **options)
        bd.sample("a", dist.Normal(), dims="g")

    return effects(labels).statements.coords["g"].tolist()


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["b", "a", "b"], ["a", "b"]),
        (np.array(["b", "a"]), ["a", "b"]),
        ([30, 10, 30], [10, 30]),
        (pd.Series([2.0, 1.0]), [1, 2]),
        ([True, False], [False, True]),
        (pd.Categorical(["low", "high"], ["low", "mid", "high"]), ["low", "mid", "high"]),
        (pd.Series(pd.Categorical([1, 3], [3, 2, 1])), [3, 2, 1]),
        (pl.Series(["z", "y"], dtype=pl.Enum(["z", "y", "x"])), ["z", "y", "x"]),
        (pl.Series(["z", "y"], dtype=pl.Categorical), ["y", "z"]),
        (pd.cut(pd.Series([1, 15]), [0, 5, 10, 20]), ["(0, 5]", "(5, 10]", "(10, 20]"]),
        (
            pl.Series([datetime.date(2021, 5, 2), datetime.date(2020, 1, 1)]),
            pd.to_datetime(["2020-01-01", "2021-05-02"]).tolist(),
        ),
    ],
)
def test_the_order_of_levels(labels, expected):
    assert levels_of(labels) == expected


@pytest.mark.parametrize(
    ("labels", "options", "words"),
    [
        (pd.Series(["a", None, "b"]), {}, "missing in row 1"),
        ([1.0, np.nan], {}, "missing in row 1"),
        (["a", "b", "c"], {"levels": ["a", "b"]}, "'c', in row 2.*levels="),
        (["a"], {"levels": ["a", "a"]}, "listed once"),
        (pd.Series(["a", 1]), {}, "all text"),
        (pd.Series([("a", 1), ("b", 2)]), {}, "astype"),
        (pd.Series(pd.date_range("2020", periods=2, tz="UTC")), {}, "time zone"),
    ],
)
def test_bad_labels(labels, options, words):
    with pytest.raises(bd.ModelError, match=words):
        levels_of(labels, **options)


@pytest.mark.slow
def test_a_later_call_looks_labels_up_and_dims_give_sizes():
    @bd.model
    def league(home, away):
        bd.index("team", home), bd.index("side", ["attack", "defence"])
        skill = bd.sample("skill", dist.Normal(np.zeros(2), 1), dims=("team", "side"))
        bd.sample("share", dist.Dirichlet(np.ones(3)), dims="team")
        bd.sample("pair", dist.MultivariateNormal(np.zeros(2), np.eye(2)), dims="team")
        bd.deterministic("visitor", skill[bd.index("team", away), bd.index("side", "defence")])

    drawn = bd.simulate(league(["c", "a", "b"], ["b", "b"]), draws=2)
    assert [drawn[name].shape[2:] for name in ("skill", "share", "pair")] == [(3, 2), (3,), (3, 2)]
    assert (drawn["visitor"][..., 0] == drawn["skill"].sel(team="b", side="defence")).all()
    with pytest.raises(bd.ModelError, match="'d', in row 0"):
        league(["c", "a", "b"], ["d"])


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda frame, b: frame @ b, r"matrix.*\['town'\].*bd.index"),
        (lambda frame, b: b[frame["town"]], "bd.index"),
        (lambda frame, b: b[0] * (frame["town"] == "Oslo"), "missing in 1 rows, first row 2"),
        (lambda frame, b: b[0] * frame["z"], "no column 'z'"),
        (lambda frame, b: b[0] * frame.groupby, "no column 'groupby'.*test_labels.py"),
    ],
)
def test_text_where_numbers_are_needed(use, words):
    frame = pd.DataFrame({"town": ["Oslo", "Bonn", None], "y": [1.0, 2, 3]})
    with pytest.raises(bd.ModelError, match=words):
        bd.model(lambda f: bd.observe("y", dist.Normal(use(f, bd.sample("b", dist.Normal(), shape=2))), f["y"]))(frame)
