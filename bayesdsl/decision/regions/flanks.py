"""Fit a monotone density to each flank of each hill (Grenander's estimate), and take the densest cells."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import isotonic_regression

from bayesdsl.decision.regions.modes import Hill
from bayesdsl.decision.regions.spacings import Spacings

_EVEN_CELLS = 200
_FEWEST_CELLS_INSIDE = 20
_CLIFF = 4  # the ratio of the widths of neighbouring cells
_CLIFF_PARTS = 12
_CEILING = 1e5  # times the level: how much denser than this a cell is has no bearing on the ends


class Span(NamedTuple):
    """Where a piece may lie: it holds the draws from `first_top` to `last_top`, and stays within `start` and `stop`."""

    start: int
    first_top: int
    last_top: int
    stop: int


class Fit(NamedTuple):
    ends: NDArray[np.float64]  # (sample, piece, 2)
    level: NDArray[np.float64]  # (sample,); 0 where the pieces cannot hold enough


class Grid:
    """The draws in cells: even ones, and ever finer ones at cliffs and towards each hill's foot."""

    def __init__(self, spacings: Spacings, hills: list[Hill], needed: int) -> None:
        total = len(spacings.gaps)
        even = spacings.even_knots(max(min(_EVEN_CELLS, 2 * math.isqrt(total)), _FEWEST_CELLS_INSIDE * total // needed))
        steps = (1.25 ** np.arange(math.log(1 + 4 * even[1], 1.25))).astype(np.intp)
        feet = np.array([0, *(hill.stop for hill in hills)])[:, None]
        knots = np.concatenate(
            [even, np.ravel(hills), (feet - steps).ravel(), (feet + steps).ravel(), _at_cliffs(spacings, even)]
        )
        self.spacings, self.needed = spacings, needed
        self.knots = np.unique(knots.clip(0, total))
        cells = spacings.cells(self.knots)
        self.width, self.by_batch, self.count = cells.width, cells.by_batch, cells.count

    def fit_whole(self, pieces: list[Span]) -> Fit:
        return self.fit(pieces, self.count[None], np.array([self.needed - 1]))

    def fit(self, pieces: list[Span], counts: NDArray[Any], targets: NDArray[Any], near: float = math.inf) -> Fit:
        """For each row of `counts`, take the densest cells until they hold that row's target.

        Several rows need a level that theirs are `near`.
        """
        places = np.searchsorted(self.knots, pieces)
        flanks = []  # cells, from the top down
        for start, first_top, last_top, stop in places:
            targets = targets - counts[:, first_top:last_top].sum(axis=1)
            flanks += [np.arange(first_top - 1, start - 1, -1), np.arange(last_top, stop)]
        density = np.hstack([self._falling_density(flank, counts, near * _CEILING) for flank in flanks])
        cells = np.concatenate(flanks)
        rows = np.arange(len(counts))
        order = np.argsort(-density, axis=1, kind="stable") + len(cells) * rows[:, None]  # flat places
        ranked = counts.take(cells, axis=1).take(order)
        lacking = targets[:, None] - (ranked.cumsum(axis=1) - ranked)
        taken = np.empty(order.shape)
        taken.ravel()[order] = np.clip(lacking / np.maximum(ranked, 1e-9), 0, 1)
        last = np.maximum((lacking > 0).sum(axis=1) - 1, 0)
        level = np.where(ranked.sum(axis=1) >= targets, density.take(order[rows, last]), 0)
        parts = np.split(taken * self.count[cells], np.cumsum([len(flank) for flank in flanks[:-1]]), axis=1)
        reach = np.stack([part.sum(axis=1) for part in parts], axis=1).reshape(len(counts), -1, 2)
        ends = np.array(pieces)[:, 1:3] + reach * [-1, 1]
        for index in range(len(pieces) - 1):
            self._slide_gap(ends[:, index : index + 2], slice(places[index, 2], places[index + 1, 1]), counts, level)
        return Fit(ends, level)

    def _slide_gap(self, ends: NDArray[Any], valley: slice, counts: NDArray[Any], level: NDArray[Any]) -> None:
        """Move the gap between two pieces, in place, to where as many draws take up most room.

        In a shallow valley the place of the cut between the hills is itself noise, which the errors must include.
        """
        knots = self.knots[valley.start : valley.stop + 1]
        position = np.append(0, self.width[valley].cumsum())
        gaps = np.stack([ends[:, 0, 1], ends[:, 1, 0]], axis=1)
        widths = np.diff(np.interp(gaps, knots, position))[:, 0]
        shallow = (widths > 0) & (level * widths < 2 * np.diff(gaps)[:, 0])
        for row in np.flatnonzero(shallow):
            below = np.append(0, counts[row, valley].cumsum())
            count = np.diff(np.interp(gaps[row], knots, below))[0]
            slid = np.where(below + count <= below[-1], np.interp(below + count, below, position) - position, 0)
            best = np.argmax(slid)
            if slid[best] > widths[row]:
                ends[row, 0, 1], ends[row, 1, 0] = knots[best], np.interp(below[best] + count, below, knots)

    def _falling_density(self, flank: NDArray[np.intp], counts: NDArray[Any], ceiling: float) -> NDArray[Any]:
        upwards = flank[::-1]
        width = self.width[upwards]
        rising = np.minimum(counts.take(upwards, axis=1) / width, ceiling)
        if len(flank) > 1:
            # Each row is lifted clear of the one before, so that a single fit serves them all.
            lift = np.arange(len(counts))[:, None] * 2 * rising.max()
            fitted = isotonic_regression((rising + lift).ravel(), weights=np.tile(width, len(counts))).x
            rising = fitted.reshape(rising.shape) - lift
        return np.asarray(rising[:, ::-1])


def _at_cliffs(spacings: Spacings, even: NDArray[np.intp]) -> NDArray[np.intp]:
    """Knots within cells far wider than a neighbour, where a few stray draws may take up nearly all the room."""
    width = np.add.reduceat(spacings.gaps, even[:-1])
    narrower = np.minimum(np.append(width[1:], np.inf), np.append(np.inf, width[:-1]))
    cells = np.flatnonzero(width > _CLIFF * narrower)[:, None]
    return np.ravel(even[cells] + (even[cells + 1] - even[cells]) * np.arange(1, _CLIFF_PARTS) // _CLIFF_PARTS)
