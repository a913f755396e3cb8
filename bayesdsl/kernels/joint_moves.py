"""Metropolis on a small block, with group effects that follow it as their conditional modes would.

Coefficients and group effects trade off wherever predictors differ between groups, so with the effects held the block
can hardly move. Any fixed shear is valid, since it keeps volume; warm-up takes it from the curvature.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from bayesdsl.graph.algebra import lifted
from bayesdsl.graph.evaluate import Values, evaluate_on_host
from bayesdsl.graph.node import variable
from bayesdsl.kernels.metropolis import BlockMetropolis
from bayesdsl.kernels.protocol import Kernel, State, States, Updates, for_chains, of_chains, stacked
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.moves import POINT, Move
from bayesdsl.program.program import Program
from bayesdsl.results.nested_rhat import start_count

_SHEAR = "\0shear"
_NUDGE = 0.02  # of a spread, for finite differences
_WINDOWS_TO_CLIMB = 2  # the first mode was sought with the effects at their starts, so it is sought again


@dataclass(frozen=True)
class JointMetropolis(Kernel):
    metropolis: BlockMetropolis
    effects: Move
    """All the effects in parallel. It is not made: its densities give the curvature."""
    warmup = BlockMetropolis.warmup

    @classmethod
    def of(cls, program: Program, plain: BlockMetropolis, effects: Move) -> "JointMetropolis":
        block, (name,) = plain.target.block, effects.results
        site = program.sites[name]
        moved = lifted(lambda old, shear, jump: old + jnp.reshape(shear @ jump, site.shape))(
            site.variable,
            variable(_SHEAR, (site.size, block.free.size)),
            lifted(jnp.subtract)(block.free, block.inverse),
        )
        block = dataclasses.replace(
            block, values=block.values | {site.variable: moved}, stored=block.stored | {name: moved}
        )
        density = block.density(program.conditional(list(block.stored)))
        target = dataclasses.replace(plain.target, block=block, density=density)
        return cls(dataclasses.replace(plain, target=target), effects)

    def init(self, chains: Sequence[Values]) -> tuple[list[Updates], States]:
        shear = np.zeros((self.effects.density.size, self.metropolis.target.size))
        updates, own = self.metropolis.init([{**values, _SHEAR: shear} for values in chains])
        latest = stacked([{name: np.asarray(value)[None] for name, value in self._read(at).items()} for at in chains])
        updates = [{name: moved[name] for name in moved if name not in self.effects.results} for moved in updates]
        return updates, (own, for_chains(len(chains), shear=shear, windows=0), latest)

    def _read(self, values: Values) -> Updates:
        names = (self.effects.density.reads | self.metropolis.target.others) - {POINT, _SHEAR}
        return {name: values[name] for name in names}

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        own, tuning, _ = state
        updates, own = self.metropolis.step({**values, _SHEAR: tuning["shear"]}, own, random, adaptation_rate)
        return updates, (own, tuning, self._read({**values, **updates}))

    def adapt(self, states: States, *, reshape: bool) -> States:
        own, tuning, latest = states
        if not reshape:
            return self.metropolis.adapt(own, reshape=False), tuning, latest
        count = len(own["cholesky"])
        chains = [of_chains(latest, k) for k in range(start_count(count))]
        bends, twists = map(np.array, zip(*map(self._curvature, chains, own["cholesky"]), strict=True))
        shear = -twists.sum(axis=0) / bends.sum(axis=0)
        shear, windows = np.where((bends < 0).all(axis=0) & np.isfinite(shear), shear, 0), tuning["windows"][0]
        if windows < _WINDOWS_TO_CLIMB:
            own = self.metropolis.init([{**values, _SHEAR: shear} for values in chains])[1]
            own = of_chains(own, np.arange(count) % len(chains))
        else:
            own = self.metropolis.adapt(own, reshape=True)
        return own, for_chains(count, shear=shear, windows=windows + 1), latest

    def _curvature(self, values: Values, cholesky: HostArray) -> tuple[HostArray, HostArray]:
        """The log density's second derivatives in each effect, and in it and each of the block's coordinates."""
        target = self.metropolis.target
        values = {**values, _SHEAR: np.zeros((self.effects.density.size, target.size))}
        current, free = evaluate_on_host([self.effects.current, target.block.inverse], values)
        nudge = _NUDGE * current.std()

        def slope(free: HostArray, side: int) -> HostArray:
            at = {**values, **target.sites(values, free, evaluate_on_host)}
            near, far = (
                evaluate_on_host([self.effects.density], {**at, POINT: current + k * nudge})[0] for k in (0, side)
            )
            return np.asarray((far - near) / (side * nudge))

        here = slope(free, 1)
        along = np.column_stack([(slope(free + _NUDGE * axis, 1) - here) / _NUDGE for axis in cholesky.T])
        return (here - slope(free, -1))[:, None] / nudge, along @ np.linalg.inv(cholesky)

    def work(self, states: States) -> float:
        return self.metropolis.work(states[0])

    def report(self, states: States) -> dict[str, Any]:
        return self.metropolis.report(states[0])
