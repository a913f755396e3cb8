"""Log densities of the families that NumPyro scores wrongly at the edges, or in a form that hides their sums.

Each takes a distribution with valid parameters and a value in the closure of its support. They are written as sums of
products so that the compiler can drop the terms that a step does not read and hoist the rest. Those of angles and
directions are right at any concentration.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from jax import lax
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaln, i0e, logsumexp, ndtr

from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.elementary import barrier, log_sigmoid, log_sigmoid_of_negative, softplus_remainder

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
GAMMA_POISSON = (
    nd.GammaPoisson,
    nd.NegativeBinomial2,
    *(each for each in nd.NegativeBinomial2.__subclasses__() if each.__module__.startswith("numpyro")),  # a hurdle's
)
_LOG_TWO_PI = math.log(2 * math.pi)
_ANGLE_NODES = 1024
_SHORT_VECTOR = 8
LONGEST_POOLED_VECTOR = 32


def families(*names: str) -> tuple[Any, ...]:
    """Those of these that this version of NumPyro has."""
    return tuple(getattr(nd, name) for name in names if hasattr(nd, name))


def at_most_zero(x: Array) -> Array:
    """For a difference that cannot be positive. It also keeps the compiler from summing the two sides apart."""
    return jnp.where(x > 0, 0, x)


def log_half_erfc(x: Array, sign: int) -> Array:
    """log(erfc(sign * x) / 2). Both signs share their one costly part."""
    distance = jnp.where(x < 0, -x, x)
    edge = 25.0 if x.dtype == np.float64 else 9.0  # erfc underflows soon after
    tail, far = 0.5 * lax.erfc(jnp.where(distance < edge, distance, edge)), jnp.where(distance < edge, edge, distance)
    step = 0.5 / (far * far)
    series = (1 - step * (1 - 3 * step * (1 - 5 * step * (1 - 7 * step)))) / (2 * math.sqrt(math.pi) * far)
    is_small = x >= 0 if sign > 0 else x < 0
    decay = jnp.where(is_small & (distance >= edge), far * far, 0)
    return jnp.log(jnp.where(is_small, jnp.where(distance < edge, tail, series), 1 - tail)) - decay


def real(x: Array) -> Array:
    return jnp.asarray(x, float)


def side_by_side(*terms: Array) -> Array:
    return jnp.stack(jnp.broadcast_arrays(*terms), axis=-1)


def log_complement(log_p: Array) -> Array:
    """log(1 - p), with a finite gradient at both ends."""
    is_small, is_one = log_p < -1, log_p > -np.finfo(log_p.dtype).tiny
    of_small = jnp.log1p(-jnp.exp(jnp.where(is_small, log_p, -1)))
    of_large = jnp.log(-jnp.expm1(jnp.where(is_small | is_one, -1, log_p)))
    return jnp.where(is_small, of_small, jnp.where(is_one, -jnp.inf, of_large))


def _log_power(base: Array, exponent: Array) -> Array:
    """log(base ** exponent), with 0 ** 0 = 1 and a finite gradient there. A pole counts as impossible."""
    base = real(base)
    return exponent * jnp.log(jnp.where(base > 0, base, 1)) + barrier((base > 0) | (exponent == 0))


def _log_power_of_complement(p: Array, exponent: Array) -> Array:
    p = real(p)
    return exponent * jnp.log1p(-jnp.where(p < 1, p, 0)) + barrier((p < 1) | (exponent == 0))


def _log_choose(n: Array, k: Array) -> Array:
    return gammaln(real(n) + 1) - gammaln(k + 1) - gammaln(n - k + 1)


def log_rising(start: Array, steps: Array) -> Array:
    """log Γ(start + steps) - log Γ(start), by Stirling's series where the two would cancel."""
    start = real(start)
    large = jnp.where(start > 1000, start, 1000)  # a small one would spoil the gradient
    end = large + steps
    series = (large - 0.5) * jnp.log1p(steps / large) + steps * (jnp.log(end) - 1) + (1 / end - 1 / large) / 12
    return jnp.where(start > 1000, series, gammaln(start + steps) - gammaln(start))


def _normal(d: Any, x: Array) -> Array:
    scale = real(d.scale)
    return -0.5 * lax.integer_pow(scale, -2) * jnp.square(x - d.loc) - jnp.log(scale) - _LOG_ROOT_TWO_PI


def _log_normal(d: Any, x: Array) -> Array:
    return _normal(d, jnp.log(x)) - jnp.log(x) + barrier(x > 0)


