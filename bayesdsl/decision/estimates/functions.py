"""Estimates under a user's own loss: what the function takes and returns, and the quickest way to call it."""

import contextlib
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from bayesdsl.decision.each_draw import each_draw
from bayesdsl.decision.estimates.joint import joint_action
from bayesdsl.decision.estimates.result import Action, Loss
from bayesdsl.decision.estimates.risk import Losses, Risk
from bayesdsl.decision.estimates.separate import separate_actions
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray, Shape
from bayesdsl.results.draws import Draws

_UNDEFINED = (ArithmeticError, ValueError, LookupError)  # how `math` and tables say NaN
_SPOT_CHECKS = 7


def under_function(site: Draws, loss: Loss) -> Action:
    theta = site.values.reshape(site.count, -1).astype(np.float64)
    spots = theta[np.linspace(0, len(theta) - 1, _SPOT_CHECKS).astype(int)]
    loss, shape, returned = _read(loss, site, spots)
    losses, costly = _quickest(loss, shape, spots)
    risk = Risk(losses, theta, len(site.values), costly)
    if shape and not returned:
        return joint_action(risk)
    if shape and _is_coupled(losses, spots):
        summed = Risk(lambda *pair: losses(*pair).sum(axis=1, keepdims=True), theta, risk.chains, costly)
        action = joint_action(summed)
        return action._replace(losses=risk.by_draw(action.value).reshape(site.values.shape))
    action = separate_actions(replace(risk, in_parts=not costly))
    return action._replace(losses=action.losses.reshape(site.values.shape))


def _read(loss: Loss, site: Draws, spots: HostArray) -> tuple[Loss, Shape, Shape]:
    """The function to call, the shape of its arguments (the site's, or one number), and that of its result."""
    whole = (spots == np.round(spots)).all()
    failures: list[Exception] = []
    for shape in dict.fromkeys([site.shape, ()]):
        draws = spots.reshape(-1, *shape)[:_SPOT_CHECKS]
        actions = [draws[0], draws.max(axis=0) + 1, draws.min(axis=0) - 1, np.full(shape, 0.5)[()]]
        for function in (loss, _on_whole_numbers(loss))[: 1 + int(whole)]:
            for action in actions:
                try:
                    result = np.asarray(function(draws[0], action))
                except (*_UNDEFINED, TypeError) as error:
                    failures.append(error)
                    continue
                if result.dtype.kind not in "biuf":
                    raise ModelError(f"The loss must return real numbers, and returned {result.tolist()!r}.")
                if result.shape not in ((), shape):
                    each = f", or one for each element, with shape {shape}" if shape else ""
                    raise ModelError(
                        f"The loss returned shape {result.shape} for one draw and one action of shape {shape}. "
                        f"It must return one number{each}."
                    )
                return function, shape, result.shape
    raise ModelError(
        f"The loss raised {failures[0]!r} at theta = action = {spots[0].reshape(site.shape)}, and failed at other "
        "actions too. Give a function loss(theta, action) that is defined on the draws, with an action of their shape."
    ) from failures[0]


def _on_whole_numbers(loss: Loss) -> Loss:
    """For a function that looks its arguments up in a table."""

    def looked_up(theta: Any, action: Any) -> Any:
        if (np.asarray(action) < np.minimum(theta, 0)).any() or (action != np.round(action)).any():
            raise LookupError(action)
        return loss(np.asarray(theta).astype(int)[()], np.asarray(action).astype(int)[()])

    return looked_up


def _quickest(loss: Loss, shape: Shape, spots: HostArray) -> tuple[Losses, bool]:
    """A way to call the loss on many draws that agrees with single calls, and whether it is slow."""
    mapped = jax.jit(jax.vmap(loss, (0, None)))

    def through(call: Callable[[HostArray, HostArray], Any]) -> Losses:
        def losses(theta: HostArray, action: HostArray) -> HostArray:
            if shape:
                theta, action = theta.reshape(-1, *shape), action.reshape(shape)
            return np.asarray(call(theta, action), dtype=np.float64).reshape(len(theta), -1)

        return losses

    def number_by_number(theta: HostArray, action: HostArray) -> HostArray:
        return np.array([_on_numbers(loss, *pair) for pair in zip(theta.T, action.tolist(), strict=True)]).T

    def draw_by_draw(theta: HostArray, action: HostArray) -> HostArray:
        try:
            return each_draw(lambda pick: loss(pick(theta), action), len(theta), "The loss")
        except ModelError:
            raise
        except _UNDEFINED:
            return np.full((len(theta), width), np.nan)

    width = 1
    slow = through(draw_by_draw if shape else number_by_number)
    actions = spots[0], spots.mean(axis=0), spots.max(axis=0) + 1
    expected = [np.vstack([slow(spot[None], action) for spot in spots]) for action in actions[:1]]
    width = expected[0].shape[1]
    expected += [np.vstack([slow(spot[None], action) for spot in spots]) for action in actions[1:]]
    for quick in (through(loss), through(mapped)):
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            found = np.array([quick(spots, action) for action in actions])
            if found.shape == np.shape(expected) and np.allclose(found, expected, 1e-9, 0, equal_nan=True):
                return _or_else(quick, slow), False
    return slow, bool(shape) or len(spots[0]) > 1


def _or_else(quick: Losses, slow: Losses) -> Losses:
    """An `if` on the action may lead to a branch that the checks did not meet."""

    def losses(theta: HostArray, action: HostArray) -> HostArray:
        with contextlib.suppress(*_UNDEFINED, TypeError):
            return quick(theta, action)
        return slow(theta, action)

    return losses


def _on_numbers(loss: Loss, theta: HostArray, action: float) -> HostArray:
    levels, level_of = np.unique(theta, return_inverse=True) if theta[0] % 1 == 0 else (theta, slice(None))
    for draws, number in ((levels.tolist(), action), (levels, np.float64(action))):
        try:
            return np.array([loss(draw, number) for draw in draws], dtype=np.float64)[level_of]
        except (
            TypeError,
            AttributeError,
        ):  # plain floats are quickest, but lack NumPy's methods and have complex roots
            if draws is levels:
                raise
        except _UNDEFINED:
            break
    return np.full(len(theta), np.nan)


def _is_coupled(losses: Losses, spots: HostArray) -> bool:
    """Whether the loss of one element reads the action of another. Some bit of their places tells any two apart."""
    action, other = spots.mean(axis=0), spots.max(axis=0) + np.ptp(spots, axis=0)
    before = losses(spots, action)
    for bit, side in np.ndindex((len(action) - 1).bit_length(), 2):
        kept = np.arange(len(action)) >> bit & 1 == side
        after = losses(spots, np.where(kept, action, other))
        if (np.abs(after - before) > 1e-9 * np.abs(before))[:, kept].any():
            return True
    return False
