"""The steps of a sampler, as a plan or a fit describes them."""

from collections.abc import Sequence
from dataclasses import dataclass

_MOST_NAMES = 6


@dataclass(frozen=True, repr=False)
class Step:
    sites: tuple[str, ...]
    kernel: str
    exact: bool
    """It aims at a closed-form full conditional."""
    reason: str

    def __repr__(self) -> str:
        return steps_in_words([self])


@dataclass(frozen=True, repr=False)
class StepReport(Step):
    """A step that ran. A figure that its kernel does not have is None."""

    acceptance_rate: float | None = None
    scale: float | None = None
    """The tuned scale of a walk, width of a slice or step size of NUTS, in free coordinates; a median over elements."""
    divergences: int | None = None


def steps_in_words(steps: Sequence[Step]) -> str:
    lines = []
    for step in steps:
        names = ", ".join(step.sites[:_MOST_NAMES]) + (
            f" and {len(step.sites) - _MOST_NAMES} more" * (len(step.sites) > _MOST_NAMES)
        )
        figures = [(label, getattr(step, name, None)) for name, label in _FIGURES.items()]
        measured = ", ".join(f"{label} {value:.3g}" for label, value in figures if value is not None)
        lines.append(f"{names}: {step.kernel}" + (f" [{measured}]" if measured else "") + f"\n    {step.reason}")
    return "\n".join(lines)


_FIGURES = {"acceptance_rate": "acceptance", "scale": "scale", "divergences": "divergences"}
