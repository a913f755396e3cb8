"""The stated Monte Carlo errors of regions and intervals against the spread over repeated runs."""

import numpy as np
import pytest
import xarray as xr
from decision.shapes import SHAPES, autoregression, random_walk
from scipy.special import ndtr

from bayesdsl.decision import hpd, interval

RUNS = 150
NOISE = 4 / np.sqrt(2 * RUNS)  # of the log of a standard deviation
SAMPLERS = {
    "independent": lambda rng: rng.normal(size=(RUNS, 4, 1000)),
    "autocorrelated": lambda rng: autoregression(rng, 0.8, (RUNS, 4, 1000)),
    "metropolis": lambda rng: random_walk(rng, 2.4, (RUNS * 4, 1000)).reshape(RUNS, 4, -1),
    "short chains": lambda rng: random_walk(rng, 2.4, (RUNS * 2000, 4)).reshape(RUNS, 2000, -1),
}


@pytest.fixture(scope="module", params=SAMPLERS)
def runs(request):
    return xr.DataArray(SAMPLERS[request.param](np.random.default_rng(0)), dims=("run", "chain", "draw"))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "ends"), [("normal", [0, 1]), ("exponential", [1]), ("two modes", [0, 1, 2, 3])])
def test_regions(runs, name, ends):
    regions = hpd(runs.copy(data=SHAPES[name].ppf(ndtr(runs.values))))
    stated = np.sqrt(np.mean([region.mcse**2 for region in regions], axis=0))
    seen = np.std([region.intervals for region in regions], axis=0)
    assert np.abs(np.log(stated / seen).ravel()[ends]).max() < NOISE


@pytest.mark.parametrize("kind", ["equal-tailed", "shortest", "upper"])
def test_intervals(runs, kind):
    found = interval(runs, kind=kind)
    assert abs(np.log(found.mcse[1].mean() / found.high.std())) < NOISE
