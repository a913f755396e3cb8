"""A node as constant matrices times a few small nodes.

That lets a run of linear steps become one product, and a weighted sum of squares cost the same for any number of rows.
"""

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
from bayesdsl.graph.jacobian import derivative, is_linear
from bayesdsl.graph.matrix import Matrix, TooLargeError
from bayesdsl.graph.node import Node, constant, digest_of, ordered
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.batching import batches
from bayesdsl.numerics.sparse import product_work
from bayesdsl.numerics.stopwatch import phase

_NUMBERS_IN_CACHE = 100_000
_FEWEST_ROWS_WORTH_IT = 24
_FEWEST_GROUPED_ROWS = 512
_NARROW = 32
_MOST_BLOCKS = 4
_MOST_FILL = 4
_squares: WeakKeyDictionary[Node, dict[bytes, Node | None]] = WeakKeyDictionary()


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


def linear_form(
    root: Node,
    is_open: Callable[[Node], bool] = _is_open,
    known: dict[Node, LinearForm] | None = None,
    *,
    may_fill: bool = True,
) -> LinearForm:
    """`known` holds the forms that earlier calls with the same `is_open` found on their way, and gains this one's.

    A sum that many elements then read is sparse as two steps, but dense as one. Without `may_fill`, it stays as two.
    """
    forms = {} if known is None else known

    def form_of(node: Node) -> LinearForm:
        if node.is_constant:
            return LinearForm({}, node.value.ravel())
        return forms.get(node) or LinearForm({node: sparse.eye_array(node.size, format="csr")}, np.zeros(node.size))

    for node in ordered([root], lambda node: node not in forms and is_open(node)):
        try:
            if _has_constant_coefficients(node):
                inputs = [None if source.is_constant else form_of(source) for source in node.inputs]
                forms[node] = _combined(node, inputs, may_fill=may_fill)
            elif (position := _scalar_position(node)) is not None:
                scalar = build.reshape(node.inputs[position], ())
                forms[node] = _scaled(
                    form_of(node.inputs[1 - position]), scalar if node.op == "mul" else divide(1.0, scalar)
                )
        except TooLargeError:
            continue
    return form_of(root)


def _combined(node: Node, forms: list[LinearForm | None], *, may_fill: bool) -> LinearForm:
    assert node.operation is not None
    matrices: dict[Node, sparse.csr_array] = {}
    for position, form in enumerate(forms):
        if form is None:
            continue
        is_same = node.op in ("add", "reshape") or (node.op == "sub" and position == 0)
        step = None if is_same and node.inputs[position].size == node.size else derivative(node, position)
        for feature, matrix in form.matrices.items():
            if not may_fill and step is not None and _fills(step.layout, matrix):
                raise TooLargeError
            part = matrix if step is None else (step @ Matrix(matrix)).layout
            matrices[feature] = matrices[feature] + part if feature in matrices else part
    pairs = zip(node.inputs, forms, strict=True)
    offsets = [source.value if form is None else form.offset.reshape(source.shape) for source, form in pairs]
    return LinearForm(matrices, np.broadcast_to(node.operation.host(*offsets), node.shape).ravel())


