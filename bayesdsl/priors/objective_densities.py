"""From a log density that Fisher information gives to a distribution.

The density of one element is costly and known only point by point. It is a product of powers if it fits one, and else a
spline. A prior is a product of such factors, or else is computed whole inside the sampler.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
import scipy
from numpyro.distributions import Distribution, constraints

from bayesdsl.approximate.importance import effective_count
from bayesdsl.dist.improper import Flat, ImproperPrior, LogFlat, PowerLaw
from bayesdsl.dist.tabulated import Domain, LogTable, Mesh, Tabulated
from bayesdsl.errors import ModelError
from bayesdsl.graph.jit import Jitted
from bayesdsl.numerics import student_t
from bayesdsl.numerics.arrays import Array, HostArray, Shape
from bayesdsl.numerics.batching import map_batches
from bayesdsl.numerics.quadrature import sinh_trapezoid
from bayesdsl.numerics.transforms import IntervalMap
from bayesdsl.priors.metric import POINTS_A_BATCH, Metric, Space

_KNOTS, _ROUNDS, _MOST_KNOTS = 32, 20, 1000
_TAIL = 2.0 ** np.arange(14)  # panels beyond the knots, until the slowest proper tail has no mass left
_FURTHER, _DEPARTURE = np.array([1.3, 1.6, 2.0, 2.5, 3.0]), 0.1
_REACH = 30.0  # in unconstrained coordinates
_RADII = np.array([6.0, 9.0, 12.0])
_IMPORTANCE_ROUNDS, _FEW, _MANY, _FREEDOM = 30, 2**11, 2**16, 3


def product_prior(metric: Metric, log_density: Callable[[HostArray], float]) -> Any:
    """A prior with one factor for each side of the box. A factor of a standard family keeps its exact steps."""
    space, base = metric.space, metric.base
    factors, powers = [], []
    for j, side in enumerate(space.ranges):

        def along(x: float, j: int = j) -> float:
            return log_density(np.where(np.arange(len(base)) == j, x, base))

        samples = CurveSamples(along, side, 30 if metric.is_cheap else 12, base[j])
        if not metric.is_simulated:
            samples.extend()
        powers.append(samples.powers(metric.tolerance))
        standard = None if powers[-1] is None else _standard(side, powers[-1])
        factors.append(standard or interpolated(samples, 0.02 if metric.is_simulated else metric.tolerance))
    if not space.shape:
        return factors[0]
    if space.is_box and powers[0] is not None and len(set(space.ranges)) == 1 and powers == powers[:1] * len(powers):
        return factors[0].expand(space.shape).to_event(1)
    if space.is_simplex and all(type(factor) is nd.Beta for factor in factors):
        own, rest = np.array(powers).T + 1
        if np.allclose(rest[:-1], (own + rest)[1:]):
            return nd.Dirichlet(np.append(own, rest[-1])[np.argsort(space.order)])
    return _product(space, factors)


def joint_prior(space: Space, log_density: Callable[[Array], Array]) -> Any:
    """A prior that ties its elements together: computed inside the sampler, and normalised by importance sampling.

    `log_density` is a JAX function of one point of the box.
    """
    log = jax.jit(jnp.vectorize(log_density, signature="(k)->()"))
    of_rows = Jitted(log)

    def log_mass(u: HostArray) -> HostArray:
        logs = map_batches(lambda rows: of_rows(space.point(u[rows])), len(u), POINTS_A_BATCH)
        logs += sum(side.log_jacobian(u[:, j]) for j, side in enumerate(space.ranges))
        return np.where(np.isfinite(logs) & (np.abs(u).max(1) < _REACH), logs, -np.inf)

    size = len(space.ranges)
    weighted = None if _escapes(log_mass, size) else _weighted_points(log_mass, size)
    if weighted is None:
        return _PriorDensity(space, log, None).distribution()
    u, logs = weighted
    points, below = space.point(u.clip(-_REACH, _REACH)), np.cumsum(scipy.special.softmax(logs))
    log_total = float(scipy.special.logsumexp(logs) - np.log(len(logs)))

    def draw(key: Array, shape: Shape) -> Array:
        return jnp.asarray(points)[jnp.searchsorted(below[:-1], jax.random.uniform(key, shape))]

    return _PriorDensity(space, lambda point: log(point) - log_total, draw).distribution()


class CurveSamples:
    """A log density at knots that reach this far each way in the unconstrained coordinate."""

    def __init__(self, function: Callable[[float], float], side: IntervalMap, reach: float, anchor: float) -> None:
        self.function, self.side = function, side
        u = sinh_trapezoid(_KNOTS, np.arcsinh(reach))[0]
        self.u = self._told_apart(np.union1d(u, side.unconstrain(np.array([anchor]))))
        self.logs = self.at(self.u)

    def extend(self) -> None:
        """Goes on past an end where the density is yet to leave its power law, as it does if theta's scale is vast."""
        for end, inner in ((0, 1), (-1, -2)):
            if not np.isfinite(self.logs[[end, inner]]).all():
                continue
            start, power = self.u[end], (self.logs[end] - self.logs[inner]) / (self.u[end] - self.u[inner])
            further = self._told_apart(start * _FURTHER)
            logs = self.at(further)
            departs = np.abs(logs - self.logs[end] - power * (further - start)) > _DEPARTURE
            sound = len(list(itertools.takewhile(bool, map(self._is_smooth, further, logs)))) if departs.any() else 0
            if departs[:sound].any():
                order = np.argsort(u := np.r_[self.u, further[:sound]])
                self.u, self.logs = u[order], np.r_[self.logs, logs[:sound]][order]

    def _is_smooth(self, u: float, log: float) -> bool:
        """Rounding errors are not."""
        return bool(abs(self.at(u + np.array([-1e-3, 1e-3])).mean() - log) < 1e-6)

    def _told_apart(self, u: HostArray) -> HostArray:
        """Too near an end, a float no longer tells the distance."""
        for end in self.side.finite_ends:
            u = u[np.abs(self.side.constrain(u) - end) > 1e-7 * abs(end)]
        return u

    def at(self, u: HostArray) -> HostArray:
        return np.array([self.function(x) for x in self.side.constrain(u)])

    def powers(self, tolerance: float) -> list[float] | None:
        """Of the distances to the range's ends, if the density is their product."""
        is_known = np.isfinite(self.logs)
        x, logs = self.side.constrain(self.u[is_known]), self.logs[is_known]
        if is_known.mean() < 0.6:
            return None
        basis = np.stack([np.ones_like(x), *(np.log(np.abs(x - end)) for end in self.side.finite_ends)], 1)
        fitted = np.linalg.lstsq(basis, logs)[0]
        fits = np.abs(basis @ fitted - logs).max() < tolerance
        return [_simplified(power, tolerance) for power in fitted[1:]] if fits else None


