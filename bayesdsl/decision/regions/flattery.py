"""A set holds more of the draws that chose it than of fresh ones, since it settles where they happen to crowd."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesdsl.decision.batches import PAIRED_HALVES
from bayesdsl.decision.regions.pieces import most_frequent
from bayesdsl.decision.regions.tally import Tally

_NEGLIGIBLE = 0.005  # as a share of the draws
_FEW_VALUES = 16


def flattery(held: NDArray[Any], needed: int, total: int) -> int:
    """How many draws beyond `needed` make up for it, if most half samples agree that it matters.

    `held` is how many of all the draws lie in the set that each half sample chose.
    """
    shortfall = np.sort(needed - held)[len(held) // 5]
    most = (total - needed) / 2
    # Where little is left out, growing the set would close true gaps for a gain that is negligible.
    matters = shortfall > min(_NEGLIGIBLE * total, math.sqrt(total) / 3) and most > _NEGLIGIBLE * total
    return int(min(shortfall, most)) if matters else 0


def surely_frequent(tally: Tally, needed: int, total: int, room: Any = 1) -> NDArray[np.bool_]:
    """The most frequent values, with enough to spare that they would hold `needed` of `total` fresh draws."""
    if len(tally.values) > _FEW_VALUES:
        counts = PAIRED_HALVES @ tally.counts_by_batch()
        by_half = most_frequent(counts, needed / tally.total * counts.sum(axis=1, keepdims=True), room)
        needed += flattery(by_half @ tally.counts, needed, total)
    return most_frequent(tally.counts, needed, room)
