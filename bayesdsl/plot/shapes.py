"""The range worth showing of a sample, and its density there."""

import math

import numpy as np
from scipy.ndimage import gaussian_filter1d

from bayesdsl.numerics.arrays import HostArray

_BINS = 1024
_REACH = 0.4  # how far a tail is followed, against the width of the bulk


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
    # The width suits the sharpest peak, which the overall spread would blur where there are several modes.
    tenth = max(1, len(ordered) // 10)
    spread = 4 * np.min(ordered[tenth:] - ordered[:-tenth], initial=high - low)
    gaps = np.diff(np.unique(ordered))
    width = max(1.1 * spread * effective**-0.2, 1.5 * step, float(np.median(gaps)) if gaps.size else 0)
    heights = gaussian_filter1d(
        counts / (len(ordered) * step), min(width / step, _BINS), mode="wrap" if circular else "reflect"
    )
    return np.linspace(low, high, _BINS), heights


def bin_edges(low: float, high: float, most: int, whole: bool) -> HostArray:
    """For integers, every bin holds the same number of them."""
    if whole or low == high:
        first, last = (math.floor(low), math.ceil(high)) if whole else (low, high)
        width = math.ceil((last - first + 1) / most)
        return np.asarray(first - 0.5 + width * np.arange(math.ceil((last - first + 1) / width) + 1))
    return np.linspace(low, high, most + 1)
