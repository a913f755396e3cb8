"""The highest mode of the posterior or the likelihood, by local searches from many starts, and its problems."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bayesdsl.approximate.density import ParameterDensity
from bayesdsl.approximate.local_search import LocalMaximum, Unbounded, first_stage, later_stages, moved_by
from bayesdsl.approximate.starts import starts
from bayesdsl.approximate.target import ModeTarget, Position, SiteValues
from bayesdsl.errors import ModelError, Problem, quoted
from bayesdsl.graph.evaluate import evaluate_on_host, work
from bayesdsl.language.model import Model, starting_values
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.optimize import LARGEST_DENSE
from bayesdsl.program.conditionals.enumeration import value_counts

_MOST_STATES = 1000
_PLAIN_STARTS = 2
_FEWEST_SEARCHES, _MOST_SEARCHES = 4, 48
_WORK_FOR_SEARCHES = 6e7
_WORK_OF_A_CALL = 1e5
_SAME_LOG_DENSITY = 1e-6
_ENOUGH_ALIKE = 6
"""Whole searches that all find no maximum, or all end at one log density."""
_MOST_RESUMPTIONS = 10
_NEAR_ZERO = (1e-40, 1e-80)
"""A density that rises by a factor of e from the one to the other has a pole."""


class Multistart(NamedTuple):
    target: ModeTarget
    best: LocalMaximum
    others: tuple[LocalMaximum, ...]
    """Highest first."""
    problems: list[Problem]


class NoModeError(ModelError):
    """The density is unbounded, or highest at infinity."""

    @property
    def cause(self) -> str:
        return str(self.args[0])

    def __str__(self) -> str:
        return ". So it has no mode to give. ".join(self.args)


def search(
    m: Model,
    *,
    priors: bool,
    init: Mapping[str, Any] | None = None,
    most_states: int = _MOST_STATES,
    check: Callable[[ModeTarget], None] = lambda _: None,
) -> Multistart:
    """The search is made again if the integral over the gaps proves too coarse at the mode. `check` may refuse.

    Arrays of labels are summed out if the discrete sites have more than `most_states` combinations.
    """
    m.require_sought_labels()
    given, density = starting_values(m, {} if init is None else init), ParameterDensity(m.statements, priors=priors)
    if spiked := [m.statements.parts[name] for name in density.sites if name in m.statements.parts]:
        raise ModelError(
            f"The prior of '{spiked[0]}' has a point mass, as a spike-and-slab prior does, so the posterior has no "
            "density to maximise. Use bd.fit, or a continuous prior."
        )
    if labels := _labels(density, most_states):
        summed = ParameterDensity(m.statements, priors=priors, labels=labels)
        density = summed if summed.sites else density
    known: list[SiteValues] = []
    while True:
        target = ModeTarget(density)
        if not target.sites:
            raise ModelError(f"The {target.noun} of '{m.name}' depends on no unknown, so there is nothing to estimate.")
        check(target)
        found = _multistart(target, density, given, known)
        if (finer := density.accurate_at(target.values(found.best.position))) is density:
            return found
        maxima = () if found.problems else (found.best, *found.others)
        density, known = finer, [target.values(each.position) for each in maxima]


def _multistart(
    target: ModeTarget, density: ParameterDensity, given: SiteValues, known: list[SiteValues]
) -> Multistart:
    """Local searches at each combination of the discrete sites' values. The earlier start wins a tie.

    If the maxima under a coarser integral are `known`, they are the only starts.
    """
    states, cost = _states(target), (work([target.log_density]) + _WORK_OF_A_CALL) * max(target.site_of.size, 1)
    affordable = int(np.clip(_WORK_FOR_SEARCHES / cost, _FEWEST_SEARCHES, _MOST_SEARCHES))
    plain = _PLAIN_STARTS if len(states) == 1 else affordable // 2  # a start need not be possible in every state
    origins = known if known and len(states) == 1 else starts(density, given, plain)
    points = [target.position(values).unconstrained for values in origins]
    most = max(1, affordable // len(states)) + bool(given)
    by_state = (_local_searches(target, [Position(point, state) for point in points], most) for state in states)
    found = list(itertools.chain(*by_state))
    ends = sorted(found, key=lambda end: -end.log_density)
    if not ends:
        raise ModelError(
            f"No starting point was found at which the {target.noun} is positive and has a gradient. Give one in "
            "init=, or use bd.fit."
        )
    maxima = [end for end in ends if isinstance(end, LocalMaximum)]
    highest = (maxima or ends)[0].log_density - _SAME_LOG_DENSITY
    unbounded = [end for end in ends if isinstance(end, Unbounded) and not end.log_density < highest]
    if fatal := [end for end in unbounded if end.has_supremum] or ([] if maxima else unbounded):
        raise NoModeError(fatal[0].cause, fatal[0].advice)
    best, others = (
        next(end for end in found if isinstance(end, LocalMaximum) and end.log_density >= highest),
        list[LocalMaximum](),
    )
    for other in (end for end in maxima if end is not best):
        if not _same_state(best, other):
            continue
        if not any(_are_joined(other, known) for known in (best, *others)):
            others.append(other)
        elif _is_far_along_a_ridge(best, other) and not best.ridge:
            best = replace(best, ridge=moved_by(target, best.position.unconstrained - other.position.unconstrained))
    return Multistart(target, best, tuple(others), list(_problems(target, best, unbounded)))


def _labels(density: ParameterDensity, most_states: int) -> list[str]:
    """The sites to sum out."""
    counts = {name: value_counts(density.program, name) for name in density.sites if density.program.is_discrete(name)}
    are_many = sum(np.log(each).sum() for each in counts.values()) > np.log(most_states + 0.5)
    return [name for name, each in counts.items() if are_many and each.size > 1 and np.isfinite(each).all()]


def _states(target: ModeTarget) -> list[SiteValues]:
    """Every combination of the discrete sites' values."""
    program, states = target.program, [SiteValues()]
    for name in target.discrete:
        counts, shape = value_counts(program, name), program.sites[name].shape
        if len(states) * counts.prod() > _MOST_STATES:
            raise ModelError(
                f"'{name}' is discrete, and the search for a mode can try at most {_MOST_STATES:,} combinations of "
                "discrete values. Give it a narrower range, hold it with bd.fix, or use bd.fit."
            )
        low = program.ranges[name][0].astype(np.int64)
        values = [np.asarray(low + np.reshape(index, shape)) for index in np.ndindex(*counts.astype(int))]
        states = [state | {name: value} for state in states for value in values]
    return states


