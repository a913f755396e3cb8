"""What an engine is asked for, and what it gives back.

NumPy is not imported here, since a worker reads its job before it is pinned, and threads started by then would not be.
"""

import pkgutil
import time
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

Data = dict[str, Any]
FEWEST_DRAWS = 200


@dataclass(frozen=True)
class Job:
    """One chain of one model by one engine."""

    engine: str
    model: str
    """A name in the speed benchmark's models/, or `module:name` for a model that is kept elsewhere."""
    draws: int | None
    """`None` asks bayesdsl for a fit with no option set."""
    warmup: int | None = None
    """`None` leaves it to bayesdsl."""
    stored: tuple[str, ...] | None = None
    """`None` stores every unknown and deterministic quantity."""
    correlated: bool = False
    """NUTS then adapts a dense or low-rank mass matrix."""
    seed: int = 0
    median_start: bool = field(default=True, kw_only=True)
    """NumPyro then starts at the prior's medians. Its default start takes less time to compile."""
    patience: float | None = field(default=None, kw_only=True)
    """Fewer draws are made where all of them would take more than about this many seconds."""
    cpu_limit: int | None = field(default=None, kw_only=True)
    """With a limit, the run is timed in CPU seconds, and stopped after this many."""

    def clock(self) -> float:
        return time.process_time() if self.cpu_limit else time.perf_counter()

    def find(self, *modules: ModuleType) -> Any:
        """The model, from the first of the modules that has it unless it names its own."""
        if ":" in self.model:
            return pkgutil.resolve_name(self.model)
        return next(getattr(module, self.model) for module in modules if hasattr(module, self.model))

    def draws_after(self, warmup_seconds: float) -> int:
        """How many draws to make, given the pace of warm-up."""
        if self.patience is None:
            return self.draws
        return min(self.draws, max(FEWEST_DRAWS, round(self.warmup * self.patience / warmup_seconds)))


@dataclass(frozen=True)
class Run:
    draws: dict[str, Any]
    """NumPy arrays, with the draws along the first axis."""
    seconds: dict[str, float]
    """For `compile`, `warmup` and `sample`, and from bayesdsl for `diagnose` too."""
    notes: list[str] = field(default_factory=list)
    """The kinds of the problems that the engine reported."""
    peak_bytes: int | None = None
    """The most memory that the process held, imports included, where the system tells."""
