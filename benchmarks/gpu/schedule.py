"""Who runs next, with how many chains, and for how long. Nothing here reads the clock."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.gpu.standings import Attempt

_GROWTH = 1.5  # what a further rung is expected to take, as a multiple of the longest so far
_SHORTEST_TURN = 3.0


@dataclass(frozen=True)
class Turn:
    workload: str
    engine: str
    chains: int
    weight: float
    """Its claim on the time. After the first round, it is the seconds that the turn is expected to take."""


def next_rung(ladder: Sequence[int], tried: Sequence[Attempt]) -> int | None:
    """Start in the middle and climb while that pays. If the first step up does not, or nothing has worked, go down."""
    if not tried:
        return ladder[(len(ladder) - 1) // 2]
    lowest, highest = min(each.chains for each in tried), max(each.chains for each in tried)
    best = max((each for each in tried if not each.flaw), key=lambda each: each.speed.rate, default=None)
    above, below = [rung for rung in ladder if rung > highest], [rung for rung in ladder if rung < lowest]
    if above and best and best.chains == highest:
        return above[0]
    if below and (best is None or best.chains == lowest):
        return below[-1]
    return None


def expected_seconds(tried: Sequence[Attempt]) -> float:
    """Of the next rung. After a failure it has fewer chains, and so is not expected to take longer."""
    return max(_SHORTEST_TURN, *(each.held * (1 if each.failure else _GROWTH) for each in tried))


def affordable(urgent: Sequence[Turn], others: Sequence[Turn], seconds: float) -> list[Turn]:
    """The turns that are expected to fit: first the urgent ones, then the others, and the shortest first in each."""
    chosen = []
    for turns in (urgent, others):
        for turn in sorted(turns, key=lambda each: each.weight):
            if turn.weight <= seconds:
                chosen.append(turn)
                seconds -= turn.weight
    return chosen


def share(seconds: float, weights: Sequence[float]) -> float:
    """The first claim's part of the time that is left. What it does not use passes to those after it."""
    return max(seconds, 0.0) * weights[0] / sum(weights)
