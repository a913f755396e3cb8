"""The distribution that holds a prior with no standard name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from numpyro.distributions import Distribution

from bayesdsl.dist.improper import ImproperPrior
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import Array, Shape
from bayesdsl.priors.objective.space import Space


@dataclass(frozen=True, eq=False)
class Density:
    """In the coordinates of a space's box, which run along a last axis. Without `draw` it is improper."""

    space: Space
    log: Callable[[Array], Array]
    draw: Callable[[Array, Shape], Array] | None

    def distribution(self) -> Distribution:
        return ImproperObjective(self) if self.draw is None else Objective(self)


class Objective(Distribution):  # type: ignore[misc]
    """A prior that a rule gave."""

    pytree_aux_fields = ("density",)

    def __init__(self, density: Density) -> None:
        self.density = density
        super().__init__((), density.space.shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.density.space.support

    def log_prob(self, value: Array) -> Array:
        value = jnp.asarray(value, float)
        point, log_jacobian = self.density.space.in_box(value)
        return jnp.where(self.support(value), self.density.log(point) + log_jacobian, -jnp.inf)

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        if self.density.draw is None:
            raise ModelError("This prior is improper, so it cannot be drawn from. Bound its support.")
        signature = "(k)->(n)" if self.event_shape else "(k)->()"
        return jnp.vectorize(self.density.space.theta, signature=signature)(self.density.draw(key, sample_shape))


class ImproperObjective(Objective, ImproperPrior):
    """One with infinite mass."""
