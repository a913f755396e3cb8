"""A node as constant matrices times a few small nodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from bayesdsl.graph import build
from bayesdsl.graph.algebra import divide, multiply, sum_of
from bayesdsl.graph.links import derivative, is_linear
from bayesdsl.graph.matrix import Matrix, TooLargeError
from bayesdsl.graph.node import Node, constant, ordered
from bayesdsl.numerics.arrays import HostArray


@dataclass(frozen=True)
class LinearForm:
    """`offset + sum(matrix @ feature.flat)`, flattened. A feature is any node that the form cannot see through."""

    matrices: dict[Node, sparse.csr_array]
    offset: HostArray

    @property
    def width(self) -> int:
        return sum(feature.size for feature in self.matrices)

    def matrix(self) -> sparse.csr_array:
        return sparse.hstack(list(self.matrices.values()), format="csr")


def _moving(node: Node) -> list[int]:
    return [k for k, source in enumerate(node.inputs) if not source.is_constant]


def _scalar_position(node: Node) -> int | None:
    """Where a scalar that is not constant multiplies or divides an array."""
    if node.op in ("mul", "div") and node.size > 1 and node.dtype.kind == "f":
        for position in (1,) if node.op == "div" else (0, 1):
            if node.inputs[position].size == 1 and not node.inputs[position].is_constant:
                return position
    return None


def _has_constant_coefficients(node: Node) -> bool:
    return node.operation is not None and is_linear(node, _moving(node))


def _is_open(node: Node) -> bool:
    return not node.is_constant and (_has_constant_coefficients(node) or _scalar_position(node) is not None)


def linear_form(root: Node, is_open: Callable[[Node], bool] = _is_open) -> LinearForm:
    forms: dict[Node, LinearForm] = {}

    def form_of(node: Node) -> LinearForm:
        if node.is_constant:
            return LinearForm({}, node.value.ravel())
        return forms.get(node) or LinearForm({node: sparse.eye_array(node.size, format="csr")}, np.zeros(node.size))

    for node in ordered([root], is_open):
        try:
            if _has_constant_coefficients(node):
                forms[node] = _combined(
                    node, [None if source.is_constant else form_of(source) for source in node.inputs]
                )
            elif (position := _scalar_position(node)) is not None:
                scalar = build.reshape(node.inputs[position], ())
                forms[node] = _scaled(
                    form_of(node.inputs[1 - position]), scalar if node.op == "mul" else divide(1.0, scalar)
                )
        except TooLargeError:
            continue
    return form_of(root)


def _combined(node: Node, forms: list[LinearForm | None]) -> LinearForm:
    assert node.operation is not None
    matrices: dict[Node, sparse.csr_array] = {}
    for position, form in enumerate(forms):
        if form is None:
            continue
        is_same = node.op in ("add", "reshape") or (node.op == "sub" and position == 0)
        step = None if is_same and node.inputs[position].size == node.size else derivative(node, position)
        for feature, matrix in form.matrices.items():
            part = matrix if step is None else (step @ Matrix(matrix)).layout
            matrices[feature] = matrices[feature] + part if feature in matrices else part
    pairs = zip(node.inputs, forms, strict=True)
    offsets = [source.value if form is None else form.offset.reshape(source.shape) for source, form in pairs]
    return LinearForm(matrices, np.broadcast_to(node.operation.host(*offsets), node.shape).ravel())


def _scaled(form: LinearForm, scalar: Node) -> LinearForm:
    matrices = {multiply(scalar, feature): matrix for feature, matrix in form.matrices.items()}
    if form.offset.any():
        column = sparse.csr_array(form.offset[:, None])
        matrices[scalar] = matrices[scalar] + column if scalar in matrices else column
    return LinearForm(matrices, np.zeros(form.offset.size))


def scalar_times_constant(node: Node) -> tuple[Node, HostArray] | None:
    """The node as a scalar times a constant flat array, if it is one."""
    small = build.core(node)
    if small.size == 1:
        return small, np.ones(node.size)
    form = linear_form(node)
    if not form.matrices:
        return constant(1.0), form.offset
    if form.width == 1 and not form.offset.any():
        return build.core(next(iter(form.matrices))), form.matrix().toarray().ravel()
    return None


def fused(roots: Sequence[Node]) -> list[Node]:
    """The same nodes, with each run of sparse linear steps as one product. Elements that nothing needs drop out."""
    forms: dict[Node, LinearForm] = {}
    done: dict[Node, Node] = {}
    stack = list(roots)
    while stack:
        node = stack[-1]
        if _is_rearranging(node) and node not in forms:
            forms[node] = linear_form(node, _is_rearranging)
        needs = list(forms[node].matrices) if node in forms else node.inputs
        if waiting := [each for each in needs if each not in done and each is not node]:
            stack += waiting
            continue
        stack.pop()
        if node in forms and node not in forms[node].matrices:
            parts = [build.matvec(matrix, done[feature]) for feature, matrix in forms[node].matrices.items()]
            done[node] = build.reshape(
                build.broadcast(sum_of([constant(forms[node].offset), *parts]), (node.size,)), node.shape
            )
        else:
            done[node] = build.remake(node, [done[source] for source in node.inputs]) if node.inputs else node
    return [done[root] for root in roots]


def _is_rearranging(node: Node) -> bool:
    """Linear, and sparse enough that composing it with others adds no work."""
    if node.is_constant or not _has_constant_coefficients(node) or node.op in ("dot_general", "cumsum", "reduce_sum"):
        return False
    return node.op != "matvec" or node.params["matrix"].nnz <= 4 * max(node.params["matrix"].shape)
