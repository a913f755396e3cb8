"""Draws from distributions known in closed form."""

import functools
import itertools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp

from bayesdsl.dist.variates import categorical, draw
from bayesdsl.graph.evaluate import Values, evaluate, hoisted, substitute, work
from bayesdsl.graph.node import Node, constant
from bayesdsl.kernels.protocol import CALL_WORK, Kernel, State, States, Updates, repeated
from bayesdsl.language.statements import Law
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.elementary import finite_or_impossible
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.conditionals.conjugate_pairs import Conditional
from bayesdsl.program.conditionals.enumeration import CANDIDATE, CHOSEN, Choice, candidate
from bayesdsl.program.conditionals.gaussian import NOISE, GaussianBlock
from bayesdsl.program.conditionals.hmm import EVEN, ODD, StateChain

_VARIATE_WORK = 40


@dataclass(frozen=True)
class ConjugateDraw(Kernel):
    conditional: Conditional

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        parameters = evaluate(self.conditional.parameters, values)
        name, drawn = self.conditional.site.name, self.conditional.family.draw(random, *parameters)
        return {name: jnp.where(jnp.isnan(drawn), values[name], drawn)}, state  # NaN would spread to every site

    def work(self, states: States) -> float:
        return work(self.conditional.parameters) + _VARIATE_WORK * self.conditional.site.size + 3 * CALL_WORK


@dataclass(frozen=True)
class GaussianDraw(Kernel):
    block: GaussianBlock

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        drawn = evaluate(list(self.block.drawn.values()), {**values, NOISE: random.normal((self.block.size,))})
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

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        return {self.name: draw(random, self.law.build(evaluate(self.law.leaves, values)))}, state

    def work(self, states: States) -> float:
        return work(self.law.leaves) + CALL_WORK


# Gibbs draws of finite discrete sites, by scoring every value.

_UNROLLED = 8
_WORK_AT_ONCE = 2e6


