"""Cells that cover a density at every scale, so that each is monotone and easy to integrate."""

import itertools
import math

import numpy as np
from scipy.special import eval_legendre, roots_jacobi, roots_legendre

from bayesdsl.decision.regions.exact_law import Curve, Law
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HUGE, HostArray

FLAT = 1e-10  # log densities this close count as equal
_NEAREST = 1e-280  # to a break at 0
_NEGLIGIBLE = 1e-40
_MOST_SPLITS = 4000  # at once; beyond that the density's own rounding is being chased
_STEPS = np.linspace(0, 1, 65)

_GAUSS = roots_legendre(12)
# With nodes at its ends and middle, this rule sees the jumps that Gauss's would step over.
_LOBATTO_NODES = np.concatenate([[-1], roots_jacobi(11, 1, 1)[0], [1]])
_LOBATTO = _LOBATTO_NODES, 2 / (13 * 12 * eval_legendre(12, _LOBATTO_NODES) ** 2)


class Mesh:
    """The distribution function of a continuous law, from its density alone."""

    def __init__(self, law: Law) -> None:
        self.law = law
        self.breaks = _within(law, np.append(law.breaks, [law.low, law.high]))
        anchors = _within(law, np.append(self.breaks, law.centres))
        knots = self._ladders(anchors)
        peaks = turning_points(law.log_density, knots, law.log_density(knots), sign=1)
        self.knots = self._refined(self._trimmed(self._ladders(np.union1d(anchors, peaks))))
        masses = self._masses(self.knots[:-1], self.knots[1:])
        self.total = masses.sum()
        if not abs(self.total - 1) < 1e-4:
            raise ModelError(
                f"The density of this {law.name} integrates to {self.total:.6g}, not 1: it is improper, has atoms, "
                "or is too wide or narrow for 64-bit numbers. Pass draws from it instead."
            )
        self.below = np.append(0, masses.cumsum())

    def cdf(self, x: HostArray) -> HostArray:
        cell = np.clip(np.searchsorted(self.knots, x, side="right") - 1, 0, len(self.knots) - 2)
        start, stop = self.knots[cell], self.knots[cell + 1]
        x = np.clip(x, start, stop)
        below = self.below[cell] + self._masses(start, x)
        from_above = np.isin(stop, self.breaks)
        if from_above.any():
            below[from_above] = self.below[cell + 1][from_above] - self._masses(x[from_above], stop[from_above])
        return np.asarray(below / self.total)

    def _ladders(self, anchors: HostArray) -> HostArray:
        """Knots at growing distances from each anchor, as far as halfway to the next."""
        outer = np.union1d(anchors, np.clip([self.law.low, self.law.high], -HUGE, HUGE))
        distances = 4.0 ** np.arange(round(math.log(_NEAREST, 4)), math.log(HUGE, 4))
        rungs = [outer]
        for low, high in itertools.pairwise(outer):
            steps = distances[distances < (high - low) / 2]
            rungs += [end + way * steps[steps > 1e-15 * abs(end)] for end, way in ((low, 1), (high, -1))]
        knots = np.unique(np.concatenate(rungs))
        # Rounding blurs the nodes of a cell very near a pole, so that stretch is left to one cell and a power law.
        for place in self.breaks:
            others = np.abs(outer - place)
            room = others[others > 1e-12 * abs(place)].min(initial=HUGE)
            margin = max(min(1e-9 * abs(place), 1e-6 * room), 8 * np.spacing(abs(place)), _NEAREST)
            knots = np.append(knots[np.abs(knots - place) > margin], [place - margin, place + margin])
        return _within(self.law, np.append(knots, self.breaks))

    def _trimmed(self, knots: HostArray) -> HostArray:
        """Without the far tails."""
        weight = self.law.log_density(knots) + np.log(np.gradient(knots))
        kept = np.flatnonzero((weight > math.log(_NEGLIGIBLE)) | np.isin(knots, self.breaks))
        return knots[max(kept[0] - 1, 0) : kept[-1] + 2] if kept.size else knots

    def _refined(self, knots: HostArray) -> HostArray:
        found, start, stop = [knots], knots[:-1], knots[1:]
        plain = ~np.isin(start, self.breaks) & ~np.isin(stop, self.breaks)
        start, stop = start[plain], stop[plain]
        while 0 < len(start) < _MOST_SPLITS or len(found) == 1:
            mass, check = (self._quadrature(start, stop, rule) for rule in (_GAUSS, _LOBATTO))
            blur = np.spacing(np.maximum(np.abs(start), np.abs(stop))) / (stop - start)
            split = (np.abs(mass - check) > 1e-16 + mass * (1e-12 + 8 * blur)) | (mass > 0.01)
            split &= blur < 0.1
            middle = (start + (stop - start) / 2)[split]
            found.append(middle)
            start, stop = np.append(start[split], middle), np.append(middle, stop[split])
        return np.unique(np.concatenate(found))

    def _masses(self, start: HostArray, stop: HostArray) -> HostArray:
        masses = self._quadrature(start, stop, _GAUSS)
        for place, other in ((start, stop), (stop, start)):
            at_break = np.isin(place, self.breaks) & (start < stop)
            if at_break.any():
                masses[at_break] = self._power_law(place[at_break], other[at_break], masses[at_break])
        return masses

    def _quadrature(self, start: HostArray, stop: HostArray, rule: tuple[HostArray, HostArray]) -> HostArray:
        half = (stop - start)[..., None] / 2
        logs = self.law.log_density(start[..., None] + half * (1 + rule[0]))
        return np.asarray(np.exp(logs + np.log(half)) @ rule[1])

    def _power_law(self, place: HostArray, other: HostArray, otherwise: HostArray) -> HostArray:
        """The mass between a break and a point beside it, if the density is a power of the distance."""
        points = np.stack([other, place + (other - place) / 2])
        logs, distance = self.law.log_density(points), np.log(np.abs(points - place))
        power = 1 + (logs[0] - logs[1]) / (distance[0] - distance[1])
        return np.where((power > 0) & np.isfinite(power), np.exp(logs[0] + distance[0]) / power, otherwise)


