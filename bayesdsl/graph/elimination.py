"""A draw from a Gaussian with a sparse precision matrix, by Cholesky elimination written as array code (Rue, 2001).

Each round removes, all at once, unknowns that share no entry. That is a diagonal draw, batched small blocks or an
arrowhead, as the structure has it. What is left once it has filled in goes to a dense Cholesky factorisation.

A band, as in a Markov chain, gets the Kalman filter and smoother in information form. That is two loops whatever the
length, where rounds of elimination would each add to the compiled program.
"""

import functools
import itertools
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import sparse
from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee

from bayesdsl.graph import build
from bayesdsl.graph.algebra import divide, lifted, multiply, subtract, sum_of
from bayesdsl.graph.jaxprs import apply
from bayesdsl.graph.matrix import Matrix, TooLargeError
from bayesdsl.graph.node import Node, constant
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.sparse import indicator

_WIDEST_BAND = 7
_WIDEST_BORDER = 8
_SHORTEST_CHAIN = 24

LARGEST_DENSE = 4000
_MOST_ROUNDS = 40
_MOST_SLOTS = 3
_LEAST_PIVOT = 1e-13
_FILL_AN_ENTRY = 12
_NO_CALL_BELOW = 4  # a LAPACK call costs more than this many rounds


def gaussian_step(precision: Matrix, gradient: Node, noise: Node, largest_core: int) -> tuple[Node, Node]:
    """`precision⁻¹ gradient` plus a normal vector of that precision, made from standard normal `noise`.

    Also the log determinant, which is NaN where cancellation has left a pivot without digits. Raises `TooLargeError`
    if it takes a dense matrix of more than `largest_core` rows, or as much fill.
    """
    if (band := _Band.of(precision.layout)) is not None:
        return _along_a_band(band, precision, gradient, noise)
    most_fill = max(largest_core**2, _FILL_AN_ENTRY * precision.layout.nnz)
    first_diagonal, log_pivots = precision.diagonal_entries(), []
    rounds: list[tuple[HostArray, Node, _OffDiagonal]] = []
    while precision.shape[0] and len(rounds) < _MOST_ROUNDS and (gone := _next_to_go(precision.layout)) is not None:
        here, rest = np.flatnonzero(gone), np.flatnonzero(~gone)
        pivots = build.take(precision.diagonal_entries(), here)
        variance = divide(1.0, pivots)
        log_pivots.append(lifted(_sum_of_logs)(pivots, build.take(first_diagonal, here)))
        links, pull = precision.part(gone, ~gone), build.take(gradient, here)
        degree = np.diff(links.layout.indptr).astype(np.int64)
        if (degree**2).sum() > most_fill:
            raise TooLargeError
        coupling = _Slots(links, variance) if 0 < degree.max() <= _MOST_SLOTS else _OffDiagonal(links, variance)
        own = lifted(lambda variance, pull, noise: variance * pull + jnp.sqrt(variance) * noise)
        rounds.append((np.argsort(np.r_[here, rest]), own(variance, pull, build.take(noise, here)), coupling))
        precision = precision.part(~gone, ~gone) + coupling.fill().scaled(constant(-1.0))
        gradient = subtract(build.take(gradient, rest), coupling.passed_on(multiply(variance, pull)))
        noise, first_diagonal = build.take(noise, rest), build.take(first_diagonal, rest)
    if precision.shape[0] > largest_core:
        raise TooLargeError
    step = gradient
    if precision.shape[0]:
        step, pivots = apply(_dense_step, precision.dense(), gradient, noise)
        log_pivots.append(lifted(_sum_of_logs)(pivots, first_diagonal))
    for order, independent, coupling in reversed(rounds):
        given_the_rest = subtract(independent, multiply(coupling.variance, coupling.pull_of(step)))
        step = build.take(build.join([given_the_rest, step]), order)
    return step, sum_of(log_pivots)


