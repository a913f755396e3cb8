"""`decide`: the Bayes action, which has the least posterior expected loss, among listed actions or in a range.

Every action is scored on the same draws, so the Monte Carlo error of a difference between two is a paired one.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayesdsl.decision.action_ranges import ActionBox, ActionRange, searched_within
from bayesdsl.decision.loss_table import Loss, LossTable, error_of_mean, listed_actions
from bayesdsl.decision.math_calls import with_batched_math
from bayesdsl.decision.monte_carlo_error import zero_if_certain
from bayesdsl.errors import ModelError, Problem, warn
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.results.diagnostics import mcse_mean
from bayesdsl.results.display import card, rounded, with_problems
from bayesdsl.results.pareto import mean_looks_infinite
from bayesdsl.results.posteriors import Posterior

CLEAR_Z = 3.0
"""A difference is clear of its Monte Carlo error beyond this."""

_NEAR = 0.1  # of the table: a continuous choice is resolved when all actions further off are clearly worse
_MOST_HALVINGS = 40


@dataclass(frozen=True, eq=False, repr=False)
class Decision:
    """The action with the least posterior expected loss, and how sure that choice is.

    Attributes:
        action: The label of the best action. For a continuous choice, a number, or an array or dict of them.
        expected_loss: Its posterior expected loss.
        mcse: The Monte Carlo standard error of `expected_loss`.
        table: A row for each action, with `expected_loss`, `mcse`, `prob_best`, the `regret` against the best action
            and its Monte Carlo error, `regret_mcse`.
        resolved: Whether every other action's regret is above 3 of its errors. If not, more draws could change the
            choice.
        prob_best: The posterior chance that this action has the least loss. Actions that tie in a draw share it.
        evpi: The expected value of perfect information (EVPI): the loss saved by knowing every unknown.
        evpi_mcse: The Monte Carlo standard error of `evpi`.
        action_mcse: For a continuous choice, the Monte Carlo standard error of the action.
        problems: Why an `mcse` is given as `inf`.
    """

    action: Any
    expected_loss: float
    mcse: float
    table: pd.DataFrame
    resolved: bool
    prob_best: float
    evpi: float
    evpi_mcse: float
    action_mcse: Any = None
    problems: tuple[Problem, ...] = ()

    def __repr__(self) -> str:
        return self._in_words() + ("" if self.action_mcse is not None else f"\n{self.table!r}")

    def _repr_html_(self) -> str:
        return card(self._in_words().splitlines(), self.table if self.action_mcse is None else None)

    def _in_words(self) -> str:
        action = repr(self.action)
        if isinstance(self.action_mcse, dict):
            named = self.action_mcse.items()
            action = ", ".join(f"{name} = {rounded(self.action[name], mcse)} (mcse {mcse:.2g})" for name, mcse in named)
        elif self.action_mcse is not None:
            pairs = zip(np.ravel(self.action), np.ravel(self.action_mcse), strict=True)
            action = ", ".join(f"{rounded(value, mcse)} (mcse {mcse:.2g})" for value, mcse in pairs)
        lines = [
            f"Decision: {action}, with expected loss {rounded(self.expected_loss, self.mcse)} (mcse {self.mcse:.2g})",
            *([] if self.resolved else ["Its lead is within Monte Carlo error: more draws could change the choice."]),
            f"Perfect information is worth {self.evpi:.4g} (mcse {self.evpi_mcse:.2g}).",
        ]
        return with_problems(lines, self.problems)


def decide(posterior: Any, loss: Loss, actions: Any = None, *, bounds: Any = None) -> Decision:
    """Choose the action with the least posterior expected loss.

    Args:
        posterior: A fit, an ArviZ object, NumPyro's `MCMC`, a pandas or polars frame, or a mapping of names to draws.
        loss: `loss(draw, action)`, where `draw` maps the names of sites to their values in one draw. Index a
            site by position or by label, as in `draw["effect"]["Oak"]`. To maximise a net benefit, return minus it.
        actions: A list, or `{label: value}`.
        bounds: `(low, high)`, to choose a number in place of one of the `actions`. With a list of such pairs, several
            numbers are chosen together, and the action is an array. With `{name: (low, high)}`, it is a dict.

    Returns:
        A `Decision`, with the best `.action`, its `.expected_loss` and `.mcse`, whether its lead is `.resolved`, the
        value of perfect information `.evpi`, and a `.table` of all the actions.

    Example:
        >>> posterior = {"demand": np.random.default_rng().uniform(0, 100, 4000)}
        >>> def loss(draw, stock):
        ...     return stock - 4 * np.minimum(stock, draw["demand"])
        >>> choice = bd.decide(posterior, loss, {"few": 25, "many": 75, "all": 100})
        >>> choice.action, choice.resolved
        ('many', True)
    """
    if (actions is None) == (bounds is None):
        raise ModelError(
            "Give actions, as a list or {label: value}, or else bounds=(low, high) for a continuous choice."
        )
    if isinstance(bounds, Mapping) and bounds and callable(loss):
        return _by_name(posterior, with_batched_math(loss), bounds)
    losses = LossTable(Posterior(posterior), loss)
    if bounds is None:
        labels, values = listed_actions(actions)
        decision = _among(losses.posterior, labels, losses.table(values))
    elif isinstance(searched := searched_within(losses, bounds), ActionRange):
        decision = _between(losses, searched)
    else:
        decision = _in_a_box(losses, searched)
    doubtful = decision.table.index[np.isinf(decision.table["mcse"]) & np.isfinite(decision.table["expected_loss"])]
    if not len(doubtful):
        return decision
    message = (
        f"The loss of the actions {doubtful[:4].tolist()} has so heavy a tail that its expectation looks infinite. "
        "Its mean over the draws cannot be trusted, so its mcse is given as inf. Bound the loss, or use priors with "
        "lighter tails."
    )
    warn([message])
    return dataclasses.replace(decision, problems=(Problem("infinite_loss", message),))


def _by_name(posterior: Any, loss: Loss, bounds: Mapping[Any, Any]) -> Decision:
    def named(numbers: Any) -> dict[Any, Any]:
        return dict(zip(bounds, numbers, strict=True))

    if odd := [name for name, pair in bounds.items() if not np.iterable(pair)]:
        raise ModelError(f"bounds must give each name a pair (low, high), and {odd[0]!r} has {bounds[odd[0]]!r}.")
    found = decide(posterior, lambda draw, action: loss(draw, named(action)), bounds=list(bounds.values()))
    return dataclasses.replace(
        found, action=named(found.action.tolist()), action_mcse=named(found.action_mcse.tolist())
    )


def _among(posterior: Posterior, labels: list[Any], table: HostArray, best: int | None = None) -> Decision:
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
    own, saving = rows.iloc[best], table[:, best] - table.min(axis=1)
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


def _between(losses: LossTable, searched: ActionRange) -> Decision:
    action, (low, high) = searched.best(), searched.ends
    actions = np.union1d(searched.busy, action)
    best, table = int(np.searchsorted(actions, action)), losses.table(actions.tolist())
    decision = _among_all(losses.posterior, actions.tolist(), table, best, searched)
    is_far = np.abs(np.arange(len(actions)) - best) > _NEAR * len(actions)
    errors = [_error_towards(losses, action, end, table[:, best]) for end in (low, high) if end != action]
    return dataclasses.replace(
        decision,
        resolved=bool(_is_clearly_worse(decision.table)[is_far].all()),
        action_mcse=float(np.mean(errors)),
    )


def _in_a_box(losses: LossTable, searched: ActionBox) -> Decision:
    """The table has the best action first, and then those that move one of its numbers across its bounds."""
    posterior, (action, mcse, rivals) = losses.posterior, searched.best()
    widths, moved = searched.high - searched.low, np.eye(len(action), dtype=bool)[:, None]
    across = np.where(moved, np.linspace(searched.low, searched.high, 5), action).reshape(-1, len(action))
    far = [each for each in (*across, *rivals) if (np.abs(each - action) > _NEAR * widths).any()]
    labels = list(dict.fromkeys(tuple(each.tolist()) for each in (action, *far)))
    table = losses.table(list(np.array(labels)))
    return dataclasses.replace(_among_all(posterior, labels, table, 0, searched), action=action, action_mcse=mcse)


def _among_all(
    posterior: Posterior, labels: list[Any], table: HostArray, best: int, searched: ActionRange | ActionBox
) -> Decision:
    """With perfect information, any action within the bounds may be taken, and not only those of the table."""
    if (table == table[:, :1]).all():
        raise ModelError(
            "loss is the same for every action that was tried within the bounds. Check that it depends on the action, "
            "or narrow the bounds."
        )
    decision, rows, own = _among(posterior, labels, table, best), searched.affordable_rows, table[:, best]
    saving = own[rows] - np.minimum(searched.least_by_draw(rows), table[rows].min(axis=1))
    if len(rows) == posterior.count:
        evpi, error = saving.mean(), error_of_mean(posterior, saving)
    else:
        # The loss of the chosen action is known in every draw, so it corrects for searching only some of them.
        slope = np.linalg.lstsq((own[rows] - own[rows].mean())[:, None], saving)[0][0]
        rest = (saving - slope * (own[rows] - own.mean()))[None]
        evpi, error = rest.mean(), np.hypot(slope * decision.mcse, zero_if_certain(mcse_mean(rest), rest))
    return dataclasses.replace(
        decision, evpi=max(float(evpi), 0.0), evpi_mcse=float(error), prob_best=float((saving <= 0).mean())
    )


def _error_towards(losses: LossTable, action: float, end: float, own: HostArray) -> float:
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