def interpolated(samples: CurveSamples, tolerance: float) -> Distribution:
    """The log density as a cubic spline in the unconstrained coordinate, and straight beyond, as a power law is."""
    side, (knots, logs) = samples.side, _refined(samples, tolerance)
    spline, ends, outwards = scipy.interpolate.CubicSpline(knots, logs), knots[[0, -1]], np.array([-1, 1])
    step = -outwards * min(0.5, np.ptp(ends) / 10)
    powers = np.array([_simplified(power, 1e-3) for power in (spline(ends + step) - spline(ends)) / step])
    decay = side.log_jacobian(ends) - side.log_jacobian(ends + outwards) - outwards * powers
    is_proper = (decay >= 1.2 / np.maximum(np.abs(ends), 1)).all()  # faster than 1 / u, whose integral is infinite

    def curve(u: HostArray) -> HostArray:
        within = u.clip(*ends)
        return np.asarray(spline(within) + np.where(u < within, *powers) * (u - within))

    edges = np.r_[ends[0] - _TAIL[::-1], knots, ends[1] + _TAIL]
    mesh = Mesh(Domain(edges[0], edges[-1], False), edges[:-1], edges[1:])
    of_u = Tabulated(*mesh.refined(lambda u: curve(u) + side.log_jacobian(u), tails=False)) if is_proper else None
    table = LogTable(mesh, mesh.values(curve) - (of_u.log_total if of_u else 0))
    return _PriorDensity(
        Space(_constraint(side), (), [side], (0,)),
        lambda point: table.log_prob(jnp.clip(side.unconstrain(point[..., 0]), edges[1], edges[-2])),
        (lambda key, shape: side.constrain(of_u.sample(key, (*shape, 1)))) if of_u else None,
    ).distribution()


@dataclass(frozen=True, eq=False)
class _PriorDensity:
    """In the coordinates of a space's box, which run along a last axis. Without `draw` it is improper."""

    space: Space
    log: Callable[[Array], Array]
    draw: Callable[[Array, Shape], Array] | None

    def distribution(self) -> Distribution:
        return ImproperNoninformative(self) if self.draw is None else Noninformative(self)


