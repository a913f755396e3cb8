"""Some of a fit's draws, for a verb that takes `draws=`."""

from dataclasses import replace

import numpy as np
import xarray as xr

from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.results.compact import as_held, for_xarray
from bayesdsl.results.draws import SAMPLE_DIMS
from bayesdsl.results.fit import Fit
from bayesdsl.sampling.options import whole_number


def evenly_spread(fit: Fit, draws: int | None) -> Fit:
    """That many draws in all, which keep their numbers. They form one chain if the chains cannot have equal shares."""
    chains, length = (fit.dataset.sizes[dim] for dim in SAMPLE_DIMS)
    if len(places := spread_places(chains * length, draws)) == chains * length:
        return fit
    return with_draws(fit, places.reshape(1 if len(places) % chains else chains, -1))


def spread_places(count: int, draws: int | None) -> HostArray:
    draws = count if draws is None else whole_number("draws", draws, 1)
    if draws > count:
        raise ModelError(
            f"draws={draws:,} is more than the {count:,} draws that the fit has. Ask for fewer, or leave draws= out to "
            "use them all."
        )
    return np.arange(draws) * count // max(draws, 1)


def with_draws(fit: Fit, places: HostArray) -> Fit:
    """`places` is (chain, draw), and counts along the fit's chains laid end to end."""
    length = fit.dataset.sizes["draw"]
    arrays = {}
    for name, each in fit.dataset.items():
        held = as_held(each)
        arrays[name] = each.dims, for_xarray(replace(held, held=held.held[divmod(places, length)])), each.attrs
    coords = fit.dataset.drop_dims(SAMPLE_DIMS).coords
    dataset = xr.Dataset(arrays, {**coords, "chain": np.arange(len(places)), "draw": places[0]}, fit.dataset.attrs)
    return replace(fit, dataset=dataset, log_likelihood=None, log_prior=None, state=None)
