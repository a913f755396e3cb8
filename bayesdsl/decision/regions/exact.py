"""The highest density regions of a known scalar distribution: level sets of its density, with masses from a table."""

import bisect
import math
from dataclasses import replace
from typing import Any

import numpy as np
import scipy

from bayesdsl.decision.regions.reference import Reference
from bayesdsl.decision.regions.region import Region, consecutive_runs
from bayesdsl.dist.scalar_law import Curve, ScalarLaw, read_law
from bayesdsl.dist.tabulated import Domain, Mesh, Tabulated
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.results.angles import TURN, wrap

_FIRST_REACH = 2**12
_MOST_VALUES = 2**24
_SHORT_RANGE = 2**20
_MOST_TURNS = 16  # each way, of a density that is wound round the circle
_FLAT = 1e-10  # log densities this close count as equal
_LADDER = 4.0 ** np.arange(-465, 499)  # from 1e-280 to 1e300
_NEGLIGIBLE = 1e-40
_MOST_SPLITS = 4000  # at once; beyond that the density's own rounding is being chased
_STEPS = np.linspace(0, 1, 65)
_LOG_LIMIT = 2000.0  # beyond the log of any ratio of floats


def exact_sets(distribution: Any, reference: Reference | None, circular: bool | None) -> "RealSets | IntegerSets":
    """All the regions of a distribution. Call it, and use the result, in 64 bits."""
    law = read_law(distribution)
    if (origin := turn_of(law, circular)) is not None:
        law = on_circle(law, origin)
    log_ratio = _log_ratio_of(law, reference)
    return IntegerSets(law, log_ratio) if law.discrete else RealSets(law, log_ratio, origin)


def turn_of(law: ScalarLaw, circular: bool | None) -> float | None:
    """The start of the turn, if the law is to be read as one of angles."""
    if circular and law.discrete:
        raise ModelError(f"circular=True is for angles in radians, and this {law.name} is discrete. Leave it out.")
    if circular or (circular is None and law.name == "VonMises"):
        return 0.0 if law.low >= 0 else -math.pi
    return None


class RealSets:
    """The level sets of `log_ratio`, the log of the density over the reference measure.

    The knots include its turning points, so between two of them it is monotone.
    """

    def __init__(self, law: ScalarLaw, log_ratio: Curve, origin: float | None) -> None:
        self.law, self.table, self.log_ratio, self.origin = law, tabulated(law), log_ratio, origin
        knots = self.table.edges
        log_ratios = self._log_ratios(knots)
        maxima, minima = (_turning_points(log_ratio, knots, log_ratios, sign) for sign in (1, -1))
        self.knots = np.unique(np.r_[knots, maxima, minima])
        self.log_ratios = self._log_ratios(self.knots)

    def holding(self, prob: float) -> Region:
        """The smallest set of this mass."""

        def excess(level: float) -> float:
            return float(np.diff(self.table.mass_below(self._above(level))).sum() - prob)

        levels = np.unique(np.append(self.log_ratios.clip(-_LOG_LIMIT, _LOG_LIMIT), _LOG_LIMIT + 1))
        place = max(1, bisect.bisect(levels, False, hi=len(levels) - 1, key=lambda level: excess(level) < 0))
        low, high = levels[place - 1 : place + 1]
        flat = excess(low + _FLAT) <= 0 or excess(high) > 0
        level = low if flat else scipy.optimize.brentq(excess, low, high, xtol=_FLAT / 100, maxiter=500)
        ends = self._filled(self._above(level + 2 * _FLAT), self._above(level - 2 * _FLAT), prob)
        ends = np.where(ends == self.knots[0], self.law.low, np.where(ends == self.knots[-1], self.law.high, ends))
        if self.origin is not None and len(ends) > 1 and (ends[0, 0], ends[-1, 1]) == (self.origin, self.origin + TURN):
            ends = np.vstack([ends[1:-1], [ends[-1, 0], ends[0, 1] + TURN]])
        intervals = tuple((low, high) for low, high in ends.tolist())
        return Region(intervals, np.zeros(ends.shape), prob, float(np.exp(level)), prob, origin=self.origin)

    def _log_ratios(self, knots: HostArray) -> HostArray:
        """At a break the density is a matter of convention, so it gets that of its higher side."""
        at_break = np.isin(knots, [*self.law.breaks, self.law.low, self.law.high])
        log_ratios = np.full(len(knots) + 2, -math.inf)
        log_ratios[1:-1][~at_break] = self.log_ratio(knots[~at_break])
        return np.where(at_break, np.maximum(log_ratios[:-2], log_ratios[2:]), log_ratios[1:-1])

    def _above(self, level: float) -> HostArray:
        """The `(low, high)` rows of the set where the log ratio is at least `level`."""
        changes = np.flatnonzero(np.diff(self.log_ratios >= level, prepend=False, append=False)).reshape(-1, 2)
        inside = self.knots[changes - np.array([0, 1])].ravel()
        outside = self.knots[(changes - np.array([1, 0])).clip(0, len(self.knots) - 1)].ravel()
        if inside.size == 0:
            return np.empty((0, 2))
        return _last_inside(lambda x: self.log_ratio(x) >= level, inside, outside).reshape(-1, 2)

    def _filled(self, inner: HostArray, outer: HostArray, prob: float) -> HostArray:
        """The set of mass `prob` between two others.

        A flat stretch fills from the denser pieces, or from its middle.
        """
        start, stop = [], []  # for each piece, where its ends are and how far they may go
        for low, high in outer:
            cores = inner[(inner[:, 0] >= low) & (inner[:, 1] <= high)]
            if not len(cores):
                middle = self.table.quantile(self.table.mass_below(np.array([low, high])).mean(keepdims=True))
                cores = np.full((1, 2), middle.clip(low, high))
            limits = np.concatenate([[low], (cores[:-1, 1] + cores[1:, 0]) / 2, [high]])
            start.append(cores.ravel())
            stop.append(limits.repeat(2)[1:-1])
        near, far = np.concatenate(start), np.concatenate(stop)
        cdf_near, cdf_far = self.table.mass_below(near), self.table.mass_below(far)
        least, most = (np.diff(cdf)[::2].sum() for cdf in (cdf_near, cdf_far))
        share = np.clip((prob - least) / (most - least), 0, 1) if most > least else 1.0
        targets = cdf_near + share * (cdf_far - cdf_near)
        return np.reshape(self.table.quantile(targets).clip(np.minimum(near, far), np.maximum(near, far)), (-1, 2))


