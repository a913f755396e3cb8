"""Distances from f to g, any two scalar distributions, by sums or adaptive quadrature that JAX can trace."""

import contextlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesdsl.dist.scoring import log_terms, requirements
from bayesdsl.dist.supports import interval_of, support_of
from bayesdsl.numerics.arrays import Array, HostArray

_ROUNDS, _SPLITS = 18, 4  # each round halves the worst few panels
_LANDMARKS = np.array([0, 3, 12, 24, 35, 44, 47])  # ranks among a fixed set of variates
_LADDER = np.array([0.5, 1.5, 4.0, 12.0, 50.0, 700.0])  # from the outermost landmark to the end of the floats
_TERMS, _MOST_TERMS = 64, 10**7  # summed at once, and in all


def _clenshaw_curtis(panels: int) -> tuple[HostArray, HostArray]:
    """Nodes and weights on [0, 1]. They include the ends, so mass that hugs one is seen."""
    nodes = -np.cos(np.pi * np.arange(panels + 1) / panels)
    moments = np.eye(panels + 1)[0]
    return (nodes + 1) / 2, np.linalg.solve(np.polynomial.legendre.legvander(nodes, panels).T, moments)


_NODES, _WEIGHTS = _clenshaw_curtis(16)
_COARSE_WEIGHTS = _clenshaw_curtis(8)[1]


class _Panels(NamedTuple):
    stretch: Array
    """Which of the stretches between the ends of the two supports."""
    start: Array
    width: Array
    integral: Array
    error: Array
    surplus: Array
    """The mass of f less that of g."""


def integrated(f: Any, g: Any, distance: str) -> Array:
    return _summed(f, g, distance) if f.support.is_discrete else _quadrature(f, g, distance)


def _terms(f: Any, g: Any, x: Array, distance: str, log_slope: Array = 0.0) -> tuple[Array, Array, Array]:
    """The distance's integrand, and the two densities, in a coordinate in which x has this log slope."""
    log_f, log_g = (log_terms(each, x) + log_slope for each in (f, g))
    log_f, log_g = (jnp.where(each < jnp.inf, each, -jnp.inf) for each in (log_f, log_g))
    p, q = jnp.exp(log_f), jnp.exp(log_g)
    if distance == "kl":  # q - p adds up to 0, and leaves no term negative
        return jnp.where(p > 0, p * (log_f - log_g), 0) + q - p, p, q
    if distance == "hellinger":
        return (jnp.sqrt(p) - jnp.sqrt(q)) ** 2, p, q
    if distance == "l2":
        return jnp.where(p == q, 0, ((p - q) * jnp.exp(-log_slope / 2)) ** 2), p, q
    return jnp.abs(p - q) / 2, p, q


def _ends(distribution: Any) -> tuple[Array, Array]:
    low, high = interval_of(support_of(distribution)) or (None, None)
    return -np.inf if low is None else low, np.inf if high is None else high


def _bulk_start(distribution: Any) -> Array:
    """A whole number with no mass to speak of below it."""
    start: Array = jnp.nan
    with contextlib.suppress(NotImplementedError):
        start = jnp.floor(distribution.mean - 15 * jnp.sqrt(distribution.variance) - 30)
    return jnp.fmax(start, _ends(distribution)[0]).astype(float)


def _summed(f: Any, g: Any, distance: str) -> Array:
    first, last = jnp.minimum(_bulk_start(f), _bulk_start(g)), jnp.maximum(_ends(f)[1], _ends(g)[1])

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


def is_valid(distribution: Any) -> Array:
    """Whether its parameters are allowed."""
    return jnp.all(jnp.array([True, *(jnp.all(need.holds) for need in requirements(distribution))]))


