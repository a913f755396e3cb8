"""The prior of greatest entropy with given means (Jaynes, 1957), by Newton's method for the Lagrange multipliers."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from scipy.special import logsumexp

from bayesdsl.dist.improper import Flat
from bayesdsl.dist.scalar_law import Curve
from bayesdsl.dist.tabulated import Domain, Mesh
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.priors.inputs import at_once, curve, number, read_density, read_domain
from bayesdsl.priors.normalising import prior_from

_MOST_STEPS = 150
_NEGLIGIBLE = 1e-9  # in standard deviations
_MOST_MESHES = 8
_ZOOMS = 7  # each by a factor of at least 128
_MOST_CROSSINGS = 4  # of one function


def max_entropy(support: Any, moments: Iterable[tuple[Callable[[Any], Any], float]] = (), reference: Any = None) -> Any:
    """The density that is nearest to a reference, among those with given means.

    It is proportional to the reference times exp(sum of multiplier * g).

    Args:
        support: A scalar constraint: an interval of reals or of whole numbers.
        moments: Pairs `(g, mean)`, each of which asks that the function g of one value has that mean.
        reference: A scalar distribution, which may be improper. By default it is flat.

    Returns:
        A distribution: of a standard family where possible, else tabulated. It has `.multipliers`, one per moment.

    Example:
        >>> prior = bd.priors.max_entropy(dist.constraints.positive, [(lambda t: t, 4)])
        >>> print(type(prior).__name__, prior.rate.round(6))
        Exponential 0.25
    """
    with at_once():
        domain, gaps = read_domain(support), _read_gaps(moments)
        log_reference: Curve = np.zeros_like
        places: list[float] = []
        if reference is not None:
            log_reference, own, places = read_density(reference, "The reference")
            domain &= own

        def tilted(x: HostArray) -> HostArray:
            terms = (each * gap(x) for each, gap in zip(multipliers, gaps, strict=True) if each)
            return np.asarray(sum(terms, log_reference(x)))

        crossings: list[float] = []
        for _ in range(2):  # the second look finds what is narrow and far from 0
            mesh = Mesh.around(domain, places + crossings)
            crossings = [place for gap in gaps for place in _crossings(gap, mesh)]
        mesh, multipliers = Mesh.around(domain, places + crossings), np.zeros(len(gaps))
        if gaps and reference is not None:
            mesh = mesh.refined(log_reference, is_proper=False)[0]
        for _ in range(_MOST_MESHES if gaps else 0):
            multipliers = _solved(mesh, log_reference, gaps, crossings, multipliers)
            mesh, before = mesh.refined(tilted)[0], mesh
            if len(mesh.left) == len(before.left):
                break
        prior = prior_from(tilted, mesh) if gaps or reference is not None else Flat(support)
    prior.multipliers = multipliers
    return prior


def _multipliers_for(
    x: HostArray, base: HostArray, values: HostArray, places: list[float], start: HostArray
) -> HostArray | None:
    """The multipliers that tilt the log weights `base` until each column of values has mean 0; None if none do.

    Far points would rule every Newton step, so they are let in by degrees, in windows that grow around `places`.
    """
    if start.any() and (found := _newton(base, values, start)) is not None:
        return found
    centre = float(np.median(places)) if places else 0.0
    distance = np.abs(x - centre)
    radius = (np.ptp(places) if places else 0) or abs(centre) or 1.0
    latest = np.zeros_like(start)
    for reach in radius * 2.0 ** np.array([1, 3, 5, 8, 12, 16, 32, 64, 512]):
        near = distance <= reach
        if not near.any():
            continue
        window = base[near], values[near]
        found = _newton(*window, min(latest, 0 * latest, key=lambda each: _tilt(*window, each)[0]))
        if near.all():
            return found
        if found is not None:
            latest = found
            is_nearly_whole = _tilt(base, values, found)[0] - _tilt(*window, found)[0] < 0.01
            if is_nearly_whole and (found := _newton(base, values, found)) is not None:
                return found
    return None


def _tilt(base: HostArray, values: HostArray, multipliers: HostArray) -> tuple[float, HostArray]:
    """The log of the total weight, which is convex and least at the solution, and each point's share."""
    logs = base + values @ multipliers
    weights = np.exp(logs - logs.max())
    return float(logs.max() + np.log(weights.sum())), weights / weights.sum()


