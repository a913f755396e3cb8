"""The numerical search for a Bayes action, and its Monte Carlo error.

`separate_actions` finds one action for each element, with all elements side by side. `joint_action` finds a vector
under one loss on the whole of it. Neither assumes that the loss is smooth or has one minimum.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import scipy

from bayesdsl.decision.estimates.formulas import Action
from bayesdsl.decision.monte_carlo_error import BATCHES, HALF_SAMPLES, batch_of_each, spread, zero_if_certain
from bayesdsl.decision.search import Minimum, minimise
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.results.diagnostics import mcse_mean
from bayesdsl.results.pareto import pareto_k

Losses = Callable[[HostArray, HostArray], HostArray]
"""From draws (draw, element) and an action (element,) to losses (draw, element), or (draw, 1) for a whole site."""

_IN_CACHE = 2**17  # numbers
_STEP_IN_ERRORS = 3

_SCAN_BUDGET = 2e7  # losses
_POWERS = 10.0 ** np.arange(-18, 18.1, 0.5)
_ANY_SCALE = np.concatenate([-_POWERS[::-1], [0], _POWERS])
_AROUND = np.array([-2, -1.2, -0.7, -0.3, 0, 0.3, 0.7, 1.2, 2])  # in steps from `_error_step`
_SHORT_TAIL = -0.4  # a Pareto k below which the draws show where the posterior ends

_Expected = Callable[[HostArray], float]

_MOST_ELEMENTS, _MOST_IF_COSTLY = 200, 40
_MOST_ROUNDS = 6
_NUDGE = 1e-3
_WALL = 100.0  # stands for an undefined loss, which would stop a line search
_LINE = np.array([-1, -0.1, 0, 0.1, 1])[:, None]
_SIMPLEX_ELEMENTS = 6


@dataclass
class ExpectedLoss:
    """The expected loss of actions over the draws, kept by batch so that its Monte Carlo error can be read off."""

    losses: Losses
    theta: HostArray
    """As (draw, element), with the chains end to end."""
    chains: int
    costly: bool = False
    """Whether actions must be tried sparingly."""
    in_parts: bool = False
    """Whether `losses` is quicker on a batch at a time, which stays in cache."""
    tried: list[tuple[HostArray, HostArray]] = field(default_factory=list)
    """Each action given to `__call__`, with its result from `by_batch`."""

    def __post_init__(self) -> None:
        self.starts = np.unique(batch_of_each(len(self.theta)), return_index=True)[1]

    def __call__(self, action: HostArray) -> HostArray:
        self.tried.append((action.copy(), self.by_batch(action)))
        return np.asarray(self.tried[-1][1].sum(axis=0))

    def by_draw(self, action: HostArray) -> HostArray:
        return self.losses(self.theta, action)

    def by_chain(self, by_draw: HostArray) -> HostArray:
        return by_draw.reshape(self.chains, -1, *by_draw.shape[1:])

    def by_batch(self, action: HostArray) -> HostArray:
        """Each batch's share of the expected loss."""
        if self.theta.size <= _IN_CACHE or not self.in_parts:
            return self.in_batches(self.by_draw(action))
        parts = np.split(self.theta, self.starts[1:])
        return np.asarray(np.array([self.losses(part, action).sum(axis=0) for part in parts]) / len(self.theta))

    def in_batches(self, by_draw: HostArray) -> HostArray:
        return np.asarray(np.add.reduceat(by_draw, self.starts, axis=0) / len(self.theta))

    @property
    def can_give_errors(self) -> bool:
        return len(self.starts) == BATCHES

    def centre_and_unit(self) -> tuple[HostArray, HostArray]:
        """A middle draw of each element, and a positive measure of its spread."""
        ordered = np.sort(self.theta[:: 1 + len(self.theta) // 20_000], axis=0).astype(np.float64)
        low, middle, high = ordered[(np.array([0.16, 0.5, 0.84]) * len(ordered)).astype(int)]
        widths = np.array([(high - low) / 2, ordered[-1] - ordered[0], np.abs(middle), np.ones(len(middle))])
        return middle, np.take_along_axis(widths, (widths > 0).argmax(axis=0)[None], axis=0)[0]


def _in_half_samples(by_batch: HostArray) -> HostArray:
    """From (..., batch, element) to (..., half sample, element), with inf where the loss is undefined."""
    return np.asarray(np.nan_to_num(HALF_SAMPLES @ by_batch, nan=np.inf, posinf=np.inf))


def _error_step(shifted: Callable[[HostArray], HostArray], step: HostArray) -> HostArray:
    """A step of a few Monte Carlo errors of the action: wide enough to smooth over kinks, and no wider.

    `shifted` gives the expected loss, by batch, of the best action plus a shift.
    """
    middle = shifted(0 * step).sum(axis=0)
    live = np.ones(len(step), dtype=bool)
    for _ in range(12):
        up, down = shifted(step), shifted(-step)
        second_difference = (up + down).sum(axis=0) - 2 * middle
        wanted = _STEP_IN_ERRORS * spread(HALF_SAMPLES @ (up - down)) / (2 * second_difference)
        rounding = 1e-11 * np.abs(middle)
        factor = np.maximum(wanted, np.sqrt(rounding / second_difference)).clip(0.03, 10)
        factor = np.where(
            np.isfinite(second_difference), np.where(second_difference > 1e-3 * rounding, factor, 10), 0.03
        )
        step = np.where(live, step * factor, step)
        live &= np.abs(np.log(factor)) > np.log(2)
        if not live.any():
            break
    return step


def _undefined(theta: HostArray, action: HostArray, loss: float) -> ModelError:
    return ModelError(
        f"The loss is {'NaN' if np.isnan(loss) else 'infinite'} at theta = {theta}, action = {action}, and the search "
        "found no best action at which it is a number on every draw. Give a loss that is defined wherever the draws "
        "lie: look for a log, a root or a division."
    )


def _unbounded(action: HostArray) -> ModelError:
    return ModelError(
        f"The search is unbounded: the expected loss was still falling at action = {action}, so no action is best. "
        "Check the sign (a loss is minimised, so negate a utility), or give limits with bd.decide(..., bounds=)."
    )


def _indifferent() -> ModelError:
    return ModelError(
        "The expected loss is the same for every action that was tried, so none is best. "
        "Give a loss(theta, action) that depends on the action."
    )


def separate_actions(risk: ExpectedLoss) -> Action:
    """Arrays have one axis for the elements."""
    centre, unit = risk.centre_and_unit()
    ordered = np.sort(risk.theta, axis=0).astype(np.float64)
    count = 13 if risk.costly else int(np.clip(_SCAN_BUDGET / risk.theta.size, 13, 200))
    grid = _grid(ordered, unit, count)
    value = _best(risk, grid, centre)
    value = _prefer_valley_among_draws(risk, grid, ordered, value)
    value = _prefer_repeated_draws(risk, ordered, value, max(count, 40))
    losses = risk.by_draw(value)
    losses = np.where(_is_held_by_extreme_draw(risk, value, unit), np.inf, losses)
    mcse = _error(risk, value, unit) if risk.can_give_errors else np.full(len(value), np.nan)
    return Action(value, zero_if_certain(mcse, risk.by_chain(risk.theta)), risk.by_chain(losses))


def _grid(ordered: HostArray, unit: HostArray, count: int) -> HostArray:
    """Draws of evenly spaced rank, even steps across the gaps between them, and points outside."""
    low, high = ordered[0], ordered[-1]
    ranked = ordered[np.linspace(0, len(ordered) - 1, count).astype(int)]
    reach = np.geomspace(0.25, 100, count // 5)[:, None] * unit
    # Many losses on a positive quantity mean nothing below 0, so the scan keeps to the draws' side of it.
    below = np.where((low > 0) & (reach >= low), low * low / (low + reach), low - reach)
    above = np.where((high < 0) & (reach >= -high), high * high / (high - reach), high + reach)
    return np.sort(np.vstack([ranked, np.linspace(low, high, count // 2)[1:-1], below, above]), axis=0)


def _best(risk: ExpectedLoss, grid: HostArray, centre: HostArray) -> HostArray:
    def search(points: HostArray) -> tuple[Minimum, HostArray]:
        start = len(risk.tried)
        found = minimise(risk, points, beyond=True, tolerance=1e-5 if len(grid) < 40 else 1e-8)
        values = np.array([by_batch.sum(axis=0) for _, by_batch in risk.tried[start:]])
        return found, (found.value == np.inf) | (values == found.value).all(axis=0)

    found, lost = search(grid)
    if lost.any():  # the action may be on another scale than theta
        found, lost = search(np.sort(np.vstack([grid, np.tile(_ANY_SCALE[:, None], len(centre))]), axis=0))
    if lost.any():
        element = lost.argmax()
        if found.value[element] < np.inf:
            raise _indifferent()
        losses = risk.by_draw(centre)[:, element]
        draw = np.isfinite(losses).argmin()
        raise _undefined(risk.theta[draw, element], centre[element], losses[draw])
    # A fall that ends only where the loss overflows has no bottom either.
    endless = found.unbounded | (found.value < -1e290) | (np.abs(found.point) > 1e100 * np.abs(grid).max(axis=0))
    if endless.any():
        raise _unbounded(found.point[endless][0])
    return found.point


def _prefer_valley_among_draws(risk: ExpectedLoss, grid: HostArray, ordered: HostArray, value: HostArray) -> HostArray:
    """A periodic loss has an equal valley in every turn."""
    outside = (value < ordered[0]) | (value > ordered[-1])
    if not outside.any():
        return value
    inner = minimise(risk, grid.clip(ordered[0], ordered[-1])).point
    return np.where(outside & _ties(risk.by_batch(inner), risk.by_batch(value)), inner, value)


def _ties(other: HostArray, best: HostArray) -> HostArray:
    """Whether two expected losses, by batch, differ by rounding or by a small part of the error of the difference."""
    gap = other - best
    with np.errstate(invalid="ignore"):
        return np.asarray(gap.sum(axis=0) <= 1e-9 * np.abs(best).sum(axis=0) + gap.std(axis=0))


def _prefer_repeated_draws(risk: ExpectedLoss, ordered: HostArray, value: HostArray, most: int) -> HostArray:
    """A value that theta itself takes may be best alone, as under a 0-1 loss, and it wins a tie."""
    if not (ordered[len(ordered) // 500 + 1 :] == ordered[: -(len(ordered) // 500 + 1)]).any():
        return value
    columns = []
    for theta, near in zip(ordered.T, value, strict=True):
        levels, counts = np.unique(theta, return_counts=True)
        beside = np.floor(near) + np.arange(2) if (levels == np.round(levels)).all() else [near, near]
        columns.append(np.append(beside, levels[np.argsort(-counts, kind="stable")[: 3 if risk.costly else most]]))
    candidates = np.array([np.resize(column, max(map(len, columns))) for column in columns]).T
    risks = np.nan_to_num([risk(candidate) for candidate in candidates], nan=np.inf, posinf=np.inf)
    least = risk(value)
    winner = np.take_along_axis(candidates, risks.argmin(axis=0)[None], axis=0)[0]
    return np.where(risks.min(axis=0) <= least + 1e-14 * np.abs(least), winner, value)


def _is_held_by_extreme_draw(risk: ExpectedLoss, value: HostArray, unit: HostArray) -> HostArray:
    """Where the action stops only because the loss turns infinite on the outermost draw, and the posterior goes on."""
    held = np.zeros(len(value), dtype=bool)
    for side in (-1, 1):
        action = value + side * np.maximum(1e-3 * np.minimum(unit, np.abs(value)), 4 * np.spacing(np.abs(value)))
        losses = risk.by_draw(action)
        failed = ~np.isfinite(losses)
        for element in np.flatnonzero(failed.any(axis=0) & ~failed.all(axis=0)):
            draw = failed[:, element].argmax()
            theta = risk.theta[:, element].astype(np.float64)
            if pareto_k(theta * np.sign(theta[draw] - np.median(theta))) > _SHORT_TAIL:
                if np.isnan(losses[draw, element]):
                    raise _undefined(theta[draw], action[element], np.nan)
                held[element] = True
    return held


def _error(risk: ExpectedLoss, value: HostArray, unit: HostArray) -> HostArray:
    """The spread of the best action over half samples, which sees kinks, steps and rival minima alike."""
    step = _error_step(lambda shift: risk.by_batch(value + shift), 0.05 * unit)
    near = _in_half_samples(np.array([risk.by_batch(value + offset * step) for offset in _AROUND]))
    shift, least = _lowest(near)
    shift = _with_rivals(risk, value, step, shift * step, least)
    # Batches are few, and may be short for a slow chain. The gradient of the loss shows by how much they err.
    gradient = risk.by_draw(value + step) - risk.by_draw(value - step)
    gradient = gradient - gradient.mean(axis=0)
    correction = mcse_mean(risk.by_chain(gradient)) / spread(HALF_SAMPLES @ risk.in_batches(gradient))
    return np.asarray(spread(shift) * np.where(np.isfinite(correction), correction.clip(0.5, 4), 1))


def _with_rivals(
    risk: ExpectedLoss, value: HostArray, step: HostArray, shift: HostArray, least: HostArray
) -> HostArray:
    """Each half sample's `shift`, or that to a far action which beats its `least` and is no copy of the best valley."""
    reach = _AROUND[-1] * step
    shifts = np.array([action for action, _ in risk.tried]) - value
    risks = np.array([_in_half_samples(by_batch) for _, by_batch in risk.tried])
    risks[~(risks < least - 1e-12 * np.abs(least))] = np.inf
    ignored = np.abs(shifts) <= reach
    while True:
        risks[np.broadcast_to(ignored[:, None], risks.shape)] = np.inf
        wins = risks.min(axis=0) < np.inf
        winners = np.take_along_axis(shifts, risks.argmin(axis=0), axis=0)
        if not wins.any():
            return shift
        farthest = np.take_along_axis(winners, (wins * np.abs(winners)).argmax(axis=0)[None], axis=0)[0]
        copy = wins.any(axis=0) & _is_copy(risk, value, value + farthest, reach)
        if not copy.any():
            return np.where(wins, winners, shift)
        ignored = copy & (np.abs(shifts - farthest) <= reach)


def _is_copy(risk: ExpectedLoss, value: HostArray, rival: HostArray, reach: HostArray) -> HostArray:
    """Whether the valley of `rival` ties with the best one, batch by batch, as each turn does under a periodic loss."""
    bottom = minimise(risk, [rival - reach, rival, rival + reach], valleys=1, tolerance=1e-6).point
    other, best = risk.by_batch(bottom), risk.by_batch(value)
    return np.asarray(_ties(other, best) & ((other - best).std(axis=0) < 0.1 * best.std(axis=0)))


def _lowest(near: HostArray) -> tuple[HostArray, HostArray]:
    """Where among `_AROUND` each curve is least, read from a parabola through three points, and its least value."""
    place = near.argmin(axis=0)
    middle = place.clip(1, len(_AROUND) - 2)
    x = [_AROUND[middle + side] for side in (-1, 0, 1)]
    y = [np.take_along_axis(near, middle[None] + side, axis=0)[0] for side in (-1, 0, 1)]
    before, after = (y[1] - y[0]) / (x[1] - x[0]), (y[2] - y[1]) / (x[2] - x[1])
    vertex = (x[0] + x[1]) / 2 - before / (after - before) * (x[2] - x[0]) / 2
    return np.where(np.isfinite(vertex) & (place == middle), vertex, _AROUND[place]), near.min(axis=0)


def joint_action(risk: ExpectedLoss) -> Action:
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
        raise _undefined(risk.theta[draw], centre, losses[draw])
    value = starts[risks.argmin()]
    ends = [_descend(expected, start, unit) for start in _in_other_valleys(expected, starts, risks, risk.costly)]
    lowest = min(ends, key=lambda end: float(risk(end)[0]))
    if expected(lowest) < risks.min() - 1e-14 * abs(risks.min()):
        value = lowest
    elif risks.min() == risks.max():
        raise _indifferent()
    mcse = _joint_error(risk, value, unit) if risk.can_give_errors else np.full(size, np.nan)
    return Action(value, zero_if_certain(mcse, risk.by_chain(risk.theta)), risk.by_chain(risk.by_draw(value)[:, 0]))


def _starts(risk: ExpectedLoss, centre: HostArray, unit: HostArray) -> HostArray:
    """The middle, the commonest draws, draws from all along the chains, and corners beyond them all."""
    theta = risk.theta.astype(np.float64)
    count = 8 if risk.costly else 60
    rows, counts = np.unique(theta[:: 1 + len(theta) // 20_000], axis=0, return_counts=True)
    common = rows[np.argsort(-counts)[: min(count, int((counts > 1).sum()))]]
    along = theta[np.linspace(0, len(theta) - 1, count).astype(int)]
    sides = np.array([theta.min(axis=0) - unit / 10, theta.max(axis=0) + unit / 10]).T
    corners = list(itertools.product(*sides)) if len(centre) <= 3 else sides.T
    return np.vstack([common, centre, theta.mean(axis=0), along, corners, np.full(len(centre), 0.5)])


def _in_other_valleys(expected: _Expected, starts: HostArray, risks: HostArray, costly: bool) -> list[HostArray]:
    """The best start, and up to two more that a ridge parts from those before them."""
    best, *others = np.argsort(risks, kind="stable")[: 6 if costly else 40]
    chosen = [best]
    for other in others:
        if len(chosen) < 3 and all(expected((starts[other] + starts[each]) / 2) > risks[other] for each in chosen):
            chosen.append(other)
    return list(starts[chosen])


def _descend(expected: _Expected, action: HostArray, unit: HostArray) -> HostArray:
    """Searches along each axis find the scale, and those in all directions at once follow a valley."""
    for _ in range(_MOST_ROUNDS):
        before = action
        for direction in np.diag(unit):
            action = _along(expected, action, direction)
        unit = np.maximum(unit, np.abs(action - before) / 1e4)
        step, gain = _follow_valley(expected, action, unit)
        action = action + unit * step
        if not np.abs(step).max() < 1e12:
            raise _unbounded(action)
        if np.abs(step).max() < 0.01 or gain < 1e-5 * len(action):
            break
    return action


def _follow_valley(expected: _Expected, origin: HostArray, unit: HostArray) -> tuple[HostArray, float]:
    """A step in units, and its gain as a share of what an error of one unit costs."""
    size, least = len(origin), expected(origin)
    rises = np.array([expected(origin + direction / 10) - least for direction in np.diag(unit)])
    rises = rises[np.isfinite(rises) & (rises > 0)]
    unit_cost = 100 * np.median(rises) if len(rises) else 1

    def scaled(step: HostArray) -> float:
        return min(float((expected(origin + unit * step) - least) / unit_cost), _WALL)

    def gradient(step: HostArray) -> HostArray:
        """Over a width that smooths the small kinks of single draws."""
        return np.divide([scaled(step + each) - scaled(step - each) for each in _NUDGE * np.eye(size)], 2 * _NUDGE)

    options = {"ftol": 1e-8, "maxls": 8, "maxiter": 60}
    step = scipy.optimize.minimize(scaled, np.zeros(size), jac=gradient, method="L-BFGS-B", options=options).x
    step = step if scaled(step) < 0 else np.zeros(size)
    if size <= _SIMPLEX_ELEMENTS:  # a simplex passes the large kinks and steps
        simplex = {"initial_simplex": step + np.eye(size + 1, size) / 20, "xatol": 1e-3, "fatol": np.inf}
        step = scipy.optimize.minimize(scaled, step, method="Nelder-Mead", options=simplex).x
    return step, -scaled(step)


def _along(expected: _Expected, action: HostArray, direction: HostArray) -> HostArray:
    found = minimise(
        lambda t: np.array([expected(action + (t[0] - 1) * direction)]), 1 + _LINE, beyond=True, tolerance=1e-3
    )
    moved = action + (found.point[0] - 1) * direction
    if found.unbounded[0] or found.value[0] < -1e290:
        raise _unbounded(moved)
    return moved if found.value[0] < expected(action) else action


def _joint_error(risk: ExpectedLoss, value: HostArray, unit: HostArray) -> HostArray:
    """The error of the mean gradient over the Hessian; or, if more, the spread among rival actions."""
    axes = np.eye(len(value))
    steps = _error_step(lambda shift: np.hstack([risk.by_batch(value + row) for row in shift * axes]), 0.05 * unit)
    moves = steps * axes
    middle = risk.by_batch(value)

    def second_difference(move: HostArray) -> float:
        return float((risk.by_batch(value + move) + risk.by_batch(value - move) - 2 * middle).sum())

    hessian = np.diag([second_difference(move) for move in moves])
    for i, j in itertools.combinations(range(len(value)), 2):
        mixed = second_difference(moves[i] + moves[j]) - hessian[i, i] - hessian[j, j]
        hessian[i, j] = hessian[j, i] = mixed / 2
    gradients = np.hstack([risk.by_draw(value + move) - risk.by_draw(value - move) for move in moves]) / 2
    if not (np.isfinite(hessian).all() and np.isfinite(gradients).all()):
        return np.full(len(value), np.nan)
    if np.linalg.eigvalsh(hessian)[0] <= 0:  # a rough loss: its mixed differences are noise
        hessian = np.diag(np.diag(hessian))
    local = steps * np.nan_to_num(mcse_mean(risk.by_chain(gradients @ np.linalg.pinv(hessian))))
    if np.mean(gradients == 0) > 0.5:  # a loss made of steps has no curvature to read, so give it rivals all around
        for offset in np.geomspace(0.02, 0.5, 300)[:, None] * np.random.default_rng(0).normal(size=(300, len(value))):
            risk(value + unit * offset)
        local = np.zeros(len(value))
    rivals = [(value, middle), *(pair for pair in risk.tried if (np.abs(pair[0] - value) > 3 * local).any())]
    winners = _in_half_samples(np.array([by_batch for _, by_batch in rivals]))[..., 0].argmin(axis=0)
    return np.asarray(np.maximum(local, spread(np.array([action for action, _ in rivals])[winners])))
