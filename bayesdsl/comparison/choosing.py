"""`compare`: several models of the same data, side by side."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import softmax

from bayesdsl.comparison.criteria import deviance_criterion, maximised
from bayesdsl.comparison.evidence import CHAINS, SHARED_ESS, evidence_sharing
from bayesdsl.comparison.loo import Loo, leave_one_out, paired_error
from bayesdsl.comparison.normalisers import shared_improper
from bayesdsl.comparison.units import Units, units_of_model
from bayesdsl.comparison.validity import refuse_different_data
from bayesdsl.errors import FitWarning, ModelError, Problem, quoted, warn
from bayesdsl.language.model import Model, as_model
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.results.draws import SAMPLE_DIMS
from bayesdsl.results.fit import Draws, Fit
from bayesdsl.sampling.fit import fit
from bayesdsl.sampling.identity import require_same_model
from bayesdsl.sampling.options import chosen_seed

_COLUMNS = {
    "evidence": ["log_evidence", "mcse", "probability", "probability_mcse"],
    "bic": ["bic"],
    "aic": ["aic"],
    "dic": ["dic"],
    "loo": ["elpd_loo", "elpd_se", "elpd_diff", "diff_se"],
}


def compare(
    models: Mapping[Any, Model],
    *,
    prior: Mapping[Any, float] | None = None,
    fits: Mapping[Any, Fit] | None = None,
    by: Any = None,
    criteria: str | Iterable[str] | None = None,
    seed: int | None = None,
) -> pd.DataFrame:
    """A table that compares models by their evidence and posterior probability, BIC, AIC, DIC and LOO.

    Args:
        models: `{label: model}`. All must observe the same data.
        prior: `{label: prior probability}`, in any units. Left out, the models are equally likely.
        fits: `{label: fit}` for some or all of the models. The others are fitted here.
        by: What LOO leaves out at a time, as for `bd.loo`. By default it is one row.
        criteria: Which of `"evidence"`, `"bic"`, `"aic"`, `"dic"` and `"loo"` to compute; all if left out.
        seed: Fixes the result. Left out, one is drawn, and kept in the frame's `.attrs["seed"]`.

    Returns:
        A pandas frame with a row for each model. The evidence gives the columns `log_evidence`, `mcse`, `probability`
        and `probability_mcse`. LOO gives `elpd_loo`, `elpd_se`, `elpd_diff` (the elpd less that of the best model) and
        its paired standard error `diff_se`. A figure that is undefined for a model is NaN, and `note` says why.

    Example:
        >>> @bd.model
        ... def coin(tosses):
        ...     p = bd.sample("p", dist.Beta(1, 1))
        ...     bd.observe("tosses", dist.Bernoulli(p), tosses)
        >>> m = coin([1, 1, 0, 1])
        >>> table = bd.compare({"fair": bd.fix(m, p=0.5), "any": m}, criteria="evidence", seed=0)
        >>> table["probability"].round(3).to_dict()
        {'fair': 0.556, 'any': 0.444}
    """
    seed, fits, wanted = chosen_seed(seed), checked_fits(models, fits), _wanted(criteria)
    weights = model_shares("prior", models, prior)
    with float64():  # a mistake in by= is an error, and comes before any fit
        units = {label: units_of_model(m, by) for label, m in models.items() if by is not None}
    rows = [
        _Row(m, [other for other in models.values() if other is not m], fits.get(label), len(models) * seed + k)
        for k, (label, m) in enumerate(models.items())
    ]
    for label, row in zip(models, rows, strict=True):
        row.fill(wanted, units.get(label))
    if "evidence" in wanted:
        _add_probabilities(rows, weights)
    _add_differences(rows)
    table = pd.DataFrame(
        [row.figures | {"note": " ".join(dict.fromkeys(row.notes))} for row in rows],
        pd.Index(list(models), name="model", tupleize_cols=False),
        [*(column for name in wanted for column in _COLUMNS[name]), "note"],
    )
    table.attrs["seed"] = seed
    return table


def checked_fits(models: Any, fits: Mapping[Any, Fit] | None) -> Mapping[Any, Fit]:
    if not isinstance(models, Mapping) or not models:
        raise ModelError(f"Give the models as a dictionary, {{label: model}}; got {models!r}.")
    if any(isinstance(each, Fit | Loo) for each in models.values()):
        raise ModelError(
            "Give the models themselves, as {label: model}, and not their fits or LOO results. To reuse the fits, add "
            "fits={label: fit}."
        )
    if fits and all(label in fits for label in models):  # then no other label is a misspelling
        fits = {label: fits[label] for label in models}
    for label, each in (fits or {}).items():
        if label not in models:
            raise ModelError(f"fits= names {label!r}, which is not among the models {list(models)}.")
        require_same_model(as_model(models[label]), each, f"fits[{label!r}]")
    refuse_different_data({label: as_model(m) for label, m in models.items()})
    return fits or {}


def model_shares(argument: str, models: Mapping[Any, Model], given: Any) -> HostArray:
    if given is None:
        return np.full(len(models), 1 / len(models))
    shares = np.array([given.get(label, np.nan) for label in models], float) if hasattr(given, "get") else np.zeros(0)
    if len(shares) != len(given) or not (shares >= 0).all() or not 0 < shares.sum() < math.inf:
        raise ModelError(f"{argument} must give each of {list(models)} a probability; got {given!r}.")
    return np.asarray(shares / shares.sum())


def _wanted(criteria: Any) -> list[str]:
    """A criterion may also be named by any of its columns."""
    if criteria is None:
        return list(_COLUMNS)
    given = list(criteria) if isinstance(criteria, Iterable) and not isinstance(criteria, str) else [criteria]
    known = {each: name for name, columns in _COLUMNS.items() for each in (name, *columns)}
    found = {known.get(str(each).lower()) for each in given}
    if None in found or not found:
        raise ModelError(f"criteria= takes one or more of {list(_COLUMNS)}; got {criteria!r}.")
    return [name for name in _COLUMNS if name in found]


class _Row:
    """The figures of one model. One fit serves them all."""

    def __init__(self, m: Model, rivals: list[Model], given: Fit | None, seed: int) -> None:
        self._model, self._rivals, self._given, self._seed = m, rivals, given, seed
        self.figures: dict[str, float] = {}
        self.notes: list[str] = []
        self.loo: Loo | None = None

    def fill(self, wanted: list[str], units: Units | None) -> None:
        m, problems, drawn = self._model, list[Problem](), drawn_once(self._model, self._seed)
        if "evidence" in wanted:
            with self._noting():
                found = evidence_sharing(m, "auto", self._given, self._seed, drawn, among=[m, *self._rivals])
                self.figures |= {"log_evidence": found.log, "mcse": found.mcse}
                problems += found.problems
                if cancelled := shared_improper([m, *self._rivals]):
                    self.notes.append(
                        f"Every model has the same improper prior on {quoted(cancelled)}, so only differences of "
                        "log_evidence have a meaning."
                    )
        if names := [name for name in ("aic", "bic") if name in wanted]:
            with self._noting():
                maximum = maximised(m)
                for name in names:
                    self.figures[name] = getattr(maximum, name)
        if "loo" in wanted or "dic" in wanted:
            with self._noting():
                draws = drawn() if self._given is None else self._given
                problems += [each for each in getattr(draws, "problems", ()) if each.kind != "label_switching"]
                if "loo" in wanted:
                    with self._noting():
                        units = units or units_of_model(m, None, self._rivals)
                        self.loo = leave_one_out(m, draws, units, self._seed)
                        self.figures |= {"elpd_loo": self.loo.elpd, "elpd_se": self.loo.se}
                        self.notes += self.loo.notes
                        problems += self.loo.problems
                if "dic" in wanted:
                    self.figures["dic"] = deviance_criterion(m.statements, draws)
        warn(f"{m.name}: {problem}" for problem in dict.fromkeys(problems))
        self.notes += problems

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore", category=FitWarning), float64():
                yield
        except ModelError as error:
            self.notes.append(str(error))


def _add_probabilities(rows: list[_Row], prior: HostArray) -> None:
    logs, errors = (np.array([row.figures.get(name, np.nan) for row in rows]) for name in ("log_evidence", "mcse"))
    if np.isnan(logs).any():
        for row in rows:
            row.notes.append("No probabilities, since not every model has an evidence.")
        return
    with np.errstate(divide="ignore"):
        chances = softmax(logs + np.log(prior))
    errors = chances * np.linalg.norm((np.eye(len(rows)) - chances) * errors, axis=1)
    for row, chance, error in zip(rows, chances, errors, strict=True):
        row.figures |= {"probability": chance, "probability_mcse": error}


def _add_differences(rows: list[_Row]) -> None:
    results = [(row, row.loo) for row in rows if row.loo]
    for row, own in results:
        best = max((each for _, each in results), key=lambda each: each.elpd)
        if (count := int(own.weights.sum())) != (theirs := int(best.weights.sum())):
            row.notes.append(
                f"No elpd_diff, since LOO divides the data into {count:,} units here and {theirs:,} for the model with "
                "the highest elpd. Give all models the same units with by=."
            )
            continue
        row.figures["elpd_diff"] = own.elpd - best.elpd
        if (error := paired_error(own, best)) is None:
            row.notes.append(
                "No diff_se, since the units cannot be paired with those of the best model. Bind the same rows, in the "
                "same order, to both."
            )
        else:
            row.figures["diff_se"] = error


def drawn_once(m: Model, seed: int) -> Callable[[], Any]:
    """When first asked for. A model with no unknowns has one draw, of nothing."""
    if not m.statements.sites:
        return lambda: Draws(xr.Dataset(coords={dim: [0] for dim in SAMPLE_DIMS}), seed)
    return functools.cache(lambda: fit(m, seed=seed, chains=CHAINS, ess=SHARED_ESS, progress=False))
