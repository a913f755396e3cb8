"""Metropolis-Hastings on the short vectors of many independent units, such as the respondents of a hierarchical logit.

The likelihood of each unit has a Gaussian stand-in, which warm-up fits to its gradients. With the Gaussian prior of the
moment, that gives the unit's conditional roughly. The proposal is a Crank-Nicolson step that leaves a Student t of that
shape unchanged (Kamatani, 2018), and the true likelihood tests it. Where the stand-in is good, it is a fresh draw.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesdsl import thresholds
from bayesdsl.graph import build
from bayesdsl.graph.blocks import LARGEST_BLOCK, Blocks, Products, rows_of
from bayesdsl.graph.evaluate import Values, evaluate, hoisted, substitute, work
from bayesdsl.graph.gradients import for_gradients
from bayesdsl.graph.node import Node, constant
from bayesdsl.kernels.gibbs import VARIATE_WORK
from bayesdsl.kernels.protocol import CALL_WORK, Kernel, State, States, Updates, accepts, for_chains
from bayesdsl.kernels.rules import Candidate, Draft
from bayesdsl.language.statements import Site
from bayesdsl.numerics import lockstep
from bayesdsl.numerics.arrays import Array, HostArray, positions
from bayesdsl.numerics.elementary import finite_or_impossible
from bayesdsl.numerics.random import RandomStream
from bayesdsl.numerics.small_matrices import added, back_substituted, eliminated, stacked
from bayesdsl.program.conditionals import gaussian
from bayesdsl.program.independence import ColourClass, Coupling
from bayesdsl.program.moves import grouped_conditional
from bayesdsl.program.program import Program
from bayesdsl.program.smoothness import roughness

_LEAST_FREEDOM = 10
_BEST_RATE = 0.3
_LONGEST_STEP = 4.0  # all from 1 up are fresh draws, so chance refusals in warm-up do not shorten them
_SHARE_OF_SHORT_STEPS = 0.1
_RIDGE = 1e-3


class _Walk(NamedTuple):
    """Vectors are (element, unit)."""

    point: Array
    likelihood: Array
    tried: Array
    """The two ends of the last proposal."""
    chance: Array


@dataclass(frozen=True)
class UnitMetropolis(Kernel):
    site: Site
    axis: int
    """That of the units."""
    precision: Products
    pull: Node
    """The gradient of the prior at zero."""
    likelihood: Node
    """Of each unit."""
    kind = "unit_metropolis"
    warmup = 400

    @property
    def _shape(self) -> tuple[int, int]:
        return self.site.size // self.likelihood.size, self.likelihood.size

    @property
    def _stands_still(self) -> bool:
        """Then the likelihood is kept from one sweep to the next."""
        return self.likelihood.reads == {self.site.name}

    @property
    def _tries(self) -> int:
        """More than one where they share a factorisation or a first score that costs as much."""
        shared = self._shape[0] ** 2 * self.site.size / work([self.likelihood]) + (not self._stands_still)
        return min(1 + int(shared), 4)

    def init(self, chains: Sequence[Values]) -> tuple[list[Updates], States]:
        size, count = self._shape
        return [{} for _ in chains], self._cleared(
            len(chains), np.zeros((size, size, count)), np.zeros((size, count)), np.ones(count)
        )

    def _cleared(self, chains: int, curvature: HostArray, pull: HostArray, step: HostArray) -> States:
        sums = for_chains(chains, moves=0 * curvature, turns=0 * curvature, places=0 * pull, slopes=0 * pull, count=0)
        kept = {"kept_at": np.nan * pull, "kept": 0 * step} if self._stands_still else {}
        own = for_chains(chains, curvature=curvature, pull=pull, step=step, accepted=0 * step, sweeps=0, **kept)
        return own | {"sums": sums}

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        (size, count), stream, name = self._shape, random.fork(), self.site.name
        others = np.delete(self.site.shape, self.axis)
        density = hoisted([self.likelihood if lockstep.is_on() else self._for_a_cpu], values, [name])

        def as_site(point: Array) -> Array:
            return jnp.moveaxis(point.reshape(*others, count), -1, self.axis)

        def likelihood(point: Array) -> Array:
            return finite_or_impossible(density({name: as_site(point)})[0])

        start, rows = jnp.moveaxis(values[name], self.axis, -1).reshape(size, count), self._factorised(values, state)
        is_kept = (state["kept_at"] == start).all() if self._stands_still else False

        def attempt(number: Array, walk: _Walk) -> _Walk:
            """Number 0 only scores the current point, so that the likelihood is compiled once."""
            random, is_a_try = stream.at(number), number > 0
            proposed, correction = _proposal(rows, state, walk.point, random)
            proposed, correction = lax.optimization_barrier((jnp.where(is_a_try, proposed, walk.point), correction))
            new = likelihood(proposed)
            accepted, chance = accepts(random, new - walk.likelihood + correction)
            accepted |= ~is_a_try
            moved = jnp.where(accepted, proposed, walk.point), jnp.where(accepted, new, walk.likelihood)
            return _Walk(*moved, (walk.point, proposed), chance)

        first = _Walk(start, state.get("kept", jnp.zeros(count)), (start, start), jnp.zeros(count))
        walk = lax.fori_loop(1 - lockstep.largest(1 - jnp.asarray(is_kept, int)), self._tries + 1, attempt, first)
        learn = functools.partial(_with_secants, likelihood, walk, state["sums"])
        step = state["step"] * jnp.exp(2 * adaptation_rate * (walk.chance - _BEST_RATE))
        return {name: as_site(walk.point)}, state | {
            **({"kept_at": walk.point, "kept": walk.likelihood} if self._stands_still else {}),
            "sums": lockstep.branch(adaptation_rate > 0, learn, state["sums"]),
            "step": jnp.clip(step, 1e-12, _LONGEST_STEP),
            "accepted": state["accepted"] + walk.chance,
            "sweeps": state["sweeps"] + 1,
        }

    @functools.cached_property
    def _for_a_cpu(self) -> Node:
        return for_gradients(self.likelihood)

    def _factorised(self, values: Values, state: State) -> list[Array]:
        nodes, structure = jax.tree.flatten((self.precision, self.pull))
        products, pull = jax.tree.unflatten(structure, evaluate(nodes, values))
        rows = rows_of([*products, (1.0, state["curvature"])], self._shape[0])
        return eliminated([jnp.vstack(pair) for pair in zip(rows, pull + state["pull"], strict=True)])

    def adapt(self, states: States, *, reshape: bool) -> States:
        curvature, pull = states["curvature"][0], states["pull"][0]
        sums = {name: each.sum(axis=0) for name, each in states["sums"].items()}
        if reshape and sums["count"]:
            fitted = _curvatures(*(np.moveaxis(each, -1, 0) for each in (curvature, sums["moves"], sums["turns"])))
            fitted = np.moveaxis(fitted, 0, -1)
            touching = (sums["slopes"] + (fitted * sums["places"]).sum(axis=1)) / sums["count"]
            is_sound = np.isfinite(touching).all(axis=0)
            curvature, pull = np.where(is_sound, fitted, curvature), np.where(is_sound, touching, pull)
        return self._cleared(len(states["step"]), curvature, pull, np.exp(np.log(states["step"]).mean(axis=0)))

    def work(self, states: States) -> float:
        size = self._shape[0]
        a_try = work([self.likelihood]) + (VARIATE_WORK + 2 * size) * self.site.size + 10 * CALL_WORK
        return size**2 * self.site.size / 2 + (self._tries + (not self._stands_still)) * a_try

    def report(self, states: States) -> dict[str, Any]:
        rate = states["accepted"].mean() / max(states["sweeps"].mean(), 1)
        return {"acceptance_rate": float(rate), "scale": float(np.median(np.minimum(states["step"], 1)))}


def _proposal(rows: list[Array], state: State, point: Array, random: RandomStream) -> tuple[Array, Array]:
    """And all of its log ratio but the likelihood's."""
    size, count = point.shape
    half = (_LEAST_FREEDOM + size + 1) // 2  # a whole number, so that the chi-square is a sum of exponentials
    white = stacked(added(row[i] * point[i] for i in range(j, size)) - row[-1] for j, row in enumerate(rows))
    before = 2 * half - size + added(white**2)
    spread = jnp.sqrt(before / (-2 * jnp.log(math.prod(random.uniform((half, count))))))
    step = jnp.minimum(state["step"], 1) * jnp.minimum(random.uniform((count,)) / _SHARE_OF_SHORT_STEPS, 1)
    white = jnp.sqrt(1 - step**2) * white + step * spread * random.normal(point.shape)
    white = lax.optimization_barrier(white)
    proposed = back_substituted(rows, [row[-1] + own for row, own in zip(rows, white, strict=True)])
    after, middle = 2 * half - size + added(white**2), (point + proposed) / 2
    slope = state["pull"] - added(state["curvature"][j] * middle[j] for j in range(size))
    return proposed, half * jnp.log(after / before) - (after - before) / 2 - added(slope * (proposed - point))


