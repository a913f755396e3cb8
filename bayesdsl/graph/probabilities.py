"""Probabilities that a link function gives, whose logarithms stay exact where they themselves round to 0 or 1."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp

from bayesdsl.dist.densities import log_half_erfc, log_sigmoid, log_sigmoid_of_negative
from bayesdsl.graph import build
from bayesdsl.graph.jaxprs import apply
from bayesdsl.graph.node import Node, constant, ordered
from bayesdsl.numerics.arrays import Array

MOVES = ("take", "reshape", "broadcast")
_STEPS_TO_A_TOTAL = ("reshape", "broadcast", "add", "log", "abs", "reduce_sum")
_COMPARISONS = {"gt": (1, jnp.less), "ge": (1, jnp.less_equal), "lt": (-1, jnp.less), "le": (-1, jnp.less_equal)}


def _log_one_minus_exp(x: Array) -> Array:
    near = jnp.log(-jnp.expm1(jnp.where(x < 0, x, -1)))
    far = jnp.log1p(-jnp.exp(jnp.where(x < -1, x, -1)))
    return jnp.where(x < -1, far, jnp.where(x < 0, near, jnp.where(x == 0, -jnp.inf, jnp.nan)))


_LOGARITHMS: dict[str, tuple[Callable[[Array], Array], Callable[[Array], Array]]] = {
    "logistic": (log_sigmoid, log_sigmoid_of_negative),
    "tanh": (lambda x: log_sigmoid(2 * x), lambda x: log_sigmoid_of_negative(2 * x)),
    "erfc": (lambda x: log_half_erfc(x, 1), lambda x: log_half_erfc(x, -1)),
    "exp": (lambda x: x, _log_one_minus_exp),
}
"""Of each link's probability q, and of 1 - q."""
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


@dataclass(frozen=True)
class Linked:
    """`slope * q + offset`, where q is the link's probability at `argument`."""

    link: str
    argument: Node
    slope: float
    offset: float

    def then(self, slope: float, offset: float) -> "Linked":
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
        value: Node = apply(lambda x: abs(self.slope) * _VALUES[self.link][not self.is_multiple](x), self.argument)
        return value


def _number(node: Node) -> float | None:
    return float(node.value.item()) if node.is_constant and node.size == 1 else None


def linked(node: Node, *, for_complement: bool = False) -> Linked | None:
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


def _link_of(node: Node, for_complement: bool) -> Linked | None:
    if for_complement and (softmax := softmax_of(node)) is not None:
        return Linked("logistic", apply(lambda x: _log_odds_of_shares(x, softmax[1]), softmax[0]), 1.0, 0.0)
    if node.op in _SPELLINGS:
        link, slope, offset = _SPELLINGS[node.op]
        return Linked(link, node.inputs[0], slope, offset)
    if node.op in MOVES and (inner := linked(node.inputs[0], for_complement=for_complement)) is not None:
        argument = build.broadcast(inner.argument, node.inputs[0].shape)
        return replace(inner, argument=build.remake(node, [argument, *node.inputs[1:]]))
    if node.params.get("name") == "_ndtr":
        return Linked("erfc", apply(lambda x: x * math.sqrt(0.5), node.inputs[0]), -1.0, 1.0)
    if node.op == "select_n" and _is_twice_ndtr(node):
        return Linked("erfc", node.inputs[0].inputs[0].inputs[0], -2.0, 2.0)
    if node.op == "div" and softmax_of(node) is not None:
        return Linked("exp", apply(lambda x, total: x - jnp.log(total), node.inputs[0].inputs[0], node.inputs[1]), 1, 0)
    return None


def softmax_of(node: Node) -> tuple[Node, int] | None:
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
        guarded: Node = apply(lambda holds, x: jnp.where(holds, x, 0), inner.inputs[0], found)
        return guarded
    return _logarithm(inner, sign, offset)


def _logarithm(node: Node, slope: float, offset: float) -> Node | None:
    found = linked(node, for_complement=slope < 0)
    if found is None or not ((found := found.then(slope, offset)).is_multiple or found.is_multiple_of_complement):
        return None
    logarithm, shift = _LOGARITHMS[found.link][not found.is_multiple], math.log(abs(found.slope))
    result: Node = apply(lambda x: logarithm(x) + shift, found.argument)
    if found.link == "exp" and found.is_multiple and linked(found.argument) is not None:
        result = apply(lambda x: jnp.maximum(x, -(np.finfo(x.dtype).max ** 0.9)), result)  # 0 * -inf would be NaN
    return result


def exact_comparison(node: Node) -> Node | None:
    """For a link's probability against 0 or 1, which it reaches only by rounding."""
    if node.op not in _COMPARISONS or (end := _number(node.inputs[1])) is None:
        return None
    sign, below = _COMPARISONS[node.op]
    found = linked(node.inputs[0], for_complement=sign < 0)
    if found is None or not ((found := found.then(sign, -sign * end)).is_multiple or found.is_multiple_of_complement):
        return None
    if found.is_multiple_of_complement and found.link == "exp":
        result: Node = apply(lambda x: below(x, 0), found.argument)
        return exact_comparison(result) or result
    return constant(True) if below is jnp.less_equal or _is_finite(found.argument) else None


def _is_finite(node: Node) -> bool:
    """Whether it holds no infinite constant, as `log(hours)` does where the hours are 0."""
    through = ("add", "sub", "neg", "mul", "select_n", "join", *MOVES)
    parts = ordered([node], lambda part: part.is_constant or part.op in through)
    return not any(part.is_constant and np.isinf(part.value).any() for part in parts)
