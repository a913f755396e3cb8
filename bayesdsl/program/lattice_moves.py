"""Moves of several counts at once, along whole-number directions that leave some sums of them as they are."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from scipy import sparse

from bayesdsl import thresholds
from bayesdsl.graph import build
from bayesdsl.graph.algebra import as_float, lifted, multiply, where
from bayesdsl.graph.evaluate import substitute
from bayesdsl.graph.jacobian import sparsity
from bayesdsl.graph.node import Node, constant
from bayesdsl.graph.operations import summing_by_label
from bayesdsl.graph.sums import by_group, total
from bayesdsl.numerics.arrays import HostArray, positions
from bayesdsl.numerics.elementary import barrier
from bayesdsl.numerics.lattice import Vector, null_vectors
from bayesdsl.numerics.sparse import selection
from bayesdsl.program.constraints import Constraint, Sums, box
from bayesdsl.program.followers import Follower
from bayesdsl.program.program import Program

_ORDERS_OF_FILLING = 4


@dataclass(frozen=True)
class Lattice:
    """Directions in rounds. Those of a round share no element and no term, so they are all taken at once."""

    program: Program
    names: Sequence[str]
    terms: Node
    """Of the sites' conditional density, less the tests that every direction keeps true."""
    reads: sparse.csr_array
    """The elements that each term reads."""
    rounds: list[list[Vector]]
    dimension: int
    spreads: HostArray
    """A guess at the sd of each element."""
    followers: Sequence[Follower]

    @classmethod
    def of(
        cls,
        program: Program,
        names: Sequence[str],
        equalities: Sequence[Constraint],
        spreads: HostArray | None = None,
        *,
        loose: Sequence[Sums] = (),
        marginal: Program | None = None,
        followers: Sequence[Follower] = (),
    ) -> "Lattice":
        """Its directions keep the `equalities`. With `loose` sums, they also keep as many of those as they can.

        The density is that of the `marginal`, if one is given: the program with other sites summed out.
        """
        size = program.size(names)
        spreads = np.ones(size) if spreads is None else spreads
        free = np.flatnonzero(np.less(*box(program, names)))
        matrix = sparse.vstack([sparse.csr_array((0, size)), *(each.matrix(program, names) for each in equalities)])
        matrix, sizes = sparse.csr_array(matrix)[:, free], spreads[free]
        if loose:  # each row is an equality with one more column, for the slack
            rows = sparse.vstack([each.matrix(program, names) for each in loose], format="csr")[:, free]
            matrix = sparse.block_array([[matrix, None], [rows, sparse.eye_array(rows.shape[0])]])
            sizes = np.r_[sizes, np.ones(rows.shape[0])]
        found, dimension = null_vectors(sparse.csr_array(matrix), sizes)
        elements = free.tolist()
        directions = [{elements[k]: step for k, step in each.items() if k < len(elements)} for each in found]
        directions = [each for each in directions if len(each) > bool(loose)]
        moving = [*names, *(each.site.name for each in followers)]
        kept = [each for each in equalities if each.rest.reads.isdisjoint(moving)]
        terms, reads = _terms(marginal or program, moving, kept)
        reads = (reads @ _leaders(program, names, followers)).sign()
        rounds = _in_rounds(directions, reads, spreads)
        return cls(program, names, terms, reads, rounds, min(dimension, len(directions)), spreads, followers)

    @functools.cached_property
    def width(self) -> int:
        """The most directions in a round."""
        return max(1, *map(len, self.rounds))

    @property
    def rounds_a_sweep(self) -> int:
        if len(self.rounds) <= thresholds.FEW_ROUNDS:
            return len(self.rounds)
        needed = thresholds.MOVES_A_DIMENSION * self.dimension / max(sum(map(len, self.rounds)) / len(self.rounds), 1)
        return min(math.ceil(needed), len(self.rounds))

    @property
    def reaches(self) -> HostArray:
        """A guess at the sd along each direction, by round."""
        return _padded([[_reach(each, self.spreads) for each in one] for one in self.rounds], 0.0, self.width)

    def moved(self, which: Node, units: Node) -> tuple[Node, dict[str, Node]]:
        """The density of each direction of a round, and the sites, after so many `units` along each."""
        program, size = self.program, self.reads.shape[1]
        entries = [[(k, step, j) for j, each in enumerate(one) for k, step in each.items()] for one in self.rounds]
        longest = max(1, *map(len, entries))
        which = which if len(self.rounds) > 1 else constant(np.int64(0))
        places = lifted(lambda which: (which * longest + np.arange(longest)).astype(np.int32))(which)
        elements, steps, directions = (
            build.take(constant(_padded([[entry[k] for entry in one] for one in entries], blank, longest)), places)
            for k, blank in enumerate((np.int32(-1), 0.0, 0.0))
        )
        step, direction, is_moved = (
            _summed(each, elements, size) for each in (steps, directions, constant(np.ones(longest)))
        )
        shift = multiply(step, build.take(units, lifted(lambda x: x.astype(np.int32))(direction)))
        values, walls, start = {}, [], 0
        for name in self.names:
            site, (low, high) = program.sites[name], program.ranges[name]
            own = build.take(shift, start + positions(site.shape))
            values[name] = lifted(lambda old, own: old + own.astype(old.dtype))(site.variable, own)
            walls.append(lifted(lambda x, low, high: barrier((x >= low) & (x <= high)))(values[name], low, high))
            start += site.size
        new, log_jacobians = {program.sites[name].variable: node for name, node in values.items()}, []
        for each in self.followers:
            new[each.site.variable], values[each.site.name], log_jacobian = each.moved(values[each.count.name])
            log_jacobians.append(log_jacobian)
        rows = build.join([*substitute([self.terms], new), *walls, *log_jacobians])
        reads = sparse.vstack([self.reads, _leaders(program, self.names, self.followers)], format="csr")
        # The elements that a term reads and that move all have the same direction, so it is their mean.
        owner = lifted(lambda added, count: jnp.where(count > 0, jnp.round(added / count), -1).astype(np.int32))(
            build.matvec(reads, direction), build.matvec(reads, is_moved)
        )
        used = build.take(constant(np.array([len(one) for one in self.rounds])), which)
        is_used = lifted(lambda used: np.arange(self.width) < used)(used)
        return where(is_used, _summed(rows, owner, self.width), lifted(lambda x: barrier(x == 0))(units)), values


