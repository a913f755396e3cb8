"""A Series, or a frame of numbers, as the body sees it: an array whose methods mean what they do in pandas."""

import dis
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from bayesdsl.errors import ModelError
from bayesdsl.language.data import Codes, Data, is_traced
from bayesdsl.language.text import cleaned
from bayesdsl.numerics.arrays import HostArray

_Names = tuple[pd.Index | None, ...]
"""For each axis, the labels along it. None stands for positions."""

# NumPy hands these to the method of the same name, as it does for pandas.
_BY_METHOD = {"sum", "prod", "mean", "std", "var", "min", "max", "amin", "amax", "argmin", "argmax", "any", "all"}
_BY_METHOD |= {"cumsum", "cumprod", "round", "clip", "transpose"}
_LIBRARIES = {"bayesdsl", "jax", "numpy", "numpyro", "pandas", "scipy"}


def _reduction(name: str, **defaults: Any) -> Callable[..., Any]:
    """By column, and without the missing cells."""

    def method(self: "Series", *positional: Any, skipna: bool = True, **keywords: Any) -> Any:
        if self.names is None or len(positional) > 1:
            return getattr(np, name)(self.view(Data), *positional, **keywords)
        axis = positional[0] if positional else keywords.pop("axis", 0)
        axis = {"index": 0, "columns": 1}.get(axis, axis)
        keywords.pop("numeric_only", None)
        array: HostArray = self.view(Data)
        function = getattr(np, name)
        if skipna and (gaps := pd.isna(np.asarray(self))).any():
            if name in ("any", "all"):
                array = np.where(gaps, name == "all", array).view(Data)
            else:
                array, function = np.asarray(array), getattr(np, f"nan{name}")
        result = function(array, axis=axis, **defaults | keywords)
        return named(result, (self.names[1 - axis % 2],)) if np.ndim(result) == 1 < self.ndim else result

    return method


def _running(name: str) -> Callable[..., Any]:
    """Down each column. A missing cell stays so, and does not spoil those after it."""

    def method(self: "Series", axis: Any = None, *positional: Any, skipna: bool = True, **keywords: Any) -> Any:
        array = self.view(Data)
        if self.names is None:
            return getattr(array, name)(axis, *positional, **keywords)
        axis = {None: 0, "index": 0, "columns": 1}.get(axis, axis)
        result = getattr(np, f"nan{name}" if skipna else name)(array, axis, *positional, **keywords)
        return named(np.where(np.isnan(array), np.nan, result) if array.dtype.kind == "f" else result, self.names)

    return method


def _by_cell(name: str) -> Callable[..., Any]:
    def method(self: "Series", *positional: Any, **keywords: Any) -> Any:
        return self._like(getattr(super(Series, self), name)(*positional, **keywords))

    return method


