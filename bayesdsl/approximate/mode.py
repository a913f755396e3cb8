"""The highest summit from several starts, and all that should be said of it."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpyro.distributions import constraints
from scipy import optimize

from bayesdsl.approximate.density import ParameterDensity
from bayesdsl.approximate.target import Edge, ModeTarget, Place, Point
from bayesdsl.errors import ModelError
from bayesdsl.graph import build
from bayesdsl.graph.evaluate import evaluate_on_host, work
from bayesdsl.graph.node import ordered
from bayesdsl.language.model import Model
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.optimize import LARGEST_DENSE, NO_CURVATURE, Ascent, Maximand, maximize, principal_axes
from bayesdsl.program.conditionals.enumeration import value_counts
from bayesdsl.program.initialize import StartFinder

# What kind of place a climb has ended at: a boundary, a corner, a ridge, or the way to a pole or to infinity.

_CLOSING = 20
"""A gap that narrows this many times as the padding goes was held open by the padding alone."""
_PROBE = 0.1
"""In standard deviations."""
_MOST_E_FOLDS = 5
_LEVEL, _FALLEN = 1e-5, 1e-3


def in_words(names: Iterable[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)


@dataclass(frozen=True)
class Contact:
    values: Point
    """Put exactly on the bounds and corners that they touch."""
    bounds: tuple[str, ...]
    walls: tuple[str, ...]
    corners: tuple[str, ...]


def find_contact(target: ModeTarget, padded: Place, final: Place) -> Contact:
    before, after, values = target.values(padded), target.values(final), target.values(final)

    def closed(edge: Edge) -> HostArray:
        wide = evaluate_on_host([edge.gap], before)[0]
        narrow, side = evaluate_on_host([edge.gap, edge.above], after)
        is_rounding = (np.abs(narrow) <= 8 * np.spacing(np.abs(side))) & (side != 0)
        return np.asarray((np.abs(narrow) * _CLOSING < np.abs(wide)) | is_rounding)

    def touching(edges: Iterable[Edge]) -> tuple[str, ...]:
        touched = [(edge, where) for edge in edges if (where := closed(edge)).any()]
        for edge, where in touched:
            _snap(edge, where, values)
        return tuple(name for name in target.continuous if any(name in edge.gap.reads for edge, _ in touched))

    bounds = []
    for name, node in target.log_jacobians.items():
        site = target.sites[name]
        ends = [Edge(site.variable, end) for end in (site.support.low, site.support.high) if end]
        shrinkage = target.at([node], padded)[0] - target.at([node], final)[0]
        if touching(ends) or (shrinkage > np.log(_CLOSING)).any():
            bounds.append(name)
        if isinstance(site.support.joint, type(constraints.simplex)):
            values[name] /= values[name].sum(-1, keepdims=True)
    return Contact(values, tuple(bounds), touching(target.walls), touching(target.kinks.values()))


def _snap(edge: Edge, where: HostArray, values: Point) -> None:
    """Where one side is a site itself, it takes the value of the other."""
    for own, other in ((edge.above, edge.below), (edge.below, edge.above)):
        if (site := build.core(own)).op == "variable" and site.dtype.kind == "f":
            (name,) = site.reads
            index = evaluate_on_host([own], {name: np.arange(site.size).reshape(site.shape)})[0].astype(int)
            index, to, where = np.broadcast_arrays(index, evaluate_on_host([other], values)[0], where)
            values[name].flat[index[where]] = to[where]
            return


def collapsed(target: ModeTarget, start: Place, end: Place) -> list[str]:
    """The sites that went far towards the edge of their support, the furthest first."""
    nodes = list(target.log_jacobians.values())
    pairs = zip(target.log_jacobians, target.at(nodes, start), target.at(nodes, end), strict=True)
    falls = {name: float(np.max(before - after)) for name, before, after in pairs}
    return sorted((name for name in falls if falls[name] > 10), key=lambda name: -falls[name])[:1]


def moved_by(target: ModeTarget, direction: HostArray) -> tuple[str, ...]:
    return tuple(map(str, dict.fromkeys(target.owners[np.abs(direction) >= 1e-3 * np.abs(direction).max()])))


def level_directions(
    target: ModeTarget, surface: Maximand, top: Ascent, pinned: HostArray
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The sites along which the height does not fall: one way only, towards infinity; and both ways, on a ridge."""
    loose = np.flatnonzero(~pinned)
    step = np.where(pinned, 0, top.step)
    bend = float(step @ surface.bend(top.point, step))
    probes, ridge = [step / np.sqrt(bend)] if bend > 0 else [], set[str]()
    if loose.size and top.point.size <= LARGEST_DENSE:
        curvature = np.nan_to_num(surface.curvature(top.point))[np.ix_(loose, loose)]
        values, axes = principal_axes(curvature)
        units, embedded = np.sqrt(np.abs(np.diag(curvature))), np.eye(top.point.size)[loose]
        units = np.where(units > 0, units, 1)
        probes += [*(axes / np.sqrt(np.maximum(values, NO_CURVATURE))).T @ embedded, *embedded / units[:, None]]
        for axis in axes.T[np.abs(values) < NO_CURVATURE]:
            ridge.update(moved_by(target, axis * units @ embedded))
    is_logarithm = np.isin(
        target.owners, [name for name in target.log_jacobians if not target.sites[name].support.joint]
    )
    for probe in probes:
        length = min(_PROBE, _MOST_E_FOLDS / np.abs(probe[is_logarithm]).max(initial=1e-300))
        near = _falls(surface, top, length * probe)
        is_vast = np.abs(length * probe[is_logarithm]).max(initial=0) > 1  # where rounding may pass for a fall
        if near.min() < (_FALLEN if is_vast else _LEVEL):
            far = _falls(surface, top, 16 * length * probe)
            if near.max() > _FALLEN or ((is_vast or far.min() < _FALLEN) and far.max() > 100 * _FALLEN):
                return moved_by(target, probe), ()
            if near.max() < _LEVEL:
                ridge.update(moved_by(target, probe))
    return (), tuple(name for name in target.sites if name in ridge)


