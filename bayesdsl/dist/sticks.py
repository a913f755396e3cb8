"""The weights of a Dirichlet process, cut off at a finite number of components (Ishwaran and James, 2001)."""

import operator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, constraints

from bayesdsl.numerics.arrays import TINY, Array, Shape


def from_breaks(log_taken: Array, log_left: Array) -> Array:
    """The weights, given the log of the share that each break takes and leaves. The last weight is what remains."""
    zero = jnp.zeros((*log_taken.shape[:-1], 1))
    logs = jnp.concatenate([log_taken, zero], axis=-1) + jnp.concatenate([zero, jnp.cumsum(log_left, axis=-1)], axis=-1)
    return jnp.maximum(jnp.exp(logs), max(TINY, float(np.finfo(logs.dtype).tiny)))


def remaining(weights: Array) -> Array:
    """The sum of each weight and all after it."""
    return jax.lax.cumsum(weights, axis=weights.ndim - 1, reverse=True)


class StickBreaking(Distribution):  # type: ignore[misc]
    """Weights that sum to one. Each takes a Beta(1, concentration) share of what is left, and the last takes the rest.

    Args:
        concentration: A positive number. The greater it is, the more of the weights matter.
        size: The number of weights, at least 2.

    Example:
        >>> weights = dist.StickBreaking(3.0, 2)  # the first is Beta(1, 3)
        >>> round(float(np.exp(weights.log_prob(np.array([0.5, 0.5])))), 3)
        0.75
    """

    arg_constraints: ClassVar[dict[str, Any]] = {"concentration": constraints.positive}
    support = constraints.simplex

    def __init__(self, concentration: Array, size: int) -> None:
        if operator.index(size) < 2:
            raise ValueError(f"StickBreaking needs a size of at least 2; got {size}.")
        self.concentration = concentration
        super().__init__(np.shape(concentration), (operator.index(size),), validate_args=False)

    def log_prob(self, value: Array) -> Array:
        concentration, breaks = jnp.asarray(self.concentration, float), self.event_shape[0] - 1
        log_left = jnp.log(remaining(jnp.asarray(value)))
        return breaks * jnp.log(concentration) + (concentration - 1) * log_left[..., -1] - log_left[..., :-1].sum(-1)

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        shape = (*sample_shape, *self.batch_shape, self.event_shape[0] - 1)
        log_left = -jax.random.exponential(key, shape) / jnp.asarray(self.concentration)[..., None]
        return from_breaks(jnp.log(-jnp.expm1(log_left)), log_left)
