"""Compiling a JAX function, with the arrays that it closes over passed in as arguments."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from bayesdsl.graph.jaxprs import with_constants_lifted
from bayesdsl.graph.node import digest_of
from bayesdsl.numerics.runtime import BRIEF_CPU_OPTIONS, CPU_OPTIONS
from bayesdsl.numerics.stopwatch import phase

_PROGRAMS_KEPT = 16
_programs: OrderedDict[bytes, Any] = OrderedDict()
_lock = threading.Lock()


def compiled(function: Callable[..., Any], *example: Any, is_brief: bool = False) -> Callable[..., Any]:
    """The function, for arguments shaped like these, on the default device. Within `float64`, that is the CPU.

    One that `is_brief` runs for much less time than it compiles. It compiles twice as fast, and runs far more slowly.
    """
    with phase("compile"):
        lifted, constants = with_constants_lifted(function, *example)
        constants = jax.device_put(constants)
        lowered = jax.jit(lifted, keep_unused=True).lower(constants, *example)
        return functools.partial(_program(lowered, [jax.default_device.value], is_brief=is_brief), constants)


def compiled_across(
    sharding: NamedSharding, function: Callable[[Any, Any], Any], part: Any, common: Any, admit: Callable[[int], None]
) -> Callable[[Any, Any], Any]:
    """`function(part, common)` on each device, with its own part of arrays that are sharded like the results.

    `admit` is given the bytes that each device will need, before anything is put there.
    """
    with phase("compile"):
        lowered, constants = _lowered_across(sharding, function, part, common)
        program = _program(lowered, list(sharding.mesh.devices.flat))
        needs = program.memory_analysis()
        admit(needs.argument_size_in_bytes + needs.output_size_in_bytes + needs.temp_size_in_bytes)
        return functools.partial(program, jax.device_put(constants, NamedSharding(sharding.mesh, PartitionSpec())))


def _lowered_across(
    sharding: NamedSharding, function: Callable[[Any, Any], Any], part: Any, common: Any
) -> tuple[Any, list[Any]]:
    """The program of `compiled_across` before XLA sees it, and the constants that it takes first."""
    lifted, constants = with_constants_lifted(function, part, common)
    mesh, spec, everywhere = sharding.mesh, sharding.spec, NamedSharding(sharding.mesh, PartitionSpec())

    def whole(array: Any) -> jax.ShapeDtypeStruct:
        split = [size * mesh.size if axis else size for size, axis in zip(array.shape, spec, strict=False)]
        return jax.ShapeDtypeStruct((*split, *array.shape[len(spec) :]), array.dtype, sharding=sharding)

    def copied(array: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=everywhere)

    specs = (everywhere.spec, spec, everywhere.spec)
    mapped = jax.shard_map(lifted, mesh=mesh, in_specs=specs, out_specs=spec, check_vma=False)
    shapes = jax.tree.map(copied, constants), jax.tree.map(whole, part), jax.tree.map(copied, common)
    return jax.jit(mapped, keep_unused=True, out_shardings=sharding).lower(*shapes), constants


def _program(lowered: Any, devices: Sequence[Any], *, is_brief: bool = False) -> Any:
    """Recent programs are kept by their text, which holds everything that was proved from the data.

    So a model is compiled again exactly when new data change its sampler.
    """
    text = lowered.as_text()
    key = digest_of(text, lowered.in_tree, lowered.out_tree, devices, is_brief)
    with _lock:
        program = None if "callback" in text else _programs.pop(key, None)  # the text does not hold Python code
    options = BRIEF_CPU_OPTIONS if is_brief else CPU_OPTIONS
    program = program or lowered.compile(options if devices[0].platform == "cpu" else None)
    with _lock:
        _programs[key] = program
        while len(_programs) > _PROGRAMS_KEPT:
            _programs.popitem(last=False)
    return program
