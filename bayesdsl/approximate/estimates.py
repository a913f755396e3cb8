"""`map_estimate` and `mle`, and the normal approximation at a mode, which gives the observed information."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesdsl.approximate.local_search import LocalMaximum, falls
from bayesdsl.approximate.mode import Multistart, search
from bayesdsl.approximate.target import ModeTarget
from bayesdsl.errors import ModelError, Problem, quoted, warn
from bayesdsl.graph.evaluate import evaluate_on_host
from bayesdsl.language.model import Model, as_model
from bayesdsl.language.statements import steps_of
from bayesdsl.numerics.arrays import HostArray, element_name, float64
from bayesdsl.numerics.optimize import SINGULAR, principal_axes
from bayesdsl.numerics.runtime import Remade
from bayesdsl.program.program import Program

_LARGEST_MATRIX = 3000


def map_estimate(m: Model, *, init: Mapping[str, Any] | None = None) -> "MapEstimate":
    """The mode of the posterior density, in the coordinates that the model is written in.

    Predictions, missing data and the labels of a mixture are integrated out. A density that is unbounded, or highest
    at infinity, is refused.

    Args:
        m: A model with its data bound.
        init: A start for some sites, which is tried along with those of the search.

    Returns:
        A `MapEstimate`, with `values`, `log_density`, `boundary`, `other_modes` and `problems`.

    Example:
        >>> @bd.model
        ... def coin(heads, tosses):
        ...     bd.observe("heads", dist.Binomial(tosses, bd.sample("p", dist.Beta(2, 2))), heads)
        >>> print(bd.map_estimate(coin(8, 10)).values["p"].round(6))
        0.75
    """
    with float64():
        found = search(as_model(m), priors=True, init=init)
        return MapEstimate(**_fields(found), log_density=found.best.log_density)


def mle(m: Model, *, init: Mapping[str, Any] | None = None) -> "MaximumLikelihood":
    """The mode of the likelihood: observations and factors count, and of the priors only their supports.

    Missing data and the labels of a mixture are integrated out. Other latent sites are maximised, so a hierarchy is not
    pooled.

    Args:
        m: A model with its data bound.
        init: A start for some sites, which is tried along with those of the search.

    Returns:
        A `MaximumLikelihood`, with `values`, `log_likelihood`, the observed `information` with rows `names`,
        `boundary`, `other_modes` and `problems`.

    Example:
        >>> @bd.model
        ... def coin(heads, tosses):
        ...     bd.observe("heads", dist.Binomial(tosses, bd.sample("p", dist.Beta(2, 2))), heads)
        >>> found = bd.mle(coin(8, 10))
        >>> print(found.values["p"].round(6), found.information.round(3))
        0.8 [[62.5]]
    """
    with float64():
        found = search(as_model(m), priors=False, init=init)
        if unread := hyperparameters(found.target.program, found.target.sites):
            message = (
                f"{quoted(unread)} appear only in priors, and maximum likelihood ignores priors. So they have no "
                "estimate, and the random effects are not pooled. Use bd.fit for a hierarchical model."
            )
            found.problems.append(Problem("not_pooled", message, unread))
        return MaximumLikelihood(
            **_fields(found),
            log_likelihood=found.best.log_density,
            names=element_names(found.target),
            _information=Remade(functools.partial(_information, found), functools.partial(_searched_again, m, init)),
        )


@dataclass(frozen=True, eq=False, repr=False)
class _PointEstimate:
    values: Mapping[str, HostArray]
    boundary: tuple[str, ...]
    other_modes: tuple[tuple[float, Mapping[str, HostArray]], ...]
    problems: list[Problem]

    def _described(self, title: str) -> str:
        others = self.other_modes
        notes = [f"Other modes found: {len(others)}, the highest at {others[0][0]:.6g}."] if others else []
        return described(title, self.values, self.problems, notes)


@dataclass(frozen=True, eq=False, repr=False)
class MapEstimate(_PointEstimate):
    """What `bd.map_estimate` returns.

    Attributes:
        values: The sites and deterministic quantities at the mode.
        boundary: The sites that lie on a boundary.
        other_modes: The log density and the values of each other mode that the search met, highest first.
        problems: The reasons to doubt it.
        log_density: The log of the prior times the likelihood at the mode.
    """

    log_density: float

    def __repr__(self) -> str:
        return self._described(f"Posterior mode, with log density {self.log_density:.6g}")


@dataclass(frozen=True, eq=False, repr=False)
class MaximumLikelihood(_PointEstimate):
    """What `bd.mle` returns.

    Attributes:
        values: The sites and deterministic quantities at the maximum.
        boundary: The sites that lie on a boundary.
        other_modes: The log likelihood and the values of each other maximum that the search met, highest first.
        problems: The reasons to doubt it.
        log_likelihood: Its value at the maximum.
        names: The element of each row of `information`.
    """

    log_likelihood: float
    names: tuple[str, ...]
    _information: Callable[[], HostArray]

    @functools.cached_property
    def information(self) -> HostArray:
        """Minus the Hessian of the log likelihood. It is computed when first read, and refused where there is none."""
        return self._information()

    def __repr__(self) -> str:
        return self._described(f"Maximum likelihood estimate, with log likelihood {self.log_likelihood:.6g}")


@dataclass(frozen=True, eq=False)
class NormalApproximation:
    """In the user's coordinates. The gradient is zero at a mode, so the Jacobian alone carries the Hessian over."""

    log_density: float
    root: HostArray
    """(elements, dimensions): the covariance is `root @ root.T`. A simplex has one dimension less than elements."""
    log_determinant: float
    """Of the negative Hessian, in the coordinates that the density is written for."""
    unconstrained_root: HostArray

    @classmethod
    def at(cls, target: ModeTarget, mode: LocalMaximum, what: str) -> "NormalApproximation":
        """`what` names the request, should it be refused."""
        refuse_if_too_wide(target, what)
        for names, fault in (
            (target.discrete, "is discrete"),
            (mode.boundary, "has its mode on a boundary"),
            (() if mode.is_smooth else mode.active.kinks or target.continuous, "has its mode at a corner"),
            (mode.ridge, "is not identified: there is no curvature along a ridge"),
        ):
            if names:
                raise ModelError(f"{what} needs a smooth, isolated mode, and {quoted(names)} {fault}. Use bd.fit.")
        precision = mode.objective.negative_hessian(point := mode.position.unconstrained)
        values, axes = principal_axes(np.nan_to_num(precision))
        root = axes / np.sqrt(values)
        # At a quartic mode the Hessian is nearly zero, and the density falls over a thousand times as fast as it says.
        if not (values[0] > SINGULAR and falls(mode.objective, point, mode.log_density, root[:, 0] / 100).min() < 0.05):
            name = target.site_of[np.abs(axes[:, 0] * np.sqrt(np.abs(np.diag(precision)))).argmax()]
            raise ModelError(
                f"{what} needs an invertible Hessian, and there is no curvature along '{name}' at the mode. Use bd.fit."
            )
        log_jacobian = sum(each.sum() for each in target.log_jacobians_at(mode.position).values())
        log_determinant = np.log(values).sum() + np.log(np.diag(precision)).sum() - 2 * log_jacobian
        return cls(mode.log_density, target.jacobian(mode.position) @ root, float(log_determinant), root)

    @property
    def log_mass(self) -> float:
        return float(self.log_density + (self.root.shape[1] * np.log(2 * np.pi) - self.log_determinant) / 2)

    @functools.cached_property
    def whitening(self) -> HostArray:
        """A left inverse of `root`, found with each element in its own units."""
        spread = np.linalg.norm(self.root, axis=1)
        spread = np.where(spread > 0, spread, 1)
        return np.asarray(np.linalg.pinv(self.root / spread[:, None]) / spread)


