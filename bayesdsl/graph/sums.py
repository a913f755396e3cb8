"""Sums over rows, rearranged so that as little as possible is done row by row.

`sum(a * x + b)` with scalar `a` and `b` becomes `a * sum(x) + n * b`. Sufficient statistics fall out of this for any
family: those of data fold to constants, and those of other sites are hoisted out of a step's inner loop.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from bayesdsl.graph import build
from bayesdsl.graph.algebra import as_float, divide, lifted, multiply, product_of, subtract, sum_of, where
from bayesdsl.graph.linear import squares_by_group, sum_of_squares
from bayesdsl.graph.mahalanobis import total_distance
from bayesdsl.graph.node import Node, constant
from bayesdsl.graph.tables import ROWS_A_GROUP
from bayesdsl.numerics.arrays import Array, HostArray, Shape, compact, positions
from bayesdsl.numerics.elementary import sum_of_log1p

_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}

_MANY_ROWS = 128
_HEAVIEST_ROW = 1e6  # `sum_of_log1p` errs by 1e-16 a row, however small its terms


def total(terms: Node, reading: Iterable[str] | None = None) -> Node:
    """The sum of all elements, less the additive parts that read none of the variables in `reading`."""
    everyone = constant(np.broadcast_to(np.int32(0), terms.shape))
    return build.reshape(by_group(terms, everyone, 1, reading), ())


def by_group(terms: Node, source_index: Node, count: int, reading: Iterable[str] | None = None) -> Node:
    """Like `total`, for each source index from 0 to `count - 1`. Elements with the index -1 are left out."""
    if source_index.op == "take" and (first := source_index.inputs[0]).is_constant and first.size < source_index.size:
        table, label = source_index.inputs
        shape = np.broadcast_shapes(terms.shape, label.shape)
        by_label = by_group(terms, build.broadcast(label, shape), table.size, reading)
        return by_group(by_label, build.flatten(table), count)
    shape = np.broadcast_shapes(terms.shape, source_index.shape)
    return _Summation(source_index, shape, count, reading).run(as_float(terms))


@dataclass(frozen=True)
class Split:
    """A comparison of a constant array with a scalar, such as `year < k`. It cuts the rows in two, in a known order."""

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


@dataclass(frozen=True)
class _Piece:
    """`outside[group] * weight * node` on the rows in `kept`."""

    node: Node
    weight: HostArray
    kept: HostArray
    outside: tuple[Node, ...] = ()


class _Summation:
    def __init__(self, source_index: Node, shape: Shape, count: int, reading: Iterable[str] | None) -> None:
        self.source_index, self.shape, self.count = build.broadcast(source_index, shape), shape, count
        self.reading = None if reading is None else frozenset(reading)
        self.is_total = count == 1 and source_index.is_constant

    def run(self, terms: Node) -> Node:
        kept = compact(self.source_index.value) >= 0 if self.source_index.is_constant else np.array(True)
        stack = [_Piece(terms, np.ones(()), kept)]
        sums: dict[tuple[Node, ...], list[Node]] = {}
        row_by_row: dict[tuple[Node, ...], list[Node]] = {}
        while stack:
            piece = stack.pop()
            piece = replace(piece, node=build.core(piece.node))
            if not piece.kept.any() or piece.node.equals(0) or not self._matters(piece.node, *piece.outside):
                continue
            if (smaller := self._split(piece)) is not None:
                stack += smaller
            elif (summed := self._shortcut(piece)) is not None:
                sums.setdefault(piece.outside, []).append(summed)
            else:
                rows = where(piece.kept, multiply(piece.weight, piece.node), 0.0)
                row_by_row.setdefault(piece.outside, []).append(rows)
        for outside, parts in row_by_row.items():
            sums.setdefault(outside, []).append(self._add_rows(sum_of(parts)))
        return build.broadcast(sum_of(self._scale(key, sum_of(parts)) for key, parts in sums.items()), (self.count,))

    def _matters(self, *nodes: Node) -> bool:
        return self.reading is None or any(not self.reading.isdisjoint(node.reads) for node in nodes)

    def _scale(self, outside: tuple[Node, ...], summed: Node) -> Node:
        scaled = multiply(product_of(outside), summed)
        if not outside or (summed.value.all() if summed.is_constant else self.is_total):
            return scaled
        return where(lifted(jnp.equal)(summed, 0.0), 0.0, scaled)  # an empty group adds 0, whatever its parameters

    def _split(self, piece: _Piece) -> list[_Piece] | None:
        node, inputs = piece.node, piece.node.inputs
        match node.op:
            case "add":
                return [replace(piece, node=source) for source in inputs]
            case "sub":
                return [replace(piece, node=inputs[0]), replace(piece, node=inputs[1], weight=-piece.weight)]
            case "neg":
                return [replace(piece, node=inputs[0], weight=-piece.weight)]
            case "select_n" if inputs[0].is_constant and any(case.equals(0) for case in inputs[1:]):
                chosen = compact(inputs[0].value)
                return [replace(piece, node=case, kept=piece.kept & (chosen == k)) for k, case in enumerate(inputs[1:])]
            case "log" if (factors := _positive_multiple(inputs[0])) is not None:
                return [replace(piece, node=lifted(jnp.log)(factor)) for factor in factors]
            case "exp" if (parts := self._exponential_factors(inputs[0], piece.kept)) is not None:
                return [_Piece(parts[1], piece.weight, piece.kept, (*piece.outside, parts[0]))]
        if node.is_constant:
            return None
        if (by_group := self._steady(node, piece.kept)) is not None:
            return [replace(piece, node=constant(1.0), outside=(*piece.outside, by_group))]
        if node.op not in ("mul", "div"):
            return None
        weight, outside, inside = piece.weight, piece.outside, []
        for factor in _factors(node):
            if factor.is_constant:
                weight = weight * compact(factor.value)
            elif (by_group := self._steady(factor, piece.kept)) is not None:
                outside = (*outside, by_group)
            else:
                inside.append(factor)
        if weight is piece.weight and outside is piece.outside:
            return None
        return [_Piece(product_of(inside), weight, piece.kept, outside)]

    def _exponential_factors(self, exponent: Node, kept: HostArray) -> tuple[Node, Node] | None:
        """`exp(a[group] + x)` as `exp(a)` by group and `exp(x)` by row, where only `a` is being updated."""
        if self.reading is None or exponent.op != "add":
            return None
        moving = [term for term in _terms(exponent) if self._matters(term)]
        fixed = [term for term in _terms(exponent) if not self._matters(term)]
        by_group = [self._steady(build.core(term), kept) for term in moving]
        if not moving or not fixed or None in by_group or (rest := sum_of(fixed)).size == 1:
            return None
        highest = lifted(lambda x: jnp.where(kept, x, -jnp.inf).max())(rest)  # so that neither factor overflows alone
        exp = lifted(jnp.exp)
        return exp(sum_of([*filter(None, by_group), highest])), exp(subtract(rest, highest))

    def _steady(self, node: Node, kept: HostArray) -> Node | None:
        """The node by group, if it is the same on all rows of a group."""
        if node.size == 1:
            return build.reshape(node, ())
        if not self.source_index.is_constant:
            is_table = node.op == "take" and node.inputs[1] is build.core(self.source_index)
            return build.flatten(node.inputs[0]) if is_table and node.inputs[0].size == self.count else None
        if self.is_total:
            return None
        origins = build.sources(node)
        source, origins = (node, positions(node.shape)) if origins is None else (node.inputs[0], origins)
        kept = np.broadcast_to(kept, self.shape)
        groups, origins = self.source_index.value[kept], np.broadcast_to(origins, self.shape)[kept]
        chosen = np.zeros(self.count, np.int32)
        chosen[groups] = origins
        return build.take(source, chosen) if np.array_equal(chosen[groups], origins) else None

    def _shortcut(self, piece: _Piece) -> Node | None:
        node, weights = piece.node, np.where(piece.kept, piece.weight, 0)
        if node.is_constant:
            return self._add_rows(constant(np.where(piece.kept, piece.weight * compact(node.value), 0)))
        if _is_square(node) and self.source_index.is_constant:
            return self._squares(node, weights, self.source_index.value, self.count)
        if not self.is_total:
            return None
        rows = constant(np.broadcast_to(weights, self.shape))
        if (squares := self._squares_with_a_scale_by_group(node, weights)) is not None:
            return squares
        if node.op == "mahalanobis":
            return self._distances(node, rows.value)
        is_light = not piece.outside and build.core(rows).size == 1 and abs(weights.flat[0]) <= _HEAVIEST_ROW
        if is_light and is_softplus_remainder(node) and node.size == rows.size >= _MANY_ROWS:
            return multiply(build.core(rows), lifted(sum_of_log1p)(node.inputs[0]))
        reading = None if self._matters(*piece.outside) else self.reading
        if node.op == "reduce_sum" and node.size == rows.size:
            aligned = build.reshape(rows, np.expand_dims(positions(node.shape), tuple(node.params["axes"])).shape)
            inner = where(aligned.value != 0, multiply(aligned, node.inputs[0]), 0.0)
            return total(inner, reading)
        for table in _factors(node):
            if table.op == "take" and table.inputs[0].size * ROWS_A_GROUP <= table.size:
                others = [factor for factor in _factors(node) if factor is not table]
                if self.reading is not None and self._matters(table.inputs[1], *others):
                    return None
                label = build.broadcast(table.inputs[1], self.shape)
                terms = where(piece.kept, multiply(rows, node), 0.0)
                return lifted(jnp.sum)(by_group(terms, label, table.inputs[0].size, reading))
        return None

    def _squares(self, square: Node, weights: HostArray, groups: HostArray, count: int) -> Node | None:
        sign, residual = -1.0 if (weights <= 0).all() else 1.0, build.broadcast(square.inputs[0], self.shape)
        weights = np.broadcast_to(sign * weights, self.shape)
        found = sum_of_squares(residual, weights) if count == 1 and self.is_total else None
        found = squares_by_group(residual, weights, groups, count) if count > 1 else found
        return None if found is None else multiply(sign, found)

    def _squares_with_a_scale_by_group(self, node: Node, weights: HostArray) -> Node | None:
        scale, square = sorted(factors, key=_is_square) if len(factors := _factors(node)) == 2 else (node, node)
        if not _is_square(square) or scale.is_constant:
            return None
        is_table = scale.op == "take" and scale.inputs[1].is_constant
        table, groups = (scale.inputs[0], scale.inputs[1].value) if is_table else (scale, positions(scale.shape))
        groups = np.broadcast_to(groups, self.shape)
        if (squares := self._squares(square, weights, groups, table.size)) is None:
            return None
        is_read = np.bincount(groups[np.broadcast_to(weights != 0, self.shape)], minlength=table.size) > 0
        return lifted(jnp.sum)(multiply(where(is_read, build.flatten(table), 0.0), squares))

    def _distances(self, node: Node, weights: HostArray) -> Node | None:
        value, loc, root = node.inputs
        if root.is_constant:  # then the whitened vectors may be linear in a few coefficients
            white = lifted(lambda root, x: jnp.einsum("...ij,...j->...i", root, x))(root, subtract(value, loc))
            white, sign = build.broadcast(white, (*self.shape, root.shape[-1])), -1.0 if (weights <= 0).all() else 1.0
            if (squares := sum_of_squares(white, np.broadcast_to(sign * weights[..., None], white.shape))) is not None:
                return multiply(sign, squares)
        return total_distance(node, weights, self.reading or frozenset())

    def _add_rows(self, rows: Node) -> Node:
        if self.is_total:
            summed = constant(rows.value.sum()) if rows.is_constant else lifted(jnp.sum)(rows)  # tracing is slow
            return multiply(np.prod(self.shape) / rows.size, summed)
        rows = build.broadcast(rows, self.shape)
        if rows.is_constant and self.count == 2 and (split := split_at_threshold(self.source_index)) is not None:
            return split.sums(rows.value)
        return build.sum_by_label(rows, self.source_index, self.count)


def _is_square(node: Node) -> bool:
    return node.op == "square" or (node.op == "integer_pow" and node.params["y"] == 2)


def _terms(node: Node) -> list[Node]:
    return [term for source in node.inputs for term in _terms(source)] if node.op == "add" else [node]


def _factors(node: Node) -> list[Node]:
    found, stack = [], [node]
    while stack:
        node = build.core(stack.pop())
        if node.op == "mul":
            stack += node.inputs
        elif node.op == "div" and not node.inputs[0].equals(1):
            stack += [node.inputs[0], divide(1.0, node.inputs[1])]
        else:
            found.append(node)
    return found


def is_softplus_remainder(node: Node) -> bool:
    """Whether it is `log1p(exp(-|x|))`, as the densities write it."""
    if node.op != "log1p" or node.inputs[0].op != "exp" or (folded := node.inputs[0].inputs[0]).op != "select_n":
        return False
    test, if_not, if_so = folded.inputs
    is_sign_test = test.op == "lt" and test.inputs[0] is if_so and test.inputs[1].equals(0)
    return is_sign_test and (if_not.op == "neg" and if_not.inputs[0] is if_so)


def _positive_multiple(node: Node) -> list[Node] | None:
    """The two factors of a positive constant array times a smaller node."""
    if node.op != "mul":
        return None
    fixed, other = sorted(node.inputs, key=lambda factor: not factor.is_constant)
    smaller = other.size < node.size or other.op == "take"
    return [fixed, other] if fixed.is_constant and smaller and (fixed.value > 0).all() else None
