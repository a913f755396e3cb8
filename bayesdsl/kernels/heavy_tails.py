"""The shape of a fitted proposal: Normal, with a share from a wider Student's t so that no tail can trap a chain."""

import jax.numpy as jnp
import numpy as np
from scipy.special import gammaln

from bayesdsl.numerics.arrays import Array, Shape
from bayesdsl.numerics.noise import Noise

_SHARE = 0.15
_FREEDOM = 4  # so that its chi-square is the sum of two exponentials
_SPREAD = 1.3


def heavy_tails(noise: Noise, shape: Shape) -> Array:
    """The factor that turns standard normal noise into this shape."""
    heavy = _SPREAD * jnp.sqrt(-2 / jnp.log(noise.uniform(shape) * noise.uniform(shape)))
    return jnp.where(noise.uniform(shape) < _SHARE, heavy, 1)


def log_proposal(squared_length: Array, dimension: int) -> Array:
    """Its log density, up to a constant."""
    half = _FREEDOM / 2
    constant = gammaln(half + dimension / 2) - gammaln(half) - dimension / 2 * np.log(half * _SPREAD**2)
    heavy = constant - (half + dimension / 2) * jnp.log1p(squared_length / (_FREEDOM * _SPREAD**2))
    return jnp.logaddexp(np.log(1 - _SHARE) - squared_length / 2, np.log(_SHARE) + heavy)
