"""`jax.jit` for a function that is called from the host, with its programs kept as those of `compiled` are."""

from collections.abc import Callable
from typing import Any

import jax

from bayesdsl.graph.compiled import compiled
from bayesdsl.numerics.operands import Untraced


class Jitted(Untraced):
    """Compiled at its first call with arguments of each shape. Call it within `float64`, and never on tracers."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._programs: dict[Any, Callable[..., Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        if (key := (structure, *map(jax.typeof, leaves))) not in self._programs:
            self._programs[key] = compiled(self._function, *arguments)
        return self._programs[key](*arguments)
