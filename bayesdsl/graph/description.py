"""All that tracing a function can depend on, found without tracing it.

It is the library's code that the function closes over, and every object that this reaches: numbers and plain arrays by
value, graphs by their structure, and operands, such as the constants of a graph, by shape alone. So two functions with
one description are one program, as long as tracing reads nothing else, which `numerics/operands.py` watches for.
"""

import enum
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter, itemgetter
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np
from scipy import sparse

from bayesdsl.graph.code import LIBRARIES, PACKAGES
from bayesdsl.graph.evaluate import as_given
from bayesdsl.graph.node import Node, Operation, digest_of, ordered
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.numerics.operands import Operand, Untraced, derived

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, slice, range, type(...)})
_OPEN_PACKAGES = frozenset({"bayesdsl", "numpyro"})  # whose objects keep all that they know in their attributes
_CONTENTS: dict[type, Callable[[Any], Iterable[Any]]] = {
    object: lambda _: [],  # `jax.vmap` has one for an axis without a name
    MethodType: attrgetter("__func__", "__self__"),
    functools.partial: attrgetter("func", "args", "keywords"),
    itemgetter: lambda getter: getter.__reduce__()[1],
    type(float64()): attrgetter("func", "args", "kwds"),
    type(jax.jit(abs)): lambda jitted: [jitted.__wrapped__],
    jax.custom_jvp: attrgetter("fun", "jvp", "nondiff_argnums"),
    sparse.csr_array: attrgetter("shape", "indptr", "indices", "data"),
}
"""Of the other types that the library's functions close over."""


class Description:
    def __init__(self, function: Any) -> None:
        self.arrays: list[Operand | HostArray] = []
        self.unknown: list[Any] = []
        """What cannot be described, such as a function of the user's, which may read anything."""
        self.numbers: dict[int, int] = {}
        """Of the objects, by `id`, so that what is shared is known to be."""
        self.parts: list[Any] = []
        self._alive: list[Any] = []
        self._add(function)
        self.digest = digest_of(repr(self.parts))

    @functools.cached_property
    def places(self) -> dict[str, int]:
        """Of each name among the parts."""
        return {part: place for place, part in enumerate(self.parts) if type(part) is str}

    def _add(self, value: Any) -> None:
        kind = type(value)
        if kind in _PLAIN or isinstance(value, np.generic | np.dtype | np.ufunc | enum.Enum):
            self.parts.append(value)
        elif isinstance(value, tuple | list):
            self._add_all(kind.__qualname__, value)
        elif isinstance(value, dict):
            self._add_all(kind.__qualname__, [each for pair in value.items() for each in pair])
        elif kind is Node:
            self._add_graph(value)
        elif isinstance(value, set | frozenset) and _PLAIN.issuperset(map(type, value)):
            self.parts.append(sorted(map(repr, value)))
        elif isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer):
            self._add_array(value)
        elif isinstance(value, type | ModuleType | BuiltinFunctionType):
            self._add_name(value)
        elif id(value) in self.numbers:
            self.parts.append([self.numbers[id(value)]])
        else:
            self._add_object(value)

    def _add_all(self, label: Any, values: Iterable[Any]) -> None:
        self.parts.append((label,))
        for value in values:
            self._add(value)
        self.parts.append(())

    def _number(self, value: Any) -> None:
        self.numbers[id(value)] = len(self._alive)
        self._alive.append(value)

    def _add_array(self, value: Any) -> None:
        if value.dtype.kind not in "biufc":
            self._add_all(value.shape, value.ravel().tolist())
        else:
            self.arrays.append(np.asarray(value))
            self.parts.append((type(value).__name__, getattr(value, "weak_type", None), digest_of(self.arrays[-1])))

    def _add_name(self, value: Any) -> None:
        module = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
        if module.partition(".")[0] not in PACKAGES:
            self.unknown.append(value)
        self.parts.append((module, getattr(value, "__qualname__", "")))

    def _add_graph(self, root: Node) -> None:
        for node in ordered([root], lambda node: id(node) not in self.numbers):
            self._number(node)
            self.parts.append(
                (node.shape, node.dtype and node.dtype.str, [self.numbers[id(each)] for each in node.inputs])
            )
            if node.operation is not None:
                self._add_operation(node.operation)
            else:
                self._add(node.reads or (node.value if node.dtype is None else as_given(node)))
        self.parts.append([self.numbers[id(root)]])

    def _add_operation(self, operation: Operation) -> None:
        self.parts.append((operation.name, operation.work))
        if operation.origin == "user":
            self.unknown.append(operation)
        self._add(operation.traced if operation.origin == "library" else operation.identity)

    def _add_object(self, value: Any) -> None:
        if type(value) not in _CONTENTS and (not isinstance(value, FunctionType) or value.__closure__):
            self._number(value)
        if isinstance(value, Operand):
            self.arrays.append(value)
            self.parts.append((value.array.shape, value.array.dtype.str))
        elif isinstance(value, FunctionType) and value.__code__.co_filename.startswith(LIBRARIES):
            closed_over = [cell.cell_contents for cell in value.__closure__ or ()]
            self._add_all(_name_of(value.__code__), [value.__defaults__, value.__kwdefaults__, *closed_over])
        elif type(value) in _CONTENTS:
            self._add_all(type(value).__name__, _CONTENTS[type(value)](value))
        elif isinstance(value, jax.tree_util.PyTreeDef) and "CustomNode" not in str(value):  # NumPyro's go by hash
            self.parts.append(str(value))
        elif isinstance(value, Operation):
            self._add_operation(value)
        elif type(value).__module__.partition(".")[0] in _OPEN_PACKAGES:
            self._add_all((type(value).__module__, type(value).__qualname__), [_attributes(value)])
        else:
            self.unknown.append(value)


@functools.cache
def _name_of(code: CodeType) -> bytes:
    """The places in the source tell two lambdas on one line apart."""
    return digest_of(code.co_filename.rpartition("/")[2], code.co_qualname, list(code.co_positions()), code.co_code)


def _attributes(value: Any) -> Mapping[str, Any]:
    for name in _derived_names(type(value)):  # type: ignore[arg-type]
        getattr(value, name)
    return {name: each for name, each in sorted(vars(value).items()) if not isinstance(each, Untraced)}


@functools.cache
def _derived_names(kind: type) -> list[str]:
    return [name for name, _ in inspect.getmembers_static(kind, lambda member: isinstance(member, derived))]
