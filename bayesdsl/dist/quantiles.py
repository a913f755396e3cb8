"""The point that has given log probabilities below and above it, however small either is."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from jax import lax
from jax.scipy.special import log_ndtr, ndtri

from bayesdsl.dist.masses import log_below, log_mass, log_sf, log_tails
from bayesdsl.dist.supports import support_of
from bayesdsl.dist.tails import Tails
from bayesdsl.numerics.arrays import Array


def quantile(d: Any, below: Array, above: Array) -> Array:
    """For an unwrapped distribution.

    The smaller of the two log probabilities, which has the digits, is the one used.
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
def _slope_of_standard_normal(tails: Tails, tangents: Tails) -> tuple[Array, Array]:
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
    under = -jnp.inf if low is None else log_below(d, low)
    over = -jnp.inf if high is None else log_sf(d, high)
    below, above = jnp.logaddexp(under, jnp.log(share) + log_kept), jnp.logaddexp(over, jnp.log1p(-share) + log_kept)
    return quantile(d, below, above)
