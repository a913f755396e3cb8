"""Log densities of the families that NumPyro scores wrongly at the edges, or in a form that hides their sums.

Each takes a distribution with valid parameters and a value in the closure of its support. They are written as sums of
products so that the compiler can drop the terms that a step does not read and hoist the rest.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as nd
from jax import lax
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaln, log_ndtr, logsumexp

from bayesdsl.numerics.arrays import Array

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
_FAR = 1e9  # standard deviations: as good as infinite, and its square fits a float32


def barrier(holds: Array) -> Array:
    """0 where the condition holds, and -inf elsewhere."""
    return jnp.where(holds, 0.0, -jnp.inf)


def log_sigmoid(x: Array) -> Array:
    """Shares its one costly part with the same function of -x, and has the right gradient at 0."""
    return jnp.where(x < 0, x, 0) - _softplus_remainder(x)


def log_sigmoid_of_negative(x: Array) -> Array:
    return jnp.where(x < 0, 0, -x) - _softplus_remainder(x)


def _softplus_remainder(x: Array) -> Array:
    return jnp.log1p(jnp.exp(jnp.where(x < 0, x, -x)))


def _real(x: Array) -> Array:
    return jnp.asarray(x, float)


def _log_power(base: Array, exponent: Array) -> Array:
    """log(base ** exponent), with 0 ** 0 = 1 and a finite gradient there. A pole counts as impossible."""
    base = _real(base)
    return exponent * jnp.log(jnp.where(base > 0, base, 1)) + barrier((base > 0) | (exponent == 0))


def _log_power_of_complement(p: Array, exponent: Array) -> Array:
    p = _real(p)
    return exponent * jnp.log1p(-jnp.where(p < 1, p, 0)) + barrier((p < 1) | (exponent == 0))


def _log_choose(n: Array, k: Array) -> Array:
    return gammaln(_real(n) + 1) - gammaln(k + 1) - gammaln(n - k + 1)


def log_rising(start: Array, steps: Array) -> Array:
    """log Γ(start + steps) - log Γ(start), by Stirling's series where the two would cancel."""
    start = _real(start)
    end = start + steps
    series = (start - 0.5) * jnp.log1p(steps / start) + steps * (jnp.log(end) - 1) + (1 / end - 1 / start) / 12
    return jnp.where(start > 1000, series, gammaln(end) - gammaln(start))


def _normal(d: Any, x: Array) -> Array:
    scale = _real(d.scale)
    return -0.5 * lax.integer_pow(scale, -2) * jnp.square(x - d.loc) - jnp.log(scale) - _LOG_ROOT_TWO_PI


def _log_normal(d: Any, x: Array) -> Array:
    return _normal(d, jnp.log(x)) - jnp.log(x) + barrier(x > 0)


def whiten(scale_tril: Array, deviation: Array) -> Array:
    """The deviation in units of a Cholesky factor, as a product, which the compiler can see to be linear."""
    identity = jnp.broadcast_to(jnp.eye(scale_tril.shape[-1]), scale_tril.shape)
    return jnp.einsum("...ij,...j->...i", solve_triangular(scale_tril, identity, lower=True), deviation)


def _multivariate_normal(d: Any, x: Array) -> Array:
    tril, deviation = _real(d.scale_tril), x - d.loc
    size = tril.shape[-1]
    if size <= 8:
        white = whiten(tril, deviation)
    elif math.prod(tril.shape[:-2]) == 1:
        rows = deviation.reshape(-1, size)
        white = solve_triangular(tril.reshape(size, size), rows.T, lower=True).T.reshape(deviation.shape)
    else:
        return d.log_prob(x)
    half_log_det = jnp.log(jnp.diagonal(tril, axis1=-2, axis2=-1)).sum(-1)
    return -0.5 * jnp.square(white).sum(-1) - half_log_det - size * _LOG_ROOT_TWO_PI


def _gamma(d: Any, x: Array) -> Array:
    shape, rate = _real(d.concentration), _real(d.rate)
    return _log_power(x, shape - 1) - rate * x + shape * jnp.log(rate) - gammaln(shape)


