"""`joint_hpd`: the highest density region of a few scalars, by the density quantile method (Hyndman, 1996).

A mixture of Student's t densities is fitted to half of the draws, in coordinates that take away scale, correlation,
bounds and heavy tails. The level is set on the other half, so the region has the right mass even if the fit is poor.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, logit

from bayesdsl.decision.arguments import check_prob, draws_needed
from bayesdsl.decision.regions.reals import find_atoms
from bayesdsl.decision.regions.reference import check_measure, joint_log_measure
from bayesdsl.decision.regions.tally import Tally
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.numerics.student_t import StudentMixture, fit_cauchy, growing_mixtures
from bayesdsl.numerics.transforms import IntervalMap
from bayesdsl.results.diagnostics import effective_size, mcse_mean
from bayesdsl.results.draws import read_draws, with_same_rows

_MOST_SCALARS = 5
_FEWEST_A_SCALAR = 50
_FEWEST_EACH_SIDE = 5
_FEWEST_BLOCKS = 16
_THINNEST = 3e-7  # of a cloud, against its length; 32-bit rounding alone makes a line nearly this thick
_ROUGH_POINTS = 2**14
_COMPLEXITY_PENALTY = 1.0
"""The fall in log size that doubling the components must earn, times the root of the effective draws."""
_MOST_FITTED = 20_000
_VOLUME_POINTS = 2**17
_POINTS_FOR_TAILS, _LIGHTER_DFS, _WIDER_SCALES = 4000, (30, 300), np.linspace(1.02, 1.1, 9)
_SAMPLED_DF = 12

_Logs = Callable[[HostArray], HostArray]


def joint_hpd(*draws: ArrayLike, prob: float = 0.95, measure: Callable[..., Any] | None = None) -> "JointRegion":
    """The joint highest posterior density (HPD) region of two to five continuous scalars.

    Args:
        *draws: The draws of each site, from the same run. A vector site counts as its elements.
        prob: The posterior probability of the region.
        measure: A reference density, as a function of one point, which is an array of the scalars; or with one
            argument for each scalar. The region is then where the posterior density divided by it is highest, and
            `size`, `level` and `density` are in that measure.

    Returns:
        A `JointRegion`, with `size`, `mass`, their Monte Carlo errors, `level` and the method `contains(points)`.

    Example:
        >>> a, b = np.random.default_rng(0).normal(size=(2, 4000))
        >>> region = bd.joint_hpd(a, a + 0.1 * b)
        >>> (1, 1) in region, (1, -1) in region
        (True, False)
    """
    prob = check_prob(prob)
    check_measure(measure)
    with float64(needs_jax=False):
        points, names = _read_points(draws, prob)
        time = _autocorrelation_time(points)
        unseen = _held_out(points, time)
        # Near copies add little to a fit, and invite components that shrink onto them.
        training = _thinned(points[~unseen], min(_MOST_FITTED, max(100, int(2 * len(points) / time))))
        log_measure = None if measure is None else joint_log_measure(measure, points, names)
        fitted = _best_density(training, _thinned(points[unseen], _MOST_FITTED), prob, len(points) / time, log_measure)
        logs = fitted.log_density(points[unseen])
        ranked = np.sort(logs)[::-1]
        # One more than the share, as a fresh draw is as likely to fall in any of the n + 1 gaps.
        log_level = ranked[min(draws_needed(prob, len(ranked) + 1), len(ranked)) - 1]
        inside = (logs >= log_level).astype(float)
        mcse = float(np.fmax(mcse_mean(inside[None]), math.sqrt(prob * (1 - prob) / len(inside))))
        nearby = np.quantile(logs, np.clip(1 - prob + np.array([mcse, -mcse]), 0, 1), method="nearest")
        size, least, most = np.exp(fitted.log_sizes(np.append(log_level, nearby), _VOLUME_POINTS)).tolist()
    return JointRegion(float(inside.mean()), mcse, size, (most - least) / 2, prob, names, fitted, float(log_level))


@dataclass(frozen=True, eq=False, repr=False)
class JointRegion:
    """What `bd.joint_hpd` returns: the points where `density` is at least `level`.

    Attributes:
        mass: The share of the held-out draws that lie inside. It is at least `prob`.
        mcse: The Monte Carlo standard error of `mass`.
        size: The area or volume.
        size_mcse: The error of `size` that comes from the error of `mass`.
        prob: The share that was asked for.
        names: The scalars, in the order of a point's coordinates.
    """

    mass: float
    mcse: float
    size: float
    size_mcse: float
    prob: float
    names: tuple[str, ...]
    _fitted: "_FittedDensity"
    _log_level: float

    @property
    def level(self) -> float:
        """The density at the edge."""
        return float(np.exp(self._log_level))

    def density(self, points: ArrayLike) -> Any:
        """The fitted density, divided by `measure` if there is one, at points of shape (..., k)."""
        return np.exp(self._log_density(points))

    def contains(self, points: ArrayLike) -> Any:
        """Whether each point is inside: an array for points of shape (..., k), and a bool for one point."""
        inside = self._log_density(points) >= self._log_level
        return inside if inside.ndim else bool(inside)

    def __contains__(self, point: ArrayLike) -> bool:
        return bool(self.contains(point))

    def __repr__(self) -> str:
        return (
            f"{100 * self.prob:g}% joint HPD region of {', '.join(self.names)} (mass {self.mass:.4g} ± "
            f"{self.mcse:.2g}, size {self.size:.4g} ± {self.size_mcse:.2g}, level {self.level:.4g})"
        )

    def _log_density(self, points: ArrayLike) -> HostArray:
        array, k = np.asarray(points), len(self.names)
        if array.shape[-1:] != (k,) or array.dtype.kind not in "biuf":
            raise ModelError(
                f"points must be numbers of shape (n, {k}) or ({k},), and are {array.dtype} of shape {array.shape}. "
                f"Give one column each for {', '.join(self.names)}, as np.column_stack does."
            )
        with float64(needs_jax=False):
            return self._fitted.log_density(array.astype(np.float64).reshape(-1, k)).reshape(array.shape[:-1])


@dataclass(frozen=True)
class _Warp:
    """(x - `origin`) / `unit`, and then a map to the line if there is one. Beyond a bound it is NaN."""

    to_line: IntervalMap | None
    origin: float
    unit: float

    def forward(self, x: HostArray) -> tuple[HostArray, HostArray]:
        """The image, and the log of its derivative."""
        scaled, log_unit = (x - self.origin) / self.unit, np.log(abs(self.unit))
        if self.to_line is None:
            return scaled, np.full(scaled.shape, -log_unit)
        y = self.to_line.unconstrain(scaled)
        return y, -self.to_line.log_jacobian(y) - log_unit

    def inverse(self, y: HostArray) -> HostArray:
        return np.asarray(self.origin + self.unit * (y if self.to_line is None else self.to_line.constrain(y)))


def _linear_warp(x: HostArray) -> _Warp:
    low, middle, high = np.quantile(x, [0.1, 0.5, 0.9])
    return _Warp(None, middle, high - low or np.ptp(x))


def _normalising_warp(x: HostArray) -> _Warp:
    """The warp under which `x` is most like a normal sample."""
    plain, ordered = _linear_warp(x), np.unique(x)
    rank = min(5, len(ordered) - 1)
    # A bound lies a few gaps beyond the last draw.
    low, high = 2 * ordered[0] - ordered[rank], 2 * ordered[-1] - ordered[-1 - rank]
    by_log, by_logit = IntervalMap(0), IntervalMap(0, 1)
    warps = [plain, _Warp(by_log, low, plain.unit), _Warp(by_log, high, -plain.unit), _Warp(by_logit, low, high - low)]
    warps += [_Warp(IntervalMap(), plain.origin, plain.unit / 3**power) for power in range(6)]

    def misfit(warp: _Warp) -> float:
        y, log_derivative = warp.forward(x)
        return float(np.nan_to_num(np.log(y.std()) - log_derivative.mean(), nan=np.inf)) + 0.01 * (warp is not plain)

    return min(warps, key=misfit)


@dataclass(frozen=True, eq=False)
class _Standardisation:
    """A warp for each scalar, and then a linear map that leaves the bulk of the draws round."""

    warps: tuple[_Warp, ...]
    centre: HostArray
    cholesky: HostArray  # of the scatter

    @classmethod
    def of(cls, points: HostArray, warps: tuple[_Warp, ...]) -> "_Standardisation":
        warped = np.column_stack([warp.forward(x)[0] for warp, x in zip(warps, points.T, strict=True)])
        return cls(warps, *fit_cauchy(warped))

    def forward(self, points: HostArray) -> tuple[HostArray, HostArray]:
        """The images, and the log of the Jacobian determinant."""
        warped, log_derivatives = zip(
            *(warp.forward(x) for warp, x in zip(self.warps, points.T, strict=True)), strict=True
        )
        z = (np.column_stack(warped) - self.centre) @ np.linalg.inv(self.cholesky).T
        return z, np.sum(log_derivatives, axis=0) - np.log(self.cholesky.diagonal()).sum()

    def inverse(self, z: HostArray) -> HostArray:
        warped = z @ self.cholesky.T + self.centre
        return np.column_stack([warp.inverse(y) for warp, y in zip(self.warps, warped.T, strict=True)])


def _read_points(draws: tuple[ArrayLike, ...], prob: float) -> tuple[HostArray, tuple[str, ...]]:
    """Points of shape (draw, k), with the chains end to end, and the name of each coordinate."""
    if len(draws) > 1 and isinstance(last := draws[-1], float | np.floating):
        raise ModelError(f"The last argument is the single number {last}, not draws. For the mass, write prob={last}.")
    sites = [read_draws(each) for each in with_same_rows(draws)]
    count = sum(math.prod(site.shape) for site in sites)
    if not 2 <= count <= _MOST_SCALARS:
        raise ModelError(
            f"A joint region takes 2 to {_MOST_SCALARS} scalars, and got {count}. Pass each as an argument, as in "
            "bd.joint_hpd(fit['a'], fit['b']). For one scalar, or for a separate region of each element, use bd.hpd."
        )
    if len({site.count for site in sites}) > 1:
        raise ModelError(f"The sites have {[site.count for site in sites]} draws. Pass paired draws, from one run.")
    fewest = max(_FEWEST_A_SCALAR * count, math.ceil(round(_FEWEST_EACH_SIDE / min(prob, 1 - prob), 6)))
    if sites[0].count < fewest:
        raise ModelError(
            f"The draws are too few for a {100 * prob:g}% region of {count} scalars: there are {sites[0].count}, and "
            f"it needs at least {fewest}. Draw more."
        )
    names, columns = [], []
    for place, site in enumerate(sites):
        for element in np.ndindex(site.shape):
            names.append(site.name_of(element, f"x{place}"))
            columns.append(_continuous(site.values[(..., *element)].astype(np.float64), names[-1]))
    points = np.column_stack(columns)
    _refuse_collinear(points, names)
    if any((np.diff(x) >= 0).all() or (np.diff(x) <= 0).all() for x in columns):
        # Sorting has destroyed the order of drawing, so all that can be assumed is independence.
        points = np.random.default_rng(0).permutation(points)
    return points, tuple(names)


def _autocorrelation_time(points: HostArray) -> float:
    """How many draws are worth one independent draw, for the slowest of the scalars' quartiles."""
    below = points[:, None] < np.quantile(points, [0.25, 0.75], axis=0)
    sizes = effective_size(np.hstack([below[:, 0], below[:, 1], below[:, 0] ^ below[:, 1]])[None].astype(float))
    return float(np.fmax.reduce(len(points) / sizes, initial=1.0))