def _newton(base: HostArray, values: HostArray, multipliers: HostArray) -> HostArray | None:
    level, shares = _tilt(base, values, multipliers)
    best, least = multipliers, np.inf
    for _ in range(_MOST_STEPS):
        if not np.isfinite(level):
            break
        # Second moments about zero stand in for the covariance, which they equal at the solution.
        roots = np.sqrt(shares[shares > 0])
        design = roots[:, None] * values[shares > 0]
        units = np.linalg.norm(design, axis=0)
        units[units == 0] = 1
        step = -np.linalg.lstsq(design / units, roots, rcond=1e-13)[0] / units
        miss = float(np.linalg.norm(design @ step))
        if least < _NEGLIGIBLE and miss > least / 2:
            break
        if miss < least:  # a rounding error in a multiplier that should be 0 would rule the far tail
            best, least = np.where(np.abs(multipliers) * units < _NEGLIGIBLE / 100, 0, multipliers), miss
        step /= max(1 - miss**2, 1e-6)
        for length in 0.5 ** np.arange(50):
            trial = _tilt(base, values, multipliers + length * step)
            if trial[0] < level or (miss < 1e-4 and trial[0] < level + 1e-9):
                break
        else:
            break
        multipliers, (level, shares) = multipliers + length * step, trial
    return best if least < 10 * _NEGLIGIBLE else None


def _read_gaps(moments: Any) -> list[Curve]:
    """Each function less its mean."""

    def gap(function: Curve, mean: float) -> Curve:
        return lambda x: function(x) - mean

    try:
        pairs = [(g, mean) for g, mean in (moments.items() if isinstance(moments, dict) else moments)]
    except (TypeError, ValueError):
        raise ModelError(f"moments must be pairs, as in [(lambda t: t, 4.5)]; got {moments!r}.") from None
    return [
        gap(curve(g, f"The function of moment {k}"), number(mean, f"The mean of moment {k}"))
        for k, (g, mean) in enumerate(pairs, 1)
    ]


def _crossings(gap: Curve, mesh: Mesh) -> list[float]:
    """Places where a function passes its mean. They tell where the prior lies, and on what scale."""
    x, values = mesh.nodes.ravel(), mesh.values(gap).ravel()
    x, signs = x[np.abs(values) > 0], np.sign(values[np.abs(values) > 0])
    found = np.flatnonzero(signs[1:] != signs[:-1])
    if len(x) and not len(found):
        return [_narrowed(gap, x, mesh.domain)]
    found = found[np.argsort(np.abs(x[found]))[:_MOST_CROSSINGS]]
    return [_narrowed(gap, x[at : at + 2], mesh.domain) for at in found]


def _narrowed(gap: Curve, x: HostArray, domain: Domain) -> float:
    """Where a function passes its mean among the points `x` or between them, or else comes nearest to it."""
    for _ in range(_ZOOMS):
        values = gap(np.round(x) if domain.discrete else x)
        passes = np.flatnonzero(np.sign(values[1:]) * np.sign(values[:-1]) < 0)
        at = int(np.nan_to_num(np.abs(values), nan=np.inf).argmin())
        ends = x[passes[0] + np.arange(2)] if len(passes) else x[np.clip([at - 1, at + 1], 0, len(x) - 1)]
        x = np.linspace(ends[0], ends[1], 257)
    return float(np.median(x))


def _solved(mesh: Mesh, log_reference: Curve, gaps: list[Curve], places: list[float], start: HostArray) -> HostArray:
    x, log_weights, table = mesh.quadrature([log_reference, *gaps])
    base, values = log_weights + table[:, 0], table[:, 1:]
    inside = (base > -np.inf) & (mesh.domain.discrete | ((mesh.domain.low < x) & (x < mesh.domain.high)))
    for k, column in enumerate(values[inside].T, 1):
        if np.isnan(column[np.abs(x[inside] - np.clip(0, x.min(), x.max())) < 100]).mean() > 0.25:
            raise ModelError(f"The function of moment {k} is undefined on part of the support. Narrow the support.")
        if not ((column < 0).any() and (column > 0).any()) and column.any():
            raise ModelError(
                f"No prior has moment {k}: its mean must lie strictly between the least and the greatest value that "
                "its function takes on the support."
            )
    kept = (base > -np.inf) & (np.abs(values) < 1e150).all(1)
    x, base, values = x[kept], base[kept], values[kept]
    found = _multipliers_for(x, base, values, places, start)
    is_bounded = np.isfinite(mesh.domain.high - mesh.domain.low)
    if found is not None and not is_bounded:
        logs = base + values @ found
        sizes = np.exp(logs - logsumexp(logs))[:, None] * np.column_stack([np.abs(values), np.ones_like(x)])
        if (sizes[np.abs(x) > np.abs(x).max() / 2].sum(0) > 1e-8 * sizes.sum(0)).any():
            found = None
    if found is None:
        escape = (
            ", or mass can escape to infinity so that entropy has no maximum (as with a mean alone on the real line). "
            "Check the means, add a moment such as a variance, bound the support, or give a proper reference."
        )
        raise ModelError(
            "No prior of greatest entropy exists: these moments contradict each other"
            + (". Check the means." if is_bounded else escape)
        )
    return found
