"""The level sets of a known density."""

import bisect
import math

import numpy as np
from scipy.optimize import brentq

from bayesdsl.decision.regions.angles import TURN
from bayesdsl.decision.regions.exact_law import Curve, Law
from bayesdsl.decision.regions.exact_mesh import FLAT, Mesh, last_inside, turning_points
from bayesdsl.decision.regions.region import Region
from bayesdsl.numerics.arrays import HostArray

_LOG_LIMIT = 2000.0  # beyond the log of any ratio of floats


class RealSets:
    """`height` is the log of the density over the reference measure. Between two knots it is monotone."""

    def __init__(self, law: Law, height: Curve, origin: float | None) -> None:
        self.mesh, self.height, self.origin = Mesh(law), height, origin
        knots = self.mesh.knots
        heights = self._heights(knots)
        self.knots = np.unique(np.concatenate([knots, *(turning_points(height, knots, heights, s) for s in (1, -1))]))
        self.heights = self._heights(self.knots)

    def holding(self, prob: float) -> Region:
        """The smallest set of this mass."""

        def excess(level: float) -> float:
            return float(np.diff(self.mesh.cdf(self._above(level))).sum() - prob)

        levels = np.unique(np.append(self.heights.clip(-_LOG_LIMIT, _LOG_LIMIT), _LOG_LIMIT + 1))
        place = max(1, bisect.bisect(levels, False, hi=len(levels) - 1, key=lambda level: excess(level) < 0))
        low, high = levels[place - 1 : place + 1]
        flat = excess(low + FLAT) <= 0 or excess(high) > 0
        level = low if flat else brentq(excess, low, high, xtol=FLAT / 100, maxiter=500)
        ends = self._filled(self._above(level + 2 * FLAT), self._above(level - 2 * FLAT), prob)
        ends = np.where(
            ends == self.knots[0], self.mesh.law.low, np.where(ends == self.knots[-1], self.mesh.law.high, ends)
        )
        if self.origin is not None and len(ends) > 1 and (ends[0, 0], ends[-1, 1]) == (self.origin, self.origin + TURN):
            ends = np.vstack([ends[1:-1], [ends[-1, 0], ends[0, 1] + TURN]])
        intervals = tuple((low, high) for low, high in ends.tolist())
        return Region(intervals, np.zeros(ends.shape), prob, float(np.exp(level)), prob, origin=self.origin)

    def _heights(self, knots: HostArray) -> HostArray:
        """At a break the density is a matter of convention, so it gets that of its higher side."""
        at_break = np.isin(knots, self.mesh.breaks)
        heights = np.full(len(knots) + 2, -math.inf)
        heights[1:-1][~at_break] = self.height(knots[~at_break])
        return np.where(at_break, np.maximum(heights[:-2], heights[2:]), heights[1:-1])

    def _above(self, level: float) -> HostArray:
        """The `(low, high)` rows of the set where the height is at least `level`."""
        changes = np.flatnonzero(np.diff(self.heights >= level, prepend=False, append=False)).reshape(-1, 2)
        inside = self.knots[changes - np.array([0, 1])].ravel()
        outside = self.knots[(changes - np.array([1, 0])).clip(0, len(self.knots) - 1)].ravel()
        if inside.size == 0:
            return np.empty((0, 2))
        return last_inside(lambda x: self.height(x) >= level, inside, outside).reshape(-1, 2)

    def _filled(self, inner: HostArray, outer: HostArray, prob: float) -> HostArray:
        """The set of mass `prob` between two others.

        A flat stretch fills from the denser pieces, or from its middle.
        """
        start, stop = [], []  # for each piece, where its ends are and how far they may go
        for low, high in outer:
            cores = inner[(inner[:, 0] >= low) & (inner[:, 1] <= high)]
            if not len(cores):
                ends = np.array([low, high])
                cores = np.full((1, 2), self._quantile(self.mesh.cdf(ends).mean(keepdims=True), ends[:1], ends[1:]))
            limits = np.concatenate([[low], (cores[:-1, 1] + cores[1:, 0]) / 2, [high]])
            start.append(cores.ravel())
            stop.append(limits.repeat(2)[1:-1])
        near, far = np.concatenate(start), np.concatenate(stop)
        cdf_near, cdf_far = self.mesh.cdf(near), self.mesh.cdf(far)
        least, most = (np.diff(cdf)[::2].sum() for cdf in (cdf_near, cdf_far))
        share = np.clip((prob - least) / (most - least), 0, 1) if most > least else 1.0
        targets = cdf_near + share * (cdf_far - cdf_near)
        return self._quantile(targets, np.minimum(near, far), np.maximum(near, far)).reshape(-1, 2)

    def _quantile(self, targets: HostArray, low: HostArray, high: HostArray) -> HostArray:
        knots = self.mesh.knots
        cell = np.searchsorted(self.mesh.below / self.mesh.total, targets).clip(1, len(knots) - 1)
        low, high = knots[cell - 1].clip(low, high), knots[cell].clip(low, high)
        return last_inside(lambda x: self.mesh.cdf(x) < targets[:, None], low, high)
