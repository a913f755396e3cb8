"""The log density of any distribution: one term an element, and -inf for what is impossible."""

import copy
import functools
import threading
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from numpyro.distributions import constraints
from numpyro.distributions.distribution import validation_enabled

from bayesdsl.dist.densities import DENSITIES, DIRECTIONS, label_weights, log_complement, side_by_side
from bayesdsl.dist.precise import plain
from bayesdsl.dist.saddle_points import beta_negative_binomial, where_terms_cancel
from bayesdsl.dist.supports import (
    HURDLES,
    WRAPPERS,
    ZERO_INFLATED,
    Derived,
    conditions,
    describe,
    ends_of,
    has_atoms,
    hides_atoms,
    is_atom,
    is_known,
    support_of,
)
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import Array, Shape, namespace
from bayesdsl.numerics.elementary import barrier, finite_or_impossible, log_sum

_PLAIN = ChainMap[type, Callable[[Any, Array], Array]](
    DENSITIES, DIRECTIONS, {nd.BetaNegativeBinomial: beta_negative_binomial}
)
_NEED_LABELS = (nd.CategoricalProbs, nd.CategoricalLogits, nd.OrderedLogistic)
_NEVER_ZERO = (nd.LogNormal, nd.InverseGamma)
_SYMMETRIC = (nd.Normal, nd.StudentT, nd.Cauchy, nd.Laplace, nd.Logistic)
_WISHARTS = (nd.Wishart, nd.InverseWishart)
_WEIGHTS = constraints.independent(constraints.nonnegative, 1)  # they are normalised when scored
_WIDER_THAN_NUMPYRO = {
    (nd.CategoricalProbs, "probs"): _WEIGHTS,
    (nd.MultinomialProbs, "probs"): _WEIGHTS,
    (nd.Poisson, "rate"): constraints.nonnegative,
    (nd.ZeroInflatedPoisson, "rate"): constraints.nonnegative,
}

_numpyro_lock = threading.RLock()


@contextmanager
def unvalidated() -> Iterator[None]:
    """Sole use of NumPyro's global state, with its validation off: that refuses valid values, such as a 0."""
    with _numpyro_lock, validation_enabled(False):
        yield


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
    while type(distribution) in WRAPPERS:
        if type(distribution) is nd.MaskedDistribution:
            masks.append((jnp.asarray(distribution._mask), distribution.event_dim))
        distribution = distribution.base_dist
    distribution = plain(distribution)
    aligned = [mask.reshape(mask.shape + (1,) * (event_dim - distribution.event_dim)) for mask, event_dim in masks]
    mask = functools.reduce(jnp.logical_and, aligned) if aligned else None
    return Elements(distribution, whole[: len(whole) - distribution.event_dim], mask)


def parameters(distribution: Any) -> dict[str, Array]:
    """The parameters that the distribution was given, by name."""
    if type(distribution) in _WISHARTS:
        return {name: getattr(distribution.base_dist, name) for name in ("concentration", "scale_tril")}
    given = vars(distribution)
    own = {name: given[name] for name in distribution.arg_constraints if given.get(name) is not None}
    return parameters(unwrap(distribution.base_dist).base) | own if isinstance(distribution, Derived) else own


