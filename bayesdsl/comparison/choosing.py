"""`compare`: several models of the same data, side by side."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import softmax

from bayesdsl.comparison.criteria import deviance_criterion, maximised
from bayesdsl.comparison.evidence import CHAINS, SHARED_ESS, evidence_sharing
from bayesdsl.comparison.loo import leave_one_out, split_vectors
from bayesdsl.comparison.validity import refuse_different_data
from bayesdsl.errors import FitWarning, ModelError, Problem, warn
from bayesdsl.language.model import Model, as_model
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.results.draws import SAMPLE_DIMS
from bayesdsl.results.fit import Draws, Fit
from bayesdsl.sampling.fit import fit
from bayesdsl.sampling.identity import require_same_model
from bayesdsl.sampling.options import chosen_seed

_COLUMNS = [
    "log_evidence",
    "mcse",
    "probability",
    "probability_mcse",
    "bic",
    "aic",
    "dic",
    "elpd_loo",
    "elpd_se",
    "note",
]


def compare(
    models: Mapping[Any, Model],
    *,
    prior: Mapping[Any, float] | None = None,
    fits: Mapping[Any, Fit] | None = None,
    seed: int | None = None,
) -> pd.DataFrame:
    """A row for each model: its evidence and posterior probability, with BIC, AIC, DIC and PSIS-LOO beside them.

    Args:
        models: `{label: model}`. All must observe the same data.
        prior: `{label: prior probability}`, in any units. Left out, they are equal.
        fits: `{label: fit}` for some of the models, to use in place of new draws.
        seed: Fixes the result. Left out, one is drawn, and kept in the frame's `.attrs["seed"]`.

    Returns:
        A pandas frame by label, with the columns `log_evidence`, `mcse`, `probability`, `probability_mcse`, `bic`,
        `aic`, `dic`, `elpd_loo`, `elpd_se` and `note`. A figure that is undefined for a model is NaN, with the reason
        in `note`.

    Example:
        >>> @bd.model
        ... def coin(tosses):
        ...     p = bd.sample("p", dist.Beta(1, 1))
        ...     bd.observe("tosses", dist.Bernoulli(p), tosses)
        >>> m = coin([1, 1, 0, 1])
        >>> table = bd.compare({"fair": bd.fix(m, p=0.5), "any": m}, seed=0)
        >>> table["probability"].round(3).to_dict()
        {'fair': 0.556, 'any': 0.444}
    """
    seed, fits = chosen_seed(seed), checked_fits(models, fits)
    weights = model_shares("prior", models, prior)
    rows = [
        _row(m, fits.get(label), len(models) * seed + k, [other for other in models.values() if other is not m])
        for k, (label, m) in enumerate(models.items())
    ]
    table = pd.DataFrame(rows, pd.Index(list(models), name="model", tupleize_cols=False), _COLUMNS)
    if table["log_evidence"].isna().any():
        table["note"] = (table["note"] + " No probabilities, since not every model has an evidence.").str.strip()
    else:
        with np.errstate(divide="ignore"):
            table["probability"] = chances = softmax(table["log_evidence"].to_numpy() + np.log(weights))
        table["probability_mcse"] = chances * np.linalg.norm(
            (np.eye(len(models)) - chances) * table["mcse"].to_numpy(), axis=1
        )
    table.attrs["seed"] = seed
    return table


def checked_fits(models: Any, fits: Mapping[Any, Fit] | None) -> Mapping[Any, Fit]:
    if not isinstance(models, Mapping) or not models:
        raise ModelError(f"Give the models as {{label: model}}; got {models!r}.")
    for label, each in (fits or {}).items():
        if label not in models:
            raise ModelError(f"fits= names {label!r}, and the models are {list(models)}.")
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


def _row(m: Model, given: Fit | None, seed: int, rivals: list[Model]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    notes: list[str] = []

    @contextlib.contextmanager
    def noting() -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore", category=FitWarning), float64():
                yield
        except ModelError as error:
            notes.append(str(error))

    problems: list[Problem] = []
    drawn = drawn_once(m, seed)
    with noting():
        found = evidence_sharing(m, "auto", given, seed, drawn)
        row |= {"log_evidence": found.log, "mcse": found.mcse}
        problems += found.problems
    with noting():
        maximum = maximised(m)
        row["aic"] = maximum.aic
        row["bic"] = maximum.bic
    with noting():
        draws = drawn() if given is None else given
        problems += [each for each in getattr(draws, "problems", ()) if each.kind != "label_switching"]
        with noting():
            left_out = leave_one_out(
                m.declared.statements, draws, split_vectors(m.statements, [each.statements for each in rivals])
            )
            row |= {"elpd_loo": left_out.elpd, "elpd_se": left_out.se}
            notes += left_out.notes
        row["dic"] = deviance_criterion(m.statements, draws)
    warn(f"{m.name}: {problem}" for problem in dict.fromkeys(problems))
    return row | {"note": " ".join(dict.fromkeys([*notes, *problems]))}


def drawn_once(m: Model, seed: int) -> Callable[[], Any]:
    """When first asked for. A model with no unknowns has one draw, of nothing."""
    if not m.statements.sites:
        return lambda: Draws(xr.Dataset(coords={dim: [0] for dim in SAMPLE_DIMS}), seed)
    return functools.cache(lambda: fit(m, seed=seed, chains=CHAINS, ess=SHARED_ESS, progress=False))
