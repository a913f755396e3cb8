"""Regions as results, and the sets of intervals and of angles that they are made from."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from bayesdsl.errors import ModelError, quoted
from bayesdsl.results.angles import TURN, wrap
from bayesdsl.results.display import rounded

_PIECES_SHOWN = 8
_LABELS_SHOWN = 10


@dataclass(frozen=True, eq=False, repr=False)
class Region:
    """The highest posterior density region of one scalar. `x in region` tests a number.

    Attributes:
        intervals: Sorted, disjoint `(low, high)` pairs, ends included. A point mass is `(x, x)`.
        mcse: The Monte Carlo standard error of each end, in the shape of `intervals`.
        mass: The share of the draws inside, which is at least `prob`.
        level: The density at the edge; for integers, the probability. Infinite if the region has only point masses.
        prob: The probability that was asked for.
        integer: Whether only the whole numbers within `intervals` belong.
        origin: For angles, each `low` lies in [origin, origin + 2π). An arc past that range has a larger `high`.
        size: The total length; for integers, their number.
        values: The integers in the region, or None.
    """

    intervals: tuple[tuple[float, float], ...]
    mcse: NDArray[np.float64]
    mass: float
    level: float
    prob: float
    integer: bool = False
    origin: float | None = None

    @property
    def size(self) -> float:
        """The total length; for integers, their number."""
        return sum(high - low + self.integer for low, high in self.intervals)

    @property
    def values(self) -> NDArray[np.int64] | None:
        """The integers in the region, sorted; None unless the draws are integers."""
        if not self.integer:
            return None
        return np.concatenate([np.arange(low, high + 1, dtype=np.int64) for low, high in self.intervals])

    def contains(self, x: ArrayLike) -> Any:
        """Whether `x` is inside: a bool for a number, and an array like `x` for an array."""
        points = np.asarray(x)
        if self.origin is None:
            inside = within(np.array(self.intervals), points)
        else:
            points = wrap(points, self.origin)
            inside = within(np.array(self.intervals), points) | within(np.array(self.intervals), points + TURN)
        if self.integer and points.dtype.kind == "f":
            inside &= points == np.round(points)
        if isinstance(x, xr.DataArray):
            return xr.DataArray(inside, dims=x.dims, coords=x.coords)
        return inside if inside.ndim else bool(inside)

    def __contains__(self, x: float) -> bool:
        return bool(self.contains(x))

    def to_frame(self) -> pd.DataFrame:
        """One row an interval."""
        return pd.DataFrame(_rows(self))

    def __repr__(self) -> str:
        pieces = [self._piece(low, high) for low, high in self.intervals[:_PIECES_SHOWN]]
        if len(self.intervals) > _PIECES_SHOWN:
            pieces.append(f"{len(self.intervals) - _PIECES_SHOWN} more pieces")
        return (
            f"{100 * self.prob:g}% HPD region: {' and '.join(pieces)} "
            f"(mass {self.mass:.4g}, size {self.size:.4g}, mcse of the ends up to {self.mcse.max():.2g})"
        )

    def _piece(self, low: float, high: float) -> str:
        if low == high:
            return f"{{{low:.15g}}}"
        if self.integer:
            return f"{{{low}, {high}}}" if high == low + 1 else f"{{{low}, ..., {high}}}"
        return f"[{rounded(low, (high - low) / 100)}, {rounded(high, (high - low) / 100)}]"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MeasuredRegion(Region):
    """A region that is smallest in a reference measure. Its `level` is the density over the reference density."""

    measure: float

    @property
    def size(self) -> float:
        """The reference measure of the region."""
        return self.measure


@dataclass(frozen=True, eq=False, repr=False)
class Regions:
    """The marginal region of each element of a site. Index it like the site, or by label with `sel`.

    Attributes:
        elements: A DataArray with a `Region` in each cell.
        prob: The probability that was asked for.
        mass: The mass of each region, as a DataArray. `size` and `level` are given in the same way.
    """

    elements: xr.DataArray
    prob: float

    @property
    def mass(self) -> xr.DataArray:
        return self._field("mass")

    @property
    def size(self) -> xr.DataArray:
        return self._field("size")

    @property
    def level(self) -> xr.DataArray:
        return self._field("level")

    def __len__(self) -> int:
        return len(self.elements)

    def __iter__(self) -> Iterator["Region | Regions"]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> "Region | Regions":
        """By position, or by label where the index is text."""
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, str) for part in parts):
            index = tuple(
                self._position(axis, part) if isinstance(part, str) else part for axis, part in enumerate(parts)
            )
        return self._part(self.elements[index])

    def sel(self, **labels: Any) -> "Region | Regions":
        """The regions at these coordinates, as in `regions.sel(school="Choate")`."""
        return self._part(self.elements.sel(labels))

    def contains(self, x: ArrayLike) -> xr.DataArray:
        """Whether each element of `x` is inside its own region. A DataArray is matched by its dims and coords."""
        try:
            if not isinstance(x, xr.DataArray):
                x = self.elements.copy(data=np.broadcast_to(x, self.elements.shape))
            x = x.reindex_like(self.elements) if _same_labels(x, self.elements) else x
            inside: xr.DataArray = xr.apply_ufunc(np.vectorize(Region.contains, otypes=[bool]), self.elements, x)
        except ValueError as error:
            raise ModelError(
                f"x, of shape {np.shape(x)}, does not match the site, which has {dict(self.elements.sizes)}. "
                "Give one value an element, with the site's labels, or ask one region with regions[i].contains(x)."
            ) from error
        return inside

    def to_frame(self) -> pd.DataFrame:
        """One row an interval, indexed by the site's coords: an element with two pieces has two rows."""
        regions = self.elements.to_series()
        index = regions.index.repeat([len(region.intervals) for region in regions])
        return pd.DataFrame([row for region in regions for row in _rows(region)], index=index)

    def __repr__(self) -> str:
        return f"{100 * self.prob:g}% HPD regions\n{self.to_frame()!r}"

    def _position(self, axis: int, label: str) -> Any:
        if axis >= self.elements.ndim:
            raise ModelError(f"The label {label!r} is one index too many for a site with dims {self.elements.dims}.")
        labels = self.elements.get_index(self.elements.dims[axis])
        if label not in labels:
            shown = quoted(labels.tolist(), _LABELS_SHOWN)
            raise ModelError(f"{labels.name} has no label {label!r}. Give a position, or one of {shown}.")
        return labels.get_loc(label)

    def _field(self, name: str) -> xr.DataArray:
        cells = [getattr(region, name) for region in self.elements.values.flat]
        return self.elements.copy(data=np.reshape(cells, self.elements.shape))

    def _part(self, elements: xr.DataArray) -> "Region | Regions":
        return Regions(elements, self.prob) if elements.ndim else elements.item()


