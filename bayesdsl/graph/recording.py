"""Tracing that hides nothing, for a function that needs values as it runs, as in `int(jnp.max(g))`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core as jax_core

from bayesdsl.numerics.arrays import Array


def recorded(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under a trace, what reads no argument is computed at once, and is traced all the same."""

    def run(*arguments: Any) -> Any:
        with jax_core.take_current_trace() as parent, jax_core.set_current_trace(trace := _Recorder(parent)):
            results = function(*arguments)
        return jax.tree.map(trace.traced, results)

    return run


class _Recorder(jax.core.Trace):
    def __init__(self, parent: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._parent = parent
        self._twins: dict[int, tuple[Array, Array]] = {}

    def traced(self, array: Array) -> Array:
        return self._twins.get(id(array), (array, array))[1]

    def stage_value(self, value: Array) -> Array:
        with jax.core.eval_context():
            return value if isinstance(value, jax.Array) else jax.device_put(value)

    def process_primitive(self, primitive: Any, arrays: Sequence[Array], params: Any, /) -> Any:
        twins = self._parent.process_primitive(primitive, [*map(self.traced, arrays)], params)
        if any(isinstance(array, jax.core.Tracer) for array in arrays):
            return twins
        values = primitive.impl(*arrays, **params)
        self._twins |= {id(pair[0]): pair for pair in zip(*map(jax.tree.leaves, (values, twins)), strict=True)}
        return values

    def process_custom_jvp_call(self, _: Any, function: Any, *rules_and_arrays: Any, **__: Any) -> Any:
        """No derivative is taken of what is recorded."""
        with jax_core.set_current_trace(self):
            return function.call_wrapped(*rules_and_arrays[-1])

    process_custom_vjp_call = process_custom_jvp_call
