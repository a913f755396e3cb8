"""The mode of a smooth log density, and the normal approximation there."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayesdsl.numerics.arrays import HostArray

Slope = Callable[[HostArray], tuple[float, HostArray]]
"""A log density with its gradient."""

_MOST_STEPS = 300
_MOST_HALVINGS = 60
_NEWTON_STEPS = 6


@dataclass(frozen=True)
class Peak:
    mode: HostArray
    height: float
    root: HostArray
    """The lower Cholesky factor of the inverse of the curvature."""

    @property
    def log_mass(self) -> float:
        return self.height + float(np.log(np.diag(self.root)).sum())


def find_peak(slope: Slope, start: HostArray, known: list[Peak]) -> Peak | None:
    """The peak uphill from `start`, which may be one of those `known`. None if there is no round peak to be found."""
    point = _climb(slope, start)
    for peak in known:
        if np.linalg.norm(np.linalg.solve(peak.root, point - peak.mode)) < 0.5:
            return peak
    spread = 1e-3 * (1 + np.abs(point))
    for _ in range(_NEWTON_STEPS):
        height, gradient = slope(point)
        curvature = _curvature(slope, point, spread / 100)
        if not (np.isfinite(curvature).all() and (np.diag(curvature) > 0).all()):
            return None
        was_fine, spread = (spread < 10 * np.diag(curvature) ** -0.5).all(), np.diag(curvature) ** -0.5
        try:
            root = spread[:, None] * np.linalg.cholesky(np.linalg.inv(curvature * np.outer(spread, spread)))
        except np.linalg.LinAlgError:
            if was_fine:
                return None
            continue
        if was_fine and np.linalg.norm(root.T @ gradient) < 0.05:
            return Peak(point, height, root)
        point = _line_search(slope, point, height, root @ (root.T @ gradient), 0.0)[0]
    return None


def by_differences(density: Callable[[HostArray], float], point: HostArray) -> tuple[float, HostArray]:
    """A `Slope` from values alone."""
    steps = np.diag(1e-4 * (1 + np.abs(point) / 100))
    return density(point), np.array(
        [(density(point + step) - density(point - step)) / (2 * step.sum()) for step in steps]
    )


def _climb(slope: Slope, point: HostArray) -> HostArray:
    """BFGS with backtracking. SciPy's line searches give up at the -inf that marks a wall."""
    height, gradient = slope(point)
    inverse, is_scaled = np.eye(point.size) / max(1.0, float(np.linalg.norm(gradient))), False
    for _ in range(_MOST_STEPS):
        direction = inverse @ gradient
        promise = float(direction @ gradient)
        if not promise > (1e-7 if is_scaled else 0):
            break
        new_point, new_height, new_gradient = _line_search(slope, point, height, direction, 1e-4 * promise)
        if new_point is point:
            break
        step, turn = new_point - point, gradient - new_gradient
        if (bend := step @ turn) > 0:
            inverse = inverse if is_scaled else np.eye(point.size) * bend / (turn @ turn)
            projection = np.eye(point.size) - np.outer(step, turn) / bend
            inverse, is_scaled = projection @ inverse @ projection.T + np.outer(step, step) / bend, True
        else:
            inverse = 3 * inverse
        point, height, gradient = new_point, new_height, new_gradient
    return point


def _line_search(
    slope: Slope, point: HostArray, height: float, direction: HostArray, gain: float
) -> tuple[HostArray, float, HostArray]:
    for halvings in range(_MOST_HALVINGS):
        trial = point + direction / 2**halvings
        value, gradient = slope(trial)
        if value > height + gain / 2**halvings and np.isfinite(gradient).all():
            return trial, value, gradient
    return point, height, np.zeros(point.size)


def _curvature(slope: Slope, point: HostArray, steps: HostArray) -> HostArray:
    rows = [(slope(point - step)[1] - slope(point + step)[1]) / (2 * step.sum()) for step in np.diag(steps)]
    return np.asarray((np.array(rows) + np.array(rows).T) / 2)