def inverse_of_tril(tril: Array) -> Array:
    return solve_triangular(tril, jnp.broadcast_to(jnp.eye(tril.shape[-1]), tril.shape), lower=True)


def whiten(scale_tril: Array, deviation: Array) -> Array:
    """The deviation in units of a Cholesky factor, as a product, which the compiler can see to be linear."""
    return jnp.einsum("...ij,...j->...i", inverse_of_tril(scale_tril), deviation)


def _squared_distance(tril: Array, x: Array, loc: Array) -> Array:
    """Mahalanobis's. The compiler knows the first form, which it sums by the moments of the rows."""
    size, shape = tril.shape[-1], jnp.broadcast_shapes(x.shape, jnp.shape(loc))
    if size <= _SHORT_VECTOR or size <= min(math.prod(shape[:-1]), LONGEST_POOLED_VECTOR):
        white = (inverse_of_tril(tril) * (x[..., None, :] - jnp.asarray(loc)[..., None, :])).sum(-1)
    elif math.prod(tril.shape[:-2]) == 1:
        white = solve_triangular(tril.reshape(size, size), (x - loc).reshape(-1, size).T, lower=True).T.reshape(shape)
    else:
        white = jnp.vectorize(functools.partial(solve_triangular, lower=True), signature="(k,k),(k)->(k)")(
            tril, x - loc
        )
    return jnp.square(white).sum(-1)


def _multivariate_normal(d: Any, x: Array) -> Array:
    tril = real(d.scale_tril)
    half_log_det = jnp.log(jnp.diagonal(tril, axis1=-2, axis2=-1)).sum(-1)
    return -0.5 * _squared_distance(tril, x, d.loc) - half_log_det - tril.shape[-1] * _LOG_ROOT_TWO_PI


def _low_rank_normal(d: Any, x: Array) -> Array:
    """As least squares for the factors. Woodbury's identity cancels where the factors explain all of a variance."""
    loadings, deviation, rank = real(d.cov_factor), x - d.loc, d.cov_factor.shape[-1]
    least = float(np.finfo(loadings.dtype).eps) ** 0.7 * jnp.square(loadings).sum(-1)  # a smaller one changes nothing
    weights = lax.rsqrt(jnp.maximum(d.cov_diag, least))
    design = loadings * weights[..., None]
    q, r = jnp.linalg.qr(
        jnp.concatenate([design, jnp.broadcast_to(jnp.eye(rank), (*design.shape[:-2], rank, rank))], -2)
    )
    white = deviation * weights
    fitted = jnp.einsum("...ik,...k->...i", q, jnp.einsum("...ik,...i->...k", q[..., :-rank, :], white))
    squares = jnp.square(white - fitted[..., :-rank]).sum(-1) + jnp.square(fitted[..., -rank:]).sum(-1)
    half_log_det = jnp.log(jnp.abs(jnp.diagonal(r, axis1=-2, axis2=-1))).sum(-1) - jnp.log(weights).sum(-1)
    return -0.5 * squares - half_log_det - x.shape[-1] * _LOG_ROOT_TWO_PI


def _standard_student(df: Array, squares: Array, size: int) -> Array:
    df = real(df)
    return (
        -0.5 * (df + size) * jnp.log1p(squares / df) + log_rising(df / 2, size / 2) - size / 2 * jnp.log(math.pi * df)
    )


def _student(d: Any, x: Array) -> Array:
    return _standard_student(d.df, jnp.square((x - d.loc) / d.scale), 1) - jnp.log(real(d.scale))


def _multivariate_student(d: Any, x: Array) -> Array:
    tril = real(d.scale_tril)
    half_log_det = jnp.log(jnp.diagonal(tril, axis1=-2, axis2=-1)).sum(-1)
    return _standard_student(d.df, _squared_distance(tril, x, d.loc), tril.shape[-1]) - half_log_det


def _lkj(concentration: Array, tril: Array, jacobian_powers: Array) -> Array:
    """Each row's share of the determinant comes from the row's smaller part, which has the digits."""
    concentration, halves = real(concentration)[..., None], np.arange(1, tril.shape[-1]) / 2
    explained = jnp.square(jnp.tril(tril, -1)).sum(-1)[..., 1:]
    diagonal = jnp.diagonal(tril, axis1=-2, axis2=-1)[..., 1:]
    logs = jnp.where(explained < 0.5, jnp.log1p(-jnp.minimum(explained, 0.75)), 2 * jnp.log(diagonal))
    normaliser = log_rising(concentration + (halves[::-1] - 0.5), halves) - halves * math.log(math.pi)
    return ((concentration - 1 + jacobian_powers) * logs + normaliser).sum(-1)


