"""Compiling a JAX function for the CPU, with the arrays that it closes over passed in as arguments."""

import functools
import math
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from bayesdsl.graph.jaxprs import operations_in, with_constants_lifted
from bayesdsl.graph.node import digest_of
from bayesdsl.numerics.stopwatch import phase

_OPTIONS = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}  # the chains already fill the cores
_ONE_KERNEL_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": ""}
_SMALL_ARRAY = 4096
_SIMPLE_OPERATIONS = {
    "add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp", "floor", "ceil",
    "exp", "expm1", "log", "log1p", "logistic", "sqrt", "rsqrt", "pow", "integer_pow", "square", "sin", "cos", "tanh",
    "lgamma", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "is_finite", "select_n", "stop_gradient",
    "shift_right_logical", "convert_element_type", "bitcast_convert_type", "iota", "reshape", "squeeze", "transpose",
    "broadcast_in_dim", "slice", "dynamic_slice", "concatenate", "stack", "unstack", "split", "pad", "rev", "gather",
    "reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or", "argmax", "cumsum",
}  # fmt: skip

_PROGRAMS_KEPT = 16
_programs: OrderedDict[bytes, Any] = OrderedDict()
_lock = threading.Lock()


def compiled(function: Callable[..., Any], *example: Any, loops: bool = False) -> Callable[..., Any]:
    """The function, for arguments shaped like these. `loops` says that it is one long loop.

    Recent programs are kept by their text, which holds everything that was proved from the data. So a model is
    compiled again exactly when new data change its sampler.
    """
    with phase("compile"), jax.default_device(jax.devices("cpu")[0]):
        lifted, constants = with_constants_lifted(function, *example)
        constants = jax.device_put(constants)
        is_small = loops and _suits_one_kernel(lifted, constants, *example)
        lowered = jax.jit(_as_one_kernel(lifted) if is_small else lifted, keep_unused=True).lower(constants, *example)
        text = lowered.as_text()
        key = digest_of(text, jax.tree.structure((constants, example)), lowered.out_tree)
        with _lock:
            program = None if "callback" in text else _programs.pop(key, None)  # the text does not hold Python code
        program = program or lowered.compile(_OPTIONS | (_ONE_KERNEL_OPTIONS if is_small else {}))
        with _lock:
            _programs[key] = program
            while len(_programs) > _PROGRAMS_KEPT:
                _programs.popitem(last=False)
    return functools.partial(program, constants)


def _suits_one_kernel(function: Callable[..., Any], *example: Any) -> bool:
    """XLA launches each operation apart, which is half the cost of a small sweep, unless it makes the loop one kernel.

    The XLA of jax 0.10 does that only for the tiniest loops, but takes a hint. Later ones decide well for themselves.
    """
    if jax.__version_info__[:2] != (0, 10):
        return False
    for name, shapes in operations_in(function, *example):
        is_simple = name in _SIMPLE_OPERATIONS or (name == "dot_general" and min(map(_long_axes, shapes)) <= 1)
        if name != "dynamic_update_slice" and not (is_simple and max(map(math.prod, shapes), default=0) <= _SMALL_ARRAY):
            return False
    return True


def _long_axes(shape: tuple[int, ...]) -> int:
    return sum(length > 1 for length in shape)


def _as_one_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    def hinted(*arguments: Any) -> Any:
        (*others, last), structure = jax.tree.flatten(jax.jit(function)(*arguments))
        return jax.tree.unflatten(structure, [*others, set_xla_metadata(last, xla_cpu_small_call="true", inlineable="false")])

    return hinted
