"""Intrinsic losses (Robert, 1996): distances between the distributions that theta and the action give to the data.

A distance comes from a formula where the family has one, and else from a sum or from quadrature that JAX can trace.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from jax import lax
from jax.scipy.special import ndtr, xlogy

from bayesdsl.dist.scoring import check_family, check_member, is_valid, log_terms, unvalidated, unwrap
from bayesdsl.dist.supports import bounds_of, support_of
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import Array, HostArray, float64
from bayesdsl.numerics.batching import map_batches
from bayesdsl.numerics.quadrature import clenshaw_curtis, with_tails
from bayesdsl.numerics.transforms import IntervalMap

_LANDMARKS = np.array([0, 3, 12, 24, 35, 44, 47])  # ranks among a fixed set of variates
_TERMS, _MOST_TERMS = 64, 10**7  # summed at once, and in all
_ByDistance = dict[str, Array]
_DISTANCES = ("kl", "hellinger", "tv", "kolmogorov", "l2")
BLOCK = 64
"""Pairs that are integrated in one call, so that one compiled shape serves all."""


@dataclass(frozen=True)
class Intrinsic:
    """A distance from `family(theta)` to `family(action)`. It is NaN where either has a parameter that is not allowed.

    Args:
        family: A function from theta to a scalar distribution. If it reads a vector, that is the last axis of theta and
            of the action.
        distance: `"kl"`, `"hellinger"`, `"tv"`, `"kolmogorov"` or `"l2"`. Hellinger's (from 0 to 2) and L2 are squared.

    Example:
        >>> print(bd.loss.Intrinsic(dist.Normal, "kl")(theta=0, action=2))
        2.0
    """

    family: Callable[[Any], Any]
    distance: str

    def __post_init__(self) -> None:
        check_family(self.family)
        if not isinstance(self.distance, str) or self.distance not in _DISTANCES:
            raise ModelError(f"Intrinsic does not know the distance {self.distance!r}. Use one of {_DISTANCES}.")

    def __call__(self, theta: Any, action: Any) -> Any:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((theta, action))):
            theta, action = jnp.asarray(theta, float), jnp.asarray(action, float)
            signature = "(k),(k)->()" if self.reads_vector(theta) else "(),()->()"
            return jnp.vectorize(self._of_one_pair, signature=signature)(theta, action)
        with float64():
            theta, action = np.broadcast_arrays(np.asarray(theta, np.float64), np.asarray(action, np.float64))
            if not theta.size:
                return np.zeros(theta.shape)
            rank = theta.ndim - self.reads_vector(theta)
            rows = (-1, *theta.shape[rank:])
            return self.of_pairs(theta.reshape(rows), action.reshape(rows)).reshape(theta.shape[:rank])[()]

    def __repr__(self) -> str:
        return f"Intrinsic({getattr(self.family, '__name__', self.family)}, {self.distance!r})"

    def reads_vector(self, theta: Array) -> bool:
        """Whether the family takes the whole last axis of `theta` as its parameter."""
        failure = None
        for rank in range(min(theta.ndim, 1) + 1):
            try:
                with unvalidated():
                    member = self.family(theta[(0,) * (theta.ndim - rank)])
            except (TypeError, IndexError, ValueError, AssertionError) as error:
                failure = error
                continue
            check_member(member)
            if member.shape() == ():
                return bool(rank)
        cause = f"it raised {failure!r}" if failure else f"it gave one of shape {member.shape()}"
        raise ModelError(
            f"family must turn one number, or one vector, into a scalar distribution; for theta of shape {theta.shape} "
            f"{cause}. Give the distribution of a single observation, as in lambda t: dist.Normal(t[0], t[1])."
        ) from failure

    def has_formula(self, theta: HostArray) -> bool:
        """Whether many pairs like this one value of theta cost next to nothing."""
        return self._way(theta.shape) == "formula"

    def of_pairs(self, theta: HostArray, action: HostArray) -> HostArray:
        """The loss for each row of two arrays of one shape."""
        way = self._way(theta.shape[1:])
        if way == "formula":
            return np.asarray(self._compiled(theta, action))
        if way == "untraced":
            with unvalidated():
                pairs = zip(map(self.family, theta), map(self.family, action), strict=True)
                return np.array([_compiled_between(f, g, self.distance) for f, g in pairs])
        return np.asarray(map_batches(lambda rows: self._compiled(theta[rows], action[rows]), len(theta), BLOCK))

    @unvalidated()
    def _of_one_pair(self, theta: Array, action: Array) -> Array:
        return _between(self.family(theta), self.family(action), self.distance)

    @cached_property
    def _compiled(self) -> Any:
        return jax.jit(jax.vmap(self._of_one_pair))

    @cached_property
    def _way(self) -> Callable[[tuple[int, ...]], str]:
        @unvalidated()
        def formulas(theta: Array) -> dict[str, Array]:
            member = unwrap(self.family(theta)).base
            return _closed_forms(member, member)

        @cache
        def way(shape: tuple[int, ...]) -> str:
            try:
                return "formula" if self.distance in jax.eval_shape(formulas, np.ones(shape)) else "integral"
            except TypeError:  # written with NumPy, `math` or `if`
                return "untraced"

        return way


def _between(f: Any, g: Any, distance: str) -> Array:
    f, g = unwrap(f).base, unwrap(g).base
    known = _closed_forms(f, g)
    value = (
        known[distance] if distance in known else (_summed if f.support.is_discrete else _quadrature)(f, g, distance)
    )
    return jnp.where(is_valid(f) & is_valid(g), jnp.maximum(value, 0), jnp.nan)


def _terms(f: Any, g: Any, x: Array, distance: str, log_jacobian: Array = 0.0) -> tuple[Array, Array, Array]:
    """The distance's integrand, and the two densities, in a coordinate in which x has this log Jacobian."""
    log_f, log_g = (log_terms(each, x) + log_jacobian for each in (f, g))
    log_f, log_g = (jnp.where(each < jnp.inf, each, -jnp.inf) for each in (log_f, log_g))
    p, q = jnp.exp(log_f), jnp.exp(log_g)
    if distance == "kl":  # q - p adds up to 0, and leaves no term negative
        return jnp.where(p > 0, p * (log_f - log_g), 0) + q - p, p, q
    if distance == "hellinger":
        return (jnp.sqrt(p) - jnp.sqrt(q)) ** 2, p, q
    if distance == "l2":
        return jnp.where(p == q, 0, ((p - q) * jnp.exp(-log_jacobian / 2)) ** 2), p, q
    return jnp.abs(p - q) / 2, p, q


