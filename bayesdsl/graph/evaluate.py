"""Running a graph, in JAX or in NumPy, and rewriting one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesdsl.graph.build import remake
from bayesdsl.graph.node import Node, ordered
from bayesdsl.numerics.arrays import Array, HostArray, compact, is_a_run
from bayesdsl.numerics.operands import Operand, require_described

Values = Mapping[str, Array]

_COSTLY = {"exp": 4, "log": 6, "log1p": 10, "pow": 20, "lgamma": 20, "sqrt": 2, "rsqrt": 2, "logistic": 6, "take": 2,
           "log_half_erfc": 20}  # fmt: skip
_INLINED = {0.0, 0.5, 1.0, 2.0, np.inf}  # XLA simplifies arithmetic on these, and data seldom give them
_given: WeakKeyDictionary[Node, Operand | HostArray] = WeakKeyDictionary()


def evaluate(roots: Sequence[Node], values: Values, known: Mapping[Node, Array] | None = None) -> list[Array]:
    """The roots as JAX arrays. `known` holds nodes that have been computed already."""
    results = dict(known or {})
    for root in roots:
        require_described(root)
    for node in ordered(roots, lambda node: node not in results):
        if node.operation is not None:
            results[node] = node.operation.traced(*(results[source] for source in node.inputs))
        elif node.reads:
            results[node] = jnp.asarray(values[next(iter(node.reads))], node.dtype)
        else:
            results[node] = _constant(node)
    return [results[root] if root.dtype is None else jnp.asarray(results[root]) for root in roots]


def as_given(node: Node) -> Operand | HostArray:
    """A constant, as a program gets it. All are operands but a few simple scalars, and indices that make a slice."""
    if node not in _given:
        array = compact(node.value)
        if node.shape:
            is_plain = array.dtype.kind == "i" and array.size == node.size and is_a_run(array)
        else:
            is_plain = array.dtype == np.int32 or abs(float(array)) in _INLINED
        # JAX would write a scalar into the program's text, where it does not write an array.
        _given.setdefault(node, array if is_plain else Operand(np.atleast_1d(array)))
    return _given[node]


def _constant(node: Node) -> Array:
    if not isinstance(given := as_given(node), Operand):
        return given
    if (array := given()).shape == node.shape:
        return array
    return jnp.broadcast_to(array, node.shape) if node.shape else lax.reshape(array, ())


def hoisted(roots: Sequence[Node], values: Values, moving: Iterable[str]) -> Callable[[Values], list[Array]]:
    """The roots as a function of the `moving` variables. All that does not read them is computed once, now."""
    fixed = fixed_inputs(roots, moving)
    known = dict(zip(fixed, evaluate(fixed, values), strict=True))
    return lambda moved: evaluate(roots, moved, known)


def fixed_inputs(roots: Sequence[Node], moving: Iterable[str]) -> list[Node]:
    """The nodes that read only other variables, and from which the roots follow given the `moving` ones."""
    names = frozenset(moving)
    live = ordered(roots, lambda node: not names.isdisjoint(node.reads))
    edge = dict.fromkeys([*roots, *(source for node in live for source in node.inputs)])
    return [node for node in edge if node.reads and names.isdisjoint(node.reads)]


def evaluate_on_host(roots: Sequence[Node], values: Values) -> list[HostArray]:
    """The roots as NumPy arrays. Only an unusual operation, such as a `scan`, is compiled."""
    results: dict[Node, Any] = {}
    for node in ordered(roots):
        if node.operation is not None:
            result = node.operation.host(*[results[source] for source in node.inputs])
        else:
            result = values[next(iter(node.reads))] if node.reads else node.value
        results[node] = result if node.dtype is None else np.asarray(result, node.dtype)
    return [results[root] for root in roots]


def rewrite(roots: Sequence[Node], rule: Callable[[Node], Node | None]) -> list[Node]:
    """The roots, with `rule` tried on each node once its inputs are rewritten."""
    new: dict[Node, Node] = {}
    for node in ordered(roots):
        current = _with_inputs_from(new, node)
        new[node] = rule(current) or current
    return [new[root] for root in roots]


def substitute(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """The roots, with some nodes replaced by others of the same shape."""
    new = dict(replacements)
    for node in ordered(roots, lambda node: node not in replacements):
        new[node] = _with_inputs_from(new, node)
    return [new[root] for root in roots]


def _with_inputs_from(new: Mapping[Node, Node], node: Node) -> Node:
    inputs = tuple([new[source] for source in node.inputs])
    return node if inputs == node.inputs else remake(node, inputs)


def work(roots: Sequence[Node], moving: Iterable[str] | None = None) -> float:
    """A count of the arithmetic in one evaluation, or in the part of it that reads the `moving` variables."""
    names = None if moving is None else frozenset(moving)
    total = 0.0
    for node in ordered(roots, lambda node: names is None or not names.isdisjoint(node.reads)):
        if node.operation is not None:
            touched = node.size if node.op == "take" else max(node.size, *(source.size for source in node.inputs))
            total += touched * _COSTLY.get(node.op, 1) if node.operation.work is None else node.operation.work
    return total
