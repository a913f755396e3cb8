"""Order statistics."""

import math
import numbers

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, constraints

from bayesdsl.dist import variates
from bayesdsl.dist.derived import Derived
from bayesdsl.dist.scoring import log_terms, support_conditions, unwrap
from bayesdsl.dist.supports import End, ends_of, support_of
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import Array, Shape


class Ordered(Derived):
    """`size` independent draws from the continuous scalar `d`, sorted along a last axis.

    A batched `d` gives a batch.
    """

    support = constraints.ordered_vector

    def __init__(self, d: Distribution, size: int) -> None:
        if not isinstance(d, Distribution) or d.event_dim or d.is_discrete or unwrap(d).mask is not None:
            raise ModelError(
                "Ordered takes a continuous scalar distribution with no mask, as in Ordered(Normal(0, 5), 3); got "
                f"{type(d).__name__}."
            )
        if not isinstance(size, numbers.Integral | np.ndarray) or np.ndim(size) or size % 1 or size < 1:
            raise ModelError(f"Ordered's size must be a whole number of at least 1; got {size!r}.")
        self.base_dist = unwrap(d).base
        super().__init__(d.batch_shape, (int(size),), validate_args=False)

    @property
    def ends(self) -> tuple[End, End]:
        """Of the base's support, aligned with a value."""
        low, high = (
            None if end is None else jnp.asarray(end)[..., None] for end in ends_of(support_of(self.base_dist))
        )
        return low, high

    def _by_rank(self, value: Array) -> Array:
        return jnp.moveaxis(jnp.broadcast_to(value, np.broadcast_shapes(np.shape(value), self.shape())), -1, 0)

    def support_conditions(self, value: Array) -> list[Array]:
        inside = [test.all(0) for test in support_conditions(self.base_dist, self._by_rank(value))]
        return [*inside, (value[..., 1:] >= value[..., :-1]).all(-1)]

    def log_prob(self, value: Array) -> Array:
        value = jnp.asarray(value, float)
        terms = log_terms(self.base_dist, self._by_rank(value)).sum(0) + math.lgamma(self.event_shape[0] + 1)
        return jnp.where(self.support_conditions(value)[-1], terms, -jnp.inf)

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        each = self.base_dist.expand(self.event_shape + sample_shape + self.batch_shape)
        return jnp.sort(jnp.moveaxis(variates.sample(key, each), 0, -1), axis=-1)

    def rough_moment(self, name: str) -> Array:
        """Means spread over about one sd on each side of the base's."""
        mean, variance = (Derived.rough_moment(self, each)[..., None] for each in ("mean", "variance"))
        places = np.linspace(-1, 1, self.event_shape[0] + 2)[1:-1]
        return mean + jnp.sqrt(variance) * places if name == "mean" else variance
