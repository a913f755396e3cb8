"""Hamiltonian Monte Carlo for many chains: all take the same number of steps, so none waits for another.

That number varies from sweep to sweep, up to the time at which most trajectories turn back. With many chains, one long
trajectory in each window of warm-up is enough to measure that time.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesdsl.graph.evaluate import Values
from bayesdsl.kernels.nuts import Energy, NoUTurn, Trajectory
from bayesdsl.kernels.protocol import State, States, Updates, accepts, for_chains
from bayesdsl.numerics import lockstep
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.random import RandomStream

_MOST_STEPS = 1024
_PROBING_SWEEP = 3  # of a window; by then the step size suits the new metric
_PROBE_LENGTH = 3
_SHARE_TURNED = 0.8
_SHARE_OF_SHORT_STEPS = 0.125  # they free a chain from a spot too sharp for the common step size
_DIVERGENT_ERROR = 1000.0
_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Hamiltonian(NoUTurn):
    def init(self, chains: Sequence[Values]) -> tuple[list[Updates], States]:
        updates, states = super().init(chains)
        return updates, self._lasting(states, np.pi)  # half a turn of a standard normal

    def _lasting(self, states: States, time: float) -> States:
        steps = np.clip(np.ceil(time / np.median(states["step_size"])), 1, _MOST_STEPS)
        return states | for_chains(len(states["count"]), time=time, steps=steps, turned_at=np.nan)

    def _trajectory(
        self, energy: Energy, state: State, random: RandomStream, adaptation_rate: Array
    ) -> tuple[Trajectory, State]:
        is_probe = (adaptation_rate > 0) & (state["count"] == _PROBING_SWEEP)
        share = jnp.where(is_probe, _PROBE_LENGTH, (0.5 + _GOLDEN * state["count"]) % 1)
        steps = lockstep.largest(jnp.clip(jnp.ceil(share * state["steps"]), 1, _MOST_STEPS).astype(int))
        step_size = state["step_size"] * jnp.where(
            is_probe, 1, jnp.minimum(random.uniform() / _SHARE_OF_SHORT_STEPS, 1)
        )
        origin, momentum = jnp.zeros(self.target.size), random.normal((self.target.size,))
        potential, gradient = jax.value_and_grad(energy)(origin)
        start = potential + momentum @ momentum / 2

        def leapfrog(_: Array, at: dict[str, Array]) -> dict[str, Array]:
            halfway = at["momentum"] - step_size / 2 * at["slope"]
            point = at["point"] + step_size * halfway
            potential, gradient = jax.value_and_grad(energy)(point)
            momentum = halfway - step_size / 2 * gradient
            error = jnp.nan_to_num(potential + momentum @ momentum / 2 - start, nan=jnp.inf)
            diverged = at["diverged"] | (error > _DIVERGENT_ERROR)
            is_outward = at["is_outward"] & (point @ momentum > 0) & ~diverged
            return {
                "point": point, "momentum": momentum, "slope": gradient, "error": error, "diverged": diverged,
                "is_outward": is_outward, "outward_steps": at["outward_steps"] + at["is_outward"],
                "chances": at["chances"] + jnp.where(diverged, 0, jnp.exp(-jnp.maximum(error, 0))),
                "sound_steps": at["sound_steps"] + ~at["diverged"],
            }  # fmt: skip

        first = {"point": origin, "momentum": momentum, "slope": gradient, "diverged": False, "is_outward": True}
        end = lax.fori_loop(
            0, steps, leapfrog, first | dict.fromkeys(("error", "outward_steps", "chances", "sound_steps"), 0.0)
        )
        accepted, _ = accepts(random, -end["error"])
        trajectory = Trajectory(
            jnp.where(accepted, end["point"], origin),
            jnp.where(accepted, end["slope"], gradient),
            end["chances"] / end["sound_steps"],
            steps,
            end["diverged"],
        )
        return trajectory, {"turned_at": jnp.where(is_probe, end["outward_steps"] * step_size, state["turned_at"])}

    def adapt(self, states: States, *, reshape: bool) -> States:
        measured = np.quantile(states["turned_at"], _SHARE_TURNED)
        return self._lasting(super().adapt(states, reshape=reshape), measured if measured > 0 else states["time"][0])
