"""A user's loss, for each of some actions in each draw."""

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import xarray as xr

from bayesdsl.decision.arguments import Pick, each_draw, indexing_explained
from bayesdsl.decision.batched import in_batch
from bayesdsl.decision.math_calls import with_batched_math
from bayesdsl.decision.monte_carlo_error import zero_if_certain
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.results.diagnostics import mcse_mean
from bayesdsl.results.posteriors import Posterior

Loss = Callable[[Mapping[str, Any], Any], Any]
OfPairs = Callable[[HostArray, HostArray], HostArray]

_MOST_CELLS = 2**28
_FIRST_CHECKS = 400
_PADDED = (2**9, 2**12)


@dataclass(frozen=True)
class LossTable:
    """The loss of each action in each draw."""

    posterior: Posterior
    function: Loss
    name: str = "loss"
    _calls: Iterator[int] = dataclasses.field(default_factory=lambda: itertools.count(1))

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise ModelError(f"{self.name} must be a function of a draw and an action; got {self.function!r}.")
        object.__setattr__(self, "function", with_batched_math(self.function))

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
            raise ModelError(
                f"{self.name} is infinite in some draw for every action, so no action is better than another. Allow "
                "at least one action in all draws, or use a large finite penalty in place of inf."
            )
        return table

    def by_draw(self, action: Callable[[Pick], Any], rows: slice | HostArray) -> HostArray:
        """Unchecked, for some draws, and an action that may differ between them."""

        some = self.posterior.of_rows(rows)

        def loss(pick: Pick) -> Any:
            return self.function(some(pick), action(pick))

        count = len(range(self.posterior.count)[rows]) if isinstance(rows, slice) else len(rows)
        checks = _FIRST_CHECKS // next(self._calls) ** 2  # a search calls the same function hundreds of times
        with indexing_explained(self.name):
            losses = each_draw(loss, count, self.name, checks)
        if losses.size != len(losses):
            raise ModelError(
                f"{self.name} must return one number for a draw, and returned shape {losses.shape[1:]}. Sum it over "
                "the elements, or make a separate choice for each."
            )
        return losses.reshape(-1).astype(float)

    def of_pairs(self, rows: HostArray, actions: HostArray) -> HostArray:
        """Of each draw in `rows` under its own action."""
        return self.by_draw(lambda pick: pick(actions), rows)

    def quickest(self, examples: HostArray) -> OfPairs | None:
        """`of_pairs` without its checks, by a way that cannot mix draws and is right for these actions; or None."""

        def loss(pick: Pick, action: Any) -> Any:
            return self.function(self.posterior.draw(pick), action)

        def batched(rows: HostArray, actions: HostArray) -> HostArray:
            return in_batch(lambda pick: loss(lambda array: pick(array.take(rows, axis=0)), pick(actions)), len(rows))

        def or_else(way: OfPairs, rows: HostArray, actions: HostArray) -> HostArray:
            """An `if` may lead to a branch that the examples did not meet."""
            with contextlib.suppress(Exception), float64(needs_jax=False):
                return way(rows, actions).reshape(len(rows))
            return self.of_pairs(rows, actions)

        rows = np.linspace(0, self.posterior.count - 1, len(examples)).astype(int)
        expected = self.of_pairs(rows, examples)
        for way in (batched, _compiled(loss)):
            with contextlib.suppress(Exception), float64(needs_jax=False), warnings.catch_warnings(action="ignore"):
                if np.allclose(way(rows, examples).reshape(len(rows)), expected, rtol=1e-9, atol=0, equal_nan=True):
                    return functools.partial(or_else, way)
        return None


def _compiled(loss: Callable[[Pick, Any], Any]) -> OfPairs:
    """All pairs are padded to one of a few lengths, since each length compiles afresh."""
    program = jax.jit(jax.vmap(lambda row, action: loss(lambda array: jnp.asarray(array)[row], action)))

    def of_pairs(rows: HostArray, actions: HostArray) -> HostArray:
        padded = np.arange(next(size for size in _PADDED if size >= min(len(rows), _PADDED[-1])))
        starts = range(0, len(rows), len(padded))
        parts = [program(*(each.take(at + padded, axis=0, mode="clip") for each in (rows, actions))) for at in starts]
        return np.concatenate(parts)[: len(rows)]

    return of_pairs


def error_of_mean(posterior: Posterior, by_draw: HostArray) -> HostArray:
    in_chains = posterior.in_chains(by_draw)
    return zero_if_certain(mcse_mean(in_chains), in_chains)


def listed_actions(actions: Any, argument: str = "actions") -> tuple[list[Any], list[Any]]:
    """The labels and the values."""
    if isinstance(actions, str) or not isinstance(actions, Iterable):
        raise ModelError(f"{argument} must be a list or {{label: value}}; got {actions!r}.")
    if isinstance(actions, xr.DataArray):
        actions = actions.to_numpy()
    elif isinstance(actions, pd.Series) and actions.index.inferred_type == "string" and actions.index.is_unique:
        actions = actions.to_dict()
    labels = [each.item() if isinstance(each, np.generic) else each for each in actions]
    if not labels:
        raise ModelError(f"{argument} is empty. List at least one.")
    return labels, list(actions.values()) if isinstance(actions, Mapping) else labels
