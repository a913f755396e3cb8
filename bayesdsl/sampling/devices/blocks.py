"""A block of sweeps as one compiled loop, and what any way of running it must offer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesdsl.graph.evaluate import Values, evaluate
from bayesdsl.graph.node import Node
from bayesdsl.kernels.protocol import Kernel, State, States
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.lockstep import side_by_side
from bayesdsl.numerics.noise import Noise

_WATCHED_SCALARS = 60

Block = dict[str, HostArray]
"""Draws by name, as (chain, draw, ...)."""


def counters(first: int = 0, done: int = 0, count: int = 0, thin: int = 1, tuning: bool = False) -> HostArray:
    """A block runs `count` sweeps from the number `first`, after `done` of the present stretch."""
    return np.array([first, done, count, thin, tuning], np.int64)


@dataclass(frozen=True)
class Sweep:
    kernel: Kernel
    recorded: Mapping[str, Node]
    watched: Collection[str]
    """Those of the recorded quantities that warm-up looks at."""

    @property
    def bytes_a_draw(self) -> int:
        return max(sum(node.size * node.dtype.itemsize for node in self.recorded.values()), 1)

    def block(
        self, rows: int, values: Values, state: State, key: Array, counters: Array
    ) -> tuple[Values, State, Values]:
        """The new values and state, and up to `rows` draws along a first axis. Several keys run side by side."""
        first, done, count, thin, tuning = counters
        mapped: Callable[..., Any] = side_by_side if key.shape else lambda function: function

        def sweep(index: Array, carry: tuple[Values, State, Values]) -> tuple[Values, State, Values]:
            values, state, draws = carry
            gain = tuning * lax.rsqrt(1 + (done + index) * (1 + (done + index) / 16) / 4)

            def of_one_chain(values: Values, state: State, key: Array) -> tuple[Values, State, list[Array]]:
                updates, state = self.kernel.step(values, state, Noise(key).at(first + index), gain)
                values = {**values, **updates}
                return values, state, evaluate(list(self.recorded.values()), values)

            values, state, latest = mapped(of_one_chain)(values, state, key)
            row = lax.div(lax.rem(done, thin) + index, thin)
            draws = {
                name: lax.dynamic_update_index_in_dim(draws[name], value, row, 0, allow_negative_indices=False)
                for name, value in zip(self.recorded, latest, strict=True)
            }
            return values, state, draws

        empty = {name: jnp.zeros((rows, *key.shape, *node.shape), node.dtype) for name, node in self.recorded.items()}
        return lax.fori_loop(0, count, sweep, (values, state, empty))  # type: ignore[no-any-return]

    def glimpse(self, draws: Mapping[str, Array], xp: Any) -> Array:
        """Some scalars of each watched quantity, as (chain, draw, scalar). `xp` is NumPy or `jax.numpy`."""
        flat = [draws[name].reshape(*draws[name].shape[:2], self.recorded[name].size) for name in self.watched]
        return xp.concatenate([each[..., :: 1 + each.shape[2] // _WATCHED_SCALARS] for each in flat], 2, dtype=float)


class Runner(ABC):
    """Holds this machine's chains between blocks. Arrays come in and go out on the host, with chains first.

    What goes out may have further chains at its end, which only fill a device.
    """

    rows: int
    """The most draws in a block."""
    _values: Any
    _states: Any

    @property
    def place(self) -> tuple[Any, Any]:
        """Where the chains are. It copies nothing, and setting it takes them back there."""
        return self._values, self._states

    @place.setter
    def place(self, place: tuple[Any, Any]) -> None:
        self._values, self._states = place

    @abstractmethod
    def load_starts(self, starts: Values, start_of_chain: HostArray, keys: HostArray) -> None: ...

    @abstractmethod
    def load_states(self, states: States) -> None: ...

    @abstractmethod
    def advance(self, counters: HostArray) -> None:
        """Run a block to its end. If it is interrupted, the chains are as they were."""

    @abstractmethod
    def values(self, chains: int) -> Values:
        """Of the first chains."""

    @abstractmethod
    def states(self) -> States: ...

    @abstractmethod
    def draws(self, rows: slice) -> Block:
        """Of the last block."""

    @abstractmethod
    def glimpse(self, chains: int, rows: slice) -> HostArray:
        """`Sweep.glimpse` of the first chains in the last block."""


def in_rows_of(width: int, array: HostArray) -> HostArray:
    """(chain, ...) as (row, width, ...), with chains repeated to fill the last row."""
    rows = math.ceil(len(array) / width)
    filled = array if rows * width == len(array) else array[np.arange(rows * width) % len(array)]
    return filled.reshape(rows, width, *array.shape[1:])


def shaped_like(one_chain: Any, *leading: int) -> Any:
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct((*leading, *array.shape), array.dtype), one_chain)


def bytes_in(tree: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(tree))
