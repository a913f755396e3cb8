"""Arrays as R source, in the form of its `dump`, which JAGS reads too."""

import numpy as np

from benchmarks.speed.jobs import Data


def dump(data: Data) -> str:
    return "".join(f'"{name}" <- {_literal(np.asarray(value, float))}\n' for name, value in data.items())


def _literal(array: np.ndarray) -> str:
    values = ", ".join("NA" if np.isnan(each) else f"{each:.17g}" for each in array.ravel(order="F"))
    if array.ndim < 2:
        return f"c({values})"
    return f"structure(c({values}), .Dim = c({', '.join(map(str, array.shape))}))"
