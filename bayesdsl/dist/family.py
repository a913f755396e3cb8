"""What the scalar families that NumPyro lacks have in common."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution
from numpyro.distributions.util import promote_shapes

from bayesdsl.dist.densities import DENSITIES
from bayesdsl.dist.masses import between, log_cdf
from bayesdsl.dist.supports import bounds_of, conditions, point_within
from bayesdsl.dist.tails import TAILS, Tails
from bayesdsl.numerics.arrays import Array


class Family(Distribution):  # type: ignore[misc]
    """A subclass gives its density and its two log tails inside the support, and so can be truncated or censored."""

    has_open_ends = False
    """Whether a value on an end of the support is impossible, whatever the parameters."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        DENSITIES[cls], TAILS[cls] = cls._log_density, cls._tails

    def __init__(self, *parameters: Array, validate_args: bool | None) -> None:
        for name, value in zip(self.arg_constraints, promote_shapes(*parameters), strict=True):
            setattr(self, name, value)
        super().__init__(np.broadcast_shapes(*map(jnp.shape, parameters)), validate_args=validate_args)

    def _log_density(self, x: Array) -> Array:
        raise NotImplementedError

    def _tails(self, x: Array) -> Tails:
        raise NotImplementedError

    def log_prob(self, value: Array) -> Array:
        value = jnp.asarray(value, float)
        inside = jnp.abs(value) < jnp.inf
        for test in conditions(self.support, value, closed=not self.has_open_ends):
            inside &= test
        safe = jnp.where(inside, value, point_within(*bounds_of(self.support), is_discrete=self.is_discrete))
        return jnp.where(inside, self._log_density(safe), -jnp.inf)

    def cdf(self, value: Array) -> Array:
        return jnp.exp(log_cdf(self, value))

    def icdf(self, q: Array) -> Array:
        q, (low, high) = jnp.asarray(q, float), bounds_of(self.support)
        return jnp.where(q == 0, low, jnp.where(q == 1, high, between(self, None, None, q)))