class IntegerSets:
    """The sets of whole numbers at which `log_ratio`, the log probability over the reference measure, is highest."""

    def __init__(self, law: ScalarLaw, log_ratio: Curve) -> None:
        self.law, self.log_ratio = law, log_ratio
        self.anchors = np.unique(np.append(law.centres, law.breaks).clip(law.low, law.high).round())
        self._rank(_SHORT_RANGE if law.high - law.low < _SHORT_RANGE else _FIRST_REACH)

    def holding(self, prob: float) -> Region:
        """The fewest values that hold at least this mass."""
        while True:
            count = int(np.searchsorted(self.held, prob * (1 - 1e-12))) + 1
            # Values not yet seen can matter only if those at the rim of the seen are as probable as those taken.
            if count <= len(self.held) and self.rim <= self.log_ratios[count - 1]:
                break
            if self.reach > self.law.high - self.law.low or 2 * len(self.held) > _MOST_VALUES:
                raise ModelError(
                    f"The {len(self.held):,} whole numbers nearest the middle of this {self.law.name} hold "
                    f"{self.held[-1]:.6g} of its mass: it is too wide, or not on the integers. Pass draws from it "
                    "instead."
                )
            self._rank(2 * self.reach)
        runs = consecutive_runs(np.sort(self.values[:count]).astype(np.int64))
        mass, level = min(float(self.held[count - 1]), 1), float(np.exp(self.log_ratios[count - 1]))
        return Region(tuple(map(tuple, runs.tolist())), np.zeros(runs.shape), mass, level, prob, integer=True)

    def _rank(self, reach: int) -> None:
        """Sort the values within `reach` of an anchor, the highest first; among equals, the nearest to the median."""
        values = self._near_anchors(reach)
        masses, log_ratios = np.exp(self.law.log_density(values)), self.log_ratio(values)
        gaps = np.diff(values, prepend=self.law.low - 1, append=self.law.high + 1) > 1
        self.reach, self.rim = reach, log_ratios[gaps[:-1] | gaps[1:]].max(initial=-np.inf)
        median = values[np.searchsorted(masses.cumsum(), masses.sum() / 2)]
        order = np.lexsort((np.abs(values - median), -log_ratios.round(12)))
        self.values, self.log_ratios, self.held = values[order], log_ratios[order], masses[order].cumsum()

    def _near_anchors(self, reach: int) -> HostArray:
        stops = np.minimum(self.anchors + reach, self.law.high) + 1
        starts = np.maximum(self.anchors - reach, np.append(self.law.low, stops[:-1]))
        return np.concatenate([np.arange(start, stop) for start, stop in zip(starts, stops, strict=True)])


