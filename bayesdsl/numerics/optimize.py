"""Finding the mode of a log density, which may be -inf in places (Nocedal and Wright, 2006, chapters 3, 6 and 7).

`maximize` runs on the host, by one line search along Newton's direction. `NewtonState` takes many small
problems side by side: `maximize_rows` loops over it in a traced program, and a caller may do so on the host, so that
each row stops on its own. Newton's method is equilibrated, so the units of a coordinate do not matter.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.sparse.linalg import cg

from bayesdsl.numerics.arrays import Array, HostArray, namespace

LARGEST_DENSE = 300
"""With more coordinates, `maximize` stores no Hessian."""
SINGULAR = 1e-13
"""An eigenvalue below this, of a Hessian that is scaled to a unit diagonal, is only rounding."""
_MOST_STEPS = 300
_MOST_CG_STEPS = 1000
_SMALL_DECREMENT = 1e-4
TRUNCATED_STEPS = 8
_MOST_TRACED_STEPS = 100
_TRACED_TOLERANCE = 1e-12
_ROW_SINGULAR = 1e-12

RowDensity = Callable[[Array], Array]
"""From points as (row, coordinate) to the log density of each. No row's density reads another row."""


class Evaluation(NamedTuple):
    point: HostArray
    log_density: float
    gradient: HostArray


@dataclass(frozen=True)
class Objective:
    """A log density on the host."""

    value_and_grad: Callable[[HostArray], tuple[float, HostArray]]
    hvp: Callable[[HostArray, HostArray], HostArray]
    """The negative Hessian at a point, times a vector."""

    def log_density(self, point: HostArray) -> float:
        return self.value_and_grad(point)[0]

    def at(self, point: HostArray) -> Evaluation:
        """A point without a finite gradient counts as impossible."""
        value, gradient = self.value_and_grad(point)
        return Evaluation(point, value if np.isfinite(value) and np.isfinite(gradient).all() else -np.inf, gradient)

    def curvature(self, point: HostArray, direction: HostArray) -> float:
        """Minus the second derivative along a direction."""
        return float(direction @ self.hvp(point, direction))

    def negative_hessian(self, point: HostArray) -> HostArray:
        rows = np.array([self.hvp(point, axis) for axis in np.eye(point.size)]).reshape(point.size, point.size)
        return np.asarray((rows + rows.T) / 2)


class Optimum(NamedTuple):
    """Where `maximize` stopped."""

    point: HostArray
    log_density: float
    gradient: HostArray
    converged: bool
    direction: HostArray
    """The last full step that was proposed."""


def maximize(objective: Objective, start: HostArray, tolerance: float) -> Optimum:
    """Uphill until the Newton decrement, which is twice the gain that a full step promises, is below `tolerance`."""
    at, direction = objective.at(start), np.zeros(start.size)
    if not start.size:
        return Optimum(*at, True, direction)
    method = _Newton(objective)
    for _ in range(_MOST_STEPS):
        proposed = method.direction(at)
        if not np.isfinite(decrement := float(proposed @ at.gradient)):
            break
        direction, is_close = proposed, decrement < tolerance
        if (higher := _line_search(objective, at, direction)) is None:
            return Optimum(*at, decrement < _SMALL_DECREMENT, direction)
        at = higher
        if is_close:  # the last step was still worth taking: it doubles the correct digits
            return Optimum(*at, True, direction)
    return Optimum(*at, False, direction)


def principal_axes(precision: HostArray, least: HostArray | float = 0.0) -> tuple[HostArray, HostArray]:
    """The eigenvalues at a unit diagonal, and as columns the directions that have these curvatures."""
    diagonal = np.maximum(np.abs(np.diag(precision)), least)
    scale = np.where(diagonal > 1e-290, diagonal, 1) ** -0.5
    values, vectors = np.linalg.eigh(scale[:, None] * precision * scale)
    return values, scale[:, None] * vectors


def _line_search(objective: Objective, start: Evaluation, direction: HostArray) -> Evaluation | None:
    """Near the highest point on the line. SciPy's line searches give up where the log density is -inf."""
    decrement, length = float(direction @ start.gradient), 1.0
    best = objective.at(start.point + direction)
    is_level = decrement < _SMALL_DECREMENT and best.log_density > start.log_density - _SMALL_DECREMENT
    if is_level and abs(best.gradient @ direction) < 0.9 * decrement:
        return best  # the gradient still guides where rounding hides the gain
    while best.log_density <= start.log_density:
        length /= 2 if length > 1e-2 else 16
        best = objective.at(start.point + length * direction)
        if length * decrement < 1e-18 or (best.point == start.point).all():
            return None
    # On a quadratic, the best step gains half of what the gradient promises.
    gain = (best.log_density - start.log_density) / (length * decrement)
    factor, tries = (2, 4) if length == 1 and gain > 0.6 else (0.5, 60) if gain < 0.4 else (1, 0)
    for _ in range(tries):
        length *= factor
        if (trial := objective.at(start.point + length * direction)).log_density <= best.log_density:
            break
        best = trial
    return best


