"""Nested R-hat, and other diagnostics for many short chains. They compare chains, and need no long stretch of one.

Many chains start in groups, each from one point. What the groups still differ by is owed to their starts (Margossian,
Hoffman, Sountsov, Riou-Durand, Vehtari and Gelman, 2024).
"""

import math

import numpy as np
from scipy.special import fdtrc, gammainc

from bayesdsl.numerics.arrays import HostArray
from bayesdsl.results.split_chains import DRAWS_IN_CACHE, Floats, places_from_each_end

_MANY_CHAINS = 64
GROUPS = 16
"""Chain c is in group c % GROUPS."""

_FALSE_ALARMS = 1e-4
_FEW_CHAINS = 32


def are_many(chains: int) -> bool:
    return chains >= _MANY_CHAINS


def start_count(chains: int) -> int:
    return GROUPS if are_many(chains) else chains


class GroupedChains:
    """The moments of `series`, which is (scalar, chain, draw). A constant scalar gives NaN throughout."""

    def __init__(self, series: Floats) -> None:
        self._series = series - series[:, :1, :1]  # so that the variance of a constant is exactly 0
        self._means = self._series.mean(axis=2, dtype=np.float64)
        self._within = self._series.var(axis=2, dtype=np.float64).mean(axis=1)

    def _variances(self) -> tuple[Floats, Floats, int]:
        """Of the groups' means, and of the chains' means within a group; and the size of a group."""
        size = self._means.shape[1] // GROUPS
        means = self._means[:, : size * GROUPS].reshape(-1, size, GROUPS)
        return means.mean(axis=1).var(axis=1, ddof=1), means.var(axis=1, ddof=1).mean(axis=1), size

    def r_hat(self) -> Floats:
        """Nested R-hat, less the part that sound groups of this size would show. So one threshold serves any size."""
        (between_groups, between_chains, size), length = self._variances(), self._series.shape[2]
        within_groups = between_chains + self._within * length / max(length - 1, 1)
        with np.errstate(divide="ignore", invalid="ignore"):
            r_hat: Floats = np.sqrt(1 + (between_groups - between_chains / size) / within_groups)
        return r_hat

    def agreement(self) -> Floats:
        """The chance that sound groups would differ as much, by the F test."""
        between_groups, between_chains, size = self._variances()
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.asarray(fdtrc(GROUPS - 1, GROUPS * (size - 1), size * between_groups / between_chains))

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


def remembers(earlier: HostArray, later: HostArray, scalars: int, caution: float = 1.0) -> HostArray:
    """Whether chains keep their places, for each of some scalars among `scalars` in all.

    `earlier` is (chain, time, ...) at a few times far apart, and `later` is (chain, ...). `caution` multiplies the rate
    of false alarms.
    """
    flags = []
    for times in _in_chunks(np.concatenate([earlier, later[:, None]], axis=1, dtype=float)):
        from_below, from_above = (places / len(later) for places in places_from_each_end(times.swapaxes(1, 2)))
        correlation = _z_score((from_below[:, [0, -1]] - from_above[:, [0, -1]]).prod(axis=1))
        in_a_tail = np.minimum(*(_chance_of_staying(ranks[:, :-1]) for ranks in (from_below, from_above)))
        flags.append(
            (correlation > largest_z_by_chance(scalars / caution)) | (in_a_tail * scalars < caution * _FALSE_ALARMS)
        )
    return np.concatenate(flags).reshape(later.shape[1:])


def _in_chunks(draws: HostArray) -> list[HostArray]:
    """(chain, time, ...) as arrays of (scalar, chain, time) that stay in cache."""
    series = np.moveaxis(draws.reshape(*draws.shape[:2], -1), 2, 0)
    return np.array_split(series, min(1 + series.size // DRAWS_IN_CACHE, len(series)))


def _chance_of_staying(ranks: Floats) -> Floats:
    """That a few chains would be as far out at every time, if the times were independent.

    Even one chain that is stuck far away spoils a mean, and hardly shows in a correlation.
    """
    _, times, chains = ranks.shape
    furthest = np.sort(ranks.max(axis=1), axis=1)[:, :_FEW_CHAINS]
    order = np.arange(1, _FEW_CHAINS + 1)
    return np.asarray((gammainc(order, chains * furthest**times) * order**2).min(axis=1))


def drifts(draws: HostArray, scalars: int) -> HostArray:
    """Whether (chain, time, ...) moves in place or spread, for each of some scalars among `scalars` in all."""
    scores = []
    for series in _in_chunks(draws):
        ranks = np.subtract(*places_from_each_end(series.reshape(len(series), -1)), dtype=float).reshape(series.shape)
        scores.append(np.maximum(GroupedChains(ranks).drift(), GroupedChains(np.abs(ranks)).drift()))
    return (np.concatenate(scores) > largest_z_by_chance(2 * scalars)).reshape(draws.shape[2:])


def largest_z_by_chance(tests: float) -> float:
    return math.sqrt(2 * math.log(max(tests / _FALSE_ALARMS, 1)))


def _z_score(terms: Floats) -> Floats:
    """A sum over its own root sum of squares, whose tails are light even where the terms' are not. 0 if undefined."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(np.nan_to_num(terms.sum(axis=1) / np.sqrt((terms**2).sum(axis=1))))
