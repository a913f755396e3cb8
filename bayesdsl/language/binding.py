"""A model's arguments as 64-bit arrays of its own."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray


class Data(np.ndarray[Any, Any]):
    """An argument as the model's body sees it: a NumPy array that an unknown can index, and that has JAX's `.at`."""

    columns: Mapping[Any, HostArray] = {}

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str) and self.columns:
            return self.columns[index].view(Data)
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, jax.core.Tracer) for part in parts):
            return jnp.asarray(self)[index]
        for part in parts:
            if isinstance(part, Data) and part.dtype.kind == "i" and (part < 0).any():
                row = int(np.argmax(part < 0))
                raise IndexError(f"the label {part.flat[row]} in row {row} is negative; labels count from 0")
        return super().__getitem__(index)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()] if array.ndim == 0 else array.view(Data)

    @property
    def at(self) -> Any:
        return jnp.asarray(self).at


@dataclass(frozen=True)
class _Table:
    matrix: HostArray
    columns: dict[Any, HostArray]


@dataclass(frozen=True)
class Arguments:
    positional: tuple[Any, ...]
    keywords: dict[str, Any]
    arrays: dict[str, HostArray]
    """Every array among them, by the name that an error calls it."""

    def call(self, function: Callable[..., Any]) -> Any:
        """JAX remembers an array object in the precision that it first met it in, so each call gets new views."""
        positional, keywords = _views((self.positional, self.keywords))
        return function(*positional, **keywords)


def _views(value: Any) -> Any:
    if isinstance(value, _Table):
        table = value.matrix.view(Data)
        table.columns = value.columns
        return table
    if isinstance(value, np.ndarray) and value.dtype.kind in "bif":
        return value.view(Data)
    if type(value) is dict:
        return {key: _views(item) for key, item in value.items()}
    return type(value)(map(_views, value)) if type(value) in (list, tuple) else value


def bind(function: Callable[..., Any], positional: tuple[Any, ...], keywords: dict[str, Any]) -> Arguments:
    bound = inspect.signature(function).bind(*positional, **keywords)
    bound.apply_defaults()
    binder = _Binder()
    for name, value in bound.arguments.items():
        bound.arguments[name] = binder.convert(name, value)
    return Arguments(bound.args, bound.kwargs, binder.arrays)


class _Binder:
    def __init__(self) -> None:
        self.arrays: dict[str, HostArray] = {}
        self._indexes: dict[str, pd.Index] = {}

    def convert(self, name: str, value: Any) -> Any:
        if isinstance(value, pd.Series | pd.DataFrame):
            self._check_order(name, value.index)
        if type(value) is dict:
            return {key: self.convert(f"{name}[{key!r}]", item) for key, item in value.items()}
        if type(value) is tuple or (type(value) is list and not _is_block_of_numbers(value)):
            return type(value)(self.convert(f"{name}[{k}]", item) for k, item in enumerate(value))
        if hasattr(value, "columns") and hasattr(value, "__array__"):
            columns = {key: self._array(f"{name}[{key!r}]", value[key]) for key in value.columns}
            return _Table(to_array(name, np.column_stack(list(columns.values()))), columns)
        if not isinstance(value, list | range) and not hasattr(value, "__array__"):
            return value
        if not isinstance(value, pd.Series) and np.asarray(value).dtype.kind in "US":
            return value
        array = self._array(name, value)
        return array if array.ndim else array.item()

    def _array(self, name: str, value: Any) -> HostArray:
        array = self.arrays[name] = to_array(name, value)
        if isinstance(value, jax.Array) and value.dtype == np.float32 and (array * 1024 % 1).any():
            warnings.warn(
                f"'{name}' is a float32 JAX array, so it is already rounded to 7 digits. Pass NumPy data to keep all "
                "16.",
                stacklevel=5,
            )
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


def _is_block_of_numbers(items: list[Any]) -> bool:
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