def _falls(surface: Maximand, top: Ascent, probe: HostArray) -> HostArray:
    heights = np.array([surface.slope(top.point + way * probe)[0] for way in (1, -1)])
    return np.asarray(np.nan_to_num(top.height - heights, nan=np.inf))


# Trying the usual places where a density is unbounded, which a climb from afar may never find.

_NEAR, _NEARER = 1e-40, 1e-80
_RISE = 1.0


def pole(target: ModeTarget, mode: Point) -> str | None:
    """A positive site towards whose zero the density rises without limit."""
    for name, site in target.continuous.items():
        if site.support.joint is None and site.support.low is not None and site.support.low.equals(0):
            for near, nearer in zip(*(_necks(target, mode, name, size) for size in (_NEAR, _NEARER)), strict=True):
                lower, higher = (evaluate_on_host([target.density], values)[0] for values in (near, nearer))
                if np.isfinite(lower) and higher > lower + _RISE:
                    return name
    return None


def _necks(target: ModeTarget, mode: Point, scale: str, size: float) -> Iterator[Point]:
    """A population shrunk onto its mean; then one component shrunk onto one observation."""
    values = mode | {scale: np.full_like(mode[scale], size)}
    locations = {name: site for name, site in target.continuous.items() if site.support.is_whole_line}
    for child in target.program.children(scale):
        if child.name in locations and (mean := locations[child.name].mean) is not None:
            values[child.name] = evaluate_on_host([mean], values)[0] if mean.reads <= set(mode) else mode[child.name]
    yield values
    is_first = np.arange(mode[scale].size).reshape(mode[scale].shape) == 0
    for child in target.program.children(scale) if is_first.size > 1 else ():
        for name in sorted(child.terms.reads & set(locations)) if child.value.is_constant and child.value.size else ():
            if mode[name].shape == is_first.shape:
                moved = {scale: size, name: child.value.value.flat[0]}
                yield mode | {site: np.where(is_first, value, mode[site]) for site, value in moved.items()}


# From one start to the summit above it, as the padding of walls and corners is taken away.

_SOFTNESS = (1e-1, 1e-2, 1e-4, 1e-6, 1e-8, 1e-10)
_STILL_PADDED = 1e-4
_TOLERANCE = 1e-14
_LARGEST_WITHOUT_GRADIENT = 20
_CORNERS = ("select_n", "max", "min", "clamp", "sign", "floor", "ceil", "round", "reduce_max", "reduce_min", "sort")


@dataclass(frozen=True)
class LocalMaximum:
    place: Place
    height: float
    surface: Maximand
    contact: Contact
    ridge: tuple[str, ...]
    is_smooth: bool

    @property
    def boundary(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.contact.bounds + self.contact.walls))


@dataclass(frozen=True)
class Unbounded:
    """A climb that met no summit."""

    height: float
    cause: str
    mend: str
    is_bounded: bool = False