class _Newton:
    """Newton's direction, turned uphill wherever the log density is not concave."""

    def __init__(self, objective: Objective) -> None:
        self._objective, self._scale = objective, np.ones(())

    def direction(self, at: Evaluation) -> HostArray:
        if at.point.size > LARGEST_DENSE:
            self._equilibrate(at)
            return np.asarray(self._scale * self._conjugate_gradients(at))
        precision, gradient = self._objective.negative_hessian(at.point), at.gradient
        if not (np.isfinite(precision).all() and np.isfinite(gradient**2).all()):
            return np.full(gradient.size, np.nan)
        values, axes = principal_axes(precision, np.where(np.diag(precision) > 0, 0, 1e-8 * gradient**2))
        along = axes.T @ gradient
        is_flat = (np.abs(values) < SINGULAR) & (np.abs(along) < 1e-9)
        return np.asarray(axes @ np.where(is_flat, 0, along / np.maximum(np.abs(values), SINGULAR / 100)))

    def _scaled_hvp(self, at: Evaluation, vector: HostArray) -> HostArray:
        return np.asarray(self._scale * self._objective.hvp(at.point, self._scale * vector))

    def _equilibrate(self, at: Evaluation) -> None:
        """Scale the Hessian's rows to about unit length, as judged from a few products with random signs."""
        for probes in np.random.default_rng(0).choice([-1.0, 1.0], (4, 4, at.point.size)):
            rows = np.sqrt(np.mean([self._scaled_hvp(at, probe) ** 2 for probe in probes], axis=0))
            rows = np.maximum(rows, 1e-8 * (self._scale * at.gradient) ** 2)
            self._scale = self._scale / np.sqrt(np.where(rows > 0, rows, 1))

    def _conjugate_gradients(self, at: Evaluation) -> HostArray:
        """Cut short at a direction of negative curvature, where SciPy's would carry on."""
        residual = direction = self._scale * at.gradient
        step, squared = np.zeros(at.point.size), float(residual @ residual)
        enough = squared * np.clip(squared, 1e-10, 1e-4)
        for _ in range(_MOST_CG_STEPS):
            if squared <= enough:
                break
            product = self._scaled_hvp(at, direction)
            curvature, least = float(direction @ product), SINGULAR * float(direction @ direction)
            if not curvature > least:
                return np.asarray(step + direction * squared / max(-curvature, 1e10 * least))
            step, residual = step + squared / curvature * direction, residual - squared / curvature * product
            direction, squared = residual + (residual @ residual) / squared * direction, float(residual @ residual)
        return step


class NewtonState(NamedTuple):
    """Of Newton's method with a trust region, with a row for each of many searches. The arrays are NumPy's or JAX's."""

    point: Array
    log_density: Array
    gradient: Array
    direction: Array
    """Newton's full step."""
    radius: Array
    """The most that any coordinate may move."""
    step: Array
    """What is tried next."""

    @classmethod
    def at(cls, start: Array) -> "NewtonState":
        """The first trial is `start` itself."""
        zeros, lowest = np.zeros(start.shape), np.full(len(start), -np.inf)
        return cls(start, lowest, zeros, zeros, -lowest[:, None], zeros)

    @property
    def trial(self) -> Array:
        return self.point + self.step

    @property
    def decrement(self) -> Array:
        """The gain that the gradient promises for the next step."""
        return _dot(self.gradient, self.step)[:, 0]

    def advanced(self, value: Array, gradient: Array, direction: Array, *, is_exact: bool = True) -> "NewtonState":
        """Given these at the `trial`. A row moves there if it gains, and otherwise cuts its step back.

        A direction from a few conjugate gradients is not exact, so it is trusted less far.
        """
        xp, longest = namespace(value), _longest(self.step)
        gains = (xp.isfinite(value) & (value > self.log_density))[:, None]
        if is_exact:
            radius = xp.where(gains, np.inf, longest / 4)
        else:
            radius = xp.where(gains, 2 * self.radius, xp.minimum(longest / 4, 2 * xp.log1p(longest)))
        point, value = xp.where(gains, self.trial, self.point), xp.where(gains[:, 0], value, self.log_density)
        gradient = xp.where(gains, _finite_or_zero(gradient), self.gradient)
        direction = xp.where(gains, _finite_or_zero(direction), self.direction)
        step = direction * xp.fmin(radius / _longest(direction), 1)
        if not is_exact:  # among many coordinates some step is always vast, and must not hold back the rest
            clipped = direction.clip(-radius, radius)
            step = xp.where(_dot(gradient, clipped) > 0, clipped, step)
        return NewtonState(point, value, gradient, direction, radius, step)


