"""`hpd`: checks the request, and sends each element to the method for its kind of draws."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from bayesdsl.decision.arguments import check_prob
from bayesdsl.decision.regions.exact import exact_sets
from bayesdsl.decision.regions.integers import integer_region
from bayesdsl.decision.regions.reals import real_region
from bayesdsl.decision.regions.reference import Reference, check_measure
from bayesdsl.decision.regions.region import Region, Regions
from bayesdsl.dist.scalar_law import is_distribution
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import float64
from bayesdsl.results.draws import DrawArray, read_draws

_FEWEST_DRAWS = 50
_FEWEST_EACH_SIDE = 2  # inside the region, and outside it


def hpd(
    draws: Any, prob: float = 0.95, *, measure: Callable[[Any], Any] | None = None, circular: bool | None = None
) -> Region | Regions:
    """The highest posterior density (HPD) region: the smallest set with probability `prob`, in one or more pieces.

    Args:
        draws: A DataArray with dims chain and draw, or a 1-D array in the order drawn. A scalar NumPyro or frozen SciPy
            distribution gives its exact region.
        prob: The probability that the region holds, between 0 and 1.
        measure: A reference density, as a function of one value. The region is then where the posterior density divided
            by it is highest, and `size` and `level` are in that measure.
        circular: Whether the values are angles in radians. By default, a fit's angles and a von Mises distribution are.

    Returns:
        For a scalar, a `Region` with `.intervals`, their `.mcse`, `.mass`, `.size`, `.level` and `.contains(x)`. For
        any other site, `Regions`, with one region for each element.

    Example:
        >>> draws = np.random.default_rng().normal([-5, 5], 1, (2000, 2)).ravel()
        >>> region = bd.hpd(draws, 0.9)
        >>> len(region.intervals), 0 in region
        (2, False)
        >>> np.round(bd.hpd(dist.Exponential(1.0)).intervals, 3).tolist()
        [[0.0, 2.996]]
    """
    prob = check_prob(prob)
    check_measure(measure)
    reference = None if measure is None else Reference(measure)
    if is_distribution(draws):
        with float64():
            region = exact_sets(draws, reference, circular).holding(prob)
        return reference.measured(region) if reference else region
    site = read_draws(draws, circular=circular)
    integer = site.origin is None and _is_integer(site.values)
    _refuse_too_few(site, prob, integer)
    regions = np.empty(site.shape, dtype=object)
    for element in np.ndindex(site.shape):
        chains = site.values[(..., *element)]
        if integer:
            region = integer_region(chains.astype(np.int64), prob, reference)
        else:
            region = real_region(chains.astype(np.float64), prob, site.origin, reference)
        regions[element] = reference.measured(region) if reference else region
    if site.dims:
        return Regions(xr.DataArray(regions, dims=site.dims, coords=site.coords, name=site.name), prob)
    only: Region = regions.item()
    return only


def _is_integer(values: NDArray[Any]) -> bool:
    if values.dtype.kind != "f":
        return bool(values.max() < 2**62 and values.min() > -(2**62))
    # Past this size every float is whole, whatever it stands for.
    return bool((values == np.round(values)).all() and np.abs(values).max() < 1 / np.finfo(values.dtype).eps)


def _refuse_too_few(site: DrawArray, prob: float, integer: bool) -> None:
    fewest = _FEWEST_DRAWS
    if not integer:
        fewest = max(fewest, math.ceil(round(_FEWEST_EACH_SIDE / min(prob, 1 - prob), 6)))
    if site.count < fewest:
        raise ModelError(
            f"{site.title} are too few for a {100 * prob:g}% region: there are {site.count}, and it needs at least "
            f"{fewest}. Draw more, or use bd.interval, which takes any number."
        )
