"""From one start to a local maximum, and what kind it is: regular, on a boundary, at a corner or on a ridge.

Where there is none, it says whether the density has a pole or keeps rising towards infinity.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy
from numpyro.distributions import constraints

from bayesdsl.approximate.target import Edge, ModeTarget, Position, SiteValues
from bayesdsl.errors import quoted
from bayesdsl.graph import build
from bayesdsl.graph.evaluate import evaluate_on_host
from bayesdsl.graph.node import ordered
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.optimize import LARGEST_DENSE, SINGULAR, Objective, Optimum, maximize, principal_axes

_SMOOTHINGS = (1e-1, 1e-2, 1e-4, 1e-6, 1e-8, 1e-10)
_STILL_SMOOTHED = 1e-4
_TOLERANCE = 1e-14
_CLOSING = 20
"""A gap that narrows this many times as the smoothing goes was held open by the smoothing alone."""
_TOWARDS_A_POLE = 10
"""In e-folds."""
_NEARLY = 0.99
_ROUNDING = 1e-10
"""Relative to a log density."""
_PROBE = 0.1
"""In standard deviations."""
_MOST_E_FOLDS = 5
_FLAT, _FALLEN = 1e-5, 1e-3
"""Falls in the log density: one that is nothing, and one that is beyond doubt."""
_LARGEST_WITHOUT_GRADIENT = 20
_CORNERS = ("select_n", "max", "min", "clamp", "sign", "floor", "ceil", "round", "reduce_max", "reduce_min", "sort")


class ActiveSet(NamedTuple):
    """The sites that touch a bound of their own support, some other inequality constraint, or a kink."""

    values: SiteValues
    """Of all sites, put exactly on what they touch."""
    bounds: tuple[str, ...]
    inequalities: tuple[str, ...]
    kinks: tuple[str, ...]


@dataclass(frozen=True)
class LocalMaximum:
    position: Position
    log_density: float
    objective: Objective
    active: ActiveSet
    ridge: tuple[str, ...]
    is_smooth: bool

    @property
    def boundary(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.active.bounds + self.active.inequalities))


class Unbounded(NamedTuple):
    """A search that met no maximum."""

    log_density: float
    sites: tuple[str, ...]
    cause: str
    advice: str
    has_supremum: bool = False
    """The density itself is bounded, and nears its supremum as the sites go to infinity."""
    resumes_at: Position | None = None
    """Where it stopped, if it may only have run out of steps."""


def first_stage(target: ModeTarget, start: Position) -> Optimum:
    """The most smoothed search, which is enough to tell which starts lead to the same maximum."""
    return maximize(target.objective(start, _SMOOTHINGS[0]), start.unconstrained, 1e-8)


def later_stages(target: ModeTarget, start: Position, optimum: Optimum, again: int = 2) -> LocalMaximum | Unbounded:
    """From the end of the `first_stage`, with ever less smoothing. It may begin `again` this many times."""
    position = smoothed = start.moved_to(optimum.point)
    pairs = zip(target.kink_scales(position), target.kink_scales(start), strict=True)
    scales = [np.maximum(now, 1e-3 * first) for now, first in pairs]
    for smoothing in _SMOOTHINGS[1:] if target.needs_smoothing else ():
        if not optimum.converged:
            break
        tolerance = max(1e-4 * smoothing, _TOLERANCE)
        optimum = maximize(target.objective(position, smoothing, scales), optimum.point, tolerance)
        position = start.moved_to(optimum.point)
        smoothed = position if smoothing >= _STILL_SMOOTHED else smoothed
    exact = target.objective(position, 0.0, scales)
    if not optimum.converged and target.inequalities and not target.kinks:
        # A slack that is mostly rounding, such as a tiny difference of two probabilities, makes its barrier rough.
        unbarred = maximize(exact, optimum.point, _TOLERANCE)
        if unbarred.converged and abs(unbarred.gradient @ unbarred.direction) < _ROUNDING:
            optimum, position = unbarred, (smoothed := start.moved_to(unbarred.point))
    active = _active_set(target, smoothed, position)
    keeps_smoothing = bool(active.inequalities or active.kinks)
    if optimum.converged and not keeps_smoothing:
        # A bound at which the gradient is zero is neared slowly, and the search for it may not converge.
        closer = maximize(exact, optimum.point, _TOLERANCE**1.5 if active.bounds else _TOLERANCE)
        if closer.converged or not active.bounds:
            optimum, position = closer, start.moved_to(closer.point)
            active = _active_set(target, smoothed if active.bounds else position, position)
    if not optimum.converged:
        return _after_stalling(target, exact, start, optimum)
    optimum = optimum._replace(log_density=exact.log_density(optimum.point))
    gain = optimum.log_density - exact.log_density(smoothed.unconstrained)
    if again and any(active[1:]) and gain > _SMOOTHINGS[0] + 10 * _STILL_SMOOTHED * optimum.point.size:
        # The smoothing cannot have cost so much. The climb left a plateau late, and that is why some gaps narrowed.
        afresh = maximize(target.objective(start, _SMOOTHINGS[0]), optimum.point, 1e-8)
        return later_stages(target, start, afresh, again - 1)
    is_on_bound = np.isin(target.site_of, active.bounds) & (np.abs(optimum.point - smoothed.unconstrained) > 1)
    if keeps_smoothing:  # a ridge is still flat when the constraints and kinks are smoothed
        smooth = target.objective(smoothed, _SMOOTHINGS[1], scales)
        ridge = _flat_directions(target, smooth, maximize(smooth, smoothed.unconstrained, _TOLERANCE), is_on_bound)[1]
    else:
        ways, ridge = _flat_directions(target, exact, optimum, is_on_bound)
        for way in ways:
            if rising := _going_to_infinity(target, position, way):
                cause = f"The {target.noun} keeps rising as {quoted(rising)} goes to infinity, as with separated data"
                advice = "Give that parameter a proper prior, and use bd.map_estimate or bd.fit."
                return Unbounded(optimum.log_density, rising, cause, advice, has_supremum=True)
            if exact.log_density(optimum.point + way) > optimum.log_density - _ROUNDING:
                active = active._replace(bounds=tuple(dict.fromkeys(active.bounds + moved_by(target, way))))
    return LocalMaximum(position, optimum.log_density, exact, active, ridge, is_smooth=not active.kinks)


def moved_by(target: ModeTarget, direction: HostArray) -> tuple[str, ...]:
    """The sites that a direction in the unconstrained coordinates changes."""
    return tuple(map(str, dict.fromkeys(target.site_of[np.abs(direction) >= 1e-3 * np.abs(direction).max()])))


def falls(objective: Objective, point: HostArray, log_density: float, step: HostArray) -> HostArray:
    """How much lower the log density is a step away, in each of the two directions."""
    others = np.array([objective.log_density(point + step), objective.log_density(point - step)])
    return np.asarray(np.nan_to_num(log_density - others, nan=np.inf))


def _active_set(target: ModeTarget, smoothed: Position, final: Position) -> ActiveSet:
    """What is touched shows as a gap that closes between the two positions."""
    before, after, values = target.values(smoothed), target.values(final), target.values(final)

    def closed(edge: Edge) -> HostArray:
        wide = evaluate_on_host([edge.gap], before)[0]
        narrow, side = evaluate_on_host([edge.gap, edge.above], after)
        is_rounding = (np.abs(narrow) <= 8 * np.spacing(np.abs(side))) & (side != 0)
        return np.asarray((np.abs(narrow) * _CLOSING < np.abs(wide)) | is_rounding)

    def is_as_high(moved: SiteValues) -> bool:
        return target.log_density_at(moved) >= (found := target.log_density_at(after)) - _ROUNDING * (1 + abs(found))

    def reached(end: Edge) -> HostArray:
        """A mode may lie very near an end and yet inside it. The density then falls on the rest of the way."""
        where = closed(end)
        if not where.any() or is_as_high(_towards(target, end, where, after, _NEARLY)):
            return where
        each = (np.arange(where.size).reshape(where.shape) == k for k in np.flatnonzero(where))
        return sum((one for one in each if is_as_high(_towards(target, end, one, after, _NEARLY))), 0 * where) > 0

    def touching(edges: Iterable[Edge], test: Callable[[Edge], HostArray] = closed) -> tuple[str, ...]:
        touched = [(edge, where) for edge in edges if (where := test(edge)).any()]
        for edge, where in touched:
            if is_as_high(snapped := _towards(target, edge, where, values, 1.0)):
                values.update(snapped)
        return tuple(name for name in target.continuous if any(name in edge.gap.reads for edge, _ in touched))

    bounds = []
    for name, approach in _approaches(target, smoothed, final).items():
        site = target.sites[name]
        ends = [Edge(site.variable, end) for end in (site.support.low, site.support.high) if end]
        if touching(ends, reached) or (site.support.joint is not None and approach > np.log(_CLOSING)):
            bounds.append(name)
    return ActiveSet(values, tuple(bounds), touching(target.inequalities), touching(target.kinks.values()))


def _towards(target: ModeTarget, edge: Edge, where: HostArray, values: SiteValues, share: float) -> SiteValues:
    """Where one side is a site itself, it goes this share of the way to the other."""
    for own, other in (edge, reversed(edge)):
        if (site := build.core(own)).op == "variable" and site.dtype.kind == "f":
            (name,) = site.reads
            index = evaluate_on_host([own], {name: np.arange(site.size).reshape(site.shape)})[0].astype(int)
            index, to, where = np.broadcast_arrays(index, evaluate_on_host([other], values)[0], where)
            moved = values[name].copy()
            moved.flat[index[where]] = to[where] + (1 - share) * (moved.flat[index[where]] - to[where])
            if isinstance(target.sites[name].support.joint, type(constraints.simplex)):
                moved /= moved.sum(-1, keepdims=True)
            return values | {name: moved}
    return values


def _approaches(target: ModeTarget, start: Position, end: Position) -> dict[str, float]:
    """By site, about the log of how many times nearer to a bound some element has come."""
    before, after = target.log_jacobians_at(start), target.log_jacobians_at(end)
    return {name: float(np.fmax.reduce(before[name] - after[name], axis=None, initial=-np.inf)) for name in before}


def _flat_directions(
    target: ModeTarget, objective: Objective, optimum: Optimum, is_on_bound: HostArray
) -> tuple[list[HostArray], tuple[str, ...]]:
    """Steps along which the density does not fall, though it does the other way; and the sites of any ridge."""
    point, interior = optimum.point, np.flatnonzero(~is_on_bound)
    step = np.where(is_on_bound, 0, optimum.direction)
    curvature = objective.curvature(point, step)
    probes, ridge = [step / np.sqrt(curvature)] if curvature > 0 else [], set[str]()
    if interior.size and point.size <= LARGEST_DENSE:
        precision = np.nan_to_num(objective.negative_hessian(point))[np.ix_(interior, interior)]
        values, axes = principal_axes(precision)
        units, embedded = np.sqrt(np.abs(np.diag(precision))), np.eye(point.size)[interior]
        units = np.where(units > 0, units, 1)
        probes += [*(axes / np.sqrt(np.maximum(values, SINGULAR))).T @ embedded, *embedded / units[:, None]]
        is_singular = np.abs(values) < SINGULAR
        if not target.has_exact_hessian:  # an eigenvalue that differences along its own axis do not confirm is error
            direct = np.array([objective.curvature(point, axis) for axis in axes.T @ embedded])
            is_singular |= np.abs(direct - values) > np.abs(values) / 2
        for axis in axes.T[is_singular]:
            ridge.update(moved_by(target, axis * units @ embedded))
    is_log = np.isin(target.site_of, [name for name in target.log_jacobians if not target.sites[name].support.joint])
    ways = []
    for probe in probes:
        step = probe * min(_PROBE, _MOST_E_FOLDS / np.abs(probe[is_log]).max(initial=1e-300))
        near = falls(objective, point, optimum.log_density, step)
        is_vast = np.abs(step[is_log]).max(initial=0) > 1  # where rounding may pass for a fall
        if near.min() < (_FALLEN if is_vast else _FLAT):
            far = near if target.looped else falls(objective, point, optimum.log_density, 16 * step)
            if near.max() > _FALLEN or ((is_vast or far.min() < _FALLEN) and far.max() > 100 * _FALLEN):
                way = -step if (near if near.max() > _FALLEN else far).argmin() else step
                # So far out along a ridge, rounding may make the way back seem the level one.
                is_back = way[is_log] @ point[is_log] < -_TOWARDS_A_POLE * np.abs(way).max()
                ways.append(-way if is_back else way)
            elif near.max() < _FLAT:
                ridge.update(moved_by(target, probe))
    return ways, tuple(name for name in target.sites if name in ridge)


def _going_to_infinity(target: ModeTarget, position: Position, way: HostArray) -> tuple[str, ...]:
    """The sites that a step changes, less those that it only takes towards a bound."""
    before, after = map(target.log_jacobians_at, (position, position.moved_to(position.unconstrained + way)))
    outwards = way.copy()
    for name in [name for name in before if target.sites[name].support.joint is None]:
        outwards[target.site_of == name] *= (after[name] >= before[name]).ravel()
    return moved_by(target, outwards) if np.abs(outwards).max() > 1e-3 * np.abs(way).max() else ()


def _after_stalling(
    target: ModeTarget, objective: Objective, start: Position, optimum: Optimum
) -> LocalMaximum | Unbounded:
    """Newton's method stalls at a pole, at a corner that was not smoothed, and on the way to infinity."""
    point, approaches = optimum.point, _approaches(target, start, start.moved_to(optimum.point))
    if max(approaches.values(), default=0) <= _TOWARDS_A_POLE:  # the start may have lain deep in it
        from_one = _approaches(target, start.moved_to(0 * point), start.moved_to(point))
        approaches = {name: each - 1.5 * _TOWARDS_A_POLE for name, each in from_one.items()}
    # One site that shrinks as fast as another grows keeps their product, and is on its way to infinity, not to a pole.
    before, after = target.values(start), target.values(start.moved_to(point))
    growth = max((np.log1p(abs(after[name])) - np.log1p(abs(before[name]))).max(initial=0) for name in before)
    if max(approaches.values(), default=0) > max(_TOWARDS_A_POLE, 2 * growth):
        name = max(approaches, key=lambda name: approaches[name])
        cause = f"The {target.noun} is unbounded: it rises without limit as '{name}' nears the edge of its support"
        advice = (
            "Use bd.fit, or a prior whose density is zero at that edge. For random effects, try the non-centred "
            "parametrisation."
        )
        return Unbounded(optimum.log_density, (name,), cause, advice, resumes_at=start.moved_to(point))
    nodes = ordered([target.log_density])
    has_corners = any(node.op in _CORNERS and node.dtype.kind == "f" for node in nodes if node.dtype)
    if has_corners and point.size <= _LARGEST_WITHOUT_GRADIENT and _is_a_corner(objective, point):
        position = start.moved_to(corner := _nelder_mead(objective, point))
        if _is_a_corner(objective, corner):
            active = _active_set(target, position, position)
            return LocalMaximum(position, objective.log_density(corner), objective, active, (), is_smooth=False)
    moving = moved_by(target, np.nan_to_num(point - start.unconstrained))
    cause = (
        f"The {target.noun} was still rising along {quoted(moving)} when the search ended: it is unbounded, or "
        "too rough"
    )
    advice = "Use bd.fit, or give these sites more informative priors."
    return Unbounded(optimum.log_density, moving, cause, advice, resumes_at=start.moved_to(point))


def _nelder_mead(objective: Objective, point: HostArray) -> HostArray:
    """Begun afresh a few times, since it can stall too."""

    def cost(point: HostArray) -> float:
        return float(np.nan_to_num(-objective.log_density(point), nan=np.inf, neginf=np.inf))

    for size in (1e-1, 1e-2, 1e-3, 1e-5):
        simplex = np.vstack([point, point + np.diag(size * (np.abs(point) + 1e-3))])
        options = {"initial_simplex": simplex, "xatol": np.inf, "fatol": 1e-11, "adaptive": point.size > 2}
        point = scipy.optimize.minimize(cost, point, method="Nelder-Mead", options=options).x
    return point


def _is_a_corner(objective: Objective, point: HostArray) -> bool:
    """A corner has a finite gradient on each side; a pole, or the end of the floating-point numbers, has none."""
    log_density, steps = objective.log_density(point), np.diag(1e-9 * (np.abs(point) + 1e-3))
    least = np.array([falls(objective, point, log_density, step).min() for step in steps])
    return bool(np.abs(point).max() < 1e15 and (np.abs(least) < 1e-2).all())
