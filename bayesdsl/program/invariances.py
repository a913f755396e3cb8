"""Shifts, scalings, shears and rotations of whole sites that leave their products as they are (Liu and Sabatti, 2000).

In `slope * (ability - difficulty)` or `scores @ loadings`, only the priors fix the origin and the units of what is
latent, while a step of one site is held by all the rows. A move that keeps the product reads no row.

The sites are cut into parts, and a generator is a matrix that gives each part's velocity from the parts and a 1. Those
that keep the predictors are found at random points, which for analytic functions is a proof.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import linalg

from bayesdsl import thresholds
from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, lifted, multiply, sum_of
from bayesdsl.graph.element_dependence import dependence
from bayesdsl.graph.evaluate import Values, evaluate_on_host
from bayesdsl.graph.jacobian import is_sum
from bayesdsl.graph.jaxprs import apply
from bayesdsl.graph.node import Node, constant, ordered, reading, variable
from bayesdsl.language.statements import Site
from bayesdsl.numerics.arrays import Array, HostArray, positions
from bayesdsl.numerics.elementary import barrier
from bayesdsl.program import moves
from bayesdsl.program.moves import CHANCE, POINT, POSITION, SHIFT, Move
from bayesdsl.program.program import Program

_PRODUCTS = ("mul", "div", "dot_general")
_POINTS, _ROWS_COMPARED, _NUDGE, _FAINTEST = 3, 2000, 1e-7, 1e-6
_WIDEST = 50.0  # a rotation that keeps the priors too would widen its slice for ever


class _Part(NamedTuple):
    """A site, or one line along the long axis of a matrix."""

    site: Site
    places: HostArray


def keeping_products(program: Program, held: Collection[str]) -> Move | None:
    """Along each generator in turn, or along a few of them at random."""
    cuts = {name: _predictors(factor.terms) for name, factor in program.factors.items()}
    latent = _latent_sites(program, cuts.values())
    kept = {name: nodes for name, nodes in cuts.items() if _products(nodes, latent)}
    predictors = [node for nodes in kept.values() for node in nodes]
    names = set[str]().union(*(node.reads for node in predictors if _products([node], latent))) - set(held)
    parts = [part for name, site in program.sites.items() if name in names and _is_free(site) for part in _parts(site)]
    if not parts or len(parts) > thresholds.MOST_PARTS_OF_PRODUCTS:
        return None
    rng = np.random.default_rng(0)
    leaves = {min(node.reads): node for node in ordered(predictors) if node.op == "variable"}
    points = [{name: rng.uniform(0.5, 1.5, node.shape) for name, node in leaves.items()} for _ in range(_POINTS)]
    with np.errstate(all="ignore"):
        generators = [
            each
            for each in _with_rotations(list(_generators(parts, predictors, points)))
            if (_is_straight(each) or _is_rotation(each)) and _keeps(_Flows(parts, each[None]), predictors, points)
        ]
    if not generators:
        return None
    busy = set(held).union(*(program.factors[name].terms.reads for name in kept))
    flows = _with_parents(program, _Flows(parts, np.array(generators)), busy)
    stored, log_jacobian = flows.moved()
    values = {program.sites[name].variable: node for name, node in stored.items()}
    walls = [_walls(program.sites[name], node) for name, node in stored.items()]
    move = moves.along(program, moves.shift_of(values, stored, [log_jacobian, *walls], kept), _WIDEST)
    return replace(move, repeats=min(len(generators), thresholds.MOST_MOVES_OF_PRODUCTS))


def _predictors(terms: Node) -> list[Node]:
    """The last nodes that are made of sums and products of continuous sites. The terms read those through no other."""
    analytic: set[Node] = set()
    for node in (nodes := ordered([terms])):
        is_plain = node.op in _PRODUCTS or (node.op in ("exp", "sqrt") and len(node.reads) == 1)
        moving = [k for k, source in enumerate(node.inputs) if not source.is_constant]
        is_made = (is_plain or is_sum(node, moving)) and all(node.inputs[k] in analytic for k in moving)
        if node.reads and node.dtype == np.float64 and (node.op == "variable" or is_made):
            analytic.add(node)
    ends = [terms, *(source for node in nodes if node not in analytic for source in node.inputs)]
    return [node for node in dict.fromkeys(ends) if node in analytic]


def _products(predictors: Sequence[Node], names: Collection[str]) -> list[Node]:
    nodes = reading(predictors, names)
    return [node for node in nodes if node.op in _PRODUCTS and all(source.reads for source in node.inputs)]


def _latent_sites(program: Program, cuts: Iterable[Sequence[Node]]) -> set[str]:
    """Those whose elements are each multiplied by several unknowns. One scale is left to interweaving."""
    rows, multipliers = Counter[str](), Counter[str]()
    for predictors in cuts:
        largest: dict[str, tuple[int, int]] = {}
        for node in _products(predictors, program.sites):
            for own, other in (node.inputs, node.inputs[::-1]):
                for name in own.reads - other.reads if other.reads - program.given else ():
                    largest[name] = max(largest.get(name, (0, 0)), (other.size, max(node.size, own.size)))
        multipliers.update({name: sizes[0] for name, sizes in largest.items()})
        rows.update({name: sizes[1] for name, sizes in largest.items()})
    fewest, names = thresholds.FEWEST_LATENT_ELEMENTS, set(rows) - program.given
    return {name for name in names if multipliers[name] > 1 and rows[name] / 2 >= program.sites[name].size >= fewest}


def _is_free(site: Site) -> bool:
    support = site.support
    has_fixed_ends = all(end is None or end.is_constant for end in (support.low, support.high))
    return not support.is_discrete and support.joint is None and has_fixed_ends


def _parts(site: Site) -> list[_Part]:
    places = np.squeeze(positions(site.shape))
    if places.ndim < 2 or min(places.shape) > thresholds.MOST_PARTS_OF_PRODUCTS // 3:
        return [_Part(site, places.ravel())]
    short = places.ndim - 1 - int(np.argmin(places.shape[::-1]))
    return [_Part(site, line.ravel()) for line in np.moveaxis(places, short, 0)]


def _generators(parts: Sequence[_Part], predictors: list[Node], points: Sequence[Values]) -> Iterator[HostArray]:
    """A basis of those along which the predictors have no slope, as sparse as elimination makes it."""
    count = len(parts)
    entries = [(k, k) for k in range(count)] + [
        (k, j)
        for k, j in itertools.permutations(range(count + 1), 2)
        if k < count
        and parts[k].site.support.is_whole_line
        and (j == count or parts[k].places.size == parts[j].places.size > 1)
    ]

    def sampled(at: Values) -> HostArray:
        found = evaluate_on_host(predictors, at)
        return np.concatenate([each.flat[:: each.size // _ROWS_COMPARED + 1 | 1] for each in found])

    def nudged(at: Values, k: int, j: int) -> Values:
        moved = at[parts[k].site.name].copy()
        moved.flat[parts[k].places] += _NUDGE * (1 if j == count else at[parts[j].site.name].flat[parts[j].places])
        return {**at, parts[k].site.name: moved}

    slopes = np.hstack([np.array([sampled(nudged(at, *entry)) for entry in entries]) - sampled(at) for at in points])
    lengths = np.linalg.norm(slopes, axis=1)
    seen = {parts[k].site.name for k, _ in itertools.compress(entries, lengths > _FAINTEST * lengths.max())}
    if len(seen) < len({part.site.name for part in parts}):  # a term that rounds away here may matter elsewhere
        return
    slopes, lengths, entries = slopes[lengths > 0], lengths[lengths > 0], list(itertools.compress(entries, lengths))
    sizes, axes = np.linalg.eigh(slopes @ slopes.T / np.outer(lengths, lengths))
    if not len(null := axes[:, sizes < 1e-9].T):
        return
    pivots = np.sort(linalg.qr(null, pivoting=True)[2][: len(null)])
    for row in np.linalg.solve(null[:, pivots], null):
        weights, generator = np.where(np.abs(row) > 1e-3, row / lengths, 0), np.zeros((count + 1, count + 1))
        generator[*np.transpose(entries)] = np.round(12 * weights / weights[weights != 0][0]) / 12
        yield generator


def _with_rotations(generators: list[HostArray]) -> list[HostArray]:
    """Two opposite shears would turn the axes only as slowly as the priors let each of them go."""
    for k, j in itertools.combinations(range(len(generators)), 2):
        both = generators[k] + generators[j], generators[k] - generators[j]
        generators[j] = next(filter(_is_rotation, both), generators[j])
    return generators


def _is_straight(generator: HostArray) -> bool:
    """Whether each part is only scaled, or moves along others that stand still."""
    across = generator - np.diag(np.diag(generator))
    return not (np.abs(across) @ np.abs(generator)).any() and not (np.diag(generator) @ np.abs(across)).any()


def _is_rotation(generator: HostArray) -> bool:
    moving = generator.any(axis=0) | generator.any(axis=1)
    return not np.diag(generator).any() and np.array_equal(generator @ generator, -np.diag(moving.astype(float)))


@dataclass(frozen=True)
class _Flows:
    parts: Sequence[_Part]
    generators: HostArray

    def moved(self) -> tuple[dict[str, Node], Node]:
        """The sites after the time `SHIFT` along one generator, and the log Jacobian."""
        count, parts = len(self.generators), self.parts
        which = moves.position
        if count > thresholds.MOST_MOVES_OF_PRODUCTS:
            which = lifted(lambda chance: (chance * count).astype(int))(variable(CHANCE, ()))

        def chosen(table: HostArray) -> Node:
            return lifted(lambda table, which: table[which])(table, which) if count > 1 else constant(table[0])

        def factors(time: Array, rates: Array, is_turned: Array) -> tuple[Array, Array]:
            if not turned.any():
                return jnp.exp(time * rates), time
            return jnp.where(is_turned, jnp.cos(time), jnp.exp(time * rates)), jnp.where(
                is_turned.any(), jnp.sin(time), time
            )

        rates = np.diagonal(self.generators, axis1=1, axis2=2)[:, :-1]
        turned = np.array([_is_rotation(each) & each[:-1].any(axis=1) for each in self.generators])
        own, across = apply(factors, SHIFT, chosen(rates), chosen(turned))
        lines = [*(build.take(part.site.variable, part.places) for part in parts), constant(1.0)]
        velocities: dict[str, list[Node]] = {}
        owners = {part.site.name: np.zeros(part.site.shape, int) for part in parts}
        for k, part in enumerate(parts):
            weights = self.generators[:, k]
            velocity = sum_of(
                multiply(chosen(weights[:, j]), lines[j]) for j in np.flatnonzero(weights.any(axis=0)) if j != k
            )
            velocities.setdefault(part.site.name, []).append(build.broadcast(velocity, part.places.shape))
            owners[part.site.name].flat[part.places] = k
        stored = {}
        for site in {part.site.name: part.site for k, part in enumerate(parts) if self.generators[:, k].any()}.values():
            order = np.argsort(np.concatenate([part.places for part in parts if part.site is site]))
            velocity = build.take(build.join(velocities[site.name]), order.reshape(site.shape))
            stretch = build.take(own, _along_its_axes(owners[site.name]))
            stored[site.name] = add(multiply(site.variable, stretch), multiply(across, velocity))
        return stored, multiply(SHIFT, chosen(rates @ [part.places.size for part in parts]))


def _along_its_axes(owner: HostArray) -> HostArray:
    for axis in range(owner.ndim):
        owner = first if (owner == (first := owner.take([0], axis))).all() else owner
    return owner


def _keeps(flows: _Flows, predictors: list[Node], points: Sequence[Values]) -> bool:
    """On every row, to a tiny share of what the predictor varies by."""
    stored, at = flows.moved()[0], {**points[0], POINT: np.array([0.7]), POSITION: 0}
    moved = at | dict(zip(stored, evaluate_on_host(list(stored.values()), at), strict=True))
    found = zip(*(evaluate_on_host(predictors, each) for each in (at, moved, *points[1:])), strict=True)
    return all(
        (np.abs(new - old) <= 1e-9 * sum(np.abs(each - old) for each in rest)).all() for old, new, *rest in found
    )


def _with_parents(program: Program, flows: _Flows, busy: set[str]) -> _Flows:
    """The mean and the scale of a site go with it, or they would hold it as firmly as fixed ones."""
    parts, generators = list(flows.parts), flows.generators
    for k, (site, places) in enumerate(flows.parts):
        parameters: Mapping[str, Node] = program.factors[site.name].parameters
        for role in ("loc", "scale") if site.support.is_whole_line and places.size == site.size else ():
            node = build.core(parameters.get(role, constant(0.0)))
            if len(node.reads) != 1 or node.reads <= busy or not _is_free(parent := program.sites[min(node.reads)]):
                continue
            found = dependence(node, parent.variable, positive=role == "scale") if parent.size == 1 else None
            if found is not None and (form := found.form) is not None and form.is_monomial and form.power:
                generators = np.insert(np.insert(generators, -1, 0, axis=1), -1, 0, axis=2)
                generators[:, -2, -2] = generators[:, k, k] / form.power
                generators[:, -2, -1] = generators[:, k, -1] * (role == "loc" and node is parent.variable)
                parts.append(_Part(parent, np.zeros(1, int)))
                busy = busy | node.reads
    return _Flows(parts, generators)


def _walls(site: Site, value: Node) -> Node:
    low, high = site.support.low or constant(-np.inf), site.support.high or constant(np.inf)
    if site.support.is_whole_line:
        return constant(0.0)
    return lifted(lambda x, low, high: barrier(((x > low) & (x < high)).all()))(value, low, high)
