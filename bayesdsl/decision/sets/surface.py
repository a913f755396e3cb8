"""A fitted joint density, the volumes of its level sets, and the choice among fits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, logit

from bayesdsl.decision.sets.mixture import Mixture, growing_mixtures
from bayesdsl.decision.sets.warps import Chart, linear_warp, normalising_warp
from bayesdsl.numerics.arrays import HostArray

_ROUGH_POINTS = 2**14
_CAUTION = 1.0  # the fall in log size that doubling the components must earn, times the root of the effective draws


@dataclass(frozen=True, eq=False)
class Surface:
    chart: Chart
    mixture: Mixture

    def log_density(self, points: HostArray) -> HostArray:
        z, log_jacobian = self.chart.forward(points)
        logs = self.mixture.log_density(z) + log_jacobian
        return np.where(logs < np.inf, logs, -np.inf)

    def log_sizes(self, log_levels: HostArray, count: int) -> HostArray:
        """The log volume above each level, by importance sampling from a wider copy of the mixture."""
        wider = replace(self.mixture, scatters=1.5 * self.mixture.scatters)
        z = wider.even_sample(count)
        points = self.chart.back(z)
        heights = self.log_density(points)
        log_volumes = -wider.log_density(z) - self.chart.forward(points)[1] - np.log(count)
        order = np.argsort(-heights)
        running = np.append(-np.inf, np.logaddexp.accumulate(log_volumes[order]))
        return running[np.searchsorted(-heights[order], -log_levels, side="right")]


def best_surface(training: HostArray, checking: HostArray, prob: float, effective_draws: float) -> Surface:
    """The fit to `training` that needs least room to hold about `prob` of `checking`."""
    outside = expit(-logit(prob) + np.linspace(-0.5, 0.5, 7))

    def cost(surface: Surface) -> float:
        levels = np.quantile(surface.log_density(checking), outside, method="lower")
        log_size = surface.log_sizes(levels, _ROUGH_POINTS).mean()
        return (
            float(log_size + _CAUTION / np.sqrt(effective_draws) * np.log2(len(surface.mixture.weights)))
            if np.isfinite([log_size, *levels]).all()
            else np.inf
        )

    return min(_surfaces(training, np.vstack([training, checking])), key=cost)


def _surfaces(training: HostArray, seen: HostArray) -> Iterator[Surface]:
    choices = (tuple(map(choose, seen.T)) for choose in (linear_warp, normalising_warp))
    for warps in dict.fromkeys(choices):
        chart = Chart.of(training, warps)
        yield from (Surface(chart, mixture) for mixture in growing_mixtures(chart.forward(training)[0]))
