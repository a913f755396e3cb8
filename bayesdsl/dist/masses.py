"""The log probability of an interval under any scalar distribution, exact and differentiable far into both tails."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd

from bayesdsl.dist.atoms import HURDLES, MIXTURES, ZERO_INFLATED, hides_atoms, is_atom
from bayesdsl.dist.densities import DENSITIES, TRUNCATED, barrier, label_weights, log_complement, side_by_side
from bayesdsl.dist.derived import Derived
from bayesdsl.dist.scoring import is_discrete, log_chance_of_nonzero, log_part, log_sum, unvalidated, unwrap, zero_gate
from bayesdsl.dist.supports import End, ends_of, is_known, overlap, point_within, support_of
from bayesdsl.dist.tails import TAILS, Tails, by_own_cdf, normal_tails
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import Array

Rule = Callable[[Any, End, End], Array]


def log_cdf(d: Any, x: Array) -> Array:
    """log P(X <= x), by element."""
    return log_mass(d, None, x)


def log_sf(d: Any, x: Array) -> Array:
    """log P(X > x), by element."""
    x = jnp.asarray(x, float)
    if hides_atoms(d):
        x = jnp.where(is_atom(d, x), _just_above(x), x)
    return log_mass(d, jnp.floor(x) + 1 if is_discrete(d) else x, None)


def log_below(d: Any, x: Array) -> Array:
    """log P(X < x), by element."""
    x = jnp.asarray(x, float)
    if hides_atoms(d):
        x = jnp.where(is_atom(d, x), -_just_above(-x), x)
    return log_cdf(d, jnp.ceil(x) - 1 if is_discrete(d) else x)


def _just_above(x: Array) -> Array:
    """A subnormal number would count as zero."""
    kind = np.finfo(x.dtype)
    return x + jnp.maximum(kind.eps * jnp.abs(x), kind.tiny)


@unvalidated()
def log_tails(d: Any, x: Array) -> Tails:
    """`log_cdf` and `log_sf`, for the cost of one where the family allows."""
    if rule_for(d) is not _plain or unwrap(d).base is not d:
        return log_cdf(d, x), log_sf(d, x)
    x = jnp.asarray(x, float)
    return _tails(d, jnp.floor(x) if is_discrete(d) else x)


@unvalidated()
def log_mass(d: Any, low: End, high: End) -> Array:
    """log P(low <= X <= high), by element, for valid parameters. An open end is None or infinite."""
    elements = unwrap(d)
    rule = rule_for(d)
    low, high = (None if end is None else jnp.asarray(end, float) for end in (low, high))
    shape = np.broadcast_shapes(elements.shape, *(end.shape for end in (low, high) if end is not None))
    return jnp.broadcast_to(0.0 if low is None and high is None else rule(elements.base, low, high), shape)


def rule_for(d: Any) -> Rule:
    """Raises a `ModelError` for a distribution that has no distribution function."""
    base = unwrap(d).base
    family = type(base)
    if d.event_dim:
        raise ModelError(
            f"Only a scalar distribution can be truncated or censored, and this {family.__name__} has events of shape "
            f"{d.event_shape}. If it comes from to_event, call that last."
        )
    if isinstance(base, Derived):
        return lambda d, low, high: d.log_mass(low, high)
    if family in _COMPOUNDS:
        return _COMPOUNDS[family]
    if family not in TAILS and isinstance(base, nd.TransformedDistribution):
        return _transformed
    if family in TAILS or type(base).cdf is not nd.Distribution.cdf:
        return _plain
    raise ModelError(
        f"{family.__name__} has no distribution function, which truncation and censoring need. Choose another family, "
        "or subclass it with a `cdf` method."
    )


def _tails(d: Any, x: Array) -> Tails:
    """At any x. The family's formula sees only points inside the support, so no gradient is spoilt."""
    ends = ends_of(support_of(d))
    first, last = (open_end if end is None else end for end, open_end in zip(ends, (-np.inf, np.inf), strict=True))
    is_under, is_over = x <= (first - 1 if is_discrete(d) else first), x >= last
    safe = jnp.where(is_under | is_over, point_within(*ends, is_discrete=is_discrete(d)), x)
    below, above = TAILS.get(type(d), by_own_cdf)(d, safe)
    return (
        jnp.where(is_under, -jnp.inf, jnp.where(is_over, 0, below)),
        jnp.where(is_under, 0, jnp.where(is_over, -jnp.inf, above)),
    )


