"""The mean square of the score at one theta, by the most exact means that the family allows."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from scipy.special import expit

from bayesdsl.dist.supports import ends_of, support_of
from bayesdsl.errors import ModelError
from bayesdsl.information.family import Family
from bayesdsl.numerics.arrays import HostArray

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(16)
_RANKS = np.array([0, 2, 8, 32, 64, 96, 128, 160, 192, 224, 247, 253, 255])  # landmarks among 256 variates
_LADDER = np.array([0.5, 1.5, 4.0, 12.0, 50.0, 200.0])  # onwards from the outermost landmarks
_MOST_HALVINGS, _MOST_PANELS, _MOST_TERMS = 40, 2000, 2**19
_CELLS = 2**18  # scored at once
_BATCHES, _DRAWS = 50, 200_000


def exact_information(family: Family, theta: HostArray) -> HostArray | None:
    """By formula, sum or quadrature; None where none of them applies or settles."""
    anchor = family.anchor(theta)
    if family.has_formula:
        return np.asarray(family.compiled_formula(anchor))
    if family.elements.base.event_dim:
        return None
    try:
        marks = np.sort(family.draws(anchor, jax.random.key(0), _RANKS[-1] + 1), axis=0)[_RANKS].astype(float)
    except NotImplementedError:  # a user's own distribution, with a density alone
        marks = None
    moments = (_summed if family.elements.base.is_discrete else _integrated)(family, anchor, marks)
    is_whole = abs(moments[0, 0] / np.prod(family.elements.shape) - 1) < 1e-7
    return moments[1:, 1:] if is_whole and np.isfinite(moments).all() else None


def simulated_information(family: Family, theta: HostArray, seed: int) -> HostArray:
    """Independent estimates, along a first axis."""
    anchor = family.anchor(theta)
    count = int(np.clip(_CELLS // np.prod(family.member.shape()), 4, _DRAWS // _BATCHES))
    estimates = []
    for key in jax.random.split(jax.random.key(seed), _BATCHES):
        try:
            x = family.draws(anchor, key, count)
        except NotImplementedError:
            raise ModelError(
                f"The information of this {type(family.elements.base).__name__} cannot be integrated, and it cannot be "
                "drawn from. Check that its density integrates to 1, or give it a `sample` method."
            ) from None
        scores = np.asarray(family.compiled_scores(anchor, x)[0]).reshape(-1, family.size)
        estimates.append(scores.T @ scores / count)
    return np.stack(estimates)


def _ends(family: Family) -> Iterator[HostArray]:
    for end, missing in zip(ends_of(support_of(family.elements.base)), (-np.inf, np.inf), strict=True):
        yield np.broadcast_to(np.asarray(missing if end is None else end, float), family.elements.shape)


def _rows(family: Family) -> int:
    """How many values of every element are scored at once: whole panels, and always as many, to compile once."""
    return len(_NODES) * int(np.clip(_CELLS // (len(_NODES) * np.prod(family.elements.shape)), 1, 64))


def _moments(family: Family, anchor: Any, x: HostArray, log_weights: Any) -> HostArray:
    """For each panel of rows, the weighted sum of density * (1, score)(1, score)' over its rows and elements."""
    scores, logs = map(np.asarray, family.compiled_scores(anchor, x))
    weights = np.nan_to_num(np.exp(logs + log_weights), posinf=0)[..., None]
    is_counted = (weights > 1e-30) | (np.abs(scores).max(-1, keepdims=True) < 1e100)
    lines = np.where(is_counted, np.concatenate([np.ones_like(weights), scores], -1) * np.sqrt(weights), 0)
    lines = lines.reshape(len(x) // len(_NODES), -1, family.size + 1)
    return np.asarray(lines.swapaxes(1, 2) @ lines)


def _relative(change: HostArray, total: HostArray) -> HostArray:
    return np.asarray((np.abs(change.diagonal(0, -2, -1)) / (total.diagonal() + 1e-300)).max(-1))


def _summed(family: Family, anchor: Any, marks: HostArray | None) -> HostArray:
    low, high = _ends(family)
    rows, shape = _rows(family), family.elements.shape
    first = low if marks is None else np.maximum(low, marks[0] - 3 * np.ptp(marks, axis=0) - 30)
    offsets = np.arange(rows).reshape(-1, *(1,) * len(shape))
    total = np.zeros((family.size + 1,) * 2)
    if marks is not None and (marks[-1] - first).max() > _MOST_TERMS:
        return total
    for done in range(0, _MOST_TERMS, rows):
        panels = _moments(family, anchor, first + done + offsets, 0)
        total += panels.sum(0)
        is_spent = total[0, 0] > (1 - 1e-7) * np.prod(shape) and _relative(panels[-1], total) * (done + rows) < 1e-9
        if is_spent or (first + done + rows > high).all():
            return total
    return total * np.nan


def _integrated(family: Family, anchor: Any, marks: HostArray | None) -> HostArray:
    """The support is mapped to the whole line. Each element has knots of its own, and all share panels between them."""
    low, high = _ends(family)
    trailing = (1,) * low.ndim
    kinds = [np.isfinite(low) & np.isfinite(high), np.isfinite(low), np.isfinite(high)]
    if marks is None:
        centre, unit, knots = 0.0, 1.0, np.linspace(-12, 12, 97).reshape(-1, *trailing) + np.zeros(low.shape)
    else:
        centre, unit = marks[6], marks[8] - marks[4]
        up, down = np.log(marks - low), -np.log(high - marks)
        knots = np.select(kinds, [up + down, up, down], np.arcsinh((marks - centre) / unit)).clip(-490, 490)
    ladder = _LADDER.reshape(-1, *trailing)
    knots = np.concatenate([knots[0] - ladder[::-1], knots, knots[-1] + ladder])

    def block(starts: HostArray, width: float) -> HostArray:
        places = (starts[:, None] + width * (_NODES + 1) / 2).ravel()
        gaps = np.diff(knots, axis=0)[places.astype(int)]
        u = knots[places.astype(int)] + (places % 1).reshape(-1, *trailing) * gaps
        inset = (high - low) * expit(-np.abs(u))
        bounded = [np.where(u < 0, low + inset, high - inset), low + np.exp(u), high - np.exp(-u)]
        x = np.select(kinds, bounded, centre + unit * np.sinh(u))
        slope = np.select(kinds, [inset * expit(np.abs(u)), np.exp(u), np.exp(-u)], unit * np.cosh(u))
        weights = np.tile(_WEIGHTS * width / 2, len(starts)).reshape(-1, *trailing) * gaps * slope
        return _moments(family, anchor, x, np.log(np.where((low < x) & (x < high), weights, 0)))

    def measured(starts: HostArray, width: float) -> HostArray:
        size = _rows(family) // len(_NODES)
        blocks = np.pad(starts, (0, -len(starts) % size)).reshape(-1, size)
        return np.concatenate([block(each, width) for each in blocks])[: len(starts)]

    starts, width = np.arange(len(knots) - 1.0), 1.0
    coarse = measured(starts, width)
    total = np.zeros(coarse.shape[1:])
    for _ in range(_MOST_HALVINGS):
        width /= 2
        starts = np.stack([starts, starts + width], 1)
        halves = measured(starts.ravel(), width).reshape(*starts.shape, *total.shape)
        is_rough = _relative(halves.sum(1) - coarse, total + halves.sum((0, 1))) > 1e-10
        total += halves[~is_rough].sum((0, 1))
        starts, coarse = starts[is_rough].ravel(), halves[is_rough].reshape(-1, *total.shape)
        if not 0 < len(starts) < _MOST_PANELS:
            break
    return total * np.nan if len(starts) else total
