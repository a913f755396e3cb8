"""What a fit remembers of its model and its sampler, and the steps that a plan or a fit describes, as plain data.

The names of the fields are part of the file format.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bayesdsl.errors import listed
from bayesdsl.numerics.arrays import HostArray

Arrays = Mapping[str, HostArray]

_MOST_NAMES = 6

_FIGURES = {"acceptance_rate": "acceptance", "scale": "scale", "divergences": "divergences"}


@dataclass(frozen=True, repr=False)
class Step:
    """One step of a sweep: the update of some sites by one kernel.

    Attributes:
        sites: The sites that it updates.
        kernel: What it does, in words.
        exact: Whether it aims at a closed-form full conditional.
        reason: Why it was chosen, or what stood in the way of an exact step.
        kind: The name of its method, such as `"conjugate"` or `"nuts"`, which stays the same when the wording changes.
    """

    sites: tuple[str, ...]
    kernel: str
    exact: bool
    reason: str
    kind: str = field(default="", kw_only=True)

    def __repr__(self) -> str:
        return steps_in_words([self])


@dataclass(frozen=True, repr=False)
class StepReport(Step):
    """A `Step` that ran, with what its kernel saw.

    A figure that the kernel does not have is `None`.

    Attributes:
        acceptance_rate: The share of its proposals that were accepted after warm-up.
        scale: The tuned scale of a random walk, width of a slice or step size of HMC. It is on the unconstrained
            scale, and is a median over the elements.
        divergences: How many trajectories diverged after warm-up.
        shares: If its sites have separate modes, the share of the sweeps that each one had.
    """

    acceptance_rate: float | None = None
    scale: float | None = None
    divergences: int | None = None
    shares: list[float] | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Identity:
    """How a model behaves at a few points. Unlike a fingerprint, it holds in any version and on any machine."""

    points: Arrays
    """Every site, as (point, ...)."""
    densities: Arrays
    """Sums over the log density of each factor, as (point, sum)."""
    deterministics: Arrays
    bounds: Arrays
    """The same for each deterministic quantity, and for the ends of each site's range."""


@dataclass(frozen=True, eq=False, repr=False)
class SamplerState:
    """Where the chains stopped, and all else that it takes to go on as if they had not."""

    values: Arrays
    """Every site, stored or not, as (chain, ...)."""
    tuning: Arrays
    """The states of the kernels, by their place in the plan, as (chain, ...)."""
    keys: HostArray
    position: int
    """A chain's key and the number of the next sweep give its random numbers. At 0, the run starts again."""
    sweeps: int
    """Since warm-up. With thinning, some may have come after the last draw."""
    sentinels: Arrays
    landmarks: Arrays | None
    """Draws that only the diagnostics read: those beside the stored ones, and those of many chains in warm-up."""
    goal: int
    """The number of draws at which the run was to end, or to be judged next."""
    is_finished: bool
    ess: float | None
    """This and the rest are arguments of `fit`. It is None where `draws` was given."""
    thin: int
    warmup: int | None
    monitor: list[str]
    init: Arrays
    kernels: list[list[Any]]
    """The sites, the class and the scale of each."""
    plan: str = "first"
    """The kind of the plan that the chains run."""
    costs: Mapping[str, float] = field(default_factory=dict)
    """By kind of plan, the counted work for an effective draw as last measured. A plan that is not here is untried."""
    journal: Mapping[str, Any] | None = None
    """In a checkpoint whose warm-up is unfinished: how far that got. Only the version that wrote it reads it."""


def steps_in_words(steps: Sequence[Step]) -> str:
    lines = []
    for step in steps:
        names = listed(step.sites, _MOST_NAMES)
        figures = [(label, getattr(step, name, None)) for name, label in _FIGURES.items()]
        measured = ", ".join(f"{label} {value:.3g}" for label, value in figures if value is not None)
        lines.append(f"{names}: {step.kernel}" + (f" [{measured}]" if measured else "") + f"\n    {step.reason}")
    return "\n".join(lines)
