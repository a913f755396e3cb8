"""Products of a constant sparse matrix with a traced vector, laid out as XLA runs them fastest."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from bayesdsl.numerics.arrays import Array, HostArray

_DENSE_FILL = 0.3
_PADDING_ALLOWED = 2.5
_UNROLLED_WIDTH = 4


def gather(vector: Array, index: Array) -> Array:
    """`vector[index]` for indices known to be in range."""
    return jnp.asarray(vector).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def indicator(rows: HostArray, columns: HostArray, shape: tuple[int, int]) -> sparse.csr_array:
    """The matrix that counts each (row, column) pair."""
    return sparse.csr_array((np.ones(rows.size), (rows.ravel(), columns.ravel())), shape=shape)


def selection(index: HostArray, size: int) -> sparse.csr_array:
    """The matrix that maps a vector of this size to `vector[index]`, flattened."""
    return sparse.csr_array((np.ones(index.size), index.ravel(), np.arange(index.size + 1)), shape=(index.size, size))


def product_work(left: sparse.csr_array, right: sparse.csr_array) -> int:
    """The multiplications in `left @ right`, which also bounds its entries."""
    return int(np.diff(right.indptr)[left.indices].sum(dtype=np.int64))


def row_of_entries(matrix: sparse.csr_array) -> HostArray:
    return np.repeat(np.arange(matrix.shape[0], dtype=np.int32), np.diff(matrix.indptr))


def multiplier(matrix: sparse.csr_array, *, isolate: bool) -> Callable[[Array], Array]:
    """The function `vector -> matrix @ vector`.

    With `isolate`, an infinite element reaches only the rows that have an entry for it, as in exact arithmetic.
    """
    rows, columns = matrix.shape
    lengths = np.diff(matrix.indptr)
    if matrix.nnz == rows * columns or (not isolate and matrix.nnz >= _DENSE_FILL * rows * columns):
        dense = matrix.toarray()
        return lambda vector: jnp.matmul(dense, vector)
    if lengths.max() * rows <= _PADDING_ALLOWED * matrix.nnz + rows:
        return _padded(matrix, lengths)
    row_of_entry = row_of_entries(matrix)
    index, weights = matrix.indices.astype(np.int32), None if np.all(matrix.data == 1) else matrix.data

    def scatter(vector: Array) -> Array:
        entries = gather(vector, index) if weights is None else gather(vector, index) * weights
        return jax.ops.segment_sum(entries, row_of_entry, rows, indices_are_sorted=True, mode="promise_in_bounds")

    return scatter


def _padded(matrix: sparse.csr_array, lengths: HostArray) -> Callable[[Array], Array]:
    """Rows padded to one width, so that the product is a gather and a sum."""
    width = max(int(lengths.max()), 1)
    filled = np.arange(width) < lengths[:, None]
    index, weights = np.zeros(filled.shape, np.int32), np.zeros(filled.shape)
    index[filled], weights[filled] = matrix.indices, matrix.data

    def products(vector: Array, index: HostArray, weights: HostArray) -> Array:
        entries = gather(vector, index)
        if np.all(weights == 1):
            return entries
        return entries * weights if weights.all() else jnp.where(weights != 0, entries * weights, 0)

    if width > _UNROLLED_WIDTH:
        return lambda vector: products(vector, index, weights).sum(axis=1)
    slots = [(index[:, k].copy(), weights[:, k].copy()) for k in range(width)]
    return lambda vector: sum(products(vector, *slot) for slot in slots)
