"""Priors that need not integrate to one."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import DiscreteUniform, Distribution, Uniform, constraints

from bayesdsl.dist.supports import interval_of
from bayesdsl.numerics.arrays import Array


class ImproperPrior(Distribution):  # type: ignore[misc]
    """The base of every density with infinite mass. It cannot be drawn from, and leaves a model without evidence."""


class ConstantDensity(ImproperPrior):
    """Density one on an unbounded support."""

    pytree_data_fields = ("_support",)

    def __init__(self, support: Any, batch_shape: tuple[int, ...] = ()) -> None:
        self._support = support
        super().__init__(batch_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self._support

    def log_prob(self, value: Array) -> Array:
        return jnp.where(self._support(value), jnp.zeros(self.batch_shape), -jnp.inf)


def Flat(support: Any = constraints.real) -> Distribution:
    """A constant density: uniform where the support is bounded, and improper where it is not.

    Args:
        support: A scalar constraint, from `dist.constraints`.

    Returns:
        A distribution. An improper one cannot be drawn from, and leaves a model without evidence.

    Example:
        >>> dist.Flat(dist.constraints.positive).log_prob(np.array([-1.0, 5.0])).tolist()
        [-inf, 0.0]
    """
    interval = interval_of(support)
    if interval is None or support.event_dim:
        raise ValueError(
            f"Flat takes a scalar support, not {support}. Give a vector its size with shape=, or use "
            "dist.ImproperUniform(support, (), event_shape) for a constraint on a whole vector."
        )
    low, high = interval
    if low is not None and high is not None:
        return (DiscreteUniform if support.is_discrete else Uniform)(low, high)
    return ConstantDensity(support, np.broadcast_shapes(*(np.shape(end) for end in interval if end is not None)))


class LogFlat(ImproperPrior):
    """The improper density 1/x on x > 0, which is flat in log x. It is the usual prior for a scale.

    Example:
        >>> round(float(np.exp(dist.LogFlat().log_prob(4.0))), 3)
        0.25
    """

    support = constraints.positive

    def __init__(self) -> None:
        super().__init__(validate_args=False)

    def log_prob(self, value: Array) -> Array:
        return jnp.where(value > 0, -jnp.log(value), -jnp.inf)


class PowerLaw(ImproperPrior):
    """The improper density x ** power on x > 0."""

    arg_constraints = {"power": constraints.real}  # noqa: RUF012
    support = constraints.positive

    def __init__(self, power: float) -> None:
        self.power = power
        super().__init__(validate_args=False)

    def log_prob(self, value: Array) -> Array:
        return jnp.where(value > 0, self.power * jnp.log(value), -jnp.inf)
