"""The least and greatest value that each element of a node can take."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from bayesdsl.graph.build import broadcast, make, take
from bayesdsl.graph.evaluate import rewrite
from bayesdsl.graph.node import Node, constant, ordered
from bayesdsl.graph.operations import LOG_GAMMA_ABOVE_ZERO
from bayesdsl.numerics.arrays import BELOW_ONE, TINY, HostArray, compact

Range = tuple[HostArray, HostArray]
"""Ends that broadcast to the node's shape. A lower end of TINY stands for "above zero"."""

_RISING = {
    "add", "max", "min", "clamp", "and", "or", "exp", "log", "log1p", "expm1", "sqrt", "logistic", "tanh", "erf",
    "floor", "ceil", "sign", "stop_gradient", "convert_element_type",
}  # fmt: skip
_RISING_IN_PLACE = {"reshape", "broadcast", "transpose", "join", "reduce_sum", "reduce_max", "reduce_min", "cumsum"}
_KEEP_POSITIVE = {"mul", "div", "pow", "integer_pow", "square", "rsqrt"}


class Bounds:
    """Safe bounds by interval arithmetic, given those of the variables."""

    def __init__(self, variables: Mapping[str, Range]) -> None:
        self._variables = variables
        self._found: dict[Node, Range] = {}

    def of(self, root: Node) -> Range:
        found = self._found
        for node in ordered([root], lambda node: node not in found):
            if node.is_constant:
                stored = compact(node.value)
                found[node] = (stored.astype(float, copy=False),) * 2
            elif node.operation is None:
                found[node] = self._variables.get(next(iter(node.reads)), _anything(node))
            else:
                low, high = _through(node, [found[source] for source in node.inputs]) or _anything(node)
                found[node] = _tidied(low, -np.inf), _tidied(high, np.inf)
        return found[root]

    def settled(self, roots: Sequence[Node]) -> list[Node]:
        """The roots, less every comparison and clamp whose outcome the bounds decide."""
        return rewrite(roots, self._settle)

    def _settle(self, node: Node) -> Node | None:
        if node.is_constant or not node.inputs:
            return None
        if node.dtype == np.bool_:
            low, high = self.of(node)
            return constant(np.broadcast_to(low > 0, node.shape)) if (low == high).all() else None
        if node.op == "lgamma" and (self.of(node.inputs[0])[0] >= 0).all():
            return make(LOG_GAMMA_ABOVE_ZERO, node.inputs, node.shape, node.dtype)
        if node.op == "take":  # a clamp deeper in an index stays, since it shows which part of the table is in reach
            index = node.inputs[1]
            while (unclamped := self._unclamped(index)) is not None:
                index = unclamped
            return None if index is node.inputs[1] else take(node.inputs[0], index)
        return self._unclamped(node) if node.dtype is not None and node.dtype.kind == "f" else None

    def _unclamped(self, node: Node) -> Node | None:
        for winner, loser in (node.inputs, node.inputs[::-1]) if node.op in ("max", "min") else ():
            above, below = (winner, loser) if node.op == "max" else (loser, winner)
            if (self.of(above)[0] >= self.of(below)[1]).all():
                return broadcast(winner, node.shape)
        return None


def bounds(root: Node, variables: Mapping[str, Range]) -> Range:
    return Bounds(variables).of(root)


def _tidied(end: HostArray, unknown: float) -> HostArray:
    end = np.where(np.isnan(end), unknown, end)
    return np.asarray(end.flat[0]) if end.size > 1 and (end == end.flat[0]).all() else end


def _anything(node: Node) -> Range:
    return (np.zeros(()), np.ones(())) if node.dtype == np.bool_ else (np.array(-np.inf), np.array(np.inf))


def _hull(*candidates: HostArray) -> Range:
    # NaN here is inf / inf, which the other corners cover.
    return functools.reduce(np.fmin, candidates), functools.reduce(np.fmax, candidates)


def _through(node: Node, ranges: list[Range]) -> Range | None:
    assert node.operation is not None
    if node.op == "take":
        (low, high), (source, index) = ranges[0], node.inputs
        if not index.is_constant or low.size == high.size == 1:
            return np.asarray(low.min()), np.asarray(high.max())
        low, high = (np.broadcast_to(end, source.shape).ravel()[index.value] for end in (low, high))
        return low, high
    if node.op == "sum_by_label" and (ranges[0][0] >= 0).all():
        return np.zeros(()), np.array(np.inf)
    if node.op == "matvec" and (node.params["matrix"].data > 0).all():
        return node.operation.host(np.broadcast_to(ranges[0][0], node.inputs[0].shape)), np.array(np.inf)
    if node.op in _RISING_IN_PLACE:
        spread = [
            [np.broadcast_to(end, source.shape) for end in ends]
            for source, ends in zip(node.inputs, ranges, strict=True)
        ]
        return node.operation.host(*(ends[0] for ends in spread)), node.operation.host(*(ends[1] for ends in spread))
    if node.op in ("reduce_and", "reduce_or") and (ranges[0][0] > 0).all():
        return np.ones(()), np.ones(())
    if not node.is_elementwise:
        return None
    found = _elementwise(node, ranges)
    if found is None:
        return None
    low, high = (np.asarray(end, float) for end in found)
    if node.op in ("exp", "logistic"):
        return np.maximum(low, TINY), np.minimum(high, BELOW_ONE) if node.op == "logistic" else high
    if node.op in _KEEP_POSITIVE:
        positive = (ranges[0][0] > 0) & (ranges[-1][0] > 0 if node.op in ("mul", "div") else True)
        low = np.where(positive, np.maximum(low, TINY), low)
    return low, high


def _elementwise(node: Node, ranges: list[Range]) -> Range | None:
    assert node.operation is not None
    function, (a, b), (c, d) = node.operation.host, ranges[0], ranges[-1]
    match node.op:
        case "convert_element_type":
            return None if node.dtype == np.bool_ else (a, b) if node.dtype.kind == "f" else (np.trunc(a), np.trunc(b))
        case "and" | "or":
            combine = np.minimum if node.op == "and" else np.maximum
            return (combine(a, c), combine(b, d)) if node.dtype == np.bool_ else None
        case "not" if node.dtype == np.bool_:
            return 1 - b, 1 - a
        case "neg":
            return -b, -a
        case "sub":
            return a - d, b - c
        case "mul":
            return _hull(*(np.where((x == 0) | (y == 0), 0, x * y) for x in (a, b) for y in (c, d)))
        case "div" if (c > 0).all() and node.dtype.kind == "f":
            return _hull(a / c, a / d, b / c, b / d)
        case "pow" if (a >= 0).all():
            return _hull(a**c, a**d, b**c, b**d)
        case "abs" | "square" | "integer_pow" | "rsqrt" if (a >= 0).all() or node.params.get("y", 0) >= 0:
            return _hull(function(a), function(b), function(np.clip(0.0, a, b)))
        case "lt" | "le":
            return function(b, c), function(a, d)
        case "gt" | "ge":
            return function(a, d), function(b, c)
        case "select_n" if len(ranges) == 3:
            either = _hull(*ranges[1], *ranges[2])
            low, high = (np.where(b == 0, ranges[1][k], np.where(a == 1, ranges[2][k], either[k])) for k in (0, 1))
            return low, high
    if node.op in _RISING:
        return function(*(low for low, _ in ranges)), function(*(high for _, high in ranges))
    return None
