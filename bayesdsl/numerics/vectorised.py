"""Exponentials, logs and the Normal tail of doubles, from operations that a CPU runs on several elements at once.

XLA takes its logs and error functions one element at a time. These are right to a few units in the last place, and each
ends in a division where it can, since XLA stores the result of one and would copy a polynomial into all that read it.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.polynomial import chebyshev
from scipy import special

from bayesdsl.numerics import lockstep
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.elementary import polynomial, sum_of_logs

_MANTISSA, _BIAS = 52, 1023
_LOG_TWO_HEAD = 0.693145751953125  # so few digits that its multiples are exact
_LOG_TWO_REST = 1.42860682030941723212e-6
_PADE = tuple(math.comb(6, k) / math.perm(12, k) for k in range(7))
_LOG_BELOW = tuple(float(math.comb(8, k) ** 2) for k in range(9))
_HARMONIC = tuple(math.fsum(1 / j for j in range(1, k + 1)) for k in range(9))
_LOG_ABOVE = tuple(
    math.fsum(2 * _LOG_BELOW[j] * (_HARMONIC[8 - j] - _HARMONIC[j]) for j in range(k + 1)) for k in range(8)
)
_FEWEST_WORTH_IT = 256
_MIDDLE, _DEGREE = 3.75, 22


def _exp_as_ratio(x: Array) -> tuple[Array, Array]:
    """A power of two times a Padé approximant. It overflows from 709.4, a little early."""
    x = jnp.where(x < -710, -710, jnp.where(x > 710, 710, x))
    twos = jnp.floor(jnp.maximum(x * (1 / math.log(2)) + 0.5, -_BIAS))
    rest = x - twos * _LOG_TWO_HEAD - twos * _LOG_TWO_REST
    even, odd = polynomial(rest * rest, _PADE[::2]), rest * polynomial(rest * rest, _PADE[1::2])
    bits = lax.bitcast_convert_type(twos + (2.0**_MANTISSA + _BIAS), np.int64) << _MANTISSA
    return (even + odd) * lax.bitcast_convert_type(bits, np.float64), even - odd


@jax.custom_jvp
def exp(x: Array) -> Array:
    return lax.div(*_exp_as_ratio(x))


@jax.custom_jvp
def logistic(x: Array) -> Array:
    above, below = _exp_as_ratio(-x)
    return below / (above + below)


exp.defjvps(lambda tangent, result, _: tangent * result)
logistic.defjvps(lambda tangent, result, _: tangent * (result * (1 - result)))


def _bits(x: float) -> int:
    return int(np.float64(x).view(np.int64))


def _log(x: Array, less_one: Array | None = None) -> Array:
    """By a Padé approximant, for a mantissa from 0.707 to 1.414. Near 1, `less_one` has more digits than x."""
    bits = lax.bitcast_convert_type(x, np.int64) + (_bits(1) - _bits(0.5**0.5))
    mantissa = lax.bitcast_convert_type((bits & (2**_MANTISSA - 1)) + _bits(0.5**0.5), np.float64)
    exponent = lax.shift_right_logical(bits, np.int64(_MANTISSA)) | _bits(2.0**_MANTISSA)
    twos = lax.bitcast_convert_type(exponent, np.float64) - (2.0**_MANTISSA + _BIAS)
    excess = mantissa - 1 if less_one is None else jnp.where(twos == 0, less_one, mantissa - 1)
    below = polynomial(mantissa, _LOG_BELOW)
    above = twos * math.log(2) * below + excess * polynomial(mantissa, _LOG_ABOVE)
    return jnp.where(x > 0, jnp.where(x < jnp.inf, above, x), jnp.where(x == 0, -jnp.inf, jnp.nan)) / below


@jax.custom_jvp
def log(x: Array) -> Array:
    return _log(x)


@jax.custom_jvp
def log1p(x: Array) -> Array:
    return _log(1 + x, x)


log.defjvps(lambda tangent, _, x: tangent / x)
log1p.defjvps(lambda tangent, _, x: tangent / (1 + x))


def quickest_log(x: Array) -> Array:
    """For a short array that is XLA's own, which is less to compile."""
    return log(x) if x.size >= _FEWEST_WORTH_IT else jnp.log(x)


def stored(x: Array) -> Array:
    """A long array, kept out of the loops that read it. One that writes over its own input may not vectorise."""
    return lax.optimization_barrier(x) if x.size >= _FEWEST_WORTH_IT and not lockstep.is_on() else x


@functools.cache
def _series_of_erfcx() -> tuple[float, ...]:
    """Of (z + m) erfcx(z) / 2 in (z - m) / (z + m), which is smooth from 0 to infinity (Shepherd and Laframboise)."""
    series = chebyshev.chebinterpolate(
        lambda t: special.erfcx(_MIDDLE * (1 + t) / (1 - t)) * _MIDDLE / (1 - t), _DEGREE
    )
    return tuple(chebyshev.cheb2poly(series).tolist())


def _hazard(x: Array) -> Array:
    """exp(-x²) over erfc(x) / 2."""
    inverse, series = 1 / (jnp.where(x < 0, -x, x) + _MIDDLE), _series_of_erfcx()
    t = 1 - 2 * _MIDDLE * inverse
    quarters = [polynomial((t * t) * (t * t), series[k::4]) for k in range(4)]  # four short chains run side by side
    scaled = inverse * polynomial(t, quarters)
    bell, unit = _exp_as_ratio(-x * x) if x.dtype == np.float64 else (jnp.exp(-x * x), 1)
    return jnp.where(x < 0, bell, 1) / jnp.where(x < 0, unit - bell * scaled, jnp.maximum(scaled, 1e-30))


@jax.custom_jvp
def log_half_erfc(x: Array) -> Array:
    """From its own slope, so that the two share their work. Near 0 it errs by about 1e-14."""
    found = -(log if x.dtype == np.float64 else jnp.log)(_hazard(x)) - x * x
    return jnp.where((found > 0) | (x < -math.sqrt(-math.log(np.finfo(x.dtype).eps))), 0, found)


@jax.custom_jvp
def sum_of_log_half_erfc(x: Array) -> Array:
    """Of doubles. It errs by about 1e-16 of the sum of the squares."""
    edge = -math.sqrt(-math.log(np.finfo(float).eps))
    return -sum_of_logs(jnp.maximum(_hazard(x), math.exp(-(edge**2)))) - jnp.square(jnp.maximum(x, edge)).sum()


sum_of_log_half_erfc.defjvps(lambda tangent, _, x: (tangent * (_hazard(x) * (-1 / math.sqrt(math.pi)))).sum())
log_half_erfc.defjvps(lambda tangent, _, x: tangent * (_hazard(x) * (-1 / math.sqrt(math.pi))))
