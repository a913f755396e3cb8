"""The expressions that the turns of a Python loop made, as one expression for all the turns.

They need not be quite alike: their lengths may differ, and a 0 or a 1 in the data folds a term away.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, lifted, multiply
from bayesdsl.graph.evaluate import substitute
from bayesdsl.graph.node import Node, constant, ordered
from bayesdsl.numerics.arrays import HostArray, Shape, positions

_Item = TypeVar("_Item")

_LONG_SUM = 4
_DEEPEST = 80  # within Python's limit on recursion
_TAKE_TURNS = {"output", "custom_vjp_call", "pure_callback"}
_MATRIX_BY_VECTOR = (((1,), (0,)), ((), ()))


def grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    """In the order of their first members."""
    groups: dict[Hashable, list[_Item]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


class _Uses(NamedTuple):
    """Each of these rows of a result gets a multiple of one element of a node."""

    rows: HostArray
    elements: HostArray
    weights: HostArray

    @classmethod
    def joined(cls, parts: Sequence["_Uses"]) -> "_Uses":
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))

    def merged(self) -> "_Uses":
        """With each pair of a row and an element once."""
        width = int(self.elements.max()) + 1
        pairs, pair = np.unique(self.rows * width + self.elements, return_inverse=True)
        return _Uses(pairs // width, pairs % width, np.bincount(pair, self.weights))


class Stacker:
    """`vectors` gives, for each new variable, the old ones that it holds end to end. No result reads an old one."""

    def __init__(self, vectors: Mapping[Node, Sequence[Node]]) -> None:
        self._places = {
            member: (vector, start)
            for vector, members in vectors.items()
            for member, start in zip(members, _starts(members), strict=False)
        }
        self._members = {min(member.reads): member for member in self._places}
        self._new: dict[Node, Node] = {}
        self._stacks: dict[Hashable, Node] = {}
        self._forms: dict[Node, int] = {}
        self._numbers: dict[Hashable, int] = {}
        self._depth = 0

    @property
    def picked(self) -> set[Node]:
        """The old variables that some result still takes out of their vector singly."""
        return self._places.keys() & self._new.keys()

    def rewritten(self, roots: Sequence[Node]) -> list[Node]:
        """The same nodes, with their stacks and long sums of old variables as operations on the vectors."""

        def enter(node: Node) -> bool:
            if node not in self._new and self._is_a_collection(node):
                self._new[node] = build.reshape(self.stack([node]), node.shape)
            return node not in self._new and not self._members.keys().isdisjoint(node.reads)

        ordered(roots, enter)
        return self._singly(roots)

    def stack(self, nodes: Sequence[Node], shapes: Sequence[Shape] | None = None) -> Node:
        """Nodes of one type, each broadcast to its shape, flattened and end to end."""
        shapes = shapes or [node.shape for node in nodes]
        if (key := (tuple(nodes), tuple(shapes))) not in self._stacks:
            self._depth += 1
            self._stacks[key] = self._stacked(nodes, shapes)
            self._depth -= 1
        return self._stacks[key]

    def kind(self, node: Node) -> Hashable:
        """The variables that it reads, with a vector for any of its members."""
        return frozenset(self._places[self._members[name]][0] if name in self._members else name for name in node.reads)

    def _singly(self, roots: Sequence[Node]) -> list[Node]:
        for node in ordered(roots, lambda node: node not in self._new):
            if node in self._places:
                vector, start = self._places[node]
                self._new[node] = build.take(vector, np.asarray(start + positions(node.shape)))
        return substitute(roots, self._new)

    def _is_a_collection(self, node: Node) -> bool:
        return self._is_a_long_sum(node) or (_source(node).op == "join" and len(self._old(node)) > 1)

    def _is_a_long_sum(self, node: Node) -> bool:
        if node.op not in ("add", "sub") or not _is_linear(node) or (count := len(self._old(node))) < _LONG_SUM:
            return False
        return all(len(self._old(source)) < count for source in node.inputs)

    def _old(self, node: Node) -> set[str]:
        return self._members.keys() & node.reads

    def _form(self, root: Node) -> int:
        """Equal for expressions that differ only in their constants, lengths and variables."""
        for node in ordered([root], lambda node: node not in self._forms):
            if (source := _source(node)) is not node:
                self._forms[node] = self._forms[source]
            else:
                form = self._operation(node) if node.inputs else node.op, *(self._forms[each] for each in node.inputs)
                self._forms[node] = self._numbers.setdefault(form, len(self._numbers))
        return self._forms[root]

    def _operation(self, node: Node) -> Hashable:
        """Equal for nodes that one operation can give together."""
        if node.operation is None:
            return self.kind(node), node.dtype
        shapes = [source.shape for source in node.inputs]
        if node.is_elementwise or node.op == "take":
            shapes = []
        elif _is_data_by_vector(node):
            shapes = shapes[1:]
        return node.operation.identity, *shapes, *(source.dtype for source in node.inputs)

    def _stacked(self, nodes: Sequence[Node], shapes: Sequence[Shape]) -> Node:
        if all(node.is_constant for node in nodes):
            parts = [np.broadcast_to(node.value, shape) for node, shape in zip(nodes, shapes, strict=True)]
            return constant(np.concatenate(parts, axis=None))
        size, uses = sum(map(math.prod, shapes)), _traced(nodes, shapes, _is_rearranging)
        is_alike = len({self._form(node) for node in uses}) == 1
        if any(map(self._is_a_long_sum, uses)) or (not is_alike and any(map(_is_linear, uses))):
            return self._summed(_traced(nodes, shapes, lambda node: _is_rearranging(node) or _is_linear(node)), size)
        vectors, index = list[Node](), np.zeros(size, int)
        for group in grouped(uses, self._operation):
            vector, own = self._together(group, uses)
            index[own.rows] = own.elements + sum(each.size for each in vectors)
            vectors.append(vector)
        return build.take(build.join(vectors), index)

    def _summed(self, uses: Mapping[Node, _Uses], size: int) -> Node:
        """A term for each kind of summand, in the form in which it would be written with arrays."""
        terms = []
        for group in grouped(uses, lambda node: (self._operation(node), self.kind(node))):
            vector, (rows, elements, weights) = self._together(group, uses)
            matrix = sparse.csr_array((weights, (rows, elements)), (size, vector.size))
            is_once = (np.diff(matrix.indptr) == 1).all()
            if vector.size == 1 and (is_once or vector.op == "variable"):
                terms.append(multiply(build.reshape(vector, ()), matrix.toarray().ravel()))
            elif is_once:
                terms.append(multiply(build.take(vector, matrix.indices), matrix.data))
            else:
                terms.append(
                    build.matvec(matrix, vector, isolate=not np.isfinite(weights).all() or bool(vector.inputs))
                )
        return build.broadcast(functools.reduce(add, terms), (size,))

    def _together(self, group: Sequence[Node], uses: Mapping[Node, _Uses]) -> tuple[Node, _Uses]:
        """One node that holds all these, and its uses."""
        if group[0] in self._places:
            vector, starts = self._places[group[0]][0], [self._places[node][1] for node in group]
        else:
            vector, starts = self._side_by_side(group), _starts(group)
        parts = [
            uses[node]._replace(elements=uses[node].elements + at) for node, at in zip(group, starts, strict=False)
        ]
        return vector, _Uses.joined(parts)

    def _side_by_side(self, nodes: Sequence[Node]) -> Node:
        first, count = nodes[0], len(nodes)
        if first.operation is None:
            return first if count == 1 else self.stack(nodes)
        if self._depth > _DEEPEST or first.op in _TAKE_TURNS or self._is_a_recursion(nodes):
            return build.join(self._singly(nodes))
        if count == 1:
            return self.rewritten(nodes)[0]
        columns = list(zip(*(node.inputs for node in nodes), strict=True))
        shapes, sizes = [node.shape for node in nodes], [node.size for node in nodes]
        if first.is_elementwise:
            return build.make(
                first.operation, [self.stack(each, shapes) for each in columns], (sum(sizes),), first.dtype
            )
        if first.op == "take":
            tables = list(dict.fromkeys(columns[0]))
            starts = dict(zip(tables, _starts(tables), strict=False))
            offsets = np.repeat([starts[table] for table in columns[0]], sizes).astype(np.int32)
            return build.take(self.stack(tables), add(self.stack(columns[1]), offsets))
        is_shared = [len(set(column)) == 1 for column in columns]
        if _is_data_by_vector(first):
            data = np.concatenate([each.value for each in columns[0]])
            if is_shared[1]:
                return lifted(jnp.matmul)(data, self.rewritten(columns[1][:1])[0])
            by_row = build.take(self.stack(columns[1]), np.repeat(positions((count, data.shape[1])), sizes, axis=0))
            return lifted(lambda data, by_row: (data * by_row).sum(-1))(data, by_row)
        inputs = [
            self.rewritten(column[:1])[0] if shared else build.reshape(self.stack(column), (count, *column[0].shape))
            for column, shared in zip(columns, is_shared, strict=True)
        ]
        try:
            return lifted(jax.vmap(first.operation.traced, tuple(None if each else 0 for each in is_shared)))(*inputs)
        except (NotImplementedError, ValueError):  # not every operation can be mapped
            return build.join(self._singly(nodes))

    def _is_a_recursion(self, nodes: Sequence[Node]) -> bool:
        """Whether some are computed from others."""
        if len({self._form(node) for node in nodes}) == 1:
            return False
        return not set(nodes).isdisjoint(ordered(source for node in nodes for source in node.inputs))


def _starts(nodes: Sequence[Node]) -> list[int]:
    return np.cumsum([0, *(node.size for node in nodes)]).tolist()  # type: ignore[no-any-return]


def _is_data_by_vector(node: Node) -> bool:
    if node.op != "dot_general" or node.params["dimension_numbers"] != _MATRIX_BY_VECTOR:
        return False
    return node.inputs[0].is_constant and [len(source.shape) for source in node.inputs] == [2, 1]


def _is_a_view(node: Node) -> bool:
    return node.op in ("reshape", "broadcast", "transpose") or (node.op == "take" and node.inputs[1].is_constant)


def _source(node: Node) -> Node:
    while _is_a_view(node):
        node = node.inputs[0]
    return node


def _is_rearranging(node: Node) -> bool:
    return node.op == "join" or _is_a_view(node)


def _is_linear(node: Node) -> bool:
    if node.op not in ("add", "sub", "neg", "mul", "div") or node.dtype != np.float64:
        return False
    return (
        node.op in ("add", "sub", "neg")
        or node.inputs[1].is_constant
        or (node.op == "mul" and node.inputs[0].is_constant)
    )


def _traced(nodes: Sequence[Node], shapes: Sequence[Shape], is_open: Callable[[Node], bool]) -> dict[Node, _Uses]:
    """The stack of the nodes, followed back through those that are open, as uses of those that are not."""
    found: dict[Node, list[_Uses]] = defaultdict(list)
    start = 0
    for node, shape in zip(nodes, shapes, strict=True):
        if size := math.prod(shape):
            found[node].append(_Uses(np.arange(start, start := start + size), _spread(node, shape), np.ones(size)))
    order = ordered(nodes, is_open)
    for node in reversed(order):
        if parts := found.pop(node, None):
            uses = _Uses.joined(parts)
            for source, own in _passed_on(node, uses.merged() if len(parts) > 1 else uses):
                found[source].append(own)
    leaves = dict.fromkeys([*nodes, *(source for node in order for source in node.inputs)])
    return {node: _Uses.joined(found[node]) for node in leaves if node in found}


def _spread(node: Node, shape: Shape) -> HostArray:
    return np.broadcast_to(np.arange(node.size).reshape(node.shape), shape).ravel()


def _passed_on(node: Node, uses: _Uses) -> Iterable[tuple[Node, _Uses]]:
    rows, elements, weights = uses
    if (cells := build.sources(node)) is not None:
        yield node.inputs[0], _Uses(rows, cells.ravel()[elements].astype(int), weights)
    elif node.op == "join":
        starts = _starts(node.inputs)
        parts = np.searchsorted(starts, elements, side="right") - 1
        order = np.argsort(parts, kind="stable")
        for own in np.split(order, np.flatnonzero(np.diff(parts[order])) + 1):
            k = parts[own[0]]
            yield node.inputs[k], _Uses(rows[own], elements[own] - starts[k], weights[own])
    elif node.op in ("mul", "div"):
        moving, fixed = sorted(node.inputs, key=lambda source: source.is_constant)
        factors = np.broadcast_to(fixed.value, node.shape).ravel()[elements]
        scaled = weights * factors if node.op == "mul" else weights / factors
        yield moving, _Uses(rows, _spread(moving, node.shape)[elements], scaled)
    else:
        for k, source in enumerate(node.inputs):
            sign = -1 if node.op == "neg" or (node.op == "sub" and k) else 1
            yield source, _Uses(rows, _spread(source, node.shape)[elements], sign * weights)
