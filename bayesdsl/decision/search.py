"""The least value of functions of one number, with no derivatives, so that kinks and steps do no harm.

Many problems are solved side by side: `function` takes one point a problem and returns one value a problem. NaN counts
as infinitely bad.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bayesdsl.numerics.arrays import HostArray

_Function = Callable[[HostArray], HostArray]

_GOLDEN = (3 - 5**0.5) / 2
_MOST_STEPS = 120
_GROWTH = 4.0
_FARTHEST = 1e300


class Minimum(NamedTuple):
    """One entry a problem."""

    point: HostArray
    value: HostArray
    """Infinite where the function was defined at no point that was tried."""
    unbounded: NDArray[np.bool_]
    """The function falls for ever, or towards a floor that it never reaches."""


def minimise(
    function: _Function, grid: ArrayLike, *, beyond: bool = False, valleys: int = 3, tolerance: float = 1e-9
) -> Minimum:
    """Scan the sorted `grid` (point, problem), then narrow down each of its deepest `valleys`.

    With `beyond`, a function that falls towards an end of the grid is followed past it. `tolerance` is a share of the
    space between the points around a valley.
    """

    def defined(point: HostArray) -> HostArray:
        value = np.asarray(function(point), dtype=np.float64)
        return np.where(np.isnan(value), np.inf, value)

    points = np.asarray(grid, dtype=np.float64)
    values = np.array([defined(point) for point in points])
    problems = np.arange(points.shape[1])
    best = Minimum(points[0], np.full(len(problems), np.inf), np.zeros(len(problems), dtype=bool))
    with np.errstate(all="ignore"):
        for place in _valleys(values, valleys):
            left = np.maximum((points < points[place, problems]).sum(axis=0) - 1, 0)
            right = np.minimum((points <= points[place, problems]).sum(axis=0), len(points) - 1)
            around = np.array([left, place, right])
            x, y = points[around, problems], values[around, problems]
            coarsest = tolerance * (x[2] - x[0])
            unbounded = _follow(defined, x, y) if beyond else best.unbounded
            found = (*_narrow(defined, x, y, coarsest, ~unbounded), unbounded)
            best = Minimum(*(np.where(found[1] < best.value, new, old) for new, old in zip(found, best, strict=True)))
    return best


def _valleys(values: HostArray, most: int) -> NDArray[np.intp]:
    """The places (rank, problem) of the lowest local minima. The middle of a flat floor stands for it."""
    walled = np.pad(values, ((1, 1), (0, 0)), constant_values=np.inf)
    depth = np.where((values < walled[:-2]) & (values <= walled[2:]), values, np.inf)
    order = np.argsort(depth, axis=0, kind="stable")[:most]
    real = np.take_along_axis(depth, order, axis=0) < np.inf
    order = np.where(real, order, order[0])[: max(1, real.sum(axis=0).max())]
    places = np.arange(len(values))[:, None]
    for start in order:
        higher = (places > start) & (values != np.take_along_axis(values, start[None], axis=0))
        end = np.where(higher.any(axis=0), higher.argmax(axis=0), len(values))
        start[:] = (start + end - 1) // 2
    return order


def _follow(function: _Function, x: HostArray, y: HostArray) -> NDArray[np.bool_]:
    """Move each bracket (low, best, high) whose best point is an end, in growing steps, until the function rises."""
    way = ((x[1] == x[2]) * 1.0 - (x[1] == x[0])) * np.isfinite(y[1])
    origin, at_origin = np.where(way > 0, x[0], x[2]), np.where(way > 0, y[0], y[2])
    step, growth = x[2] - x[0], _GROWTH
    level = np.zeros(len(way), dtype=int)
    unbounded, flat = np.zeros((2, len(way)), dtype=bool)
    while way.any():
        step, growth = step * growth, growth * 1.1
        trial = np.where(way == 0, x[1], np.clip(x[1] + way * step, -_FARTHEST, _FARTHEST))
        value = function(trial)
        level = np.where(value == y[1], level + 1, 0)
        rose = value > y[1]
        _update(x, y, trial, value, way != 0)
        flat |= (way != 0) & (level > 3)
        unbounded |= (way != 0) & ~rose & ((value == -np.inf) | (np.abs(trial) == _FARTHEST))
        way = np.where(rose | flat | unbounded, 0, way)
    flat &= at_origin > y[1]
    if flat.any():
        # A floor is either reached, as by a hinge, or only neared until rounding hides the fall.
        above, edge = np.where(flat, origin, x[1]), x[1].copy()
        for _ in range(60):
            middle = above / 2 + edge / 2
            reached = function(middle) <= y[1]
            above, edge = np.where(reached, above, middle), np.where(reached, middle, edge)
        unbounded |= flat & (function(edge + (origin - edge) / 10) - y[1] < 1e-9 * (at_origin - y[1]))
        x[:, flat] = edge[flat]
    return unbounded


def _update(x: HostArray, y: HostArray, trial: HostArray, value: HostArray, live: NDArray[np.bool_]) -> None:
    """Put a new point into each live bracket."""
    better, right = live & (value < y[1]), trial > x[1]
    worse = live & ~better
    for rows, new in ((x, trial), (y, value)):
        rows[0] = np.where(better & right, rows[1], np.where(worse & ~right, new, rows[0]))
        rows[2] = np.where(better & ~right, rows[1], np.where(worse & right, new, rows[2]))
        rows[1] = np.where(better, new, rows[1])


def _narrow(
    function: _Function, x: HostArray, y: HostArray, coarsest: HostArray, live: NDArray[np.bool_]
) -> tuple[HostArray, HostArray]:
    """Parabolic steps while they shrink the bracket quickly, and golden sections otherwise."""
    earlier = [np.full(len(live), np.inf)] * 2
    live = live & np.isfinite(y[1])
    for _ in range(_MOST_STEPS):
        # A point much nearer to 0 than the bracket was wide still gets its leading digits.
        least = np.maximum(np.clip(1e-4 * np.abs(x[1]), 1e-12 * coarsest, coarsest), np.spacing(np.abs(x[1])))
        left, right = x[1] - x[0], x[2] - x[1]
        live = live & (np.maximum(left, right) > 2 * least)
        if not live.any():
            break
        fall, rise = (y[0] - y[1]) / left, (y[2] - y[1]) / right
        vertex = (right * (fall / (fall + rise)) - left * (rise / (fall + rise))) / 2
        wider = np.where(right > left, right, -left)
        trusted = np.isfinite(vertex) & (np.abs(vertex) < earlier[0] / 2)
        step = np.where(trusted, vertex, _GOLDEN * wider)
        earlier = [earlier[1], np.where(trusted, np.where(np.abs(step) < least, least, np.abs(step)), np.abs(wider))]
        crowded = (np.abs(step) < least) | (np.where(step > 0, right, left) <= 2 * least)
        trial = np.where(live, x[1] + np.where(crowded, np.sign(wider) * least, step), x[1])
        _update(x, y, trial, function(trial), live)
    return x[1], y[1]