def requirements(distribution: Any) -> list[Requirement]:
    """All that must hold of the parameters, those of inner distributions too."""
    found = []
    given = parameters(distribution)
    for name, value in given.items():
        constraint = distribution.arg_constraints.get(name, constraints.dependent)
        constraint = _WIDER_THAN_NUMPYRO.get((type(distribution), name), constraint)
        if constraint is _WEIGHTS:
            found.append(Requirement(name, "weights with a sum above 0", jnp.sum(value, axis=-1) > 0))
        if not constraints.is_dependent(constraint):
            tests = conditions(constraint, value, closed=False)
            found += [Requirement(name, describe(constraint), _by_event(test, distribution)) for test in tests]
    if type(distribution) is nd.NegativeBinomial2:  # it keeps a rate in place of its mean
        holds = jnp.divide(distribution.concentration, distribution.rate) >= 0
        found.append(Requirement("mean", describe(constraints.nonnegative), holds))
    for name, limit in getattr(distribution, "at_most", {}).items():
        found.append(Requirement(name, f"at most its {limit}", jnp.asarray(given[name]) <= given[limit]))
    if type(distribution) in _WISHARTS:
        least = distribution.event_shape[-1] - 1
        found.append(Requirement("concentration", f"above {least}", jnp.asarray(given["concentration"]) > least))
    if isinstance(distribution, Derived):
        low, high = ends_of(distribution.support)
        if "low" in distribution.arg_constraints and low is not None and high is not None:
            holds = jnp.asarray(low <= high if distribution.is_discrete else low < high)
            found.append(Requirement("low", "below high, with some of the support between them", holds))
    elif "low" in given and "high" in given:
        low, high = jnp.asarray(given["low"]), given["high"]
        found.append(Requirement("low", "below high", low <= high if distribution.is_discrete else low < high))
    if not given or type(distribution) not in (*_PLAIN, nd.Pareto) or "low" in given or "high" in given:
        for inner in _inner_distributions(distribution):
            found += [_on_batch(need, inner, distribution) for need in requirements(inner.base)]
    return found


def support_conditions(distribution: Any, value: Array) -> list[Array]:
    """Tests that all hold where the value is in the support, ends included."""
    if type(distribution) in (nd.Unit, nd.IntervalCensoredDistribution):  # the second's value is a pair of bounds
        return []
    if isinstance(distribution, Derived):
        return distribution.support_conditions(value)
    is_open = type(distribution) in _NEVER_ZERO or getattr(distribution, "has_open_ends", False)
    tests = conditions(support_of(distribution), value, closed=not is_open)
    if distribution.is_discrete and distribution.event_dim:
        tests.append((value == jnp.floor(value)).all(axis=tuple(range(-distribution.event_dim, 0))))
    if type(distribution) is nd.TransformedDistribution:
        for step in reversed(distribution.transforms):
            value = step.inv(value)
        base = distribution.base_dist
        joined = tuple(range(base.event_dim - distribution.event_dim, 0))
        tests += [jnp.all(test, axis=joined) for test in conditions(base.support, value, closed=True)]
    return tests


@unvalidated()
def log_terms(distribution: Any, value: Array, data: Array | None = None) -> Array:
    """The log density of each element of an unwrapped distribution. NaN, where it arises, also means impossible.

    `data` is the value as it was given. If that is known, it shows whether the density needs a costlier form.
    """
    value = jnp.asarray(value)
    value = value.astype(int) if value.dtype == bool else value
    tests = [need.holds for need in requirements(distribution)] + support_conditions(distribution, value)
    return sum(map(barrier, tests), _within_support(distribution, value, data))


def _within_support(distribution: Any, value: Array, data: Array | None = None) -> Array:
    density = _PLAIN.get(type(distribution)) or COMPOUNDS.get(type(distribution))
    as_labels = type(distribution) in _NEED_LABELS or (density is None and is_discrete(distribution))
    value = value.astype(int if as_labels else float)
    distribution = _made_valid(distribution) if isinstance(distribution, Derived) else distribution
    terms = jnp.asarray(distribution.log_prob(value) if density is None else density(distribution, value), float)
    return where_terms_cancel(distribution, value, terms, np.asarray(data) if _is_data(data) else None)


def _is_data(value: Array | None) -> bool:
    return value is not None and all(map(is_known, jax.tree.leaves(value)))


def _made_valid(distribution: Any) -> Any:
    """With 1 for what should be positive and is not.

    A barrier or a mask rules it out, and no NaN reaches a gradient.
    """
    valid = copy.copy(distribution)
    if isinstance(distribution, (Derived, *WRAPPERS)):
        valid.base_dist = _made_valid(distribution.base_dist)
    elif not distribution.is_discrete:
        for name, value in parameters(distribution).items():
            if distribution.arg_constraints[name] is constraints.positive:
                setattr(valid, name, jnp.where(value > 0, value, 1.0))
    return valid


