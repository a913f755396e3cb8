"""How heavy the upper tail of simulated values is, from a generalised Pareto fit (Zhang and Stephens, 2009)."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import boxcox1p, ndtri, softmax

from bayesdsl.numerics.arrays import HostArray

_FEWEST = 5  # different values in a tail that can be fitted
_PRIOR_DRAWS = 10  # the weight of PSIS's prior, which is centred on 1/2
_ROUNDING = 1e-12
_FALSE_ALARMS = 0.004  # over all elements together, for the heaviest tail that counts as ordinary
_LOG_NORMAL_HILL = 0.42  # what a few thousand draws of a log-normal with sd 1 show
_SQUARED_LOG_NORMAL_K = 0.75
_SQUARED_T3_HILL = 0.72
_POLE_HILL = 1.4  # between a small log-normal component and a squared Cauchy one
_EXTREMES = 12
_STEEPEST_POWER = 3  # anything steeper may be an exponential or a pole, which needs no power tail in the draws
_MOST_UNEVEN = 9  # a power tail passes this about once in 300 runs


def pareto_k(values: ArrayLike) -> HostArray:
    """The shape k of the upper tail of (draw, ...), as Pareto-smoothed importance sampling fits it.

    Moments of order 1/k and above are infinite. It is -inf where the tail holds fewer than 5 different values (a
    constant, an indicator, 20 draws or fewer), inf where a value is inf, and NaN where one is NaN.
    """
    array = np.asarray(values, dtype=np.float64)
    return _shrunk_shape(_largest(_rows(array))).reshape(array.shape[1:])


def smoothed_tail(logs: HostArray) -> tuple[HostArray, HostArray]:
    """Log ratios after Pareto smoothing, and the k of each row. A row rises to 0 from just below its tail."""
    top, smoothed = np.exp(logs), logs.copy()
    varies = _can_be_fitted(logs) & (logs[:, 0] < -_ROUNDING)
    k, fitted = np.where(varies, np.inf, -np.inf), varies & _can_be_fitted(top)  # else a few ratios dwarf the rest
    if fitted.any():
        top = top[fitted]
        shape, size, rate = _shape(top)
        k[fitted] = _shrunk(shape, size)
        shares = (np.arange(-top.shape[1], 0) + size[:, None] + 0.5).clip(0) / size[:, None]
        scale = -shape / rate * (top[:, -1] - top[:, 0])
        quantiles = top[:, :1] - scale[:, None] * boxcox1p(-shares, -k[fitted, None])
        smoothed[fitted] = np.where(shares > 0, np.log(quantiles).clip(max=0), logs[fitted])
    return smoothed, k


def mean_looks_infinite(values: ArrayLike, source: ArrayLike | None = None) -> NDArray[np.bool_]:
    """Whether the upper tail of (draw, ...) looks too heavy for a mean. The draws are in the order of their chains.

    Values that grow as a power of `source`, the draws that they are a function of, need a power tail in those draws.
    Others need one themselves, or must be clearly heavier than a squared log-normal. A power tail keeps its k as the
    threshold rises; a skewed or mixed posterior with a finite mean can start as heavy, and then falls off.
    """
    array = np.asarray(values, dtype=np.float64)
    rows = _rows(array)
    draws = None if source is None else _rows(np.broadcast_to(np.asarray(source, dtype=np.float64), array.shape))
    top = _largest(rows)
    k = _shrunk_shape(top)
    verdict = k == np.inf
    for row in np.flatnonzero(np.isfinite(k) & (k > 0.6)):
        # A chain stays in the tail for a while, so count its visits.
        above = rows[row] > top[row, 0]
        visits = above[0] + (above[1:] & ~above[:-1]).sum()
        margin = math.exp(-ndtri(_FALSE_ALARMS / len(rows)) / math.sqrt(visits))
        least = max(0.85, 1 - 3 / math.sqrt(visits))
        logs = np.empty(0) if draws is None else _log_distances(draws[row])
        power = _power(top[row], logs)
        if power < _STEEPEST_POWER:
            verdict[row] = _is_power_tail(logs, max(_LOG_NORMAL_HILL * margin, least / power), above.sum(), visits)
            continue
        logs = _log_distances(rows[row])
        if 1 + k[row] > (1 + _SQUARED_LOG_NORMAL_K) * margin:  # the error of k is in proportion to 1 + k
            fades = _fades_like_log_normal(logs) and _spacings(logs)[: len(top[row]) // 6 + 1].mean() < 1
            verdict[row] = not fades and _stays_heavy(top[row], k[row])
        verdict[row] |= _is_power_tail(logs, max(_SQUARED_T3_HILL * margin, least), above.sum(), visits)
    return np.asarray(verdict.reshape(array.shape[1:]))


def outgrows_a_log_normal(values: ArrayLike) -> NDArray[np.bool_]:
    """Whether the far tail of (draw, ...) is too heavy for a mean, and grows no lighter as a log-normal's would.

    This finds a power tail in a small component, and takes some 100,000 independent draws.
    """
    array = np.asarray(values, dtype=np.float64)
    verdict = mean_looks_infinite(array).ravel()
    for row in np.flatnonzero(verdict):
        logs = _log_distances(_rows(array)[row])
        verdict[row] = _spacings(logs)[: 4 * _EXTREMES].mean() > _POLE_HILL and not _fades_like_log_normal(logs)
    return verdict.reshape(array.shape[1:])


def _is_power_tail(logs: HostArray, least: float, size: int, visits: int) -> bool:
    """Whether the largest `size` distances have a k above `least`, and keep it as the threshold rises."""
    spacings = _spacings(logs)[:size]
    return bool(
        len(spacings) >= _EXTREMES
        and spacings.mean() > least  # Hill's estimate of k
        and _unevenness(spacings) * visits / size < _MOST_UNEVEN
        and not _fades_like_log_normal(logs)
    )


def _log_distances(draws: HostArray) -> HostArray:
    """Largest first. They are from the short end of draws with one long tail, and otherwise from the median."""
    least, low, middle, high, most = np.quantile(draws, [0, 0.05, 0.5, 0.95, 1])
    origin = least if middle - least < high - middle else most if most - middle < middle - low else middle
    distances = np.abs(draws[draws != origin] - origin)
    return np.asarray(np.log(np.sort(distances)[::-1]))


def _power(top: HostArray, logs: HostArray) -> float:
    """The power of the distances that the largest values grow with; inf if that cannot be told."""
    rank = min(_EXTREMES, len(top) - 1)
    if len(logs) <= rank or not 0 < top[-1 - rank] < top[-1] or logs[0] == logs[rank]:
        return math.inf
    return float(np.log(top[-1] / top[-1 - rank]) / (logs[0] - logs[rank]))


def _spacings(logs: HostArray) -> HostArray:
    """In a power tail these are independent exponentials, with mean k at every rank."""
    return -np.diff(logs) * np.arange(1, len(logs))


def _fades_like_log_normal(logs: HostArray) -> bool:
    """Whether k falls, as the threshold rises, at nearly the pace of a log-normal's or faster."""
    size = min(len(logs) // 4, 16 * math.isqrt(len(logs)))
    if size < _EXTREMES or logs[0] == logs[size]:
        return True
    ranks = np.arange(1, size + 2)
    found, log_normal = (
        np.average(np.log(ranks[:-1]), weights=_spacings(each)) - np.log(ranks[:-1]).mean()
        for each in (logs[: size + 1], -ndtri((ranks - 0.5) / len(logs)))
    )
    return bool(found > 0.75 * log_normal)


def _unevenness(spacings: HostArray) -> float:
    """The largest log likelihood ratio for a stretch of ranks with a k of its own, as below a rare, wide component."""
    count = len(spacings)
    cuts = np.unique(np.geomspace(1, count + 1, 16).round().astype(int)) - 1
    sums = np.append(0, spacings.cumsum())[cuts]
    first, last = np.triu_indices(len(cuts), 1)
    size, share = cuts[last] - cuts[first], (sums[last] - sums[first]) / sums[-1]
    heavier = (size < count) & (share > size / count) & (share < 1)
    size, share = size[heavier], share[heavier]
    ratios = size * np.log(size / count / share) + (count - size) * np.log((1 - size / count) / (1 - share))
    return float(ratios.max(initial=0))


def _stays_heavy(top: HostArray, k: float) -> bool:
    """A rare far mode also looks heavy from below, but not among its own values."""
    levels = np.unique(top)
    for size in (len(levels) // 3, len(levels) // 9):
        if size >= _EXTREMES and _shape(levels[None, -size - 1 :])[0][0] < 1 - 6.5 / math.sqrt(size):
            return False
    extremes = levels[1:][-_EXTREMES:] - levels[0]
    return bool(np.log(extremes[1:] / extremes[0]).mean() > 0.27 * max(k, 1))  # Hill's estimate of k


def _rows(array: HostArray) -> HostArray:
    return array.reshape(len(array), -1).T


def _largest(rows: HostArray) -> HostArray:
    """The sorted tail of each row, after the value just below it."""
    count = rows.shape[1]
    size = min(count, math.ceil(min(count / 5, 3 * math.sqrt(count))) + 1)
    rows = rows.copy(order="C")
    rows.partition(count - size, axis=1)
    return np.sort(rows[:, count - size :], axis=1)


def _shrunk_shape(top: HostArray) -> HostArray:
    k = np.where(np.isfinite(top[:, -1]), -np.inf, top[:, -1])
    if (fitted := _can_be_fitted(top)).any():
        k[fitted] = _shrunk(*_shape(top[fitted])[:2])
    return k


def _can_be_fitted(top: HostArray) -> NDArray[np.bool_]:
    with np.errstate(invalid="ignore"):
        return np.asarray(np.isfinite(top).all(axis=1) & ((np.diff(top, axis=1) > 0).sum(axis=1) >= _FEWEST))


def _shrunk(shape: HostArray, size: HostArray) -> HostArray:
    return np.asarray((size * shape + _PRIOR_DRAWS / 2) / (size + _PRIOR_DRAWS))


def _shape(top: HostArray) -> tuple[HostArray, NDArray[np.intp], HostArray]:
    """From the excesses over each row's first value: k, their number, and -k over the scale, in units of the largest.

    Ties with the first value are left out.
    """
    excess = top[:, 1:] - top[:, :1]
    excess /= excess[:, -1:]
    size = (excess > 0).sum(axis=1)
    quartile = excess[np.arange(len(top)), excess.shape[1] - size + np.maximum((size + 2) // 4 - 1, 0)]
    points = 30 + math.isqrt(excess.shape[1])
    grid = 1 + (1 - np.sqrt(points / (np.arange(points)[:, None] + 0.5))) / (3 * np.maximum(quartile, 1e-300))

    def shape_at(rate: HostArray) -> HostArray:
        return np.asarray(np.log1p(-rate[:, None] * excess).sum(axis=1) / size)

    shapes = np.array([shape_at(rate) for rate in grid])
    with np.errstate(all="ignore"):
        profile = np.nan_to_num(size * (np.log(-grid / shapes) - shapes - 1), nan=-np.inf)
    rate = (softmax(profile, axis=0) * grid).sum(axis=0)
    return shape_at(rate), size, rate
