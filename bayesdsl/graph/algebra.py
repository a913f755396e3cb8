"""Arithmetic on nodes, and identities of the real numbers that floating point would lose."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesdsl.graph.build import broadcast, core, make
from bayesdsl.graph.evaluate import rewrite
from bayesdsl.graph.jaxprs import apply
from bayesdsl.graph.node import Node, constant, ordered, variable
from bayesdsl.graph.operations import LOG_HALF_ERFC
from bayesdsl.graph.probabilities import Complements, exact_comparison, exact_logarithm


def lifted(function: Callable[..., Any]) -> Callable[..., Node]:
    """A JAX function of arrays as a function of nodes. Numbers and NumPy arrays may stand for constants."""
    return functools.partial(apply, function)


def _arithmetic(function: Callable[..., Any]) -> Callable[..., Node]:
    """Like `lifted`, for an elementwise function. It is traced once for each choice of dtypes."""

    @functools.cache
    def traced(in_64_bits: bool, *dtypes: Any) -> tuple[list[Node], list[Node]]:
        variables = [variable(str(k), (), dtype) for k, dtype in enumerate(dtypes)]
        with jax.enable_x64(in_64_bits):
            return variables, ordered([apply(function, *variables)])

    def combined(*operands: Any) -> Node:
        nodes = [operand if isinstance(operand, Node) else constant(operand) for operand in operands]
        dtypes = [node.dtype for node in nodes]
        variables, steps = traced(jax.enable_x64.value or all(each == np.float64 for each in dtypes), *dtypes)
        new, shape = dict(zip(variables, nodes, strict=True)), np.broadcast_shapes(*(node.shape for node in nodes))
        for step in steps:
            if step.operation is not None:
                new[step] = make(step.operation, [new.get(each, each) for each in step.inputs], shape, step.dtype)
        return broadcast(new.get(steps[-1], steps[-1]), shape)

    return combined


add = _arithmetic(jnp.add)
subtract = _arithmetic(jnp.subtract)
multiply = _arithmetic(jnp.multiply)
divide = _arithmetic(jnp.divide)
where = _arithmetic(jnp.where)
as_float = _arithmetic(lambda x: x.astype(float))


def sum_of(nodes: Iterable[Node]) -> Node:
    return functools.reduce(add, nodes, constant(0.0))


def product_of(nodes: Iterable[Node]) -> Node:
    return functools.reduce(multiply, nodes, constant(1.0))


def simplify(roots: Sequence[Node]) -> list[Node]:
    """Undo `log(exp(x))` and `log(sigmoid(x))`, so that a density stays exact where a probability would round."""
    return rewrite(roots, functools.partial(_identity, Complements()))


def _identity(complements: Complements, node: Node) -> Node | None:
    simpler = (
        exact_comparison(node)
        or exact_logarithm(node)
        or complements.exact(node)
        or _log_of_multiple(node)
        or _one_tail(node)
        or _sigmoid(node)
        or _power(node)
        or _data_last(node)
        or _cancelled(node)
    )
    return None if simpler is None else broadcast(simpler, node.shape)


def _cancelled(node: Node) -> Node | None:
    """`a / (a / b)`."""
    is_double = node.op == "div" and node.inputs[1].op == "div" and node.inputs[1].inputs[0] is node.inputs[0]
    return node.inputs[1].inputs[1] if is_double and node.dtype.kind == "f" else None


def _log_of_multiple(node: Node) -> Node | None:
    """`log(c * exp(x))` for a positive array c, as of a rate times an exposure."""
    if node.op != "log" or node.inputs[0].op != "mul":
        return None
    fixed, power = sorted(node.inputs[0].inputs, key=lambda factor: not factor.is_constant)
    if not fixed.is_constant or power.op != "exp" or not (fixed.value > 0).all():
        return None
    return add(np.log(fixed.value), exact_logarithm(lifted(jnp.log)(power)) or power.inputs[0])


def _one_tail(node: Node) -> Node | None:
    """`y * log Φ(x) + (1 - y) * log Φ(-x)` as `log Φ(±x)`, where the data give each row only one of the two."""
    if node.op != "add" or any(term.op != "mul" for term in node.inputs):
        return None
    (a, first), (b, second) = (sorted(term.inputs, key=lambda factor: not factor.is_constant) for term in node.inputs)
    if not (a.is_constant and b.is_constant and first.op == second.op == "log_half_erfc"):
        return None
    if lifted(jnp.negative)(first.inputs[0]) is not second.inputs[0] or (a.value * b.value).any():
        return None
    signed = multiply(np.where(b.value == 0, 1, -1).astype(node.dtype), first.inputs[0])
    return multiply(add(a, b), make(LOG_HALF_ERFC, [signed], signed.shape, node.dtype))


def _data_last(node: Node) -> Node | None:
    """`X * a * b` and `(X * a) @ b` with `a * b` first, so that the data stay a constant matrix."""
    if node.op not in ("mul", "dot_general") or node.dtype.kind != "f":
        return None
    for scaled, other in (node.inputs, node.inputs[::-1]):
        if scaled.op != "mul" or other.is_constant or other.dtype != node.dtype:
            continue
        data, small = sorted(scaled.inputs, key=lambda factor: not factor.is_constant)
        if not data.is_constant or data.shape != scaled.shape or small.shape != other.shape or small.size >= data.size:
            continue
        if node.op == "mul":
            return multiply(data, multiply(small, other))
        is_matvec = node.params["dimension_numbers"] == (((1,), (0,)), ((), ())) and len(other.shape) == 1
        if is_matvec and scaled is node.inputs[0] and len(data.shape) == 2:
            return lifted(jnp.matmul)(data, multiply(small, other))
    return None


def _power(node: Node) -> Node | None:
    """`exp(c * log(x))`, for a fractional c, which like the log is undefined below zero."""
    if node.op != "exp" or node.inputs[0].op not in ("mul", "div"):
        return None
    scaled = node.inputs[0]
    for position in (0, 1) if scaled.op == "mul" else (0,):
        logarithm, number = scaled.inputs[position], scaled.inputs[1 - position]
        if logarithm.op == "log" and number.is_constant and number.size == 1:
            exponent = number.value if scaled.op == "mul" else 1 / number.value
            return lifted(jnp.power)(logarithm.inputs[0], exponent) if exponent % 1 else None
    return None


def _sigmoid(node: Node) -> Node | None:
    """`1 / (1 + exp(-x))` and `exp(x) / (1 + exp(x))`."""
    if node.op != "div" or node.inputs[1].op != "add" or not np.issubdtype(node.dtype, np.floating):
        return None
    top, bottom = node.inputs
    one, power = sorted(map(core, bottom.inputs), key=lambda term: not term.is_constant)
    if not one.equals(1) or power.op != "exp":
        return None
    if top.equals(1):
        return lifted(lambda x: lax.logistic(-x))(power.inputs[0])
    return lifted(lax.logistic)(power.inputs[0]) if top is power else None
