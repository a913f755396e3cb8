"""One element of a site goes to an end of its support, and all else stands still."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from bayesdsl.compiler.independence import Turn, all_at_once
from bayesdsl.compiler.program import Program
from bayesdsl.errors import ModelError
from bayesdsl.graph.evaluate import Values, evaluate_on_host, work
from bayesdsl.graph.node import constant
from bayesdsl.numerics.arrays import TINY, HostArray, element_name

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
    together = all_at_once(program, name)
    turns = [together] if together else [_alone(program, name, k) for k in range(site.size)[:_MOST_ELEMENTS]]
    low, high = (np.broadcast_to(end, site.shape).ravel() for end in program.ranges[name])
    ways = [
        ("+inf", _DISTANCES, high == np.inf),
        ("-inf", -_DISTANCES, low == -np.inf),
        ("0", 1 / _DISTANCES, low == TINY),
    ]
    for cause, setting in _settings(program, name, points):
        for turn, (end, path, is_open) in itertools.product(turns[: int(_MOST_WORK / cost)], ways):
            runs_off = is_open & (turn.group >= 0)
            for point in setting:
                runs_off = _keeping_their_mass(program, name, point, turn, runs_off, path)
            if runs_off.any():
                at = tuple(map(int, np.unravel_index(runs_off.argmax(), site.shape)))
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


def _alone(program: Program, name: str, k: int) -> Turn:
    owners = {factor.name: constant(np.int32(0)) for factor in program.blanket([name])}
    return Turn(np.where(np.arange(program.sites[name].size) == k, 0, -1), 1, owners)


def _keeping_their_mass(
    program: Program, name: str, point: Values, turn: Turn, moving: HostArray, path: HostArray
) -> HostArray:
    """Of the moving elements, those for which each power of ten on the way holds as much mass as the one before."""
    terms, before = [program.factors[each].terms for each in turn.owners], None
    owners = evaluate_on_host(list(turn.owners.values()), point)
    owner = np.concatenate([np.broadcast_to(each, node.shape) for each, node in zip(owners, terms, strict=True)], None)
    for previous, position in zip(np.roll(path, 1), path, strict=True):
        if not moving.any():
            break
        value = np.where(moving.reshape(np.shape(point[name])), position, point[name])
        rows = np.concatenate(evaluate_on_host(terms, {**point, name: value}), axis=None)
        if before is not None:
            gain = np.bincount(owner + 1, rows - before, turn.count + 1)[turn.group + 1] + np.log(position / previous)
            moving = moving & (gain > -1e-6) & (gain < 1e6)
        before = rows
    return moving
