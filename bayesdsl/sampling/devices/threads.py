"""Chains on the CPU: each runs the program of a single chain, in a pool of threads."""

import functools
import math
from concurrent.futures import Executor
from typing import Any

import jax
import numpy as np
from jax import lax

from bayesdsl.graph.compiled import compiled
from bayesdsl.graph.evaluate import Values
from bayesdsl.kernels.protocol import State, States, of_chains, stacked
from bayesdsl.numerics.arrays import Array, HostArray, float64
from bayesdsl.sampling.devices.blocks import Block, Runner, Sweep, counters, in_rows_of, shaped_like

_BLOCK_BYTES = 2**20
_LONGEST_BLOCK = 4096


class Threads(Runner):
    """One call runs a batch of `width` chains in turn, since a call for each of thousands would cost more than they."""

    def __init__(self, sweep: Sweep, example: tuple[Values, State, Array], width: int, pool: Executor) -> None:
        self._sweep, self._width, self._pool = sweep, width, pool
        self.rows = int(np.clip(_BLOCK_BYTES // (width * sweep.bytes_a_draw), 1, _LONGEST_BLOCK))
        self._program = compiled(self._in_turn, shaped_like(example, width), counters())
        self._draws: list[Block] = []

    def _in_turn(self, batch: Any, counters: Array) -> Any:
        def block(chain: Any) -> Any:
            values, state, key = chain
            return self._sweep.block(self.rows, values, state, key, counters)

        if self._width > 1:
            return lax.map(block, batch)
        return jax.tree.map(lambda array: array[None], block(jax.tree.map(lambda array: array[0], batch)))

    def load_starts(self, starts: Values, start_of_chain: HostArray, keys: HostArray) -> None:
        self._keys = in_rows_of(self._width, keys)
        self._values = [
            {name: array[batch] for name, array in starts.items()} for batch in in_rows_of(self._width, start_of_chain)
        ]

    def load_states(self, states: States) -> None:
        batches = jax.tree.map(functools.partial(in_rows_of, self._width), states)
        self._states = [of_chains(batches, batch) for batch in range(len(self._keys))]

    def advance(self, counters: HostArray) -> None:
        batches = zip(self._values, self._states, self._keys, strict=True)
        results = self._pool.map(functools.partial(self._run, counters), batches)
        self._values, self._states, self._draws = map(list, zip(*results, strict=True))

    def _run(self, counters: HostArray, batch: Any) -> Any:
        with float64():
            return jax.tree.map(np.asarray, self._program(batch, counters))

    def values(self, chains: int) -> Values:
        return stacked(self._values[: math.ceil(chains / self._width)])  # type: ignore[no-any-return]

    def states(self) -> States:
        return stacked(self._states)

    def draws(self, rows: slice, batches: int | None = None) -> Block:
        return {
            name: np.concatenate([batch[name][:, rows] for batch in self._draws[:batches]])
            for name in self._sweep.recorded
        }

    def glimpse(self, chains: int, rows: slice) -> HostArray:
        return np.asarray(self._sweep.glimpse(self.draws(rows, math.ceil(chains / self._width)), np))
