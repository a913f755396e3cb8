"""The narrowest set of a given number of draws, by Grenander's (1956) monotone estimate of each flank of each mode.

1. The sorted draws are read as the gaps between them, so nothing depends on a bandwidth, a scale or an offset.
2. They are cut at every valley that noise cannot explain. A valley is a window whose density is surely below that of
   some window on each side. Windows of every size are tried, with bounds that allow for their number (after Dümbgen
   and Walther's multiscale tests).
3. A monotone density is fitted to each flank, and the densest cells are taken, with at most one piece about each mode.
4. Pieces and gaps that noise can explain are removed.
5. The ends are averaged over half samples. That steadies them, and shows their Monte Carlo error.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray

from bayesdsl.decision.monte_carlo_error import BATCHES, PAIRED_HALVES, spread, spread_of_average
from bayesdsl.decision.regions.optimism import optimism
from bayesdsl.decision.regions.tally import Tally, count_by_batch

# Batches say that a mode seen in one stretch of the run is a single draw's worth of evidence. That is true of its
# weight, but its many distinct draws still show that it is there.
_FEWEST_BY_BATCHES = 8
_CELL_DRAWS = 12
_MOST_CELLS = 1024
_MARGIN = 1.0  # standard errors, beyond the largest deviation expected among the windows of one size
_EVEN_CELLS = 200
_FEWEST_CELLS_INSIDE = 20
_CLIFF = 4  # the ratio of the widths of neighbouring cells
_CLIFF_PARTS = 12
_CEILING = 1e5  # times the level: how much denser than this a cell is has no bearing on the ends
# The log likelihood ratios that they must earn. A gap needs more, since it was picked as the widest of many.
_GAP_EVIDENCE = 8.0
_PIECE_EVIDENCE = 3.0
_EDGE_DRAWS = 10


@dataclass(frozen=True, eq=False)
class _Cells:
    """Stretches of consecutive gaps; the last axis is the stretch."""

    width: NDArray[Any]
    by_batch: NDArray[Any]  # counts of draws, (batch, stretch)
    repeats: NDArray[Any]  # summed over the draws

    @cached_property
    def count(self) -> NDArray[Any]:
        return np.asarray(self.by_batch.sum(axis=0))

    def effective_count(self) -> NDArray[Any]:
        """How many independent draws would measure the density of each stretch as well."""
        squared = self.count**2
        # Differences between successive batches ignore slow drift, which moves a whole mode up or down together.
        steps = self.by_batch[1:] - self.by_batch[:-1]
        variance = np.einsum("bs,bs->s", steps, steps) * BATCHES / (2 * (BATCHES - 1))
        by_batches = np.maximum(squared / np.maximum(variance, 1), _FEWEST_BY_BATCHES)
        return np.asarray(np.minimum(np.maximum(squared / self.repeats, 1), by_batches))


@dataclass(frozen=True, eq=False)
class Spacings:
    """Gap i lies between sorted draws i and i + 1, and counts as draw i."""

    gaps: NDArray[np.float64]  # positive, in multiples of `unit`
    unit: float
    batch: NDArray[np.intp]
    repeats: NDArray[np.intp]  # how many draws are copies of this one, itself included

    @classmethod
    def of(cls, tally: Tally, between: NDArray[Any], room: NDArray[Any], repeats: NDArray[np.intp]) -> "Spacings":
        """Spread each value's draws evenly over its `room`. `between` holds the distances from value to value."""
        step = room / tally.counts
        reach = (room - step) / 2
        gaps = np.repeat(step, tally.counts)[:-1]
        gaps[np.cumsum(tally.counts[:-1]) - 1] = between - reach[:-1] - reach[1:]
        unit = float(gaps.sum())
        return cls(np.maximum(gaps / unit, 1e-280), unit, tally.batch[:-1], repeats[:-1])

    @cached_property
    def mean_repeats(self) -> float:
        return float(self.repeats.mean())

    def cells(self, knots: NDArray[np.intp]) -> _Cells:
        """The stretches between consecutive `knots`, which are increasing places among the sorted draws."""
        span, starts = slice(knots[0], knots[-1]), knots[:-1] - knots[0]
        return _Cells(
            width=np.add.reduceat(self.gaps[span], starts),
            by_batch=count_by_batch(self.batch[span], knots[1:] - knots[:-1]).astype(np.float64),
            repeats=np.add.reduceat(self.repeats[span], starts),
        )

    def even_knots(self, cells: int) -> NDArray[np.intp]:
        """Knots that share the draws out among at most this many cells."""
        cells = max(1, min(cells, len(self.gaps)))
        return np.arange(cells + 1) * len(self.gaps) // cells

    def width(self, ends: NDArray[np.intp]) -> float:
        """The total width of the pieces with these `(low, high)` places."""
        return float(sum(self.gaps[low:high].sum() for low, high in ends))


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
    """The narrowest set of `needed` draws. Half samples need `needed_by_half`, since their atoms weigh differently."""
    stretches = _split_at_valleys(spacings, needed)
    pieces, whole, halves = _fit(spacings, stretches, needed, needed_by_half)
    if extra := optimism(np.diff(halves.ends).sum(axis=(1, 2)) + 1, needed, len(spacings.gaps)):
        needed += extra
        pieces, whole, halves = _fit(spacings, stretches, needed, needed_by_half + extra)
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


