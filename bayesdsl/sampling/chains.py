"""Chains that run one compiled sweep, in threads."""

import functools
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesdsl.graph.compiled import compiled
from bayesdsl.graph.evaluate import Values, evaluate
from bayesdsl.graph.node import Node
from bayesdsl.kernels.protocol import InOrder, State, States
from bayesdsl.numerics.arrays import Array, HostArray, float64
from bayesdsl.numerics.noise import Noise
from bayesdsl.planning.steps import Plan
from bayesdsl.results.steps import StepReport

_BLOCK_BYTES = 2**20
_LONGEST_BLOCK = 4096
_SECONDS_A_BLOCK = 0.25  # how soon Ctrl-C and the progress bar are heard

Block = dict[str, HostArray]
"""Draws by name, as (chain, draw, ...)."""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def bytes_a_draw(recorded: Mapping[str, Node]) -> int:
    return sum(node.size * node.dtype.itemsize for node in recorded.values())


class Chains:
    """The state of all chains under one plan.

    The random numbers of a sweep come from the chain's key and the sweep's number alone, so the draws do not depend on
    how the run is cut into blocks, or on the threads.
    """

    def __init__(
        self, plan: Plan, starts: Sequence[Values], keys: HostArray, recorded: Mapping[str, Node], pool: Executor
    ) -> None:
        self.plan, self.keys, self.recorded, self._pool = plan, keys, recorded, pool
        self.kernel = InOrder(tuple(step.transition for step in plan.steps))
        self.values = [dict(values) for values in starts]
        self.states: States = None
        self.sweeps = 0
        self._rows = int(np.clip(_BLOCK_BYTES // max(bytes_a_draw(recorded), 1), 1, _LONGEST_BLOCK))
        self._sweeps_a_block = 4.0
        self._program: Callable[..., Any] | None = None

    def under(self, plan: Plan) -> "Chains":
        """The same chains from here on, with other kernels."""
        other = Chains(plan, self.values, self.keys, self.recorded, self._pool)
        other.sweeps = self.sweeps
        return other

    def begin(self, pinned: frozenset[str]) -> None:
        """Let the kernels set their first states, and move any start that is not `pinned`."""
        updates, self.states = self.kernel.init(self.values)
        for values, moved in zip(self.values, updates, strict=True):
            values.update({} if pinned & set(moved) else moved)

    def run(self, sweeps: int, *, thin: int = 1, tuning: bool = False) -> Iterator[tuple[int, Block]]:
        """Run on, giving the number of sweeps and the draws of each block of them."""
        if self._program is None:
            self._program = compiled(
                self._block, self.values[0], _one_chain(self.states, 0), self.keys[0], np.zeros(5, np.int64)
            )
        done = 0
        while done < sweeps:
            count = min(sweeps - done, math.ceil(self._sweeps_a_block), self._rows * thin - done % thin)
            began, counters = time.perf_counter(), np.array([self.sweeps, done, count, thin, tuning])
            rows = (done % thin + count) // thin
            advance = functools.partial(self._advance, counters, rows)
            values, states, draws = zip(*self._pool.map(advance, range(len(self.keys))), strict=True)
            block = {name: np.stack([each[name] for each in draws]) for name in self.recorded}
            self.values, self.states = list(values), jax.tree.map(lambda *each: np.stack(each), *states)
            self.sweeps, done = self.sweeps + count, done + count
            self._sweeps_a_block = min(
                16 * self._sweeps_a_block, count * _SECONDS_A_BLOCK / (time.perf_counter() - began), 1e9
            )
            yield count, block

    def _advance(self, counters: HostArray, rows: int, chain: int) -> tuple[Values, State, Block]:
        assert self._program is not None
        with float64():
            results = self._program(self.values[chain], _one_chain(self.states, chain), self.keys[chain], counters)
            values, state, draws = jax.tree.map(np.asarray, results)
        return values, state, {name: array[:rows] for name, array in draws.items()}

    def _block(self, values: Values, state: State, key: Array, counters: Array) -> tuple[Values, State, Values]:
        first, done, count, thin, tuning = counters

        def sweep(index: Array, carry: tuple[Values, State, Values]) -> tuple[Values, State, Values]:
            values, state, draws = carry
            gain = tuning * lax.rsqrt(1 + (done + index) * (1 + (done + index) / 16) / 4)
            updates, state = self.kernel.step(values, state, Noise(key).at(first + index), gain)
            values, row = {**values, **updates}, lax.div(lax.rem(done, thin) + index, thin)
            latest = zip(self.recorded, evaluate(list(self.recorded.values()), values), strict=True)
            return (
                values,
                state,
                {
                    name: lax.dynamic_update_index_in_dim(draws[name], value, row, 0, allow_negative_indices=False)
                    for name, value in latest
                },
            )

        empty = {name: jnp.zeros((self._rows, *node.shape), node.dtype) for name, node in self.recorded.items()}
        return lax.fori_loop(0, count, sweep, (values, state, empty))  # type: ignore[no-any-return]

    def reports(self) -> tuple[StepReport, ...]:
        return tuple(
            StepReport(step.sites, step.kernel, step.exact, step.reason, **step.transition.report(states))
            for step, states in zip(self.plan.steps, self.states, strict=True)
        )


def _one_chain(states: States, chain: int) -> State:
    return jax.tree.map(lambda array: array[chain], states)


def joined(blocks: Sequence[Block]) -> Block:
    return (
        blocks[0]
        if len(blocks) == 1
        else {name: np.concatenate([block[name] for block in blocks], axis=1) for name in blocks[0]}
    )
