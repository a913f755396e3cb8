"""What a region offers, what `hpd` refuses, and what holds for any draws at all."""

import numpy as np
import pytest
import xarray as xr

from bayesdsl.decision import hpd
from bayesdsl.errors import ModelError
from bayesdsl.results.draws import as_draws


@pytest.fixture(scope="module")
def draws():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(2, 1000, 3)) + np.array([0, 10, 0])
    values[:, :, 2] += rng.choice([-8, 8], (2, 1000))
    return xr.DataArray(values, dims=("chain", "draw", "school"), coords={"school": list("abc")})


def test_one_region_an_element(draws):
    regions = hpd(draws.transpose("school", ...))
    assert [len(region.intervals) for region in regions] == [1, 1, 2]
    assert regions[1].intervals == regions.sel(school="b").intervals == hpd(draws.sel(school="b")).intervals
    assert regions.size.sel(school="c") == regions[-1].size
    assert regions.to_frame().index.tolist() == ["a", "b", "c", "c"]
    assert "school" in repr(regions)


def test_contains_for_a_vector_site(draws):
    regions = hpd(draws)
    assert regions.contains(0).values.tolist() == [True, False, False]
    assert regions.contains(xr.DataArray([8, 10, 0], coords={"school": list("cba")})).all()
    xr.testing.assert_allclose(regions.contains(draws).mean(["chain", "draw"]), regions.mass)
    with pytest.raises(ModelError, match="one value an element"):
        regions.contains([1, 2])


def test_a_matrix_site():
    regions = hpd(as_draws(np.random.default_rng(0).normal(size=(200, 2, 3)), chains=False))
    assert regions[1, 2].intervals == regions[1][2].intervals
    assert regions.to_frame().index.names == ["dim_0", "dim_1"]


def test_a_region_is_frozen_and_readable():
    region = hpd(1e9 + np.random.default_rng(0).normal(size=1000))
    assert region.contains(1e9) is True
    assert np.nan not in region
    assert "95% HPD region: [99999999" in repr(region)
    with pytest.raises(AttributeError):
        region.mass = 1


@pytest.mark.parametrize(
    ("values", "prob", "cause"),
    [
        (np.linspace(0, 1, 10), 0.95, "too few.*bd.interval"),
        (np.linspace(0, 1, 1000), 0.999, "at least 2000"),
        (np.linspace(0, 1, 100), 95, "between 0 and 1"),
        (np.full(100, np.nan), 0.95, "NaN"),
        (np.zeros((4, 100)), 0.95, "as_draws"),
    ],
)
def test_refusals(values, prob, cause):
    with pytest.raises(ModelError, match=cause):
        hpd(values, prob)


def awkward_draws(rng):
    """Clusters of any width, which may be rounded, repeated or left in blocks."""
    count, clusters = rng.choice([50, 200, 2000]), rng.integers(1, 7)
    label = rng.choice(clusters, count, p=rng.dirichlet(np.full(clusters, 0.5)))
    width = 10 ** rng.uniform(-4, 2, clusters) * (rng.random(clusters) < 0.7)
    values = rng.normal(0, 10, clusters)[label] + width[label] * rng.standard_t(rng.choice([1, 30]), count)
    if rng.random() < 0.3:
        values = values[np.argsort(label, kind="stable")]
    if rng.random() < 0.4:
        values = values.round(rng.integers(0, 3))
    return np.repeat(values, rng.geometric(rng.choice([1, 1, 0.3, 0.02]), count))[:count]


@pytest.mark.parametrize("seed", range(8))
def test_any_draws_give_a_well_formed_region(seed):
    rng = np.random.default_rng(seed)
    for _ in range(50):
        values, prob = awkward_draws(rng), rng.choice([0.05, 0.5, 0.9, 0.95])
        circular = rng.random() < 0.2
        values = np.fmod(values, 6 * np.pi) if circular else values
        region = hpd(values, prob, circular=circular)
        ends = np.array(region.intervals)
        assert (ends[:, 0] <= ends[:, 1]).all()
        assert (ends[1:, 0] > ends[:-1, 1]).all()
        assert region.mass == region.contains(values).mean() >= prob
        assert region.mcse.shape == ends.shape
        assert np.isfinite(region.mcse).all()
        assert region.level > 0


def test_a_label_is_looked_up(draws):
    regions = hpd(draws)
    assert regions["b"] is regions[1]
    with pytest.raises(ModelError, match=r"school has no label 'z'.*'a', 'b', 'c'"):
        regions["z"]


def test_degrees_are_refused_and_unwrapped_radians_are_not():
    rng = np.random.default_rng(0)
    angles = rng.vonmises(0, 8, 4000)
    with pytest.raises(ModelError, match="takes radians"):
        hpd(np.degrees(angles), circular=True)
    unwrapped = angles + 2 * np.pi * rng.integers(-2, 3, 4000)
    np.testing.assert_allclose(hpd(unwrapped, circular=True).intervals, hpd(angles, circular=True).intervals)
