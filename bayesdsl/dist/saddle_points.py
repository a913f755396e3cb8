"""Densities whose counts or concentrations are so large that their terms would cancel.

Each is put in terms of the gap between a count and its mean (Loader, 2000). These forms have no sufficient statistics,
so they stand in for the plain ones only where they must.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaln

from bayesdsl.dist.densities import GAMMA_POISSON, at_most_zero, real, side_by_side
from bayesdsl.dist.supports import is_known
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.elementary import STIRLING_FROM, log_sigmoid, log_sigmoid_of_negative, stirling_remainder


@jax.jit
def log_poisson(count: Array, gap: Array, log_mean: Array) -> Array:
    """The log probability of a count, which need not be whole, whose mean is `count + gap`."""
    is_large = count >= STIRLING_FROM
    large, small = jnp.where(is_large, count, STIRLING_FROM), jnp.where(is_large, 0, count)
    is_near, log_count = jnp.abs(gap) < large / 2, jnp.log(large)
    excess = jnp.where(is_near, gap, 0) / large
    # No clamp near the mean: XLA may round its test two ways in one gradient, whose halves would then not cancel.
    fall = jnp.where(is_near, large * (jnp.log1p(excess) - excess), at_most_zero(large * (log_mean - log_count) - gap))
    of_large = fall - (log_count + math.log(2 * math.pi)) / 2 - stirling_remainder(large)
    return jnp.where(is_large, of_large, small * log_mean - (small + gap) - gammaln(small + 1))


def _log_multinomial(counts: Array, gaps: Array, log_probs: Array) -> Array:
    """Poisson counts along the last axis, given their total."""
    counts, gaps, log_probs = jnp.broadcast_arrays(counts, gaps, log_probs)
    total, zero = counts.sum(-1, keepdims=True), jnp.zeros((*counts.shape[:-1], 1))
    counts, gaps, log_probs = (jnp.concatenate(pair, -1) for pair in ((counts, total), (gaps, zero), (log_probs, zero)))
    terms = log_poisson(counts, gaps, _log(total) + log_probs)
    return terms[..., :-1].sum(-1) - terms[..., -1]


def _log_binomial(hits: Array, misses: Array, logs: tuple[Array, Array], gap: Array | None = None) -> Array:
    """`logs` are those of the chances of a hit and of a miss, and `gap` is the mean of the hits less their number."""
    gap = misses * jnp.exp(logs[0]) - hits * jnp.exp(logs[1]) if gap is None else gap
    return _log_multinomial(side_by_side(real(hits), misses), side_by_side(gap, -gap), side_by_side(*logs))


def log_gamma_kernel(a: Array, x: Array, log_x: Array) -> Array:
    """log(x^a exp(-x) / Γ(a))."""
    return log_poisson(a, x - a, log_x) + jnp.log(a)


def log_beta_kernel(a: Array, b: Array, logs: tuple[Array, Array], gap: Array | None = None) -> Array:
    """log(x^a (1 - x)^b / B(a, b)), from the logs of x and 1 - x. `gap` is (a + b) x - a."""
    return _log_binomial(a, b, logs, gap) + jnp.log(a) + jnp.log(b) - jnp.log(a + b)


def _log(x: Array) -> Array:
    """Finite at 0, where a power of 0 then cancels it."""
    return jnp.log(jnp.maximum(real(x), np.finfo(jnp.result_type(float)).tiny))


def _by_probs(p: Array) -> tuple[Array, Array]:
    return _log(p), jnp.where(p < 0.5, jnp.log1p(-jnp.minimum(p, 0.5)), _log(1 - p))


def by_logits(logits: Array) -> tuple[Array, Array]:
    return log_sigmoid(real(logits)), log_sigmoid_of_negative(real(logits))


def _gamma(d: Any, x: Array) -> Array:
    return log_gamma_kernel(real(d.concentration), d.rate * x, _log(d.rate) + _log(x)) - _log(x)


def _inverse_gamma(d: Any, x: Array) -> Array:
    return log_gamma_kernel(real(d.concentration), d.rate / x, _log(d.rate) - _log(x)) - _log(x)


def _beta(d: Any, x: Array) -> Array:
    a, b, logs = real(d.concentration1), real(d.concentration0), _by_probs(x)
    return log_beta_kernel(a, b, logs, b * x - a * (1 - x)) - logs[0] - logs[1]


def _shares(counts: Array, probs: Array) -> Array:
    """The largest count's gap is taken from the others, which have the digits."""
    counts, probs = jnp.broadcast_arrays(real(counts), probs / probs.sum(-1, keepdims=True))
    is_largest = jnp.arange(counts.shape[-1]) == counts.argmax(-1, keepdims=True)
    gaps = jnp.where(is_largest, 0, counts.sum(-1, keepdims=True) * probs - counts)
    return _log_multinomial(counts, jnp.where(is_largest, -gaps.sum(-1, keepdims=True), gaps), _log(probs))


