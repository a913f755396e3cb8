"""`bayes_factor`: how far the data shift the odds between two models."""

import math
import warnings
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from bayesdsl.comparison.bridge import Integral
from bayesdsl.comparison.default_factors import AVERAGES, Pair, ratio
from bayesdsl.comparison.evidence import APPROXIMATIONS, METHODS, Integrator
from bayesdsl.comparison.validity import refuse_different_data, refuse_if_improper, refuse_unknown_normalisers
from bayesdsl.errors import FitWarning, ModelError
from bayesdsl.language.model import Model, as_model
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.sampling.options import chosen_seed

_FOR_IMPROPER_PRIORS = ("fractional", "intrinsic")


@dataclass(frozen=True, repr=False)
class BayesFactor:
    log: float
    mcse: float
    """Of the log."""
    method: str
    seed: int
    problems: tuple[str, ...] = ()
    training_size: int | None = None
    """The rows in a training set; the fewest that make both posteriors proper, unless you chose."""
    training_sets: int | None = None
    fraction: float | None = None

    @property
    def value(self) -> float:
        """Infinite or 0 beyond the range of a float, where `log` is still right."""
        with np.errstate(over="ignore"):
            return float(np.exp(self.log))

    def __repr__(self) -> str:
        decades = self.log / math.log(10)
        value = (
            f"{self.value:.4g}"
            if not 300 <= abs(decades) < math.inf
            else f"{10 ** (decades % 1):.3f}e{math.floor(decades):+d}"
        )
        details = [f"log {self.log:.4f}", *[f"mcse {self.mcse:.2g}"] * bool(self.mcse), self.method]
        details += [f"fraction {self.fraction:.4g}"] if self.fraction is not None else []
        details += [f"training sets of {self.training_size} rows"] if self.training_size is not None else []
        return "\n".join(
            [f"Bayes factor: {value} ({', '.join(details)})", *(f"Problem: {each}" for each in self.problems)]
        )


def bayes_factor(
    m1: Model,
    *,
    against: Model,
    method: str = "auto",
    fraction: float | None = None,
    average: str = "arithmetic",
    training: Any = None,
    seed: int | None = None,
) -> BayesFactor:
    """The evidence for `m1` over that for `against`.

    Args:
        method: One of those of `evidence`; or `"fractional"` or `"intrinsic"`, which allow improper priors.
        fraction: The power of the likelihood that trains a fractional factor. Left out, the least that will do.
        average: Over the training sets of an intrinsic factor: `"arithmetic"`, `"geometric"` or `"median"`.
        training: The rows of one training set, or a list of such sets. Left out, the minimal ones.
    """
    models, seed = {"m1": as_model(m1), "against": as_model(against)}, chosen_seed(seed)
    _check_choices(method, fraction, average, training)
    for m in models.values():
        refuse_unknown_normalisers(m)
        if method not in _FOR_IMPROPER_PRIORS:
            refuse_if_improper(m)
    refuse_different_data(models)
    top, bottom = (Integrator(m, 4 * seed + k) for k, m in enumerate(models.values()))
    details: dict[str, Any] = {}
    with float64():
        pair = Pair(top, bottom, seed)
        if method == "fractional":
            details = (
                {"fraction": fraction}
                if fraction
                else {"fraction": pair.minimal_size / pair.rows, "training_size": pair.minimal_size}
            )
            found = pair.fractional(details["fraction"])
        elif method == "intrinsic":
            sets = None if training is None else _training_sets(training, pair.rows)
            found, count = pair.intrinsic(average, sets)
            details = {"training_size": pair.minimal_size if sets is None else sets.shape[1], "training_sets": count}
        elif method in APPROXIMATIONS:
            rough = top.approximation(method).over(bottom.approximation(method))
            found = Integral(rough.log, 0.0, rough.problems("log Bayes factor"))
        else:
            both = top.evidence(method), bottom.evidence(method)
            found, method = ratio(*both), " over ".join(dict.fromkeys(each.method for each in both))
    if math.isnan(found.log):
        raise ModelError("The data are impossible under both models, so there is no Bayes factor.")
    for problem in found.problems:
        warnings.warn(problem, FitWarning, stacklevel=2)
    return BayesFactor(found.log, found.mcse, method, seed, found.problems, **details)


def _check_choices(method: str, fraction: Any, average: str, training: Any) -> None:
    if method not in METHODS + _FOR_IMPROPER_PRIORS:
        raise ModelError(f"method must be one of {[*METHODS, *_FOR_IMPROPER_PRIORS]}; got {method!r}.")
    if average not in AVERAGES:
        raise ModelError(f"average must be one of {list(AVERAGES)}; got {average!r}.")
    if fraction is not None and (
        method != "fractional" or not isinstance(fraction, Real) or not 0 < float(fraction) < 1
    ):
        raise ModelError(f"fraction= goes with method='fractional', and lies between 0 and 1; got {fraction!r}.")
    if training is not None and method != "intrinsic":
        raise ModelError("training= goes with method='intrinsic'.")


def _training_sets(training: Any, rows: int) -> HostArray:
    try:
        sets = np.atleast_2d(training)
    except ValueError:
        sets = np.zeros((0, 0))
    is_valid = sets.ndim == 2 and sets.size and sets.dtype.kind in "iu" and ((sets >= 0) & (sets < rows)).all()
    if not is_valid or sets.shape[1] >= rows or (np.diff(np.sort(sets), axis=1) == 0).any():
        raise ModelError(
            f"training= lists some of the rows 0 to {rows - 1}, each once; or several such lists of one length. It is "
            f"{training!r}."
        )
    return sets
