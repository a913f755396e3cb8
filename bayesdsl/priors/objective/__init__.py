"""Priors that follow from the family alone."""

from bayesdsl.priors.objective.rules import jeffreys, reference

__all__ = ["jeffreys", "reference"]
