"""Products with the Hessian from differences of the gradient, for a density that has only a reverse-mode derivative."""

from collections.abc import Callable

import numpy as np

from bayesdsl.numerics.arrays import HostArray

_STEP = 1e-2
"""In standard deviations: short enough for a quadratic to hold, and long enough to rise above a solver's error."""
_MOST_TRIES = 8


class DifferencedHessian:
    def __init__(self, gradient: Callable[[HostArray], HostArray], longest: HostArray) -> None:
        """`longest` bounds the step in each coordinate."""
        self._gradient, self._longest = gradient, longest
        self._steps = np.full(longest.size, _STEP**2)
        """The last that suited each coordinate, as a first guess for the next product."""

    def __call__(self, point: HostArray, vector: HostArray) -> HostArray:
        """The negative Hessian times the vector. The curvature that a step shows sets the next, till they agree."""
        if not vector.any():
            return np.zeros(vector.size)
        length, longest = 1 / np.linalg.norm(vector / self._steps), 1 / np.abs(vector / self._longest).max()
        for _ in range(_MOST_TRIES):
            before, after = self._gradient(point - length * vector), self._gradient(point + length * vector)
            product = (before - after) / (2 * length)
            suited = _STEP / np.sqrt(abs(vector @ product) + 1e-300) if np.isfinite(product).all() else 0
            if length / 3 < min(suited, longest) < 3 * length:
                if np.count_nonzero(vector) == 1:
                    self._steps = np.where(vector, length * np.abs(vector), self._steps)
                break
            length = min(np.clip(suited, length / 100, 100 * length), longest)
        return np.asarray(product)
