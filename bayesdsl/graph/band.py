"""The Kalman filter and smoother in information form, for a precision matrix that is a band with a thin border.

Each is one loop whatever the length. Its body is a few operations on small arrays, which XLA compiles to one kernel. On
the host they are LAPACK's banded routines, so that planning compiles nothing.
"""

import functools
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee

from bayesdsl.graph import build
from bayesdsl.graph.matrix import Matrix
from bayesdsl.graph.node import Node, Operation, constant, digest_of
from bayesdsl.numerics.arrays import Array, HostArray

FILTER = "filter"
_WIDEST_BAND = 64
_WIDEST_BORDER = 32
_SHORTEST_BAND = 24
_SHORTEST_CHAIN = 10  # of several that lie end to end in one band
_FEWEST_WIDTHS = 4  # in the length of a band; a stubbier one is more likely a tree, which fills in less by rounds
_OUTSTANDING = 1.5  # the neighbours of an unknown of the border, over those of any in the band
_SMOOTHINGS = 30
_FEW_ROWS = 6
_WIDEST_BY_ROWS = 14
_WORK_A_ROW = 20  # of a loop, besides its arithmetic


@dataclass(frozen=True)
class Band:
    """An order of most unknowns in which each meets only the next `width`, and a few that may meet them all."""

    order: HostArray
    border: HostArray
    width: int

    @classmethod
    def of(cls, layout: sparse.csr_array) -> "Band | None":
        """The one with the least work, if there is any."""
        degrees = np.diff(layout.indptr)
        if degrees.size < _SHORTEST_BAND:
            return None
        most = np.sort(degrees)[::-1][: _WIDEST_BORDER + 1]
        limits = [limit for limit in np.r_[most[0], most[1:][most[:-1] > _OUTSTANDING * most[1:]]] if limit > 2]
        links = sparse.csr_array((np.ones(layout.nnz), layout.indices, layout.indptr), layout.shape)
        found = [cls._within(links, degrees <= limit) for limit in limits if limit <= 2 * _WIDEST_BAND + most.size]
        return min(filter(None, found), key=lambda band: band.width * (band.width + band.border.size), default=None)

    @classmethod
    def _within(cls, links: sparse.csr_array, is_inner: HostArray) -> "Band | None":
        inner = np.flatnonzero(is_inner)
        links = links[inner][:, inner]
        parts = connected_components(links, directed=False)[1]
        if (length := np.bincount(parts).max()) < _SHORTEST_CHAIN or inner.size < _SHORTEST_BAND:
            return None
        orders = [np.arange(inner.size), reverse_cuthill_mckee(links, symmetric_mode=True)]
        # A lag makes that order go in leaps. Drawing each unknown toward its neighbours brings back the order of time.
        place = np.argsort(orders[1]).astype(float)
        for _ in range(_SMOOTHINGS):
            place = links @ place / np.maximum(np.diff(links.indptr), 1)
        orders.append(np.lexsort((place, parts)))
        rows, columns = links.nonzero()
        widths = [int(np.abs(place[rows] - place[columns]).max()) for place in map(np.argsort, orders)]
        best = int(np.argmin(widths))
        is_narrow = widths[best] <= min(_WIDEST_BAND, length // _FEWEST_WIDTHS)
        return cls(inner[orders[best]], np.flatnonzero(~is_inner), widths[best]) if is_narrow else None

    def filtered(self, precision: Matrix, gradient: Node) -> Node:
        """A column for each unknown once the earlier ones are removed: its pivot, band, border entries and gradient."""
        size, width = self.order.size, self.width
        place = np.argsort(np.r_[self.order, self.border])
        rows, columns = place[precision.rows], place[precision.columns]
        kept = np.flatnonzero((rows < size) & (columns >= rows))
        slot = np.where(columns < size, columns - rows, 1 + width + columns - size)
        index = np.full((2 + width + self.border.size, size), precision.layout.nnz)
        index[slot[kept], rows[kept]] = kept
        index[-1] += 1 + self.order
        entries = build.join([precision.entries, constant(0.0), gradient])
        # Rows that are apart need no padding, but each adds to the program.
        parts = [build.take(entries, part) for part in np.split(index, len(index) if len(index) <= _FEW_ROWS else 1)]
        traced, on_host = functools.partial(_filter, width), functools.partial(_filter_on_host, width)
        work = min(width, _WIDEST_BY_ROWS) * index.size + _WORK_A_ROW * size
        operation = Operation(FILTER, digest_of(FILTER, width), traced, on_host, work=work)
        return build.make(operation, parts, index.shape, entries.dtype)


def smoothed(gains: Node, own: Node) -> Node:
    """The x with `x[i] = own[i] - gains[:, i] @ x[i + 1 :][:width]`."""
    operation = Operation(
        "smoother", b"smoother", _smoother, _smoother_on_host, work=gains.size + _WORK_A_ROW * own.size / 2
    )
    return build.make(operation, [gains, own], own.shape, own.dtype)


def _filter(width: int, *parts: Array) -> Array:
    if width == 1 and len(parts) > 1:
        return _filter_of_a_chain([part[0] for part in parts])
    if width > _WIDEST_BY_ROWS:
        return _filter_by_blocks(width, jnp.vstack(parts))

    def moved_up(owed: Array) -> Array:
        return jnp.pad(owed[1:], ((0, 1), (0, 0)))

    def remove(owed: Array, given: list[Array]) -> tuple[Array, Array]:
        """`owed` is what the earlier unknowns take from the next ones. Its columns go by the unknown, not the lag."""
        row = jnp.concatenate(given) - owed[0]
        taken = moved_up(owed) + (row[1 : width + 1] / row[0])[:, None] * row
        return jnp.concatenate([taken[:, 1 : width + 1], jnp.zeros((width, 1)), taken[:, width + 1 :]], axis=1), row

    return lax.scan(remove, jnp.zeros((width, sum(map(len, parts)))), [part.T for part in parts])[1].T


def _filter_of_a_chain(rows: list[Array]) -> Array:
    """The same for a width of 1, on scalars."""

    def remove(owed: list[Array], given: list[Array]) -> tuple[list[Array], list[Array]]:
        pivot, *sides = (each - debt for each, debt in zip(given[1:], owed, strict=True))
        return [given[0] * given[0] / pivot, *(given[0] / pivot * side for side in sides)], [pivot, *sides]

    pivots, *sides = lax.scan(remove, [jnp.zeros(())] * (len(rows) - 1), [rows[1], rows[0], *rows[2:]])[1]
    return jnp.concatenate([pivots, rows[1], *sides]).reshape(len(rows), -1)


def _filter_by_blocks(width: int, table: Array) -> Array:
    """The same for `width` unknowns at a time, by dense algebra. Rows of one length, read at another, are sheared."""
    size, count = table.shape[1], -(-table.shape[1] // width)
    spare = np.repeat(np.eye(1, len(table)), count * width - size, axis=0)
    band, sides = jnp.split(jnp.vstack([table.T, spare]).reshape(count, width, -1), [width + 1], axis=2)
    pairs = jnp.pad(band, ((0, 0), (0, 0), (0, width))).reshape(count, -1)[:, :-width].reshape(count, width, -1)

    def remove(owed: Array, given: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        root = lax.linalg.cholesky((given[0][:, :width] - owed[:, :width]).T, symmetrize_input=False)
        rest = jnp.hstack([given[0][:, width:], given[1] - owed[:, width:]])
        rest = lax.linalg.triangular_solve(root, rest, left_side=True, lower=True)
        return rest[:, :width].T @ rest, (jnp.hstack([root.T, rest[:, :width]]).ravel(), rest[:, width:])

    roots, sides = lax.scan(remove, jnp.zeros((width, len(table) - 1)), (pairs, sides))[1]
    band = jnp.pad(roots, ((0, 0), (0, width))).reshape(count, width, -1)[..., : width + 1]
    return (jnp.concatenate([band, sides], axis=2) * band[..., :1]).reshape(count * width, -1)[:size].T


def _filter_on_host(width: int, *parts: HostArray) -> HostArray:
    table = np.vstack(parts)
    root, has_failed = lapack.dpbtrf(table[: width + 1], lower=1)
    if has_failed:
        return np.full(table.shape, np.nan)
    return np.asarray(np.vstack([root, lapack.dtbtrs(root, table[width + 1 :].T, uplo="L")[0].T]) * root[0])


def _smoother(gains: Array, own: Array) -> Array:
    def restore(later: Array, given: tuple[Array, Array]) -> tuple[Array, Array]:
        value = given[0] - (given[1] * later).sum()
        return jnp.append(value, later[:-1]), value

    return lax.scan(restore, jnp.zeros(len(gains)), (own, gains.T), reverse=True)[1]


def _smoother_on_host(gains: HostArray, own: HostArray) -> HostArray:
    return np.asarray(lapack.dtbtrs(np.vstack([np.ones(own.size), gains]), own[:, None], uplo="L", trans="T")[0][:, 0])
