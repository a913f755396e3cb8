"""What a worker is asked for, and what its engine gives back. As in the speed benchmark's jobs, NumPy stays out."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.speed.jobs import Job, Run

PEER = "numpyro"

# The files by which a worker tells how far it has come.
READY = "ready"
OFF_DEVICE = "off_device"
ANSWER = "answer.json"


@dataclass(frozen=True)
class Task(Job):
    """Many chains of one model by one engine. `draws` is the most that a chain may make."""

    device: str = "gpu"
    chains: int | None = None
    """`None` asks bayesdsl for a default call."""
    monitored: str | None = None
    ordered_by: str | None = None


@dataclass(frozen=True)
class Batch(Run):
    """A run whose draws have the axes (chain, draw, ...)."""

    device: str = "cpu"
    chains: int = 1


Timed = Callable[[float], Batch]
"""Warms up and samples within about this many seconds."""
