"""Neyman's smooth alternative to a continuous distribution: its density times a smooth function of its cdf."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro.distributions import Distribution

from bayesdsl.dist.masses import log_cdf
from bayesdsl.dist.scoring import log_terms
from bayesdsl.dist.supports import support_of
from bayesdsl.dist.variates import draw
from bayesdsl.numerics.arrays import Array, Shape
from bayesdsl.numerics.noise import Noise

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(128)
_MOST_TRIES = 100_000


def tilt(coefficients: Array, u: Array, xp: Any = jnp) -> Array:
    """The log density on [0, 1] that is a sum of orthonormal Legendre polynomials. `xp` is NumPy or `jax.numpy`."""

    def unnormalised(x: Array) -> Array:
        total, before, latest = 0.0, 1.0, x
        for j in range(1, coefficients.shape[-1] + 1):
            total = total + coefficients[..., j - 1] * (2 * j + 1) ** 0.5 * latest
            before, latest = latest, ((2 * j + 1) * x * latest - j * before) / (j + 1)
        return total

    at_nodes = unnormalised(_NODES.reshape(-1, *[1] * (coefficients.ndim - 1)))
    highest = at_nodes.max(axis=0)
    return unnormalised(2 * u - 1) - highest - xp.log(xp.tensordot(_WEIGHTS / 2, xp.exp(at_nodes - highest), 1))


class SmoothEmbedding(Distribution):  # type: ignore[misc]
    arg_constraints: ClassVar[dict[str, Any]] = {}
    pytree_data_fields = ("base_dist", "coefficients")

    def __init__(self, base: Distribution, coefficients: Array) -> None:
        self.base_dist, self.coefficients = base, jnp.asarray(coefficients)
        super().__init__(base.batch_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return support_of(self.base_dist)

    def _tilt(self, value: Array) -> Array:
        return tilt(self.coefficients, jnp.exp(log_cdf(self.base_dist, value)))

    def log_prob(self, value: Array) -> Array:
        return log_terms(self.base_dist, value) + self._tilt(value)

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        """By rejection from the base."""
        shape, stream = self.shape(sample_shape), Noise.from_key(key)
        ceiling = tilt(self.coefficients, jnp.linspace(0, 1, 1001)).max() + 0.01

        def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
            noise = stream.at(state[0])
            value = draw(noise, self.base_dist.expand(shape))
            is_taken = jnp.isnan(state[1]) & (jnp.log(noise.uniform(shape)) < self._tilt(value) - ceiling)
            return state[0] + 1, jnp.where(is_taken, value, state[1])

        def is_waiting(state: tuple[Array, Array]) -> Array:
            return jnp.isnan(state[1]).any() & (state[0] < _MOST_TRIES)

        return lax.while_loop(is_waiting, attempt, (0, jnp.full(shape, jnp.nan)))[1]
