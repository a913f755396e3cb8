"""How heavy the upper tail of simulated values is, from a generalised Pareto fit (Zhang and Stephens, 2009)."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtri, softmax

Floats = NDArray[np.float64]

_FEWEST = 5  # different values in a tail that can be fitted
_PRIOR_DRAWS = 10  # the weight of PSIS's prior, which is centred on 1/2
_FALSE_ALARMS = 0.004  # over all elements together, for the heaviest tail that counts as ordinary
_LOG_NORMAL_K = 0.3  # what a few thousand draws of a log-normal with sd 1 show
_SQUARED_LOG_NORMAL_K = 0.75
_EXTREMES = 12


def pareto_k(values: ArrayLike) -> Floats:
    """The shape k of the upper tail of (draw, ...), as Pareto-smoothed importance sampling fits it.

    Moments of order 1/k and above are infinite. It is -inf where the tail holds fewer than 5 different values (a
    constant, an indicator, 20 draws or fewer), inf where a value is inf, and NaN where one is NaN.
    """
    array = np.asarray(values, dtype=np.float64)
    return _shrunk_shape(_largest(_rows(array))).reshape(array.shape[1:])


def mean_looks_infinite(values: ArrayLike, source: ArrayLike | None = None) -> NDArray[np.bool_]:
    """Whether the upper tail of (draw, ...) looks too heavy for a mean. The draws are in the order of their chains.

    A few thousand values cannot tell k = 1 from a squared log-normal, so the tail must be clearly heavier than that.
    If `source`, the draws that the values are a function of, has itself a power tail, it need only agree with k = 1.
    """
    array = np.asarray(values, dtype=np.float64)
    rows = _rows(array)
    top = _largest(rows)
    k = _shrunk_shape(top)
    verdict = k == np.inf
    suspects = np.flatnonzero(np.isfinite(k) & (k > 0.6))
    if len(suspects):
        k, top = k[suspects], top[suspects]
        # A chain stays in the tail for a while, so count its visits.
        above = rows[suspects] > top[:, :1]
        error = 1 / np.sqrt(above[:, 0] + (above[:, 1:] & ~above[:, :-1]).sum(axis=1))
        margin = -ndtri(_FALSE_ALARMS / len(rows)) * error
        heavy = 1 + k > (1 + _SQUARED_LOG_NORMAL_K) * np.exp(margin)  # the error of k is in proportion to 1 + k
        if source is not None:
            draws = _rows(np.broadcast_to(np.asarray(source, dtype=np.float64), array.shape))[suspects]
            own = _shrunk_shape(_largest(np.abs(draws - np.median(draws, axis=1, keepdims=True))))
            heavy |= (own > _LOG_NORMAL_K + (1 + _LOG_NORMAL_K) * margin) & (k > np.minimum(0.8, 1 - 5 * error))
        verdict[suspects] = [heavy[row] and _stays_heavy(top[row], k[row]) for row in range(len(top))]
    return np.asarray(verdict.reshape(array.shape[1:]))


def _stays_heavy(top: Floats, k: float) -> bool:
    """A rare far mode also looks heavy from below, but not among its own values."""
    levels = np.unique(top)
    for size in (len(levels) // 3, len(levels) // 9):
        if size >= _EXTREMES and _shape(levels[None, -size - 1 :])[0][0] < 1 - 6.5 / math.sqrt(size):
            return False
    extremes = levels[1:][-_EXTREMES:] - levels[0]
    return bool(np.log(extremes[1:] / extremes[0]).mean() > 0.27 * max(k, 1))  # Hill's estimate of k


def _rows(array: Floats) -> Floats:
    return array.reshape(len(array), -1).T


def _largest(rows: Floats) -> Floats:
    """The sorted tail of each row, after the value just below it."""
    count = rows.shape[1]
    size = min(count, math.ceil(min(count / 5, 3 * math.sqrt(count))) + 1)
    rows = rows.copy(order="C")
    rows.partition(count - size, axis=1)
    return np.sort(rows[:, count - size :], axis=1)


def _shrunk_shape(top: Floats) -> Floats:
    k = np.where(np.isfinite(top[:, -1]), -np.inf, top[:, -1])
    with np.errstate(invalid="ignore"):
        fitted = np.isfinite(top).all(axis=1) & ((np.diff(top, axis=1) > 0).sum(axis=1) >= _FEWEST)
    if fitted.any():
        shape, size = _shape(top[fitted])
        k[fitted] = (size * shape + _PRIOR_DRAWS / 2) / (size + _PRIOR_DRAWS)
    return k


def _shape(top: Floats) -> tuple[Floats, NDArray[np.intp]]:
    """The estimate of k from the excesses over each row's first value, and their number. Ties with it are left out."""
    excess = top[:, 1:] - top[:, :1]
    excess /= excess[:, -1:]
    size = (excess > 0).sum(axis=1)
    quartile = excess[np.arange(len(top)), excess.shape[1] - size + np.maximum((size + 2) // 4 - 1, 0)]
    points = 30 + math.isqrt(excess.shape[1])
    grid = 1 + (1 - np.sqrt(points / (np.arange(points)[:, None] + 0.5))) / (3 * np.maximum(quartile, 1e-300))

    def shape_at(rate: Floats) -> Floats:
        return np.asarray(np.log1p(-rate[:, None] * excess).sum(axis=1) / size)

    shapes = np.array([shape_at(rate) for rate in grid])
    with np.errstate(all="ignore"):
        profile = np.nan_to_num(size * (np.log(-grid / shapes) - shapes - 1), nan=-np.inf)
    return shape_at((softmax(profile, axis=0) * grid).sum(axis=0)), size
