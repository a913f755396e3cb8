"""The kernels that a user can ask for. A key of `kernels=` is a site's name, or a tuple of names for a block."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from bayesdsl.errors import ModelError, quoted
from bayesdsl.language.statements import Statements


@dataclass(frozen=True)
class RandomWalk:
    """Random-walk Metropolis on the unconstrained scale, such as the log of a positive site.

    Args:
        scale: The sd of a step. Left out, warm-up tunes it.

    Example:
        >>> @bd.model
        ... def counts(y):
        ...     bd.observe("y", dist.Poisson(bd.sample("rate", dist.Gamma(2, 1))), y)
        >>> kernel = bd.kernels.RandomWalk(0.5)
        >>> bd.plan(counts([3, 5]), {"rate": kernel}).steps[0].kind
        'random_walk'
    """

    scale: float | None = None

    def __post_init__(self) -> None:
        if self.scale is not None and not (isinstance(self.scale, Real) and 0 < self.scale < math.inf):
            raise ModelError(f"RandomWalk's scale must be a positive number, or None to tune it; got {self.scale!r}.")


@dataclass(frozen=True)
class Independence:
    """Metropolis-Hastings from a fixed distribution.

    Args:
        proposal: A distribution. For a block: `{site: distribution}`, or one for all its elements end to end.

    Example:
        >>> @bd.model
        ... def counts(y):
        ...     bd.observe("y", dist.Poisson(bd.sample("rate", dist.Gamma(2, 1))), y)
        >>> kernel = bd.kernels.Independence(dist.Gamma(5, 1.5))
        >>> bd.plan(counts([3, 5]), {"rate": kernel}).steps[0].kind
        'user_metropolis'
    """

    proposal: Any


@dataclass(frozen=True)
class Metropolis:
    """Metropolis-Hastings from a proposal that depends on the current value.

    Args:
        proposal: From the current value to a distribution. For a block, it is given `{site: value}`.

    Example:
        >>> @bd.model
        ... def counts(y):
        ...     bd.observe("y", dist.Poisson(bd.sample("rate", dist.Gamma(2, 1))), y)
        >>> kernel = bd.kernels.Metropolis(lambda rate: dist.Gamma(10, 10 / rate))
        >>> bd.plan(counts([3, 5]), {"rate": kernel}).steps[0].kind
        'user_metropolis'
    """

    proposal: Callable[[Any], Any]


@dataclass(frozen=True)
class Gibbs:
    """A draw from a full conditional of your own, which is checked against the joint density.

    Args:
        conditional: From `values` to a distribution. `values` holds each site, observation and deterministic by name.

    Example:
        >>> @bd.model
        ... def counts(y):
        ...     bd.observe("y", dist.Poisson(bd.sample("rate", dist.Gamma(2, 1))), y)
        >>> kernel = bd.kernels.Gibbs(lambda values: dist.Gamma(2 + values["y"].sum(), 3))
        >>> bd.plan(counts([3, 5]), {"rate": kernel}).steps[0].kind
        'user_gibbs'
    """

    conditional: Callable[[Mapping[str, Any]], Any]


@dataclass(frozen=True)
class Slice:
    """Slice sampling, element by element. It serves integers too.

    Example:
        >>> @bd.model
        ... def counts(y):
        ...     bd.observe("y", dist.Poisson(bd.sample("rate", dist.Gamma(2, 1))), y)
        >>> kernel = bd.kernels.Slice()
        >>> bd.plan(counts([3, 5]), {"rate": kernel}).steps[0].kind
        'slice'
    """


@dataclass(frozen=True)
class NUTS:
    """The No-U-Turn sampler, for continuous sites.

    Example:
        >>> @bd.model
        ... def counts(y):
        ...     bd.observe("y", dist.Poisson(bd.sample("rate", dist.Gamma(2, 1))), y)
        >>> kernel = bd.kernels.NUTS()
        >>> bd.plan(counts([3, 5]), {"rate": kernel}).steps[0].kind
        'nuts'
    """


Request = RandomWalk | Independence | Metropolis | Gibbs | Slice | NUTS


def checked_requests(statements: Statements, kernels: Mapping[Any, Any] | None) -> dict[tuple[str, ...], Request]:
    if kernels is not None and not isinstance(kernels, Mapping):
        raise ModelError(f"kernels= maps sites to kernels, as in {{'x': bd.kernels.Slice()}}; got {kernels!r}.")
    found: dict[tuple[str, ...], Request] = {}
    for key, request in (kernels or {}).items():
        names = key if isinstance(key, tuple) else (key,)
        for name in names or (key,):
            if name not in statements.sites:
                raise ModelError(
                    f"kernels= names {name!r}, which is not an unknown of the model: {list(statements.sites)}."
                )
            if names.count(name) > 1 or any(name in others for others in found):
                raise ModelError(f"kernels= names '{name}' twice. Each site takes one kernel.")
        if not isinstance(request, Request):
            raise ModelError(
                f"kernels= gives {quoted(names)} {request!r}. Use one from bd.kernels, such as bd.kernels.Slice()."
            )
        found[names] = request
    return found
