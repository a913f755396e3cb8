"""One element of a site goes to an end of its support, and all else stands still."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from bayesdsl.compiler.program import Program
from bayesdsl.errors import ModelError
from bayesdsl.graph.evaluate import Values, evaluate_on_host, work
from bayesdsl.numerics.arrays import element_name

_DISTANCES = np.array([1e20, 1e40, 1e60])
_MOST_ELEMENTS = 32
_MOST_WORK = 2e7


def check(program: Program, name: str, points: Sequence[Values]) -> None:
    """If a conditional has infinite mass, for other values that have some probability, so has the posterior."""
    site = program.sites[name]
    support = site.support
    ends = [end for end in (support.low, support.high) if end is not None]
    if support.joint is not None or support.is_discrete or not all(end.is_constant for end in ends):
        return
    cost = 1 + work([factor.terms for factor in program.blanket([name])])
    elements = list(itertools.islice(np.ndindex(site.shape), min(_MOST_ELEMENTS, int(_MOST_WORK / cost))))
    ways = {"+inf": _DISTANCES} if support.high is None else {}
    ways |= {"-inf": -_DISTANCES} if support.low is None else {}
    ways |= {"0": 1 / _DISTANCES} if support.low is not None and support.low.equals(0) else {}
    for cause, setting in _settings(program, name, points):
        for at, (end, path) in itertools.product(elements, ways.items()):
            if all(_keeps_its_mass(program, name, point, at, path) for point in setting):
                raise ModelError(
                    f"The posterior is improper: it has infinite mass as '{element_name(name, at)}' goes to {end}"
                    f"{cause}, where the data do not make up for the improper prior. Give '{name}' a proper prior, at "
                    f"{program.factors[name].line}."
                )


def _settings(program: Program, name: str, points: Sequence[Values]) -> Iterator[tuple[str, Sequence[Values]]]:
    """The points; and the same with a discrete site at one end, which empties a mixture's other components."""
    yield "", points
    for other in sorted(program.neighbours(name)):
        for end in program.ranges[other] if program.sites[other].support.is_discrete else ():
            if np.isfinite(end).all():
                value = np.broadcast_to(end, program.sites[other].shape)
                setting = [{**point, other: value} for point in points]
                terms = [factor.terms for factor in program.blanket([other])]
                if all(np.isfinite(each).all() for point in setting for each in evaluate_on_host(terms, point)):
                    yield f" while '{other}' is at {value.flat[0]:g}", setting


def _keeps_its_mass(program: Program, name: str, point: Values, at: tuple[int, ...], path: np.ndarray) -> bool:
    """Whether each power of ten on the way holds as much mass as the one before."""
    terms, value, before = [factor.terms for factor in program.blanket([name])], np.array(point[name], float), None
    for previous, position in zip(np.roll(path, 1), path, strict=True):
        value[at] = position
        rows = np.concatenate(evaluate_on_host(terms, {**point, name: value}), axis=None)
        if not np.isfinite(rows).all():
            return False
        if before is not None and not -1e-6 < (rows - before).sum() + np.log(position / previous) < 1e6:
            return False
        before = rows
    return True
