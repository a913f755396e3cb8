"""Making nodes. Constants fold, and work moves to the smallest array that can carry it, as each node is made."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from bayesdsl.graph.node import Node, Operation, applied, constant, digest_of
from bayesdsl.graph.operations import (
    JOIN,
    TAKE,
    TO_INDEX,
    broadcasting,
    measuring_distances,
    multiplying,
    reshaping,
    summing_by_label,
)
from bayesdsl.numerics.arrays import HostArray, Shape, compact, positions, spread
from bayesdsl.numerics.sparse import indicator, product_work, selection

_INDEX = np.dtype(np.int32)
_MOST_COMPOSED = 20_000_000


def make(operation: Operation, inputs: Sequence[Node], shape: Shape, dtype: Any) -> Node:
    """The node for any operation. One with several results has no dtype, and `output` nodes pick from it."""
    match operation.name:
        case "reshape":
            return reshape(inputs[0], shape)
        case "broadcast":
            return broadcast(inputs[0], shape)
        case "take":
            return broadcast(take(*inputs), shape)
        case "join":
            return join(inputs)
        case "matvec":
            return matvec(operation.params["matrix"], inputs[0], isolate=operation.params["isolate"])
        case "mahalanobis":
            return broadcast(mahalanobis(*inputs), shape)
    if operation.elementwise:
        return broadcast(_elementwise(operation, inputs, dtype), shape)
    return _fold(operation, inputs, shape, dtype)


def remake(node: Node, inputs: Sequence[Node], dtype: Any = None) -> Node:
    """The node's operation on other inputs of the same shapes."""
    assert node.operation is not None
    return make(node.operation, inputs, node.shape, dtype or node.dtype)


def _fold(operation: Operation, inputs: Sequence[Node], shape: Shape, dtype: Any) -> Node:
    if dtype is not None and 0 in shape:
        return constant(np.zeros(shape, dtype))
    if not all(node.is_constant for node in inputs):
        return applied(operation, inputs, shape, dtype)
    values = [compact(node.value) if operation.elementwise else node.value for node in inputs]
    if dtype is None:
        results = operation.host(*values)
        return Node(digest_of(*results), (), None, frozenset(), _value=results)
    return constant(spread(np.asarray(operation.host(*values), dtype), shape))


def core(node: Node) -> Node:
    """The smallest node that broadcasts to this one."""
    if not node.shape:
        return node
    if node.is_constant and not all(node.value.strides):
        node = constant(compact(node.value))
    elif node.op == "broadcast":
        node = node.inputs[0]
    leading = next((axis for axis, length in enumerate(node.shape) if length != 1), len(node.shape))
    return reshape(node, node.shape[leading:])


def reshape(node: Node, shape: Shape) -> Node:
    if node.shape == shape:
        return node
    if node.op == "reshape":
        return reshape(node.inputs[0], shape)
    if node.op == "take":
        return take(node.inputs[0], reshape(node.inputs[1], shape))
    if node.op == "broadcast":
        inner = node.inputs[0]
        if inner.size == 1:
            return broadcast(reshape(inner, ()), shape)
        if [length for length in node.shape if length != 1] == [length for length in shape if length != 1]:
            aligned = (1,) * (len(node.shape) - len(inner.shape)) + inner.shape
            kept = iter([own for own, length in zip(aligned, node.shape, strict=True) if length != 1])
            return broadcast(reshape(inner, tuple(1 if length == 1 else next(kept) for length in shape)), shape)
    return _fold(reshaping(shape), [node], shape, node.dtype)


def flatten(node: Node) -> Node:
    return reshape(node, (node.size,))


def broadcast(node: Node, shape: Shape) -> Node:
    if node.shape == shape:
        return node
    if node.size == math.prod(shape):
        return reshape(node, shape)
    return _fold(broadcasting(shape), [core(node)], shape, node.dtype)


def sources(node: Node) -> HostArray | None:
    """For a fixed rearrangement of one input: the element of it that each element is."""
    if node.op == "take":
        return node.inputs[1].value if node.inputs[1].is_constant else None
    if node.op in ("reshape", "broadcast", "transpose") and node.operation is not None:
        return np.asarray(node.operation.host(positions(node.inputs[0].shape)))
    return None


def take(source: Node, index: Node | HostArray) -> Node:
    """`source.flat[index]`."""
    index = index if isinstance(index, Node) else constant(np.broadcast_to(compact(index).astype(_INDEX), index.shape))
    if index.size == 0:
        return constant(np.zeros(index.shape, source.dtype))
    if core(source).size == 1:
        return broadcast(core(source), index.shape)
    if core(index).size < index.size:
        return broadcast(take(source, core(index)), index.shape)
    if source.op == "reshape":
        return take(source.inputs[0], index)
    if not index.is_constant:
        is_identity = source.is_constant and source.dtype == index.dtype and _counts_up(source.value)
        return index if is_identity else applied(TAKE, [source, index], index.shape, source.dtype)
    if (earlier := sources(source)) is not None:
        return take(source.inputs[0], np.asarray(earlier.ravel()[index.value]))
    if source.op == "join":
        ends = np.cumsum([part.size for part in source.inputs])
        first, last = np.searchsorted(ends, [index.value.min(), index.value.max()], side="right")
        if first == last:
            part = source.inputs[first]
            return take(part, np.asarray(index.value - (ends[first] - part.size)))
    if index.size == source.size and _counts_up(index.value):
        if source.op == "take" or source.is_constant:
            return _fold(TAKE, [source, index], index.shape, source.dtype)
        return reshape(source, index.shape)
    return _fold(TAKE, [source, index], index.shape, source.dtype)


