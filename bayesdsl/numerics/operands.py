"""Data that a compiled program is given as arguments, so that tracing it cannot depend on what they hold.

That is what lets a program be found again, for other data, with no tracing. See `graph/description.py`.
"""

import functools
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from bayesdsl.numerics.arrays import Array, HostArray

_Result = TypeVar("_Result")


class Operand:
    """An array whose shape and type alone are known to the code that is traced."""

    def __init__(self, array: HostArray) -> None:
        self.array = array

    def __call__(self) -> Array:
        """An argument of the program that is being compiled, or else the array."""
        require_described(self)
        return self.array if (tracing := _tracing.get()) is None else tracing.arguments.get(self, self.array)


class derived(functools.cached_property[_Result]):
    """A cached property that traced code reads. It is worked out before the tracing, since it may look at the data."""


class Untraced:
    """An object that no traced code should read, and that descriptions therefore leave out."""

    def __getattribute__(self, name: str) -> Any:
        note_look_at_data()
        return object.__getattribute__(self, name)


@dataclass
class Tracing:
    arguments: Mapping[Operand, Array]
    described: Container[int]
    """By `id`."""
    is_as_described: bool = True
    """It has read nothing but what the description holds."""


_tracing: ContextVar[Tracing | None] = ContextVar("tracing", default=None)


@contextmanager
def watching(tracing: Tracing) -> Iterator[None]:
    token = _tracing.set(tracing)
    try:
        yield
    finally:
        _tracing.reset(token)


def require_described(value: object) -> None:
    """Note that the code that is being traced, if any, reads this."""
    if (tracing := _tracing.get()) is not None and id(value) not in tracing.described:
        tracing.is_as_described = False


def note_look_at_data() -> None:
    if (tracing := _tracing.get()) is not None:
        tracing.is_as_described = False
