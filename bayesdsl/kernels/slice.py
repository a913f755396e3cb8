"""Slice sampling (Neal, 2003) by shrinkage alone.

The first interval is several times wider than the conditional, with a heavy-tailed random factor. Shrinking costs only
the logarithm of any excess, so there is no stepping out, and one loop serves all elements.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesdsl import thresholds
from bayesdsl.graph.evaluate import Values, evaluate, hoisted, work
from bayesdsl.graph.node import Node
from bayesdsl.kernels.adaptation import BlockTarget
from bayesdsl.kernels.metropolis import BlockMetropolis
from bayesdsl.kernels.protocol import CALL_WORK, InOrder, Kernel, State, States, Updates, for_chains, repeated
from bayesdsl.kernels.rules import Candidate, Draft
from bayesdsl.numerics import lockstep
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.elementary import finite_or_impossible
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program import moves
from bayesdsl.program.effects import scaled_by
from bayesdsl.program.local_scales import against_local_scales, local_scales, with_coefficients_held
from bayesdsl.program.moves import CHANCE, POINT, Move
from bayesdsl.program.program import Program
from bayesdsl.program.smoothness import roughness

_MOST_SHRINKS = 200
_BRIEF_SHRINKS = 10
_NARROW_SHARE = 0.125  # of brief tries start far narrower, to reach the neck of a funnel
_WIDEST = 1e15  # whole numbers are still exact, and an improper posterior runs away slowly enough to be seen
_LOG_RANGE_OF_FLOATS = 700.0


@dataclass(frozen=True)
class SliceSampler(Kernel):
    move: Move
    is_brief: bool = False
    """It gives up after a few shrinks and stays put, which is as valid: the way back takes as many."""
    narrowest: float = 0.0
    """However small the tuned width. A brief slice has too few shrinks for that."""
    kind = "slice"
    warmup = 200

    def for_many_chains(self) -> "SliceSampler":
        return SliceSampler(self.move, is_brief=True)

    @property
    def _width_in_jumps(self) -> float:
        """Many elements wait for the slowest, so for them a narrower start pays."""
        return 14.0 if self.move.density.size == 1 else 7.0

    def init(self, chains: Sequence[Values]) -> tuple[list[Updates], States]:
        blank = np.zeros((self.move.repeats, self.move.density.size))
        kept = {"point": blank, "stored_as": blank + np.nan} if self.move.may_round else {}
        return [{} for _ in chains], for_chains(len(chains), width=blank + 4, jumps=blank, weight=blank, **kept)

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        move = self.move

        def once(values: Values, state: State, random: RandomStream) -> tuple[Updates, State]:
            values = {**values, CHANCE: random.uniform()}
            (current,) = evaluate([move.current], values)
            if move.may_round:
                current = jnp.where(current == state["stored_as"], state["point"], current)
            point, jump = self._slice(values, current, state["width"], random)
            updates = dict(
                zip(move.results, evaluate(list(move.results.values()), {**values, POINT: point}), strict=True)
            )
            stretch = 1 + adaptation_rate * 0.7 * (jnp.minimum(self._width_in_jumps * jump / state["width"], 6) - 1)
            weight = jnp.where(adaptation_rate > 0, adaptation_rate**-2, 0)  # the end of a window counts most
            state = {
                "width": jnp.minimum(state["width"] * stretch, _WIDEST),
                "jumps": state["jumps"] + weight * jump,
                "weight": state["weight"] + weight,
            }
            if move.may_round:
                state |= {"point": point, "stored_as": evaluate([move.current], {**values, **updates})[0]}
            return updates, state

        return repeated(move.repeats, once, move.results, values, state, random)

    def _slice(self, values: Values, current: Array, width: Array, random: RandomStream) -> tuple[Array, Array]:
        """A new point, and how far it is from the old. An integer k stands for the interval from k to k + 1."""
        shape, stream = self.move.density.shape, random.fork()
        density = hoisted([self.move.density], values, [POINT])
        rounded = jnp.floor if self.move.is_integer else lambda x: x
        level = finite_or_impossible(density({POINT: current})[0]) + jnp.log(random.uniform(shape))
        current = current + random.uniform(shape) if self.move.is_integer else current
        width = jnp.minimum(jnp.maximum(width, self.narrowest) * lax.rsqrt(random.uniform(shape)), self.move.widest)
        if self.is_brief:
            width *= jnp.minimum(random.uniform(shape) / _NARROW_SHARE, 1) ** 4
        low = current - width * random.uniform(shape)

        def shrink(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            count, low, high, found, done = carry
            trial = low + (high - low) * stream.at(count).uniform(shape)
            score = density({POINT: rounded(trial)})[0]
            inside = ((score > level) & (score < jnp.inf)) | (trial == current)
            low, high = jnp.where(trial < current, trial, low), jnp.where(trial < current, high, trial)
            return count + 1, low, high, jnp.where(inside & ~done, trial, found), done | inside

        start = (0, low, low + width, current, jnp.zeros(shape, bool))
        most = _BRIEF_SHRINKS if self.is_brief else _MOST_SHRINKS
        if self.is_brief and lockstep.is_on():
            found = lax.fori_loop(0, most, lambda _, carry: shrink(carry), start)[3]
        else:
            found = lax.while_loop(lambda carry: (carry[0] < most) & ~carry[-1].all(), shrink, start)[3]
        return rounded(found), jnp.abs(found - current)

    def adapt(self, states: States, *, reshape: bool) -> States:
        jumps, weight, width = states["jumps"].sum(axis=0), states["weight"].sum(axis=0), states["width"].mean(axis=0)
        width = np.minimum(np.where(jumps > 0, self._width_in_jumps * jumps / weight, width), _WIDEST)
        return states | for_chains(len(states["width"]), width=width, jumps=0 * width, weight=0 * width)

    def work(self, states: States) -> float:
        evaluations = 4.5 + 1.2 * np.log(self.move.density.size)
        inner = work([self.move.density], [POINT]) + 10 * self.move.density.size + CALL_WORK
        return float(self.move.repeats * (work([self.move.density]) + evaluations * inner))

    def report(self, states: States) -> dict[str, Any]:
        return {"scale": float(np.median(states["width"]))}


def by_element(program: Program, name: str, conditional: Node | None = None) -> Candidate:
    found, how = moves.by_element(program, name, conditional)
    words = ("integer slice" if program.is_discrete(name) else "slice") + (f", {how}" if how else "")
    # A width that was tuned inside a lumped tail would seldom reach out of it.
    narrowest = _LOG_RANGE_OF_FLOATS if name in program.lumped else 0.0
    return Candidate.of([name], InOrder(tuple(SliceSampler(move, narrowest=narrowest) for move in found)), words)


def counts(draft: Draft) -> Iterator[Candidate]:
    """Discrete sites with too many values to score."""
    return (by_element(draft.program, name) for name in draft.open if draft.program.is_discrete(name))


def scales_of_effects(draft: Draft) -> Iterator[Candidate]:
    """A scale stays out of its effects' block, where it would make a funnel."""
    return (by_element(draft.program, name) for name in draft.open if scaled_by(draft.program, name))


