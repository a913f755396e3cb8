"""Continuous choices: the search of a range of one number, or of a box of several."""

import functools
import math
from typing import Any

import numpy as np

from bayesdsl.decision.box_search import BoxSearch, population_size
from bayesdsl.decision.loss_table import LossTable
from bayesdsl.decision.search import minimise
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.batching import batch_size, batches

_EVEN_POINTS = 65
_HALVINGS = 30
_QUANTILES = np.linspace(0, 1, 33)
_MOST_OWN_VALUES = 4
_SCANNED_DRAWS = 1000

_SEARCHED_ALONE = 40_000  # draws whose own best number is found

_MOST_NUMBERS = 30
_SECTIONS, _SECTION_DRAWS = 20, 500
_SEARCHED, _FEWEST_SEARCHED = 16_000, 100  # draws whose own best action is found, times the square of its numbers
_SLOWNESS = 10  # by which fewer draws are searched if the loss must be called on each
_PAIRS_AT_ONCE = 2**14  # of a draw and an action
_STARTS = 64


def searched_within(losses: LossTable, bounds: Any) -> "ActionRange | ActionBox":
    """From `(low, high)`, or a list of such pairs."""
    try:
        ends = np.array(bounds, dtype=float)
    except (TypeError, ValueError):
        ends = np.empty(0)
    is_pairs = ends.size and ends.ndim in (1, 2) and ends.shape[-1] == 2
    if not is_pairs or not (np.isfinite(ends).all() and (ends[..., 0] < ends[..., 1]).all()):
        raise ModelError(
            "bounds must be two finite numbers (low, high) with low < high, or a list with one such pair for each "
            f"number to choose; got {bounds!r}."
        )
    if ends.size > 2 * _MOST_NUMBERS:
        raise ModelError(
            f"bounds has {len(ends)} pairs, and at most {_MOST_NUMBERS} numbers can be chosen together. If the loss is "
            "a sum with one term for each number, choose each on its own, as bd.estimate does for a vector site."
        )
    return ActionRange(losses, *ends.tolist()) if ends.ndim == 1 else ActionBox(losses, *ends.T)


