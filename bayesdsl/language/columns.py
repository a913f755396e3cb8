"""Columns and arrays as people hold them, as 64-bit numbers or as labels."""

from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bayesdsl.errors import ModelError
from bayesdsl.language.labels import categories
from bayesdsl.language.text import cleaned, text_among_numbers
from bayesdsl.numerics.arrays import HostArray

_FOR_LABELS = (
    " Turn labels into integer codes with bd.index. An ordinal outcome may also be a pd.Categorical with ordered=True."
)


def to_column(value: Any) -> HostArray:
    """A read-only copy: numbers as `to_array` gives them, or `Labels`. Categories keep their order."""
    dtype = getattr(value, "dtype", None)
    array = np.array(value.to_list(), object) if getattr(dtype, "time_zone", None) else np.asarray(value)
    numbers, levels = _numbers(value, array), getattr(dtype, "categories", None)
    levels = levels.to_list() if isinstance(levels, pd.Index) or type(dtype).__name__ == "Enum" else None  # type: ignore[union-attr]
    if array.dtype == np.uint64 and array.max(initial=0) >= 2**63:  # hashed ids, which floats would merge
        numbers = None
    if numbers is not None and levels is None:
        return numbers
    is_ordered = levels is not None and bool(getattr(dtype, "ordered", True))
    return categories(np.array(array) if numbers is None else numbers, levels, is_ordered)


def as_labels(column: Any) -> pd.Index:
    """Flat, with one spelling and one type for each label. The types are those that survive saving."""
    return cleaned(as_spelt(column))


def as_spelt(column: Any) -> pd.Index:
    index = pd.Index(np.asarray(column).ravel(), tupleize_cols=False).infer_objects()
    kind = pd.api.types.infer_dtype(index, skipna=True)
    if kind in ("interval", "period"):
        return pd.Index(index.astype(str).where(index.notna()), object)
    if kind == "date":
        return pd.to_datetime(index)
    is_whole = kind == "floating" and not index.hasnans and not (index % 1).any() and np.abs(index).max() < 2**53
    return index.astype(np.int64) if is_whole else index.astype(object) if kind == "string" else index


def to_array(name: str, value: Any) -> HostArray:
    """A read-only copy in bool, int64 or float64, with NaN in every cell that is missing or masked."""
    array = np.asarray(value)
    if (numbers := _numbers(value, array)) is None:
        raise ModelError(
            f"'{name}' holds {'text' if array.dtype.kind in 'USO' else array.dtype}, not real numbers."
            + (text_among_numbers({name: array}) or _FOR_LABELS)
        )
    return numbers


def _numbers(value: Any, array: HostArray) -> HostArray | None:
    missing = np.ma.getmaskarray(value) if np.ma.isMaskedArray(value) else np.zeros(array.shape, bool)
    if array.dtype == object:
        missing = missing | pd.isna(array)
        filled = np.where(missing, False, array)
        kinds = set(map(type, filled.flat))
        if not all(issubclass(kind, Real | Decimal | np.bool_) for kind in kinds):
            return None
        array = np.array(filled.tolist())
        array = array.astype(float) if array.dtype == object else array
    if array.dtype.kind not in "biuf":
        return None
    is_huge = array.dtype == np.uint64 and array.max(initial=0) >= 2**63
    dtype = np.float64 if missing.any() or is_huge else {"b": np.bool_, "f": np.float64}.get(array.dtype.kind, np.int64)
    array = np.array(array, dtype, order="C")
    if missing.any():
        array[missing] = np.nan
    array.flags.writeable = False
    return array
