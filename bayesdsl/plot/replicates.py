"""The predictions of one outcome, matched cell by cell with its data and predictors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesdsl.errors import ModelError
from bayesdsl.language.columns import to_column
from bayesdsl.language.outcomes import categories_of
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.plot import scalars
from bayesdsl.predictive.predict import bounds_of, existence_of
from bayesdsl.results.draws import columns_by_chain, is_reordering, read_draws
from bayesdsl.results.posteriors import sites_of

_MOST_REPLICATES, _FEWEST_REPLICATES = 4000, 100
_MOST_VALUES = 4_000_000


@dataclass(frozen=True, eq=False)
class Predictions:
    name: str
    replicates: HostArray
    """(replicate, cell)"""
    cells: xr.DataArray
    """The shape and labels of one replicate."""
    categories: list[Any] | None
    """The labels of 0, 1, 2 and so on, for an ordered outcome."""
    origin: float | None = None
    """The start of the turn, if the outcome is an angle."""

    @property
    def bounds(self) -> HostArray | None:
        """As (2, cell), if the model censors it."""
        if not set(names := bounds_of(self.name)) <= set(self.cells.coords):
            return None
        return np.stack([self.cells[name].broadcast_like(self.cells).to_numpy().ravel() for name in names])

    @property
    def is_weighted(self) -> bool:
        return f"{self.name} (weights)" in self.cells.coords

    def column(self, given: Any, what: str) -> pd.Series:
        return column(self.cells, self.name, given, what)

    def named(self, given: Any, observed: Any, what: str) -> Any:
        """Text names an axis of the predictions, or a column of the frame that holds the data."""
        if not isinstance(given, str):
            return given
        if isinstance(observed, pd.DataFrame) and given in observed:
            return observed[given]
        if given in (*self.cells.dims, *self.cells.coords):
            return self.cells[given]
        raise ModelError(
            f"{what}={given!r} is not an axis of {self.name!r}, and predictions do not keep the model's other data. "
            f"Pass the column itself, as in {what}=data[{given!r}]."
        )

    def data(self, seen: Any) -> HostArray:
        """NaN where nothing was observed."""
        if seen is None:
            return np.full(self.cells.size, np.nan)
        values = column(self.cells, self.name, seen, "observed", exactly=True)
        if _declared_order(seen) and self.categories:
            codes = pd.Index(self.categories).get_indexer(values)
            if (unknown := values[(codes < 0) & values.notna()]).size:
                raise ModelError(f"observed has {unknown.iloc[0]!r}, which is not a category of {self.name!r}.")
            return np.where(codes < 0, np.nan, codes)
        try:
            return np.asarray(pd.to_numeric(values).to_numpy(float, na_value=np.nan))
        except (ValueError, TypeError) as error:
            raise ModelError(f"observed must hold numbers, as the predictions of {self.name!r} do: {error}.") from error


def column(cells: xr.DataArray, name: str, given: Any, what: str, exactly: bool = False) -> pd.Series:
    """One value a cell. A DataArray is matched by its dims and labels, and so is a Series indexed by level."""
    levels = cells.indexes.get(cells.dims[0]) if cells.ndim == 1 else None
    if isinstance(given, pd.Series) and levels is not None and is_reordering(given.index, levels):
        # Whole numbers may be the row numbers of a sorted frame, which the model took in the order that it stood.
        given = given.reindex(levels) if levels.dtype.kind != "i" or given.index.name == levels.name else given
    try:
        if isinstance(given, xr.DataArray) and set(given.dims) <= set(cells.dims):
            given = _matched(given, cells)
        values = np.ma.filled(given.astype(float), np.nan) if np.ma.is_masked(given) else given
        if np.shape(values) == cells.shape and isinstance(values, pd.Series):
            return values.reset_index(drop=True)
        values = np.array(values, dtype=object) if isinstance(values, list) else np.asarray(values)
        if exactly and values.shape != cells.shape:
            raise ValueError
        return pd.Series(
            np.broadcast_to(values, cells.shape).ravel(), name=getattr(given, "name", None)
        ).infer_objects()
    except (ValueError, KeyError) as error:
        raise ModelError(
            f"{what} has shape {np.shape(given)}, which does not match the shape {cells.shape} of {name!r}. Give one "
            "value for each row, with the same labels."
            + " Put NaN in rows that have no data, or leave observed out to plot the predictions alone."
            * exactly
        ) from error


def data_of(observed: Any, name: str) -> Any:
    """One outcome's part of a fit, a frame or a mapping. Anything else is its data already."""
    if (named := _observed_sites(observed)) is None:
        return observed
    if name not in named:
        raise ModelError(f"observed has no data for {name!r}, only for {list(named)}. Choose the outcome with name=.")
    return named[name]


def _declared_order(seen: Any) -> list[Any] | None:
    if not hasattr(getattr(seen, "dtype", None), "categories") or not (own := to_column(seen)).is_ordered:  # type: ignore[attr-defined]
        return None
    return list(own.levels)  # type: ignore[attr-defined]


def _categories(name: str, predicted: Any, observed: Any, replicates: HostArray) -> list[Any] | None:
    for source in (predicted, observed):
        if (labels := getattr(getattr(source, "dataset", None), "indexes", {}).get(categories_of(name))) is not None:
            return list(labels)
    labels = _declared_order(data_of(observed, name))
    return labels if labels and np.isin(replicates[~np.isnan(replicates)], range(len(labels))).all() else None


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


def _only_outcome(sites: Mapping[Any, Any], observed: Any) -> Any:
    if (named := _observed_sites(observed)) is not None:
        fitting = [each for each in sites if each in named]
    else:
        outcomes = [each for each in sites if "predictive" in getattr(sites[each], "attrs", {}).get("arviz_group", "")]
        alike = [each for each in sites if observed is not None and np.shape(sites[each])[2:] == np.shape(observed)]
        fitting = [each for each in outcomes if each in alike] or outcomes or alike or list(sites)
    if len(fitting) != 1:
        raise ModelError(
            f"Say which outcome to plot with name=, choosing from {fitting or list(sites)}. The first argument should "
            "be the result of bd.predict(m, fit)."
        )
    return fitting[0]


def read_outcome(predicted: Any, observed: Any, name: str | None) -> Predictions:
    whole, sites = predicted, sites_of(getattr(predicted, "posterior_predictive", predicted))
    if sites is not None:
        sites = columns_by_chain(sites)
        name = _only_outcome(sites, observed) if name is None else name
        if name not in sites:
            raise ModelError(f"There are no predictions of {name!r}, only of {list(sites)}.")
        predicted = sites[name]
    site = read_draws(predicted, name=name, finite=False)
    flat = site.values.reshape(site.count, -1)
    most = int(np.clip(_MOST_VALUES // flat.shape[1], _FEWEST_REPLICATES, _MOST_REPLICATES))
    replicates = scalars.thinned(flat, most).astype(float)
    absent = np.isnan(replicates).all(axis=0)
    if absent.all() or not np.isfinite(replicates[:, ~absent]).all():
        read_draws(predicted, name=name)  # refuses, and names the cell
    cells = xr.DataArray(np.zeros(site.shape), dims=site.dims, coords=site.coords)
    if (exists := cells.coords.get(existence_of(str(site.name)))) is not None:
        replicates[:, ~exists.broadcast_like(cells).to_numpy().ravel()] = np.nan
    name = str(site.name or "outcome")
    return Predictions(name, replicates, cells, _categories(name, whole, observed, replicates), site.origin)
