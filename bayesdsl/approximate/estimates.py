"""`map_estimate` and `mle`."""

import functools
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesdsl.approximate.mode import LocalMaximum, Multistart, in_words, search
from bayesdsl.approximate.target import ModeTarget
from bayesdsl.errors import FitWarning, ModelError
from bayesdsl.graph.evaluate import evaluate_on_host
from bayesdsl.language.model import Model, as_model
from bayesdsl.language.statements import steps_of
from bayesdsl.numerics.arrays import HostArray, element_name, float64
from bayesdsl.numerics.optimize import NO_CURVATURE, principal_axes
from bayesdsl.numerics.runtime import Remade
from bayesdsl.program.program import Program

# The normal approximation at a summit, carried from unconstrained coordinates to the user's.

LARGEST_MATRIX = 3000


@dataclass(frozen=True, eq=False)
class NormalApproximation:
    """The gradient is zero at a mode, so the curvature changes coordinates by the Jacobian alone."""

    height: float
    root: HostArray
    """(elements, dimensions): the covariance is `root @ root.T`. A simplex has one dimension less than elements."""
    log_determinant: float
    """Of the curvature, in the coordinates that the density is written for."""
    free_root: HostArray
    """The same as `root`, for the unconstrained coordinates."""

    @property
    def log_mass(self) -> float:
        return float(self.height + (self.root.shape[1] * np.log(2 * np.pi) - self.log_determinant) / 2)

    @functools.cached_property
    def whitening(self) -> HostArray:
        """A left inverse of `root`, found with each element in its own units."""
        spread = np.linalg.norm(self.root, axis=1)
        spread = np.where(spread > 0, spread, 1)
        return np.asarray(np.linalg.pinv(self.root / spread[:, None]) / spread)


def element_names(target: ModeTarget) -> tuple[str, ...]:
    return tuple(element_name(name, at) for name, site in target.continuous.items() for at in np.ndindex(site.shape))


def refuse_if_too_wide(target: ModeTarget, what: str) -> None:
    if (size := sum(site.size for site in target.continuous.values())) > LARGEST_MATRIX:
        raise ModelError(
            f"{what} needs a dense matrix, for at most {LARGEST_MATRIX:,} numbers, and the model has {size:,}. Use "
            "bd.fit, or bd.map_estimate for the mode alone."
        )


def quadratic(target: ModeTarget, summit: LocalMaximum, what: str) -> NormalApproximation:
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
    return NormalApproximation(summit.height, target.jacobian(summit.place) @ root, float(log_determinant), root)


def reported(target: ModeTarget, summit: LocalMaximum) -> dict[str, HostArray]:
    """The sites and the deterministic quantities that they settle, in the order declared."""
    values = summit.contact.values
    derived = {name: node for name, node in target.statements.deterministics.items() if node.reads <= set(values)}
    values = values | dict(zip(derived, evaluate_on_host(list(derived.values()), values), strict=True))
    return {name: np.array(values[name])[()] for name in target.statements.dims if name in values}


@dataclass(frozen=True, eq=False, repr=False)
class PointEstimate:
    values: Mapping[str, HostArray]
    """The sites and deterministic quantities."""
    boundary: tuple[str, ...]
    """The sites that lie on a boundary."""
    other_modes: tuple[tuple[float, Mapping[str, HostArray]], ...]
    """The log height and values of each other mode that the search met, highest first."""
    problems: list[str]

    def _in_words(self, title: str) -> str:
        others = [
            f"Other modes found: {len(self.other_modes)}, the highest at {height:.6g}."
            for height, _ in self.other_modes[:1]
        ]
        return described(title, self.values, self.problems, others)


@dataclass(frozen=True, eq=False, repr=False)
class MapEstimate(PointEstimate):
    log_density: float

    def __repr__(self) -> str:
        return self._in_words(f"Posterior mode, with log density {self.log_density:.6g}")


@dataclass(frozen=True, eq=False, repr=False)
class MaximumLikelihood(PointEstimate):
    log_likelihood: float
    names: tuple[str, ...]
    """Of the rows of `information`."""
    _information: Callable[[], HostArray]

    @functools.cached_property
    def information(self) -> HostArray:
        """Minus the Hessian of the log likelihood. It is computed when first read, and refused where there is none."""
        return self._information()

    def __repr__(self) -> str:
        return self._in_words(f"Maximum likelihood estimate, with log likelihood {self.log_likelihood:.6g}")


def map_estimate(m: Model) -> MapEstimate:
    """The mode of the posterior density, in the coordinates that the model is written in."""
    with float64():
        target, found = search(as_model(m), priors=True)
        return MapEstimate(**_fields(target, found, []), log_density=found.best.height)


def mle(m: Model) -> MaximumLikelihood:
    """The mode of the likelihood: observations and factors count, and of the priors only their supports.

    Missing data are integrated out.
    """
    with float64():
        target, found = search(as_model(m), priors=False)
        unread = hyperparameters(target.program, target.sites)
        problems = [
            f"{in_words(unread)} enter only through priors, which are dropped, so they have no estimate and nothing "
            "is pooled. Use bd.fit for a hierarchy."
        ] * bool(unread)
        return MaximumLikelihood(
            **_fields(target, found, problems),
            log_likelihood=found.best.height,
            names=element_names(target),
            _information=Remade(functools.partial(_information, target, found), functools.partial(_searched_again, m)),
        )


def hyperparameters(program: Program, parameters: Collection[str]) -> list[str]:
    """The other sites that the priors of the likelihood's parameters read."""
    priors = [program.factors.get(each) for name in parameters for each in (name, steps_of(name))]
    parents = {name for prior in priors if prior is not None for name in prior.terms.reads}
    return [name for name in program.sites if name in parents and name not in parameters]


def _searched_again(m: Model) -> Callable[[], HostArray]:
    with float64():
        return functools.partial(_information, *search(m, priors=False))


def _information(target: ModeTarget, found: Multistart) -> HostArray:
    with float64():
        peak = quadratic(target, found.best, "The observed information")
        whitening = peak.whitening if len(peak.root) == peak.root.shape[1] else np.linalg.pinv(peak.root)
        return np.asarray(whitening.T @ whitening)


def _fields(target: ModeTarget, found: Multistart, problems: list[str]) -> dict[str, Any]:
    return {
        "values": reported(target, found.best),
        "boundary": found.best.boundary,
        "other_modes": tuple((other.height, reported(target, other)) for other in found.others),
        "problems": warned([*found.problems, *problems], stacklevel=4),
    }


def warned(problems: list[str], stacklevel: int = 3) -> list[str]:
    for problem in problems:
        warnings.warn(problem, FitWarning, stacklevel=stacklevel)
    return problems


def described(title: str, values: Mapping[str, HostArray], problems: list[str], notes: Iterable[str] = ()) -> str:
    lines = [
        f"  {name} = {np.array2string(np.asarray(value), precision=6, threshold=12, prefix=f'  {name} = ')}"
        for name, value in values.items()
    ]
    return "\n".join([title, *lines, *notes, *(f"Problem: {problem}" for problem in problems)])
