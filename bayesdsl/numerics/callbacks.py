"""`jax.pure_callback` in 64 bits. XLA calls back on its own threads, where JAX would round all that passes to 32."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir


@functools.cache
def keep_precision_in_callbacks() -> None:
    """From now on, a callback runs in 64 bits if its program was compiled in them. Other programs are as before."""
    with contextlib.suppress(ImportError):  # JAX has no public name for these, and most models have no callback
        from jax._src.callback import pure_callback_lowering, pure_callback_p

        rule: Any = functools.partial(_lowered, pure_callback_lowering)
        mlir.register_lowering(pure_callback_p, rule, cacheable=False)


def _lowered(lower: Callable[..., Any], context: Any, *arrays: Any, callback: Any, **params: Any) -> Any:
    if jax.dtypes.canonicalize_dtype(float) != np.float64:
        return lower(context, *arrays, callback=callback, **params)

    def as_declared(*values: Any) -> list[Any]:
        """Code for 32 bits counts on JAX to round what SciPy returns."""
        results = list(callback(*values))
        for k, aval in enumerate(context.avals_out[: len(results)]):
            results[k] = np.asarray(results[k]).astype(aval.dtype, casting="same_kind")
        return results

    lowered = lower(context, *arrays, callback=as_declared, **params)
    outermost = context.module_context.host_callbacks.pop()

    def in_64_bits(*values: Any) -> Any:
        with jax.enable_x64(True), np.errstate(all="ignore"):
            return outermost(*values)

    context.module_context.host_callbacks.append(in_64_bits)
    return lowered
