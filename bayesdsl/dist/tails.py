"""log P(X <= x) and log P(X > x) of the plain families, for x strictly inside the support (and whole, if discrete)."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from jax.scipy.special import erf

from bayesdsl.dist.densities import (
    GAMMA_POISSON,
    log_complement,
    log_half_erfc,
    log_rising,
    log_sigmoid,
    log_sigmoid_of_negative,
)
from bayesdsl.dist.incomplete import beta_log_odds, gamma_log_odds
from bayesdsl.numerics.arrays import Array

Tails = tuple[Array, Array]


def safe_log(p: Array) -> Array:
    """With a finite gradient at 0."""
    return jnp.where(p > 0, jnp.log(jnp.where(p > 0, p, 1.0)), -jnp.inf)


def _by_odds(log_odds: Array) -> Tails:
    return log_sigmoid(log_odds), log_sigmoid_of_negative(log_odds)


def _by_survival(log_above: Array) -> Tails:
    return log_complement(log_above), log_above


def _by_hazard(log_hazard: Array) -> Tails:
    """From the log of the cumulative hazard, which may itself underflow or overflow."""
    above = -jnp.exp(jnp.minimum(log_hazard, 0.999 * math.log(np.finfo(log_hazard.dtype).max)))
    is_slight = log_hazard < -40
    return jnp.where(is_slight, log_hazard, log_complement(jnp.where(is_slight, -1, above))), above


def _by_power(exponent: Array, log_odds: Array) -> Tails:
    """Where the chance of lying above is (1 - p) ** exponent, and p has these log odds."""
    is_slight = log_odds < -40
    log_rate = jnp.log(-log_sigmoid_of_negative(jnp.where(is_slight, 0, log_odds)))
    return _by_hazard(jnp.log(jnp.asarray(exponent, float)) + jnp.where(is_slight, log_odds, log_rate))


def _by_side(is_left: Array, log_outer: Array) -> Tails:
    inner = log_complement(log_outer)
    return jnp.where(is_left, log_outer, inner), jnp.where(is_left, inner, log_outer)


def _symmetric(z: Array, log_beyond: Callable[[Array], Array]) -> Tails:
    return _by_side(z < 0, log_beyond(jnp.where(z < 0, -z, z)))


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
        slope = 2 * jnp.exp(log_rising(df / 2, 0.5)) / jnp.sqrt(df * math.pi)
        return jnp.where(is_central, jnp.log1p(-slope * jnp.where(is_central, z, 0)), log_sigmoid(odds)) - math.log(2)

    return _symmetric(_standard(d, x), beyond)


def _half_normal(z: Array) -> Tails:
    is_near = z < 0.5
    near = jnp.log(erf(jnp.where(is_near, z, 0.5) / math.sqrt(2)))
    return _by_side(is_near, jnp.where(is_near, near, math.log(2) + normal_tails(z)[1]))


def _asymmetric_laplace(d: Any, x: Array) -> Tails:
    z, k = _standard(d, x), d.asymmetry
    left, right = _by_odds(2 * jnp.log(k))
    return _by_side(z < 0, jnp.where(z < 0, z / k + left, right - z * k))


def _gompertz(d: Any, x: Array) -> Tails:
    return _by_hazard(jnp.log(d.concentration) + d.rate * x + log_complement(-d.rate * x))


def _logit(p: Array) -> Array:
    return safe_log(p) - jnp.where(p < 1, jnp.log1p(-jnp.where(p < 1, p, 0.0)), -jnp.inf)


def _gamma(d: Any, x: Array) -> Tails:
    return _by_odds(gamma_log_odds(d.concentration, d.rate * x, jnp.log(d.rate) + jnp.log(x)))


def _inverse_gamma(d: Any, x: Array) -> Tails:
    return _by_odds(-gamma_log_odds(d.concentration, d.rate / x, jnp.log(d.rate) - jnp.log(x)))


def _kumaraswamy(d: Any, x: Array) -> Tails:
    log_power = d.concentration1 * jnp.log(x)
    return _by_power(d.concentration0, log_power - log_complement(log_power))


def _beta(d: Any, x: Array) -> Tails:
    return _by_odds(beta_log_odds(d.concentration1, d.concentration0, _logit(x)))


def _binomial(total: Array, logits: Array, x: Array) -> Tails:
    return _by_odds(beta_log_odds(total - x, x + 1, -logits))


def _gamma_poisson(d: Any, x: Array) -> Tails:
    return _by_odds(beta_log_odds(d.concentration, x + 1, jnp.log(d.rate)))


def _shares(below: Array, above: Array) -> Tails:
    return _by_odds(jnp.log(below) - jnp.log(above))


def by_own_cdf(d: Any, x: Array) -> Tails:
    below = jnp.asarray(d.cdf(x), float)
    return safe_log(below), safe_log(1 - below)


TAILS: dict[type, Callable[[Any, Array], Tails]] = {
    nd.Normal: lambda d, x: normal_tails(_standard(d, x)),
    nd.LogNormal: lambda d, x: normal_tails(_standard(d, jnp.log(x))),
    nd.Cauchy: lambda d, x: _cauchy(_standard(d, x)),
    nd.Laplace: lambda d, x: _symmetric(_standard(d, x), lambda z: -z - math.log(2)),
    nd.SoftLaplace: lambda d, x: _symmetric(_standard(d, x), _soft_laplace_beyond),
    nd.AsymmetricLaplace: _asymmetric_laplace,
    nd.AsymmetricLaplaceQuantile: lambda d, x: _asymmetric_laplace(d._ald, x),
    nd.StudentT: _student,
    nd.Logistic: lambda d, x: _by_odds(_standard(d, x)),
    nd.Gumbel: lambda d, x: _by_hazard(-_standard(d, x))[::-1],
    nd.HalfNormal: lambda d, x: _half_normal(x / d.scale),
    nd.HalfCauchy: lambda d, x: _shares(jnp.arctan2(x / d.scale, 1.0), jnp.arctan2(1.0, x / d.scale)),
    nd.Levy: lambda d, x: _half_normal(_standard(d, x) ** -0.5)[::-1],
    nd.Exponential: lambda d, x: _by_survival(-d.rate * x),
    nd.Weibull: lambda d, x: _by_hazard(d.concentration * (jnp.log(x) - jnp.log(d.scale))),
    nd.Gompertz: _gompertz,
    nd.Pareto: lambda d, x: _by_survival(-d.alpha * jnp.log1p((x - d.scale) / d.scale)),
    nd.Dagum: lambda d, x: _by_power(d.concentration, d.sharpness * (jnp.log(d.scale) - jnp.log(x)))[::-1],
    nd.Kumaraswamy: _kumaraswamy,
    nd.Uniform: lambda d, x: _shares(x - d.low, d.high - x),
    nd.InverseGamma: _inverse_gamma,
    **dict.fromkeys((nd.Gamma, nd.Chi2), _gamma),
    **dict.fromkeys((nd.Beta, nd.BetaProportion), _beta),
    nd.Poisson: lambda d, x: _by_odds(-gamma_log_odds(x + 1, d.rate, safe_log(d.rate))),
    nd.BernoulliProbs: lambda d, x: (safe_log(1 - d.probs), safe_log(d.probs)),
    nd.BernoulliLogits: lambda d, x: _by_odds(-jnp.asarray(d.logits, float)),
    nd.BinomialProbs: lambda d, x: _binomial(d.total_count, _logit(d.probs), x),
    nd.BinomialLogits: lambda d, x: _binomial(d.total_count, d.logits, x),
    nd.GeometricProbs: lambda d, x: _by_survival((x + 1) * log_sigmoid_of_negative(_logit(d.probs))),
    nd.GeometricLogits: lambda d, x: _by_power(x + 1, jnp.asarray(d.logits, float)),
    nd.DiscreteUniform: lambda d, x: _shares(x - d.low + 1, jnp.maximum(d.high - x, 1)),
    **dict.fromkeys(GAMMA_POISSON, _gamma_poisson),
    nd.NegativeBinomialProbs: lambda d, x: _by_odds(beta_log_odds(d.total_count, x + 1, -_logit(d.probs))),
    nd.NegativeBinomialLogits: lambda d, x: _by_odds(beta_log_odds(d.total_count, x + 1, -d.logits)),
}
"""By exact type: a subclass may mean something else."""
