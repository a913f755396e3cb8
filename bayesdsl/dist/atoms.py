"""Atoms: the values to which a distribution gives a probability, where the rest have only a density."""

import functools
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as nd

from bayesdsl.dist.densities import families
from bayesdsl.dist.derived import Derived
from bayesdsl.dist.supports import support_of
from bayesdsl.numerics.arrays import Array

ZERO_INFLATED = (nd.discrete.ZeroInflatedProbs, nd.discrete.ZeroInflatedLogits, nd.ZeroInflatedPoisson)
HURDLES = families("HurdleProbs", "HurdleLogits", "HurdlePoisson", "HurdleGamma", "HurdleLogNormal")
MIXTURES = (nd.MixtureSameFamily, nd.MixtureGeneral)
WRAPPERS = (nd.ExpandedDistribution, nd.Independent, nd.MaskedDistribution)


def parts_of(d: Any) -> list[Any]:
    """The distributions that its values come from, where it is made of others."""
    if isinstance(d, MIXTURES):
        return [d.component_distribution] if isinstance(d, nd.MixtureSameFamily) else list(d.component_distributions)
    if type(d) in (*ZERO_INFLATED, *HURDLES):
        return [nd.Delta(0.0), d.base_dist]
    return [d.base_dist] if isinstance(d, (*WRAPPERS, Derived, nd.TransformedDistribution)) else []


def has_atoms(d: Any) -> bool:
    """Whether any value has a probability above zero."""
    parts = parts_of(d)
    return any(map(has_atoms, parts)) if parts else isinstance(d, nd.Delta) or _is_counted(d)


def hides_atoms(d: Any) -> bool:
    """Whether it has atoms on a continuous support, where a sampler would never land on them."""
    return bool(parts_of(d)) and has_atoms(d) and not _is_counted(d)


def _is_counted(d: Any) -> bool:
    support = support_of(d)
    return support is not None and not nd.constraints.is_dependent(support) and bool(support.is_discrete)


def is_atom(d: Any, x: Array) -> Array:
    """Whether the log density at x is that of a probability, by event."""
    if not has_atoms(d):
        return jnp.array(False)
    if isinstance(d, nd.Delta):
        return (x == d.v).all(tuple(range(-d.event_dim, 0)))
    if not (parts := parts_of(d)):
        return support_of(d)(x)
    if isinstance(d, nd.MixtureSameFamily):
        return is_atom(parts[0], jnp.expand_dims(x, -d.event_dim - 1)).any(-1)
    for step in reversed(d.transforms) if isinstance(d, nd.TransformedDistribution) else ():
        x = step.inv(x)
    found = functools.reduce(jnp.logical_or, (is_atom(part, x) for part in parts))
    return found.all(tuple(range(parts[-1].event_dim - d.event_dim, 0)))