def _with_secants(likelihood: Callable[[Array], Array], walk: _Walk, sums: State) -> State:
    """How the gradient turned along the last proposal. One that was sure to be refused counts for nothing."""
    here, there = lax.map(jax.grad(lambda point: likelihood(point).sum()), jnp.stack(walk.tried))
    move, turn = (jnp.where(walk.chance > 0, each, 0) for each in (walk.tried[1] - walk.tried[0], here - there))
    weighted = walk.chance * move
    new = {"moves": move[:, None] * weighted, "turns": turn[:, None] * weighted, "places": walk.tried[0]}
    return jax.tree.map(jnp.add, sums, new | {"slopes": here, "count": 1})


def _curvatures(old: HostArray, moves: HostArray, turns: HostArray) -> HostArray:
    """By least squares, for a first axis of units. None is negative, and each stays as it was where nothing moved."""
    squares, identity = np.diagonal(moves, axis1=1, axis2=2), np.eye(old.shape[-1])
    is_seen = ((squares > 1e-200).all(axis=1) & np.isfinite(moves + turns).all(axis=(1, 2)))[:, None, None]
    root = np.linalg.cholesky(np.where(is_seen, moves + _RIDGE * squares[:, None] * identity, identity))
    inverse = np.linalg.inv(root)
    white = root.mT @ old @ root + root.mT @ np.where(is_seen, turns - old @ moves, 0) @ inverse.mT
    sizes, axes = np.linalg.eigh((white + white.mT) / 2)
    fitted = inverse.mT @ (axes * np.maximum(sizes, 0)[:, None]) @ axes.mT @ inverse
    return np.asarray((fitted + fitted.mT) / 2)


