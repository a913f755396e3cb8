"""Moves of several sites together. Each is a change of variables with its Jacobian, and then a standard kernel.

- Interweaving (Yu and Meng, 2011). With effects held fixed, a scale crawls when the data say little about each effect;
  with standardised effects held fixed, it crawls when they say much. A model is written in one of the two forms, and a
  slice in the other is added.
- A shift along a ridge: a coefficient goes up, the effects that it is confounded with go down, and the fit stays.
- A shear: coefficients and group effects trade off wherever predictors differ between groups, so the effects follow.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from scipy import sparse

from bayesdsl import thresholds
from bayesdsl.errors import quoted
from bayesdsl.graph.algebra import add, lifted, multiply
from bayesdsl.graph.element_dependence import dependence
from bayesdsl.graph.evaluate import Values, evaluate, evaluate_on_host, substitute
from bayesdsl.graph.jacobian import is_affine
from bayesdsl.graph.linear import linear_form
from bayesdsl.graph.node import Node, constant, reading, variable
from bayesdsl.kernels.adaptation import BlockTarget
from bayesdsl.kernels.metropolis import BlockMetropolis, fitted_metropolis, suits_a_fitted_proposal
from bayesdsl.kernels.protocol import Kernel, State, States, Updates, for_chains, of_chains, stacked
from bayesdsl.kernels.rules import Candidate, Draft, JointMove, before
from bayesdsl.kernels.slice import SliceSampler
from bayesdsl.language.statements import Site
from bayesdsl.numerics import lockstep
from bayesdsl.numerics.arrays import Array, HostArray, positions
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program import moves
from bayesdsl.program.effects import centred, effects_of, non_centred, scaled_by
from bayesdsl.program.invariances import keeping_products
from bayesdsl.program.moves import POINT, Move
from bayesdsl.program.program import Program
from bayesdsl.program.transforms import ChangeOfVariables, transform_of
from bayesdsl.results.nested_rhat import start_count

_SHEAR = "\0shear"
_NUDGE = 0.02  # of a spread, for finite differences
_WINDOWS_TO_SEEK_MODE = 2  # the first mode was sought with the effects at their starts, so it is sought again
_LEAST_SHARE = 0.05  # it must still be made now and then, for the neck of a funnel that warm-up did not visit
_WIDEST_LOG_STEP = 5.0  # from a poor start a slice could reach scales so small that the effects lose all their digits


@dataclass(frozen=True)
class Interweaving(Kernel):
    """A site's own step, with a move in the other form that is made as often as it pays."""

    extra: SliceSampler
    own: Kernel
    coordinate: Node
    """The site in unconstrained coordinates, in which the two moves' squared jumps are compared."""

    @property
    def main(self) -> Kernel:
        return self.own.main

    @property
    def warmup(self) -> int:  # type: ignore[override]
        return max(self.extra.warmup, self.own.warmup)

    def init(self, chains: Sequence[Values]) -> tuple[list[Updates], States]:
        updates, own = self.own.init(chains)
        return updates, (self.extra.init(chains)[1], own, for_chains(len(chains), share=1, jumps=np.zeros(2)))

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        extra, own, tuning = state
        stream, unmoved = random.fork(), {name: values[name] for name in self.extra.move.results}
        is_made = (random.uniform() < tuning["share"]) | (adaptation_rate > 0)
        first, extra = lockstep.branch(
            is_made, lambda: self.extra.step(values, extra, stream, adaptation_rate), (unmoved, extra)
        )
        second, own = self.own.step({**values, **first}, own, random.fork(), adaptation_rate)
        places = [
            evaluate([self.coordinate], {**values, **moved})[0].reshape(())
            for moved in (unmoved, first, first | second)
        ]
        jumps = tuning["jumps"] + (adaptation_rate > 0) * jnp.diff(jnp.stack(places)) ** 2
        return first | second, (extra, own, tuning | {"jumps": jumps})

    def adapt(self, states: States, *, reshape: bool) -> States:
        extra, own, tuning = states
        by_extra, by_own = tuning["jumps"].sum(axis=0)
        share = tuning["share"][0]
        if by_own > 0:
            share = np.clip(by_extra / by_own, _LEAST_SHARE, 1)
        tuning = for_chains(len(tuning["share"]), share=share, jumps=np.zeros(2))
        return self.extra.adapt(extra, reshape=reshape), self.own.adapt(own, reshape=reshape), tuning

    def for_many_chains(self) -> Kernel:
        return Interweaving(self.extra.for_many_chains(), self.own.for_many_chains(), self.coordinate)

    def after_divergences(self, states: States) -> States | None:
        careful = self.own.after_divergences(states[1])
        return None if careful is None else (states[0], careful, states[2])

    def work(self, states: States) -> float:
        if states is None:
            return self.extra.work(None) + self.own.work(None)
        return float(states[2]["share"][0]) * self.extra.work(states[0]) + self.own.work(states[1])

    def has_long_tails(self, states: States) -> bool:
        return self.own.has_long_tails(states[1])

    def report(self, states: States) -> dict[str, Any]:
        return self.own.report(states[1])


