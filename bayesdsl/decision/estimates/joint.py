"""The search for a vector action under one loss on the whole vector."""

import itertools
from collections.abc import Callable

import numpy as np
from scipy import optimize

from bayesdsl.decision.batches import spread
from bayesdsl.decision.estimates.result import Action
from bayesdsl.decision.estimates.risk import Risk, error_step, in_half_samples, indifferent, unbounded, undefined
from bayesdsl.decision.quantiles import zero_if_certain
from bayesdsl.decision.search import minimise
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.results.diagnostics import mcse_mean

Expected = Callable[[HostArray], float]

_MOST_ELEMENTS, _MOST_IF_COSTLY = 200, 40
_MOST_ROUNDS = 6
_NUDGE = 1e-3
_WALL = 100.0  # stands for an undefined loss, which would stop a line search
_LINE = np.array([-1, -0.1, 0, 0.1, 1])[:, None]
_SIMPLEX_ELEMENTS = 6


def joint_action(risk: Risk) -> Action:
    """`value` and `mcse` have one axis for the elements."""
    size = risk.theta.shape[1]
    if size > (_MOST_IF_COSTLY if risk.costly else _MOST_ELEMENTS):
        raise ModelError(
            f"A loss on a whole vector is searched for at most {_MOST_ELEMENTS} elements if written with operators or "
            f"jax.numpy, else {_MOST_IF_COSTLY}, and this site has {size}. If the loss is a sum over the elements, "
            "return its terms unsummed: the action is the same, and there is no limit."
        )

    def expected(action: HostArray) -> float:
        return float(np.nan_to_num(risk.by_batch(action).sum(), nan=np.inf, posinf=np.inf, neginf=-np.inf))

    centre, unit = risk.centre_and_unit()
    starts = _starts(risk, centre, unit)
    risks = np.nan_to_num([risk(start)[0] for start in starts], nan=np.inf, posinf=np.inf, neginf=-np.inf)
    if risks.min() == np.inf:
        losses = risk.by_draw(centre)[:, 0]
        draw = np.isfinite(losses).argmin()
        raise undefined(risk.theta[draw], centre, losses[draw])
    value = starts[risks.argmin()]
    ends = [_descend(expected, start, unit) for start in _in_other_valleys(expected, starts, risks, risk.costly)]
    lowest = min(ends, key=lambda end: float(risk(end)[0]))
    if expected(lowest) < risks.min() - 1e-14 * abs(risks.min()):
        value = lowest
    elif risks.min() == risks.max():
        raise indifferent()
    mcse = _error(risk, value, unit) if risk.can_give_errors else np.full(size, np.nan)
    return Action(value, zero_if_certain(mcse, risk.by_chain(risk.theta)), risk.by_chain(risk.by_draw(value)[:, 0]))


