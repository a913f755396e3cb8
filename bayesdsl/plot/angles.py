"""Predictions of angles, moved by whole turns so that the end of the turn does not cut through them."""

import numpy as np
import pandas as pd

from bayesdsl.numerics.arrays import HostArray
from bayesdsl.results.angles import TURN, circular_mean, wrap

_RUNS, _ROWS_A_RUN = 30, 5


def around_the_data(replicates: HostArray, data: HostArray, origin: float) -> tuple[HostArray, HostArray]:
    """Both within π of the mean direction of the data."""
    centre = circular_mean(data.reshape(1, -1), origin)
    return _near(replicates, centre), _near(data, centre)


def along(replicates: HostArray, data: HostArray, x: pd.Series, origin: float) -> tuple[HostArray, HostArray]:
    """Each cell within π of its own mean direction, which follows those of its neighbours along `x`."""
    arrows = np.nan_to_num(np.exp(1j * np.where(np.isnan(replicates[0]), data, replicates)).mean(axis=0))
    places = pd.factorize(x, sort=True)[0]
    are_labels = pd.api.types.infer_dtype(x) in ("string", "categorical", "boolean")
    runs = places if are_labels else places // max(_ROWS_A_RUN, places.max() // _RUNS)
    centres = wrap(np.arctan2(np.bincount(runs, arrows.imag), np.bincount(runs, arrows.real)), origin)
    own = _near(np.angle(arrows), (centres if are_labels else np.unwrap(centres))[runs])
    return _near(replicates, own), _near(data, own)


def _near(angles: HostArray, centre: HostArray) -> HostArray:
    return np.asarray(angles - TURN * np.round((angles - centre) / TURN))
