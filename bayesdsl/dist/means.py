"""The mean of any distribution, by element. It is NaN or infinite where there is none.

NumPyro's own `mean` serves for the plain families. A compound is taken apart, and a scalar distribution with no formula
is summed or integrated.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from jax import lax
from jax.scipy.special import i0e, i1e, log_ndtr
from numpyro.distributions import transforms

from bayesdsl.dist.densities import GAMMA_POISSON, TRUNCATED, label_weights, side_by_side
from bayesdsl.dist.masses import between, log_cdf, log_mass, log_sf, quantile_of_tails
from bayesdsl.dist.scoring import is_discrete, log_chance_of_nonzero, log_part, unvalidated, unwrap, zero_gate
from bayesdsl.dist.supports import (
    HURDLES,
    MIXTURES,
    ZERO_INFLATED,
    End,
    overlap,
    parts_of,
)
from bayesdsl.dist.truncated import Truncated
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.quadrature import sinh_trapezoid

_CENSORED = (nd.LeftCensoredDistribution, nd.RightCensoredDistribution)
_CATEGORICAL = (nd.CategoricalProbs, nd.CategoricalLogits)
_NODES, _REACH = 65, 3.05  # Normal scores as far as 21, where a tail holds 1e-98
_NEGLIGIBLE = 1e-7


@unvalidated()
def mean_of(d: Any, low: End = None, high: End = None) -> Array:
    """Given that the value lies from `low` to `high`. Raises `NotImplementedError` if it cannot be computed."""
    base, ends = unwrap(d).base, [None if end is None else jnp.asarray(end, float) for end in (low, high)]
    shape = np.broadcast_shapes(d.shape(), *(end.shape for end in ends if end is not None))
    return jnp.broadcast_to(jnp.asarray(_mean(base, *ends), float), shape)


@unvalidated()
def mean_cosine(d: Any, direction: float) -> Array:
    """The mean of cos(x - direction), for a distribution that `is_von_mises`."""
    base = unwrap(d).base
    if type(base) is nd.VonMises:
        concentration = jnp.asarray(base.concentration, float)
        found = i1e(concentration) / i0e(concentration) * jnp.cos(base.loc - direction)
    elif type(base) is nd.Uniform:
        found = (jnp.sin(base.high - direction) - jnp.sin(base.low - direction)) / (base.high - base.low)
    elif type(base) in MIXTURES:
        each = [mean_cosine(part, direction) for part in parts_of(base)]
        stacked = each[0] if type(base) is nd.MixtureSameFamily else jnp.stack(jnp.broadcast_arrays(*each), -1)
        found = (jnp.exp(label_weights(base.mixing_distribution)) * stacked).sum(-1)
    else:
        raise NotImplementedError
    return jnp.broadcast_to(found, d.shape())


def is_von_mises(d: Any) -> bool:
    """Or a mixture with such a part."""
    base = unwrap(d).base
    return type(base) is nd.VonMises or (type(base) in MIXTURES and any(map(is_von_mises, parts_of(base))))


def categories(d: Any) -> int:
    """How many values a categorical or ordinal distribution has; 0 for any other."""
    base = unwrap(d).base
    if isinstance(base, _CATEGORICAL):
        return int(np.shape(base.logits if type(base) is nd.CategoricalLogits else base.probs)[-1])
    counts = [categories(part) for part in parts_of(base)] if isinstance(base, (*MIXTURES, Truncated)) else []
    return max(counts) if counts and all(counts) else 0


@unvalidated()
def chances(d: Any, count: int) -> Array:
    """The probabilities of 0, 1, ... `count` - 1, along a last axis."""
    base = unwrap(d).base
    each = jax.vmap(lambda k: jnp.exp(log_part(base, k)), out_axes=-1)(jnp.arange(count))
    return jnp.broadcast_to(each, (*d.shape(), count))


def at_normal_score(d: Any, score: Array, low: End = None, high: End = None) -> Array:
    """The quantile of a continuous distribution, within these ends, that matches a standard Normal's `score`."""
    kept = log_mass(d, low, high)
    below = jnp.logaddexp(-jnp.inf if low is None else log_cdf(d, low), log_ndtr(score) + kept)
    above = jnp.logaddexp(-jnp.inf if high is None else log_sf(d, high), log_ndtr(-score) + kept)
    return jnp.clip(quantile_of_tails(unwrap(d).base, below, above), low, high)