def _local_searches(target: ModeTarget, starts: list[Position], most: int) -> list[LocalMaximum | Unbounded]:
    """From the first `most` starts that are possible. One that nears a known maximum goes no further."""
    reached: list[HostArray] = []
    ends: list[LocalMaximum | Unbounded] = []
    objectives = ((start, target.objective(start)) for start in starts)
    possible = ((start, each) for start, each in objectives if each.at(start.unconstrained).log_density > -np.inf)
    for start, objective in itertools.islice(possible, most):
        optimum = first_stage(target, start)
        offsets = [optimum.point - known for known in reached if optimum.converged and known.size <= LARGEST_DENSE]
        if not any(abs(objective.curvature(optimum.point, offset)) < 1e-2 for offset in offsets):
            ends.append(later_stages(target, start, optimum))
            if isinstance(ends[-1], LocalMaximum):
                reached.append(optimum.point)
        are_alike = not reached or np.ptp([end.log_density for end in ends]) < _SAME_LOG_DENSITY
        if len(ends) >= _ENOUGH_ALIKE and are_alike:
            break
    highest = max(ends, key=lambda end: end.log_density, default=None)
    return [_resumed(target, end) if end is highest and isinstance(end, Unbounded) else end for end in ends]


def _resumed(target: ModeTarget, stalled: Unbounded) -> LocalMaximum | Unbounded:
    """A narrow, curved valley takes many steps. If they lead to no maximum either, the first finding stands."""
    end: LocalMaximum | Unbounded = stalled
    for _ in range(_MOST_RESUMPTIONS if target.site_of.size <= LARGEST_DENSE else 0):
        if not isinstance(end, Unbounded) or (start := end.resumes_at) is None:
            break
        before, end = end.log_density, later_stages(target, start, first_stage(target, start))
        if not end.log_density > before + _SAME_LOG_DENSITY:
            break
    return end if isinstance(end, LocalMaximum) else stalled