def _inverse_gamma(d: Any, x: Array) -> Array:
    shape, scale = _real(d.concentration), _real(d.rate)
    return _log_power(x, -shape - 1) - scale * (1 / x) + shape * jnp.log(scale) - gammaln(shape)


def _weibull(d: Any, x: Array) -> Array:
    shape, scale = _real(d.concentration), _real(d.scale)
    hazard = jnp.where(x > 0, jnp.exp(shape * (jnp.log(jnp.where(x > 0, x, 1)) - jnp.log(scale))), 0)
    return _log_power(x, shape - 1) + jnp.log(shape) - shape * jnp.log(scale) - hazard


def _beta(d: Any, x: Array) -> Array:
    a, b = _real(d.concentration1), _real(d.concentration0)
    return _log_power(x, a - 1) + _log_power_of_complement(x, b - 1) + gammaln(a + b) - gammaln(a) - gammaln(b)


def _dirichlet(d: Any, x: Array) -> Array:
    weights = _real(d.concentration)
    return _log_power(x, weights - 1).sum(-1) + gammaln(weights.sum(-1)) - gammaln(weights).sum(-1)


def _poisson(d: Any, x: Array) -> Array:
    return _log_power(d.rate, x) - d.rate - gammaln(x + 1)


def _trials_by_probs(probs: Array, successes: Array, failures: Array) -> Array:
    return _log_power(probs, successes) + _log_power_of_complement(probs, failures)


def _trials_by_logits(logits: Array, successes: Array, failures: Array) -> Array:
    logits = _real(logits)
    negative = logits < 0
    misses = jnp.where(negative, successes, -failures)  # chosen first, so that an infinite logit meets no zero
    return jnp.where(misses == 0, 0, misses * logits) - (successes + failures) * _softplus_remainder(logits)


def _pick(table: Array, label: Array) -> Array:
    """`table[..., label]`, broadcast over the batch without copying the table."""
    size = table.shape[-1]
    first = size * jnp.arange(math.prod(table.shape[:-1])).reshape(table.shape[:-1])
    return table.reshape(-1).at[first + jnp.clip(label, 0, size - 1)].get(wrap_negative_indices=False)


def _categorical_by_probs(d: Any, x: Array) -> Array:
    probs = _real(d.probs)
    return _log_power(_pick(probs, x), 1.0) - jnp.log(probs.sum(-1))


def _categorical_by_logits(d: Any, x: Array) -> Array:
    return _pick(_real(d.logits), x) - logsumexp(_real(d.logits), axis=-1)


def label_weights(d: Any) -> Array:
    """The log probability of each label of a Categorical."""
    if type(d) is nd.CategoricalLogits:
        return _real(d.logits) - logsumexp(_real(d.logits), axis=-1, keepdims=True)
    return _log_power(d.probs, 1.0) - jnp.log(_real(d.probs).sum(-1, keepdims=True))


def _ordered_logistic(d: Any, x: Array) -> Array:
    """A difference of two sigmoids, as a product, which keeps its digits in both tails."""
    cutpoints = _real(d.cutpoints)
    has_low, has_high = x > 0, x < cutpoints.shape[-1]
    low, high = _pick(cutpoints, x - 1), _pick(cutpoints, x)
    between = jnp.log(-jnp.expm1(jnp.where(has_low & has_high, low - high, -1)))
    above, below = log_sigmoid(d.predictor - low), log_sigmoid(high - d.predictor)
    return jnp.where(has_low, above, 0) + jnp.where(has_high, below, 0) + jnp.where(has_low & has_high, between, 0)


def _multinomial_by_logits(d: Any, x: Array) -> Array:
    logits, total = _real(d.logits), _real(d.total_count)
    arrangements = gammaln(total + 1) - gammaln(x + 1).sum(-1)
    return (x * jnp.where(x > 0, logits, 0)).sum(-1) - total * logsumexp(logits, axis=-1) + arrangements


def _gamma_poisson(d: Any, x: Array) -> Array:
    shape = _real(d.concentration)
    mean = shape / d.rate
    return _log_power(mean, x) - x * jnp.log(shape + mean) - shape * jnp.log1p(mean / shape) + _log_multisets(shape, x)


