"""Draws that say which chain and step each comes from, put back in the order of drawing."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray

SAMPLE_DIMS = ("chain", "draw")
_ROLES = {"chain": "chain", "draw": "draw", "iteration": "draw", "iter": "draw"}

Counters = dict[Hashable, HostArray]
"""The columns or index levels that number the chains and the draws."""


def by_chain(draws: Any) -> Any:
    """As a DataArray with dims (chain, draw, ...) if its labels tell the draws apart; anything else as it is."""
    if isinstance(draws, pd.Series) and (counters := _of_index(draws.index)):
        if len(counters) == draws.index.nlevels:
            return _gathered(_as_rows(draws), "row", counters)
        draws = _with_levels_as_axes(draws, counters)
    if not isinstance(draws, xr.DataArray):
        return draws
    if "draw" in draws.dims and ("chain" in draws.dims or not np.ndim(draws.coords.get("chain", 0))):
        for dim in SAMPLE_DIMS:
            # Labels that repeat, as after joining two runs, say nothing of the order.
            if (index := draws.indexes.get(dim)) is not None and index.is_unique and not index.is_monotonic_increasing:
                draws = draws.sortby(dim)
        return (draws if "chain" in draws.dims else draws.expand_dims("chain")).transpose(*SAMPLE_DIMS, ...)
    for stacked in draws.dims:
        counters = _counters({name: each for name, each in draws.coords.items() if each.dims == (stacked,)})
        if set(map(_role, counters)) == set(SAMPLE_DIMS):
            return _gathered(draws, stacked, counters)
    return draws


def columns_by_chain(columns: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """The sites of a table. Columns that number its chains and draws set the order, and are not sites."""
    counters = _counters(columns)
    if not counters or any(np.shape(each) != next(iter(counters.values())).shape for each in columns.values()):
        return columns
    return {
        name: _gathered(_as_rows(each).rename(name), "row", counters)
        for name, each in columns.items()
        if name not in counters
    }


def with_same_rows(sites: Iterable[Any]) -> list[Any]:
    """Series that have one index in several orders, all in the order of the first."""
    first, found = None, []
    for each in sites:
        if isinstance(each, pd.Series):
            first = each.index if first is None else first
            each = each.reindex(first) if is_reordering(each.index, first) else each
        found.append(each)
    return found


def is_reordering(labels: pd.Index, others: pd.Index) -> bool:
    """Whether they are the same labels in another order."""
    if len(labels) != len(others) or labels.nlevels != others.nlevels or labels.equals(others):
        return False
    return bool(labels.is_unique and others.is_unique and labels.isin(others).all())


def _role(name: Hashable) -> str | None:
    """Other samplers write `.chain`, `chain__` or `Chain`."""
    return _ROLES.get(str(name).strip("._").lower())


def _counters(columns: Mapping[Any, Any]) -> Counters:
    """A site may well be called "draw", so a column counts only if it behaves as a counter does."""
    found = {name: np.asarray(each) for name, each in columns.items() if _role(name) and np.ndim(each) == 1}
    found = {name: each for name, each in found.items() if each.dtype.kind != "f" or (each == each.round()).all()}
    has_chains = "chain" in map(_role, found)
    return {name: each for name, each in found.items() if has_chains or pd.Index(each).is_unique}


def _of_index(index: pd.Index) -> Counters:
    return _counters({name: index.get_level_values(name) for name in index.names if _role(name)})


def _as_rows(column: Any) -> xr.DataArray:
    values = column.to_numpy(na_value=np.nan) if isinstance(column, pd.Series) and column.hasnans else column
    return xr.DataArray(np.asarray(values), dims="row", name=getattr(column, "name", None))


def _with_levels_as_axes(draws: pd.Series, counters: Counters) -> xr.DataArray:
    """A long table repeats a site along the axes that it lacks, so those are dropped."""
    roles = {role: name for name in reversed(counters) if (role := _role(name))}
    draws = draws.droplevel([name for name in counters if name not in roles.values()])
    if not draws.index.is_unique or None in draws.index.names:
        raise _repeated()
    array = xr.DataArray.from_series(draws).rename({name: role for role, name in roles.items()})
    for dim in array.dims:
        if dim not in SAMPLE_DIMS and (array == array.isel({dim: 0}, drop=True)).all():
            array = array.isel({dim: 0}, drop=True)
    return array


def _gathered(draws: xr.DataArray, dim: Hashable, counters: Counters) -> xr.DataArray:
    """Chains of unequal length, as after dropping some draws, go end to end."""
    keys = [pd.factorize(counters[name], sort=True)[0] for name in sorted(counters, key=lambda name: str(_role(name)))]
    roles, rows = set(map(_role, counters)), np.lexsort(keys[::-1])
    if not rows.size:
        return draws
    if "draw" in roles and pd.MultiIndex.from_arrays(keys).value_counts().min() > 1:
        raise _repeated()
    lengths = np.unique(keys[0], return_counts=True)[1] if "chain" in roles else np.array([len(rows)])
    rows = rows.reshape(1 if np.ptp(lengths) else len(lengths), -1)
    bare = draws.drop_vars([name for name, each in draws.coords.items() if dim in each.dims]).transpose(dim, ...)
    return xr.DataArray(bare.to_numpy()[rows], bare.coords, (*SAMPLE_DIMS, *bare.dims[1:]), bare.name, bare.attrs)


def _repeated() -> ModelError:
    return ModelError(
        "Every pair of chain and draw has several rows. For a long table, name the other axes in the index, as in "
        "frame.set_index(['chain', 'draw', 'school']). For several runs, give each chain a number of its own."
    )
