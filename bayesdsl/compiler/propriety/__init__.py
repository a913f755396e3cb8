"""Proofs that a posterior is improper. Each finds a way out to infinity along which its mass does not run out."""

from collections.abc import Sequence

import numpy as np

from bayesdsl.compiler import interweaving
from bayesdsl.compiler.program import Program
from bayesdsl.compiler.propriety import directions, elements, rays, scales
from bayesdsl.graph.evaluate import Values
from bayesdsl.language.tracing import IMPROPER

_JITTER = 1e-7


def refuse_if_improper(program: Program, points: Sequence[Values]) -> None:
    """`points` are feasible."""
    improper = [name for name, site in program.sites.items() if not site.is_proper]
    if not improper:
        return
    flat = [name for name in improper if issubclass(program.factors[name].family, IMPROPER)]
    points = [_in_general_position(program, point, seed) for seed, point in enumerate(points)]
    with np.errstate(all="ignore"):
        for name in improper:
            split, values = program, {name: points[0][name]}
            if elements.is_vector_of_scales(program, name):
                split, values = elements.as_scalars(program, name, points[0])
            for each in values:
                interweaving.refuse_if_improper(split, each, [{**point, **values} for point in points])
                if name in flat:
                    scales.check(split, each, {**points[0], **values}, scales.MOST_WORK / len(values))
        for name in flat:
            rays.check(program, name, points)
        directions.check(program, [name for name in flat if program.sites[name].support.is_whole_line], points[0])


def _in_general_position(program: Program, point: Values, seed: int) -> Values:
    """A start that the user gave may hold zeros, which would cut other sites off from the data."""
    rng = np.random.default_rng(seed)
    free = [name for name, site in program.sites.items() if site.support.is_whole_line]
    return {**point, **{name: point[name] + _JITTER * rng.normal(size=np.shape(point[name])) for name in free}}
