"""The losses that compare an action with theta itself, element by element."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesdsl.decision.arguments import check_cost
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import namespace


@dataclass(frozen=True)
class Quadratic:
    """`weight(theta) * (action - theta) ** 2`. The Bayes action is the mean, weighted if `weight` is given.

    Args:
        weight: A function of theta that is never negative.

    Example:
        >>> bd.loss.Quadratic()(theta=1, action=4)
        9.0
    """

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
    """`abs(action - theta)`. The Bayes action is the median.

    Example:
        >>> bd.loss.Absolute()(theta=1, action=4)
        3.0
    """

    def __call__(self, theta: Any, action: Any) -> Any:
        return abs(_real(action) - _real(theta))


@dataclass(frozen=True, kw_only=True)
class Linear:
    """A loss in proportion to the error, on each side. The Bayes action is the quantile `under / (under + over)`.

    Args:
        under: The cost of each unit by which the action falls short of theta.
        over: The cost of each unit by which it exceeds theta.

    Example:
        >>> bd.loss.Linear(under=3, over=1)(theta=2, action=[0, 4]).tolist()
        [6.0, 2.0]
    """

    under: float
    over: float

    def __post_init__(self) -> None:
        for name in ("under", "over"):
            object.__setattr__(self, name, check_cost(name, getattr(self, name)))

    def __call__(self, theta: Any, action: Any) -> Any:
        excess = _real(action) - _real(theta)
        return abs(excess) * (self.over * (excess > 0) + self.under * (excess < 0))


@dataclass(frozen=True)
class ZeroOne:
    """0 if the action equals theta, else 1. The Bayes action is the most probable value of a discrete theta.

    Example:
        >>> bd.loss.ZeroOne()(theta=2, action=[1, 2]).tolist()
        [1.0, 0.0]
    """

    def __call__(self, theta: Any, action: Any) -> Any:
        return 1.0 * (_real(action) != _real(theta))


@dataclass(frozen=True)
class Relative:
    """`(action / theta - 1) ** 2`. The Bayes action is `E[1 / theta] / E[1 / theta ** 2]`.

    Example:
        >>> bd.loss.Relative()(theta=2, action=3)
        0.25
    """

    def __call__(self, theta: Any, action: Any) -> Any:
        return ((_real(action) - _real(theta)) / _real(theta)) ** 2


@dataclass(frozen=True)
class Stein:
    """`action / theta - log(action / theta) - 1`, for a positive theta. The Bayes action is `1 / E[1 / theta]`.

    Example:
        >>> print(bd.loss.Stein()(theta=1, action=2).round(3))
        0.307
    """

    def __call__(self, theta: Any, action: Any) -> Any:
        return (_real(action) - _real(theta)) / _real(theta) - _log_ratio(theta, action)


@dataclass(frozen=True)
class LogQuadratic:
    """`log(action / theta) ** 2`, for a positive theta. The Bayes action is the geometric mean.

    Example:
        >>> bd.loss.LogQuadratic()(theta=2, action=[1, 4]).round(3).tolist()
        [0.48, 0.48]
    """

    def __call__(self, theta: Any, action: Any) -> Any:
        return _log_ratio(theta, action) ** 2


@dataclass(frozen=True)
class Linex:
    """`exp(c * (action - theta)) - c * (action - theta) - 1`. The Bayes action is `-log(E[exp(-c * theta)]) / c`.

    Args:
        c: Above 0 it punishes an action that is too high, and below 0 one that is too low.

    Example:
        >>> bd.loss.Linex(1)(theta=0, action=[-2, 2]).round(3).tolist()
        [1.135, 4.389]
    """

    c: float

    def __post_init__(self) -> None:
        c = np.asarray(self.c)
        if c.ndim or c.dtype.kind not in "iuf" or not 0 < abs(c) < math.inf:
            raise ModelError(
                f"Linex needs one finite number c other than 0, and got {self.c!r}. Give c > 0 to punish an action "
                "that is too high, c < 0 for one too low, or use Quadratic() for neither."
            )
        object.__setattr__(self, "c", float(c))

    def __call__(self, theta: Any, action: Any) -> Any:
        excess = self.c * (_real(action) - _real(theta))
        return namespace(excess).expm1(excess) - excess


def _log_ratio(theta: Any, action: Any) -> Any:
    """Keeps its digits where the two are close, and where they are far apart."""
    theta, action = _real(theta), _real(action)
    excess = (action - theta) / theta
    xp = namespace(excess)
    close = excess > -0.5
    return close * xp.log1p(xp.maximum(excess, -0.5)) + (1 - close) * xp.log(action / theta)


def _real(value: Any) -> Any:
    """Floats, since unsigned integers wrap when subtracted. Operators alone leave a traced JAX array traceable."""
    return 1.0 * (np.asarray(value) if isinstance(value, list | tuple) else value)
