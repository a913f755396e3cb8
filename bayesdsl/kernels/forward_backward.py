"""Forward filtering and backward sampling (Chib, 1996): an exact joint draw of chains of discrete states."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp

from bayesdsl.compiler.state_chains import EVEN, ODD, StateChain
from bayesdsl.dist.scoring import finite_or_impossible
from bayesdsl.graph.evaluate import Values, hoisted, work
from bayesdsl.kernels.protocol import CALL_WORK, Kernel, State, States, Updates
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.noise import Noise

_IMPOSSIBLE = -1e300  # finite, so that a state that cannot be reached gives no NaN


@dataclass(frozen=True)
class ForwardBackward(Kernel):
    chain: StateChain

    def step(self, values: Values, state: State, noise: Noise, gain: Array) -> tuple[Updates, State]:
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
        gumbel = -jnp.log(-jnp.log(noise.uniform(single.shape)))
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
