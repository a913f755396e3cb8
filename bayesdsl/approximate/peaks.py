"""The normal approximation at a summit, carried from free coordinates to the user's."""

import functools
from dataclasses import dataclass

import numpy as np

from bayesdsl.approximate.climbing import Summit
from bayesdsl.approximate.diagnosis import in_words
from bayesdsl.approximate.newton import NO_CURVATURE, principal_axes
from bayesdsl.approximate.target import Target
from bayesdsl.errors import ModelError
from bayesdsl.graph.evaluate import evaluate_on_host
from bayesdsl.numerics.arrays import HostArray, element_name

LARGEST_MATRIX = 3000


@dataclass(frozen=True, eq=False)
class Quadratic:
    """The gradient is zero at a mode, so the curvature changes coordinates by the Jacobian alone."""

    height: float
    root: HostArray
    """(elements, dimensions): the covariance is `root @ root.T`. A simplex has one dimension less than elements."""
    log_determinant: float
    """Of the curvature, in the coordinates that the density is written for."""
    free_root: HostArray
    """The same as `root`, for the free coordinates."""

    @property
    def log_mass(self) -> float:
        return float(self.height + (self.root.shape[1] * np.log(2 * np.pi) - self.log_determinant) / 2)

    @functools.cached_property
    def whitening(self) -> HostArray:
        """A left inverse of `root`, found with each element in its own units."""
        spread = np.linalg.norm(self.root, axis=1)
        spread = np.where(spread > 0, spread, 1)
        return np.asarray(np.linalg.pinv(self.root / spread[:, None]) / spread)


def element_names(target: Target) -> tuple[str, ...]:
    return tuple(element_name(name, at) for name, site in target.continuous.items() for at in np.ndindex(site.shape))


def refuse_if_too_wide(target: Target, what: str) -> None:
    if (size := sum(site.size for site in target.continuous.values())) > LARGEST_MATRIX:
        raise ModelError(
            f"{what} needs a dense matrix, for at most {LARGEST_MATRIX:,} numbers, and the model has {size:,}. Use "
            "bd.fit, or bd.map_estimate for the mode alone."
        )


def quadratic(target: Target, summit: Summit, what: str) -> Quadratic:
    refuse_if_too_wide(target, what)
    for names, fault in (
        (target.discrete, "is discrete"),
        (summit.boundary, "has its mode on a boundary"),
        (() if summit.is_smooth else summit.contact.corners or target.continuous, "has its mode at a corner"),
        (summit.ridge, "is not identified: there is no curvature along a ridge"),
    ):
        if names:
            raise ModelError(f"{what} needs a smooth, round peak, and {in_words(names)} {fault}. Use bd.fit.")
    curvature = summit.surface.curvature(summit.place.free)
    values, axes = principal_axes(np.nan_to_num(curvature))
    weakest = axes[:, 0] / np.sqrt(values[0])
    falls = [summit.height - summit.surface.slope(summit.place.free + way * weakest)[0] for way in (0.01, -0.01)]
    if not (values[0] > NO_CURVATURE and min(falls) < 0.05):  # a thousand times what the curvature implies
        name = target.owners[np.abs(axes[:, 0] * np.sqrt(np.abs(np.diag(curvature)))).argmax()]
        raise ModelError(
            f"{what} needs a round peak, and there is no curvature along '{name}' at the mode. Use bd.fit."
        )
    log_jacobian = sum(each.sum() for each in target.at(list(target.log_jacobians.values()), summit.place))
    log_determinant = np.log(values).sum() + np.log(np.diag(curvature)).sum() - 2 * log_jacobian
    root = axes / np.sqrt(values)
    return Quadratic(summit.height, target.jacobian(summit.place) @ root, float(log_determinant), root)


def reported(target: Target, summit: Summit) -> dict[str, HostArray]:
    """The sites and the deterministic quantities that they settle, in the order declared."""
    values = summit.contact.values
    derived = {name: node for name, node in target.statements.deterministics.items() if node.reads <= set(values)}
    values = values | dict(zip(derived, evaluate_on_host(list(derived.values()), values), strict=True))
    return {name: np.array(values[name])[()] for name in target.statements.dims if name in values}
