"""The joint draws of any sampler: a `Fit`, an ArviZ or NumPyro object, a frame, or a mapping of names to draws."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd
import xarray as xr

from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import Array, HostArray, Shape
from bayesdsl.results.compact import Compact, Rows, as_held
from bayesdsl.results.draws import (
    SAMPLE_DIMS,
    as_draws,
    by_chain,
    columns_by_chain,
    is_reordering,
    read_draws,
    with_same_rows,
)
from bayesdsl.results.elements import AxisLabels, at_element, find_element, labels_of
from bayesdsl.results.fit import Draws
from bayesdsl.results.indexing import LabelledTracer, SiteLabels, with_labels


class Posterior:
    """Each site is checked when it is first read, so one that nothing reads may be of any form.

    Sites that were put together by hand follow the first that has the same axes, in the order of both axes and labels.
    """

    def __init__(self, posterior: Any, most: float = math.inf) -> None:
        """Chains are thinned to about `most` draws in all."""
        if isinstance(posterior, xr.DataArray) and posterior.name is not None:  # as `az.extract` gives a lone site
            posterior = {posterior.name: posterior}
        if not (sites := sites_of(posterior)):
            raise ModelError(
                "The posterior must be a fit, an ArviZ object with a posterior group, NumPyro's MCMC object, a frame, "
                "or a mapping of names to draws, as in {'theta': draws}; got "
                f"{'a' if sites is None else 'an empty'} {type(posterior).__name__}."
            )
        sites = columns_by_chain(dict(zip(sites, with_same_rows(sites.values()), strict=True)))
        self._sites = _with_shared_chains({name: by_chain(each) for name, each in sites.items()})
        if not self._sites:
            raise ModelError("The posterior has only the numbers of its chains and draws. Add a column for each site.")
        # A model may give two sites their axes in opposite orders on purpose.
        self._is_fit, self._has_groups = isinstance(posterior, Draws), _has_groups(posterior)
        whole = posterior.dataset if self._is_fit else posterior.posterior if self._has_groups else posterior
        self.coords: dict[Any, pd.Index] = {}
        for each in (whole, *self._sites.values()):
            if isinstance(each, xr.DataArray | xr.Dataset | xr.DataTree):
                self.coords = {**each.indexes, **self.coords}
        self._read: dict[str, HostArray] = {}
        self._labels: dict[str, SiteLabels | None] = {}
        self._elements: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._first = next(
            (name for name, draws in self._sites.items() if np.ndim(draws) == 1), next(iter(self._sites))
        )
        first = self._sites[self._first]
        shape: Shape = (self._compact(self._first) or read_draws(first, finite=False).values).shape
        self.chains, self.length = shape[:2]
        self._stride = 1 + int(self.chains * self.length / most)
        self._full_length, self.length = self.length, math.ceil(self.length / self._stride)

    @property
    def names(self) -> list[str]:
        return list(self._sites)

    @property
    def names_read(self) -> list[str]:
        return list(self._read)

    @property
    def count(self) -> int:
        return int(self.chains * self.length)

    def __getitem__(self, name: str) -> HostArray:
        """As (draw, ...), with the chains end to end, in 64 bits."""
        if name not in self._read:
            if name not in self._sites:
                raise ModelError(f"The posterior has no draws of {name!r}; it has {self.names}.")
            self._match(name)
            values = read_draws(self._sites[name], name=name).values
            if values.shape[:2] != (self.chains, self._full_length):
                raise ModelError(
                    f"{name!r} has (chains, draws) of {values.shape[:2]} and {self._first!r} has "
                    f"{(self.chains, self._full_length)}. They must be joint draws, from the same run and thinned "
                    "alike. If one is independent of the other, draw it as an array with the other's shape."
                )
            flat = values[:, :: self._stride].reshape(self.count, *values.shape[2:])
            self._read[name] = flat.astype({"f": np.float64, "b": bool}.get(flat.dtype.kind, np.int64), copy=False)
            self._read[name].flags.writeable = False
        return self._read[name]

    def along(self, name: str, dims: Sequence[Hashable]) -> HostArray:
        """The same with its axes in the order of `dims`, if those are their names."""
        values, own = self[name], _axes(self._sites[name])
        return values.transpose(0, *(1 + own.index(dim) for dim in dims)) if set(own) == set(dims) and own else values

    def rows(self, name: str, dims: Sequence[Hashable] = ()) -> Rows:
        """The same, to be read a few draws at a time."""
        own, compact = _axes(self._sites.get(name)), self._compact(name)
        if compact is None or (set(own) == set(dims) and own != tuple(dims)):
            return self.along(name, dims)
        return compact.every(self._stride, axis=1).end_to_end()

    def _compact(self, name: str) -> Compact | None:
        if not self._is_fit or name not in self._sites:
            return None
        return None if (draws := as_held(self._sites[name])).is_plain else draws

    def _match(self, name: str) -> None:
        site = self._sites[name]
        if self._is_fit or not (axes := _axes(site)):
            return
        if not self._has_groups:
            first = next(each for each in map(_axes, self._sites.values()) if set(each) == set(axes))
            site = site.transpose(*SAMPLE_DIMS, *first)
        for dim in axes:
            if dim in site.indexes and is_reordering(site.indexes[dim], self.coords[dim]):
                site = site.isel({dim: site.indexes[dim].get_indexer(self.coords[dim])})
        self._sites[name] = site
        for other in self._read:
            _refuse_unless_paired(name, site, other, self._sites[other])

    def in_chains(self, by_draw: HostArray) -> HostArray:
        """(draw, ...) as (chain, draw, ...)."""
        return by_draw.reshape(self.chains, self.length, *by_draw.shape[1:])

    def like_a_site(self, array: HostArray) -> Any:
        """A Python number; or an array, with the labels of the sites read so far that have its shape, if they agree."""
        alike = [read_draws(self._sites[name]) for name, draws in self._read.items() if draws.shape[1:] == array.shape]
        if not array.ndim or len({site.dims for site in alike}) != 1:
            return array if array.ndim else array.item()
        return xr.DataArray(array, dims=alike[0].dims, coords=alike[0].coords)

    def element(self, text: str) -> tuple[str, tuple[int, ...]]:
        """The site and position that a name such as `effect[Oak]` stands for. A whole site has the position ()."""
        if text not in self._elements:
            sites = [name for name in self._sites if text == name or str(text).startswith(f"{name}[")]
            if not sites:
                raise ModelError(f"The posterior has no draws of {text!r}; it has {self.names}.")
            shapes = {name: self[name].shape[1:] for name in ([text] if text in sites else sites)}
            labels = {name: own.axes for name in shapes if (own := self.labels(name))}
            self._elements[text] = find_element(text, shapes, labels)
        return self._elements[text]

    def labels(self, name: str) -> SiteLabels | None:
        """None for a scalar site."""
        if name not in self._labels:
            shape = self[name].shape[1:]
            axes = tuple(map(AxisLabels, shape, labels_of(self._sites[name]))) if shape else ()
            self._labels[name] = SiteLabels(name, axes) if axes else None
        return self._labels[name]

    def with_values(self, values: Mapping[str, HostArray]) -> "Posterior":
        """Other draws, as (draw, ...), of the sites that have been read. They keep their labels."""
        other = copy.copy(self)
        other._read = dict(values)
        other.chains, other.length = 1, len(next(iter(values.values())))
        return other

    def draw(self, pick: Callable[[HostArray], Array]) -> Mapping[str, Array]:
        """What a user's function is given."""
        return _Draw(self, self.__getitem__, pick)

    def of_rows(self, rows: slice | HostArray) -> Callable[[Callable[[HostArray], Array]], Mapping[str, Array]]:
        """`draw`, for some of the draws."""
        return functools.partial(_Draw, self, functools.cache(lambda name: self[name][rows]))


