"""The Series and data frames that a model is bound to, and what its body is given for them."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from bayesdsl.errors import ModelError
from bayesdsl.language.columns import as_labels, to_column
from bayesdsl.language.data import Data, fresh_view, noted
from bayesdsl.language.labels import Labels
from bayesdsl.language.series import matrix_of, named, shadowed
from bayesdsl.language.text import text_among_numbers
from bayesdsl.numerics.arrays import HostArray

Change = Callable[[str, Any], Any]
"""Given the name that an error calls an array or a scalar, and its value."""

_INDEX = ("index",)
_NARROW = {"float32", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32))}


@dataclass(frozen=True)
class ColumnOrder:
    """Of a frame that may serve as a matrix."""

    keys: tuple[Any, ...]


@dataclass(frozen=True)
class Table:
    """A frame, or a Series as its one column."""

    columns: dict[Any, HostArray]
    index: pd.Index | None
    """None where the rows are only numbered from 0."""
    is_series: bool
    used: set[Any] = field(default_factory=set)
    """The columns that the body has asked for by name, and `_INDEX` if it has asked for that."""
    source: Any = None
    """The object of pandas or polars, where the body is given that itself."""
    is_array: bool = False
    """The user passed an array with names for its columns, so its methods mean what they do in NumPy."""

    @classmethod
    def of_design(cls, value: Any, names: list[str]) -> "Table":
        matrix = value.toarray() if hasattr(value, "toarray") else np.asarray(value)
        return cls(dict(zip(names, map(to_column, matrix.T), strict=True)), None, is_series=False, is_array=True)

    @classmethod
    def of(cls, name: str, value: Any) -> "Table":
        index = value.index if isinstance(value, pd.Series | pd.DataFrame) else None
        if index is not None:
            is_default = index.name is None and index.equals(pd.RangeIndex(len(index)))
            index = None if is_default else index if index.nlevels > 1 else as_labels(index).rename(index.name)
        if is_series(value):
            return cls({None: to_column(value)}, index, is_series=True)
        if len(set(value.columns)) < len(value.columns) or not len(value.columns):
            raise ModelError(
                f"The data frame '{name}' must have at least one column, and no two columns with the same name, but "
                f"its columns are {list(value.columns)}."
            )
        return cls({key: to_column(value[key]) for key in value.columns}, index, is_series=False)

    def as_itself(self, value: Any) -> "Table":
        """For a body that may use all of pandas or polars on it. It gets a copy, with its numbers in 64 bits."""
        narrow = {
            key: column
            for key, column in self.columns.items()
            if str((value if self.is_series else value[key]).dtype).lower() in _NARROW
        }
        source = value.copy() if isinstance(value, pd.Series | pd.DataFrame) else copy.copy(value)
        return replace(self, source=_assigned(source, narrow) if narrow else source)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    @property
    def is_numeric(self) -> bool:
        return not any(isinstance(column, Labels) for column in self.columns.values())

    @property
    def is_matrix(self) -> bool:
        return not self.is_series and self.source is None and self.is_numeric

    def view(self) -> Any:
        if self.source is not None:
            for key in self.columns if self.is_series else self.used:
                note_codes(self.source if self.is_series else self.source[key])
            return self.source.copy(deep=False) if isinstance(self.source, pd.Series | pd.DataFrame) else self.source
        if self.is_array:
            design = fresh_view(np.column_stack([*self.columns.values()]).view(_Design))
            design.columns = pd.Index(list(self.columns))
            return design
        if not self.is_series and not self.is_matrix:
            return _Frame(self)
        index = None if self.index is None or self.index.nlevels > 1 else self.index
        view = named(fresh_view(self.columns[None]), (index,)) if self.is_series else matrix_of(self.columns, index)
        view.read_index = self.read_index
        return view

    def read_index(self) -> Any:
        self.used.add(_INDEX)
        return fresh_view(self._index_column())

    def _index_column(self) -> HostArray:
        return to_column(np.arange(len(self)) if self.index is None else self.index)

    def changed(self, name: str, change: Change) -> "Table":
        """With each column that the body reads put through `change`, and the others made as long."""
        order = ColumnOrder(tuple(self.columns))
        order = change(f"{name}.columns", order) if self.is_matrix else order
        read = {
            key: change(name if self.is_series else f"{name}[{key!r}]", self.columns[key])
            for key in order.keys
            if key in self.used or self.is_series or self.is_matrix
        }
        index = self.index
        if _INDEX in self.used and index is not None:
            own = self._index_column()
            index = index if (new := change(f"{name}.index", own)) is own else as_labels(new).rename(index.name)
        fresh = {key: each for key, each in read.items() if each is not self.columns[key]}
        lengths = [*map(len, fresh.values()), len(self) if index is self.index or index is None else len(index)]
        whole = self if lengths[0] == len(self) else self.in_rows(np.arange(lengths[0]) % len(self))
        return replace(
            whole,
            columns={key: fresh.get(key, whole.columns[key]) for key in order.keys},
            index=index if index is not None and len(index) == lengths[0] else None,
            used=set(self.used),
            source=whole.source if whole.source is None or not fresh else _assigned(whole.source, fresh),
        )

    def in_rows(self, rows: HostArray) -> "Table":
        source = self.source
        if isinstance(source, pd.Series | pd.DataFrame):
            source = source.iloc[rows] if len(rows) == len(self) else source.iloc[rows].reset_index(drop=True)
        elif source is not None:
            source = source[rows]
        columns = {key: each[rows] for key, each in self.columns.items()}
        return replace(self, columns=columns, index=None if self.index is None else self.index[rows], source=source)

    def in_columns(self, places: HostArray) -> "Table":
        keys = [list(self.columns)[place] for place in places]
        source = None if self.source is None else self.source[keys]
        return replace(self, columns={key: self.columns[key] for key in keys}, source=source)


class _Design(Data):
    columns: pd.Index


class _Frame:
    """A data frame with columns that are not numbers, which is therefore no matrix."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._table.columns)

    def get(self, name: Any, default: Any = None) -> Any:
        return self[name] if name in self._table.columns else default

    def __getitem__(self, names: Any) -> Any:
        table = self._table
        if isinstance(names, list | pd.Index):
            return replace(table, columns={name: self._column(name) for name in names}).view()
        return replace(table, columns={None: self._column(names)}, is_series=True).view()

    def _column(self, name: Any) -> HostArray:
        if not pd.api.types.is_hashable(name) or isinstance(name, slice):
            raise ModelError(
                "Inside a model, you cannot pick a data frame's rows directly. Pick the column first, as in "
                "frame['x'][rows]."
            )
        if name not in self._table.columns:
            raise ModelError(f"The data frame has no column {name!r}, only {list(self)}.")
        self._table.used.add(name)
        return self._table.columns[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self._table.columns:
            if name in ("shape", "columns", "T", "values"):
                raise shadowed(name)
            return self[name]
        match name:
            case "shape":
                return len(self), len(self._table.columns)
            case "columns":
                return pd.Index(list(self), tupleize_cols=False)
            case "index":
                return self._table.read_index()
            case "T" | "values" | "to_numpy":
                self.__array__()
        raise AttributeError(
            f"The data frame has no column {name!r}. Inside a model, a frame is only a set of NumPy columns, so call "
            "methods of pandas before you pass it in."
        )

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        labels = {name: column for name, column in self._table.columns.items() if isinstance(column, Labels)}
        raise ModelError(
            f"The data frame is used as a matrix, but its columns {list(labels)} are not numbers. Select the numeric "
            "columns, as in frame[['x', 'z']]. For a categorical predictor, use bd.index, or build a design matrix "
            "with formulaic or patsy." + text_among_numbers({str(name): column for name, column in labels.items()})
        )

    __matmul__ = __rmatmul__ = __mul__ = __rmul__ = __sub__ = __jax_array__ = __eq__ = __ne__ = __array__
    __hash__ = object.__hash__


def note_codes(column: Any) -> None:
    """The body may ask pandas for the codes of a column, and a missing label has the code -1."""
    if isinstance(column, pd.Series | pd.Categorical) and column.dtype.kind == "O" and column.isna().any():
        with contextlib.suppress(TypeError):  # its cells are not labels
            noted(pd.Categorical(column).codes)
            noted(pd.factorize(column)[0])


def is_series(value: Any) -> bool:
    """Polars need not be installed, so it is known by name."""
    kind = type(value)
    return isinstance(value, pd.Series) or (kind.__name__ == "Series" and kind.__module__.startswith("polars."))


def is_frame(value: Any) -> bool:
    kind = value.__class__  # formulaic's matrix is a proxy, and only this gives the class of what it wraps
    return hasattr(kind, "columns") and hasattr(value, "__array__") and not isinstance(value, np.ndarray)


def design_columns(value: Any) -> list[str] | None:
    """The names of the columns, if it is a design matrix of formulaic or patsy that is no data frame."""
    if type(value).__module__.partition(".")[0] not in ("formulaic", "patsy") or is_frame(value):
        return None
    design = getattr(value, "model_spec", None) or getattr(value, "design_info", None)
    return list(design.column_names) if hasattr(design, "column_names") and hasattr(value, "shape") else None  # type: ignore[union-attr]


def _assigned(source: Any, columns: dict[Any, HostArray]) -> Any:
    """A copy of a Series or frame of pandas or polars, with these columns in place of its own."""
    if is_series(source):
        values = np.asarray(columns[None])
        if not isinstance(source, pd.Series):
            return type(source)(source.name, values.tolist() if values.dtype == object else values)
        series = pd.Series(values, source.index, name=source.name)
        if isinstance(source.dtype, pd.CategoricalDtype):
            return series.astype(source.dtype if series.isin(source.cat.categories).all() else "category")
        return series
    made = {key: _assigned(source[key], {None: column}) for key, column in columns.items()}
    if not isinstance(source, pd.DataFrame):
        return source.with_columns(**made)
    frame = source.copy()
    for key, series in made.items():
        frame[key] = series
    return frame
