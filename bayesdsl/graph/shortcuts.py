"""From the description of a function straight to its executable, with no tracing or lowering.

A shortcut is a small entry in the disk cache. It names the executable, and says where among the things described each
of its constants and the names of its results are found. It holds none of them.
"""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import numpyro
import scipy

from bayesdsl import thresholds
from bayesdsl.graph import executables
from bayesdsl.graph.description import Description
from bayesdsl.graph.node import digest_of
from bayesdsl.numerics import disk_cache, runtime
from bayesdsl.numerics.arrays import HostArray, Shape
from bayesdsl.numerics.operands import Operand

_PATTERNS: dict[str, Callable[[Shape], HostArray]] = {
    "zeros": np.zeros,
    "ones": np.ones,
    "counting": lambda shape: np.arange(math.prod(shape)),
    "signs": lambda shape: np.resize([-1, 1], shape),
    "identity": lambda shape: np.eye(*_sides(shape)),
    "lower": lambda shape: np.tri(*_sides(shape)),
    "upper": lambda shape: 1 - np.tri(*_sides(shape), k=-1),
}
"""The constants that traced code makes for itself from a shape."""


class Shortcut:
    def __init__(self, description: Description, devices: Sequence[Any]) -> None:
        self._description, self._devices = description, devices
        versions = (
            runtime.SOURCE_DIGEST,
            np.__version__,
            numpyro.__version__,
            scipy.__version__,
            runtime.toolchain(tuple(devices)),
        )
        figures = [value for name, value in vars(thresholds).items() if name.isupper()]
        self._key = digest_of(description.digest, versions, figures, sorted(jax.config.values.items()))

    def taken(self, arguments: int) -> tuple[Any, list[HostArray], Any] | None:
        """The executable, its constants and the tree of its results."""
        if self._description.unknown or (saved := disk_cache.read(self._key)) is None:
            return None
        key, sources, skeleton = json.loads(saved)
        constants = [self._constant(*source) for source in sources]
        results: Any = jax.tree.structure(self._rebuilt(skeleton))
        program = executables.found(bytes.fromhex(key), self._devices, len(constants) + arguments, results.num_leaves)
        return program and (program, constants, results)

    def save(self, key: bytes, constants: Sequence[Any], results: Any) -> None:
        """Unless something in it comes from a place that the description does not reach."""
        if self._description.unknown or not disk_cache.folder():
            return
        try:
            entry = (
                key.hex(),
                list(map(self._source, constants)),
                self._skeleton(results.unflatten([0] * results.num_leaves)),
            )
        except LookupError:
            return
        disk_cache.write(self._key, json.dumps(entry).encode())

    def _constant(self, source: int | str, shape: Shape, dtype: str) -> HostArray:
        if isinstance(source, str):
            return _PATTERNS[source](shape).astype(dtype).reshape(shape)
        return (each.array if isinstance(each := self._description.arrays[source], Operand) else each).reshape(shape)

    def _source(self, constant: Any) -> tuple[int | str, Shape, str]:
        """Only a plain array is known by its value. An operand that equals it may not do so for other data."""
        array = np.asarray(constant)
        kind = array.shape, array.dtype.str
        for number, each in enumerate(self._description.arrays):
            if each.array is constant if isinstance(each, Operand) else _are_equal(each, array):
                return number, *kind
        for name in _PATTERNS:
            if _are_equal(self._constant(name, *kind), array):
                return name, *kind
        raise LookupError(array)

    def _skeleton(self, tree: Any) -> Any:
        if type(tree) is dict:
            return ["dict", *([self._description.places[name], self._skeleton(each)] for name, each in tree.items())]
        if type(tree) in (tuple, list):
            return [type(tree).__name__, *map(self._skeleton, tree)]
        if tree is None or type(tree) is int:
            return tree
        raise LookupError(tree)

    def _rebuilt(self, skeleton: Any) -> Any:
        match skeleton:
            case ["dict", *pairs]:
                return {self._description.parts[place]: self._rebuilt(each) for place, each in pairs}
            case [kind, *items]:
                return (tuple if kind == "tuple" else list)(map(self._rebuilt, items))
        return skeleton


def _are_equal(first: HostArray, second: HostArray) -> bool:
    return first.size == second.size and first.dtype == second.dtype and first.tobytes() == second.tobytes()


def _sides(shape: Shape) -> tuple[int, int]:
    rows = next((length for length in shape if length > 1), 1)
    return rows, math.prod(shape) // rows
