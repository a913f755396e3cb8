"""What depends on a label alone is computed once a label: `cholesky(cov[z])` becomes `cholesky(cov)[z]`."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from bayesdsl.graph import build
from bayesdsl.graph.algebra import lifted
from bayesdsl.graph.bounds import Bounds
from bayesdsl.graph.evaluate import rewrite
from bayesdsl.graph.node import Node, constant
from bayesdsl.graph.operations import REDUCTIONS, RUNNING
from bayesdsl.numerics.arrays import HostArray, Shape, positions

ROWS_A_GROUP = 3
"""With fewer, grouping the rows saves nothing."""
_FACTORISING = ("cholesky", "triangular_solve")


def once_a_label(roots: Sequence[Node]) -> list[Node]:
    """The roots, with reductions, products and factorisations moved from the rows to the tables that those look up."""
    return rewrite(roots, functools.partial(_looked_up, Bounds({})))


def _looked_up(bounds: Bounds, node: Node) -> Node | None:
    if node.op not in (*_FACTORISING, *REDUCTIONS, "dot_general"):
        return None
    for rows in sorted(set(np.cumprod(node.shape).tolist()), reverse=True):
        if (found := tabulated([node], rows, bounds)) is not None:
            label, (table,) = found
            return build.reshape(rows_of(table, label), node.shape)
    return None


def rows_of(table: Node, label: Node) -> Node:
    """`table[label]`."""
    size, index = table.size // table.shape[0], build.reshape(label, label.shape + (1,) * (len(table.shape) - 1))
    if size > 1:
        index = lifted(lambda label, cell: label * np.int32(size) + cell)(index, _cells(table.shape[1:]))
    return build.take(table, index)


def _cells(shape: Shape) -> HostArray:
    return positions(shape).astype(np.int32)


def tabulated(roots: Sequence[Node], rows: int, bounds: Bounds | None = None) -> tuple[Node, list[Node]] | None:
    """A label for each row, and the rows of each root by label; or None unless a few labels decide them all.

    The rows are the leading axes of each root. The label is known data, or an integer array that unknowns decide.
    """
    if rows < ROWS_A_GROUP or any(_rank(root.shape, rows) is None for root in roots):
        return None
    walk = _Walk(rows, bounds or Bounds({}))
    if not walk.reaches_labels(roots) or (found := walk.labelled()) is None:
        return None
    label, count, tables = found
    for node, sources in walk.steps.items():
        tables[node] = _on_tables(node, rows, count, {k: tables[node.inputs[k]] for k in sources})
    return label, [tables[root] for root in roots]


def _rank(shape: Shape, rows: int) -> int | None:
    """How many leading axes hold the rows."""
    return next((rank for rank in range(1, len(shape) + 1) if math.prod(shape[:rank]) == rows), None)


def _event(node: Node, rows: int) -> Shape:
    return node.shape[_rank(node.shape, rows) :]


def _common_row(node: Node, rows: int) -> Node | None:
    if len(build.core(node).shape) <= len(event := _event(node, rows)):
        return build.core(node)
    if not node.is_constant:
        return None
    first, last = (node.value[(end,) * (len(node.shape) - len(event))] for end in (0, -1))
    return constant(first) if np.array_equal(first, last) and (node.value == first).all() else None


class _Walk:
    """From some nodes back to the labels, through operations that treat all rows alike."""

    def __init__(self, rows: int, bounds: Bounds) -> None:
        self._rows, self._bounds = rows, bounds
        self._shared: dict[Node, Node] = {}
        self._labels: list[Node] = []
        self._lookups: list[Node] = []
        self.steps: dict[Node, list[int]] = {}
        """The positions of the inputs that have rows, for each node on the way, inputs first."""

    def reaches_labels(self, roots: Sequence[Node]) -> bool:
        stack: list[tuple[Node, list[int] | None]] = [(root, None) for root in roots]
        seen = set[Node]()
        while stack:
            node, sources = stack.pop()
            if sources is not None:
                self.steps[node] = sources
            elif node not in seen:
                seen.add(node)
                if node.dtype is None or _rank(node.shape, self._rows) is None:
                    return False
                if (row := _common_row(node, self._rows)) is not None:
                    self._shared[node] = row
                elif self._is_label(node) and not any(map(self._is_label, node.inputs)):
                    self._labels.append(node)
                elif (sources := _inputs_by_row(node, self._rows)) is not None:
                    stack += [(node, sources), *((node.inputs[k], None) for k in sources)]
                elif node.op == "take" and node.inputs[1].is_constant:
                    self._lookups.append(node)
                else:
                    return False
        return True

    def _is_label(self, node: Node) -> bool:
        if node.size != self._rows or node.is_constant or node.dtype is None or node.dtype.kind not in "bi":
            return False
        if any(each.dtype is None or each.dtype.kind == "f" or each.size > node.size for each in node.inputs):
            return False  # it may itself follow from a label
        low, high = self._bounds.of(node)
        return bool(high.max() - low.min() < np.inf)

    def labelled(self) -> tuple[Node, int, dict[Node, Node]] | None:
        """The label, how many values it has, and the tables of the nodes where the walk ended."""
        if len(self._labels) + bool(self._lookups) > 1:
            return None
        if self._labels:
            (leaf,), (low, high) = self._labels, self._bounds.of(self._labels[0])
            least, count = int(low.min()), int(high.max() - low.min()) + 1
            if count * ROWS_A_GROUP > self._rows:
                return None
            label = lifted(lambda leaf: leaf.astype(np.int32) - np.int32(least))(build.flatten(leaf))
            values = (least + np.arange(count)).astype(leaf.dtype)
            tables = {leaf: constant(values.reshape(count, *_event(leaf, self._rows)))}
        else:
            indices = [node.inputs[1].value.reshape(self._rows, -1) for node in self._lookups]
            known, first = _numbered(self._rows, [index[:, 0] for index in indices])
            label, count = constant(known), len(first)
            if count * ROWS_A_GROUP > self._rows or any((index[first][known] != index).any() for index in indices):
                return None
            tables = {
                node: build.take(node.inputs[0], index[first].reshape(count, *_event(node, self._rows)))
                for node, index in zip(self._lookups, indices, strict=True)
            }
        shared = {node: build.broadcast(row, (count, *_event(node, self._rows))) for node, row in self._shared.items()}
        return label, count, tables | shared


def _numbered(rows: int, columns: Sequence[HostArray]) -> tuple[HostArray, HostArray]:
    """A number for each distinct row of the columns, and the first row that has each number."""
    label, first = np.zeros(rows, np.int64), np.zeros(1, np.int64)
    for column in columns:
        _, first, label = np.unique(label * (int(column.max()) + 1) + column, return_index=True, return_inverse=True)
    return label.astype(np.int32), first


def _inputs_by_row(node: Node, rows: int) -> list[int] | None:
    """The inputs that have rows, if each row of the node is one and the same function of that row of them."""
    rank = len(node.shape) - len(_event(node, rows))
    if node.op == "reshape":
        return [0]
    if node.op == "take":
        return [1] if not node.inputs[1].is_constant else None if _within_rows(node, rows) is None else [0]
    if node.is_elementwise or node.op == "broadcast":
        leading = [((1,) * len(node.shape) + source.shape)[-len(node.shape) :][:rank] for source in node.inputs]
        sources = [k for k, shape in enumerate(leading) if math.prod(shape) > 1]
        return sources if all(leading[k] == node.shape[:rank] for k in sources) else None
    if node.op == "dot_general":
        (contracted, _), (left, right) = node.params["dimension_numbers"]
        if tuple(left[:rank]) == tuple(right[:rank]) == tuple(range(rank)):
            return [0, 1]
        return [0] if not left and min([*contracted, len(node.inputs[0].shape)]) >= rank else None
    if node.op in _FACTORISING:
        touched = [len(node.shape) - 2]
    elif node.op == "transpose":
        touched = [axis for axis, source in enumerate(node.params["permutation"]) if axis != source]
    elif node.op in (*REDUCTIONS, *RUNNING):
        touched = list(node.params["axes"]) if node.op in REDUCTIONS else [node.params["axis"]]
    else:
        return None
    return list(range(len(node.inputs))) if all(axis >= rank for axis in touched) else None


def _within_rows(node: Node, rows: int) -> HostArray | None:
    """For a `take` that reads the same cells of each row of its source: those cells."""
    source, index = node.inputs
    size = source.size // rows
    if _rank(source.shape, rows) is None or index.value.flat[-1] // size != rows - 1:
        return None
    cells = index.value.reshape(rows, -1) - size * np.arange(rows)[:, None]
    return cells[0] if (cells == cells[0]).all() and 0 <= cells[0].min() <= cells[0].max() < size else None


def _on_tables(node: Node, rows: int, count: int, tables: dict[int, Node]) -> Node:
    assert node.operation is not None
    event = _event(node, rows)
    shape, source = (count, *event), next(iter(tables.values()))
    if node.op == "reshape":
        return build.reshape(source, shape)
    if node.op == "take" and 1 in tables:
        return build.take(node.inputs[0], source)
    if node.op == "take":
        return build.take(source, positions((count, source.size // count))[:, _within_rows(node, rows)].reshape(shape))
    if node.is_elementwise or node.op == "broadcast":
        inputs = [tables.get(k) or build.core(each) for k, each in enumerate(node.inputs)]
        return build.make(node.operation, inputs, shape, node.dtype)
    padding = (count,) + (1,) * (len(node.shape) - len(shape))  # so that the operation's axes keep their numbers
    inputs = [
        build.reshape(tables[k], padding + tables[k].shape[1:]) if k in tables else each
        for k, each in enumerate(node.inputs)
    ]
    return build.reshape(lifted(node.operation.traced)(*inputs), shape)
