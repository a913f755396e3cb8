"""What is maximised: the posterior density or the likelihood, as a function of unconstrained coordinates.

Newton's method needs a smooth function. So bounds and inequality constraints get a barrier, and each absolute value
becomes a hyperbola. Both are in proportion to a `smoothing` that the search takes to zero, as an interior-point method
does (Fiacco and McCormick, 1968).
"""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesdsl.approximate.density import ParameterDensity
from bayesdsl.approximate.differences import DifferencedHessian
from bayesdsl.graph.algebra import lifted, simplify, subtract, sum_of
from bayesdsl.graph.compiled import compiled
from bayesdsl.graph.evaluate import evaluate, evaluate_on_host, substitute
from bayesdsl.graph.jit import Jitted
from bayesdsl.graph.node import Node, constant, ordered, variable
from bayesdsl.language.statements import Factor, steps_of
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.elementary import barrier
from bayesdsl.numerics.optimize import Objective
from bayesdsl.program.smoothness import is_open_ended
from bayesdsl.program.transforms import ChangeOfVariables, transform_of

_ORDER = {"gt": 1, "ge": 1, "lt": -1, "le": -1}
_CONJUNCTIONS = ("and", "reduce_and", "broadcast", "broadcast_in_dim", "reshape")
_REACH = 7.0
"""How far one climb may take a site that a loop reads: in e-folds, or if it has no bound, in times its own size."""
_LONGEST_DIFFERENCE = 0.01
"""In a coordinate that stretches a site's bounds to infinity."""

SiteValues = dict[str, HostArray]


class Position(NamedTuple):
    unconstrained: HostArray
    discrete: SiteValues

    def moved_to(self, unconstrained: HostArray) -> "Position":
        return Position(unconstrained, self.discrete)


class Edge(NamedTuple):
    """Where two expressions are equal. For an inequality constraint, `above` must be the greater."""

    above: Node
    below: Node

    @property
    def gap(self) -> Node:
        return subtract(self.above, self.below)


class ModeTarget:
    def __init__(self, density: ParameterDensity) -> None:
        self.statements, self.program, self.sites = density.statements, density.program, density.sites
        self.noun = "posterior density" if density.priors else "likelihood"
        self.continuous = {name: site for name, site in self.sites.items() if not site.support.is_discrete}
        self.discrete = [name for name in self.sites if name not in self.continuous]
        # A prior that is dropped still leaves its support.
        dropped = [] if density.priors else [self.program.factors[name] for name in self.sites]
        dropped += [self.program.factors.get(steps_of(each.name), each) for each in dropped]
        supports = dict.fromkeys(each.support.holds for each in dropped if each.support.holds.reads <= set(self.sites))
        self.log_density = sum_of([density.log, *(lifted(jnp.sum)(lifted(barrier)(holds)) for holds in supports)])
        kept = [each.terms for each in self.statements.factors.values() if density.priors or each.role != "prior"]
        self._declared = None if density.gaps else [each for each in kept if each.reads <= set(self.sites)]
        self.inequalities = _inequalities(density.factors, set(self.continuous))
        self.kinks = _kinks(self.log_density, set(self.continuous))
        self._block = block = ChangeOfVariables.of(list(self.continuous.values())) if self.continuous else None
        sizes = [transform_of(site).unconstrained.size for site in self.continuous.values()]
        self.site_of = np.repeat(list(self.continuous), sizes)
        """The site of each unconstrained coordinate."""
        log_jacobians = zip(self.continuous, block.log_jacobians if block else [], strict=True)
        self.log_jacobians = {name: node for name, node in log_jacobians if node.reads}
        """Of the sites that have bounds."""
        nodes = ordered([each.terms for each in self.program.factors.values() if each.terms.reads & set(self.sites)])
        self.has_exact_hessian = not any("custom_vjp_call" in node.ops or is_open_ended(node) for node in nodes)
        self.looped = set[str]().union(*(node.reads for node in nodes if is_open_ended(node))) & set(self.continuous)
        """The sites that a loop of unknown length reads. A wild value could keep an ODE solver going for ever."""
        self._slacks = self._unconstrained([edge.gap for edge in self.inequalities])
        self._kink_gaps = self._unconstrained([edge.gap for edge in self.kinks.values()])

    @property
    def needs_smoothing(self) -> bool:
        return bool(self.log_jacobians or self.inequalities or self.kinks)

    def values(self, position: Position) -> SiteValues:
        stored = self._block.stored if self._block else {}
        found = dict(zip(stored, self._at(stored.values(), position), strict=True)) | position.discrete
        return {name: np.array(found[name]) for name in self.sites}

    def log_density_at(self, values: SiteValues) -> float:
        """On an end of a range too, where the program may take 0 log 0. The terms as declared then stand in."""
        found = float(evaluate_on_host([self.log_density], values)[0])
        if np.isnan(found) and self._declared is not None:
            return float(sum(each.sum() for each in evaluate_on_host(self._declared, values)))
        return found

    def position(self, values: Mapping[str, HostArray]) -> Position:
        unconstrained = evaluate_on_host([self._block.inverse], values)[0] if self._block else np.zeros(0)
        return Position(unconstrained, {name: values[name] for name in self.discrete})

    def log_jacobians_at(self, position: Position) -> SiteValues:
        """Each falls without limit as its site nears a bound."""
        return dict(zip(self.log_jacobians, self._at(self.log_jacobians.values(), position), strict=True))

    def jacobian(self, position: Position) -> HostArray:
        """Of the continuous sites, flattened end to end, by the unconstrained coordinates."""
        nodes = self._unconstrained([site.variable for site in self.continuous.values()])
        name = self._smoothed.coordinates

        def flat(point: Array, discrete: SiteValues) -> Array:
            return jnp.concatenate([each.ravel() for each in evaluate(nodes, discrete | {name: point})])

        return np.asarray(compiled(jax.jacfwd(flat), *position)(*position))

    def kink_scales(self, position: Position) -> list[HostArray]:
        """The usual size of what each absolute value is taken of."""
        gaps = self._at(self._kink_gaps, position)
        return [np.asarray(np.nan_to_num(np.abs(gap), posinf=0).mean() or 1.0) for gap in gaps]

    def objective(
        self, near: Position, smoothing: float = 0.0, scales: list[HostArray] | None = None, *, jacobian: bool = False
    ) -> Objective:
        """The barriers level off beyond `near`, so that they push nothing to infinity.

        `scales` are those of the kinks. With `jacobian`, it is the density of the unconstrained coordinates.
        """
        log_jacobians, slacks = self._at(self.log_jacobians.values(), near), self._at(self._slacks, near)
        widths = [np.asarray(max(smoothing, 1e-12) * scale) for scale in scales or self.kink_scales(near)]
        setting = near.discrete, np.asarray(smoothing), log_jacobians, slacks, widths, np.asarray(jacobian)
        setting = jax.device_put(setting)
        is_bounded, centre = np.isin(self.site_of, list(self.log_jacobians)), near.unconstrained
        reach = _REACH * np.where(is_bounded, 1, 1 + np.abs(centre))
        reach = np.where(np.isin(self.site_of, list(self.looped)), reach, np.inf)

        def on_host(point: HostArray) -> tuple[float, HostArray]:
            if self.looped and not (np.abs(point - centre) <= reach).all():
                return -np.inf, np.full(point.size, np.nan)
            both = np.asarray(self._value_and_grad(point, setting))
            return float(both[0]), both[1:]

        if self.has_exact_hessian:
            return Objective(on_host, lambda point, vector: np.asarray(self._hvp(point, vector, setting)))
        longest = np.where(is_bounded, _LONGEST_DIFFERENCE, np.minimum(reach / 100, 1e100))
        return Objective(on_host, DifferencedHessian(lambda point: on_host(point)[1], longest))

    def _at(self, nodes: Iterable[Node], position: Position) -> list[HostArray]:
        return evaluate_on_host(list(nodes), self._inputs(position))

    def _inputs(self, position: Position) -> dict[str, Array]:
        return position.discrete | ({self._block.name: position.unconstrained} if self._block else {})

    def _unconstrained(self, nodes: list[Node]) -> list[Node]:
        return simplify(substitute(nodes, self._block.values if self._block else {}))

    @functools.cached_property
    def _value_and_grad(self) -> Jitted:
        """The setting is an argument, so that two programs serve every start and every stage."""
        return Jitted(self._smoothed.value_and_grad)

    @functools.cached_property
    def _hvp(self) -> Jitted:
        return Jitted(self._smoothed.hvp)

    @functools.cached_property
    def _smoothed(self) -> "_Smoothed":
        hyperbola = lifted(lambda gap, width: jnp.sqrt(gap**2 + width**2))
        smooth = {node: hyperbola(node.inputs[0], variable(f"\0{k}", ())) for k, node in enumerate(self.kinks)}
        (without_kinks,) = self._unconstrained(substitute([self.log_density], smooth))
        name = self._block.name if self._block else ""
        return _Smoothed(name, without_kinks, list(self.log_jacobians.values()), self._slacks)


