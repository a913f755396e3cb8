"""Rewrites that bring different spellings of a model to the form that the analyses know."""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from bayesdsl.dist.saddle_points import UNKNOWN_SIZE
from bayesdsl.graph import build
from bayesdsl.graph.algebra import lifted, multiply, where
from bayesdsl.graph.bounds import Bounds
from bayesdsl.graph.evaluate import rewrite
from bayesdsl.graph.jacobian import sparsity
from bayesdsl.graph.node import Node, constant
from bayesdsl.language.statements import Factor

OPPOSITES = {"lt": "ge", "ge": "lt", "gt": "le", "le": "gt", "eq": "ne", "ne": "eq"}
_MOST_PARTS = 32


def tidied(bounds: Bounds, roots: Sequence[Node]) -> list[Node]:
    """Less what the bounds decide, and with `z * a + (1 - z) * b` as a choice between a and b."""
    return rewrite(bounds.settled(rewrite(roots, _as_small)), functools.partial(_as_choice, bounds))


def _as_small(node: Node) -> Node | None:
    """An unknown concentration is taken to be small, so that its density stays a sum of products."""
    is_size = node.op == "custom_jvp_call" and node.params.get("name") == UNKNOWN_SIZE
    return constant(np.zeros(node.shape, node.dtype)) if is_size else None


def _as_choice(bounds: Bounds, node: Node) -> Node | None:
    if node.op != "add" or any(term.op != "mul" for term in node.inputs):
        return None
    for first, second in (node.inputs, node.inputs[::-1]):
        for switch, a in (first.inputs, first.inputs[::-1]):
            for other, b in (second.inputs, second.inputs[::-1]):
                on = _uncast(switch)
                if not on.is_constant and on.dtype.kind in "bi" and _is_complement(_uncast(other), on):
                    low, high = bounds.of(on)
                    if (low >= 0).all() and (high <= 1).all():
                        return build.broadcast(
                            lifted(lambda on, a, b: jnp.where(on.astype(bool), a, b))(on, a, b), node.shape
                        )
    return None


def _uncast(node: Node) -> Node:
    """Before any widening of its type."""
    while node.op == "convert_element_type" and node.inputs[0].dtype.kind in "bi" and node.dtype.kind != "b":
        node = node.inputs[0]
    return node


def _is_complement(other: Node, on: Node) -> bool:
    if other.op == "sub":
        return other.inputs[0].equals(1) and _uncast(other.inputs[1]) is on
    if other.op == "not":
        return other.inputs[0] is on
    return OPPOSITES.get(on.op) == other.op and on.inputs == other.inputs


def with_idle_cells_unmasked(prior: Factor, factors: Sequence[Factor]) -> Factor:
    """A masked cell of a site that nothing reads, as NumPyro's `obs_mask` leaves, would have a flat density for ever.

    Under its own prior it integrates to one, so no other site is affected.
    """
    if (
        prior.value.op != "variable"
        or prior.terms.op != "select_n"
        or prior.terms.inputs[0] is not build.core(prior.mask)
    ):
        return prior
    is_read = np.zeros(prior.value.size, bool)
    for factor in factors:
        reads = sparsity(factor.terms, {prior.name: prior.value.size})
        if reads is None or not prior.mask.is_constant:
            return prior
        is_read[reads.indices] = True
    mask = constant(prior.mask.value | ~is_read.reshape(*prior.shape, -1).any(-1))
    return dataclasses.replace(
        prior, mask=mask, terms=build.broadcast(where(mask, prior.terms.inputs[2], 0.0), prior.shape)
    )


def in_parts(factor: Factor) -> list[Factor]:
    """A `factor` whose weight is a sum of sums, as the arrays that are summed. Each term then reads few elements."""
    if factor.role != "factor" or factor.terms.size > 1:
        return [factor]
    parts: list[Node] = []
    stack = [(factor.terms, constant(1.0))]
    while stack and len(parts) + len(stack) <= _MOST_PARTS:
        node, scale = stack.pop()
        if node.op in ("reduce_sum", "reshape") or (
            node.op == "convert_element_type" and node.inputs[0].dtype.kind == "i"
        ):
            stack.append((node.inputs[0], scale))
        elif node.op in ("add", "sub") and all(source.size == node.size for source in node.inputs):
            stack += [(node.inputs[0], scale), (node.inputs[1], scale if node.op == "add" else multiply(-1.0, scale))]
        elif node.op == "neg":
            stack.append((node.inputs[0], multiply(-1.0, scale)))
        elif node.op == "mul" and node.size == 1 and (sums := [each for each in node.inputs if _is_a_sum(each)]):
            stack.append((sums[0], multiply(scale, build.reshape(node.inputs[node.inputs[0] is sums[0]], ()))))
        elif node.op == "dot_general" and node.size == 1 and all(len(source.shape) == 1 for source in node.inputs):
            parts.append(multiply(scale, multiply(*node.inputs)))
        else:
            parts.append(multiply(scale, node))
    if stack or max(part.size for part in parts) == 1:
        return [factor]
    names = [factor.name, *(f"{factor.name} (part {k})" for k in range(2, len(parts) + 1))]
    return [
        dataclasses.replace(factor, name=name, terms=part, mask=build.broadcast(constant(True), part.shape))
        for name, part in zip(names, parts, strict=True)
    ]


def _is_a_sum(node: Node) -> bool:
    while node.op in ("convert_element_type", "add", "sub", "neg") and node.inputs[0].size == 1:
        node = node.inputs[0]
    return node.op in ("reduce_sum", "dot_general")
