"""An improper prior of several sites at once. The last of them carries its density, and the others are flat."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from numpyro.distributions import constraints

from bayesdsl.dist.improper import ImproperPrior
from bayesdsl.numerics.arrays import Array, Shape


class JointPrior(ImproperPrior):
    """`log_density(earlier, value)` takes the values of the other sites, by name, and this one's."""

    pytree_data_fields = ("_support", "earlier")
    pytree_aux_fields = ("log_density",)

    def __init__(
        self, log_density: Callable[..., Array], earlier: Mapping[str, Array], support: Any, shape: Shape
    ) -> None:
        self.log_density, self.earlier = log_density, dict(earlier)
        self._support = constraints.independent(support, len(shape) - support.event_dim)
        super().__init__((), shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self._support

    def log_prob(self, value: Array) -> Array:
        log = self.log_density(self.earlier, value)
        return jnp.where(log < jnp.inf, log, -jnp.inf)
