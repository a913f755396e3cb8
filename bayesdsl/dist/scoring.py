"""The log density of any distribution: one term an element, and -inf for what is impossible."""

import functools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as nd
from numpyro.distributions import constraints

from bayesdsl.dist.densities import DENSITIES, barrier
from bayesdsl.dist.supports import conditions, describe, support_of
from bayesdsl.numerics.arrays import Array, Shape

_NEED_LABELS = (nd.CategoricalProbs, nd.CategoricalLogits)
_WEIGHTS = constraints.independent(constraints.nonnegative, 1)


@dataclass(frozen=True)
class Elements:
    """A distribution as independent elements, with `expand`, `to_event` and `mask` taken off."""

    base: Any
    shape: Shape
    mask: Array | None


@dataclass(frozen=True)
class Requirement:
    """Something that a parameter must be, and whether it is, by element of the batch."""

    parameter: str
    must_be: str
    holds: Array


def unwrap(distribution: Any) -> Elements:
    whole = distribution.shape()
    masks = []
    while type(distribution) in (nd.ExpandedDistribution, nd.Independent, nd.MaskedDistribution):
        if type(distribution) is nd.MaskedDistribution:
            masks.append((jnp.asarray(distribution._mask), distribution.event_dim))
        distribution = distribution.base_dist
    aligned = [mask.reshape(mask.shape + (1,) * (event_dim - distribution.event_dim)) for mask, event_dim in masks]
    mask = functools.reduce(jnp.logical_and, aligned) if aligned else None
    return Elements(distribution, whole[: len(whole) - distribution.event_dim], mask)


def parameters(distribution: Any) -> dict[str, Array]:
    """The parameters that the distribution was given, by name."""
    if type(distribution) in (nd.Wishart, nd.InverseWishart):
        return {name: getattr(distribution.base_dist, name) for name in ("concentration", "scale_tril")}
    given = vars(distribution)
    return {name: given[name] for name in distribution.arg_constraints if given.get(name) is not None}


def requirements(distribution: Any) -> list[Requirement]:
    """All that must hold of the parameters, those of inner distributions too."""
    found = []
    given = parameters(distribution)
    for name, value in given.items():
        constraint = distribution.arg_constraints.get(name, constraints.dependent)
        if name == "probs" and type(distribution) in (nd.CategoricalProbs, nd.MultinomialProbs):
            constraint = _WEIGHTS  # they are normalised when scored
        if not constraints.is_dependent(constraint):
            tests = conditions(constraint, value, closed=False)
            found += [Requirement(name, describe(constraint), test) for test in tests]
    if "low" in given and "high" in given:
        low, high = jnp.asarray(given["low"]), given["high"]
        found.append(Requirement("low", "below high", low <= high if distribution.is_discrete else low < high))
    if not given or type(distribution) not in (*DENSITIES, nd.Pareto) or "low" in given or "high" in given:
        for inner in _inner_distributions(distribution):
            found += [_on_batch(need, inner, distribution) for need in requirements(inner.base)]
    return found


def support_conditions(distribution: Any, value: Array) -> list[Array]:
    """Tests that all hold where the value is in the support, ends included."""
    if type(distribution) is nd.Unit:
        return []
    tests = conditions(support_of(distribution), value, closed=True)
    if distribution.is_discrete and distribution.event_dim:
        tests.append((value == jnp.floor(value)).all(axis=tuple(range(-distribution.event_dim, 0))))
    if type(distribution) is nd.TransformedDistribution:
        for step in reversed(distribution.transforms):
            value = step.inv(value)
        base = distribution.base_dist
        joined = tuple(range(base.event_dim - distribution.event_dim, 0))
        tests += [jnp.all(test, axis=joined) for test in conditions(base.support, value, closed=True)]
    return tests


def log_terms(distribution: Any, value: Array) -> Array:
    """The log density of each element of an unwrapped distribution. NaN, where it arises, also means impossible."""
    value = jnp.asarray(value)
    value = value.astype(int) if value.dtype == bool else value
    tests = [need.holds for need in requirements(distribution)] + support_conditions(distribution, value)
    density = DENSITIES.get(type(distribution))
    as_labels = type(distribution) in _NEED_LABELS or (density is None and _is_discrete(distribution))
    value = value.astype(int if as_labels else float)
    terms = distribution.log_prob(value) if density is None else density(distribution, value)
    return sum(map(barrier, tests), jnp.asarray(terms, float))


def log_prob(distribution: Any, value: Array) -> Array:
    """The log density of a whole value."""
    elements = unwrap(distribution)
    terms = log_terms(elements.base, value)
    terms = jnp.broadcast_to(terms, jnp.broadcast_shapes(terms.shape, elements.shape))
    return finite_or_impossible((terms if elements.mask is None else jnp.where(elements.mask, terms, 0)).sum())


def finite_or_impossible(log_density: Array) -> Array:
    """NaN and +inf become -inf: a sampler would accept either and never leave."""
    return jnp.where(log_density < jnp.inf, log_density, -jnp.inf)


def _is_discrete(distribution: Any) -> bool:
    return type(distribution) is not nd.Unit and bool(distribution.is_discrete)


def _inner_distributions(distribution: Any) -> list[Elements]:
    names = ("base_dist", "_component_distribution", "_component_distributions", "_mixing_distribution")
    held = [vars(distribution).get(name) for name in names]
    flat = [inner for value in held for inner in (value if isinstance(value, list | tuple) else [value])]
    return [unwrap(inner) for inner in flat if isinstance(inner, nd.Distribution)]


def _on_batch(need: Requirement, inner: Elements, outer: Any) -> Requirement:
    """A requirement of an inner distribution, as one truth value for each element of the outer."""
    holds = need.holds if inner.mask is None else need.holds | ~inner.mask
    extra = len(inner.shape) + inner.base.event_dim - len(outer.shape())
    if isinstance(outer, nd.MixtureSameFamily) and inner.base is unwrap(outer.component_distribution).base:
        extra = 1
    joined = min(jnp.ndim(holds), max(0, max(extra, 0) + outer.event_dim - inner.base.event_dim))
    holds = jnp.all(holds, axis=tuple(range(-joined, 0)))
    pairs = zip(holds.shape[::-1], outer.batch_shape[::-1], strict=False)
    fits = holds.ndim <= len(outer.batch_shape) and all(mine in (1, theirs) for mine, theirs in pairs)
    return Requirement(need.parameter, need.must_be, holds if fits else jnp.all(holds))
