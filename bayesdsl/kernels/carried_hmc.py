"""Whitened effects that are carried along by their few hyperparameters (Murray and Adams, 2010).

A move of the hyperparameters takes a factorisation, whose gradient would cost several more. So they move by Metropolis
with the white coordinates held, and those by Hamiltonian steps that all share one factor.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from bayesdsl import thresholds
from bayesdsl.graph import build
from bayesdsl.graph.evaluate import Values, evaluate_on_host, substitute, work
from bayesdsl.graph.node import Node, variable
from bayesdsl.kernels.adaptation import BlockTarget
from bayesdsl.kernels.hmc import keeping
from bayesdsl.kernels.metropolis import BlockMetropolis
from bayesdsl.kernels.protocol import State, States, Updates
from bayesdsl.kernels.tails import TailSlices
from bayesdsl.kernels.whitened_hmc import WhitenedHamiltonian
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.transforms import ChangeOfVariables, unconstrained_name

_FEW, _WHITE = "\0hyperparameters", "\0white"


@dataclass(frozen=True, kw_only=True)
class CarriedHamiltonian(WhitenedHamiltonian):
    """Its `target` is the white coordinates alone. Both parts take theirs as if it were a site."""

    whole: BlockTarget
    metropolis: BlockMetropolis
    warmup = BlockMetropolis.warmup

    @classmethod
    def in_place_of(cls, joint: WhitenedHamiltonian) -> "CarriedHamiltonian | None":
        """None unless most of the work of the density reads only a few hyperparameters."""
        whole, place = joint.target, joint.fit.whitening.place
        if not 0 < place.start <= thresholds.MOST_HYPERPARAMETERS or place.stop < whole.size:
            return None
        few, white = variable(_FEW, (place.start,)), variable(_WHITE, (whole.size - place.start,))
        (density,) = substitute([whole.density], {whole.block.unconstrained: build.join([few, white])})
        if work([density]) < thresholds.WORK_TO_CARRY * work([density], [_WHITE]):
            return None

        def target(site: Node, name: str) -> BlockTarget:
            moved = variable(unconstrained_name(name), site.shape)
            block = ChangeOfVariables(moved, {site: moved}, {name: moved}, [], site)
            return BlockTarget(block, substitute([density], block.values)[0], seeks_mode=False, tuning=whole.tuning)

        tails = TailSlices(few.size, work([density]), products=(), is_small_or_a_funnel=True, has_weights=False)
        metropolis = BlockMetropolis(target(few, _FEW), tails=tails)
        return cls(target(white, _WHITE), fit=joint.fit, stand_ins=joint.stand_ins, whole=whole, metropolis=metropolis)

    def _parts(self, point: Array) -> Updates:
        return {_FEW: point[: self.metropolis.target.size], _WHITE: point[self.metropolis.target.size :]}

    def _started(self, point: HostArray, stand_ins: list[HostArray], scales: HostArray) -> tuple[Updates, States]:
        parts, sites = self._parts(point), self.whole.sites(self.fit.named(stand_ins), point, evaluate_on_host)
        states = self._placed(parts[_WHITE], stand_ins, self._parts(scales)[_WHITE])
        return sites, self._with_fitted(states, self.metropolis.init([parts])[1])

    def _with_fitted(self, states: States, fitted: States) -> States:
        unknown = np.full((*states["points"].shape[:2], self.metropolis.target.size), np.nan)
        return states | {"fitted": fitted, "beside_points": unknown}

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        values = self._with_stand_ins(values, state)
        parts = self._parts(start := self.whole.unconstrained(values))
        few, fitted = self.metropolis.step(values | parts, state["fitted"], random.fork(), adaptation_rate)
        state = state | {"fitted": fitted, "beside_points": keeping(state["beside_points"], few[_FEW], state["count"])}
        white, state = super().step(values | parts | few, state, random.fork(), adaptation_rate)
        has_moved = ((end := jnp.concatenate([few[_FEW], white[_WHITE]])) != start).any()
        sites = self.whole.sites(values, end)
        return {name: jnp.where(has_moved, value, values[name]) for name, value in sites.items()}, state

    def adapt(self, states: States, *, reshape: bool) -> States:
        fitted = self.metropolis.adapt(states["fitted"], reshape=reshape)
        return self._with_fitted(super().adapt(states, reshape=reshape), fitted)

    def _points(self, states: States) -> HostArray:
        return np.concatenate([states["beside_points"], states["points"]], axis=-1)

    def work(self, states: States) -> float:
        return super().work(states) + self.metropolis.work(states and states["fitted"]) + work([self.whole.density])
