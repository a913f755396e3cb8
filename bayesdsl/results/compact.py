"""Draws that are held in less memory than they take when read: integers in few bytes, or only the cells that vary."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from bayesdsl.numerics.arrays import HostArray, Shape
from bayesdsl.numerics.batching import batch_size, batches
from bayesdsl.numerics.memory import ALWAYS_FITS, bytes_in_words, free_bytes

LARGEST_PLAIN = 2**23
"""In bytes. A fit has plain arrays up to this size."""
_BLOCK_BYTES = 2**23


@dataclass(frozen=True, eq=False)
class Compact:
    """It is indexed along its leading axes, (chain, draw) or (draw,), and gives plain arrays."""

    held: HostArray
    """After the leading axes come those of a draw; or, with `cells`, one axis for them."""
    dtype: np.dtype[Any]
    cells: HostArray | None = None
    """Whether each element of a draw is held."""
    fixed: HostArray | None = None
    """Any one draw, for the other elements."""

    @property
    def shape(self) -> Shape:
        return self.held.shape if self.cells is None else (*self.held.shape[:-1], *self.cells.shape)

    @property
    def nbytes(self) -> int:
        """When it is read."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_plain(self) -> bool:
        return self.cells is None and self.held.dtype == self.dtype

    def __len__(self) -> int:
        return len(self.held)

    def __getitem__(self, leading: Any) -> HostArray:
        held = np.asarray(self.held[leading])
        return self._widened(held) if self.cells is None else self._completed(held, self._places(), self.fixed)

    def end_to_end(self) -> "Compact":
        """From (chain, draw, ...) to (draw, ...)."""
        chains, length, *shape = self.held.shape
        return replace(self, held=self.held.reshape(chains * length, *shape))

    def every(self, stride: int, axis: int) -> "Compact":
        return replace(self, held=self.held[(slice(None),) * axis + (slice(None, None, stride),)])

    def at(self, cells: HostArray, shape: Shape) -> "Compact":
        """From (draw, ...), the elements where `cells` is true, in this shape."""
        is_held = self.cells is not None and np.array_equal(cells, self.cells)
        held = self.held if is_held else (self.held if self.cells is None else self[:])[:, cells]
        return Compact(held.reshape(len(self), *shape), self.dtype)

    def columns(self, places: HostArray | slice) -> HostArray:
        """From (chain, draw, ...), the elements at some flat places, as (chain, draw, place), not widened."""
        if self.cells is None or self.fixed is None:
            return flattened(self.held)[:, :, places]
        return self._completed(self.held, self._places().ravel()[places], self.fixed.ravel()[places])

    def select(self, key: tuple[Any, ...]) -> HostArray:
        """With a number, a slice or an array of numbers for each axis."""
        if self.cells is None or self.fixed is None:
            return self._widened(_outer(self.held, key))
        leading, own = key[: self.held.ndim - 1], key[self.held.ndim - 1 :]
        return self._completed(_outer(self.held, leading), _outer(self._places(), own), _outer(self.fixed, own))

    def _places(self) -> HostArray:
        """Of each element among those that are held, or -1."""
        assert self.cells is not None
        return np.where(self.cells, self.cells.cumsum().reshape(self.cells.shape) - 1, -1)

    def _widened(self, held: HostArray) -> HostArray:
        if held.dtype != self.dtype:
            _require_room(held.size * self.dtype.itemsize)
        return held.astype(self.dtype, copy=False)

    def _completed(self, held: HostArray, places: HostArray, fixed: Any) -> HostArray:
        shape = held.shape[:-1] + places.shape
        _require_room(math.prod(shape) * self.dtype.itemsize)
        whole = np.full(shape, fixed, self.dtype)
        whole[..., places >= 0] = held[..., places[places >= 0]]
        return whole


Rows: TypeAlias = HostArray | Compact
"""Draws of which a few are read at a time, by their numbers."""


def as_compact(draws: Rows) -> Compact:
    return draws if isinstance(draws, Compact) else Compact(draws, draws.dtype)


def narrowest(values: HostArray) -> np.dtype[Any]:
    """The least type that holds these values, if they are integers."""
    if values.dtype.kind != "i":
        return values.dtype
    return np.min_scalar_type(min(int(values.min(initial=-1)), -1 - int(values.max(initial=0))))


def flattened(draws: HostArray) -> HostArray:
    """(chain, draw, ...) as (chain, draw, scalar)."""
    return draws.reshape(*draws.shape[:2], math.prod(draws.shape[2:]))


def column_blocks(draws: HostArray) -> Iterator[HostArray]:
    """Of (chain, draw, ...), views (chain, draw, scalar) that are small enough to copy. There is at least one."""
    flat = flattened(draws)
    chains, length, size = flat.shape
    return (
        flat[:, :, batch]
        for batch in batches(max(size, 1), batch_size(chains * length * draws.itemsize, size, _BLOCK_BYTES))
    )


def for_xarray(draws: Rows) -> Any:
    """What a `DataArray` can hold. Large compact draws stay so, and are widened afresh at each read."""
    if not isinstance(draws, Compact):
        return draws
    return draws[...] if draws.is_plain or draws.nbytes <= LARGEST_PLAIN else _Lazy(_Backend(draws))


def as_held(site: xr.DataArray | xr.Variable) -> Compact:
    """Its draws, without a copy."""
    data: Any = getattr(site, "variable", site)._data
    if isinstance(data, _Lazy) and isinstance(backend := data.array, _Backend):
        is_whole = all(isinstance(each, slice) and each.step in (None, 1) for each in data.key.tuple)
        if is_whole and data.shape == backend.shape:
            return backend.draws
    return Compact(site.to_numpy(), site.dtype)


def deep_copy(result: Any, dataset: xr.Dataset, memo: dict[int, Any]) -> Any:
    """Of something that holds the dataset. Compact draws cannot be changed, so the copy shares them."""
    memo.update({id(each._data): each._data for each in dataset.variables.values() if isinstance(each._data, _Lazy)})
    return replace(result, **copy.deepcopy(vars(result), memo))


def _require_room(size: int) -> None:
    if size > ALWAYS_FITS and size > (free := free_bytes()):
        raise MemoryError(
            f"These draws are held compactly, and would take {bytes_in_words(size)} if they were read at once; "
            f"{bytes_in_words(free)} are free. Select some first, as in fit[name][:, :, :1000], or use .summary()."
        )


def _outer(array: HostArray, key: tuple[Any, ...]) -> HostArray:
    array = array[*(slice(None) if isinstance(each, np.ndarray) else each for each in key), ...]
    for axis, each in enumerate(each for each in key if isinstance(each, np.ndarray | slice)):
        array = array[(slice(None),) * axis + (each,)] if isinstance(each, np.ndarray) else array
    return array


class _Backend(BackendArray):
    def __init__(self, draws: Compact) -> None:
        self.draws, self.shape, self.dtype = draws, draws.shape, draws.dtype

    def __getitem__(self, key: Any) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self.draws.select)


class _Lazy(indexing.LazilyIndexedArray):
    """A selection stays lazy. A copy is a plain array, which can be written to."""

    __slots__ = ()

    def transpose(self, order: Any) -> HostArray:
        return np.asarray(self).transpose(order)

    def __deepcopy__(self, memo: Any) -> HostArray:
        return np.asarray(self)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise ValueError("These draws are held compactly, and cannot be changed in place. Change a .copy() of them.")

    _oindex_set = _vindex_set = __setitem__  # type: ignore[assignment]