def sites_of(source: Any) -> Mapping[Any, Any] | None:
    """The arrays of a fit, an ArviZ object, a frame or a mapping, by name; None for a single array."""
    if _has_groups(source):
        source = source.posterior
    if hasattr(type(source), "get_samples") and hasattr(source, "last_state"):
        return _sites_of_mcmc(source)
    if isinstance(source, xr.Dataset | xr.DataTree):
        return source.data_vars
    if not isinstance(source, xr.DataArray | pd.Series) and hasattr(source, "columns"):
        return {name: _column(name, source[name]) for name in source.columns}
    return source if isinstance(source, Mapping) else None


def _with_shared_chains(sites: dict[Any, Any]) -> dict[Any, Any]:
    """A bare array is read as (chain, draw, ...) if it starts with the lengths that a labelled site has."""
    shapes = {each.shape[:2] for each in sites.values() if isinstance(each, xr.DataArray) and "draw" in each.dims}
    return {
        name: _named(name, as_draws(each, chains=True))
        if isinstance(each, np.ndarray | jax.Array) and each.shape[:2] in shapes and each.dtype.kind in "biuf"
        else each
        for name, each in sites.items()
    }


def _column(name: Hashable, column: Any) -> Any:
    """A cell of a frame may hold a whole draw of a vector site, as in the Array and List columns of polars."""
    if not len(column) or not hasattr(cell := next(iter(column)), "__len__") or isinstance(cell, str):
        return column
    with contextlib.suppress(ValueError):  # one with cells of several lengths is refused if it is read
        return _named(name, as_draws(np.array(column.to_list()), chains=False))
    return column


