"""A draw from a Gaussian with a sparse precision matrix, as array code.

Each round removes, all at once, unknowns that share no entry. That is a diagonal draw, batched small blocks, an
arrowhead or cyclic reduction along a chain, as the structure has it. What is left once it has filled in goes to a dense
Cholesky factorisation.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import sparse

from bayesdsl.graph import build
from bayesdsl.graph.algebra import divide, lifted, subtract
from bayesdsl.graph.matrix import Matrix, TooLargeError
from bayesdsl.graph.node import Node, constant
from bayesdsl.numerics.arrays import Array, HostArray

LARGEST_DENSE = 4000
_MOST_ROUNDS = 40
_FILL_AN_ENTRY = 12
_NO_CALL_BELOW = 4  # a LAPACK call costs more than this many rounds


def gaussian_step(precision: Matrix, gradient: Node, noise: Node, largest_core: int) -> Node:
    """`precision⁻¹ gradient` plus a normal vector of that precision, made from standard normal `noise`.

    Raises `TooLargeError` if that takes a dense matrix of more than `largest_core` rows, or as much fill.
    """
    most_fill = max(largest_core**2, _FILL_AN_ENTRY * precision.layout.nnz)
    rounds: list[tuple[HostArray, Node, Matrix]] = []
    while precision.shape[0] and len(rounds) < _MOST_ROUNDS and (gone := _next_to_go(precision.layout)) is not None:
        here, rest = np.flatnonzero(gone), np.flatnonzero(~gone)
        variance = divide(1.0, build.take(precision.diagonal_entries(), here))
        coupling, pull = precision.part(gone, ~gone), build.take(gradient, here)
        if (np.diff(coupling.layout.indptr).astype(np.int64) ** 2).sum() > most_fill:
            raise TooLargeError
        regression = Matrix.diagonal(variance) @ coupling
        own = lifted(lambda variance, pull, noise: variance * pull + jnp.sqrt(variance) * noise)
        rounds.append((np.argsort(np.r_[here, rest]), own(variance, pull, build.take(noise, here)), regression))
        precision = precision.part(~gone, ~gone) + (coupling.T @ regression).scaled(constant(-1.0))
        gradient = subtract(build.take(gradient, rest), regression.T.times(pull))
        noise = build.take(noise, rest)
    if precision.shape[0] > largest_core:
        raise TooLargeError
    step = lifted(_dense_step)(precision.dense(), gradient, noise) if precision.shape[0] else gradient
    for order, independent, regression in reversed(rounds):
        step = build.take(build.join([subtract(independent, regression.times(step)), step]), order)
    return step


def _dense_step(precision: Array, gradient: Array, noise: Array) -> Array:
    root = lax.linalg.cholesky(precision, symmetrize_input=False)
    white = lax.linalg.triangular_solve(root, gradient[:, None], left_side=True, lower=True) + noise[:, None]
    return lax.linalg.triangular_solve(root, white, left_side=True, lower=True, transpose_a=True)[:, 0]


def _next_to_go(layout: sparse.csr_array) -> HostArray | None:
    """Unknowns with few neighbours, no two of them neighbours; None if a dense factorisation is now the cheaper."""
    size, degree = layout.shape[0], np.diff(layout.indptr)
    if size >= _NO_CALL_BELOW and layout.nnz * 2 > size * size:
        return None
    gone, blocked = np.zeros(size, bool), np.zeros(size, bool)
    most = 1.5 * np.median(degree) + 1
    for unknown in np.argsort(degree, kind="stable").tolist():
        if degree[unknown] > most:
            break
        if not blocked[unknown]:
            gone[unknown] = True
            blocked[layout.indices[layout.indptr[unknown] : layout.indptr[unknown + 1]]] = True
    left = size - int(gone.sum())
    sparse_work = 8 * (layout.nnz + int((degree[gone].astype(np.int64) ** 2).sum()))
    dense_saving = (size**3 - left**3) / 12 + 6 * (size**2 - left**2)
    return gone if size < _NO_CALL_BELOW or sparse_work < dense_saving or not left else None
