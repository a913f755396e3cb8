"""Distances between two distributions of one observation, or of a whole data set of independent rows.

A distance comes from a formula where the family has one, and else from a sum or from quadrature that JAX can trace.
"""

import contextlib
import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from jax import lax
from jax.scipy.special import digamma, gammaln, ndtr, xlogy

from bayesdsl.dist.densities import whiten
from bayesdsl.dist.scoring import Elements, is_valid, log_terms, requirements, unwrap
from bayesdsl.dist.supports import bounds_of, is_known, support_of
from bayesdsl.dist.truncated import at_cells
from bayesdsl.errors import ModelError
from bayesdsl.numerics import negative_binomial
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.quadrature import clenshaw_curtis, with_tails
from bayesdsl.numerics.transforms import IntervalMap

_LANDMARKS = np.array([0, 3, 12, 24, 35, 44, 47])  # ranks among a fixed set of variates
_TERMS, _MOST_TERMS = 64, 10**7  # summed at once, and in all
_ByDistance = dict[str, Array]

DataSet = Sequence[tuple[Any, Array]]
"""Independent parts, each with its distribution and the number of times that each of its rows counts."""


def between(first: DataSet, second: DataSet, distance: str) -> Array:
    if is_one_number(first):
        return _of_scalars(first[0][0], second[0][0], distance)
    total = summed_over_rows(first, second, distance)
    return total if distance == "kl" else -2 * jnp.expm1(-total)


def is_one_number(data: DataSet) -> bool:
    (law, weight), *others = data
    return not others and law.shape() == () and is_known(weight) and bool(weight == 1)


def has_formula(data: DataSet, distance: str) -> bool:
    bases = [unwrap(law).base for law, _ in data]
    return all(distance in _closed_forms(base, base, of_rows=not is_one_number(data)) for base in bases)


def summed_over_rows(first: DataSet, second: DataSet, distance: str) -> Array:
    """The Kullback-Leibler divergence; or for Hellinger's distance, Bhattacharyya's. Both add up over rows."""
    total = jnp.zeros(())
    for (f, weight), (g, _) in zip(first, second, strict=True):
        own, other = unwrap(f), unwrap(g)
        rows = _closed_forms(own.base, other.base, of_rows=True).get(distance)
        rows = _row_by_row(own, other, distance) if rows is None else rows
        for need in (*requirements(own.base), *requirements(other.base)):
            rows = jnp.where(need.holds, rows, jnp.nan)
        rows = jnp.broadcast_to(rows if distance == "kl" else -jnp.log1p(-jnp.minimum(rows, 2) / 2), own.shape)
        weight = jnp.reshape(weight, jnp.shape(weight) + (1,) * (f.event_dim - own.base.event_dim))
        total += jnp.where(True if own.mask is None else own.mask, weight * rows, 0).sum()
    return total


def _row_by_row(f: Elements, g: Elements, distance: str) -> Array:
    refusal = ModelError(
        f"Intrinsic has no way to compare two {type(f.base).__name__} distributions of a whole data set. Write the "
        "loss as a function (theta, action) of your own."
    )
    if f.base.event_dim:
        raise refusal
    cells = np.arange(math.prod(f.shape))
    try:
        leaves, structure = jax.tree.flatten([at_cells(each.base, f.shape, cells) for each in (f, g)])
    except NotImplementedError:
        raise refusal from None

    def of_row(row: Array) -> Array:
        own = [jnp.asarray(leaf)[row] if jnp.shape(leaf)[:1] == cells.shape else leaf for leaf in leaves]
        first, second = map(_unbatched, jax.tree.unflatten(structure, own))
        return _of_scalars(first, second, distance)

    return lax.map(of_row, cells).reshape(f.shape)


def _unbatched(law: Any) -> Any:
    """It has the parameters of one row, and still the batch shape of all."""
    if not isinstance(law, nd.Distribution):
        return type(law)(map(_unbatched, law)) if isinstance(law, list) else law
    row = copy.copy(law)
    vars(row).update({name: _unbatched(each) for name, each in vars(law).items()}, _batch_shape=law.batch_shape[1:])
    return row


def _of_scalars(f: Any, g: Any, distance: str) -> Array:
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


def _closed_forms(f: Any, g: Any, *, of_rows: bool = False) -> _ByDistance:
    """The distances that a formula gives, by name. Compiling drops the ones that are not read."""
    families = _FOR_ROWS if of_rows else _FAMILIES
    return families[type(f)](f, g) if type(f) is type(g) and type(f) in families else {}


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
    ends = jnp.array(jnp.broadcast_arrays(f.low, f.high, g.low, g.high))
    gaps = jnp.clip((ends - f.low) / first, 0, 1) - jnp.clip((ends - g.low) / second, 0, 1)
    return {
        "kl": jnp.where((g.low <= f.low) & (f.high <= g.high), jnp.log(second / first), jnp.inf),
        "hellinger": 2 - 2 * shared / (jnp.sqrt(first) * jnp.sqrt(second)),
        "tv": 1 - shared / jnp.maximum(first, second),
        "kolmogorov": jnp.abs(gaps).max(axis=0),
        "l2": (first + second - 2 * shared) / first / second,
    }


