"""Probabilities whose logarithms stay exact where they themselves round to 0 or 1.

For one that a link function gives, the logarithm is written from the link's argument. For one that is built from
others, 1 - p is found without the subtraction, since near 1, p itself has lost the digits.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp

from bayesdsl.graph import build
from bayesdsl.graph.jaxprs import apply
from bayesdsl.graph.node import Node, constant, ordered
from bayesdsl.graph.operations import LOG_HALF_ERFC
from bayesdsl.numerics.arrays import Array, HostArray, positions
from bayesdsl.numerics.elementary import log_sigmoid, log_sigmoid_of_negative

_MOVES = ("take", "reshape", "broadcast")
_STEPS_TO_A_TOTAL = ("reshape", "broadcast", "add", "log", "abs", "reduce_sum")
_COMPARISONS = {"gt": (1, jnp.less), "ge": (1, jnp.less_equal), "lt": (-1, jnp.less), "le": (-1, jnp.less_equal)}
_VALUES: dict[str, tuple[Callable[[Array], Array], Callable[[Array], Array]]] = {
    "logistic": (lax.logistic, lambda x: lax.logistic(-x)),
    "tanh": (lambda x: lax.logistic(2 * x), lambda x: lax.logistic(-2 * x)),
    "erfc": (lambda x: lax.erfc(x) / 2, lambda x: lax.erfc(-x) / 2),
    "exp": (lax.exp, lambda x: -lax.expm1(x)),
}
"""Each link's q and 1 - q themselves."""
_SPELLINGS = {
    "logistic": ("logistic", 1.0, 0.0),
    "tanh": ("tanh", 2.0, -1.0),
    "erfc": ("erfc", 2.0, 0.0),
    "erf": ("erfc", -2.0, 1.0),
    "exp": ("exp", 1.0, 0.0),
    "expm1": ("exp", 1.0, -1.0),
}
"""Each operation as its link, and a slope and an offset in that link's probability."""

_DEEPEST = 10
_MIRRORED = {"lt": jnp.greater, "le": jnp.greater_equal}
_PRODUCTS_AND_SUMS = ("add", "mul", "div", "pow", "integer_pow", "square", "reduce_sum", "reduce_prod", "cumprod")


def _log_one_minus_exp(x: Array) -> Array:
    near = jnp.log(-jnp.expm1(jnp.where(x < 0, x, -1)))
    far = jnp.log1p(-jnp.exp(jnp.where(x < -1, x, -1)))
    return jnp.where(x < -1, far, jnp.where(x < 0, near, jnp.where(x == 0, -jnp.inf, jnp.nan)))


_LOGARITHMS: dict[str, tuple[Callable[[Array], Array], Callable[[Array], Array]]] = {
    "logistic": (log_sigmoid, log_sigmoid_of_negative),
    "tanh": (lambda x: log_sigmoid(2 * x), lambda x: log_sigmoid_of_negative(2 * x)),
    "exp": (lambda x: x, _log_one_minus_exp),
}
"""Of each link's probability q, and of 1 - q."""


@dataclass(frozen=True)
class _Linked:
    """`slope * q + offset`, where q is the link's probability at `argument`."""

    link: str
    argument: Node
    slope: float
    offset: float

    def then(self, slope: float, offset: float) -> "_Linked":
        return replace(self, slope=slope * self.slope, offset=slope * self.offset + offset)

    @property
    def is_multiple(self) -> bool:
        return self.offset == 0 and self.slope > 0

    @property
    def is_multiple_of_complement(self) -> bool:
        return self.offset == -self.slope > 0

    def exactly(self) -> Node | None:
        """Its value without the offset, if it is a multiple of q or of 1 - q; an exponential needs no help."""
        if not (self.is_multiple_of_complement or (self.is_multiple and self.link != "exp")):
            return None
        return _apply(lambda x: abs(self.slope) * _VALUES[self.link][not self.is_multiple](x), self.argument)


def _number(node: Node) -> float | None:
    return float(node.value.item()) if node.is_constant and node.size == 1 else None


