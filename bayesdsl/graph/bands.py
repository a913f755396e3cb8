"""Elimination along a band, as in a Markov chain: the Kalman filter and smoother in information form.

It is two loops whatever the length, where rounds of elimination would each add to the compiled program.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import sparse
from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee

from bayesdsl.graph import build
from bayesdsl.graph.algebra import lifted
from bayesdsl.graph.matrix import Matrix
from bayesdsl.graph.node import Node, constant
from bayesdsl.numerics.arrays import Array, HostArray

_WIDEST_BAND = 7
_WIDEST_BORDER = 8
_SHORTEST_CHAIN = 24


@dataclass(frozen=True)
class Band:
    """An order of most unknowns in which each meets only the next `width`, and a few that may meet them all."""

    order: HostArray
    border: HostArray
    width: int

    @classmethod
    def of(cls, layout: sparse.csr_array) -> "Band | None":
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
