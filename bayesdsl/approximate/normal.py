"""`laplace`: the normal approximation at the posterior mode, and its ellipsoids."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

from bayesdsl.approximate.accuracy import Accuracy, accuracy
from bayesdsl.approximate.estimates import described, warned
from bayesdsl.approximate.peaks import Quadratic, element_names, quadratic, refuse_if_too_wide, reported
from bayesdsl.approximate.search import Survey, search
from bayesdsl.approximate.target import Target
from bayesdsl.errors import ModelError
from bayesdsl.language.model import Model, as_model
from bayesdsl.numerics.arrays import HostArray, float64

_WHAT = "The Laplace approximation"
_RIVAL = 3.0
"""A second mode within this of the first, in log mass, holds a twentieth of the posterior."""
_HEAVIEST_TAIL = 0.25
_LEAST_COVERAGE = 0.6
LARGEST_ERROR = 1.0
"""In a log evidence or a log Bayes factor. Less than a factor of e changes no verdict."""


@dataclass(frozen=True, eq=False, repr=False)
class Ellipsoid:
    prob: float
    centre: HostArray
    radius_squared: float
    log_size: float
    _peak: Quadratic

    @property
    def size(self) -> float:
        """The length, area or volume. A simplex is measured without its last element, as its density is."""
        with np.errstate(over="ignore"):
            return float(np.exp(self.log_size))

    def contains(self, points: Any) -> HostArray:
        """For points (n, k), or one point (k,), with the sites flattened in the order declared."""
        points, size = np.asarray(points, float), self.centre.size
        if size == 1 and points.ndim < 2:
            points = points[..., None]
        if points.shape[-1:] != (size,):
            raise ModelError(f"The points must have shape (n, {size}), a column an element; got {points.shape}.")
        offsets, root = points - self.centre, self._peak.root
        white = offsets @ self._peak.whitening.T
        slack = 1e-3 * np.linalg.norm(root, axis=1) + 1e-6 * np.abs(self.centre)
        is_in_plane = (np.abs(white @ root.T - offsets) <= slack).all(-1)
        return np.asarray(is_in_plane & ((white**2).sum(-1) <= self.radius_squared))[()]

    def __repr__(self) -> str:
        return f"{100 * self.prob:g}% ellipsoid in {self._peak.root.shape[1]} dimensions, of size {self.size:.4g}"


@dataclass(frozen=True, eq=False, repr=False)
class Laplace:
    mode: Mapping[str, HostArray]
    covariance: HostArray
    names: tuple[str, ...]
    """Of the rows of `covariance`."""
    log_density: float
    log_evidence: float | None
    """None where a prior is improper."""
    problems: list[str]
    _centre: HostArray
    _peak: Quadratic

    def region(self, prob: float = 0.95) -> Ellipsoid:
        """The smallest set that holds `prob` of the normal approximation."""
        if not (isinstance(prob, Real) and 0 < prob < 1):
            raise ModelError(f"prob must be a number between 0 and 1, such as 0.95; got {prob!r}.")
        half = self._peak.root.shape[1] / 2
        squared = float(stats.chi2.ppf(prob, 2 * half))
        log_size = half * np.log(np.pi * squared) - special.gammaln(half + 1) - self._peak.log_determinant / 2
        return Ellipsoid(float(prob), self._centre, squared, float(log_size), self._peak)

    def __repr__(self) -> str:
        evidence = "" if self.log_evidence is None else f", with log evidence {self.log_evidence:.6g}"
        spread = np.array2string(np.sqrt(np.diag(self.covariance)), precision=4, threshold=12)
        return described(
            f"Laplace approximation{evidence}", self.mode, self.problems, [f"Standard deviations: {spread}"]
        )


def laplace(m: Model) -> Laplace:
    """The normal distribution with the posterior's mode and curvature, in the coordinates that the user wrote.

    It is checked against the posterior, and what it gets wrong is among its `problems`.
    """
    found = checked_laplace(as_model(m)).approximation
    warned(found.problems)
    return found


class Checked(NamedTuple):
    approximation: Laplace
    log_evidence: float | None
    """As the check estimates it, to a few tenths. None where it cannot tell."""


def checked_laplace(m: Model) -> Checked:
    with float64():
        target, found = search(m, priors=True, check=lambda target: refuse_if_too_wide(target, _WHAT))
        peak = quadratic(target, found.best, _WHAT)
        centre, names = np.concatenate(list(found.best.contact.values.values()), axis=None), element_names(target)
        is_proper = all(site.is_proper for site in target.sites.values())
        problems = [*found.problems, *_other_modes(target, found, peak)]
        check = accuracy(target, found.best, peak)
        approximation = Laplace(
            mode=reported(target, found.best),
            covariance=peak.root @ peak.root.T,
            names=names,
            log_density=peak.height,
            log_evidence=peak.log_mass if is_proper else None,
            problems=problems + _inaccuracies(check, target, peak, centre),
            _centre=centre,
            _peak=peak,
        )
        return Checked(approximation, None if check is None or problems else peak.log_mass + check.log_ratio)


def _other_modes(target: Target, found: Survey, peak: Quadratic) -> list[str]:
    """They are weighed by their mass, since a low one may be wide."""
    for other in found.others:
        try:
            shortfall = peak.log_mass - quadratic(target, other, _WHAT).log_mass
        except ModelError:
            shortfall = peak.height - other.height
        if shortfall < _RIVAL:
            return [
                f"There is another mode, with log density {other.height:.6g} against {peak.height:.6g}, and the "
                "approximation leaves its mass out. Use bd.fit."
            ]
    return []


def _inaccuracies(check: Accuracy | None, target: Target, peak: Quadratic, centre: HostArray) -> list[str]:
    if check is None:
        faults = ["draws of the approximation could not be reweighted to it"]
    else:
        faults = []
        is_inside = np.abs(check.draws - centre) <= 2 * np.linalg.norm(peak.root, axis=1) + 1e-9 * np.abs(centre)
        shares = is_inside.mean(axis=0)
        if shares[worst := shares.argmin()] < _LEAST_COVERAGE:
            faults.append(
                f"about {shares[worst]:.0%} of it lies within two standard deviations of the mode of "
                f"{element_names(target)[worst]}, not 95%"
            )
        elif check.tails[worst := check.tails.argmax()] > _HEAVIEST_TAIL:
            faults.append(f"about {check.tails[worst]:.0%} of it lies in the far tails of '{target.owners[worst]}'")
        if abs(check.log_ratio) > LARGEST_ERROR:
            way = "low" if check.log_ratio > 0 else "high"
            faults.append(
                f"the log of its mass, which is the evidence, is too {way} by about {abs(check.log_ratio):.1f}"
            )
    advice = "Use bd.fit, and bd.evidence with method='auto'."
    return [f"The posterior is far from normal: {'; '.join(faults)}. {advice}"] if faults else []
