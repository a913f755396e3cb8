"""The Fisher information and the Kullback-Leibler divergence of the negative binomial, with no sum over the counts.

The log gamma function and its derivatives are Laplace transforms (Malmstén's formula). So their means over the counts
are integrals of the probability generating function, which one short rule resolves whatever the mean count is.
"""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from jax import lax

from bayesdsl.numerics.arrays import Array

NEGATIVE_BINOMIALS = (nd.GammaPoisson, nd.NegativeBinomial2, nd.NegativeBinomialProbs, nd.NegativeBinomialLogits)
_STEPS, _FIRST, _LONGEST = np.linspace(0, 1, 40), -3.2, 40
_NEARLY_POISSON = 1e-6


def shape_information(shape: Array, rate: Array) -> Array:
    """Of a gamma-Poisson's shape, at a fixed mean."""
    shape, rate = jnp.broadcast_arrays(shape, rate)
    mean = shape / rate
    t, weights = _rule(shape, shape + mean + 1 / rate)
    gap = t * _partial_sums(shape, rate, t) + jnp.expm1(-mean[..., None] * t)
    integral = (weights * t * jnp.exp(-shape[..., None] * t) * gap).sum(axis=-1)
    limit = 1 / (2 * shape * (shape + 1) * (1 + rate) ** 2)  # for where the terms of the gap cancel
    return jnp.where(shape * (1 + rate) * _NEARLY_POISSON > 1, limit, integral)


def divergence(shape: Array, rate: Array, other_shape: Array, other_rate: Array) -> Array:
    """From one gamma-Poisson to another."""
    a, r, b, s = jnp.broadcast_arrays(*(jnp.asarray(each, float) for each in (shape, rate, other_shape, other_rate)))
    t, weights = _rule(jnp.minimum(a, b), a + b + (a + 1) / r)
    gap = jnp.exp(-b[..., None] * t) - jnp.exp(-a[..., None] * t)
    of_gammas = (weights * gap * _partial_sums(a, r, t)).sum(axis=-1)
    return of_gammas + b * jnp.log1p(1 / s) - a * jnp.log1p(1 / r) + a / r * (jnp.log1p(s) - jnp.log1p(r))


def _partial_sums(shape: Array, rate: Array, t: Array) -> Array:
    """The mean of the sum of exp(-j t) over the j below the count."""
    fall = -jnp.expm1(-t)
    return -jnp.expm1(-shape[..., None] * jnp.log1p(fall / rate[..., None])) / fall


def _rule(slowest: Array, fastest: Array) -> tuple[Array, Array]:
    """Nodes t on a last axis, and weights for d log t, for exponentials with rates between these."""
    unit, slowest = (lax.stop_gradient(each)[..., None] for each in (1 / (1 + fastest), slowest))
    length = jnp.log(_LONGEST / slowest / unit) - _FIRST
    u = _FIRST + length * _STEPS
    squeeze = jnp.exp(-u)
    return unit * jnp.exp(u - squeeze), length * _STEPS[1] * (1 + squeeze)
