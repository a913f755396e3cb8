"""Priors chosen by rule or from experts. Each is a distribution for `bd.sample`."""

from bayesdsl.priors.entropy import max_entropy
from bayesdsl.priors.experts import from_moments, from_quantiles, pool
from bayesdsl.priors.normalising import conjugate
from bayesdsl.priors.objective import jeffreys, reference
from bayesdsl.priors.process import DirichletProcess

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