@dataclass(frozen=True)
class _Band:
    """An order of most unknowns in which each meets only the next `width`, and a few that may meet them all."""

    order: HostArray
    border: HostArray
    width: int

    @classmethod
    def of(cls, layout: sparse.csr_array) -> "_Band | None":
        is_border = np.diff(layout.indptr) > 2 * _WIDEST_BAND + _WIDEST_BORDER + 1
        inner = np.flatnonzero(~is_border)
        if is_border.sum() > _WIDEST_BORDER or inner.size < _SHORTEST_CHAIN:
            return None
        links = sparse.csr_array((np.ones(layout.nnz), layout.indices, layout.indptr), layout.shape)[inner][:, inner]
        if np.bincount(connected_components(links, directed=False)[1]).max() < _SHORTEST_CHAIN:
            return None
        rows, columns = links.nonzero()
        orders = np.arange(inner.size), reverse_cuthill_mckee(links, symmetric_mode=True)
        widths = [int(np.abs(place[rows] - place[columns]).max()) for place in map(np.argsort, orders)]
        best = int(np.argmin(widths))
        return (
            cls(inner[orders[best]], np.flatnonzero(is_border), widths[best]) if widths[best] <= _WIDEST_BAND else None
        )

    def filtered(self, precision: Matrix, gradient: Node) -> Node:
        """A row for each unknown once the earlier ones are removed: its pivot, band, border entries and gradient."""
        size, width = self.order.size, self.width
        place = np.argsort(np.r_[self.order, self.border])
        rows, columns = place[precision.rows], place[precision.columns]
        kept = np.flatnonzero((rows < size) & (columns >= rows))
        slot = np.where(columns < size, columns - rows, 1 + width + columns - size)
        index = np.full((size, 2 + width + self.border.size), precision.layout.nnz)
        index[rows[kept], slot[kept]] = kept
        index[:, -1] += 1 + self.order
        return lifted(self._forward)(build.take(build.join([precision.entries, constant(0.0), gradient]), index))

    def _forward(self, table: Array) -> Array:
        width, length = self.width, table.shape[1]

        def remove(owed: list[list[Array]], given: Array) -> tuple[list[list[Array]], Array]:
            row = [given[k] - owed[0][k] for k in range(length)]
            ahead = [*owed[1:], [0.0] * length]
            for j in range(1, width + 1):
                shifted = [*row[j : width + 1], *[0.0] * j, *row[width + 1 :]]
                ahead[j - 1] = [
                    debt + row[j] / row[0] * entry for debt, entry in zip(ahead[j - 1], shifted, strict=True)
                ]
            return ahead, jnp.stack(row)

        return lax.scan(remove, [[jnp.zeros(())] * length] * width, table)[1]

    def left_for_border(self, rows: Array) -> Array:
        """What removing the band takes from the border's precision and, in the last column, from its gradient."""
        sides = rows[:, self.width + 1 :]
        return (sides[:, :-1] / rows[:, :1]).T @ sides

    def smoothed(self, rows: Array, border: Array, noise: Array) -> Array:
        """The band's draw, given the border's."""
        width, pivots = self.width, rows[:, 0]
        own = (rows[:, -1] - rows[:, width + 1 : -1] @ border) / pivots + noise * lax.rsqrt(pivots)

        def restore(later: list[Array], given: tuple[Array, Array]) -> tuple[list[Array], Array]:
            value = given[0] - sum(given[1][j] * later[j] for j in range(width))
            return [value, *later[:-1]], value

        return lax.scan(
            restore, [jnp.zeros(())] * width, (own, rows[:, 1 : width + 1] / pivots[:, None]), reverse=True
        )[1]


def _along_a_band(band: _Band, precision: Matrix, gradient: Node, noise: Node) -> tuple[Node, Node]:
    rows, diagonal, size = band.filtered(precision, gradient), precision.diagonal_entries(), band.border.size
    log_determinant = lifted(lambda rows, diagonal: _sum_of_logs(rows[:, 0], diagonal))(
        rows, build.take(diagonal, band.order)
    )
    border = constant(np.zeros(0))
    if size:
        is_border = np.isin(np.arange(precision.shape[0]), band.border)
        corner = precision.part(is_border, is_border).dense()

        def solved(rows: Array, corner: Array, gradient: Array, noise: Array) -> tuple[Array, Array]:
            taken = band.left_for_border(rows)
            step, pivots = _dense_step(corner - taken[:, :-1], gradient - taken[:, -1], noise)
            return step, _sum_of_logs(pivots, corner[np.diag_indices(size)])

        border, logs = apply(solved, rows, corner, build.take(gradient, band.border), build.take(noise, band.border))
        log_determinant = sum_of([log_determinant, logs])
    step = lifted(band.smoothed)(rows, border, build.take(noise, band.order))
    return build.take(build.join([step, border]), np.argsort(np.r_[band.order, band.border])), log_determinant


