"""Bernardo's construction carried out by quadrature, for one parameter of interest and one nuisance."""

from collections.abc import Callable

import numpy as np
from scipy import special

from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import Array
from bayesdsl.priors.objective.curves import Samples, Spline
from bayesdsl.priors.objective.metric import Metric

_NODES, _REACH, _SHORTER = 512, 20.0, 14.0


def nested_log_density(metric: Metric) -> Callable[[Array], Array]:
    """The nuisance has Jeffreys' prior given the interest, normalised on compact sets that grow."""
    unsolved = ModelError(
        "The information of a group does not factor into a part that reads the group and a part that does not, and "
        "then the reference prior is found only for two elements, where it settles as the nuisance's range grows. "
        "Bound the nuisance's support, choose a nuisance orthogonal to the interest, or use bd.priors.jeffreys."
    )
    if len(metric.base) != 2:
        raise unsolved
    metric.refuse_unless_traceable()
    interest, nuisance = metric.space.ranges
    u = np.sinh(np.linspace(-1, 1, _NODES) * np.arcsinh(_REACH))

    def correction(x: float, reach: float = _REACH) -> float:
        """The log of the interest's marginal density, less that of the nuisance's normaliser."""
        volumes = metric.many_log_volumes(np.stack([np.full(_NODES, x), nuisance.at(u)], 1))
        is_kept = np.isfinite(volumes).all(1) & (np.abs(u) <= reach)
        if not is_kept.any():
            return np.nan
        logs = (volumes[:, 1] + nuisance.log_slope(u) + np.log(np.gradient(u)))[is_kept]
        return float(special.softmax(logs) @ volumes[is_kept, 0] - special.logsumexp(logs))

    if not np.ptp([correction(x) - correction(x, _SHORTER) for x in metric.probes[:, 0]]) < 2e-3:
        raise unsolved
    spline = Spline(Samples(correction, interest, 12, metric.base[0]), 1e-5)
    return lambda point: metric.traced_log_volumes(point)[1] + spline(point[0])
