"""Algebra on many small matrices, unrolled into elementwise code that runs along the batch."""

import functools
import operator
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from bayesdsl.numerics.arrays import Array, namespace

_LARGEST_UNROLLED = 8
_FEWEST_UNROLLED = 64  # a shorter batch takes a microsecond in any form, and the unrolled one is slower to compile


def _sum(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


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
    return _sum(jnp.square(_sum(cells[i * size + j] * deviation[j] for j in range(size))) for i in range(size))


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
        rest = _sum([row, *(-earlier[j] * earlier for earlier in done)])
        done.append(rest * lax.rsqrt(rest[j]))
    return done


def back_substituted(rows: Sequence[Array], sides: Sequence[Array]) -> Array:
    """The x with `L' x = sides`, as (row, batch), for the rows that `eliminated` gives."""
    size = len(rows)
    if size > _LARGEST_UNROLLED:
        upper, right = jnp.moveaxis(jnp.stack(rows)[:, :size], -1, 0), jnp.stack(list(sides), -1)[..., None]
        return lax.linalg.triangular_solve(upper, right, left_side=True, lower=False)[..., 0].T
    x: dict[int, Array] = {}
    for j in reversed(range(size)):
        x[j] = _sum([sides[j], *(-rows[j][i] * x[i] for i in x)]) / rows[j][j]
    return jnp.stack([x[j] for j in range(size)])
