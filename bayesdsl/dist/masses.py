"""The log probability of an interval under any scalar distribution, and its quantiles, exact far into both tails."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from jax import lax
from jax.scipy.special import log_ndtr, ndtri

from bayesdsl.dist.densities import DENSITIES, TRUNCATED, label_weights, log_complement, side_by_side
from bayesdsl.dist.scoring import is_discrete, log_chance_of_nonzero, log_part, unvalidated, unwrap, zero_gate
from bayesdsl.dist.supports import (
    HURDLES,
    MIXTURES,
    ZERO_INFLATED,
    Derived,
    End,
    bounds_of,
    ends_of,
    hides_atoms,
    is_atom,
    is_known,
    overlap,
    point_within,
    support_of,
)
from bayesdsl.dist.tails import TAILS, Tails, by_own_cdf, normal_tails
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.elementary import barrier, log_sum

_Rule = Callable[[Any, End, End], Array]


def log_cdf(d: Any, x: Array) -> Array:
    """log P(X <= x), by element."""
    return log_mass(d, None, x)


def log_sf(d: Any, x: Array) -> Array:
    """log P(X > x), by element."""
    x = jnp.asarray(x, float)
    if hides_atoms(d):
        x = jnp.where(is_atom(d, x), _just_above(x), x)
    return log_mass(d, jnp.floor(x) + 1 if is_discrete(d) else x, None)


def _log_below(d: Any, x: Array) -> Array:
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


def rule_for(d: Any) -> _Rule:
    """Raises a `ModelError` for a distribution that has no distribution function."""
    base = unwrap(d).base
    family = type(base)
    if d.event_dim:
        raise ModelError(
            f"Only a scalar distribution can be truncated or censored, but this {family.__name__} has events of shape "
            f"{d.event_shape}. If that shape comes from .to_event(), truncate first and call .to_event() on the result."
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
        f"{family.__name__} has no distribution function (cdf), which truncation, censoring and survival curves need. "
        "Choose another family, or subclass this one and give it a `cdf` method."
    )


def _tails(d: Any, x: Array) -> Tails:
    """At any x. The family's formula sees only points inside the support, so no gradient is spoilt."""
    ends, (first, last) = ends_of(support_of(d)), bounds_of(support_of(d))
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
    forced, unforced = zero_gate(d)
    return log_sum(side_by_side(forced + _point(0, low, high), unforced + log_mass(d.base_dist, low, high)))


def _hurdle(d: Any, low: End, high: End) -> Array:
    if not is_discrete(d.base_dist):
        return _zero_inflated(d, low, high)
    forced, unforced = zero_gate(d)
    above = log_mass(d.base_dist, 1 if low is None else jnp.maximum(low, 1), high) - log_chance_of_nonzero(d.base_dist)
    return log_sum(side_by_side(forced + _point(0, low, high), unforced + above))


def _summed(d: Any, low: End, high: End) -> Array:
    """Over all the values of a family that has few."""
    most = support_of(d).upper_bound
    if not is_known(most):
        raise ModelError(
            f"To be truncated or censored, {type(d).__name__} needs a total count that is data, but this one depends "
            "on an unknown."
        )
    low, high = _closed(low, high)
    rank = max(len(d.batch_shape), low.ndim, high.ndim)
    values = np.arange(math.floor(np.max(most)) + 1).reshape(-1, *(1,) * rank)
    terms = DENSITIES[type(d)](d, np.minimum(values, np.asarray(most, int)))
    is_counted = functools.reduce(jnp.logical_and, (values >= low, values <= high, values <= most))
    return log_sum(jnp.moveaxis(jnp.where(is_counted, terms, -jnp.inf), 0, -1))


_COMPOUNDS: dict[type, _Rule] = {
    nd.FoldedDistribution: _folded,
    **dict.fromkeys(TRUNCATED, truncated_mass),
    **dict.fromkeys(MIXTURES, _mixture),
    **dict.fromkeys(HURDLES, _hurdle),
    nd.Delta: lambda d, low, high: _point(d.v, low, high),
    **dict.fromkeys(ZERO_INFLATED, _zero_inflated),
    **dict.fromkeys((nd.CategoricalProbs, nd.CategoricalLogits, nd.OrderedLogistic, nd.BetaBinomial), _summed),
}


