"""The joint values of the discrete unknowns of each unit, such as a row, a site or an animal, as paths in a trellis.

A unit is a set of elements that terms tie together. They take their values in turn, and a state holds the values that
later terms still read. So a label, a Markov chain and a history that must be remembered whole are all one case, however
the model was written. What the data rule out is left out, and units that come to the same sum are merged.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import lax
from scipy import sparse, special

from bayesdsl import thresholds
from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, lifted, multiply, simplify
from bayesdsl.graph.evaluate import Values, evaluate, evaluate_on_host, work
from bayesdsl.graph.matrix import TooLargeError
from bayesdsl.graph.node import Node, constant
from bayesdsl.graph.partial import Elements, OpaqueError, PartialEvaluator, Summands, hashed
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.elementary import barrier, finite_or_impossible, log_sum_of_finite
from bayesdsl.numerics.random import RandomStream
from bayesdsl.numerics.sparse import gather, row_of_entries
from bayesdsl.program.conditionals.enumeration import value_counts
from bayesdsl.program.independence import Coupling
from bayesdsl.program.program import Program

_IMPOSSIBLE = -1e300  # finite, so that a state that cannot be reached gives no NaN
_DIGITS = 11  # two log densities that agree so far differ by rounding
_FEW_STATES = 8


@dataclass(frozen=True)
class Trellis:
    """Merged units are a class. Where paths are few, there is one step, and each state is a whole path."""

    scores: Node
    """(step, state before, state, class): the log of the product of the terms that each move completes."""
    others: Node
    """The sum of the terms that are the same on every path."""
    classes: HostArray
    """Of each unit."""
    values: HostArray
    """(step, state, class, element): what a state says of the elements of its step."""
    places: dict[str, HostArray]
    """For each site, where its elements are in an array of (step, unit, element)."""

    @functools.cached_property
    def terms(self) -> Node:
        """They add up to the log of the sum over all paths."""
        sums = multiply(np.bincount(self.classes).astype(float), lifted(_log_sums)(self.scores))
        return build.join([sums, self.others])

    @property
    def work(self) -> float:
        """Of a draw."""
        steps, _, states, _ = self.scores.shape
        return work([self.terms]) + steps * len(self.classes) * (4 * states + 10 + 4 * int(self.values.shape[-1]))

    def draw(self, values: Values, random: RandomStream) -> dict[str, Array]:
        """The sites given all others, by forward filtering and backward sampling."""
        (scores,) = evaluate([self.scores], values)
        scores, units = _possible(scores), self.classes.size
        last, before = _filtered(scores)
        path = _picked(_thresholds(last, jnp), self.classes, random.uniform((units,)))[None]
        if before is not None:
            tables = _thresholds(jnp.moveaxis(before[1:, :, None] + scores[1:], 1, 0), jnp).swapaxes(0, 1)

            def back(state: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
                state = _picked(step[0].reshape(len(step[0]), -1), state * last.shape[1] + self.classes, step[1])
                return state, state

            earlier = lax.scan(back, path[0], (tables, random.uniform((len(tables), units))), reverse=True)[1]
            path = jnp.concatenate([earlier, path])
        chosen = gather(self.values.reshape(-1, self.values.shape[-1]), self._cells(path))
        return {name: gather(chosen.ravel(), at).astype(np.int64) for name, at in self.places.items()}

    def draw_on_host(self, values: Values, rng: np.random.Generator) -> dict[str, HostArray]:
        """For a start, which needs no compilation."""
        scores = np.fmax(evaluate_on_host([self.scores], values)[0], _IMPOSSIBLE)
        sums = [scores[0, 0]]
        for moves in scores[1:]:
            sums.append(special.logsumexp(sums[-1][:, None] + moves, axis=0))
        path, weights = list[HostArray](), sums[-1][:, self.classes]
        for step in reversed(range(len(scores))):
            path.insert(0, (_thresholds(weights, np) < rng.uniform(size=self.classes.size)).sum(axis=0))
            if step:
                weights = sums[step - 1][:, self.classes] + scores[step][:, path[0], self.classes]
        chosen = self.values.reshape(-1, self.values.shape[-1])[self._cells(np.array(path))]
        return {name: np.array(chosen.ravel()[at], np.int64) for name, at in self.places.items()}

    def _cells(self, path: Array) -> Array:
        steps, states, classes, _ = self.values.shape
        return (np.arange(steps, dtype=np.int32)[:, None] * states + path) * classes + self.classes


def _possible(scores: Array) -> Array:
    return jnp.maximum(finite_or_impossible(scores), _IMPOSSIBLE)


def _filtered(scores: Array) -> tuple[Array, Array | None]:
    """The log sums over the paths to each last state; and, if there are several steps, to the states before each."""
    if len(scores) == 1:
        return scores[0, 0], None
    first = jnp.full(scores.shape[2:], 0.0)  # the moves of the first step all leave state 0
    last, before = lax.scan(lambda sums, moves: (log_sum_of_finite(sums[:, None] + moves), sums), first, scores)
    return last, before


def _log_sums(scores: Array) -> Array:
    sums = log_sum_of_finite(_filtered(_possible(scores))[0])
    return sums + barrier(sums > _IMPOSSIBLE / 2)


def _thresholds(scores: Array, xp: Array) -> Array:
    """The running probabilities along the first axis, less the last. An impossible state has no width."""
    weights = xp.exp(scores - scores.max(axis=0))
    if xp is np or len(weights) > thresholds.MOST_PATHS:
        running = weights.cumsum(axis=0)
    elif len(weights) > _FEW_STATES:  # running sums are slow in XLA
        running = jnp.tensordot(np.tri(len(weights)), weights, 1)
    else:
        running = jnp.stack([sum(weights[k] for k in range(end + 1)) for end in range(len(weights))])
    return running[:-1] / running[-1]


def _picked(tables: Array, columns: Array, uniform: Array) -> Array:
    """For each of these columns of `_thresholds`, the state that its uniform variate falls in."""
    if not len(tables):
        return jnp.zeros(uniform.shape, np.int32)
    if isinstance(columns, np.ndarray) and len(columns) == tables.shape[1]:  # no units were merged
        return (tables < uniform).sum(axis=0, dtype=np.int32)
    return (gather(tables.T, columns) < uniform[:, None]).sum(axis=1, dtype=np.int32)


@dataclass(frozen=True)
class _Step:
    """The moves that are possible at one step, in the order of their units. States are numbered across all units."""

    unit: HostArray
    before: HostArray
    after: HostArray
    value: HostArray
    offset: HostArray
    """The constant part of a move's log density."""
    summands: Summands
    unit_of_state: HostArray
    """Of each state after the step."""


