"""Losses. Each is called as `loss(theta, action)`, element by element, on numbers or on NumPy or JAX arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesdsl.decision.arguments import check_cost
from bayesdsl.errors import ModelError

__all__ = ["Absolute", "Linear", "Quadratic"]


@dataclass(frozen=True)
class Quadratic:
    """`weight(theta) * (action - theta) ** 2`. The Bayes action is the mean, weighted if `weight` is given."""

    weight: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        if self.weight is not None and not callable(self.weight):
            raise ModelError(
                f"weight must be a function of theta, and is {self.weight!r}. Write, say, weight=lambda t: 1 / t."
            )

    def __call__(self, theta: Any, action: Any) -> Any:
        squared = (_real(action) - _real(theta)) ** 2
        return squared if self.weight is None else self.weight(_real(theta)) * squared

    def __repr__(self) -> str:
        weight = "" if self.weight is None else f"weight={getattr(self.weight, '__name__', self.weight)}"
        return f"Quadratic({weight})"


@dataclass(frozen=True)
class Absolute:
    """`abs(action - theta)`. The Bayes action is the median."""

    def __call__(self, theta: Any, action: Any) -> Any:
        return abs(_real(action) - _real(theta))


@dataclass(frozen=True, kw_only=True)
class Linear:
    """`under` for each unit that the action falls short of theta, and `over` for each unit that it exceeds it.

    The Bayes action is the quantile `under / (under + over)`.
    """

    under: float
    over: float

    def __post_init__(self) -> None:
        for name in ("under", "over"):
            object.__setattr__(self, name, check_cost(name, getattr(self, name)))

    def __call__(self, theta: Any, action: Any) -> Any:
        excess = _real(action) - _real(theta)
        return abs(excess) * (self.over * (excess > 0) + self.under * (excess < 0))


def _real(value: Any) -> Any:
    """Floats, since unsigned integers wrap when subtracted. Operators alone leave a traced JAX array traceable."""
    return 1.0 * (np.asarray(value) if isinstance(value, list | tuple) else value)
