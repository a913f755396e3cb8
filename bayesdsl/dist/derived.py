"""What the distributions that are made from one scalar distribution have in common."""

import contextlib
from typing import Any

import jax.numpy as jnp
from numpyro.distributions import Distribution

from bayesdsl.dist.supports import End
from bayesdsl.numerics.arrays import Array


class Derived(Distribution):  # type: ignore[misc]
    """Its base's parameters count as its own."""

    pytree_data_fields: tuple[str, ...] = ("base_dist",)
    base_dist: Any

    def support_conditions(self, value: Array) -> list[Array]:
        """Tests that all hold where the value is possible."""
        raise NotImplementedError

    def log_mass(self, low: End, high: End) -> Array:
        raise NotImplementedError

    def rough_moment(self, name: str) -> Array:
        """A guess at the "mean" or the "variance", good enough to start from. NaN where there is none."""
        with contextlib.suppress(NotImplementedError):
            base = self.base_dist
            return base.rough_moment(name) if isinstance(base, Derived) else jnp.asarray(getattr(base, name), float)
        return jnp.array(jnp.nan)