def _gamma(d: Any, x: Array) -> Array:
    shape, rate = real(d.concentration), real(d.rate)
    return _log_power(x, shape - 1) - rate * x + shape * jnp.log(rate) - gammaln(shape)


def _inverse_gamma(d: Any, x: Array) -> Array:
    shape, scale = real(d.concentration), real(d.rate)
    return _log_power(x, -shape - 1) - scale * (1 / x) + shape * jnp.log(scale) - gammaln(shape)


def _weibull(d: Any, x: Array) -> Array:
    shape, scale = real(d.concentration), real(d.scale)
    hazard = jnp.where(x > 0, jnp.exp(shape * (jnp.log(jnp.where(x > 0, x, 1)) - jnp.log(scale))), 0)
    return _log_power(x, shape - 1) + jnp.log(shape) - shape * jnp.log(scale) - hazard


def _dagum(d: Any, x: Array) -> Array:
    shape, sharpness = real(d.concentration), real(d.sharpness)
    z = sharpness * (jnp.log(x) - jnp.log(real(d.scale)))
    return shape * log_sigmoid(z) + log_sigmoid_of_negative(z) + jnp.log(shape) + jnp.log(sharpness) - jnp.log(x)


def _kumaraswamy(d: Any, x: Array) -> Array:
    a, b = real(d.concentration1), real(d.concentration0)
    rest = jnp.where(x > 0, log_complement(a * jnp.log(jnp.where((x > 0) & (x < 1), x, 0.5))), 0)
    rest = (b - 1) * jnp.where(x < 1, rest, 0) + barrier((x < 1) | (b == 1))
    return _log_power(x, a - 1) + rest + jnp.log(a) + jnp.log(b)


def _relaxed_bernoulli(d: Any, x: Array) -> Array:
    log_x, log_rest = jnp.log(x), jnp.log1p(-x)
    z = d.temperature * (log_x - log_rest) - d.logits
    return log_sigmoid(z) + log_sigmoid_of_negative(z) + jnp.log(real(d.temperature)) - log_x - log_rest


def _power_law(alpha: Array, low: Array, high: Array, x: Array) -> Array:
    """log x is exponential, from the end that has the most mass."""
    exponent, low, high = real(alpha) + 1, real(low), real(high)
    is_bounded = (low > 0) & (high < jnp.inf)
    width = jnp.log(jnp.where(is_bounded, high, 2)) - jnp.log(jnp.where(is_bounded, low, 1))
    rate, start = jnp.where(exponent > 0, exponent, -exponent), jnp.where(exponent > 0, high, low)
    is_flat = is_bounded & (rate * width < 1e-5)
    steep = jnp.where(is_flat, 1, rate)
    log_area = jnp.where(is_bounded, log_complement(-steep * width), 0) - jnp.log(steep)
    log_area = jnp.where(is_flat, jnp.log(width) - rate * width / 2, log_area)
    return exponent * jnp.log(x / start) - jnp.log(x) - log_area


def _beta(d: Any, x: Array) -> Array:
    a, b = real(d.concentration1), real(d.concentration0)
    return _log_power(x, a - 1) + _log_power_of_complement(x, b - 1) + gammaln(a + b) - gammaln(a) - gammaln(b)


def _dirichlet(d: Any, x: Array) -> Array:
    weights = real(d.concentration)
    return _log_power(x, weights - 1).sum(-1) + gammaln(weights.sum(-1)) - gammaln(weights).sum(-1)


def _poisson(d: Any, x: Array) -> Array:
    return _log_power(d.rate, x) - d.rate - gammaln(x + 1)


def _trials_by_probs(probs: Array, successes: Array, failures: Array) -> Array:
    return _log_power(probs, successes) + _log_power_of_complement(probs, failures)


def _trials_by_logits(logits: Array, successes: Array, failures: Array) -> Array:
    logits = real(logits)
    negative = logits < 0
    misses = jnp.where(negative, successes, -failures)  # chosen first, so that an infinite logit meets no zero
    return jnp.where(misses == 0, 0, misses * logits) - (successes + failures) * softplus_remainder(logits)


