"""The kernels that a user can ask for. A key of `kernels=` is a site's name, or a tuple of names for a block."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from bayesdsl.errors import ModelError


@dataclass(frozen=True)
class RandomWalk:
    """Random-walk Metropolis on the unconstrained scale (the log of a positive site). A given `scale` is not tuned."""

    scale: float | None = None

    def __post_init__(self) -> None:
        if self.scale is not None and not (isinstance(self.scale, Real) and 0 < self.scale < math.inf):
            raise ModelError(f"RandomWalk's scale must be a positive number, or None to tune it; got {self.scale!r}.")


@dataclass(frozen=True)
class Independence:
    """Metropolis-Hastings from a fixed distribution.

    For a block: `{site: distribution}`, or one for all its elements.
    """

    proposal: Any


@dataclass(frozen=True)
class Metropolis:
    """Metropolis-Hastings from `proposal(current)`, a distribution. For a block, `current` is `{site: value}`."""

    proposal: Callable[[Any], Any]


@dataclass(frozen=True)
class Gibbs:
    """A draw from `conditional(values)`, which is checked against the joint density.

    `values` holds every site, and the data by site.
    """

    conditional: Callable[[Mapping[str, Any]], Any]


@dataclass(frozen=True)
class Slice:
    """Slice sampling, element by element."""


@dataclass(frozen=True)
class NUTS:
    """The No-U-Turn sampler."""


Request = RandomWalk | Independence | Metropolis | Gibbs | Slice | NUTS