def _sum_of_logs(pivots: Array, diagonal: Array) -> Array:
    return jnp.log(jnp.where(pivots > _LEAST_PIVOT * diagonal, pivots, jnp.nan)).sum()


@dataclass(frozen=True)
class _OffDiagonal:
    """The entries between the unknowns that a round removes (rows) and the rest."""

    links: Matrix
    variance: Node

    def fill(self) -> Matrix:
        return self.links.T @ (Matrix.diagonal(self.variance) @ self.links)

    def passed_on(self, means: Node) -> Node:
        return self.links.T.times(means)

    def pull_of(self, rest: Node) -> Node:
        return self.links.times(rest)


class _Slots(_OffDiagonal):
    """The same for rows of few entries, as one vector for each k-th entry. Their products then need no indexing."""

    @functools.cached_property
    def _slots(self) -> list[tuple[HostArray, HostArray, Node]]:
        """Which rows have a k-th entry, its column, and its value."""
        layout, degree = self.links.layout, np.diff(self.links.layout.indptr)
        entries = build.join([self.links.entries, constant(0.0)])
        places = [np.where(degree > k, layout.indptr[:-1] + k, layout.nnz) for k in range(degree.max())]
        return [(at < layout.nnz, np.r_[layout.indices, 0][at], build.take(entries, at)) for at in places]

    def fill(self) -> Matrix:
        size, parts = self.links.shape[1], []
        pairs = itertools.combinations_with_replacement(self._slots, 2)
        for (has_one, one, first), (has_other, other, second) in pairs:
            both = np.flatnonzero(has_one & has_other)
            products = build.take(multiply(multiply(self.variance, first), second), both)
            parts.append(Matrix.of(one[both], other[both], products, (size, size)))
            parts += [] if one is other else [parts[-1].T]
        return sum(parts[1:], parts[0])

    def _placing(self, has: HostArray, columns: HostArray) -> sparse.csr_array:
        return indicator(np.flatnonzero(has), columns[has], self.links.shape)

    def passed_on(self, means: Node) -> Node:
        return sum_of(build.matvec(self._placing(has, at).T, multiply(entry, means)) for has, at, entry in self._slots)

    def pull_of(self, rest: Node) -> Node:
        return sum_of(multiply(entry, build.matvec(self._placing(has, at), rest)) for has, at, entry in self._slots)


def _dense_step(precision: Array, gradient: Array, noise: Array) -> tuple[Array, Array]:
    cholesky = lax.linalg.cholesky(precision, symmetrize_input=False)
    white = lax.linalg.triangular_solve(cholesky, gradient[:, None], left_side=True, lower=True) + noise[:, None]
    step = lax.linalg.triangular_solve(cholesky, white, left_side=True, lower=True, transpose_a=True)[:, 0]
    return step, cholesky[np.diag_indices(len(cholesky))] ** 2


def _next_to_go(layout: sparse.csr_array) -> HostArray | None:
    """Unknowns with few neighbours, no two of them neighbours; None if a dense factorisation is now the cheaper."""
    size, degree = layout.shape[0], np.diff(layout.indptr)
    if size >= _NO_CALL_BELOW and layout.nnz * 2 > size * size:
        return None
    gone, blocked = np.zeros(size, bool), np.zeros(size, bool)
    most = 1.5 * np.median(degree) + 1
    for unknown in np.flatnonzero(degree <= most).tolist():  # in order, so that a round tends to be one whole site
        if not blocked[unknown]:
            gone[unknown] = True
            blocked[layout.indices[layout.indptr[unknown] : layout.indptr[unknown + 1]]] = True
    run = np.cumsum(~gone)
    longest = gone & (run == np.bincount(run[gone]).argmax())
    gone = longest if longest.sum() >= 0.75 * gone.sum() else gone  # stragglers can wait, and a run needs no indexing
    left = size - int(gone.sum())
    sparse_work = 8 * (layout.nnz + int((degree[gone].astype(np.int64) ** 2).sum()))
    dense_saving = (size**3 - left**3) / 12 + 6 * (size**2 - left**2)
    return gone if size < _NO_CALL_BELOW or sparse_work < dense_saving or not left else None