def derive(program: Program, names: Sequence[str]) -> Trellis | None:
    """For finite discrete sites; None if their units have too many states, or are read in too obscure a way."""
    if (coupling := Coupling.of(program, names)) is None:
        return None
    try:
        return _Builder(program, names, coupling).trellis()
    except (OpaqueError, TooLargeError):
        return None


class _Builder:
    def __init__(self, program: Program, names: Sequence[str], coupling: Coupling) -> None:
        self._program, self._reads = program, coupling.patterns
        self._evaluator, self._unit = PartialEvaluator(names, program.ranges), coupling.components().group
        sizes, sites = np.bincount(self._unit), [program.sites[name] for name in names]
        if sizes.max() > thresholds.LONGEST_TRELLIS:
            raise TooLargeError
        self._first = dict(zip(names, np.cumsum([0, *(site.size for site in sites)]).tolist(), strict=False))
        order = np.lexsort((self._turns(), self._unit))
        self._turn = np.empty_like(order)
        self._turn[order] = np.arange(order.size) - (np.cumsum(sizes) - sizes)[self._unit[order]]
        lows = [np.broadcast_to(program.ranges[site.name][0], site.shape).ravel() for site in sites]
        self._lowest = np.concatenate(lows).astype(np.int64)
        self._shape = sizes.size, int(sizes.max())
        self._counts = self._by_unit(np.concatenate([value_counts(program, name) for name in names]), 1)
        self._last_turns = {name: _row_max(reads, self._turn) for name, reads in self._reads.items()}
        by_factor = (_row_max(self._reads[name].T.tocsr(), last) for name, last in self._last_turns.items())
        self._last_read = self._by_unit(np.max(list(by_factor), axis=0), -1)

    def _by_unit(self, of_elements: HostArray, filler: int) -> HostArray:
        """As (unit, turn)."""
        table = np.full(self._shape, filler)
        table[self._unit, self._turn] = of_elements
        return table

    def _turns(self) -> HostArray:
        """Sites go as declared, but an element goes once a term ties it to earlier sites, so chains interleave."""
        reads, ends = sparse.vstack(list(self._reads.values()), format="csr"), [*self._first.values(), self._unit.size]
        turns = np.arange(self._unit.size)
        for first, end in itertools.pairwise(ends[1:]):
            latest = _row_max(reads, np.where(np.arange(turns.size) < first, turns, -1))
            lead = _row_max(reads[:, first:end].T.tocsr(), np.where(latest < 0, -1, turns.size - latest))
            turns[first:end] = np.where(lead < 0, turns[first:end], turns.size - lead)
        return turns

    def _steps(self) -> list[_Step]:
        units, length = self._shape
        unit_of_state, held, steps, moves = np.arange(units), np.zeros(self._shape, np.int32), [], 0
        for turn in range(length):
            counts = self._counts[unit_of_state, turn]
            moves += counts.sum()
            if moves > thresholds.MOST_MOVES or np.bincount(unit_of_state, counts).max() > thresholds.WIDEST_TRELLIS:
                raise TooLargeError
            before = np.repeat(np.arange(counts.size), counts)
            unit, held = unit_of_state[before], held[before]
            held[:, turn] = _within(before)
            offset, summands = self._completed(turn, unit, held)
            is_possible = np.isfinite(offset)
            unit, held, summands = unit[is_possible], held[is_possible], summands.of_rows(is_possible)
            if np.unique(unit).size < units:
                raise OpaqueError
            held *= (self._last_read[unit] > turn) | (np.arange(length) == turn)
            after = pd.factorize(hashed(unit, held.astype(np.uint64) @ hashed(np.arange(length))))[0]
            first, value = np.unique(after, return_index=True)[1], held[:, turn].astype(np.int64)
            unit_of_state, held = unit[first], held[first]
            steps.append(_Step(unit, before[is_possible], after, value, offset[is_possible], summands, unit_of_state))
        return _without_dead_ends(steps)

    def _completed(self, turn: int, unit: HostArray, held: HostArray) -> tuple[HostArray, Summands]:
        """For each move, the sum of the terms whose last element has this turn. Turn -1 has those with no element."""
        found, moves = [Elements.of_numbers(np.zeros(0))], [np.zeros(0, int)]
        for name, last_turns in self._last_turns.items():
            if not (terms := np.flatnonzero(last_turns == turn)).size:
                continue
            reads = self._reads[name]
            owners = self._unit[reads.indices[reads.indptr[terms]]] if turn >= 0 else 0 * terms
            owned = sparse.csr_array((np.ones(terms.size, bool), (owners, terms)), (self._shape[0], last_turns.size))
            if np.diff(owned.indptr)[unit].sum() > thresholds.MOST_MOVES:
                raise TooLargeError
            move = row_of_entries(owned := owned[unit])

            def known(site: str, places: HostArray, move: HostArray = move) -> HostArray:
                elements = self._first[site] + places
                return np.asarray(self._lowest[elements] + held[move, self._turn[elements]])

            found.append(self._evaluator.evaluated(self._program.factors[name].terms, owned.indices, known))
            moves.append(move)
        move, (offset, summands) = np.concatenate(moves), self._evaluator.as_sums(Elements.joined(found))
        return np.bincount(move, offset, unit.size), Summands(move[summands.rows], summands.weights, summands.elements)

    def trellis(self) -> Trellis:
        (units, length), steps = self._shape, self._steps()
        constant_part, unread = self._completed(-1, np.zeros(1, int), np.zeros((1, length), np.int32))
        (*matrices, of_others), expressions = Summands.as_matrices(
            [*(step.summands for step in steps), unread], [*(step.unit.size for step in steps), 1]
        )
        for turn, step in enumerate(steps):  # what every path of a unit has needs no sum, and no place in a draw
            is_forced = np.bincount(step.unit)[step.unit] == 1
            constant_part = constant_part + step.offset @ is_forced
            of_others += sparse.csr_array(is_forced[None]) @ matrices[turn]
            matrices[turn] = sparse.csr_array(sparse.diags_array(1.0 - is_forced) @ matrices[turn])
            matrices[turn].eliminate_zeros()
            step.offset[is_forced] = 0
        lowest, signature = self._by_unit(self._lowest, 0), np.zeros(units, np.uint64)
        numbers = [np.zeros(units, int), *(_within(step.unit_of_state) for step in steps)]
        for turn, (step, matrix) in enumerate(zip(steps, matrices, strict=True)):
            of_row = np.zeros(step.unit.size, np.uint64)
            np.add.at(of_row, row_of_entries(matrix), hashed(matrix.indices.astype(np.int64), matrix.data))
            ends = numbers[turn][step.before] * length + turn, numbers[turn + 1][step.after]
            parts = *ends, lowest[step.unit, turn] + step.value, step.offset.round(_DIGITS) + 0.0, of_row
            np.add.at(signature, step.unit, hashed(*parts))
        classes = pd.factorize(signature)[0].astype(np.int32)
        is_first = np.isin(np.arange(units), np.unique(classes, return_index=True)[1])
        states = max(int(each.max()) + 1 for each in numbers)
        paths: HostArray = np.ones(units)
        for step in steps:
            paths = np.bincount(step.after, paths[step.before])
        most_paths = np.bincount(steps[-1].unit_of_state, paths).max()
        if is_flat := length == 1 or most_paths <= min(length * states**2, thresholds.MOST_PATHS):
            shape = 1, 1, int(most_paths), int(is_first.sum())
        else:
            shape = length, states, states, int(is_first.sum())
        if np.prod(shape, dtype=float) > thresholds.MOST_MOVES:
            raise TooLargeError
        if is_flat:
            chosen = _whole_paths(steps, is_first)
            number = _within(unit := steps[0].unit[chosen[0]])
            cells = [number * shape[-1] + classes[unit]] * length
        else:
            chosen = [np.flatnonzero(is_first[step.unit]) for step in steps]
            cells = [
                np.ravel_multi_index(
                    (turn, numbers[turn][step.before], numbers[turn + 1][step.after], classes[step.unit]), shape
                )[own]
                for turn, (step, own) in enumerate(zip(steps, chosen, strict=True))
            ]
        size = int(np.prod(shape))
        offset, matrix = np.full(size, -np.inf), sparse.csr_array((size, expressions.keys.size))
        offset[np.concatenate(cells)], values = 0, np.zeros((length, *shape[2:]), np.int64)
        for turn, (step, own, at) in enumerate(zip(steps, chosen, cells, strict=True)):
            offset[at] += step.offset[own]
            matrix += sparse.csr_array((np.ones(at.size), (at, own)), (size, step.unit.size)) @ matrices[turn]
            values[turn].flat[at % values[0].size] = lowest[step.unit[own], turn] + step.value[own]
        scores = build.reshape(add(offset, self._times(matrix, expressions)), shape)
        others = add(constant_part, self._times(of_others, expressions))
        places = self._unit * length + self._turn if is_flat else self._turn * units + self._unit
        sites = [self._program.sites[name] for name in self._first]
        by_site = {each.name: places[self._first[each.name] :][: each.size].reshape(each.shape) for each in sites}
        return Trellis(
            scores, others, classes, np.moveaxis(values, 0, -1)[None] if is_flat else values[..., None], by_site
        )

    def _times(self, matrix: sparse.csr_array, expressions: Elements) -> Node:
        matrix.eliminate_zeros()
        if not (used := np.unique(matrix.indices)).size:
            return constant(np.zeros(matrix.shape[0]))
        (vector,) = self._program.bounds.settled(simplify([self._evaluator.node(expressions[used])]))
        return build.matvec(matrix[:, used], vector, isolate=True)


