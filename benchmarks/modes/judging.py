"""A case, its true answers, and the verdict on a fit. The rule is stated in `__main__.py`."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

VERDICTS = RIGHT, FLAGGED, SILENTLY_WRONG = "right", "flagged", "silently wrong"
LEAST_ESS = 400
_TOLERANCE = 5 / np.sqrt(LEAST_ESS)


@dataclass(frozen=True)
class Case:
    model: Callable  # a NumPyro function of no arguments
    posterior: Callable  # gives the points of a grid and their weights
    checks: Callable  # gives the checked quantities, from points or from draws; a boolean one marks a mode
    summed_out: Callable | None = None  # for NUTS, where the model has discrete labels

    def truth(self):
        """The posterior mean and sd of each checked quantity."""
        points, weights = self.posterior()
        moments = {}
        for name, values in self.checks(points).items():
            mean = np.sum(weights * values)
            moments[name] = mean, np.sqrt(np.sum(weights * (values - mean) ** 2))
        return moments

    def misses(self, draws, truth):
        """The estimates that are too far from the truth. `draws` holds each site as (chain, draw, ...).

        The checks see an element such as `mu[0]` as `mu0`, which is also the name of its axis on the grid.
        """
        scalars = {
            name + "".join(map(str, index)): values[:, :, *index]
            for name, values in draws.items()
            for index in np.ndindex(values.shape[2:])
        }
        return {
            name: values.mean()
            for name, values in self.checks(SimpleNamespace(**scalars)).items()
            if not _agrees(values, *truth[name])
        }

    def verdict(self, draws, is_flagged, truth):
        if is_flagged:
            return FLAGGED
        return SILENTLY_WRONG if self.misses(draws, truth) else RIGHT


def _agrees(values, mean, sd):
    if values.dtype == bool:
        found, wanted = 2 * np.arcsin(np.sqrt(np.clip([values.mean(), mean], 0, 1)))
        return abs(found - wanted) <= _TOLERANCE
    return abs(values.mean() - mean) <= _TOLERANCE * sd