def _dirichlet(d: Any, x: Array) -> Array:
    weights = real(d.concentration)
    return _shares(weights, x) + (jnp.log(weights) - _log(x)).sum(-1) - jnp.log(weights.sum(-1))


def _log_beta_binomial(a: Array, b: Array, hits: Array, misses: Array) -> Array:
    """Likelihood times prior over posterior, at the posterior mean."""
    a, b = real(a), real(b)
    total = a + b + hits + misses
    logs = jnp.log(a + hits) - jnp.log(total), jnp.log(b + misses) - jnp.log(total)
    gap = misses * (a / total) - hits * (b / total)
    posterior = log_beta_kernel(a + hits, b + misses, logs, jnp.zeros_like(gap))
    return _log_binomial(hits, misses, logs, gap) + log_beta_kernel(a, b, logs, -gap) - posterior


def _last_is_a_miss(misses: Array, hits: Array) -> Array:
    """What turns the log probability of a fixed number of trials into that of a fixed number of misses."""
    return jnp.log(real(misses)) - jnp.log(misses + hits)


def beta_negative_binomial(d: Any, x: Array) -> Array:
    return _log_beta_binomial(d.concentration1, d.concentration0, x, real(d.n)) + _last_is_a_miss(d.n, x)


def _gamma_poisson(d: Any, x: Array) -> Array:
    return _log_binomial(x, d.concentration, by_logits(-jnp.log(d.rate))) + _last_is_a_miss(d.concentration, x)


def _log_wishart(freedom: Array, bartlett: Array, tril: Array) -> Array:
    """Of the matrix with the Cholesky factor `tril`. Its Bartlett factor has independent elements."""
    size = tril.shape[-1]
    rank, diagonal = np.arange(size), jnp.diagonal(bartlett, axis1=-2, axis2=-1)
    log_half_square = 2 * jnp.log(diagonal) - math.log(2)
    terms = log_gamma_kernel((real(freedom)[..., None] - rank) / 2, diagonal**2 / 2, log_half_square)
    terms += rank / 2 * log_half_square - (size + 1) * jnp.log(jnp.diagonal(tril, axis1=-2, axis2=-1))
    return terms.sum(-1) - (jnp.tril(bartlett, -1) ** 2).sum((-2, -1)) / 2 - size * (size - 1) / 4 * math.log(math.pi)


def _wishart(d: Any, x: Array) -> Array:
    is_factor = type(d) in (nd.WishartCholesky, nd.InverseWishartCholesky)
    law, tril = (d, x) if is_factor else (d.base_dist, jnp.linalg.cholesky(x))
    pair = (law.scale_tril, tril) if type(law) is nd.WishartCholesky else (tril, law.scale_tril)
    divisor, dividend = jnp.broadcast_arrays(*map(real, pair))
    bartlett = solve_triangular(divisor, dividend, lower=True)
    powers = np.arange(x.shape[-1], 0, -1)
    jacobian = (math.log(2) + powers * jnp.log(jnp.diagonal(tril, axis1=-2, axis2=-1))).sum(-1) if is_factor else 0
    return _log_wishart(law.concentration, bartlett, tril) + jacobian


