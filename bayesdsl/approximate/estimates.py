"""`map_estimate` and `mle`."""

import functools
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesdsl.approximate.diagnosis import in_words
from bayesdsl.approximate.peaks import element_names, quadratic, reported
from bayesdsl.approximate.search import Survey, search
from bayesdsl.approximate.target import Target
from bayesdsl.compiler.program import Program
from bayesdsl.errors import FitWarning
from bayesdsl.language.model import Model, as_model
from bayesdsl.language.statements import steps_of
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.numerics.remade import Remade


@dataclass(frozen=True, eq=False, repr=False)
class Mode:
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
class MapEstimate(Mode):
    log_density: float

    def __repr__(self) -> str:
        return self._in_words(f"Posterior mode, with log density {self.log_density:.6g}")


@dataclass(frozen=True, eq=False, repr=False)
class MaximumLikelihood(Mode):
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


def _information(target: Target, found: Survey) -> HostArray:
    with float64():
        peak = quadratic(target, found.best, "The observed information")
        whitening = peak.whitening if len(peak.root) == peak.root.shape[1] else np.linalg.pinv(peak.root)
        return np.asarray(whitening.T @ whitening)


def _fields(target: Target, found: Survey, problems: list[str]) -> dict[str, Any]:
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
