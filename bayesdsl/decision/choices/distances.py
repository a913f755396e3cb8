"""`distance_test`: is a simpler model close enough to the truth?"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesdsl.decision.arguments import check_cost
from bayesdsl.decision.choices.losses import CLEAR_Z, Losses, checked_bounds, error_of_mean, listed_actions
from bayesdsl.decision.choices.ranges import Range
from bayesdsl.errors import ModelError
from bayesdsl.results.posteriors import Posterior


@dataclass(frozen=True, repr=False)
class DistanceTest:
    distance: float
    """The posterior mean of the distance D to the model."""
    mcse: float
    reject: bool
    resolved: bool
    """`distance` is clear of the tolerance by more than its Monte Carlo error."""
    risk_accept: float
    """The posterior mean of (D - tolerance)₊."""
    risk_reject: float
    """The posterior mean of (tolerance - D)₊."""
    tolerance: float

    def __repr__(self) -> str:
        doubt = "" if self.resolved else " That is within Monte Carlo error: more draws could change the verdict."
        return (
            f"{'Reject' if self.reject else 'Accept'} the model: its expected distance is {self.distance:.4g} (mcse "
            f"{self.mcse:.2g}), against a tolerance of {self.tolerance:.4g}.{doubt}"
        )


def distance_test(
    posterior: Any,
    distance: Callable[..., Any],
    *,
    tolerance: float,
    members: Any = None,
    bounds: tuple[float, float] | None = None,
) -> DistanceTest:
    """Reject a model if the truth is expected to be further from it than `tolerance`.

    `distance(draw)` is the distance to the model. Or `distance(draw, member)` is that to one of its `members`, or to a
    number within `bounds`, and the nearest is found for each draw.
    """
    tolerance, draws = check_cost("tolerance", tolerance), Posterior(posterior)
    if members is not None and bounds is not None:
        raise ModelError("Give members= to list the model's members, or bounds= for a range of them; not both.")
    if bounds is not None:
        distances = Range(Losses(draws, distance, "distance"), *checked_bounds(bounds)).least_by_draw()
    elif members is not None:
        distances = Losses(draws, distance, "distance").table(listed_actions(members, "members")[1]).min(axis=1)
    else:
        distances = Losses(draws, lambda draw, _: distance(draw), "distance").of("the model")
    if (bad := ~np.isfinite(distances) | (distances < -1e-9)).any():
        raise ModelError(
            f"A distance must be finite and not negative, and is {distances[bad][0]:g} in {bad.sum():,} draws."
        )
    mean, mcse, excess = float(distances.mean()), float(error_of_mean(draws, distances)), distances - tolerance
    risk_accept, risk_reject = float(np.maximum(excess, 0).mean()), float(np.maximum(-excess, 0).mean())
    return DistanceTest(
        mean, mcse, mean > tolerance, abs(mean - tolerance) > CLEAR_Z * mcse, risk_accept, risk_reject, tolerance
    )
