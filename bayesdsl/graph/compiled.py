"""Compiling a JAX function for the CPU, with the arrays that it closes over passed in as arguments."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jax

from bayesdsl.graph.jaxprs import with_constants_lifted
from bayesdsl.graph.node import digest_of
from bayesdsl.numerics.stopwatch import phase

# The chains already fill the cores.
_OPTIONS: dict[str, str | bool] = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
_PROGRAMS_KEPT = 16
_programs: OrderedDict[bytes, Any] = OrderedDict()
_lock = threading.Lock()


def compiled(function: Callable[..., Any], *example: Any) -> Callable[..., Any]:
    """The function, for arguments shaped like these.

    Recent programs are kept by their text, which holds everything that was proved from the data. So a model is
    compiled again exactly when new data change its sampler.
    """
    with phase("compile"), jax.default_device(jax.devices("cpu")[0]):
        lifted, constants = with_constants_lifted(function, *example)
        constants = jax.device_put(constants)
        lowered = jax.jit(lifted, keep_unused=True).lower(constants, *example)
        text = lowered.as_text()
        key = digest_of(text, jax.tree.structure((constants, example)), lowered.out_tree)
        with _lock:
            program = None if "callback" in text else _programs.pop(key, None)  # the text does not hold Python code
        program = program or lowered.compile(_OPTIONS)
        with _lock:
            _programs[key] = program
            while len(_programs) > _PROGRAMS_KEPT:
                _programs.popitem(last=False)
    return functools.partial(program, constants)
