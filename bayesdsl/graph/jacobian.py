"""The sparsity pattern of a node's Jacobian, and the Jacobian itself where the node is affine."""

import math
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from scipy import sparse

from bayesdsl.graph import build
from bayesdsl.graph.algebra import as_float, divide, lifted
from bayesdsl.graph.bounds import bounds
from bayesdsl.graph.matrix import MOST_ENTRIES, Matrix, TooLargeError
from bayesdsl.graph.node import Node, constant, reading
from bayesdsl.graph.operations import REDUCTIONS, RUNNING, contraction_layout
from bayesdsl.numerics.arrays import HostArray, positions
from bayesdsl.numerics.sparse import indicator, product_work, selection

Layout = Mapping[str, int]
"""Variables laid end to end in one vector: the size of each, in order."""

_SUMS = {"reshape", "broadcast", "transpose", "join", "matvec", "reduce_sum", "cumsum", "add", "sub", "neg"}
_CANDIDATES_A_ROW = 64


def is_pointwise(node: Node) -> bool:
    return node.is_elementwise or bool(node.params.get("pointwise"))


def is_linear(node: Node, moving: list[int]) -> bool:
    """Whether the node is affine in the inputs at these positions, all together, while the others stand still."""
    if any(each.dtype is None or each.dtype.kind != "f" for each in (node, *(node.inputs[k] for k in moving))):
        return False
    return is_sum(node, moving)


def is_sum(node: Node, moving: list[int]) -> bool:
    """Like `is_linear`, whatever the types. A division of integers passes, though it rounds."""
    if node.op in ("mul", "dot_general"):
        return len(moving) == 1
    if node.op in ("take", "div"):
        return moving == [0]
    return node.op in _SUMS or (node.op == "select_n" and 0 not in moving)


def derivative(node: Node, position: int) -> Matrix:
    """The matrix by which a node `is_linear` in one of its inputs."""
    source = node.inputs[position]
    if node.op == "dot_general":
        return _of_contraction(node, position)
    links = _links(node, position)
    assert links is not None
    if node.op == "take" and not node.inputs[1].is_constant:
        chosen = build.take(node.inputs[1], Matrix(links).rows)
        return Matrix(links, as_float(lifted(jnp.equal)(chosen, links.indices.astype(np.int32))))
    weight = _weight(node, position)
    if weight is None:
        return Matrix(links)
    weight = build.flatten(build.broadcast(weight, node.shape))
    return Matrix.of(np.arange(node.size), links.indices, weight, (node.size, source.size))


def _weight(node: Node, position: int) -> Node | None:
    match node.op:
        case "mul":
            return node.inputs[1 - position]
        case "div":
            return divide(1.0, node.inputs[1])
        case "neg" | "sub" if position == len(node.inputs) - 1:
            return constant(-1.0)
        case "select_n":
            return lifted(lambda which: (which.astype(np.int32) == position - 1).astype(float))(node.inputs[0])
    return None


def _of_contraction(node: Node, position: int) -> Matrix:
    axes = list(zip(*node.params["dimension_numbers"], strict=True))
    laid_out = [
        contraction_layout(np.arange(source.size, dtype=np.int32).reshape(source.shape), *own)
        for source, own in zip(node.inputs, axes, strict=True)
    ]
    if node.size * laid_out[0].shape[-1] > max(MOST_ENTRIES, min(node.inputs[1 - position].size, 2**31 - 1)):
        raise TooLargeError
    own, other = np.broadcast_arrays(laid_out[0][:, :, None], laid_out[1][:, None])[:: 1 - 2 * position]
    starts, shape = np.arange(node.size + 1, dtype=np.int32) * own.shape[-1], (node.size, node.inputs[position].size)
    weights = node.inputs[1 - position]
    if not weights.is_constant:
        return Matrix(
            sparse.csr_array((np.ones(own.size), own.ravel(), starts), shape=shape),
            as_float(build.take(weights, other.ravel())),
        )
    values = contraction_layout(weights.value, *axes[1 - position])
    values = np.broadcast_to(values[:, None] if position == 0 else values[:, :, None], own.shape).ravel()
    matrix = sparse.csr_array((values.astype(float, copy=False), own.ravel(), starts), shape=shape)
    if not values.all():
        matrix = matrix.copy()
        matrix.eliminate_zeros()
    return Matrix(matrix)


