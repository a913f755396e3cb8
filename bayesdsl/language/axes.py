"""Labels as codes, and the named axes that they define."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayesdsl.errors import ModelError
from bayesdsl.language.checks import rows_in_words
from bayesdsl.language.columns import to_column
from bayesdsl.language.statements import Axis
from bayesdsl.numerics.arrays import HostArray, Shape

_KINDS = ("string", "integer", "floating", "mixed-integer-float", "boolean", "datetime64", "timedelta64", "empty")


@dataclass
class Axes:
    """Those that one run of a body has defined."""

    preset: dict[str, pd.Index]
    """Levels to use in place of the body's own, as when a fit's are put on new rows. Other labels go after them."""
    defined: dict[str, Axis]

    def codes(self, dim: str, labels: Any, levels: Any) -> HostArray:
        if not isinstance(dim, str) or not dim:
            raise ModelError(
                f"bd.index takes the name of an axis first, as in bd.index('county', labels); got {dim!r}."
            )
        column = _column(dim, labels)
        flat = _as_index(dim, column)
        if flat.hasnans:
            raise ModelError(
                f"The labels of '{dim}' are missing in {rows_in_words(flat.isna().reshape(column.shape))}. Drop those "
                "rows, or give them a label of their own."
            )
        given = None if levels is None else _levels(dim, levels)
        if dim not in self.defined:
            own = getattr(column, "levels", None)
            found = given if given is not None else flat.unique().sort_values() if own is None else _levels(dim, own)
            if dim in self.preset:
                found = self.preset[dim].append(found[found.isin(flat) & ~found.isin(self.preset[dim])])
            self.defined[dim] = Axis(found, np.zeros(len(found), bool), given is not None)
        elif given is not None and not given.equals(self.defined[dim].levels):
            raise ModelError(
                f"The levels of '{dim}' were set by an earlier bd.index. Give levels= in the first call alone."
            )
        axis = self.defined[dim]
        codes = axis.levels.get_indexer(flat)
        if (unknown := codes < 0).any():
            raise ModelError(
                f"The label {flat[unknown].tolist()[0]!r}, in {rows_in_words(unknown.reshape(column.shape))}, is not "
                f"one of the {len(axis.levels):,} levels of '{dim}', which begin {axis.levels[:4].tolist()}. Mend it, "
                "or list them all in levels= of the first bd.index."
            )
        axis.is_used[codes] = True
        return np.asarray(codes.reshape(column.shape), np.int64)

    def batch_shape(self, dims: tuple[str, ...], batch: Shape, event: Shape) -> Shape:
        """The batch shape of a distribution whose first axes are `dims`, with those that it lacks put in front."""
        sizes = [len(self.defined[dim].levels) if dim in self.defined else None for dim in dims]
        fewest = max(len(dims) - len(batch + event), 0)
        for added in range(fewest, 1 + (fewest if batch else len(dims))):
            own = [
                size or length if length == 1 else length
                for size, length in zip([*sizes[added:], *[None] * len(batch)], batch, strict=False)
            ]
            whole = (*sizes[:added], *own, *event)
            if None not in whole and all(size in (None, length) for size, length in zip(sizes, whole, strict=False)):
                return whole[: added + len(batch)]  # type: ignore[return-value]
        return batch


def _column(dim: str, labels: Any) -> HostArray:
    if isinstance(labels, list | tuple) and any(isinstance(label, tuple) for label in labels):
        raise ModelError(
            f"The labels of '{dim}' are tuples, which a saved fit cannot hold. Join their parts into text."
        )
    return (
        labels
        if isinstance(labels, np.ndarray)
        else to_column(np.array(labels, object) if isinstance(labels, list | tuple) else labels)
    )


def _levels(dim: str, levels: Any) -> pd.Index:
    if isinstance(levels, set | frozenset | str):
        raise ModelError(f"The levels of '{dim}' must be a list, in the order wanted; got {levels!r}.")
    found = _as_index(dim, _column(dim, levels if hasattr(levels, "__array__") else list(levels)))
    if found.hasnans or not found.is_unique:
        odd = found[found.isna() | found.duplicated()].tolist()[0]
        raise ModelError(f"The levels of '{dim}' must each come once, with none missing, and have {odd!r}.")
    return found


def _as_index(dim: str, column: HostArray) -> pd.Index:
    """In a type that survives saving."""
    index = pd.Index(np.asarray(column).ravel(), tupleize_cols=False).infer_objects()
    kind = pd.api.types.infer_dtype(index, skipna=True)
    if kind in ("interval", "period"):
        return pd.Index(index.astype(str).where(index.notna()), object)
    if kind == "date":
        return pd.to_datetime(index)
    if kind not in _KINDS or getattr(index, "tz", None) is not None:
        raise ModelError(
            f"The labels of '{dim}' must be all text, all numbers, or all dates without a time zone, and begin "
            f"{index[:4].tolist()}. Convert them, for instance with .astype(str)."
        )
    is_whole = kind == "floating" and not index.hasnans and not (index % 1).any() and np.abs(index).max() < 2**53
    return index.astype(np.int64) if is_whole else index.astype(object) if kind == "string" else index