def _mean(d: Any, low: End, high: End) -> Array:
    family, is_whole = type(d), low is None and high is None
    if issubclass(family, (Truncated, *TRUNCATED)):
        return mean_of(d.base_dist, *overlap((low, high), (getattr(d, "low", None), getattr(d, "high", None))))
    if family in _CENSORED:
        return mean_of(d.base_dist, low, high)
    if family in MIXTURES:
        return _mixture(d, low, high)
    if family in (*ZERO_INFLATED, *HURDLES):
        return _gated(d, low, high)
    if family is nd.FoldedDistribution:
        return _folded(d, low, high)
    if family is nd.GaussianCopula:
        return mean_of(d.marginal_dist)
    if family is nd.Delta:
        return d.v
    if count := categories(d):
        return chances(d if is_whole else Truncated(d, low, high), count) @ np.arange(count)
    if is_whole and family is nd.Gompertz:  # NumPyro's formula overflows
        return _integrated(lambda z: jnp.log1p(-log_ndtr(-z) / d.concentration) / d.rate)
    if is_whole:
        with contextlib.suppress(NotImplementedError):
            return d.mean
    if is_whole and isinstance(d, nd.TransformedDistribution):
        return _transformed(d)
    if d.event_dim:
        raise NotImplementedError
    if not is_whole and family in _WITHIN:
        return _WITHIN[family](d, low, high)
    return _summed(d, low, high) if is_discrete(d) else _integrated(lambda z: at_normal_score(d, z, low, high))


def _weighted(log_weights: Array, means: Array, axis: int = -1) -> Array:
    """A part with no weight need have no mean."""
    weights = jax.nn.softmax(log_weights, axis)
    return jnp.where(log_weights > -jnp.inf, weights * means, 0).sum(axis)


def _mixture(d: Any, low: End, high: End) -> Array:
    log_weights, parts, axis = label_weights(d.mixing_distribution), parts_of(d), -1 - d.event_dim
    ends = [end[..., None] if type(d) is nd.MixtureSameFamily and end is not None else end for end in (low, high)]

    def stacked(each: list[Array]) -> Array:
        return each[0] if type(d) is nd.MixtureSameFamily else jnp.stack(jnp.broadcast_arrays(*each), axis)

    if low is not None or high is not None:
        log_weights = log_weights + stacked([log_mass(part, *ends) for part in parts])
    means = stacked([mean_of(part, *ends) for part in parts])
    return _weighted(jnp.expand_dims(log_weights, range(-d.event_dim, 0)), means, axis)


def _gated(d: Any, low: End, high: End) -> Array:
    """Zeros add nothing, so only the weight of the base matters."""
    log_weight = zero_gate(d)[1] - (log_chance_of_nonzero(d.base_dist) if type(d) in HURDLES else 0)
    if low is not None or high is not None:
        log_weight = log_weight + log_mass(d.base_dist, low, high) - log_mass(d, low, high)
    return jnp.where(log_weight > -jnp.inf, jnp.exp(log_weight) * mean_of(d.base_dist, low, high), 0)


def _folded(d: Any, low: End, high: End) -> Array:
    low = 0.0 if low is None else jnp.maximum(low, 0)
    right, left = (low, high), (None if high is None else -high, -low)
    masses = side_by_side(log_mass(d.base_dist, *right), log_mass(d.base_dist, *left))
    return _weighted(masses, side_by_side(mean_of(d.base_dist, *right), -mean_of(d.base_dist, *left)))


def _transformed(d: Any) -> Array:
    whole, base = transforms.ComposeTransform(d.transforms), unwrap(d.base_dist).base
    linear = (transforms.AffineTransform, transforms.LowerCholeskyAffine, transforms.IdentityTransform)
    if all(isinstance(step, linear) for step in d.transforms):
        return whole(mean_of(d.base_dist))
    if type(base) in (nd.MultivariateNormal, nd.LowRankMultivariateNormal):
        base = nd.Normal(base.mean, jnp.sqrt(base.variance))
    if type(base) is nd.Logistic and [type(step) for step in d.transforms] == [transforms.ExpTransform]:
        return jnp.where(base.scale < 1, jnp.exp(base.loc) / jnp.sinc(base.scale), jnp.inf)
    if whole.domain.event_dim or base.event_dim or is_discrete(base):
        raise NotImplementedError
    return _integrated(
        lambda z: whole(base.loc + base.scale * z if type(base) is nd.Normal else at_normal_score(base, z))
    )