def log_prob(distribution: Any, value: Array) -> Array:
    """The log density of a whole value."""
    elements = unwrap(distribution)
    terms = log_terms(elements.base, value)
    terms = jnp.broadcast_to(terms, jnp.broadcast_shapes(terms.shape, elements.shape))
    return finite_or_impossible((terms if elements.mask is None else jnp.where(elements.mask, terms, 0)).sum())


def log_part(distribution: Any, value: Array) -> Array:
    """The log density of a part of a compound. Outside its support it spoils neither the sum nor the gradient."""
    elements = unwrap(distribution)
    base = elements.base
    inside = functools.reduce(jnp.logical_and, support_conditions(base, value), jnp.array(True))
    safe = jnp.where(inside.reshape(inside.shape + (1,) * base.event_dim), value, support_of(base).feasible_like(value))
    terms = jnp.where(inside, log_terms(base, safe), -jnp.inf)
    terms = jnp.broadcast_to(terms, jnp.broadcast_shapes(terms.shape, elements.shape))
    terms = terms if elements.mask is None else jnp.where(elements.mask, terms, 0)
    return terms.sum(tuple(range(base.event_dim - distribution.event_dim, 0)))


def _folded(d: Any, x: Array) -> Array:
    base = unwrap(d.base_dist).base
    if type(base) in _SYMMETRIC and is_known(base.loc) and not np.any(base.loc):
        return log_part(d.base_dist, x) + np.log(2).item()
    return log_sum(side_by_side(log_part(d.base_dist, x), log_part(d.base_dist, -x)))


def _log_component(d: Any, part: Any, x: Array, is_at_atom: Array) -> Array:
    """Of a part of the mixture `d`. At an atom of any part, a density counts for nothing."""
    terms = log_part(part, x)
    return jnp.where(is_at_atom & ~is_atom(part, x), -jnp.inf, terms) if hides_atoms(d) else terms


def _mixture_of_one_family(d: Any, x: Array) -> Array:
    each = jnp.expand_dims(x, -d.event_dim - 1)
    parts = _log_component(d, d.component_distribution, each, is_atom(d, x)[..., None])
    return log_sum(label_weights(d.mixing_distribution) + parts)


def _mixture(d: Any, x: Array) -> Array:
    is_at_atom = is_atom(d, x)
    parts = side_by_side(*(_log_component(d, part, x, is_at_atom) for part in d.component_distributions))
    return log_sum(label_weights(d.mixing_distribution) + parts)


def gate_of(d: Any) -> Any:
    """For a hurdle or a zero-inflated family: the Bernoulli that is 1 where the value is forced to be zero."""
    return nd.BernoulliLogits(d.gate_logits) if "gate_logits" in d.arg_constraints else nd.BernoulliProbs(d.gate)


def is_valid(distribution: Any) -> Array:
    """Whether all its parameters are allowed."""
    tests = [need.holds for need in requirements(distribution)]
    xp = namespace(*tests)
    return xp.all(xp.array([True, *map(xp.all, tests)]))


def zero_gate(d: Any) -> tuple[Array, Array]:
    """The log chances that the value is forced to be zero, and that it is left to the base."""
    gate = gate_of(d)
    return DENSITIES[type(gate)](gate, 1.0), DENSITIES[type(gate)](gate, 0.0)


def _zero_inflated(d: Any, x: Array) -> Array:
    forced, unforced = zero_gate(d)
    return log_sum(side_by_side(forced + barrier(x == 0), unforced + log_part(d.base_dist, x)))


def log_chance_of_nonzero(d: Any) -> Array:
    if not has_atoms(d):
        return jnp.zeros(())
    zero = jnp.zeros(())
    return log_complement(jnp.where(is_atom(d, zero), log_part(d, zero), -jnp.inf))


