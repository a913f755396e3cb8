"""`laplace`: the normal approximation at the posterior mode, and its ellipsoids."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from scipy import special, stats

from bayesdsl.approximate.estimates import described, warned
from bayesdsl.approximate.peaks import Quadratic, element_names, quadratic, refuse_if_too_wide, reported
from bayesdsl.approximate.search import survey
from bayesdsl.approximate.target import Target
from bayesdsl.errors import ModelError
from bayesdsl.language.model import Model, as_model
from bayesdsl.numerics.arrays import HostArray, float64

_WHAT = "The Laplace approximation"
_RIVAL = 5.0
"""A second mode within this of the first, in log density, may hold real mass."""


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
    """The normal distribution with the posterior's mode and curvature, in the coordinates that the user wrote."""
    with float64():
        target = Target(as_model(m), priors=True)
        refuse_if_too_wide(target, _WHAT)
        found = survey(target)
        peak = quadratic(target, found.best, _WHAT)
        problems = list(found.problems) + [
            f"There is another mode, with log density {other.height:.6g} against {peak.height:.6g}, and the "
            "approximation leaves it out. Use bd.fit."
            for other in found.others[:1]
            if other.height > peak.height - _RIVAL
        ]
        return Laplace(
            mode=reported(target, found.best),
            covariance=peak.root @ peak.root.T,
            names=element_names(target),
            log_density=peak.height,
            log_evidence=peak.log_mass if all(site.is_proper for site in target.sites.values()) else None,
            problems=warned(problems),
            _centre=np.concatenate(list(found.best.contact.values.values()), axis=None),
            _peak=peak,
        )
