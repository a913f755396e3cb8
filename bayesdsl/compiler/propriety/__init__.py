"""Proofs that a posterior is improper. Each finds a way out to infinity along which its mass does not run out."""

from collections.abc import Sequence

import numpy as np

from bayesdsl.compiler.program import Program
from bayesdsl.compiler.propriety import directions, rays, scales
from bayesdsl.graph.evaluate import Values
from bayesdsl.language.tracing import IMPROPER

_JITTER = 1e-7


def refuse_if_improper(program: Program, points: Sequence[Values]) -> None:
    """`points` are feasible."""
    flat = [name for name in program.sites if issubclass(program.factors[name].family, IMPROPER)]
    if not flat:
        return
    points = [_in_general_position(program, point, seed) for seed, point in enumerate(points)]
    with np.errstate(all="ignore"):
        for name in flat:
            scales.check(program, name, points[0])
            rays.check(program, name, points)
        directions.check(program, [name for name in flat if program.sites[name].support.is_whole_line], points[0])


def _in_general_position(program: Program, point: Values, seed: int) -> Values:
    """A start that the user gave may hold zeros, which would cut other sites off from the data."""
    rng = np.random.default_rng(seed)
    free = [name for name, site in program.sites.items() if site.support.is_whole_line]
    return {**point, **{name: point[name] + _JITTER * rng.normal(size=np.shape(point[name])) for name in free}}