def _counts_up(array: HostArray) -> bool:
    return np.array_equal(array.ravel(), np.arange(array.size))


def join(parts: Sequence[Node]) -> Node:
    """The parts, flattened, end to end."""
    filled = [part for part in parts if part.size] or parts[:1]
    if len(filled) == 1:
        return flatten(filled[0])
    return _fold(JOIN, filled, (sum(part.size for part in filled),), filled[0].dtype)


def matvec(matrix: sparse.csr_array, source: Node, *, isolate: bool = False) -> Node:
    """`matrix @ source.flat`. With `isolate`, an infinite element spoils only the rows that have an entry for it."""
    matrix, rows = sparse.csr_array(matrix), matrix.shape[0]
    if not matrix.nnz:
        return constant(np.zeros(rows))
    if (earlier := sources(source)) is not None:
        return matvec(matrix @ selection(earlier, source.inputs[0].size), source.inputs[0], isolate=isolate)
    if source.op == "matvec" and product_work(matrix, inner := source.params["matrix"]) <= _MOST_COMPOSED:
        composed = matrix @ inner
        if composed.nnz <= matrix.nnz:
            return matvec(composed, source.inputs[0], isolate=isolate or source.params["isolate"])
    if np.all(np.diff(matrix.indptr) == 1) and np.all(matrix.data == 1):
        return take(source, matrix.indices)
    return _fold(multiplying(matrix, isolate=isolate), [source], (rows,), source.dtype)


def sum_by_label(values: Node, labels: Node, count: int) -> Node:
    """The sum of the values that carry each label from 0 to `count - 1`. Label -1 is left out."""
    if not labels.is_constant:
        return make(summing_by_label(count), [values, labels], (count,), values.dtype)
    groups = labels.value.ravel()
    kept = np.flatnonzero(groups >= 0)
    return matvec(indicator(groups[kept], kept, (count, groups.size)), values, isolate=True)


def mahalanobis(value: Node, loc: Node, root: Node) -> Node:
    """The sum of squares of `root @ (value - loc)`. Each keeps only the axes of the batch along which it changes."""
    size, batch = root.shape[-1], np.broadcast_shapes(value.shape[:-1], loc.shape[:-1], root.shape[:-2])
    if value is loc:
        return constant(np.zeros(batch, root.dtype))
    cores = zip(map(core, (value, loc, root)), (1, 1, 2), strict=True)
    value, loc, root = (broadcast(node, node.shape[:-rank] + (size,) * rank) for node, rank in cores)
    shape = np.broadcast_shapes(value.shape[:-1], loc.shape[:-1], root.shape[:-2])
    return broadcast(_fold(measuring_distances(math.prod(shape), size), [value, loc, root], shape, root.dtype), batch)


def _elementwise(operation: Operation, inputs: Sequence[Node], dtype: Any) -> Node:
    inputs = [core(node) for node in inputs]
    shapes = {node.shape for node in inputs if node.shape}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    if all(node.is_constant for node in inputs):
        return _fold(operation, inputs, shape, dtype)
    simpler = _by_identity(operation.name, inputs, dtype) or _before_taking(operation, inputs, dtype)
    if simpler is None and operation.name == "select_n" and _chooses_among_scalars(*inputs):
        simpler = take(join(inputs[1:]), make(TO_INDEX, inputs[:1], shape, _INDEX))
    return applied(operation, inputs, shape, dtype) if simpler is None else broadcast(simpler, shape)


def _chooses_among_scalars(which: Node, *cases: Node) -> bool:
    """Then the choice is a table lookup, like any other label."""
    scalars = all(case.size == 1 for case in cases) and not all(case.is_constant for case in cases)
    return scalars and which.size > len(cases)


def _by_identity(name: str, inputs: Sequence[Node], dtype: Any) -> Node | None:
    first, last = inputs[0], inputs[-1]
    match name:
        case "add" | "or" if first.equals(0):
            return last
        case "add" | "sub" | "or" if last.equals(0):
            return first
        case "mul" | "and" if first.equals(1) and (name == "mul" or dtype == np.bool_):
            return last
        case "mul" | "div" | "pow" | "and" if last.equals(1) and (name != "and" or dtype == np.bool_):
            return first
        case "mul" | "and" if first.equals(0) or last.equals(0):
            return constant(np.zeros((), dtype))
        case "or" if dtype == np.bool_ and (first.equals(1) or last.equals(1)):
            return constant(True)
        case "convert_element_type" if first.dtype == dtype:
            return first
        case "neg" | "not" if first.op == name:
            return first.inputs[0]
        case "select_n" if first.is_constant and first.size == 1:
            return inputs[1 + int(np.clip(first.value.item(), 0, len(inputs) - 2))]
        case "select_n" if all(case is last for case in inputs[1:]):
            return last
    return None


def _before_taking(operation: Operation, inputs: Sequence[Node], dtype: Any) -> Node | None:
    """`exp(a[g])` as `exp(a)[g]`, where `a` is the smaller."""
    arrays = [node for node in inputs if node.size != 1]
    if not arrays or any(node.op != "take" for node in arrays):
        return None
    table, index = arrays[0].inputs
    if table.size >= index.size or any(
        node.inputs[1] is not index or node.inputs[0].size != table.size for node in arrays
    ):
        return None
    if index.is_constant and not np.bincount(index.value.ravel(), minlength=table.size).all():
        return None  # an element that nothing reads may be invalid, and would spoil the gradient
    tables = [flatten(node.inputs[0]) if node.size != 1 else node for node in inputs]
    return take(broadcast(_elementwise(operation, tables, dtype), (table.size,)), index)
