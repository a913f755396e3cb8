"""The region of integer draws.

The most frequent values are the answer where each value is drawn often. Where they are not, that set is riddled with
chance holes and holds less than it seems to, so the draws are read as a density instead.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesdsl.decision.arguments import draws_needed
from bayesdsl.decision.monte_carlo_error import BATCHES, PAIRED_HALVES, spread
from bayesdsl.decision.regions.grenander import Spacings, level_set
from bayesdsl.decision.regions.optimism import most_frequent, surely_frequent
from bayesdsl.decision.regions.reference import Reference
from bayesdsl.decision.regions.region import Pieces, Region, consecutive_runs, within
from bayesdsl.decision.regions.tally import Tally

_FEW_LABELS = 32
_VISITS_BY_A_HOLE = 25
_MOST_MULTIPLES = 10**5  # listed one by one where all draws are multiples of a step


def integer_region(chains: NDArray[np.int64], prob: float, reference: Reference | None) -> Region:
    """The region of draws of shape (chain, draw)."""
    first = int(chains.min())
    step = int(np.gcd.reduce(chains - first, axis=None))
    if step == 0 or (int(chains.max()) - first) // step > _MOST_MULTIPLES:
        step = 1
    tally = Tally.of((chains - first) // step)
    room = _Room.of(first + step * tally.values, step, reference)
    pieces, level = _smallest_set(tally, prob, room)
    mass = float(tally.counts[within(pieces.ends, tally.values)].sum() / tally.total)
    if step > 1:
        pieces = _one_by_one(pieces)
    pieces = Pieces(first + step * pieces.ends, step * pieces.mcse)
    return Region(pieces.pairs(), pieces.mcse, mass, level / tally.total, prob, integer=True)


class _Room(NamedTuple):
    """What the integers take up: one each, unless there is a reference measure."""

    drawn: NDArray[np.float64]  # by distinct value
    skipped: NDArray[np.float64]  # by the integers between one drawn value and the next

    @classmethod
    def of(cls, values: NDArray[np.int64], step: int, reference: Reference | None) -> "_Room":
        if reference is None or len(values) == 1:
            return cls(reference.at_draws(values) if reference else np.ones(len(values)), np.diff(values) // step - 1.0)
        return cls(reference.at_draws(values), reference.sums(values[:-1] + step, values[1:] - step, step))

    def size(self, values: NDArray[np.int64], pieces: Pieces) -> float:
        """The room of pieces that end on drawn `values`."""
        inside, piece = within(pieces.ends, values), np.searchsorted(pieces.ends[:, 0], values, side="right")
        return float(self.drawn[inside].sum() + self.skipped[inside[1:] & (piece[1:] == piece[:-1])].sum())


def _smallest_set(tally: Tally, prob: float, room: _Room) -> tuple[Pieces, float]:
    needed = draws_needed(prob, tally.total)
    needed_by_half = prob * PAIRED_HALVES @ np.bincount(tally.batch, minlength=BATCHES)
    frequent = most_frequent(tally.counts, needed, room.drawn)
    runs = consecutive_runs(tally.values[frequent])
    if len(runs) > 1:
        smooth, level = _densest(tally, needed, needed_by_half, room)
        if len(smooth.ends) < len(runs) and not (
            _surely_smaller(tally, frequent, smooth, room)
            or _wins_on_fresh_draws(tally, smooth, level, room, needed_by_half)
        ):
            return smooth, level
    by_half, _ = _by_half(tally, room, needed_by_half)
    if len(runs) > 1:
        frequent = surely_frequent(tally, needed, tally.total, room.drawn)
        runs = consecutive_runs(tally.values[frequent])
    mcse = _membership_error(runs, tally.values, by_half)
    return Pieces(runs, mcse), float((tally.counts / room.drawn)[frequent].min())


def _by_half(tally: Tally, room: _Room, needed: NDArray[Any]) -> tuple[NDArray[np.bool_], NDArray[Any]]:
    """The values that each half sample picks, and its counts."""
    counts = PAIRED_HALVES @ tally.counts_by_batch()
    return most_frequent(counts, needed[:, None], room.drawn), counts


def _densest(tally: Tally, needed: int, needed_by_half: NDArray[Any], room: _Room) -> tuple[Pieces, float]:
    # However long a chain stays on one integer, it shows that the integer has mass.
    repeats = np.minimum(tally.run_length, max(1, tally.total // 200))
    spacings = Spacings.of(tally, room.skipped + (room.drawn[:-1] + room.drawn[1:]) / 2, room.drawn, repeats)
    found = level_set(spacings, needed, needed_by_half)
    ordered = np.repeat(tally.values, tally.counts)
    pieces = Pieces(ordered[found.ends], found.mcse(ordered)).merged(step=1)
    return _trimmed(_without_holes(pieces, tally), tally, found.needed, room), found.level


def _without_holes(pieces: Pieces, tally: Tally) -> Pieces:
    """Cut out integers that were never drawn, though the chains often came to those on both sides."""
    sure = (np.diff(tally.values) > 1) & (np.minimum(tally.visits[:-1], tally.visits[1:]) >= _VISITS_BY_A_HOLE)
    before, after = tally.values[:-1][sure], tally.values[1:][sure]
    cut = within(pieces.ends, before) & within(pieces.ends, before + 1)
    ends = np.concatenate([pieces.ends, np.stack([after[cut], before[cut]], axis=1)])
    order = np.argsort(ends, axis=0)
    mcse = np.pad(pieces.mcse, ((0, int(cut.sum())), (0, 0)))
    return Pieces(np.take_along_axis(ends, order, axis=0), np.take_along_axis(mcse, order, axis=0))


def _trimmed(pieces: Pieces, tally: Tally, needed: int, room: _Room) -> Pieces:
    """Taking each end's value whole may have made another unnecessary: drop the rarest while enough is left."""
    places = np.searchsorted(tally.values, pieces.ends)
    spare = tally.counts[within(pieces.ends, tally.values)].sum() - needed
    while True:
        counts = tally.counts.take(places, mode="clip")
        density = np.where(places[:, :1] <= places[:, 1:], counts / room.drawn.take(places, mode="clip"), np.inf)
        piece, side = np.unravel_index(np.argmin(density), counts.shape)
        if counts[piece, side] > spare:
            kept = places[:, 0] <= places[:, 1]
            return Pieces(tally.values[places[kept]], pieces.mcse[kept])
        spare -= counts[piece, side]
        places[piece, side] += 1 - 2 * side


