"""Constant sparse matrices: on the host, and in products with a traced vector, laid out as XLA runs them fastest.

A gather or a scatter costs about ten times as much an element as a slice. So full diagonals, long rows and well filled
blocks are peeled off as dense work, and only what is left is indexed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import sparse

from bayesdsl.numerics import lockstep
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.operands import Operand, Untraced, derived

Product = Callable[[Array], Array]
_Part = tuple[range, Product]
"""Some rows of the result, and the product that gives them."""
_DENSE_FILL = 0.12
_LARGEST_SPARSE_BLOCK = 2**20  # past the cache, zeros are no longer cheap
_SHORTEST_RUN = 12
_MOST_RUNS = 6
_PADDING_ALLOWED = 2.0
_UNROLLED_WIDTH = 4
_FEW_LABELS = 128  # up to here, a pass over the values for each is quicker than a sort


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


def gather(vector: Array, index: Array) -> Array:
    """`vector[index]` for indices known to be in range."""
    vector = jnp.asarray(vector)
    if lockstep.is_on() and isinstance(index, np.ndarray) and vector.dtype.kind == "f":
        return _gather_with_gathered_gradient(vector, index)
    return _gather(vector, index)


def _gather(vector: Array, index: Array) -> Array:
    return vector.at[jnp.asarray(index)].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _gather_with_gathered_gradient(vector: Array, index: HostArray) -> Array:
    """JAX's own gradient of a gather is a scatter."""
    places, size = index.ravel(), len(vector)

    def pulled_back(_: None, slope: Array) -> tuple[Array]:
        order = np.argsort(places, kind="stable")
        return (_summed_by_row(slope.ravel(), order, np.bincount(places, minlength=size)),)

    gathered = jax.custom_vjp(lambda vector: _gather(vector, index))
    gathered.defvjp(lambda vector: (_gather(vector, index), None), pulled_back)
    return gathered(vector)


