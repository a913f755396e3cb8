"""The summary table of draws: which scalars have a row, and the figures of each."""

import itertools
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import pandas as pd
import xarray as xr

from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray, element_name, positions
from bayesdsl.numerics.batching import batch_size, batches
from bayesdsl.results.angles import circular_mean, origin_of, unwrapped
from bayesdsl.results.compact import as_held
from bayesdsl.results.diagnostics import diagnose, mcse_mean
from bayesdsl.results.elements import AxisLabels, find_elements, labels_of

_COLUMNS = ("mean", "sd", "q05", "median", "q95", "mcse", "ess_bulk", "ess_tail", "r_hat")
_NUMBERS_AT_ONCE = 2**20
_ROUNDING = 1e-6


def summary(
    sites: Mapping[str, xr.DataArray], names: str | Iterable[str], cells_of: Callable[[str], HostArray]
) -> pd.DataFrame:
    """`cells_of` marks the cells of a site that may have rows. An element that is asked for by name always has one."""
    wanted = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not wanted or not all(isinstance(name, str) for name in wanted):
        raise ModelError(
            f"names must be the name of a site or a list of names, as in {list(sites)[:2]}; got {names!r}."
        )
    arrays, tables = dict(sites), []
    shapes = {name: each.shape[2:] for name, each in arrays.items()}
    labels = {name: list(map(AxisLabels, shapes[name], labels_of(each))) for name, each in arrays.items()}
    found = [find_elements(text, shapes, labels) for text in wanted]
    for name, run in itertools.groupby(found, key=lambda each: each[0]):
        site, numbers = arrays[name], positions(shapes[name])
        if not site.sizes["draw"]:
            raise ModelError("There are no draws yet. Call bd.fit again with the same checkpoint= to make them.")
        places = [np.ravel(numbers[index or cells_of(name) & informative_cells(site)]) for _, index in run]
        tables.append(_table(name, site, pd.unique(np.concatenate(places)), labels[name]))
    return pd.concat(tables)


def informative_cells(site: xr.DataArray) -> HostArray:
    """False for the diagonal and lower half of a correlation matrix, and for the constant cells of a Cholesky factor.

    They are told from the draws, so that a matrix which the model computes, as `L @ L.T`, counts too.
    """
    shape = site.shape[2:]
    if len(shape) < 2 or shape[-1] != shape[-2] or shape[-1] < 2 or site.dtype.kind != "f" or not site.size:
        return np.ones(shape, bool)
    draws, upper = as_held(site), np.triu(np.ones(shape[-2:], bool), 1)

    def always(holds: Callable[[HostArray], HostArray]) -> bool:
        """The first draw settles it for most sites."""
        return bool(holds(draws[0, :1]).all()) and all(holds(draws[chain]).all() for chain in range(len(site)))

    def is_one(values: HostArray) -> HostArray:
        return np.asarray(np.abs(values - 1) < _ROUNDING)

    kept = np.ones(shape[-2:], bool)
    if always(lambda x: x[..., upper] == 0) and always(lambda x: x.diagonal(0, -2, -1) > 0):
        kept = ~upper
        kept[0, 0] = not always(lambda x: is_one(x[..., 0, 0]))
    elif always(lambda x: is_one(x.diagonal(0, -2, -1))) and always(lambda x: is_one(1 + x - x.swapaxes(-2, -1))):
        kept = upper
    return np.broadcast_to(kept, shape)


def _table(name: str, site: xr.DataArray, places: HostArray, labels: list[AxisLabels]) -> pd.DataFrame:
    draws, count, shape = as_held(site), site.shape[0] * site.shape[1], site.shape[2:]
    table, is_whole = np.empty((len(places), len(_COLUMNS))), np.array_equal(places, positions(shape).ravel())
    for batch in batches(len(places), batch_size(count, len(places), _NUMBERS_AT_ONCE)):
        table[batch] = _figures(draws.columns(batch if is_whole else places[batch]), origin_of(site))
    axes = [np.array(axis.printed, object) for axis in labels]
    entries = [axis[at] for axis, at in zip(axes, np.unravel_index(places, shape), strict=True)] if shape else []
    rows = [element_name(name, at) for at in zip(*entries, strict=True)] if shape else [name] * len(places)
    return pd.DataFrame(table, pd.Index(rows), list(_COLUMNS))


@np.errstate(all="ignore")
def _figures(draws: HostArray, origin: float | None) -> HostArray:
    """The `_COLUMNS` of each scalar of (chain, draw, scalar). With an `origin`, they are angles."""
    draws = draws if origin is None else unwrapped(draws, origin)
    found, rows = diagnose(draws), draws.reshape(-1, draws.shape[2]).T.astype(float, order="C")
    if origin is None:
        mean, sd, mcse = rows.mean(axis=1), rows.std(axis=1, ddof=min(1, rows.shape[1] - 1)), mcse_mean(draws)
    else:
        mean = circular_mean(draws, origin)
        spread = 2 * (np.sin((draws - mean) / 2) ** 2).mean(axis=(0, 1))  # 1 - R, with all its digits
        sd, mcse = np.sqrt(-2 * np.log1p(-spread)), mcse_mean(np.sin(draws - mean)) / (1 - spread)
    rows.sort(axis=1)  # which is quicker than selecting from many ties
    quantiles = np.quantile(rows, [0.05, 0.5, 0.95], axis=1, overwrite_input=True)
    return np.column_stack([mean, sd, *quantiles, mcse, found.ess_bulk, found.ess_tail, found.r_hat])
