"""The search for one action an element, with all elements side by side."""

import numpy as np

from bayesdsl.decision.batches import HALF_SAMPLES, spread
from bayesdsl.decision.estimates.result import Action
from bayesdsl.decision.estimates.risk import Risk, error_step, in_half_samples, indifferent, unbounded, undefined
from bayesdsl.decision.quantiles import zero_if_certain
from bayesdsl.decision.search import Minimum, minimise
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.results.diagnostics import mcse_mean
from bayesdsl.results.tails import pareto_k

_SCAN_BUDGET = 2e7  # losses
_POWERS = 10.0 ** np.arange(-18, 18.1, 0.5)
_ANY_SCALE = np.concatenate([-_POWERS[::-1], [0], _POWERS])
_AROUND = np.array([-2, -1.2, -0.7, -0.3, 0, 0.3, 0.7, 1.2, 2])  # in steps from `error_step`
_SHORT_TAIL = -0.4  # a Pareto k below which the draws show where the posterior ends


def separate_actions(risk: Risk) -> Action:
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


def _best(risk: Risk, grid: HostArray, centre: HostArray) -> HostArray:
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
            raise indifferent()
        losses = risk.by_draw(centre)[:, element]
        draw = np.isfinite(losses).argmin()
        raise undefined(risk.theta[draw, element], centre[element], losses[draw])
    # A fall that ends only where the loss overflows has no bottom either.
    endless = found.unbounded | (found.value < -1e290) | (np.abs(found.point) > 1e100 * np.abs(grid).max(axis=0))
    if endless.any():
        raise unbounded(found.point[endless][0])
    return found.point


def _prefer_valley_among_draws(risk: Risk, grid: HostArray, ordered: HostArray, value: HostArray) -> HostArray:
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


def _prefer_repeated_draws(risk: Risk, ordered: HostArray, value: HostArray, most: int) -> HostArray:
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


def _is_held_by_extreme_draw(risk: Risk, value: HostArray, unit: HostArray) -> HostArray:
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
                    raise undefined(theta[draw], action[element], np.nan)
                held[element] = True
    return held


def _error(risk: Risk, value: HostArray, unit: HostArray) -> HostArray:
    """The spread of the best action over half samples, which sees kinks, steps and rival minima alike."""
    step = error_step(lambda shift: risk.by_batch(value + shift), 0.05 * unit)
    near = in_half_samples(np.array([risk.by_batch(value + offset * step) for offset in _AROUND]))
    shift, least = _lowest(near)
    shift = _with_rivals(risk, value, step, shift * step, least)
    # Batches are few, and may be short for a slow chain. The slope of the loss shows by how much they err.
    slope = risk.by_draw(value + step) - risk.by_draw(value - step)
    slope = slope - slope.mean(axis=0)
    correction = mcse_mean(risk.by_chain(slope)) / spread(HALF_SAMPLES @ risk.in_batches(slope))
    return np.asarray(spread(shift) * np.where(np.isfinite(correction), correction.clip(0.5, 4), 1))


def _with_rivals(risk: Risk, value: HostArray, step: HostArray, shift: HostArray, least: HostArray) -> HostArray:
    """Each half sample's `shift`, or that to a far action which beats its `least` and is no copy of the best valley."""
    reach = _AROUND[-1] * step
    shifts = np.array([action for action, _ in risk.tried]) - value
    risks = np.array([in_half_samples(by_batch) for _, by_batch in risk.tried])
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


def _is_copy(risk: Risk, value: HostArray, rival: HostArray, reach: HostArray) -> HostArray:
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
