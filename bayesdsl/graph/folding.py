"""Computing at once, while a function is traced, whatever reads no tracer.

JAX compiles a program for each such operation, which takes a fiftieth of a second, and one lookup by labels has five.
So those whose result is exact are run by NumPy. JAX has no hook for this: its evaluator is wrapped for a while.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax._src.core import eval_trace
from jax.extend.core import set_current_trace

from bayesdsl.graph.jaxprs import REARRANGING, opened
from bayesdsl.graph.operations import HOST_ELEMENTWISE
from bayesdsl.numerics.arrays import HostArray

_EXACT = ("add", "sub", "mul", "neg", "sqrt", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "select_n")
_DTYPES = frozenset(map(np.dtype, (bool, np.int32, np.int64, np.float64)))


def _broadcast(params: Any, x: HostArray) -> HostArray:
    lengths = dict(zip(params["broadcast_dimensions"], x.shape, strict=True))
    return x.reshape([lengths.get(axis, 1) for axis in range(len(params["shape"]))])


_OTHERS: dict[str, Callable[..., HostArray]] = {
    "stage": lambda _, x: x,
    "convert_element_type": lambda _, x: x,
    "broadcast_in_dim": _broadcast,
    "iota": lambda params: np.indices(params["shape"], sparse=True)[params["dimension"]],
    **{name: REARRANGING[name] for name in ("concatenate", "stack", "pad", "slice")},
}
"""Each result is then cast and broadcast."""
_lock = threading.RLock()


@contextmanager
def folded() -> Iterator[None]:
    """`jax.ensure_compile_time_eval`, with less to compile."""
    with _lock, jax.ensure_compile_time_eval():
        before = eval_trace.process_primitive
        vars(eval_trace)["process_primitive"] = functools.partial(_processed, before, threading.get_ident())
        try:
            yield
        finally:
            vars(eval_trace)["process_primitive"] = before


def _processed(plain: Callable[..., Any], thread: int, primitive: Any, arguments: Sequence[Any], params: Any) -> Any:
    name = primitive.name
    if thread != threading.get_ident() or any(isinstance(each, jax.core.Tracer) for each in arguments):
        return plain(primitive, arguments, params)
    if name == "jit" and _is_exact(params["jaxpr"]):
        with set_current_trace(eval_trace):
            return jax.core.eval_jaxpr(*opened(params["jaxpr"]), *arguments)
    if name in _EXACT or name in _OTHERS:
        given = [jax.typeof(each) for each in arguments]
        result = given[0] if name == "stage" else primitive.abstract_eval(*given, **params)[0]
        is_rounded = result.dtype in (np.int32, np.int64) and any(each.dtype == np.float64 for each in given)
        # Only a Python scalar gives an array with a weak type.
        has_its_type = not result.weak_type or (not result.shape and result.dtype.itemsize == 8)
        if {each.dtype for each in (result, *given)} <= _DTYPES and has_its_type and not is_rounded:
            run = functools.partial(_OTHERS[name], params) if name in _OTHERS else HOST_ELEMENTWISE[name]
            with np.errstate(all="ignore"):
                found = np.broadcast_to(run(*map(np.asarray, arguments)), result.shape).astype(result.dtype, order="C")
            with set_current_trace(eval_trace):
                return jax.device_put(found.item() if result.weak_type else found)
    return plain(primitive, arguments, params)


def _is_exact(closed: Any) -> bool:
    return all(
        _is_exact(each.params["jaxpr"]) if (name := each.primitive.name) == "jit" else name in (*_EXACT, *_OTHERS)
        for each in opened(closed)[0].eqns
    )
