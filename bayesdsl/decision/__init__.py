"""From the draws of any sampler to regions and decisions."""

from bayesdsl.decision import loss
from bayesdsl.decision.estimates import Estimate, estimate
from bayesdsl.decision.intervals import Interval, interval
from bayesdsl.decision.regions import hpd
from bayesdsl.decision.regions.region import Region, Regions

__all__ = ["Estimate", "Interval", "Region", "Regions", "estimate", "hpd", "interval", "loss"]
