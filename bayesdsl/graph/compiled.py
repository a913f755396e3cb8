"""Compiling a JAX function, with the arrays that it closes over passed in as arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from bayesdsl.graph import executables, lapack
from bayesdsl.graph.description import Description
from bayesdsl.graph.jaxprs import with_constants_lifted
from bayesdsl.graph.shortcuts import Shortcut
from bayesdsl.numerics.operands import Operand, Tracing, watching
from bayesdsl.numerics.runtime import without_garbage_collection
from bayesdsl.numerics.stopwatch import phase


def compiled(function: Callable[..., Any], *example: Any, is_brief: bool = False) -> Callable[..., Any]:
    """The function, for arguments shaped like these, on the default device. Within `float64`, that is the CPU.

    One that `is_brief` runs for much less time than it compiles. It compiles twice as fast, and runs far more slowly.
    """
    with phase("compile"), without_garbage_collection():
        devices = [jax.default_device.value or jax.local_devices()[0]]
        description = Description((function, jax.tree.map(_type_of, example), is_brief))
        shortcut, arguments = Shortcut(description, devices), jax.tree.leaves(example)
        if (found := shortcut.taken(len(arguments))) is not None:
            return _callable(*found)
        operands = [each for each in description.arrays if isinstance(each, Operand)]
        tracing = Tracing({}, description.numbers)

        def of_operands(arrays: Sequence[Any], *arguments: Any) -> Any:
            tracing.arguments = dict(zip(operands, arrays, strict=True))
            return function(*arguments)

        with watching(tracing):
            lifted, constants, results = with_constants_lifted(
                of_operands, [each.array for each in operands], *example, rules=lapack.rules(devices[0])
            )
        lowered = jax.jit(lifted, keep_unused=True).lower([*constants, *arguments])
        program, key = executables.executable(lowered, devices, is_brief=is_brief)
        if key is not None and tracing.is_as_described:
            shortcut.save(key, constants, results)
        return _callable(program, constants, results)


def _type_of(array: Any) -> tuple[Any, ...]:
    aval = array if isinstance(array, jax.ShapeDtypeStruct) else jax.typeof(array)
    return aval.shape, aval.dtype, aval.weak_type


def _callable(program: Any, constants: Sequence[Any], results: Any, place: Any = None) -> Callable[..., Any]:
    constants = jax.device_put(constants, place)
    return lambda *arguments: results.unflatten(program([*constants, *jax.tree.leaves(arguments)]))


def compiled_across(
    sharding: NamedSharding, function: Callable[[Any, Any], Any], part: Any, common: Any, admit: Callable[[int], None]
) -> Callable[[Any, Any], Any]:
    """`function(part, common)` on each device, with its own part of arrays that are sharded like the results.

    `admit` is given the bytes that each device will need, before anything is put there.
    """
    with phase("compile"), without_garbage_collection():
        lowered, constants, results = _lowered_across(sharding, function, part, common)
        program, _ = executables.executable(lowered, list(sharding.mesh.devices.flat))
        needs = program.memory_analysis()
        admit(needs.argument_size_in_bytes + needs.output_size_in_bytes + needs.temp_size_in_bytes)
        return _callable(program, constants, results, NamedSharding(sharding.mesh, PartitionSpec()))


def _lowered_across(
    sharding: NamedSharding, function: Callable[[Any, Any], Any], part: Any, common: Any
) -> tuple[Any, list[Any], Any]:
    """The program of `compiled_across` before XLA sees it, the constants that it takes first, and its results' tree."""
    rules = lapack.rules(sharding.mesh.devices.flat[0])
    lifted, constants, results = with_constants_lifted(lambda _, *both: function(*both), [], part, common, rules=rules)
    mesh, spec, everywhere = sharding.mesh, sharding.spec, NamedSharding(sharding.mesh, PartitionSpec())

    def whole(array: Any) -> jax.ShapeDtypeStruct:
        split = [size * mesh.size if axis else size for size, axis in zip(array.shape, spec, strict=False)]
        return jax.ShapeDtypeStruct((*split, *array.shape[len(spec) :]), array.dtype, sharding=sharding)

    def copied(array: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=everywhere)

    shapes = [*map(copied, constants), *map(whole, jax.tree.leaves(part)), *map(copied, jax.tree.leaves(common))]
    specs = [each.sharding.spec for each in shapes]
    mapped = jax.shard_map(lifted, mesh=mesh, in_specs=(specs,), out_specs=spec, check_vma=False)
    return jax.jit(mapped, keep_unused=True, out_shardings=sharding).lower(shapes), constants, results
