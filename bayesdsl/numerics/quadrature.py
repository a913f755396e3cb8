"""Numerical integration: fixed rules, and three adaptive methods.

- `subdivide` splits panels on the host until each is resolved.
- `clenshaw_curtis` does the same with a fixed amount of work, so that JAX can trace it (Clenshaw and Curtis, 1960).
- `adaptive_integrals` takes many small integrals side by side, each about its mode (Liu and Pierce, 1994).
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve
from scipy.special import roots_hermitenorm

from bayesdsl.numerics.arrays import Array, HostArray, namespace
from bayesdsl.numerics.elementary import log_sum
from bayesdsl.numerics.optimize import maximize_rows, row_derivatives

Integrand = Callable[[Array], Array]
"""The log density of each row of a point, which is an array (integral, coordinate)."""

_TAIL_STEPS = np.array([0.5, 1.5, 4.0, 12.0, 50.0, 700.0])  # from the outermost knot to the end of the floats
_TRACED_ROUNDS, _TRACED_SPLITS = 18, 4  # each round halves the worst few panels
_MOST_HERMITE_NODES = 30
_NEGLIGIBLE = 50.0
"""A node this far below the mode, in log density, is skipped: its gradient may overflow."""


def gauss_legendre(left: HostArray, right: HostArray, count: int) -> tuple[HostArray, HostArray]:
    """The nodes and the weights of each panel, along a last axis."""
    nodes, weights = _legendre_rule(count)
    half = (right / 2 - left / 2)[:, None]
    return left[:, None] + half * (1 + nodes), half * weights


def sinh_trapezoid(count: int, reach: float) -> tuple[HostArray, HostArray]:
    """The nodes and weights of trapezoids that widen outwards, as far as sinh(`reach`) each way."""
    steps, width = np.linspace(-reach, reach, count, retstep=True)
    return np.sinh(steps), width * np.cosh(steps)


def with_tails(knots: Array) -> Array:
    """Sorted unconstrained knots along a last axis, and ever sparser ones beyond, as far as exp(knot) is a float."""
    xp, reach = namespace(knots), -np.log(np.finfo(knots.dtype).tiny) - 8
    return xp.concatenate([knots[..., :1] - _TAIL_STEPS[::-1], knots, knots[..., -1:] + _TAIL_STEPS], -1).clip(
        -reach, reach
    )


class Panels(NamedTuple):
    """The parts that `subdivide` ends with, in no order."""

    left: HostArray
    right: HostArray
    values: HostArray
    origin: HostArray
    """Which of the first panels each is a part of."""
    is_resolved: bool
    """Whether none is left rough."""


def subdivide(
    left: HostArray,
    right: HostArray,
    evaluate: Callable[[HostArray, HostArray], HostArray],
    is_rough: Callable[[HostArray, HostArray, HostArray], HostArray],
    *,
    cuts: Callable[[HostArray, HostArray], list[HostArray]] = lambda left, right: [left / 2 + right / 2],
    most_splits: int,
    most_rounds: int = 1000,
) -> Panels:
    """Splits the rough panels at their `cuts`, round by round. It gives up where a round needs too many splits.

    `evaluate` gives a row of values for each new panel, in one call a round. `is_rough` is shown all the panels with
    their values, so it can weigh each error against the whole integral.
    """
    values, origin, most_splits = evaluate(left, right), np.arange(len(left)), max(most_splits, len(left))
    for _ in range(most_rounds):
        rough = is_rough(left, right, values)
        if not 0 < np.count_nonzero(rough) <= most_splits:
            break
        knots = [left[rough], *cuts(left[rough], right[rough]), right[rough]]
        starts, stops = np.concatenate(knots[:-1]), np.concatenate(knots[1:])
        parts = starts, stops, evaluate(starts, stops), np.tile(origin[rough], len(knots) - 1)
        left, right, values, origin = (
            np.concatenate([old[~rough], new]) for old, new in zip((left, right, values, origin), parts, strict=True)
        )
    return Panels(left, right, values, origin, not rough.any())


class TracedPanels(NamedTuple):
    """The parts that `clenshaw_curtis` ends with, in no order."""

    row: Array
    """Of the knots."""
    left: Array
    width: Array
    integral: Array
    signed_integral: Array
    error: Array


def clenshaw_curtis(
    integrand: Callable[[Array, Array], tuple[Array, Array]], knots: Array, *, has_kinks: bool
) -> TracedPanels:
    """The integrals between the knots of each row, with the worst panels halved a fixed number of times.

    `integrand(row, x)` gives two functions at the nodes (panel, node): the one whose error counts, and a signed one.
    With `has_kinks`, the first has a kink wherever the second changes sign.
    """
    (nodes, weights), (_, coarse_weights) = _clenshaw_curtis_rule(16), _clenshaw_curtis_rule(8)

    def evaluate(row: Array, left: Array, width: Array) -> TracedPanels:
        both = integrand(row, left[:, None] + width[:, None] * nodes)
        values, signed = (jnp.where(width[:, None] > 0, width[:, None] * each, 0) for each in both)
        error = jnp.abs(values @ weights - values[:, ::2] @ coarse_weights)
        if has_kinks:  # there the two rules can agree by chance; the corner that is cut bounds the error
            error += jnp.minimum(jnp.maximum(signed, 0) @ weights, jnp.maximum(-signed, 0) @ weights) / 100
        return TracedPanels(row, left, width, values @ weights, signed @ weights, jnp.nan_to_num(error))

    def halve_worst(panels: TracedPanels, spare: Array) -> tuple[TracedPanels, None]:
        worst = lax.top_k(panels.error.astype(jnp.float32), _TRACED_SPLITS)[1]
        left, half = panels.left[worst], panels.width[worst] / 2
        halves = evaluate(jnp.tile(panels.row[worst], 2), jnp.hstack([left, left + half]), jnp.tile(half, 2))
        return jax.tree.map(lambda old, new: old.at[jnp.hstack([worst, spare])].set(new), panels, halves), None

    rows = jnp.repeat(jnp.arange(len(knots)), knots.shape[1] - 1)
    first = evaluate(rows, knots[:, :-1].ravel(), jnp.diff(knots, axis=1).ravel())
    spare = len(rows) + np.arange(_TRACED_ROUNDS * _TRACED_SPLITS).reshape(_TRACED_ROUNDS, _TRACED_SPLITS)
    return lax.scan(halve_worst, TracedPanels(*(jnp.pad(field, (0, spare.size)) for field in first)), spare)[0]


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
        nodes, weights = sinh_trapezoid(count, min(8, math.sqrt(count)))
        nodes, log_weights = 2 * nodes, np.log(2 * weights)
    grid = np.indices((count,) * dimensions).reshape(dimensions, -1).T
    return Rule(nodes[grid], log_weights[grid].sum(axis=1))


def gaussian_integrals(integrand: Integrand, start: Array) -> Array:
    """Exact for a log density that is quadratic, where one Newton step reaches the mode."""
    _, gradient, precision = row_derivatives(integrand, start)
    root = jnp.linalg.cholesky(precision)
    mode = start + cho_solve((root, True), gradient[..., None])[..., 0]
    return integrand(mode) + (math.log(2 * math.pi) / 2 - jnp.log(jnp.diagonal(root, axis1=1, axis2=2))).sum(axis=1)


def adaptive_integrals(integrand: Integrand, frozen: Integrand, start: Array, rule: Rule) -> Array:
    """`frozen` is the integrand with no gradient in its parameters. It places the nodes, which hardly matter."""
    mode, highest, root = maximize_rows(frozen, lax.stop_gradient(start))

    @jax.checkpoint
    def at(node: Array) -> Array:
        point = mode + root @ node
        counts = frozen(point) > highest - _NEGLIGIBLE
        return jnp.where(counts, integrand(jnp.where(counts[:, None], point, mode)), -jnp.inf)

    return log_sum(lax.map(at, rule.nodes).T + rule.log_weights) + jnp.linalg.slogdet(root)[1]


@functools.cache
def _legendre_rule(count: int) -> tuple[HostArray, HostArray]:
    return np.polynomial.legendre.leggauss(count)


def _clenshaw_curtis_rule(degree: int) -> tuple[HostArray, HostArray]:
    """Nodes and weights on [0, 1]. They include the ends, so mass that hugs one is seen."""
    nodes = -np.cos(np.pi * np.arange(degree + 1) / degree)
    return (nodes + 1) / 2, np.linalg.solve(np.polynomial.legendre.legvander(nodes, degree).T, np.eye(degree + 1)[0])
