"""Where a density stops or has a corner, read from its graph."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from bayesdsl.graph.algebra import subtract
from bayesdsl.graph.node import Node, constant, ordered
from bayesdsl.language.statements import Factor

_ORDER = {"gt": 1, "ge": 1, "lt": -1, "le": -1}
_CONJUNCTIONS = ("and", "reduce_and", "broadcast", "broadcast_in_dim", "reshape")


@dataclass(frozen=True)
class Edge:
    """The place where two expressions are equal. At a wall, `above` must be the greater."""

    above: Node
    below: Node

    @property
    def gap(self) -> Node:
        return subtract(self.above, self.below)


def walls(factors: Iterable[Factor], unknowns: set[str]) -> list[Edge]:
    """The inequalities that data, parameters and factors impose, beyond each site's own support."""
    found: list[Edge] = []
    for factor in factors:
        for check in (*factor.requirements, *([] if factor.role == "prior" else [factor.support])):
            found += _conjuncts(check.holds)
        for node in ordered([factor.terms]) if factor.role == "factor" else ():
            if node.op == "select_n" and node.inputs[1].equals(-np.inf):
                found += _conjuncts(node.inputs[0])
            elif node.op == "select_n" and node.inputs[-1].equals(-np.inf) and node.inputs[0].op in _ORDER:
                found += [Edge(edge.below, edge.above) for edge in _conjuncts(node.inputs[0])]
    return [edge for edge in dict.fromkeys(found) if edge.gap.reads & unknowns]


def _conjuncts(holds: Node) -> Iterator[Edge]:
    for node in ordered([holds], lambda node: node.op in (*_CONJUNCTIONS, *_ORDER) and node.dtype == bool):
        if node.op in _ORDER:
            yield Edge(*node.inputs[:: _ORDER[node.op]])


def kinks(density: Node, unknowns: set[str]) -> dict[Node, Edge]:
    """Each absolute value that makes a corner: not one in a test, in a log, or in `logaddexp` beside its maximum."""
    nodes = ordered([density], lambda node: node.dtype != bool)
    maxima = {frozenset(node.inputs) for node in nodes if node.op == "max"}
    logged = {node.inputs[0] for node in nodes if node.op == "log"}
    found = {}
    for node in nodes:
        if node.op == "abs" and node.reads & unknowns and node not in logged:
            inner = node.inputs[0]
            sides = inner.inputs if inner.op == "sub" else (inner, constant(np.zeros(())))
            if frozenset(sides) not in maxima and not any(inner in pair for pair in maxima):
                found[node] = Edge(*sides)
    return found