def independent_units(draft: Draft) -> Iterator[Candidate]:
    """For centred effects. Where the likelihood reads shared coefficients too, gradients follow the ridge better."""
    program = draft.program
    for name in draft.open:
        if _has_a_population(program, name) and (found := _units(program, name)) is not None:
            kernel = _kernel(program, name, *found)
            size, count = kernel._shape
            words = f"Metropolis on vectors of {size} under Gaussian stand-ins, {count:,} in parallel"
            yield Candidate.of([name], kernel, words)


def _has_a_population(program: Program, name: str) -> bool:
    site, prior = program.sites[name], program.factors[name]
    if len(site.shape) < 2 or max(site.shape) <= thresholds.MANY_ELEMENTS or prior.value is not site.variable:
        return False
    parents = prior.terms.reads - program.given - {name}
    shared = set[str]().union(*(child.terms.reads for child in program.children(name))) - program.given - {name}
    is_noise = all(program.sites[each].size == 1 and program.ranges[each][0] >= 0 for each in shared)
    return (
        site.is_proper
        and site.support.is_whole_line
        and (not shared or (bool(parents) and is_noise and not any(map(program.is_discrete, shared))))
        and gaussian.is_gaussian(Program(program.sites, {name: prior}), [name])
        and not roughness(program, [name])
    )


def _units(program: Program, name: str) -> tuple[int, ColourClass] | None:
    """An axis along which no term reads two places, unless every element stands alone."""
    site, coupling = program.sites[name], Coupling.of(program, [name])
    if coupling is None or (tied := coupling.components()).count == site.size:
        return None
    for axis, unit in enumerate(np.indices(site.shape).reshape(-1, site.size)):
        of_component, count = np.zeros(tied.count, int), site.shape[axis]
        of_component[tied.group] = unit
        is_many = count > thresholds.MANY_ELEMENTS and site.size <= LARGEST_BLOCK * count
        if is_many and (of_component[tied.group] == unit).all():
            return axis, coupling.in_groups(unit)
    return None


def _kernel(program: Program, name: str, axis: int, units: ColourClass) -> UnitMetropolis:
    site, prior = program.sites[name], Program(program.sites, {name: program.factors[name]})
    blocks = Blocks(np.moveaxis(positions(site.shape), axis, -1).reshape(-1, units.count), np.zeros(0, int))
    slope = gaussian.gradient(prior.conditional([name]), [site.variable])
    (pull,) = substitute([blocks.gathered(slope)], {site.variable: constant(np.zeros(site.shape))})
    rows = {other: index for other, index in units.source_indices.items() if other != name}
    likelihood = grouped_conditional(program, [name], ColourClass(units.group, units.count, rows))
    precision = blocks.entries(gaussian.precision_of(prior, [name]), 0)
    return UnitMetropolis(site, axis, precision, build.broadcast(pull, blocks.places.shape), likelihood)