def maximize_rows(log_density: RowDensity, start: Array) -> tuple[Array, Array, Array]:
    """Traced. The mode of each row, its log density, and a square root of the inverse of the negative Hessian there."""

    def advance(carry: tuple[NewtonState, Array, Array]) -> tuple[NewtonState, Array, Array]:
        state, old_root, count = carry
        value, gradient, precision = row_derivatives(log_density, state.trial)
        root = _inverse_root(precision)
        new = state.advanced(value, gradient, (root @ (root.mT @ gradient[..., None]))[..., 0])
        return new, jnp.where((new.log_density > state.log_density)[:, None, None], root, old_root), count + 1

    def goes_on(carry: tuple[NewtonState, Array, Array]) -> Array:
        state, _, count = carry
        return (count == 0) | ((state.decrement > _TRACED_TOLERANCE).any() & (count < _MOST_TRACED_STEPS))

    identity = jnp.broadcast_to(jnp.eye(start.shape[1]), (*start.shape, start.shape[1]))
    state, root, _ = lax.while_loop(goes_on, advance, (NewtonState.at(start), identity, 0))
    return state.point, state.log_density, root


def row_derivatives(log_density: RowDensity, point: Array) -> tuple[Array, Array, Array]:
    """Traced. Each row's value, gradient and negative Hessian. One product gives a column of all the Hessians."""
    value, gradient, hvp = _linearized(log_density, point)
    return value, gradient, jax.vmap(hvp, out_axes=2)(jnp.eye(point.shape[1]))


def row_directions(gradient: HostArray, precision: HostArray) -> HostArray:
    """Newton's, on the host. Only the rows at a saddle pay for an eigendecomposition."""
    scale, unit = _equilibrated(precision)
    unit = unit + _ROW_SINGULAR * np.eye(gradient.shape[1])
    direction = scale * np.linalg.solve(unit, scale * gradient[..., None])
    is_saddle = (np.linalg.slogdet(unit).sign <= 0) | ~(_dot(gradient, direction[..., 0])[:, 0] > 0)
    root = _inverse_root(precision[is_saddle])
    direction[is_saddle] = root @ (root.mT @ gradient[is_saddle, :, None])
    return np.asarray(direction[..., 0])


def truncated_newton(log_density: Callable[[Array], Array], point: Array, groups: HostArray) -> tuple[Array, ...]:
    """Traced, for one row. The value, the gradient, and roughly Newton's direction by a few conjugate gradients.

    `groups` has a mask for each of a few groups of coordinates. So few interact within one that the Hessian's row sums
    stand for its diagonal, which is the preconditioner.
    """
    value, gradient, hvp = _linearized(log_density, point)
    diagonal = jnp.abs(jnp.where(groups, jax.vmap(hvp)(jnp.asarray(groups, float)), 0).sum(axis=0)) + 1e-100
    step = cg(hvp, gradient, M=lambda vector: vector / diagonal, tol=1e-12, maxiter=TRUNCATED_STEPS)[0]
    return value, gradient, jnp.where(step @ gradient > 0, step, gradient / diagonal)


def _linearized(log_density: RowDensity, point: Array) -> tuple[Array, Array, Callable[[Array], Array]]:
    def total(point: Array) -> tuple[Array, Array]:
        return (values := log_density(point)).sum(), values

    gradient, product, value = jax.linearize(jax.grad(total, has_aux=True), point, has_aux=True)
    return value, gradient, lambda vector: -product(jnp.broadcast_to(vector, point.shape))


def _equilibrated(precision: Array) -> tuple[Array, Array]:
    """The scales, as columns, that give each matrix a unit diagonal; and the scaled matrices."""
    xp, precision = namespace(precision), _finite_or_zero(precision)
    diagonal = xp.abs(xp.diagonal(precision, axis1=1, axis2=2))
    scale = xp.where(diagonal > 0, diagonal, 1)[..., None] ** -0.5
    return scale, scale * precision * scale.mT


def _inverse_root(precision: Array) -> Array:
    """With every eigenvalue made positive, so that Newton's direction is uphill at a saddle too."""
    xp, (scale, unit) = namespace(precision), _equilibrated(precision)
    values, vectors = xp.linalg.eigh(unit)
    return scale * vectors * xp.where(xp.abs(values) > _ROW_SINGULAR, xp.abs(values), 1)[:, None] ** -0.5


def _dot(rows: Array, others: Array) -> Array:
    return (rows * others).sum(axis=1, keepdims=True)


def _longest(step: Array) -> Array:
    return abs(step).max(axis=1, keepdims=True)


def _finite_or_zero(array: Array) -> Array:
    xp = namespace(array)
    return xp.where(xp.isfinite(array), array, 0)
