"""Where JAX's runtime needs help: XLA's options, callbacks, forks and workers.

XLA calls back on its own threads, where JAX would round all that passes to 32 bits. A forked process has none of the
threads that JAX had started, so what it compiles or runs would wait for ever. And graphs and compiled code cannot go to
a worker, so a function that holds them goes as the call that made it.
"""

import contextlib
import functools
import gc
import hashlib
import os
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src.interpreters import pxla
from jax._src.lax.linalg import initialize_lapack
from jax._src.xla_bridge import backends_are_initialized
from jax.interpreters import mlir
from jaxlib import version, xla_client

from bayesdsl.errors import ModelError

# The chains already fill the cores. The second pass drops optimisation barriers before they have had their effect.
_SKIPPED_PASSES = "cpu-parallel-task-assigner,cse_barrier_expander"
CPU_OPTIONS: dict[str, str | bool | int] = {"xla_disable_hlo_passes": _SKIPPED_PASSES}
if _HAS_OLDER_EMITTERS := jax.__version_info__ < (0, 11):  # they compile in under half the time, and run as fast
    CPU_OPTIONS |= {
        "xla_cpu_use_fusion_emitters": False,
        "xla_cpu_parallel_codegen_split_count": 4,  # parts that compile side by side; more would cost one core time
        "xla_cpu_prefer_vector_width": 512,
        "xla_disable_hlo_passes": f"{_SKIPPED_PASSES},tree_reduction_rewriter",
    }
# Tuning by the clock doubles the time to compile, and would let the last bits of a product differ from run to run.
GPU_OPTIONS: dict[str, str | bool | int] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
if jax.__version_info__ >= (0, 11):  # loops stay on the device as CUDA graphs, with no trip to the host for each turn
    GPU_OPTIONS |= {
        "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CONDITIONAL,WHILE",
        "xla_gpu_graph_min_graph_size": 1,
    }
SOURCE_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))).digest()
"""Of the library. It is taken on import, since an upgrade may later replace the files under a running program."""
_has_lost_jax = False


def cpu_options(text: str, *, is_brief: bool) -> dict[str, str | bool | int]:
    """For a program with this text. A small loop becomes one kernel, and the older emitters abort at its barriers."""
    options = CPU_OPTIONS | ({"xla_backend_optimization_level": 0} if is_brief and _HAS_OLDER_EMITTERS else {})
    if _HAS_OLDER_EMITTERS and "optimization_barrier" in text:
        options["xla_disable_hlo_passes"] = f"{options['xla_disable_hlo_passes']},small-while-loop-hoisting"
    return options


@functools.cache
def toolchain(devices: tuple[Any, ...]) -> str:
    """All that an executable for these devices depends on, besides its text and its options."""
    client, features = devices[0].client, np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    hardware = [(each.id, each.device_kind) for each in devices], platform.machine(), features
    topology = devices[0].platform == "cpu" and xla_client.get_topology_for_devices(list(devices[:1])).fingerprint()
    versions = sys.version, jax.__version__, version.__version__, client.platform_version
    return repr((versions, os.environ.get("XLA_FLAGS"), topology, hardware))


def prepare_custom_calls() -> None:
    """JAX looks up LAPACK's routines only when it lowers a call to one. A loaded program would crash without them."""
    initialize_lapack()


def release_lowered_programs() -> None:
    """On jax 0.12, this weak cache holds its own keys, and through them every executable that was ever compiled."""
    pxla._dce_jaxpr.cache_clear()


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


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """For tracing. It makes many small objects that live on, and would set off collections that take as long as it."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _after_fork() -> None:
    global _has_lost_jax
    _has_lost_jax = backends_are_initialized()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def refuse_if_forked() -> None:
    if _has_lost_jax:
        raise ModelError(
            "This process was forked from one that had already used JAX, so JAX cannot run in it. Start the workers "
            "with spawn, as in multiprocessing.get_context('spawn').Pool(), or use joblib or threads."
        )


@contextmanager
def refusing_compilation_if_forked() -> Iterator[None]:
    """For work that may get by with NumPy alone."""

    def announced(event: str, *_: Any, **__: Any) -> None:
        if "compile" in event:
            refuse_if_forked()

    if not _has_lost_jax:
        yield
        return
    jax.monitoring.register_scalar_listener(announced)
    try:
        yield
    finally:
        jax.monitoring.unregister_scalar_listener(announced)


class Remade:
    """What is sent is `make`, which gives the same function again. It is called on first use."""

    def __init__(self, function: Callable[..., Any] | None, make: Callable[[], Callable[..., Any]]) -> None:
        self._function, self._make = function, make

    def __call__(self, *positional: Any, **keywords: Any) -> Any:
        self._function = self._function or self._make()
        return self._function(*positional, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return Remade, (None, self._make)

    def __deepcopy__(self, _: Any) -> "Remade":
        return self