def _fills(left: sparse.csr_array, right: sparse.csr_array) -> bool:
    return bool(product_work(left, right) > max(_MOST_FILL * (left.nnz + right.nnz), _NUMBERS_IN_CACHE // 10))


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
    known: dict[Node, LinearForm] = {}
    done: dict[Node, Node] = {}
    stack = list(roots)
    while stack:
        node = stack[-1]
        if is_rearranging(node) and node not in forms:
            forms[node] = linear_form(node, is_rearranging, known, may_fill=False)
        is_fused = node in forms and node not in forms[node].matrices
        if waiting := [each for each in (forms[node].matrices if is_fused else node.inputs) if each not in done]:
            stack += waiting
            continue
        stack.pop()
        if is_fused:
            parts = [build.matvec(matrix, done[feature]) for feature, matrix in forms[node].matrices.items()]
            flat = build.broadcast(sum_of([constant(forms[node].offset), *parts]), (node.size,))
            done[node] = build.reshape(flat, node.shape)
        else:
            done[node] = build.remake(node, [done[source] for source in node.inputs]) if node.inputs else node
    return [done[root] for root in roots]


def is_rearranging(node: Node) -> bool:
    """Linear, and sparse enough that composing it with others adds no work."""
    if node.is_constant or not _has_constant_coefficients(node) or node.op in ("dot_general", "cumsum", "reduce_sum"):
        return False
    return node.op != "matvec" or node.params["matrix"].nnz <= 4 * max(node.params["matrix"].shape)


_forms: WeakKeyDictionary[Node, dict[bytes, LinearForm]] = WeakKeyDictionary()


def triangular_root(blocks: Sequence[sparse.csr_array], weights: HostArray | None = None) -> HostArray:
    """An upper triangular R with R'R = A'WA, for A the blocks side by side. QR keeps the digits that A'A would lose."""
    width = sum(block.shape[1] for block in blocks)
    root = np.zeros((0, width))
    for batch in batches(blocks[0].shape[0], max(_NUMBERS_IN_CACHE // width, 4 * width)):
        rows = np.hstack([block[batch].toarray() for block in blocks])
        if weights is not None:
            own = weights[batch]
            rows = rows[own > 0] * np.sqrt(own[own > 0])[:, None]
        root = linalg.qr(np.vstack([root, rows]), mode="r", overwrite_a=True, check_finite=False)[0][:width]
    return root


def weighted_form(residual: Node, weights: HostArray) -> LinearForm:
    """A form whose plain sum of squares is the weighted one of the residual. If it is dense, it has few rows."""
    form = _forms.get(residual, {}).get(key := digest_of(weights.ravel()))
    if form is None:
        with phase("warmup"):
            form = _weighted(linear_form(residual), weights.ravel())
        if residual not in form.matrices:  # or it would keep its own key alive
            _forms.setdefault(residual, {})[key] = form
    return form


def _weighted(form: LinearForm, weights: HostArray) -> LinearForm:
    blocks, kept = list(form.matrices.values()), np.flatnonzero(weights)
    is_dense = form.width <= _NARROW or 5 * sum(block.nnz for block in blocks) >= weights.size * form.width
    if is_dense and 0 < form.width < kept.size:
        root = triangular_root([*blocks, sparse.csr_array(form.offset[:, None])], weights)
        *columns, offset = np.hsplit(root, np.cumsum([block.shape[1] for block in blocks]))
        return LinearForm(dict(zip(form.matrices, map(sparse.csr_array, columns), strict=True)), offset.ravel())
    scaling = sparse.diags_array(np.sqrt(weights[kept]))
    matrices = {feature: sparse.csr_array(scaling @ matrix[kept]) for feature, matrix in form.matrices.items()}
    return LinearForm(matrices, scaling @ form.offset[kept])


def sum_of_squares(residual: Node, weights: HostArray) -> Node | None:
    """`sum(weights * residual**2)`, or None if there is no cheaper way than row by row."""
    if residual.size < _FEWEST_ROWS_WORTH_IT or (weights < 0).any():
        return None
    form = weighted_form(residual, weights)
    if not 0 < form.width * 2 <= np.count_nonzero(weights):
        return None
    known, key = _squares.setdefault(residual, {}), digest_of(weights.ravel())
    if key not in known:
        with phase("warmup"):
            known[key] = _compressed(form)
    return known[key]


def squares_by_group(residual: Node, weights: HostArray, groups: HostArray, count: int) -> Node | None:
    """`sum_of_squares` for each group, where its rows are many and read few elements. Group -1 is left out."""
    kept = np.flatnonzero((weights.ravel() != 0) & (groups.ravel() >= 0))
    if kept.size < max(_FEWEST_GROUPED_ROWS, 4 * count) or (weights < 0).any():
        return None
    with phase("warmup"):
        form, groups = linear_form(residual), groups.ravel()[kept].astype(np.int64)
        if not 0 < 2 * form.width <= kept.size or not (matrix := form.matrix()[kept].tocoo()).nnz:
            return None
        pairs, pair = np.unique(groups[matrix.row] * form.width + matrix.col, return_inverse=True)
        slot = _places_in_runs(pairs // form.width)
        if 2 * count * ((size := int(slot.max()) + 1) + 1) > kept.size or size > _NARROW:
            return None
        design, columns = np.zeros((kept.size, size + 1)), np.zeros((count, size), int)
        np.add.at(design, (matrix.row, slot[pair]), matrix.data)
        design[:, -1], columns[pairs // form.width, slot] = form.offset[kept], pairs % form.width
        if not np.isfinite(design).all():
            return None
        roots = _roots_by_group(design * np.sqrt(weights.ravel()[kept, None]), groups, count)
    is_read = roots[:, :, :size].any(axis=1)  # what a group does not read may be infinite

    def squares(x: Array, is_read: Array, slopes: Array, offset: Array, rest: Array) -> Array:
        x = jnp.where(is_read, x, 0)
        white = offset + (x * slopes[:, 0] if size == 1 else jnp.einsum("gij,gj->gi", slopes, x))
        return jnp.square(white) @ np.ones(size) + rest

    parts = roots[:, :size, :size].copy(), roots[:, :size, size].copy(), roots[:, size, size] ** 2
    return lifted(squares)(build.take(build.join(list(form.matrices)), columns), is_read, *parts)


def _places_in_runs(rising: HostArray) -> HostArray:
    return np.arange(rising.size) - np.searchsorted(rising, rising)


def _roots_by_group(design: HostArray, groups: HostArray, count: int) -> HostArray:
    """The `triangular_root` of each group's rows. Groups of about one size are padded and factorised together."""
    order, width = np.argsort(groups, kind="stable"), design.shape[1]
    design, groups, roots = design[order], groups[order], np.zeros((count, width, width))
    places, lengths = _places_in_runs(groups), width * 2 ** np.frexp((np.bincount(groups)[groups] - 1) // width)[1]
    for length in np.unique(lengths):
        own, number = np.unique(groups[rows := lengths == length], return_inverse=True)
        padded = np.zeros((own.size, length, width))
        padded[number, places[rows]] = design[rows]
        roots[own] = np.linalg.qr(padded, mode="r")
    return roots


def _compressed(form: LinearForm) -> Node | None:
    matrix, offset, features = form.matrix(), form.offset, build.join(list(form.matrices))
    if not (np.isfinite(matrix.data).all() and np.isfinite(offset).all()):
        return None
    if offset.size == form.width + 1:
        dense = matrix[:-1].toarray()
        return lifted(lambda f: jnp.square(dense @ f + offset[:-1]).sum() + offset[-1] ** 2)(features)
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
    half, gradient = sparse.csr_array(sparse.triu(gram) + sparse.triu(gram, 1)), 2 * (matrix.T @ left)
    squares = constant(left @ left)
    for k, (step, span) in enumerate(zip(steps, spans, strict=True)):
        products = [build.matvec(half[span, other], each) for each, other in zip(steps[k:], spans[k:], strict=True)]
        squares = add(squares, lifted(jnp.vdot)(step, sum_of([constant(gradient[span]), *products])))
    return squares
