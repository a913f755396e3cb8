"""Metropolis by element with the prior as the proposal, which leaps between tails that are lumped at 0 and 1."""

from dataclasses import dataclass

import jax.numpy as jnp

from bayesdsl.graph.evaluate import Values, hoisted, work
from bayesdsl.graph.node import Node
from bayesdsl.kernels.gibbs import ForwardDraw
from bayesdsl.kernels.protocol import Kernel, State, States, Updates, accepts
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.elementary import finite_or_impossible
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.underflow import spread_over_bands


@dataclass(frozen=True)
class PriorProposal(Kernel):
    prior: ForwardDraw
    likelihood: Node
    """Of each element."""
    ends: tuple[int, ...]

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        name = self.prior.name
        drawn = self.prior.step(values, (), random, adaptation_rate)[0][name]
        proposed = spread_over_bands(drawn, self.ends, random.uniform(drawn.shape))
        likelihood = hoisted([self.likelihood], values, [name])
        new, old = (finite_or_impossible(likelihood({name: at})[0]) for at in (proposed, values[name]))
        return {name: jnp.where(accepts(random, new - old)[0].reshape(drawn.shape), proposed, values[name])}, state

    def work(self, states: States) -> float:
        return self.prior.work(()) + 2 * work([self.likelihood])
