"""Steps from a user's own distributions."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from bayesdsl.compiler.proposals import UserLaw
from bayesdsl.dist.scoring import finite_or_impossible
from bayesdsl.graph.bounds import Range
from bayesdsl.graph.evaluate import Values, hoisted, work
from bayesdsl.graph.node import Node
from bayesdsl.kernels.protocol import CALL_WORK, Kernel, State, States, Updates, accepts, for_chains
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.noise import Noise


@dataclass(frozen=True)
class UserGibbs(Kernel):
    law: UserLaw

    def step(self, values: Values, state: State, noise: Noise, gain: Array) -> tuple[Updates, State]:
        return self.law.draw(values, noise), state

    def work(self, states: States) -> float:
        return 3 * CALL_WORK


@dataclass(frozen=True)
class UserMetropolis(Kernel):
    law: UserLaw
    density: Node
    """The conditional: a scalar, or one term for each element if they are accepted one by one."""
    ranges: Mapping[str, Range]
    """The density takes these for granted, so a proposal must be tested against them."""

    def init(self, chains: Sequence[Values]) -> tuple[list[Updates], States]:
        return [{} for _ in chains], for_chains(len(chains), accepted=0, tried=0)

    def step(self, values: Values, state: State, noise: Noise, gain: Array) -> tuple[Updates, State]:
        by_element, proposed = bool(self.density.shape), self.law.draw(values, noise)
        density = hoisted([self.density], values, proposed)
        log_proposal = functools.partial(self.law.log_density, by_element=by_element)
        new, old = (finite_or_impossible(density(at)[0]) for at in (proposed, values))
        log_ratio = new - old + log_proposal({**values, **proposed}, values) - log_proposal(values, proposed)
        for name, value in proposed.items():
            inside = (value >= self.ranges[name][0]) & (value <= self.ranges[name][1])
            log_ratio = jnp.where(inside.ravel() if by_element else inside.all(), log_ratio, -jnp.inf)
        accepted, _ = accepts(noise, log_ratio)
        updates = {
            name: jnp.where(accepted.reshape(value.shape) if by_element else accepted, value, values[name])
            for name, value in proposed.items()
        }
        return updates, {"accepted": state["accepted"] + accepted.astype(float).mean(), "tried": state["tried"] + 1}

    def adapt(self, states: States, *, reshape: bool) -> States:
        return for_chains(len(states["tried"]), accepted=0, tried=0)

    def work(self, states: States) -> float:
        return 2 * work([self.density]) + 4 * CALL_WORK

    def report(self, states: States) -> dict[str, Any]:
        return {"acceptance_rate": float(states["accepted"].sum() / max(states["tried"].sum(), 1))}
