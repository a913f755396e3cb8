"""Cut the sorted draws at every valley that noise cannot explain.

A valley is a window whose density is surely below that of some window on each side of it. Windows of every size are
tried, with bounds that allow for their number (after Dümbgen and Walther's multiscale tests).
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesdsl.decision.regions.spacings import Cells, Spacings

_CELL_DRAWS = 12
_MOST_CELLS = 1024
_MARGIN = 1.0  # standard errors, beyond the largest deviation expected among the windows of one size


class Hill(NamedTuple):
    """Places among the sorted draws. The density rises from `start` to `top`, and falls from there to `stop`."""

    start: int
    top: int
    stop: int


class _Bounds(NamedTuple):
    """On the density of the window (size, first cell)."""

    sizes: NDArray[np.intp]
    lower: NDArray[np.float64]
    upper: NDArray[np.float64]


def find_hills(spacings: Spacings, needed: int) -> list[Hill]:
    """Hills that cover the draws, in order. Their tops are placed finely enough for a region of `needed` draws."""
    knots = spacings.even_knots(min(len(spacings.gaps) // _CELL_DRAWS, _MOST_CELLS))
    cells = spacings.cells(knots)
    bounds = _window_bounds(cells)
    valleys = _valleys(bounds, cells.width / cells.count)
    # Each hill ends with the widest gap of its valley.
    cuts = [int(knots[cell] + np.argmax(spacings.gaps[knots[cell] : knots[cell + 1]])) + 1 for cell in valleys]
    edges = [0, *cuts, len(spacings.gaps)]
    firsts, lasts = [0, *(cell + 1 for cell in valleys)], [*valleys, len(knots) - 1]
    sizes = bounds.sizes[bounds.sizes <= max(1, needed / (4 * knots[1]))]
    hills = []
    for index, (first, last) in enumerate(zip(firsts, lasts, strict=True)):
        fits = np.arange(first, last) + sizes[:, None] <= last
        # Where repeats leave no window sure of anything, the densest is the best guess.
        height = bounds.lower[: len(sizes), first:last]
        height = np.where(fits, height if height[fits].any() else bounds.upper[: len(sizes), first:last], -1)
        size, start = np.unravel_index(np.argmax(height), height.shape)
        top = (knots[first + start] + knots[first + start + sizes[size]]) // 2
        hills.append(Hill(edges[index], int(top), edges[index + 1]))
    return hills


def _window_bounds(cells: Cells) -> _Bounds:
    total = len(cells.width)
    sizes = 2 ** np.arange(max(1, total.bit_length() - 1))
    lower, upper = np.zeros((len(sizes), total)), np.full((len(sizes), total), np.inf)
    for row, size in enumerate(sizes):
        density, effective = cells.count / cells.width, cells.effective_count()
        # The width of k draws is Gamma(k), whose cube root is close to normal.
        centre = 1 - 1 / (9 * effective)
        spread = (np.sqrt(2 + 2 * np.log(total / size)) + _MARGIN) / (3 * np.sqrt(effective))
        lower[row, : len(density)] = density * np.maximum(centre - spread, 0) ** 3
        upper[row, : len(density)] = density * (centre + spread) ** 3
        cells = Cells(*(_doubled(sums, int(size)) for sums in (cells.width, cells.by_batch, cells.repeats)))
    return _Bounds(sizes, lower, upper)


def _doubled(sums: NDArray[Any], size: int) -> NDArray[Any]:
    """Sums over windows twice as long. Differences of a running sum would lose narrow cells beside wide ones."""
    return np.asarray(sums[..., :-size] + sums[..., size:])


def _valleys(bounds: _Bounds, mean_gap: NDArray[Any]) -> list[int]:
    """The emptiest cell of each valley, in order: take the surest valley, then look on each side of it."""
    valleys = []
    pending = [(0, len(mean_gap))]
    while pending:
        first, last = pending.pop()
        count = last - first
        stops = np.arange(count) + bounds.sizes[:, None]
        fits = stops <= count
        lower = np.where(fits, bounds.lower[:, first:last], 0)
        ending_at = np.zeros(count + 1)
        np.maximum.at(ending_at, stops[fits], lower[fits])
        before = np.maximum.accumulate(ending_at)[:-1]
        after = np.append(np.maximum.accumulate(lower.max(axis=0)[::-1])[::-1], 0)
        depth = np.minimum(before, after[np.minimum(stops, count)]) / bounds.upper[:, first:last]
        if depth.max() > 1:
            size, start = np.unravel_index(np.argmax(depth), depth.shape)
            valley = first + int(start + np.argmax(mean_gap[first + start : first + stops[size, start]]))
            valleys.append(valley)
            pending += [(first, valley), (valley + 1, last)]
    return sorted(valleys)
