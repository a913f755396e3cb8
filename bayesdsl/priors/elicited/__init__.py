"""Priors from what experts say: moments, quantiles and pools; conjugate priors; and the Dirichlet process."""

from bayesdsl.priors.elicited.entropy import max_entropy
from bayesdsl.priors.elicited.exponential_family import conjugate
from bayesdsl.priors.elicited.matching import from_moments, from_quantiles
from bayesdsl.priors.elicited.pooling import pool
from bayesdsl.priors.elicited.process import DirichletProcess

__all__ = ["DirichletProcess", "conjugate", "from_moments", "from_quantiles", "max_entropy", "pool"]
