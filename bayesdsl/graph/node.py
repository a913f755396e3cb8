"""The node of an expression graph. Equal expressions are one object, so `is` proves equality."""

import functools
import hashlib
import math
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn
from weakref import WeakValueDictionary

import numpy as np

from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import Array, HostArray, Shape, compact, spread
from bayesdsl.numerics.operands import note_look_at_data


@dataclass(frozen=True, eq=False)
class Operation:
    """What a node does to its inputs."""

    name: str
    identity: bytes
    """Equal for operations that compute the same function."""
    traced: Callable[..., Any]
    host: Callable[..., Any]
    """The same function on NumPy arrays, which needs no compilation."""
    params: Mapping[str, Any] = field(default_factory=dict)
    elementwise: bool = False
    """It broadcasts its inputs as NumPy does, and works at any shape."""
    work: float | None = None
    """Arithmetic operations in one run, where the node's size does not tell."""
    bodies: tuple["Node", ...] = ()
    """The results of the body of a loop, or of the branches of a choice, from variables of their own."""
    origin: Literal["library", "primitive", "user"] = "library"
    """A JAX primitive is known by its identity, unless it holds code of the user's: a callback or a derivative rule."""


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An array: a constant, a named variable, or an operation on other nodes."""

    digest: bytes
    shape: Shape
    dtype: Any
    reads: frozenset[str]
    """The variables that it depends on."""
    operation: Operation | None = None
    inputs: tuple["Node", ...] = ()
    _value: Any = None

    @property
    def value(self) -> Any:
        """Set for a constant alone."""
        note_look_at_data()
        return self._value

    @property
    def op(self) -> str:
        if self.operation is not None:
            return self.operation.name
        return "variable" if self.reads else "constant"

    @property
    def bodies(self) -> tuple["Node", ...]:
        return () if self.operation is None else self.operation.bodies

    @property
    def ops(self) -> frozenset[str]:
        """Its own, and those within it."""
        return frozenset([self.op]).union(*(node.ops for node in ordered(self.bodies)))

    @property
    def params(self) -> Mapping[str, Any]:
        return {} if self.operation is None else self.operation.params

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        return not self.reads

    @property
    def is_elementwise(self) -> bool:
        return self.operation is not None and self.operation.elementwise

    def equals(self, number: float) -> bool:
        """Whether every element is known to be this number."""
        return self.is_constant and (core := compact(self.value)).size == 1 and bool(core.item() == number)

    def __copy__(self) -> "Node":
        return self

    def __deepcopy__(self, _: Any) -> "Node":
        """A twin would share the digest of this node, and be mixed up with it in every graph that is made later."""
        return self

    def __reduce__(self) -> NoReturn:
        raise ModelError("A traced graph cannot be sent to another process. Send the model, and use it there.")

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)} of {sorted(self.reads)}>"


_nodes: WeakValueDictionary[bytes, Node] = WeakValueDictionary()
_lock = threading.Lock()


def digest_of(*parts: Any) -> bytes:
    """A fingerprint of arrays, bytes and anything with a faithful `repr`."""
    hashed = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            hashed.update(f"({part.shape}, {_written(part.dtype)})".encode())
            hashed.update(np.ascontiguousarray(part).data)
        elif isinstance(part, bytes):
            hashed.update(part)
        else:
            hashed.update((_written(part) if isinstance(part, np.dtype) else repr(part)).encode())
    return hashed.digest()


_written = functools.cache(repr)  # NumPy takes longer to write a dtype than SHA-256 takes for all the rest


def _intern(node: Node) -> Node:
    with _lock:
        return _nodes.setdefault(node.digest, node)


def constant(value: Array) -> Node:
    """A constant; it keeps the array, which must not change afterwards. Repeated elements are stored once."""
    array: HostArray = np.asarray(value)
    core = compact(array)
    if core.size > 1 and core.flat[0] == core.flat[-1] and (core == core.flat[0]).all():
        core = core.flat[:1].reshape((1,) * core.ndim)
    if (known := _nodes.get(digest := digest_of(core, array.shape))) is not None:
        return known
    return _intern(Node(digest, array.shape, array.dtype, frozenset(), _value=spread(core, array.shape)))


def variable(name: str, shape: Shape, dtype: Any = np.float64) -> Node:
    dtype = np.dtype(dtype)
    return _intern(Node(digest_of("variable", name, shape, dtype), shape, dtype, frozenset([name])))


def applied(operation: Operation, inputs: Iterable[Node], shape: Shape, dtype: Any) -> Node:
    """The node for an operation, as it stands. `build.make` folds and simplifies first."""
    inputs = tuple(inputs)
    digest = digest_of(operation.identity, shape, dtype, *[node.digest for node in inputs])
    if (known := _nodes.get(digest)) is not None:
        return known
    reads = frozenset().union(*[node.reads for node in inputs])
    return _intern(Node(digest, shape, dtype, reads, operation, inputs))


def ordered(roots: Iterable[Node], enter: Callable[[Node], bool] | None = None) -> list[Node]:
    """The nodes under the roots, inputs first. A node that `enter` turns down is left out, with all behind it."""
    order: list[Node] = []
    seen: set[Node] = set()
    entered: list[Node] = []
    waiting = [iter(roots)]  # the roots, and then the inputs of each node that has been entered
    while waiting:
        for node in waiting[-1]:
            if node not in seen:
                seen.add(node)
                if enter is None or enter(node):
                    if node.inputs:
                        entered.append(node)
                        waiting.append(iter(node.inputs))
                        break
                    order.append(node)
        else:
            waiting.pop()
            if entered:
                order.append(entered.pop())
    return order


def reading(roots: Iterable[Node], names: Iterable[str]) -> list[Node]:
    """The nodes under the roots that depend on any of these variables, inputs first."""
    wanted = frozenset(names)
    return ordered(roots, lambda node: not wanted.isdisjoint(node.reads))
