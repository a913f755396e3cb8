"""Columns of categories, text and dates as the body sees them, and their comparison with a value."""

import datetime
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import numpy as np
import pandas as pd

from bayesdsl.errors import ModelError
from bayesdsl.language.data import Data, holding, is_traced
from bayesdsl.language.series import Series
from bayesdsl.language.text import case_variants, clean, cleaned, sorts_by_meaning, text_among_numbers

_KINDS = {
    "string": "text",
    **dict.fromkeys(("integer", "floating", "mixed-integer-float", "boolean", "decimal"), "numbers"),
    **dict.fromkeys(("datetime64", "datetime", "date"), "dates"),
    **dict.fromkeys(("timedelta64", "timedelta"), "durations"),
}
_IF_ABSENT = "If the label is right but unused, list it among the categories of a pd.Categorical or polars.Enum."

_sought: ContextVar[dict[tuple[Any, ...], str] | None] = ContextVar("sought", default=None)


def noting_comparisons() -> AbstractContextManager[dict[tuple[Any, ...], str]]:
    """For the labels that the body looks for in a column: a complaint if no row has them, and otherwise no text."""
    return holding(_sought, {})


def _in_order(compare: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(self: "_Categories", other: Any) -> Any:
        if self.is_ordered and not is_traced(other):
            ranks = cleaned(pd.Index(self.levels)).unique()
            own, others = (ranks.get_indexer(_without_gaps(each)) for each in (self, other))
            if (others >= 0).all():
                return self._flags(compare(own.reshape(self.shape), others.reshape(np.shape(other))))
            if isinstance(self, Labels):
                raise ModelError(
                    f"A column is compared with {other!r}, which is none of its categories {self.levels}. Check the "
                    "spelling."
                )
        if not isinstance(self, Labels):
            return getattr(Series, f"__{compare.__name__}__")(self, other)
        own, others = _comparable(self, other)
        if own.inferred_type == "string" and not sorts_by_meaning([*own.unique(), *others.unique()]):
            raise ModelError(
                f"A column of text, which begins {own[:3].tolist()}, is compared with {others[0]!r} by the order of "
                "the alphabet, which is unlikely to be what you mean. Convert the column to dates or numbers, or to a "
                "pd.Categorical with ordered=True." + text_among_numbers({"the column": self})
            )
        return self._flags(compare(_shaped(own, self), _shaped(others, other)))

    return method


class _Categories(Series):
    """A categorical column of numbers. `index` reads its order."""

    levels: list[Any] | None
    is_ordered: bool

    __lt__, __le__, __gt__, __ge__ = map(_in_order, (operator.lt, operator.le, operator.gt, operator.ge))

    def __array_finalize__(self, source: Any) -> None:
        self.levels, self.is_ordered = (
            (source.levels, source.is_ordered) if isinstance(source, _Categories) else (None, False)
        )

    def __reduce__(self) -> Any:
        return categories, (np.asarray(self), self.levels, self.is_ordered)

    def min(self, *positional: Any, **keywords: Any) -> Any:
        return self._in_pandas().min() if self.is_ordered else super().min(*positional, **keywords)

    def max(self, *positional: Any, **keywords: Any) -> Any:
        return self._in_pandas().max() if self.is_ordered else super().max(*positional, **keywords)

    def argsort(self, *positional: Any, **keywords: Any) -> Any:
        ranks = self._in_pandas().codes if self.is_ordered else np.asarray(self)
        return ranks.argsort(*positional, **keywords).view(Data)

    def _in_pandas(self) -> pd.Categorical:
        return pd.Categorical(np.asarray(self), self.levels, ordered=True)

    def astype(self, *positional: Any, **keywords: Any) -> Any:
        array = np.asarray(self).astype(*positional, **keywords)
        return self._like(array.view(Data if array.dtype.kind in "biuf" else Labels))

    def _flags(self, flags: Any) -> Any:
        return self._like(np.asarray(flags, bool).view(Data))


class Labels(_Categories):
    """A column of text, dates or anything else that is not numbers."""

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        if array.dtype.kind in "biuf":
            return super().__array_wrap__(array)
        return np.asarray(array).view(Labels) if array.ndim else np.asarray(array)[()]

    def __eq__(self, other: Any) -> Any:
        if not np.ndim(other):
            return self._is_among(other)
        own, others = _comparable(self, other)
        return self._flags(_shaped(own, self) == _shaped(others, other))

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def isin(self, values: Any) -> Any:
        if isinstance(values, str):
            raise ModelError(f"isin takes a list of labels, as in .isin([{values!r}]).")
        return self._is_among(list(values))

    def _is_among(self, values: Any) -> Any:
        places, distinct = pd.factorize(np.asarray(self).ravel())
        present, wanted = _comparable(self if (places < 0).any() else distinct, values)
        self._note_search(present, wanted)
        return self._flags(present.isin(wanted)[places].reshape(self.shape))

    def _note_search(self, present: pd.Index, wanted: pd.Index) -> None:
        """New rows may rightly lack a label, so that is only noted here. A fit refuses it."""
        listed = wanted.isin([clean(level) for level in self.levels or ()])
        if pair := case_variants(wanted[~listed], present):
            raise ModelError(
                f"A column is compared with {pair[0]!r}, but the column has {pair[1]!r}, which differs only in case. "
                "Correct the spelling. If they really are two labels, list both among the column's categories, with "
                "pd.Categorical or polars.Enum."
            )
        if (sought := _sought.get()) is None or wanted.empty:
            return
        if listed.any() or wanted.isin(present).any():
            sought[tuple(wanted)] = ""
        else:
            sought.setdefault(
                tuple(wanted),
                f"A column is compared with {' and '.join(repr(str(each)) for each in wanted[:4])}, which no row has: "
                f"its labels begin {present[:4].astype(str).tolist()}. Check the spelling. {_IF_ABSENT}",
            )


class TextList(list[str]):
    """A list of text. It is compared with one label row by row, as a column is."""

    def __eq__(self, other: object) -> Any:
        return np.array(self, object).view(Labels) == other if isinstance(other, str) else super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other) if isinstance(other, str) else super().__ne__(other)


