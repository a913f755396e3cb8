"""Draws of angles, in radians: how they are marked, and their statistics on the circle (Mardia and Jupp, 2000)."""

import math
from typing import Any

import numpy as np

from bayesdsl.numerics.arrays import HostArray

TURN = 2 * math.pi

ORIGIN = "angle_origin"
"""The key in a DataArray's `encoding` that marks angles. Its value is the start of their turn, such as -π or 0.

Unlike an attribute, it stays through indexing and is dropped by arithmetic, so degrees or cosines never pass as angles.
"""


def origin_of(draws: Any) -> float | None:
    """The start of the turn, if these draws are marked as angles."""
    origin: float | None = getattr(draws, "encoding", {}).get(ORIGIN)
    return origin


def usual_origin(angles: HostArray) -> float:
    """The start of the turn that unmarked angles seem to use: 0 or -π."""
    return 0.0 if angles.min() >= 0 else -math.pi


def wrap(angles: HostArray, origin: float) -> HostArray:
    """`angles` in [origin, origin + 2π). Those already there keep every digit."""
    angles = np.asarray(angles, np.float64)
    return np.where((origin <= angles) & (angles < origin + TURN), angles, (angles - origin) % TURN + origin)


def circular_mean(angles: HostArray, origin: float, weight: HostArray | float = 1.0) -> HostArray:
    """The mean direction of each element of (chain, draw, ...)."""
    sines, cosines = ((weight * part(angles, dtype=np.float64)).sum(axis=(0, 1)) for part in (np.sin, np.cos))
    return wrap(np.arctan2(sines, cosines), origin)


def sides_of_the_cut(angles: HostArray, origin: float) -> HostArray:
    """For the elements of (chain, draw, ...) whose draws run across the end of their turn, the side of each draw."""
    flat = angles.reshape(*angles.shape[:2], -1)
    is_cut = TURN - np.ptp(flat, axis=(0, 1)) < unwrapped(flat, origin).std(axis=(0, 1))
    return np.asarray(flat.reshape(-1, flat.shape[2])[:, is_cut] > origin + math.pi)


def unwrapped(angles: HostArray, origin: float) -> HostArray:
    """(chain, draw, ...) moved by whole turns to within π of its mean direction, where it can be read as on a line."""
    return np.asarray(angles - TURN * np.round((angles - circular_mean(angles, origin)) / TURN))