def approach(target: ModeTarget, start: Place) -> Ascent:
    """The first stage, which is enough to tell which starts lead to the same summit."""
    return maximize(target.surface(start, _SOFTNESS[0], target.widths(start)), start.free, 1e-8)


def climb(target: ModeTarget, start: Place, top: Ascent) -> LocalMaximum | Unbounded:
    """The rest of the way, from the end of the `approach`."""
    place = padded = Place(top.point, start.labels)
    widths = [
        np.maximum(now, 1e-3 * first) for now, first in zip(target.widths(place), target.widths(start), strict=True)
    ]
    for softness in () if target.is_plain else _SOFTNESS[1:]:
        if not top.arrived:
            break
        top = maximize(target.surface(place, softness, widths), place.free, max(1e-4 * softness, _TOLERANCE))
        place = Place(top.point, start.labels)
        padded = place if softness >= _STILL_PADDED else padded
    contact = find_contact(target, padded, place)
    surface = target.surface(place, 0.0, widths)
    is_held = bool(contact.walls or contact.corners)
    if top.arrived and not (is_held or contact.bounds):
        top = maximize(surface, place.free, _TOLERANCE)
        place = Place(top.point, start.labels)
        contact = find_contact(target, place, place)
    elif top.arrived and not is_held and (closer := maximize(surface, place.free, _TOLERANCE**1.5)).arrived:
        top, place = closer, Place(closer.point, start.labels)  # a bound with no slope at it is neared slowly
        contact = find_contact(target, padded, place)
    if not top.arrived:
        return _after_stalling(target, surface, start, top)
    top = Ascent(top.point, surface.slope(top.point)[0], True, top.step)
    pinned = np.isin(target.owners, contact.bounds) & (np.abs(place.free - padded.free) > 1)
    endless: tuple[str, ...]
    if is_held:  # a ridge is still level where the walls are padded and the corners rounded
        rounded = target.surface(padded, _SOFTNESS[1], widths)
        endless, ridge = (
            (),
            level_directions(target, rounded, maximize(rounded, padded.free, _TOLERANCE), pinned)[1],
        )
    else:
        endless, ridge = level_directions(target, surface, top, pinned)
    if endless:
        cause = f"The {target.noun} keeps rising as {in_words(endless)} goes to infinity, as with separated data"
        return Unbounded(
            top.height, cause, "Give it a proper prior and use bd.map_estimate or bd.fit.", is_bounded=True
        )
    return LocalMaximum(place, top.height, surface, contact, ridge, is_smooth=not contact.corners)


def _after_stalling(target: ModeTarget, surface: Maximand, start: Place, top: Ascent) -> LocalMaximum | Unbounded:
    if poles := collapsed(target, start, Place(top.point, start.labels)):
        cause = (
            f"The {target.noun} is unbounded: it rises without limit as {in_words(poles)} nears the edge of its support"
        )
        mend = "Use bd.fit, or a prior that vanishes there; a hierarchy can be written in non-centred form."
        return Unbounded(top.height, cause, mend)
    has_corners = any(
        node.op in _CORNERS and node.dtype.kind == "f" for node in ordered([target.density]) if node.dtype
    )
    if has_corners and top.point.size <= _LARGEST_WITHOUT_GRADIENT and _is_a_corner(surface, top.point):
        place = Place(_without_gradient(surface, top.point), start.labels)
        if _is_a_corner(surface, place.free):
            contact = find_contact(target, place, place)
            return LocalMaximum(place, surface.slope(place.free)[0], surface, contact, (), is_smooth=False)
    moving = in_words(moved_by(target, np.nan_to_num(top.point - start.free)))
    cause = f"The {target.noun} was still rising along {moving} when the search ended: it is unbounded, or too rough"
    return Unbounded(top.height, cause, "Use bd.fit, or priors that hold these sites.")


def _without_gradient(surface: Maximand, point: HostArray) -> HostArray:
    """Nelder and Mead's search, begun afresh a few times since it can stall too."""
    for size in (1e-1, 1e-2, 1e-3, 1e-5):
        simplex = np.vstack([point, point + np.diag(size * (np.abs(point) + 1e-3))])
        options = {"initial_simplex": simplex, "xatol": np.inf, "fatol": 1e-11, "adaptive": point.size > 2}
        point = optimize.minimize(
            lambda free: np.nan_to_num(-surface.slope(free)[0], nan=np.inf, neginf=np.inf),
            point,
            method="Nelder-Mead",
            options=options,
        ).x
    return point


