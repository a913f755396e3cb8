"""Indexing one draw of a site by label, as in `draw["effect"]["Oak"]`."""

import datetime
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from bayesdsl.errors import ModelError
from bayesdsl.results.draws import is_reordering
from bayesdsl.results.elements import AxisLabels, as_printed

_LABEL_TYPES = (str, float, datetime.date, np.datetime64, pd.Period, pd.Interval)


@dataclass(frozen=True)
class SiteLabels:
    name: str
    axes: tuple[AxisLabels, ...]
    asked: set[Any] = field(default_factory=set)
    """The labels that have been looked up."""

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    def resolved(self, index: Any) -> tuple[Any, "SiteLabels | None"]:
        """The index with positions in place of labels, and the labels of what it selects if it keeps axes whole."""
        parts = index if isinstance(index, tuple) else (index,)
        given = [part for part in parts if part is not None and part is not ...]
        if len(given) > len(self.axes):
            raise ModelError(f"{self.name!r} has shape {self.shape}, so the index {index!r} has too many entries.")
        kept: list[AxisLabels] = []
        found, axes, is_simple = [], list(self.axes), True
        for part in parts:
            if part is ...:
                skipped = len(self.axes) - len(given)
                kept, axes = kept + axes[:skipped], axes[skipped:]
            elif isinstance(part, slice) and part == slice(None):
                kept.append(axes.pop(0))
            else:
                part = None if part is None else self._position(axes.pop(0), part)
                is_simple &= isinstance(part, Integral)
            found.append(part)
        return tuple(found), replace(self, axes=(*kept, *axes)) if is_simple and (kept or axes) else None

    def _position(self, axis: AxisLabels, entry: Any) -> Any:
        if isinstance(entry, list) and not any(isinstance(each, bool) for each in entry):
            return [self._position(axis, each) for each in entry]
        is_number = isinstance(entry, Integral)
        if (is_number and -axis.size <= int(entry) < axis.size) or not (is_number or isinstance(entry, _LABEL_TYPES)):
            return entry
        if len(places := axis.places_of(entry)) != 1:
            what = "several elements" if places else "no element"
            raise ModelError(f"{self.name!r} has {what} labelled {entry!r}. That axis has {axis.in_words()}.")
        if is_number and axis.clashes_with_positions:
            raise ModelError(
                f"{self.name!r} is indexed by {entry}, and has {axis.in_words()}. A whole number there is a position, "
                f"counted from 0. To index by these labels, write them as text: str({entry})."
            )
        self.asked.add(entry)
        return places[0]


def shared_labels(operands: Any, shape: tuple[int, ...]) -> SiteLabels | None:
    """The labels of an elementwise result of this shape, if those of its operands agree."""
    known = [each.labels for each in operands if isinstance(getattr(each, "labels", None), SiteLabels)]
    known = [each for each in known if each.shape == shape]
    agree = all(a.printed == b.printed for each in known[1:] for a, b in zip(each.axes, known[0].axes, strict=True))
    return known[0] if known and agree else None


def aligned(operands: Any) -> list[Any]:
    """With any Series or frame that has the labels of a site put in that site's order."""
    if not any(isinstance(each, pd.Series | pd.DataFrame) for each in operands):
        return list(operands)
    sites = [each.labels for each in operands if isinstance(each, LeadsPandas) and each.labels]
    orders = [pd.Index(axis.printed) for site in sites for axis in site.axes if not axis.are_positions]

    def in_order(table: pd.Series | pd.DataFrame) -> Any:
        for number, index in enumerate(table.axes):
            own = pd.Index([] if isinstance(index, pd.RangeIndex) else as_printed(index))
            if (order := next((each for each in orders if is_reordering(own, each)), None)) is not None:
                table = table.take(own.get_indexer(order), axis=number)
        return table

    return [in_order(each) if isinstance(each, pd.Series | pd.DataFrame) else each for each in operands]


class LeadsPandas:
    """pandas would pair its rows with the elements by position. These priorities make it leave the operation to us."""

    labels: SiteLabels | None = None

    @property
    def __pandas_priority__(self) -> float:
        return math.inf if self.labels else 0

    __array_priority__ = __pandas_priority__


class LabelledArray(LeadsPandas, np.ndarray[Any, Any]):
    """A NumPy array whose leading axes may also be indexed by label. Elementwise arithmetic keeps the labels."""

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if "out" in options:
            options["out"] = tuple(map(_plain, options["out"]))
        result = getattr(ufunc, method)(*map(_plain, aligned(operands)), **options)
        if type(result) is not np.ndarray and not isinstance(result, np.generic):
            return result
        return self.__array_wrap__(result, (ufunc, operands) if method == "__call__" else None)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return super().__array_function__(function, types, tuple(aligned(arguments)), options)

    def __getitem__(self, index: Any) -> Any:
        if self.labels is None:
            return super().__getitem__(index)
        index, kept = self.labels.resolved(index)
        found = super().__getitem__(index)
        if isinstance(found, LabelledArray):
            found.labels = kept
        return found

    def __iter__(self) -> Iterator[Any]:
        return (self[place] for place in range(len(self)))

    def __array_wrap__(self, result: Any, context: Any = None, return_scalar: bool = False) -> Any:
        result = np.asarray(result)
        if context is None or context[0].signature or (labels := shared_labels(context[1], result.shape)) is None:
            return result if result.ndim else result[()]
        return with_labels(result, labels)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def _plain(operand: Any) -> Any:
    return np.asarray(operand) if isinstance(operand, LabelledArray) else operand


def with_labels(value: Any, labels: SiteLabels) -> Any:
    """A NumPy array, or a stand-in for one that has the attribute `labels`."""
    if not hasattr(value, "labels"):
        value = value.view(LabelledArray)
    value.labels = labels
    return value


@dataclass(frozen=True)
class LabelledTracer:
    """A JAX tracer cannot carry labels. This gives its elements by label, and does nothing else."""

    value: Any
    labels: SiteLabels

    def __getitem__(self, index: Any) -> Any:
        index, kept = self.labels.resolved(index)
        return self.value[index] if kept is None else LabelledTracer(self.value[index], kept)