def _sites_of_mcmc(mcmc: Any) -> dict[str, xr.DataArray]:
    if mcmc.last_state is None:
        raise ModelError("This MCMC object has no draws yet. Call its .run method first.")
    samples = mcmc.get_samples(group_by_chain=True)
    if not isinstance(samples, Mapping):
        raise ModelError("The draws of this MCMC object have no names. Pass {'name': bd.as_draws(draws, chains=...)}.")
    return {name: _named(name, as_draws(each, chains=True)) for name, each in samples.items()}


def _named(name: Hashable, site: xr.DataArray) -> xr.DataArray:
    return site.rename({dim: f"{name}_{dim}" for dim in site.dims[2:]}).rename(name)


def _has_groups(source: Any) -> bool:
    may_have_a_column_so_named = isinstance(source, xr.Dataset | xr.DataArray | pd.DataFrame | pd.Series | dict)
    return not may_have_a_column_so_named and hasattr(source, "posterior")


def _axes(site: Any) -> tuple[Hashable, ...]:
    return site.dims[2:] if isinstance(site, xr.DataArray) and "draw" in site.dims else ()


def _refuse_unless_paired(name: str, site: xr.DataArray, other_name: str, other: Any) -> None:
    """A function of a draw pairs elements by position."""
    axes, others = _axes(site), _axes(other)
    if axes != others and set(axes) == set(others) and site.shape == other.shape:
        raise ModelError(
            f"{name!r} has the axes {axes} and {other_name!r} has {others}, so their elements would be paired "
            "wrongly. Pass the sites in a dict, and all of them are put in the order of the first one's axes."
        )
    for dim in set(axes) & set(others):
        if dim in site.indexes and dim in other.indexes:
            short, long = sorted((site.indexes[dim], other.indexes[dim]), key=len)
            if not long[: len(short)].equals(short) and set(short) & set(long):
                raise ModelError(
                    f"{name!r} and {other_name!r} have different labels on the axis {dim!r}, so their elements would "
                    "be paired wrongly. Select the same labels of both with .sel, or rename the axis of one."
                )


class _Draw(Mapping[str, Array]):
    def __init__(
        self, posterior: Posterior, read: Callable[[str], HostArray], pick: Callable[[HostArray], Array]
    ) -> None:
        self._posterior, self._read, self._pick = posterior, read, pick

    def __getitem__(self, name: str) -> Array:
        site, index = self._posterior.element(name)
        if index:
            return self._pick(at_element(self._read(site), index))
        value, labels = self._pick(self._read(site)), self._posterior.labels(site)
        if labels is None or all(axis.are_positions for axis in labels.axes):
            return value
        if isinstance(value, jax.Array):
            return LabelledTracer(value, labels) if labels.asked else value
        return with_labels(value, labels)

    def __getattr__(self, name: str) -> Array:
        if name.startswith("_") or name not in self:
            raise AttributeError(f"A draw has the sites {list(self)}, and no {name!r}.")
        return self[name]

    def __contains__(self, name: object) -> bool:
        return name in self._posterior.names

    def __iter__(self) -> Iterator[str]:
        return iter(self._posterior.names)

    def __len__(self) -> int:
        return len(self._posterior.names)
