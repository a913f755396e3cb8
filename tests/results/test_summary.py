import numpy as np
import pytest
import xarray as xr
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.results.fit import Draws

RNG = np.random.default_rng(0)


def test_constant_and_mirrored_cells_have_no_rows():
    lower = np.tril(RNG.uniform(0.1, 1, (2, 50, 3, 3)))
    unit = lower / np.linalg.norm(lower, axis=-1, keepdims=True)
    matrices = {"L": unit, "corr": unit @ unit.mT, "scale": lower, "cov": lower @ lower.mT}
    dims, labels = ("chain", "draw", "row", "column"), {"row": list("abc"), "column": list("abc")}
    draws = Draws(xr.Dataset({name: (dims, each) for name, each in matrices.items()}, labels), 0)
    assert list(draws.summary("corr").index) == ["corr[a,b]", "corr[a,c]", "corr[b,c]"]
    assert list(draws.summary("L").index) == ["L[b,a]", "L[b,b]", "L[c,a]", "L[c,b]", "L[c,c]"]
    assert [len(draws.summary(names)) for names in ("scale", "cov", None)] == [6, 9, 23]
    chosen = draws.summary(["corr[c, a]", "L[0,0]"])
    assert chosen["mean"].to_dict() == pytest.approx({"corr[c,a]": matrices["corr"][..., 2, 0].mean(), "L[a,a]": 1})
    sliced = draws.summary(["cov[:, b]", "cov[a]"])
    assert list(sliced.index) == ["cov[a,b]", "cov[b,b]", "cov[c,b]", "cov[a,a]", "cov[a,c]"]
    np.testing.assert_allclose(sliced["mean"][:3], matrices["cov"][..., 1].mean(axis=(0, 1)))
    for names, message in (("cor", "The sites are 'L', 'corr'"), ("corr[a,d]", "'a', 'b', 'c'"), ([], "names must")):
        with pytest.raises(bd.ModelError, match=message):
            draws.summary(names)


@pytest.mark.slow
def test_an_angle_near_pi_is_summarised_on_the_circle(tmp_path):
    @bd.model
    def wind(y):
        bd.observe("y", dist.VonMises(bd.sample("mu", dist.VonMises(3.0, 1.0)), 2.0), y)

    y = np.array([3.0, -2.9, 2.7, -3.1, -2.8])
    resultant = np.exp(3j) + 2 * np.exp(1j * y).sum()
    exact = stats.vonmises(abs(resultant), loc=np.angle(resultant))
    bd.fit(wind(y), seed=0, ess=2000).save(tmp_path / "fit.nc")
    fit = bd.load(tmp_path / "fit.nc")
    row, mu = fit.summary().loc["mu"], fit["mu"]
    assert not fit.problems and not fit.modes and row["r_hat"] < 1.01
    assert abs(np.angle(resultant / np.exp(1j * row["mean"]))) < 4 * row["mcse"] < 0.04
    assert (row["mean"], row["sd"]) == pytest.approx((stats.circmean(mu, np.pi, -np.pi), stats.circstd(mu)))
    turns = 2 * np.pi * np.round((row["mean"] - exact.mean()) / (2 * np.pi))
    assert (row["q05"] - turns, row["q95"] - turns) == pytest.approx(exact.interval(0.9), abs=0.06)
    assert tuple(bd.interval(mu, 0.9)) == pytest.approx((row["q05"], row["q95"]))
    assert (bd.estimate(mu).value, bd.estimate(mu).mcse) == pytest.approx((row["mean"], row["mcse"]))
    assert np.cos(bd.estimate(mu, bd.loss.Absolute()).value - row["median"]) == pytest.approx(1)
    assert len(bd.hpd(fit.thinned(2)["mu"].isel(chain=[0, 1])).intervals) == 1
    assert len(bd.hpd(mu, circular=False).intervals) == 2
    for function in (np.degrees(mu), mu / 2, np.cos(mu), abs(mu)):
        assert bd.estimate(function).value == pytest.approx(float(function.mean()))