def _quadrature(f: Any, g: Any, distance: str) -> Array:
    """Each stretch is mapped to the whole line, which tames heavy tails and poles at its ends."""
    ends = [*_ends(f), *_ends(g)]
    traced = any(isinstance(end, jax.core.Tracer) for end in ends)
    cuts = jnp.sort(jnp.array(ends, float)) if traced else jnp.asarray(np.unique(np.array(ends, float)))
    marks = jnp.stack([jnp.sort(each.sample(jax.random.key(0), (48,)))[_LANDMARKS] for each in (f, g)])
    centre, unit = marks[0, 3], marks[0, 4] - marks[0, 2]

    def by_kind(low: Array, high: Array, *forms: Array) -> Array:
        """Of the forms for a stretch with two ends, a lower, an upper, and none."""
        below, above = jnp.isfinite(low), jnp.isfinite(high)
        return jnp.where(below, jnp.where(above, forms[0], forms[1]), jnp.where(above, forms[2], forms[3]))

    def measured(stretch: Array, start: Array, width: Array) -> _Panels:
        low, high = cuts[stretch, None], cuts[stretch + 1, None]
        u = start[:, None] + width[:, None] * _NODES
        grown = jnp.exp(u)
        shrunk = jnp.minimum(grown, 1 / grown)
        inset = (high - low) * shrunk / (1 + shrunk)
        between = jnp.where(u < 0, low + inset, high - inset)
        x = by_kind(low, high, between, low + grown, high - 1 / grown, centre + unit * (grown - 1 / grown))
        slope = by_kind(low, high, inset / (1 + shrunk), grown, 1 / grown, unit * (grown + 1 / grown))
        terms, p, q = _terms(f, g, x, distance, jnp.log(slope))
        terms, surplus = (jnp.where((low < x) & (x < high) & (width[:, None] > 0), each, 0) for each in (terms, p - q))
        fine, coarse = width * (terms @ _WEIGHTS), width * (terms[:, ::2] @ _COARSE_WEIGHTS)
        # Where the densities cross, the two rules can agree by chance; the corner that is cut bounds the error.
        corner = width * jnp.minimum(jnp.maximum(surplus, 0) @ _WEIGHTS, jnp.maximum(-surplus, 0) @ _WEIGHTS)
        error = jnp.abs(fine - coarse) + (corner / 100 if distance in ("tv", "kolmogorov") else 0)
        return _Panels(stretch, start, width, fine, jnp.nan_to_num(error), width * (surplus @ _WEIGHTS))

    low, high = cuts[:-1, None], cuts[1:, None]
    x = marks.ravel()
    up, down = jnp.log(x - low), -jnp.log(high - x)
    knots = by_kind(low, high, up + down, up, down, jnp.arcsinh((x - centre) / (2 * unit)))
    inside = (low < x) & (x < high)
    spare = jnp.nan_to_num(jnp.nanmax(jnp.where(inside, knots, jnp.nan), axis=1, keepdims=True))
    knots = jnp.sort(jnp.where(inside, knots, spare), axis=1)
    reach = -np.log(np.finfo(knots.dtype).tiny) - 8
    knots = jnp.hstack([knots[:, :1] - _LADDER[::-1], knots, knots[:, -1:] + _LADDER]).clip(-reach, reach)
    stretches = jnp.repeat(jnp.arange(len(knots)), knots.shape[1] - 1)
    panels = measured(stretches, knots[:, :-1].ravel(), jnp.diff(knots, axis=1).ravel())

    def halve_worst(panels: _Panels, free: Array) -> tuple[_Panels, None]:
        worst = lax.top_k(panels.error.astype(jnp.float32), _SPLITS)[1]
        start, half = panels.start[worst], panels.width[worst] / 2
        halves = measured(jnp.tile(panels.stretch[worst], 2), jnp.hstack([start, start + half]), jnp.tile(half, 2))
        places = jnp.hstack([worst, free])
        return _Panels(*(old.at[places].set(new) for old, new in zip(panels, halves, strict=True))), None

    room = len(stretches) + np.arange(_ROUNDS * _SPLITS).reshape(_ROUNDS, _SPLITS)
    panels = lax.scan(halve_worst, _Panels(*(jnp.pad(field, (0, room.size)) for field in panels)), room)[0]
    if distance != "kolmogorov":
        return panels.integral.sum()
    return jnp.abs(jnp.cumsum(panels.surplus[jnp.lexsort((panels.start, panels.stretch))])).max()