def turning_points(curve: Curve, knots: HostArray, heights: HostArray, sign: int) -> HostArray:
    """The peaks (`sign` 1) or troughs (-1) of a curve, each sought between the neighbours of a knot that stands out."""
    steps = np.diff(sign * heights)
    moves = np.flatnonzero(np.abs(steps) > FLAT)
    turns = (steps[moves[:-1]] > 0) & (steps[moves[1:]] < 0)
    low, high = knots[moves[:-1][turns]], knots[moves[1:][turns] + 1]
    best, rows = knots[moves[1:][turns]], np.arange(len(low))
    for _ in range(12 if len(low) else 0):
        # The best so far stays in the running, as the grid may step over a narrow peak.
        points = np.hstack([_between(low, best)[:, :-1], _between(best, high)])
        values = sign * curve(points)
        top = np.where(values.max(axis=1) > values[:, len(_STEPS) - 1], values.argmax(axis=1), len(_STEPS) - 1)
        low, best, high = (points[rows, np.clip(top + shift, 0, points.shape[1] - 1)] for shift in (-1, 0, 1))
    return best


def last_inside(holds: Curve, inside: HostArray, outside: HostArray) -> HostArray:
    """For each pair, the last point on the way from `inside` to `outside` at which a condition still holds."""
    rows = np.arange(len(inside))
    for _ in range(10):
        points = _between(inside, outside)
        good = holds(points) | (points == inside[:, None])
        good[:, -1] = False
        first_out = good.argmin(axis=1)
        inside, outside = points[rows, first_out - 1], points[rows, first_out]
    return inside


def _between(start: HostArray, stop: HostArray) -> HostArray:
    return np.asarray(start[:, None] + (stop - start)[:, None] * _STEPS)


def _within(law: Law, places: HostArray) -> HostArray:
    return np.unique(places[np.isfinite(places) & (law.low <= places) & (places <= law.high)])
