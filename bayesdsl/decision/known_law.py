"""A known scalar distribution in place of draws: its quantiles, and weighted points that integrate over it."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesdsl.decision.regions.exact import IntegerSets, mesh_of, on_circle, tabulated, turn_of
from bayesdsl.dist.scalar_law import read_law
from bayesdsl.dist.tabulated import Tabulated
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.results.angles import TURN, circular_mean

_LEFT_OUT = 1e-9  # of the mass on whole numbers
_LEAST_MASS = 1e-300
_RIM_MASS, _RIM_SCALE = 1e-120, 1e100
_RIM_SHARE = 0.01
_LOG_RISE, _PANEL_MASS, _MOST_PARTS = 4.0, 2e-4, 200


class KnownLaw:
    """Make it, and use it, in 64 bits. A law of angles is cut open opposite its mean direction."""

    def __init__(self, distribution: Any, circular: bool | None) -> None:
        self.law = law = read_law(distribution)
        self.origin = turn_of(law, circular)
        if self.origin is not None:
            points, masses = self.quadrature
            del self.quadrature
            self.law = on_circle(law, float(circular_mean(points[None], self.origin, masses[None])) - TURN / 2)

    @cached_property
    def _table(self) -> Tabulated:
        return tabulated(self.law)

    def quantile(self, probs: ArrayLike) -> HostArray:
        probs = np.asarray(probs, float)
        if self.law.discrete:
            points, masses = self.quadrature
            return np.asarray(points[np.searchsorted(masses.cumsum()[:-1], probs * (1 - 1e-12))])
        return np.where(probs == 0, self.law.low, np.where(probs == 1, self.law.high, self._table.quantile(probs)))

    @cached_property
    def quadrature(self) -> tuple[HostArray, HostArray]:
        """Sorted points and their masses. They reach far into the tails, where a steep loss may have its weight."""
        if self.law.discrete:
            sets = IntegerSets(self.law, self.law.log_density)
            sets.holding(1 - _LEFT_OUT)
            points = np.sort(sets.values)
            masses = np.exp(self.law.log_density(points))
        else:
            points, masses = self._of_reals()
        return points[masses > _LEAST_MASS], masses[masses > _LEAST_MASS] / masses.sum()

    def _of_reals(self) -> tuple[HostArray, HostArray]:
        log_density = self.law.log_density
        mesh, logs = mesh_of(self.law, _LEAST_MASS)
        rises = np.nan_to_num(np.ptp(logs, axis=1), posinf=0) / _LOG_RISE
        wanted = np.maximum(rises, np.exp(logs + mesh.log_weights).sum(axis=1) / _PANEL_MASS)
        parts = np.where(mesh.at_break, 1, np.ceil(wanted).clip(1, _MOST_PARTS)).astype(int)
        owner = np.repeat(np.arange(len(parts)), parts)
        steps = (np.arange(len(owner)) - (parts.cumsum() - parts)[owner]) / parts[owner]
        edges = np.unique(np.append(mesh.left[owner] + steps * mesh.width[owner], mesh.right[-1]))
        mesh = replace(mesh, left=edges[:-1], right=edges[1:])
        powers, rest = mesh.power_laws(mesh.values(log_density))
        return mesh.nodes.ravel(), np.nan_to_num(np.exp(rest + mesh.log_weights) / (1 + powers[:, None])).ravel()

    def mean(self, values: HostArray) -> float:
        """Of a function's values at the points. It is infinite if the sum still grows where the points end."""
        terms = values * self.quadrature[1]
        return np.inf if not np.isnan(terms).any() and self._diverges(np.abs(terms)) else float(terms.sum())

    def _diverges(self, sizes: HostArray) -> bool:
        points, masses = self.quadrature
        if not self.law.discrete:
            is_at_rim = (masses < _RIM_MASS) | (np.abs(np.log(np.abs(points))) > np.log(_RIM_SCALE))
            return not sizes[is_at_rim].sum() <= _RIM_SHARE * sizes.sum() < np.inf
        # Whole numbers reach less far, so the last two doublings of the distance are compared.
        distances = np.abs(points - self.quantile(0.5))
        inner, outer = np.histogram(distances, distances.max() * np.array([0.25, 0.5, 1]), weights=sizes)[0]
        is_cut_short = self.law.high - self.law.low >= len(points) and masses[distances.argmax()] < _LEFT_OUT
        return bool(sizes.sum() == np.inf or (is_cut_short and outer > max(0.95 * inner, _LEFT_OUT * sizes.sum())))
