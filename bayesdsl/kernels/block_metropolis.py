"""Metropolis-Hastings on a small block: a random walk, mixed with independent proposals from a fitted distribution.

The fitted proposal is Normal with a heavy-tailed part, so that the chain cannot stick in a tail. Its share of the steps
follows its acceptance rate in warm-up.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.special import gammaln

from bayesdsl.graph.evaluate import Values, work
from bayesdsl.kernels.geometry import Target
from bayesdsl.kernels.protocol import CALL_WORK, Kernel, State, States, Updates, accepts, for_chains, stacked
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.noise import Noise

_HEAVY_SHARE = 0.15
_HEAVY_FREEDOM = 4  # so that its chi-square is the sum of two exponentials
_HEAVY_SPREAD = 1.3
_MOST_INDEPENDENT = 0.9


@dataclass(frozen=True)
class BlockMetropolis(Kernel):
    target: Target
    independent: bool = True
    fixed_scale: float | None = None
    warmup = 500

    def init(self, chains: Sequence[Values]) -> tuple[list[Updates], States]:
        target, count = self.target, len(chains)
        updates, states, has_mode = target.start(chains)
        if self.fixed_scale:
            states = target.cleared(
                count, states["centre"][0], np.eye(target.size) if target.is_dense else np.ones(target.size)
            )
        scale = self.fixed_scale or (2.38 if has_mode else 0.5) / np.sqrt(target.size)
        share = (_MOST_INDEPENDENT if has_mode else 0.1) * self.independent
        # The density is kept with its point, and used only if nothing else has moved.
        states |= for_chains(count, kept_at=np.full(target.size, np.nan), kept=0)
        return updates, states | stacked([self._tuning(1, root, scale, share) for root in states["root"]])

    def _tuning(self, chains: int, root: HostArray, scale: float, share: float) -> States:
        inverse = {"inverse_root": np.linalg.inv(root)} if self.independent else {}
        return for_chains(chains, scale=scale, share=share, accepted=np.zeros(2), tried=np.zeros(2), **inverse)

    def step(self, values: Values, state: State, noise: Noise, gain: Array) -> tuple[Updates, State]:
        target = self.target
        density, current, white = target.given(values), target.free(values), noise.normal((target.size,))
        correction, is_independent = jnp.zeros(()), jnp.zeros((), bool)
        if not self.fixed_scale:
            heavy = _HEAVY_SPREAD * jnp.sqrt(-2 / jnp.log(noise.uniform() * noise.uniform()))
            white = white * jnp.where(noise.uniform() < _HEAVY_SHARE, heavy, 1)
        jump = target.stretch(state, white)
        proposed = current + state["scale"] * jump
        if self.independent:
            is_independent = noise.uniform() < state["share"]
            proposed = jnp.where(is_independent, state["centre"] + jump, proposed)
            back, forth = (
                self._proposal_density(each) for each in (state["inverse_root"] @ (current - state["centre"]), white)
            )
            correction = jnp.where(is_independent, back - forth, 0)
        old, new = self._current_density(density, current, state), density(proposed)
        accepted, chance = accepts(noise, new - old + correction)
        updates = {
            name: jnp.where(accepted, value, values[name]) for name, value in target.sites(values, proposed).items()
        }
        point, kind = target.free({**values, **updates}), jnp.stack([1.0 - is_independent, 1.0 * is_independent])
        tuning = 0 if self.fixed_scale else 2 * gain * kind[0] * (chance - 0.234 - 0.2 / target.size)
        return updates, target.observe(state, point) | {
            "scale": state["scale"] * jnp.exp(tuning),
            "accepted": state["accepted"] + kind * accepted,
            "tried": state["tried"] + kind,
            "kept_at": point,
            "kept": jnp.where(accepted, new, old),
        }

    def _current_density(self, density: Any, current: Array, state: State) -> Array:
        if self.target.others:
            return density(current)
        return lax.cond((current == state["kept_at"]).all(), lambda: state["kept"], lambda: density(current))

    def _proposal_density(self, white: Array) -> Array:
        size, squares, half = self.target.size, (white**2).sum(), _HEAVY_FREEDOM / 2
        constant = gammaln(half + size / 2) - gammaln(half) - size / 2 * np.log(half * _HEAVY_SPREAD**2)
        heavy = constant - (half + size / 2) * jnp.log1p(squares / (_HEAVY_FREEDOM * _HEAVY_SPREAD**2))
        return jnp.logaddexp(np.log(1 - _HEAVY_SHARE) - squares / 2, np.log(_HEAVY_SHARE) + heavy)

    def adapt(self, states: States, *, reshape: bool) -> States:
        return self.target.adapted(states, functools.partial(self._adapt, reshape=reshape))

    def _adapt(self, states: States, *, reshape: bool) -> States:
        target, count = self.target, len(states["count"])
        accepted, tried = states["accepted"].sum(axis=0), states["tried"].sum(axis=0)
        centre, root = states["centre"][0], states["root"][0]
        scale, share = self.fixed_scale or float(np.exp(np.log(states["scale"]).mean())), states["share"][0]
        rate = accepted[1] / max(tried[1], 1)
        if reshape and not self.fixed_scale:
            effective = accepted[1] * max(rate, 0.3) + accepted[0] / target.size
            # A proposal that is mostly accepted is better than one estimated from few draws.
            centre, new_root = target.learnt(
                states, effective, 1 + 30 * target.size**2 * rate**3, within=not self.independent
            )
            diagonals = (np.diag(each) if target.is_dense else each for each in (root, new_root))
            scale, root = scale * float(np.exp(np.log(np.divide(*diagonals)).mean())), new_root
            scale = min(scale, 3 / np.sqrt(target.size))
        if self.independent and tried[1]:
            share = float(
                np.clip(rate * target.size * 1.5, 0.3 if reshape else 0.05, _MOST_INDEPENDENT if rate > 0.5 else 0.6)
            )
        return states | target.cleared(count, centre, root) | self._tuning(count, root, scale, share)

    def work(self, states: States) -> float:
        once, moving = work([self.target.density]), work([self.target.density], [self.target.block.name])
        return once + moving * bool(self.target.others) + 4 * self.target.size**2 + 6 * CALL_WORK

    def report(self, states: States) -> dict[str, Any]:
        rate = states["accepted"].sum() / max(states["tried"].sum(), 1)
        return {"acceptance_rate": float(rate), "scale": float(states["scale"][0])}
