"""The tables of conjugacy: what each prior starts from, what each kind of child adds, and the families that result."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as nd
from jax.scipy.linalg import cho_solve
from jax.scipy.special import gammaln, multigammaln

from bayesdsl.dist import variates
from bayesdsl.dist.densities import whiten
from bayesdsl.dist.icar import ICAR, contrasts
from bayesdsl.dist.improper import ConstantDensity, LogFlat, PowerLaw
from bayesdsl.dist.masses import log_mass
from bayesdsl.dist.scoring import unvalidated
from bayesdsl.dist.sticks import from_breaks, remaining
from bayesdsl.graph.jaxprs import apply
from bayesdsl.graph.node import Node
from bayesdsl.language.statements import Site
from bayesdsl.numerics.arrays import HUGE, TINY, Array
from bayesdsl.numerics.random import RandomStream

Parameters = SimpleNamespace
"""A distribution's parameters as attributes. In a child, the one that reads the site holds its coefficient."""
Statistics = Callable[[Array, Parameters], tuple[Array, ...]]


@dataclass(frozen=True)
class GammaChild:
    """A child whose parameter is t = c x^p, with density u^shape exp(-rate u) in u = t^exponent / c^exponent."""

    exponent: float
    shape_and_rate: Statistics


def _mahalanobis(deviation: Array, covariance: Array) -> Array:
    return jnp.square(whiten(jnp.linalg.cholesky(covariance), deviation)).sum(-1)


def _inverse_of_tril(tril: Array) -> Array:
    """The inverse of the matrix with this Cholesky factor."""
    return cho_solve((tril, True), jnp.broadcast_to(jnp.eye(tril.shape[-1]), tril.shape))


def _spread(deviation: Array, scale: Array) -> tuple[Array, Array]:
    return 0.5, 0.5 * scale**-2 * jnp.square(deviation)


GAMMA_CHILDREN: dict[tuple[type, str], GammaChild] = {
    (nd.Poisson, "rate"): GammaChild(1, lambda y, d: (y, d.rate)),
    (nd.Exponential, "rate"): GammaChild(1, lambda y, d: (1.0, d.rate * y)),
    (nd.Gamma, "rate"): GammaChild(1, lambda y, d: (d.concentration, d.rate * y)),
    (nd.InverseGamma, "rate"): GammaChild(1, lambda y, d: (d.concentration, d.rate / y)),
    (nd.Pareto, "alpha"): GammaChild(1, lambda y, d: (1.0, d.alpha * jnp.log(y / d.scale))),
    (nd.Normal, "scale"): GammaChild(-2, lambda y, d: _spread(y - d.loc, d.scale)),
    (nd.LogNormal, "scale"): GammaChild(-2, lambda y, d: _spread(jnp.log(y) - d.loc, d.scale)),
    (nd.HalfNormal, "scale"): GammaChild(-2, lambda y, d: _spread(y, d.scale)),
    (nd.Laplace, "scale"): GammaChild(-1, lambda y, d: (1.0, jnp.abs(y - d.loc) / d.scale)),
    (ICAR, "scale"): GammaChild(
        -2, lambda y, d: (d.rank / 2, _spread(contrasts(y, d.head, d.tail), 1.0)[1].sum(-1) / d.scale**2)
    ),
    (nd.MultivariateNormal, "covariance_matrix"): GammaChild(
        -1, lambda y, d: (y.shape[-1] / 2, _mahalanobis(y - d.loc, d.covariance_matrix) / 2)
    ),
    (nd.MultivariateNormal, "precision_matrix"): GammaChild(
        1, lambda y, d: (y.shape[-1] / 2, jnp.einsum("...i,...ij,...j", y - d.loc, d.precision_matrix, y - d.loc) / 2)
    ),
}

