"""The highest density region of a known scalar distribution."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bayesdsl.decision.regions.exact_integers import IntegerSets
from bayesdsl.decision.regions.exact_law import Curve, Law, is_distribution, read_law
from bayesdsl.decision.regions.exact_reals import RealSets
from bayesdsl.decision.regions.reference import Reference
from bayesdsl.decision.regions.region import Region
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray, float64

__all__ = ["exact_region", "exact_sets", "is_distribution"]

Measure = Callable[[Any], Any]


def exact_region(distribution: Any, prob: float, measure: Measure | None = None, circular: bool = False) -> Region:
    """The region of a NumPyro or frozen SciPy distribution, for a `prob` that has been checked."""
    with float64():
        return exact_sets(distribution, measure, circular).holding(prob)


def exact_sets(distribution: Any, measure: Measure | None, circular: bool) -> RealSets | IntegerSets:
    """All the regions of a distribution. Call it, and use the result, in 64 bits."""
    law = read_law(distribution)
    if law.discrete:
        if circular:
            raise ModelError(f"circular=True is for angles in radians, and this {law.name} is discrete. Leave it out.")
        return IntegerSets(law, _height(law, measure))
    origin = (0.0 if law.low >= 0 else -math.pi) if circular else None
    if origin is not None:
        law = law.on_circle(origin)
    return RealSets(law, _height(law, measure), origin)


def _height(law: Law, measure: Measure | None) -> Curve:
    if measure is None:
        return law.log_density

    def height(x: HostArray) -> HostArray:
        logs = law.log_density(x)
        # The measure need only be defined where there is mass.
        live = (logs > -800) & (law.discrete | ((law.low < x) & (x < law.high)))
        logs[~live] = -np.inf
        if live.any():
            logs[live] -= np.log(_reference(measure, x[live]))
        return logs

    return height


def _reference(measure: Measure, points: HostArray) -> HostArray:
    values = Reference(measure).at(points)
    if (bad := ~(values >= 0)).any():
        raise ModelError(
            f"measure is {values[bad][0]} at {points[bad][0]:g}. It must be a positive density wherever there is mass."
        )
    return values