def _without_dead_ends(steps: Sequence[_Step]) -> list[_Step]:
    """Less the moves that later data rule out, as a death before a recapture."""
    found, is_live = list[_Step](), np.ones(steps[-1].unit_of_state.size, bool)
    for turn, step in reversed(list(enumerate(steps))):
        kept, states = is_live[step.after], steps[turn - 1].unit_of_state.size if turn else 0
        was_live = np.bincount(step.before[kept], minlength=states) > 0
        ends = np.cumsum(was_live)[step.before[kept]] - 1, np.cumsum(is_live)[step.after[kept]] - 1
        scores = step.offset[kept], step.summands.of_rows(kept)
        found.insert(0, _Step(step.unit[kept], *ends, step.value[kept], *scores, step.unit_of_state[is_live]))
        is_live = was_live
    return found


def _whole_paths(steps: Sequence[_Step], is_chosen: HostArray) -> list[HostArray]:
    """For each step, the move that each path makes."""
    states, moves = np.flatnonzero(is_chosen[steps[-1].unit_of_state]), list[HostArray]()
    for step in reversed(steps):
        count = step.unit.size
        into = sparse.csr_array((np.ones(count, bool), (step.after, np.arange(count))))[states]
        moves = [into.indices, *(later[row_of_entries(into)] for later in moves)]
        states = step.before[into.indices]
    return moves


def _within(groups: HostArray) -> HostArray:
    """The place of each element in its group, for groups that come in order."""
    return np.arange(groups.size) - np.searchsorted(groups, groups)


def _row_max(pattern: sparse.csr_array, of_columns: HostArray) -> HostArray:
    """Over the entries of each row; -1 for one with none."""
    found = np.full(pattern.shape[0], -1)
    np.maximum.at(found, row_of_entries(pattern), of_columns[pattern.indices])
    return found
