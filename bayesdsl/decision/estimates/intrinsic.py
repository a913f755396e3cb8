"""Estimates under an intrinsic loss. Where each value costs an integral, a few stand in for all the draws."""

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.special import ndtr, ndtri

from bayesdsl.decision.estimates.joint import joint_action
from bayesdsl.decision.estimates.result import Action
from bayesdsl.decision.estimates.risk import Losses, Risk
from bayesdsl.decision.estimates.separate import separate_actions
from bayesdsl.decision.loss.intrinsic import BLOCK, Intrinsic
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.results.draws import Draws

_HALVINGS = 7  # of the draws of a vector, into cells
_EXACT_DRAWS = 2000


def under_intrinsic(site: Draws, loss: Intrinsic) -> Action:
    values = site.values.astype(np.float64)
    vector = loss.reads_vector(values[0, 0])
    theta = values.reshape(site.count, -1, *values.shape[values.ndim - vector :])
    _refuse_invalid(site, loss, theta)
    chains = len(values)
    if not vector and loss.has_formula(theta[0, 0]):
        action = separate_actions(Risk(_exact(loss, vector), theta, chains))
        return action._replace(losses=action.losses.reshape(values.shape))
    parts = [(_of_vector if vector else _of_scalar)(loss, part, chains) for part in np.moveaxis(theta, 1, 0)]
    value, mcse, losses = (np.array([part[field] for part in parts]) for field in range(3))
    if vector:
        return Action(value, mcse, losses.sum(axis=0))
    return Action(value, mcse, np.moveaxis(losses, 0, -1).reshape(values.shape))


def _refuse_invalid(site: Draws, loss: Intrinsic, theta: HostArray) -> None:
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
            return np.asarray(CubicSpline(knots, known)(places).clip(0)[level_of, None])
        margin = 1e-3 * np.diff(knots)[np.searchsorted(knots, kink) - 1]
        result = np.zeros(len(levels))
        for side in (-1, 1):
            used, wanted = side * (knots - kink) > margin, side * (places - kink) > 0
            if used.any():
                x, y = np.append(0, side * (knots[used] - kink)[::side]), np.append(0, known[used][::side])
                result[wanted] = CubicSpline(x, y)(side * (places[wanted] - kink))
        return np.asarray(result.clip(0)[level_of, None])

    return separate_actions(Risk(losses, theta[:, None], chains, costly=True))


def _of_vector(loss: Intrinsic, theta: HostArray, chains: int) -> Action:
    exact = _exact(loss, vector=True)
    if loss.has_formula(theta[0]):
        return joint_action(Risk(exact, theta, chains))
    points, cell_of = _cells(theta)
    action = joint_action(Risk(lambda _, action: exact(points, action)[cell_of], theta, chains, costly=True))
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
