"""Draws in ArviZ's schema."""

from typing import Any

import xarray as xr

GROUP = "arviz_group"
"""An attribute of draws that are not the posterior's."""


def to_datatree(draws: Any) -> xr.DataTree:
    """The groups of a `Fit` or `Draws`. They share its arrays."""
    groups = {
        draws.dataset.attrs.get(GROUP, "posterior"): draws.dataset,
        "observed_data": getattr(draws, "observed", None),
        "log_likelihood": getattr(draws, "log_likelihood", None),
    }
    return xr.DataTree.from_dict({name: _tidy(group) for name, group in groups.items() if group})


def _tidy(group: xr.Dataset) -> xr.Dataset:
    """Without the axes that no array has, and with truth values as numbers, which ArviZ can subtract."""
    used = {dim for array in group.values() for dim in array.dims}
    truths = {name: array.astype("int8") for name, array in group.items() if array.dtype == bool}
    return group.drop_dims(set(group.dims) - used).assign(truths).assign_attrs(inference_library="bayesdsl")