GAMMA_PRIORS: dict[type, tuple[float | None, Callable[[Parameters, float], tuple[Array, Array]]]] = {
    nd.Gamma: (1, lambda d, q: (d.concentration, d.rate)),
    nd.Chi2: (1, lambda d, q: (d.df / 2, 0.5)),
    nd.Exponential: (1, lambda d, q: (1.0, d.rate)),
    nd.InverseGamma: (-1, lambda d, q: (d.concentration, d.rate)),
    LogFlat: (None, lambda d, q: (0.0, 0.0)),
    PowerLaw: (None, lambda d, q: ((d.power + 1) / q, 0.0)),
    ConstantDensity: (None, lambda d, q: (1 / q, 0.0)),
    nd.ImproperUniform: (None, lambda d, q: (1 / q, 0.0)),
}
"""The power q for which x^q is Gamma (None: any), and its shape and rate."""

BETA_CHILDREN: dict[type, Statistics] = {
    nd.BernoulliProbs: lambda y, d: (y, 1 - y),
    nd.BinomialProbs: lambda y, d: (y, d.total_count - y),
    nd.GeometricProbs: lambda y, d: (1.0, y),
    nd.NegativeBinomialProbs: lambda y, d: (y, d.total_count),
}
"""The powers of `probs` and of `1 - probs`."""

BETA_PRIORS: dict[type, Callable[[Parameters], tuple[Array, Array]]] = {
    nd.Beta: lambda d: (d.concentration1, d.concentration0),
    nd.Uniform: lambda d: (1.0, 1.0),
}

PARETO_PRIORS: dict[type, Callable[[Parameters], tuple[Array, Array]]] = {
    nd.Pareto: lambda d: (d.scale, d.alpha),
    LogFlat: lambda d: (0.0, 0.0),
    PowerLaw: lambda d: (0.0, -1 - d.power),
    ConstantDensity: lambda d: (0.0, -1.0),
}
"""Conjugate to the upper end of a Uniform that starts at 0."""

WISHART_PRIORS: dict[type, tuple[str, Callable[[Parameters], tuple[Array, Array]]]] = {
    nd.Wishart: ("precision_matrix", lambda d: (d.concentration, _inverse_of_tril(d.scale_tril))),
    nd.InverseWishart: ("covariance_matrix", lambda d: (d.concentration, d.scale_tril @ d.scale_tril.mT)),
}
"""The parameter of a multivariate Normal that the site must be, and the degrees of freedom and sum of squares."""


