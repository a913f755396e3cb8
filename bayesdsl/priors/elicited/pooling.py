"""One prior from those of several experts."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd

from bayesdsl.dist.precise import plain
from bayesdsl.dist.scoring import parameters, requirements, unvalidated
from bayesdsl.dist.supports import Between, ends_of, support_of
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.priors.elicited.inputs import at_once, is_improper, is_traced, numbers, read_density
from bayesdsl.priors.elicited.mesh import Mesh
from bayesdsl.priors.elicited.normalising import prior_from

_LINEAR_IN_PARAMETERS = (nd.Beta, nd.Gamma, nd.InverseGamma, nd.Exponential, nd.Dirichlet)


def pool(priors: Sequence[Any], weights: Any = None, method: str = "linear") -> Any:
    """The weighted mean of the densities (`"linear"`), or their weighted geometric mean, normalised (`"log"`).

    `weights` are scaled to sum to one, and are equal by default.
    """
    if method not in ("linear", "log"):
        raise ModelError(f"method must be 'linear' or 'log'; got {method!r}.")
    priors = [] if isinstance(priors, nd.Distribution) else list(priors)
    if not priors or not all(isinstance(prior, nd.Distribution) for prior in priors):
        raise ModelError("pool takes a list of distributions, as in pool([dist.Beta(2, 6), dist.Beta(8, 3)]).")
    if len({(prior.batch_shape, prior.event_shape, bool(prior.is_discrete)) for prior in priors}) > 1:
        raise ModelError("Priors that are pooled must have one shape, and be all discrete or all continuous.")
    priors = list(map(plain, priors))
    weights = _shares(np.ones(len(priors)) if weights is None else weights, len(priors))
    if not is_traced(weights):
        priors, weights = [prior for prior, w in zip(priors, weights, strict=True) if w], weights[weights > 0]
    if len(priors) == 1:
        return priors[0]
    with unvalidated() if is_traced(priors, weights) else at_once():
        for need in () if is_traced(priors) else (need for prior in priors for need in requirements(prior)):
            if not np.all(need.holds):
                raise ModelError(f"The {need.parameter} of an expert's prior must be {need.must_be}.")
        return (_linear if method == "linear" else _logarithmic)(priors, weights)


def _shares(weights: Any, count: int) -> Array:
    weights = jnp.asarray(weights) if is_traced(weights) else numbers(weights, "The weights")
    if weights.shape != (count,):
        raise ModelError(f"Give one weight for each of the {count} priors; got shape {weights.shape}.")
    if not is_traced(weights) and (weights.min() < 0 or not weights.any()):
        raise ModelError(f"The weights must be at least 0, and not all 0; got {weights}.")
    return weights / weights.sum()


def _linear(priors: list[Any], weights: Array) -> Any:
    if any(map(is_improper, priors)):
        raise ModelError("An improper prior has no scale, so its weight in a linear pool means nothing. Use 'log'.")
    supports = [support_of(prior) for prior in priors]
    support = supports[0]
    if not support.event_dim and any(each is not support for each in supports):
        xp: Any = jnp if is_traced(supports) else np
        lows, highs = zip(*map(ends_of, supports), strict=True)
        low, high = (
            None if any(end is None for end in ends) else functools.reduce(outer, ends)
            for ends, outer in ((lows, xp.minimum), (highs, xp.maximum))
        )
        is_line = low is None and high is None and not support.is_discrete
        support = nd.constraints.real if is_line else Between(low, high, support.is_discrete)
    return nd.MixtureGeneral(nd.CategoricalProbs(weights), priors, support=support)


def _logarithmic(priors: list[Any], weights: Array) -> Any:
    if (closed := _within_family(priors, weights)) is not None:
        return closed
    weights = numbers(weights, "The weights of a log pool across families")
    densities, domains, places = zip(
        *(read_density(prior, "A prior in this log pool") for prior in priors), strict=True
    )

    def log_density(x: HostArray) -> HostArray:
        return np.asarray(weights @ np.stack([density(x) for density in densities]))

    return prior_from(log_density, Mesh.around(functools.reduce(operator.and_, domains), np.concatenate(places)))


def _within_family(priors: list[Any], weights: Array) -> Any:
    """Members of one exponential family pool to the member with the mean of their natural parameters."""
    family, xp = type(priors[0]), jnp if is_traced(priors, weights) else np

    def mean(values: Any) -> Array:
        return sum(weights[k] * xp.asarray(value, float) for k, value in enumerate(values))

    if any(type(prior) is not family for prior in priors):
        return None
    if family in _LINEAR_IN_PARAMETERS:
        return family(**{name: mean(getattr(prior, name) for prior in priors) for name in parameters(priors[0])})
    if family in (nd.Normal, nd.LogNormal):
        precision = mean(xp.asarray(prior.scale, float) ** -2 for prior in priors)
        return family(
            mean(prior.loc / xp.asarray(prior.scale, float) ** 2 for prior in priors) / precision, precision**-0.5
        )
    if family is nd.MultivariateNormal:
        roots = [xp.linalg.inv(xp.asarray(prior.scale_tril, float)) for prior in priors]
        precisions = [root.mT @ root for root in roots]
        pulled = mean(each @ xp.asarray(prior.loc)[..., None] for each, prior in zip(precisions, priors, strict=True))
        return family(xp.linalg.solve(mean(precisions), pulled)[..., 0], precision_matrix=mean(precisions))
    return None
