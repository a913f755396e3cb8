"""Distances from f to g, two scalar distributions of one family, where a formula gives them."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as nd
from jax.scipy.special import ndtr, xlogy

from bayesdsl.numerics.arrays import Array

Distances = dict[str, Array]


def closed_forms(f: Any, g: Any) -> Distances:
    """Those that are known, by name. Compiling drops the ones that are not read."""
    return _FAMILIES[type(f)](f, g) if type(f) is type(g) and type(f) in _FAMILIES else {}


def _normal(f: Any, g: Any) -> Distances:
    shift, ratio = (g.loc - f.loc) / f.scale, g.scale / f.scale
    variance, excess, log_ratio = 1 + ratio**2, ratio**2 - 1, jnp.log(ratio)
    # The densities cross at the roots of a quadratic, taken in the form that survives equal scales.
    constant = shift**2 + 2 * ratio**2 * log_ratio
    pivot = -(shift + jnp.where(shift < 0, -1, 1) * jnp.sqrt(shift**2 + excess * constant))
    roots = pivot / jnp.where(excess == 0, 1, excess), -constant / jnp.where(pivot == 0, 1, pivot)
    far, near = (ndtr(root) - ndtr((root - shift) / ratio) for root in roots)
    far = jnp.where(excess == 0, 0, far)
    overlap = jnp.sqrt(8 / variance) * jnp.exp(-(shift**2) / (2 * variance))
    return {
        "kl": log_ratio + (shift**2 - excess) / (2 * ratio**2),
        "hellinger": -2 * jnp.expm1(-jnp.log1p((ratio - 1) ** 2 / (2 * ratio)) / 2 - shift**2 / (4 * variance)),
        "tv": jnp.abs(far - near),
        "kolmogorov": jnp.maximum(jnp.abs(far), jnp.abs(near)),
        "l2": (1 + 1 / ratio - overlap) / (2 * math.sqrt(math.pi) * f.scale),
    }


def _log_normal(f: Any, g: Any) -> Distances:
    return {name: value for name, value in _normal(f, g).items() if name != "l2"}


def _exponential(f: Any, g: Any) -> Distances:
    excess = (g.rate - f.rate) / f.rate
    ratio = jnp.minimum(f.rate, g.rate) / jnp.maximum(f.rate, g.rate)
    widest = (1 - ratio) * ratio ** (ratio / jnp.where(ratio == 1, 1, 1 - ratio))
    return {
        "kl": excess - jnp.log(g.rate / f.rate),
        "hellinger": 2 * (1 - jnp.sqrt(ratio)) ** 2 / (1 + ratio),
        "tv": widest,
        "kolmogorov": widest,
        "l2": (f.rate - g.rate) ** 2 / (2 * (f.rate + g.rate)),
    }


def _uniform(f: Any, g: Any) -> Distances:
    first, second = f.high - f.low, g.high - g.low
    shared = jnp.maximum(jnp.minimum(f.high, g.high) - jnp.maximum(f.low, g.low), 0)
    ends = jnp.array([f.low, f.high, g.low, g.high])
    gaps = jnp.clip((ends - f.low) / first, 0, 1) - jnp.clip((ends - g.low) / second, 0, 1)
    return {
        "kl": jnp.where((g.low <= f.low) & (f.high <= g.high), jnp.log(second / first), jnp.inf),
        "hellinger": 2 - 2 * shared / (jnp.sqrt(first) * jnp.sqrt(second)),
        "tv": 1 - shared / jnp.maximum(first, second),
        "kolmogorov": jnp.abs(gaps).max(),
        "l2": (first + second - 2 * shared) / first / second,
    }


def _poisson(f: Any, g: Any) -> Distances:
    return {
        "kl": _count_divergence(f.rate, g.rate),
        "hellinger": -2 * jnp.expm1(-((jnp.sqrt(f.rate) - jnp.sqrt(g.rate)) ** 2) / 2),
    }


def _bernoulli(f: Any, g: Any) -> Distances:
    p, q = jnp.array([f.probs, 1 - f.probs]), jnp.array([g.probs, 1 - g.probs])
    gap = jnp.abs(f.probs - g.probs)
    return {
        "kl": _count_divergence(p, q).sum(),
        "hellinger": ((jnp.sqrt(p) - jnp.sqrt(q)) ** 2).sum(),
        "tv": gap,
        "kolmogorov": gap,
        "l2": 2 * gap**2,
    }


def _count_divergence(p: Array, q: Array) -> Array:
    return xlogy(p, jnp.where(p == 0, 1, p / q)) - p + q


_FAMILIES: dict[type, Callable[[Any, Any], Distances]] = {
    nd.Normal: _normal,
    nd.LogNormal: _log_normal,
    nd.Exponential: _exponential,
    nd.Uniform: _uniform,
    nd.Poisson: _poisson,
    nd.BernoulliProbs: _bernoulli,
    nd.BernoulliLogits: _bernoulli,
}
