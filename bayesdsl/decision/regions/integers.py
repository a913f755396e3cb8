"""The region of integer draws.

The most frequent values are the answer where each value is drawn often. Where they are not, that set is riddled with
chance holes and holds less than it seems to, so the draws are read as a density instead.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesdsl.decision.arguments import draws_needed
from bayesdsl.decision.batches import BATCHES, HALF_SAMPLES, spread
from bayesdsl.decision.regions.level_set import level_set
from bayesdsl.decision.regions.pieces import Pieces, most_frequent
from bayesdsl.decision.regions.region import Region, within
from bayesdsl.decision.regions.spacings import Spacings
from bayesdsl.decision.regions.tally import Tally

_FEW_LABELS = 32
_MOST_MULTIPLES = 10**5  # listed one by one where all draws are multiples of a step


def integer_region(chains: NDArray[np.int64], prob: float) -> Region:
    """The region of draws of shape (chain, draw)."""
    first = int(chains.min())
    step = int(np.gcd.reduce(chains - first, axis=None))
    if step == 0 or (int(chains.max()) - first) // step > _MOST_MULTIPLES:
        step = 1
    tally = Tally.of((chains - first) // step)
    pieces, level = _smallest_set(tally, prob)
    mass = float(tally.counts[within(pieces.ends, tally.values)].sum() / tally.total)
    if step > 1:
        pieces = _one_by_one(pieces)
    pieces = Pieces(first + step * pieces.ends, step * pieces.mcse)
    return Region(pieces.pairs(), pieces.mcse, mass, level / tally.total, prob, integer=True)


def _smallest_set(tally: Tally, prob: float) -> tuple[Pieces, float]:
    needed = draws_needed(prob, tally.total)
    needed_by_half = prob * HALF_SAMPLES @ np.bincount(tally.batch, minlength=BATCHES)
    frequent = most_frequent(tally.counts, needed)
    runs = _runs(tally.values[frequent])
    if len(runs) > 1:
        smooth, level = _densest(tally, needed, needed_by_half)
        if len(smooth.ends) < len(runs) and not _surely_smaller(tally, frequent, smooth):
            return smooth, level
    by_half = most_frequent(HALF_SAMPLES @ tally.counts_by_batch(), needed_by_half[:, None])
    mcse = _membership_error(runs, tally.values, by_half)
    return Pieces(runs, mcse), float(tally.counts[frequent].min())


def _runs(values: NDArray[np.int64]) -> NDArray[np.int64]:
    """The `(low, high)` of each stretch of consecutive integers."""
    breaks = np.diff(values) > 1
    return np.stack([values[np.append(True, breaks)], values[np.append(breaks, True)]], axis=1)


def _densest(tally: Tally, needed: int, needed_by_half: NDArray[Any]) -> tuple[Pieces, float]:
    # However long a chain stays on one integer, it shows that the integer has mass.
    repeats = np.minimum(tally.run_length, max(1, tally.total // 200))
    spacings = Spacings.of(tally, np.diff(tally.values), np.ones(len(tally.values)), repeats)
    found = level_set(spacings, needed, needed_by_half)
    ordered = np.repeat(tally.values, tally.counts)
    pieces = Pieces(ordered[found.ends], spread(ordered[found.half_sample_ends])).merged(step=1)
    return _trimmed(pieces, tally, needed), found.level


def _trimmed(pieces: Pieces, tally: Tally, needed: int) -> Pieces:
    """Taking each end's value whole may have made another unnecessary: drop the rarest while enough is left."""
    places = np.searchsorted(tally.values, pieces.ends)
    spare = tally.counts[within(pieces.ends, tally.values)].sum() - needed
    while True:
        counts = np.where(places[:, :1] <= places[:, 1:], tally.counts.take(places, mode="clip"), spare + 1)
        piece, side = np.unravel_index(np.argmin(counts), counts.shape)
        if counts[piece, side] > spare:
            kept = places[:, 0] <= places[:, 1]
            return Pieces(tally.values[places[kept]], pieces.mcse[kept])
        spare -= counts[piece, side]
        places[piece, side] += 1 - 2 * side


def _surely_smaller(tally: Tally, frequent: NDArray[np.bool_], smooth: Pieces) -> bool:
    """Whether the most frequent values beat the smooth set by more than picking lucky values would."""
    size = int((np.diff(smooth.ends) + 1).sum())
    if frequent.sum() >= size:
        return False
    repeats = tally.run_length.mean()
    least = tally.counts[frequent].min()
    if len(tally.values) <= _FEW_LABELS and len(smooth.ends) > 1 and least >= 30 * repeats:
        return True  # well-counted labels, whose order may mean nothing
    inside = within(smooth.ends, tally.values)
    mean_dropped = tally.counts[inside & ~frequent].sum() / (size - np.count_nonzero(inside & frequent))
    return bool(least - mean_dropped > 3 * np.sqrt(repeats * least))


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