def _linked(node: Node, *, for_complement: bool = False) -> _Linked | None:
    """`for_complement` says that 1 less the node is wanted, which for a softmax takes more work."""
    slope, offset = 1.0, 0.0
    while node.op in ("add", "sub", "mul", "div", "neg"):
        numbers = [_number(source) for source in node.inputs]
        is_first = numbers[0] is None
        number = -1.0 if node.op == "neg" else numbers[is_first]
        if not number or not math.isfinite(number) or (node.op == "div" and not is_first):
            break
        if node.op == "add":
            offset += slope * number
        elif node.op == "sub":
            slope, offset = (slope, offset - slope * number) if is_first else (-slope, offset + slope * number)
        else:
            slope = slope / number if node.op == "div" else slope * number
        node = node.inputs[not is_first]
    found = _link_of(node, for_complement != (slope < 0))
    return None if found is None else found.then(slope, offset)


def _link_of(node: Node, for_complement: bool) -> _Linked | None:
    if for_complement and (softmax := _softmax_of(node)) is not None:
        return _Linked("logistic", apply(lambda x: _log_odds_of_shares(x, softmax[1]), softmax[0]), 1.0, 0.0)
    if node.op in _SPELLINGS:
        link, slope, offset = _SPELLINGS[node.op]
        return _Linked(link, node.inputs[0], slope, offset)
    if node.op in _MOVES and (inner := _linked(node.inputs[0], for_complement=for_complement)) is not None:
        argument = build.broadcast(inner.argument, node.inputs[0].shape)
        return replace(inner, argument=build.remake(node, [argument, *node.inputs[1:]]))
    if node.params.get("name") == "_ndtr":
        return _Linked("erfc", apply(lambda x: x * math.sqrt(0.5), node.inputs[0]), -1.0, 1.0)
    if node.op == "select_n" and _is_twice_ndtr(node):
        return _Linked("erfc", node.inputs[0].inputs[0].inputs[0], -2.0, 2.0)
    if node.op == "div" and _softmax_of(node) is not None:
        return _Linked(
            "exp", apply(lambda x, total: x - jnp.log(total), node.inputs[0].inputs[0], node.inputs[1]), 1, 0
        )
    return None


def _softmax_of(node: Node) -> tuple[Node, int] | None:
    """The logits and the axis, for `exp(x) / sum(exp(x))`, `exp(x - log(sum(exp(x))))` or `exp(x - logsumexp(x))`."""
    if node.op == "div" and node.inputs[0].op == "exp":
        logits, total, has_log = node.inputs[0].inputs[0], node.inputs[1], False
    elif node.op == "exp" and node.inputs[0].op == "sub":
        (logits, total), has_log = node.inputs[0].inputs, True
    else:
        return None
    steps = ordered([total], lambda part: part.op in _STEPS_TO_A_TOTAL and part is not logits)
    summed = next((part for part in reversed(steps) if part.op == "reduce_sum"), None)
    if summed is None or len(summed.params["axes"]) != 1 or logits.shape != node.shape:
        return None
    shape, (axis,) = summed.inputs[0].shape, summed.params["axes"]
    leading = len(shape) - len(logits.shape)
    if shape != (1,) * leading + logits.shape or axis < leading:
        return None

    def spellings(x: Array) -> list[Array]:
        plain = jnp.exp(x).sum(axis, keepdims=True)
        if has_log:
            return [jnp.log(plain), logsumexp(x, axis, keepdims=True), jnp.expand_dims(logsumexp(x, axis), axis)]
        return [plain]

    return (
        (logits, axis - leading) if total in map(build.core, apply(spellings, build.reshape(logits, shape))) else None
    )


def _log_odds_of_shares(x: Array, axis: int) -> Array:
    """A share that stands alone at the top may be nearly all of the total, so its rivals are summed apart."""
    x = x - lax.stop_gradient(x.max(axis, keepdims=True))
    is_alone = (x == 0) & ((x == 0).sum(axis, keepdims=True) == 1)
    others = jnp.where(is_alone, 1, jnp.exp(x).sum(axis, keepdims=True) - jnp.exp(x))
    return x - jnp.where(is_alone, logsumexp(jnp.where(is_alone, -jnp.inf, x), axis, keepdims=True), jnp.log(others))


def _is_twice_ndtr(node: Node) -> bool:
    """As JAX spells it up to version 0.10."""

    def spelt(x: Array, near: Array) -> Array:
        tail = lax.erfc(lax.abs(x))
        return lax.select(near, 1 + lax.erf(x), lax.select(x > 0, 2 - tail, tail))

    near = node.inputs[0]
    if near.op != "lt" or near.inputs[0].op != "abs" or near.shape != near.inputs[0].shape or node.dtype.kind != "f":
        return False
    return near.inputs[0].dtype.kind == "f" and apply(spelt, near.inputs[0].inputs[0], near) is node