class Pieces(NamedTuple):
    """A set as `(low, high)` pairs, with the Monte Carlo error of each end."""

    ends: NDArray[Any]  # (piece, 2)
    mcse: NDArray[np.float64]  # (piece, 2)

    @classmethod
    def points(cls, values: NDArray[Any]) -> "Pieces":
        """One piece for each value, with no error."""
        return cls(np.stack([values, values], axis=1), np.zeros((len(values), 2)))

    def union(self, other: "Pieces") -> "Pieces":
        return Pieces(np.concatenate([self.ends, other.ends]), np.concatenate([self.mcse, other.mcse])).merged()

    def merged(self, step: int = 0) -> "Pieces":
        """Sorted, with pieces that come within `step` of each other made one."""
        ends: list[list[Any]] = []
        mcse: list[list[float]] = []
        for (low, high), errors in sorted(zip(self.ends.tolist(), self.mcse.tolist(), strict=True)):
            if not ends or low > ends[-1][1] + step:
                ends.append([low, high])
                mcse.append(errors)
            elif high > ends[-1][1]:
                ends[-1][1], mcse[-1][1] = high, errors[1]
        return Pieces(np.array(ends), np.array(mcse))

    def pairs(self) -> tuple[tuple[Any, Any], ...]:
        return tuple((low, high) for low, high in self.ends.tolist())


def consecutive_runs(values: NDArray[np.int64]) -> NDArray[np.int64]:
    """The `(low, high)` of each stretch of consecutive integers."""
    breaks = np.diff(values) > 1
    return np.stack([values[np.append(True, breaks)], values[np.append(breaks, True)]], axis=1)


def within(intervals: NDArray[Any], points: NDArray[Any]) -> NDArray[np.bool_]:
    """Whether each point lies in one of the sorted, disjoint, closed `intervals`."""
    piece = np.searchsorted(intervals[:, 0], points, side="right") - 1
    return np.asarray((piece >= 0) & (points <= intervals[piece, 1]))


def _same_labels(first: xr.DataArray, second: xr.DataArray) -> bool:
    return all(set(index) == set(second.indexes[dim]) for dim, index in first.indexes.items() if dim in second.indexes)


def _rows(region: Region) -> list[dict[str, float]]:
    whole = {"mass": region.mass, "size": region.size, "level": region.level}
    return [
        {"low": low, "high": high, "mcse_low": mcse[0], "mcse_high": mcse[1], **whole}
        for (low, high), mcse in zip(region.intervals, region.mcse, strict=True)
    ]
