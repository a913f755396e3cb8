"""The pointwise log likelihood as graphs, with a term for each row that has data.

A multivariate Normal or Student's t also has terms for some of its cells, marginally or given the others.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import betaln, gammaln

from bayesdsl.errors import ModelError
from bayesdsl.graph import build
from bayesdsl.graph.algebra import lifted, multiply, where
from bayesdsl.graph.node import Node, constant
from bayesdsl.language.statements import Factor, Statements, steps_of
from bayesdsl.numerics.arrays import Array, HostArray, positions
from bayesdsl.results.fit import Draws
from bayesdsl.sampling.each_draw import held_draws, in_each_draw

ELLIPTICAL = (nd.MultivariateNormal, nd.MultivariateStudentT)


def active_factors(statements: Statements, fit: Draws) -> tuple[list[str], list[str]]:
    """The factors that may be part of the rows' density; and those that read a site that no row does.

    A constraint, which is 0 in every draw, is not among the first.
    """
    rows = [each.terms.reads for each in statements.factors.values() if each.role == "likelihood"]
    doubtful, apart = list[str](), list[str]()
    for name, factor in statements.factors.items():
        if factor.role != "factor":
            continue
        if rows and not factor.terms.reads <= frozenset[str]().union(*rows):
            apart.append(name)
            continue
        draws = held_draws(statements, fit, factor.terms.reads)
        count = fit.dataset.sizes["chain"] * fit.dataset.sizes["draw"]
        if in_each_draw([lifted(jnp.any)(factor.terms)], draws, count)[0].any():
            doubtful.append(name)
    return doubtful, apart


def pointwise_terms(statements: Statements, name: str) -> Node:
    """An observation's terms in the order of its data. They are flat if some elements have none."""
    return by_element(statements, name, functools.partial(terms_of_seen_cells, statements))


def by_element(statements: Statements, name: str, of: Callable[[Factor], Node]) -> Node:
    """Something that each term of a factor has, laid out as the observation's `pointwise_terms` are."""
    node, exists = in_order(statements, name, of), has_data(statements, name)
    return node if exists.all() else build.take(node, np.flatnonzero(exists))


def seen_cells(statements: Statements, factor: Factor) -> HostArray:
    """Which cells of the value of an observation, or of its steps, are data. A censored cell is."""
    name = next(name for name in statements.observed if factor.name in (name, steps_of(name)))
    first, shape = statements.factors[name], statements.observed[name].shape
    mask = first.mask.value if first.mask.is_constant else np.ones(first.shape, bool)
    if (steps := statements.factors.get(steps_of(name))) is not None:
        mask = np.expand_dims(mask, steps.time_axis)
    seen = np.broadcast_to(mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim)), shape)
    if statements.scores_imputed_cells(name):
        seen = seen & ~statements.imputed[name]
    if steps is not None:
        seen = np.moveaxis(seen, steps.time_axis, 0)[0 if factor.name == name else slice(1, None)]
    return np.asarray(seen).reshape(factor.value.shape)