def _poisson(f: Any, g: Any) -> _ByDistance:
    return {
        "kl": _count_divergence(f.rate, g.rate),
        "hellinger": -2 * jnp.expm1(-((jnp.sqrt(f.rate) - jnp.sqrt(g.rate)) ** 2) / 2),
    }


def _negative_binomial(f: Any, g: Any) -> _ByDistance:
    return {"kl": negative_binomial.divergence(f.concentration, f.rate, g.concentration, g.rate)}


def _bernoulli(f: Any, g: Any) -> _ByDistance:
    gap = jnp.abs(f.probs - g.probs)
    return _of_chances(_two_chances(f), _two_chances(g)) | {"tv": gap, "kolmogorov": gap, "l2": 2 * gap**2}


def _two_chances(law: Any) -> list[Array]:
    """Of a success and of a failure. From logits, neither rounds to 0."""
    if "logits" in law.arg_constraints:
        return [jax.nn.sigmoid(law.logits), jax.nn.sigmoid(-law.logits)]
    return [law.probs, 1 - law.probs]


def _categorical(f: Any, g: Any) -> _ByDistance:
    p, q = (list(jnp.moveaxis(each.probs / each.probs.sum(-1, keepdims=True), -1, 0)) for each in (f, g))
    return _of_chances(p, q)


def _of_chances(first: Sequence[Array], second: Sequence[Array]) -> _ByDistance:
    pairs = list(zip(first, second, strict=True))
    return {
        "kl": sum(_count_divergence(p, q) for p, q in pairs),
        "hellinger": sum((jnp.sqrt(p) - jnp.sqrt(q)) ** 2 for p, q in pairs),
    }


def _trials(f: Any, g: Any) -> _ByDistance:
    """Binomial or multinomial. It is NaN where the numbers of trials differ."""
    count = jnp.where(f.total_count == g.total_count, f.total_count, jnp.nan)
    one = _categorical(f, g) if f.event_dim else _of_chances(_two_chances(f), _two_chances(g))
    return _from_affinity(count * one["kl"], count * jnp.log1p(-one["hellinger"] / 2))


def _from_affinity(divergence: Array, log_affinity: Array) -> _ByDistance:
    """The affinity is the integral of the root of the product of the densities."""
    return {"kl": divergence, "hellinger": -2 * jnp.expm1(log_affinity)}


def _gamma(f: Any, g: Any) -> _ByDistance:
    def log_normaliser(shape: Array, rate: Array) -> Array:
        return gammaln(shape) - shape * jnp.log(rate)

    a, b, c, d = f.concentration, f.rate, g.concentration, g.rate
    own, other = log_normaliser(a, b), log_normaliser(c, d)
    divergence = other - own + (a - c) * (digamma(a) - jnp.log(b)) + (d - b) * a / b
    return _from_affinity(divergence, log_normaliser((a + c) / 2, (b + d) / 2) - (own + other) / 2)


def _multivariate_normal(f: Any, g: Any) -> _ByDistance:
    def log_volume(root: Array) -> Array:
        return jnp.log(jnp.diagonal(root, axis1=-2, axis2=-1)).sum(-1)

    def squares(root: Array, x: Array) -> Array:
        return jnp.square(whiten(root, x)).sum(-1)

    first, second, shift = f.scale_tril, g.scale_tril, (f.loc - g.loc) * jnp.ones(f.event_shape)
    middle = jnp.linalg.cholesky((first @ first.mT + second @ second.mT) / 2)
    spread = squares(second[..., None, :, :], first.mT).sum(-1) - f.event_shape[0]
    return _from_affinity(
        log_volume(second) - log_volume(first) + (spread + squares(second, shift)) / 2,
        (log_volume(first) + log_volume(second)) / 2 - log_volume(middle) - squares(middle, shift) / 8,
    )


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
    nd.Gamma: _gamma,
    **dict.fromkeys(negative_binomial.NEGATIVE_BINOMIALS, _negative_binomial),
    nd.MultivariateNormal: _multivariate_normal,
    **dict.fromkeys((nd.CategoricalProbs, nd.CategoricalLogits, nd.OrderedLogistic), _categorical),
}
_FOR_ROWS = _FAMILIES | dict.fromkeys(
    (nd.BinomialProbs, nd.BinomialLogits, nd.MultinomialProbs, nd.MultinomialLogits), _trials
)
"""In a data set the trials are part of the design. For one number, theta may be the number of trials."""
