"""Searching a range of actions, which may be far wider than the stretch where anything happens."""

import functools

import numpy as np

from bayesdsl.decision.choices.losses import Losses
from bayesdsl.decision.search import minimise
from bayesdsl.numerics.arrays import HostArray

_EVEN_POINTS = 65
_HALVINGS = 30
_QUANTILES = np.linspace(0, 1, 33)
_MOST_OWN_VALUES = 4
_SCANNED_DRAWS = 1000
_DRAWS_AT_ONCE = 2**15


class Range:
    def __init__(self, losses: Losses, low: float, high: float) -> None:
        self._losses, self._ends = losses, (low, high)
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
        return np.union1d(np.interp(np.linspace(0, running[-1], _EVEN_POINTS), running, points), self._ends)

    def best(self) -> float:
        """The action with the least expected loss."""
        found = minimise(lambda at: self._losses.of(float(at[0])).mean(keepdims=True), self._points[:, None])
        return float(found.point[0])

    def least_by_draw(self) -> HostArray:
        """The loss at the action that is best for each draw alone. Its own values are tried too."""
        parts = []
        for first in range(0, self._losses.posterior.count, _DRAWS_AT_ONCE):
            rows = slice(first, first + _DRAWS_AT_ONCE)
            own = self._own[rows].T
            grid = np.sort(
                np.vstack([np.broadcast_to(self.busy[:, None], (len(self.busy), own.shape[1])), own]), axis=0
            )
            parts.append(minimise(functools.partial(self._each_its_own, rows), grid, valleys=2, tolerance=1e-6).value)
        return np.concatenate(parts)

    def _each_its_own(self, rows: slice, actions: HostArray) -> HostArray:
        return self._losses.by_draw(lambda pick: pick(actions), rows)
