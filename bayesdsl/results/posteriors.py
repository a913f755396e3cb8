"""The joint draws of any sampler: a `Fit`, an ArviZ object, or a mapping of names to draws."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.results.draws import read_draws


class Posterior:
    """Each site is checked when it is first read, so one that nothing reads may be of any form."""

    def __init__(self, posterior: Any, most: float = math.inf) -> None:
        """Chains are thinned to about `most` draws in all."""
        if not isinstance(posterior, xr.Dataset | dict) and hasattr(posterior, "posterior"):
            posterior = posterior.posterior
        if isinstance(posterior, pd.DataFrame):
            posterior = dict(posterior.items())
        self.coords: Mapping[str, pd.Index] = getattr(getattr(posterior, "dataset", posterior), "indexes", {})
        self._sites: Any = posterior.data_vars if isinstance(posterior, xr.Dataset | xr.DataTree) else posterior
        if not isinstance(self._sites, Mapping) or not self._sites:
            raise ModelError(
                "The posterior must be a fit, an ArviZ object with a posterior group, or a mapping of names to draws, "
                f"as in {{'theta': draws}}; got {'an empty' if isinstance(self._sites, Mapping) else 'a'} "
                f"{type(posterior).__name__}."
            )
        self._read: dict[str, HostArray] = {}
        self._first = next(
            (name for name, draws in self._sites.items() if np.ndim(draws) == 1), next(iter(self._sites))
        )
        self.chains, self.length = read_draws(self._sites[self._first], finite=False).values.shape[:2]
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
            values = read_draws(self._sites[name], name=name).values
            if values.shape[:2] != (self.chains, self._full_length):
                raise ModelError(
                    f"{name!r} has (chains, draws) of {values.shape[:2]} and {self._first!r} has "
                    f"{(self.chains, self._full_length)}. They must be joint draws, one of each for every step."
                )
            flat = values[:, :: self._stride].reshape(self.count, *values.shape[2:])
            self._read[name] = flat.astype({"f": np.float64, "b": bool}.get(flat.dtype.kind, np.int64))
            self._read[name].flags.writeable = False
        return self._read[name]

    def in_chains(self, by_draw: HostArray) -> HostArray:
        """(draw, ...) as (chain, draw, ...)."""
        return by_draw.reshape(self.chains, self.length, *by_draw.shape[1:])

    def like_a_site(self, array: HostArray) -> Any:
        """A Python number; or an array, with the labels of the sites read so far that have its shape, if they agree."""
        alike = [read_draws(self._sites[name]) for name, draws in self._read.items() if draws.shape[1:] == array.shape]
        if not array.ndim or len({site.dims for site in alike}) != 1:
            return array if array.ndim else array.item()
        return xr.DataArray(array, dims=alike[0].dims, coords=alike[0].coords)

    def draw(self, pick: Callable[[HostArray], Array]) -> Mapping[str, Array]:
        """What a user's function is given."""
        return _Draw(self, pick)


class _Draw(Mapping[str, Array]):
    def __init__(self, posterior: Posterior, pick: Callable[[HostArray], Array]) -> None:
        self._posterior, self._pick = posterior, pick

    def __getitem__(self, name: str) -> Array:
        return self._pick(self._posterior[name])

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