@dataclass(frozen=True)
class JointMetropolis(Kernel):
    """Metropolis on a small block, with group effects that follow it as their conditional modes would.

    Any fixed shear is valid, since it keeps volume; warm-up takes it from the Hessian.
    """

    metropolis: BlockMetropolis
    effects: Move
    """All the effects in parallel. It is not made: its densities give the curvature."""
    kind = BlockMetropolis.kind
    warmup = BlockMetropolis.warmup

    def init(self, chains: Sequence[Values]) -> tuple[list[Updates], States]:
        shear = np.zeros((self.effects.density.size, self.metropolis.target.size))
        updates, own = self.metropolis.init([{**values, _SHEAR: shear} for values in chains])
        latest = stacked([{name: np.asarray(value)[None] for name, value in self._read(at).items()} for at in chains])
        updates = [{name: moved[name] for name in moved if name not in self.effects.results} for moved in updates]
        return updates, (own, for_chains(len(chains), shear=shear, windows=0), latest)

    def _read(self, values: Values) -> Updates:
        names = (self.effects.density.reads | self.metropolis.target.others) - {POINT, _SHEAR}
        return {name: values[name] for name in names}

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        own, tuning, _ = state
        updates, own = self.metropolis.step({**values, _SHEAR: tuning["shear"]}, own, random, adaptation_rate)
        return updates, (own, tuning, self._read({**values, **updates}))

    def adapt(self, states: States, *, reshape: bool) -> States:
        own, tuning, latest = states
        if not reshape:
            return self.metropolis.adapt(own, reshape=False), tuning, latest
        count = len(own["cholesky"])
        chains = [of_chains(latest, k) for k in range(start_count(count))]
        curvatures, cross_derivatives = map(np.array, zip(*map(self._hessian, chains, own["cholesky"]), strict=True))
        shear = -cross_derivatives.sum(axis=0) / curvatures.sum(axis=0)
        shear, windows = np.where((curvatures < 0).all(axis=0) & np.isfinite(shear), shear, 0), tuning["windows"][0]
        if windows < _WINDOWS_TO_SEEK_MODE:
            own = self.metropolis.init([{**values, _SHEAR: shear} for values in chains])[1]
            own = of_chains(own, np.arange(count) % len(chains))
        else:
            own = self.metropolis.adapt(own, reshape=True)
        return own, for_chains(count, shear=shear, windows=windows + 1), latest

    def _hessian(self, values: Values, cholesky: HostArray) -> tuple[HostArray, HostArray]:
        """The log density's second derivatives in each effect, and in it and each of the block's coordinates."""
        target = self.metropolis.target
        values = {**values, _SHEAR: np.zeros((self.effects.density.size, target.size))}
        current, unconstrained = evaluate_on_host([self.effects.current, target.block.inverse], values)
        nudge = _NUDGE * current.std()

        def derivative(unconstrained: HostArray, side: int) -> HostArray:
            at = {**values, **target.sites(values, unconstrained, evaluate_on_host)}
            near, far = (
                evaluate_on_host([self.effects.density], {**at, POINT: current + k * nudge})[0] for k in (0, side)
            )
            return np.asarray((far - near) / (side * nudge))

        here = derivative(unconstrained, 1)
        along = np.column_stack([(derivative(unconstrained + _NUDGE * axis, 1) - here) / _NUDGE for axis in cholesky.T])
        return (here - derivative(unconstrained, -1))[:, None] / nudge, along @ np.linalg.inv(cholesky)

    def work(self, states: States) -> float:
        return self.metropolis.work(states and states[0])

    def has_long_tails(self, states: States) -> bool:
        return self.metropolis.has_long_tails(states[0])

    def report(self, states: States) -> dict[str, Any]:
        return self.metropolis.report(states[0])


