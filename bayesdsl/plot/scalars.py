"""Anyone's draws as named scalars; which of them to show, over what range, and with what density."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import scipy
import xarray as xr

from bayesdsl.decision import hpd
from bayesdsl.decision.regions.region import Region
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray, element_name
from bayesdsl.results.angles import ORIGIN, unwrapped
from bayesdsl.results.draws import DrawArray, as_draws, columns_by_chain, read_draws
from bayesdsl.results.elements import as_printed, find_element
from bayesdsl.results.posteriors import sites_of
from bayesdsl.results.summary import informative_cells

Names = str | Iterable[str] | None

_BINS = 1024
_REACH = 0.4  # how far a tail is followed, against the width of the bulk


@dataclass(frozen=True, eq=False)
class Scalar:
    site: str
    labels: tuple[str, ...]
    chains: HostArray
    """(chain, draw)"""
    origin: float | None = None
    """The start of the turn, if the draws are angles."""

    @property
    def on_a_line(self) -> "Scalar":
        """Angles are moved by whole turns to lie around their mean direction."""
        return self if self.origin is None else Scalar(self.site, self.labels, unwrapped(self.chains, self.origin))

    @property
    def name(self) -> str:
        return element_name(self.site, self.labels)

    def hpd(self, prob: float, **options: Any) -> Region:
        draws = as_draws(self.chains, chains=True).rename(self.name)
        draws.encoding[ORIGIN] = self.origin
        region = hpd(draws, prob, **options)
        assert isinstance(region, Region)
        return region


def read_scalars(source: Any, names: Names = None) -> list[Scalar]:
    """`names` picks sites, or elements such as "b[2]"."""
    sites = sites_of(source)
    if sites is None:
        site = read_draws(source, finite=False)
        sites = {site.name or "draws": source}
    else:
        sites = columns_by_chain(sites)
    wanted = list(sites) if names is None else [names] if isinstance(names, str) else list(names)
    observed = source.observed if isinstance(getattr(source, "observed", None), xr.Dataset) else {}
    found: list[Scalar] = []
    for name in wanted:
        found += _cells(sites[name], name, observed.get(name)) if name in sites else [_element(sites, str(name))]
    if not found:
        raise ModelError("There are no draws to plot. Pass a fit, or the draws of a site, as in fit['name'].")
    return found


def _cells(draws: Any, name: Any, observed: xr.DataArray | None) -> list[Scalar]:
    """Without the cells that do not exist, as in ragged data, and those of an imputed site that were observed."""
    if not np.size(draws):
        return []
    site = read_draws(draws, name=name, finite=False)
    flat = site.values.reshape(*site.values.shape[:2], -1)
    shown = ~np.isnan(flat).all(axis=(0, 1))
    if not shown.any() or (shown & ~np.isfinite(flat).all(axis=(0, 1))).any():
        read_draws(draws, name=name)  # refuses, and names the cell
    if observed is not None:
        shown &= np.isnan(observed.to_numpy().ravel())
    shown &= informative_cells(xr.DataArray(site.values)).ravel()
    labels = product(*_labels(site))
    return [Scalar(str(name), at, flat[..., cell], site.origin) for cell, at in enumerate(labels) if shown[cell]]


def _element(sites: Mapping[Any, Any], text: str) -> Scalar:
    read = {
        name: read_draws(each, name=name, finite=False) for name, each in sites.items() if text.startswith(f"{name}[")
    }
    shapes = {str(name): read[name].shape if name in read else () for name in sites}
    name, index = find_element(text, shapes, {name: _indexes(site) for name, site in read.items()})
    site, at = read[name], tuple(labels[k] for labels, k in zip(_labels(read[name]), index, strict=True))
    chains = read_draws(
        as_draws(np.moveaxis(site.values, (0, 1), (-2, -1))[index], chains=True), name=text
    ).values  # refuses NaN
    return Scalar(name, at, chains, site.origin)


def _indexes(site: DrawArray) -> list[pd.Index]:
    return [
        pd.Index(site.coords[dim].values, tupleize_cols=False) if dim in site.coords else pd.RangeIndex(size)
        for dim, size in zip(site.dims, site.shape, strict=True)
    ]


def _labels(site: DrawArray) -> list[list[str]]:
    return [as_printed(index) for index in _indexes(site)]


def fair_share(scalars: list[Scalar], most: int) -> tuple[list[Scalar], str]:
    """The first elements of every site, so that a long one crowds out no other; and a note of what is left out."""
    if len(scalars) <= most:
        return scalars, ""
    places = pd.Series([each.site for each in scalars]).to_frame("site").groupby("site").cumcount().to_numpy()
    kept = np.sort(np.argsort(places, kind="stable")[:most])
    note = f"{most} of {len(scalars):,} scalars. Pick others with names=, or see all with bd.plot.forest."
    return [scalars[k] for k in kept], note


def is_whole(values: HostArray) -> bool:
    return bool((values == np.round(values)).all() and np.abs(values).max() < 2**52)


def thinned(rows: HostArray, most: int) -> HostArray:
    """Chosen at random, as even steps could keep to one phase of many short chains."""
    if len(rows) <= most:
        return rows
    return rows[np.sort(np.random.default_rng(0).choice(len(rows), most, replace=False))]


def window(values: HostArray, bulk: tuple[float, float] | None = None) -> tuple[float, float]:
    """From the least value to the greatest, but for tails that would squeeze the bulk out of sight."""
    low, high = np.quantile(values, [0.025, 0.975]).tolist()
    if bulk is not None:
        low, high = min(low, bulk[0]), max(high, bulk[1])
    reach = _REACH * (high - low) or math.inf
    return max(float(values.min()), low - reach), min(float(values.max()), high + reach)


def density(
    values: HostArray, low: float, high: float, effective: float, circular: bool = False
) -> tuple[HostArray, HostArray]:
    """A kernel estimate, reflected at the ends so that it neither crosses a bound nor sags at one."""
    ordered, step = np.sort(values), (high - low) / _BINS
    counts = np.histogram((ordered - low) / (high - low), _BINS, (0, 1))[0]
    # The width suits the sharpest mode, which the overall spread would blur where there are several modes.
    tenth = max(1, len(ordered) // 10)
    spread = 4 * np.min(ordered[tenth:] - ordered[:-tenth], initial=high - low)
    gaps = np.diff(np.unique(ordered))
    width = max(1.1 * spread * effective**-0.2, 1.5 * step, float(np.median(gaps)) if gaps.size else 0)
    densities = scipy.ndimage.gaussian_filter1d(
        counts / (len(ordered) * step), min(width / step, _BINS), mode="wrap" if circular else "reflect"
    )
    return np.linspace(low, high, _BINS), densities


def bin_edges(low: float, high: float, most: int, whole: bool) -> HostArray:
    """For integers, every bin holds the same number of them."""
    if whole or low == high:
        first, last = (math.floor(low), math.ceil(high)) if whole else (low, high)
        width = math.ceil((last - first + 1) / most)
        return np.asarray(first - 0.5 + width * np.arange(math.ceil((last - first + 1) / width) + 1))
    return np.linspace(low, high, most + 1)


def quantiles(values: HostArray, prob: float, axis: int | None = None) -> HostArray:
    """The median, the ends of the outer band, and those of the inner."""
    return np.asarray(
        np.quantile(values, [0.5, (1 - prob) / 2, (1 + prob) / 2, 0.25, 0.75], axis, method="inverted_cdf")
    )