def categories(array: Any, levels: list[Any] | None, is_ordered: bool) -> _Categories:
    column: _Categories = array.view(_Categories if array.dtype.kind in "biuf" else Labels)
    column.flags.writeable, column.levels, column.is_ordered = False, levels, is_ordered
    return column


def _without_gaps(labels: Any) -> pd.Index:
    array = np.asarray(labels) if isinstance(labels, np.ndarray) else np.array(labels, object)
    index = pd.Index(array.ravel(), tupleize_cols=False).infer_objects()
    if (gaps := np.flatnonzero(index.isna())).size:
        raise ModelError(
            f"A column of labels is compared with a value, but the column is missing in {gaps.size:,} rows, first row "
            f"{gaps[0]}. Drop those rows, or give them a label of their own."
            if array.ndim
            else f"A column of labels is compared with {labels!r}, which no row can equal. Use pd.isna to find gaps."
        )
    return cleaned(index)


def _comparable(column: Any, other: Any) -> tuple[pd.Index, pd.Index]:
    """Both as one kind. Text is read as a date, a duration or a period where the column holds those."""
    own, others = _without_gaps(column), _without_gaps(other)
    if others.empty or own.empty:
        return own, others
    kind, other_kind = (_KINDS.get(each.inferred_type, each.inferred_type) for each in (own, others))
    try:
        if kind == "dates" and other_kind in ("dates", "text"):
            own, others = pd.DatetimeIndex(own), pd.DatetimeIndex(others)
            if other_kind == "text" and others.tz is None:
                others = others.tz_localize(own.tz)
            if (own.tz is None) == (others.tz is None):
                return own, others
            kind, other_kind = (f"dates {'with' if each.tz else 'without'} a time zone" for each in (own, others))
        elif kind == "durations" and other_kind in ("durations", "text"):
            return pd.to_timedelta(own), pd.to_timedelta(others)
        elif kind == "period" and other_kind == "text":
            return own, pd.PeriodIndex(others, freq=own.freq)
        elif kind == "time" and other_kind == "text":
            return own, others.map(datetime.time.fromisoformat)
        elif kind == "interval" and other_kind == "text":
            return own.astype(str), others
    except ValueError:
        other_kind = "text that does not stand for one"
    if kind == other_kind or "mixed" in kind + other_kind:
        return own, others
    raise ModelError(
        f"A column of {kind}, which begins {own[:3].astype(str).tolist()}, is compared with {other_kind}, "
        f"{others[:1].tolist()[0]!r}, so no row can match. Convert the column or the value, so that both are of one "
        "kind."
    )


def _shaped(index: pd.Index, like: Any) -> Any:
    return index.to_numpy().reshape(np.shape(like))
