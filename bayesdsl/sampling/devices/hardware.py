"""What `device=` names."""

import os
from dataclasses import dataclass
from typing import Any

import jax

from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import host_device
from bayesdsl.sampling.devices.machines import Machines

MOST_HOST_BYTES = 8 * 2**30
"""For the state of all chains. The stored draws may take as much again."""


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
        details += [f"{self.units} devices"] * (len(self.devices) > 1)
        details += [f"{self.machines.count} machines"] * (self.machines.count > 1)
        platform = self.devices[0].platform if self.devices else "cpu"
        return f"{platform} ({', '.join(details)})" if details else platform


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def candidates(device: Any) -> list[Hardware]:
    """The hardware to choose from. Only `"auto"` with a GPU present gives more than one."""
    everyone = Machines(jax.process_count(), jax.process_index())
    if not isinstance(device, str) or device not in ("auto", "cpu", "gpu"):
        return [_listed(device, everyone)]
    has_cpu = host_device().platform == "cpu"
    if device == "cpu" and not has_cpu:
        raise ModelError("device='cpu', but JAX_PLATFORMS leaves the CPU out. Add it, as in JAX_PLATFORMS=cuda,cpu.")
    cpu = [Hardware((), everyone)] * (has_cpu and device != "gpu")
    gpus = () if device == "cpu" else local_gpus()
    if not cpu and not gpus:
        raise ModelError(
            "device='gpu', but JAX finds no GPU. For an NVIDIA card with its driver, install the CUDA build of JAX: "
            'pip install "bayesdsl[cuda]". Or leave device= out, to use what there is.'
        )
    return cpu + [Hardware(gpus, everyone)] * bool(gpus)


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