def _implied_by_spread(data: HostArray) -> float:
    """The shape of a Gamma that fits the data."""
    return float(1 / np.var(data / data.mean()))


def _implied_by_shares(data: HostArray) -> float:
    """The concentration of a Beta or a Dirichlet that fits the data."""
    return float(data.mean() * (1 - data.mean()) / data.var())


@dataclass(frozen=True)
class _Form:
    density: Callable[[Any, Array], Array]
    size: Callable[[Any], Array] | None = None
    """The concentration, to which the plain terms are in proportion. None where that is the count."""
    implied: Callable[[HostArray], float] = lambda data: 0.0
    """The size that some data call for."""


_FORMS: dict[type, _Form] = {
    **dict.fromkeys((nd.Gamma, nd.Chi2), _Form(_gamma, lambda d: d.concentration, _implied_by_spread)),
    nd.InverseGamma: _Form(_inverse_gamma, lambda d: d.concentration, _implied_by_spread),
    **dict.fromkeys(
        (nd.Beta, nd.BetaProportion), _Form(_beta, lambda d: d.concentration1 + d.concentration0, _implied_by_shares)
    ),
    nd.Dirichlet: _Form(_dirichlet, lambda d: d.concentration.sum(-1), lambda data: _implied_by_shares(data[..., 0])),
    **dict.fromkeys(
        (nd.Wishart, nd.WishartCholesky, nd.InverseWishart, nd.InverseWishartCholesky),
        _Form(_wishart, lambda d: getattr(d, "base_dist", d).concentration),
    ),
    nd.Poisson: _Form(lambda d, x: log_poisson(x, d.rate - x, _log(d.rate))),
    nd.BinomialProbs: _Form(lambda d, x: _log_binomial(x, d.total_count - x, _by_probs(real(d.probs)))),
    nd.BinomialLogits: _Form(lambda d, x: _log_binomial(x, d.total_count - x, by_logits(d.logits))),
    nd.BetaBinomial: _Form(lambda d, x: _log_beta_binomial(d.concentration1, d.concentration0, x, d.total_count - x)),
    nd.MultinomialProbs: _Form(lambda d, x: _shares(x, real(d.probs))),
    nd.MultinomialLogits: _Form(lambda d, x: _shares(x, jax.nn.softmax(real(d.logits)))),
    **dict.fromkeys(
        (*GAMMA_POISSON, nd.NegativeBinomialProbs, nd.NegativeBinomialLogits),
        _Form(_gamma_poisson),
    ),
}


@jax.custom_jvp
def unknown_size(size: Array) -> Array:
    """The identity, as a mark. The compiler puts 0 in its place, which leaves the sampler the plain form."""
    return size * 1.0


unknown_size.defjvps(lambda tangent, *_: tangent)
UNKNOWN_SIZE = "unknown_size"
"""The name of the mark in a graph."""


def where_terms_cancel(d: Any, x: Array, plain: Array, data: HostArray | None) -> Array:
    """The plain log density, corrected where it is too large to be right. `data` is x, if that is known.

    Where a large size is not known in advance, the sampler gets the plain form less a bound on its rounding error, so
    that no chain is drawn to a size at which rounding is all that is left.
    """
    if (form := _FORMS.get(type(d))) is None:
        return plain
    eps = float(np.finfo(plain.dtype).eps)
    large = eps**-0.45
    if form.size is None:
        counts = [each for each in (data, getattr(d, "total_count", None)) if each is not None and is_known(each)]
        if not any((np.asarray(each) > large).any() for each in counts):
            return plain
        return jnp.where(plain > -jnp.inf, form.density(d, x), plain)
    size = form.size(d)
    if is_known(size) and not (np.asarray(size) > large).any():
        return plain
    is_called_for = data is not None and data.size > 1 and form.implied(data) > large
    is_large = (size if is_called_for else unknown_size(real(size))) > large
    rounding = 1000 * eps * jnp.maximum(size - large, 0)
    return jnp.where(is_large & (plain > -jnp.inf), form.density(d, x), plain - rounding)
