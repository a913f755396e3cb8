"""Finding one element of a site by the name that the summary prints, such as `b[1]`, `effect[Oak]` or `corr[a,b]`."""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from bayesdsl.errors import ModelError, listed, quoted
from bayesdsl.numerics.arrays import HostArray, Shape, element_name

Labels = Sequence["pd.Index | AxisLabels | None"]
"""The labels of each axis of a site. None stands for an axis that has only positions."""

_MOST_SHOWN = 20


def find_element(
    text: str, shapes: Mapping[str, Shape], labels: Mapping[str, Labels] | None = None
) -> tuple[str, tuple[int, ...]]:
    """The site that `text` names, and the element's position on each axis. A whole site has the position ().

    A label counts before a position, since the summary prints labels. So on an axis labelled 1, 2, 3, `b[1]` is the
    first element, and `b[0]` is refused.
    """
    if text in shapes:
        return text, ()
    sites = [site for site in shapes if text.startswith(f"{site}[") and text.endswith("]")]
    if not sites:
        raise ModelError(f"There is no site named {text!r}. The sites are {quoted(shapes, _MOST_SHOWN)}.")
    site = max(sites, key=len)
    own = (labels or {}).get(site) or [None] * len(shapes[site])
    axes = [
        each if isinstance(each, AxisLabels) else AxisLabels(size, each)
        for size, each in zip(shapes[site], own, strict=True)
    ]
    if not axes:
        raise ModelError(f"{text!r} names an element, but {site!r} is a scalar. Write {site!r}.")
    inside = text[len(site) + 1 : -1]
    found = set(_readings(inside, axes, exactly=True)) or set(_readings(inside, axes, exactly=False))
    if len(found) > 1:
        choices = listed(element_name(site, index) for index in sorted(found))
        raise ModelError(f"{text!r} could mean several elements: {choices}. Name the one you mean by its position.")
    if not found:
        words = "; ".join(axis.in_words() for axis in axes)
        has = f"Its axis has {words}" if len(axes) == 1 else f"Give one entry for each of its axes, which have {words}"
        raise ModelError(f"{site!r}, of shape {shapes[site]}, has no element {text!r}. {has}.")
    return site, found.pop()


def find_elements(
    text: str, shapes: Mapping[str, Shape], labels: Mapping[str, Sequence["AxisLabels"]]
) -> tuple[str, tuple[int | slice, ...]]:
    """The same, where `:` stands for a whole axis, as in `u[:, slope]`. So do any last axes that are left out."""
    try:
        return find_element(text, shapes, labels)
    except ModelError:
        for site in (each for each in shapes if text.startswith(f"{each}[") and text.endswith("]")):
            axes = [_AxisOrAll(axis) for axis in labels[site]]
            inside = text[len(site) + 1 : -1]
            found = {each for k in range(len(axes)) for each in _readings(inside, axes[: k + 1], exactly=False)}
            if len(found) == 1:
                return site, tuple(slice(None) if place < 0 else place for place in found.pop())
        raise


def at_element(draws: HostArray, index: tuple[Any, ...]) -> HostArray:
    """Of (draw, ...)."""
    return np.asarray(draws[:, *index])


def labels_of(site: xr.DataArray) -> list[pd.Index | None]:
    """Of draws with the dims (chain, draw, ...)."""
    return [site.indexes.get(dim) for dim in site.dims[2:]]


def as_printed(labels: pd.Index) -> list[str]:
    return [str(each) for each in labels.to_flat_index().astype(str)]


class AxisLabels:
    """The labels of one axis, as the summary prints them."""

    def __init__(self, size: int, labels: pd.Index | None) -> None:
        self.size, self._labels = size, pd.RangeIndex(size) if labels is None else labels

    @cached_property
    def printed(self) -> list[str]:
        return as_printed(self._labels)

    @cached_property
    def are_positions(self) -> bool:
        return bool(self._labels.equals(pd.RangeIndex(self.size)))

    @cached_property
    def clashes_with_positions(self) -> bool:
        """Whether some label is the position of another element."""
        return any(self._places.get(str(place), [place]) != [place] for place in range(self.size))

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for place, label in enumerate(self.printed):
            places.setdefault(label, []).append(place)
        return places

    def places_of(self, label: Hashable) -> list[int]:
        """Of a label itself, or of its text."""
        return self._places.get(str(label)) or np.flatnonzero(self._labels == label).tolist()

    def find(self, entry: str, exactly: bool) -> list[int]:
        """Unless `exactly`, the entry may have spaces or quotes round it, or be a position."""
        if exactly or entry in self._places:
            return self._places.get(entry, [])
        entry = entry.strip()
        for label in (entry, re.sub(r"^(['\"])(.*)\1$", r"\2", entry)):
            if label in self._places:
                return self._places[label]
        is_position = re.fullmatch(r"-?[0-9]+", entry) and -self.size <= int(entry) < self.size
        return [int(entry) % self.size] if is_position and not self.clashes_with_positions else []

    def in_words(self) -> str:
        if self.are_positions:
            return f"the positions 0 to {self.size - 1}"
        return f"the labels {quoted(self.printed, _MOST_SHOWN)}"


class _AxisOrAll(NamedTuple):
    axis: AxisLabels

    def find(self, entry: str, exactly: bool) -> list[int]:
        return self.axis.find(entry, exactly) or ([-1] if entry.strip() == ":" else [])


def _readings(text: str, axes: Sequence[AxisLabels | _AxisOrAll], exactly: bool) -> Iterator[tuple[int, ...]]:
    """A label may hold commas, so each comma is tried as the end of the first entry."""
    if len(axes) == 1:
        yield from ((place,) for place in axes[0].find(text, exactly))
        return
    for comma in re.finditer(",", text):
        for place in axes[0].find(text[: comma.start()], exactly):
            yield from ((place, *rest) for rest in _readings(text[comma.end() :], axes[1:], exactly))
