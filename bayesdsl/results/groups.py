"""Diagnostics for many chains, which may be short: they compare chains, and need no long stretch of any one.

Many chains start in groups, each from one point. What the groups still differ by is owed to their starts (Margossian,
Hoffman, Sountsov, Riou-Durand, Vehtari and Gelman, 2024).
"""

import math

import numpy as np
from scipy.stats import rankdata

from bayesdsl.numerics.arrays import HostArray
from bayesdsl.results.autocorrelation import Floats

MANY_CHAINS = 64
GROUPS = 16
"""Chain c is in group c % GROUPS."""

_FALSE_ALARMS = 1e-4


def are_many(chains: int) -> bool:
    return chains >= MANY_CHAINS


def start_count(chains: int) -> int:
    return GROUPS if are_many(chains) else chains


class GroupedChains:
    """The moments of `series`, which is (scalar, chain, draw). A constant scalar gives NaN throughout."""

    def __init__(self, series: Floats) -> None:
        self._series = series - series[:, :1, :1]  # so that the variance of a constant is exactly 0
        self._means = self._series.mean(axis=2, dtype=np.float64)
        self._within = self._series.var(axis=2, dtype=np.float64).mean(axis=1)

    def r_hat(self) -> Floats:
        """Nested R-hat, less the part that sound groups of this size would show. So one threshold serves any size."""
        count, chains, length = self._series.shape
        size = chains // GROUPS
        means = self._means[:, : size * GROUPS].reshape(count, size, GROUPS)
        between_groups, between_chains = means.mean(axis=1).var(axis=1, ddof=1), means.var(axis=1, ddof=1).mean(axis=1)
        within_groups = between_chains + self._within * length / max(length - 1, 1)
        with np.errstate(divide="ignore", invalid="ignore"):
            r_hat: Floats = np.sqrt(1 + (between_groups - between_chains / size) / within_groups)
        return r_hat

    def effective_size(self) -> Floats:
        """From the spread of the chains' means, which are independent however short and slow the chains are."""
        _, chains, length = self._series.shape
        between = self._means.var(axis=1, ddof=1)
        with np.errstate(divide="ignore", invalid="ignore"):
            size: Floats = chains * (self._within + between) / between
        return size.clip(max=chains * length * math.log10(chains * length))

    def drift(self) -> Floats:
        """The z-score of the chains' common change from their first half to their second."""
        half = self._series.shape[2] // 2
        change = self._series[:, :, ::-1][:, :, :half].sum(axis=2) - self._series[:, :, :half].sum(axis=2)
        return np.abs(_z_score(change))


def memory(earlier: HostArray, later: HostArray) -> Floats:
    """The z-score of the correlation across chains between two arrays of (chain, ...), for each scalar.

    Values show a few chains that lie far off, and ranks are not swamped by heavy tails.
    """
    pair = np.stack([earlier, later], dtype=float).reshape(2, len(earlier), -1).swapaxes(1, 2)
    scores = []
    with np.errstate(all="ignore"):
        for form in (pair - pair[:, :, :1], rankdata(pair, axis=2)):
            centred = form - form.mean(axis=2, keepdims=True)
            scores.append(_z_score((centred / np.abs(centred).max(axis=2, keepdims=True)).prod(axis=0)))
    return np.asarray(np.maximum(*scores)).reshape(earlier.shape[1:])


def largest_z_by_chance(scalars: int) -> float:
    return math.sqrt(2 * math.log(max(scalars, 1) / _FALSE_ALARMS))


def _z_score(terms: Floats) -> Floats:
    """A sum over its own root sum of squares, whose tails are light even where the terms' are not. 0 if undefined."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(np.nan_to_num(terms.sum(axis=1) / np.sqrt((terms**2).sum(axis=1))))
