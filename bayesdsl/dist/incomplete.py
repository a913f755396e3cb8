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

from bayesdsl.dist.densities import log_complement
from bayesdsl.dist.saddle_points import by_logits, log_beta_kernel, log_gamma_kernel
from bayesdsl.numerics.arrays import Array

_MOST_TURNS = 100_000  # the need is greatest at the mean, where it grows as a root of the parameters
_SWITCH = 0.75  # how far past the mean the lower tail's fraction is used; at 1 its first term vanishes

Terms = Callable[..., tuple[Array, Array]]
"""From n and the arguments to the nth numerator and denominator of b0 + a1 / (b1 + a2 / (b2 + ...))."""


@jax.jit
def gamma_log_odds(a: Array, x: Array, log_x: Array) -> Array:
    """The log odds that a Gamma(a, 1) variate is below x. Its log is given too, since x may have underflowed."""
    (a, shift), x, log_x = (
        _at_least_slight(a, 0.0),
        jnp.clip(x, 0, _largest()),
        jnp.clip(log_x, -_largest(), _largest()),
    )
    a, x = jnp.broadcast_arrays(a, x)
    is_central, central = _as_normal(x - a, a)
    log_tail = log_gamma_kernel(a, x, log_x) - _log_fraction(_gamma_terms, (a, jnp.where(is_central, 0, x)))
    return jnp.where(is_central, central, jnp.where(x < a + _SWITCH, 1, -1) * _log_odds(log_tail)) - shift


@jax.jit
def beta_log_odds(a: Array, b: Array, logit: Array) -> Array:
    """The log odds that the logit of a Beta(a, b) variate is below `logit`."""
    (a, shift_of_a), (b, shift_of_b) = (_at_least_slight(each, logit) for each in (a, b))
    logit = jnp.clip(logit, -_largest(), _largest())
    is_low = logit < jnp.log(a + _SWITCH) - jnp.log(b + _SWITCH)
    a, b, logit = jnp.where(is_low, a, b), jnp.where(is_low, b, a), jnp.where(is_low, logit, -logit)
    logs = by_logits(logit)
    x, rest = map(jnp.exp, logs)
    gap = b * x - a * rest
    is_central, central = _as_normal(gap, a * rest)
    arguments = (a, b, jnp.where(is_central, 0, x), jnp.where(is_central, -a, gap))
    log_tail = log_beta_kernel(a, b, logs, gap) - _log_fraction(_beta_terms, arguments)
    return jnp.where(is_low, 1, -1) * jnp.where(is_central, central, _log_odds(log_tail)) - shift_of_a + shift_of_b


def _largest() -> float:
    return float(np.finfo(jnp.result_type(float)).max) / 1e3


def _at_least_slight(parameter: Array, logit: Array) -> tuple[Array, Array]:
    """Near zero the odds are in proportion to a parameter, so it is raised to where 1 less a tail still has digits.

    Gives the raised one, and the log of the ratio. An invalid one is refused elsewhere, and must not keep the loop
    running.
    """
    valid = jnp.where(parameter > 0, jnp.asarray(parameter, float), 1)
    slight = float(np.finfo(valid.dtype).eps) ** 0.5 / lax.stop_gradient(jnp.clip(jnp.abs(logit) / 200, 1, 1e30))
    return jnp.maximum(valid, slight), jnp.log(jnp.minimum(valid, slight) / slight)


def _as_normal(gap: Array, variance: Array) -> tuple[Array, Array]:
    """Where the fraction would be too slow and the distribution is as good as normal; and the log odds there."""
    is_central = (variance > 1e12) & (jnp.abs(gap) < jnp.sqrt(jnp.maximum(variance, 1)))
    z = jnp.where(is_central, gap, 0) * lax.rsqrt(2 * jnp.maximum(variance, 1))
    return is_central, 2 * jnp.arctanh(lax.erf(z))


def _log_odds(log_p: Array) -> Array:
    log_p = jnp.minimum(log_p, -np.finfo(log_p.dtype).eps)
    return log_p - log_complement(log_p)


def _gamma_terms(n: Array, a: Array, x: Array) -> tuple[Array, Array]:
    """Of the lower tail, as the limit of the beta function's; or of the upper one (DLMF 8.9.2)."""
    is_low = x < a + _SWITCH
    low = jnp.where(is_low, x, 0)
    numerator, denominator = _contracted(n, a, low, low, a - low + 1 + 2 * n)
    return jnp.where(is_low, numerator, n * (a - n)), jnp.where(is_low, denominator, x - a + 2 * n + 1)


def _beta_terms(n: Array, a: Array, b: Array, x: Array, gap: Array) -> tuple[Array, Array]:
    return _contracted(n, a, (a + b + (n - 1)) * x, (b - n) * x, 1 - gap + n * (2 - x))


def _contracted(n: Array, a: Array, rising: Array, falling: Array, distance: Array) -> tuple[Array, Array]:
    """The even part of DLMF 8.17.22, in which x near 1 loses no digits (DiDonato and Morris, 1992)."""
    width = a + jnp.maximum(2 * n - 1, 1)
    numerator = (a + (n - 1)) / width * (rising / width) * n * falling
    return numerator, n + n * (falling / width) + (a + n) / (a + (2 * n + 1)) * distance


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

    def next_term(n: Array, state: tuple[Array, ...], arguments: tuple[Array, ...]) -> tuple[Array, ...]:
        (value, c, d), (above, below) = state, terms(n, *arguments)
        c, d = below + above / c, below + above * d
        c, d = jnp.where(c == 0, eps**2, c), 1 / jnp.where(d == 0, eps**2, d)
        return value * (c * d), c, d

    def turn(carry: Any) -> Any:
        n, is_open, old, old_slopes = carry
        new, slopes = with_slopes(functools.partial(next_term, n), old, old_slopes)
        turns = jnp.abs(slopes[0] - old_slopes[0]) > eps**0.7 * (jnp.abs(slopes[0]) + eps**0.3 * jnp.abs(new[0]))
        return n + 1, is_open & ((jnp.abs(new[0] / old[0] - 1) > 8 * eps) | turns.any(0)), new, slopes

    start = (jnp.ones((), like.dtype), jnp.ones(like.shape, bool), *with_slopes(begin, (), ()))
    *_, state, slopes = lax.while_loop(lambda carry: carry[1].any() & (carry[0] < _MOST_TURNS), turn, start)
    return jnp.log(state[0]), slopes[0] / state[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _log_fraction(terms: Terms, arguments: tuple[Array, ...]) -> Array:
    return _lentz(terms, arguments, 0)[0]


@_log_fraction.defjvp
def _slope_of_fraction(terms: Terms, primals: Any, tangents: Any) -> tuple[Array, Array]:
    value, slopes = _lentz(terms, primals[0], len(primals[0]))
    return value, sum(slope * tangent for slope, tangent in zip(slopes, tangents[0], strict=True))
