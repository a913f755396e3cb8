"""Many small integrals side by side, by adaptive quadrature (Liu and Pierce, 1994), at a cost that suits every draw.

Unlike `numerics/quadrature.py`, this gives no gradient, and takes its rule as an argument. So one compiled program
serves every level of accuracy.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.special import logsumexp, stdtrit

from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.optimize import NewtonState, row_derivatives
from bayesdsl.numerics.quadrature import Integrand, product_rule
from bayesdsl.numerics.small_matrices import eliminated

IMPOSSIBLE = -1e9
"""Stands for a log density of -inf. It can be subtracted from a sum again, and leave seven decimals of the rest."""
NEWTON_STEPS = 4
"""A typical number, for counting work."""
_SIDES = {1: (1, 7, 15, 29, 48, 128, 384), 2: (1, 5, 9, 15, 29, 48, 64), 3: (1, 3, 5, 7, 9, 13, 16)}
_POINTS = (1, 32, 128, 256, 1024, 2048, 4096)
LEVELS = len(_POINTS)
_FREEDOM = 10
_MOST_STEPS = 60
_SMALL_DECREMENT = 1e-3


class PaddedRule(NamedTuple):
    """For a function on all of space, in units of its standard deviation. Only the first `size` nodes count."""

    nodes: HostArray
    log_weights: HostArray
    size: HostArray


@functools.cache
def rule_at(level: int, width: int) -> PaddedRule:
    """A grid in few dimensions, and Sobol points in more. Level 0 is Laplace's method, which is exact for a Normal."""
    if not level or not width:
        nodes, log_weights = np.zeros((1, width)), np.zeros(1)
    elif width in _SIDES:
        nodes, log_weights = product_rule(width, _SIDES[width][level])
    else:
        from scipy.stats import qmc

        half = stdtrit(_FREEDOM, qmc.Sobol(width, rng=0).random(_POINTS[level] // 2))
        nodes = np.concatenate([half, -half])
        log_weights = (_FREEDOM + 1) / 2 * np.log1p(nodes**2 / _FREEDOM).sum(axis=1)
    log_weights = log_weights - logsumexp(log_weights - (nodes**2 + np.log(2 * np.pi)).sum(axis=1) / 2)
    spare = _POINTS[-1] - len(nodes)
    return PaddedRule(np.pad(nodes, ((0, spare), (0, 0))), np.pad(log_weights, (0, spare)), np.array(len(nodes)))


def floored(log_density: Array) -> Array:
    """NaN and +inf count as impossible too."""
    return jnp.where((log_density > IMPOSSIBLE) & (log_density < jnp.inf), log_density, IMPOSSIBLE)


def log_sum_of(term: Callable[[Array], Array], count: Array, size: int) -> Array:
    """Traced. Over `count` vectors of finite logs, of which only one is held at a time."""

    def added(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (highest, total), new = carry, term(k)
        ratio = jnp.exp(-jnp.abs(new - highest))
        return jnp.maximum(new, highest), jnp.where(new > highest, total * ratio + 1, total + ratio)

    highest, total = lax.fori_loop(0, count, added, (jnp.full(size, -jnp.inf), jnp.zeros(size)))
    return highest + jnp.log(total)


def log_integrals(integrand: Integrand, start: Array, rule: PaddedRule) -> Array:
    """Traced. One for each row of `start`, which is a point (integral, coordinate) near the mode."""

    def advance(carry: tuple[NewtonState, Array, Array]) -> tuple[NewtonState, Array, Array]:
        state, old_root, steps = carry
        value, gradient, precision = row_derivatives(integrand, state.trial)
        root = _inverse_root(precision)
        new = state.advanced(value, gradient, _times(root, (root * gradient[:, :, None]).sum(axis=1)))
        return new, jnp.where((new.log_density > state.log_density)[:, None, None], root, old_root), steps + 1

    def goes_on(carry: tuple[NewtonState, Array, Array]) -> Array:
        state, _, steps = carry
        return (steps == 0) | ((state.decrement > _SMALL_DECREMENT).any() & (steps < _MOST_STEPS))

    identity = jnp.broadcast_to(jnp.eye(start.shape[1]), (*start.shape, start.shape[1]))
    state, root, _ = lax.while_loop(goes_on, advance, (NewtonState.at(start), identity, 0))

    def at_node(k: Array) -> Array:
        return floored(integrand(state.point + _times(root, rule.nodes[k][None]))) + rule.log_weights[k]

    return log_sum_of(at_node, rule.size, len(start)) + jnp.log(_diagonal(root)).sum(axis=1)


def _times(matrices: Array, vectors: Array) -> Array:
    return (matrices * vectors[:, None]).sum(axis=2)


def _diagonal(matrices: Array) -> Array:
    return jax.vmap(jnp.diagonal)(matrices)


def _inverse_root(precision: Array) -> Array:
    """Upper triangular. Where the density is not concave, only the sizes of the curvatures along the axes are used."""
    width = precision.shape[1]
    identity = jnp.broadcast_to(jnp.eye(width), precision.shape)
    rows = eliminated(list(jnp.moveaxis(jnp.concatenate([precision, identity], axis=2), 0, -1)))
    root, sizes = jnp.stack(rows)[:, width:].T, jnp.abs(_diagonal(precision))
    along_axes = identity / jnp.sqrt(jnp.where((sizes > 0) & (sizes < jnp.inf), sizes, 1))[:, None]
    is_concave = jnp.isfinite(root).all(axis=(1, 2)) & (_diagonal(root) > 0).all(axis=1)
    return jnp.where(is_concave[:, None, None], root, along_axes)
