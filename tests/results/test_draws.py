"""The forms in which draws come in."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from bayesdsl.errors import ModelError
from bayesdsl.results.draws import as_draws, read_draws

CUBE = np.arange(24).reshape(2, 4, 3)


def test_as_draws_names_the_axes():
    assert as_draws(CUBE, chains=True).sizes == {"chain": 2, "draw": 4, "dim_0": 3}
    assert as_draws(jnp.asarray(CUBE), chains=False).sizes == {"chain": 1, "draw": 2, "dim_0": 4, "dim_1": 3}
    np.testing.assert_array_equal(as_draws(CUBE, chains=True), CUBE, strict=True)


def test_as_draws_keeps_the_columns_of_a_frame():
    frame = pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]})
    assert as_draws(frame, chains=False).sel(dim_0="b").values.tolist() == [[3.0, 4.0]]


@pytest.mark.parametrize(("array", "chains"), [([1, 2], True), (1.0, False), (CUBE, 2)])
def test_as_draws_refuses(array, chains):
    with pytest.raises(ModelError, match="chains"):
        as_draws(array, chains=chains)


@pytest.mark.parametrize(
    "form",
    [list, tuple, np.array, jnp.array, pd.Series, xr.DataArray, lambda x: pd.Series(x, dtype="Int64")],
)
def test_anything_flat_is_one_chain(form):
    site = read_draws(form([3, 1, 2]))
    assert site.values.tolist() == [[3, 1, 2]]
    assert site.label(np.array(1.5)) == 1.5


def test_dims_may_come_in_any_order():
    draws = xr.DataArray(CUBE, dims=("chain", "draw", "school"), coords={"school": list("abc"), "draw": range(4)})
    site = read_draws(draws.transpose("school", "draw", "chain"))
    np.testing.assert_array_equal(site.values, CUBE)
    xr.testing.assert_identical(site.label([0.0, 1, 2]), xr.DataArray([0.0, 1, 2], coords={"school": list("abc")}))
    np.testing.assert_array_equal(read_draws(draws.isel(chain=1)).values, CUBE[1:])


@pytest.mark.parametrize("draws", [CUBE, CUBE[0].tolist(), pd.DataFrame(CUBE[0]), xr.DataArray(CUBE)])
def test_unnamed_axes_are_refused_with_the_fix(draws):
    with pytest.raises(ModelError, match=r"bd\.as_draws\(array, chains=True \| False\)"):
        read_draws(draws)


@pytest.mark.parametrize(
    ("draws", "cause"),
    [
        (pd.Series([1.0, np.nan], name="mu"), "'mu' are NaN.*draw 1"),
        ([1.0, 2.0, -np.inf], "-inf at chain 0, draw 2"),
        (pd.Series([True, None], dtype="boolean"), "NaN"),
        (np.ma.array([1, 2], mask=[False, True]), "NaN"),
        ([], "empty"),
        (2.0, "single number"),
        (["a"], "real numbers"),
        ([1j], "real numbers"),
        ({"mu": [1.0]}, "one site"),
        (xr.Dataset({"mu": ("draw", [1.0])}), "one site"),
        ([[1.0], [1.0, 2.0]], "could not be read"),
    ],
)
def test_unusable_draws_are_refused(draws, cause):
    with pytest.raises(ModelError, match=cause):
        read_draws(draws)
