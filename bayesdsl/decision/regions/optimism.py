"""The correction for optimism: a set holds more of the draws that chose it than of fresh ones.

It settles where they happen to crowd. Sets chosen by half samples, and measured on all the draws, show by how much.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesdsl.decision.monte_carlo_error import PAIRED_HALVES
from bayesdsl.decision.regions.tally import Tally

_NEGLIGIBLE = 0.005  # as a share of the draws
_FEW_VALUES = 16


def optimism(held: NDArray[Any], needed: int, total: int) -> int:
    """How many draws beyond `needed` make up for the optimism, if most half samples agree that it matters.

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
        needed += optimism(by_half @ tally.counts, needed, total)
    return most_frequent(tally.counts, needed, room)


def most_frequent(counts: NDArray[Any], needed: Any, room: Any = 1) -> NDArray[np.bool_]:
    """Along the last axis, the values with most draws for their `room`, until their counts add up to `needed`."""
    order = np.argsort(-counts / room, axis=-1, kind="stable")
    ranked = np.take_along_axis(counts, order, axis=-1)
    chosen = np.empty(counts.shape, dtype=bool)
    np.put_along_axis(chosen, order, ranked.cumsum(axis=-1) - ranked < needed, axis=-1)
    return chosen
