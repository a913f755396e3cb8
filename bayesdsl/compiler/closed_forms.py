"""The families that a full conditional can come from: how to draw from each, and its density."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax.scipy.special import gammaln, multigammaln

from bayesdsl.dist import variates
from bayesdsl.dist.sticks import from_breaks, remaining
from bayesdsl.graph.jaxprs import apply
from bayesdsl.graph.node import Node
from bayesdsl.language.statements import Site
from bayesdsl.numerics.arrays import HUGE, TINY, Array
from bayesdsl.numerics.noise import Noise


@dataclass(frozen=True)
class Family:
    name: str
    draw: Callable[..., Array]
    """Of noise and the parameters."""
    log_density: Callable[..., Array]
    """Of a value in the support and the parameters, by element."""
    power: float | None = None
    """For a Gamma: the power of the site that has that law."""


@dataclass(frozen=True)
class Conditional:
    """A site's full conditional: independent elements, with parameters at the site's batch shape."""

    site: Site
    family: Family
    parameters: tuple[Node, ...]

    def log_density(self) -> Node:
        found: Node = apply(self.family.log_density, self.site.variable, *self.parameters)
        return found


def powered_gamma(power: float, *, shape_above_one: bool) -> Family:
    """The law of x where x^power is Gamma(shape, rate)."""

    def draw(noise: Noise, shape: Array, rate: Array) -> Array:
        value = variates.gamma_above_one(noise, shape) / rate if shape_above_one else variates.gamma(noise, shape, rate)
        return jnp.clip(value ** (1 / power) if power != -1 else 1 / value, TINY, HUGE)

    def log_density(x: Array, shape: Array, rate: Array) -> Array:
        constant = shape * jnp.log(rate) - gammaln(shape) + jnp.log(abs(power))
        return (shape * power - 1) * jnp.log(x) - rate * x**power + constant

    name = {1: "Gamma", -1: "inverse Gamma"}.get(power, f"Gamma (of its power {power:g})")  # type: ignore[call-overload]
    return Family(name, draw, log_density, power)


def _wishart_density(sign: int, x: Array, freedom: Array, squares: Array) -> Array:
    size = x.shape[-1]
    log_det, log_det_squares = (
        2 * jnp.log(jnp.linalg.cholesky(m).diagonal(axis1=-2, axis2=-1)).sum(-1) for m in (x, squares)
    )
    trace = ((x if sign > 0 else jnp.linalg.inv(x)) * squares).sum((-2, -1))
    constant = freedom * (log_det_squares - size * jnp.log(2)) / 2 - multigammaln(freedom / 2, size)
    return (sign * freedom - size - 1) / 2 * log_det - trace / 2 + constant


def _draw_sticks(noise: Noise, taken: Array, left: Array) -> Array:
    logs = variates.log_gamma(noise, jnp.stack([taken, left]))
    return from_breaks(*(logs - jnp.logaddexp(logs[0], logs[1])))


def _sticks_density(x: Array, taken: Array, left: Array) -> Array:
    rest = jnp.log(remaining(x))
    shares = (taken - 1) * (jnp.log(x[..., :-1]) - rest[..., :-1]) + (left - 1) * (rest[..., 1:] - rest[..., :-1])
    return (shares - rest[..., :-1] + gammaln(taken + left) - gammaln(taken) - gammaln(left)).sum(-1)


STICKS = Family("stick-breaking", _draw_sticks, _sticks_density)
NORMAL = Family(
    "Normal",
    lambda noise, precision, shift: shift / precision + noise.normal(shift.shape) / jnp.sqrt(precision),
    lambda x, precision, shift: (jnp.log(precision / (2 * jnp.pi)) - precision * (x - shift / precision) ** 2) / 2,
)
BETA = Family(
    "Beta",
    variates.beta,
    lambda x, a, b: (a - 1) * jnp.log(x) + (b - 1) * jnp.log1p(-x) + gammaln(a + b) - gammaln(a) - gammaln(b),
)
DIRICHLET = Family(
    "Dirichlet",
    variates.dirichlet,
    lambda x, weights: ((weights - 1) * jnp.log(x) - gammaln(weights)).sum(-1) + gammaln(weights.sum(-1)),
)
PARETO = Family(
    "Pareto",
    variates.pareto,
    lambda x, scale, alpha: jnp.where(x >= scale, jnp.log(alpha / x) + alpha * jnp.log(scale / x), -jnp.inf),
)
WISHART = Family("Wishart", variates.wishart, functools.partial(_wishart_density, 1))
INVERSE_WISHART = Family("inverse Wishart", variates.inverse_wishart, functools.partial(_wishart_density, -1))
