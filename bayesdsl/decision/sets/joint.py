"""The verb `joint_hpd`: fit a density to some of the draws, and set its level on the others."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesdsl.decision.arguments import check_prob, draws_needed
from bayesdsl.decision.sets.joint_draws import autocorrelation_time, held_out, read_points
from bayesdsl.decision.sets.surface import Surface, best_surface
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.results.diagnostics import mcse_mean

_MOST_FITTED = 20_000
_VOLUME_POINTS = 2**17


@dataclass(frozen=True, eq=False, repr=False)
class JointRegion:
    """The highest posterior density region of a few scalars: where `density` is at least `level`."""

    mass: float
    """The share inside of the draws that the density was not fitted to. It is at least `prob`."""
    mcse: float
    """The Monte Carlo standard error of `mass`."""
    size: float
    """The area or volume."""
    size_mcse: float
    """The error of `size` that comes from the error of `mass`."""
    prob: float
    names: tuple[str, ...]
    """The scalars, in the order of a point's coordinates."""
    _surface: Surface
    _log_level: float

    @property
    def level(self) -> float:
        """The density at the edge."""
        return float(np.exp(self._log_level))

    def density(self, points: ArrayLike) -> Any:
        """The fitted density at points of shape (..., k)."""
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
            return self._surface.log_density(array.astype(np.float64).reshape(-1, k)).reshape(array.shape[:-1])


def joint_hpd(*draws: ArrayLike, prob: float = 0.95) -> JointRegion:
    """The smallest set that holds a share `prob` of the joint posterior of a few continuous scalars.

    Each argument holds the draws of one site, from the same run. A vector site counts as its elements.
    """
    prob = check_prob(prob)
    with float64(needs_jax=False):
        points, names = read_points(draws, prob)
        time = autocorrelation_time(points)
        unseen = held_out(points, time)
        # Near copies add little to a fit, and invite components that shrink onto them.
        training = _thinned(points[~unseen], min(_MOST_FITTED, max(100, int(2 * len(points) / time))))
        surface = best_surface(training, _thinned(points[unseen], _MOST_FITTED), prob, len(points) / time)
        heights = surface.log_density(points[unseen])
        ranked = np.sort(heights)[::-1]
        # One more than the share, as a fresh draw is as likely to fall in any of the n + 1 gaps.
        log_level = ranked[min(draws_needed(prob, len(ranked) + 1), len(ranked)) - 1]
        inside = (heights >= log_level).astype(float)
        mcse = float(np.fmax(mcse_mean(inside[None]), math.sqrt(prob * (1 - prob) / len(inside))))
        nearby = np.quantile(heights, np.clip(1 - prob + np.array([mcse, -mcse]), 0, 1), method="nearest")
        size, least, most = np.exp(surface.log_sizes(np.append(log_level, nearby), _VOLUME_POINTS)).tolist()
    return JointRegion(float(inside.mean()), mcse, size, (most - least) / 2, prob, names, surface, float(log_level))


def _thinned(points: HostArray, most: int) -> HostArray:
    return points.take(np.linspace(0, len(points) - 1, min(most, len(points))).astype(int), axis=0)
