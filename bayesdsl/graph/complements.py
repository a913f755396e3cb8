"""1 - p without the subtraction, for a probability that is built from others. Near 1, p itself has lost the digits."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from bayesdsl.graph import build
from bayesdsl.graph.jaxprs import apply
from bayesdsl.graph.node import Node, constant
from bayesdsl.graph.probabilities import MOVES, linked, softmax_of
from bayesdsl.numerics.arrays import Array, HostArray, positions

_DEEPEST = 10
_MIRRORED = {"lt": jnp.greater, "le": jnp.greater_equal}
_PRODUCTS_AND_SUMS = ("add", "mul", "div", "pow", "integer_pow", "square", "reduce_sum", "reduce_prod", "cumprod")


class Complements:
    """Rewrites the logs of such probabilities, and their comparisons with 0 and 1."""

    def __init__(self) -> None:
        self._found: dict[tuple[Callable[[Node], Node | None], Node], Node | None] = {}
        self._depth = 0

    def exact(self, node: Node) -> Node | None:
        if node.op == "log1p" and node.inputs[0].op == "neg":
            p = node.inputs[0].inputs[0]
            if (rest := self._complement(p)) is not None:
                return _apply(_log_of_rest, self._value(p), rest)
            return None if self._value(p) is p else _apply(lambda x: jnp.log1p(-x), self._value(p))
        if node.op == "log" or (node.op in ("gt", "ge") and node.inputs[1].equals(0)):
            p = self._value(node.inputs[0])
            return None if p is node.inputs[0] else build.remake(node, [p, *node.inputs[1:]])
        if node.op in _MIRRORED and node.inputs[1].equals(1) and (rest := self._complement(node.inputs[0])):
            return _apply(_MIRRORED[node.op], rest, 0.0)
        return None

    def _once(self, rule: Callable[[Node], Node | None], node: Node) -> Node | None:
        if node.is_constant or node.dtype is None or node.dtype.kind != "f" or self._depth >= _DEEPEST:
            return None
        if (rule, node) not in self._found:
            self._depth += 1
            found = rule(node)
            self._depth -= 1
            self._found[rule, node] = found and build.broadcast(found, node.shape)
        return self._found[rule, node]

    def _value(self, node: Node) -> Node:
        """The same value, with no difference of numbers near 1 in it."""
        return self._once(self._new_value, node) or node

    def _complement(self, node: Node) -> Node | None:
        """None where the plain difference is as good."""
        return self._once(self._new_complement, node)

    def _one_minus(self, node: Node) -> Node:
        return self._complement(node) or _apply(lambda x: 1 - x, node)

    def _new_value(self, node: Node) -> Node | None:
        if node.op not in MOVES and (found := linked(node)) is not None and (value := found.exactly()) is not None:
            return value
        if node.op == "sub":
            return self._difference(*node.inputs)
        if node.op in (*MOVES, "join", "select_n", *_PRODUCTS_AND_SUMS):
            inputs = tuple(map(self._value, node.inputs))
            return None if inputs == node.inputs else build.remake(node, inputs)
        return None

    def _difference(self, a: Node, b: Node) -> Node | None:
        if a.equals(1):
            return self._complement(b)
        if a.op == "sub" and a.inputs[0].equals(1) and (rest := self._complement(_apply(jnp.add, a.inputs[1], b))):
            return rest
        if "exp" in (a.op, b.op) or not (rest_of_a := self._complement(a)) or not (rest_of_b := self._complement(b)):
            return None
        return _apply(
            lambda a, b, x, y: jnp.where(b > 0.5, y - x, a - b), *map(self._value, (a, b)), rest_of_a, rest_of_b
        )

    def _new_complement(self, node: Node) -> Node | None:
        inputs = node.inputs
        if node.op in (*MOVES, "join", "select_n"):
            chosen = {"take": inputs[:1], "select_n": inputs[1:]}.get(node.op, inputs)
            if not any(map(self._complement, chosen)):
                return None
            return build.remake(node, [self._one_minus(each) if each in chosen else each for each in inputs])
        if (found := linked(node, for_complement=True)) is not None and (rest := found.then(-1, 1).exactly()):
            return rest
        match node.op:
            case "sub" if inputs[0].equals(1):
                return self._value(inputs[1])
            case "sub" if inputs[0].op == "sub" and inputs[0].inputs[0].equals(1):
                return self._value(_apply(jnp.add, inputs[0].inputs[1], inputs[1]))
            case "sub" if (inputs[0].op, inputs[1].op) == ("add", "mul") and {*inputs[0].inputs} == {*inputs[1].inputs}:
                return _apply(jnp.multiply, *map(self._one_minus, inputs[1].inputs))  # a + b - a * b
            case "mul" if any(map(self._complement, inputs)) and all(map(self._may_be_one, inputs)):
                return _apply(_rest_of_product, *map(self._value, inputs), *map(self._one_minus, inputs))
            case "div" if inputs[1].op == "add" and inputs[0] in inputs[1].inputs:
                other = inputs[1].inputs[inputs[1].inputs[0] is inputs[0]]
                return _apply(lambda p, b, total: jnp.where(p > 0.5, b / total, 1 - p), node, other, inputs[1])
            case "pow" | "integer_pow" if rest := self._complement(inputs[0]):
                return _apply(_rest_of_power, node, rest, inputs[1] if node.op == "pow" else float(node.params["y"]))
            case "add" | "reduce_sum" if rest := _other_shares(node):
                return rest
            case "add":
                return self._rest_of_average(*inputs) or self._rest_of_average(*inputs[::-1])
        return None

    def _may_be_one(self, node: Node) -> bool:
        if node.is_constant:
            return bool(node.value.max() == 1)
        while node.op in MOVES:
            node = node.inputs[0]
        is_switch = node.op == "convert_element_type" and node.inputs[0].dtype.kind in "bi"
        return is_switch or self._complement(node) is not None

    def _rest_of_average(self, first: Node, second: Node) -> Node | None:
        """Of `w * p + (1 - w) * q`, where p or q may be left out for 1."""
        for w, p in _as_products(first):
            for v, q in _as_products(second):
                if _add_to_one(w, v) and (self._complement(p) or self._complement(q)):
                    parts = self._value(w), self._one_minus(p), self._value(v), self._one_minus(q)
                    return _apply(lambda w, x, v, y: w * x + v * y, *parts)
        return None


def _apply(function: Callable[..., Array], *arguments: Node | HostArray | float) -> Node:
    node: Node = apply(function, *arguments)
    return node


def _as_products(node: Node) -> list[tuple[Node, ...]]:
    return [(node, constant(np.ones((), node.dtype))), *([node.inputs, node.inputs[::-1]] if node.op == "mul" else [])]


def _add_to_one(w: Node, v: Node) -> bool:
    if w.is_constant and v.is_constant:
        return bool((w.value + v.value == 1).all())
    w, v = (each.inputs[0] if each.op == "convert_element_type" else each for each in (w, v))
    return v.op == "sub" and v.inputs[0].equals(1) and v.inputs[1] is w


def _log_of_rest(p: Array, rest: Array) -> Array:
    """With one log. For a small p, what rounding took from 1 - p is added back."""
    rounded = jnp.where(p < 0.5, 1 - p, rest)
    return jnp.log(rounded) + jnp.where(p < 0.5, (1 - rounded) - p, 0)


def _rest_of_product(a: Array, b: Array, rest_of_a: Array, rest_of_b: Array) -> Array:
    return jnp.where((jnp.abs(a) <= 1) & (jnp.abs(b) <= 1), rest_of_a + a * rest_of_b, 1 - a * b)


def _rest_of_power(power: Array, rest: Array, exponent: Array) -> Array:
    return jnp.where(rest < 0.5, -jnp.expm1(exponent * jnp.log1p(-jnp.where(rest < 0.5, rest, 0))), 1 - power)


def _summed_cells(node: Node) -> tuple[Node, HostArray] | None:
    """For a sum of fixed elements of one array: that array, and their flat positions along a last axis."""
    if node.op == "add":
        first, second = (_summed_cells(each) if each.shape == node.shape else None for each in node.inputs)
        if first is None or second is None or first[0] is not second[0]:
            return None
        return first[0], np.concatenate([first[1], second[1]], -1)
    if node.op == "reduce_sum" and (cells := build.sources(node.inputs[0])) is not None:
        last = np.moveaxis(cells, node.params["axes"], range(len(node.shape), cells.ndim))
        return node.inputs[0].inputs[0], last.reshape(*node.shape, -1)
    return None if (cells := build.sources(node)) is None else (node.inputs[0], cells[..., None])


def _other_shares(node: Node) -> Node | None:
    """For a sum of some shares of a softmax, the sum of the rest."""
    if not node.size or (summed := _summed_cells(node)) is None or (found := softmax_of(summed[0])) is None:
        return None
    (shares, cells), size = summed, summed[0].shape[-1]
    rows = cells[..., :1] // size * size + positions((size,))
    uses = (rows[..., None] == cells[..., None, :]).sum(-1)
    if found[1] != len(shares.shape) - 1 or uses.max() > 1 or (uses.sum(-1) < cells.shape[-1]).any():
        return None
    return _apply(lambda each, is_left: jnp.where(is_left, each, 0).sum(-1), build.take(shares, rows), uses == 0)
