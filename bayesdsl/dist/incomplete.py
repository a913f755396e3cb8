"""The incomplete gamma and beta functions as log odds, which hold both tails to full precision.

JAX's own underflow, and lack derivatives in some parameters. These are continued fractions, differentiated by term.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import gammaln

from bayesdsl.dist.densities import log_rising, log_sigmoid, log_sigmoid_of_negative
from bayesdsl.numerics.arrays import Array

_MOST_TURNS = 100_000  # the need grows no faster than the root of a parameter

Terms = Callable[..., tuple[Array, Array]]
"""From n and the arguments to the nth numerator and denominator of b0 + a1 / (b1 + a2 / (b2 + ...))."""


def log_complement(log_p: Array) -> Array:
    """log(1 - p), with a finite gradient at both ends."""
    is_small, is_one = log_p < -1, log_p > -np.finfo(log_p.dtype).tiny
    of_small = jnp.log1p(-jnp.exp(jnp.where(is_small, log_p, -1)))
    of_large = jnp.log(-jnp.expm1(jnp.where(is_small | is_one, -1, log_p)))
    return jnp.where(is_small, of_small, jnp.where(is_one, -jnp.inf, of_large))


@jax.jit
def gamma_log_odds(a: Array, x: Array) -> Array:
    """The log odds that a Gamma(a, 1) variate is below x."""
    a, x = jnp.broadcast_arrays(_positive(a), jnp.clip(x, *_limits()))
    log_tail = a * jnp.log(x) - x - gammaln(a) - _log_fraction(_gamma_terms, (a, x))
    return jnp.where(x < a + 1, 1, -1) * _log_odds(log_tail)


@jax.jit
def beta_log_odds(a: Array, b: Array, logit: Array) -> Array:
    """The log odds that the logit of a Beta(a, b) variate is below `logit`."""
    a, b, logit = _positive(a), _positive(b), jnp.clip(logit, -_limits()[1], _limits()[1])
    is_low = logit < jnp.log((a + 1) / (b + 1))
    a, b, logit = jnp.where(is_low, a, b), jnp.where(is_low, b, a), jnp.where(is_low, logit, -logit)
    small, large = jnp.where(a < b, a, b), jnp.where(a < b, b, a)
    front = a * log_sigmoid(logit) + b * log_sigmoid_of_negative(logit) + log_rising(large, small) - gammaln(small)
    log_tail = front - jnp.log(a) - _log_fraction(_beta_terms, (a, b, jax.nn.sigmoid(logit)))
    return jnp.where(is_low, 1, -1) * _log_odds(log_tail)


def _limits() -> tuple[float, float]:
    kind = np.finfo(jnp.result_type(float))
    return float(kind.tiny) * 1e6, float(kind.max) ** 0.5


def _positive(parameter: Array) -> Array:
    """An invalid parameter is refused elsewhere, and must not keep the loop running."""
    return jnp.where(parameter > 0, jnp.asarray(parameter, float), 1)


def _log_odds(log_p: Array) -> Array:
    log_p = jnp.minimum(log_p, -np.finfo(log_p.dtype).eps)
    return log_p - log_complement(log_p)


def _gamma_terms(n: Array, a: Array, x: Array) -> tuple[Array, Array]:
    """Of the lower tail below a + 1, and of the upper one above (DLMF 8.9)."""
    is_low, m = x < a + 1, n // 2
    of_lower = jnp.where(n % 2 == 1, -(a + m), m) * x
    return jnp.where(is_low, of_lower, n * (a - n)), jnp.where(is_low, a + n, x - a + 2 * n + 1)


def _beta_terms(n: Array, a: Array, b: Array, x: Array) -> tuple[Array, Array]:
    """DLMF 8.17.22."""
    m = n // 2
    return jnp.where(n % 2 == 1, -(a + m) * (a + b + m), m * (b - m)) * x / ((a + (n - 1)) * (a + n)), jnp.ones_like(x)


def _lentz(terms: Terms, arguments: tuple[Array, ...], varied: int) -> tuple[Array, Array]:
    """The log of the fraction, and its slope in the first `varied` arguments.

    Both must settle: at a whole-number parameter the fraction ends early, and its slope does not.
    """
    like = arguments[0]
    eps = float(np.finfo(like.dtype).eps)
    directions = tuple(
        jnp.moveaxis(jnp.ones_like(like)[..., None] * (np.arange(varied) == k), -1, 0) for k in range(len(arguments))
    )

    def with_slopes(function: Callable[..., Any], state: Any, slopes: Any) -> Any:
        def along(*tangents: Any) -> Any:
            return jax.jvp(function, (state, arguments), tangents)

        return jax.vmap(along, out_axes=(None, 0))(slopes, directions)

    def begin(_: Any, arguments: tuple[Array, ...]) -> tuple[Array, ...]:
        first = terms(jnp.zeros((), like.dtype), *arguments)[1]
        return first, first, jnp.zeros_like(first)

    def two_terms(n: Array, state: tuple[Array, ...], arguments: tuple[Array, ...]) -> tuple[Array, ...]:
        value, c, d = state
        for k in (n, n + 1):
            above, below = terms(k, *arguments)
            c, d = below + above / c, below + above * d
            c, d = jnp.where(c == 0, eps**2, c), 1 / jnp.where(d == 0, eps**2, d)
            value = value * (c * d)
        return value, c, d

    def turn(carry: Any) -> Any:
        n, is_open, old, old_slopes = carry
        new, slopes = with_slopes(functools.partial(two_terms, n), old, old_slopes)
        turns = jnp.abs(slopes[0] - old_slopes[0]) > eps**0.7 * (jnp.abs(slopes[0]) + eps**0.3 * jnp.abs(new[0]))
        return n + 2, is_open & ((jnp.abs(new[0] / old[0] - 1) > 8 * eps) | turns.any(0)), new, slopes

    start = (jnp.ones((), like.dtype), jnp.ones(like.shape, bool), *with_slopes(begin, (), ()))
    *_, state, slopes = lax.while_loop(lambda carry: carry[1].any() & (carry[0] < 2 * _MOST_TURNS), turn, start)
    return jnp.log(state[0]), slopes[0] / state[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _log_fraction(terms: Terms, arguments: tuple[Array, ...]) -> Array:
    return _lentz(terms, arguments, 0)[0]


@_log_fraction.defjvp
def _slope_of_fraction(terms: Terms, primals: Any, tangents: Any) -> tuple[Array, Array]:
    value, slopes = _lentz(terms, primals[0], len(primals[0]))
    return value, sum(slope * tangent for slope, tangent in zip(slopes, tangents[0], strict=True))
