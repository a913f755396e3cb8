"""What is maximised: the posterior or the likelihood, as a function of unconstrained coordinates."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from bayesdsl.approximate.density import ParameterDensity
from bayesdsl.graph.algebra import lifted, simplify, subtract, sum_of
from bayesdsl.graph.compiled import compiled
from bayesdsl.graph.evaluate import evaluate, evaluate_on_host, substitute
from bayesdsl.graph.node import Node, constant, ordered, variable
from bayesdsl.language.statements import Factor, steps_of
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.elementary import barrier
from bayesdsl.numerics.optimize import Maximand
from bayesdsl.program.transforms import Block, transform_of

# Where a density stops or has a corner, read from its graph.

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


Point = dict[str, HostArray]


@dataclass(frozen=True)
class Place:
    free: HostArray
    labels: Point
    """The values of the discrete sites."""


class ModeTarget:
    """Walls are padded by a barrier and corners rounded, both in proportion to a `softness` that is taken to zero."""

    def __init__(self, density: ParameterDensity) -> None:
        self.statements, self.program, self.sites = density.statements, density.program, density.sites
        self.noun = "posterior density" if density.priors else "likelihood"
        self.continuous = {name: site for name, site in self.sites.items() if not site.support.is_discrete}
        self.discrete = [name for name in self.sites if name not in self.continuous]
        dropped = [] if density.priors else [self.program.factors[name] for name in self.sites]
        dropped += [self.program.factors.get(steps_of(each.name), each) for each in dropped]
        supports = dict.fromkeys(each.support.holds for each in dropped if each.support.holds.reads <= set(self.sites))
        self.density = sum_of([density.log, *(lifted(jnp.sum)(lifted(barrier)(holds)) for holds in supports)])
        self.walls = walls(density.factors, set(self.continuous))
        self.kinks = kinks(self.density, set(self.continuous))
        self.block = Block.of(list(self.continuous.values())) if self.continuous else None
        sizes = [transform_of(site).free.size for site in self.continuous.values()]
        self.owners = np.repeat(list(self.continuous), sizes)
        """The site of each unconstrained coordinate."""
        volumes = dict(zip(self.continuous, self.block.log_jacobians, strict=True)) if self.block else {}
        self.log_jacobians = {name: node for name, node in volumes.items() if node.reads}
        self._programs: tuple[Array, Array] | None = None
        self._wall_gaps = self._freed([edge.gap for edge in self.walls])
        self._kink_gaps = self._freed([edge.gap for edge in self.kinks.values()])

    @property
    def is_plain(self) -> bool:
        return not (self.log_jacobians or self.walls or self.kinks)

    def at(self, nodes: list[Node], place: Place) -> list[HostArray]:
        """Nodes that read the unconstrained coordinates."""
        return evaluate_on_host(nodes, self._inputs(place.free, place.labels))

    def values(self, place: Place) -> Point:
        stored = self.block.stored if self.block else {}
        found = dict(zip(stored, self.at(list(stored.values()), place), strict=True)) | place.labels
        return {name: np.array(found[name]) for name in self.sites}

    def place(self, values: Mapping[str, HostArray]) -> Place:
        free = evaluate_on_host([self.block.inverse], values)[0] if self.block else np.zeros(0)
        return Place(free, {name: values[name] for name in self.discrete})

    def jacobian(self, place: Place) -> HostArray:
        """Of the continuous sites, flattened end to end, by the unconstrained coordinates."""
        nodes = self._freed([site.variable for site in self.continuous.values()])

        def flat(free: Array) -> Array:
            return jnp.concatenate([each.ravel() for each in evaluate(nodes, self._inputs(free, place.labels))])

        return np.asarray(compiled(jax.jacfwd(flat), place.free)(place.free))

    def surface(self, near: Place, softness: float, widths: list[HostArray], *, jacobian: bool = False) -> Maximand:
        """The barriers level off beyond `near`, so that they push nothing to infinity.

        With `jacobian`, it is the density of the unconstrained coordinates, which draws follow.
        """
        volumes, gaps = self.at(list(self.log_jacobians.values()), near), self.at(self._wall_gaps, near)
        rounding = [np.asarray(max(softness, 1e-12) * width) for width in widths]
        setting = jax.device_put((near.labels, np.asarray(softness), volumes, gaps, rounding, np.asarray(jacobian)))
        slope, bend = self._compiled(near.free, setting)

        def on_host(free: HostArray) -> tuple[float, HostArray]:
            both = np.asarray(slope(free, setting))
            return float(both[0]), both[1:]

        return Maximand(on_host, lambda free, vector: np.asarray(bend(free, vector, setting)))

    def widths(self, place: Place) -> list[HostArray]:
        """The natural scale of each kink."""
        return [
            np.asarray(np.nan_to_num(np.abs(gap), posinf=0).mean() or 1.0) for gap in self.at(self._kink_gaps, place)
        ]

    def _inputs(self, free: Array, labels: Mapping[str, Array]) -> dict[str, Array]:
        return {**labels, **({self.block.name: free} if self.block else {})}

    def _freed(self, nodes: list[Node]) -> list[Node]:
        return simplify(substitute(nodes, self.block.values if self.block else {}))

    def _compiled(self, free: HostArray, setting: Array) -> tuple[Array, Array]:
        def slope(free: Array, setting: Array) -> Array:
            height, gradient = jax.value_and_grad(self._height)(free, setting)
            return jnp.append(height, gradient)

        def bend(free: Array, vector: Array, setting: Array) -> Array:
            return -jax.jvp(lambda free: jax.grad(self._height)(free, setting), (free,), (vector,))[1]

        if self._programs is None:
            self._programs = compiled(slope, free, setting), compiled(bend, free, free, setting)
        return self._programs

    @functools.cached_property
    def _rounded(self) -> Node:
        hyperbola = lifted(lambda gap, width: jnp.sqrt(gap**2 + width**2))
        smooth = {node: hyperbola(node.inputs[0], variable(f"\0{k}", ())) for k, node in enumerate(self.kinks)}
        return self._freed(substitute([self.density], smooth))[0]

    def _height(self, free: Array, setting: Array) -> Array:
        labels, softness, usual_volumes, usual_gaps, rounding, jacobian = setting
        inputs = self._inputs(free, labels) | {f"\0{k}": width for k, width in enumerate(rounding)}
        density, *rest = evaluate([self._rounded, *self.log_jacobians.values(), *self._wall_gaps], inputs)
        shrinkages = [jnp.maximum(usual - now, 0) for usual, now in zip(usual_volumes, rest, strict=False)]
        padding = sum((each - jnp.tanh(each)).sum() for each in shrinkages)
        for usual, gap in zip(usual_gaps, rest[len(usual_volumes) :], strict=True):
            counts = (usual > 0) & (usual < jnp.inf) & (softness > 0)
            padding += jnp.log1p(jnp.where(counts, usual, 0) / jnp.where(counts, gap, 1)).sum()
        log_jacobian = sum(each.sum() for each in rest[: len(usual_volumes)])
        return density - softness * padding + jnp.where(jacobian, log_jacobian, 0.0)
