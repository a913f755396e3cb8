"""What can be had of a `scan` for all its turns at once, though the scan itself stays closed."""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from bayesdsl.graph import build
from bayesdsl.graph.algebra import lifted
from bayesdsl.graph.evaluate import evaluate, evaluate_on_host, rewrite
from bayesdsl.graph.jaxprs import Loop
from bayesdsl.graph.node import Node, constant
from bayesdsl.numerics.arrays import Array, HostArray


def with_known_outputs(roots: Sequence[Node]) -> list[Node]:
    """Data and parameters that only pass through a scan become constants again, so that they can be checked."""

    @functools.cache
    def outputs(scan: Node) -> list[Node | None]:
        loop, known = scan.params["loop"], known_by_turn(scan.params["loop"], scan.inputs)
        stacked = [
            mapped(loop, node, known) if node.reads <= known.keys() else None for node in loop.body[loop.carried :]
        ]
        return [*[None] * loop.carried, *stacked]

    def known(node: Node) -> Node | None:
        is_output = node.op == "output" and node.inputs[0].op == "scan"
        return node.operation.host(outputs(node.inputs[0])) if is_output and node.operation else None

    return rewrite(roots, known)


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


def mapped(loop: Loop, node: Node, by_turn: Mapping[str, Node]) -> Node:
    """A node of the body in every turn, given the variables that it reads."""
    if node.is_constant or node.op == "variable":
        return build.broadcast(by_turn[min(node.reads)] if node.reads else node, (loop.length, *node.shape))
    axes = {name: None if int(name) < loop.fixed else 0 for name in node.reads}
    each = jax.vmap(lambda values: evaluate([node], values)[0], (axes,), axis_size=loop.length)
    return lifted(each)({name: by_turn[name] for name in node.reads})


def handed_on(loop: Loop, first: Node, results: Node) -> Node:
    """A carry as each turn receives it, from its first value and what each turn makes of it."""

    def shifted(first: Array, results: Array) -> Array:
        return jnp.concatenate([results[1:], first[None]] if loop.reverse else [first[None], results[:-1]])

    return lifted(shifted)(first, results)
