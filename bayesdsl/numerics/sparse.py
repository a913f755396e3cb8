"""Constant sparse matrices on the host."""

import numpy as np
from scipy import sparse

from bayesdsl.numerics.arrays import HostArray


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
