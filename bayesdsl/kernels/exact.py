"""Draws from distributions known in closed form."""

from dataclasses import dataclass

import jax.numpy as jnp

from bayesdsl.compiler.closed_forms import Conditional
from bayesdsl.compiler.gaussian import NOISE, GaussianBlock
from bayesdsl.dist.variates import draw
from bayesdsl.graph.evaluate import Values, evaluate, work
from bayesdsl.kernels.protocol import CALL_WORK, Kernel, State, States, Updates
from bayesdsl.language.statements import Law
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.noise import Noise

_VARIATE_WORK = 40


@dataclass(frozen=True)
class ConjugateDraw(Kernel):
    conditional: Conditional

    def step(self, values: Values, state: State, noise: Noise, gain: Array) -> tuple[Updates, State]:
        parameters = evaluate(self.conditional.parameters, values)
        name, drawn = self.conditional.site.name, self.conditional.family.draw(noise, *parameters)
        return {name: jnp.where(jnp.isnan(drawn), values[name], drawn)}, state  # NaN would spread to every site

    def work(self, states: States) -> float:
        return work(self.conditional.parameters) + _VARIATE_WORK * self.conditional.site.size + 3 * CALL_WORK


@dataclass(frozen=True)
class GaussianDraw(Kernel):
    block: GaussianBlock

    def step(self, values: Values, state: State, noise: Noise, gain: Array) -> tuple[Updates, State]:
        drawn = evaluate(list(self.block.drawn.values()), {**values, NOISE: noise.normal((self.block.size,))})
        # The factorisation can fail at extreme scales. That depends on other sites alone, so staying put is valid.
        is_sound = jnp.isfinite(sum(each.sum() for each in drawn))
        return {
            name: jnp.where(is_sound, new, values[name]) for name, new in zip(self.block.drawn, drawn, strict=True)
        }, state

    def work(self, states: States) -> float:
        return work(list(self.block.drawn.values())) + _VARIATE_WORK * self.block.size + 3 * CALL_WORK


@dataclass(frozen=True)
class ForwardDraw(Kernel):
    """From the prior, for a site that no data depend on."""

    name: str
    law: Law

    def step(self, values: Values, state: State, noise: Noise, gain: Array) -> tuple[Updates, State]:
        return {self.name: draw(noise, self.law.build(evaluate(self.law.leaves, values)))}, state

    def work(self, states: States) -> float:
        return work(self.law.leaves) + CALL_WORK
