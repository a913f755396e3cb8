"""Arrays as a model's body sees them.

What the body does to them with NumPy shows in no trace, so they note it themselves: labels out of range, tests for NaN
and the integer arrays that are derived from them.
"""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from bayesdsl.errors import ModelError
from bayesdsl.graph.code import users_line
from bayesdsl.graph.node import constant
from bayesdsl.graph.operations import Lookup
from bayesdsl.numerics.arrays import HostArray

_T = TypeVar("_T")

STAND_INS = 5
_TESTS_FOR_NAN = (np.isnan, np.isfinite, np.fmax, np.fmin)

_derived: ContextVar[list[HostArray] | None] = ContextVar("derived", default=None)


@dataclass
class Watch:
    stand_in: int | None = None
    """Which of a few rows is to be read for a label out of range."""
    bad_lookups: list[Lookup] = field(default_factory=list)
    """Those with a label out of range."""
    tested: list[HostArray] = field(default_factory=list)
    """The gaps of each array that was tested for NaN."""


_watch: ContextVar[Watch | None] = ContextVar("watch", default=None)


@contextmanager
def holding(variable: ContextVar[_T | None], value: _T) -> Iterator[_T]:
    """The variable has this value within the block."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def watching(stand_in: int | None = None) -> AbstractContextManager[Watch]:
    return holding(_watch, Watch(stand_in))


def _note_test_for_nan(function: Any, inputs: tuple[Any, ...]) -> None:
    if function in _TESTS_FOR_NAN and (watch := _watch.get()) is not None:
        watch.tested += [np.isnan(np.asarray(each)) for each in inputs]


def _in_range(table: HostArray, parts: tuple[Any, ...]) -> tuple[Any, ...]:
    """An index, with labels out of range wrapped or clamped as JAX would. Binding refuses them if they matter."""
    if sys._getframe(2).f_globals.get("__name__", "").startswith(("numpy.", "pandas.")):
        return parts
    widths = [0 if part is None or part is ... else np.ndim(part) if _kind(part) == "b" else 1 for part in parts]
    found, axis = [], 0
    for part, width in zip(parts, widths, strict=True):
        axis += table.ndim - sum(widths) if part is ... else 0
        is_labels = _kind(part) == "i" and np.ndim(part) and 0 <= axis < table.ndim and table.size
        found.append(_labels_in_range(table, axis, part) if is_labels else part)
        axis += width
    return tuple(found)


def _kind(part: Any) -> str | None:
    return part.dtype.kind if isinstance(part, np.ndarray | jax.Array) else None


def _labels_in_range(table: HostArray, axis: int, part: Any) -> Any:
    labels, size, watch = np.asarray(part), table.shape[axis], _watch.get()
    if not (out_of_range := (labels < 0) | (labels >= size)).any():
        return part
    if watch is not None:
        watch.bad_lookups.append(
            Lookup(constant(labels.copy()), size, users_line(traceback.walk_stack(sys._getframe())))
        )
    if watch is None or watch.stand_in is None:
        return np.clip(labels + size * (labels < 0), 0, size - 1)
    codes = pd.factorize(np.ravel(table), sort=table.dtype.kind in "biuf", use_na_sentinel=False)[0]
    cell = np.argmax(codes == round(watch.stand_in * codes.max() / (STAND_INS - 1)))  # from its least value to its most
    return np.where(out_of_range, np.unravel_index(cell, table.shape)[axis], labels)


def noting_derived_integers() -> AbstractContextManager[list[HostArray]]:
    """The integer arrays that the body computes from its arguments, such as `g - 1`, which may serve as labels."""
    return holding(_derived, [])


def noted(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind == "i" and (derived := _derived.get()) is not None:
        derived.append(np.asarray(value))
    return value


def is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def _open_to_unknowns(name: str) -> Callable[..., Any]:
    """NumPy's method, or JAX's where it is given an unknown."""

    def method(self: "Data", *positional: Any, **keywords: Any) -> Any:
        array = jnp.asarray(self) if is_traced((positional, keywords)) else super(Data, self)
        return getattr(array, name)(*positional, **keywords)

    return method


def _rebinding(name: str) -> Callable[..., Any]:
    """`x += y` makes a new array, as in JAX, unless it can change a copy of the user's own as in NumPy."""

    def method(self: "Data", other: Any) -> Any:
        in_place = self.flags.writeable and not isinstance(other, jax.Array)
        return getattr(super(Data, self), f"__i{name}__")(other) if in_place else NotImplemented

    return method


def _not_text(numbers: "Data", other: Any) -> Any:
    if numbers.dtype.kind in "biuf" and isinstance(other, str):
        raise ModelError(
            f"A column of numbers, which begins {numbers.ravel()[:3].tolist()}, is compared with the text {other!r}, "
            "so no row can match. Compare it with a number, or convert the column to text."
        )
    return other


class Data(np.ndarray[Any, Any]):
    """An argument as the model's body sees it: a NumPy array that an unknown can index, and that has JAX's `.at`."""

    dot, clip, take = map(_open_to_unknowns, ("dot", "clip", "take"))
    __iadd__, __isub__, __imul__, __itruediv__, __ipow__ = map(_rebinding, ("add", "sub", "mul", "truediv", "pow"))

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if is_traced(parts):
            return jnp.asarray(self)[index]
        index = _in_range(np.asarray(self), parts)
        return noted(super().__getitem__(index))

    def __eq__(self, other: object) -> Any:
        return super().__eq__(_not_text(self, other))

    def __ne__(self, other: object) -> Any:
        return super().__ne__(_not_text(self, other))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"The data have no column or attribute {name!r}. Inside a model, data are NumPy arrays, with only the "
            "simplest methods of pandas. Use a NumPy function, or compute the result outside the model and pass it in "
            "as an argument."
        )

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        _note_test_for_nan(*(context or (None, ()))[:2])
        if array.ndim == 0:
            return np.asarray(array)[()]
        return noted(array).view(Data)

    @property
    def at(self) -> Any:
        return jnp.asarray(self).at

    @property
    def values(self) -> "Data":
        """For bodies that were written for pandas."""
        return self.view()

    def to_numpy(self, dtype: Any = None) -> "Data":
        return self.view() if dtype is None else cast("Data", self.view().astype(dtype))


class Codes(Data):
    """What `bd.index` returns. A Series that they index gives its values for the labels that they stand for."""

    levels: pd.Index | None

    def __array_finalize__(self, source: Any) -> None:
        self.levels = source.levels if isinstance(source, Codes) else None


def fresh_view(array: HostArray) -> Any:
    """JAX remembers an array object in the precision that it first met it in, so each run of a body gets new views."""
    view = array.view() if isinstance(array, Data) else array.view(Data)
    view.flags.writeable = False
    return view
