"""Hamiltonian Monte Carlo (Duane and others, 1987) as one block of a sweep.

It has no tree: a trajectory lasts a set time, which varies from sweep to sweep in the same way for all chains. So its
program holds one gradient, and no chain waits for another. Warm-up sets that time from the widest direction.

After divergences the step size is cut a little, and that of one transition in four much more, which costs far less than
cutting them all as much. Those reach where the others diverge, so only their divergences then count, each for four.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesdsl.graph.evaluate import Values, work
from bayesdsl.kernels.adaptation import BlockTarget
from bayesdsl.kernels.protocol import CALL_WORK, Kernel, State, States, Updates, accepts, for_chains
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.random import RandomStream

_ACCEPTANCE_WANTED, _ACCEPTANCE_OF_FEW_STEPS, _FEW_STEPS = 0.8, 0.9, 10
_CUT_OF_ALL, _CUT_OF_SHORT, _MOST_CUTS = 0.75, 0.5, 3
_ONE_SHORT_IN = 4
_RIDGE = 0.3
_TYPICAL_LEAPFROGS = 7
_FIRST_LEAPFROGS, _MOST_LEAPFROGS, _GROWTH = 12, 1024, 2
_REACH = 1.5  # the mean time, in standard deviations of the widest direction: about a quarter of a turn
_SHARE_OF_SHORT_STEPS = 0.125  # they free a chain from a spot too sharp for the common step size
_DIVERGENT_ERROR = 1000.0
_SPLIT = 8  # of each step, when a path is tried again
_LEAST_MASS = 0.5
_GOLDEN = (5**0.5 - 1) / 2
_KEPT_POINTS, _KEPT_BY_MANY, _MOST_KEPT_NUMBERS = 16, 2, 200_000
_MOST_POINTS_FOR_WIDTH, _SWEEPS_A_POINT = 256, 3
_TIMED_COORDINATES = 16  # the first ones, which are mostly hyperparameters
_MOST_STRETCH = 3.0  # of the time, for one of those; chains that are still on their way look slow too
_TURN_OF_THE_SLOWEST = 1.15  # in radians; more would gain less than the tails of the other coordinates lose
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
        return updates, states | self._first_tuning(len(chains), is_placed=has_mode)

    def _first_tuning(self, chains: int, *, is_placed: bool) -> States:
        """`is_placed` says that the starts and the metric are about right."""
        return self._tuning(chains, (0.7 if is_placed else 0.1) * self.target.size**-0.25, 0)

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        target = self.target
        density, current = target.given(values), target.unconstrained(values)
        is_short = (state["cuts"] > 0) & (state["count"] % _ONE_SHORT_IN == 0)
        tuning = state | {"step_size": state["step_size"] * jnp.where(is_short, _CUT_OF_SHORT ** state["cuts"], 1)}
        path, own = self._trajectory(
            lambda white: -density(current + target.unwhiten(state, white)), current, tuning, random
        )
        point, gradient = current + target.unwhiten(state, path.point), path.gradient
        has_moved = (path.point != 0).any()
        updates = {
            name: jnp.where(has_moved, value, values[name]) for name, value in target.sites(values, point).items()
        }
        return updates, target.observe(state, point) | own | {
            "step_size": state["step_size"]
            * jnp.exp(1.5 * adaptation_rate * ~is_short * (path.acceptance - self._acceptance_wanted(state))),
            "slopes": state["slopes"] + (jnp.outer(gradient, gradient) if target.is_dense else gradient**2),
            "accepted": state["accepted"] + path.acceptance,
            "leapfrogs": state["leapfrogs"] + path.leapfrogs,
            "divergences": state["divergences"]
            + path.diverged * jnp.where(state["cuts"] > 0, _ONE_SHORT_IN * is_short, 1),
        }

    def _acceptance_wanted(self, state: State) -> Array:
        return _ACCEPTANCE_WANTED

    @abstractmethod
    def _trajectory(
        self, energy: Energy, current: Array, state: State, random: RandomStream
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
        half = matrix_power(gradients, 0.5)
        covariance = np.linalg.solve(half, np.linalg.solve(half, matrix_power(half @ spread @ half, 0.5)).T)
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
        return float(work([target.density]) + (leapfrogs + 0.5) * gradient)

    def report(self, states: States) -> dict[str, Any]:
        found = {
            "acceptance_rate": float(states["accepted"].sum() / max(states["count"].sum(), 1)),
            "scale": float(states["step_size"][0]),
        }
        return found | {"divergences": int(states["divergences"].sum())} if self.is_only_kernel else found


@dataclass(frozen=True)
class Hamiltonian(GradientKernel):
    is_one_of_many: bool = False
    kind, title = "hmc", "Hamiltonian Monte Carlo"
    warmup = 300

    def for_many_chains(self) -> Kernel:
        return replace(self, is_one_of_many=True)

    def _first_tuning(self, chains: int, *, is_placed: bool) -> States:
        return super()._first_tuning(chains, is_placed=is_placed) | self._lasting(chains, _REACH, _FIRST_LEAPFROGS, 0)

    def _acceptance_wanted(self, state: State) -> Array:
        """Where steps are few, more of them cost less than the refusals that slow the tails."""
        cheapness = jnp.minimum(_FEW_STEPS * state["step_size"] / state["time"], 1)
        return _ACCEPTANCE_WANTED + cheapness * (_ACCEPTANCE_OF_FEW_STEPS - _ACCEPTANCE_WANTED)

    def _lasting(self, chains: int, time: float, most_leapfrogs: float, curvature: float) -> States:
        size = self.target.size
        count = np.clip(_MOST_KEPT_NUMBERS // size, 2, _KEPT_BY_MANY if self.is_one_of_many else _KEPT_POINTS)
        unknown = {"points": np.full((count, size), np.nan), "scored_at": np.full(size, np.nan)}
        unknown["jumps"] = np.zeros(min(size, _TIMED_COORDINATES))
        return for_chains(
            chains,
            curvature=curvature,
            time=time,
            most_leapfrogs=most_leapfrogs,
            potential=0,
            force=np.zeros(size),
            **unknown,
        )

    def _trajectory(
        self, energy: Energy, current: Array, state: State, random: RandomStream
    ) -> tuple[Trajectory, State]:
        """A path that diverges is tried again in shorter steps: delayed rejection (Modi, Barnett and Carpenter, 2024).

        That one counts only if the way back in full steps diverges too, so a third path may follow. All share one loop.
        """
        phase, origin = _GOLDEN * state["count"] % 1, jnp.zeros(self.target.size)
        steps = jnp.clip(jnp.round((0.5 + phase) * state["time"] / state["step_size"]), 1, state["most_leapfrogs"])
        step_size = state["step_size"] * jnp.minimum(random.uniform() / _SHARE_OF_SHORT_STEPS, 1)
        is_scored = jnp.isclose(current, state["scored_at"], 1e-11, 1e-11).all() & (not self.target.others)
        start = _Phase(origin, random.normal(origin.shape), state["potential"], jnp.where(is_scored, state["force"], 0))

        def attempt(at: State) -> State:
            is_first, is_ghost, split = at["number"] == 0, at["number"] == 2, jnp.where(at["number"] == 1, _SPLIT, 1)
            begun = _chosen(is_ghost, at["end"]._replace(momentum=-at["end"].momentum), at["start"])
            length = step_size / split
            mass = jnp.maximum(1 - state["curvature"] * length**2 / 4, _LEAST_MASS)
            path = _leapfrogs(energy, begun, length, mass, steps * split, is_scored | ~is_first)
            diverged = ~(path["error"] < _DIVERGENT_ERROR)
            return {
                "number": at["number"] + 1,
                "goes_on": jnp.where(is_first, diverged & (not self.is_one_of_many), ~diverged & ~is_ghost),
                "start": _chosen(is_first, _Phase(*start[:2], *path["first"]), at["start"]),
                "end": _chosen(is_ghost, at["end"], path["end"]),
                "error": jnp.where(is_ghost, jnp.where(diverged, at["error"], jnp.inf), path["error"]),
                "diverged": diverged & ~is_ghost,
                "acceptance": at["acceptance"] + is_first * path["chances"] / jnp.maximum(path["number"] - 1, 1),
                "leapfrogs": at["leapfrogs"] + path["number"] - 1,
            }

        begun = {"number": 0, "goes_on": True, "start": start, "end": start, "error": 0.0, "diverged": False}
        last: State = lax.while_loop(
            lambda at: at["goes_on"], attempt, begun | {"acceptance": 0.0, "leapfrogs": 1.0 - is_scored}
        )
        point, _, potential, gradient = _chosen(accepts(random, -last["error"])[0], last["end"], last["start"])
        reached = current + self.target.unwhiten(state, point)
        own = {"points": keeping(state["points"], reached, state["count"]), "scored_at": reached}
        last_end = jnp.where(jnp.isnan(state["scored_at"]), current, state["scored_at"])  # so joint moves count too
        own["jumps"] = state["jumps"] + (reached - last_end)[:_TIMED_COORDINATES] ** 2
        trajectory = Trajectory(point, gradient, last["acceptance"], last["leapfrogs"], last["diverged"])
        return trajectory, own | {"potential": potential, "force": gradient}

    def _adapt(self, states: States, *, reshape: bool) -> States:
        new, time = super()._adapt(states, reshape=reshape), states["time"][0]
        if len(points := kept_points(states["points"])) >= 8:
            cholesky, offsets, is_dense = new["cholesky"][0], points - points.mean(axis=0), self.target.is_dense
            means, squares = (states[name].sum(axis=0) / states["count"].sum() for name in ("sum", "squares"))
            variances = (np.diag(squares) if is_dense else squares) - means**2
            ratios = variances / ((cholesky**2).sum(axis=1) if is_dense else cholesky**2)
            widest = _widest(np.linalg.solve(cholesky, offsets.T).T if is_dense else offsets / cholesky)
            time = _REACH * np.sqrt(np.nanmax([widest, ratios.max(), 1]))
            time = np.fmax(time, np.minimum(_time_for_the_slowest(states, variances), _MOST_STRETCH * time))
        most = min(_GROWTH * states["most_leapfrogs"][0], _MOST_LEAPFROGS)
        # Chains that are still on their way make the posterior look far wider than it is.
        return new | self._lasting(len(states["count"]), min(time, _GROWTH * states["time"][0]), most, 1)


class _Phase(NamedTuple):
    point: Array
    momentum: Array
    potential: Array
    gradient: Array


def _chosen(condition: Array, one: _Phase, other: _Phase) -> _Phase:
    return _Phase(*(jnp.where(condition, *pair) for pair in zip(one, other, strict=True)))


def _leapfrogs(energy: Energy, start: _Phase, step_size: Array, mass: Array, steps: Array, is_scored: Array) -> State:
    """Until the path diverges, if it does. Number 0 only scores the start, so that the gradient is compiled once.

    The drifts are shorter, and the kicks longer, by the root of the `mass`. At 1 - (step size)² / 4 that conserves the
    energy of a standard Normal exactly, so that only what the metric has not whitened limits the step size.
    """
    kinetic = start.momentum @ start.momentum / 2

    def leapfrog(at: State) -> State:
        is_start, old = at["number"] == 0, at["end"]
        kick = jnp.where(is_start, 0, step_size / 2 / jnp.sqrt(mass))
        halfway = old.momentum - kick * old.gradient
        potential, gradient = jax.value_and_grad(energy)(point := old.point + 2 * mass * kick * halfway)
        momentum = halfway - kick * gradient
        first = jax.tree.map(functools.partial(jnp.where, is_start), (potential, gradient), at["first"])
        error = jnp.nan_to_num(potential + momentum @ momentum / 2 - first[0] - kinetic, nan=jnp.inf)
        chances = at["chances"] + ~is_start * jnp.exp(-jnp.fmax(error, 0))
        end = _Phase(point, momentum, potential, gradient)
        return {"number": at["number"] + 1, "first": first, "end": end, "error": error, "chances": chances}

    begun = {"number": is_scored * 1.0, "first": start[2:], "end": start, "error": 0.0, "chances": 0.0}
    return lax.while_loop(lambda at: (at["number"] <= steps) & (at["error"] < _DIVERGENT_ERROR), leapfrog, begun)


def keeping(points: Array, point: Array, count: Array) -> Array:
    """In order and some sweeps apart: in many dimensions, two points that are alike look like a very wide direction."""
    return lax.dynamic_update_index_in_dim(points, point, (count // _SWEEPS_A_POINT % len(points)).astype(int), 0)


def kept_points(points: HostArray) -> HostArray:
    """Those that the chains kept in this window, chain after chain."""
    points = points.reshape(-1, points.shape[-1])
    points = points[np.isfinite(points).all(axis=1)]
    return np.asarray(points[:: 1 + len(points) // _MOST_POINTS_FOR_WIDTH])


def _time_for_the_slowest(states: States, variances: HostArray) -> float:
    """From how far the trajectories turned a coordinate. It shows a bent or a long ridge that a few points do not."""
    jumps, spent = states["jumps"].sum(axis=0), states["leapfrogs"] @ states["step_size"] / states["count"].sum()
    with np.errstate(all="ignore"):
        turn = np.arccos(1 - np.fmin((jumps / variances[: len(jumps)]).min() / states["accepted"].sum() / 2, 2))
        return float(min(spent, states["time"][0]) * _TURN_OF_THE_SLOWEST / turn)


def _widest(points: HostArray) -> float:
    """The variance in the widest direction. That looks too wide in the points that chose it, so others judge."""
    products, fold, squares = points @ points.T, 4 * np.arange(len(points)) // len(points), 0.0
    for is_judge in fold == np.arange(4)[:, None]:
        sizes, axes = np.linalg.eigh(products[~is_judge][:, ~is_judge])
        squares += np.square(products[is_judge][:, ~is_judge] @ axes[:, -1]).sum() / max(sizes[-1], 1e-300)
    return squares / len(points)


def matrix_power(matrix: HostArray, exponent: float) -> HostArray:
    sizes, axes = np.linalg.eigh(matrix)
    return np.asarray(axes * np.maximum(sizes, 1e-14 * sizes[-1]) ** exponent @ axes.T)
