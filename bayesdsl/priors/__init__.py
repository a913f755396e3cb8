"""Priors chosen by rule or from experts. Each is a distribution for `bd.sample`."""

from bayesdsl.priors.elicited import DirichletProcess, conjugate, from_moments, from_quantiles, max_entropy, pool
from bayesdsl.priors.objective import jeffreys, reference

__all__ = [
    "DirichletProcess",
    "conjugate",
    "from_moments",
    "from_quantiles",
    "jeffreys",
    "max_entropy",
    "pool",
    "reference",
]
