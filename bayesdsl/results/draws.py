"""Reading the draws of any sampler: arrays, Series, frames and DataArrays.

Draws that say which chain and step each comes from are put back in the order of drawing. `DrawArray.label` gives a
result for each element the labels that the draws came with.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray, element_name
from bayesdsl.results.angles import TURN, origin_of, usual_origin
from bayesdsl.results.elements import as_printed

SAMPLE_DIMS = ("chain", "draw")
_MOST_TURNS = 6  # that unwrapped angles may span
_ROLES = {"chain": "chain", "draw": "draw", "iteration": "draw", "iter": "draw"}

_Counters = dict[Hashable, HostArray]
"""The columns or index levels that number the chains and the draws."""

NEEDS_WEIGHTS = "needs_weights"
"""An attribute of draws that come from a proposal, not from the posterior."""

ByElement = float | xr.DataArray
"""A float for a scalar site; for any other, an array with the site's dims and coords."""


@dataclass(frozen=True, eq=False)
class DrawArray:
    """The checked draws of one site."""

    values: NDArray[Any]
    """Finite numbers of shape (chain, draw, ...), in the dtype that they came in."""
    dims: tuple[Hashable, ...]
    """The names of the axes after chain and draw."""
    coords: dict[Hashable, xr.Variable]
    name: Hashable | None
    origin: float | None = None
    """For angles, the start of their turn."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one draw."""
        return self.values.shape[2:]

    @property
    def count(self) -> int:
        """The number of draws in all chains together."""
        return int(self.values.shape[0] * self.values.shape[1])

    @property
    def title(self) -> str:
        """What a message calls these draws."""
        return _title(self.name)

    def name_of(self, element: tuple[int, ...], unnamed: str = "") -> str:
        """As the summary prints it."""
        entries = (
            as_printed(self.coords[dim].to_index())[at] if dim in self.coords else at
            for dim, at in zip(self.dims, element, strict=False)
        )
        return element_name(str(self.name or unnamed), tuple(entries))

    def label(self, by_element: ArrayLike) -> ByElement:
        """Give one number an element the site's dims and coords."""
        array = np.asarray(by_element, dtype=np.float64).reshape(self.shape)
        return xr.DataArray(array, dims=self.dims, coords=self.coords, name=self.name) if self.dims else float(array)


def as_draws(array: ArrayLike, chains: bool) -> xr.DataArray:
    """Say which axes of a bare array hold the draws.

    Args:
        array: The draws of one site. If it has labels for chain and draw, they count for more than its layout.
        chains: True if the array is (chain, draw, ...). False if it is (draw, ...), and so one chain.

    Returns:
        An `xarray.DataArray` with the axes (chain, draw, ...), which every verb that takes draws accepts.

    Example:
        >>> bd.as_draws(np.zeros((1000, 3)), chains=False).shape
        (1, 1000, 3)
    """
    if not isinstance(chains, bool | np.bool_):
        raise ModelError(f"chains must be True for (chain, draw, ...) or False for (draw, ...), and is {chains!r}.")
    if (labelled := _by_its_labels(array)) is not None:
        return labelled
    values = _numbers(array)
    if values.ndim < 1 + chains:
        layout = "(chain, draw, ...)" if chains else "(draw, ...)"
        raise ModelError(
            f"With chains={chains} the array must be {layout}, and its shape is {values.shape}. "
            "Give one chain as a 1-D array, with chains=False."
        )
    if not chains:
        values = values[None]
    dims = (*SAMPLE_DIMS, *(f"dim_{axis}" for axis in range(values.ndim - 2)))
    coords = {dim: np.arange(size) for dim, size in zip(SAMPLE_DIMS, values.shape, strict=False)}
    if not chains and values.ndim == 3 and hasattr(array, "columns"):
        coords["dim_0"] = np.asarray(array.columns)
    return xr.DataArray(values, dims=dims, coords=coords, name=_name(array))


def _by_its_labels(array: Any) -> xr.DataArray | None:
    if hasattr(array, "columns") and len(set(array.columns)) == len(array.columns):
        sites = {name: by_chain(each) for name, each in columns_by_chain({k: array[k] for k in array.columns}).items()}
        if not sites or not all(isinstance(each, xr.DataArray) and each.ndim == 2 for each in sites.values()):
            return None
        return as_draws(np.stack(list(sites.values()), axis=-1), chains=True).assign_coords(dim_0=np.asarray([*sites]))
    labelled = by_chain(array)
    return labelled if isinstance(labelled, xr.DataArray) and "draw" in labelled.dims else None


def read_draws(
    draws: ArrayLike, *, name: Hashable | None = None, finite: bool = True, circular: bool | None = None
) -> DrawArray:
    """Check the `draws` argument of a verb: anything labelled by chain and draw, or anything 1-D.

    They are angles if they are marked so, unless `circular` says otherwise.
    """
    if NEEDS_WEIGHTS in getattr(draws, "attrs", ()):
        raise ModelError(
            f"{_title(_name(draws))} are a proposal's, and mean nothing without their weights. Use .resample() first."
        )
    origin, draws = origin_of(draws), by_chain(draws)
    if isinstance(draws, xr.DataArray) and "draw" in draws.dims:
        coords = {
            key: coord.variable
            for key, coord in draws.coords.items()
            if key not in SAMPLE_DIMS and set(coord.dims).isdisjoint(SAMPLE_DIMS)
        }
        checked = DrawArray(_numbers(draws), draws.dims[2:], coords, name or draws.name)
    else:
        checked = DrawArray(_one_chain(draws)[None], (), {}, name or _name(draws))
    _refuse_unusable(checked, finite)
    if circular:
        _refuse_degrees(checked)
        return replace(checked, origin=usual_origin(checked.values) if origin is None else origin)
    return replace(checked, origin=origin) if circular is None else checked