def _links(node: Node, position: int) -> sparse.csr_array | None:
    """Which elements of the input each element may read; None if that is not known."""
    source, shape = node.inputs[position], (node.size, node.inputs[position].size)
    if is_pointwise(node) or (node.op == "take" and position == 1):
        return selection(np.broadcast_to(positions(source.shape), node.shape), source.size)
    if (origins := build.sources(node)) is not None:
        return selection(origins, source.size)
    if node.op == "take":
        low, high = (np.broadcast_to(end, node.shape).ravel() for end in bounds(node.inputs[1], {}))
        return _spans(np.clip(low, 0, source.size - 1), np.clip(high, 0, source.size - 1), source.size)
    if node.op == "join":
        start = sum(part.size for part in node.inputs[:position])
        return indicator(start + np.arange(source.size), np.arange(source.size), shape)
    if node.op == "matvec":
        return node.params["matrix"]
    if node.op in REDUCTIONS:
        target = np.expand_dims(positions(node.shape), tuple(node.params["axes"]))
        return indicator(np.broadcast_to(target, source.shape), positions(source.shape), shape)
    if node.op in ("cholesky", "triangular_solve"):  # each matrix of a batch stands alone
        outputs, inputs = (positions(each.shape).reshape(-1, math.prod(each.shape[-2:])) for each in (node, source))
        if position == 1 and node.params["left_side"]:  # and so does each right-hand side
            outputs = inputs = positions(node.shape).swapaxes(-1, -2).reshape(-1, node.shape[-2])
        if node.size * inputs.shape[1] > MOST_ENTRIES // 10:
            return None
        outputs, inputs = np.broadcast_arrays(outputs[:, :, None], inputs[:, None])
        return indicator(outputs, inputs, shape)
    if node.op == "mahalanobis":
        cells = positions(source.shape).reshape(*source.shape[: -2 if position == 2 else -1], -1)
        if node.size * cells.shape[-1] > MOST_ENTRIES:
            raise TooLargeError
        outputs, inputs = np.broadcast_arrays(positions(node.shape)[..., None], cells)
        return indicator(outputs, inputs, shape)
    if node.op in RUNNING:
        lines = np.moveaxis(positions(source.shape), node.params["axis"], -1)
        if node.size * lines.shape[-1] > MOST_ENTRIES:
            raise TooLargeError
        later, earlier = (np.triu_indices if node.params["reverse"] else np.tril_indices)(lines.shape[-1])
        return indicator(lines[..., later], lines[..., earlier], shape)
    return None


def _spans(first: HostArray, last: HostArray, size: int) -> sparse.csr_array:
    first, lengths = first.astype(np.int64), (last - first + 1).astype(np.int64)
    if lengths.sum() > min(MOST_ENTRIES, max(_CANDIDATES_A_ROW * lengths.size, 1_000_000)):
        raise TooLargeError
    starts = np.r_[0, np.cumsum(lengths)]
    columns = np.arange(starts[-1]) + np.repeat(first - starts[:-1], lengths)
    return sparse.csr_array((np.ones(columns.size), columns, starts), shape=(lengths.size, size))


def reach(node: Node, position: int) -> sparse.csr_array | None:
    """Like `_links`, less the elements that a constant zero or a constant choice cuts off."""
    if node.op == "dot_general":
        return abs(_of_contraction(node, position).layout)
    cut = node.op == "mul" and node.inputs[1 - position].is_constant
    cut = cut or (node.op == "select_n" and node.inputs[0].is_constant)
    links = derivative(node, position).layout if cut else _links(node, position)
    return None if links is None else abs(links)


def _variable_rows(node: Node, layout: Layout) -> sparse.csr_array:
    names = list(layout)
    start = sum(layout[name] for name in names[: names.index(next(iter(node.reads)))])
    return selection(start + np.arange(node.size), sum(layout.values()))


def sparsity(root: Node, layout: Layout, most: float = math.inf) -> sparse.csr_array | None:
    """Which elements of the variables each element of the root may read. None stands for all of them.

    It is None too, and soon, if each element of something on the way reads more than `most`.
    """
    found: dict[Node, sparse.csr_array] = {}
    for node in reading([root], layout):
        if node.operation is None:
            found[node] = _variable_rows(node, layout)
            continue
        parts = []
        for position, source in enumerate(node.inputs):
            if source not in found:
                continue
            if is_pointwise(node) and source.size == node.size and node.op not in ("mul", "select_n"):
                parts.append(found[source])
                continue
            try:
                links = reach(node, position)
            except TooLargeError:
                return None
            if links is None or product_work(links, found[source]) > MOST_ENTRIES:
                return None
            parts.append(links @ found[source])
        distinct = list({id(part): part for part in parts}.values())
        found[node] = distinct[0] if len(parts) == 1 and node.is_elementwise else sum(distinct[1:], distinct[0]).sign()
        if most < math.inf and node.size and np.diff(found[node].indptr).min() > most:
            return None
    return found.get(root, sparse.csr_array((root.size, sum(layout.values()))))


def is_affine(root: Node, names: Layout) -> bool:
    """Whether the root is affine in these variables, all together."""
    live = set(reading([root], names))
    moving = {node: [k for k, source in enumerate(node.inputs) if source in live] for node in live if node.inputs}
    return all(is_linear(node, positions) for node, positions in moving.items())


def jacobian(root: Node, layout: Layout) -> Matrix:
    """The coefficients of a root that `is_affine` in the variables. They may read other variables."""
    found: dict[Node, Matrix] = {}
    for node in reading([root], layout):
        if node.operation is None:
            found[node] = Matrix(_variable_rows(node, layout))
        else:
            parts = [derivative(node, k) @ found[source] for k, source in enumerate(node.inputs) if source in found]
            found[node] = sum(parts[1:], parts[0])
    return found.get(root, Matrix(sparse.csr_array((root.size, sum(layout.values())))))
