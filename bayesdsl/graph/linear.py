"""A node as constant matrices times a few small nodes, and the sum of squares that this makes cheap."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import jax.numpy as jnp
import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import lsqr

from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, divide, lifted, multiply, subtract, sum_of
from bayesdsl.graph.links import derivative, is_linear
from bayesdsl.graph.matrix import Matrix, TooLargeError
from bayesdsl.graph.node import Node, constant, digest_of, ordered
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.sparse import product_work
from bayesdsl.numerics.stopwatch import phase

_ROWS_AT_ONCE = 20_000
_MOST_BLOCKS = 4
_FEWEST_ROWS_WORTH_IT = 24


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
            part = (
                matrix
                if step is None
                else step.layout
                if feature is node.inputs[position]
                else (step @ Matrix(matrix)).layout
            )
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


def triangular_root(matrix: sparse.csr_array) -> HostArray:
    """An upper triangular R with R'R = A'A, by QR, which keeps the digits that forming A'A would lose."""
    root = np.zeros((0, matrix.shape[1]))
    for start in range(0, matrix.shape[0], _ROWS_AT_ONCE):
        rows = np.vstack([root, matrix[start : start + _ROWS_AT_ONCE].toarray()])
        root = linalg.qr(rows, mode="r", check_finite=False)[0][: matrix.shape[1]]
    return root


def is_dense(matrix: sparse.csr_array) -> bool:
    return bool(matrix.nnz * 5 >= matrix.shape[0] * matrix.shape[1])


_squares: WeakKeyDictionary[Node, dict[bytes, Node | None]] = WeakKeyDictionary()


def sum_of_squares(residual: Node, weights: HostArray) -> Node | None:
    """`sum(weights * residual**2)` at a cost that does not grow with the rows, or None if that cannot be had."""
    if residual.size < _FEWEST_ROWS_WORTH_IT or not _is_open(residual) or (weights < 0).any():
        return None
    known, key = _squares.setdefault(residual, {}), digest_of(weights)
    if key not in known:
        with phase("warmup"):
            known[key] = _compressed(linear_form(residual), weights.ravel())
    return known[key]


def _compressed(form: LinearForm, weights: HostArray) -> Node | None:
    kept = np.flatnonzero(weights)
    if form.width * 2 > kept.size:
        return None
    root_weights = np.sqrt(weights[kept])
    matrix, offset = form.matrix(), root_weights * form.offset[kept]
    if not np.all(weights == 1):
        matrix = sparse.csr_array(sparse.diags_array(root_weights) @ matrix[kept])
    if not (np.isfinite(matrix.data).all() and np.isfinite(offset).all()):
        return None
    features = build.join(list(form.matrices))
    if is_dense(matrix) or form.width <= 32:
        root = triangular_root(sparse.hstack([matrix, sparse.csr_array(offset[:, None])], format="csr"))
        return lifted(lambda f: jnp.square(root[:-1, :-1] @ f + root[:-1, -1]).sum() + root[-1, -1] ** 2)(features)
    if product_work(sparse.csr_array(matrix.T), matrix) > 50 * matrix.nnz:
        return None
    gram = sparse.csr_array(matrix.T @ matrix)
    if gram.nnz > matrix.nnz:
        return None
    # Expanded about a least squares fit, where no large terms cancel.
    scale = 1 / np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    centre = scale * lsqr(matrix @ sparse.diags_array(scale), -offset, atol=1e-14, btol=1e-14, iter_lim=200)[0]
    left = matrix @ centre + offset
    # Feature by feature, so that a step which moves one of them hoists the products of the others.
    parts = list(form.matrices) if len(form.matrices) <= _MOST_BLOCKS else [features]
    ends = np.cumsum([0, *(part.size for part in parts)])
    spans = [slice(*pair) for pair in itertools.pairwise(ends)]
    steps = [subtract(build.flatten(part), centre[span]) for part, span in zip(parts, spans, strict=True)]
    half, slope = sparse.csr_array(sparse.triu(gram) + sparse.triu(gram, 1)), 2 * (matrix.T @ left)
    squares = constant(left @ left)
    for k, (step, span) in enumerate(zip(steps, spans, strict=True)):
        pull = sum_of(
            [
                constant(slope[span]),
                *(build.matvec(half[span, other], each) for each, other in zip(steps[k:], spans[k:], strict=True)),
            ]
        )
        squares = add(squares, lifted(jnp.vdot)(step, pull))
    return squares
