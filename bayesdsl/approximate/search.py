"""The highest summit from several starts, and all that should be said of it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bayesdsl.approximate.climbing import Escape, Summit, approach, climb
from bayesdsl.approximate.density import Density
from bayesdsl.approximate.diagnosis import in_words, moved_by
from bayesdsl.approximate.newton import LARGEST_DENSE, Ascent
from bayesdsl.approximate.poles import pole
from bayesdsl.approximate.target import Place, Point, Target
from bayesdsl.compiler.enumeration import value_counts
from bayesdsl.compiler.starts import StartFinder
from bayesdsl.errors import ModelError
from bayesdsl.graph.evaluate import evaluate_on_host, work
from bayesdsl.language.model import Model

MOST_STATES = 1000
_FEWEST_STARTS, _MOST_STARTS = 2, 24
_WORK_FOR_STARTS = 3e7
_WORK_OF_A_CALL = 1e5
_SAME_HEIGHT = 1e-6
_ENOUGH_ALIKE = 6
"""Whole climbs that all escape, or all end at one height."""


@dataclass(frozen=True)
class Survey:
    best: Summit
    others: tuple[Summit, ...]
    """Highest first."""
    problems: tuple[str, ...]


class NoModeError(ModelError):
    """The density is unbounded, or highest at infinity."""

    @property
    def cause(self) -> str:
        return str(self.args[0])

    def __str__(self) -> str:
        return ". So it has no mode to give. ".join(self.args)


def search(m: Model, *, priors: bool, check: Callable[[Target], None] = lambda _: None) -> tuple[Target, Survey]:
    """The search is made again if the integral over the gaps proves too coarse at the mode. `check` may refuse."""
    m.require_sought_labels()
    density = Density(m.statements, priors=priors)
    if spiked := [m.statements.parts[name] for name in density.sites if name in m.statements.parts]:
        raise ModelError(
            f"The prior of '{spiked[0]}' has a point mass, and a probability cannot be weighed against a density to "
            "find a mode. Use bd.fit, or a prior with a density."
        )
    while True:
        target = Target(density)
        if not target.sites:
            raise ModelError(f"The {target.noun} of '{m.name}' depends on no unknown, so there is nothing to estimate.")
        check(target)
        found = survey(target)
        if (finer := density.accurate_at(target.values(found.best.place))) is density:
            return target, found
        density = finer


def survey(target: Target) -> Survey:
    states, starts = _states(target), _starts(target)
    by_state = [_ends(target, [Place(start.free, labels) for start in starts], len(states)) for labels in states]
    ends = sorted(itertools.chain(*by_state), key=lambda end: -end.height)
    if not ends:
        raise ModelError(f"No start was found where the {target.noun} is positive and has a gradient. Use bd.fit.")
    summits, escapes = (
        [end for end in ends if isinstance(end, Summit)],
        [end for end in ends if isinstance(end, Escape)],
    )
    escapes = [end for end in escapes if not summits or end.height > summits[0].height - _SAME_HEIGHT]
    if not summits or any(end.is_bounded for end in escapes):
        worst = next((end for end in escapes if end.is_bounded), escapes[0])
        raise NoModeError(worst.cause, worst.mend)
    best, others = summits[0], list[Summit]()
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
    return Survey(best, tuple(others), tuple(problems))


def _ends(target: Target, starts: list[Place], states: int) -> list[Summit | Escape]:
    reached: list[Ascent] = []
    ends: list[Summit | Escape] = []
    surfaces = ((start, target.surface(start, 0.0, target.widths(start))) for start in starts)
    usable = (
        (start, surface) for start, surface in surfaces if np.isfinite(np.append(*surface.slope(start.free))).all()
    )
    for start, surface in itertools.islice(usable, max(1, 2 * len(starts) // states)):
        top = approach(target, start)
        gaps = [top.point - known.point for known in reached if top.arrived and top.point.size <= LARGEST_DENSE]
        if not any(abs(gap @ surface.bend(top.point, gap)) < 1e-2 for gap in gaps):
            ends.append(climb(target, start, top))
            reached += [top] * isinstance(ends[-1], Summit)
        if len(ends) >= _ENOUGH_ALIKE and (not reached or np.ptp([end.height for end in ends]) < _SAME_HEIGHT):
            break
    return ends


def _same_labels(one: Summit, other: Summit) -> bool:
    return all((one.place.labels[name] == value).all() for name, value in other.place.labels.items())


def _are_joined(lower: Summit, higher: Summit) -> bool:
    """No valley lies between them, or they lie on one ridge."""
    if higher.ridge and higher.height - lower.height < _SAME_HEIGHT:
        return True
    line = np.linspace(lower.place.free, higher.place.free, 7)[1:-1]
    return all(higher.surface.slope(point)[0] > lower.height - _SAME_HEIGHT for point in line)


def _is_far_along_a_ridge(best: Summit, other: Summit) -> bool:
    """How a ridge shows where there are too many coordinates for eigenvalues."""
    gap = other.place.free - best.place.free
    if gap.size <= LARGEST_DENSE or best.boundary or not best.is_smooth or not _same_labels(best, other):
        return False
    one_moved = np.where(np.arange(gap.size) == np.abs(gap).argmax(), gap, 0)
    is_far = float(one_moved @ best.surface.bend(best.place.free, one_moved)) > 1e-6
    return is_far and best.height - other.height < _SAME_HEIGHT


def _states(target: Target) -> list[Point]:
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


def _starts(target: Target) -> list[Place]:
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
