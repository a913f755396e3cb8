"""Priors chosen by rule or from experts. Each is a distribution for `bd.sample`."""

from bayesdsl.priors.conjugacy import conjugate
from bayesdsl.priors.entropy import max_entropy
from bayesdsl.priors.experts import from_moments, from_quantiles, pool
from bayesdsl.priors.objective import jeffreys, reference
from bayesdsl.priors.process import DirichletProcess, RandomMeasures

__all__ = [
    "DirichletProcess",
    "RandomMeasures",
    "conjugate",
    "from_moments",
    "from_quantiles",
    "jeffreys",
    "max_entropy",
    "pool",
    "reference",
]
