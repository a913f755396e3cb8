"""Algebra on many small matrices, unrolled into elementwise code that runs along the batch."""

import functools
import operator
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesdsl.numerics.arrays import Array, namespace

_LARGEST_UNROLLED = 8
_FEWEST_UNROLLED = 64  # a shorter batch takes a microsecond in any form, and the unrolled one is slower to compile


def added(terms: Iterable[Array]) -> Array:
    """The sum over a short first axis, as elementwise code."""
    return functools.reduce(operator.add, terms)


def weighted(weights: Array, rows: Array) -> Array:
    """`weights @ rows`."""
    return added(map(operator.mul, weights, rows)) if 0 < len(rows) <= _LARGEST_UNROLLED else weights @ rows


def cross_products(matrices: Sequence[Array]) -> Array:
    """The sum of `m @ m.T`. For a few long rows XLA's own product takes ten times as long."""
    size, length = matrices[0].shape
    if size > _LARGEST_UNROLLED:
        whole = jnp.concatenate(list(matrices), axis=1)
        return whole @ whole.T
    return (added(m[:, None] * m for m in matrices).reshape(-1, length) @ np.ones(length)).reshape(size, size)


def _by_rows(matrix: Array) -> Array:
    """Stored so. XLA would fold a transposition into the product that reads it, which is then much slower."""
    return lax.optimization_barrier(matrix.ravel()).reshape(matrix.shape)


@jax.custom_jvp
def gram(vectors: Array) -> Array:
    """`vectors.T @ vectors`, whose gradient is one product."""
    return cross_products([_by_rows(vectors.T)]) if vectors.shape[1] <= _LARGEST_UNROLLED else vectors.T @ vectors


@gram.defjvp
def _derivative_of_gram(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    half = lax.dot_general(tangents[0], _by_rows(primals[0].T), (((0,), (1,)), ((), ())))
    return gram(*primals), half + half.T


def squared(root: Array) -> Array:
    """`root.mT @ root`, and exactly symmetric. For small matrices a call of the library's product takes longer."""
    if root.shape[-1] <= _LARGEST_UNROLLED:
        return (root[..., None] * root[..., None, :]).sum(-3)
    square = root.mT @ root
    return (square + square.mT) / 2


def stacked(parts: Iterable[Array]) -> Array:
    """XLA would fuse the parts into one loop that does not vectorise, and that repeats the work which they share."""
    return lax.optimization_barrier(jnp.stack(lax.optimization_barrier(list(parts))))


def _times(matrix: Array, vector: Array) -> Array:
    return (
        vector @ matrix.T if matrix.ndim == 2 else namespace(matrix, vector).einsum("...ij,...j->...i", matrix, vector)
    )


def mahalanobis(value: Array, loc: Array, root: Array) -> Array:
    """The sum of squares of `root @ (value - loc)`, for batches that broadcast. It works on NumPy arrays too."""
    return (_times(root, value - loc) ** 2).sum(-1)


def traced_mahalanobis(value: Array, loc: Array, root: Array) -> Array:
    size, batch = root.shape[-1], max(value.size, loc.size) // root.shape[-1]
    if size > _LARGEST_UNROLLED or batch < _FEWEST_UNROLLED:
        return mahalanobis(value, loc, root)
    return _unrolled([value[..., j] - jnp.asarray(loc)[..., j] for j in range(size)], root)  # data are cut on the host


@jax.custom_jvp
def _unrolled(deviation: list[Array], root: Array) -> Array:
    """One loop along the batch, ten times as fast as a product and a sum over so short an axis."""
    size = len(deviation)
    cells = jnp.unstack(jnp.reshape(root, (*root.shape[:-2], size * size)), axis=-1)
    return added(jnp.square(added(cells[i * size + j] * deviation[j] for j in range(size))) for i in range(size))


@_unrolled.defjvp
def _derivative(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """That of the unrolled form would be a sum over the batch for each cell of the root."""
    root, of_root = primals[1], tangents[1]
    deviation, of_deviation = jnp.stack(primals[0], -1), jnp.stack(tangents[0], -1)
    change = _times(root, of_deviation) + _times(of_root, deviation)
    return _unrolled(*primals), 2 * (_times(root, deviation) * change).sum(-1)


def eliminated(rows: Sequence[Array]) -> list[Array]:
    """The rows of `[L' | L⁻¹ B]` from those of `[Q | B]`, where `Q = L L'`. Each is (column, batch).

    Entries left of the diagonal mean nothing. They are NaN from where Q turns out not to be positive definite.
    """
    size = len(rows)
    if size > _LARGEST_UNROLLED:
        whole = jnp.moveaxis(jnp.stack(rows), -1, 0)
        lower = lax.linalg.cholesky(whole[..., :size], symmetrize_input=False)
        return list(jnp.moveaxis(lax.linalg.triangular_solve(lower, whole, left_side=True, lower=True), 0, -1))
    done: list[Array] = []
    for j, row in enumerate(rows):
        rest = lax.optimization_barrier(added([row, *(-earlier[j] * earlier for earlier in done)]))
        scale = 1 / lax.optimization_barrier(jnp.sqrt(rest[j]))  # `rsqrt` does not vectorise
        done.append(lax.optimization_barrier(rest * scale))
    return done


def back_substituted(rows: Sequence[Array], sides: Sequence[Array]) -> Array:
    """The x with `L' x = sides`, as (row, batch), for the rows that `eliminated` gives."""
    size = len(rows)
    if size > _LARGEST_UNROLLED:
        upper, right = jnp.moveaxis(jnp.stack(rows)[:, :size], -1, 0), jnp.stack(list(sides), -1)[..., None]
        return lax.linalg.triangular_solve(upper, right, left_side=True, lower=False)[..., 0].T
    x: dict[int, Array] = {}
    for j in reversed(range(size)):
        x[j] = added([sides[j], *(-rows[j][i] * x[i] for i in x)]) / rows[j][j]
    return stacked(x[j] for j in range(size))
