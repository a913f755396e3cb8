"""Weighted sums of squares of a linear form, at a cost that does not grow with its rows."""

import itertools
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import jax.numpy as jnp
import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import lsqr

from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, lifted, subtract, sum_of
from bayesdsl.graph.linear import LinearForm, linear_form
from bayesdsl.graph.node import Node, constant, digest_of
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.sparse import product_work
from bayesdsl.numerics.stopwatch import phase

_NUMBERS_AT_ONCE = 100_000
_FEWEST_ROWS_WORTH_IT = 24
_NARROW = 32
_MOST_BLOCKS = 4

_forms: WeakKeyDictionary[Node, dict[bytes, LinearForm]] = WeakKeyDictionary()
_squares: WeakKeyDictionary[Node, dict[bytes, Node | None]] = WeakKeyDictionary()


def triangular_root(blocks: Sequence[sparse.csr_array], weights: HostArray | None = None) -> HostArray:
    """An upper triangular R with R'R = A'WA, for A the blocks side by side. QR keeps the digits that A'A would lose."""
    width = sum(block.shape[1] for block in blocks)
    root, length = np.zeros((0, width)), max(_NUMBERS_AT_ONCE // width, 4 * width)
    for start in range(0, blocks[0].shape[0], length):
        rows = np.hstack([block[start : start + length].toarray() for block in blocks])
        if weights is not None:
            own = weights[start : start + length]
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
