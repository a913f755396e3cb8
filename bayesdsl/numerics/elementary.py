"""Elementary functions in forms that XLA vectorises and fuses."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import logsumexp

from bayesdsl.numerics.arrays import Array

STIRLING_FROM = 8
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(11))
_FACTORS_A_LOG = 8


def polynomial(x: Array, coefficients: Sequence[Array]) -> Array:
    return functools.reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))


def stirling_remainder(x: Array) -> Array:
    """What log Γ(x) has beyond Stirling's formula, for x of at least `STIRLING_FROM`."""
    inverse = 1 / x
    return polynomial(inverse * inverse, _STIRLING) * inverse


def log_gamma_above_zero(x: Array) -> Array:
    """log Γ(x) to about 1e-14, by Stirling's series at x + 8 or beyond."""
    is_small = x < STIRLING_FROM
    small = jnp.where(is_small, x, 1)
    base = small * (small + 7)
    rising = jnp.where(is_small, base * (base + 6) * (base + 10) * (base + 12), 1)  # x (x + 1) ... (x + 7)
    z = jnp.where(is_small, x + STIRLING_FROM, x)
    return (z - 0.5) * jnp.log(z) - z + math.log(2 * math.pi) / 2 + stirling_remainder(z) - jnp.log(rising)


def cos_pi(u: Array) -> Array:
    """cos(π u) for u from 0 to 1, by the series of the sine."""
    x = math.pi * (0.5 - u)
    return x * polynomial(x * x, _SINE)


def sum_of_logs(x: Array) -> Array:
    """With one log for several elements, which must lie from 1e-38 to 1e38."""
    flat = jnp.ravel(x)
    length = flat.size // _FACTORS_A_LOG
    product = math.prod((flat[k * length : (k + 1) * length] for k in range(1, _FACTORS_A_LOG)), start=flat[:length])
    return jnp.log(product).sum() + jnp.log(flat[_FACTORS_A_LOG * length :]).sum()


@jax.custom_jvp
def sum_of_log1p(x: Array) -> Array:
    """`log1p(x).sum()` for x from -0.5 to 1."""
    return sum_of_logs(1 + x)


@sum_of_log1p.defjvp
def _derivative_of_sum(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return sum_of_log1p(*primals), (tangents[0] * (1 / (1 + primals[0]))).sum()


def log_sigmoid(x: Array) -> Array:
    """Shares its one costly part with the same function of -x, and has the right gradient at 0."""
    return jnp.where(x < 0, x, 0) - softplus_remainder(x)


def log_sigmoid_of_negative(x: Array) -> Array:
    return jnp.where(x < 0, 0, -x) - softplus_remainder(x)


def softplus_remainder(x: Array) -> Array:
    return jnp.log1p(jnp.exp(jnp.where(x < 0, x, -x)))


def finite_or_impossible(log_density: Array) -> Array:
    """NaN and +inf become -inf: a sampler would accept either and never leave."""
    return jnp.where(log_density < jnp.inf, log_density, -jnp.inf)


@jax.custom_jvp
def as_target(log_density: Array) -> Array:
    """`finite_or_impossible` of a whole density. Its gradient passes as it is, and so need not wait for the value."""
    return finite_or_impossible(log_density)


as_target.defjvps(lambda tangent, *_: tangent)


def log_sum(terms: Array) -> Array:
    """Over the last axis, with a finite gradient where every term is -inf."""
    is_empty = (terms == -jnp.inf).all(-1)
    return logsumexp(jnp.where(is_empty[..., None], 0, terms), axis=-1) + barrier(~is_empty)


def log_sum_of_finite(terms: Array) -> Array:
    """Over the first axis. It is far less to compile than `log_sum`, which suits the body of a loop."""
    highest = lax.stop_gradient(terms).max(axis=0)
    return highest + jnp.log(jnp.exp(terms - highest).sum(axis=0))


def barrier(holds: Array) -> Array:
    """0 where the condition holds, and -inf elsewhere."""
    return jnp.where(holds, 0.0, -jnp.inf)
