"""A function of one element, known point by point: a product of powers if it is one, else a spline."""

import itertools
from collections.abc import Callable
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
from scipy.interpolate import CubicSpline

from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.priors.objective.space import Range

_KNOTS, _ROUNDS, _MOST_KNOTS = 32, 20, 1000
_FURTHER, _BEND = np.array([1.3, 1.6, 2.0, 2.5, 3.0]), 0.1


class Samples:
    """A log density at knots that reach this far each way along the stretched range."""

    def __init__(self, function: Callable[[float], float], side: Range, reach: float, anchor: float) -> None:
        self.function, self.side = function, side
        u = np.sinh(np.linspace(-1, 1, _KNOTS) * np.arcsinh(reach))
        self.u = self._told_apart(np.union1d(u, side.stretched(np.array([anchor]))))
        self.logs = self.at(self.u)

    def extend(self) -> None:
        """Goes on past an end where the density is yet to leave its power law, as it does if theta's scale is vast."""
        for end, inner in ((0, 1), (-1, -2)):
            if not np.isfinite(self.logs[[end, inner]]).all():
                continue
            start, slope = self.u[end], (self.logs[end] - self.logs[inner]) / (self.u[end] - self.u[inner])
            further = self._told_apart(start * _FURTHER)
            logs = self.at(further)
            bends = np.abs(logs - self.logs[end] - slope * (further - start)) > _BEND
            sound = len(list(itertools.takewhile(bool, map(self._is_smooth, further, logs)))) if bends.any() else 0
            if bends[:sound].any():
                order = np.argsort(u := np.r_[self.u, further[:sound]])
                self.u, self.logs = u[order], np.r_[self.logs, logs[:sound]][order]

    def _is_smooth(self, u: float, log: float) -> bool:
        """Rounding errors are not."""
        return bool(abs(self.at(u + np.array([-1e-3, 1e-3])).mean() - log) < 1e-6)

    def _told_apart(self, u: HostArray) -> HostArray:
        """Too near an end, a float no longer tells the distance."""
        for end in self.side.ends:
            u = u[np.abs(self.side.at(u) - end) > 1e-7 * abs(end)]
        return u

    def at(self, u: HostArray) -> HostArray:
        return np.array([self.function(x) for x in self.side.at(u)])

    def powers(self, tolerance: float) -> list[float] | None:
        """Of the distances to the range's ends, if the density is their product."""
        is_known = np.isfinite(self.logs)
        x, logs = self.side.at(self.u[is_known]), self.logs[is_known]
        if is_known.mean() < 0.6:
            return None
        basis = np.stack([np.ones_like(x), *(np.log(np.abs(x - end)) for end in self.side.ends)], 1)
        fitted = np.linalg.lstsq(basis, logs)[0]
        fits = np.abs(basis @ fitted - logs).max() < tolerance
        return [tidy(power, tolerance) for power in fitted[1:]] if fits else None


class Spline:
    """A log density in a stretched coordinate: cubic between the knots, and straight beyond, as a power law is."""

    def __init__(self, samples: Samples, tolerance: float) -> None:
        self.side = samples.side
        self.knots, logs = _refined(samples, tolerance)
        self.cubic = CubicSpline(self.knots, logs)
        ends = self.knots[[0, -1]]
        inwards = np.array([1, -1]) * min(0.5, np.ptp(ends) / 10)
        slopes = (self.cubic(ends + inwards) - self.cubic(ends)) / inwards
        self.slopes = np.array([tidy(slope, 1e-3) for slope in slopes])

    def __call__(self, x: Array) -> Array:
        u = self.side.stretched(jnp.asarray(x, float))
        within = jnp.clip(u, self.knots[0], self.knots[-1])
        piece = jnp.searchsorted(self.knots[1:-1], within, method="compare_all")  # a loop would blind the compiler
        a, b, c, d = jnp.asarray(self.cubic.c)[:, piece]
        t = within - jnp.asarray(self.knots)[piece]
        return ((a * t + b) * t + c) * t + d + jnp.where(u < within, *self.slopes) * (u - within)

    def mass(self) -> tuple[HostArray, HostArray, float] | None:
        """Stretched points, the share of the mass below each, and the log of it all; None if that is infinite."""
        ends = self.knots[[0, -1]]
        outwards = np.array([-1, 1])
        decay = self.side.log_slope(ends) - self.side.log_slope(ends + outwards) - outwards * self.slopes
        if (decay < 1.2 / np.maximum(np.abs(ends), 1)).any():  # no faster than 1 / u, whose integral is infinite
            return None
        beyond = np.linspace(0, 25, 501)[1:]
        knots = np.r_[ends[0] - beyond[::-1] / decay[0], self.knots, ends[1] + beyond / decay[1]]
        u = np.interp(np.arange(0, len(knots) - 0.99, 1 / 16), np.arange(len(knots)), knots)
        nodes, weights = np.polynomial.legendre.leggauss(3)
        inner = u[:-1, None] + np.diff(u)[:, None] * (nodes + 1) / 2
        within = inner.clip(*ends)
        logs = self.cubic(within) + np.where(inner < within, *self.slopes) * (inner - within)
        logs += self.side.log_slope(inner)
        below = np.r_[0, np.cumsum(np.exp(logs - logs.max()) @ weights * np.diff(u) / 2)]
        return u, below / below[-1], float(np.log(below[-1]) + logs.max())


def tidy(number: float, tolerance: float) -> float:
    """A simple fraction, if the number is as good as one."""
    simple = float(Fraction(number).limit_denominator(12))
    return simple if abs(simple - number) < tolerance else float(number)


def _refined(samples: Samples, tolerance: float) -> tuple[HostArray, HostArray]:
    """Halves each gap whose middle the spline misses, and those that lead to where the density underflows."""
    u, logs = samples.u, samples.logs
    is_open = np.ones(len(u) - 1, bool)
    for attempt in range(_ROUNDS):
        is_known = np.isfinite(logs)
        if is_known.sum() < 1 + 3 * (attempt == _ROUNDS - 1):
            raise ModelError("The information could be worked out at too few points. Narrow the support.")
        is_inner = is_known[:-1] & is_known[1:]
        is_edge = (is_known[:-1] != is_known[1:]) & (attempt < 2 or is_known.sum() < _KNOTS / 2)
        gaps = np.flatnonzero((is_open & is_inner) | is_edge)
        if not len(gaps) or len(u) > _MOST_KNOTS:
            break
        middles = (u[gaps] + u[gaps + 1]) / 2
        found = samples.at(middles)
        guess = CubicSpline(u[is_known], logs[is_known])(middles) if is_known.sum() > 1 else np.inf
        depth = np.abs(found - np.interp(0, u[is_known], logs[is_known]))
        is_open = np.zeros(len(is_open), bool)
        is_open[gaps] = np.abs(found - guess) > tolerance * (1 + (depth / 4) ** 2)
        is_open = np.insert(is_open, gaps, is_open[gaps])
        u, logs = np.insert(u, gaps + 1, middles), np.insert(logs, gaps + 1, found)
    return u[np.isfinite(logs)], logs[np.isfinite(logs)]
