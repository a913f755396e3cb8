"""A model's joint density with some sites integrated out, as a function of the coordinates of the rest."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from scipy.special import gammaln, logsumexp

from bayesdsl.comparison import eliminations
from bayesdsl.comparison.eliminations import Elimination, Gaussian
from bayesdsl.graph.algebra import sum_of
from bayesdsl.graph.compiled import compiled
from bayesdsl.graph.evaluate import Values, evaluate, work
from bayesdsl.graph.node import Node
from bayesdsl.graph.sums import total
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.elementary import finite_or_impossible
from bayesdsl.program.conditionals.conjugate_pairs import GAMMA_PRIORS
from bayesdsl.program.conditionals.enumeration import value_counts
from bayesdsl.program.program import Program
from bayesdsl.program.transforms import Block

_MOST_STATES = 2**20
_WORK_AT_ONCE = 2e7
_LARGEST_BATCH = 1024
_ORDERED_VALUES = 20  # a count with more is treated as a real number, rounded down


@dataclass(frozen=True)
class Points:
    """Values of the sites that are left, a row a point."""

    reals: HostArray
    labels: HostArray

    def __len__(self) -> int:
        return len(self.reals)

    def __getitem__(self, rows: Any) -> "Points":
        return Points(self.reals[rows], self.labels[rows])


@dataclass(frozen=True)
class Marginal:
    program: Program
    base: Values
    """A feasible point."""
    eliminated: tuple[Elimination, ...]
    given: tuple[str, ...] = ()
    """Variables that are neither integrated out nor coordinates."""
    enumerates: bool = False
    """The discrete sites that are left are summed over, state by state."""
    folded: Callable[[Callable[[Values], Array], Values], Array] | None = None
    """Takes the place of the density, given it and the values."""

    @functools.cached_property
    def left(self) -> list[str]:
        gone = {*self.given, *(name for each in self.eliminated for name in each.names)}
        return [name for name in self.program.sites if name not in gone]

    @functools.cached_property
    def continuous(self) -> list[str]:
        return [name for name in self.left if not self.program.sites[name].support.is_discrete]

    @functools.cached_property
    def discrete(self) -> list[str]:
        return [name for name in self.left if name not in self.continuous]

    @functools.cached_property
    def counts(self) -> list[str]:
        """The discrete sites among the real coordinates."""
        sites = self.program.sites
        many = [name for name in self.discrete if value_counts(self.program, name).max() > _ORDERED_VALUES]
        return [name for name in many if not self.enumerates and sites[name].size == 1]

    @functools.cached_property
    def labelled(self) -> list[str]:
        return [name for name in self.discrete if name not in self.counts and not self.enumerates]

    @functools.cached_property
    def block(self) -> Block | None:
        return Block.of([self.program.sites[name] for name in self.continuous]) if self.continuous else None

    @property
    def reals(self) -> int:
        return (self.block.free.size if self.block else 0) + len(self.counts)

    @property
    def labels(self) -> int:
        return sum(self.program.sites[name].size for name in self.labelled)

    @functools.cached_property
    def _radices(self) -> HostArray:
        return np.concatenate([np.ones(0), *(value_counts(self.program, name) for name in self.discrete)])

    @property
    def states(self) -> int:
        return int(self._radices.prod()) if self.enumerates else 1

    @functools.cached_property
    def _joint(self) -> Node:
        return sum_of(total(factor.terms) for factor in self.program.factors.values())

    @functools.cached_property
    def work(self) -> float:
        """Of one state of one point."""
        return 100 + work([self._joint]) + sum(each.work for each in self.eliminated)

    def enumerating(self, most_work: float) -> "Marginal":
        """With the discrete sites summed over, if one point then costs no more than this."""
        log_states = np.log(self._radices).sum()
        is_cheap = log_states <= math.log(min(_MOST_STATES, most_work / self.work))
        return replace(self, enumerates=bool(is_cheap or not self.discrete))

    def points(self, draws: Mapping[str, HostArray], rng: np.random.Generator) -> Points:
        """The coordinates of draws that are (draw, ...)."""
        count = len(next(iter(draws.values())))
        reals = [draws[name].reshape(count, -1) + rng.uniform(size=(count, 1)) for name in self.counts]
        if self.block is not None:
            inverse = jax.vmap(lambda values: evaluate([self.block.inverse], {**self.base, **values})[0])  # type: ignore[union-attr]
            reals.insert(0, np.asarray(compiled(inverse, dict(draws))(dict(draws))))
        labels = [draws[name].reshape(count, -1) for name in self.labelled]
        return Points(np.hstack([np.zeros((count, 0)), *reals]), np.hstack([np.zeros((count, 0), np.int64), *labels]))

    def values(self, reals: Array, labels: Array, state: Array) -> tuple[dict[str, Array], Array]:
        """The sites that are left at one point, and the log Jacobian; which is -inf outside their ranges."""
        if self.enumerates and self.discrete:
            radices = self._radices.astype(np.int64)
            lows = [
                np.broadcast_to(self.program.ranges[name][0], self.program.sites[name].shape) for name in self.discrete
            ]
            labels = (
                np.concatenate(lows, axis=None).astype(np.int64) + state // (radices.cumprod() // radices) % radices
            )
        whole = jnp.concatenate([jnp.floor(reals[self.reals - len(self.counts) :]).astype(np.int64), labels])
        values, log_jacobian, start = {}, jnp.zeros(()), 0
        for name in self.discrete if self.enumerates else self.counts + self.labelled:
            site, (low, high) = self.program.sites[name], self.program.ranges[name]
            values[name], start = whole[start : start + site.size].reshape(site.shape), start + site.size
            log_jacobian += jnp.where(((values[name] >= low) & (values[name] <= high)).all(), 0, -jnp.inf)
        if self.block is not None:
            nodes = [self.block.values[self.program.sites[name].variable] for name in self.continuous]
            found = evaluate(
                nodes + self.block.log_jacobians, {**values, self.block.name: reals[: self.block.free.size]}
            )
            values |= dict(zip(self.continuous, found, strict=False))
            log_jacobian += sum(each.sum() for each in found[len(nodes) :])
        return values, log_jacobian

    def at(self, values: Values) -> Array:
        """The log density at values of the sites that are left."""
        values, log_conditional = {**self.base, **values}, jnp.zeros(())
        for each in self.eliminated:
            updates, log_density = each.settled(values)
            values, log_conditional = values | updates, log_conditional + log_density
        return evaluate([self._joint], values)[0] - log_conditional

    def scorer(self, context: Callable[[Array], Values] | None = None) -> "BatchedDensity":
        """`context` makes the `given` variables from a row of numbers that comes with each point."""

        def density(reals: Array, labels: Array, state: Array, row: Array) -> Array:
            values, log_jacobian = self.values(reals, labels, state)
            values |= context(row) if context else {}
            return finite_or_impossible(
                log_jacobian + (self.folded(self.at, values) if self.folded else self.at(values))
            )

        return BatchedDensity(density, self.states, int(np.clip(_WORK_AT_ONCE // self.work, 1, _LARGEST_BATCH)))


class BatchedDensity:
    """A marginal's log density at many points, compiled once."""

    def __init__(self, density: Callable[..., Array], states: int, batch: int) -> None:
        self._density, self.states, self._batch = density, states, batch
        self._program: Callable[..., Array] | None = None

    def in_states(self, points: Points, states: HostArray, contexts: HostArray) -> HostArray:
        logs = np.empty(len(points))
        for start in range(0, len(points), self._batch):
            rows = np.minimum(start + np.arange(self._batch), len(points) - 1)
            arguments = points.reals[rows], points.labels[rows], states[rows], contexts[rows]
            self._program = self._program or compiled(jax.vmap(self._density), *arguments)
            logs[rows] = self._program(*arguments)
        return logs

    def __call__(self, points: Points, contexts: HostArray | None = None) -> HostArray:
        """Summed over the states."""
        contexts = np.zeros((len(points), 0)) if contexts is None else contexts
        parts = []
        for some in np.array_split(
            np.arange(len(points)), min(1 + len(points) * self.states // _MOST_STATES, len(points))
        ):
            rows, states = np.repeat(some, self.states), np.tile(np.arange(self.states), len(some))
            parts.append(logsumexp(self.in_states(points[rows], states, contexts[rows]).reshape(len(some), -1), axis=1))
        return np.concatenate(parts)


def marginals(program: Program, points: Sequence[Values], given: tuple[str, ...] = ()) -> list[Marginal]:
    """With continuous sites taken out first; with discrete ones first; with those alone; and with none."""
    ends = [end for site in program.sites.values() for end in (site.support.low, site.support.high) if end is not None]
    names = [name for name in program.sites if name not in given and not any(name in end.reads for end in ends)]
    discrete = [name for name in names if program.sites[name].support.is_discrete]

    def by_size(found: Any) -> list[Elimination]:
        return sorted(found, key=lambda each: -sum(program.sites[name].size for name in each.names))

    reals = by_size(eliminations.of_continuous_sites(program, [name for name in names if name not in discrete], points))
    labels = by_size(eliminations.of_discrete_sites(program, discrete))
    base = dict(points[0])
    for each in reals:
        base |= each.block.means(base) if isinstance(each, Gaussian) else {}
    orders: list[list[Elimination]] = [reals + labels, labels + reals, labels, []]
    chosen = {tuple(sorted(each.names for each in found)): found for found in map(eliminations.compatible, orders)}
    return [Marginal(program, base, tuple(found), given) for found in chosen.values()]


# Integrals in closed form: where nothing continuous is left, or only scales whose marginal is a Gamma.

_MOST_WORK = 2e9
_MOST_SCALES = 100
_POWERS = (-2.0, -1.0, 1.0, 2.0)  # a standard deviation, a variance, a precision, and its root
_MOST_CENTRINGS = 30
_CHECKS = 6
_LEAST_SHAPE = 1e-6
STRICT = 1e-8


@dataclass(frozen=True)
class Gammas:
    """In each of several problems, exp(power * coordinate) is Gamma(shape, rate) for each unconstrained coordinate."""

    powers: HostArray
    shapes: HostArray
    log_rates: HostArray
    log_mass: HostArray
    """Infinite where the integral diverges, and NaN where the density is not of this form."""


@dataclass(frozen=True)
class ClosedForm:
    marginal: Marginal
    scorer: BatchedDensity
    powers: HostArray
    start: HostArray
    slack: float
    """How far the log density may be from the Gamma's."""

    def by_state(self, contexts: HostArray) -> Gammas:
        """A problem for each context and state."""
        rows, states = np.divmod(np.arange(len(contexts) * self.scorer.states), self.scorer.states)

        def density(free: HostArray) -> HostArray:
            repeats = free.shape[0]
            points = Points(free.reshape(repeats * len(rows), -1), np.zeros((repeats * len(rows), 0), np.int64))
            return self.scorer.in_states(points, np.tile(states, repeats), contexts[np.tile(rows, repeats)]).reshape(
                repeats, -1
            )

        return _gammas(density, self.powers, np.broadcast_to(self.start, (len(rows), len(self.start))), self.slack)

    def log_mass(self, contexts: HostArray) -> HostArray:
        return np.asarray(logsumexp(self.by_state(contexts).log_mass.reshape(len(contexts), -1), axis=1))


def closed_form(
    candidates: Sequence[Marginal],
    context: Callable[[Array], dict[str, Array]] | None = None,
    row: ArrayLike = (),
    slack: float = STRICT,
) -> tuple[ClosedForm, Gammas] | None:
    """The first that has one, with its integrals in the context that `row` gives."""
    for candidate in candidates:
        marginal = candidate.enumerating(_MOST_WORK / (1 + 8 * candidate.reals))
        if marginal.enumerates and marginal.reals <= _MOST_SCALES:
            scorer = marginal.scorer(context)
            for powers in _trial_powers(marginal):
                form = ClosedForm(marginal, scorer, powers, np.zeros(marginal.reals), slack)
                if not np.isnan((found := form.by_state(np.array([row], float))).log_mass).any():
                    start = np.nan_to_num(
                        (np.log(found.shapes) - found.log_rates)[found.log_mass.argmax()] / powers, posinf=0, neginf=0
                    )
                    return ClosedForm(marginal, scorer, powers, start, slack), found
    return None


def _trial_powers(marginal: Marginal) -> Iterator[HostArray]:
    """A Gamma or inverse Gamma prior sets the power. Under a flat one it may be any."""
    powers = []
    for name in marginal.continuous:
        site, family = marginal.program.sites[name], marginal.program.factors[name].family
        is_positive = site.support.low is not None and site.support.low.equals(0) and site.support.high is None
        if (
            family not in GAMMA_PRIORS
            or not (is_positive or site.support.is_whole_line)
            or site.support.joint is not None
        ):
            return
        powers += [GAMMA_PRIORS[family][0] or np.nan] * site.size
    for trial in _POWERS if np.isnan(powers).any() else _POWERS[:1]:
        yield np.nan_to_num(np.array(powers, float), nan=trial)


def _gammas(density: Callable[[HostArray], HostArray], powers: HostArray, start: HostArray, slack: float) -> Gammas:
    """Fit `shape * s - rate * exp(s)` in each s = power * coordinate from three points, and check it at others.

    `density` takes (point, problem, coordinate). The fit is made again near the mode, where no digits are lost.
    """
    size, centre = len(powers), start * powers
    steps = np.vstack([np.zeros((1, size)), np.eye(size), -np.eye(size)])[:, None]
    for _ in range(_MOST_CENTRINGS):
        logs = density((centre + steps) / powers)
        here, up, down = logs[0], logs[1 : 1 + size].T, logs[1 + size :].T
        rounding = 1e-12 * (1 + np.abs(logs).max(axis=0))
        pull = (2 * here[:, None] - up - down) / (2 * np.cosh(1) - 2)  # the rate times exp(centre)
        shapes = (up - down) / 2 + pull * np.sinh(1)
        move = np.nan_to_num(np.log(np.maximum(shapes, rounding[:, None] + 0.01) / np.maximum(pull, rounding[:, None])))
        if not (is_off := (np.abs(move) > 1).any(axis=1)).any():
            break
        centre = centre + np.where(is_off[:, None], move, 0)
    else:
        centre = centre - np.where(is_off[:, None], move, 0)
    trials = np.random.default_rng(0).uniform(-3, 3, (_CHECKS if size else 1, 1, size))
    expected = here + (shapes * trials - pull * np.expm1(trials)).sum(axis=2)
    fits = (np.abs(density((centre + trials) / powers) - expected) <= slack + 30 * rounding).all(axis=0)
    log_mass = here + (pull + gammaln(shapes) - shapes * np.log(pull) - np.log(np.abs(powers))).sum(axis=1)
    log_mass = np.where(is_off | (shapes < _LEAST_SHAPE).any(axis=1), np.inf, log_mass)
    return Gammas(
        powers, shapes, np.log(pull) - centre, np.where(here == -np.inf, -np.inf, np.where(fits, log_mass, np.nan))
    )
