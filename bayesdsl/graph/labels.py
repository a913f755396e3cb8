"""Every use of data as labels in a JAX function, before JAX wraps the negative ones and clamps the rest."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from bayesdsl.graph import build
from bayesdsl.graph.evaluate import evaluate_on_host
from bayesdsl.graph.indexing import Lookup
from bayesdsl.graph.jaxprs import CALLS, INDEXING, Importer, jaxprs_in, opened
from bayesdsl.graph.node import Node, constant, variable
from bayesdsl.numerics.arrays import HostArray, positions


def lookups_of_data(function: Callable[..., Any], example: Any, data: Mapping[str, HostArray]) -> list[Lookup]:
    """The lookups whose labels are known. Where they come from `data`, they read variables with those names."""
    closed = jax.make_jaxpr(function)(example)
    found: list[Lookup] = []
    if _looks_up(closed):
        finder = _Finder(found, data)
        finder.run(closed, [finder.unknown(var) for var in closed.jaxpr.invars])
    return [lookup for lookup in found if lookup.labels.reads <= data.keys()]


def _looks_up(jaxpr: Any) -> bool:
    return any(map(_is_lookup, opened(jaxpr)[0].eqns))


def _is_lookup(equation: Any) -> bool:
    if equation.primitive.name in INDEXING or equation.params.get("name") == "_one_hot":
        return True
    return any(_looks_up(body) for value in equation.params.values() for body in jaxprs_in(value))


class _Finder(Importer):
    """Imports only what can lead to a label."""

    def __init__(self, found: list[Lookup], data: Mapping[str, HostArray]) -> None:
        super().__init__(found)
        self._found, self._data = found, data
        self._names = {constant(array): name for name, array in reversed(list(data.items()))}
        self._sums: set[tuple[Node, Node]] = set()
        self._count = itertools.count()

    def unknown(self, var: Any) -> Node:
        return variable(f"\0{next(self._count)}", var.aval.shape, var.aval.dtype)

    def _constant(self, value: Any, dtype: Any) -> Node:
        node = super()._constant(value, dtype)
        return variable(self._names[node], node.shape, node.dtype) if node in self._names else node

    def _equation(self, equation: Any, inputs: list[Node], line: str) -> list[Node]:
        name, is_lookup = equation.primitive.name, _is_lookup(equation)
        if name == "scan" and is_lookup:
            self._turns(equation, inputs, line)
        elif (
            equation.params.get("name") == "_where"
            and line
            and inputs[2].reads
            and (inputs[2], inputs[1]) in self._sums
        ):
            return [inputs[2]]  # the wrapping of negative labels within jnp.take
        elif name in INDEXING or (name in CALLS and is_lookup):
            return super()._equation(equation, inputs, line)
        elif name == "select_n" and inputs[1].reads and (inputs[1], inputs[-1]) in self._sums:
            return [inputs[1]]  # JAX would add the length to negative labels here
        elif all(node.reads <= self._data.keys() for node in inputs) and name not in ("scan", "while", "dot_general"):
            results = Importer(None)._equation(equation, inputs, line)
            if name == "add" and results[0].dtype.kind == "i":
                self._sums.add((inputs[0], results[0]))
            return results
        return [self.unknown(var) for var in equation.outvars]

    def _turns(self, equation: Any, inputs: list[Node], line: str) -> None:
        """Go through those turns of a scan that meet its least and its greatest labels."""
        body = equation.params["jaxpr"]
        inner = opened(body)[0]
        carried = sum(a.aval.ndim == b.aval.ndim for a, b in zip(equation.outvars, inner.outvars, strict=True))
        whole = sum(len(node.shape) == var.aval.ndim for node, var in zip(inputs, inner.invars, strict=True))
        known = [node for node in inputs[whole:] if node.dtype.kind == "i" and node.reads <= self._data.keys()]
        steps = {
            int(np.unravel_index(extreme(labels), labels.shape)[0])
            for labels in evaluate_on_host(known, self._data)
            for extreme in (np.argmin, np.argmax)
        }
        for step in sorted(steps):
            state = [self.unknown(var) for var in inner.invars[whole - carried : whole]]
            rows = [build.take(node, np.asarray(positions(node.shape)[step])) for node in inputs[whole:]]
            start = len(self._found)
            self.run(body, [*inputs[: whole - carried], *state, *rows], line)
            self._found[start:] = [dataclasses.replace(lookup, step=step) for lookup in self._found[start:]]
