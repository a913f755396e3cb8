"""Trying the usual places where a density is unbounded, which a climb from afar may never find."""

from collections.abc import Iterator

import numpy as np

from bayesdsl.approximate.target import Point, Target
from bayesdsl.graph.evaluate import evaluate_on_host

_NEAR, _NEARER = 1e-40, 1e-80
_RISE = 1.0


def pole(target: Target, mode: Point) -> str | None:
    """A positive site towards whose zero the density rises without limit."""
    for name, site in target.continuous.items():
        if site.support.joint is None and site.support.low is not None and site.support.low.equals(0):
            for near, nearer in zip(*(_necks(target, mode, name, size) for size in (_NEAR, _NEARER)), strict=True):
                lower, higher = (evaluate_on_host([target.density], values)[0] for values in (near, nearer))
                if np.isfinite(lower) and higher > lower + _RISE:
                    return name
    return None


def _necks(target: Target, mode: Point, scale: str, size: float) -> Iterator[Point]:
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