def _surely_smaller(tally: Tally, frequent: NDArray[np.bool_], smooth: Pieces, room: _Room) -> bool:
    """Whether the most frequent values beat the smooth set by more than picking lucky values would."""
    size = room.size(tally.values, smooth)
    if room.drawn[frequent].sum() >= size * (1 - 1e-12):
        return False
    repeats = tally.run_length.mean()
    last = np.argmin(np.where(frequent, tally.counts / room.drawn, np.inf))
    least = tally.counts[last]
    if len(tally.values) <= _FEW_LABELS and len(smooth.ends) > 1 and least >= 30 * repeats:
        return True  # well-counted labels, whose order may mean nothing
    inside = within(smooth.ends, tally.values)
    dropped = (size - room.drawn[inside & frequent].sum()) / room.drawn[last]
    mean_dropped = tally.counts[inside & ~frequent].sum() / dropped
    return bool(least - mean_dropped > 3 * np.sqrt(repeats * least))


def _wins_on_fresh_draws(tally: Tally, smooth: Pieces, level: float, room: _Room, needed_by_half: NDArray[Any]) -> bool:
    """Whether the values most frequent in one half beat the smooth set in the other: many small gains can add up."""
    repeats, inside = tally.run_length.mean(), within(smooth.ends, tally.values)
    if tally.total < 4 * repeats * len(tally.values):
        return False
    picked, counts = _by_half(tally, room, needed_by_half)
    gained = ((picked.astype(np.int8) - inside) * (2 * tally.counts - counts)).sum(axis=1)
    level = min(level, (tally.counts / room.drawn)[picked[0]].min())
    saved = level * (room.size(tally.values, smooth) - picked @ room.drawn)
    differing = (picked != inside).mean(axis=0) @ tally.counts
    return bool((gained + saved).mean() > 2 * np.sqrt(repeats * differing))


def _membership_error(
    runs: NDArray[np.int64], values: NDArray[np.int64], by_half: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """How much the number of members near each end varies over the half samples."""
    ends = (runs + np.array([-0.25, 0.25])).ravel()
    edges = np.concatenate([[0], np.searchsorted(values, (ends[:-1] + ends[1:]) / 2), [len(values)]])
    members = np.pad(by_half.cumsum(axis=1), ((0, 0), (1, 0)))
    return spread(np.diff(members[:, edges], axis=1)).reshape(-1, 2)


def _one_by_one(pieces: Pieces) -> Pieces:
    singles = Pieces.points(np.concatenate([np.arange(low, high + 1) for low, high in pieces.ends]))
    singles.mcse[np.searchsorted(singles.ends[:, 0], pieces.ends), [0, 1]] = pieces.mcse
    return singles
