"""Newton's method, indifferent to the scale of each coordinate, for a function that may be -inf in places."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayesdsl.numerics.arrays import HostArray

LARGEST_DENSE = 300
NO_CURVATURE = 1e-13
"""An eigenvalue of the curvature with a unit diagonal, below which it is rounding."""
_MOST_STEPS = 300
_MOST_PRODUCTS = 1000
_NEARLY_THERE = 1e-4


@dataclass(frozen=True)
class Maximand:
    slope: Callable[[HostArray], tuple[float, HostArray]]
    """The height, with its gradient."""
    bend: Callable[[HostArray, HostArray], HostArray]
    """Minus the Hessian at a point, times a vector."""

    def curvature(self, point: HostArray) -> HostArray:
        rows = np.array([self.bend(point, axis) for axis in np.eye(point.size)]).reshape(point.size, point.size)
        return np.asarray((rows + rows.T) / 2)


@dataclass(frozen=True)
class Ascent:
    point: HostArray
    height: float
    arrived: bool
    step: HostArray
    """The last Newton step."""


def principal_axes(curvature: HostArray, least: HostArray | float = 0.0) -> tuple[HostArray, HostArray]:
    """Eigenvalues at a unit diagonal, and as columns the directions that have these curvatures."""
    diagonal = np.maximum(np.abs(np.diag(curvature)), least)
    scale = np.where(diagonal > 1e-290, diagonal, 1) ** -0.5
    values, vectors = np.linalg.eigh(scale[:, None] * curvature * scale)
    return values, scale[:, None] * vectors


def maximize(surface: Maximand, point: HostArray, tolerance: float) -> Ascent:
    """Uphill, until a Newton step promises less than `tolerance`."""
    height, gradient = surface.slope(point)
    step, scale = np.zeros(point.size), np.ones(point.size)
    if not point.size:
        return Ascent(point, height, True, step)
    for _ in range(_MOST_STEPS):
        if point.size <= LARGEST_DENSE:
            newest = _dense_step(surface, point, gradient)
        else:
            scale = _equilibrated(surface, point, gradient, scale)
            newest = _iterative_step(surface, point, gradient, scale)
        if not np.isfinite(promise := float(newest @ gradient)):
            break
        step = newest
        moved = _along(surface, point, height, step, promise)
        if moved is None:
            return Ascent(point, height, promise < _NEARLY_THERE, step)
        point, height, gradient = moved
        if promise < tolerance:
            return Ascent(point, height, True, step)
    return Ascent(point, height, False, step)


def _dense_step(surface: Maximand, point: HostArray, gradient: HostArray) -> HostArray:
    curvature = surface.curvature(point)
    if not (np.isfinite(curvature).all() and np.isfinite(gradient**2).all()):
        return np.full(point.size, np.nan)
    values, axes = principal_axes(curvature, np.where(np.diag(curvature) > 0, 0, 1e-8 * gradient**2))
    pull = axes.T @ gradient
    is_level = (np.abs(values) < NO_CURVATURE) & (np.abs(pull) < 1e-9)
    return np.asarray(axes @ np.where(is_level, 0, pull / np.maximum(np.abs(values), NO_CURVATURE / 100)))


def _equilibrated(surface: Maximand, point: HostArray, gradient: HostArray, scale: HostArray) -> HostArray:
    """Scales at which the curvature's rows have about unit length, from a few products with random signs."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (4, 4, point.size))
    for probes in signs:
        rows = np.sqrt(np.mean([(scale * surface.bend(point, scale * probe)) ** 2 for probe in probes], axis=0))
        rows = np.maximum(rows, 1e-8 * (scale * gradient) ** 2)
        scale = scale / np.sqrt(np.where(rows > 0, rows, 1))
    return scale


def _iterative_step(surface: Maximand, point: HostArray, gradient: HostArray, scale: HostArray) -> HostArray:
    """Conjugate gradients, cut short where the surface bends upwards. SciPy's would carry on there."""
    residual = direction = scale * gradient
    step, squared = np.zeros(point.size), float(residual @ residual)
    enough = squared * np.clip(squared, 1e-10, 1e-4)
    for _ in range(_MOST_PRODUCTS):
        if squared <= enough:
            break
        bent = scale * surface.bend(point, scale * direction)
        bend, least = float(direction @ bent), NO_CURVATURE * float(direction @ direction)
        if not bend > least:
            return np.asarray(scale * (step + direction * squared / max(-bend, 1e10 * least)))
        step, residual = step + squared / bend * direction, residual - squared / bend * bent
        direction, squared = residual + (residual @ residual) / squared * direction, float(residual @ residual)
    return np.asarray(scale * step)


def _along(
    surface: Maximand, point: HostArray, height: float, step: HostArray, promise: float
) -> tuple[HostArray, float, HostArray] | None:
    """A higher point on the line, near its highest. SciPy's line searches give up at the -inf that marks a wall."""

    def at(length: float) -> tuple[HostArray, float, HostArray]:
        value, gradient = surface.slope(trial := point + length * step)
        return trial, value if np.isfinite(value) and np.isfinite(gradient).all() else -np.inf, gradient

    best = at(length := 1.0)
    if promise < _NEARLY_THERE and best[1] > height - _NEARLY_THERE and abs(best[2] @ step) < 0.9 * promise:
        return best  # the gradient still guides where rounding hides the gain in height
    while best[1] <= height:
        best = at(length := length / (2 if length > 1e-2 else 16))
        if length * promise < 1e-18 or (best[0] == point).all():
            return None
    gain = (best[1] - height) / (length * promise)
    factor = 2 if length == 1 and gain > 0.6 else 0.5 if gain < 0.4 else 1
    for _ in range(0 if factor == 1 else 4 if factor == 2 else 60):
        if (trial := at(length := length * factor))[1] <= best[1]:
            break
        best = trial
    return best


# The mode of a smooth log density, and the normal approximation there.

Slope = Callable[[HostArray], tuple[float, HostArray]]
"""A log density with its gradient."""

_MOST_BFGS_STEPS = 300
_MOST_HALVINGS = 60
_NEWTON_STEPS = 6


@dataclass(frozen=True)
class Mode:
    mode: HostArray
    height: float
    root: HostArray
    """The lower Cholesky factor of the inverse of the curvature."""

    @property
    def log_mass(self) -> float:
        return self.height + float(np.log(np.diag(self.root)).sum())


def find_mode(slope: Slope, start: HostArray, known: list[Mode]) -> Mode | None:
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
            return Mode(point, height, root)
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
    for _ in range(_MOST_BFGS_STEPS):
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
