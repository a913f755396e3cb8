"""The most probable values of a known law on the integers."""

import numpy as np

from bayesdsl.decision.regions.exact_law import Curve, Law
from bayesdsl.decision.regions.region import Region
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray

_FIRST_REACH = 2**12
_MOST_VALUES = 2**24
_SHORT_RANGE = 2**20


class IntegerSets:
    def __init__(self, law: Law, height: Curve) -> None:
        self.law, self.height = law, height
        self.anchors = np.unique(np.append(law.centres, law.breaks).clip(law.low, law.high).round())
        self._rank(_SHORT_RANGE if law.high - law.low < _SHORT_RANGE else _FIRST_REACH)

    def holding(self, prob: float) -> Region:
        """The fewest values that hold at least this mass."""
        while True:
            count = int(np.searchsorted(self.held, prob * (1 - 1e-12))) + 1
            # Values not yet seen can matter only if those at the rim of the seen are as probable as those taken.
            if count <= len(self.held) and self.rim <= self.heights[count - 1]:
                break
            if self.reach > self.law.high - self.law.low or 2 * len(self.held) > _MOST_VALUES:
                raise ModelError(
                    f"The {len(self.held):,} whole numbers nearest the middle of this {self.law.name} hold "
                    f"{self.held[-1]:.6g} of its mass: it is too wide, or not on the integers. Pass draws from it "
                    "instead."
                )
            self._rank(2 * self.reach)
        members = np.sort(self.values[:count]).astype(np.int64)
        gaps = np.diff(members) > 1
        lows, highs = members[np.append(True, gaps)].tolist(), members[np.append(gaps, True)].tolist()
        mass, level = min(float(self.held[count - 1]), 1), float(np.exp(self.heights[count - 1]))
        return Region(tuple(zip(lows, highs, strict=True)), np.zeros((len(lows), 2)), mass, level, prob, integer=True)

    def _rank(self, reach: int) -> None:
        """Sort the values within `reach` of an anchor, the highest first; among equals, the nearest to the median."""
        values = self._near_anchors(reach)
        masses, heights = np.exp(self.law.log_density(values)), self.height(values)
        gaps = np.diff(values, prepend=self.law.low - 1, append=self.law.high + 1) > 1
        self.reach, self.rim = reach, heights[gaps[:-1] | gaps[1:]].max(initial=-np.inf)
        median = values[np.searchsorted(masses.cumsum(), masses.sum() / 2)]
        order = np.lexsort((np.abs(values - median), -heights.round(12)))
        self.values, self.heights, self.held = values[order], heights[order], masses[order].cumsum()

    def _near_anchors(self, reach: int) -> HostArray:
        stops = np.minimum(self.anchors + reach, self.law.high) + 1
        starts = np.maximum(self.anchors - reach, np.append(self.law.low, stops[:-1]))
        return np.concatenate([np.arange(start, stop) for start, stop in zip(starts, stops, strict=True)])
