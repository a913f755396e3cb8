"""From one start to the summit above it, as the padding of walls and corners is taken away."""

from dataclasses import dataclass

import numpy as np
from scipy import optimize

from bayesdsl.approximate import diagnosis
from bayesdsl.approximate.diagnosis import Contact, in_words
from bayesdsl.approximate.newton import Ascent, Surface, ascend
from bayesdsl.approximate.target import Place, Target
from bayesdsl.graph.node import ordered
from bayesdsl.numerics.arrays import HostArray

_SOFTNESS = (1e-1, 1e-2, 1e-4, 1e-6, 1e-8, 1e-10)
_STILL_PADDED = 1e-4
_TOLERANCE = 1e-14
_LARGEST_WITHOUT_GRADIENT = 20
_CORNERS = ("select_n", "max", "min", "clamp", "sign", "floor", "ceil", "round", "reduce_max", "reduce_min", "sort")


@dataclass(frozen=True)
class Summit:
    place: Place
    height: float
    surface: Surface
    contact: Contact
    ridge: tuple[str, ...]
    is_smooth: bool

    @property
    def boundary(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.contact.bounds + self.contact.walls))


@dataclass(frozen=True)
class Escape:
    """A climb that met no summit."""

    height: float
    cause: str
    mend: str
    is_bounded: bool = False


def approach(target: Target, start: Place) -> Ascent:
    """The first stage, which is enough to tell which starts lead to the same summit."""
    return ascend(target.surface(start, _SOFTNESS[0], target.widths(start)), start.free, 1e-8)


def climb(target: Target, start: Place, top: Ascent) -> Summit | Escape:
    """The rest of the way, from the end of the `approach`."""
    place = padded = Place(top.point, start.labels)
    widths = [
        np.maximum(now, 1e-3 * first) for now, first in zip(target.widths(place), target.widths(start), strict=True)
    ]
    for softness in () if target.is_plain else _SOFTNESS[1:]:
        if not top.arrived:
            break
        top = ascend(target.surface(place, softness, widths), place.free, max(1e-4 * softness, _TOLERANCE))
        place = Place(top.point, start.labels)
        padded = place if softness >= _STILL_PADDED else padded
    contact = diagnosis.contact(target, padded, place)
    surface = target.surface(place, 0.0, widths)
    is_held = bool(contact.walls or contact.corners)
    if top.arrived and not (is_held or contact.bounds):
        top = ascend(surface, place.free, _TOLERANCE)
        place = Place(top.point, start.labels)
        contact = diagnosis.contact(target, place, place)
    elif top.arrived and not is_held and (closer := ascend(surface, place.free, _TOLERANCE**1.5)).arrived:
        top, place = closer, Place(closer.point, start.labels)  # a bound with no slope at it is neared slowly
        contact = diagnosis.contact(target, padded, place)
    if not top.arrived:
        return _after_stalling(target, surface, start, top)
    top = Ascent(top.point, surface.slope(top.point)[0], True, top.step)
    pinned = np.isin(target.owners, contact.bounds) & (np.abs(place.free - padded.free) > 1)
    endless: tuple[str, ...]
    if is_held:  # a ridge is still level where the walls are padded and the corners rounded
        rounded = target.surface(padded, _SOFTNESS[1], widths)
        endless, ridge = (
            (),
            diagnosis.level_directions(target, rounded, ascend(rounded, padded.free, _TOLERANCE), pinned)[1],
        )
    else:
        endless, ridge = diagnosis.level_directions(target, surface, top, pinned)
    if endless:
        cause = f"The {target.noun} keeps rising as {in_words(endless)} goes to infinity, as with separated data"
        return Escape(top.height, cause, "Give it a proper prior and use bd.map_estimate or bd.fit.", is_bounded=True)
    return Summit(place, top.height, surface, contact, ridge, is_smooth=not contact.corners)


def _after_stalling(target: Target, surface: Surface, start: Place, top: Ascent) -> Summit | Escape:
    if poles := diagnosis.collapsed(target, start, Place(top.point, start.labels)):
        cause = (
            f"The {target.noun} is unbounded: it rises without limit as {in_words(poles)} nears the edge of its support"
        )
        mend = "Use bd.fit, or a prior that vanishes there; a hierarchy can be written in non-centred form."
        return Escape(top.height, cause, mend)
    has_corners = any(
        node.op in _CORNERS and node.dtype.kind == "f" for node in ordered([target.density]) if node.dtype
    )
    if has_corners and top.point.size <= _LARGEST_WITHOUT_GRADIENT and _is_a_corner(surface, top.point):
        place = Place(_without_gradient(surface, top.point), start.labels)
        if _is_a_corner(surface, place.free):
            contact = diagnosis.contact(target, place, place)
            return Summit(place, surface.slope(place.free)[0], surface, contact, (), is_smooth=False)
    moving = in_words(diagnosis.moved_by(target, np.nan_to_num(top.point - start.free)))
    cause = f"The {target.noun} was still rising along {moving} when the search ended: it is unbounded, or too rough"
    return Escape(top.height, cause, "Use bd.fit, or priors that hold these sites.")


def _without_gradient(surface: Surface, point: HostArray) -> HostArray:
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


def _is_a_corner(surface: Surface, point: HostArray) -> bool:
    """A corner has a finite slope on each side; a pole, or the end of the floating-point numbers, has none."""
    height = surface.slope(point)[0]
    steps = np.diag(1e-9 * (np.abs(point) + 1e-3))
    falls = height - np.array([[surface.slope(point + way * step)[0] for way in (1, -1)] for step in steps])
    return bool(np.abs(point).max() < 1e15 and (np.abs(np.fmin(falls[:, 0], falls[:, 1])) < 1e-2).all())
