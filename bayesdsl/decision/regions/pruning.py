"""Remove the pieces and the gaps of a region that noise can explain."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bayesdsl.decision.regions.flanks import Fit, Grid, Span
from bayesdsl.decision.regions.spacings import Spacings

# The log likelihood ratios that they must earn. A gap needs more, since it was picked as the widest of many.
_GAP_EVIDENCE = 8.0
_PIECE_EVIDENCE = 3.0


class _Doubt(NamedTuple):
    """A piece or a gap that may be noise, and the pieces without it."""

    is_gap: bool
    ends: tuple[int, int]
    simpler: list[Span]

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


def prune(grid: Grid, pieces: list[Span]) -> tuple[list[Span], Fit]:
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


def _doubts(pieces: list[Span], fit: Fit, needed: int) -> Iterator[_Doubt]:
    ends = np.rint(fit.ends[0]).astype(int).tolist()
    held = sum(piece.last_top - piece.first_top for piece in pieces)  # at any level
    for index, (low, high) in enumerate(ends):
        yield _Doubt(False, (low, high), pieces[:index] + pieces[index + 1 :])
    for index, (left, right) in enumerate(pairwise(pieces)):
        if held + right.first_top - left.last_top < needed:
            joined = Span(left.start, left.first_top, right.last_top, right.stop)
            yield _Doubt(True, (ends[index][1], ends[index + 1][0]), [*pieces[:index], joined, *pieces[index + 2 :]])
