"""A block of sweeps as one compiled loop, and the two ways to run it: in threads, or side by side on devices."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bayesdsl.errors import ModelError
from bayesdsl.graph.compiled import compiled, compiled_across
from bayesdsl.graph.evaluate import Values, evaluate
from bayesdsl.graph.gpu import in_gpu_form
from bayesdsl.graph.node import Node
from bayesdsl.kernels.protocol import Kernel, State, States, of_chains
from bayesdsl.numerics.arrays import Array, HostArray, float64
from bayesdsl.numerics.batching import batch_size, batches, padded
from bayesdsl.numerics.lockstep import side_by_side
from bayesdsl.numerics.random import RandomStream
from bayesdsl.results.label_switching import Symmetry
from bayesdsl.sampling.options import bytes_in_words

_WATCHED_SCALARS = 60
_BLOCK_BYTES = 2**20  # of each call in a thread
_DEVICE_BLOCK_BYTES = 2**24  # of each device. The host reuses buffers of this size, and maps larger ones afresh
_LONGEST_DEVICE_BLOCK = 32
_BY_DEVICE = PartitionSpec(None, "device")

DrawBlock = dict[str, HostArray]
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
    symmetry: Symmetry | None = None
    """Components that change places within a chain would make it look as if it had hardly moved."""

    @property
    def bytes_a_draw(self) -> int:
        return max(sum(node.size * node.dtype.itemsize for node in self.recorded.values()), 1)

    def block(
        self, rows: int, values: Values, state: State, key: Array, counters: Array
    ) -> tuple[Values, State, Values]:
        """The new values and state, and up to `rows` draws along a first axis. Several keys run side by side."""
        first, done, count, thin, tuning = counters

        def sweep(index: Array, carry: tuple[Values, State, Values]) -> tuple[Values, State, Values]:
            values, state, draws = carry
            adaptation_rate = tuning * lax.rsqrt(1 + (done + index) * (1 + (done + index) / 16) / 4)

            def of_one_chain(values: Values, state: State, key: Array) -> tuple[Values, State, list[Array]]:
                updates, state = self.kernel.step(values, state, RandomStream(key).at(first + index), adaptation_rate)
                values = {name: updates.get(name, value) for name, value in values.items()}
                return values, state, evaluate(list(self.recorded.values()), values)

            mapped = side_by_side(in_gpu_form(of_one_chain)) if key.shape else of_one_chain
            values, state, latest = mapped(values, state, key)
            row = lax.div(lax.rem(done, thin) + index, thin)
            draws = {
                name: lax.dynamic_update_index_in_dim(draws[name], value, row, 0, allow_negative_indices=False)
                for name, value in zip(self.recorded, latest, strict=True)
            }
            return values, state, draws

        empty = {name: jnp.zeros((rows, *key.shape, *node.shape), node.dtype) for name, node in self.recorded.items()}
        return lax.fori_loop(0, count, sweep, (values, state, empty))  # type: ignore[no-any-return]

    def in_turn(self, rows: int, chains: tuple[Values, State, Array], counters: Array) -> Any:
        """A block of each of the chains, which lie along a first axis."""
        if len(counters) > 1:
            return lax.map(lambda chain: self.block(rows, *chain), (*chains, counters))
        only = jax.tree.map(lambda array: array[0], (*chains, counters))
        return jax.tree.map(lambda array: array[None], self.block(rows, *only))

    def glimpse(self, draws: Mapping[str, Array], xp: Any) -> Array:
        """Some scalars of each watched quantity, as (chain, draw, scalar). `xp` is NumPy or `jax.numpy`."""
        if self.symmetry is not None:
            draws = {name: self.symmetry.unnumbered(name, draws[name], xp) for name in self.watched}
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
    def draws(self, rows: slice) -> DrawBlock:
        """Of the last block."""

    @abstractmethod
    def glimpse(self, chains: int, rows: slice) -> HostArray:
        """`Sweep.glimpse` of the first chains in the last block."""


def shaped_like(one_chain: Any, *leading: int) -> Any:
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct((*leading, *array.shape), array.dtype), one_chain)


def bytes_in(tree: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(tree))


class Threads(Runner):
    """Chains on the CPU, where each runs the program of a single chain in a pool of threads.

    One call runs up to `width` chains in turn, since a call for each of thousands would cost more than they do. If they
    are few, they are still shared among `least_calls`. The places that are left over in a call run no sweeps.
    """

    def __init__(
        self,
        sweep: Sweep,
        example: tuple[Values, State, Array],
        pool: Executor,
        most_rows: int,
        width: int,
        least_calls: int = 1,
    ) -> None:
        self._sweep, self._pool, self._width, self._least_calls = sweep, pool, width, least_calls
        self.rows = batch_size(width * sweep.bytes_a_draw, most_rows, _BLOCK_BYTES)
        arguments = shaped_like(example, width), np.stack([counters()] * width)
        self._program = compiled(functools.partial(sweep.in_turn, self.rows), *arguments)
        self._draws: list[DrawBlock] = []

    def load_starts(self, starts: Values, start_of_chain: HostArray, keys: HostArray) -> None:
        self._each = min(self._width, math.ceil(len(keys) / self._least_calls))
        self._places = [padded(batch, self._width) for batch in batches(len(keys), self._each)]
        self._keys = [keys[places] for places in self._places]
        self._values = [of_chains(starts, start_of_chain[places]) for places in self._places]

    def load_states(self, states: States) -> None:
        self._states = [of_chains(states, places) for places in self._places]

    def advance(self, counters: HostArray) -> None:
        calls = zip(self._values, self._states, self._keys, strict=True)
        results = self._pool.map(functools.partial(self._run, counters), calls, self._places)
        self._values, self._states, self._draws = map(list, zip(*results, strict=True))

    def _run(self, busy: HostArray, batch: Any, places: HostArray) -> Any:
        is_left_over = np.diff(places, prepend=-1) == 0
        with float64():
            return jax.tree.map(np.asarray, self._program(batch, np.where(is_left_over[:, None], counters(), busy)))

    def _joined(self, by_call: list[Any], chains: int | None = None, *rows: slice) -> Any:
        needed = by_call if chains is None else by_call[: math.ceil(chains / self._each)]
        return jax.tree.map(lambda *arrays: np.concatenate([each[: self._each, *rows] for each in arrays]), *needed)

    def values(self, chains: int) -> Values:
        return self._joined(self._values, chains)  # type: ignore[no-any-return]

    def states(self) -> States:
        return self._joined(self._states)

    def draws(self, rows: slice) -> DrawBlock:
        return self._joined(self._draws, None, rows)  # type: ignore[no-any-return]

    def glimpse(self, chains: int, rows: slice) -> HostArray:
        return np.asarray(self._sweep.glimpse(self._joined(self._draws, chains, rows), np))


class Shards(Runner):
    """Chains side by side on JAX devices. They stay there between blocks, and no device waits for another within one.

    Arrays are (place, device, ...), so chains are dealt out in turn and the first ones need no regrouping. Fewer chains
    than it was compiled for are repeated to fill the places.
    """

    def __init__(
        self,
        sweep: Sweep,
        example: tuple[Values, State, Array],
        devices: Sequence[Any],
        chains: int,
        watched_chains: int,
        bytes_a_device: int,
    ) -> None:
        self._sweep, self._count, places = sweep, len(devices), math.ceil(chains / len(devices))
        self._places, self._watched_places = places, math.ceil(watched_chains / self._count)
        self._sharding = NamedSharding(Mesh(np.array(devices), ("device",)), _BY_DEVICE)
        self.rows = batch_size(places * sweep.bytes_a_draw, _LONGEST_DEVICE_BLOCK, _DEVICE_BLOCK_BYTES)

        def admit(size: int) -> None:
            if size > bytes_a_device:
                raise ModelError(
                    f"{places:,} chains on one device would take {bytes_in_words(size)}, and it has "
                    f"{bytes_in_words(bytes_a_device)}. Ask for fewer chains, or name less in keep=."
                )

        self._program = compiled_across(
            self._sharding, self._on_one_device, shaped_like(example, places, 1), counters(), admit
        )

    def _on_one_device(self, chains: Any, counters: Array) -> Any:
        values, states, keys = jax.tree.map(lambda array: array[:, 0], chains)
        values, states, draws = self._sweep.block(self.rows, values, states, keys, counters)
        draws = {name: array.swapaxes(0, 1) for name, array in draws.items()}
        glimpse = self._sweep.glimpse({name: array[: self._watched_places] for name, array in draws.items()}, jnp)
        return jax.tree.map(lambda array: array[:, None], (values, states, draws, glimpse))

    def _placed(self, tree: Any) -> Any:
        def in_places(array: HostArray) -> HostArray:
            shape = (self._places, self._count, *array.shape[1:])
            return array.reshape(shape) if len(array) == self._places * self._count else np.resize(array, shape)

        return jax.device_put(jax.tree.map(in_places, tree), self._sharding)

    def load_starts(self, starts: Values, start_of_chain: HostArray, keys: HostArray) -> None:
        self._keys = self._placed(keys)
        self._values = {name: self._placed(array[start_of_chain]) for name, array in starts.items()}

    def load_states(self, states: States) -> None:
        self._states = self._placed(states)

    def advance(self, counters: HostArray) -> None:
        self._draws = self._glimpse = None  # they make room for the next
        results = jax.block_until_ready(self._program((self._values, self._states, self._keys), counters))
        self._values, self._states, self._draws, self._glimpse = results

    def values(self, chains: int) -> Values:
        places = math.ceil(chains / self._count)
        return {name: _fetched(array[:places]) for name, array in self._values.items()}

    def states(self) -> States:
        return _fetched(self._states)

    def draws(self, rows: slice) -> DrawBlock:
        return {name: np.ascontiguousarray(array[:, rows]) for name, array in _fetched(self._draws).items()}

    def glimpse(self, chains: int, rows: slice) -> HostArray:
        return np.asarray(_fetched(self._glimpse)[:, rows])


def _fetched(tree: Any) -> Any:
    return jax.tree.map(
        lambda array: array.reshape(array.shape[0] * array.shape[1], *array.shape[2:]), jax.device_get(tree)
    )