def _pick(table: Array, label: Array) -> Array:
    """`table[..., label]`, broadcast over the batch without copying the table."""
    size = table.shape[-1]
    first = size * jnp.arange(math.prod(table.shape[:-1])).reshape(table.shape[:-1])
    return table.reshape(-1).at[first + jnp.clip(label, 0, size - 1)].get(wrap_negative_indices=False)


def _categorical_by_probs(d: Any, x: Array) -> Array:
    probs = real(d.probs)
    return _log_power(_pick(probs, x), 1.0) - jnp.log(probs.sum(-1))


def _log_softmax(logits: Array) -> Array:
    return at_most_zero(real(logits) - logsumexp(real(logits), axis=-1, keepdims=True))


def _categorical_by_logits(d: Any, x: Array) -> Array:
    return _pick(_log_softmax(d.logits), x)


def label_weights(d: Any) -> Array:
    """The log probability of each label of a Categorical."""
    if type(d) is nd.CategoricalLogits:
        return _log_softmax(d.logits)
    return _log_power(d.probs, 1.0) - jnp.log(real(d.probs).sum(-1, keepdims=True))


def _log_of_gap(difference: Array) -> Array:
    return jnp.log(-jnp.expm1(jnp.where(difference < 0, difference, -1))) + barrier(difference < 0)


def _ordered_logistic(d: Any, x: Array) -> Array:
    """A difference of two sigmoids, as a product, which keeps its digits in both tails."""
    cutpoints = real(d.cutpoints)
    has_low, has_high = x > 0, x < cutpoints.shape[-1]
    low, high = _pick(cutpoints, x - 1), _pick(cutpoints, x)
    if 1 < cutpoints.shape[-1] <= cutpoints.size <= jnp.size(x):  # once for each pair of neighbours
        between = _pick(_log_of_gap(cutpoints[..., :-1] - cutpoints[..., 1:]), x - 1)
    else:
        between = _log_of_gap(jnp.where(has_low & has_high, low - high, -1))
    above, below = log_sigmoid(d.predictor - low), log_sigmoid(high - d.predictor)
    return jnp.where(has_low, above, 0) + jnp.where(has_high, below, 0) + jnp.where(has_low & has_high, between, 0)


def _multinomial_by_logits(d: Any, x: Array) -> Array:
    arrangements = gammaln(real(d.total_count) + 1) - gammaln(x + 1).sum(-1)
    return (x * jnp.where(x > 0, _log_softmax(d.logits), 0)).sum(-1) + arrangements


def _gamma_poisson(d: Any, x: Array) -> Array:
    shape = real(d.concentration)
    mean = shape / d.rate
    odds = mean * (1 / shape)  # XLA would turn a second division into one by shape * rate, which can overflow
    return _log_power(mean, x) - x * jnp.log(shape + mean) - shape * jnp.log1p(odds) + _log_multisets(shape, x)


def _log_multisets(kinds: Array, x: Array) -> Array:
    return log_rising(kinds, x) - gammaln(x + 1)


def _beta_binomial(d: Any, x: Array) -> Array:
    a, b, total = d.concentration1, d.concentration0, d.total_count
    return log_rising(a, x) + log_rising(b, total - x) - log_rising(a + b, total) + _log_choose(total, x)


def _dirichlet_multinomial(d: Any, x: Array) -> Array:
    weights = real(d.concentration)
    return _log_multisets(weights, x).sum(-1) - _log_multisets(weights.sum(-1), real(d.total_count))


def _multinomial_by_probs(d: Any, x: Array) -> Array:
    probs, total = real(d.probs), real(d.total_count)
    arrangements = gammaln(total + 1) - gammaln(x + 1).sum(-1)
    return _log_power(probs, x).sum(-1) - total * jnp.log(probs.sum(-1)) + arrangements


def _negative_binomial_by_probs(d: Any, x: Array) -> Array:
    return _trials_by_probs(d.probs, x, real(d.total_count)) + _log_multisets(d.total_count, x)


def _negative_binomial_by_logits(d: Any, x: Array) -> Array:
    return _trials_by_logits(d.logits, x, real(d.total_count)) + _log_multisets(d.total_count, x)


TRUNCATED = (
    nd.LeftTruncatedDistribution,
    nd.RightTruncatedDistribution,
    nd.TwoSidedTruncatedDistribution,
    *families("LeftTruncatedGamma", "RightTruncatedGamma", "TwoSidedTruncatedGamma"),
)


