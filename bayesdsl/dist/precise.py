"""Distributions that are results, and so answer in float64 whatever JAX's precision is."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesdsl.numerics.arrays import float64

_METHODS = ("log_prob", "cdf", "icdf", "entropy", "sample")
_PROPERTIES = ("mean", "variance")


def in_float64(method: Callable[..., Any]) -> Callable[..., Any]:
    """The result is a NumPy array, which keeps its digits. A JAX transformation keeps the caller's precision."""

    @functools.wraps(method)
    def wrapped(*positional: Any, **keywords: Any) -> Any:
        if jnp.result_type(float) == jnp.float64:
            return method(*positional, **keywords)
        inputs = [jnp.add(0, 0), *jax.tree.leaves((positional, keywords))]  # under `jit` even a constant is traced
        if any(isinstance(each, jax.core.Tracer) for each in inputs):
            return method(*positional, **keywords)
        with float64():
            widened = (np.asarray(each, float) if _is_float32(each) else each for each in positional)
            return np.asarray(method(*widened, **keywords))[()]

    return wrapped


def _is_float32(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray) and value.dtype == np.float32


def precise(distribution: Any) -> Any:
    """The same distribution, as a subclass whose methods are `in_float64`."""
    family: type = type(distribution)
    return _recast(distribution, _precise_family(family))


def plain(distribution: Any) -> Any:
    """Undoes `precise`, for the tables that look a family up."""
    family = vars(type(distribution)).get("_plain_family")
    return distribution if family is None else _recast(distribution, family)


@functools.cache
def _precise_family(family: type) -> type:
    members: dict[str, Any] = {name: in_float64(getattr(family, name)) for name in _METHODS}
    members |= {name: property(in_float64(getattr(family, name).fget)) for name in _PROPERTIES}
    members |= {"_plain_family": family, "__reduce__": lambda self: (precise, (plain(self),))}
    return type(family.__name__, (family,), members | {"__module__": family.__module__})


def _recast(distribution: Any, family: type) -> Any:
    recast: Any = object.__new__(family)
    vars(recast).update(vars(distribution))
    return recast