class Noninformative(Distribution):  # type: ignore[misc]
    """A Jeffreys or reference prior of no standard family."""

    pytree_aux_fields = ("density",)

    def __init__(self, density: _PriorDensity) -> None:
        self.density = density
        super().__init__((), density.space.shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.density.space.support

    def log_prob(self, value: Array) -> Array:
        value = jnp.asarray(value, float)
        point, log_jacobian = self.density.space.in_box(value)
        return jnp.where(self.support(value), self.density.log(point) + log_jacobian, -jnp.inf)

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        if self.density.draw is None:
            raise ModelError("This prior is improper, so it cannot be drawn from. Bound its support.")
        signature = "(k)->(n)" if self.event_shape else "(k)->()"
        return jnp.vectorize(self.density.space.theta, signature=signature)(self.density.draw(key, sample_shape))


class ImproperNoninformative(Noninformative, ImproperPrior):
    """One with infinite mass."""


def _simplified(number: float, tolerance: float) -> float:
    """A simple fraction, if the number is as good as one."""
    simple = float(Fraction(number).limit_denominator(12))
    return simple if abs(simple - number) < tolerance else float(number)


def _refined(samples: CurveSamples, tolerance: float) -> tuple[HostArray, HostArray]:
    """Halves each gap whose middle the spline misses, and those that lead to where the density underflows."""
    u, logs = samples.u, samples.logs
    is_open = np.ones(len(u) - 1, bool)
    for attempt in range(_ROUNDS):
        is_known = np.isfinite(logs)
        if is_known.sum() < 1 + 3 * (attempt == _ROUNDS - 1):
            raise ModelError(
                "The Fisher information could be computed at too few points of the support to build the prior. Narrow "
                "the support."
            )
        is_inner = is_known[:-1] & is_known[1:]
        is_edge = (is_known[:-1] != is_known[1:]) & (attempt < 2 or is_known.sum() < _KNOTS / 2)
        gaps = np.flatnonzero((is_open & is_inner) | is_edge)
        if not len(gaps) or len(u) > _MOST_KNOTS:
            break
        middles = (u[gaps] + u[gaps + 1]) / 2
        found = samples.at(middles)
        guess = scipy.interpolate.CubicSpline(u[is_known], logs[is_known])(middles) if is_known.sum() > 1 else np.inf
        depth = np.abs(found - np.interp(0, u[is_known], logs[is_known]))
        is_open = np.zeros(len(is_open), bool)
        is_open[gaps] = np.abs(found - guess) > tolerance * (1 + (depth / 4) ** 2)
        is_open = np.insert(is_open, gaps, is_open[gaps])
        u, logs = np.insert(u, gaps + 1, middles), np.insert(logs, gaps + 1, found)
    return u[np.isfinite(logs)], logs[np.isfinite(logs)]


def _escapes(log_mass: Callable[[HostArray], HostArray], size: int) -> bool:
    """Whether the mass fails to thin out along some axis or diagonal."""
    axes = np.r_[np.eye(size), -np.eye(size)]
    ways = np.array([*axes, *map(sum, itertools.combinations(axes, 2)), np.ones(size), -np.ones(size)])
    ways = ways[ways.any(1)]
    logs = log_mass((ways[:, None] * _RADII[:, None] + 0.1).reshape(-1, size)).reshape(len(ways), -1)
    return bool((np.isfinite(logs).all(1) & (np.diff(logs) > -0.1 * np.diff(_RADII)).all(1)).any())


def _weighted_points(log_mass: Callable[[HostArray], HostArray], size: int) -> tuple[HostArray, HostArray] | None:
    """Quasi-random points from a Student t that is fitted in rounds, and their log weights; None if no t will fit."""
    shares = scipy.stats.qmc.Sobol(size + 1, seed=0).random(_MANY) + 2.0**-31
    standard = scipy.special.ndtri(shares[:, 1:]) / np.sqrt(scipy.stats.chi2.ppf(shares[:, :1], _FREEDOM) / _FREEDOM)
    proposal = student_t.standard_log_density(standard, _FREEDOM)
    centre, root = np.zeros(size), np.eye(size)

    def weighed(count: int) -> tuple[HostArray, HostArray]:
        u = centre + standard[:count] @ root.T
        return u, log_mass(u) - proposal[:count] + np.log(root.diagonal()).sum()

    for _ in range(_IMPORTANCE_ROUNDS):
        u, logs = weighed(_FEW)
        if np.isfinite(logs).sum() < 10 * size:
            root = root / 10
            continue
        is_settled = effective_count(logs) > _FEW / 10
        while effective_count(logs) < min(
            _FEW / 10, np.isfinite(logs).sum() / 2
        ):  # a few points must not decide the fit
            logs = logs / 2
        weights = scipy.special.softmax(logs)
        centre, root = weights @ u, np.linalg.cholesky(np.cov(u.T, aweights=weights))
        if is_settled:
            break
    u, logs = weighed(_MANY)
    far = scipy.special.softmax(logs) @ (np.abs(u).max(1) > _REACH * 2 / 3)
    return (u, logs) if effective_count(logs) > _MANY / 200 and far < 0.01 else None


def _standard(side: IntervalMap, powers: list[float]) -> Any:
    if not any(powers):
        return Flat(_constraint(side))
    if (side.low, side.high) == (0, np.inf):
        return LogFlat() if powers == [-1] else PowerLaw(powers[0])
    if (side.low, side.high) == (0, 1) and min(powers) > -1:
        return nd.Beta(powers[0] + 1, powers[1] + 1)
    return None


def _constraint(side: IntervalMap) -> Any:
    if len(side.finite_ends) == 1:
        return constraints.greater_than(side.low) if side.low in side.finite_ends else constraints.less_than(side.high)
    return constraints.interval(side.low, side.high) if side.finite_ends else constraints.real


def _product(space: Space, factors: list[Any]) -> Any:
    def log(point: Array) -> Array:
        return sum(factor.log_prob(point[..., j]) for j, factor in enumerate(factors))

    def draw(key: Array, shape: Shape) -> Array:
        keys = jax.random.split(key, len(factors))
        return jnp.stack([factor.sample(own, shape) for factor, own in zip(factors, keys, strict=True)], -1)

    is_improper = any(isinstance(factor, ImproperPrior) for factor in factors)
    return _PriorDensity(space, log, None if is_improper else draw).distribution()
