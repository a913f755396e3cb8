"""XLA's executables, kept in memory and on disk under a digest of their text.

The text holds everything that was proved from the data, and none of the data. So a model is compiled again exactly
when new data change its sampler.
"""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import serialize_executable

from bayesdsl.graph.node import digest_of
from bayesdsl.numerics import disk_cache, runtime

_KEPT_IN_MEMORY = 16
_recent: OrderedDict[bytes, Any] = OrderedDict()
_lock = threading.Lock()


def executable(lowered: Any, devices: Sequence[Any], *, is_brief: bool = False) -> tuple[Any, bytes | None]:
    """For a function from one list of arrays to another; and the key that finds it again, if it can be kept."""
    runtime.release_lowered_programs()
    text = lowered.as_text()
    options = runtime.cpu_options(text, is_brief=is_brief) if devices[0].platform == "cpu" else runtime.GPU_OPTIONS
    if "callback" in text:  # the text does not hold Python code
        return lowered.compile(options), None
    key = digest_of(text, options, runtime.toolchain(tuple(devices)))
    if (program := found(key, devices, lowered.in_tree.num_leaves, lowered.out_tree.num_leaves)) is None:
        # Machines that share a program compile it together, so none may find it while the others wait.
        is_kept = disk_cache.folder() and len({each.process_index for each in devices}) == 1
        program = _remembered(key, _compiled_and_saved(lowered, options, key) if is_kept else lowered.compile(options))
    return program, key


def _compiled_and_saved(lowered: Any, options: Any, key: bytes) -> Any:
    events: list[str] = []
    jax.monitoring.register_event_listener(listener := lambda event, **_: events.append(event))
    try:
        program = lowered.compile(options)
    finally:
        jax.monitoring.unregister_event_listener(listener)
    # One that JAX found in a cache of its own would be serialised without its machine code.
    if "/jax/compilation_cache/cache_hits" not in events:
        with contextlib.suppress(ValueError, NotImplementedError, jax.errors.JaxRuntimeError):  # not on every device
            disk_cache.write(key, serialize_executable.serialize(program)[0])
    return program


def found(key: bytes, devices: Sequence[Any], arguments: int, results: int) -> Any:
    """The executable with this key, or None."""
    if (program := _recent.get(key)) is None and (saved := disk_cache.read(key)) is not None:
        runtime.prepare_custom_calls()
        trees = jax.tree.structure((([0] * arguments,), {})), jax.tree.structure([0] * results)
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # XLA has checks of its own on the processor
            program = serialize_executable.deserialize_and_load(saved, *trees, devices[0].client, devices)
    return program and _remembered(key, program)


def _remembered(key: bytes, program: Any) -> Any:
    with _lock:
        _recent[key] = program
        _recent.move_to_end(key)
        while len(_recent) > _KEPT_IN_MEMORY:
            _recent.popitem(last=False)
    return program