def element_names(target: ModeTarget) -> tuple[str, ...]:
    """By position. What is left of a site that is fixed in part keeps the names that its elements had in the whole."""
    names = []
    for name, site in target.continuous.items():
        kept = target.statements.coords.get(f"{name}_dim_0")
        names += [element_name(name, at if kept is None else (kept[at[0]], *at[1:])) for at in np.ndindex(site.shape)]
    return tuple(names)


def refuse_if_too_wide(target: ModeTarget, what: str) -> None:
    if (size := sum(site.size for site in target.continuous.values())) > _LARGEST_MATRIX:
        raise ModelError(
            f"{what} needs a dense matrix, which is limited to at most {_LARGEST_MATRIX:,} parameters, and the model "
            f"has {size:,}. Use bd.fit, or bd.map_estimate for the mode alone."
        )


def reported(target: ModeTarget, mode: LocalMaximum) -> dict[str, HostArray]:
    """The sites and the deterministic quantities that they determine, in the order declared."""
    values = mode.active.values
    derived = {name: node for name, node in target.statements.deterministics.items() if node.reads <= set(values)}
    values = values | dict(zip(derived, evaluate_on_host(list(derived.values()), values), strict=True))
    return {name: np.array(values[name])[()] for name in target.statements.dims if name in values}


def described(title: str, values: Mapping[str, HostArray], problems: list[Problem], notes: Iterable[str]) -> str:
    lines = [
        f"  {name} = {np.array2string(np.asarray(value), precision=6, threshold=12, prefix=f'  {name} = ')}"
        for name, value in values.items()
    ]
    return "\n".join([title, *lines, *notes, *(f"Problem: {problem}" for problem in problems)])


def hyperparameters(program: Program, parameters: Collection[str]) -> list[str]:
    """The other sites that the priors of the likelihood's parameters read."""
    priors = [program.factors.get(each) for name in parameters for each in (name, steps_of(name))]
    parents = {name for prior in priors if prior is not None for name in prior.terms.reads}
    return [name for name in program.sites if name in parents and name not in parameters]


def _fields(found: Multistart) -> dict[str, Any]:
    """Those that both estimates have. It also warns of the problems."""
    warn(found.problems)
    return {
        "values": reported(found.target, found.best),
        "boundary": found.best.boundary,
        "other_modes": tuple((other.log_density, reported(found.target, other)) for other in found.others),
        "problems": found.problems,
    }


@float64()
def _information(found: Multistart) -> HostArray:
    normal = NormalApproximation.at(found.target, found.best, "The observed information")
    whitening = normal.whitening if len(normal.root) == normal.root.shape[1] else np.linalg.pinv(normal.root)
    return np.asarray(whitening.T @ whitening)


@float64()
def _searched_again(m: Model, init: Mapping[str, Any] | None) -> Callable[[], HostArray]:
    """Compiled programs cannot be pickled, so a copy of the estimate finds its information afresh."""
    return functools.partial(_information, search(m, priors=False, init=init))
