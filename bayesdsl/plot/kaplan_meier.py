"""Estimates of a survival function that assume no model: Kaplan and Meier's (1958), and Turnbull's (1976)."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayesdsl.numerics.arrays import HostArray

_MOST_TURNS = 700
_SETTLED = 1e-8


@dataclass(frozen=True, eq=False)
class Lifetimes:
    """Each lies in (low, high], or is exact where the two are equal. It is at risk after `entry`."""

    low: HostArray
    high: HostArray
    entry: HostArray
    weight: HostArray

    def __getitem__(self, rows: HostArray) -> "Lifetimes":
        return Lifetimes(self.low[rows], self.high[rows], self.entry[rows], self.weight[rows])

    @property
    def is_censored(self) -> HostArray:
        """On the right."""
        return np.asarray(self.high == np.inf)

    @property
    def has_intervals(self) -> bool:
        return bool(((self.low < self.high) & ~self.is_censored).any())

    @property
    def times(self) -> HostArray:
        """All those that the data name, in order."""
        ends = np.r_[self.low, self.high]
        return np.unique(ends[np.isfinite(ends)])

    def at_risk(self, times: HostArray) -> HostArray:
        return np.asarray(self._below(self._entered, times) - self._below(self.low, times))

    def survival(self) -> HostArray:
        """At each of `times`."""
        if self.has_intervals:
            return self._turnbull()
        times, is_event = self.times, ~self.is_censored
        events = np.bincount(np.searchsorted(times, self.low), self.weight * is_event, len(times))
        return np.cumprod(1 - np.divide(events, self.at_risk(times), np.zeros(len(times)), where=events > 0))

    @property
    def _entered(self) -> HostArray:
        """An event at the very time of entry was seen, so that row was at risk."""
        return np.where((self.entry >= self.low) & (self.low == self.high), np.nextafter(self.low, -np.inf), self.entry)

    def _below(self, values: HostArray, times: HostArray) -> HostArray:
        order = np.argsort(values)
        return np.asarray(np.r_[0, self.weight[order].cumsum()][np.searchsorted(values[order], times)])

    def _turnbull(self) -> HostArray:
        """By EM, on a mass at each time and one beyond the last."""
        times = self.times
        size, start = len(times) + 1, np.searchsorted(times, self._entered, "right")
        last = np.searchsorted(times, self.high)
        first = np.maximum(np.where(self.low == self.high, last, np.searchsorted(times, self.low, "right")), start)
        # Only where an interval ends, and another has begun since the last such end, can there be mass.
        ends = np.unique(last)
        mass = np.zeros(size)
        mass[ends[np.diff(np.searchsorted(np.sort(first), ends, "right"), prepend=0) > 0]] = 1
        mass[np.setdiff1d(np.intersect1d(start - 1, np.arange(first.min(), size)), ends)] = 1
        mass /= mass.sum()

        def turn(mass: HostArray) -> HostArray:
            below = np.r_[0, mass.cumsum()]
            seen = self.weight / np.maximum(below[last + 1] - below[first], 1e-300)
            unseen = self.weight / np.maximum(1 - below[start], 1e-300)  # those who left before they could enter
            steps = np.bincount(first, seen, size + 1) - np.bincount(last + 1, seen, size + 1)
            shares = (steps - np.bincount(start, unseen, size + 1)).cumsum()[:size] + unseen.sum()
            return _normalised(mass * shares)

        return np.asarray(np.maximum(1 - _fixed_point(turn, mass).cumsum()[:-1], 0))


def _normalised(mass: HostArray) -> HostArray:
    return np.asarray(mass.clip(min=0) / mass.clip(min=0).sum())


def _fixed_point(turn: Callable[[HostArray], HostArray], mass: HostArray) -> HostArray:
    """EM crawls where a mass tends to 0, so its steps are extrapolated (Varadhan and Roland, 2008)."""
    for _ in range(_MOST_TURNS):
        twice = turn(once := turn(mass))
        step, bend = once - mass, twice - 2 * once + mass
        if np.abs(step.cumsum()).max() < _SETTLED:
            break
        reach = np.linalg.norm(step) / (np.linalg.norm(bend) + 1e-300)
        further = mass + 2 * reach * step + reach**2 * bend
        mass = turn(_normalised(np.maximum(further, twice / 2))) if 1 < reach < 1e9 else twice
    return twice