def _integrated(at: Callable[[Array], Array]) -> Array:
    """Of a function of a Normal score. It is NaN if the farthest nodes still count, as when the integral diverges."""
    nodes, weights = sinh_trapezoid(_NODES, _REACH)
    weights = weights * np.exp(-2 * nodes**2)
    is_end = np.abs(nodes) == np.abs(nodes).max()

    def add(sums: Array, node: tuple[Array, Array, Array]) -> tuple[Array, None]:
        term = node[1] * at(node[0])
        return sums + jnp.stack([term, jnp.abs(term), jnp.where(node[2], jnp.abs(term), 0)]), None

    start = jnp.zeros((3, *jax.eval_shape(at, 0.0).shape))
    total, size, ends = lax.scan(add, start, (2 * nodes, weights / weights.sum(), is_end))[0]
    return jnp.where(ends <= _NEGLIGIBLE * size, total, jnp.nan)


def _summed(d: Any, low: End, high: End) -> Array:
    kept = log_mass(d, low, high)
    first, last = (jnp.clip(between(d, low, high, jnp.array(share)), low, high) for share in (1e-14, 1 - 1e-14))
    first = jnp.ceil(first)

    def add(step: Array, total: Array) -> Array:
        value = first + step
        return total + jnp.where(value <= last, value * jnp.exp(log_part(d, value) - kept), 0)

    return lax.fori_loop(0, jnp.nan_to_num(last - first).max().astype(int) + 1, add, jnp.zeros(first.shape))


def _by_ends(factor: Callable[[Any, Array], Array], d: Any, low: End, high: End) -> Array:
    """For a family in which (x - loc) times the density is the derivative of minus `factor` times the density."""
    kept = log_mass(d, low, high)

    def at(end: End) -> Array:
        if end is None:
            return 0.0
        finite = jnp.where(jnp.isfinite(end), end, d.loc)
        return jnp.where(jnp.isfinite(end), factor(d, finite) * jnp.exp(log_part(d, finite) - kept), 0)

    return jnp.clip(d.loc + at(low) - at(high), low, high)


def _student(d: Any, low: End, high: End) -> Array:
    df = jnp.where(jnp.abs(d.df - 1) < 1e-7, 1 - 1e-7, d.df)  # the formula is 0 / 0 at 1
    law = nd.StudentT(df, d.loc, d.scale)
    mean = _by_ends(lambda d, x: (d.df * d.scale**2 + (x - d.loc) ** 2) / (d.df - 1), law, low, high)
    is_bounded = False if low is None or high is None else jnp.isfinite(high - low)
    return jnp.where((d.df > 1) | is_bounded, mean, jnp.nan)


def _size_biased(biased: Callable[[Any], Any], d: Any, low: End, high: End) -> Array:
    """`biased` has a density in proportion to x times that of `d`. For a count, it is that of x - 1."""
    ends = [None if end is None else end - is_discrete(d) for end in (low, high)]
    return d.mean * jnp.exp(log_mass(biased(d), *ends) - log_mass(d, low, high))


def _weibull_biased(d: Any) -> Any:
    steps = [transforms.PowerTransform(1 / d.concentration), transforms.AffineTransform(0.0, d.scale)]
    return nd.TransformedDistribution(nd.Gamma(1 + 1 / d.concentration), steps)


_BIASED: dict[type, Callable[[Any], Any]] = {
    nd.LogNormal: lambda d: nd.LogNormal(d.loc + d.scale**2, d.scale),
    nd.Exponential: lambda d: nd.Gamma(2.0, d.rate),
    nd.Weibull: _weibull_biased,
    nd.Poisson: lambda d: d,
    nd.BinomialProbs: lambda d: nd.BinomialProbs(d.probs, jnp.maximum(d.total_count - 1, 0)),
    nd.BinomialLogits: lambda d: nd.BinomialLogits(d.logits, jnp.maximum(d.total_count - 1, 0)),
    **dict.fromkeys((nd.Gamma, nd.Chi2), lambda d: nd.Gamma(d.concentration + 1, d.rate)),
    **dict.fromkeys((nd.Beta, nd.BetaProportion), lambda d: nd.Beta(d.concentration1 + 1, d.concentration0)),
    **dict.fromkeys(
        (*GAMMA_POISSON, nd.NegativeBinomialProbs, nd.NegativeBinomialLogits),
        lambda d: nd.GammaPoisson(d.concentration + 1, d.rate),
    ),
}
_WITHIN: dict[type, Callable[[Any, End, End], Array]] = {
    nd.Normal: functools.partial(_by_ends, lambda d, _: d.scale**2),
    nd.HalfNormal: lambda d, low, high: mean_of(nd.Normal(0.0, d.scale), *overlap((low, high), (0.0, None))),
    nd.StudentT: _student,
    **{family: functools.partial(_size_biased, biased) for family, biased in _BIASED.items()},
}
"""Formulas for the mean of a truncated family."""
