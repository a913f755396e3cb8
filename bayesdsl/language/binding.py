"""A model's arguments as 64-bit arrays of its own."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray

_derived: ContextVar[list[HostArray] | None] = ContextVar("derived", default=None)


@contextmanager
def noting_derived_integers() -> Iterator[list[HostArray]]:
    """The integer arrays that the body computes from its arguments, such as `g - 1`, which may serve as labels."""
    found: list[HostArray] = []
    token = _derived.set(found)
    try:
        yield found
    finally:
        _derived.reset(token)


def _is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def _open_to_unknowns(name: str) -> Callable[..., Any]:
    """NumPy's method, or JAX's where it is given an unknown."""

    def method(self: "Data", *positional: Any, **keywords: Any) -> Any:
        owner = jnp.asarray(self) if _is_traced((positional, keywords)) else super(Data, self)
        return getattr(owner, name)(*positional, **keywords)

    return method


def _rebinding(name: str) -> Callable[..., Any]:
    """`x += y` makes a new array, as in JAX, unless it can change a copy of the user's own as in NumPy."""

    def method(self: "Data", other: Any) -> Any:
        in_place = self.flags.writeable and not isinstance(other, jax.Array)
        return getattr(super(Data, self), f"__i{name}__")(other) if in_place else NotImplemented

    return method


class Data(np.ndarray[Any, Any]):
    """An argument as the model's body sees it: a NumPy array that an unknown can index, and that has JAX's `.at`."""

    columns: Mapping[Any, HostArray] = {}

    dot, clip, take = map(_open_to_unknowns, ("dot", "clip", "take"))
    __iadd__, __isub__, __imul__, __itruediv__, __ipow__ = map(_rebinding, ("add", "sub", "mul", "truediv", "pow"))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str) and self.columns:
            if index not in self.columns:
                raise ModelError(f"The data frame has no column '{index}', only {list(self.columns)}.")
            return self.columns[index].view(Data)
        if isinstance(index, list) and self.columns and all(isinstance(key, str) for key in index):
            return np.column_stack([self[key] for key in index]).view(Data)
        parts = index if isinstance(index, tuple) else (index,)
        if _is_traced(parts):
            return jnp.asarray(self)[index]
        labels = [np.asarray(part) for part in parts if isinstance(part, Data) and part.dtype.kind == "i"]
        for part in labels:
            size = self.shape[0] if len(parts) == 1 else np.inf
            if (outside := (part < 0) | (part >= size)).any():
                row = int(np.argmax(outside))
                raise IndexError(f"the label {part.flat[row]} in row {row} is out of bounds for shape {self.shape}")
        return super().__getitem__(index)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        if array.ndim == 0:
            return np.asarray(array)[()]
        if array.dtype.kind == "i" and (derived := _derived.get()) is not None:
            derived.append(np.asarray(array))
        return array.view(Data)

    @property
    def at(self) -> Any:
        return jnp.asarray(self).at

    @property
    def values(self) -> "Data":
        """For bodies that were written for pandas."""
        return self

    def to_numpy(self) -> "Data":
        return self


@dataclass(frozen=True)
class _Table:
    matrix: HostArray
    columns: dict[Any, HostArray]

    @classmethod
    def of(cls, columns: dict[Any, HostArray]) -> "_Table":
        return cls(to_array("", np.column_stack(list(columns.values()))), columns)


@dataclass(frozen=True)
class Arguments:
    positional: tuple[Any, ...]
    keywords: dict[str, Any]
    arrays: dict[str, HostArray]
    """Every array among them, by the name that an error calls it."""

    def call(self, function: Callable[..., Any]) -> Any:
        """JAX remembers an array object in the precision that it first met it in, so each call gets new views."""
        positional, keywords = _each_array(_view, (self.positional, self.keywords))
        return function(*positional, **keywords)

    def with_gaps_filled(self, name: str, number: float) -> "Arguments":
        """With this number in place of NaN in one array."""

        def filled(value: Any) -> Any:
            if isinstance(value, _Table):
                return _Table.of({key: filled(column) for key, column in value.columns.items()})
            return np.where(np.isnan(value), number, value) if value is self.arrays[name] else value

        positional, keywords = _each_array(filled, (self.positional, self.keywords))
        return Arguments(positional, keywords, self.arrays)


def _each_array(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, _Table) or (isinstance(value, np.ndarray) and value.dtype.kind in "bif"):
        return change(value)
    if type(value) is dict:
        return {key: _each_array(change, item) for key, item in value.items()}
    return _refilled(value, [_each_array(change, item) for item in value]) if _is_sequence(value) else value


