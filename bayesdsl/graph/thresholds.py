"""Comparisons of a constant array with a scalar, such as `year < k`. They cut the rows in two, in a known order."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from bayesdsl.graph import build
from bayesdsl.graph.algebra import lifted
from bayesdsl.graph.node import Node, constant
from bayesdsl.numerics.arrays import Array, HostArray

_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}


@dataclass(frozen=True)
class Split:
    comparison: Node
    array: Node
    threshold: Node
    ties_are_below: bool
    is_true_below: bool

    def sums(self, values: HostArray) -> Node:
        """The sums of constant values where the comparison is false and where it is true, looked up in a table."""
        levels, level_of_row = np.unique(np.broadcast_to(self.array.value, values.shape), return_inverse=True)
        by_level = np.bincount(level_of_row.ravel(), values.ravel())
        below, above = np.r_[0, np.cumsum(by_level)], np.r_[np.cumsum(by_level[::-1])[::-1], 0]
        table = np.column_stack([above, below] if self.is_true_below else [below, above])

        def cells(threshold: Array) -> Array:
            threshold = threshold.reshape(())
            if threshold.dtype.kind == "i" and levels[-1] - levels[0] + 1 == levels.size:
                cut = jnp.clip(threshold - levels[0] + self.ties_are_below, 0, levels.size)
            else:
                cut = (levels <= threshold if self.ties_are_below else levels < threshold).sum()
            return 2 * cut.astype(np.int32) + np.arange(2, dtype=np.int32)

        return build.take(constant(table), lifted(cells)(self.threshold))


def split_at_threshold(node: Node) -> Split | None:
    """The split that a node is, as a truth value or as 0 and 1."""
    while node.op == "convert_element_type":
        node = node.inputs[0]
    if node.op not in _MIRRORED or node.size == 1:
        return None
    array, threshold = sorted(node.inputs, key=lambda source: not source.is_constant)
    if not array.is_constant or threshold.size > 1:
        return None
    op = node.op if array is node.inputs[0] else _MIRRORED[node.op]
    return Split(node, array, threshold, op in ("le", "gt"), op in ("lt", "le"))
