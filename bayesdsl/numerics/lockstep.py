"""Chains side by side in one program, as a GPU runs them.

There a loop lasts until its slowest chain is done, both sides of a branch run, and a scatter makes threads queue. Code
that has a better form for that asks `is_on()` while it is traced. Both forms give the same result, up to rounding.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bayesdsl.numerics.arrays import Array

_AXIS = "chains in lockstep"
_is_on = ContextVar("lockstep", default=False)


def is_on() -> bool:
    return _is_on.get()


def side_by_side(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of one chain, for arguments with a first axis for the chains."""

    def mapped(*arguments: Any) -> Any:
        token = _is_on.set(True)
        try:
            return jax.vmap(function, axis_name=_AXIS)(*arguments)
        finally:
            _is_on.reset(token)

    return mapped


def largest(number: Array) -> Array:
    """The largest over the chains. As the bound of a loop, it spares the masking of those that are done."""
    return lax.pmax(number, _AXIS) if is_on() else number


def branch(condition: Array, taken: Callable[[], Any], otherwise: Any) -> Any:
    """`taken()` where the condition holds. It costs nothing when it holds for no chain."""
    if not is_on():
        return lax.cond(condition, taken, lambda: otherwise)

    def where_needed() -> Any:
        return jax.tree.map(lambda new, old: jnp.where(condition, new, old), taken(), otherwise)

    return lax.cond(largest(condition.astype(int)) > 0, where_needed, lambda: otherwise)
