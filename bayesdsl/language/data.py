"""Arguments as a model's body sees them: numbers, labels and frames."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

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


def _noted(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind == "i" and (derived := _derived.get()) is not None:
        derived.append(np.asarray(value))
    return value


def is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def _open_to_unknowns(name: str) -> Callable[..., Any]:
    """NumPy's method, or JAX's where it is given an unknown."""

    def method(self: "Data", *positional: Any, **keywords: Any) -> Any:
        owner = jnp.asarray(self) if is_traced((positional, keywords)) else super(Data, self)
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
        if self.columns and _names_columns(index):
            return Frame(self.columns, set())[index]
        parts = index if isinstance(index, tuple) else (index,)
        if is_traced(parts):
            return jnp.asarray(self)[index]
        labels = [np.asarray(part) for part in parts if isinstance(part, Data) and part.dtype.kind == "i"]
        for part in labels:
            size = self.shape[0] if len(parts) == 1 else np.inf
            if (outside := (part < 0) | (part >= size)).any():
                row = int(np.argmax(outside))
                raise IndexError(f"the label {part.flat[row]} in row {row} is out of bounds for shape {self.shape}")
        return _noted(super().__getitem__(index))

    def __contains__(self, item: Any) -> bool:
        return item in self.columns if self.columns else super().__contains__(item)

    def get(self, name: Any, default: Any = None) -> Any:
        return Frame(self.columns, set()).get(name, default)

    def __getattr__(self, name: str) -> Any:
        if name not in self.columns:
            raise AttributeError(f"The data have no column or attribute {name!r}: the body sees them as NumPy arrays.")
        return self[name]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        if array.ndim == 0:
            return np.asarray(array)[()]
        return _noted(array).view(Data)

    @property
    def at(self) -> Any:
        return jnp.asarray(self).at

    @property
    def values(self) -> "Data":
        """For bodies that were written for pandas."""
        return self

    def to_numpy(self) -> "Data":
        return self


class Categories(Data):
    """A categorical column of numbers. `index` reads its order."""

    levels: list[Any] | None

    def __array_finalize__(self, source: Any) -> None:
        self.levels = getattr(source, "levels", None)


class Labels(Categories):
    """A column of text, dates or anything else that is not numbers."""

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return super().__array_wrap__(array) if array.dtype.kind in "biuf" else array

    def __eq__(self, other: object) -> Any:
        return self._without_gaps().__eq__(other).view(Data)

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def isin(self, values: Any) -> Any:
        return np.isin(self._without_gaps(), list(values)).view(Data)

    def _without_gaps(self) -> HostArray:
        if (gaps := np.flatnonzero(pd.isna(np.asarray(self)))).size:
            raise ModelError(
                f"A column of labels is compared with a value, and is missing in {gaps.size:,} rows, first row "
                f"{gaps[0]}. Drop those rows, or give them a label of their own."
            )
        return np.asarray(self)


class Frame:
    """A data frame with columns that are not numbers, which is therefore no matrix."""

    def __init__(self, columns: Mapping[Any, HostArray], used: set[Any]) -> None:
        self._columns, self._used = columns, used
        self.columns = list(columns)
        self.shape = (len(next(iter(columns.values()))), len(columns))

    def __len__(self) -> int:
        return self.shape[0]

    def __contains__(self, name: Any) -> bool:
        return name in self._columns

    def get(self, name: Any, default: Any = None) -> Any:
        return self[name] if name in self._columns else default

    def __getitem__(self, names: Any) -> Any:
        if isinstance(names, list):
            chosen = {name: self[name] for name in names}
            return matrix_of(chosen) if is_numeric(chosen) else Frame(chosen, self._used)
        if not pd.api.types.is_hashable(names) or names not in self._columns:
            raise ModelError(f"The data frame has no column {names!r}, only {self.columns}.")
        self._used.add(names)
        return fresh_view(self._columns[names])

    def __getattr__(self, name: str) -> Any:
        if name in ("T", "values", "to_numpy"):
            self.__array__()
        if name.startswith("_") or name not in self._columns:
            raise AttributeError(f"The data frame has no column {name!r}. The body sees its columns as NumPy arrays.")
        return self[name]

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        labels = [name for name, column in self._columns.items() if isinstance(column, Labels)]
        raise ModelError(
            f"The data frame is used as a matrix, and its columns {labels} are not numbers. Pick the others, as in "
            "frame[['x', 'z']], and turn labels into codes with bd.index."
        )

    __matmul__ = __rmatmul__ = __mul__ = __rmul__ = __sub__ = __jax_array__ = __array__


def _names_columns(index: Any) -> bool:
    return isinstance(index, str) or (isinstance(index, list) and all(isinstance(key, str) for key in index))


def is_numeric(columns: Mapping[Any, HostArray]) -> bool:
    return not any(isinstance(column, Labels) for column in columns.values())


def matrix_of(columns: Mapping[Any, HostArray]) -> Data:
    matrix = np.column_stack([np.asarray(column) for column in columns.values()]).view(Data)
    matrix.flags.writeable, matrix.columns = False, columns
    return matrix


def fresh_view(array: HostArray) -> Data:
    """JAX remembers an array object in the precision that it first met it in, so each run of a body gets new views."""
    return array.view() if isinstance(array, Categories) else array.view(Data)
