"""What a body does to its data with NumPy, of which no trace shows anything."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import pandas as pd

from bayesdsl.graph.code import users_line
from bayesdsl.graph.indexing import Lookup
from bayesdsl.graph.node import constant
from bayesdsl.numerics.arrays import HostArray

STAND_INS = 5
_TESTS_FOR_NAN = (np.isnan, np.isfinite, np.fmax, np.fmin)


@dataclass
class Watch:
    stand_in: int | None = None
    """Which of a few rows is to be read for a label out of range."""
    strays: list[Lookup] = field(default_factory=list)
    tested: list[HostArray] = field(default_factory=list)
    """The gaps of each array that was tested for NaN."""


_watch: ContextVar[Watch | None] = ContextVar("watch", default=None)


@contextmanager
def watching(stand_in: int | None = None) -> Iterator[Watch]:
    token = _watch.set(watch := Watch(stand_in))
    try:
        yield watch
    finally:
        _watch.reset(token)


def note_test_for_nan(function: Any, inputs: tuple[Any, ...]) -> None:
    if function in _TESTS_FOR_NAN and (watch := _watch.get()) is not None:
        watch.tested += [np.isnan(np.asarray(each)) for each in inputs]


def in_range(table: HostArray, parts: tuple[Any, ...]) -> tuple[Any, ...]:
    """An index, with labels out of range wrapped or clamped as JAX would. Binding refuses them if they matter."""
    if sys._getframe(2).f_globals.get("__name__", "").startswith(("numpy.", "pandas.")):
        return parts
    widths = [0 if part is None or part is ... else np.ndim(part) if _kind(part) == "b" else 1 for part in parts]
    found, axis = [], 0
    for part, width in zip(parts, widths, strict=True):
        axis += table.ndim - sum(widths) if part is ... else 0
        is_labels = _kind(part) == "i" and np.ndim(part) and 0 <= axis < table.ndim and table.size
        found.append(_labels_in_range(table, axis, part) if is_labels else part)
        axis += width
    return tuple(found)


def _kind(part: Any) -> str | None:
    return part.dtype.kind if isinstance(part, np.ndarray | jax.Array) else None


def _labels_in_range(table: HostArray, axis: int, part: Any) -> Any:
    labels, size, watch = np.asarray(part), table.shape[axis], _watch.get()
    if not (strays := (labels < 0) | (labels >= size)).any():
        return part
    if watch is not None:
        watch.strays.append(Lookup(constant(labels.copy()), size, users_line(traceback.walk_stack(sys._getframe()))))
    if watch is None or watch.stand_in is None:
        return np.clip(labels + size * (labels < 0), 0, size - 1)
    codes = pd.factorize(np.ravel(table), sort=table.dtype.kind in "biuf", use_na_sentinel=False)[0]
    cell = np.argmax(codes == round(watch.stand_in * codes.max() / (STAND_INS - 1)))  # from its least value to its most
    return np.where(strays, np.unravel_index(cell, table.shape)[axis], labels)
