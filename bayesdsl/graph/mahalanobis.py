"""The squared Mahalanobis distances of many short vectors, and their sums from the moments of each label."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, lifted, multiply, subtract, where
from bayesdsl.graph.evaluate import rewrite
from bayesdsl.graph.jaxprs import apply
from bayesdsl.graph.matrix import MOST_ENTRIES
from bayesdsl.graph.node import Node, constant
from bayesdsl.graph.tables import rows_of, tabulated
from bayesdsl.numerics.arrays import Array, HostArray, positions
from bayesdsl.numerics.small_matrices import gram, squared

_FEW_LABELS = 16  # up to here, a product with their indicators is quicker than adding rows one by one
_WIDEST_RANGE = 1e4  # of the data, in spreads of their tightest part: raw moments then keep half their digits
_TIGHTEST_PART = 50


def with_distances(roots: Sequence[Node]) -> list[Node]:
    """The roots, with each sum of squares of `root @ (value - loc)`, as the densities write it, as one node."""
    return rewrite(roots, _distance)


def _distance(node: Node) -> Node | None:
    if not _sums_last_axis(node) or node.inputs[0].op != "square":
        return None
    white = node.inputs[0].inputs[0]
    while white.op == "reshape" and white.inputs[0].shape[-1:] == white.shape[-1:]:
        white = white.inputs[0]
    if not _sums_last_axis(white):
        return None
    product = build.core(white.inputs[0])
    if product.op != "mul" or white.size != node.inputs[0].size or product.size != white.inputs[0].size:
        return None
    root, deviation = product.inputs
    size = node.inputs[0].shape[-1]
    if root.shape[-2:] != (size, size) or deviation.shape[-2:] not in ((size,), (1, size)):
        return None
    ends = deviation.inputs if deviation.op == "sub" else (deviation, constant(np.zeros((), node.dtype)))
    value, loc = (build.reshape(end, end.shape[:-2] + end.shape[-1:]) for end in ends)
    return build.reshape(build.mahalanobis(value, loc, root), node.shape)


def _sums_last_axis(node: Node) -> bool:
    return node.op == "reduce_sum" and tuple(node.params["axes"]) == (len(node.shape),) and node.dtype.kind == "f"


class Pooled(NamedTuple):
    """Weighted vectors, as the few labels that decide their location and their matrices."""

    weight: Node
    """That of each label."""
    mean: Node
    scatter: Node
    """The weighted sums of squares and products about `mean`."""
    loc: Node
    matrices: list[Node]


def pooled(value: Node, loc: Node, matrices: Sequence[Node], weights: Node, *, apart: bool = True) -> Pooled | None:
    """None unless the matrices are few. The weights have the shape of the batch, and none is negative.

    With `apart`, the moments leave out a location that goes by label too, so that they stand still while it moves.
    """
    rows, size = weights.size, matrices[0].shape[-1]
    value, loc = (build.reshape(build.broadcast(each, (*weights.shape, size)), (rows, size)) for each in (value, loc))
    matrices = [build.broadcast(each, (*weights.shape, size, size)) for each in matrices]
    by_label = tabulated([loc, *matrices], rows) if apart else None
    if (found := by_label or tabulated(matrices, rows)) is None:
        return None
    label, tables = found
    count, weights = tables[0].shape[0], build.flatten(weights)
    if count > 1 and rows * size * size > MOST_ENTRIES:
        return None
    matrices = [build.reshape(each, (count, size, size)) for each in tables[-len(matrices) :]]
    value = value if by_label else subtract(value, loc)
    value = build.broadcast(where(lifted(lambda weights: weights[:, None] > 0)(weights), value, 0.0), (rows, size))
    groups = _Groups(label, count, weights)
    if by_label:
        return Pooled(*groups.moments(value), build.reshape(tables[0], (count, size)), matrices)
    origin = constant(np.zeros((count, size)))
    return Pooled(groups.counts(), origin, groups.squares(value), origin, matrices)


def total_distance(distances: Node, weights: HostArray, moving: frozenset[str]) -> Node | None:
    """The weighted sum of a `mahalanobis` node, with no work by row that reads the `moving` location or matrix."""
    (value, loc, root), largest = distances.inputs, weights.flat[np.abs(weights).argmax()]
    if not largest or (weights / largest < 0).any():
        return None
    found = pooled(value, loc, [root], constant(weights / largest), apart=moving.isdisjoint(value.reads))
    if found is None:
        return None
    (root,), scatter = found.matrices, found.scatter
    between = build.mahalanobis(found.mean, found.loc, root)
    if len(build.core(root).shape) == 2:
        within = lifted(lambda root, scatter: (squared(root) * scatter.sum(0)).sum())(build.core(root), scatter)
        return multiply(largest, add(within, lifted(jnp.sum)(multiply(found.weight, between))))
    within = lifted(lambda root, scatter: (squared(root) * scatter).sum((1, 2)))(root, scatter)
    by_label = lifted(lambda count, within, between: jnp.where(count > 0, within + count * between, 0).sum())
    return multiply(largest, by_label(found.weight, within, between))


class _Groups(NamedTuple):
    label: Node
    labels: int
    weights: Node

    def sums(self, columns: Node) -> Node:
        if self.labels <= _FEW_LABELS:
            is_member = lifted(lambda label: label == np.arange(self.labels, dtype=np.int32)[:, None])(self.label)
            members = build.broadcast(where(is_member, self.weights, 0.0), (self.labels, self.label.size))
            return lifted(jnp.matmul)(members, columns)
        shape = (self.labels, columns.shape[1])
        cells = lifted(lambda label: label[:, None] * shape[1] + np.arange(shape[1], dtype=np.int32))(self.label)
        weighted = multiply(build.reshape(self.weights, (self.weights.size, 1)), columns)
        return build.reshape(build.sum_by_label(weighted, cells, shape[0] * shape[1]), shape)

    def counts(self) -> Node:
        return build.sum_by_label(self.weights, self.label, self.labels)

    def squares(self, vectors: Node) -> Node:
        rows, size = vectors.shape
        if self.labels == 1:
            products = lifted(gram)(multiply(lifted(jnp.sqrt)(build.reshape(self.weights, (rows, 1))), vectors))
        else:
            products = self.sums(lifted(lambda x: (x[:, :, None] * x[:, None]).reshape(rows, -1))(vectors))
        return build.reshape(products, (self.labels, size, size))

    def moments(self, vectors: Node) -> tuple[Node, Node, Node]:
        if vectors.is_constant and not self.label.is_constant and _keeps_digits(vectors.value):
            return self._from_raw_moments(vectors.value)
        count = self.counts()
        mean = lifted(_mean)(count, self.sums(vectors))
        return count, mean, self.squares(subtract(vectors, rows_of(mean, self.label)))

    def _from_raw_moments(self, data: HostArray) -> tuple[Node, Node, Node]:
        """One product with the data's squares gives them all, where two passes over the rows take thrice as long."""
        centre, size = data.mean(axis=0), data.shape[1]
        first, second = np.triu_indices(size + 1)
        extended, column = np.c_[np.ones(len(data)), data - centre], positions((size + 1, size + 1))
        column[first, second] = column[second, first] = np.arange(first.size)
        sums = self.sums(constant(extended[:, first] * extended[:, second]))

        def centred(sums: Array, centre: Array) -> tuple[Array, Array, Array]:
            count, mean = sums[:, 0], _mean(sums[:, 0], sums[:, 1 : size + 1])
            products = mean[:, :, None] * mean[:, None]
            return count, centre + mean, sums[:, column[1:, 1:]] - count[:, None, None] * products

        found: tuple[Node, Node, Node] = apply(centred, sums, centre)
        return found


def _mean(count: Array, sums: Array) -> Array:
    return sums / jnp.where(count > 0, count, 1)[:, None]


def _keeps_digits(data: HostArray) -> bool:
    """Whether no part of the data is so tight, for its distance from the rest, that its raw moments would cancel."""
    for column in map(np.unique, data.T):
        step = max(len(column) // _TIGHTEST_PART, 1)
        if not np.ptp(column) <= _WIDEST_RANGE * (column[step:] - column[:-step]).min(initial=np.inf):
            return False
    return True