def local_scales_of_coefficients(draft: Draft) -> Iterator[Candidate]:
    """Given the coefficients they are independent, whichever form the model was written in."""
    program = draft.program
    for name in [name for name in program.sites if name not in draft.held]:
        for scales in [scales for scales in local_scales(program, name) if scales in draft.open]:
            move = with_coefficients_held(program, name, scales)
            words = f"slice, {move.density.size:,} in parallel, with the coefficients that they scale held"
            joint = [
                each
                for each in against_local_scales(program, name, scales, draft.points)
                if draft.held.isdisjoint(each.results)
            ]
            words += "; the global scale also moves against them" * bool(joint)
            yield Candidate.of([scales], InOrder(tuple(map(SliceSampler, [*joint, move]))), words, is_final=True)


def rough_block(draft: Draft, names: list[str]) -> Candidate | None:
    """A slice needs no gradient, and follows a conditional that leaps, where a tuned proposal would not."""
    program, size = draft.program, draft.program.size(names)
    if size == 1:
        return None
    if (rough := roughness(program, names)) is not None:
        why = f"gradients would mislead, since {rough}"
    elif (shifting := program.discrete_neighbours(names)) and size <= thresholds.LARGEST_SHIFTED_BLOCK:
        why = f"the conditional may leap when '{shifting[0]}' changes"
    else:
        return None
    parts, words = [by_element(program, name).transition for name in names], "slice by element"
    if size <= thresholds.LARGEST_ROUGH_BLOCK:
        parts.append(BlockMetropolis(BlockTarget.of(program, names, seeks_mode=False)))
        words += ", then Metropolis on the block"
    return Candidate.of(names, InOrder(tuple(parts)), words, f"{draft.why_not_exact(names)}; {why}")


def scalar(draft: Draft, names: list[str], marginal: Node | None) -> Candidate | None:
    return by_element(draft.program, names[0], marginal) if draft.program.size(names) == 1 else None
