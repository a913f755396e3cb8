"""A model's arguments as arrays of its own."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import pandas as pd

from bayesdsl.errors import ModelError, warn
from bayesdsl.graph.node import digest_of
from bayesdsl.language.columns import to_column
from bayesdsl.language.data import fresh_view
from bayesdsl.language.frames import Change, ColumnOrder, Table, design_columns, is_frame, is_series, note_codes
from bayesdsl.language.labels import Labels, TextList
from bayesdsl.language.outer import Replace, with_outer_data
from bayesdsl.language.text import argument_in_words
from bayesdsl.numerics.arrays import HostArray

_FEW_CONSTANTS = 8
_ALIGNING = {"align", "reindex", "loc", "map", "merge", "join", "concat", "sort_index"}


def length_of(argument: str) -> str:
    return f"len({argument})"


@dataclass(frozen=True)
class _List:
    """Of numbers, in an outer variable. It stays a list, since `+` and `*` mean something else for an array."""

    array: HostArray
    items: list[Any]


@dataclass(frozen=True)
class Arguments:
    signature: inspect.Signature
    values: dict[str, Any]
    outer: dict[str, Any] = field(default_factory=dict)
    """The data that the body reaches in other ways, as they were when it was bound."""

    def call(self, function: Callable[..., Any]) -> Any:
        def as_bound(name: str, value: Any, _: Any) -> Any:
            return _viewed(self.outer[name]) if name in self.outer else value

        function, values = _reaching(function, self.values, as_bound) if self.outer else (function, self.values)
        bound = inspect.BoundArguments(self.signature, _viewed(values))
        return function(*bound.args, **bound.kwargs)

    def changed(self, change: Change) -> "Arguments":
        """With each array and scalar that the body reads put through `change`."""

        def change_part(name: str, part: Any) -> Any:
            if isinstance(part, _List):
                return part if (array := change(name, part.array)) is part.array else _List(array, array.tolist())
            return part.changed(name, change) if isinstance(part, Table) else change(name, part)

        return self.with_parts(change_part)

    def with_parts(self, change: Change) -> "Arguments":
        """The same, where a Series or a frame is one `Table`."""
        values, outer = (
            {name: _changed(change, name, part[name]) for name in part} for part in (self.values, self.outer)
        )
        return Arguments(self.signature, values, outer)

    @property
    def passed(self) -> "Arguments":
        """Without the outer data."""
        return Arguments(self.signature, self.values)

    @property
    def tables(self) -> dict[str, Table]:
        parts: dict[str, Any] = {}
        self.with_parts(parts.setdefault)
        return {name: part for name, part in parts.items() if isinstance(part, Table)}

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
    if type(value) is dict:
        return {key: _changed(change, f"{name}[{key!r}]", item) for key, item in value.items()}
    if _is_sequence(value) and not is_text_list(value):
        return _refilled(value, [_changed(change, f"{name}[{k}]", item) for k, item in enumerate(value)])
    return change(name, value)


def _viewed(value: Any) -> Any:
    if isinstance(value, Table):
        return value.view()
    if isinstance(value, _List):
        return list(value.items)
    if isinstance(value, np.ndarray):
        return fresh_view(value if value.dtype.kind in "bif" or not value.ndim else value.view(Labels))
    note_codes(value)
    if is_text_list(value):
        return TextList(value) if type(value) is list else value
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
    _reaching(function, values, binder.note_outer)
    warn(binder.warnings, UserWarning)
    return Arguments(signature, values, binder.outer)


def _reaching(function: Callable[..., Any], values: dict[str, Any], change: Replace) -> tuple[Any, dict[str, Any]]:
    """The function and its arguments, with the data that they lead to put through `change`."""
    others = {name: value for name, value in values.items() if _is_opaque(value)}

    def apart_from_arguments(name: str, value: Any, words: frozenset[str]) -> Any:
        return change(f"outer {name}" if name in values else name, value, words)

    function, *copies = with_outer_data((function, *others.values()), ("", *others), apart_from_arguments)
    return function, values | dict(zip(others, copies, strict=True))


def _is_opaque(value: Any) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, Table | np.ndarray) and not _is_sequence(value)


class _Binder:
    def __init__(self) -> None:
        self.warnings: list[str] = []
        self.outer: dict[str, Any] = {}
        self._indexes: dict[str, pd.Index] = {}

    def convert_each(self, name: str, sequence: Any) -> Any:
        return _refilled(sequence, [self.convert(f"{name}[{k}]", item) for k, item in enumerate(sequence)])

    def convert(self, name: str, value: Any) -> Any:
        if isinstance(value, pd.Series | pd.DataFrame):
            self._check_order(name, value.index)
        if type(value) is dict:
            return {key: self.convert(f"{name}[{key!r}]", item) for key, item in value.items()}
        if is_text_list(value) or isinstance(value, TextList):
            return value if type(value) is tuple else list(value)
        if _is_sequence(value) and not _is_block_of_numbers(value):
            return self.convert_each(name, value)
        if is_series(value) or is_frame(value):
            return self._table(name, value)
        if names := design_columns(value):
            return Table.of_design(value, names)
        if not isinstance(value, list | tuple | range) and not hasattr(value, "__array__"):
            return value
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "US":
            return value.copy()
        self._check_digits(name, value)
        array = to_column(value)
        return array if array.ndim else value if isinstance(array, Labels) else array.item()

    def note_outer(self, name: str, value: Any, words: frozenset[str]) -> Any:
        if is_series(value) or is_frame(value):
            if isinstance(value, pd.Series | pd.DataFrame) and words.isdisjoint(_ALIGNING):
                self._check_order(name, value.index)
            keys = () if is_series(value) else list(value.columns)
            if len(set(keys)) == len(keys) and min(value.shape):
                if name not in self.outer:
                    self.outer[name] = self._table(name, value).as_itself(value)
                named = [key for key in keys if key in words]
                self.outer[name].used.update(keys if not named or self.outer[name].is_numeric else named)
        elif name in self.outer:
            return value
        elif isinstance(value, np.ndarray | jax.Array):
            # A few constants, such as a prior's, lose nothing of note in float32.
            self._check_digits(name, value if value.size > _FEW_CONSTANTS else np.asarray(value))
            self.outer[name] = value.copy() if value.dtype.kind == "U" else to_column(value)
        elif isinstance(value, list):
            self.outer[name] = list(value) if is_text_list(value) else _List(to_column(value), list(value))
        else:
            self.outer[name] = value
        return value

    def _table(self, name: str, value: Any) -> Table:
        table = Table.of(name, value)
        for key in table.columns:
            self._check_digits(*((name, value) if table.is_series else (f"{name}[{key!r}]", value[key])))
        return table

    def _check_digits(self, name: str, value: Any) -> None:
        """JAX rounds to float32 unasked. In other data that was a choice, unless it has blurred their differences."""
        if str(getattr(value, "dtype", "")).lower() != "float32":
            return
        array = np.asarray(value, np.float32)
        array = array[np.isfinite(array)]
        # Whole numbers up to 2**24 are exact, and other numbers that end in a run of 0 bits are likely to be.
        rounded = array[(np.abs(array) > 2**24) | ((array % 1 != 0) & (array.view(np.uint32) % 256 != 0))]
        shown = argument_in_words(name)
        if rounded.size and isinstance(value, jax.Array):
            self.warnings.append(
                f"{shown} is a float32 JAX array, so it is already rounded to 7 digits. Pass NumPy data to keep all 16."
            )
        elif rounded.size and 0 < np.ptp(array) < 1000 * (step := np.spacing(np.abs(rounded).max())):
            self.warnings.append(
                f"{shown} is in float32, so it is already rounded to steps of {step:g}, and spans only "
                f"{np.ptp(array):g}. Read it as float64 to keep its differences."
            )

    def _check_order(self, name: str, index: pd.Index) -> None:
        for other_name, other in self._indexes.items():
            if len(other) != len(index) or other.equals(index):
                continue
            if index.isin(other).all() and other.isin(index).all():
                raise ModelError(
                    f"'{name}' and '{other_name}' have the same index labels in different orders. A model matches rows "
                    "by position, so their rows would be paired wrongly. Align them first, as in "
                    f"{name}.reindex({other_name}.index)."
                )
            is_text = index.inferred_type == other.inferred_type == "string"
            if is_text and len(moved := index[index.isin(other) & (index != other)]):
                raise ModelError(
                    f"'{name}' and '{other_name}' have the index label {moved[0]!r} in different rows. A model matches "
                    "rows by position, so their rows would be paired wrongly. Align them first, as in "
                    f"{name}.reindex({other_name}.index). If you intend a lag, pass {name}.to_numpy()."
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