class Series(Data):
    """It has two axes if it is a frame. What pandas has no word for, such as `.ravel()`, gives a plain array."""

    names: _Names | None = None
    """None where it is only a plain array."""
    cells: dict[Any, HostArray] | None = None
    """The columns of a frame, each in its own type."""
    read_index: Callable[[], HostArray] | None = None
    """Only an argument itself has one, so that its use can be noted."""

    sum, prod, mean, median, min, max = map(_reduction, ("sum", "prod", "mean", "median", "min", "max"))
    argmin, argmax, any, all = map(_reduction, ("argmin", "argmax", "any", "all"))
    std, var = _reduction("std", ddof=1), _reduction("var", ddof=1)
    cumsum, cumprod = map(_running, ("cumsum", "cumprod"))
    astype, copy, round, clip = map(_by_cell, ("astype", "copy", "round", "clip"))

    def __array_function__(self, function: Any, types: Any, positional: Any, keywords: Any) -> Any:
        """NumPy's own functions are written for the methods of a plain array."""
        if function.__name__ not in _BY_METHOD:
            positional = tuple(map(_plain, positional))
        return super().__array_function__(function, types, positional, keywords)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
        labelled = [each for each in inputs if isinstance(each, Series) and each.names is not None]
        names: _Names | None = None
        if method == "__call__" and ufunc is np.matmul:
            names = _names_of(inputs[0])[:-1] + _names_of(inputs[1])[1:]
            inputs = inputs[0], _aligned(inputs[1], _names_of(inputs[0])[-1:])
        elif method == "__call__" and labelled:
            names = max((_names_of(each) for each in labelled), key=len)
            inputs = tuple(_aligned(each, names[len(names) - np.ndim(each) :]) for each in inputs)
        arrays = [np.asarray(each) if isinstance(each, Data) else each for each in inputs]
        targets = keywords.get("out", ())
        for key in keywords.keys() & {"out", "where"}:
            keywords[key] = tuple(map(_bare, targets)) if key == "out" else _bare(keywords[key])
        result = getattr(ufunc, method)(*arrays, **keywords)
        if targets or not isinstance(result, np.ndarray):
            return targets[0] if len(targets) == 1 else result
        result = self.__array_wrap__(result)
        return named(result, names) if labelled and names and _fits(result, names) else result

    def __getitem__(self, key: Any) -> Any:
        if self.names is None or is_traced(key):
            return super().__getitem__(key)
        if self.ndim == 2 and (found := self._by_name(key)) is not None:
            return found
        result = super().__getitem__(self._positions(key) if self.ndim == 1 else key)
        rows, *columns = key if type(key) is tuple and key else (key,)
        if np.ndim(result) not in (1, self.ndim) or np.ndim(rows) > 1 or any(part is None for part in (rows, *columns)):
            return result
        return named(result, (None,) if result.ndim == 1 else (None, None if columns else self.names[1]))

    def _by_name(self, key: Any) -> Any:
        """The columns that a key names; None if it is about positions."""
        keys = list(key) if isinstance(key, list | pd.Index) else [key]
        if self.names is None or self.names[1] is None or not keys or np.ndim(keys[0]):
            return None
        if lacking := [each for each in keys if not _is_label(each) or each not in self.names[1]]:
            if isinstance(lacking[0], str):
                raise ModelError(f"The data frame has no column {lacking[0]!r}, only {self.names[1].tolist()}.")
            return None
        cells = self.cells or dict(zip(self.names[1], np.asarray(self).T, strict=True))
        if isinstance(key, list | pd.Index):
            return matrix_of({each: cells[each] for each in keys}, self.names[0])
        return named(cells[key], self.names[:1])

    def _positions(self, key: Any) -> Any:
        """A key of a Series is a label of its index, if it can be one. Otherwise it is a position."""
        index = _names_of(self)[0]
        if index is None or isinstance(key, slice | tuple) or key is None or key is ... or not index.is_unique:
            return key
        labels = np.asarray(key)
        if isinstance(key, Codes) and key.levels is not None:
            if is_row_numbers(index) or not key.levels.isin(index).any():
                return key
            labels = key.levels.to_numpy()[labels]
        elif labels.dtype == bool or (labels.dtype.kind in "iu" and index.dtype.kind not in "iu"):
            return key
        found = index.get_indexer(cleaned(pd.Index(labels.ravel()))).reshape(labels.shape)
        if labels.dtype.kind in "iu" and is_row_numbers(index):
            if (found < 0).any():
                return key
            if (found != labels).any() and labels.max() < len(self):
                raise ModelError(
                    f"A Series is indexed by {labels[found != labels][0]}, which is both a position and the label of "
                    "another row. To index by position, write .to_numpy()[...]. To index by label, name the index "
                    "with .rename_axis('id') before you pass the Series to the model."
                )
        elif (found < 0).any():
            raise ModelError(
                f"A Series has no label {labels[found < 0].tolist()[0]!r} in its index, which begins "
                f"{index[:4].tolist()}. To index by position, write .to_numpy()[...]."
            )
        return found[()]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.columns) if self._has_columns else np.ndarray.__iter__(self.view())

    def __contains__(self, item: Any) -> bool:
        labels = _names_of(self)[-1]
        if self._has_columns or (labels is not None and not is_row_numbers(labels)):
            return item in labels  # type: ignore[operator]
        return super().__contains__(item)

    def __getattr__(self, name: str) -> Any:
        if self._has_columns and name in self.columns:
            return self[name]
        return super().__getattr__(name)

    def get(self, name: Any, default: Any = None) -> Any:
        return default if name not in self else self[name]  # noqa: SIM401

    def dot(self, other: Any) -> Any:  # type: ignore[override]
        return super().dot(other) if self.names is None or np.ndim(other) not in (1, 2) else self @ other

    def take(self, indices: Any, *positional: Any, **keywords: Any) -> Any:
        if self.names is not None and not positional and not keywords and np.ndim(indices) == 1:
            return named(super().take(indices, axis=0), (None, *self.names[1:]))
        return super().take(indices, *positional, **keywords)

    def squeeze(self, axis: Any = None) -> Any:
        result = super().squeeze(axis)
        return named(result, (None,)) if self.names is not None and result.ndim == 1 else result

    def transpose(self, *axes: Any) -> Any:
        result = super().transpose(*axes)
        return result if self.names is None or any(axes) else named(result, self.names[::-1])

    T = property(transpose)

    @property
    def index(self) -> Any:
        if self.read_index is None:
            raise AttributeError
        return self.read_index()

    @property
    def columns(self) -> pd.Index:
        return _names_of(self)[1] if self._has_columns else super().__getattr__("columns")

    @property
    def _has_columns(self) -> bool:
        return self.names is not None and self.ndim == 2 and self.names[1] is not None

    def _like(self, result: Any) -> Any:
        return named(result, self.names) if self.names is not None and _fits(result, self.names) else result


