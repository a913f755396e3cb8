"""The multipliers that tilt weights on a mesh until some functions have mean zero."""

import numpy as np

from bayesdsl.numerics.arrays import HostArray

_MOST_STEPS = 150
_NEGLIGIBLE = 1e-9  # in standard deviations


def solve(x: HostArray, base: HostArray, values: HostArray, places: list[float], start: HostArray) -> HostArray | None:
    """For log weights `base` at the points `x`. None where there is no solution.

    Far points would rule every Newton step, so they are let in by degrees, in windows that grow around `places`.
    """
    if start.any() and (found := _newton(base, values, start)) is not None:
        return found
    centre = float(np.median(places)) if places else 0.0
    distance = np.abs(x - centre)
    radius = (np.ptp(places) if places else 0) or abs(centre) or 1.0
    latest = np.zeros_like(start)
    for reach in radius * 2.0 ** np.array([1, 3, 5, 8, 12, 16, 32, 64, 512]):
        near = distance <= reach
        if not near.any():
            continue
        window = base[near], values[near]
        found = _newton(*window, min(latest, 0 * latest, key=lambda each: _tilt(*window, each)[0]))
        if near.all():
            return found
        if found is not None:
            latest = found
            is_nearly_whole = _tilt(base, values, found)[0] - _tilt(*window, found)[0] < 0.01
            if is_nearly_whole and (found := _newton(base, values, found)) is not None:
                return found
    return None


def _tilt(base: HostArray, values: HostArray, multipliers: HostArray) -> tuple[float, HostArray]:
    """The log of the total weight, which is convex and least at the solution, and each point's share."""
    logs = base + values @ multipliers
    weights = np.exp(logs - logs.max())
    return float(logs.max() + np.log(weights.sum())), weights / weights.sum()


def _newton(base: HostArray, values: HostArray, multipliers: HostArray) -> HostArray | None:
    level, shares = _tilt(base, values, multipliers)
    best, least = multipliers, np.inf
    for _ in range(_MOST_STEPS):
        if not np.isfinite(level):
            break
        # Second moments about zero stand in for the covariance, which they equal at the solution.
        roots = np.sqrt(shares[shares > 0])
        design = roots[:, None] * values[shares > 0]
        units = np.linalg.norm(design, axis=0)
        units[units == 0] = 1
        step = -np.linalg.lstsq(design / units, roots, rcond=1e-13)[0] / units
        miss = float(np.linalg.norm(design @ step))
        if least < _NEGLIGIBLE and miss > least / 2:
            break
        if miss < least:  # a rounding error in a multiplier that should be 0 would rule the far tail
            best, least = np.where(np.abs(multipliers) * units < _NEGLIGIBLE / 100, 0, multipliers), miss
        step /= max(1 - miss**2, 1e-6)
        for length in 0.5 ** np.arange(50):
            trial = _tilt(base, values, multipliers + length * step)
            if trial[0] < level or (miss < 1e-4 and trial[0] < level + 1e-9):
                break
        else:
            break
        multipliers, (level, shares) = multipliers + length * step, trial
    return best if least < 10 * _NEGLIGIBLE else None
