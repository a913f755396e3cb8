"""Files of every format version open whole, and go on. Those in `saved/` must never be written again."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from checks import assert_mean
from sameness import assert_same
from scipy import integrate, stats

import bayesdsl as bd
from bayesdsl import dist

SAVED = Path(__file__).parent / "saved"
TOWNS, Y = ["Oslo", "Århus", "Oslo"], [1.0, 2.5, np.nan]


@bd.model
def towns(town=TOWNS, y=Y, prior_scale=2.0):
    codes = bd.index("town", town)
    mean = bd.sample("mean/town", dist.Normal(0, prior_scale), dims="town")
    rate = bd.sample("rate", dist.LogNormal(0, 1))
    bd.deterministic("high", rate > 2)
    bd.observe("count", dist.Poisson(rate), 3)
    bd.observe("y", dist.Normal(mean[codes], 1), y, missing="impute")


def assert_right_posterior(fit):
    def moment(power):
        return integrate.quad(lambda x: x**power * stats.lognorm.pdf(x, 1) * stats.poisson.pmf(3, x), 0, 50)[0]

    assert fit.problems == []
    assert_mean(fit["rate"].values, moment(1) / moment(0))
    assert_mean(fit["mean/town"].sel(town="Århus").values, 2.5 * 4 / 5)


def test_a_fit_of_version_1_opens_whole(tmp_path):
    fit = bd.load(SAVED / "fit_1.nc")
    assert list(fit) == ["mean/town", "rate", "high", "y"]
    assert (fit.seed, fit.warmup, fit.device, fit.interrupted) == (2**70, 100, "cpu", False)
    assert (fit["high"].dtype, fit["y"].shape, fit.log_likelihood["count"].shape) == (bool, (2, 5, 3), (2, 5))
    assert fit["mean/town"].town.values.tolist() == ["Oslo", "Århus"]
    np.testing.assert_array_equal(fit.observed["y"], Y)
    np.testing.assert_allclose(fit.log_likelihood["count"], stats.poisson.logpmf(3, fit["rate"]))
    assert {"mean/town", "rate"} <= {site for step in fit.steps for site in step.sites}
    assert fit.problems
    assert list(fit.timings) == ["compile", "warmup", "sample", "diagnose"]
    assert list(fit.arguments) == ["town", "y", "prior_scale"]
    np.testing.assert_array_equal(fit.state.values["rate"], fit["rate"][:, -1])
    with xr.open_dataset(SAVED / "fit_1.nc", group="posterior", engine="h5netcdf") as plain:
        np.testing.assert_array_equal(plain["mean_town"], fit["mean/town"])
    fit.save(tmp_path / "again.nc")
    assert_same(bd.load(tmp_path / "again.nc"), fit)


@pytest.mark.slow
def test_a_fit_of_version_1_resumes():
    assert_right_posterior(bd.fit(towns(), resume=bd.load(SAVED / "fit_1.nc")))


def test_a_checkpoint_of_version_1_goes_on(tmp_path):
    path = shutil.copy(SAVED / "checkpoint_1.nc", tmp_path)
    left = bd.load(path)
    assert (left.interrupted, left.seed, left["rate"].shape) == (True, 11, (4, 2))
    assert "unfinished" in left.problems[0]
    with pytest.raises(bd.ModelError, match="prior_scale changed"):
        bd.fit(towns(prior_scale=3.0), thin=2, checkpoint=path)
    fit = bd.fit(towns(), thin=2, checkpoint=path)
    assert_right_posterior(fit)
    assert_same(fit.dataset.isel(draw=slice(2)), left.dataset)
    assert_same(bd.load(path), fit)
