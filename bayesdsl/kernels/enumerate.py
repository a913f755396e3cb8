"""Gibbs draws of finite discrete sites, by scoring every value."""

import functools
import itertools
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesdsl.compiler.enumeration import CANDIDATE, CHOSEN, Choice, candidate
from bayesdsl.dist.scoring import finite_or_impossible
from bayesdsl.dist.variates import categorical
from bayesdsl.graph.evaluate import Values, evaluate, hoisted, substitute, work
from bayesdsl.graph.node import Node, constant
from bayesdsl.kernels.protocol import CALL_WORK, Kernel, State, States, Updates, repeated
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.noise import Noise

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

    def step(self, values: Values, state: State, noise: Noise, gain: Array) -> tuple[Updates, State]:
        return repeated(self.choice.repeats, self._once, self.choice.results, values, state, noise)

    def _once(self, values: Values, state: State, noise: Noise) -> tuple[Updates, State]:
        chosen = (
            self._among_many(values, noise)
            if self._unrolled is None
            else _among_few(evaluate(self._unrolled, values), noise)
        )
        results = evaluate(list(self.choice.results.values()), {**values, CHOSEN: chosen})
        return dict(zip(self.choice.results, results, strict=True)), state

    def _among_many(self, values: Values, noise: Noise) -> Array:
        choice = self.choice
        if choice.table is not None:
            scores = evaluate([choice.table], values)[0][None]
        else:
            density = hoisted([choice.density], values, [CANDIDATE])
            batch = int(np.clip(_WORK_AT_ONCE // (work([choice.density], [CANDIDATE]) + 1), 1, choice.states))
            states = np.arange(choice.states, dtype=np.int32)
            scores = lax.map(lambda state: density({CANDIDATE: state})[0], states, batch_size=batch).T
        scores = finite_or_impossible(scores)
        return categorical(noise, jnp.exp(scores - scores.max(axis=-1, keepdims=True)))

    def work(self, states: States) -> float:
        return self.choice.work + self.choice.repeats * (
            10 * self.choice.states * self.choice.density.size + 2 * CALL_WORK
        )


def _among_few(scores: list[Array], noise: Noise) -> Array:
    scores = [finite_or_impossible(score) for score in scores]
    uniform = noise.uniform(scores[0].shape)
    if len(scores) == 2:
        return uniform * (1 + jnp.exp(scores[0] - scores[1])) < 1
    highest = functools.reduce(jnp.maximum, scores)
    *running, whole = itertools.accumulate(jnp.exp(score - highest) for score in scores)
    return sum(
        ((partial < uniform * whole).astype(np.int32) for partial in running), jnp.zeros(uniform.shape, np.int32)
    )