def _plain(d: Any, low: End, high: End) -> Array:
    if is_discrete(d):
        low, high = None if low is None else jnp.ceil(low) - 1, None if high is None else jnp.floor(high)
    if low is None or high is None:
        return _tails(d, high)[0] if low is None else _tails(d, low)[1]
    if type(d) is nd.Normal:
        return _normal_between(d, low, high)
    (below_low, above_low), (below_high, above_high) = _tails(d, low), _tails(d, high)
    is_upper = below_low > above_high  # the difference is taken in whichever tail keeps its digits
    whole, cut = jnp.where(is_upper, above_low, below_high), jnp.where(is_upper, above_high, below_low)
    is_empty = (low >= high) | (whole == -jnp.inf)
    log_ratio = jnp.where(is_empty, -1, cut - whole)
    if is_discrete(d):
        return whole + log_complement(log_ratio) + barrier(~is_empty)
    is_narrow = (log_ratio > -(np.finfo(log_ratio.dtype).eps ** (1 / 3))) & jnp.isfinite(high - low) & ~is_empty
    first, last = ends = ends_of(support_of(d))
    is_narrow &= (True if first is None else low > first) & (True if last is None else high < last)
    inside = point_within(*ends)
    by_midpoint = _by_midpoint(d, jnp.where(is_narrow, low, inside), jnp.where(is_narrow, high, _just_above(inside)))
    by_difference = whole + log_complement(jnp.where(is_narrow, -1, log_ratio))
    return jnp.where(is_narrow, by_midpoint, by_difference) + barrier(~is_empty)


def _normal_between(d: Any, low: Array, high: Array) -> Array:
    """The commonest case, at a third of the work: by symmetry, one tail at each end will do."""
    is_empty, far = low >= high, np.finfo(low.dtype).max ** 0.25

    def standard(end: Array) -> Array:
        is_finite = jnp.isfinite(end)  # an infinite end is kept from the parameters, whose gradient it would spoil
        return jnp.where(is_finite, (jnp.where(is_finite, end, 0) - d.loc) / d.scale, jnp.sign(end) * far)

    first, last, is_bounded = standard(low), standard(high), jnp.isfinite(high - low) & ~is_empty
    is_mirrored = jnp.where(jnp.isfinite(low) & jnp.isfinite(high), first > -last, jnp.isfinite(low))
    whole, cut = (normal_tails(jnp.where(is_mirrored, -a, b))[0] for a, b in ((first, last), (last, first)))
    log_ratio = jnp.where(is_bounded, cut - whole, -jnp.inf)
    is_narrow = log_ratio > -(np.finfo(low.dtype).eps ** (1 / 3))
    log_width = jnp.log(jnp.where(is_bounded, high - low, 1)) - jnp.log(d.scale * math.sqrt(2 * math.pi))
    by_difference = whole + jnp.log(-jnp.expm1(jnp.where(log_ratio < 0, log_ratio, -1)))
    return jnp.where(is_narrow, log_width - jnp.square(first + last) / 8, by_difference) + barrier(~is_empty)


def _by_midpoint(d: Any, low: Array, high: Array) -> Array:
    """For an interval that holds little of its tail. The density is then flat in the site's unconstrained value."""
    first, last = ends_of(support_of(d))
    if first is None and last is None:
        return log_part(d, (low + high) / 2) + jnp.log(high - low)
    width = high - low
    # The distances of the interval's ends from each end of the support; and their geometric means.
    pairs = [*([] if first is None else [low - first]), *([] if last is None else [last - high])]
    means = [jnp.sqrt(near) * jnp.sqrt(near + width) for near in pairs]
    log_span = jnp.log(sum(jnp.log1p(width / near) for near in pairs))
    if first is None or last is None:
        middle = high - (means[0] - pairs[0]) if first is None else first + means[0]
        return log_part(d, middle) + log_span + jnp.log(means[0])
    share, rest = (mean / sum(means) for mean in means)
    return log_part(d, first + (last - first) * share) + log_span + jnp.log((last - first) * share * rest)


def given_bounds(d: Any, log_p: Array) -> Array:
    """A log density or mass of a truncated distribution's base, as one of the distribution itself.

    Far in a tail the two logs cancel. A bound on their rounding is taken off, so that no chain is drawn there.
    """
    kept = log_mass(d.base_dist, getattr(d, "low", None), getattr(d, "high", None))
    finite = jnp.where(kept == -jnp.inf, 0, kept)
    return log_p - finite + 100 * np.finfo(kept.dtype).eps * jnp.minimum(finite + 1e4, 0) + barrier(kept > -jnp.inf)


