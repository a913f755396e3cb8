"""Saving and loading: all comes back equal, and a bad file is named as such."""

import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sameness import assert_same

import bayesdsl as bd
from bayesdsl import Draws, dist
from bayesdsl.results import storage
from bayesdsl.results.files import Unfailing


@bd.model
def towns(town, y):
    codes = bd.index("town", town)
    bd.index("unused", [2.5, 0.5])
    mean = bd.sample("mean", dist.Normal(0, 3), dims="town")
    count = bd.sample("count", dist.Poisson(2.0))
    bd.deterministic("above", mean > count)
    bd.observe("y", dist.Normal(mean[codes], 1), y, missing="impute")


MODEL = towns(["Oslo", "Århus", "Oslo", "Bern"], [1.0, 2.0, np.nan, -1.0])


@pytest.fixture(scope="module")
def fit():
    fit = bd.fit(MODEL, seed=2**200 + 1, draws=400)
    terms = xr.Dataset({"y": -(fit["y"] ** 2)})
    problem = bd.Problem("ess", "a \0 b", ["mean", "count"])
    return dataclasses.replace(fit, log_likelihood=terms, problems=[problem], run_problems=(problem,))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.nc"


@pytest.mark.slow
def test_everything_in_a_fit_survives(fit, path):
    fit.save(str(path))
    loaded = bd.load(path)
    assert_same(loaded, fit)
    assert (loaded["above"].dtype, loaded["count"].dtype.kind) == (bool, "i")
    assert loaded.dataset["unused"].values.tolist() == [0.5, 2.5]
    assert np.isnan(loaded.observed["y"][2])


@pytest.mark.slow
def test_simulated_draws_survive(fit, path):
    for draws in (bd.simulate(MODEL, draws=5, seed=1), bd.predict(MODEL, fit, seed=1)):
        draws.save(path)
        assert_same(bd.load(path), draws)


def test_a_note_among_the_problems_survives(fit, path):
    dataclasses.replace(fit, problems=["Ask about Bern."]).save(path)
    assert_same(bd.load(path).problems, [bd.Problem("other", "Ask about Bern.")])


def test_the_file_looks_ordinary_to_xarray(fit, path):
    fit.save(path)
    with xr.open_datatree(path, engine="h5netcdf") as tree:
        groups = {"posterior": fit.dataset, "observed_data": fit.observed, "log_likelihood": fit.log_likelihood}
        for name, dataset in groups.items():
            xr.testing.assert_equal(tree[name].to_dataset(), dataset)
        assert tree["posterior"]["above"].dtype == bool


def test_any_name_survives(path):
    names = ["a/b", "a_b", "a.b", ".", "..", "/", " ", "", "x ", "μ²", "\0", "a\0b", "\ud800", "é" * 300, "é" * 301]
    names += ["posterior", "draws", "bayesdsl", "manifest", "map", "_FillValue", "_nc4_non_coord_x", "NAME"]
    rng = np.random.default_rng(0)
    sites = xr.Dataset({name: (("chain", "draw"), rng.normal(size=(2, 3))) for name in names})
    axes = xr.Dataset({f"x{k}": (("chain", "draw", name), np.ones((2, 3, k))) for k, name in enumerate(names)})
    for dataset in (sites, axes.assign_coords({name: np.arange(k) for k, name in enumerate(names)})):
        Draws(dataset, 0).save(path)
        assert_same(bd.load(path), Draws(dataset, 0))
        with xr.open_dataset(path, group="draws", engine="h5netcdf") as seen:
            assert len(seen.data_vars) == len(names)