class ActionRange:
    """The search of a range of actions, which may be far wider than the stretch where the loss changes."""

    def __init__(self, losses: LossTable, low: float, high: float) -> None:
        self._losses, self.ends = losses, (low, high)
        losses.of((low + high) / 2)  # it shows which sites the loss reads
        sites = (losses.posterior[name] for name in losses.posterior.names_read)
        flat = [each.reshape(len(each), -1) for each in sites if each[0].size <= _MOST_OWN_VALUES]
        self._own = np.hstack([*flat, np.zeros((losses.posterior.count, 0))])[:, :_MOST_OWN_VALUES].clip(low, high)
        steps = (high - low) / 2.0 ** np.arange(_HALVINGS)
        near = [low + steps, high - steps, steps, -steps, np.quantile(self._own, _QUANTILES, axis=0).ravel()]
        scanned = np.unique(np.concatenate([np.linspace(low, high, _EVEN_POINTS), *near]).clip(low, high))
        self.busy = self._where_the_loss_changes(np.union1d(scanned, self._where_the_loss_changes(scanned)))
        self._points = np.union1d(scanned, self.busy)

    def _where_the_loss_changes(self, points: HostArray) -> HostArray:
        """The ends, and points between which the loss of a typical draw changes equally."""
        rows = slice(None, None, 1 + self._losses.posterior.count // _SCANNED_DRAWS)
        table = np.stack([self._losses.by_draw(lambda pick, at=at: at, rows) for at in points.tolist()])  # type: ignore[misc]
        with np.errstate(invalid="ignore"):
            changes = np.nan_to_num(np.abs(np.diff(table, axis=0)), nan=0, posinf=0)
        shares = (changes / (changes.sum(axis=0) + 1e-300)).mean(axis=1) + 1e-12
        running = np.r_[0, np.cumsum(shares)]
        return np.union1d(np.interp(np.linspace(0, running[-1], _EVEN_POINTS), running, points), self.ends)

    def best(self) -> float:
        """The action with the least expected loss."""
        found = minimise(lambda at: self._losses.of(float(at[0])).mean(keepdims=True), self._points[:, None])
        return float(found.point[0])

    @property
    def affordable_rows(self) -> HostArray:
        return _evenly(self._losses, _SEARCHED_ALONE)

    def least_by_draw(self, chosen: HostArray) -> HostArray:
        """The loss at the action that is best for each of these draws alone. Its own values are tried too."""
        parts = []
        for batch in batches(len(chosen), batch_size(len(self.busy) + _MOST_OWN_VALUES, len(chosen))):
            rows = chosen[batch]
            own = self._own[rows].T
            grid = np.sort(np.vstack([np.tile(self.busy[:, None], own.shape[1]), own]), axis=0)
            parts.append(
                minimise(functools.partial(self._losses.of_pairs, rows), grid, valleys=2, tolerance=1e-6).value
            )
        return np.concatenate(parts)


def _evenly(losses: LossTable, most: int) -> HostArray:
    return np.linspace(0, losses.posterior.count - 1, min(losses.posterior.count, most)).astype(int)


class ActionBox:
    """The search for several numbers, each within its own bounds."""

    def __init__(self, losses: LossTable, low: HostArray, high: HostArray) -> None:
        self._losses, self.low, self.high = losses, low, high
        losses.of((low + high) / 2)  # it shows which sites the loss reads
        posterior, rng = losses.posterior, np.random.default_rng(0)
        sites = [posterior[name].reshape(posterior.count, -1) for name in posterior.names_read]
        if sum(each.shape[1] for each in sites) == len(low):
            sites = [np.hstack(sites)]
        self._own = [each.clip(low, high) for each in sites if each.shape[1] == len(low)][:_MOST_OWN_VALUES]
        # Bounds may be far too wide, and a budget may forbid most of the box, so many starts are near its corners.
        count = max(_STARTS, population_size(len(low)))
        even = low + (high - low) * rng.uniform(size=(2 * count, len(low)))
        corners = np.resize([low, np.clip(0, low, high), low, high], (count, len(low)))
        near = corners + (even[count:] - corners) * np.geomspace(1, 1e-6, count)[:, None] ** rng.uniform(
            size=(count, 1)
        )
        self._starts = np.vstack([even[:count], near, corners[:4], (low + high) / 2])
        self._quick = losses.quickest(self._starts)

    @property
    def affordable_rows(self) -> HostArray:
        """Evenly spaced draws, as many as `least_by_draw` can search in about the time that `best` takes."""
        most = _SEARCHED // len(self.low) ** 2 // (1 if self._quick else _SLOWNESS)
        return _evenly(self._losses, max(_FEWEST_SEARCHED, most))

    def best(self) -> tuple[HostArray, HostArray, HostArray]:
        """The action with the least expected loss, its Monte Carlo error, and the best for each section of the draws.

        The error is that of batch means: the sections' actions differ as those of so many short runs would.
        """
        count = self._losses.posterior.count
        sections = min(_SECTIONS, count)
        length = min(count // sections, _SECTION_DRAWS // (1 if self._quick else _SLOWNESS))
        rows = np.linspace(0, count - length, sections).astype(int)[:, None] + np.arange(length)
        rivals = self._search(rows, self._starts_for(rows)).solve(lambda best: self._tolerance(best, 0.02))[0]
        mcse = rivals.std(axis=0, ddof=1) * math.sqrt(length / count) if count > 1 else np.full(len(self.low), np.nan)
        tolerance = self._tolerance(rivals, 0.02 * math.sqrt(length / count))
        starts = np.vstack([rivals.mean(axis=0), rivals, self._starts[-_STARTS // 2 :]])[:, None]
        action = self._search(np.arange(count)[None], starts).solve(lambda _: tolerance)[0][0]
        return action, mcse, rivals

    def least_by_draw(self, rows: HostArray) -> HostArray:
        """The loss at the action that is best for each of these draws alone."""
        parts = []
        for batch in batches(len(rows), batch_size(self._starts.size, len(rows))):
            search = self._search(rows[batch, None], self._starts_for(rows[batch, None]))
            parts.append(search.solve(lambda best: self._tolerance(best, 0.002))[1])
        return np.concatenate(parts)

    def _starts_for(self, rows: HostArray) -> HostArray:
        """The values of the draws themselves are tried too."""
        shared = np.broadcast_to(self._starts[:, None], (len(self._starts), len(rows), len(self.low)))
        return np.concatenate([shared, *(own[rows[:, :_MOST_OWN_VALUES].T] for own in self._own)])

    def _tolerance(self, actions: HostArray, share: float) -> HostArray:
        """A share of their spread, which a few wild ones do not widen."""
        low, high = np.quantile(actions, [0.16, 0.84], axis=0)
        return np.asarray(np.maximum(share * (high - low) / 2, 1e-9 * (self.high - self.low)))

    def _search(self, rows: HostArray, starts: HostArray) -> BoxSearch:
        """Each row of `rows` is a problem: the mean loss over those draws."""

        def mean_losses(actions: HostArray, problems: HostArray) -> HostArray:
            if len(rows) == 1 and self._quick is None:  # one action for all draws may still be quick
                return np.array([self._losses.by_draw(lambda _, a=a: a, rows[0]).mean() for a in actions.copy()])  # type: ignore[misc]
            of_pairs, parts = self._quick or self._losses.of_pairs, []
            for batch in batches(len(actions), batch_size(rows.shape[1], len(actions), _PAIRS_AT_ONCE)):
                losses = of_pairs(rows[problems[batch]].ravel(), np.repeat(actions[batch], rows.shape[1], axis=0))
                parts.append(losses.reshape(-1, rows.shape[1]).mean(axis=1))
            return np.concatenate(parts)

        return BoxSearch(mean_losses, self.low, self.high, starts)
