"""Metropolis-Hastings on independent elements whose density is costly, such as the groups of a logistic model.

Each element mixes a random walk with proposals from its own fitted distribution, as far as those are accepted. The
plain walk, with a scale for each element, is there for those who ask for it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesdsl import thresholds
from bayesdsl.graph.evaluate import Values, evaluate, evaluate_on_host, hoisted, work
from bayesdsl.kernels.metropolis import heavy_tails, log_proposal
from bayesdsl.kernels.protocol import CALL_WORK, Kernel, State, States, Updates, accepts, for_chains, repeated
from bayesdsl.kernels.rules import Candidate, Draft
from bayesdsl.kernels.slice import SliceSampler
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.elementary import finite_or_impossible
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program import moves
from bayesdsl.program.independence import is_elementwise
from bayesdsl.program.moves import CHANCE, POINT, Move

_TRIES = 2
_BEST_WALK_RATE = 0.42
_SUMS = ("sum", "squares", "fitted", "fitted_accepted", "accepted")
_BEST_RATE = 0.44


@dataclass(frozen=True)
class ElementwiseMetropolis(Kernel):
    move: Move
    kind = "elementwise_metropolis"
    warmup = 400

    def init(self, chains: Sequence[Values]) -> tuple[list[Updates], States]:
        (centre,) = evaluate_on_host([self.move.current], chains[0])
        ones = np.ones(centre.shape)
        return [{} for _ in chains], self._cleared(len(chains), centre, ones, ones, 0 * ones)

    def _cleared(self, chains: int, centre: HostArray, spread: HostArray, scale: HostArray, share: HostArray) -> States:
        sums = dict.fromkeys(_SUMS, 0 * centre)
        return for_chains(chains, centre=centre, spread=spread, scale=scale, share=share, count=0, **sums)

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        move, stream, shape = self.move, random.fork(), self.move.density.shape
        density = hoisted([move.density], values, [POINT])

        def attempt(number: Array, carry: tuple[Array, Array, State]) -> tuple[Array, Array, State]:
            """Number 0 only scores the current point, so that the density is compiled once."""
            current, old, state = carry
            random, is_a_try = stream.at(number), number > 0
            white = random.normal(shape) * heavy_tails(random, shape)
            is_fitted = is_a_try & (random.uniform(shape) < state["share"])
            proposed = jnp.where(
                is_fitted, state["centre"] + state["spread"] * white, current + is_a_try * state["scale"] * white
            )
            back = log_proposal(((current - state["centre"]) / state["spread"]) ** 2, 1)
            new = finite_or_impossible(density({POINT: proposed})[0])
            accepted, chance = accepts(random, new - old + jnp.where(is_fitted, back - log_proposal(white**2, 1), 0))
            state = state | {
                "scale": state["scale"]
                * jnp.exp(adaptation_rate * (is_a_try & ~is_fitted) * (chance - _BEST_WALK_RATE)),
                "fitted": state["fitted"] + is_fitted,
                "fitted_accepted": state["fitted_accepted"] + is_fitted * chance,
                "accepted": state["accepted"] + is_a_try * chance,
            }
            accepted |= ~is_a_try
            return jnp.where(accepted, proposed, current), jnp.where(accepted, new, old), state

        point, _, state = lax.fori_loop(
            0, _TRIES + 1, attempt, (evaluate([move.current], values)[0], jnp.zeros(shape), state)
        )
        offset = point - state["centre"]
        state |= {"count": state["count"] + 1, "sum": state["sum"] + offset, "squares": state["squares"] + offset**2}
        return dict(
            zip(move.results, evaluate(list(move.results.values()), {**values, POINT: point}), strict=True)
        ), state

    def adapt(self, states: States, *, reshape: bool) -> States:
        centre, spread, share = (states[name][0] for name in ("centre", "spread", "share"))
        scale, count = np.exp(np.log(states["scale"]).mean(axis=0)), states["count"].sum()
        tried, accepted = states["fitted"].sum(axis=0), states["fitted_accepted"].sum(axis=0)
        if reshape and count > 8:
            mean = states["sum"].sum(axis=0) / count
            variance = states["squares"].sum(axis=0) / count - mean**2
            # The walk's scale is about 2.4 conditional sd, which keeps a short window from fitting too narrowly.
            centre, spread, share = (
                centre + mean,
                np.sqrt(np.maximum(1.1 * variance, (scale / 3) ** 2)),
                np.full(mean.shape, 0.7),
            )
        elif tried.any():
            share = np.clip(2 * (accepted + 1) / (tried + 2), 0.1, 0.85)
        return self._cleared(len(states["count"]), centre, spread, scale, share)

    def work(self, states: States) -> float:
        inner = work([self.move.density], [POINT])
        return (
            work([self.move.density]) + _TRIES * inner + (_TRIES + 1) * (120 * self.move.density.size + 6 * CALL_WORK)
        )

    def report(self, states: States) -> dict[str, Any]:
        rate = states["accepted"].mean() / max(_TRIES * states["count"].mean(), 1)
        return {"acceptance_rate": float(rate), "scale": float(np.median(states["scale"]))}


@dataclass(frozen=True)
class ElementWalk(Kernel):
    move: Move
    fixed_scale: float | None = None
    kind = "random_walk"
    warmup = 400

    def init(self, chains: Sequence[Values]) -> tuple[list[Updates], States]:
        scale = np.full((self.move.repeats, self.move.density.size), self.fixed_scale or 1.0)
        return [{} for _ in chains], self._cleared(len(chains), scale)

    def _cleared(self, chains: int, scale: Array) -> States:
        return for_chains(chains, scale=scale, accepted=0 * scale, tried=np.zeros(len(scale)))

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        def once(values: Values, state: State, random: RandomStream) -> tuple[Updates, State]:
            move, values = self.move, {**values, CHANCE: random.uniform()}
            density, results = (
                hoisted(roots, values, [POINT]) for roots in ([move.density], list(move.results.values()))
            )
            (current,) = evaluate([move.current], values)
            jump = state["scale"] * random.normal(current.shape)
            proposed = current + (jnp.sign(jump) * jnp.ceil(jnp.abs(jump)) if move.is_integer else jump)
            new, old = (finite_or_impossible(density({POINT: at})[0]) for at in (proposed, current))
            accepted, chance = accepts(random, new - old)
            moved = zip(
                move.results,
                results({POINT: jnp.where(accepted, proposed, current)}),
                results({POINT: current}),
                strict=True,
            )
            # A refusal keeps the very same number, which a trip through unconstrained coordinates might not.
            updates = {name: jnp.where(after == before, values[name], after) for name, after, before in moved}
            scale = (
                state["scale"]
                if self.fixed_scale
                else state["scale"] * jnp.exp(2 * adaptation_rate * (chance - _BEST_RATE))
            )
            scale = jnp.maximum(scale, 0.5) if move.is_integer and not self.fixed_scale else scale
            return updates, {"scale": scale, "accepted": state["accepted"] + accepted, "tried": state["tried"] + 1}

        return repeated(self.move.repeats, once, self.move.results, values, state, random)

    def adapt(self, states: States, *, reshape: bool) -> States:
        scale = states["scale"][0] if self.fixed_scale else np.exp(np.log(states["scale"]).mean(axis=0))
        return self._cleared(len(states["scale"]), scale)

    def work(self, states: States) -> float:
        return self.move.repeats * (2 * work([self.move.density]) + 50 * self.move.density.size + 2 * CALL_WORK)

    def report(self, states: States) -> dict[str, Any]:
        rate = states["accepted"].mean() / max(states["tried"].mean(), 1)
        return {"acceptance_rate": float(rate), "scale": float(np.median(states["scale"]))}


def independent_elements(draft: Draft) -> Iterator[Candidate]:
    """All elements at once: by slices, or by Metropolis where each has many rows."""
    program = draft.program
    for name in draft.open:
        if not _is_better_apart(draft, name):
            continue
        (move,), how = moves.by_element(program, name)
        is_costly = work([move.density], [POINT]) > thresholds.COSTLY_ELEMENT * program.sites[name].size
        if is_costly and not move.may_round and not program.discrete_neighbours([name]):
            words = f"Metropolis (a fitted proposal and a random walk), {how}"
            step = Candidate.of([name], ElementwiseMetropolis(move), words, parallel_move=move)
        else:
            step = Candidate.of([name], SliceSampler(move), f"slice, {how}", parallel_move=move)
        yield step
        draft = draft.taking(step)


def _is_better_apart(draft: Draft, name: str) -> bool:
    """Than in a block with its open neighbours."""
    program, size = draft.program, draft.program.sites[name].size
    tied = program.neighbours(name) & set(draft.open)
    has_hyperprior = bool(program.factors[name].terms.reads - {name} - set(draft.open))
    is_many = size > (thresholds.MANY_MOVED_ELEMENTS if program.neighbours(name) - tied else thresholds.MANY_ELEMENTS)
    is_pooled = has_hyperprior and size >= thresholds.FEWEST_POOLED_ELEMENTS
    return (
        size > 1
        and (is_many or is_pooled or not tied)
        and is_elementwise(program, name)
        and all(program.sites[other].size < size or is_elementwise(program, other) for other in tied)
    )
