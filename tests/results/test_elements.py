import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayesdsl as bd
from bayesdsl.results.elements import find_element
from bayesdsl.results.fit import Draws

AXES = {
    "tree": ["Oak", "Ash, red", "Elm [old]", " Yew"],
    "pair": ["a", "a, b", "0.5"],
    "subject": [1, 2, 3],
    "year": [2001, 2002],
    "day": pd.date_range("2020-01-01", periods=2),
}
DIMS = {"effect": ["tree"], "both": ["tree", "pair"], "u": ["subject"], "trend": ["year", "day"], "u[1] too": []}
LABELS = {site: [pd.Index(AXES[dim]) for dim in dims] for site, dims in DIMS.items()}
SHAPES = {site: tuple(map(len, axes)) for site, axes in LABELS.items()} | {"b": (2, 3)}


def test_every_row_of_the_summary_is_found():
    sites = {site: (("chain", "draw", *dims), np.zeros((1, 8, *SHAPES[site]))) for site, dims in DIMS.items()}
    rows = Draws(xr.Dataset(sites, AXES), 0).summary().index
    expected = [(site, index) for site in DIMS for index in np.ndindex(SHAPES[site])]
    assert [find_element(row, SHAPES, LABELS) for row in rows] == expected


@pytest.mark.parametrize(
    ("text", "index"),
    [
        ("b", ()),
        ("b[1, 2]", (1, 2)),
        ("b[-1,0]", (1, 0)),
        ("effect[1]", (1,)),
        ("effect['Oak']", (0,)),
        ("both[Ash, red, a, b]", (1, 1)),
        ("both[2, a]", (2, 0)),
        ("u[1]", (0,)),
        ("u[3]", (2,)),
        ("trend[1, 2020-01-01]", (1, 0)),
    ],
)
def test_other_spellings(text, index):
    assert find_element(text, SHAPES, LABELS) == (text.partition("[")[0], index)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("effect[Fir]", "labels 'Oak', 'Ash, red'"),
        ("effect[4]", "no element"),
        ("u[0]", "labels '1', '2', '3'"),
        ("b[1]", "positions 0 to 1; the positions 0 to 2"),
        ("c[1]", "The sites are 'effect'"),
        ("u[1] too[0]", "is a scalar"),
    ],
)
def test_an_unknown_element_is_refused_with_the_choices(text, message):
    with pytest.raises(bd.ModelError, match=message):
        find_element(text, SHAPES, LABELS)


def test_a_name_with_two_readings_is_refused():
    with pytest.raises(bd.ModelError, match=r"x\[0,0\], x\[1,1\]"):
        find_element("x[a,b,c]", {"x": (2, 2)}, {"x": [pd.Index(["a", "a,b"]), pd.Index(["b,c", "c"])]})