class _Unimodal(NamedTuple):
    """Places among the sorted draws. The density rises from `start` to `mode`, and falls from there to `stop`."""

    start: int
    mode: int
    stop: int


class _DensityBounds(NamedTuple):
    """On the density of the window (size, first cell)."""

    sizes: NDArray[np.intp]
    lower: NDArray[np.float64]
    upper: NDArray[np.float64]


def _split_at_valleys(spacings: Spacings, needed: int) -> list[_Unimodal]:
    """Stretches that cover the draws, in order, with modes placed finely enough for a region of `needed` draws."""
    knots = spacings.even_knots(min(len(spacings.gaps) // _CELL_DRAWS, _MOST_CELLS))
    cells = spacings.cells(knots)
    bounds = _window_bounds(cells)
    valleys = _valleys(bounds, cells.width / cells.count)
    # Each stretch ends with the widest gap of its valley.
    cuts = [int(knots[cell] + np.argmax(spacings.gaps[knots[cell] : knots[cell + 1]])) + 1 for cell in valleys]
    edges = [0, *cuts, len(spacings.gaps)]
    firsts, lasts = [0, *(cell + 1 for cell in valleys)], [*valleys, len(knots) - 1]
    sizes = bounds.sizes[bounds.sizes <= max(1, needed / (4 * knots[1]))]
    stretches = []
    for index, (first, last) in enumerate(zip(firsts, lasts, strict=True)):
        fits = np.arange(first, last) + sizes[:, None] <= last
        # Where repeats leave no window sure of anything, the densest is the best guess.
        bound = bounds.lower[: len(sizes), first:last]
        bound = np.where(fits, bound if bound[fits].any() else bounds.upper[: len(sizes), first:last], -1)
        size, start = np.unravel_index(np.argmax(bound), bound.shape)
        mode = (knots[first + start] + knots[first + start + sizes[size]]) // 2
        stretches.append(_Unimodal(edges[index], int(mode), edges[index + 1]))
    return stretches


def _window_bounds(cells: _Cells) -> _DensityBounds:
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
        cells = _Cells(*(_doubled(sums, int(size)) for sums in (cells.width, cells.by_batch, cells.repeats)))
    return _DensityBounds(sizes, lower, upper)


def _doubled(sums: NDArray[Any], size: int) -> NDArray[Any]:
    """Sums over windows twice as long. Differences of a running sum would lose narrow cells beside wide ones."""
    return np.asarray(sums[..., :-size] + sums[..., size:])


def _valleys(bounds: _DensityBounds, mean_gap: NDArray[Any]) -> list[int]:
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


class _Span(NamedTuple):
    """A piece holds the draws from `first_mode` to `last_mode`, and stays within `start` and `stop`."""

    start: int
    first_mode: int
    last_mode: int
    stop: int


class _MonotoneFit(NamedTuple):
    ends: NDArray[np.float64]  # (sample, piece, 2)
    level: NDArray[np.float64]  # (sample,); 0 where the pieces cannot hold enough


class _Grid:
    """The draws in cells: even ones, and ever finer ones at cliffs and towards the ends of each stretch."""

    def __init__(self, spacings: Spacings, stretches: list[_Unimodal], needed: int) -> None:
        total = len(spacings.gaps)
        even = spacings.even_knots(max(min(_EVEN_CELLS, 2 * math.isqrt(total)), _FEWEST_CELLS_INSIDE * total // needed))
        steps = (1.25 ** np.arange(math.log(1 + 4 * even[1], 1.25))).astype(np.intp)
        feet = np.array([0, *(stretch.stop for stretch in stretches)])[:, None]
        knots = np.concatenate(
            [even, np.ravel(stretches), (feet - steps).ravel(), (feet + steps).ravel(), _at_cliffs(spacings, even)]
        )
        self.spacings, self.needed = spacings, needed
        self.knots = np.unique(knots.clip(0, total))
        cells = spacings.cells(self.knots)
        self.width, self.by_batch, self.count = cells.width, cells.by_batch, cells.count

    def fit_whole(self, pieces: list[_Span]) -> _MonotoneFit:
        return self.fit(pieces, self.count[None], np.array([self.needed - 1]))

    def fit(
        self, pieces: list[_Span], counts: NDArray[Any], targets: NDArray[Any], near: float = math.inf
    ) -> _MonotoneFit:
        """For each row of `counts`, take the densest cells until they hold that row's target.

        Several rows need a level that theirs are `near`.
        """
        places = np.searchsorted(self.knots, pieces)
        flanks = []  # cells, from the mode outwards
        for start, first_mode, last_mode, stop in places:
            targets = targets - counts[:, first_mode:last_mode].sum(axis=1)
            flanks += [np.arange(first_mode - 1, start - 1, -1), np.arange(last_mode, stop)]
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
        return _MonotoneFit(ends, level)

    def _slide_gap(self, ends: NDArray[Any], valley: slice, counts: NDArray[Any], level: NDArray[Any]) -> None:
        """Move the gap between two pieces, in place, to where as many draws take up most room.

        In a shallow valley the place of the cut between the modes is itself noise, which the errors must include.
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
            fitted = scipy.optimize.isotonic_regression((rising + lift).ravel(), weights=np.tile(width, len(counts))).x
            rising = fitted.reshape(rising.shape) - lift
        return np.asarray(rising[:, ::-1])


def _at_cliffs(spacings: Spacings, even: NDArray[np.intp]) -> NDArray[np.intp]:
    """Knots within cells far wider than a neighbour, where a few stray draws may take up nearly all the room."""
    width = np.add.reduceat(spacings.gaps, even[:-1])
    narrower = np.minimum(np.append(width[1:], np.inf), np.append(np.inf, width[:-1]))
    cells = np.flatnonzero(width > _CLIFF * narrower)[:, None]
    return np.ravel(even[cells] + (even[cells + 1] - even[cells]) * np.arange(1, _CLIFF_PARTS) // _CLIFF_PARTS)


class _Doubt(NamedTuple):
    """A piece or a gap that may be noise, and the pieces without it."""

    is_gap: bool
    ends: tuple[int, int]
    simpler: list[_Span]

    def surety(self, spacings: Spacings, level: float) -> float:
        """The evidence that a gap's density is below `level`, or a piece's above it, as a share of what is required."""
        low, high = self.ends
        count, expected = high - low, level * float(spacings.gaps[low:high].sum())
        if count == 0:
            return -1.0 if self.is_gap else 0.0
        if (count < expected) != self.is_gap:
            return 0.0
        # A gap may hold too few draws to show how they are correlated, so its banks are included.
        bank = int(8 * spacings.mean_repeats) if self.is_gap else 0
        stretch = spacings.cells(np.array([max(low - bank, 0), min(high + bank, len(spacings.gaps))]))
        efficiency = float(stretch.effective_count()[0] / stretch.count[0])
        evidence = efficiency * (expected - count + count * (math.log(count) - math.log(max(expected, 1e-300))))
        return evidence / (_GAP_EVIDENCE if self.is_gap else _PIECE_EVIDENCE)


def _prune(grid: _Grid, pieces: list[_Span]) -> tuple[list[_Span], _MonotoneFit]:
    """Drop pieces and close gaps, the least sure first, until the draws vouch for all that are left."""
    fit = grid.fit_whole(pieces)
    while len(pieces) > 1:
        doubts = [(doubt.surety(grid.spacings, fit.level[0]), doubt) for doubt in _doubts(pieces, fit, grid.needed)]
        for _, doubt in sorted(pair for pair in doubts if pair[0] < 1):
            # Judge by the level without it: a gap may be barely below this level, yet far below its replacement.
            refit = grid.fit_whole(doubt.simpler)
            if refit.level[0] > 0 and doubt.surety(grid.spacings, refit.level[0]) < 1:
                pieces, fit = doubt.simpler, refit
                break
        else:
            break
    return pieces, fit


def _doubts(pieces: list[_Span], fit: _MonotoneFit, needed: int) -> Iterator[_Doubt]:
    ends = np.rint(fit.ends[0]).astype(int).tolist()
    held = sum(piece.last_mode - piece.first_mode for piece in pieces)  # at any level
    for index, (low, high) in enumerate(ends):
        yield _Doubt(False, (low, high), pieces[:index] + pieces[index + 1 :])
    for index, (left, right) in enumerate(pairwise(pieces)):
        if held + right.first_mode - left.last_mode < needed:
            joined = _Span(left.start, left.first_mode, right.last_mode, right.stop)
            yield _Doubt(True, (ends[index][1], ends[index + 1][0]), [*pieces[:index], joined, *pieces[index + 2 :]])


def _fit(
    spacings: Spacings, stretches: list[_Unimodal], needed: int, needed_by_half: NDArray[Any]
) -> tuple[list[_Span], _MonotoneFit, _MonotoneFit]:
    """The pieces that the draws vouch for, fitted to all of them and to each half sample."""
    grid = _Grid(spacings, stretches, needed)
    pieces, whole = _prune(
        grid, [_Span(stretch.start, stretch.mode, stretch.mode, stretch.stop) for stretch in stretches]
    )
    near = whole.level[0] or math.inf
    return pieces, whole, grid.fit(pieces, PAIRED_HALVES @ grid.by_batch, needed_by_half - 1, near)


def _with_total(ends: NDArray[Any], like: NDArray[Any], pieces: list[_Span]) -> NDArray[Any]:
    """Move `ends` to hold as many draws as `like`. Each moves in proportion to its room, so none leaves its stretch."""
    start, first_mode, last_mode, stop = np.transpose(pieces)
    outside = np.stack([ends[:, 0] - start, stop - 1 - ends[:, 1]], axis=1).clip(0)
    room = np.minimum(outside, np.stack([first_mode - ends[:, 0], ends[:, 1] - last_mode], axis=1).clip(0))
    share = (np.diff(like).sum() - np.diff(ends).sum()) / max(room.sum(), 1)
    return np.asarray(ends + np.clip(share, -1, 1) * room * [-1, 1])


def _reach_edges(
    spacings: Spacings, ends: NDArray[np.intp], pieces: list[_Span], level: float, slack: float
) -> NDArray[np.intp]:
    """Take in the last few draws at a sharp edge, such as a bound, which half samples miss only by chance."""
    ends = ends.copy()
    repeats = spacings.mean_repeats
    for row, piece in zip(ends, pieces, strict=True):
        last = piece.stop - (piece.stop < len(spacings.gaps))  # short of the gap to the next stretch
        for side, edge in enumerate((piece.start, last)):
            low, high = (row[1], edge) if side else (edge, row[0])
            few = 0 < high - low <= min(slack, _EDGE_DRAWS * repeats)
            if few and level * spacings.gaps[low:high].sum() < high - low + 3 * repeats:
                row[side] = edge
    return ends


def _outwards(ends: NDArray[Any]) -> NDArray[np.intp]:
    return np.stack([np.floor(ends[:, 0] + 1e-6), np.ceil(ends[:, 1] - 1e-6)], axis=1).astype(np.intp)