def mesh_of(law: ScalarLaw, negligible: float) -> tuple[Mesh, HostArray]:
    """A mesh that closes in on each mode and leaves out the far tails, and the log density at its nodes."""
    domain = Domain(law.low, law.high, False)
    knots = Mesh.around(domain, law.centres, law.breaks, _LADDER).edges
    modes = _turning_points(law.log_density, knots, law.log_density(knots), sign=1)
    mesh = Mesh.around(domain, np.append(law.centres, modes), law.breaks, _LADDER)
    log_masses = law.log_density(mesh.edges) + np.log(np.gradient(mesh.edges))
    kept = np.flatnonzero((log_masses > math.log(negligible)) | np.isin(mesh.edges, mesh.breaks))
    panels = slice(max(kept[0] - 1, 0), kept[-1] + 1) if kept.size else slice(None)
    mesh = replace(mesh, left=mesh.left[panels], right=mesh.right[panels])
    return mesh.refined(law.log_density, tails=False, settle_after=_MOST_SPLITS)


def tabulated(law: ScalarLaw) -> Tabulated:
    table = Tabulated(*mesh_of(law, _NEGLIGIBLE))
    if not abs(table.log_total) < 1e-4:
        raise ModelError(
            f"The density of this {law.name} integrates to {np.exp(table.log_total):.6g}, not 1. The distribution is "
            "improper, has point masses, or is too wide or narrow for 64-bit numbers. Pass draws from it instead."
        )
    return table


def _turning_points(curve: Curve, knots: HostArray, at_knots: HostArray, sign: int) -> HostArray:
    """The maxima (`sign` 1) or minima (-1) of a curve, each sought between the neighbours of a knot that stands out."""
    steps = np.diff(sign * at_knots)
    moves = np.flatnonzero(np.abs(steps) > _FLAT)
    turns = (steps[moves[:-1]] > 0) & (steps[moves[1:]] < 0)
    low, high = knots[moves[:-1][turns]], knots[moves[1:][turns] + 1]
    best, rows = knots[moves[1:][turns]], np.arange(len(low))
    for _ in range(12 if len(low) else 0):
        # The best so far stays in the running, as the grid may step over a narrow mode.
        points = np.hstack([_between(low, best)[:, :-1], _between(best, high)])
        values = sign * curve(points)
        top = np.where(values.max(axis=1) > values[:, len(_STEPS) - 1], values.argmax(axis=1), len(_STEPS) - 1)
        low, best, high = (points[rows, np.clip(top + shift, 0, points.shape[1] - 1)] for shift in (-1, 0, 1))
    return best


def _last_inside(holds: Curve, inside: HostArray, outside: HostArray) -> HostArray:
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


def on_circle(law: ScalarLaw, origin: float) -> ScalarLaw:
    """The law of the angle in the turn that starts at `origin`."""
    middle = np.clip(np.median(law.centres), law.low, law.high)
    reach = np.clip(middle + _MOST_TURNS * TURN * np.array([-1, 1]), law.low, law.high)
    shifts = TURN * np.arange(math.floor((reach[0] - origin) / TURN), math.ceil((reach[1] - origin) / TURN))

    def score(x: HostArray) -> HostArray:
        return np.asarray(np.logaddexp.reduce(law.log_density(x[:, None] + shifts), axis=1))

    return ScalarLaw(law.name, score, origin, origin + TURN, False, wrap(law.centres, origin), wrap(law.breaks, origin))


def _log_ratio_of(law: ScalarLaw, reference: Reference | None) -> Curve:
    if reference is None:
        return law.log_density

    def log_ratio(x: HostArray) -> HostArray:
        logs = law.log_density(x)
        # The measure need only be defined where there is mass.
        live = (logs > -800) & (law.discrete | ((law.low < x) & (x < law.high)))
        values = reference.at(x[live]) if live.any() else np.empty(0)
        if (bad := ~(values >= 0)).any():
            raise ModelError(
                f"measure is {values[bad][0]} at {x[live][bad][0]:g}. It must be a positive density wherever there is "
                "mass."
            )
        logs[live] -= np.log(values)
        return np.where(live, logs, -np.inf)

    return log_ratio
