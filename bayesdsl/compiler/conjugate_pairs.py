"""The table of conjugate pairs: what each prior starts from, and what each kind of child adds to it."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as nd
from jax.scipy.linalg import cho_solve

from bayesdsl.dist.densities import whiten
from bayesdsl.dist.icar import ICAR, contrasts
from bayesdsl.dist.improper import ConstantDensity, LogFlat, PowerLaw
from bayesdsl.numerics.arrays import Array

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