@pytest.mark.parametrize(
    "labels",
    [
        ["", "a\0", "a", "\0b", "nan", "a/\nb", "日本", "\udc80"],
        ["1", "2"],
        [-(2**63), 2**63 - 1],
        [2**70, 1],
        np.array([2**64 - 1, 0], np.uint64),
        [0.1, np.inf, 1e-320],
        [True, False],
        pd.to_datetime(["2020-01-01 00:00:00.000000001", "1700-01-01 00:00:00.0"]),
        np.array(["1066-10-14", "2020-02-29"], "datetime64[s]"),
        pd.to_timedelta([1, -7], unit="D"),
    ],
    ids=lambda labels: ascii(labels[0]),
)
def test_any_label_survives(labels, path):
    @bd.model
    def effects():
        bd.index("group", labels)
        bd.sample("effect", dist.Normal(0, 1), dims="group")

    draws = bd.simulate(effects(), draws=2, seed=0)
    draws.save(path)
    assert_same(bd.load(path), draws)
    assert bd.load(path)["effect"].indexes["group"].tolist() == sorted(pd.Index(labels).tolist())
    dates = xr.coders.CFDatetimeCoder(time_unit="s")
    with xr.open_dataset(path, group="draws", engine="h5netcdf", decode_times=dates) as seen:
        if draws.dataset["group"].dtype.kind in "biufmM":
            np.testing.assert_array_equal(seen["group"], draws.dataset["group"])
        assert seen.indexes["group"].is_unique


def test_saving_over_a_file_that_is_loaded_or_open(fit, path):
    fit.save(path)
    path.chmod(0o600)
    loaded = bd.load(path)
    with xr.open_dataset(path, group="posterior", engine="h5netcdf"):
        dataclasses.replace(loaded, seed=5).save(path)
    assert_same(loaded, fit)
    assert (bd.load(path).seed, path.stat().st_mode & 0o777) == (5, 0o600)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(fit, path, monkeypatch):
    fit.save(path)
    before = path.read_bytes()

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(bd.ModelError, match="No space left"):
        fit.save(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_a_disk_that_fills_while_writing_gives_an_error(fit, path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(bd.ModelError, match="cannot be written"):
            fit.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(path.parent.iterdir()) == []


def test_hdf5_reads_zeros_once_the_disk_has_failed(path):
    path.touch()
    buffer = bytearray(b"stale")
    with open(path, "rb") as unwritable, pytest.raises(OSError), Unfailing(unwritable) as file:
        file.write(b"fresh")
        file.seek(0)
        file.readinto(buffer)
    assert buffer == bytes(5)


def test_stale_temporary_files_go_and_those_in_use_stay(fit, path):
    path.with_name(".fit.nc.0123456789abcdef.saving").write_bytes(b"left by a killed process")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fit.save, [path] * 8))
    assert list(path.parent.iterdir()) == [path]
    assert_same(bd.load(path), fit)


def test_a_truncated_file_is_refused(fit, path):
    fit.save(path)
    whole = path.read_bytes()
    for size in (0, 5, 100, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(bd.ModelError, match="truncated"):
            bd.load(path)


@pytest.mark.slow
def test_damage_anywhere_is_refused_or_harmless(fit, path):
    fit.save(path)
    whole, refusals = path.read_bytes(), 0
    for at in [*range(0, 12_000, 97), *range(12_000, len(whole), 4001)]:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        try:
            loaded = bd.load(path)
        except bd.ModelError:
            refusals += 1
        else:
            assert_same(loaded, fit)
    assert refusals > 50


def test_foreign_newer_and_absent_files_are_refused(fit, path):
    with pytest.raises(bd.ModelError, match="No such file"):
        bd.load(path)
    for write in (lambda: path.write_text("a,b\n"), lambda: fit.dataset.to_netcdf(path, engine="h5netcdf")):
        write()
        with pytest.raises(bd.ModelError, match="not a fit that bayesdsl saved"):
            bd.load(path)
    fit.save(path)
    with h5py.File(path, "r+") as file:
        file.attrs["bayesdsl_format_version"] = storage.FORMAT_VERSION + 1
    with pytest.raises(bd.ModelError, match="Upgrade"):
        bd.load(path)


def test_bad_paths_are_refused(fit, tmp_path):
    for verb in (fit.save, bd.load):
        for path, words in ((3, "name of a file"), (tmp_path, "folder"), (tmp_path / "no" / "fit.nc", "No such")):
            with pytest.raises(bd.ModelError, match=words):
                verb(path)
