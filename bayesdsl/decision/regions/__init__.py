"""Highest posterior density regions from draws."""

from bayesdsl.decision.regions.highest_density import hpd
from bayesdsl.decision.regions.region import Region, Regions

__all__ = ["Region", "Regions", "hpd"]