def conditional_terms(factor: Factor, unit: HostArray) -> tuple[Node, HostArray]:
    """The density of each block of cells, given the others of its vector (Bürkner, Gabry and Vehtari, 2021).

    A block is the cells that a `unit` has in one vector; those that were not seen have the unit -1. The second result
    is the flat position of the first cell of each block.
    """
    seen, length = unit >= 0, unit.shape[-1]
    cells = np.flatnonzero(seen)
    _, first, block = np.unique(cells // length * (unit.max() + 1) + unit[seen], return_index=True, return_inverse=True)
    vector, sizes = cells[first] // length, np.bincount(block)
    is_filled = np.arange(sizes.max()) < sizes[:, None]
    places = np.zeros(is_filled.shape, int)
    places[is_filled] = cells[np.argsort(block, kind="stable")] % length

    def terms(value: Array, parameters: dict[str, Array]) -> Array:
        def by_block(array: Array) -> Array:
            return jnp.broadcast_to(array, factor.shape).ravel()[vector]

        white, inverse_root, log_scale = _whitened(value, parameters, seen)
        squares, log_scale, size = by_block((white**2).sum(-1)), by_block(log_scale), by_block(seen.sum(-1))
        gradient = (inverse_root * white[..., None]).sum(-2).reshape(-1, length)[vector[:, None], places] * is_filled
        if sizes.max() == 1:
            precision = jnp.broadcast_to((inverse_root**2).sum(-2), seen.shape).ravel()[cells[first]]
            explained, log_root = gradient[:, 0] ** 2 / precision, jnp.log(precision) / 2
        else:
            whole = jnp.broadcast_to(inverse_root.mT @ inverse_root, (*seen.shape, length)).reshape(-1, length, length)
            precision = whole[vector[:, None, None], places[:, :, None], places[:, None]]
            root = jnp.linalg.cholesky(
                jnp.where(is_filled[:, :, None] & is_filled[:, None], precision, np.eye(sizes.max()))
            )
            explained = (solve_triangular(root, gradient[..., None], lower=True) ** 2).sum((1, 2))
            log_root = jnp.log(jnp.diagonal(root, axis1=1, axis2=2)).sum(1)
        df = by_block(parameters["df"]) if "df" in parameters else None
        others = _log_density(squares - explained, log_scale + log_root, size - sizes, df)
        return _log_density(squares, log_scale, size, df) - others

    return lifted(terms)(factor.value, dict(factor.parameters)), cells[first]


def has_data(statements: Statements, name: str) -> HostArray:
    """Which rows of an observation have data, in the order of the data."""

    def is_seen(factor: Factor) -> Node:
        seen = seen_cells(statements, factor)
        return constant(seen.any(axis=tuple(range(len(factor.shape), seen.ndim))))

    return np.asarray(in_order(statements, name, is_seen).value)


def row_labels(statements: Statements, name: str, exists: HostArray) -> dict[str, Any]:
    """The axes of an observation's rows, with their coordinates. They are flat if some rows have no data."""
    if not exists.all():
        return {f"{name}_cell": np.flatnonzero(exists)}
    dims = zip(statements.dims[name], exists.shape, strict=False)
    return {dim: statements.coords[dim].to_numpy() if dim in statements.coords else np.arange(n) for dim, n in dims}


def in_order(statements: Statements, name: str, of: Callable[[Factor], Node]) -> Node:
    """Something that each term of a factor has, laid out as the data are. The steps of a series follow its start."""
    first = statements.factors[name]
    if (steps := statements.factors.get(steps_of(name))) is None:
        return of(first)
    in_time = positions((1 + steps.shape[0], *first.shape))
    return build.take(build.join([of(first), of(steps)]), np.moveaxis(in_time, 0, steps.time_axis))


def terms_of_seen_cells(statements: Statements, factor: Factor) -> Node:
    """The term of a vector that is partly missing would otherwise hold the density of its imputed cells."""
    seen = seen_cells(statements, factor)
    event = tuple(range(len(factor.shape), seen.ndim))
    if not (is_partial := seen.any(axis=event) & ~seen.all(axis=event)).any():
        return factor.terms
    if factor.family not in ELLIPTICAL:
        raise ModelError(
            f"'{factor.name}' is partly missing within a {factor.family_name}, and the density of the cells that were "
            "seen has no formula. Write it as a dist.MultivariateNormal or a dist.Markov."
        )
    return where(is_partial, multiply(factor.weight, _marginal_terms(factor, seen)), factor.terms)


def _marginal_terms(factor: Factor, seen: HostArray) -> Node:
    """Of the cells that were seen in each vector, whatever the others hold."""

    def terms(value: Array, parameters: dict[str, Array]) -> Array:
        white, _, log_scale = _whitened(value, parameters, seen)
        return _log_density((white**2).sum(-1), log_scale, seen.sum(-1), parameters.get("df"))

    return lifted(terms)(factor.value, dict(factor.parameters))


def _whitened(value: Array, parameters: dict[str, Array], seen: HostArray) -> tuple[Array, Array, Array]:
    """The white residuals, the matrix that makes them, and half the log determinant. Unseen cells stand apart at 0."""
    root, identity = parameters["scale_tril"], np.eye(seen.shape[-1])
    if not seen.all():
        root = jnp.linalg.cholesky(jnp.where(seen[..., None] & seen[..., None, :], root @ root.mT, identity))
    inverse_root = solve_triangular(root, jnp.broadcast_to(identity, root.shape), lower=True)
    white = (inverse_root * jnp.where(seen, value - parameters["loc"], 0)[..., None, :]).sum(-1)
    return white, inverse_root, jnp.log(jnp.diagonal(root, axis1=-2, axis2=-1)).sum(-1)


def _log_density(squares: Array, log_scale: Array, size: Array, df: Array | None) -> Array:
    if df is None:
        return -squares / 2 - log_scale - size / 2 * math.log(2 * math.pi)
    half = jnp.maximum(size, 1) / 2
    normaliser = jnp.where(size > 0, gammaln(half) - betaln(df / 2, half) - half * jnp.log(df * math.pi), 0)
    return normaliser - log_scale - (df + size) / 2 * jnp.log1p(squares / df)
