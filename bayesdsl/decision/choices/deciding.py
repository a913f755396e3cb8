"""`decide`: the action with the least posterior expected loss."""

import dataclasses
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayesdsl.decision.choices.losses import CLEAR_Z, Loss, Losses, checked_bounds, error_of_mean, listed_actions
from bayesdsl.decision.choices.ranges import Range
from bayesdsl.decision.display import rounded
from bayesdsl.errors import FitWarning, ModelError
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.results.notebook import card
from bayesdsl.results.posteriors import Posterior
from bayesdsl.results.tails import mean_looks_infinite

_NEAR = 0.1  # of the table: a continuous choice is resolved when all actions further off are clearly worse
_MOST_HALVINGS = 40


@dataclass(frozen=True, eq=False, repr=False)
class Decision:
    action: Any
    """The label of the best action."""
    expected_loss: float
    mcse: float
    """Of the expected loss."""
    table: pd.DataFrame
    """A row an action.

    `regret` is its expected loss above the best one's, and `regret_mcse` the paired error of that.
    """
    resolved: bool
    """The lead is clear of its paired Monte Carlo error."""
    prob_best: float
    """The posterior chance that this action loses least. Actions that tie in a draw share it."""
    evpi: float
    """The expected value of perfect information: what knowing every unknown would save."""
    evpi_mcse: float
    action_mcse: float | None = None
    """For a continuous choice, the Monte Carlo error of the action."""

    def __repr__(self) -> str:
        return self._in_words() + ("" if self.action_mcse is not None else f"\n{self.table!r}")

    def _repr_html_(self) -> str:
        return card(self._in_words().splitlines(), self.table if self.action_mcse is None else None)

    def _in_words(self) -> str:
        doubt = "" if self.resolved else "\nIts lead is within Monte Carlo error: more draws could change the choice."
        worth = f"Perfect information is worth {self.evpi:.4g} (mcse {self.evpi_mcse:.2g})."
        loss = f"expected loss {rounded(self.expected_loss, self.mcse)} (mcse {self.mcse:.2g})"
        if self.action_mcse is not None:
            action = f"{rounded(self.action, self.action_mcse)} (mcse {self.action_mcse:.2g})"
            return f"Decision: {action}, with {loss}{doubt}\n{worth}"
        return f"Decision: {self.action!r}, with {loss}{doubt}\n{worth}"


def decide(posterior: Any, loss: Loss, actions: Any = None, *, bounds: tuple[float, float] | None = None) -> Decision:
    """The action with the least posterior expected loss.

    Args:
        posterior: A fit, an ArviZ object, or a mapping of names to draws.
        loss: `loss(draw, action)`, where `draw` maps names to one draw.
        actions: A list, or `{label: value}`.
        bounds: `(low, high)`, for a continuous choice in place of `actions`.
    """
    if (actions is None) == (bounds is None):
        raise ModelError(
            "Give actions, as a list or {label: value}, or bounds=(low, high) for a continuous choice; not both."
        )
    losses = Losses(Posterior(posterior), loss)
    if bounds is None:
        labels, values = listed_actions(actions)
        table = losses.table(values)
        decision = _among(losses.posterior, labels, table, table.min(axis=1))
    else:
        decision = _between(losses, *checked_bounds(bounds))
    doubtful = decision.table.index[np.isinf(decision.table["mcse"]) & np.isfinite(decision.table["expected_loss"])]
    if len(doubtful):
        warnings.warn(
            f"The loss of {doubtful[:4].tolist()} has so heavy a tail that its expectation looks infinite, so the mean "
            "over the draws is no guide, and its mcse is inf. Bound the loss, or use priors with lighter tails.",
            FitWarning,
            stacklevel=2,
        )
    return decision


def _among(
    posterior: Posterior, labels: list[Any], table: HostArray, least: HostArray, best: int | None = None
) -> Decision:
    expected = table.mean(axis=0)
    best = int(expected.argmin()) if best is None else best
    regrets, wins = table - table[:, [best]], table == table.min(axis=1, keepdims=True)
    rows = pd.DataFrame(
        {
            "expected_loss": expected,
            "mcse": _error(posterior, table),
            "prob_best": (wins / wins.sum(axis=1, keepdims=True)).mean(axis=0),
            "regret": regrets.mean(axis=0),
            "regret_mcse": _error(posterior, regrets),
        },
        index=pd.Index(pd.Series(labels).to_numpy(), name="action", tupleize_cols=False),
    )
    own, saving = rows.iloc[best], table[:, best] - least
    return Decision(
        labels[best],
        float(own["expected_loss"]),
        float(own["mcse"]),
        rows,
        bool(np.delete(_is_clearly_worse(rows), best).all()),
        float(own["prob_best"]),
        float(saving.mean()),
        float(error_of_mean(posterior, saving)),
    )


def _error(posterior: Posterior, table: HostArray) -> HostArray:
    is_finite = np.isfinite(table).all(axis=0)
    table = np.where(is_finite, table, 0)
    return np.where(mean_looks_infinite(np.abs(table)) | ~is_finite, np.inf, error_of_mean(posterior, table))


def _is_clearly_worse(rows: pd.DataFrame) -> HostArray:
    return np.asarray((rows["regret"] > CLEAR_Z * rows["regret_mcse"]) | np.isinf(rows["regret"]))


def _between(losses: Losses, low: float, high: float) -> Decision:
    searched = Range(losses, low, high)
    action = searched.best()
    actions = np.union1d(searched.busy, action)
    best, table = int(np.searchsorted(actions, action)), losses.table(actions.tolist())
    if (table == table[:, :1]).all():
        raise ModelError(
            f"loss is the same for every action tried from {low:g} to {high:g}. Check it, or narrow the bounds."
        )
    least = np.minimum(searched.least_by_draw(), table.min(axis=1))
    decision = _among(losses.posterior, actions.tolist(), table, least, best)
    is_far = np.abs(np.arange(len(actions)) - best) > _NEAR * len(actions)
    errors = [_error_towards(losses, action, end, table[:, best]) for end in (low, high) if end != action]
    return dataclasses.replace(
        decision,
        resolved=bool(_is_clearly_worse(decision.table)[is_far].all()),
        prob_best=float((table[:, best] <= least).mean()),
        action_mcse=float(np.mean(errors)),
    )


def _error_towards(losses: Losses, action: float, end: float, own: HostArray) -> float:
    """Near a minimum, the z-score of the regret at a distance d is d over twice the error of the action."""
    distance = abs(end - action)
    error = distance
    for _ in range(_MOST_HALVINGS):
        regret = losses.of(action + np.sign(end - action) * distance) - own
        if np.isfinite(regret).all():
            mean, spread = regret.mean(), error_of_mean(losses.posterior, regret)
            if not mean > CLEAR_Z * spread:
                return error
            error = float(distance * spread / (2 * mean))
        distance /= 2
    return 0.0
