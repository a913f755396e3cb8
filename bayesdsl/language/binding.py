"""A model's arguments as arrays of its own."""

import functools
import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import pandas as pd

from bayesdsl.errors import ModelError
from bayesdsl.graph.node import digest_of
from bayesdsl.language.columns import to_column
from bayesdsl.language.data import Data, Frame, Labels, fresh_view, is_numeric, matrix_of
from bayesdsl.numerics.arrays import HostArray

Change = Callable[[str, Any], Any]
"""Given the name that an error calls an array or a scalar, and its value."""


@dataclass(frozen=True)
class ColumnOrder:
    """Of a frame that may serve as a matrix."""

    keys: tuple[Any, ...]


def length_of(argument: str) -> str:
    return f"len({argument})"


@dataclass(frozen=True)
class _Table:
    columns: dict[Any, HostArray]
    used: set[Any] = field(default_factory=set)
    """The columns that the body has asked for by name."""

    @functools.cached_property
    def _matrix(self) -> Data:
        return matrix_of(self.columns)

    def view(self) -> Data | Frame:
        if not is_numeric(self.columns):
            return Frame(self.columns, self.used)
        matrix = self._matrix.view()
        matrix.columns = self.columns
        return matrix

    def is_read(self, key: Any) -> bool:
        return key in self.used or is_numeric(self.columns)


@dataclass(frozen=True)
class Arguments:
    signature: inspect.Signature
    values: dict[str, Any]

    def call(self, function: Callable[..., Any]) -> Any:
        bound = inspect.BoundArguments(self.signature, _viewed(self.values))
        return function(*bound.args, **bound.kwargs)

    def changed(self, change: Change) -> "Arguments":
        """With each array and scalar that the body reads put through `change`."""
        return Arguments(self.signature, {name: _changed(change, name, value) for name, value in self.values.items()})

    @property
    def leaves(self) -> dict[str, Any]:
        """Those arrays and scalars, by name."""
        found: dict[str, Any] = {}
        self.changed(found.setdefault)
        return found

    @property
    def arrays(self) -> dict[str, HostArray]:
        """Those that are arrays of numbers."""
        leaves = self.leaves.items()
        return {
            name: np.asarray(leaf) for name, leaf in leaves if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "bif"
        }

    @property
    def digests(self) -> dict[str, str]:
        """They tell later which arguments are the same, and give away no data. Other objects count by their type."""
        leaves = self.leaves.items()
        lengths = {length_of(name): str(len(leaf)) for name, leaf in leaves if is_rows(leaf)}
        return {name: digest(leaf) for name, leaf in leaves if leaf is not None} | lengths


def digest(leaf: Any) -> str:
    leaf = repr(leaf.keys) if isinstance(leaf, ColumnOrder) else leaf
    array = np.asarray(
        leaf if isinstance(leaf, np.ndarray) or np.isscalar(leaf) or is_text_list(leaf) else type(leaf).__name__
    )
    return digest_of(array.astype(float) if array.dtype.kind in "biuf" else repr(array.tolist())).hex()[:32]


def _changed(change: Change, name: str, value: Any) -> Any:
    if isinstance(value, _Table):
        order = ColumnOrder(tuple(value.columns))
        order = change(f"{name}.columns", order) if is_numeric(value.columns) else order
        columns = [(key, value.columns[key]) for key in order.keys]
        read = {key: change(f"{name}[{key!r}]", each) for key, each in columns if value.is_read(key)}
        rows = len(next(iter((read or value.columns).values())))
        return _Table(
            {
                key: read.get(key, each if len(each) == rows else each[np.arange(rows) % len(each)])
                for key, each in columns
            },
            set(value.used),
        )
    if type(value) is dict:
        return {key: _changed(change, f"{name}[{key!r}]", item) for key, item in value.items()}
    if _is_sequence(value) and not is_text_list(value):
        return _refilled(value, [_changed(change, f"{name}[{k}]", item) for k, item in enumerate(value)])
    return change(name, value)


def _viewed(value: Any) -> Any:
    if isinstance(value, _Table):
        return value.view()
    if isinstance(value, Labels) or (isinstance(value, np.ndarray) and value.dtype.kind in "bif"):
        return fresh_view(value)
    if type(value) is dict:
        return {key: _viewed(item) for key, item in value.items()}
    return _refilled(value, [*map(_viewed, value)]) if _is_sequence(value) else value


def is_rows(value: Any) -> bool:
    return is_text_list(value) or (isinstance(value, np.ndarray) and value.ndim > 0)


def is_text_list(value: Any) -> bool:
    return type(value) in (list, tuple) and bool(value) and all(isinstance(item, str) for item in value)


def _is_sequence(value: Any) -> bool:
    return type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make"))


def _refilled(sequence: Any, items: list[Any]) -> Any:
    return getattr(sequence, "_make", type(sequence))(items)


def bind(function: Callable[..., Any], positional: tuple[Any, ...], keywords: dict[str, Any]) -> Arguments:
    signature = inspect.signature(function)
    bound = signature.bind(*positional, **keywords)
    bound.apply_defaults()
    binder, values = _Binder(), {}
    for name, value in bound.arguments.items():
        is_starred = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        values[name] = (binder.convert_each if is_starred else binder.convert)(name, value)
    for name in binder.rounded:
        advice = (
            f"'{name}' is a float32 JAX array, so it is already rounded to 7 digits. Pass NumPy data to keep all 16."
        )
        warnings.warn(advice, stacklevel=3)
    return Arguments(signature, values)


class _Binder:
    def __init__(self) -> None:
        self.rounded: list[str] = []
        self._indexes: dict[str, pd.Index] = {}

    def convert_each(self, name: str, sequence: Any) -> Any:
        return _refilled(sequence, [self.convert(f"{name}[{k}]", item) for k, item in enumerate(sequence)])

    def convert(self, name: str, value: Any) -> Any:
        if isinstance(value, pd.Series | pd.DataFrame):
            self._check_order(name, value.index)
        if type(value) is dict:
            return {key: self.convert(f"{name}[{key!r}]", item) for key, item in value.items()}
        if is_text_list(value):
            return type(value)(value)
        if _is_sequence(value) and not _is_block_of_numbers(value):
            return self.convert_each(name, value)
        if hasattr(value, "columns") and hasattr(value, "__array__"):
            if len(set(value.columns)) < len(value.columns) or not len(value.columns):
                raise ModelError(
                    f"The data frame '{name}' needs columns with a name of their own, and has {list(value.columns)}."
                )
            return _Table({key: to_column(value[key]) for key in value.columns})
        if not isinstance(value, list | tuple | range) and not hasattr(value, "__array__"):
            return value
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "US":
            return value.copy()
        array = to_column(value)
        if isinstance(value, jax.Array) and value.dtype == np.float32 and (array * 1024 % 1).any():
            self.rounded.append(name)
        return array if array.ndim else value if isinstance(array, Labels) else array.item()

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