def _bulk_start(distribution: Any) -> Array:
    """A whole number with no mass to speak of below it."""
    start: Array = jnp.nan
    with contextlib.suppress(NotImplementedError):
        start = jnp.floor(distribution.mean - 15 * jnp.sqrt(distribution.variance) - 30)
    return jnp.fmax(start, bounds_of(support_of(distribution))[0]).astype(float)


def _summed(f: Any, g: Any, distance: str) -> Array:
    first, last = (
        jnp.minimum(_bulk_start(f), _bulk_start(g)),
        jnp.maximum(bounds_of(support_of(f))[1], bounds_of(support_of(g))[1]),
    )

    def add(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, total, mass_f, mass_g, widest, _ = state
        terms, p, q = _terms(f, g, first + count + jnp.arange(_TERMS), distance)
        widest = jnp.maximum(widest, jnp.abs(mass_f - mass_g + jnp.cumsum(p - q)).max())
        count, mass_f, mass_g = count + _TERMS, mass_f + p.sum(), mass_g + q.sum()
        spent = (jnp.minimum(mass_f, mass_g) > 1 - 1e-4) & ((p + q).sum() * count < 1e-11)
        return count, total + terms.sum(), mass_f, mass_g, widest, spent | (first + count > last)

    start = (*jnp.zeros(5), ~(is_valid(f) & is_valid(g)))
    _, total, _, _, widest, done = lax.while_loop(lambda state: ~state[5] & (state[0] < _MOST_TERMS), add, start)
    return jnp.where(done, widest if distance == "kolmogorov" else total, jnp.nan)


def _quadrature(f: Any, g: Any, distance: str) -> Array:
    """Each stretch is mapped to the whole line, which tames heavy tails and poles at its ends."""
    ends = [*bounds_of(support_of(f)), *bounds_of(support_of(g))]
    traced = any(isinstance(end, jax.core.Tracer) for end in ends)
    cuts = jnp.sort(jnp.array(ends, float)) if traced else jnp.asarray(np.unique(np.array(ends, float)))
    marks = jnp.stack([jnp.sort(each.sample(jax.random.key(0), (48,)))[_LANDMARKS] for each in (f, g)])

    def stretch(row: Array) -> IntervalMap:
        return IntervalMap(cuts[row, None], cuts[row + 1, None], marks[0, 3], 2 * (marks[0, 4] - marks[0, 2]))

    def integrand(row: Array, u: Array) -> tuple[Array, Array]:
        line = stretch(row)
        x = line.constrain(u)
        terms, p, q = _terms(f, g, x, distance, line.log_jacobian(u))
        inside = (line.low < x) & (x < line.high)
        return jnp.where(inside, terms, 0), jnp.where(inside, p - q, 0)

    knots = stretch(np.arange(len(cuts) - 1)).unconstrain(marks.ravel())
    knots = jnp.where(jnp.isfinite(knots), knots, jnp.nan)  # those outside a stretch repeat its last knot
    knots = jnp.sort(jnp.where(jnp.isnan(knots), jnp.nan_to_num(jnp.nanmax(knots, axis=1, keepdims=True)), knots))
    panels = clenshaw_curtis(integrand, with_tails(knots), has_kinks=distance in ("tv", "kolmogorov"))
    if distance != "kolmogorov":
        return panels.integral.sum()
    return jnp.abs(jnp.cumsum(panels.signed_integral[jnp.lexsort((panels.left, panels.row))])).max()


def _closed_forms(f: Any, g: Any) -> _ByDistance:
    """The distances that a formula gives, by name. Compiling drops the ones that are not read."""
    return _FAMILIES[type(f)](f, g) if type(f) is type(g) and type(f) in _FAMILIES else {}


def _normal(f: Any, g: Any) -> _ByDistance:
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


def _log_normal(f: Any, g: Any) -> _ByDistance:
    return {name: value for name, value in _normal(f, g).items() if name != "l2"}


def _exponential(f: Any, g: Any) -> _ByDistance:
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


def _uniform(f: Any, g: Any) -> _ByDistance:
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


def _poisson(f: Any, g: Any) -> _ByDistance:
    return {
        "kl": _count_divergence(f.rate, g.rate),
        "hellinger": -2 * jnp.expm1(-((jnp.sqrt(f.rate) - jnp.sqrt(g.rate)) ** 2) / 2),
    }


def _bernoulli(f: Any, g: Any) -> _ByDistance:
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


_FAMILIES: dict[type, Callable[[Any, Any], _ByDistance]] = {
    nd.Normal: _normal,
    nd.LogNormal: _log_normal,
    nd.Exponential: _exponential,
    nd.Uniform: _uniform,
    nd.Poisson: _poisson,
    nd.BernoulliProbs: _bernoulli,
    nd.BernoulliLogits: _bernoulli,
}


_compiled_between = jax.jit(_between, static_argnames="distance")