@dataclass(frozen=True)
class Enumerate(Kernel):
    choice: Choice

    @functools.cached_property
    def _unrolled(self) -> list[Node] | None:
        """With each state as a constant, a lookup by label folds to a scalar."""
        if self.choice.states > _UNROLLED or self.choice.table is not None:
            return None
        return [
            substitute([self.choice.density], {candidate: constant(np.int32(k))})[0] for k in range(self.choice.states)
        ]

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        return repeated(self.choice.repeats, self._once, self.choice.results, values, state, random)

    def _once(self, values: Values, state: State, random: RandomStream) -> tuple[Updates, State]:
        chosen = (
            self._among_many(values, random)
            if self._unrolled is None
            else _among_few(evaluate(self._unrolled, values), random)
        )
        results = evaluate(list(self.choice.results.values()), {**values, CHOSEN: chosen})
        return dict(zip(self.choice.results, results, strict=True)), state

    def _among_many(self, values: Values, random: RandomStream) -> Array:
        choice = self.choice
        if choice.table is not None:
            scores = evaluate([choice.table], values)[0][None]
        else:
            density = hoisted([choice.density], values, [CANDIDATE])
            batch = int(np.clip(_WORK_AT_ONCE // (work([choice.density], [CANDIDATE]) + 1), 1, choice.states))
            states = np.arange(choice.states, dtype=np.int32)
            scores = lax.map(lambda state: density({CANDIDATE: state})[0], states, batch_size=batch).T
        scores = finite_or_impossible(scores)
        return categorical(random, jnp.exp(scores - scores.max(axis=-1, keepdims=True)))

    def work(self, states: States) -> float:
        return self.choice.work + self.choice.repeats * (
            10 * self.choice.states * self.choice.density.size + 2 * CALL_WORK
        )


def _among_few(scores: list[Array], random: RandomStream) -> Array:
    scores = [finite_or_impossible(score) for score in scores]
    uniform = random.uniform(scores[0].shape)
    if len(scores) == 2:
        return uniform * (1 + jnp.exp(scores[0] - scores[1])) < 1
    highest = functools.reduce(jnp.maximum, scores)
    *running, whole = itertools.accumulate(jnp.exp(score - highest) for score in scores)
    return sum(
        ((partial < uniform * whole).astype(np.int32) for partial in running), jnp.zeros(uniform.shape, np.int32)
    )


# Forward filtering and backward sampling (Chib, 1996): an exact joint draw of chains of discrete states.

_IMPOSSIBLE = -1e300  # finite, so that a state that cannot be reached gives no NaN


@dataclass(frozen=True)
class ForwardBackward(Kernel):
    chain: StateChain

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        chain, (single, pair) = self.chain, self.scores(values)

        def forward(filtered: Array, scores: tuple[Array, Array]) -> tuple[Array, Array]:
            joint = filtered[:, None] + scores[0]
            highest = joint.max(axis=0)
            ahead = highest + jnp.log(jnp.exp(joint - highest).sum(axis=0)) + scores[1]
            return jnp.maximum(ahead - ahead.max(axis=0), _IMPOSSIBLE), filtered

        def backward(following: Array, scores: tuple[Array, Array]) -> tuple[Array, Array]:
            into = jnp.where(np.arange(chain.states)[:, None] == following, scores[1], 0).sum(axis=1)
            current = jnp.argmax(scores[0] + into, axis=0)
            return current, current

        last, filtered = lax.scan(forward, single[0], (pair, single[1:]))
        gumbel = -jnp.log(-jnp.log(random.uniform(single.shape)))
        end = jnp.argmax(last + gumbel[-1], axis=0)
        _, earlier = lax.scan(backward, end, (filtered + gumbel[:-1], pair), reverse=True)
        states = jnp.concatenate([earlier, end[None]]).T
        return {chain.site.name: chain.lowest + states.reshape(chain.site.shape).astype(np.int64)}, state

    def log_conditional(self, values: Values) -> Array:
        """The log probability of the site's path in `values`, given the other sites."""
        chain, (single, pair) = self.chain, self.scores(values)
        states = (values[chain.site.name] - chain.lowest).reshape(chain.single.shape).T
        path = jax.nn.one_hot(states, chain.states, axis=1) > 0
        score = jnp.where(path, single, 0).sum() + jnp.where(path[:-1, :, None] & path[1:, None], pair, 0).sum()

        def forward(sums: Array, scores: tuple[Array, Array]) -> tuple[Array, None]:
            return logsumexp(sums[:, None] + scores[0], axis=0) + scores[1], None

        return score - logsumexp(lax.scan(forward, single[0], (pair, single[1:]))[0], axis=0).sum()

    def scores(self, values: Values) -> tuple[Array, Array]:
        """As (time, state, chain) and (time, state, next state, chain)."""
        states = np.arange(self.chain.states, dtype=np.int32)
        single, pair = (hoisted([node], values, [EVEN, ODD]) for node in (self.chain.single, self.chain.pair))
        singles = jax.vmap(lambda state: single({EVEN: state})[0])(states).transpose(2, 0, 1)
        pairs = jax.vmap(lambda even: jax.vmap(lambda odd: pair({EVEN: even, ODD: odd})[0])(states))(states).transpose(
            3, 0, 1, 2
        )[:-1]
        starts_even = (np.arange(len(pairs)) % 2 == 0).reshape(-1, 1, 1, 1)
        pairs = jnp.where(starts_even, pairs, pairs.swapaxes(1, 2))
        return jnp.maximum(finite_or_impossible(singles), _IMPOSSIBLE), jnp.maximum(
            finite_or_impossible(pairs), _IMPOSSIBLE
        )

    def work(self, states: States) -> float:
        chain = self.chain
        scoring = chain.states * (work([chain.single]) + chain.states * (work([chain.pair]) + 10 * chain.site.size))
        return scoring + chain.site.shape[-1] * CALL_WORK
