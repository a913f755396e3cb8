"""The expected loss of actions over the draws, kept by batch so that its Monte Carlo error can be read off."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from bayesdsl.decision.batches import BATCHES, HALF_SAMPLES, batch_of_each, spread
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray

Losses = Callable[[HostArray, HostArray], HostArray]
"""From draws (draw, element) and an action (element,) to losses (draw, element), or (draw, 1) for a whole site."""

_IN_CACHE = 2**17  # numbers
STEP_IN_ERRORS = 3


@dataclass
class Risk:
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


def in_half_samples(by_batch: HostArray) -> HostArray:
    """From (..., batch, element) to (..., half sample, element), with inf where the loss is undefined."""
    return np.nan_to_num(HALF_SAMPLES @ by_batch, nan=np.inf, posinf=np.inf)


def error_step(shifted: Callable[[HostArray], HostArray], step: HostArray) -> HostArray:
    """A step of a few Monte Carlo errors of the action: wide enough to smooth over kinks, and no wider.

    `shifted` gives the expected loss, by batch, of the best action plus a shift.
    """
    middle = shifted(0 * step).sum(axis=0)
    live = np.ones(len(step), dtype=bool)
    for _ in range(12):
        up, down = shifted(step), shifted(-step)
        bend = (up + down).sum(axis=0) - 2 * middle
        wanted = STEP_IN_ERRORS * spread(HALF_SAMPLES @ (up - down)) / (2 * bend)
        rounding = 1e-11 * np.abs(middle)
        factor = np.maximum(wanted, np.sqrt(rounding / bend)).clip(0.03, 10)
        factor = np.where(np.isfinite(bend), np.where(bend > 1e-3 * rounding, factor, 10), 0.03)
        step = np.where(live, step * factor, step)
        live &= np.abs(np.log(factor)) > np.log(2)
        if not live.any():
            break
    return step


def undefined(theta: HostArray, action: HostArray, loss: float) -> ModelError:
    return ModelError(
        f"The loss is {'NaN' if np.isnan(loss) else 'infinite'} at theta = {theta}, action = {action}, and the search "
        "found no best action at which it is a number on every draw. Give a loss that is defined wherever the draws "
        "lie: look for a log, a root or a division."
    )


def unbounded(action: HostArray) -> ModelError:
    return ModelError(
        f"The search is unbounded: the expected loss was still falling at action = {action}, so no action is best. "
        "Check the sign (a loss is minimised, so negate a utility), or give limits with bd.decide(..., bounds=)."
    )


def indifferent() -> ModelError:
    return ModelError(
        "The expected loss is the same for every action that was tried, so none is best. "
        "Give a loss(theta, action) that depends on the action."
    )