def _leaders(program: Program, names: Sequence[str], followers: Sequence[Follower]) -> sparse.csr_array:
    """For each element of the counts and then of the followers, the element of the counts that moves it."""
    size = program.size(names)
    places = dict(zip(names, np.split(np.arange(size), np.cumsum([*program.layout(names).values()])), strict=False))
    return selection(np.concatenate([np.arange(size), *(places[each.count.name] for each in followers)]), size)


def _summed(values: Node, labels: Node, count: int) -> Node:
    if labels.is_constant:
        return by_group(values, labels, count)
    return build.make(summing_by_label(count), [values, labels], (count,), values.dtype)


def _padded(rows: Sequence[Sequence[float]], blank: object, length: int) -> HostArray:
    return np.array([[*row, *[blank] * (length - len(row))] for row in rows], np.asarray(blank).dtype)


def _terms(program: Program, names: Sequence[str], kept: Sequence[Constraint]) -> tuple[Node, sparse.csr_array]:
    """As one vector, in which each reads as few elements as it can; and which those are."""
    layout, parts, reads = program.layout(names), [], []
    true = {each.test: where(each.rows.reshape(each.test.shape), each.outcome, each.test) for each in kept}
    for terms in substitute([factor.terms for factor in program.blanket(names)], true):
        for part in _additive_parts(terms, frozenset(names), 1.0):
            pattern = sparsity(part, layout)
            is_dense = pattern is None or (part.size > 1 and pattern.nnz == part.size * pattern.shape[1])
            parts.append(total(part) if is_dense else part)
            reads.append(sparse.csr_array(np.ones((1, program.size(names)))) if is_dense else pattern)
    blank = sparse.csr_array((1, program.size(names)))
    return build.join([constant(0.0), *parts]), sparse.vstack([blank, *reads], format="csr").sign()


def _additive_parts(node: Node, names: frozenset[str], weight: float) -> Iterator[Node]:
    """Arrays whose elements add up to the node's, less those that read none of the sites."""
    if names.isdisjoint(node.reads) or _is_always_true(node):
        return
    if node.op in ("add", "sub", "neg", "reduce_sum", "reshape", "broadcast"):
        for position, source in enumerate(node.inputs):
            sign = -1 if node.op in ("sub", "neg") and position == len(node.inputs) - 1 else 1
            yield from _additive_parts(source, names, sign * weight * max(node.size / source.size, 1))
    else:
        yield multiply(weight, as_float(node))


def _is_always_true(node: Node) -> bool:
    """Whether it is the test that a vector of whole numbers is whole, which would tie all its elements together."""
    if node.op != "select_n" or not node.inputs[-1].equals(0) or node.inputs[0].op != "reduce_and":
        return False
    test = node.inputs[0].inputs[0]
    return test.op == "eq" and test.inputs[0] is test.inputs[1] and test.inputs[0].dtype.kind == "i"


def _reach(direction: Vector, spreads: HostArray) -> float:
    return float(min(spreads[k] / abs(step) for k, step in direction.items()))


def _in_rounds(directions: list[Vector], reads: sparse.csr_array, spreads: HostArray) -> list[list[Vector]]:
    """Each goes in the first round that has room, and then in the gaps that are left, the farthest reaching first.

    Where reaches differ much, every other round is all gaps, since small counts would pass on large amounts slowly.
    """
    rng, shared = np.random.default_rng(0), sparse.csc_array(reads[np.diff(reads.indptr) > 1])
    readers, starts = (shared.indices + spreads.size).tolist(), shared.indptr.tolist()
    needs = [{*each, *(term for k in each for term in readers[starts[k] : starts[k + 1]])} for each in directions]
    reaches = np.array([_reach(each, spreads) for each in directions])
    taken = [0] * (spreads.size + shared.shape[0])  # for each element and term, a bit for each round
    chosen = [0] * len(directions)

    def with_room(k: int) -> int:
        return ~functools.reduce(operator.or_, (taken[need] for need in needs[k]))

    def place(k: int, bits: int) -> None:
        chosen[k] |= bits
        for need in needs[k] if bits else ():
            taken[need] |= bits

    for k in rng.permutation(len(directions)).tolist():
        place(k, (room := with_room(k)) & -room)
    count = max(1, *(bits.bit_length() for bits in chosen)) if chosen else 1
    is_uneven = count > thresholds.FEW_ROUNDS and reaches.max() > thresholds.UNEVEN_REACH * np.median(reaches)
    everything = count * (2 if is_uneven else 1)
    for first in range(_ORDERS_OF_FILLING if count > 1 else 0):
        some = sum(1 << bit for bit in range(first, everything, _ORDERS_OF_FILLING))
        for k in np.argsort(-reaches * rng.lognormal(0, 0.3, reaches.size)).tolist():
            place(k, with_room(k) & some)
    rounds: list[list[Vector]] = [[] for _ in range(everything)]
    for direction, bits in zip(directions, chosen, strict=True):
        left = bits
        while left:
            rounds[(left & -left).bit_length() - 1].append(direction)
            left &= left - 1
    return [rounds[k] for k in rng.permutation(everything)]
