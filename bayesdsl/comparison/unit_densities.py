"""The log density of each unit given all other units, in each draw, with some local unknowns integrated out.

The unknowns fall into groups that no term joins. The rows that a unit has in one group are a share, and the density of
a share is the integral over its group with the share, divided by the integral without it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import lax

from bayesdsl.comparison.criteria import stride_for
from bayesdsl.comparison.group_integrals import (
    IMPOSSIBLE,
    LEVELS,
    NEWTON_STEPS,
    PaddedRule,
    floored,
    log_integrals,
    log_sum_of,
    rule_at,
)
from bayesdsl.comparison.local_unknowns import Choice, Dependencies, Stored
from bayesdsl.errors import ModelError
from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, divide, lifted, multiply, simplify, subtract, sum_of, where
from bayesdsl.graph.elements import Picker
from bayesdsl.graph.evaluate import Values, evaluate, hoisted, substitute, work
from bayesdsl.graph.jit import Jitted
from bayesdsl.graph.node import Node, constant, variable
from bayesdsl.graph.sums import by_group
from bayesdsl.language.statements import Factor, missing_cells_of
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.batching import batch_size, batches, padded
from bayesdsl.predictive.pointwise import conditional_terms
from bayesdsl.program.marginalize import GroupedIntegral, sum_chains
from bayesdsl.program.transforms import transform_of
from bayesdsl.sampling.each_draw import in_batches

_POINT, _LABELS, _PASS, _SHARES = "\0point", "\0labels", "\0pass", "\0shares"
_TOLERANCE = 0.01
"""In the log density of one unit, between levels. That of the sum over units grows as its standard error does."""
_UNSETTLED = 0.1
_SLOWER = 3
"""Sums by group, within loops, take longer than their counted work says."""
_MOST_TRIAL_WORK = 1e10
_COSTLY_WORK = 1e6
_NUMBERS_AT_ONCE = 2**15
_FEWEST_AT_ONCE, _MOST_AT_ONCE = 4, 32

_Part = tuple[Node, HostArray]
"""Some terms, and the sum that each goes into, or -1."""


class _Level(NamedTuple):
    """Of accuracy. The state of a group is a number whose digits are the values of its discrete elements."""

    rule: PaddedRule
    low: HostArray
    stride: HostArray
    values: HostArray
    states: HostArray
    """By group."""


class UnitDensities:
    """For the units of one choice. Use it within `float64`."""

    def __init__(self, dependencies: Dependencies, choice: Choice, draws: Stored) -> None:
        """The accuracy of any quadrature is set by a few of the `draws`."""
        self.units, self._joined = np.flatnonzero(choice.units), dependencies.joined
        self._layout = layout = _Layout(dependencies, choice)
        self._scores, self._integrand = layout.plain_rows(), None
        self.is_unsettled = np.zeros(len(self.units), bool)
        """By unit: finer quadrature still changes its density."""
        if layout.groups.count:
            self._integrand = layout.integrand(self._scores)
            self._program = Jitted(jax.vmap(self._integrand, (0, None)))
            size = batch_size(layout.term_count * max(layout.width, 1), _MOST_AT_ONCE, _NUMBERS_AT_ONCE)
            self._batch = max(size, _FEWEST_AT_ONCE)
            self._level = self._settled(self._needed(draws))

    @property
    def is_costly(self) -> bool:
        """Whether a pass over the draws takes longer than compiling a program for fewer units."""
        return self._integrand is not None and self._work(self._level) > _COSTLY_WORK

    def thinned(self, draws: Stored, count: int) -> tuple[Stored, int]:
        """Fewer draws where the work is large, and their number."""
        cost = work([self._scores]) if self._integrand is None else _SLOWER * self._work(self._level)
        stride = stride_for(count, len(self.units), cost)
        return {name: each.every(stride, axis=0) for name, each in draws.items()}, math.ceil(count / stride)

    def in_batches(self, draws: Stored, count: int) -> Iterator[HostArray]:
        """As (draw, unit)."""
        draws = self._needed(draws)
        if self._integrand is None:
            yield from (each for (each,) in in_batches([self._scores], draws, count))
            return
        for batch in batches(count, self._batch):
            yield self._at(draws, padded(batch, self._batch), self._level)[: batch.stop - batch.start]

    def _needed(self, draws: Stored) -> Stored:
        draws = self._joined(draws)
        reads = self._scores.reads if self._integrand is None else self._integrand.reads
        if lacking := sorted(reads - draws.keys()):
            name = lacking[0].removesuffix(missing_cells_of(""))
            raise ModelError(f"This needs the draws of '{name}', which the fit did not store. Add it to keep=.")
        return {name: draws[name] for name in sorted(reads)}

    def _at(self, draws: Stored, rows: HostArray, level: _Level) -> HostArray:
        values = {name: each[rows] for name, each in draws.items()}
        return np.asarray(self._program(values | {"": rows}, level))  # the rows give a length where nothing is read

    def _work(self, level: _Level) -> float:
        assert self._integrand is not None
        nodes = level.rule.size + NEWTON_STEPS * 2 * self._layout.width
        return float(self._integrand.work * level.states.max() * nodes)

    def _settled(self, draws: Stored) -> _Level:
        """The lowest level that the next two agree with, in a few draws."""
        total = max(map(len, draws.values()), default=1)
        rows = np.arange(self._batch) * total // self._batch
        levels, found = [self._layout.level(0)], list[HostArray]()
        if not self._layout.width and np.array_equal(levels[0].states, self._layout.level(1).states):
            return levels[0]
        found.append(self._at(draws, rows, levels[0]))
        for number in range(1, LEVELS):
            level = self._layout.level(number)
            if number > 1 and self._work(level) * self._batch > _MOST_TRIAL_WORK:
                break
            levels.append(level)
            found.append(self._at(draws, rows, level))
            if number > 1 and _agree(found[-3], found[-2]) and _agree(found[-3], found[-1]):
                return levels[-3]
        self.is_unsettled = ~(np.abs(found[-1] - found[-2]).mean(axis=0) < _UNSETTLED)
        return levels[-2] if _agree(found[-2], found[-1]) else levels[-1]


def _agree(rough: HostArray, finer: HostArray) -> bool:
    errors = rough - finer
    is_each_close = np.abs(errors).mean(axis=0).max() < _TOLERANCE
    return bool(is_each_close and abs(errors.mean(axis=0).sum()) < _TOLERANCE * math.sqrt(errors.shape[1]))


@dataclass(frozen=True)
class _Integrand:
    """The densities of the units in one draw, as a function that JAX traces."""

    density: Node
    """Of each group, given `_POINT` and `_LABELS`. Each `_PASS` but the first leaves out a share of each group."""
    start: Node
    """As (group, coordinate)."""
    passes: int
    shares: Node | None
    """Where all unknowns are discrete: the terms of each share. They are subtracted, and no further pass is needed."""
    group: Node
    """Of each share."""
    without: Node
    """For each share, the place of the integral without it among those of all passes, after a 0."""
    scores: Node
    """Of the units, given the `_SHARES`."""

    @property
    def _inner(self) -> list[Node]:
        return [self.density] if self.shares is None else [self.density, self.shares]

    @property
    def reads(self) -> frozenset[str]:
        nodes = [*self._inner, self.start, self.scores]
        return frozenset[str]().union(*(each.reads for each in nodes)) - {_POINT, _LABELS, _PASS, _SHARES}

    @property
    def work(self) -> float:
        return self.passes * work(self._inner, [_POINT, _LABELS, _PASS])

    def __call__(self, values: Values, level: _Level) -> Array:
        at, count = hoisted(self._inner, values, [_POINT, _LABELS, _PASS]), self.density.size
        start, group, without = evaluate([self.start, self.group, self.without], values)

        def in_state(number: Array, state: Array) -> Array:
            given = {_LABELS: level.low + state // level.stride % level.values, _PASS: number}
            barrier = jnp.where(state < level.states, 0, 1e3 * IMPOSSIBLE)
            if self.shares is not None:
                density, shares = at(given)
                return jnp.concatenate([density + barrier, density[group] - shares + barrier[group]])
            if not start.size:
                return floored(at(given)[0]) + barrier
            return log_integrals(lambda point: at(given | {_POINT: point})[0], start, level.rule) + barrier

        def in_pass(number: Array) -> Array:
            if not level.low.size:
                return in_state(number, 0)
            size = count + (0 if self.shares is None else self.shares.size)
            return log_sum_of(lambda state: in_state(number, state), level.states.max(), size)

        integrals = in_pass(0) if self.passes == 1 else lax.map(in_pass, jnp.arange(self.passes)).ravel()
        shares = integrals[group] - jnp.concatenate([jnp.zeros(1), integrals])[without]
        return evaluate([self.scores], {**values, _SHARES: shares})[0]


class _Layout:
    """The groups, shares and coordinates of one choice."""

    def __init__(self, dependencies: Dependencies, choice: Choice) -> None:
        self._on, self._choice = dependencies, choice
        self.groups = dependencies.groups_for(choice)
        self._place = np.append(np.where(choice.units, choice.units.cumsum() - 1, -1), -1)
        """Of each unit among the chosen, and then -1."""
        is_local = self.groups.of_elements >= 0
        self._labels = np.flatnonzero(is_local & (dependencies.widths == 0) & ~dependencies.is_in_chain)
        self._widths = np.where(is_local, dependencies.widths, 0)
        self._group_of_coordinate = np.repeat(self.groups.of_elements, self._widths)
        self.width = int(np.bincount(self._group_of_coordinate).max(initial=0))
        self._slots = self._group_of_coordinate * self.width + _ranks(self._group_of_coordinate)
        self.term_count = int((self.groups.of_terms >= 0).sum())

    def level(self, number: int) -> _Level:
        low, values = (each[self._labels].astype(int) for each in self._on.windows.at(number))
        group = self.groups.of_elements[self._labels]
        stride = pd.Series(values).groupby(group).cumprod().to_numpy() // values
        states = np.exp(np.bincount(group, np.log(values), self.groups.count)).round().astype(int)
        return _Level(rule_at(number, self.width), low, stride, values, states)

    def plain_rows(self) -> Node:
        """For each unit, the density of its rows that read no local unknown."""
        units, factors, parts = self._on.units, self._on.program.factors, list[_Part]()
        place = np.where(self.groups.of_terms < 0, self._place[self._on.unit], -1)
        for name in self._on.rows:
            terms = factors[name].terms
            parts.append((divide(terms, self._copies(name)), place[self._on.terms[name]]))
        for name, unit in units.of_cells.items():
            terms, cells = conditional_terms(factors[name], unit)
            copies = (factors[name].weight.value / self._copies(name)).ravel()[cells // unit.shape[-1]]
            parts.append((multiply(terms, copies), self._place[unit.ravel()[cells]]))
        return _sums(parts, int(self._choice.units.sum()))

    def integrand(self, plain_rows: Node) -> _Integrand:
        groups, count, unit = self.groups, self.groups.count, self._on.unit
        rows = np.flatnonzero((groups.of_terms >= 0) & (unit >= 0))
        keys, share_of_row = np.unique(groups.of_terms[rows] * len(self._place) + unit[rows], return_inverse=True)
        group, unit_of_share = np.divmod(keys, len(self._place))
        share = np.full(len(unit), -1)
        share[rows] = share_of_row
        copies = self._on.units.copies.to_numpy().ravel()[unit_of_share]
        needs_pass = self._choice.units[unit_of_share] & ~(self._is_closed(group) & (copies == 1))
        terms, priors, start = self._in_coordinates()

        def parts(index: HostArray) -> list[_Part]:
            return [(node, index[self._on.terms[name]]) for name, node in terms.items()]

        numbers, shares = np.zeros(len(keys), int), None
        if not self.width and self._on.chain is None and needs_pass.any():
            whole = lifted(floored)(_sums(parts(share), len(keys)))
            others = lifted(floored)(_sums(parts(np.where(share < 0, groups.of_terms, -1)), count))
            density, shares = add(others, _sums([(whole, group)], count)), divide(whole, copies)
            without = 1 + count + np.arange(len(keys))
        else:
            numbers[needs_pass] = 1 + _ranks(group[needs_pass])
            left_out_in = np.append(np.where(needs_pass, numbers, -1), -1)[share]
            for name in terms.keys() & self._on.rows.keys():
                if (own := left_out_in[self._on.terms[name]].reshape(terms[name].shape)).max() > 0:
                    kept = subtract(1.0, divide(lifted(jnp.equal)(own, variable(_PASS, (), int)), self._copies(name)))
                    terms[name] = multiply(kept, lifted(floored)(terms[name]))
            density = _sums([*self._with_chain_summed(parts(groups.of_terms)), *priors], count)
            without = 1 + numbers * count + group
        of_shares = _sums([(variable(_SHARES, keys.shape), self._place[unit_of_share])], plain_rows.size)
        without = np.where(needs_pass, without, 0)
        return _Integrand(
            density, start, 1 + numbers.max(), shares, constant(group), constant(without), add(plain_rows, of_shares)
        )

    def _copies(self, name: str) -> HostArray:
        """Of each term of a factor. One of them is left out."""
        factor = self._on.program.factors[name]
        return np.maximum(factor.weight.value, 1) if self._on.units.is_by_row else np.ones(factor.shape)

    def _is_closed(self, group: HostArray) -> HostArray:
        """By share: without it, nothing is left of its group but the priors, which integrate to one."""
        groups, on = self.groups, self._on
        has_subject = on.subjects @ (groups.of_elements >= 0) > 0
        is_foreign = (on.subjects @ (groups.of_elements < 0) > 0) | (on.reads @ on.is_in_chain > 0)
        is_open = (groups.of_terms >= 0) & (on.unit < 0) & (is_foreign | ~has_subject)
        return np.asarray((np.bincount(group)[group] == 1) & ~np.isin(group, groups.of_terms[is_open]))

    def _in_coordinates(self) -> tuple[dict[str, Node], list[_Part], Node]:
        """The factors' terms as functions of `_POINT` and `_LABELS`; what the coordinates add; and the draw's point."""
        on, group, count = self._on, self.groups.of_elements, self.groups.count
        point, labels = variable(_POINT, (count, self.width)), variable(_LABELS, self._labels.shape, int)
        trial: dict[Node, Node] = {}
        jacobians, starts, first = list[_Part](), [constant(np.zeros(1))], 0
        for name, site in on.sites.items():
            place = on.elements[name]
            if not (is_local := group[place] >= 0).any() or name == on.chain:
                continue
            is_drawn = ~is_local & ~on.is_barren[place]
            if site.support.is_discrete:
                index = np.searchsorted(self._labels, np.arange(place.start, place.stop)) * is_local
                trial[site.variable] = _mixed(labels, index, site.variable, is_drawn)
                continue
            transform, width = transform_of(site), on.widths[place.start]
            own, index = np.repeat(is_local, width), np.zeros(transform.unconstrained.size, int)
            index[own] = self._slots[first : (first := first + int(own.sum()))]
            drawn = lifted(jnp.nan_to_num)(transform.inverse)
            coordinates = {transform.unconstrained: _mixed(point, index, drawn, np.repeat(is_drawn, width))}
            trial[site.variable], log_jacobian = substitute([transform.value, transform.log_jacobian], coordinates)
            shape = site.shape if site.support.joint is None else site.shape[: -len(site.event_shape)]
            jacobians.append((build.broadcast(log_jacobian, shape), group[place]))
            starts.append(
                build.take(drawn, np.flatnonzero(own)) if name in on.stored else constant(np.zeros(own.sum()))
            )
        names = [name for name, place in on.terms.items() if (self.groups.of_terms[place] >= 0).any()]
        terms = simplify(substitute([on.program.factors[name].terms for name in names], trial))
        source = np.zeros(point.size, int)
        source[self._slots] = 1 + np.arange(len(self._slots))
        # A slot that holds no coordinate is standard normal, and integrates to one.
        spare = np.where(source == 0, np.arange(point.size) // max(self.width, 1), -1)
        jacobians.append((lifted(jax.scipy.stats.norm.logpdf)(point), spare))
        start = build.take(build.join(starts), source.reshape(point.shape))
        return dict(zip(names, terms, strict=True)), jacobians, start

    def _with_chain_summed(self, parts: list[_Part]) -> list[_Part]:
        """A term for each chain of hidden Markov states, in the place of the terms that read it."""
        if (name := self._on.chain) is None or not self._on.is_in_chain[self.groups.of_elements >= 0].any():
            return parts
        factors = {
            f"\0{k}": Factor.of(f"\0{k}", GroupedIntegral, terms, where(index.reshape(terms.shape) >= 0, terms, 0.0))
            for k, (terms, index) in enumerate(parts)
        }
        integral = sum_chains(replace(self._on.program, factors=factors), name)
        group, rest = np.full(integral.terms.size, -1), []
        for k, (terms, index) in enumerate(parts):
            chain = integral.groups.source_indices.get(f"\0{k}", constant(np.full(index.shape, -1))).value.ravel()
            group[chain[chain >= 0]] = index[chain >= 0]
            rest.append((terms, np.where(chain < 0, index, -1)))
        return [*rest, (integral.terms, group)]


def _mixed(trial: Node, index: HostArray, drawn: Node, is_drawn: HostArray) -> Node:
    """An array that has its draws in some places, and elements of `trial` in the others."""
    source = build.join([trial, drawn]) if is_drawn.any() else trial
    return build.take(source, np.where(is_drawn, trial.size + np.arange(drawn.size), index).reshape(drawn.shape))


def _ranks(group: HostArray) -> HostArray:
    """The place of each element among those of its group."""
    return np.asarray(pd.Series(group).groupby(group).cumcount(), int)


def _sums(parts: Sequence[_Part], count: int) -> Node:
    """Terms that go into no sum are not computed, where they are many."""
    found: list[_Part] = []
    for terms, index in parts:
        if (used := np.flatnonzero(index >= 0)).size:
            is_few = 2 * used.size < index.size
            found.append((Picker(used.size).at(terms, used), index[used]) if is_few else (terms, index))
    if sum(index.size < count / 2 for _, index in found) > 1:  # as the statements of a loop are
        found = [(build.join([terms for terms, _ in found]), np.concatenate([index for _, index in found]))]
    return build.broadcast(sum_of(_by_group(*part, count) for part in found), (count,))


def _by_group(terms: Node, index: HostArray, count: int) -> Node:
    used = np.flatnonzero(index >= 0)
    if used.size == count and np.bincount(index[used]).max() == 1:
        return build.take(terms, used[np.argsort(index[used])])
    return by_group(terms, constant(index.astype(np.int32).reshape(terms.shape)), count)
