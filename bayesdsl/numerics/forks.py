"""A forked process has none of the threads that JAX had started, so what it compiles or runs would wait for ever."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jax._src.xla_bridge import backends_are_initialized

from bayesdsl.errors import ModelError

_has_lost_jax = False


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
