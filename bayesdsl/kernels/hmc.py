"""Hamiltonian Monte Carlo (Duane and others, 1987) as one block of a sweep.

Energy and gradient are computed afresh at every step, since other kernels move what they depend on.

After divergences the step size is cut a little, and that of one transition in four much more, which costs far less than
cutting them all as much. Those reach where the others diverge, so only their divergences then count, each for four.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesdsl.graph.evaluate import Values, work
from bayesdsl.kernels.adaptation import BlockTarget
from bayesdsl.kernels.protocol import CALL_WORK, Kernel, State, States, Updates, accepts, for_chains
from bayesdsl.numerics import lockstep
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.random import RandomStream

_ACCEPTANCE_WANTED = 0.8
_CUT_OF_ALL, _CUT_OF_SHORT, _MOST_CUTS = 0.75, 0.5, 3
_ONE_SHORT_IN = 4
_RIDGE = 0.3
_TYPICAL_LEAPFROGS = 7
_MOST_STEPS = 1024
_PROBING_SWEEP = 3  # of a window; by then the step size suits the new metric
_PROBE_LENGTH = 3
_SHARE_TURNED = 0.8
_SHARE_OF_SHORT_STEPS = 0.125  # they free a chain from a spot too sharp for the common step size
_DIVERGENT_ERROR = 1000.0
_GOLDEN = (5**0.5 - 1) / 2
Energy = Callable[[Array], Array]
"""Minus the log density, in whitened coordinates whose origin is the current point."""


class Trajectory(NamedTuple):
    point: Array
    gradient: Array
    acceptance: Array
    leapfrogs: Array
    diverged: Array


@dataclass(frozen=True)
class GradientKernel(Kernel):
    """The tuning of the metric and the step size, for any way of making a trajectory."""

    target: BlockTarget
    is_only_kernel: bool = True
    """If other kernels update the same sites, they go where this one diverges."""
    follows_gradient = True
    warmup = 500

    def init(self, chains: Sequence[Values]) -> tuple[list[Updates], States]:
        updates, states, has_mode = self.target.start(chains)
        return updates, states | self._tuning(len(chains), (0.7 if has_mode else 0.1) * self.target.size**-0.25, 0)

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        target = self.target
        density, current = target.given(values), target.unconstrained(values)
        is_short = (state["cuts"] > 0) & (random.uniform() < 1 / _ONE_SHORT_IN)
        tuning = state | {"step_size": state["step_size"] * jnp.where(is_short, _CUT_OF_SHORT ** state["cuts"], 1)}
        path, own = self._trajectory(
            lambda white: -density(current + target.unwhiten(state, white)), tuning, random, adaptation_rate
        )
        point, gradient = current + target.unwhiten(state, path.point), path.gradient
        has_moved = (path.point != 0).any()
        updates = {
            name: jnp.where(has_moved, value, values[name]) for name, value in target.sites(values, point).items()
        }
        return updates, target.observe(state, point) | own | {
            "step_size": state["step_size"]
            * jnp.exp(1.5 * adaptation_rate * ~is_short * (path.acceptance - _ACCEPTANCE_WANTED)),
            "slopes": state["slopes"] + (jnp.outer(gradient, gradient) if target.is_dense else gradient**2),
            "accepted": state["accepted"] + path.acceptance,
            "leapfrogs": state["leapfrogs"] + path.leapfrogs,
            "divergences": state["divergences"]
            + path.diverged * jnp.where(state["cuts"] > 0, _ONE_SHORT_IN * is_short, 1),
        }

    @abstractmethod
    def _trajectory(
        self, energy: Energy, state: State, random: RandomStream, adaptation_rate: Array
    ) -> tuple[Trajectory, State]:
        """The move, and any further state that it changes."""

    def adapt(self, states: States, *, reshape: bool) -> States:
        return self.target.adapted(states, functools.partial(self._adapt, reshape=reshape))

    def _adapt(self, states: States, *, reshape: bool) -> States:
        chains, centre, cholesky = len(states["count"]), states["centre"][0], states["cholesky"][0]
        step_size = float(np.exp(np.log(states["step_size"]).mean()))
        if reshape:
            centre, cholesky = self._metric(states)
            step_size = max(step_size, 0.05 * self.target.size**-0.25)
        return self.target.cleared(chains, centre, cholesky) | self._tuning(chains, step_size, states["cuts"][0])

    def _metric(self, states: States) -> tuple[HostArray, HostArray]:
        """The geometric mean of the draws' covariance and the inverse of the gradients'.

        For a Gaussian it is exact from few draws, since the errors of the two cancel.
        """
        target, count, cholesky = self.target, states["count"].sum(), states["cholesky"][0]
        offsets = states["sum"] / np.maximum(states["count"], 1)[:, None]
        centre, gradients = (states["centre"] + offsets).mean(axis=0), states["slopes"].sum(axis=0) / count
        spread = states["squares"].sum(axis=0) / count - (
            offsets.T @ offsets if target.is_dense else (offsets**2).sum(axis=0)
        ) / len(offsets)
        if target.is_dense:
            spread = np.linalg.solve(cholesky, np.linalg.solve(cholesky, spread).T)
        variances, squares = (
            (np.diag(spread), np.diag(gradients)) if target.is_dense else (spread / cholesky**2, gradients)
        )
        if count < 8 or not (np.isfinite(variances + squares).all() and (variances > 0).all() and (squares > 0).all()):
            return states["centre"][0], cholesky
        scale = (variances / squares) ** 0.25
        if not target.is_dense:
            return centre, cholesky * scale
        ridge = np.eye(target.size) * target.size / count * _RIDGE
        spread, gradients = spread / np.outer(scale, scale) + ridge, gradients * np.outer(scale, scale) + ridge
        half = _power(gradients, 0.5)
        covariance = np.linalg.solve(half, np.linalg.solve(half, _power(half @ spread @ half, 0.5)).T)
        return centre, (cholesky * scale) @ np.linalg.cholesky((covariance + covariance.T) / 2)

    def _tuning(self, chains: int, step_size: float, cuts: float) -> States:
        gradients = np.zeros((self.target.size,) * (1 + self.target.is_dense))
        return for_chains(
            chains, step_size=step_size, cuts=cuts, slopes=gradients, accepted=0, leapfrogs=0, divergences=0
        )

    def after_divergences(self, states: States) -> States | None:
        if not self.is_only_kernel or not states["divergences"].any() or states["cuts"][0] >= _MOST_CUTS:
            return None
        return states | {"step_size": _CUT_OF_ALL * states["step_size"], "cuts": states["cuts"] + 1}

    def work(self, states: States) -> float:
        taken = states is not None and states["count"].sum()
        leapfrogs = states["leapfrogs"].sum() / taken if taken else _TYPICAL_LEAPFROGS
        target = self.target
        stretching = 2 * target.size**2 if target.is_dense else 0
        gradient = 2.5 * work([target.density], [target.block.name]) + stretching + 30 * target.size + 20 * CALL_WORK
        return float(work([target.density]) + (leapfrogs + 1) * gradient)

    def report(self, states: States) -> dict[str, Any]:
        found = {
            "acceptance_rate": float(states["accepted"].sum() / max(states["count"].sum(), 1)),
            "scale": float(states["step_size"][0]),
        }
        return found | {"divergences": int(states["divergences"].sum())} if self.is_only_kernel else found


@dataclass(frozen=True)
class Hamiltonian(GradientKernel):
    """For many chains: all take the same number of steps, so none waits for another.

    That number varies from sweep to sweep, up to the time at which most trajectories turn back. With many chains, one
    long trajectory in each window of warm-up is enough to measure that time.
    """

    kind, title = "hmc", "Hamiltonian Monte Carlo"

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
            halfway = at["momentum"] - step_size / 2 * at["gradient"]
            point = at["point"] + step_size * halfway
            potential, gradient = jax.value_and_grad(energy)(point)
            momentum = halfway - step_size / 2 * gradient
            error = jnp.nan_to_num(potential + momentum @ momentum / 2 - start, nan=jnp.inf)
            diverged = at["diverged"] | (error > _DIVERGENT_ERROR)
            is_outward = at["is_outward"] & (point @ momentum > 0) & ~diverged
            return {
                "point": point, "momentum": momentum, "gradient": gradient, "error": error, "diverged": diverged,
                "is_outward": is_outward, "outward_steps": at["outward_steps"] + at["is_outward"],
                "chances": at["chances"] + jnp.where(diverged, 0, jnp.exp(-jnp.maximum(error, 0))),
                "sound_steps": at["sound_steps"] + ~at["diverged"],
            }  # fmt: skip

        first = {"point": origin, "momentum": momentum, "gradient": gradient, "diverged": False, "is_outward": True}
        end = lax.fori_loop(
            0, steps, leapfrog, first | dict.fromkeys(("error", "outward_steps", "chances", "sound_steps"), 0.0)
        )
        accepted, _ = accepts(random, -end["error"])
        trajectory = Trajectory(
            jnp.where(accepted, end["point"], origin),
            jnp.where(accepted, end["gradient"], gradient),
            end["chances"] / end["sound_steps"],
            steps,
            end["diverged"],
        )
        return trajectory, {"turned_at": jnp.where(is_probe, end["outward_steps"] * step_size, state["turned_at"])}

    def adapt(self, states: States, *, reshape: bool) -> States:
        measured = np.quantile(states["turned_at"], _SHARE_TURNED)
        return self._lasting(super().adapt(states, reshape=reshape), measured if measured > 0 else states["time"][0])


def _power(matrix: HostArray, exponent: float) -> HostArray:
    sizes, axes = np.linalg.eigh(matrix)
    return np.asarray(axes * np.maximum(sizes, 1e-14 * sizes[-1]) ** exponent @ axes.T)
