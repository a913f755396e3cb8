"""Fisher information as a JAX function of theta, for use inside a sampler."""

import contextlib
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesdsl.dist.derived import Derived
from bayesdsl.dist.scoring import unwrap
from bayesdsl.dist.supports import ends_of, support_of
from bayesdsl.information.family import Family
from bayesdsl.numerics.arrays import Array

_COUNT = 384
_LINE = np.linspace(-1, 1, _COUNT)


def traced_information(family: Family, theta: Array) -> Array:
    """By formula, or on fixed nodes laid around each element's mean. Check the latter against `exact_information`."""
    if family.has_formula:
        return family.formula(theta)
    elements = family.near(lax.stop_gradient(theta), jnp.zeros(family.size))
    spread = (slice(None), *(None,) * len(elements.shape))
    x, weights = (_whole_nodes if elements.base.is_discrete else _real_nodes)(elements.base, spread)
    scores, logs = family.scored(theta, x)
    is_counted = (logs > -600) & (weights > 0)
    lines = jnp.where(is_counted[..., None], scores, 0)
    weighted = lines * (jnp.exp(jnp.where(is_counted, logs, 0)) * weights)[..., None]
    return weighted.reshape(-1, family.size).T @ lines.reshape(-1, family.size)


def _centre_and_spread(base: Any) -> tuple[Array, Array]:
    """The mean and standard deviation; without them, the location and scale of what it was made from."""
    inner = unwrap(base.base_dist).base if isinstance(base, Derived) else base
    centre, spread = getattr(inner, "loc", 1.0), getattr(inner, "scale", 1.0)
    with contextlib.suppress(NotImplementedError):
        mean, variance = (
            base.rough_moment(name) if isinstance(base, Derived) else getattr(base, name)
            for name in ("mean", "variance")
        )
        is_known = jnp.isfinite(mean) & jnp.isfinite(variance)
        return jnp.where(is_known, mean, centre), jnp.where(is_known, jnp.sqrt(variance), spread)
    return centre, spread


def _real_nodes(base: Any, spread: Any) -> tuple[Array, Array]:
    """The trapezoid rule, after a change of variable that thins the nodes out towards the ends of the support."""
    centre, sd = _centre_and_spread(base)
    low, high = ends_of(support_of(base))
    reach = 14 if low is None and high is None else 5
    u, step = np.sinh(reach * _LINE)[spread], np.cosh(reach * _LINE)[spread] * reach * 2 / (_COUNT - 1)
    if low is None and high is None:
        return centre + sd * u, sd * step
    if low is None or high is None:
        end: Array = high if low is None else low
        sign = -1 if low is None else 1
        distance = jnp.maximum(sign * (centre - end), sd / 100)
        unit = jnp.minimum(sd / distance, 1)
        inset = distance * jnp.exp(unit * u)
        return end + sign * inset, inset * unit * step
    below = jnp.clip((centre - low) / (high - low), 1e-6, 1 - 1e-6)
    unit = jnp.minimum(sd / (high - low) / (below * (1 - below)), 1)
    share = 1 / (1 + (1 / below - 1) * jnp.exp(-unit * u))
    return low + (high - low) * share, (high - low) * share * (1 - share) * unit * step


def _whole_nodes(base: Any, spread: Any) -> tuple[Array, Array]:
    """Every whole number where the mass is narrow, and ever longer strides where it is wide."""
    low, high = ends_of(support_of(base))
    if (most := _few(base)) is not None:
        return np.arange(most + 1.0)[spread], 1.0
    centre, sd = _centre_and_spread(base)
    first = jnp.maximum(jnp.floor(centre - 10 * sd), -np.inf if low is None else low)
    length = jnp.minimum(centre + sd * (12 + 20 * sd / (abs(centre) + 1)), np.inf if high is None else high) - first
    ranks = np.arange(-1.0, _COUNT + 1)[spread]
    x = first + ranks + jnp.floor(jnp.maximum(length - _COUNT, 0) * (ranks.clip(0) / _COUNT) ** 4)
    return x[1:-1], (x[2:] - x[:-2]) / 2


def _few(base: Any) -> int | None:
    """The greatest value of a family with a short, fixed list of them."""
    low, high = ends_of(support_of(base))
    return high if isinstance(low, int) and isinstance(high, int) and low >= 0 and high < _COUNT else None
