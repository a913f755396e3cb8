"""The loss of each action in each draw."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesdsl.decision.each_draw import Pick, each_draw
from bayesdsl.decision.quantiles import zero_if_certain
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.results.diagnostics import mcse_mean
from bayesdsl.results.posteriors import Posterior

Loss = Callable[[Mapping[str, Any], Any], Any]

CLEAR_Z = 3.0
"""A difference is clear of its Monte Carlo error beyond this."""

_MOST_CELLS = 2**28


@dataclass(frozen=True)
class Losses:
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