class _Smoothed(NamedTuple):
    """All that the compiled programs read, so that they are found again without tracing."""

    coordinates: str
    log_density: Node
    log_jacobians: list[Node]
    slacks: list[Node]

    def value_and_grad(self, point: Array, setting: Array) -> Array:
        return jnp.append(*jax.value_and_grad(self._at)(point, setting))

    def hvp(self, point: Array, vector: Array, setting: Array) -> Array:
        return -jax.jvp(lambda point: jax.grad(self._at)(point, setting), (point,), (vector,))[1]

    def _at(self, point: Array, setting: Array) -> Array:
        discrete, smoothing, usual_log_jacobians, usual_slacks, widths, jacobian = setting
        inputs = discrete | {self.coordinates: point} | {f"\0{k}": width for k, width in enumerate(widths)}
        log_density, *rest = evaluate([self.log_density, *self.log_jacobians, *self.slacks], inputs)
        log_jacobians, slacks = rest[: len(self.log_jacobians)], rest[len(self.log_jacobians) :]
        falls = [jnp.maximum(usual - now, 0) for usual, now in zip(usual_log_jacobians, log_jacobians, strict=True)]
        penalty = sum((each - jnp.tanh(each)).sum() for each in falls)
        for usual, slack in zip(usual_slacks, slacks, strict=True):
            counts = (usual > 0) & (usual < jnp.inf) & (smoothing > 0)
            penalty += jnp.log1p(jnp.where(counts, usual, 0) / jnp.where(counts, slack, 1)).sum()
        return log_density - smoothing * penalty + jnp.where(jacobian, sum(each.sum() for each in log_jacobians), 0.0)


def _inequalities(factors: Iterable[Factor], unknowns: set[str]) -> list[Edge]:
    """Those that data, parameters and factors impose, beyond each site's own support."""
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


def _kinks(log_density: Node, unknowns: set[str]) -> dict[Node, Edge]:
    """Each absolute value that makes a corner: not one in a test, in a log, or in `logaddexp` beside its maximum."""
    nodes = ordered([log_density], lambda node: node.dtype != bool)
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