def _same_state(one: LocalMaximum, other: LocalMaximum) -> bool:
    return all((one.position.discrete[name] == value).all() for name, value in other.position.discrete.items())


def _are_joined(lower: LocalMaximum, higher: LocalMaximum) -> bool:
    """No valley lies between them, or they lie on one ridge."""
    if higher.ridge and higher.log_density - lower.log_density < _SAME_LOG_DENSITY:
        return True
    line = np.linspace(lower.position.unconstrained, higher.position.unconstrained, 7)[1:-1]
    return all(higher.objective.log_density(point) > lower.log_density - _SAME_LOG_DENSITY for point in line)


def _is_far_along_a_ridge(best: LocalMaximum, other: LocalMaximum) -> bool:
    """How a ridge shows where there are too many coordinates for eigenvalues."""
    offset = other.position.unconstrained - best.position.unconstrained
    if offset.size <= LARGEST_DENSE or best.boundary or not best.is_smooth:
        return False
    largest_alone = np.where(np.arange(offset.size) == np.abs(offset).argmax(), offset, 0)
    is_far = best.objective.curvature(best.position.unconstrained, largest_alone) > 1e-6
    return is_far and best.log_density - other.log_density < _SAME_LOG_DENSITY


def _problems(target: ModeTarget, best: LocalMaximum, unbounded: list[Unbounded]) -> Iterator[Problem]:
    elsewhere = "This is the highest local mode found elsewhere."
    if unbounded:
        yield Problem("unbounded", f"{unbounded[0].cause}. {elsewhere}", unbounded[0].sites)
    elif name := _pole(target, target.values(best.position)):
        yield Problem("unbounded", f"The {target.noun} is unbounded as '{name}' goes to 0. {elsewhere}", [name])
    if best.boundary:
        message = (
            f"The mode is on the boundary of what is possible for {quoted(best.boundary)}, so standard errors from "
            "the Hessian do not apply."
        )
        yield Problem("boundary", message, best.boundary)
    if best.ridge:
        are_proper = all(target.sites[name].is_proper for name in best.ridge)
        message = (
            f"The {target.noun} is flat along a ridge in {quoted(best.ridge)}, and this is one mode of many. Fix one "
            f"with bd.fix, or {'use bd.fit' if are_proper else 'give them proper priors and use bd.fit'}."
        )
        yield Problem("ridge", message, best.ridge)


def _pole(target: ModeTarget, mode: SiteValues) -> str | None:
    """A positive site towards whose zero the density rises without limit, which a search from afar may never find."""
    for name, site in target.continuous.items():
        if (
            site.support.joint is None
            and site.support.low is not None
            and site.support.low.equals(0)
            and name not in target.looped
        ):
            for pair in zip(*(_degenerate(target, mode, name, size) for size in _NEAR_ZERO), strict=True):
                near, nearer = (evaluate_on_host([target.log_density], values)[0] for values in pair)
                if np.isfinite(near) and nearer > near + 1:
                    return name
    return None


def _degenerate(target: ModeTarget, mode: SiteValues, scale: str, size: float) -> Iterator[SiteValues]:
    """The usual poles: a population shrunk onto its mean, and one component shrunk onto one observation."""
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
