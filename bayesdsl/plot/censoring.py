"""Replicates that are censored as the data were, so that a predictive check compares like with like."""

from dataclasses import dataclass

import numpy as np

from bayesdsl.numerics.arrays import HostArray
from bayesdsl.plot.scalars import quantiles


@dataclass(frozen=True, eq=False)
class Sample:
    """A censored value stands at its limit. Its side is 1 if the truth is above that, and -1 if below."""

    values: HostArray
    sides: HostArray

    @classmethod
    def exact(cls, values: HostArray) -> "Sample":
        return cls(values, np.zeros(values.shape, np.int8))


def censored(replicates: HostArray, data: HostArray, low: HostArray, high: HostArray) -> tuple[Sample, Sample, int]:
    """The replicates and the data, whose NaN cells lie within their bounds; and how many of those are intervals.

    An interval depends on the value that it hides, so no replicate can be given one. The datum is drawn within it.
    """
    rng, is_hidden = np.random.default_rng(0), np.isnan(data)
    has_low, has_high = low > replicates.min(), high < replicates.max()
    # A bound that no replicate passes is as good as open, unless the cell has no other.
    has_low, has_high = has_low | (np.isfinite(low) & ~has_high), has_high | (np.isfinite(high) & ~has_low)
    sides = has_low.astype(np.int8) - has_high
    seen = Sample(np.where(is_hidden, np.where(has_low, low, high), data), sides * is_hidden)
    for cell in (intervals := np.flatnonzero(is_hidden & has_low & has_high)):
        inside = replicates[(low[cell] <= replicates[:, cell]) & (replicates[:, cell] <= high[cell]), cell]
        seen.values[cell] = rng.choice(inside) if inside.size else (low[cell] + high[cell]) / 2
    expected = Sample.exact(replicates.copy())
    for side, bound in ((1, low), (-1, high)):
        own = np.where(sides == side, side * bound, np.nan)
        limits = _limits(own, side * seen.values, seen.sides == side, ~is_hidden, len(replicates), rng)
        is_past = side * replicates >= limits
        np.copyto(expected.values, side * limits, where=is_past)
        expected.sides[is_past] = side
    return expected, seen, len(intervals)


def _limits(
    own: HostArray, values: HostArray, is_censored: HostArray, is_exact: HostArray, count: int, rng: np.random.Generator
) -> HostArray:
    """The upper limit of each cell, as (replicate, cell).

    The model reads no bound of an exact cell, so that may be a filler, such as the time of the event itself. Its limit
    is then drawn from the Kaplan-Meier estimate for the limits, given that it lies above the value.
    """
    room = (own - values)[is_exact]
    follows_the_value = room.size > 1 and np.allclose(room, room[0]) and np.ptp(own[is_exact]) > 0
    is_known = is_censored | (is_exact & (room > 0).all() & (not follows_the_value))
    times, ends = np.unique(values[is_censored], return_counts=True)
    at_risk = len(values) - np.searchsorted(np.sort(values), times)
    with np.errstate(divide="ignore"):
        hazard = np.append(0, -np.log1p(-ends / at_risk).cumsum())
    reached = hazard[np.searchsorted(times, values, "right")] + rng.exponential(size=(count, len(values)))
    return np.where(is_known, own, np.append(times, np.inf)[np.searchsorted(hazard[1:], reached)])


def censored_in_words(expected: Sample, seen: Sample, prob: float) -> str:
    words = []
    for side, name in ((-1, "left"), (1, "right")):
        count, (_, low, high, *_) = (seen.sides == side).sum(), quantiles((expected.sides == side).sum(1), prob)
        if count or high:
            words.append(f"{count:,} {name}-censored, against {low:,} to {high:,} predicted")
    return "\n".join(words)