def _view(value: HostArray | _Table) -> Data:
    if not isinstance(value, _Table):
        return value.view(Data)
    table = value.matrix.view(Data)
    table.columns = value.columns
    return table


def _is_sequence(value: Any) -> bool:
    return type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make"))


def _refilled(sequence: Any, items: list[Any]) -> Any:
    return getattr(sequence, "_make", type(sequence))(items)


def bind(function: Callable[..., Any], positional: tuple[Any, ...], keywords: dict[str, Any]) -> Arguments:
    signature = inspect.signature(function)
    bound = signature.bind(*positional, **keywords)
    bound.apply_defaults()
    binder = _Binder()
    for name, value in bound.arguments.items():
        is_starred = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        bound.arguments[name] = (binder.convert_each if is_starred else binder.convert)(name, value)
    for name in binder.rounded:
        advice = (
            f"'{name}' is a float32 JAX array, so it is already rounded to 7 digits. Pass NumPy data to keep all 16."
        )
        warnings.warn(advice, stacklevel=3)
    return Arguments(bound.args, bound.kwargs, binder.arrays)


class _Binder:
    def __init__(self) -> None:
        self.arrays: dict[str, HostArray] = {}
        self.rounded: list[str] = []
        self._indexes: dict[str, pd.Index] = {}

    def convert_each(self, name: str, sequence: Any) -> Any:
        return _refilled(sequence, [self.convert(f"{name}[{k}]", item) for k, item in enumerate(sequence)])

    def convert(self, name: str, value: Any) -> Any:
        if isinstance(value, pd.Series | pd.DataFrame):
            self._check_order(name, value.index)
        if type(value) is dict:
            return {key: self.convert(f"{name}[{key!r}]", item) for key, item in value.items()}
        if _is_sequence(value) and not _is_block_of_numbers(value):
            return self.convert_each(name, value)
        if hasattr(value, "columns") and hasattr(value, "__array__"):
            return _Table.of({key: self._array(f"{name}[{key!r}]", value[key]) for key in value.columns})
        if not isinstance(value, list | tuple | range) and not hasattr(value, "__array__"):
            return value
        if not isinstance(value, pd.Series) and np.asarray(value).dtype.kind in "US":
            return value
        array = self._array(name, value)
        return array if array.ndim else array.item()

    def _array(self, name: str, value: Any) -> HostArray:
        array = self.arrays[name] = to_array(name, value)
        if isinstance(value, jax.Array) and value.dtype == np.float32 and (array * 1024 % 1).any():
            self.rounded.append(name)
        return array

    def _check_order(self, name: str, index: pd.Index) -> None:
        for other_name, other in self._indexes.items():
            if (
                len(other) == len(index)
                and not other.equals(index)
                and index.isin(other).all()
                and other.isin(index).all()
            ):
                raise ModelError(
                    f"'{name}' and '{other_name}' have the same index labels in different orders, and rows are matched "
                    f"by position. Align them first, as in {name}.reindex({other_name}.index)."
                )
        self._indexes[name] = index


def _is_block_of_numbers(items: Any) -> bool:
    """A list may be nested. A tuple is data only if it is flat: one of arrays, or a named one, is a container."""
    if type(items) is not list and not (type(items) is tuple and items and all(map(np.isscalar, items))):
        return False
    try:
        block = np.asarray(items)
    except ValueError:  # rows of unequal lengths
        return False
    return block.dtype.kind in "biuf" or all(
        item is None or item is pd.NA or np.isreal(item) is True for item in block.flat
    )


def to_array(name: str, value: Any) -> HostArray:
    """A read-only copy in bool, int64 or float64, with NaN in every cell that is missing or masked."""
    array = np.asarray(value)
    missing = np.ma.getmaskarray(value) if np.ma.isMaskedArray(value) else np.zeros(array.shape, bool)
    if array.dtype == object:
        missing = missing | pd.isna(array)
        array = np.array(np.where(missing, False, array).tolist())
    if array.dtype.kind not in "biuf":
        raise ModelError(
            f"'{name}' holds {'text' if array.dtype.kind in 'USO' else array.dtype}, not real numbers. Convert it "
            "first; for labels, pandas.factorize gives codes that count from 0."
        )
    dtype = np.float64 if missing.any() else {"b": np.bool_, "f": np.float64}.get(array.dtype.kind, np.int64)
    array = np.array(array, dtype, order="C")
    if missing.any():
        array[missing] = np.nan
    array.flags.writeable = False
    return array
