"""What kind of place a climb has ended at: a boundary, a corner, a ridge, or the way to a pole or to infinity."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpyro.distributions import constraints

from bayesdsl.approximate.edges import Edge
from bayesdsl.approximate.newton import LARGEST_DENSE, NO_CURVATURE, Ascent, Surface, principal_axes
from bayesdsl.approximate.target import Place, Point, Target
from bayesdsl.graph import build
from bayesdsl.graph.evaluate import evaluate_on_host
from bayesdsl.numerics.arrays import HostArray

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


def contact(target: Target, padded: Place, final: Place) -> Contact:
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


def collapsed(target: Target, start: Place, end: Place) -> list[str]:
    """The sites that went far towards the edge of their support, the furthest first."""
    nodes = list(target.log_jacobians.values())
    pairs = zip(target.log_jacobians, target.at(nodes, start), target.at(nodes, end), strict=True)
    falls = {name: float(np.max(before - after)) for name, before, after in pairs}
    return sorted((name for name in falls if falls[name] > 10), key=lambda name: -falls[name])[:1]


def moved_by(target: Target, direction: HostArray) -> tuple[str, ...]:
    return tuple(map(str, dict.fromkeys(target.owners[np.abs(direction) >= 1e-3 * np.abs(direction).max()])))


def level_directions(
    target: Target, surface: Surface, top: Ascent, pinned: HostArray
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


def _falls(surface: Surface, top: Ascent, probe: HostArray) -> HostArray:
    heights = np.array([surface.slope(top.point + way * probe)[0] for way in (1, -1)])
    return np.asarray(np.nan_to_num(top.height - heights, nan=np.inf))
