"""From a log density known up to a constant to a prior: a standard family, a table, or an improper table.

A standard family is recognised by regressing the log density on its sufficient statistics. It keeps its exact steps.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpyro.distributions as nd
from scipy.special import gammaln

from bayesdsl.dist.scalar_law import Curve
from bayesdsl.dist.scoring import is_valid
from bayesdsl.dist.tabulated import FINEST, LADDER, Domain, ImproperTabulated, Mesh, Tabulated
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray

_Form = tuple[HostArray | float, list[HostArray], Callable[..., Any]]
"""A family's log base measure, its sufficient statistics, and its member with given coefficients of those."""
_LEAST_DECAY = 1e-9  # of the log mass, from one octave to the next
_MOST_LEFT_OUT = 1e-6  # in the last octave, most of which the mesh still counts


def prior_from(log_density: Curve, mesh: Mesh) -> Any:
    """The member of a standard family if it is one, and else a table, which is marked if it is improper."""
    ends = list(_last_octaves(log_density, mesh.domain))
    if any(masses[-1] > masses[-2] - _LEAST_DECAY and masses[-1] > -1e4 for _, masses in ends):
        return ImproperTabulated(*mesh.refined(log_density, is_proper=False))
    mesh, logs = mesh.refined(log_density)
    if not np.isfinite(logs).any():
        raise ModelError("This density is zero or undefined all over its support. Check the support and the functions.")
    if (standard := _standard_family(mesh, logs)) is not None:
        return standard
    table = Tabulated(mesh, logs)
    if any(_log_uncounted(*each) - table.log_total > np.log(_MOST_LEFT_OUT) for each in ends):
        raise ModelError(
            "This prior has too much mass within rounding of an end of its support, or past 1e36, to be normalised. "
            "Put it on the log or the logit of the parameter."
        )
    return table


def _forms(mesh: Mesh, centre: float) -> Iterator[_Form]:
    domain, x = mesh.domain, mesh.nodes.ravel()
    low, high = np.float64(domain.low), np.float64(domain.high)
    if domain.discrete:
        if low == 0 and high == 1:
            yield 0, [x], lambda a: nd.BernoulliProbs(1 / (1 + np.exp(-a)))
        elif np.isfinite(high - low):
            yield 0, [], lambda: nd.DiscreteUniform(int(low), int(high))
            if low == 0:
                base = -mesh.values(lambda k: gammaln(k + 1) + gammaln(high - k + 1)).ravel()
                yield base, [x], lambda a: nd.BinomialProbs(1 / (1 + np.exp(-a)), int(high))
        elif low == 0:
            yield 0, [x], lambda a: nd.GeometricProbs(-np.expm1(a) if a < 0 else np.nan)
            yield -mesh.values(lambda k: gammaln(k + 1)).ravel(), [x], lambda a: nd.Poisson(np.exp(a))
    elif np.isfinite(high - low):
        yield 0, [], lambda: nd.Uniform(low, high)
        if low == 0 and high == 1:
            yield 0, [np.log(x), np.log1p(-x)], lambda a, b: nd.Beta(a + 1, b + 1)
    elif (low, high) == (-np.inf, np.inf):
        yield 0, [x - centre, (x - centre) ** 2], lambda a, b: nd.Normal(centre - a / (2 * b), (-2 * b) ** -0.5)
    elif low == 0:
        log = np.log(x / centre)
        yield 0, [x], lambda a: nd.Exponential(-a)
        yield 0, [x**2], lambda a: nd.HalfNormal((-2 * a) ** -0.5)
        yield 0, [log, x - centre], lambda a, b: nd.Gamma(a + 1, -b)
        yield 0, [log, 1 / x - 1 / centre], lambda a, b: nd.InverseGamma(-a - 1, -b)
        yield -log, [log, log**2], lambda a, b: nd.LogNormal(np.log(centre) - a / (2 * b), (-2 * b) ** -0.5)
    elif low > 0:
        yield 0, [np.log(x)], lambda a: nd.Pareto(low, -a - 1)


def _standard_family(mesh: Mesh, logs: HostArray) -> Any:
    """The distribution with this log density at every node, up to a constant, or None. The density must be proper."""
    nodes, logs, masses = mesh.nodes.ravel(), logs.ravel(), (logs + mesh.log_weights).ravel()
    roots = np.exp((masses - masses.max()) / 2)
    centre, at_centre = nodes[masses.argmax()], logs[masses.argmax()]
    bulk, possible = roots > 1e-6, np.isfinite(logs)
    for base, statistics, member in _forms(mesh, centre):
        design, target = np.column_stack([np.ones_like(nodes), *statistics]), logs - at_centre - base
        weighted = design[bulk] * roots[bulk, None]
        units = np.linalg.norm(weighted, axis=0)
        if not (np.isfinite(units).all() and units.all()):
            continue
        coefficients = np.linalg.lstsq(weighted / units, (target * roots)[bulk])[0] / units
        fitted = design @ coefficients
        agrees = np.abs(fitted - target) < 1e-8 * (1 + np.abs(logs - at_centre)) + 1e-14 * (
            np.abs(base) + abs(at_centre)
        )
        if np.where(possible, agrees, fitted + base < -700).all():
            found = member(*coefficients[1:])
            if is_valid(found):
                return found
    return None


def _last_octaves(log_density: Curve, domain: Domain) -> Iterator[tuple[float, HostArray]]:
    """Each end where mass could pile up, and the rough log mass of the last three octaves that can be computed."""
    for end, inward in ((domain.low, 1), (domain.high, -1)):
        if np.isfinite(end) and domain.discrete:
            continue
        if np.isfinite(end):
            origin, steps = end, inward * LADDER[64 * FINEST * abs(end) <= LADDER][::-1]
        else:
            origin, steps = np.clip(0, domain.low, domain.high), -inward * LADDER[domain.discrete <= LADDER]
        steps = steps[(domain.low < origin + steps) & (origin + steps < domain.high)]
        masses = log_density(origin + steps) + np.log(np.abs(steps))
        masses = np.minimum(masses[masses > -np.inf], 1e300)
        if len(masses) > 1:
            yield end, masses[-3:]


def _log_uncounted(end: float, masses: HostArray) -> float:
    """Roughly, the mass beyond these octaves. At a finite end the table counts all that follows a power law."""
    if np.isinf(end) or len(masses) < 3:
        return float(masses[-1])
    return float(masses[-1] + np.log(np.fmin(abs(np.diff(masses, 2)[0] / np.diff(masses)[-1] ** 3), 1)))
