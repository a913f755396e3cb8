"""Angles: bring them into one turn, and open the circle where it is emptiest."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

TURN = 2 * math.pi


def origin_of(angles: NDArray[np.float64]) -> float:
    """The start of the turn that the draws seem to use: 0 or -π."""
    return 0.0 if angles.min() >= 0 else -math.pi


def wrap(angles: NDArray[Any], origin: float) -> NDArray[np.float64]:
    """`angles` in [origin, origin + 2π). Those already there keep every digit."""
    angles = angles.astype(np.float64)
    return np.where((origin <= angles) & (angles < origin + TURN), angles, (angles - origin) % TURN + origin)


def emptiest_place(gaps: NDArray[np.float64], counts: NDArray[np.intp], span: int) -> int:
    """Which of the distinct, sorted angles follows the widest gap within the longest arc of `span` draws.

    `gaps` holds the room before each angle.
    """
    owner = np.repeat(np.arange(len(gaps)), counts)
    places = gaps.cumsum()[owner]
    twice_round = np.concatenate([places, places + places[-1]])
    start = int(np.argmax(twice_round[span : span + len(owner)] - places))
    candidates = owner.take(np.arange(start + 1, start + span + 1), mode="wrap")
    return int(candidates[np.argmax(gaps[candidates])])
