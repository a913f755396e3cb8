"""A site's own step, with a second move that is made as often as it pays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from bayesdsl.graph.evaluate import Values, evaluate
from bayesdsl.graph.node import Node
from bayesdsl.kernels.protocol import Kernel, State, States, Updates, for_chains
from bayesdsl.kernels.slice import SliceSampler
from bayesdsl.numerics import lockstep
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.random import RandomStream

_LEAST_SHARE = 0.05  # it must still be made now and then, for the neck of a funnel that warm-up did not visit


@dataclass(frozen=True)
class Interweaving(Kernel):
    extra: SliceSampler
    own: Kernel
    coordinate: Node
    """The site in unconstrained coordinates, in which the two moves' squared jumps are compared."""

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
        return float(states[2]["share"][0]) * self.extra.work(states[0]) + self.own.work(states[1])

    def report(self, states: States) -> dict[str, Any]:
        return self.own.report(states[1])
