"""Sets as arrays of `(low, high)` pairs, each with a matching array of Monte Carlo errors."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Pieces(NamedTuple):
    ends: NDArray[Any]  # (piece, 2)
    mcse: NDArray[np.float64]  # (piece, 2)

    @classmethod
    def points(cls, values: NDArray[Any]) -> "Pieces":
        """One piece for each value, with no error."""
        return cls(np.stack([values, values], axis=1), np.zeros((len(values), 2)))

    def union(self, other: "Pieces") -> "Pieces":
        return Pieces(np.concatenate([self.ends, other.ends]), np.concatenate([self.mcse, other.mcse])).merged()

    def merged(self, step: int = 0) -> "Pieces":
        """Sorted, with pieces that come within `step` of each other made one."""
        ends: list[list[Any]] = []
        mcse: list[list[float]] = []
        for (low, high), errors in sorted(zip(self.ends.tolist(), self.mcse.tolist(), strict=True)):
            if not ends or low > ends[-1][1] + step:
                ends.append([low, high])
                mcse.append(errors)
            elif high > ends[-1][1]:
                ends[-1][1], mcse[-1][1] = high, errors[1]
        return Pieces(np.array(ends), np.array(mcse))

    def pairs(self) -> tuple[tuple[Any, Any], ...]:
        return tuple((low, high) for low, high in self.ends.tolist())


def most_frequent(counts: NDArray[Any], needed: Any, room: Any = 1) -> NDArray[np.bool_]:
    """Along the last axis, the values with most draws for their `room`, until their counts add up to `needed`."""
    order = np.argsort(-counts / room, axis=-1, kind="stable")
    ranked = np.take_along_axis(counts, order, axis=-1)
    chosen = np.empty(counts.shape, dtype=bool)
    np.put_along_axis(chosen, order, ranked.cumsum(axis=-1) - ranked < needed, axis=-1)
    return chosen
