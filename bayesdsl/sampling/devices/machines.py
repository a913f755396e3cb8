"""The processes of `jax.distributed`. Each runs some of the chains, and all see every draw and make every decision."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from bayesdsl.errors import ModelError
from bayesdsl.graph.node import digest_of
from bayesdsl.numerics.arrays import HostArray

T = TypeVar("T")

_MESSAGE_BYTES = 256
_PIECE_BYTES = 2**24 - 1


@dataclass(frozen=True)
class Machines:
    """Chain c runs on machine c % count. With one machine, nothing is sent."""

    count: int = 1
    index: int = 0

    def share(self, chains: int) -> HostArray:
        """This machine's chains. Some are repeated if need be, so that all machines have equally many."""
        return (self.index + self.count * np.arange(math.ceil(chains / self.count))) % chains

    def gathered(self, tree: T, chains: int) -> T:
        """Arrays with a first axis for this machine's chains, as arrays for the first `chains` of all machines."""
        arrays, structure = jax.tree.flatten(tree)
        if self.count > 1 and arrays:
            sent = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays]
            received = np.split(_from_all(np.concatenate(sent)), np.cumsum([part.size for part in sent])[:-1], axis=1)
            arrays = [
                np.stack([row.view(array.dtype).reshape(array.shape) for row in rows], axis=1).reshape(
                    self.count * len(array), *array.shape[1:]
                )
                for rows, array in zip(received, arrays, strict=True)
            ]
        return jax.tree.unflatten(structure, [array[:chains] for array in arrays])  # type: ignore[no-any-return]

    def agreed(self, decision: T) -> T:
        """The first machine's version of a few numbers or words. Clocks differ, and so may the last bit of a sum."""
        if self.count == 1:
            return decision
        message = json.dumps(decision).encode().ljust(_MESSAGE_BYTES)
        return json.loads(_from_all(np.frombuffer(message, np.uint8))[0].tobytes())  # type: ignore[no-any-return]

    def from_first(self, make: Callable[[], bytes]) -> bytes:
        """What `make` gives on the first machine, which alone calls it. A refusal there is raised on all."""
        if self.count == 1:
            return make()
        try:
            data, is_refused = make() if self.index == 0 else b"", False
        except ModelError as error:
            data, is_refused = str(error).encode(errors="replace"), True
        size, is_refused = self.agreed((len(data), is_refused))
        sent = np.frombuffer(data.ljust(size), np.uint8)
        data = b"".join(_from_all(sent[at : at + _PIECE_BYTES])[0].tobytes() for at in range(0, size, _PIECE_BYTES))
        if is_refused:
            raise ModelError(data.decode())
        return data

    def require_the_same(self, parts: dict[str, Any]) -> None:
        """Refuse, on every machine, unless all were given the same."""
        if self.count == 1:
            return
        digests = np.frombuffer(b"".join(digest_of(*jax.tree.leaves(part)) for part in parts.values()), np.uint8)
        everyones = _from_all(digests).reshape(self.count, len(parts), -1)
        for machine, part in np.argwhere((everyones != everyones[0]).any(axis=2)):
            raise ModelError(
                f"Processes 0 and {machine} differ in {list(parts)[part]}. To share a fit, all must make the same call "
                "with the same data. For a fit of its own on each, give device=jax.local_devices()."
            )


def _from_all(message: HostArray) -> HostArray:
    """The bytes of every machine, a row each. Lengths are rounded up, since each new one is compiled."""
    padded = np.zeros(max(1 << message.size.bit_length(), 4 * _MESSAGE_BYTES), np.uint8)
    padded[: message.size] = message
    return np.asarray(multihost_utils.process_allgather(padded))[:, : message.size]