def quantile_of_tails(d: Any, below: Array, above: Array) -> Array:
    """The point with these log probabilities below and above it, for an unwrapped distribution.

    The smaller of the two, which has the digits, is the one used.
    """
    return _CLOSED_FORMS.get(type(d), _bisected)(d, below, above)


@jax.custom_jvp
def standard_normal(below: Array, above: Array) -> Array:
    tail = jnp.minimum(below, above)
    is_near = tail > 0.8 * np.log(np.finfo(tail.dtype).tiny)
    z = jnp.where(is_near, ndtri(jnp.exp(tail)), -jnp.sqrt(-2 * tail))
    for _ in range(4):  # Newton steps on the log of the distribution function, where its value would underflow
        z = jnp.where(is_near, z, z - (log_ndtr(z) - tail) / (-z - 1 / z))
    return jnp.where(below < above, z, -z)


@standard_normal.defjvp
def _standard_normal_jvp(tails: Tails, tangents: Tails) -> tuple[Array, Array]:
    z = standard_normal(*tails)
    mills = jnp.exp(jnp.minimum(*tails) + (z**2 + np.log(2 * np.pi)) / 2)
    mills = jnp.where(jnp.abs(z) < 1e3, mills, 1 / jnp.abs(z + 1 / z))
    return z, mills * jnp.where(tails[0] < tails[1], tangents[0], -tangents[1])


def _log_hazard(below: Array, above: Array) -> Array:
    return jnp.where(below < -40, below, jnp.log(jnp.where(below < above, -jnp.log1p(-jnp.exp(below)), -above)))


def _bisected(d: Any, below: Array, above: Array) -> Array:
    """Halving the range of bit patterns finds any float in at most as many steps as it has bits."""
    is_discrete, kind = support_of(d).is_discrete, np.finfo(below.dtype)
    whole = np.dtype(f"int{kind.bits}")
    reach = np.array(2.0**kind.nmant if is_discrete else kind.max**0.5 / 1e3, below.dtype).view(whole)

    def number(rank: Array) -> Array:
        value = jnp.sign(rank).astype(below.dtype) * lax.bitcast_convert_type(jnp.abs(rank), below.dtype)
        return jnp.floor(value) if is_discrete else value

    def is_wide(bracket: tuple[Array, Array]) -> Array:
        short, enough = map(number, bracket) if is_discrete else bracket
        return (short + 1 < enough).any()

    def halve(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        short, enough = bracket
        middle = (short >> 1) + (enough >> 1) + (short & enough & 1)
        under, over = log_tails(d, number(middle))
        is_enough = jnp.where(below < above, under >= below, over <= above)
        return jnp.where(is_enough, short, middle), jnp.where(is_enough, middle, enough)

    start = jnp.full(below.shape, -reach), jnp.full(below.shape, reach)
    return number(lax.while_loop(is_wide, halve, start)[1])


_CLOSED_FORMS: dict[type, Callable[[Any, Array, Array], Array]] = {
    nd.Normal: lambda d, *tails: d.loc + d.scale * standard_normal(*tails),
    nd.LogNormal: lambda d, *tails: jnp.exp(d.loc + d.scale * standard_normal(*tails)),
    nd.Cauchy: lambda d, below, above: (
        d.loc + d.scale * jnp.where(below < above, -1, 1) / jnp.tan(np.pi * jnp.exp(jnp.minimum(below, above)))
    ),
    nd.Logistic: lambda d, below, above: d.loc + d.scale * (below - above),
    nd.Exponential: lambda d, *tails: jnp.exp(_log_hazard(*tails)) / d.rate,
    nd.Weibull: lambda d, *tails: d.scale * jnp.exp(_log_hazard(*tails) / d.concentration),
}


def between(d: Any, low: Array | None, high: Array | None, share: Array) -> Array:
    """The point with this share of the mass from `low` to `high` below it."""
    log_kept = log_mass(d, low, high)
    under = -jnp.inf if low is None else _log_below(d, low)
    over = -jnp.inf if high is None else log_sf(d, high)
    below, above = jnp.logaddexp(under, jnp.log(share) + log_kept), jnp.logaddexp(over, jnp.log1p(-share) + log_kept)
    return quantile_of_tails(d, below, above)
