"""Sparse matrices whose entries may be nodes. Where their entries lie is worked out once, on the host."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from scipy import sparse

from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, lifted, multiply
from bayesdsl.graph.node import Node, constant
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.sparse import indicator, product_work, row_of_entries, selection

MOST_ENTRIES = 40_000_000
_DENSE_SPEEDUP = 12  # of a multiplication in a dense product over one that is gathered


class TooLargeError(Exception):
    """An analysis would need more entries than `MOST_ENTRIES`."""


@dataclass(frozen=True, eq=False)
class Matrix:
    layout: sparse.csr_array
    """Where the entries are. For a constant matrix it holds them too."""
    varying: Node | None = None
    """The entries, in the layout's order, unless they are constant."""

    @classmethod
    def of(cls, rows: HostArray, columns: HostArray, entries: Node, shape: tuple[int, int]) -> "Matrix":
        """From entries in any order; those at one place add up."""
        if entries.is_constant:
            return cls._constant(
                sparse.csr_array((entries.value.ravel(), (rows.ravel(), columns.ravel())), shape=shape)
            )
        layout, place = _merged(rows, columns, shape)
        return cls(layout, build.matvec(indicator(place, np.arange(place.size), (layout.nnz, place.size)), entries))

    @classmethod
    def diagonal(cls, entries: Node) -> "Matrix":
        index = np.arange(entries.size)
        return cls.of(index, index, entries, (entries.size, entries.size))

    @classmethod
    def _constant(cls, matrix: sparse.sparray) -> "Matrix":
        matrix = sparse.csr_array(matrix, dtype=np.float64)
        if not matrix.data.all():
            matrix = matrix.copy()
            matrix.eliminate_zeros()
        return cls(matrix)

    @functools.cached_property
    def _is_constant_diagonal(self) -> bool:
        layout, size = self.layout, self.shape[0]
        is_full = self.varying is None and layout.nnz == size == self.shape[1]
        return (
            is_full
            and np.array_equal(layout.indices, np.arange(size))
            and np.array_equal(layout.indptr[1:], layout.indices + 1)
        )

    @classmethod
    def stacked(cls, parts: Sequence["Matrix"]) -> "Matrix":
        """One under another."""
        layout = sparse.vstack([part.layout for part in parts], format="csr")
        return cls(
            layout, None if all(part.varying is None for part in parts) else build.join([p.entries for p in parts])
        )

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.shape[0], self.layout.shape[1]

    @functools.cached_property
    def entries(self) -> Node:
        return constant(self.layout.data.copy()) if self.varying is None else self.varying

    @functools.cached_property
    def rows(self) -> HostArray:
        return row_of_entries(self.layout)

    @property
    def columns(self) -> HostArray:
        return np.asarray(self.layout.indices)

    @property
    def T(self) -> "Matrix":
        if self.varying is None:
            return Matrix(sparse.csr_array(self.layout.T))
        return Matrix.of(self.columns, self.rows, self.varying, self.shape[::-1])

    def part(self, rows: HostArray, columns: HostArray) -> "Matrix":
        """The rows and columns where these masks are true."""
        kept = np.flatnonzero(rows[self.rows] & columns[self.columns])
        new_row, new_column = np.cumsum(rows) - 1, np.cumsum(columns) - 1
        shape = int(rows.sum()), int(columns.sum())
        return Matrix.of(
            new_row[self.rows[kept]], new_column[self.columns[kept]], build.take(self.entries, kept), shape
        )

    def scaled(self, factor: Node) -> "Matrix":
        """Times a scalar."""
        if factor.is_constant and self.varying is None:
            return Matrix._constant(self.layout * factor.value.item())
        return Matrix(self.layout, multiply(self.entries, build.reshape(factor, ()))) if self.layout.nnz else self

    def dense(self) -> Node:
        if self.shape[0] * self.shape[1] > MOST_ENTRIES:
            raise TooLargeError
        index = np.full(self.shape, self.layout.nnz)
        index[self.rows, self.columns] = np.arange(self.layout.nnz)
        return build.take(build.join([self.entries, constant(0.0)]), index)

    def diagonal_entries(self) -> Node:
        on = np.flatnonzero(self.rows == self.columns)
        return build.matvec(indicator(self.rows[on], on, (self.shape[0], self.layout.nnz)), self.entries)

    def times(self, vector: Node) -> Node:
        if self.varying is None:
            return build.matvec(self.layout, vector)
        if self.layout.nnz * 3 > self.shape[0] * self.shape[1] > 64:
            return lifted(jnp.matmul)(self.dense(), build.flatten(vector))
        summing = indicator(self.rows, np.arange(self.layout.nnz), (self.shape[0], self.layout.nnz))
        return build.matvec(summing, multiply(self.varying, build.take(vector, self.columns)))

    def __add__(self, other: "Matrix") -> "Matrix":
        if self.varying is None and other.varying is None:
            return Matrix._constant(self.layout + other.layout)
        layout, place = _merged(np.r_[self.rows, other.rows], np.r_[self.columns, other.columns], self.shape)
        spread = [
            build.matvec(indicator(at, np.arange(at.size), (layout.nnz, at.size)), part.entries)
            for part, at in zip((self, other), np.split(place, [self.layout.nnz]), strict=True)
        ]
        return Matrix(layout, add(*spread))

    def __matmul__(self, other: "Matrix") -> "Matrix":
        if other._is_constant_diagonal and (other.layout.data == 1).all():
            return self
        if self._is_constant_diagonal and other.varying is None:  # shares the layout, which may be as large as the data
            entries = np.repeat(self.layout.data, np.diff(other.layout.indptr))
            entries *= other.layout.data
            return Matrix(sparse.csr_array((entries, other.layout.indices, other.layout.indptr), shape=other.shape))
        multiplications, shape = product_work(self.layout, other.layout), (self.shape[0], other.shape[1])
        is_dense = multiplications * _DENSE_SPEEDUP > max(shape[0] * self.shape[1] * shape[1], 2000)
        if min(multiplications, shape[0] * shape[1]) > MOST_ENTRIES:
            raise TooLargeError
        if not multiplications:
            return Matrix(sparse.csr_array(shape))
        if self.varying is None and other.varying is None:
            return Matrix._constant(
                self.layout.toarray() @ other.layout.toarray() if is_dense else self.layout @ other.layout
            )
        if is_dense and min(self.shape[1], *shape) > 1:
            rows, columns = np.indices(shape)
            return Matrix.of(rows, columns, lifted(jnp.matmul)(self.dense(), other.dense()), shape)
        if multiplications > MOST_ENTRIES:
            raise TooLargeError
        lengths = np.diff(other.layout.indptr)[self.columns]
        left = np.repeat(np.arange(self.layout.nnz), lengths)
        right = np.arange(left.size) + np.repeat(
            other.layout.indptr[self.columns] - (np.cumsum(lengths) - lengths), lengths
        )
        layout, place = _merged(self.rows[left], other.columns[right], shape)
        if self.varying is not None and other.varying is not None:
            products = multiply(build.take(self.varying, left), build.take(other.varying, right))
            return Matrix(layout, build.matvec(sparse.csr_array(selection(place, layout.nnz).T), products))
        fixed, at_fixed, moving, at_moving = (
            (self, left, other, right) if self.varying is None else (other, right, self, left)
        )
        weights = sparse.csr_array(
            (fixed.layout.data[at_fixed], (place, at_moving)), shape=(layout.nnz, moving.layout.nnz)
        )
        return Matrix(layout, build.matvec(weights, moving.entries))


def _merged(rows: HostArray, columns: HostArray, shape: tuple[int, int]) -> tuple[sparse.csr_array, HostArray]:
    """The layout that holds these places, and the entry of it that each one is."""
    keys, place = np.unique(rows.ravel().astype(np.int64) * shape[1] + columns.ravel(), return_inverse=True)
    return indicator(keys // shape[1], keys % shape[1], shape), place
