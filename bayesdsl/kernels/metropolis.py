"""Metropolis-Hastings on a small block: a random walk, mixed with independent proposals from a fitted distribution.

The fitted proposal is Normal with a heavy-tailed part, so that the chain cannot stick in a tail. Its share of the steps
follows its acceptance rate in warm-up. Slices follow if warm-up finds tails that it misses: see `tails.py`.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.special import gammaln

from bayesdsl import thresholds
from bayesdsl.dist.truncated import Truncated
from bayesdsl.graph.evaluate import Values, work
from bayesdsl.graph.node import Node
from bayesdsl.kernels.adaptation import BlockTarget
from bayesdsl.kernels.protocol import CALL_WORK, Kernel, State, States, Updates, chance_of, for_chains, stacked
from bayesdsl.kernels.rules import Candidate, Draft
from bayesdsl.kernels.tails import TRIES_A_SLICE, TailSlices, tail_slices
from bayesdsl.numerics.arrays import Array, HostArray, Shape
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.summing import has_many_hidden_chances

_SHARE = 0.15
_FREEDOM = 4  # so that its chi-square is the sum of two exponentials
_SPREAD = 1.3
_TRIES_AMONG_OTHERS = 3
_RATES_FOR_FEWER_TRIES = (0.6, 0.8)
_MOST_INDEPENDENT = 0.9
_TUNED = ("scale", "accepted", "tried")


@dataclass(frozen=True)
class BlockMetropolis(Kernel):
    target: BlockTarget
    independent: bool = True
    fixed_scale: float | None = None
    tails: TailSlices | None = None
    is_redrawn: bool = False
    """Each sweep also pays for a costly draw of what its density has summed out."""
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
        if self.tails:
            states |= stacked([self.tails.first(cholesky) for cholesky in states["cholesky"]])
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
        is_moved = self.target.others and self.independent and not self.target.by_differences
        return _TRIES_AMONG_OTHERS if is_moved or self.is_redrawn else 1

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        target, start = self.target, self.target.unconstrained(values)
        point, score, tuning = self._moves(target.given(values), start, state, random, adaptation_rate)
        has_moved = (point != start).any()
        updates = {
            name: jnp.where(has_moved, value, values[name]) for name, value in target.sites(values, point).items()
        }
        state = state | tuning | {"kept_at": target.unconstrained({**values, **updates}), "kept": score}
        if self.tails:
            log_weight = score - self._log_fitted(state, point) if self.tails.has_weights else jnp.zeros(())
            state, point = self.tails.observe(state, point, log_weight)
        return updates, target.observe(state, point)

    def _moves(
        self,
        density: Callable[[Array], Array],
        start: Array,
        state: State,
        random: RandomStream,
        adaptation_rate: Array,
    ) -> tuple[Array, Array, State]:
        """In one loop, so that the density is compiled once: move 0 only scores the start, and any slices come last."""
        tails, stream, last = self.tails, random.fork(), state["tries"]
        is_scored = jnp.zeros((), bool) if self.target.others else (start == state["kept_at"]).all()
        begun = {"count": 0, "move": is_scored.astype(int), "point": start, "score": state["kept"]}
        begun |= {"level": jnp.log(random.uniform()), "tuning": {name: state[name] for name in _TUNED}}
        if tails:
            last, first_turn = last + state["slices"] + random.uniform(), random.uniform() * tails.directions
            begun["bracket"] = np.zeros(2)  # the first move is never a slice

        def attempt(at: State) -> State:
            random, current, move = stream.at(at["count"]), at["point"], at["move"]
            proposed, correction, is_independent = self.propose(current, state | at["tuning"], random)
            is_a_slice, is_over = move > state["tries"], True
            if tails:
                shift = at["bracket"][0] + (at["bracket"][1] - at["bracket"][0]) * random.uniform()
                trial, log_jacobian = tails.trial(current, first_turn + move, shift, state, random)
                proposed = jnp.where(is_a_slice, trial, proposed)
                correction = jnp.where(is_a_slice, log_jacobian, correction)
            proposed = jnp.where(move > 0, proposed, current)
            new = density(proposed)
            log_ratio = new - at["score"] + correction
            accepted = (log_ratio > at["level"]) | (move == 0)
            if tails:
                bracket, is_over = tails.next_bracket(at["bracket"], shift, accepted | ~is_a_slice, random)
                at = at | {"bracket": bracket}
            kind = ((move > 0) & ~is_a_slice) * jnp.stack([1.0 - is_independent, 1.0 * is_independent])
            return at | {
                "count": at["count"] + 1,
                "move": move + is_over,
                "point": jnp.where(accepted, proposed, current),
                "score": jnp.where(accepted, new, at["score"]),
                "level": jnp.where(is_over, jnp.log(random.uniform()), at["level"]),
                "tuning": self.tuned(at["tuning"], kind, log_ratio, accepted, adaptation_rate / state["tries"]),
            }

        end = lax.while_loop(lambda at: at["move"] <= last, attempt, begun)
        return end["point"], end["score"], end["tuning"]

    def tuned(self, tuning: State, kind: Array, log_ratio: Array, accepted: Array, adaptation_rate: Array) -> State:
        """After one try. `kind` says whether it was a random walk, and whether it was from the fitted distribution."""
        excess = 0 if self.fixed_scale else chance_of(log_ratio) - 0.234 - 0.2 / self.target.size
        return {
            "scale": tuning["scale"] * jnp.exp(2 * adaptation_rate * kind[0] * excess),
            "accepted": tuning["accepted"] + kind * accepted,
            "tried": tuning["tried"] + kind,
        }

    def _log_fitted(self, state: State, point: Array) -> Array:
        return log_proposal(((state["inverse_cholesky"] @ (point - state["centre"])) ** 2).sum(), self.target.size)

    def propose(self, current: Array, state: State, random: RandomStream) -> tuple[Array, Array, Array]:
        """A point, the log of its proposal ratio, and whether it came from the fitted distribution."""
        white = random.normal((self.target.size,)) * (1 if self.fixed_scale else heavy_tails(random, ()))
        jump = self.target.unwhiten(state, white)
        walked = current + state["scale"] * jump
        if not self.independent:
            return walked, jnp.zeros(()), jnp.zeros((), bool)
        is_independent = random.uniform() < state["share"]
        back, forth = self._log_fitted(state, current), log_proposal((white**2).sum(), self.target.size)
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
        share = min(share, 2 / 3) if self.is_redrawn else share  # a walk gets out of a corner that the fit has missed
        tries = min(self._most_tries, 1 + sum(rate < enough for enough in _RATES_FOR_FEWER_TRIES))
        if self.tails:
            states = states | self.tails.adapted(states, cholesky, rate, reshape=reshape)
        return states | target.cleared(count, centre, cholesky) | self._tuning(count, cholesky, scale, share, tries)

    def work(self, states: States) -> float:
        once, moving = work([self.target.density]), work([self.target.density], [self.target.block.name])
        tries = self._most_tries if states is None else float(states["tries"].mean())
        if self.tails and states is not None:  # those of the test end with warm-up
            tries += TRIES_A_SLICE * float((states["slices"] * states["is_needed"]).mean())
        return once - (not self.target.others) * moving + tries * _work_a_try(self.target)

    def has_long_tails(self, states: States) -> bool:
        return bool(self.tails and states["extremes"][:, 0].max() > thresholds.VERY_FAR_OUT)

    def report(self, states: States) -> dict[str, Any]:
        rate = states["accepted"].sum() / max(states["tried"].sum(), 1)
        return {"acceptance_rate": float(rate), "scale": float(states["scale"][0])}


def small_block(draft: Draft, names: list[str], marginal: Node | None) -> Candidate | None:
    if has_many_hidden_chances(draft.program, names):
        return None
    # The gradient of a truncated law's mass takes several times as long to compile as the mass.
    has_mass = marginal is not None and any(factor.family is Truncated for factor in draft.program.blanket(names))
    is_cheap = marginal is not None and has_mass and work([marginal]) < thresholds.CHEAP_TRUNCATED_MARGINAL
    target = BlockTarget.of(draft.program, names, marginal, by_differences=has_mass, seeks_mode=not is_cheap)
    return fitted_metropolis(draft, names, target) if suits_a_fitted_proposal(target) else None


def suits_a_fitted_proposal(target: BlockTarget) -> bool:
    """It is of use only in few dimensions, and only while the conditional stays put."""
    return target.size <= (thresholds.LARGEST_MOVED_BLOCK if target.others else thresholds.LARGEST_FITTED_BLOCK)


def fitted_metropolis(draft: Draft, names: list[str], target: BlockTarget, *, is_redrawn: bool = False) -> Candidate:
    words = f"Metropolis on {target.size} (a fitted proposal and a random walk)"
    # Refits are mostly warm-up, which the test of the tails would make many times as long.
    tails = tail_slices(draft.program, names, target, _work_a_try(target)) if draft.may_seek_modes_again else None
    return Candidate.of(names, BlockMetropolis(target, tails=tails, is_redrawn=is_redrawn), words)


def _work_a_try(target: BlockTarget) -> float:
    return work([target.density], [target.block.name]) + 2 * target.size**2 + 6 * CALL_WORK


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
