"""Estimates under a loss that is only a function: the user's own, or an intrinsic one.

Each is turned into an `ExpectedLoss` that is quick to call on all the draws, for `search.py` to minimise.
"""

import contextlib
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import scipy
from scipy.special import ndtr, ndtri

from bayesdsl.decision.arguments import each_draw
from bayesdsl.decision.estimates.formulas import Action, Loss
from bayesdsl.decision.estimates.regression import by_gradient
from bayesdsl.decision.estimates.search import ExpectedLoss, Losses, joint_action, separate_actions
from bayesdsl.decision.loss.intrinsic import BLOCK, Intrinsic
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray, Shape
from bayesdsl.results.draws import DrawArray

_UNDEFINED = (ArithmeticError, ValueError, LookupError)  # how `math` and tables say NaN
_SPOT_CHECKS = 7

_HALVINGS = 7  # of the draws of a vector, into cells
_EXACT_DRAWS = 2000


def under_function(site: DrawArray, loss: Loss) -> Action:
    theta = site.values.reshape(site.count, -1).astype(np.float64)
    spots = _spots(site)
    loss, shape, returned = _read(loss, site, spots)
    losses, costly = _quickest(loss, shape, spots)
    risk = ExpectedLoss(losses, theta, len(site.values), costly)
    if shape and not returned:
        return joint_action(risk)
    if shape and _is_coupled(losses, spots):
        summed = ExpectedLoss(lambda *pair: losses(*pair).sum(axis=1, keepdims=True), theta, risk.chains, costly)
        action = joint_action(summed)
        return action._replace(losses=risk.by_draw(action.value).reshape(site.values.shape))
    action = separate_actions(replace(risk, in_parts=not costly))
    return action._replace(losses=action.losses.reshape(site.values.shape))


def on_arrays(site: DrawArray, loss: Loss) -> Losses:
    """The loss, made quick to call on many values like these draws."""
    function, shape, _ = _read(loss, site, _spots(site))
    return _quickest(function, shape, _spots(site))[0]


def _spots(site: DrawArray) -> HostArray:
    rows = np.linspace(0, site.count - 1, _SPOT_CHECKS).astype(int)
    return np.asarray(site.values.reshape(site.count, -1)[rows], np.float64)


def _read(loss: Loss, site: DrawArray, spots: HostArray) -> tuple[Loss, Shape, Shape]:
    """The function to call, the shape of its arguments (the site's, or one number), and that of its result."""
    whole = (spots == np.round(spots)).all()
    failures: list[Exception] = []
    for shape in dict.fromkeys([site.shape, ()]):
        draws = spots.reshape(-1, *shape)[:_SPOT_CHECKS]
        actions = [draws[0], draws.max(axis=0) + 1, draws.min(axis=0) - 1, np.full(shape, 0.5)[()]]
        for function in (loss, _on_whole_numbers(loss)) if whole else (loss,):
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
        except (TypeError, AttributeError):  # plain floats are quickest, but lack methods and have complex roots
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


def under_intrinsic(site: DrawArray, loss: Intrinsic) -> Action:
    """Where each value of the loss costs an integral, a few values stand in for all the draws."""
    values = site.values.astype(np.float64)
    vector = loss.reads_vector(values[0, 0])
    theta = values.reshape(site.count, -1, *values.shape[values.ndim - vector :])
    _refuse_invalid(site, loss, theta)
    chains = len(values)
    if not vector and loss.has_formula(theta[0, 0]):
        action = separate_actions(ExpectedLoss(_exact(loss, vector), theta, chains))
        return action._replace(losses=action.losses.reshape(values.shape))
    parts = [(_of_vector if vector else _of_scalar)(loss, part, chains) for part in np.moveaxis(theta, 1, 0)]
    value, mcse, losses = (np.array([part[field] for part in parts]) for field in range(3))
    if vector:
        return Action(value, mcse, losses.sum(axis=0))
    return Action(value, mcse, np.moveaxis(losses, 0, -1).reshape(values.shape))


def _refuse_invalid(site: DrawArray, loss: Intrinsic, theta: HostArray) -> None:
    """Looks at the draws that hold the least and greatest value of each element."""
    draws = theta.reshape(-1, *theta.shape[2:])
    flat = draws.reshape(len(draws), -1)
    extremes = draws[np.concatenate([flat.argmin(axis=0), flat.argmax(axis=0)])]
    invalid = np.isnan(loss.of_pairs(extremes, extremes))
    if invalid.any():
        raise ModelError(
            f"{site.title} include {extremes[invalid][0]}, where the family has a parameter that it does not allow. "
            "Give a family that is a distribution at every draw: a scale or a rate, say, must be positive."
        )


