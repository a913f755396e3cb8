"""Code that was written for 32 bits, in a model that runs in 64.

A loop that starts from `jnp.zeros(n, jnp.int32)` then gives back an int64, and `lax` will not promote one to the other.
"""

import functools
import inspect
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesdsl.numerics.arrays import Array

_STRICT = (
    "scan", "while_loop", "fori_loop", "cond", "switch", "associative_scan", "select", "clamp", "concatenate", "conv",
    "dynamic_slice", "dynamic_update_slice", "dynamic_update_slice_in_dim", "dynamic_update_index_in_dim",
)  # fmt: skip
_NARROW = re.compile(r"(int|float|\b[if])(8|16|32)")
_lock = threading.RLock()


def _widened(tree: Any) -> Any:
    """The arrays in the default types of their kinds. The functions give such arrays."""

    def widened(leaf: Any) -> Array:
        if callable(leaf):
            return lambda *positional: _widened(leaf(*positional))
        if _is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating):
            return jnp.asarray(leaf, float)
        return jnp.asarray(leaf, int) if _is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.signedinteger) else leaf

    return jax.tree.map(widened, tree)


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


def _lenient(strict: Callable[..., Any]) -> Callable[..., Any]:
    """It differs only in calls that JAX refuses."""

    @functools.wraps(strict)
    def lenient(*positional: Any, **keywords: Any) -> Any:
        try:
            return strict(*positional, **keywords)
        except TypeError as error:
            if not _NARROW.search(str(error)):
                raise
        return strict(*_widened(positional), **_widened(keywords))

    return lenient


_LENIENT = {id(getattr(lax, name)): _lenient(getattr(lax, name)) for name in _STRICT}
# Many draws are computed under `vmap`, which a callback refuses unless it is told how.
_LENIENT[id(jax.pure_callback)] = functools.partial(jax.pure_callback, vmap_method="sequential")


@contextmanager
def widening(function: Callable[..., Any]) -> Iterator[None]:
    """JAX has no hook for this, so lenient forms stand in for a while: in JAX, and where the model imported them."""
    spaces = vars(jax), vars(lax), getattr(inspect.unwrap(function), "__globals__", {})
    with _lock:
        found = [(space, name, each) for space in spaces for name, each in list(space.items()) if id(each) in _LENIENT]
        try:
            for space, name, strict in found:
                space[name] = _LENIENT[id(strict)]
            yield
        finally:
            for space, name, strict in found:
                space[name] = strict
