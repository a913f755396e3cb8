"""The narrowest set of a given number of draws, with at most one piece on each hill.

The ends are averaged over half samples. That steadies them, and shows their Monte Carlo error.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesdsl.decision.batches import PAIRED_HALVES, spread, spread_of_average
from bayesdsl.decision.regions.flanks import Fit, Grid, Span
from bayesdsl.decision.regions.flattery import flattery
from bayesdsl.decision.regions.modes import Hill, find_hills
from bayesdsl.decision.regions.pruning import prune
from bayesdsl.decision.regions.spacings import Spacings

_EDGE_DRAWS = 10


class LevelSet(NamedTuple):
    """Ends are `(low, high)` places among the sorted draws."""

    ends: NDArray[np.intp]  # (piece, 2)
    half_sample_ends: NDArray[np.intp]  # (half sample, piece, 2)
    level: float  # draws per unit of the site
    needed: int  # with what the set needs beyond the request to hold as much of fresh draws
    averaged: bool

    def mcse(self, ordered: NDArray[Any]) -> NDArray[np.float64]:
        """The error of each end, given the sorted draws."""
        return (spread_of_average if self.averaged else spread)(ordered[self.half_sample_ends])


def level_set(spacings: Spacings, needed: int, needed_by_half: NDArray[Any]) -> LevelSet:
    """The set that holds `needed` draws. Half samples need `needed_by_half`, since their atoms weigh differently."""
    hills = find_hills(spacings, needed)
    pieces, whole, halves = _fit(spacings, hills, needed, needed_by_half)
    if extra := flattery(np.diff(halves.ends).sum(axis=(1, 2)) + 1, needed, len(spacings.gaps)):
        needed += extra
        pieces, whole, halves = _fit(spacings, hills, needed, needed_by_half + extra)
    ends, level = _outwards(whole.ends[0]), float(whole.level[0])
    averaged = _outwards(_with_total(halves.ends.mean(axis=0), whole.ends[0], pieces))
    # Averaging steadies the ends, unless the half samples disagree about a whole mode: then it costs width.
    cost = (spacings.width(averaged) - spacings.width(ends)) * level
    noise = math.sqrt(np.abs(averaged - ends).sum() * spacings.mean_repeats)
    steadied = bool(cost <= 2 * noise and np.diff(averaged).sum() >= needed - 1)
    if steadied:
        ends = averaged
    levels = halves.level[halves.level > 0]
    if levels.size:
        level = float(np.exp(np.log(levels).mean()))
    ends = _reach_edges(spacings, ends, pieces, level, slack=(len(spacings.gaps) - needed) / 10)
    return LevelSet(ends, np.rint(halves.ends).astype(np.intp), level / spacings.unit, needed, steadied)


def _fit(
    spacings: Spacings, hills: list[Hill], needed: int, needed_by_half: NDArray[Any]
) -> tuple[list[Span], Fit, Fit]:
    """The pieces that the draws vouch for, fitted to all of them and to each half sample."""
    grid = Grid(spacings, hills, needed)
    pieces, whole = prune(grid, [Span(hill.start, hill.top, hill.top, hill.stop) for hill in hills])
    near = whole.level[0] or math.inf
    return pieces, whole, grid.fit(pieces, PAIRED_HALVES @ grid.by_batch, needed_by_half - 1, near)


def _with_total(ends: NDArray[Any], like: NDArray[Any], pieces: list[Span]) -> NDArray[Any]:
    """Move `ends` to hold as many draws as `like`. Each moves in proportion to its room, so none leaves its hill."""
    start, first_top, last_top, stop = np.transpose(pieces)
    outside = np.stack([ends[:, 0] - start, stop - 1 - ends[:, 1]], axis=1).clip(0)
    room = np.minimum(outside, np.stack([first_top - ends[:, 0], ends[:, 1] - last_top], axis=1).clip(0))
    share = (np.diff(like).sum() - np.diff(ends).sum()) / max(room.sum(), 1)
    return np.asarray(ends + np.clip(share, -1, 1) * room * [-1, 1])


def _reach_edges(
    spacings: Spacings, ends: NDArray[np.intp], pieces: list[Span], level: float, slack: float
) -> NDArray[np.intp]:
    """Take in the last few draws at a sharp edge, such as a bound, which half samples miss only by chance."""
    ends = ends.copy()
    repeats = spacings.mean_repeats
    for row, piece in zip(ends, pieces, strict=True):
        last = piece.stop - (piece.stop < len(spacings.gaps))  # short of the gap to the next hill
        for side, edge in enumerate((piece.start, last)):
            low, high = (row[1], edge) if side else (edge, row[0])
            few = 0 < high - low <= min(slack, _EDGE_DRAWS * repeats)
            if few and level * spacings.gaps[low:high].sum() < high - low + 3 * repeats:
                row[side] = edge
    return ends


def _outwards(ends: NDArray[Any]) -> NDArray[np.intp]:
    return np.stack([np.floor(ends[:, 0] + 1e-6), np.ceil(ends[:, 1] - 1e-6)], axis=1).astype(np.intp)
