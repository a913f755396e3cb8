"""Log densities of angles and directions, right at any concentration."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from jax.scipy.special import i0e, logsumexp, ndtr

from bayesdsl.dist.densities import barrier, real
from bayesdsl.numerics.arrays import Array

_LOG_TWO_PI = math.log(2 * math.pi)
_NODES = 1024


def _versine(angle: Array) -> Array:
    """1 - cos(angle)."""
    return 2 * jnp.square(jnp.sin(angle / 2))


def _log_i0e(x: Array) -> Array:
    """JAX's derivative is a difference that cancels for large x."""
    far = jnp.maximum(x, 1e5)
    return jnp.where(x > 1e5, (1 / (4 * far) - _LOG_TWO_PI - jnp.log(far)) / 2, jnp.log(i0e(jnp.minimum(x, 2e5))))


def _von_mises(d: Any, x: Array) -> Array:
    concentration = real(d.concentration)
    return -concentration * _versine(x - d.loc) - _log_i0e(concentration) - _LOG_TWO_PI


def _log_sine_normaliser(first: Array, second: Array, correlation: Array) -> Array:
    """The second angle is integrated in closed form, and the first by the midpoint rule over where it has mass.

    It is +inf where the peaks are too narrow for the rule, which takes two modes and a concentration above 1e5.
    """
    first, second, correlation = (real(each)[..., None] for each in (first, second, correlation))
    curvature = first - correlation * (correlation / second)
    step = 20 / jnp.sqrt(jnp.maximum(curvature, (20 / math.pi) ** 2)) / _NODES
    angle = step * (np.arange(_NODES) + 0.5)
    pull = correlation * jnp.sin(angle)
    joint = jnp.hypot(second, pull)
    heights = pull * (pull / (joint + second)) + _log_i0e(joint) - first * _versine(angle)
    is_resolved = step * jnp.sqrt(first + jnp.abs(correlation) * (curvature < first / 1e3) + 1) < 1
    return logsumexp(heights + jnp.log(2 * step), axis=-1) + _LOG_TWO_PI - barrier(is_resolved[..., 0])


def _sine_bivariate(d: Any, x: Array) -> Array:
    phi, psi = x[..., 0] - d.phi_loc, x[..., 1] - d.psi_loc
    height = d.correlation * jnp.sin(phi) * jnp.sin(psi)
    height -= d.phi_concentration * _versine(phi) + d.psi_concentration * _versine(psi)
    return height - _log_sine_normaliser(d.phi_concentration, d.psi_concentration, d.correlation)


def _log_partial_moment(t: Array, power: int) -> Array:
    """log E[max(Z + t, 0) ** power] for a standard normal Z, and a power of 1 or 2."""
    is_far = t < -6
    near, far = jnp.where(is_far, 0, t), jnp.where(is_far, -t, 6)
    height, below = jnp.exp(-(near**2 + _LOG_TWO_PI) / 2), ndtr(near)
    moment = near * below + height if power == 1 else (near**2 + 1) * below + near * height
    ratio, log_moment = jnp.zeros_like(far), -(far**2 + _LOG_TWO_PI) / 2
    for order in range(20, -1, -1):  # of each moment to the one before, by Laplace's continued fraction
        ratio = max(order, 1) / (far + ratio)
        log_moment += jnp.log(ratio) if order <= power else 0
    return jnp.where(is_far, log_moment, jnp.log(moment))


def _projected_normal(d: Any, x: Array) -> Array:
    power = x.shape[-1] - 1
    if power > 2:
        return d.log_prob(x)
    along = (d.concentration * x).sum(-1)
    across = jnp.square(d.concentration - along[..., None] * x).sum(-1)
    return _log_partial_moment(along, power) - (across + power * _LOG_TWO_PI) / 2


DIRECTIONS: dict[type, Callable[[Any, Array], Array]] = {
    nd.VonMises: _von_mises,
    nd.SineBivariateVonMises: _sine_bivariate,
    nd.ProjectedNormal: _projected_normal,
}
