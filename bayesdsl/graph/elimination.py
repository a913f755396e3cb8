"""A draw from a Gaussian with a sparse precision matrix, by Cholesky elimination written as array code (Rue, 2001).

Each round removes, all at once, unknowns that share no entry. That is a diagonal draw, batched small blocks or an
arrowhead, as the structure has it. What is left once it has filled in goes to a dense Cholesky factorisation.

A band, as in a Markov chain, gets the two loops of `band.py`, where rounds would each add to the compiled program.
"""

import functools
import itertools
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import sparse

from bayesdsl.graph import build
from bayesdsl.graph.algebra import divide, lifted, multiply, subtract, sum_of
from bayesdsl.graph.band import Band, smoothed
from bayesdsl.graph.blocks import Blocks
from bayesdsl.graph.jaxprs import apply
from bayesdsl.graph.matrix import Matrix, TooLargeError
from bayesdsl.graph.node import Node, constant
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.sparse import indicator

LARGEST_DENSE = 4000
_MOST_ROUNDS = 40
_MOST_SLOTS = 3
_NARROW = 7
_LEAST_PIVOT = 1e-13
_FILL_AN_ENTRY = 12
_NO_CALL_BELOW = 4  # a LAPACK call costs more than this many rounds


def gaussian_step(precision: Matrix, gradient: Node, noise: Node, largest_core: int) -> tuple[Node, Node]:
    """`precision⁻¹ gradient` plus a normal vector of that precision, made from standard normal `noise`.

    Also the log determinant, which is NaN where cancellation has left a pivot without digits. Raises `TooLargeError`
    if it takes a dense matrix of more than `largest_core` rows, or as much fill.
    """
    band = Band.of(precision.layout)
    if band is not None and (band.width <= _NARROW or not _is_mostly_leaves(precision.layout)):
        return _along_a_band(band, precision, gradient, noise)
    if (blocks := Blocks.of(precision.layout)) is not None and blocks.border.size <= largest_core:
        return _by_blocks(blocks, precision, gradient, noise)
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
        rounds.append(
            (np.argsort(np.r_[here, rest]), lifted(_alone)(variance, pull, build.take(noise, here)), coupling)
        )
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


def _along_a_band(band: Band, precision: Matrix, gradient: Node, noise: Node) -> tuple[Node, Node]:
    rows, size = band.filtered(precision, gradient), band.border.size
    pivots, entries, sides = apply(lambda rows: (rows[0], *jnp.split(rows[1:], [band.width])), rows)
    variance = divide(1.0, pivots)
    log_determinant = lifted(_sum_of_logs)(pivots, build.take(precision.diagonal_entries(), band.order))
    border, pull = constant(np.zeros(0)), lifted(lambda sides: sides[-1])(sides)
    if size:
        is_border = np.isin(np.arange(precision.shape[0]), band.border)
        taken = lifted(lambda sides, variance: jnp.inner(sides[:-1] * variance, sides))(sides, variance)
        corner = precision.part(is_border, is_border).dense()
        own = (build.take(each, band.border) for each in (gradient, noise))
        border, logs = apply(border_step, corner, *own, taken)
        log_determinant = sum_of([log_determinant, logs])
        pull = subtract(pull, lifted(lambda sides, x: x[0] * sides[0] if size == 1 else x @ sides[:-1])(sides, border))
    step = smoothed(multiply(entries, variance), lifted(_alone)(variance, pull, build.take(noise, band.order)))
    return build.take(build.join([step, border]), np.argsort(np.r_[band.order, band.border])), log_determinant


def _by_blocks(blocks: Blocks, precision: Matrix, gradient: Node, noise: Node) -> tuple[Node, Node]:
    rows, pivots, taken = blocks.factorised(precision, gradient)
    diagonal = build.take(precision.diagonal_entries(), blocks.places[blocks.places >= 0])
    border, log_determinant = constant(np.zeros(0)), lifted(_sum_of_logs)(pivots, diagonal)
    if blocks.border.size:
        is_border = np.isin(np.arange(precision.shape[0]), blocks.border)
        corner, pull = precision.part(is_border, is_border).dense(), build.take(gradient, blocks.border)
        border, logs = apply(border_step, corner, pull, build.take(noise, blocks.border), taken)
        log_determinant = sum_of([log_determinant, logs])
    return blocks.solved(rows, border, noise), log_determinant


def _alone(variance: Array, pull: Array, noise: Array) -> Array:
    return variance * pull + jnp.sqrt(variance) * noise


def border_step(corner: Array, gradient: Array, noise: Array, taken: Array | None = None) -> tuple[Array, Array]:
    """The step of a few unknowns, and their log determinant.

    `taken` is what removing the others takes from their precision and, in its last column, from their gradient.
    """
    left = (corner, gradient) if taken is None else (corner - taken[:, :-1], gradient - taken[:, -1])
    step, pivots = _dense_step(*left, noise)
    return step, _sum_of_logs(pivots, corner[np.diag_indices(len(corner))])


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
    if len(precision) == 1:
        return _alone(1 / precision[0], gradient, noise), precision[0]
    cholesky = lax.linalg.cholesky(precision, symmetrize_input=False)
    white = lax.linalg.triangular_solve(cholesky, gradient[:, None], left_side=True, lower=True) + noise[:, None]
    step = lax.linalg.triangular_solve(cholesky, white, left_side=True, lower=True, transpose_a=True)[:, 0]
    return step, cholesky[np.diag_indices(len(cholesky))] ** 2


def _is_mostly_leaves(layout: sparse.csr_array) -> bool:
    """As nested groups are. Rounds take them with no fill, though they may also fit in a wide band."""
    return (gone := _next_to_go(layout)) is not None and gone.mean() > 0.6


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
