"""What can be had of a `scan` for all its turns at once. Only a true recursion stays closed to the analyses."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesdsl.graph import build
from bayesdsl.graph.algebra import lifted
from bayesdsl.graph.evaluate import evaluate_on_host, rewrite
from bayesdsl.graph.jaxprs import Loop
from bayesdsl.graph.node import Node, constant, ordered
from bayesdsl.numerics.arrays import Array, HostArray, positions

_MOST_NUMBERS = 10_000_000  # in one array of all the turns; a loop may be there to save memory
_TAKE_TURNS = {"cond", "while", "scan", "custom_vjp_call", "pure_callback"}
"""Side by side, these would run what a turn avoids, or wait for the slowest turn."""


def with_scans_opened(roots: Sequence[Node]) -> list[Node]:
    """Each result of a scan that needs no recursion, as an expression for all the turns at once.

    A sampled state is such a case: the next turn receives it as it was given, so the carry is the site, shifted by one.
    """
    results = functools.cache(_results)

    def opened(node: Node) -> Node | None:
        if node.op != "output" or node.inputs[0].op != "scan" or node.operation is None:
            return None
        found: Node = node.operation.host(results(node.inputs[0]))
        return build.remake(node, [found]) if found.dtype is None else found

    return rewrite(roots, opened)


def _results(scan: Node) -> list[Node]:
    """For each result, its expression; or a scan to take it from, which reads only what such results need."""
    loop: Loop = scan.params["loop"]
    by_turn = {str(k): node for k, node in enumerate(scan.inputs) if str(k) not in loop.steps}
    by_turn |= known_by_turn(loop, scan.inputs)
    steps = loop.steps if loop.length else {}
    while ready := [name for name, step in steps.items() if name not in by_turn and _can_map(loop, step, by_turn)]:
        by_turn |= {name: handed_on(loop, scan.inputs[int(name)], mapped(loop, steps[name], by_turn)) for name in ready}
    found = [mapped(loop, node, by_turn) if _can_map(loop, node, by_turn) else None for node in loop.body]
    for k, stacked in enumerate(found[: loop.carried]):
        last = None if stacked is None or not loop.length else positions(stacked.shape)[0 if loop.reverse else -1]
        found[k] = None if stacked is None or last is None else build.take(stacked, np.asarray(last))
    needed = set[str]().union(*(node.reads for node, each in zip(loop.body, found, strict=True) if each is None))
    for _ in loop.steps:
        needed = needed.union(*(step.reads for name, step in loop.steps.items() if name in needed))
    inputs = [
        node if str(k) in needed or node.is_constant or not loop.length else constant(np.ones(node.shape, node.dtype))
        for k, node in enumerate(scan.inputs)
    ]
    rest = build.remake(scan, inputs) if None in found else scan
    return [each or rest for each in found]


def _can_map(loop: Loop, root: Node, by_turn: Mapping[str, Node]) -> bool:
    if not root.reads <= by_turn.keys():
        return False
    return all(by_turn[name].is_constant for name in root.reads) or all(
        _TAKE_TURNS.isdisjoint(node.ops.union(node.params.get("ops", ()))) and loop.length * node.size <= _MOST_NUMBERS
        for node in ordered([root], loop.varies)
        if node.operation is not None
    )


def known_by_turn(loop: Loop, inputs: Sequence[Node]) -> dict[str, Node]:
    """The body's variables that read no unknown: fixed inputs, rows, and carried counters and flags by turn."""
    known = {str(k): node for k, node in enumerate(inputs) if node.is_constant and node.dtype is not None}
    steps = {name: step for name, step in loop.steps.items() if name in known and step.dtype.kind != "f"}
    known = {name: node for name, node in known.items() if name in steps or name not in loop.steps}
    while lost := [name for name, step in steps.items() if not step.reads <= known.keys()]:
        for name in lost:
            del steps[name], known[name]
    strides = {name: _stride(name, step) for name, step in steps.items()}
    if any(stride is None for stride in strides.values()) and loop.length:
        return known | _run(loop, steps, {name: node.value for name, node in known.items()})
    turns = np.arange(loop.length)[:: -1 if loop.reverse else 1]
    for name, stride in strides.items():
        first = known[name].value
        known[name] = constant((first + np.multiply.outer(turns, np.full(first.shape, stride))).astype(first.dtype))
    return known


def _stride(name: str, step: Node) -> HostArray | None:
    """Of a counter."""
    if step.op == "add" and step.inputs[0].op == "variable" and step.reads == {name} and step.inputs[1].is_constant:
        return np.asarray(step.inputs[1].value)
    return None


def _run(loop: Loop, steps: Mapping[str, Node], inputs: Mapping[str, HostArray]) -> dict[str, Node]:
    rows = {name: each for name, each in inputs.items() if int(name) >= loop.fixed + loop.carried}
    found = {name: np.empty((loop.length, *step.shape), step.dtype) for name, step in steps.items()}
    values = dict(inputs)
    for turn in range(loop.length)[:: -1 if loop.reverse else 1]:
        for name, each in found.items():
            each[turn] = values[name]
        values |= {name: each[turn] for name, each in rows.items()}
        values |= zip(steps, evaluate_on_host(list(steps.values()), values), strict=True)
    return {name: constant(each) for name, each in found.items()}


def mapped(loop: Loop, root: Node, by_turn: Mapping[str, Node]) -> Node:
    """A node of the body in every turn, given the variables that it reads."""
    found: dict[Node, Any] = {}
    for node in ordered([root]):
        inputs = [found[source] for source in node.inputs]
        if node.operation is None:
            found[node] = by_turn[min(node.reads)] if node.reads else node
        else:
            found[node] = _side_by_side(loop, node, inputs) if loop.varies(node) else build.remake(node, inputs)
    return build.broadcast(found[root], (loop.length, *root.shape))


def _side_by_side(loop: Loop, node: Node, inputs: list[Any]) -> Any:
    """The node with a first axis for the turns, which those of its inputs that vary have already."""
    assert node.operation is not None
    shape, varies = (loop.length, *node.shape), [loop.varies(source) for source in node.inputs]
    if node.op == "output":
        return node.operation.host(inputs[0])
    if node.op == "reshape":
        return build.reshape(inputs[0], shape)
    if node.op == "take" and varies[0]:
        starts = np.arange(loop.length, dtype=np.int32).reshape(-1, *(1,) * len(node.shape)) * node.inputs[0].size
        return build.take(inputs[0], build.broadcast(lifted(jnp.add)(inputs[1], starts), shape))
    if node.op == "take":
        return build.take(*inputs)
    if node.is_elementwise or node.op == "broadcast":
        aligned = [
            build.reshape(each, (loop.length, *(1,) * (len(shape) - len(each.shape)), *each.shape[1:])) if own else each
            for each, own in zip(inputs, varies, strict=True)
        ]
        return build.make(node.operation, aligned, shape, node.dtype)
    return lifted(jax.vmap(node.operation.traced, tuple(0 if own else None for own in varies)))(*inputs)


def handed_on(loop: Loop, first: Node, results: Node) -> Node:
    """A carry as each turn receives it, from its first value and what each turn makes of it."""

    def shifted(first: Array, results: Array) -> Array:
        return jnp.concatenate([results[1:], first[None]] if loop.reverse else [first[None], results[:-1]])

    return lifted(shifted)(first, results)