DENSITIES: dict[type, Callable[[Any, Array], Array]] = {
    nd.Normal: _normal,
    nd.LogNormal: _log_normal,
    nd.MultivariateNormal: _multivariate_normal,
    nd.LowRankMultivariateNormal: _low_rank_normal,
    nd.StudentT: _student,
    nd.MultivariateStudentT: _multivariate_student,
    nd.LKJ: lambda d, x: _lkj(d.concentration, jnp.linalg.cholesky(x), 0),
    nd.LKJCholesky: lambda d, x: _lkj(d.concentration, x, np.arange(x.shape[-1] - 1)[::-1] / 2),
    nd.Gamma: _gamma,
    nd.Chi2: _gamma,
    nd.InverseGamma: _inverse_gamma,
    nd.Weibull: _weibull,
    nd.Dagum: _dagum,
    nd.LowerTruncatedPowerLaw: lambda d, x: _power_law(d.alpha, d.low, np.inf, x),
    nd.DoublyTruncatedPowerLaw: lambda d, x: _power_law(d.alpha, d.low, d.high, x),
    nd.Beta: _beta,
    nd.BetaProportion: _beta,
    nd.Kumaraswamy: _kumaraswamy,
    nd.RelaxedBernoulliLogits: _relaxed_bernoulli,
    nd.Dirichlet: _dirichlet,
    nd.Poisson: _poisson,
    nd.BernoulliProbs: lambda d, x: _trials_by_probs(d.probs, x, 1 - x),
    nd.BernoulliLogits: lambda d, x: _trials_by_logits(d.logits, x, 1 - x),
    nd.BinomialProbs: lambda d, x: _trials_by_probs(d.probs, x, d.total_count - x) + _log_choose(d.total_count, x),
    nd.BinomialLogits: lambda d, x: _trials_by_logits(d.logits, x, d.total_count - x) + _log_choose(d.total_count, x),
    nd.GeometricProbs: lambda d, x: _trials_by_probs(d.probs, 1.0, x),
    nd.NegativeBinomialProbs: _negative_binomial_by_probs,
    nd.NegativeBinomialLogits: _negative_binomial_by_logits,
    nd.GeometricLogits: lambda d, x: _trials_by_logits(d.logits, 1.0, x),
    **dict.fromkeys(GAMMA_POISSON, _gamma_poisson),
    nd.DirichletMultinomial: _dirichlet_multinomial,
    nd.BetaBinomial: _beta_binomial,
    nd.OrderedLogistic: _ordered_logistic,
    nd.MultinomialLogits: _multinomial_by_logits,
    nd.CategoricalProbs: _categorical_by_probs,
    nd.CategoricalLogits: _categorical_by_logits,
    nd.MultinomialProbs: _multinomial_by_probs,
}
"""By exact type: a subclass may mean something else."""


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

    It is +inf where the modes are too narrow for the rule, which takes two modes and a concentration above 1e5.
    """
    first, second, correlation = (real(each)[..., None] for each in (first, second, correlation))
    curvature = first - correlation * (correlation / second)
    step = 20 / jnp.sqrt(jnp.maximum(curvature, (20 / math.pi) ** 2)) / _ANGLE_NODES
    angle = step * (np.arange(_ANGLE_NODES) + 0.5)
    pull = correlation * jnp.sin(angle)
    joint = jnp.hypot(second, pull)
    log_terms = pull * (pull / (joint + second)) + _log_i0e(joint) - first * _versine(angle)
    is_resolved = step * jnp.sqrt(first + jnp.abs(correlation) * (curvature < first / 1e3) + 1) < 1
    return logsumexp(log_terms + jnp.log(2 * step), axis=-1) + _LOG_TWO_PI - barrier(is_resolved[..., 0])


def _sine_bivariate(d: Any, x: Array) -> Array:
    phi, psi = x[..., 0] - d.phi_loc, x[..., 1] - d.psi_loc
    exponent = d.correlation * jnp.sin(phi) * jnp.sin(psi)
    exponent -= d.phi_concentration * _versine(phi) + d.psi_concentration * _versine(psi)
    return exponent - _log_sine_normaliser(d.phi_concentration, d.psi_concentration, d.correlation)


def _log_partial_moment(t: Array, power: int) -> Array:
    """log E[max(Z + t, 0) ** power] for a standard normal Z, and a power of 1 or 2."""
    is_far = t < -6
    near, far = jnp.where(is_far, 0, t), jnp.where(is_far, -t, 6)
    density, below = jnp.exp(-(near**2 + _LOG_TWO_PI) / 2), ndtr(near)
    moment = near * below + density if power == 1 else (near**2 + 1) * below + near * density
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