def _held_out(points: HostArray, time: float) -> HostArray:
    """Which draws set the level: every other block of a length over which the chains forget."""
    length = min(math.ceil(20 * time), len(points) // _FEWEST_BLOCKS)
    # The copies of a draw, from rejections or resampling, all go where the first went.
    rows = np.ascontiguousarray(points).view(f"V{points.shape[1] * points.itemsize}").ravel()
    _, first, copy_of = np.unique(rows, return_index=True, return_inverse=True)
    block = first[copy_of] // length
    unseen = np.asarray(block % 2 == 1)
    if min(np.count_nonzero(unseen), np.count_nonzero(~unseen)) == 0 or len(first) < 10 * points.shape[1]:
        raise ModelError(f"The draws hold only {len(first)} distinct points, too few for a joint region. Draw more.")
    return unseen


def _continuous(chains: HostArray, name: str) -> HostArray:
    tally = Tally.of(chains)
    if len(tally.values) == 1:
        raise ModelError(f"The draws of {name} are constant, so a joint region has no volume. Leave {name} out.")
    whole = (tally.values == tally.values.round()).all() and len(tally.values) < tally.total / 20
    if whole or tally.counts[find_atoms(tally)].sum() > tally.total / 100:
        raise ModelError(
            f"The draws of {name} are integers or have atoms (point masses), and a joint region needs a joint "
            f"density. Use bd.hpd for {name}, or take the region of the other scalars at each of its values."
        )
    return chains.ravel()


def _refuse_collinear(points: HostArray, names: list[str]) -> None:
    some = points[:: max(1, len(points) // 2000)]
    widths = np.linalg.svd(_Standardisation.of(some, tuple(map(_linear_warp, some.T))).cholesky, compute_uv=False)
    if widths[-1] < _THINNEST * widths[0]:
        raise ModelError(
            f"The draws of {', '.join(names)} are collinear: one is a linear function of the others, as in a simplex, "
            "so a joint region has no volume. Leave one out."
        )


@dataclass(frozen=True, eq=False)
class _FittedDensity:
    transform: _Standardisation
    mixture: StudentMixture
    log_measure: _Logs | None = None
    floor: float = -np.inf
    """The least fitted log density of any draw. Beyond it, the fit's heavy tails could outgrow the measure's."""

    def log_density(self, points: HostArray) -> HostArray:
        """Against the measure."""
        return self._with_log_measure(points)[0]

    def _with_log_measure(self, points: HostArray) -> tuple[HostArray, HostArray]:
        z, log_jacobian = self.transform.forward(points)
        logs, log_measure = self.mixture.log_density(z) + log_jacobian, np.zeros(len(points))
        if self.log_measure is not None:
            log_measure[:], is_near = np.inf, logs >= self.floor
            if is_near.any():
                log_measure[is_near] = self.log_measure(points[is_near])
        return np.where(logs - log_measure < np.inf, logs - log_measure, -np.inf), log_measure

    def log_sizes(self, log_levels: HostArray, count: int) -> HostArray:
        """The log volume above each level, by importance sampling from a wider copy of the mixture."""
        wider = replace(self.mixture, choleskys=np.sqrt(1.5) * self.mixture.choleskys, df=_SAMPLED_DF)
        z = wider.quasi_random_sample(count)
        points = self.transform.inverse(z)
        logs, log_measure = self._with_log_measure(points)
        log_volumes = log_measure - wider.log_density(z) - self.transform.forward(points)[1] - np.log(count)
        order = np.argsort(-logs)
        running = np.append(-np.inf, np.logaddexp.accumulate(log_volumes[order]))
        return running[np.searchsorted(-logs[order], -log_levels, side="right")]


def _best_density(
    training: HostArray, checking: HostArray, prob: float, effective_draws: float, log_measure: _Logs | None
) -> _FittedDensity:
    """The fit to `training` that needs least room to hold about `prob` of `checking`."""
    outside = expit(-logit(prob) + np.linspace(-0.5, 0.5, 7))

    def cost(fitted: _FittedDensity) -> float:
        levels = np.quantile(fitted.log_density(checking), outside, method="lower")
        log_size = fitted.log_sizes(levels, _ROUGH_POINTS).mean()
        return (
            float(log_size + _COMPLEXITY_PENALTY / np.sqrt(effective_draws) * np.log2(len(fitted.mixture.weights)))
            if np.isfinite([log_size, *levels]).all()
            else np.inf
        )

    def measured(fitted: _FittedDensity) -> _FittedDensity:
        return replace(fitted, log_measure=log_measure, floor=fitted.log_density(seen).min()) if log_measure else fitted

    seen = np.vstack([training, checking])
    best = min(map(measured, _candidates(training, seen)), key=cost)
    z = best.transform.forward(_thinned(training, _POINTS_FOR_TAILS))[0]
    return measured(replace(best, mixture=_with_fitted_tails(best.mixture, z)))


def _with_fitted_tails(mixture: StudentMixture, z: HostArray) -> StudentMixture:
    """Tails that are too heavy hardly change the contours, but they make the density at the edge too low."""

    def changed(df: float, scale: float) -> StudentMixture:
        return replace(mixture, choleskys=scale * mixture.choleskys, df=df)

    lighter = (changed(df, scale) for df in _LIGHTER_DFS for scale in _WIDER_SCALES)
    return max([mixture, *lighter], key=lambda each: each.log_density(z).sum())


def _candidates(training: HostArray, seen: HostArray) -> Iterator[_FittedDensity]:
    choices = (tuple(map(choose, seen.T)) for choose in (_linear_warp, _normalising_warp))
    for warps in dict.fromkeys(choices):
        transform = _Standardisation.of(training, warps)
        yield from (_FittedDensity(transform, mixture) for mixture in growing_mixtures(transform.forward(training)[0]))


def _thinned(points: HostArray, most: int) -> HostArray:
    return points.take(np.linspace(0, len(points) - 1, min(most, len(points))).astype(int), axis=0)