def _starts(risk: Risk, centre: HostArray, unit: HostArray) -> HostArray:
    """The middle, the commonest draws, draws from all along the chains, and corners beyond them all."""
    theta = risk.theta.astype(np.float64)
    count = 8 if risk.costly else 60
    rows, counts = np.unique(theta[:: 1 + len(theta) // 20_000], axis=0, return_counts=True)
    common = rows[np.argsort(-counts)[: min(count, int((counts > 1).sum()))]]
    along = theta[np.linspace(0, len(theta) - 1, count).astype(int)]
    sides = np.array([theta.min(axis=0) - unit / 10, theta.max(axis=0) + unit / 10]).T
    corners = list(itertools.product(*sides)) if len(centre) <= 3 else sides.T
    return np.vstack([common, centre, theta.mean(axis=0), along, corners, np.full(len(centre), 0.5)])


def _in_other_valleys(expected: Expected, starts: HostArray, risks: HostArray, costly: bool) -> list[HostArray]:
    """The best start, and up to two more that a ridge parts from those before them."""
    best, *others = np.argsort(risks, kind="stable")[: 6 if costly else 40]
    chosen = [best]
    for other in others:
        if len(chosen) < 3 and all(expected((starts[other] + starts[each]) / 2) > risks[other] for each in chosen):
            chosen.append(other)
    return list(starts[chosen])


def _descend(expected: Expected, action: HostArray, unit: HostArray) -> HostArray:
    """Searches along each axis find the scale, and those in all directions at once follow a valley."""
    for _ in range(_MOST_ROUNDS):
        before = action
        for direction in np.diag(unit):
            action = _along(expected, action, direction)
        unit = np.maximum(unit, np.abs(action - before) / 1e4)
        step, gain = _follow_valley(expected, action, unit)
        action = action + unit * step
        if not np.abs(step).max() < 1e12:
            raise unbounded(action)
        if np.abs(step).max() < 0.01 or gain < 1e-5 * len(action):
            break
    return action


def _follow_valley(expected: Expected, origin: HostArray, unit: HostArray) -> tuple[HostArray, float]:
    """A step in units, and its gain as a share of what an error of one unit costs."""
    size, least = len(origin), expected(origin)
    rises = np.array([expected(origin + direction / 10) - least for direction in np.diag(unit)])
    rises = rises[np.isfinite(rises) & (rises > 0)]
    height = 100 * np.median(rises) if len(rises) else 1

    def scaled(step: HostArray) -> float:
        return min(float((expected(origin + unit * step) - least) / height), _WALL)

    def slope(step: HostArray) -> HostArray:
        """Over a width that smooths the small kinks of single draws."""
        return np.asarray(
            np.array([scaled(step + nudge) - scaled(step - nudge) for nudge in _NUDGE * np.eye(size)]) / (2 * _NUDGE)
        )

    options = {"ftol": 1e-8, "maxls": 8, "maxiter": 60}
    step = optimize.minimize(scaled, np.zeros(size), jac=slope, method="L-BFGS-B", options=options).x
    step = step if scaled(step) < 0 else np.zeros(size)
    if size <= _SIMPLEX_ELEMENTS:  # a simplex passes the large kinks and steps
        simplex = {"initial_simplex": step + np.eye(size + 1, size) / 20, "xatol": 1e-3, "fatol": np.inf}
        step = optimize.minimize(scaled, step, method="Nelder-Mead", options=simplex).x
    return step, -scaled(step)


def _along(expected: Expected, action: HostArray, direction: HostArray) -> HostArray:
    found = minimise(
        lambda t: np.array([expected(action + (t[0] - 1) * direction)]), 1 + _LINE, beyond=True, tolerance=1e-3
    )
    moved = action + (found.point[0] - 1) * direction
    if found.unbounded[0] or found.value[0] < -1e290:
        raise unbounded(moved)
    return moved if found.value[0] < expected(action) else action


def _error(risk: Risk, value: HostArray, unit: HostArray) -> HostArray:
    """The error of the mean slope over the curvature; or, if more, the spread among rival actions."""
    axes = np.eye(len(value))
    steps = error_step(lambda shift: np.hstack([risk.by_batch(value + row) for row in shift * axes]), 0.05 * unit)
    moves = steps * axes
    middle = risk.by_batch(value)

    def bend(move: HostArray) -> float:
        return float((risk.by_batch(value + move) + risk.by_batch(value - move) - 2 * middle).sum())

    curvature = np.diag([bend(move) for move in moves])
    for i, j in itertools.combinations(range(len(value)), 2):
        mixed = bend(moves[i] + moves[j]) - curvature[i, i] - curvature[j, j]
        curvature[i, j] = curvature[j, i] = mixed / 2
    slopes = np.hstack([risk.by_draw(value + move) - risk.by_draw(value - move) for move in moves]) / 2
    if not (np.isfinite(curvature).all() and np.isfinite(slopes).all()):
        return np.full(len(value), np.nan)
    if np.linalg.eigvalsh(curvature)[0] <= 0:  # a rough loss: its mixed differences are noise
        curvature = np.diag(np.diag(curvature))
    local = steps * np.nan_to_num(mcse_mean(risk.by_chain(slopes @ np.linalg.pinv(curvature))))
    if np.mean(slopes == 0) > 0.5:  # a loss made of steps has no curvature to read, so give it rivals all around
        for offset in np.geomspace(0.02, 0.5, 300)[:, None] * np.random.default_rng(0).normal(size=(300, len(value))):
            risk(value + unit * offset)
        local = np.zeros(len(value))
    rivals = [(value, middle), *(pair for pair in risk.tried if (np.abs(pair[0] - value) > 3 * local).any())]
    winners = in_half_samples(np.array([by_batch for _, by_batch in rivals]))[..., 0].argmin(axis=0)
    return np.asarray(np.maximum(local, spread(np.array([action for action, _ in rivals])[winners])))
