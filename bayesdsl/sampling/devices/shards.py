"""Chains side by side on JAX devices. They stay there between blocks, and no device waits for another within one."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bayesdsl.errors import ModelError
from bayesdsl.graph.compiled import compiled_across
from bayesdsl.graph.evaluate import Values
from bayesdsl.kernels.protocol import State, States
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.sampling.devices.blocks import Block, Runner, Sweep, counters, in_rows_of, shaped_like
from bayesdsl.sampling.options import bytes_in_words

_BLOCK_BYTES = 2**26  # of each device; all of it is copied to the host, however few sweeps the block had
_LONGEST_BLOCK = 32
_BY_DEVICE = PartitionSpec(None, "device")


class Shards(Runner):
    """Arrays are (place, device, ...), so chains are dealt out in turn and the first ones need no regrouping."""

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
        self._watched_places = math.ceil(watched_chains / self._count)
        self._sharding = NamedSharding(Mesh(np.array(devices), ("device",)), _BY_DEVICE)
        self.rows = int(np.clip(_BLOCK_BYTES // (places * sweep.bytes_a_draw), 1, _LONGEST_BLOCK))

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
        return jax.device_put(jax.tree.map(lambda array: in_rows_of(self._count, array), tree), self._sharding)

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

    def draws(self, rows: slice) -> Block:
        return {name: array[:, rows].copy() for name, array in _fetched(self._draws).items()}

    def glimpse(self, chains: int, rows: slice) -> HostArray:
        return np.asarray(_fetched(self._glimpse)[:, rows])


def _fetched(tree: Any) -> Any:
    return jax.tree.map(
        lambda array: array.reshape(array.shape[0] * array.shape[1], *array.shape[2:]), jax.device_get(tree)
    )