def _refuse_degrees(site: DrawArray) -> None:
    span = np.ptp(site.values.astype(np.float64), axis=(0, 1)).max()
    if span > _MOST_TURNS * TURN:
        raise ModelError(
            f"{site.title} span {span:.4g}, which is {span / TURN:.3g} turns, and circular=True takes radians. Convert "
            "degrees with np.radians(draws). If they are radians, wrap them first: draws % (2 * np.pi)."
        )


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
    if not counters or any(_rows_in(each) != next(iter(counters.values())).shape for each in columns.values()):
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


def _counters(columns: Mapping[Any, Any]) -> _Counters:
    """A site may well be called "draw", so a column counts only if it behaves as a counter does."""
    found = {name: np.asarray(each) for name, each in columns.items() if _role(name) and np.ndim(each) == 1}
    found = {name: each for name, each in found.items() if each.dtype.kind != "f" or (each == each.round()).all()}
    has_chains = "chain" in map(_role, found)
    return {name: each for name, each in found.items() if has_chains or pd.Index(each).is_unique}


def _of_index(index: pd.Index) -> _Counters:
    return _counters({name: index.get_level_values(name) for name in index.names if _role(name)})


def _is_one_chain(column: Any) -> bool:
    return isinstance(column, xr.DataArray) and column.dims[:2] == SAMPLE_DIMS and len(column) == 1


def _rows_in(column: Any) -> tuple[int, ...]:
    return tuple(np.shape(column)[1:2] if _is_one_chain(column) else np.shape(column))


def _as_rows(column: Any) -> xr.DataArray:
    if _is_one_chain(column):
        rows: xr.DataArray = column[0].drop_vars(SAMPLE_DIMS, errors="ignore").rename(draw="row")
        return rows
    values = column.to_numpy(na_value=np.nan) if isinstance(column, pd.Series) and column.hasnans else column
    return xr.DataArray(np.asarray(values), dims="row", name=getattr(column, "name", None))


def _with_levels_as_axes(draws: pd.Series, counters: _Counters) -> xr.DataArray:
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


def _gathered(draws: xr.DataArray, dim: Hashable, counters: _Counters) -> xr.DataArray:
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
        "Every pair of chain and draw has several rows. If the table is in long format, put the other axes in its "
        "index, as in frame.set_index(['chain', 'draw', 'school']). If it joins several runs, give each chain a "
        "number of its own."
    )


def _one_chain(draws: ArrayLike) -> NDArray[Any]:
    values = _numbers(draws)
    if isinstance(draws, xr.DataArray) and (values.ndim > 1 or "chain" in draws.dims):
        raise ModelError(
            f"{_title(draws.name)} have dims {draws.dims}, with none named 'draw'. Rename the dims to 'chain' and "
            "'draw', or say which axes hold the draws with bd.as_draws(array, chains=True | False)."
        )
    if values.ndim > 1:
        of_a_frame = " For one quantity in a frame, pass its column." if hasattr(draws, "columns") else ""
        raise ModelError(
            f"An array of shape {values.shape} is ambiguous: it could be (chain, draw, ...) or (draw, ...). "
            f"Say which with bd.as_draws(array, chains=True | False).{of_a_frame}"
        )
    if values.ndim == 0:
        raise ModelError(f"Expected draws, and got the single number {values}. Pass all the draws, as in fit['name'].")
    return values


def _name(draws: object) -> Hashable | None:
    name = getattr(draws, "name", None)
    return name if isinstance(name, Hashable) and name != "" else None


def _title(name: Hashable | None) -> str:
    return "The draws" if name is None else f"The draws of {name!r}"


def _numbers(draws: Any) -> NDArray[Any]:
    """`draws` as a real NumPy array, with NaN for what is masked or missing."""
    advice = "Pass the draws of one site, as in fit['name'], or an array of numbers."
    try:
        values = np.asarray(draws)
        if values.dtype == object and hasattr(draws, "isna"):
            values = np.where(draws.isna(), np.nan, values)
        if values.dtype == object and values.ndim:
            values = values.astype(np.float64)
    except (TypeError, ValueError, KeyError) as error:
        raise ModelError(f"A {type(draws).__name__} could not be read as draws: {error}. {advice}") from error
    if values.dtype.kind not in "biuf":
        raise ModelError(f"Draws must be real numbers, and this {type(draws).__name__} holds {values.dtype}. {advice}")
    return np.where(draws.mask, np.nan, values) if np.ma.is_masked(draws) else values


def _refuse_unusable(draws: DrawArray, finite: bool) -> None:
    if draws.values.size == 0:
        raise ModelError(f"{draws.title} are empty, with shape {draws.values.shape}. Pass at least one draw.")
    bad = ~np.isfinite(draws.values)
    if finite and bad.any():
        first = np.unravel_index(bad.argmax(), bad.shape)
        place = ", ".join(f"{dim} {index}" for dim, index in zip((*SAMPLE_DIMS, *draws.dims), first, strict=True))
        raise ModelError(
            f"{draws.title} are NaN or infinite in {bad.sum()} of {bad.size} cells; the first is {draws.values[first]} "
            f"at {place}. Fix what produced them, or select the elements that are finite."
        )
