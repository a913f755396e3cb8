"""A set holds more of the draws that chose it than of fresh ones, since it settles where they happen to crowd."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesdsl.decision.monte_carlo_error import PAIRED_HALVES
from bayesdsl.decision.regions.tally import Tally

# Sets as arrays of `(low, high)` pairs, each with a matching array of Monte Carlo errors.


class Pieces(NamedTuple):
    ends: NDArray[Any]  # (piece, 2)
    mcse: NDArray[np.float64]  # (piece, 2)

    @classmethod
    def points(cls, values: NDArray[Any]) -> "Pieces":
        """One piece for each value, with no error."""
        return cls(np.stack([values, values], axis=1), np.zeros((len(values), 2)))

    def union(self, other: "Pieces") -> "Pieces":
        return Pieces(np.concatenate([self.ends, other.ends]), np.concatenate([self.mcse, other.mcse])).merged()

    def merged(self, step: int = 0) -> "Pieces":
        """Sorted, with pieces that come within `step` of each other made one."""
        ends: list[list[Any]] = []
        mcse: list[list[float]] = []
        for (low, high), errors in sorted(zip(self.ends.tolist(), self.mcse.tolist(), strict=True)):
            if not ends or low > ends[-1][1] + step:
                ends.append([low, high])
                mcse.append(errors)
            elif high > ends[-1][1]:
                ends[-1][1], mcse[-1][1] = high, errors[1]
        return Pieces(np.array(ends), np.array(mcse))

    def pairs(self) -> tuple[tuple[Any, Any], ...]:
        return tuple((low, high) for low, high in self.ends.tolist())


def most_frequent(counts: NDArray[Any], needed: Any, room: Any = 1) -> NDArray[np.bool_]:
    """Along the last axis, the values with most draws for their `room`, until their counts add up to `needed`."""
    order = np.argsort(-counts / room, axis=-1, kind="stable")
    ranked = np.take_along_axis(counts, order, axis=-1)
    chosen = np.empty(counts.shape, dtype=bool)
    np.put_along_axis(chosen, order, ranked.cumsum(axis=-1) - ranked < needed, axis=-1)
    return chosen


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
