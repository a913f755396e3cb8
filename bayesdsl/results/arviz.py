"""Draws in ArviZ's schema."""

from collections.abc import Collection
from typing import Any

import xarray as xr

_GROUP = "arviz_group"


def in_groups(draws: xr.Dataset, outcomes: Collection[str], theirs: str, others: str) -> xr.Dataset:
    """Simulated draws, each marked with the group that it belongs in."""
    return draws.assign(
        {name: each.assign_attrs({_GROUP: theirs if name in outcomes else others}) for name, each in draws.items()}
    )


def to_datatree(draws: Any) -> xr.DataTree:
    """The groups of a `Fit` or `Draws`. They share its arrays."""
    group_of = {name: each.attrs.get(_GROUP, "posterior") for name, each in draws.items()}
    groups = {group: draws.dataset[[name for name in draws if group_of[name] == group]] for group in group_of.values()}
    groups |= {
        "observed_data": getattr(draws, "observed", None),
        "log_likelihood": getattr(draws, "log_likelihood", None),
    }
    return xr.DataTree.from_dict({name: _tidy(group) for name, group in groups.items() if group})


def _tidy(group: xr.Dataset) -> xr.Dataset:
    """Without the axes that no array has, and with truth values as numbers, which ArviZ can subtract."""
    used = {dim for array in group.values() for dim in array.dims}
    truths = {name: array.astype("int8") for name, array in group.items() if array.dtype == bool}
    return group.drop_dims(set(group.dims) - used).assign(truths).assign_attrs(inference_library="bayesdsl")