def _log_multisets(kinds: Array, x: Array) -> Array:
    return log_rising(kinds, x) - gammaln(x + 1)


def _beta_binomial(d: Any, x: Array) -> Array:
    a, b, total = d.concentration1, d.concentration0, d.total_count
    return log_rising(a, x) + log_rising(b, total - x) - log_rising(a + b, total) + _log_choose(total, x)


def _multinomial_by_probs(d: Any, x: Array) -> Array:
    probs, total = _real(d.probs), _real(d.total_count)
    arrangements = gammaln(total + 1) - gammaln(x + 1).sum(-1)
    return _log_power(probs, x).sum(-1) - total * jnp.log(probs.sum(-1)) + arrangements


def _negative_binomial_by_probs(d: Any, x: Array) -> Array:
    return _trials_by_probs(d.probs, x, _real(d.total_count)) + _log_multisets(d.total_count, x)


def _standard_ends(d: Any) -> tuple[Array | None, Array | None]:
    """The ends of a truncated location-scale distribution, in its base's standard units."""
    base, ends = d.base_dist, (getattr(d, "low", None), getattr(d, "high", None))

    def standard(end: Array) -> Array:
        is_finite = jnp.isfinite(end)  # an infinite end is kept from the parameters, whose gradient it would spoil
        return jnp.where(is_finite, (jnp.where(is_finite, end, 0) - base.loc) / base.scale, jnp.sign(end) * _FAR)

    low, high = (None if end is None else standard(_real(end)) for end in ends)
    return low, high


def _log_normal_mass(low: Array | None, high: Array | None) -> Array:
    """log P(low < Z < high) for a standard normal, taken in whichever tail keeps its digits."""
    if low is None or high is None:
        return log_ndtr(high if low is None else -low)
    mirrored = low > -high
    near, far = jnp.where(mirrored, -low, high), jnp.where(mirrored, -high, low)
    return log_ndtr(near) + jnp.log(-jnp.expm1(log_ndtr(jnp.maximum(far, -_FAR)) - log_ndtr(near)))


def _truncated(d: Any, x: Array) -> Array:
    if type(d.base_dist) is not nd.Normal:
        return d.log_prob(x)
    return _normal(d.base_dist, x) - _log_normal_mass(*_standard_ends(d))


TRUNCATED = (nd.LeftTruncatedDistribution, nd.RightTruncatedDistribution, nd.TwoSidedTruncatedDistribution)

DENSITIES: dict[type, Callable[[Any, Array], Array]] = {
    nd.Normal: _normal,
    nd.LogNormal: _log_normal,
    nd.MultivariateNormal: _multivariate_normal,
    nd.Gamma: _gamma,
    nd.Chi2: _gamma,
    nd.InverseGamma: _inverse_gamma,
    nd.Weibull: _weibull,
    nd.Beta: _beta,
    nd.Dirichlet: _dirichlet,
    nd.Poisson: _poisson,
    nd.BernoulliProbs: lambda d, x: _trials_by_probs(d.probs, x, 1 - x),
    nd.BernoulliLogits: lambda d, x: _trials_by_logits(d.logits, x, 1 - x),
    nd.BinomialProbs: lambda d, x: _trials_by_probs(d.probs, x, d.total_count - x) + _log_choose(d.total_count, x),
    nd.BinomialLogits: lambda d, x: _trials_by_logits(d.logits, x, d.total_count - x) + _log_choose(d.total_count, x),
    nd.GeometricProbs: lambda d, x: _trials_by_probs(d.probs, 1.0, x),
    nd.NegativeBinomialProbs: _negative_binomial_by_probs,
    nd.GammaPoisson: _gamma_poisson,
    nd.NegativeBinomial2: _gamma_poisson,
    nd.BetaBinomial: _beta_binomial,
    nd.OrderedLogistic: _ordered_logistic,
    nd.MultinomialLogits: _multinomial_by_logits,
    nd.CategoricalProbs: _categorical_by_probs,
    nd.CategoricalLogits: _categorical_by_logits,
    nd.MultinomialProbs: _multinomial_by_probs,
    **dict.fromkeys(TRUNCATED, _truncated),
}
"""By exact type: a subclass may mean something else."""