def interweave(draft: Draft) -> Iterator[JointMove]:
    """Give each scale or mean of random effects a second move, in the form that the model was not written in."""
    program = draft.program
    for step in draft.extensible:
        for name in () if step.transition.main.follows_gradient else step.sites:
            shifted = set(effects_of(program, name, "loc")) - set(step.sites)  # those drawn with a mean need no move
            moving = sorted(shifted.union(effects_of(program, name, "scale")), key=list(program.sites).index)
            if (change := non_centred(program, name, moving) or centred(program, name)) is None:
                continue
            is_a_scale = bool(scaled_by(program, name))
            extra = SliceSampler(moves.along(program, change, _WIDEST_LOG_STEP if is_a_scale else np.inf))
            added_to = functools.partial(Interweaving, extra, coordinate=transform_of(program.sites[name]).inverse)
            words = f"'{name}' also moves with {quoted(other for other in change.stored if other != name)}"
            yield JointMove(change.stored, name, added_to, f"{words} against a funnel" if is_a_scale else words)


def shift_along_ridges(draft: Draft) -> Iterator[JointMove]:
    """An intercept and group effects that are updated apart can trade off against each other only slowly."""
    program = draft.program
    for step in draft.extensible:
        for effects in [name for name in step.sites if program.sites[name].size >= thresholds.FEWEST_EFFECTS_TO_MOVE]:
            apart = program.neighbours(effects) - set(step.sites)
            for name, site in program.sites.items():
                is_smaller = name in apart and site.size < program.sites[effects].size
                if is_smaller and (changes := _ridge_shifts(program, name, effects)):
                    slices = [SliceSampler(moves.along(program, change)) for change in changes]
                    yield JointMove(
                        [name, effects], effects, before(*slices), f"'{effects}' also moves against '{name}'"
                    )


def shift_and_scale_products(draft: Draft) -> Iterator[JointMove]:
    """The rows hold each factor of a product far more firmly than the priors hold their common origin and units."""
    if (move := keeping_products(draft.program, draft.held)) is None:
        return
    if hosts := [name for step in draft.extensible for name in step.sites if name in move.results]:
        words = f"{quoted(move.results)} also shift and scale together, keeping their products"
        yield JointMove(
            move.results, max(hosts, key=lambda name: draft.program.sites[name].size), before(SliceSampler(move)), words
        )