def _exact(loss: Intrinsic, vector: bool) -> Losses:
    def losses(theta: HostArray, action: HostArray) -> HostArray:
        pair = (each if vector else each.ravel() for each in np.broadcast_arrays(theta, action))
        return loss.of_pairs(*pair).reshape(len(theta), -1)

    return losses


def _of_scalar(loss: Intrinsic, theta: HostArray, chains: int) -> Action:
    """At a given action the loss is smooth in theta on either side of it, so two splines give it at every draw."""
    exact = _exact(loss, vector=False)
    levels, level_of = np.unique(theta, return_inverse=True)
    edge = ndtri(0.5 / len(levels))
    ranked = levels[(ndtr(np.linspace(edge, -edge, BLOCK - 18)) * len(levels)).astype(int)]
    straighten = np.log if levels[0] > 0 else np.asarray
    places = straighten(levels)
    even = levels[np.searchsorted(places, np.linspace(places[0], places[-1], 18)[1:-1])]
    nodes = np.unique(np.concatenate([ranked, even, levels[[0, -1]]]))

    def losses(_: HostArray, action: HostArray) -> HostArray:
        if len(levels) <= BLOCK:
            return exact(levels[:, None], action)[level_of]
        known = exact(nodes[:, None], action)[:, 0]
        if not np.isfinite(known).all():
            return np.interp(theta, nodes, np.where(np.isfinite(known), known, known.max()))[:, None]
        knots, kink = straighten(nodes), straighten(action[0])
        if not knots[0] < kink < knots[-1]:
            return np.asarray(scipy.interpolate.CubicSpline(knots, known)(places).clip(0)[level_of, None])
        margin = 1e-3 * np.diff(knots)[np.searchsorted(knots, kink) - 1]
        result = np.zeros(len(levels))
        for side in (-1, 1):
            used, wanted = side * (knots - kink) > margin, side * (places - kink) > 0
            if used.any():
                x, y = np.append(0, side * (knots[used] - kink)[::side]), np.append(0, known[used][::side])
                result[wanted] = scipy.interpolate.CubicSpline(x, y)(side * (places[wanted] - kink))
        return np.asarray(result.clip(0)[level_of, None])

    return separate_actions(ExpectedLoss(losses, theta[:, None], chains, costly=True))


def _of_vector(loss: Intrinsic, theta: HostArray, chains: int) -> Action:
    exact = _exact(loss, vector=True)
    if loss.has_formula(theta[0]):
        return by_gradient(loss, theta, chains) or joint_action(ExpectedLoss(exact, theta, chains))
    points, cell_of = _cells(theta)
    risk = ExpectedLoss(lambda _, action: exact(points, action)[cell_of], theta, chains, costly=True)
    action = by_gradient(loss, points, chains, cell_of) or joint_action(risk)
    # Exact losses for an even share of the draws take the bias of the cells out of the expected loss.
    share = slice(None, None, 1 + (len(theta) - 1) // _EXACT_DRAWS)
    losses = action.losses.ravel()
    bias = (losses[share] - exact(theta[share], action.value)[:, 0]).mean()
    return action._replace(losses=action.losses - bias)


def _cells(theta: HostArray) -> tuple[HostArray, HostArray]:
    """Points that stand for cells of nearby draws and keep their mean and covariance, and the cell of each draw."""
    if len(theta) <= 2**_HALVINGS:
        return theta, np.arange(len(theta))
    mean = theta.mean(axis=0)
    scale = np.where(np.ptp(theta, axis=0) > 0, theta.std(axis=0), 1)
    left, singular, right = np.linalg.svd((theta - mean) / scale, full_matrices=False)
    kept = singular > 1e-9 * singular[0]
    if not kept.any():
        return theta[:1], np.zeros(len(theta), dtype=int)
    white = left[:, kept]
    cells = [np.arange(len(theta))]
    for _ in range(_HALVINGS):
        ordered = (cell[np.argsort(white[cell, white[cell].var(axis=0).argmax()])] for cell in cells)
        cells = [half for cell in ordered for half in np.array_split(cell, 2)]
    cell_of = np.empty(len(theta), dtype=int)
    cell_of[np.concatenate(cells)] = np.repeat(np.arange(len(cells)), [len(cell) for cell in cells])
    centres = np.array([white[cell].mean(axis=0) for cell in cells])
    variances, axes = np.linalg.eigh(centres[cell_of].T @ centres[cell_of])
    widened = centres @ (axes / np.sqrt(variances.clip(0.25))) @ axes.T
    points = mean + scale * ((widened * singular[kept]) @ right[kept])
    return points.clip(theta.min(axis=0), theta.max(axis=0)), cell_of
