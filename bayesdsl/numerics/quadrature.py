"""Many small integrals side by side, by quadrature about the mode of each (Liu and Pierce, 1994).

A point is an array (integral, coordinate), and an integrand gives the log density of each of its rows.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve
from scipy.special import roots_hermitenorm

from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.elementary import finite_or_impossible, log_sum

Integrand = Callable[[Array], Array]

_MOST_HERMITE_NODES = 30
_MOST_STEPS = 100
_NEGLIGIBLE = 50.0
"""A node this far below the mode, in log density, is skipped: its gradient may overflow."""


class Rule(NamedTuple):
    """For a function on all of space, in units of its standard deviation."""

    nodes: HostArray
    log_weights: HostArray


def nodes_a_side(dimensions: int, level: int) -> int:
    """Each level has about eight times the nodes of the last."""
    return max(5 + 2 * level, round((128 * 8**level) ** (1 / dimensions)))


def product_rule(dimensions: int, count: int) -> Rule:
    """Gauss-Hermite where nodes are few. Else trapezoids that widen outwards, to reach heavy tails and other modes."""
    if count <= _MOST_HERMITE_NODES:
        nodes, weights = roots_hermitenorm(count)
        log_weights = np.log(weights) + nodes**2 / 2
    else:
        steps, width = np.linspace(-1, 1, count, retstep=True)
        reach = min(8, math.sqrt(count))
        nodes, log_weights = 2 * np.sinh(reach * steps), np.log(2 * reach * width * np.cosh(reach * steps))
    grid = np.indices((count,) * dimensions).reshape(dimensions, -1).T
    return Rule(nodes[grid], log_weights[grid].sum(axis=1))


def gaussian_integrals(integrand: Integrand, start: Array) -> Array:
    """Exact for a log density that is quadratic, where one Newton step reaches the mode."""
    gradient, curvature = _derivatives(integrand, start)
    root = jnp.linalg.cholesky(curvature)
    mode = start + cho_solve((root, True), gradient[..., None])[..., 0]
    return integrand(mode) + (math.log(2 * math.pi) / 2 - jnp.log(jnp.diagonal(root, axis1=1, axis2=2))).sum(axis=1)


def adaptive_integrals(integrand: Integrand, frozen: Integrand, start: Array, rule: Rule) -> Array:
    """`frozen` is the integrand with no gradient in its parameters. It places the nodes, which hardly matter."""
    mode, height, root = _modes(frozen, lax.stop_gradient(start))

    @jax.checkpoint
    def at(node: Array) -> Array:
        point = mode + root @ node
        counts = frozen(point) > height - _NEGLIGIBLE
        return jnp.where(counts, integrand(jnp.where(counts[:, None], point, mode)), -jnp.inf)

    return log_sum(lax.map(at, rule.nodes).T + rule.log_weights) + jnp.linalg.slogdet(root)[1]


def _derivatives(integrand: Integrand, point: Array) -> tuple[Array, Array]:
    """The gradient and minus the Hessian of each. No row reads another, so one product gives a column of them all."""
    gradient, product = jax.linearize(jax.grad(lambda point: integrand(point).sum()), point)
    column = jax.vmap(lambda axis: product(jnp.broadcast_to(axis, point.shape)), out_axes=2)
    return gradient, -column(jnp.eye(point.shape[1]))  # type: ignore[no-untyped-call]


def _modes(integrand: Integrand, start: Array) -> tuple[Array, Array, Array]:
    """Each mode, its height, and a root of the inverse curvature there. A step that fails is shortened."""

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        point, height, _, length, _, count = state
        gradient, curvature = (jnp.where(jnp.isfinite(each), each, 0) for each in _derivatives(integrand, point))
        root = _inverse_root(curvature)
        pull = (gradient[:, None] @ root)[:, 0] * length[:, None]
        trial = point + (root @ pull[..., None])[..., 0]
        reached = finite_or_impossible(integrand(trial))
        rises = reached > height
        point, length = (
            jnp.where(rises[:, None], trial, point),
            jnp.where(rises, jnp.minimum(4 * length, 1), length / 4),
        )
        return point, jnp.maximum(reached, height), root, length, jnp.abs(pull).max(), count + 1

    lowest, ones = jnp.full(len(start), -jnp.inf), jnp.ones(len(start))
    state = start, jnp.fmax(integrand(start), lowest), jnp.zeros((*start.shape, start.shape[1])), ones, jnp.inf, 0
    mode, height, root, *_ = lax.while_loop(lambda state: (state[4] > 1e-6) & (state[5] < _MOST_STEPS), advance, state)
    return mode, height, root


def _inverse_root(curvature: Array) -> Array:
    """With every eigenvalue made positive, at a unit diagonal so that units do not matter."""
    diagonal = jnp.abs(jnp.diagonal(curvature, axis1=1, axis2=2))
    scale = jnp.where(diagonal > 0, diagonal, 1) ** -0.5
    values, vectors = jnp.linalg.eigh(scale[:, :, None] * curvature * scale[:, None])
    return scale[:, :, None] * vectors * jnp.where(jnp.abs(values) > 1e-12, jnp.abs(values), 1)[:, None] ** -0.5
