"""The choices that hold for a whole run."""

import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    folder: Path | None
    cores: list[int]
    deadline: float
    """The reading of `time.monotonic` at which all workers are stopped."""
    seed: int
    rehearsal: bool

    @property
    def device(self) -> str:
        return "cpu" if self.rehearsal else "gpu"

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()