def exact_logarithm(node: Node) -> Node | None:
    """For the log of a multiple of a link's probability, or of its complement."""
    if node.op not in ("log", "log1p"):
        return None
    inner, offset = node.inputs[0], float(node.op == "log1p")
    sign, inner = (-1.0, inner.inputs[0]) if inner.op == "neg" else (1.0, inner)
    if inner.op == "select_n" and len(inner.inputs) == 3 and (filler := _number(inner.inputs[1])) is not None:
        found = _logarithm(inner.inputs[2], sign, offset)  # behind the guard that a density puts on it
        if found is None or sign * filler + offset != 1:
            return None
        return _apply(lambda holds, x: jnp.where(holds, x, 0), inner.inputs[0], found)
    return _logarithm(inner, sign, offset)


def _logarithm(node: Node, slope: float, offset: float) -> Node | None:
    found = _linked(node, for_complement=slope < 0)
    if found is None or not ((found := found.then(slope, offset)).is_multiple or found.is_multiple_of_complement):
        return None
    shift = math.log(abs(found.slope))
    if found.link == "erfc":
        x = found.argument if found.is_multiple else _apply(jnp.negative, found.argument)
        return _apply(lambda log: log + shift, build.make(LOG_HALF_ERFC, [x], x.shape, x.dtype))
    logarithm = _LOGARITHMS[found.link][not found.is_multiple]
    result = _apply(lambda x: logarithm(x) + shift, found.argument)
    if found.link == "exp" and found.is_multiple and _linked(found.argument) is not None:
        result = apply(lambda x: jnp.maximum(x, -(np.finfo(x.dtype).max ** 0.9)), result)  # 0 * -inf would be NaN
    return result


def exact_comparison(node: Node) -> Node | None:
    """For a link's probability against 0 or 1, which it reaches only by rounding."""
    if node.op not in _COMPARISONS or (end := _number(node.inputs[1])) is None:
        return None
    sign, below = _COMPARISONS[node.op]
    found = _linked(node.inputs[0], for_complement=sign < 0)
    if found is None or not ((found := found.then(sign, -sign * end)).is_multiple or found.is_multiple_of_complement):
        return None
    if found.is_multiple_of_complement and found.link == "exp":
        result = _apply(lambda x: below(x, 0), found.argument)
        return exact_comparison(result) or result
    return constant(True) if below is jnp.less_equal or _is_finite(found.argument) else None


def _is_finite(node: Node) -> bool:
    """Whether it holds no infinite constant, as `log(hours)` does where the hours are 0."""
    through = ("add", "sub", "neg", "mul", "select_n", "join", *_MOVES)
    parts = ordered([node], lambda part: part.is_constant or part.op in through)
    return not any(part.is_constant and np.isinf(part.value).any() for part in parts)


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
        if node.op not in _MOVES and (found := _linked(node)) is not None and (value := found.exactly()) is not None:
            return value
        if node.op == "sub":
            return self._difference(*node.inputs)
        if node.op in (*_MOVES, "join", "select_n", *_PRODUCTS_AND_SUMS):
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
        if node.op in (*_MOVES, "join", "select_n"):
            chosen = {"take": inputs[:1], "select_n": inputs[1:]}.get(node.op, inputs)
            if not any(map(self._complement, chosen)):
                return None
            return build.remake(node, [self._one_minus(each) if each in chosen else each for each in inputs])
        if (found := _linked(node, for_complement=True)) is not None and (rest := found.then(-1, 1).exactly()):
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
        while node.op in _MOVES:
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
    if not node.size or (summed := _summed_cells(node)) is None or (found := _softmax_of(summed[0])) is None:
        return None
    (shares, cells), size = summed, summed[0].shape[-1]
    rows = cells[..., :1] // size * size + positions((size,))
    uses = (rows[..., None] == cells[..., None, :]).sum(-1)
    if found[1] != len(shares.shape) - 1 or uses.max() > 1 or (uses.sum(-1) < cells.shape[-1]).any():
        return None
    return _apply(lambda each, is_left: jnp.where(is_left, each, 0).sum(-1), build.take(shares, rows), uses == 0)
