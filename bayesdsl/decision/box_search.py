"""The least value of functions of several numbers within bounds, with no derivatives.

Line searches (Powell, 1964) find the scale of each number, and settle smooth and separable functions. Differential
evolution (Storn and Price, 1997) then follows the kinks and the edges of forbidden regions, at which lines get stuck.
Many problems are solved side by side.
"""

from collections.abc import Callable

import numpy as np

from bayesdsl.decision.search import minimise
from bayesdsl.numerics.arrays import HostArray

Function = Callable[[HostArray, HostArray], HostArray]
"""From points as (row, coordinate), and the number of each row's problem, to a value for each row."""

_NEAR = np.outer([-1, 1], 8.0 ** -np.arange(1, 7)).ravel()[:, None]  # of a line's length
_EVEN = np.linspace(0, 1, 7)[:, None]
_ROUNDING = 1e-12
_PATIENCE = 25
_GENERATIONS = 150  # for each coordinate


def population_size(coordinates: int) -> int:
    return 12 + 4 * coordinates


class BoxSearch:
    """`points` holds the members of each problem's population, as (member, problem, coordinate)."""

    def __init__(self, function: Function, low: HostArray, high: HostArray, starts: HostArray) -> None:
        """The best of the `starts` make up the population."""
        self._function, self._low, self._high = function, low, high
        self._rng, self._problems = np.random.default_rng(0), np.arange(starts.shape[1])
        values = self._values(starts, self._problems)
        order = np.argsort(values, axis=0, kind="stable")[: population_size(len(low))]
        self._points, self._scores = starts[order, self._problems], values[order, self._problems]

    def solve(self, tolerance: Callable[[HostArray], HostArray]) -> tuple[HostArray, HostArray]:
        """The best points and their values. From the best so far, `tolerance` gives each number's allowed error."""
        self._along_lines(tolerance)
        self._evolve(tolerance)
        return self._best()

    def _best(self) -> tuple[HostArray, HostArray]:
        member = self._scores.argmin(axis=0)
        return self._points[member, self._problems], self._scores[member, self._problems]

    def _values(self, points: HostArray, problems: HostArray) -> HostArray:
        flat = points.reshape(-1, points.shape[-1])
        values = self._function(flat, np.resize(problems, len(flat))).reshape(points.shape[:-1])
        return np.where(np.isnan(values), np.inf, values)

    def _along_lines(self, tolerance: Callable[[HostArray], HostArray]) -> None:
        """Each round searches along every axis, and along the whole moves of the latest rounds."""
        point, value = self._best()
        size = point.shape[1]
        directions, live = [np.broadcast_to(axis, point.shape) for axis in np.eye(size)], self._problems
        for turn in range(size + 3):
            before = point.copy()
            for direction in directions:
                point[live], value[live] = self._along(point[live], value[live], direction[live], live)
            if turn:
                directions.append(point - before)
                point[live], value[live] = self._along(point[live], value[live], directions[-1][live], live)
            if not (live := np.flatnonzero((np.abs(point - before) > tolerance(point)).any(axis=1))).size:
                break
        worst = self._scores.argmax(axis=0)
        self._points[worst, self._problems], self._scores[worst, self._problems] = point, value

    def _along(
        self, point: HostArray, value: HostArray, direction: HostArray, problems: HostArray
    ) -> tuple[HostArray, HostArray]:
        with np.errstate(all="ignore"):
            ends = np.sort([(self._low - point) / direction, (self._high - point) / direction], axis=0)
        first = np.nan_to_num(np.where(direction == 0, -np.inf, ends[0]).max(axis=1), neginf=0)
        last = np.nan_to_num(np.where(direction == 0, np.inf, ends[1]).min(axis=1), posinf=0)
        grid = np.vstack([0 * first, first + _EVEN * (last - first), (_NEAR * (last - first)).clip(first, last)])

        def moved(step: HostArray) -> HostArray:
            return np.asarray((point + step[:, None] * direction).clip(self._low, self._high))

        # `minimise` refines a place near 0 to its leading digits, so the present point is put away from 0.
        shift = last - first
        found = minimise(
            lambda at: self._values(moved(at - shift), problems),
            np.sort(grid, axis=0) + shift,
            valleys=1,
            tolerance=1e-5,
        )
        is_better = found.value < value
        return np.where(is_better[:, None], moved(found.point - shift), point), np.minimum(found.value, value)

    def _evolve(self, tolerance: Callable[[HostArray], HostArray]) -> None:
        members, _, size = self._points.shape
        idle = np.zeros(len(self._problems), int)
        for _ in range(_GENERATIONS * size):
            best, least = self._best()
            is_wide = (np.ptp(self._points, axis=0) > tolerance(best)).any(axis=1)
            is_uneven = self._scores.max(axis=0) > least + _ROUNDING * np.abs(least)
            if not (live := np.flatnonzero(is_wide & is_uneven & (idle < _PATIENCE))).size:
                return
            points, scores = self._points[:, live], self._scores[:, live]
            ranks = self._rng.integers(members // 4, size=members)
            leaders = points[np.argsort(scores, axis=0)[ranks], np.arange(len(live))]
            others = points[self._rng.permutation(members)] - points[self._rng.permutation(members)]
            trials = points + self._rng.uniform(0.4, 1, (members, 1, 1)) * (leaders - points + others)
            trials = trials.clip(self._low, self._high)
            values = self._values(trials, live)
            self._points[:, live] = np.where((values <= scores)[..., None], trials, points)
            self._scores[:, live] = np.minimum(values, scores)
            idle[live] = np.where(values.min(axis=0) < least[live] - _ROUNDING * np.abs(least[live]), 0, idle[live] + 1)