def _is_a_corner(surface: Maximand, point: HostArray) -> bool:
    """A corner has a finite slope on each side; a pole, or the end of the floating-point numbers, has none."""
    height = surface.slope(point)[0]
    steps = np.diag(1e-9 * (np.abs(point) + 1e-3))
    falls = height - np.array([[surface.slope(point + way * step)[0] for way in (1, -1)] for step in steps])
    return bool(np.abs(point).max() < 1e15 and (np.abs(np.fmin(falls[:, 0], falls[:, 1])) < 1e-2).all())


MOST_STATES = 1000
_FEWEST_STARTS, _MOST_STARTS = 2, 24
_WORK_FOR_STARTS = 3e7
_WORK_OF_A_CALL = 1e5
_SAME_HEIGHT = 1e-6
_ENOUGH_ALIKE = 6
"""Whole climbs that all escape, or all end at one height."""


@dataclass(frozen=True)
class Multistart:
    best: LocalMaximum
    others: tuple[LocalMaximum, ...]
    """Highest first."""
    problems: tuple[str, ...]


class NoModeError(ModelError):
    """The density is unbounded, or highest at infinity."""

    @property
    def cause(self) -> str:
        return str(self.args[0])

    def __str__(self) -> str:
        return ". So it has no mode to give. ".join(self.args)


def search(
    m: Model, *, priors: bool, check: Callable[[ModeTarget], None] = lambda _: None
) -> tuple[ModeTarget, Multistart]:
    """The search is made again if the integral over the gaps proves too coarse at the mode. `check` may refuse."""
    m.require_sought_labels()
    density = ParameterDensity(m.statements, priors=priors)
    if spiked := [m.statements.parts[name] for name in density.sites if name in m.statements.parts]:
        raise ModelError(
            f"The prior of '{spiked[0]}' has a point mass, and a probability cannot be weighed against a density to "
            "find a mode. Use bd.fit, or a prior with a density."
        )
    while True:
        target = ModeTarget(density)
        if not target.sites:
            raise ModelError(f"The {target.noun} of '{m.name}' depends on no unknown, so there is nothing to estimate.")
        check(target)
        found = multistart(target)
        if (finer := density.accurate_at(target.values(found.best.place))) is density:
            return target, found
        density = finer


def multistart(target: ModeTarget) -> Multistart:
    states, starts = _states(target), _starts(target)
    by_state = [_ends(target, [Place(start.free, labels) for start in starts], len(states)) for labels in states]
    ends = sorted(itertools.chain(*by_state), key=lambda end: -end.height)
    if not ends:
        raise ModelError(f"No start was found where the {target.noun} is positive and has a gradient. Use bd.fit.")
    summits, escapes = (
        [end for end in ends if isinstance(end, LocalMaximum)],
        [end for end in ends if isinstance(end, Unbounded)],
    )
    escapes = [end for end in escapes if not summits or end.height > summits[0].height - _SAME_HEIGHT]
    if not summits or any(end.is_bounded for end in escapes):
        worst = next((end for end in escapes if end.is_bounded), escapes[0])
        raise NoModeError(worst.cause, worst.mend)
    best, others = summits[0], list[LocalMaximum]()
    for summit in summits[1:]:
        if _same_labels(best, summit) and not any(_are_joined(summit, known) for known in (best, *others)):
            others.append(summit)
        elif _is_far_along_a_ridge(best, summit) and not best.ridge:
            best = replace(best, ridge=moved_by(target, best.place.free - summit.place.free))
    problems = [f"{end.cause}. This is the highest local mode found elsewhere." for end in escapes[:1]]
    if not escapes and (name := pole(target, target.values(best.place))):
        problems.append(
            f"The {target.noun} is unbounded as '{name}' goes to 0. This is the highest local mode found elsewhere."
        )
    if best.boundary:
        problems.append(
            f"The mode is on the boundary of what is possible for {in_words(best.boundary)}, so standard errors from "
            "the curvature do not apply."
        )
    if best.ridge:
        are_proper = all(target.sites[name].is_proper for name in best.ridge)
        advice = "use bd.fit" if are_proper else "give them proper priors and use bd.fit"
        problems.append(
            f"The {target.noun} is flat along a ridge in {in_words(best.ridge)}, and this is one mode of many. Fix one "
            f"with bd.fix, or {advice}."
        )
    return Multistart(best, tuple(others), tuple(problems))