def sheared_block(draft: Draft, names: list[str], marginal: Node | None) -> Candidate | None:
    """Metropolis on a small block, followed by the largest site of independent effects that it is tied to."""
    program, tied = draft.program, set[str]().union(*map(draft.program.neighbours, names))
    parallel = {
        name: step.parallel_move
        for step in draft.steps
        if step.parallel_move is not None
        and (name := step.sites[0]) in tied
        and program.sites[name].size >= thresholds.FEWEST_EFFECTS_TO_MOVE
        and program.sites[name].support.is_whole_line
    }
    if marginal is not None or not parallel or not draft.may_seek_modes_again:
        return None
    plain = BlockTarget.of(program, names)
    if not suits_a_fitted_proposal(plain) or not plain.block.inverse.reads <= set(names):
        return None
    site, block = program.sites[min(parallel, key=lambda name: (-program.sites[name].size, name))], plain.block
    moved = lifted(lambda old, shear, jump: old + jnp.reshape(shear @ jump, site.shape))(
        site.variable,
        variable(_SHEAR, (site.size, block.unconstrained.size)),
        lifted(jnp.subtract)(block.unconstrained, block.inverse),
    )
    block = replace(block, values=block.values | {site.variable: moved}, stored=block.stored | {site.name: moved})
    target = BlockTarget(block, moves.log_density_along(program, block))
    step = fitted_metropolis(draft, names, target).noting(f"'{site.name}' follows")
    return replace(step, transition=JointMetropolis(cast(BlockMetropolis, step.transition), parallel[site.name]))


def _ridge_shifts(program: Program, name: str, effects_name: str) -> list[ChangeOfVariables]:
    """A shift for each element whose predictor, as for an intercept, is constant within the effects' groups."""
    site, effects = program.sites[name], program.sites[effects_name]
    names = {name, effects_name}
    if not (site.support.is_whole_line and effects.support.is_whole_line):
        return []
    shared = [factor for factor in program.blanket(names) if factor.name not in names and names <= factor.terms.reads]
    predictor = _meeting_point(program, [factor.terms for factor in shared], names)
    if predictor is None:
        return []
    matrices = linear_form(predictor).matrices
    features = [feature for feature in matrices if feature.reads & names and feature is not site.variable]
    if site.variable not in matrices or len(features) != 1 or name in features[0].reads:
        return []
    slope = _own_slope(features[0], effects)
    if slope is None:
        return []
    found = []
    for element, direction in _ridges(matrices[site.variable], matrices[features[0]])[: thresholds.MOST_RIDGES]:
        along = (positions(site.shape) == element).astype(float)
        against = lifted(lambda direction, slope: -direction / slope)(direction.reshape(effects.shape), slope)
        stored = {
            name: add(site.variable, multiply(moves.SHIFT, along)),
            effects_name: add(effects.variable, multiply(moves.SHIFT, against)),
        }
        values = {program.sites[each].variable: node for each, node in stored.items()}
        found.append(moves.shift_of(values, stored, [], (factor.name for factor in shared)))
    return found


def _meeting_point(program: Program, roots: list[Node], names: set[str]) -> Node | None:
    """The one affine node through which these terms read the sites."""
    live = reading(roots, names)
    affine = {node for node in live if is_affine(node, program.layout(names))}
    edge = {source for node in live if node not in affine for source in node.inputs if source in affine}
    edge |= affine.intersection(roots)
    joint = [node for node in live if node in affine and names <= node.reads]
    for node in joint:  # inputs come first, so this finds the earliest that will do
        if not any(each.reads & names for each in substitute(list(edge), {node: constant(np.zeros(node.shape))})):
            return node if node.size > 1 else None
    return None


def _own_slope(feature: Node, effects: Site) -> Node | None:
    found = dependence(feature, effects.variable)
    if found is None or found.form is None or feature.shape != effects.shape:
        return None
    return (
        found.form.slope
        if found.source_index.is_constant and (found.source_index.value == positions(effects.shape)).all()
        else None
    )


def _ridges(design: sparse.csr_array, groups: sparse.csr_array) -> list[tuple[int, HostArray]]:
    """The columns of the design that the groups' columns add up to, with the weights."""
    if np.diff(groups.indptr).max() > 1:
        return []
    squares, found = np.asarray(groups.power(2).sum(axis=0)), []
    for element in range(design.shape[1]):
        column = design[:, [element]].toarray().ravel()
        direction = groups.T @ column / np.where(squares > 0, squares, 1)
        if column.any() and np.allclose(groups @ direction, column, rtol=1e-12, atol=0):
            found.append((element, direction))
    return found
