"""Densities of some cells of a multivariate Normal or Student's t."""

import math

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import betaln, gammaln

from bayesdsl.graph.algebra import lifted
from bayesdsl.graph.node import Node
from bayesdsl.language.statements import Factor
from bayesdsl.numerics.arrays import Array, HostArray

ELLIPTICAL = (nd.MultivariateNormal, nd.MultivariateStudentT)


def marginal_terms(factor: Factor, seen: HostArray) -> Node:
    """Of the cells that were seen in each vector, whatever the others hold."""

    def terms(value: Array, parameters: dict[str, Array]) -> Array:
        white, _, log_scale = _whitened(value, parameters, seen)
        return _log_density((white**2).sum(-1), log_scale, seen.sum(-1), parameters.get("df"))

    return lifted(terms)(factor.value, dict(factor.parameters))


def conditional_terms(factor: Factor, seen: HostArray) -> Node:
    """Of each cell, given the others that were seen in its vector (Bürkner, Gabry and Vehtari, 2021)."""

    def terms(value: Array, parameters: dict[str, Array]) -> Array:
        white, inverse_root, log_scale = _whitened(value, parameters, seen)
        pull, precision = (inverse_root * white[..., None]).sum(-2), (inverse_root**2).sum(-2)
        squares, log_scale, size = (white**2).sum(-1, keepdims=True), log_scale[..., None], seen.sum(-1, keepdims=True)
        df = parameters["df"][..., None] if "df" in parameters else None
        others = _log_density(squares - pull**2 / precision, log_scale + jnp.log(precision) / 2, size - 1, df)
        return _log_density(squares, log_scale, size, df) - others

    return lifted(terms)(factor.value, dict(factor.parameters))


def _whitened(value: Array, parameters: dict[str, Array], seen: HostArray) -> tuple[Array, Array, Array]:
    """The white residuals, the matrix that makes them, and half the log determinant. Unseen cells stand apart at 0."""
    root, identity = parameters["scale_tril"], np.eye(seen.shape[-1])
    if not seen.all():
        root = jnp.linalg.cholesky(jnp.where(seen[..., None] & seen[..., None, :], root @ root.mT, identity))
    inverse_root = solve_triangular(root, jnp.broadcast_to(identity, root.shape), lower=True)
    white = (inverse_root * jnp.where(seen, value - parameters["loc"], 0)[..., None, :]).sum(-1)
    return white, inverse_root, jnp.log(jnp.diagonal(root, axis1=-2, axis2=-1)).sum(-1)


def _log_density(squares: Array, log_scale: Array, size: HostArray, df: Array | None) -> Array:
    if df is None:
        return -squares / 2 - log_scale - size / 2 * math.log(2 * math.pi)
    half = np.maximum(size, 1) / 2
    normaliser = jnp.where(size > 0, gammaln(half) - betaln(df / 2, half) - half * jnp.log(df * math.pi), 0)
    return normaliser - log_scale - (df + size) / 2 * jnp.log1p(squares / df)