def _summed_by_row(vector: Array, index: HostArray, lengths: HostArray) -> Array:
    """The sums of `vector[index]` in consecutive runs of these lengths, with no scatter.

    Where the lengths differ much, long runs are cut into pieces, whose sums are summed in the same way.
    """
    is_even = lengths.max() * len(lengths) <= _PADDING_ALLOWED * index.size + len(lengths)
    width = max(int(lengths.max()) if is_even else index.size // len(lengths), 2)
    pieces = np.maximum(-(-lengths // width), 1)
    row = np.repeat(np.arange(len(lengths)), pieces)
    before = np.arange(len(row)) - (np.cumsum(pieces) - pieces)[row]
    filled = np.arange(width) < (lengths[row] - width * before)[:, None]
    table = np.zeros(filled.shape, np.int32)
    table[filled] = index
    sums = jnp.where(filled, gather(vector, table), 0).sum(axis=1)
    return sums if pieces.max() == 1 else _summed_by_row(sums, np.arange(len(row)), pieces)


def repeatable_sums(values: Array, labels: Array, count: int) -> Array:
    """The sum of the values that carry each label from 0 to `count - 1`, in an order that no scatter leaves open."""
    values, labels, wanted = jnp.ravel(values), jnp.ravel(labels), np.arange(count, dtype=np.int32)
    if count <= _FEW_LABELS or not values.size:
        return jnp.where(labels == wanted[:, None], values, 0).sum(axis=1)
    labels, sums = lax.sort((labels, values), is_stable=True, num_keys=1)
    for reach in (2**power for power in range((values.size - 1).bit_length())):  # running sums within each label
        sums += jnp.pad(jnp.where(labels[reach:] == labels[:-reach], sums[:-reach], 0), (reach, 0))
    last = jnp.maximum(jnp.searchsorted(labels, wanted, side="right") - 1, 0)
    return jnp.where(_gather(labels, last) == wanted, _gather(sums, last), 0)


@dataclass(frozen=True)
class _Entries:
    rows: HostArray
    columns: HostArray
    weights: HostArray
    shape: tuple[int, int]

    def __getitem__(self, kept: HostArray) -> "_Entries":
        return _Entries(self.rows[kept], self.columns[kept], self.weights[kept], self.shape)

    @property
    def box(self) -> tuple[int, int]:
        return int(np.ptp(self.rows)) + 1, int(np.ptp(self.columns)) + 1

    @property
    def stretch(self) -> range:
        """The rows to compute: all of them unless that is wasteful, since padding slows all that is fused with it."""
        first, count = int(self.rows.min()), self.box[0]
        return range(self.shape[0]) if 3 * count >= 2 * self.shape[0] else range(first, first + count)

    def is_dense(self, isolate: bool) -> bool:
        area = self.box[0] * self.box[1]
        fill = 1 if isolate and self.box[0] > 1 else _DENSE_FILL if area <= _LARGEST_SPARSE_BLOCK else 0.5
        return self.rows.size >= fill * area or (area <= 64 and not isolate)


@dataclass(frozen=True)
class _Matrix(Untraced):
    entries: sparse.csr_array


class Multiplier:
    """The function `source -> matrix @ source.flat`.

    With `isolate`, an infinite element reaches only the rows that have an entry for it, as in exact arithmetic.
    """

    def __init__(self, matrix: sparse.csr_array, *, isolate: bool) -> None:
        self._matrix, self._length, self._isolate = _Matrix(matrix), matrix.shape[0], isolate

    @derived
    def _layout(self) -> list[_Part]:
        entries = self._matrix.entries.tocoo()
        entries.sum_duplicates()
        return list(_parts(_Entries(entries.row, entries.col, entries.data, entries.shape), self._isolate))

    def __call__(self, source: Array) -> Array:
        vector = jnp.ravel(source)
        return sum(jnp.pad(part(vector), (rows.start, self._length - rows.stop)) for rows, part in self._layout)


def _parts(entries: _Entries, isolate: bool) -> Iterator[_Part]:
    lines: list[Callable[[_Entries], HostArray]] = [lambda e: e.rows, lambda e: e.columns, lambda e: e.columns - e.rows]
    for line in lines:
        if entries.rows.size and not entries.is_dense(isolate):
            numbers, counts = np.unique(line(entries), return_counts=True)
            # A few lines that stand out. Where many are as long, they are a block or have no pattern.
            longest = counts >= max(_SHORTEST_RUN, counts.max() / 3)
            for number in numbers[longest] if longest.sum() <= _MOST_RUNS else ():
                run = entries[line(entries) == number]
                if run.rows.size >= 2 * _DENSE_FILL * max(run.box):
                    yield _diagonal(run) if min(run.box) > 1 else _block(run, isolate)
                    entries = entries[line(entries) != number]
    if not entries.rows.size:
        return
    triangles = [
        entries[side] for side in (entries.rows <= entries.columns, entries.rows > entries.columns) if side.any()
    ]
    for blocks in (triangles, [entries]):
        if all(block.is_dense(isolate) for block in blocks) and sum(map(_area, blocks)) <= _area(entries):
            yield from (_block(block, isolate) for block in blocks)
            return
    yield _indexed(entries)


def _area(entries: _Entries) -> int:
    return entries.box[0] * entries.box[1]


def _weighting(weights: HostArray) -> Product:
    if np.all(weights == 1):
        return lambda values: values
    factors = Operand(weights)
    if weights.all():
        return lambda values: values * factors()
    is_entry = Operand(weights != 0)
    return lambda values: jnp.where(is_entry(), values * factors(), 0)


def _gathering(index: HostArray, weights: HostArray) -> Product:
    places, weighted = Operand(np.ascontiguousarray(index)), _weighting(np.ascontiguousarray(weights))
    return lambda vector: weighted(gather(vector, places()))


def _diagonal(run: _Entries) -> _Part:
    offset = int(run.columns[0] - run.rows[0])
    rows = range(max(0, -offset), min(run.shape[0], run.shape[1] - offset))
    weights = np.zeros(len(rows))
    weights[run.rows - rows.start] = run.weights
    weighted = _weighting(weights)
    return rows, lambda vector: weighted(vector[rows.start + offset : rows.stop + offset])


def _block(entries: _Entries, isolate: bool) -> _Part:
    first, width = int(entries.columns.min()), entries.box[1]
    rows = range(entries.shape[0]) if width == 1 else entries.stretch
    dense = np.zeros(shape := (len(rows), width))
    dense[entries.rows - rows.start, entries.columns - first] = entries.weights
    if width == 1:
        weighted = _weighting(dense.ravel())
        return rows, lambda vector: weighted(jnp.broadcast_to(vector[first], len(rows)))
    if isolate and not dense.all():
        weighted = _weighting(dense)
        return rows, lambda vector: weighted(jnp.broadcast_to(vector[first : first + width], shape)).sum(1)
    block = Operand(dense)
    return rows, lambda vector: jnp.matmul(block(), vector[first : first + width])


def _indexed(entries: _Entries) -> _Part:
    """Rows padded to one width, as a gather and a sum; or a scatter, if their lengths differ too much."""
    rows = entries.stretch
    row_of_entry, columns = (entries.rows - rows.start).astype(np.int32), entries.columns.astype(np.int32)
    lengths = np.bincount(row_of_entry, minlength=len(rows))
    if lengths.max() * len(rows) > _PADDING_ALLOWED * columns.size + len(rows):
        terms, labels = _gathering(columns, entries.weights), Operand(row_of_entry)

        def ragged(vector: Array) -> Array:
            if lockstep.is_on():
                lengths = np.bincount(labels(), minlength=len(rows))
                return _summed_by_row(terms(vector), np.arange(lengths.sum()), lengths)
            return jax.ops.segment_sum(
                terms(vector), labels(), len(rows), indices_are_sorted=True, mode="promise_in_bounds"
            )

        return rows, ragged
    filled = np.arange(lengths.max()) < lengths[:, None]
    index, weights, shape = np.zeros(filled.shape, np.int32), np.zeros(filled.shape), filled.shape
    index[filled], weights[filled] = columns, entries.weights
    if shape[1] <= _UNROLLED_WIDTH:
        slots = list(map(_gathering, index.T, weights.T))
        return rows, lambda vector: sum(slot(vector) for slot in slots)
    if filled.all() and (np.diff(columns) == 1).all():
        run, weighted = slice(int(columns[0]), int(columns[-1]) + 1), _weighting(weights)
        return rows, lambda vector: weighted(vector[run].reshape(shape)) @ np.ones(shape[1])
    terms = _gathering(index, weights)
    return rows, lambda vector: terms(vector).sum(axis=1)
