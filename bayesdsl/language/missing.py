"""Observations with NaN cells that are unknown or censored."""

import contextlib
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as nd

from bayesdsl.dist.scoring import is_discrete, unwrap
from bayesdsl.dist.supports import elementary, interval_of, support_of
from bayesdsl.dist.truncated import Censored, Truncated, at_cells
from bayesdsl.errors import ModelError
from bayesdsl.language.checks import rows_in_words
from bayesdsl.language.data import is_traced
from bayesdsl.language.statements import missing_cells_of
from bayesdsl.numerics.arrays import Array, HostArray, Shape, positions


def limits(bounds: Any, shape: Shape) -> HostArray:
    """The low and high bounds of every cell, censored or not. They are NaN where they are unknown or unreadable."""
    found = np.full((2, *shape), np.nan)
    for k, open_end in enumerate((-np.inf, np.inf)):
        with contextlib.suppress(TypeError, ValueError, LookupError):  # they are checked only if some cell needs them
            found[k] = open_end if bounds[k] is None else bounds[k]
    return found


@dataclass(frozen=True)
class Gaps:
    name: str
    law: Any
    """At the shape of the data, with no mask."""
    data: HostArray
    exists: HostArray
    """By element of the batch."""

    @property
    def cells(self) -> HostArray:
        return np.asarray(np.isnan(self.data) & self.exists.reshape(self.exists.shape + (1,) * self.law.event_dim))

    def censored(self, bounds: Any) -> tuple[Any, HostArray]:
        """The distribution and value to observe, in which a NaN cell counts by the chance of its bounds."""
        low, high = self._bounds(bounds)
        law = Censored(self.law, self.cells, low, high)
        return law, np.where(self.cells, 0, self.data)

    def known(self, *ends: Array | None) -> list[HostArray]:
        """The low and high bounds at the shape of the data, open where they are absent or unknown."""
        return [
            np.broadcast_to(open_end if end is None or is_traced(end) else end, self.data.shape)
            for end, open_end in zip(ends, (-np.inf, np.inf), strict=True)
        ]

    def imputed(self, bounds: Any) -> tuple[Array, HostArray | None]:
        """Declare the NaN cells as a site. Gives the completed array, and the elements that are left to observe.

        Where the cells are whole elements they get their own distribution, so they cost nothing unless something reads
        them. Otherwise the site has no density of its own, there is no such mask, and the completed array is observed.
        """
        elements, cells = unwrap(self.law), self.cells
        by_element = cells.reshape(*elements.shape, -1)
        is_whole = elements.mask is None and np.array_equal(by_element.any(-1), by_element.all(-1))
        chosen = np.flatnonzero(by_element.all(-1))
        law = None
        if is_whole and elements.shape == self.law.batch_shape:
            with contextlib.suppress(NotImplementedError):
                law = at_cells(elements.base, elements.shape, chosen)
        if bounds is not None:
            if law is None:
                raise ModelError(
                    f"'{self.name}': censored cells of this distribution cannot be imputed. Leave out "
                    "missing='impute'. The censored cells still count in the likelihood."
                )
            law = Truncated(law, *self._in_cells(*self._bounds(bounds)))
        unknown = numpyro.sample(missing_cells_of(self.name), self._without_density() if law is None else law)
        index = positions(cells.shape)
        index[cells] = cells.size + np.arange(cells.sum())
        known = np.nan_to_num(self.data).astype(int) if is_discrete(self.law) else self.data
        left = None if law is None else np.asarray(~by_element.all(-1))
        return jnp.concatenate([known.ravel(), jnp.ravel(unknown)])[index], left

    def _in_cells(self, *ends: Array | None) -> list[Array | None]:
        return [None if end is None else jnp.broadcast_to(end, self.data.shape)[self.cells] for end in ends]

    def _without_density(self) -> Any:
        """Its family gives only the support and the start."""
        cells, support = self.cells, elementary(support_of(unwrap(self.law).base))
        seen = self.data[~np.isnan(self.data)]
        centre, spread = (seen.mean(), seen.std() or 1.0) if seen.size else (0.0, 1.0)
        interval = (None, None) if support is nd.constraints.real_vector else interval_of(support)
        if interval is None:
            raise ModelError(
                f"'{self.name}' is partly missing in {rows_in_words(cells)}, and its cells are tied together by a "
                "constraint, such as a fixed sum, so they cannot be imputed one by one. Set each such row wholly to "
                "NaN, or drop it."
            )
        low, high = self._in_cells(*interval)
        if not is_discrete(self.law):
            is_open = low is high is None
            law = nd.Normal(centre, spread) if is_open else nd.TruncatedNormal(centre, spread, low=low, high=high)
        elif low is not None and high is not None and not is_traced(high) and np.isfinite(high).all():
            law = nd.DiscreteUniform(low.astype(int), high.astype(int))
        else:
            law = nd.Poisson(max(centre, 1.0))
        return law.expand((int(cells.sum()),)).mask(False)

    def _bounds(self, bounds: Any) -> tuple[Array | None, Array | None]:
        if self.law.event_dim or not isinstance(bounds, tuple | list) or len(bounds) != 2:
            raise ModelError(
                f"'{self.name}': censored= is a pair (low, high) for a scalar distribution, with None for an open end, "
                "as in censored=(last_seen, None)."
            )
        ends = []
        for end, open_end in zip(bounds, (-np.inf, np.inf), strict=True):
            if end is not None and np.ndim(end) and np.shape(end) != self.data.shape[self.data.ndim - np.ndim(end) :]:
                raise ModelError(
                    f"'{self.name}': a bound in censored= has shape {np.shape(end)}, and the data have "
                    f"{self.data.shape}. Give each bound as one number, or as an array with a value for each row."
                )
            ends.append(None if end is None else jnp.where(self.cells, jnp.asarray(end, float), open_end))
        low, high = self.known(*ends)
        if (bad := self.cells & ~(low <= high if is_discrete(self.law) else low < high)).any():
            raise ModelError(
                f"'{self.name}' is censored in {rows_in_words(bad)}, where the bounds are NaN or leave no room. Give "
                "low < high, with np.inf for an open end. If a value is known exactly, put it in the data in place of "
                "the NaN."
            )
        return ends[0], ends[1]
