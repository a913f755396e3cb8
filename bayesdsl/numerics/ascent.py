"""Climbing a log density from many starts side by side, and the normal approximation where a climb ends.

The method is L-BFGS (Liu and Nocedal, 1989), with the diagonal of Gilbert and Lemaréchal (1989), which learns each
coordinate's unit. It needs only gradients, so there is little to compile. The density may be -inf in places.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bayesdsl.numerics.arrays import HostArray

LARGEST_COVARIANCE = 150
"""With more coordinates, a mode has only a scale for each."""
UNKNOWN_WIDTH, LOG_WIDTH = 1e9, 3.0
"""The `widths` of a coordinate whose unit could be anything, and of a log or a logit."""
_MEMORY = 10
_TOLERANCE = 1e-3  # of the gain that a full step promises
_MOST_REFUSALS = 14
_LONGEST_STEP = 3.0  # in widths
_MOST_REFINEMENTS = 8
_PAIRS = 2  # of opposite draws
_FIRST_SPREADS = (0.5, 0.05, 0.001)
_OVERDISPERSION = 1.5
_NEWTON_LENGTHS = np.array([2, 1, 0.5, 0.2, 0.05, 0.01, 1e-3])[:, None]
_PROBES = 2.0 ** -np.arange(30)[:, None]


@dataclass(frozen=True)
class RowObjective:
    """A log density on the host, of points as (row, coordinate)."""

    log_density: Callable[[HostArray], HostArray]
    value_and_grad: Callable[[HostArray], tuple[HostArray, HostArray]]

    @classmethod
    def by_differences(cls, log_density: Callable[[HostArray], HostArray]) -> "RowObjective":
        """From values alone."""

        def value_and_grad(points: HostArray) -> tuple[HostArray, HostArray]:
            size, steps = points.shape[1], 1e-4 * (1 + np.abs(points) / 100)
            signs = np.vstack([np.zeros(size), np.eye(size), -np.eye(size)])
            found = log_density((points[:, None] + signs * steps[:, None]).reshape(-1, size)).reshape(len(points), -1)
            return found[:, 0], (found[:, 1 : 1 + size] - found[:, 1 + size :]) / (2 * steps)

        return cls(log_density, value_and_grad)

    def holding(self, is_held: HostArray) -> "RowObjective":
        """With no gradient in these coordinates, so that a climb leaves them."""

        def value_and_grad(points: HostArray) -> tuple[HostArray, HostArray]:
            values, gradients = self.value_and_grad(points)
            return values, np.where(is_held, 0, gradients)

        return RowObjective(self.log_density, value_and_grad)


class Ends(NamedTuple):
    """Where each climb stopped."""

    points: HostArray
    log_densities: HostArray
    scales: HostArray
    """A rough standard deviation for each coordinate."""
    converged: HostArray


def ascend(
    objective: RowObjective,
    starts: HostArray,
    widths: HostArray,
    most_steps: int = 200,
    scales: HostArray | None = None,
) -> Ends:
    """Uphill from each row. `widths` bound the spread of each coordinate, as a prior does, and `scales` guess at it."""
    x, (f, g) = starts.copy(), _evaluated(objective, starts)
    # For a quadratic, the squared gradient over the misfit is about the curvature.
    variances = 1 / (g**2 / (1 + np.abs(f[:, None]) / 100) + (widths if scales is None else scales) ** -2.0)
    ends = Ends(x.copy(), f.copy(), np.sqrt(variances), np.zeros(len(x), bool))
    rows: HostArray = np.arange(len(x))
    length, refusals, calm = np.tile([[1.0], [0], [0]], len(x))
    steps, changes = np.zeros((2, _MEMORY, *x.shape))
    direction, goes_on = variances * g, np.isfinite(f)
    for number in range(most_steps):
        if not goes_on.all():
            state = rows, x, f, g, variances, direction, length, refusals, calm
            rows, x, f, g, variances, direction, length, refusals, calm = (each[goes_on] for each in state)
            steps, changes = steps[:, goes_on], changes[:, goes_on]
        if not len(rows):
            break
        length = np.fmin(length, _LONGEST_STEP / np.abs(direction / widths).max(axis=1))
        step = length[:, None] * direction
        new_f, new_g = _evaluated(objective, x + step)
        promise, change = _dot(step, g), g - new_g
        gains = new_f > f + 1e-4 * promise
        learns = gains & (_dot(step, change) > 1e-3 * promise)
        for history, latest in ((steps, step), (changes, change)):
            history[:, learns] = np.concatenate([latest[None, learns], history[:-1, learns]])
        variances[learns] = np.fmin(_updated(variances[learns], step[learns], change[learns]), 1e4 * widths**2)
        backtrack = np.clip(np.nan_to_num(promise / (2 * (f + promise - new_f))), 0.1, 0.5)
        # Where no curvature shows, as on a plateau, the steps grow until it does.
        length = np.where(learns, 1, length * np.where(gains, 4, backtrack))
        x[gains], f[gains], g[gains] = (x + step)[gains], new_f[gains], new_g[gains]
        direction = _two_loops(g, variances, steps[: number + 1], changes[: number + 1])
        refusals = ~gains * (refusals + 1)
        is_level = ~(_dot(direction, g) > _TOLERANCE)
        calm = is_level * (calm + (learns | ~gains))
        goes_on = (calm < 3) & (refusals < _MOST_REFUSALS)
        ends.points[rows], ends.log_densities[rows], ends.scales[rows] = x, f, np.sqrt(variances)
        ends.converged[rows] = ~goes_on
    return ends


def ascend_to_mass(
    objective: RowObjective,
    starts: HostArray,
    widths: HostArray,
    most_steps: int,
    scales: HostArray,
    is_held: HostArray,
) -> Ends:
    """Towards the bulk, which in many dimensions may lie far from any mode, as it does in a funnel.

    This is mean-field variational inference on a few fixed draws (Giordano, Ingram and Broderick, 2024).
    """
    size = starts.shape[1]
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (_PAIRS, size))
    objective, signs = objective.holding(is_held), np.vstack([signs, -signs]) * ~is_held

    def value_and_grad(both: HostArray) -> tuple[HostArray, HostArray]:
        offsets = np.exp(both[:, None, size:]) * signs
        values, gradients = objective.value_and_grad((both[:, None, :size] + offsets).reshape(-1, size))
        gradients = gradients.reshape(offsets.shape)
        bound = values.reshape(len(both), -1).mean(axis=1) + both[:, size:] @ ~is_held
        return bound, np.hstack([gradients.mean(axis=1), (gradients * offsets).mean(axis=1) + ~is_held])

    first, ones = (
        np.fmin(ascend(objective, starts, widths, 0, scales).scales, 1 + np.abs(starts)),
        np.ones(starts.shape),
    )
    bound = RowObjective(lambda both: value_and_grad(both)[0], value_and_grad)
    # Under an exponential, a spread that is too wide gives gradients from which no climb recovers.
    trials = np.array([np.hstack([starts, np.log(first * share)]) for share in _FIRST_SPREADS])
    best = np.argmax([_evaluated(bound, trial)[0] for trial in trials], axis=0)
    both, guesses = trials[best, np.arange(len(starts))], np.hstack([first, ones])
    ends = ascend(bound, both, np.append(widths, ones[0]), most_steps, guesses)
    return ends._replace(points=ends.points[:, :size], scales=np.fmin(np.exp(ends.points[:, size:]), widths))


def _evaluated(objective: RowObjective, points: HostArray) -> tuple[HostArray, HostArray]:
    """A point without a finite gradient counts as impossible."""
    values, gradients = objective.value_and_grad(points)
    is_possible = np.isfinite(values) & np.isfinite(_dot(gradients, gradients))
    return np.where(is_possible, values, -np.inf), np.where(is_possible[:, None], gradients, 0)


def _updated(variances: HostArray, step: HostArray, change: HostArray) -> HostArray:
    curvature, by_step = _dot(step, change)[:, None], step / variances
    ratio = _dot(change, variances * change)[:, None] / curvature
    precision = ratio * (1 / variances - by_step**2 / _dot(step, by_step)[:, None]) + change**2 / curvature
    return np.where((precision > 0) & (precision < np.inf), 1 / precision, variances)


def _two_loops(gradient: HostArray, variances: HostArray, steps: HostArray, changes: HostArray) -> HostArray:
    curvatures = _dot(steps, changes)
    inverses, direction, weights = np.where(curvatures > 0, 1 / curvatures, 0), gradient.copy(), []
    for step, change, inverse in zip(steps, changes, inverses, strict=True):
        weights.append(inverse * _dot(step, direction))
        direction -= weights[-1][:, None] * change
    direction *= variances
    for step, change, inverse in zip(steps[::-1], changes[::-1], inverses[::-1], strict=True):
        direction += (weights.pop() - inverse * _dot(change, direction))[:, None] * step
    return direction


def _dot(rows: HostArray, others: HostArray) -> HostArray:
    return np.asarray(np.vecdot(rows, others))


@dataclass(frozen=True, eq=False)
class Mode:
    """With a normal approximation to the mass around it."""

    point: HostArray
    log_density: float
    root: HostArray
    """A square root of the covariance; in many dimensions, its diagonal alone."""
    log_mass: float
    """Up to a constant that all modes share."""
    is_peak: bool = True
    """False if the density still rises there, or is not concave. The approximation is then only a guide."""

    @property
    def spread(self) -> HostArray:
        """The standard deviation of each coordinate."""
        return np.asarray(np.linalg.norm(self.root.reshape(len(self.root), -1), axis=1))

    def unwhitened(self, white: HostArray) -> HostArray:
        return np.asarray(self.point + (white * self.root if self.root.ndim == 1 else white @ self.root.T))

    def dispersed(self, objective: RowObjective, rng: np.random.Generator) -> HostArray:
        """A start: somewhat further out than a draw would be, though never where the density has fallen far more."""
        white = _OVERDISPERSION * _PROBES * rng.normal(size=self.point.size)
        for points in np.split(self.unwhitened(white), [1, 4]):
            if (is_near := objective.log_density(points) > self.log_density - 3 * self.point.size - 3).any():
                return np.asarray(points[is_near.argmax()])
        return self.point

    def whitened(self, points: HostArray) -> HostArray:
        offsets = points - self.point
        return np.asarray(offsets * self._inverse if self.root.ndim == 1 else offsets @ self._inverse.T)

    def squared_distance(self, point: HostArray) -> float:
        """In standard deviations."""
        return float(np.nan_to_num(np.square(self.whitened(point)).sum(), nan=np.inf))

    @functools.cached_property
    def _inverse(self) -> HostArray:
        return 1 / self.root if self.root.ndim == 1 else np.linalg.inv(self.root)


def log_volume(root: HostArray) -> float:
    return float(np.log(np.abs(root)).sum() if root.ndim == 1 else np.linalg.slogdet(root).logabsdet)


def mode_at(objective: RowObjective, ends: Ends, row: int, widths: HostArray, rough: HostArray | None = None) -> Mode:
    """The mode where a climb ended, after any Newton steps that still gain. Its root is a Cholesky factor.

    The density may jump in the `rough` coordinates, so their spread is taken from how soon it falls.
    """
    point, height, spread = ends.points[row], float(ends.log_densities[row]), np.fmin(ends.scales[row], widths)
    if point.size > LARGEST_COVARIANCE:
        return Mode(point, height, spread, height + log_volume(spread), bool(ends.converged[row]))
    is_rough = np.zeros(point.size, bool) if rough is None else rough
    smooth = objective.holding(is_rough)
    for _ in range(_MOST_REFINEMENTS):
        # Differences need steps that are small against the spread, which each round therefore takes from the last.
        steps = np.diag(np.where(is_rough, 0, spread / 100))
        gradients = _evaluated(smooth, point + np.vstack([0 * point, steps, -steps]))[1]
        precision = (gradients[1 + point.size :] - gradients[1 : 1 + point.size]) * 50 / spread[:, None]
        precision = (precision + precision.T) / 2 + np.diag((30 * widths) ** -2.0)
        for k in np.flatnonzero(is_rough):
            precision[k, k] = _spread_by_probing(objective, point, height, widths[k] * np.eye(point.size)[k]) ** -2
        earlier, spread = spread, np.abs(np.diag(precision)) ** -0.5
        values, axes = np.linalg.eigh(precision * np.outer(spread, spread))
        root = np.linalg.qr((spread[:, None] * axes / np.sqrt(np.maximum(np.abs(values), 1e-14))).T).R.T
        white = root.T @ gradients[0]
        is_settled = white @ white < 0.01 and (np.abs(np.log(earlier / spread)) < np.log(30)).all()
        step, longest = root @ white, np.maximum(_LONGEST_STEP * widths, np.abs(point))
        trials = point + _NEWTON_LENGTHS * step / max(np.abs(step / longest).max(), 1)
        if is_settled or not (heights := objective.log_density(trials)).max() > height - 1e-9:
            break
        point, height = trials[heights.argmax()], float(heights.max())
    is_peak = bool(values[0] > 0 and white @ white < 0.1 and (spread < 20 * widths).all())
    return Mode(point, height, root * np.sign(np.diag(root)), height + log_volume(root), is_peak)


def _spread_by_probing(objective: RowObjective, point: HostArray, height: float, axis: HostArray) -> float:
    """The mean, over the two sides, of the longest move along the axis that lowers the log density by less than 1."""
    heights = objective.log_density(point + np.vstack([_PROBES * axis, -_PROBES * axis])).reshape(2, -1)
    is_near = np.logical_and.accumulate(heights[:, ::-1] > height - 1, axis=1)[:, ::-1]
    return float(np.abs(axis).max() * np.where(is_near, _PROBES.T, _PROBES[-1]).max(axis=1).mean())
