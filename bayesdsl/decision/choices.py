"""`decide`: the Bayes action, which has the least posterior expected loss, among listed actions or in a range.

Every action is scored on the same draws, so the Monte Carlo error of a difference between two is a paired one.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayesdsl.decision.arguments import Pick, each_draw
from bayesdsl.decision.monte_carlo_error import zero_if_certain
from bayesdsl.decision.search import minimise
from bayesdsl.errors import ModelError, Problem, warn
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.batching import batch_size, batches
from bayesdsl.results.diagnostics import mcse_mean
from bayesdsl.results.display import card, rounded, with_problems
from bayesdsl.results.pareto import mean_looks_infinite
from bayesdsl.results.posteriors import Posterior

Loss = Callable[[Mapping[str, Any], Any], Any]

CLEAR_Z = 3.0
"""A difference is clear of its Monte Carlo error beyond this."""

_MOST_CELLS = 2**28

_EVEN_POINTS = 65
_HALVINGS = 30
_QUANTILES = np.linspace(0, 1, 33)
_MOST_OWN_VALUES = 4
_SCANNED_DRAWS = 1000

_NEAR = 0.1  # of the table: a continuous choice is resolved when all actions further off are clearly worse
_MOST_HALVINGS = 40


@dataclass(frozen=True, eq=False, repr=False)
class Decision:
    """The action with the least posterior expected loss, and how sure that choice is.

    Attributes:
        action: The label of the best action.
        expected_loss: Its posterior expected loss.
        mcse: The Monte Carlo standard error of that.
        table: A row for each action, with `expected_loss`, `mcse`, `prob_best`, the `regret` against the best action
            and the paired error of that, `regret_mcse`.
        resolved: Whether the lead over every other action is more than 3 paired errors.
        prob_best: The posterior chance that this action loses least. Actions that tie in a draw share it.
        evpi: The expected value of perfect information: what knowing every unknown would save.
        evpi_mcse: The Monte Carlo standard error of that.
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
    action_mcse: float | None = None
    problems: tuple[Problem, ...] = ()

    def __repr__(self) -> str:
        return self._in_words() + ("" if self.action_mcse is not None else f"\n{self.table!r}")

    def _repr_html_(self) -> str:
        return card(self._in_words().splitlines(), self.table if self.action_mcse is None else None)

    def _in_words(self) -> str:
        action = repr(self.action)
        if self.action_mcse is not None:
            action = f"{rounded(self.action, self.action_mcse)} (mcse {self.action_mcse:.2g})"
        lines = [
            f"Decision: {action}, with expected loss {rounded(self.expected_loss, self.mcse)} (mcse {self.mcse:.2g})",
            *([] if self.resolved else ["Its lead is within Monte Carlo error: more draws could change the choice."]),
            f"Perfect information is worth {self.evpi:.4g} (mcse {self.evpi_mcse:.2g}).",
        ]
        return with_problems(lines, self.problems)


