"""Labels as codes, and the named axes that they define."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayesdsl.errors import ModelError
from bayesdsl.language.checks import rows_in_words
from bayesdsl.language.columns import as_spelt, to_column
from bayesdsl.language.data import holding
from bayesdsl.language.statements import Axis
from bayesdsl.language.text import case_variants, cleaned
from bayesdsl.numerics.arrays import HostArray, Shape

_KINDS = ("string", "integer", "floating", "mixed-integer-float", "boolean", "datetime64", "timedelta64", "empty")

_shifted: ContextVar[str | None] = ContextVar("shifted", default=None)


def shifting_the_list_of(dim: str) -> AbstractContextManager[str]:
    """A `bd.index` that names each level once gives wrong codes, so as to show whether the body uses them."""
    return holding(_shifted, dim)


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
        places, spellings = pd.factorize(np.asarray(column).ravel())
        places, spellings = places.reshape(column.shape), _as_index(dim, spellings)
        if (places < 0).any():
            raise ModelError(
                f"The labels of '{dim}' are missing in {rows_in_words(places < 0)}. Drop those "
                "rows, or give them a label of their own."
            )
        given = None if levels is None else _levels(dim, levels)
        if dim not in self.defined:
            self.defined[dim] = self._axis(dim, column, spellings, places, given)
        elif given is not None and not given.equals(self.defined[dim].levels):
            raise ModelError(
                f"The levels of '{dim}' were already set by an earlier bd.index, and these differ. Give levels= only "
                "in the first call."
            )
        axis = self.defined[dim]
        codes = np.asarray(axis.levels.get_indexer(cleaned(spellings))[places], np.int64)
        if (unknown := codes < 0).any():
            raise ModelError(
                f"The label {spellings[places[unknown]].tolist()[0]!r}, in {rows_in_words(unknown)}, is not one of the "
                f"{len(axis.levels):,} levels of '{dim}', which begin {axis.levels[:4].tolist()}. Correct the label, "
                f"or list all the levels in levels= of the first bd.index for '{dim}'."
            )
        axis.is_used[codes] = True
        axis.codes.append(codes)
        return np.roll(codes, 1) if _shifted.get() == dim and axis.is_listed_by(codes) else codes.copy()

    def define(self, dim: str, levels: list[Any]) -> HostArray:
        """An axis that only carries labels, which no array is matched with. Gives the code of each."""
        own = _as_index(dim, np.array(levels, object))
        found = self.preset[dim].append(own[~own.isin(self.preset[dim])]) if dim in self.preset else own
        self.defined[dim] = Axis(found, found.isin(own), False, False, [])
        return np.asarray(found.get_indexer(own))

    def _axis(
        self, dim: str, column: HostArray, spellings: pd.Index, places: HostArray, given: pd.Index | None
    ) -> Axis:
        used, own = cleaned(spellings), getattr(column, "levels", None)
        if given is None and (pair := case_variants(used, used)):
            rows = (used == pair[1])[places]
            raise ModelError(
                f"The labels of '{dim}' have both {pair[0]!r} and, in {rows_in_words(rows)}, {pair[1]!r}, which differ "
                "only in case. Correct the spelling, for instance with .str.lower(). If they really are two levels, "
                "list both in levels=."
            )
        if given is not None:
            levels = given
        else:
            levels = _merged(spellings.sort_values() if own is None else _as_index(dim, _column(dim, own)))
        is_chosen = given is not None or getattr(column, "is_ordered", False) or dim in self.preset
        # The categories that pandas makes by itself are sorted too.
        is_sorted = own is None or (pd.Index(own).inferred_type == "string" and own == sorted(own))
        is_alphabetical = levels.inferred_type == "string" and is_sorted and not is_chosen
        if dim in self.preset:
            levels = self.preset[dim].append(levels[levels.isin(used) & ~levels.isin(self.preset[dim])])
        return Axis(levels, np.zeros(len(levels), bool), given is not None, is_alphabetical, [])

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
    if isinstance(labels, np.ndarray):
        return labels
    return to_column(np.array(labels, object) if isinstance(labels, list | tuple) else labels)


def _levels(dim: str, levels: Any) -> pd.Index:
    if isinstance(levels, set | frozenset | str):
        raise ModelError(f"The levels of '{dim}' must be a list, in the order wanted; got {levels!r}.")
    found = cleaned(_as_index(dim, _column(dim, levels if hasattr(levels, "__array__") else list(levels))))
    if found.hasnans or not found.is_unique:
        odd = found[found.isna() | found.duplicated()].tolist()[0]
        raise ModelError(
            f"Each level of '{dim}' must be listed once, and none may be missing, but levels= has {odd!r} "
            f"{'as a level' if pd.isna(odd) else 'more than once'}."
        )
    return found


def _merged(spellings: pd.Index) -> pd.Index:
    """One level for each label, in the place of its clean spelling if that is among them."""
    labels = cleaned(spellings)
    return labels[(labels == spellings) | ~labels.isin(spellings)].unique()


def _as_index(dim: str, column: HostArray) -> pd.Index:
    index = as_spelt(column)
    if pd.api.types.infer_dtype(index, skipna=True) not in _KINDS or getattr(index, "tz", None) is not None:
        raise ModelError(
            f"The labels of '{dim}' must be all text, all numbers, or all dates without a time zone, but they begin "
            f"{index[:4].tolist()}. Convert them, for instance with .astype(str)."
        )
    return index
