"""Some of a fit's draws, for a verb that takes `draws=`."""

from dataclasses import replace

import numpy as np
import xarray as xr

from bayesdsl.errors import ModelError
from bayesdsl.results.compact import as_held, for_xarray
from bayesdsl.results.draws import SAMPLE_DIMS
from bayesdsl.results.fit import Fit
from bayesdsl.sampling.options import whole_number


def evenly_spread(fit: Fit, draws: int | None) -> Fit:
    """That many draws in all, which keep their numbers. They form one chain if the chains cannot have equal shares."""
    chains, length = (fit.dataset.sizes[dim] for dim in SAMPLE_DIMS)
    if draws is None or (draws := whole_number("draws", draws, 1)) == chains * length:
        return fit
    if draws > chains * length:
        raise ModelError(
            f"draws={draws:,} is more than the {chains * length:,} draws that the fit has. Ask for fewer, or leave "
            "draws= out to use them all."
        )
    places = (np.arange(draws) * (chains * length) // draws).reshape(1 if draws % chains else chains, -1)
    arrays = {}
    for name, each in fit.dataset.items():
        held = as_held(each)
        arrays[name] = each.dims, for_xarray(replace(held, held=held.held[divmod(places, length)])), each.attrs
    coords = fit.dataset.drop_dims(SAMPLE_DIMS).coords
    dataset = xr.Dataset(arrays, {**coords, "chain": np.arange(len(places)), "draw": places[0]}, fit.dataset.attrs)
    return replace(fit, dataset=dataset, log_likelihood=None, state=None)
