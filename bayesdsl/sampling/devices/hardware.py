"""What `device=` names: the CPU's threads or JAX devices, on one machine or on those of `jax.distributed`."""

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
from bayesdsl.numerics.arrays import HostArray, host_device

T = TypeVar("T")

MOST_HOST_BYTES = 8 * 2**30
"""For the state of all chains. The stored draws may take as much again."""
_MESSAGE_BYTES = 256
_PIECE_BYTES = 2**24 - 1


@dataclass(frozen=True)
class Machines:
    """The processes of `jax.distributed`. Each runs some of the chains, and all see every draw and make every decision.

    Chain c runs on machine c % count. With one machine, nothing is sent.
    """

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


@dataclass(frozen=True)
class Hardware:
    devices: tuple[Any, ...]
    """This machine's devices, on which chains run side by side. With none, they run in threads on the CPU."""
    machines: Machines

    @property
    def is_gpu(self) -> bool:
        return bool(self.devices) and self.devices[0].platform != "cpu"

    @property
    def units(self) -> int:
        """The devices on all machines; a machine's CPU counts as one."""
        return self.machines.count * max(len(self.devices), 1)

    @property
    def bytes_a_device(self) -> int:
        limits = [(device.memory_stats() or {}).get("bytes_limit") for device in self.devices]
        return int(self.machines.agreed(min(filter(None, limits), default=MOST_HOST_BYTES)))

    def __str__(self) -> str:
        details = [self.devices[0].device_kind] if self.is_gpu else []
        details += [f"{self.units} devices"] if len(self.devices) > 1 else []
        details += [f"{self.machines.count} machines"] if self.machines.count > 1 else []
        platform = self.devices[0].platform if self.devices else "cpu"
        return f"{platform} ({', '.join(details)})" if details else platform


def candidates(device: Any) -> list[Hardware]:
    """The hardware to choose from. Only `"auto"` with a GPU present gives more than one."""
    everyone = Machines(jax.process_count(), jax.process_index())
    if not isinstance(device, str) or device not in ("auto", "cpu", "gpu"):
        return [_listed(device, everyone)]
    has_cpu = host_device().platform == "cpu"
    if device == "cpu" and not has_cpu:
        raise ModelError("device='cpu', but JAX_PLATFORMS leaves the CPU out. Add it, as in JAX_PLATFORMS=cuda,cpu.")
    cpu = [Hardware((), everyone)] if has_cpu and device != "gpu" else []
    gpus = () if device == "cpu" else local_gpus()
    if not cpu and not gpus:
        raise ModelError(
            "device='gpu', but JAX finds no GPU. For an NVIDIA card with its driver, install the CUDA build of JAX: "
            'pip install "bayesdsl[cuda]". Or leave device= out, to use what there is.'
        )
    return [*cpu, Hardware(gpus, everyone)] if gpus else cpu


def local_gpus() -> tuple[Any, ...]:
    try:
        return tuple(jax.local_devices(backend="gpu"))
    except RuntimeError:
        return ()


def _listed(device: Any, everyone: Machines) -> Hardware:
    devices = list(device) if isinstance(device, list | tuple) else [device]
    if not devices or not all(isinstance(each, jax.Device) for each in devices):
        raise ModelError(f"device must be 'auto', 'cpu', 'gpu' or JAX devices, as from jax.devices(); got {device!r}.")
    if len(set(devices)) < len(devices) or len({each.platform for each in devices}) > 1:
        raise ModelError(f"device must list devices of one kind, each once; got {devices}.")
    if devices[0].platform == "tpu":
        raise ModelError("Sampling is in float64, which a TPU lacks. Give device='cpu' or 'gpu'.")
    processes = {each.process_index for each in devices}
    if processes != {everyone.index} and len(processes) < everyone.count:
        raise ModelError(
            f"device lists devices of processes {sorted(processes)}, and this is process {everyone.index} of "
            f"{everyone.count}. List only its own, or some of every process."
        )
    own = tuple(each for each in devices if each.process_index == everyone.index)
    return Hardware(own, everyone if len(processes) > 1 else Machines())