def with_parameters(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, taking its parameters as the dictionary that a factor holds."""
    return lambda *arguments: function(*(Parameters(**each) if isinstance(each, dict) else each for each in arguments))


@dataclass(frozen=True)
class ConjugateFamily:
    name: str
    draw: Callable[..., Array]
    """Of noise and the parameters."""
    log_density: Callable[..., Array]
    """Of a value in the support and the parameters, by element."""
    power: float | None = None
    """For a Gamma: the power of the site that has that law."""
    whole: "ConjugateFamily | None" = None
    """For a truncated one: the family without the bounds."""


@dataclass(frozen=True)
class Conditional:
    """A site's full conditional: independent elements, with parameters at the site's batch shape."""

    site: Site
    family: ConjugateFamily
    parameters: tuple[Node, ...]

    def log_density(self) -> Node:
        found: Node = apply(self.family.log_density, self.site.variable, *self.parameters)
        return found


def powered_gamma(power: float, *, shape_above_one: bool) -> ConjugateFamily:
    """The law of x where x^power is Gamma(shape, rate)."""

    def draw(random: RandomStream, shape: Array, rate: Array) -> Array:
        value = (
            variates.gamma_above_one(random, shape) / rate if shape_above_one else variates.gamma(random, shape, rate)
        )
        return jnp.clip(value ** (1 / power) if power != -1 else 1 / value, TINY, HUGE)

    def log_density(x: Array, shape: Array, rate: Array) -> Array:
        constant = shape * jnp.log(rate) - gammaln(shape) + jnp.log(abs(power))
        return (shape * power - 1) * jnp.log(x) - rate * x**power + constant

    name = {1: "Gamma", -1: "inverse Gamma"}.get(power, f"Gamma (of its power {power:g})")  # type: ignore[call-overload]
    return ConjugateFamily(name, draw, log_density, power)


def truncated(whole: ConjugateFamily, ends: Sequence[str]) -> ConjugateFamily:
    """A Normal, Beta or Gamma family within bounds. Its two parameters are followed by the named `ends`."""
    power = whole.power or 1.0
    others = {NORMAL: (nd.Normal, variates.normal_within), BETA: (nd.Beta, variates.beta_within)}
    law, draw_within = others.get(whole, (nd.Gamma, variates.gamma_within))
    sides = ends if power > 0 else [{"low": "high", "high": "low"}[end] for end in ends]

    def of_law(first: Array, second: Array, *bounds: Array) -> tuple[tuple[Array, Array], dict[str, Array]]:
        """The parameters of the `law`, and its bounds."""
        given = (second / first, first**-0.5) if whole is NORMAL else (first, second)
        return given, {
            side: x if power == 1 else jnp.maximum(x, 0) ** power for side, x in zip(sides, bounds, strict=True)
        }

    def draw(random: RandomStream, *parameters: Array) -> Array:
        given, bounds = of_law(*parameters)
        drawn, own = draw_within(random, *given, **bounds), dict(zip(ends, parameters[2:], strict=True))
        return drawn if power == 1 else jnp.clip(drawn ** (1 / power), own.get("low"), own.get("high"))

    @unvalidated()
    def log_density(x: Array, *parameters: Array) -> Array:
        given, bounds = of_law(*parameters)
        return whole.log_density(x, *parameters[:2]) - log_mass(law(*given), bounds.get("low"), bounds.get("high"))

    return ConjugateFamily(f"truncated {whole.name}", draw, log_density, whole=whole)


def _wishart_density(sign: int, x: Array, freedom: Array, squares: Array) -> Array:
    size = x.shape[-1]
    log_det, log_det_squares = (
        2 * jnp.log(jnp.linalg.cholesky(m).diagonal(axis1=-2, axis2=-1)).sum(-1) for m in (x, squares)
    )
    trace = ((x if sign > 0 else jnp.linalg.inv(x)) * squares).sum((-2, -1))
    constant = freedom * (log_det_squares - size * jnp.log(2)) / 2 - multigammaln(freedom / 2, size)
    return (sign * freedom - size - 1) / 2 * log_det - trace / 2 + constant


def _draw_sticks(random: RandomStream, taken: Array, left: Array) -> Array:
    logs = variates.log_gamma(random, jnp.stack([taken, left]))
    return from_breaks(*(logs - jnp.logaddexp(logs[0], logs[1])))


def _sticks_density(x: Array, taken: Array, left: Array) -> Array:
    rest = jnp.log(remaining(x))
    shares = (taken - 1) * (jnp.log(x[..., :-1]) - rest[..., :-1]) + (left - 1) * (rest[..., 1:] - rest[..., :-1])
    return (shares - rest[..., :-1] + gammaln(taken + left) - gammaln(taken) - gammaln(left)).sum(-1)


STICKS = ConjugateFamily("stick-breaking", _draw_sticks, _sticks_density)
NORMAL = ConjugateFamily(
    "Normal",
    lambda random, precision, shift: shift / precision + random.normal(shift.shape) / jnp.sqrt(precision),
    lambda x, precision, shift: (jnp.log(precision / (2 * jnp.pi)) - precision * (x - shift / precision) ** 2) / 2,
)
BETA = ConjugateFamily(
    "Beta",
    variates.beta,
    lambda x, a, b: (a - 1) * jnp.log(x) + (b - 1) * jnp.log1p(-x) + gammaln(a + b) - gammaln(a) - gammaln(b),
)
DIRICHLET = ConjugateFamily(
    "Dirichlet",
    variates.dirichlet,
    lambda x, weights: ((weights - 1) * jnp.log(x) - gammaln(weights)).sum(-1) + gammaln(weights.sum(-1)),
)
PARETO = ConjugateFamily(
    "Pareto",
    variates.pareto,
    lambda x, scale, alpha: jnp.where(x >= scale, jnp.log(alpha / x) + alpha * jnp.log(scale / x), -jnp.inf),
)
WISHART = ConjugateFamily("Wishart", variates.wishart, functools.partial(_wishart_density, 1))
INVERSE_WISHART = ConjugateFamily("inverse Wishart", variates.inverse_wishart, functools.partial(_wishart_density, -1))
