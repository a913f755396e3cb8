"""Modes, the Laplace approximation and importance sampling."""

from bayesdsl.approximate.estimates import map_estimate, mle
from bayesdsl.approximate.normal import laplace
from bayesdsl.approximate.weighting import importance

__all__ = ["importance", "laplace", "map_estimate", "mle"]