def _ends(target: ModeTarget, starts: list[Place], states: int) -> list[LocalMaximum | Unbounded]:
    reached: list[Ascent] = []
    ends: list[LocalMaximum | Unbounded] = []
    surfaces = ((start, target.surface(start, 0.0, target.widths(start))) for start in starts)
    usable = (
        (start, surface) for start, surface in surfaces if np.isfinite(np.append(*surface.slope(start.free))).all()
    )
    for start, surface in itertools.islice(usable, max(1, 2 * len(starts) // states)):
        top = approach(target, start)
        gaps = [top.point - known.point for known in reached if top.arrived and top.point.size <= LARGEST_DENSE]
        if not any(abs(gap @ surface.bend(top.point, gap)) < 1e-2 for gap in gaps):
            ends.append(climb(target, start, top))
            reached += [top] * isinstance(ends[-1], LocalMaximum)
        if len(ends) >= _ENOUGH_ALIKE and (not reached or np.ptp([end.height for end in ends]) < _SAME_HEIGHT):
            break
    return ends


def _same_labels(one: LocalMaximum, other: LocalMaximum) -> bool:
    return all((one.place.labels[name] == value).all() for name, value in other.place.labels.items())


def _are_joined(lower: LocalMaximum, higher: LocalMaximum) -> bool:
    """No valley lies between them, or they lie on one ridge."""
    if higher.ridge and higher.height - lower.height < _SAME_HEIGHT:
        return True
    line = np.linspace(lower.place.free, higher.place.free, 7)[1:-1]
    return all(higher.surface.slope(point)[0] > lower.height - _SAME_HEIGHT for point in line)


def _is_far_along_a_ridge(best: LocalMaximum, other: LocalMaximum) -> bool:
    """How a ridge shows where there are too many coordinates for eigenvalues."""
    gap = other.place.free - best.place.free
    if gap.size <= LARGEST_DENSE or best.boundary or not best.is_smooth or not _same_labels(best, other):
        return False
    one_moved = np.where(np.arange(gap.size) == np.abs(gap).argmax(), gap, 0)
    is_far = float(one_moved @ best.surface.bend(best.place.free, one_moved)) > 1e-6
    return is_far and best.height - other.height < _SAME_HEIGHT


def _states(target: ModeTarget) -> list[Point]:
    """Every combination of the discrete sites' values."""
    program, states = target.program, [Point()]
    for name in target.discrete:
        counts, shape = value_counts(program, name), program.sites[name].shape
        if len(states) * counts.prod() > MOST_STATES:
            raise ModelError(
                f"'{name}' is discrete, and a mode is sought only among at most {MOST_STATES:,} combinations of "
                "discrete values. Bound it, sum it out (as dist.MixtureSameFamily does), hold it with bd.fix, or use "
                "bd.fit."
            )
        low = program.ranges[name][0].astype(np.int64)
        values = [np.asarray(low + np.reshape(index, shape)) for index in np.ndindex(*counts.astype(int))]
        states = [state | {name: value} for state in states for value in values]
    return states


def _starts(target: ModeTarget) -> list[Place]:
    """In turn: near the prior's centre, spread as widely as the prior, and with locations put at observed values."""
    cost = (work([target.density]) + _WORK_OF_A_CALL) * max(target.owners.size, 1)
    count = int(np.clip(_WORK_FOR_STARTS / cost, _FEWEST_STARTS, _MOST_STARTS)) if target.continuous else 1
    finder, rng = StartFinder(target.program, {}), np.random.default_rng(0)
    data = [node.value for node in target.statements.observed.values() if node.is_constant and node.dtype.kind == "f"]
    starts = []
    for number in range(count):
        values = finder.find(rng)
        for name, site in target.continuous.items() if number >= _FEWEST_STARTS else ():
            is_ordered = "Ordered" in type(site.support.joint).__name__
            if number % 2 == 0 and data and (site.support.is_whole_line or is_ordered):
                picked = rng.choice(data[rng.integers(len(data))].ravel(), site.shape)
                values[name] = np.asarray(np.sort(picked) if is_ordered else picked)
            elif number % 4 == 1 and site.support.is_whole_line and site.variance is not None:
                spread = np.nan_to_num(np.sqrt(evaluate_on_host([site.variance], values)[0]), nan=10, posinf=10)
                values[name] = np.asarray(values[name] + spread * rng.normal(size=site.shape))
        start = target.place(values)
        is_bounded = np.isin(target.owners, list(target.log_jacobians))
        starts.append(
            Place(start.free + (number % 4 == 3) * is_bounded * rng.normal(0, 2, is_bounded.size), start.labels)
        )
    return starts
