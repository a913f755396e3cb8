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

from bayesdsl import thresholds
from bayesdsl.graph.evaluate import Values, work
from bayesdsl.graph.node import Node
from bayesdsl.kernels.adaptation import BlockTarget
from bayesdsl.kernels.protocol import CALL_WORK, Kernel, State, States, Updates, accepts, for_chains, stacked
from bayesdsl.kernels.rules import Candidate, Draft
from bayesdsl.numerics.arrays import Array, HostArray, Shape
from bayesdsl.numerics.random import RandomStream

_SHARE = 0.15
_FREEDOM = 4  # so that its chi-square is the sum of two exponentials
_SPREAD = 1.3
_TRIES_AMONG_OTHERS = 3
_RATES_FOR_FEWER_TRIES = (0.6, 0.8)
_MOST_INDEPENDENT = 0.9


@dataclass(frozen=True)
class BlockMetropolis(Kernel):
    target: BlockTarget
    independent: bool = True
    fixed_scale: float | None = None
    kind = "metropolis"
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
        return updates, states | stacked(
            [self._tuning(1, cholesky, scale, share, self._most_tries) for cholesky in states["cholesky"]]
        )

    def _tuning(self, chains: int, cholesky: HostArray, scale: float, share: float, tries: int) -> States:
        inverse = {"inverse_cholesky": np.linalg.inv(cholesky)} if self.independent else {}
        return for_chains(
            chains, scale=scale, share=share, tries=tries, accepted=np.zeros(2), tried=np.zeros(2), **inverse
        )

    @property
    def _most_tries(self) -> int:
        """Where other sites move, each sweep must score the current point afresh. Further tries share that cost."""
        return _TRIES_AMONG_OTHERS if self.target.others and self.independent and not self.target.by_differences else 1

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        target, stream = self.target, random.fork()
        density, start = target.given(values), target.unconstrained(values)

        def attempt(number: Array, carry: tuple[Array, Array, State]) -> tuple[Array, Array, State]:
            """Number 0 only scores the current point, so that the density is compiled once."""
            current, old, tuning = carry
            random, is_a_try = stream.at(number), number > 0
            proposed, correction, is_independent = self._propose(current, state | tuning, random)
            new = density(jnp.where(is_a_try, proposed, current))
            accepted, chance = accepts(random, new - old + correction)
            kind = is_a_try * jnp.stack([1.0 - is_independent, 1.0 * is_independent])
            stretch = 0 if self.fixed_scale else 2 * adaptation_rate * kind[0] * (chance - 0.234 - 0.2 / target.size)
            tuning = {
                "scale": tuning["scale"] * jnp.exp(stretch / state["tries"]),
                "accepted": tuning["accepted"] + kind * accepted,
                "tried": tuning["tried"] + kind,
            }
            return jnp.where(accepted & is_a_try, proposed, current), jnp.where(accepted | ~is_a_try, new, old), tuning

        is_scored = jnp.zeros((), bool) if target.others else (start == state["kept_at"]).all()
        tuning = {name: state[name] for name in ("scale", "accepted", "tried")}
        point, score, tuning = lax.fori_loop(
            is_scored.astype(int), state["tries"].astype(int) + 1, attempt, (start, state["kept"], tuning)
        )
        has_moved = (point != start).any()
        updates = {
            name: jnp.where(has_moved, value, values[name]) for name, value in target.sites(values, point).items()
        }
        return updates, target.observe(state, point) | tuning | {
            "kept_at": target.unconstrained({**values, **updates}),
            "kept": score,
        }

    def _propose(self, current: Array, state: State, random: RandomStream) -> tuple[Array, Array, Array]:
        """A point, the log of its proposal ratio, and whether it came from the fitted distribution."""
        white = random.normal((self.target.size,)) * (1 if self.fixed_scale else heavy_tails(random, ()))
        jump = self.target.unwhiten(state, white)
        walked = current + state["scale"] * jump
        if not self.independent:
            return walked, jnp.zeros(()), jnp.zeros((), bool)
        is_independent = random.uniform() < state["share"]
        back, forth = (
            log_proposal((each**2).sum(), self.target.size)
            for each in (state["inverse_cholesky"] @ (current - state["centre"]), white)
        )
        return (
            jnp.where(is_independent, state["centre"] + jump, walked),
            jnp.where(is_independent, back - forth, 0),
            is_independent,
        )

    def adapt(self, states: States, *, reshape: bool) -> States:
        return self.target.adapted(states, functools.partial(self._adapt, reshape=reshape))

    def _adapt(self, states: States, *, reshape: bool) -> States:
        target, count = self.target, len(states["count"])
        accepted, tried = states["accepted"].sum(axis=0), states["tried"].sum(axis=0)
        centre, cholesky = states["centre"][0], states["cholesky"][0]
        scale, share = self.fixed_scale or float(np.exp(np.log(states["scale"]).mean())), states["share"][0]
        rate = accepted[1] / max(tried[1], 1)
        if reshape and not self.fixed_scale:
            effective = min(accepted[1] * max(rate, 0.3) + accepted[0] / target.size, states["count"].sum())
            # A proposal that is mostly accepted is better than one estimated from few draws.
            centre, new_cholesky = target.learnt(
                states, effective, 1 + 30 * target.size**2 * rate**3, within=not self.independent
            )
            diagonals = (np.diag(each) if target.is_dense else each for each in (cholesky, new_cholesky))
            scale, cholesky = scale * float(np.exp(np.log(np.divide(*diagonals)).mean())), new_cholesky
            scale = min(scale, 3 / np.sqrt(target.size))
        if self.independent and tried[1]:
            share = float(
                np.clip(rate * target.size * 1.5, 0.3 if reshape else 0.05, _MOST_INDEPENDENT if rate > 0.5 else 0.6)
            )
        tries = min(self._most_tries, 1 + sum(rate < enough for enough in _RATES_FOR_FEWER_TRIES))
        return states | target.cleared(count, centre, cholesky) | self._tuning(count, cholesky, scale, share, tries)

    def work(self, states: States) -> float:
        once, moving = work([self.target.density]), work([self.target.density], [self.target.block.name])
        tries = self._most_tries if states is None else float(states["tries"].mean())
        return (
            once + (tries - 1 + bool(self.target.others)) * moving + tries * (2 * self.target.size**2 + 6 * CALL_WORK)
        )

    def report(self, states: States) -> dict[str, Any]:
        rate = states["accepted"].sum() / max(states["tried"].sum(), 1)
        return {"acceptance_rate": float(rate), "scale": float(states["scale"][0])}