def decide(posterior: Any, loss: Loss, actions: Any = None, *, bounds: tuple[float, float] | None = None) -> Decision:
    """Choose the action with the least posterior expected loss.

    Args:
        posterior: A fit, an ArviZ object, a frame, or a mapping of names to draws.
        loss: `loss(draw, action)`, where `draw` maps the names of sites to their values in one draw.
        actions: A list, or `{label: value}`.
        bounds: `(low, high)`, for a continuous choice in place of `actions`.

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
            "Give actions, as a list or {label: value}, or bounds=(low, high) for a continuous choice; not both."
        )
    losses = LossTable(Posterior(posterior), loss)
    if bounds is None:
        labels, values = listed_actions(actions)
        table = losses.table(values)
        decision = _among(losses.posterior, labels, table, table.min(axis=1))
    else:
        decision = _between(losses, *checked_bounds(bounds))
    doubtful = decision.table.index[np.isinf(decision.table["mcse"]) & np.isfinite(decision.table["expected_loss"])]
    if not len(doubtful):
        return decision
    message = (
        f"The loss of {doubtful[:4].tolist()} has so heavy a tail that its expectation looks infinite, so the mean "
        "over the draws is no guide, and its mcse is inf. Bound the loss, or use priors with lighter tails."
    )
    warn([message])
    return dataclasses.replace(decision, problems=(Problem("infinite_loss", message),))


@dataclass(frozen=True)
class LossTable:
    """The loss of each action in each draw."""

    posterior: Posterior
    function: Loss
    name: str = "loss"

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise ModelError(f"{self.name} must be a function of a draw and an action; got {self.function!r}.")

    def of(self, action: Any) -> HostArray:
        """By draw. It may be infinite, for an action that must not be taken."""
        losses = self.by_draw(lambda pick: action, slice(None))
        if (bad := np.isnan(losses) | (losses == -np.inf)).any():
            chain, draw = divmod(int(bad.argmax()), self.posterior.length)
            raise ModelError(
                f"{self.name} is {losses[bad][0]} for {action!r} in {bad.sum():,} of {len(bad):,} draws; the first is "
                f"chain {chain}, draw {draw}. Look for a log or root of a negative number, or 0 / 0."
            )
        return losses

    def table(self, actions: list[Any]) -> HostArray:
        """As (draw, action)."""
        if len(actions) * self.posterior.count > _MOST_CELLS:
            raise ModelError(
                f"{len(actions):,} actions in {self.posterior.count:,} draws are over the limit of {_MOST_CELLS:,} "
                "losses. List fewer actions, thin the draws, or give bounds= for a continuous choice."
            )
        table = np.stack([self.of(action) for action in actions]).T
        if np.isinf(table).any(axis=0).all():
            raise ModelError(f"{self.name} is infinite in some draw for every action, so none is better than another.")
        return table

    def by_draw(self, action: Callable[[Pick], Any], rows: slice) -> HostArray:
        """Unchecked, for some draws, and an action that may differ between them."""

        def loss(pick: Pick) -> Any:
            return self.function(self.posterior.draw(lambda array: pick(array[rows])), action(pick))

        try:
            losses = each_draw(loss, len(range(self.posterior.count)[rows]), self.name)
        except IndexError as error:
            raise ModelError(
                f"{self.name} fails on an index: {error}. A draw holds plain arrays, so give actions as "
                f"{{label: position}}."
            ) from error
        if losses.size != len(losses):
            raise ModelError(
                f"{self.name} must return one number for a draw, and returned shape {losses.shape[1:]}. Sum it over "
                "the elements, or make a separate choice for each."
            )
        return losses.reshape(-1).astype(float)


def error_of_mean(posterior: Posterior, by_draw: HostArray) -> HostArray:
    in_chains = posterior.in_chains(by_draw)
    return zero_if_certain(mcse_mean(in_chains), in_chains)


def listed_actions(actions: Any, argument: str = "actions") -> tuple[list[Any], list[Any]]:
    """The labels and the values."""
    if isinstance(actions, str) or not isinstance(actions, Iterable):
        raise ModelError(f"{argument} must be a list or {{label: value}}; got {actions!r}.")
    labels = [each.item() if isinstance(each, np.generic) else each for each in actions]
    if not labels:
        raise ModelError(f"{argument} is empty. List at least one.")
    return labels, list(actions.values()) if isinstance(actions, Mapping) else labels


def checked_bounds(bounds: Any) -> tuple[float, float]:
    try:
        low, high = map(float, bounds)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise ModelError(f"bounds must be two finite numbers (low, high) with low < high; got {bounds!r}.")
    return low, high


class ActionRange:
    """The search of a range of actions, which may be far wider than the stretch where the loss changes."""

    def __init__(self, losses: LossTable, low: float, high: float) -> None:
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
        count = self._losses.posterior.count
        for rows in batches(count, batch_size(len(self.busy) + _MOST_OWN_VALUES, count)):
            own = self._own[rows].T
            grid = np.sort(np.vstack([np.tile(self.busy[:, None], own.shape[1]), own]), axis=0)
            parts.append(minimise(functools.partial(self._each_its_own, rows), grid, valleys=2, tolerance=1e-6).value)
        return np.concatenate(parts)

    def _each_its_own(self, rows: slice, actions: HostArray) -> HostArray:
        return self._losses.by_draw(lambda pick: pick(actions), rows)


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


def _between(losses: LossTable, low: float, high: float) -> Decision:
    searched = ActionRange(losses, low, high)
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
