"""Gibbs draws of finite discrete sites: by scoring every value, or by forward filtering and backward sampling."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesdsl.dist.variates import categorical
from bayesdsl.graph.evaluate import Values, evaluate, hoisted, substitute, work
from bayesdsl.graph.node import Node, constant
from bayesdsl.kernels.protocol import CALL_WORK, InOrder, Kernel, State, States, Updates, repeated
from bayesdsl.kernels.rules import Candidate, Draft, Rejection, in_parallel
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.elementary import finite_or_impossible
from bayesdsl.numerics.operands import derived
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.conditionals import enumeration, hmm
from bayesdsl.program.conditionals.enumeration import CANDIDATE, CHOSEN, Choice, candidate
from bayesdsl.program.conditionals.hmm import StateChain
from bayesdsl.program.program import NotApplicableError

_UNROLLED = 8
_WORK_AT_ONCE = 2e6


@dataclass(frozen=True)
class Enumerate(Kernel):
    choice: Choice
    kind = "enumeration"

    @derived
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
        if len(scores) == 1:  # or XLA computes them inside the search for the largest, one at a time
            scores = lax.optimization_barrier(scores)
        return categorical(random, jnp.exp(scores - scores.max(axis=-1, keepdims=True)))

    def work(self, states: States) -> float:
        return self.choice.work + self.choice.repeats * (
            10 * self.choice.states * self.choice.density.size + 2 * CALL_WORK
        )


@dataclass(frozen=True)
class ForwardBackward(Kernel):
    chain: StateChain
    kind = "forward_backward"

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        return {self.chain.site.name: self.chain.draw(values, random)}, state

    def work(self, states: States) -> float:
        return self.chain.work + self.chain.single.shape[1] * CALL_WORK


def hidden_markov_states(draft: Draft) -> Iterator[Candidate]:
    for name in filter(draft.program.is_discrete, draft.open):
        if (chain := hmm.derive(draft.program, name)) is not None:
            chains, length = chain.single.shape
            words = f"forward filtering and backward sampling of {length:,} steps of {chain.states} states"
            reason = "no term reads more than two neighbours in time"
            yield Candidate.of([name], ForwardBackward(chain), words + in_parallel(chains), reason, exact=True)


def tied_sites(draft: Draft) -> Iterator[Candidate]:
    """Small sets of tied elements go jointly, since one at a time they can freeze."""
    program = draft.program
    for names in program.connected([name for name in draft.open if enumeration.is_finite(program, name)]):
        if (found := enumeration.jointly(program, names)) is not None:
            choice, groups = found
            words = f"joint enumeration of {choice.states} states{in_parallel(groups.count)}"
            reason = "the elements are tied together, and their states are few"
            yield Candidate.of(names, Enumerate(choice), words, reason, exact=True)


def finite_sites(draft: Draft) -> Iterator[Candidate | Rejection]:
    for name in filter(draft.program.is_discrete, draft.open):
        try:
            choices, how = enumeration.by_element(draft.program, name)
        except NotApplicableError as error:
            yield Rejection(name, str(error))
            continue
        words = f"enumeration of {max(choice.states for choice in choices):,} values" + (f", {how}" if how else "")
        kernel = InOrder(tuple(map(Enumerate, choices)))
        yield Candidate.of([name], kernel, words, "it is discrete, with a finite support", exact=True)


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
