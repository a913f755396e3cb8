"""Compact draws against the plain arrays that they stand for."""

import copy
import pickle
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sameness import assert_same

import bayesdsl as bd
from bayesdsl.results import compact, storage
from bayesdsl.results.compact import Compact, as_held, for_xarray, narrowest
from bayesdsl.results.label_switching import renumbered

CELLS = np.array([[True, False, False], [False, True, True]])
DATA = np.array([[0, 1.5, np.nan], [2.5, 0, 0]])
LABELS = np.arange(2 * 10 * 6).reshape(2, 10, 2, 3) ** 2 % 7 * 30 - 100
COMPLETED = np.where(CELLS, LABELS / 3, DATA)
DIMS = ("chain", "draw", "row", "column")


def draws_of(z, y):
    coords = {dim: np.arange(size) for dim, size in zip(DIMS, LABELS.shape, strict=True)}
    return bd.Draws(xr.Dataset({"z": (DIMS, z), "y": (DIMS, y)}, coords), 0)


PLAIN = draws_of(LABELS, COMPLETED)


@pytest.fixture
def held(monkeypatch):
    monkeypatch.setattr(compact, "LARGEST_PLAIN", 0)
    monkeypatch.setattr(storage, "LARGEST_WIDENED", 0)
    z, y = Compact(LABELS.astype(np.int8), LABELS.dtype), Compact(COMPLETED[..., CELLS], DATA.dtype, CELLS, DATA)
    return draws_of(for_xarray(z), for_xarray(y))


def assert_compact(draws):
    assert (as_held(draws["z"]).held.dtype, as_held(draws["y"]).held.shape[2:]) == (np.int8, (3,))


READS = {
    "times": lambda x: x * 1000,
    "sum": lambda x: x.sum("draw"),
    "ufunc": np.square,
    "one": lambda x: x[1, 2, 0, 0],
    "one of the data": lambda x: x[1, 2, 1, 0],
    "slices": lambda x: x[:, ::-3, 1][..., 1:],
    "lists": lambda x: x.isel(draw=[7, 0, 7], chain=0, column=[2, 0]),
    "none": lambda x: x[:, :0],
    "points": lambda x: x.isel(row=xr.DataArray([1, 0], dims="k"), column=xr.DataArray([2, 1], dims="k")),
    "transposed": lambda x: x.transpose("column", ...)[1],
    "stacked": lambda x: x.stack(sample=("chain", "draw")),
    "reindexed": lambda x: x.reindex(column=[2, 5]),
    "joined": lambda x: xr.concat([x, x], "chain"),
    "verb": lambda x: bd.estimate(x[..., :2]).value,
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_gives_what_a_plain_array_does_and_keeps_no_copy(held, read):
    for name in PLAIN:
        xr.testing.assert_identical(read(held[name]), read(PLAIN[name]))
        assert read(held[name]).dtype == read(PLAIN[name]).dtype
    assert_compact(held)


def test_only_a_copy_can_be_changed(held):
    own = held["z"].copy()
    own.values[0] = own[1] = 10**6
    assert (own == 10**6).all()
    with pytest.raises(ValueError, match="copy"):
        held["z"][0] = 1
    assert_same(held, PLAIN)


def test_they_stay_compact_in_copies_files_and_when_thinned(held, tmp_path):
    held.save(tmp_path / "draws.nc")
    for each in (pickle.loads(pickle.dumps(held)), copy.deepcopy(held), bd.load(tmp_path / "draws.nc")):
        assert_same(each, PLAIN)
        assert_compact(each)
    assert_compact(held.to_arviz().posterior)
    assert_compact(held.thinned(4))
    np.testing.assert_array_equal(held.thinned(4)["y"], COMPLETED[:, ::4])
    pd.testing.assert_frame_equal(held.summary(), PLAIN.summary())
    with pytest.raises(bd.ModelError, match="whole number"):
        held.thinned(0.5)


def test_a_file_of_version_3_opens():
    assert_same(bd.load(Path(__file__).parent / "saved" / "compact_3.nc"), PLAIN)


def test_a_small_file_has_whole_arrays_for_other_readers(held, monkeypatch, tmp_path):
    monkeypatch.setattr(storage, "LARGEST_WIDENED", LABELS.nbytes)
    held.save(tmp_path / "draws.nc")
    with h5py.File(tmp_path / "draws.nc") as file:
        assert file.attrs["bayesdsl_format_version"] == 2
        assert_same([file["draws/z"][...], file["draws/y"][...]], [LABELS, COMPLETED])


def test_a_read_that_would_exhaust_the_machine_is_refused():
    huge = Compact(np.broadcast_to(np.int8(1), (4, 10**6, 10**7)), LABELS.dtype)
    z = xr.DataArray(for_xarray(huge))
    assert z[0, :3, :5].sum() == 15
    with pytest.raises(MemoryError, match="Select some first"):
        z.mean()


@pytest.mark.parametrize(("values", "size"), [([-128, 127], 1), ([128], 2), ([-129], 2), ([2**31], 8), ([-(2**63)], 8)])
def test_the_narrowest_type(values, size):
    assert narrowest(np.array(values)) == np.dtype(f"i{size}")


@pytest.mark.parametrize("count", [3, 200])
def test_narrow_labels_are_renumbered_without_overflow(count):
    rng = np.random.default_rng(0)
    labels, order = rng.integers(3, size=(2, 5, 40), dtype=np.int8), rng.random((2, 5, count)).argsort()
    np.testing.assert_array_equal(np.take_along_axis(order, renumbered(labels, order), axis=-1), labels)
