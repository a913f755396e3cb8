"""The auxiliary gradient sampler for a latent Gaussian site (Titsias and Papaspiliopoulos, 2018).

Pseudo-data are drawn a gradient step away, and the proposal is the exact Gaussian posterior given them. The prior is
handled exactly, so one tuning suits every value of its parameters.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesdsl.compiler.gaussian import NOISE
from bayesdsl.compiler.latent_gaussian import PSEUDO_DATA, PSEUDO_ERROR, LatentGaussian
from bayesdsl.dist.scoring import finite_or_impossible
from bayesdsl.graph.evaluate import Values, hoisted, work
from bayesdsl.kernels.protocol import CALL_WORK, Kernel, State, States, Updates, accepts, for_chains
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.noise import Noise

_TRIES = 3
_BEST_RATE = 0.55


@dataclass(frozen=True)
class AuxiliaryGradient(Kernel):
    latent: LatentGaussian
    warmup = 500

    def init(self, chains: Sequence[Values]) -> tuple[list[Updates], States]:
        return [{} for _ in chains], for_chains(len(chains), error=0.3, accepted=0, tried=0)

    def step(self, values: Values, state: State, noise: Noise, gain: Array) -> tuple[Updates, State]:
        site, stream, error = self.latent.site, noise.fork(), state["error"]
        likelihood = hoisted([self.latent.likelihood], values, [site.name])
        draw = hoisted(
            [self.latent.block.drawn[site.name]], {**values, PSEUDO_ERROR: error}, [site.name, PSEUDO_DATA, NOISE]
        )
        scored = jax.value_and_grad(lambda x: finite_or_impossible(likelihood({site.name: x})[0]))

        def weight(data: Array, x: Array, value: Array, slope: Array) -> Array:
            return value + ((data - x - error**2 * slope / 2) * slope).sum()

        def attempt(turn: Array, carry: tuple[tuple[Array, ...], Array]) -> tuple[tuple[Array, ...], Array]:
            (current, chances), noise = carry, stream.at(turn)
            data = current[0] + error**2 * current[2] + error * noise.normal(site.shape)
            (x,) = draw({site.name: current[0], PSEUDO_DATA: data, NOISE: noise.normal((site.size,))})
            proposed = (x, *scored(x))
            accepted, chance = accepts(noise, weight(data, *proposed) - weight(data, *current))
            return jax.tree.map(lambda new, old: jnp.where(accepted, new, old), proposed, current), chances + chance

        (x, *_), chances = lax.fori_loop(
            0, _TRIES, attempt, ((values[site.name], *scored(values[site.name])), jnp.zeros(()))
        )
        rate = chances / _TRIES
        error = jnp.minimum(error * jnp.exp(0.7 * gain * (rate - _BEST_RATE)), 1e6)
        return {site.name: x}, {"error": error, "accepted": state["accepted"] + rate, "tried": state["tried"] + 1}

    def adapt(self, states: States, *, reshape: bool) -> States:
        return for_chains(len(states["error"]), error=np.exp(np.log(states["error"]).mean()), accepted=0, tried=0)

    def work(self, states: States) -> float:
        latent = self.latent
        return _TRIES * (
            3 * work([latent.likelihood])
            + work(list(latent.block.drawn.values()))
            + 80 * latent.site.size
            + 10 * CALL_WORK
        )

    def report(self, states: States) -> dict[str, Any]:
        return {
            "acceptance_rate": float(states["accepted"].sum() / max(states["tried"].sum(), 1)),
            "scale": float(states["error"][0]),
        }
