"""From a log density known up to a constant to a prior: a standard family, a table, or an improper table."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import logsumexp

from bayesdsl.decision.regions.exact_law import Curve
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.priors.elicited.inputs import Domain
from bayesdsl.priors.elicited.mesh import LADDER, Mesh, steps_from
from bayesdsl.priors.elicited.recognising import standard_family
from bayesdsl.priors.elicited.tabulated import ImproperTabulated, Tabulated

_LEAST_DECAY = 1e-9  # of the log mass, from one octave to the next
_MOST_LEFT_OUT = 1e-6  # in the last octave, most of which the mesh still counts


def _last_octaves(log_density: Curve, domain: Domain) -> Iterator[HostArray]:
    """Towards each end where mass could pile up, the rough log mass of the last two octaves that can be computed."""
    for end, inward in ((domain.low, 1), (domain.high, -1)):
        if np.isfinite(end) and domain.discrete:
            continue
        if np.isfinite(end):
            origin, steps = end, inward * steps_from(end)[::-1]
        else:
            origin, steps = np.clip(0, domain.low, domain.high), -inward * LADDER[domain.discrete <= LADDER]
        steps = steps[(domain.low < origin + steps) & (origin + steps < domain.high)]
        masses = log_density(origin + steps) + np.log(np.abs(steps))
        masses = np.minimum(masses[masses > -np.inf], 1e300)
        if len(masses) > 1:
            yield masses[-2:]


def prior_from(log_density: Curve, mesh: Mesh) -> Any:
    ends = list(_last_octaves(log_density, mesh.domain))
    if any(last > before - _LEAST_DECAY and last > -1e4 for before, last in ends):
        return ImproperTabulated(*mesh.refined(log_density, is_proper=False))
    mesh, logs = mesh.refined(log_density)
    total = logsumexp(logs + mesh.log_weights)
    if total == -np.inf:
        raise ModelError("This density is zero or undefined all over its support. Check the support and the functions.")
    if (standard := standard_family(mesh, logs)) is not None:
        return standard
    if any(last - total > np.log(_MOST_LEFT_OUT) for _, last in ends):
        raise ModelError(
            "This prior has too much mass within rounding of an end of its support, or past 1e36, to be normalised. "
            "Put it on the log or the logit of the parameter."
        )
    return Tabulated(mesh, logs)
