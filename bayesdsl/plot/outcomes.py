"""Predictions, data and predictors, matched cell by cell."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.plot import shapes
from bayesdsl.results.chain_order import columns_by_chain, is_reordering
from bayesdsl.results.draws import read_draws
from bayesdsl.results.posteriors import sites_of
from bayesdsl.sampling.prediction.cells import bounds_of, existence_of

_MOST_REPLICATES, _FEWEST_REPLICATES = 4000, 100
_MOST_VALUES = 4_000_000


@dataclass(frozen=True, eq=False)
class Outcome:
    name: str
    replicates: HostArray
    """(replicate, cell)"""
    cells: xr.DataArray
    """The shape and labels of one replicate."""

    @property
    def bounds(self) -> HostArray | None:
        """As (2, cell), if the model censors it."""
        if not set(names := bounds_of(self.name)) <= set(self.cells.coords):
            return None
        return np.stack([self.cells[name].broadcast_like(self.cells).to_numpy().ravel() for name in names])

    def column(self, given: Any, what: str, exactly: bool = False) -> pd.Series:
        """One value a cell. A DataArray is matched by its dims and labels, and so is a Series indexed by level."""
        levels = self.cells.indexes.get(self.cells.dims[0]) if self.cells.ndim == 1 else None
        if isinstance(given, pd.Series) and levels is not None and is_reordering(given.index, levels):
            # Whole numbers may be the row numbers of a sorted frame, which the model took in the order that it stood.
            given = given.reindex(levels) if levels.dtype.kind != "i" or given.index.name == levels.name else given
        try:
            if isinstance(given, xr.DataArray) and set(given.dims) <= set(self.cells.dims):
                given = _matched(given, self.cells)
            values = np.ma.filled(given.astype(float), np.nan) if np.ma.is_masked(given) else given
            if np.shape(values) == self.cells.shape and isinstance(values, pd.Series):
                return values.reset_index(drop=True)
            values = np.array(values, dtype=object) if isinstance(values, list) else np.asarray(values)
            if exactly and values.shape != self.cells.shape:
                raise ValueError
            return pd.Series(
                np.broadcast_to(values, self.cells.shape).ravel(), name=getattr(given, "name", None)
            ).infer_objects()
        except (ValueError, KeyError) as error:
            raise ModelError(
                f"{what} has shape {np.shape(given)}, and does not match the cells of {self.name!r}, which have shape "
                f"{self.cells.shape}. Give one value for each predicted row, with the same labels. For new rows that "
                "have no data, leave observed out."
            ) from error

    def data(self, observed: Any) -> HostArray:
        """NaN where nothing was observed."""
        if observed is None:
            return np.full(self.cells.size, np.nan)
        if (named := _observed_sites(observed)) is not None:
            if self.name not in named:
                raise ModelError(f"There are no data for {self.name!r}; there are for {list(named)}. Pick with name=.")
            observed = named[self.name]
        column = self.column(observed, "observed", exactly=True)
        try:
            return np.asarray(pd.to_numeric(column).to_numpy(float, na_value=np.nan))
        except (ValueError, TypeError) as error:
            raise ModelError(f"observed must hold numbers, as {self.name!r} does: {error}.") from error


def _matched(given: xr.DataArray, cells: xr.DataArray) -> xr.DataArray:
    if any(size != cells.sizes[dim] for dim, size in given.sizes.items()):
        raise ValueError
    reordered = {
        dim: cells.indexes[dim]
        for dim, index in given.indexes.items()
        if dim in cells.indexes and not index.equals(cells.indexes[dim])
    }
    return given.sel(reordered).broadcast_like(cells).transpose(*cells.dims)


def _observed_sites(observed: Any) -> Any:
    if not isinstance(observed, xr.DataArray | xr.Dataset | pd.DataFrame | pd.Series):
        observed = getattr(observed, "observed", getattr(observed, "observed_data", observed))
    return sites_of(observed)


def read_outcome(predicted: Any, observed: Any, name: str | None) -> Outcome:
    sites = sites_of(getattr(predicted, "posterior_predictive", predicted))
    if sites is not None:
        sites = columns_by_chain(sites)
        if name is None:
            named = _observed_sites(observed)
            fitting = [
                each
                for each in sites
                if (
                    each in named
                    if named is not None
                    else observed is None or np.shape(sites[each])[2:] == np.shape(observed)
                )
            ]
            if len(fitting) != 1:
                raise ModelError(
                    f"Say which outcome to plot with name=, from {fitting or list(sites)}. The predictions are those "
                    "of bd.predict(m, fit)."
                )
            name = fitting[0]
        if name not in sites:
            raise ModelError(f"There are no predictions of {name!r}; there are of {list(sites)}.")
        predicted = sites[name]
    site = read_draws(predicted, name=name, finite=False)
    flat = site.values.reshape(site.count, -1)
    most = int(np.clip(_MOST_VALUES // flat.shape[1], _FEWEST_REPLICATES, _MOST_REPLICATES))
    replicates = shapes.thinned(flat, most).astype(float)
    absent = np.isnan(replicates).all(axis=0)
    if absent.all() or not np.isfinite(replicates[:, ~absent]).all():
        read_draws(predicted, name=name)  # refuses, and names the cell
    cells = xr.DataArray(np.zeros(site.shape), dims=site.dims, coords=site.coords)
    if (exists := cells.coords.get(existence_of(str(site.name)))) is not None:
        replicates[:, ~exists.broadcast_like(cells).to_numpy().ravel()] = np.nan
    return Outcome(str(site.name or "outcome"), replicates, cells)