def _hurdle(d: Any, x: Array) -> Array:
    (forced, unforced), kept = zero_gate(d), log_chance_of_nonzero(d.base_dist)
    elsewhere = log_part(d.base_dist, jnp.where(x == 0, support_of(unwrap(d.base_dist).base).feasible_like(x), x))
    return jnp.where(x == 0, forced, unforced + elsewhere - kept)


def _transformed(d: Any, x: Array) -> Array:
    """A change of variable stretches a density, and leaves a probability as it is."""
    elements, stretch = unwrap(d.base_dist), jnp.zeros(())
    if elements.mask is not None:
        return d.log_prob(x)
    event_dim = d.event_dim
    for step in reversed(d.transforms):
        before, joined = step.inv(x), event_dim - step.codomain.event_dim
        stretch += jnp.sum(step.log_abs_det_jacobian(before, x), tuple(range(-joined, 0)))
        x, event_dim = before, step.domain.event_dim + joined
    terms = _within_support(elements.base, x).sum(tuple(range(elements.base.event_dim - event_dim, 0)))
    return terms - (jnp.where(is_atom(d.base_dist, x), 0, stretch) if hides_atoms(d.base_dist) else stretch)


def _sine_skewed(d: Any, x: Array) -> Array:
    return log_part(d.base_dist, x) + jnp.log1p((d.skewness * jnp.sin(x - d.base_dist.mean)).sum(-1))


COMPOUNDS: dict[type, Callable[[Any, Array], Array]] = {
    nd.MixtureSameFamily: _mixture_of_one_family,
    nd.MixtureGeneral: _mixture,
    nd.FoldedDistribution: _folded,
    nd.TransformedDistribution: _transformed,
    nd.SineSkewed: _sine_skewed,
    **dict.fromkeys(ZERO_INFLATED, _zero_inflated),
    **dict.fromkeys(HURDLES, _hurdle),
}
"""Families that are made of others. `truncated.py` adds those that need a distribution function."""


def check_family(family: Any) -> None:
    """For an argument that should be a function from theta to a distribution."""
    if not callable(family) or isinstance(family, nd.Distribution):
        raise ModelError(
            f"family must be a function from theta to a distribution, and is a {type(family).__name__}. "
            "Write, say, lambda theta: dist.Poisson(theta)."
        )


def check_member(member: Any) -> None:
    """For what such a function returned."""
    if not isinstance(member, nd.Distribution):
        raise ModelError(
            f"family must return a distribution, and returned a {type(member).__name__}. Use one from bd.dist."
        )


def is_factor(distribution: Any) -> bool:
    """Whether it stands for a `factor` statement, which a plate or a mask may have wrapped."""
    return type(unwrap(distribution).base) is nd.Unit


def is_discrete(distribution: Any) -> bool:
    """By its support. NumPyro judges a mixture by its first part."""
    base = unwrap(distribution).base
    return type(base) is not nd.Unit and bool(support_of(base).is_discrete)


def _inner_distributions(distribution: Any) -> list[Elements]:
    names = ("base_dist", "_component_distribution", "_component_distributions", "_mixing_distribution")
    held = [vars(distribution).get(name) for name in names]
    flat = [inner for value in held for inner in (value if isinstance(value, list | tuple) else [value])]
    return [unwrap(inner) for inner in flat if isinstance(inner, nd.Distribution)]


def _by_event(holds: Array, distribution: Any) -> Array:
    """Some families declare a vector parameter as a scalar. Its axis must not join the batch and repeat the terms."""
    batch = distribution.batch_shape
    if not distribution.event_dim:
        return holds
    holds = jnp.all(holds, axis=tuple(range(len(batch), holds.ndim))) if holds.ndim > len(batch) else holds
    fits = all(mine in (1, theirs) for mine, theirs in zip(holds.shape[::-1], batch[::-1], strict=False))
    return holds if fits else jnp.all(holds)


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
