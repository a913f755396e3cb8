"""Sorted draws as the gaps between them.

Density is read from the width that a number of draws take up, so nothing depends on a bandwidth, a scale or an offset.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesdsl.decision.batches import BATCHES
from bayesdsl.decision.regions.tally import Tally, count_by_batch

# Batches say that a mode seen in one stretch of the run is a single draw's worth of evidence. That is true of its
# weight, but its many distinct draws still show that it is there.
_FEWEST_BY_BATCHES = 8


@dataclass(frozen=True, eq=False)
class Cells:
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

    def cells(self, knots: NDArray[np.intp]) -> Cells:
        """The stretches between consecutive `knots`, which are increasing places among the sorted draws."""
        span, starts = slice(knots[0], knots[-1]), knots[:-1] - knots[0]
        return Cells(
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