def truncated_mass(d: Any, low: End, high: End) -> Array:
    ends = overlap((low, high), (getattr(d, "low", None), getattr(d, "high", None)))
    return given_bounds(d, log_mass(d.base_dist, *ends))


def _closed(low: End, high: End) -> tuple[Array, Array]:
    return jnp.asarray(-np.inf if low is None else low), jnp.asarray(np.inf if high is None else high)


def _transformed(d: Any, low: End, high: End) -> Array:
    ends = _closed(low, high)
    for step in reversed(d.transforms):
        try:
            sign = step.sign
        except NotImplementedError:
            raise ModelError(
                f"{type(step).__name__} is not known to be monotone, so the transformed distribution has no "
                "distribution function. Truncate its base instead."
            ) from None
        first, second = (_preimage(step, sign, end) for end in ends)
        ends = jnp.where(sign > 0, first, second), jnp.where(sign > 0, second, first)
    return log_mass(d.base_dist, *ends)


def _preimage(step: Any, sign: Array, x: Array) -> Array:
    ends = ends_of(step.codomain)
    first, last = _closed(*ends)
    inverse = step.inv(jnp.where((x <= first) | (x >= last), point_within(*ends), x))
    return jnp.where((x <= first) | (x >= last), jnp.where((x <= first) == (sign > 0), -jnp.inf, jnp.inf), inverse)


def _folded(d: Any, low: End, high: End) -> Array:
    low, high = _closed(low, high)
    low = jnp.maximum(low, 0)
    return log_sum(side_by_side(log_mass(d.base_dist, low, high), log_mass(d.base_dist, -high, -low)))


def _mixture(d: Any, low: End, high: End) -> Array:
    if type(d) is nd.MixtureSameFamily:
        parts = log_mass(d.component_distribution, *(None if end is None else end[..., None] for end in (low, high)))
    else:
        parts = side_by_side(*(log_mass(part, low, high) for part in d.component_distributions))
    return log_sum(label_weights(d.mixing_distribution) + parts)


def _point(at: Array, low: End, high: End) -> Array:
    first, last = _closed(low, high)
    return barrier((first <= at) & (last >= at))


def _zero_inflated(d: Any, low: End, high: End) -> Array:
    forced, free = zero_gate(d)
    return log_sum(side_by_side(forced + _point(0, low, high), free + log_mass(d.base_dist, low, high)))


def _hurdle(d: Any, low: End, high: End) -> Array:
    if not is_discrete(d.base_dist):
        return _zero_inflated(d, low, high)
    forced, free = zero_gate(d)
    above = log_mass(d.base_dist, 1 if low is None else jnp.maximum(low, 1), high) - log_chance_of_nonzero(d.base_dist)
    return log_sum(side_by_side(forced + _point(0, low, high), free + above))


def _summed(d: Any, low: End, high: End) -> Array:
    """Over all the values of a family that has few."""
    most = support_of(d).upper_bound
    if not is_known(most):
        raise ModelError(f"To be truncated or censored, {type(d).__name__} needs a total count that is plain data.")
    low, high = _closed(low, high)
    rank = max(len(d.batch_shape), low.ndim, high.ndim)
    values = np.arange(math.floor(np.max(most)) + 1).reshape(-1, *(1,) * rank)
    terms = DENSITIES[type(d)](d, np.minimum(values, np.asarray(most, int)))
    is_counted = functools.reduce(jnp.logical_and, (values >= low, values <= high, values <= most))
    return log_sum(jnp.moveaxis(jnp.where(is_counted, terms, -jnp.inf), 0, -1))


_COMPOUNDS: dict[type, Rule] = {
    nd.FoldedDistribution: _folded,
    **dict.fromkeys(TRUNCATED, truncated_mass),
    **dict.fromkeys(MIXTURES, _mixture),
    **dict.fromkeys(HURDLES, _hurdle),
    nd.Delta: lambda d, low, high: _point(d.v, low, high),
    **dict.fromkeys(ZERO_INFLATED, _zero_inflated),
    **dict.fromkeys((nd.CategoricalProbs, nd.CategoricalLogits, nd.OrderedLogistic, nd.BetaBinomial), _summed),
}
