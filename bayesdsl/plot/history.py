"""A forecast joined to the data that came before it."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesdsl.numerics.arrays import HostArray
from bayesdsl.plot.replicates import Predictions
from bayesdsl.predictive.predict import history_of


@dataclass(frozen=True, eq=False)
class Forecast:
    outcome: Predictions
    """Its replicates are NaN at past times that were not predicted."""
    data: HostArray
    x: Any
    is_ahead: HostArray
    series: Any = None
    """The label of each cell's series, if there are several."""


def as_forecast(outcome: Predictions, seen: Any, x: Any) -> Forecast | None:
    """None unless something shows that the predictions go on from the data. More rows alone may be other rows."""
    return _by_labels(outcome, seen, x) or _by_record(outcome, seen, x)


def _by_record(outcome: Predictions, seen: Any, x: Any) -> Forecast | None:
    """`bd.predict` keeps the fitted data with predictions whose rows begin with the fitted rows."""
    cells = outcome.cells
    if (history := cells.coords.get(history_of(outcome.name))) is None:
        return None
    history = history.broadcast_like(cells).transpose(*cells.dims)
    is_seen = {dim: history.notnull().any([each for each in cells.dims if each != dim]) for dim in cells.dims}
    dims = [dim for dim, flags in is_seen.items() if flags.any() and not flags[-1]]
    is_whole = seen is not None and np.shape(seen) == cells.shape
    if len(dims) != 1 or (is_whole and x is None):
        return None
    length = 1 + np.flatnonzero(is_seen[dims[0]])[-1]
    ahead = xr.DataArray(np.arange(cells.sizes[dims[0]]) >= length, dims=dims).broadcast_like(cells)
    x, is_ahead = _steps(cells, dims[0]) if x is None else x, ahead.transpose(*cells.dims).to_numpy().ravel()
    times = outcome.column(x, "x")
    is_text = pd.api.types.infer_dtype(times) in ("string", "categorical")
    if times[is_ahead].isin(times[~is_ahead]).any() or not (is_text or times[~is_ahead].max() < times[is_ahead].min()):
        return None if is_whole else Forecast(outcome, history.to_numpy().ravel(), x, np.zeros(cells.size, bool))
    data = outcome.data(seen) if is_whole else history.to_numpy().ravel()
    others = [outcome.column(cells[dim], "by").astype(str) for dim in cells.dims if dim != dims[0]]
    series = others[0].str.cat(others[1:], ", ") if len(others) > 1 else next(iter(others), None)
    return Forecast(outcome, data, x, is_ahead, series)


def _steps(cells: xr.DataArray, dim: Any) -> xr.DataArray:
    """Named for the axis, unless that name was made up."""
    return cells[dim].rename("step" if re.search(r"dim_\d+$", str(dim)) else dim)


def _by_labels(outcome: Predictions, seen: Any, x: Any) -> Forecast | None:
    """The data are indexed by time, and the predictions' times go on from theirs."""
    cells = outcome.cells
    if cells.ndim != 1 or not isinstance(seen, pd.Series | xr.DataArray) or seen.ndim != 1:
        return None
    past = seen if isinstance(seen, pd.Series) else seen.to_series()
    if x is None and past.index.name != cells.dims[0]:
        return None
    times = pd.Index(outcome.column(_steps(cells, cells.dims[0]) if x is None else x, "x"))
    are_dates = [each.inferred_type in ("datetime64", "date", "period") for each in (times, past.index)]
    are_numbers = all(each.dtype.kind in "iuf" for each in (times, past.index))
    if not (all(are_dates) or are_numbers) or not past.index.is_unique or not times.is_unique:
        return None
    # Row numbers are no times, unless they are those of a slice of the very predictions.
    are_rows = are_numbers and (past.index.name is None or past.index.equals(pd.RangeIndex(len(past))))
    if are_rows and (x is not None or times[0] == 0 or history_of(outcome.name) not in cells.coords):
        return None
    whole = past.index.append(times[~times.isin(past.index)])
    if len(whole) == len(past) or not whole[-len(times) :].equals(times) or not whole.is_monotonic_increasing:
        return None
    padded = np.pad(outcome.replicates, [(0, 0), (len(whole) - len(times), 0)], constant_values=np.nan)
    longer = replace(outcome, replicates=padded, cells=xr.DataArray(np.zeros(len(whole)), dims=cells.dims))
    data = longer.data(past.reindex(whole).reset_index(drop=True))
    x = pd.Series(whole, name=times.name or past.index.name)
    return Forecast(longer, data, x, np.arange(len(whole)) >= len(past))
