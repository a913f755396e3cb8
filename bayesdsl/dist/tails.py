"""log P(X <= x) and log P(X > x) of the plain families, for x strictly inside the support (and whole, if discrete).

The incomplete gamma and beta functions are log odds, which hold both tails to full precision. JAX's own underflow, and
lack derivatives in some parameters, so these are continued fractions (Lentz, 1976), differentiated term by term.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from jax import lax
from jax.scipy.special import erf

from bayesdsl.dist.densities import GAMMA_POISSON, log_complement, log_half_erfc, log_rising
from bayesdsl.dist.saddle_points import by_logits, log_beta_kernel, log_gamma_kernel
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.elementary import log_sigmoid, log_sigmoid_of_negative

_MOST_TURNS = 100_000  # the need is greatest at the mean, where it grows as a root of the parameters
_SWITCH = 0.75  # how far past the mean the lower tail's fraction is used; at 1 its first term vanishes
_Terms = Callable[..., tuple[Array, Array]]
"""From n and the arguments to the nth numerator and denominator of b0 + a1 / (b1 + a2 / (b2 + ...))."""
Tails = tuple[Array, Array]


@jax.jit
def _gamma_log_odds(a: Array, x: Array, log_x: Array) -> Array:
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


def _lentz(terms: _Terms, arguments: tuple[Array, ...], varied: int) -> tuple[Array, Array]:
    """The log of the fraction, and its derivative in the first `varied` arguments.

    Both must settle: at a whole-number parameter the fraction ends early, and its derivative does not.
    """
    like = arguments[0]
    eps = float(np.finfo(like.dtype).eps)
    directions = tuple(
        jnp.moveaxis(jnp.ones_like(like)[..., None] * (np.arange(varied) == k), -1, 0) for k in range(len(arguments))
    )

    def with_derivatives(function: Callable[..., Any], state: Any, derivatives: Any) -> Any:
        def along(*tangents: Any) -> Any:
            return jax.jvp(function, (state, arguments), tangents)

        return jax.vmap(along, out_axes=(None, 0))(derivatives, directions)

    def begin(_: Any, arguments: tuple[Array, ...]) -> tuple[Array, ...]:
        first = terms(jnp.zeros((), like.dtype), *arguments)[1]
        return first, first, jnp.zeros_like(first)

    def next_term(n: Array, state: tuple[Array, ...], arguments: tuple[Array, ...]) -> tuple[Array, ...]:
        (value, c, d), (above, below) = state, terms(n, *arguments)
        c, d = below + above / c, below + above * d
        c, d = jnp.where(c == 0, eps**2, c), 1 / jnp.where(d == 0, eps**2, d)
        return value * (c * d), c, d

    def turn(carry: Any) -> Any:
        n, is_open, old, old_derivatives = carry
        new, derivatives = with_derivatives(functools.partial(next_term, n), old, old_derivatives)
        change = jnp.abs(derivatives[0] - old_derivatives[0])
        turns = change > eps**0.7 * (jnp.abs(derivatives[0]) + eps**0.3 * jnp.abs(new[0]))
        return n + 1, is_open & ((jnp.abs(new[0] / old[0] - 1) > 8 * eps) | turns.any(0)), new, derivatives

    start = (jnp.ones((), like.dtype), jnp.ones(like.shape, bool), *with_derivatives(begin, (), ()))
    *_, state, derivatives = lax.while_loop(lambda carry: carry[1].any() & (carry[0] < _MOST_TURNS), turn, start)
    return jnp.log(state[0]), derivatives[0] / state[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _log_fraction(terms: _Terms, arguments: tuple[Array, ...]) -> Array:
    return _lentz(terms, arguments, 0)[0]


@_log_fraction.defjvp
def _log_fraction_jvp(terms: _Terms, primals: Any, tangents: Any) -> tuple[Array, Array]:
    value, derivatives = _lentz(terms, primals[0], len(primals[0]))
    return value, sum(derivative * tangent for derivative, tangent in zip(derivatives, tangents[0], strict=True))


def _safe_log(p: Array) -> Array:
    """With a finite gradient at 0."""
    return jnp.where(p > 0, jnp.log(jnp.where(p > 0, p, 1.0)), -jnp.inf)


def by_odds(log_odds: Array) -> Tails:
    return log_sigmoid(log_odds), log_sigmoid_of_negative(log_odds)


def _by_survival(log_above: Array) -> Tails:
    return log_complement(log_above), log_above


def by_hazard(log_hazard: Array) -> Tails:
    """From the log of the cumulative hazard, which may itself underflow or overflow."""
    above = -jnp.exp(jnp.minimum(log_hazard, 0.999 * math.log(np.finfo(log_hazard.dtype).max)))
    is_slight = log_hazard < -40
    return jnp.where(is_slight, log_hazard, log_complement(jnp.where(is_slight, -1, above))), above


def _by_power(exponent: Array, log_odds: Array) -> Tails:
    """Where the chance of lying above is (1 - p) ** exponent, and p has these log odds."""
    is_slight = log_odds < -40
    log_rate = jnp.log(-log_sigmoid_of_negative(jnp.where(is_slight, 0, log_odds)))
    return by_hazard(jnp.log(jnp.asarray(exponent, float)) + jnp.where(is_slight, log_odds, log_rate))


def by_side(is_left: Array, log_outer: Array) -> Tails:
    inner = log_complement(log_outer)
    return jnp.where(is_left, log_outer, inner), jnp.where(is_left, inner, log_outer)


def _symmetric(z: Array, log_beyond: Callable[[Array], Array]) -> Tails:
    return by_side(z < 0, log_beyond(jnp.where(z < 0, -z, z)))


def _standard(d: Any, x: Array) -> Array:
    return (x - d.loc) / d.scale


def normal_tails(z: Array) -> Tails:
    x = jnp.asarray(z, float) * math.sqrt(0.5)
    return log_half_erfc(x, -1), log_half_erfc(x, 1)


def _cauchy(z: Array) -> Tails:
    return jnp.log(jnp.arctan2(1.0, -z) / math.pi), jnp.log(jnp.arctan2(1.0, z) / math.pi)


def _soft_laplace_beyond(z: Array) -> Array:
    near = jnp.minimum(z, 20)
    return jnp.log(jnp.arctan(jnp.exp(-near)) * 2 / math.pi) - (z - near)


def _student(d: Any, x: Array) -> Tails:
    df = jnp.asarray(d.df, float)

    def beyond(z: Array) -> Array:
        is_central = z < 1e-6 * jnp.sqrt(jnp.minimum(df, 1))
        odds = beta_log_odds(df / 2, 0.5, jnp.log(df) - 2 * jnp.log(jnp.where(is_central, 1, z)))
        rate = 2 * jnp.exp(log_rising(df / 2, 0.5)) / jnp.sqrt(df * math.pi)
        return jnp.where(is_central, jnp.log1p(-rate * jnp.where(is_central, z, 0)), log_sigmoid(odds)) - math.log(2)

    return _symmetric(_standard(d, x), beyond)


def _half_normal(z: Array) -> Tails:
    is_near = z < 0.5
    near = jnp.log(erf(jnp.where(is_near, z, 0.5) / math.sqrt(2)))
    return by_side(is_near, jnp.where(is_near, near, math.log(2) + normal_tails(z)[1]))


def _asymmetric_laplace(d: Any, x: Array) -> Tails:
    z, k = _standard(d, x), d.asymmetry
    left, right = by_odds(2 * jnp.log(k))
    return by_side(z < 0, jnp.where(z < 0, z / k + left, right - z * k))


def _gompertz(d: Any, x: Array) -> Tails:
    return by_hazard(jnp.log(d.concentration) + d.rate * x + log_complement(-d.rate * x))


def _logit(p: Array) -> Array:
    return _safe_log(p) - jnp.where(p < 1, jnp.log1p(-jnp.where(p < 1, p, 0.0)), -jnp.inf)


def _gamma(d: Any, x: Array) -> Tails:
    return by_odds(_gamma_log_odds(d.concentration, d.rate * x, jnp.log(d.rate) + jnp.log(x)))


def _inverse_gamma(d: Any, x: Array) -> Tails:
    return by_odds(-_gamma_log_odds(d.concentration, d.rate / x, jnp.log(d.rate) - jnp.log(x)))


def _kumaraswamy(d: Any, x: Array) -> Tails:
    log_power = d.concentration1 * jnp.log(x)
    return _by_power(d.concentration0, log_power - log_complement(log_power))


def _beta(d: Any, x: Array) -> Tails:
    return by_odds(beta_log_odds(d.concentration1, d.concentration0, _logit(x)))


def _binomial(total: Array, logits: Array, x: Array) -> Tails:
    return by_odds(beta_log_odds(total - x, x + 1, -logits))


def _gamma_poisson(d: Any, x: Array) -> Tails:
    return by_odds(beta_log_odds(d.concentration, x + 1, jnp.log(d.rate)))


def _shares(below: Array, above: Array) -> Tails:
    return by_odds(jnp.log(below) - jnp.log(above))


def by_own_cdf(d: Any, x: Array) -> Tails:
    below = jnp.asarray(d.cdf(x), float)
    return _safe_log(below), _safe_log(1 - below)


TAILS: dict[type, Callable[[Any, Array], Tails]] = {
    nd.Normal: lambda d, x: normal_tails(_standard(d, x)),
    nd.LogNormal: lambda d, x: normal_tails(_standard(d, jnp.log(x))),
    nd.Cauchy: lambda d, x: _cauchy(_standard(d, x)),
    nd.Laplace: lambda d, x: _symmetric(_standard(d, x), lambda z: -z - math.log(2)),
    nd.SoftLaplace: lambda d, x: _symmetric(_standard(d, x), _soft_laplace_beyond),
    nd.AsymmetricLaplace: _asymmetric_laplace,
    nd.AsymmetricLaplaceQuantile: lambda d, x: _asymmetric_laplace(d._ald, x),
    nd.StudentT: _student,
    nd.Logistic: lambda d, x: by_odds(_standard(d, x)),
    nd.Gumbel: lambda d, x: by_hazard(-_standard(d, x))[::-1],
    nd.HalfNormal: lambda d, x: _half_normal(x / d.scale),
    nd.HalfCauchy: lambda d, x: _shares(jnp.arctan2(x / d.scale, 1.0), jnp.arctan2(1.0, x / d.scale)),
    nd.Levy: lambda d, x: _half_normal(_standard(d, x) ** -0.5)[::-1],
    nd.Exponential: lambda d, x: _by_survival(-d.rate * x),
    nd.Weibull: lambda d, x: by_hazard(d.concentration * (jnp.log(x) - jnp.log(d.scale))),
    nd.Gompertz: _gompertz,
    nd.Pareto: lambda d, x: _by_survival(-d.alpha * jnp.log1p((x - d.scale) / d.scale)),
    nd.Dagum: lambda d, x: _by_power(d.concentration, d.sharpness * (jnp.log(d.scale) - jnp.log(x)))[::-1],
    nd.Kumaraswamy: _kumaraswamy,
    nd.Uniform: lambda d, x: _shares(x - d.low, d.high - x),
    nd.InverseGamma: _inverse_gamma,
    **dict.fromkeys((nd.Gamma, nd.Chi2), _gamma),
    **dict.fromkeys((nd.Beta, nd.BetaProportion), _beta),
    nd.Poisson: lambda d, x: by_odds(-_gamma_log_odds(x + 1, d.rate, _safe_log(d.rate))),
    nd.BernoulliProbs: lambda d, x: (_safe_log(1 - d.probs), _safe_log(d.probs)),
    nd.BernoulliLogits: lambda d, x: by_odds(-jnp.asarray(d.logits, float)),
    nd.BinomialProbs: lambda d, x: _binomial(d.total_count, _logit(d.probs), x),
    nd.BinomialLogits: lambda d, x: _binomial(d.total_count, d.logits, x),
    nd.GeometricProbs: lambda d, x: _by_survival((x + 1) * log_sigmoid_of_negative(_logit(d.probs))),
    nd.GeometricLogits: lambda d, x: _by_power(x + 1, jnp.asarray(d.logits, float)),
    nd.DiscreteUniform: lambda d, x: _shares(x - d.low + 1, jnp.maximum(d.high - x, 1)),
    **dict.fromkeys(GAMMA_POISSON, _gamma_poisson),
    nd.NegativeBinomialProbs: lambda d, x: by_odds(beta_log_odds(d.total_count, x + 1, -_logit(d.probs))),
    nd.NegativeBinomialLogits: lambda d, x: by_odds(beta_log_odds(d.total_count, x + 1, -d.logits)),
}
"""By exact type: a subclass may mean something else."""