def small_block(draft: Draft, names: list[str], marginal: Node | None) -> Candidate | None:
    target = BlockTarget.of(draft.program, names, marginal)
    return fitted_metropolis(names, target) if suits_a_fitted_proposal(target) else None


def suits_a_fitted_proposal(target: BlockTarget) -> bool:
    """It is of use only in few dimensions, and only while the conditional stays put."""
    return target.size <= (thresholds.LARGEST_MOVED_BLOCK if target.others else thresholds.LARGEST_FITTED_BLOCK)


def fitted_metropolis(names: list[str], target: BlockTarget) -> Candidate:
    words = f"Metropolis on {target.size} (a fitted proposal and a random walk)"
    return Candidate.of(names, BlockMetropolis(target), words)


def heavy_tails(random: RandomStream, shape: Shape) -> Array:
    """The factor that turns standard normal noise into this shape."""
    heavy = _SPREAD * jnp.sqrt(-2 / jnp.log(random.uniform(shape) * random.uniform(shape)))
    return jnp.where(random.uniform(shape) < _SHARE, heavy, 1)


def log_proposal(squared_length: Array, dimension: int) -> Array:
    """Its log density, up to a constant."""
    half = _FREEDOM / 2
    constant = gammaln(half + dimension / 2) - gammaln(half) - dimension / 2 * np.log(half * _SPREAD**2)
    heavy = constant - (half + dimension / 2) * jnp.log1p(squared_length / (_FREEDOM * _SPREAD**2))
    return jnp.logaddexp(np.log(1 - _SHARE) - squared_length / 2, np.log(_SHARE) + heavy)
