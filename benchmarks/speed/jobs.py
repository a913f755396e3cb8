"""What an engine is asked for, and what it gives back.

NumPy is not imported here, since a worker reads its job before it is pinned, and threads started by then would not be.
"""

from dataclasses import dataclass, field
from typing import Any

Data = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """One chain of one model by one engine."""

    engine: str
    model: str
    draws: int | None
    """`None` asks bayesdsl for a fit with no option set."""
    warmup: int | None = None
    """`None` leaves it to bayesdsl."""
    stored: tuple[str, ...] | None = None
    """`None` stores every unknown and deterministic quantity."""
    correlated: bool = False
    """NUTS then adapts a dense or low-rank mass matrix."""
    seed: int = 0


@dataclass(frozen=True)
class Run:
    draws: dict[str, Any]
    """NumPy arrays, with the draws along the first axis."""
    seconds: dict[str, float]
    """For `compile`, `warmup` and `sample`, and from bayesdsl for `diagnose` too."""
    notes: list[str] = field(default_factory=list)
    """The problems that bayesdsl reported."""
    peak_bytes: int | None = None
    """The most memory that the process held, imports included, where the system tells."""
