"""Random-walk Metropolis, element by element, each with a scale of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from bayesdsl.compiler.moves import CHANCE, POINT, Move
from bayesdsl.dist.scoring import finite_or_impossible
from bayesdsl.graph.evaluate import Values, evaluate, hoisted, work
from bayesdsl.kernels.protocol import CALL_WORK, Kernel, State, States, Updates, accepts, for_chains, repeated
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.noise import Noise

_BEST_RATE = 0.44


@dataclass(frozen=True)
class ElementWalk(Kernel):
    move: Move
    fixed_scale: float | None = None
    warmup = 400

    def init(self, chains: Sequence[Values]) -> tuple[list[Updates], States]:
        scale = np.full((self.move.repeats, self.move.density.size), self.fixed_scale or 1.0)
        return [{} for _ in chains], self._cleared(len(chains), scale)

    def _cleared(self, chains: int, scale: Array) -> States:
        return for_chains(chains, scale=scale, accepted=0 * scale, tried=np.zeros(len(scale)))

    def step(self, values: Values, state: State, noise: Noise, gain: Array) -> tuple[Updates, State]:
        def once(values: Values, state: State, noise: Noise) -> tuple[Updates, State]:
            move, values = self.move, {**values, CHANCE: noise.uniform()}
            density, results = (
                hoisted(roots, values, [POINT]) for roots in ([move.density], list(move.results.values()))
            )
            (current,) = evaluate([move.current], values)
            jump = state["scale"] * noise.normal(current.shape)
            proposed = current + (jnp.sign(jump) * jnp.ceil(jnp.abs(jump)) if move.is_integer else jump)
            new, old = (finite_or_impossible(density({POINT: at})[0]) for at in (proposed, current))
            accepted, chance = accepts(noise, new - old)
            moved = zip(
                move.results,
                results({POINT: jnp.where(accepted, proposed, current)}),
                results({POINT: current}),
                strict=True,
            )
            # A refusal keeps the very same number, which a trip through free coordinates might not.
            updates = {name: jnp.where(after == before, values[name], after) for name, after, before in moved}
            scale = state["scale"] if self.fixed_scale else state["scale"] * jnp.exp(2 * gain * (chance - _BEST_RATE))
            scale = jnp.maximum(scale, 0.5) if move.is_integer and not self.fixed_scale else scale
            return updates, {"scale": scale, "accepted": state["accepted"] + accepted, "tried": state["tried"] + 1}

        return repeated(self.move.repeats, once, self.move.results, values, state, noise)

    def adapt(self, states: States, *, reshape: bool) -> States:
        scale = states["scale"][0] if self.fixed_scale else np.exp(np.log(states["scale"]).mean(axis=0))
        return self._cleared(len(states["scale"]), scale)

    def work(self, states: States) -> float:
        return self.move.repeats * (2 * work([self.move.density]) + 50 * self.move.density.size + 2 * CALL_WORK)

    def report(self, states: States) -> dict[str, Any]:
        rate = states["accepted"].mean() / max(states["tried"].mean(), 1)
        return {"acceptance_rate": float(rate), "scale": float(np.median(states["scale"]))}
