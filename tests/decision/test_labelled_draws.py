"""However labelled draws are laid out, the answers are those of the plain array."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from scipy.signal import lfilter

import bayesdsl as bd

RNG = np.random.default_rng(0)
CHAINS = lfilter([0.3], [1, -0.95], RNG.normal(size=(4, 500)))
MU = xr.DataArray(CHAINS, {"chain": range(4), "draw": range(500)}, ("chain", "draw"), "mu")
TABLE = MU.to_dataframe().reset_index().sample(frac=1, random_state=0)
X = xr.DataArray(
    RNG.normal(size=(2, 300, 3, 3)) + np.arange(9).reshape(3, 3),
    {"arm": list("abc"), "year": [2001, 2002, 2003]},
    ("chain", "draw", "arm", "year"),
)


def is_positive(draw):
    return draw["mu"] > 0


@pytest.mark.parametrize(
    "posterior",
    [
        TABLE,
        TABLE.astype(float),
        TABLE.set_index(["draw", "chain"]),
        TABLE.rename(columns={"chain": ".chain", "draw": ".iteration"}),
        TABLE.assign(chain="run " + TABLE["chain"].astype(str)),
        TABLE.sort_values(["draw", "chain"]).drop(columns="draw"),
        TABLE.to_dict("list"),
        pl.DataFrame(TABLE.to_dict("list")),
        MU.to_dataset().stack(sample=("draw", "chain")),
        {"mu": MU.isel(draw=RNG.permutation(500)).T},
        xr.Dataset({"mu": MU, "b": MU * xr.DataArray([1, 2], {"arm": ["x", "y"]})}).to_dataframe(),
    ],
)
def test_chains_are_found_by_their_labels(posterior):
    found, plain = bd.hypothesis(posterior, is_positive), bd.hypothesis({"mu": MU}, is_positive)
    assert (found.prob_null, found.mcse) == pytest.approx(((CHAINS > 0).mean(), plain.mcse))


@pytest.mark.parametrize(
    "draws",
    [
        TABLE.set_index(["draw", "chain"])["mu"],
        MU.stack(sample=("draw", "chain")),
        bd.as_draws(MU.T, chains=True),
        bd.as_draws(TABLE, chains=False).sel(dim_0="mu"),
    ],
)
def test_so_are_those_of_one_site(draws):
    assert bd.estimate(draws).mcse == pytest.approx(bd.estimate(MU).mcse)
    assert bd.interval(draws).mcse == pytest.approx(bd.interval(MU).mcse)


def test_chains_of_unequal_length_go_end_to_end():
    kept = TABLE[TABLE["mu"] < 2]
    in_order = {"mu": CHAINS[CHAINS < 2]}
    assert bd.hypothesis(kept, is_positive).mcse == pytest.approx(bd.hypothesis(in_order, is_positive).mcse)


def test_a_site_may_be_called_draw():
    results = {"draw": RNG.integers(2, size=400), "chain": RNG.uniform(size=400)}
    found = bd.hypothesis(pd.DataFrame(results), lambda draw: draw["draw"] > draw["chain"])
    assert found.prob_null == results["draw"].mean()


def test_a_long_table_needs_its_axes_in_the_index():
    long = X.isel(year=0, drop=True).to_dataframe("mu")
    assert bd.hypothesis(long, lambda draw: draw["mu"] > 3).prob_null.sel(arm="c") > 0.99
    with pytest.raises(bd.ModelError, match="set_index"):
        bd.hypothesis(long.reset_index(), is_positive)


@pytest.mark.parametrize(
    "y",
    [
        X.sel(arm=list("cab")),
        X.transpose("year", "draw", "arm", "chain"),
        X.sel(year=[2003, 2001, 2002]).transpose(..., "year", "arm"),
    ],
)
def test_elements_are_paired_by_label(y):
    found = bd.hypothesis({"x": X, "y": y}, lambda draw: draw["y"] + draw["x"] > 8)
    xr.testing.assert_allclose(found.prob_null, (X > 4).mean(("chain", "draw")))


def test_draws_are_paired_by_label():
    series = pd.Series(CHAINS.ravel())
    for x, y in ((MU, MU.sel(chain=[2, 0, 3, 1])), (series, series.sort_values())):
        assert bd.hypothesis({"x": x, "y": y}, lambda draw: abs(draw["x"] - draw["y"]) > 1e-9).prob_null == 0
        with pytest.raises(bd.ModelError, match="collinear"):
            bd.joint_hpd(x, y)


def test_elements_that_cannot_be_paired_are_refused():
    def differ(draw):
        return draw["x"] > draw["y"]

    with pytest.raises(bd.ModelError, match="different labels on the axis 'year'"):
        bd.hypothesis({"x": X, "y": X.assign_coords(year=[2002, 2003, 2004])}, differ)
    tree = xr.DataTree.from_dict({"posterior": xr.Dataset({"x": X, "y": X.transpose(..., "year", "arm")})})
    with pytest.raises(bd.ModelError, match="has the axes"):
        bd.hypothesis(tree, differ)


def test_a_trace_of_a_table_shows_its_chains():
    def curves(posterior):
        return [line.get_ydata() for ax in bd.plot.trace(posterior).axes for line in ax.get_lines()]

    np.testing.assert_equal(curves(TABLE), curves({"mu": MU}))


def test_a_bare_array_takes_the_chains_of_a_labelled_site():
    found = bd.hypothesis({"cost": -CHAINS, "mu": MU}, lambda draw: draw["mu"] > draw["cost"])
    assert (found.prob_null, found.mcse) == ((CHAINS > 0).mean(), bd.hypothesis({"mu": MU}, is_positive).mcse)
