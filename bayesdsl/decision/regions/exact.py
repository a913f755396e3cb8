"""The highest density region of a known scalar distribution."""

import bisect
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import brentq
from scipy.special import eval_legendre, roots_jacobi, roots_legendre

from bayesdsl.decision.regions.reference import Reference
from bayesdsl.decision.regions.region import TURN, Region, wrap
from bayesdsl.dist.scalar_law import Curve, ScalarLaw, is_distribution, read_law
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HUGE, HostArray, float64

# The most probable values of a known law on the integers.

_FIRST_REACH = 2**12
_MOST_VALUES = 2**24
_SHORT_RANGE = 2**20
_MOST_TURNS = 16  # each way, of a density that is wound round the circle


class IntegerSets:
    def __init__(self, law: ScalarLaw, height: Curve) -> None:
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


# Cells that cover a density at every scale, so that each is monotone and easy to integrate.

FLAT = 1e-10  # log densities this close count as equal
_NEAREST = 1e-280  # to a break at 0
_NEGLIGIBLE = 1e-40
_MOST_SPLITS = 4000  # at once; beyond that the density's own rounding is being chased
_STEPS = np.linspace(0, 1, 65)

_GAUSS = roots_legendre(12)
# With nodes at its ends and middle, this rule sees the jumps that Gauss's would step over.
_LOBATTO_NODES = np.concatenate([[-1], roots_jacobi(11, 1, 1)[0], [1]])
_LOBATTO = _LOBATTO_NODES, 2 / (13 * 12 * eval_legendre(12, _LOBATTO_NODES) ** 2)


class Cover:
    """The distribution function of a continuous law, from its density alone."""

    def __init__(self, law: ScalarLaw) -> None:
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


def _within(law: ScalarLaw, places: HostArray) -> HostArray:
    return np.unique(places[np.isfinite(places) & (law.low <= places) & (places <= law.high)])


# The level sets of a known density.

_LOG_LIMIT = 2000.0  # beyond the log of any ratio of floats


class RealSets:
    """`height` is the log of the density over the reference measure. Between two knots it is monotone."""

    def __init__(self, law: ScalarLaw, height: Curve, origin: float | None) -> None:
        self.mesh, self.height, self.origin = Cover(law), height, origin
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


__all__ = ["exact_region", "exact_sets", "is_distribution"]

Measure = Callable[[Any], Any]


def exact_region(distribution: Any, prob: float, measure: Measure | None = None, circular: bool = False) -> Region:
    """The region of a NumPyro or frozen SciPy distribution, for a `prob` that has been checked."""
    with float64():
        return exact_sets(distribution, measure, circular).holding(prob)


def exact_sets(distribution: Any, measure: Measure | None, circular: bool) -> RealSets | IntegerSets:
    """All the regions of a distribution. Call it, and use the result, in 64 bits."""
    law = read_law(distribution)
    if law.discrete:
        if circular:
            raise ModelError(f"circular=True is for angles in radians, and this {law.name} is discrete. Leave it out.")
        return IntegerSets(law, _height(law, measure))
    origin = (0.0 if law.low >= 0 else -math.pi) if circular else None
    if origin is not None:
        law = _on_circle(law, origin)
    return RealSets(law, _height(law, measure), origin)


def _on_circle(law: ScalarLaw, origin: float) -> ScalarLaw:
    """The law of the angle in the turn that starts at `origin`."""
    middle = np.clip(np.median(law.centres), law.low, law.high)
    reach = np.clip(middle + _MOST_TURNS * TURN * np.array([-1, 1]), law.low, law.high)
    shifts = TURN * np.arange(math.floor((reach[0] - origin) / TURN), math.ceil((reach[1] - origin) / TURN))

    def score(x: HostArray) -> HostArray:
        return np.asarray(np.logaddexp.reduce(law.log_density(x[:, None] + shifts), axis=1))

    return ScalarLaw(law.name, score, origin, origin + TURN, False, wrap(law.centres, origin), wrap(law.breaks, origin))


def _height(law: ScalarLaw, measure: Measure | None) -> Curve:
    if measure is None:
        return law.log_density

    def height(x: HostArray) -> HostArray:
        logs = law.log_density(x)
        # The measure need only be defined where there is mass.
        live = (logs > -800) & (law.discrete | ((law.low < x) & (x < law.high)))
        logs[~live] = -np.inf
        if live.any():
            logs[live] -= np.log(_reference(measure, x[live]))
        return logs

    return height


def _reference(measure: Measure, points: HostArray) -> HostArray:
    values = Reference(measure).at(points)
    if (bad := ~(values >= 0)).any():
        raise ModelError(
            f"measure is {values[bad][0]} at {points[bad][0]:g}. It must be a positive density wherever there is mass."
        )
    return values