class _WithShadowedColumns(Series):
    """A frame with a column named like an attribute, such as `size`. Libraries still need the attribute."""

    def __getattribute__(self, name: str) -> Any:
        names = object.__getattribute__(self, "names")
        if names is not None and name in names[-1]:
            caller = sys._getframe(1)
            is_written = dis.opname[caller.f_code.co_code[caller.f_lasti]] in ("LOAD_ATTR", "LOAD_METHOD")
            if is_written and caller.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
                if hasattr(pd.DataFrame, name):
                    raise shadowed(name)
                return self[name]
        return super().__getattribute__(name)


def shadowed(name: str) -> ModelError:
    return ModelError(
        f"The data frame has both a column and an attribute named {name!r}. Write frame[{name!r}] for the column, or "
        "rename the column to use the attribute."
    )


def named(array: Any, names: _Names) -> Any:
    """A view of the array that behaves as a Series or a frame."""
    if not isinstance(array, np.ndarray):
        return array
    is_shadowed = len(names) == 2 and names[1] is not None and not _attributes().isdisjoint(names[1].tolist())
    own = type(array) if isinstance(array, Series) and type(array) is not _WithShadowedColumns else Series
    view = array.view(_WithShadowedColumns if is_shadowed and own is Series else own)
    view.names = names
    return view


def matrix_of(columns: dict[Any, HostArray], index: pd.Index | None, stacked: HostArray | None = None) -> Any:
    stacked = np.column_stack([np.asarray(each) for each in columns.values()]) if stacked is None else stacked
    matrix = named(stacked, (index, pd.Index(list(columns), tupleize_cols=False)))
    matrix.flags.writeable, matrix.cells = False, columns
    return matrix


def is_row_numbers(index: pd.Index) -> bool:
    """Such as sorting or filtering a frame leaves."""
    return index.name is None and index.dtype.kind in "iu"


@functools.cache
def _attributes() -> frozenset[str]:
    return frozenset(dir(Series))


def _names_of(array: Any) -> _Names:
    return array.names if isinstance(array, Series) and array.names is not None else (None,) * np.ndim(array)


def _fits(array: Any, names: _Names) -> bool:
    return np.ndim(array) == len(names) and all(
        labels is None or len(labels) == length for labels, length in zip(names, np.shape(array), strict=True)
    )


def _aligned(array: Any, names: _Names) -> Any:
    """With its axes in the order of `names`, where it has the same labels in another."""
    for axis, (own, wanted) in enumerate(zip(_names_of(array), names, strict=False)):
        if own is None or wanted is None or own is wanted or is_row_numbers(own) or not own.is_unique:
            continue
        if len(own) == len(wanted) and (order := own.get_indexer(wanted)).min(initial=0) >= 0:
            array = np.asarray(array).take(order, axis)
    return array


def _is_label(key: Any) -> bool:
    return isinstance(key, str | int | float | np.number | pd.Timestamp) and not isinstance(key, bool)


def _plain(value: Any) -> Any:
    return value.view() if isinstance(value, Series) else value


def _bare(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, Data) else value
