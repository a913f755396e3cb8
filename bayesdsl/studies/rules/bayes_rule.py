"""The Bayes rule as an estimator: a refit, and the action that is best under it, for each data set."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesdsl.decision import estimate
from bayesdsl.decision import loss as losses
from bayesdsl.errors import FitWarning
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.results.draws import as_draws
from bayesdsl.studies.design import Design
from bayesdsl.studies.refits import Refitter
from bayesdsl.studies.rules.functions import Data, Losses, as_table, rows_of

_ESS = (1000, 20_000)
_BUILT_IN = tuple(getattr(losses, name) for name in losses.__all__)


@dataclass(frozen=True)
class BayesRule:
    """For `bd.risk`: fit the model to each data set, and take the Bayes action under the call's loss."""


class BayesActions:
    """Discrete data sets recur. Each is fitted once, and more closely the fewer they are."""

    def __init__(self, design: Design, target: str, loss: Any, replicates: int, **options: Any) -> None:
        self._design, self._target, self._loss = design, target, loss
        self._losses, self._replicates, self._options = Losses(loss), replicates, options
        self._may_recur = all(design.statements.sites[name].support.is_discrete for name in design.outcomes)
        self._known: dict[bytes, HostArray] = {}
        self.refitter: Refitter | None = None

    def __call__(self, data: Data) -> tuple[HostArray, HostArray, HostArray]:
        """The actions, their Monte Carlo errors, and a number that is the same for rows that share a fit."""
        table, first, group = np.unique(as_table(data), axis=0, return_index=True, return_inverse=True)
        known, keys = self._known if self._may_recur else {}, [row.tobytes() for row in table]
        if new := [row for row, key in enumerate(keys) if key not in known]:
            known.update(
                zip((keys[row] for row in new), self._fitted(rows_of(data, first[new]), len(new)), strict=True)
            )
        found = np.stack([known[key] for key in keys])[group.ravel()]
        return found[:, 0], found[:, 1], group.ravel()

    def _fitted(self, data: Data, count: int) -> HostArray:
        if self.refitter is None:
            ess = np.clip(_ESS[0] * self._replicates / count if self._may_recur else 0, *_ESS)
            self.refitter = Refitter(self._design, [self._target], ess=float(ess), **self._options)
        found = np.empty((count, 2, *self._design.statements.quantities[self._target].shape))
        for rows, draws in self.refitter.each(data):
            found[rows] = np.stack(self._of_batch(draws[self._target]), axis=1)
        return found

    def _of_batch(self, draws: HostArray) -> tuple[HostArray, ...]:
        loss, is_scalar = self._loss, draws.ndim == 3
        is_intrinsic = isinstance(loss, losses.Intrinsic)
        if isinstance(loss, _BUILT_IN) and (is_scalar or not (is_intrinsic or getattr(loss, "weight", None))):
            return _estimated(draws, loss)
        if is_scalar:  # shown all replicates at once, a user's loss might sum over them
            return _estimated(draws, self._pair_by_pair)
        each = [_estimated(one, loss) for one in np.moveaxis(draws, 2, 0)]
        return tuple(map(np.stack, zip(*each, strict=True)))

    def _pair_by_pair(self, theta: HostArray, action: HostArray) -> HostArray:
        theta, action = np.broadcast_arrays(theta, action)
        return self._losses(theta.ravel(), action.ravel()).reshape(theta.shape)


def _estimated(draws: HostArray, loss: Any) -> tuple[HostArray, HostArray]:
    with warnings.catch_warnings(action="ignore", category=FitWarning):  # about the expected loss, which is not used
        found = estimate(as_draws(draws, chains=True), loss)
    return np.asarray(found.value), np.nan_to_num(np.asarray(found.mcse), posinf=0)
