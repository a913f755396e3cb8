"""Reading what a user gives, in 64 bits, whether or not a model is being traced."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from numpyro.distributions import constraints

from bayesdsl.decision.arguments import each_draw
from bayesdsl.dist.scalar_law import Curve, read_law
from bayesdsl.dist.scoring import unvalidated, unwrap
from bayesdsl.dist.supports import bounds_of, interval_of, support_of
from bayesdsl.dist.tabulated import Domain
from bayesdsl.errors import ModelError
from bayesdsl.language.tracing import IMPROPER
from bayesdsl.numerics.arrays import HostArray, float64


@contextmanager
def at_once() -> Iterator[None]:
    """Compute now and in 64 bits, even inside a model's body."""
    with float64(), unvalidated(), jax.core.eval_context():
        yield


def is_traced(*things: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(things))


def is_improper(distribution: Any) -> bool:
    return isinstance(unwrap(distribution).base, IMPROPER)


def _refuse_traced(thing: Any, what: str) -> None:
    if is_traced(thing):
        raise ModelError(
            f"{what} cannot depend on an unknown, since this prior is solved for once. Give plain numbers."
        )


def numbers(given: Any, what: str) -> HostArray:
    _refuse_traced(given, what)
    try:
        values = np.array(given, np.float64)
    except (TypeError, ValueError):
        raise ModelError(f"{what} must be numeric; got {given!r}.") from None
    if not np.isfinite(values).all():
        raise ModelError(f"{what} must be finite, with no gaps; got {given!r}.")
    return values


def number(given: Any, what: str) -> float:
    value = numbers(given, what)
    if value.ndim:
        raise ModelError(f"{what} must be one number, and has shape {value.shape}.")
    return float(value)


def curve(function: Callable[[Any], Any], what: str) -> Curve:
    """A user's function of one number, as one of a vector. It is NaN where Python's arithmetic gives up."""
    if not callable(function):
        raise ModelError(f"{what} must be a function of one value, such as lambda t: t**2; got {function!r}.")

    def guarded(x: Any) -> Any:
        try:
            return function(x)
        except (ArithmeticError, ValueError):
            if np.ndim(x):
                raise
            return np.nan

    def applied(x: HostArray) -> HostArray:
        values = each_draw(lambda pick: guarded(pick(x)), len(x), what)
        if values.shape != x.shape:
            raise ModelError(f"{what} must return one number for one value, and returned shape {values.shape[1:]}.")
        return values.astype(np.float64)

    return applied


def read_domain(support: Any) -> Domain:
    ends = interval_of(support) if isinstance(support, constraints.Constraint) and not support.event_dim else None
    if ends is None:
        raise ModelError(
            "The support must be a scalar constraint, such as dist.constraints.positive, interval(0, 1) or "
            f"integer_interval(1, 6); got {support!r}."
        )
    low, high = (
        sign * np.inf if end is None else number(end, "An end of the support")
        for sign, end in zip((-1, 1), ends, strict=True)
    )
    return Domain(low, high, bool(support.is_discrete))


def read_density(distribution: Any, what: str) -> tuple[Curve, Domain, list[float]]:
    """A scalar distribution's log density, its domain, and the places near which its mass may lie."""
    if getattr(distribution, "shape", None) is None or not hasattr(distribution, "log_prob") or distribution.shape():
        raise ModelError(f"{what} must be a scalar distribution, such as dist.Normal(0, 2); got {distribution!r}.")
    _refuse_traced(distribution, what)
    law, (low, high) = read_law(distribution), bounds_of(support_of(distribution))
    ends = (law.low, law.high)
    if hasattr(distribution, "mixing_distribution"):
        ends = (float(np.min(low)), float(np.max(high)))
    return law.log_density, Domain(*ends, law.discrete), [*law.centres, *law.breaks]
