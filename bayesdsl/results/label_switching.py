"""Label switching: renumbering the components of a mixture, in a state or in draws, and telling when draws need it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.batching import batch_size, batches
from bayesdsl.results.compact import narrowest

_SWITCHED_SHARE = 0.02
_SHARE_AGAINST_THE_PRIORS = 0.2  # with less in other labellings, the priors do name the components
_WELL_SEPARATED = 2.0
_DIRECTIONS = 32
_DRAWS_TO_COMPARE = 500
_SHARPER_WHEN_SORTED = 0.6
_FEW_COMPONENTS = 12  # a comparison for each is quicker than looking the labels up
_LABELS_AT_ONCE = 2**18


@dataclass(frozen=True)
class Renaming:
    """What a renumbering does to one site."""

    axes: tuple[int, ...] = ()
    """These run over the components."""
    is_label: bool = False
    """Its values are the components' numbers."""
    is_share: bool = False
    """It is the probability of one of two components."""


@dataclass(frozen=True)
class Symmetry:
    count: int
    renamings: Mapping[str, Renaming]
    unequal_priors: tuple[str, ...] = ()
    """The priors that tell the components apart."""

    def apply(self, values: Mapping[str, Array], order: Array, xp: Any) -> dict[str, Array]:
        """The sites that change when component k becomes the old `order[..., k]`. `xp` is NumPy or `jax.numpy`.

        Leading axes of `order`, such as (chain, draw), are leading axes of the values too.
        """
        leading, changed = order.shape[:-1], {}
        for name, renaming in self.renamings.items():
            if name not in values:
                continue
            value = xp.asarray(values[name])
            rank = value.ndim - len(leading)
            for axis in renaming.axes:
                spare = np.arange(self.count, value.shape[len(leading) + axis])
                index = xp.concatenate([order, np.broadcast_to(spare, leading + spare.shape)], axis=-1)
                index = index.reshape(leading + tuple(index.shape[-1] if k == axis else 1 for k in range(rank)))
                value = xp.take_along_axis(value, index, axis=len(leading) + axis)
            if renaming.is_label and xp is np:
                value = renumbered(value, order)
            elif renaming.is_label:
                new_numbers = xp.argsort(order, axis=-1).astype(value.dtype)
                value = xp.take_along_axis(new_numbers, value.reshape(*leading, -1), axis=-1).reshape(value.shape)
            if renaming.is_share:
                value = xp.where(order[..., 0].reshape(leading + (1,) * rank) == 1, 1 - value, value)
            changed[name] = value
        return changed

    def unnumbered(self, name: str, draws: Array, xp: Any) -> Array:
        """For a site's (chain, draw, ...), as many numbers that no renumbering changes, if the priors allow one."""
        if (renaming := self.renamings.get(name)) is None or self.unequal_priors:
            return draws
        if renaming.is_label:
            return draws == xp.roll(draws, 1, axis=-1)
        draws = xp.minimum(draws, 1 - draws) if renaming.is_share else draws
        if len(renaming.axes) == 1:
            return xp.sort(draws, axis=2 + renaming.axes[0])
        return xp.sort(draws.reshape(*draws.shape[:2], math.prod(draws.shape[2:]))).reshape(draws.shape)

    def first_elements(self, name: str, array: Array, leading: int = 0) -> Array:
        """Of each component of a site, whose value may have some `leading` axes."""
        axes = self.renamings[name].axes
        return array[(..., *(np.arange(self.count) if axis in axes else 0 for axis in range(array.ndim - leading)))]

    def keys(self, draws: Mapping[str, HostArray], name: str) -> HostArray:
        """A number for each component of each draw, as (chain, draw, component).

        It is the component's first element, unless another direction tells the components apart much better.
        """
        axes = self.renamings[name].axes
        moved = np.moveaxis(draws[name], [2 + axis for axis in axes], range(2, 2 + len(axes)))
        moved = moved if len(axes) == 1 else np.moveaxis(np.diagonal(moved, axis1=2, axis2=3), -1, 2)
        elements = moved.reshape(*moved.shape[:3], -1)
        some = elements.reshape(-1, *elements.shape[2:])[:: 1 + elements[..., 0, 0].size // _DRAWS_TO_COMPARE]
        size = some.shape[-1]
        if size == 1 or self.separation(some[..., 0]) > _WELL_SEPARATED:
            return elements[..., 0]
        mixed = np.random.default_rng(0).normal(size=(_DIRECTIONS, size)) / (some.std(axis=(0, 1)) + 1e-300)
        best = max([*np.eye(size)[:_DIRECTIONS], *mixed], key=lambda direction: self.separation(some @ direction))
        return np.asarray(elements @ best)

    def switched_by(self, draws: Mapping[str, HostArray]) -> str | None:
        """The site to sort the components by, if they have changed places too often for their numbers to name them."""
        return self._switched_by(draws, _SHARE_AGAINST_THE_PRIORS if self.unequal_priors else _SWITCHED_SHARE)

    def minor_labellings(self, draws: Mapping[str, HostArray]) -> dict[str, list[float]]:
        """Where the priors name the components and yet allow other labellings: a site, and the share of each."""
        if not self.unequal_priors or (by := self._switched_by(draws, 0)) is None or self.switched_by(draws):
            return {}
        orders = np.argsort(self.keys(draws, by).reshape(-1, self.count), axis=-1)
        return {by: (np.unique(orders, axis=0, return_counts=True)[1] / len(orders)).tolist()}

    def _switched_by(self, draws: Mapping[str, HostArray], tolerated: float) -> str | None:
        spreads = {}
        for name, renaming in self.renamings.items():
            if name not in draws or not renaming.axes or renaming.is_share:
                continue
            keys = self.keys(draws, name).reshape(-1, self.count)
            usual, spread = np.argsort(np.median(keys, axis=0)), keys.std(axis=0)
            if (np.argsort(keys, axis=-1) != usual).any(axis=-1).mean() <= tolerated or not spread.all():
                return None  # this site tells the components apart
            spreads[name] = float((np.sort(keys, axis=-1).std(axis=0) / spread[usual]).min()), self.separation(keys)
        if not spreads:
            return None
        best = max(spreads, key=lambda name: spreads[name][1])
        return best if not self.unequal_priors or spreads[best][0] < _SHARPER_WHEN_SORTED else None

    @staticmethod
    def separation(keys: HostArray) -> float:
        ordered = np.sort(keys, axis=-1)
        spread = ordered.std(axis=0)
        return float((np.diff(ordered.mean(axis=0)) / (spread[1:] + spread[:-1] + 1e-300)).min())

    def order(self, draws: Mapping[str, HostArray], name: str) -> HostArray:
        """That of the components of each draw, by this site."""
        return np.argsort(self.keys(draws, name), axis=-1)

    def sorted_by(self, draws: Mapping[str, HostArray], name: str) -> dict[str, HostArray]:
        return {**draws, **self.apply(draws, self.order(draws, name), np)}


def renumbered(labels: HostArray, order: HostArray) -> HostArray:
    """When component k becomes the old `order[..., k]`. Labels that are held in few bytes are never widened."""
    count = order.shape[-1]
    numbers = np.argsort(order, axis=-1).reshape(-1, count)
    numbers = numbers.astype(bool if labels.dtype == bool else np.promote_types(labels.dtype, narrowest(numbers)))
    old = labels.reshape(len(numbers), -1)
    new = np.empty(old.shape, numbers.dtype)
    for rows in batches(len(old), batch_size(old.shape[1], len(old), _LABELS_AT_ONCE)):
        if count > _FEW_COMPONENTS:
            new[rows] = np.take_along_axis(numbers[rows], old[rows], axis=-1)
        else:
            new[rows] = sum((old[rows] == k) * numbers[rows, k, None] for k in range(count))
    return new.reshape(labels.shape)
