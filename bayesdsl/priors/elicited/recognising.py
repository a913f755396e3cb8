"""The standard family that a log density belongs to, if any. Such a prior keeps its exact steps."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpyro.distributions as nd
from scipy.special import gammaln

from bayesdsl.dist.scoring import requirements
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.priors.elicited.mesh import Mesh

Form = tuple[HostArray | float, list[HostArray], Callable[..., Any]]
"""A family's log base measure, its sufficient statistics, and its member with given coefficients of those."""


def _forms(mesh: Mesh, centre: float) -> Iterator[Form]:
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


def standard_family(mesh: Mesh, logs: HostArray) -> Any:
    """The distribution with this log density at every node, up to a constant, or None. The density must be proper."""
    nodes, logs, masses = mesh.nodes.ravel(), logs.ravel(), (logs + mesh.log_weights).ravel()
    roots = np.exp((masses - masses.max()) / 2)
    centre, peak = nodes[masses.argmax()], logs[masses.argmax()]
    bulk, possible = roots > 1e-6, np.isfinite(logs)
    for base, statistics, member in _forms(mesh, centre):
        design, target = np.column_stack([np.ones_like(nodes), *statistics]), logs - peak - base
        weighted = design[bulk] * roots[bulk, None]
        units = np.linalg.norm(weighted, axis=0)
        if not (np.isfinite(units).all() and units.all()):
            continue
        coefficients = np.linalg.lstsq(weighted / units, (target * roots)[bulk])[0] / units
        fitted = design @ coefficients
        agrees = np.abs(fitted - target) < 1e-8 * (1 + np.abs(logs - peak)) + 1e-14 * (np.abs(base) + abs(peak))
        if np.where(possible, agrees, fitted + base < -700).all():
            found = member(*coefficients[1:])
            if all(np.all(need.holds) for need in requirements(found)):
                return found
    return None
