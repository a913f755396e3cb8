"""A precision matrix that is many small blocks and a border, as for the correlated effects of groups."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from bayesdsl.graph import build
from bayesdsl.graph.evaluate import evaluate_on_host, work
from bayesdsl.graph.jaxprs import apply
from bayesdsl.graph.linear import fused, is_rearranging, linear_form
from bayesdsl.graph.matrix import Matrix
from bayesdsl.graph.node import Node, Operation, constant, digest_of, variable
from bayesdsl.graph.operations import output
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.small_matrices import back_substituted, cross_products, eliminated, weighted

_SMALLEST_BLOCK = 3  # smaller ones take so few rounds of elimination that those are as quick
LARGEST_BLOCK = 32
_FEWEST_BLOCKS = 8
_MOST_FILL = 4

Products = list[tuple[Node, Node]]
"""A sum of products that broadcast to (row, column, block)."""


@dataclass(frozen=True)
class Blocks:
    places: HostArray
    """The unknown at each (row, block), or -1 where a block is shorter than the rest."""
    border: HostArray

    @classmethod
    def of(cls, layout: sparse.csr_array) -> "Blocks | None":
        degree = np.diff(layout.indptr)
        is_border = degree > 2 * np.median(degree)
        inner = np.flatnonzero(~is_border)
        links = sparse.csr_array((np.ones(layout.nnz), layout.indices, layout.indptr), layout.shape)[inner][:, inner]
        count, block = connected_components(links, directed=False)
        size = int(np.bincount(block).max())
        is_full = count * size * (size + is_border.sum()) <= _MOST_FILL * layout.nnz
        if count < _FEWEST_BLOCKS or not _SMALLEST_BLOCK <= size <= LARGEST_BLOCK or not is_full:
            return None
        order, places = np.argsort(block, kind="stable"), np.full((size, count), -1)
        places[np.arange(inner.size) - np.searchsorted(block[order], block[order]), block[order]] = inner[order]
        return cls(places, np.flatnonzero(is_border))

    def entries(self, precision: Matrix, spare_columns: int) -> Products:
        """Each block, then its links with the border, then columns of zeros.

        What all blocks share, and what scales a whole block, is broadcast, since gathers would take longest.
        """
        (size, count), layout = self.places.shape, precision.layout
        width, held = size + self.border.size + spare_columns, self.places >= 0
        block, column = np.full(layout.shape[0], -1), np.zeros(layout.shape[0], int)
        column[self.places[held]], block[self.places[held]] = np.nonzero(held)
        column[self.border] = size + np.arange(self.border.size)
        kept = np.flatnonzero(block[precision.rows] >= 0)
        rows, shape = precision.rows[kept], (size, width, count)
        cells = np.ravel_multi_index((column[rows], column[precision.columns[kept]], block[rows]), shape)
        placing = sparse.csr_array((np.ones(kept.size), (cells, kept)), shape=(np.prod(shape), layout.nnz))
        form = linear_form(precision.entries, is_rearranging, may_fill=False)
        fixed = (placing @ form.offset).reshape(shape) + np.eye(size, width)[..., None] * ~held[:, None]
        products = [(constant(_least(fixed)), constant(1.0))] if fixed.any() else []
        for feature, matrix in zip(fused(list(form.matrices)), form.matrices.values(), strict=True):
            products += _broadcasts(sparse.csr_array(placing @ matrix), feature, shape)
        return products

    def gathered(self, vector: Node) -> Node:
        """As (row, block). The places that a short block leaves over hold any of its values."""
        return build.take(vector, np.maximum(self.places, 0))

    def factorised(self, precision: Matrix, gradient: Node) -> tuple[list[Node], Node, Node]:
        """The `eliminated` rows, the pivots, and what the blocks take from the border's precision and gradient."""
        size = len(self.places)
        is_last = np.arange(size + self.border.size + 1)[:, None] == size + self.border.size

        def forward(products: Sequence[tuple[Array, Array]], gradient: Array) -> tuple[list[Array], Array, Array]:
            rows = eliminated([jnp.where(is_last, gradient[j], row) for j, row in enumerate(rows_of(products, size))])
            pivots = jnp.stack([row[j] ** 2 for j, row in enumerate(rows)])
            return rows, pivots, cross_products([row[size:] for row in rows])[:-1]

        rows, pivots, taken = _sealed(forward, self.entries(precision, 1), self.gathered(gradient))
        return rows, build.take(pivots, np.flatnonzero(self.places >= 0)), taken

    def solved(self, rows: list[Node], border: Node, noise: Node) -> Node:
        """The draw of all the unknowns in their own order, given that of the border."""
        size, places, held = len(rows), np.r_[self.places.ravel(), self.border], self.places >= 0

        def backward(rows: list[Array], border: Array, noise: Array) -> Array:
            sides = [row[-1] + noise[j] - weighted(border, row[size:-1]) for j, row in enumerate(rows)]
            return back_substituted(rows, sides)

        own = np.flatnonzero(places >= 0)
        spare = np.delete(np.arange(noise.size), self.border)  # in any order, so it needs no gather
        step = _sealed(backward, rows, border, build.take(noise, spare[np.cumsum(held) - 1].reshape(held.shape)))
        return build.take(build.join([step, border]), own[np.argsort(places[own])])


def rows_of(products: Sequence[tuple[Array, Array]], size: int) -> list[Array]:
    """The rows of `Blocks.entries`, from the values of its nodes."""

    def row(array: Array, j: int) -> Array:
        return array if np.ndim(array) < 3 else array[min(j, len(array) - 1)]

    return [sum(row(weights, j) * row(values, j) for weights, values in products) for j in range(size)]


def _broadcasts(matrix: sparse.csr_array, feature: Node, shape: tuple[int, ...]) -> Products:
    """`matrix @ feature` in this shape."""
    lengths = np.diff(matrix.indptr)
    if not matrix.nnz:
        return []
    if lengths.max() == 1:
        index, weights = np.full(lengths.size, -1), np.zeros(lengths.size)
        index[lengths > 0], weights[lengths > 0] = matrix.indices, matrix.data
        index = index.reshape(shape)
        for axes in ((2,), (0, 1)):
            if ((index == (shared := index.max(axes, keepdims=True))) | (index < 0)).all():
                return [(constant(_least(weights.reshape(shape))), build.take(feature, np.maximum(shared, 0)))]
    return [(constant(1.0), build.reshape(build.broadcast(build.matvec(matrix, feature), (lengths.size,)), shape))]


def _least(table: HostArray) -> HostArray:
    return table[..., :1].copy() if (table == table[..., :1]).all() else table


def _sealed(function: Callable[..., Any], *arguments: Any) -> Any:
    """Like `apply`, as one operation. Rewrites would turn its slices and broadcasts into gathers."""
    inputs, structure = jax.tree.flatten(arguments)
    stand_ins = [variable(str(k), node.shape, node.dtype) for k, node in enumerate(inputs)]
    body, results = jax.tree.flatten(apply(function, *jax.tree.unflatten(structure, stand_ins)))
    operation = Operation(
        "blocks",
        digest_of("blocks", *(node.digest for node in body)),
        lambda *arrays: jax.tree.leaves(function(*jax.tree.unflatten(structure, map(jnp.asarray, arrays)))),
        lambda *arrays: evaluate_on_host(body, {str(k): array for k, array in enumerate(arrays)}),
        work=work(body) / 4,  # it all vectorises
    )
    together = build.make(operation, inputs, (), None)
    nodes = [build.make(output(k), [together], node.shape, node.dtype) for k, node in enumerate(body)]
    return jax.tree.unflatten(results, nodes)
