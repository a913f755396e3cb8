"""`compare` and `model_average`: several models of the same data, weighed by their evidence.

The averaging is that of Hoeting, Madigan, Raftery and Volinsky (1999).
"""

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
from bayesdsl.results.diagnostics import effective_size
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
_NEGLIGIBLE = 1e-6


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
    seed, fits = chosen_seed(seed), _checked(models, fits)
    weights = _shares("prior", models, prior)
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


def model_average(
    models: Mapping[Any, Model],
    probabilities: Any = None,
    *,
    fits: Mapping[Any, Fit] | None = None,
    seed: int | None = None,
) -> Draws:
    """Nearly independent draws, from each model in proportion to its probability, of all that the models share.

    Args:
        models: `{label: model}`. All must observe the same data.
        probabilities: `{label: probability}`, or the result of `compare`. Left out, they come from the evidence, with
            equal priors.
        fits: `{label: fit}` for some of the models, to use in place of new draws.
        seed: Fixes the result. Left out, one is drawn.

    Returns:
        `Draws` in one chain, of each quantity that has one name, shape and labels in all models. A site that `fix`
        holds counts at its value.

    Example:
        >>> @bd.model
        ... def coin(tosses):
        ...     p = bd.sample("p", dist.Beta(1, 1))
        ...     bd.observe("tosses", dist.Bernoulli(p), tosses)
        >>> m = coin([1, 1, 0, 1])
        >>> draws = bd.model_average({"fair": bd.fix(m, p=0.5), "any": m}, seed=0)
        >>> round(float((draws["p"] == 0.5).mean()), 2)  # the probability of the fair coin
        0.56
    """
    seed, fits = chosen_seed(seed), _checked(models, fits)
    seeds = {label: len(models) * seed + k for k, label in enumerate(models)}
    drawn = {label: _drawn_once(m, seeds[label]) for label, m in models.items()}
    if probabilities is None:
        logs = [
            evidence_sharing(m, "auto", fits.get(label), seeds[label], drawn[label]).log for label, m in models.items()
        ]
        probabilities = dict(zip(models, softmax(logs), strict=True))
    shares = _shares(
        "probabilities",
        models,
        probabilities["probability"] if isinstance(probabilities, pd.DataFrame) else probabilities,
    )
    parts = {
        label: (share, _with_fixed_sites(m, fits[label] if label in fits else drawn[label]()))
        for (label, m), share in zip(models.items(), shares, strict=True)
        if share > _NEGLIGIBLE
    }
    shared = _shared([each for _, each in parts.values()])
    total = min(_effective_draws(each, list(shared)) / share for share, each in parts.values())
    total, rng = int(total if total < math.inf else SHARED_ESS), np.random.default_rng(seed)
    counts = np.diff(
        np.floor(np.r_[0, np.cumsum([share for share, _ in parts.values()])] * total + rng.uniform())
    ).astype(int)
    order, arrays = rng.permutation(counts.sum()), {}
    for name, like in shared.items():
        flat = [each[name].to_numpy().reshape(-1, *like.shape[2:]) for _, each in parts.values()]
        chosen = [each[np.arange(count) * len(each) // max(count, 1)] for each, count in zip(flat, counts, strict=True)]
        coords = {dim: like[dim] for dim in like.dims[2:] if dim in like.coords}
        arrays[name] = xr.DataArray(np.concatenate(chosen)[order][None], coords, like.dims)
    return Draws(xr.Dataset(arrays, {"chain": [0], "draw": np.arange(len(order))}), seed)


def _checked(models: Any, fits: Mapping[Any, Fit] | None) -> Mapping[Any, Fit]:
    if not isinstance(models, Mapping) or not models:
        raise ModelError(f"Give the models as {{label: model}}; got {models!r}.")
    for label, each in (fits or {}).items():
        if label not in models:
            raise ModelError(f"fits= names {label!r}, and the models are {list(models)}.")
        require_same_model(as_model(models[label]), each, f"fits[{label!r}]")
    refuse_different_data({label: as_model(m) for label, m in models.items()})
    return fits or {}


def _shares(argument: str, models: Mapping[Any, Model], given: Any) -> HostArray:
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
    drawn = _drawn_once(m, seed)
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


def _drawn_once(m: Model, seed: int) -> Callable[[], Any]:
    """When first asked for. A model with no unknowns has one draw, of nothing."""
    if not m.statements.sites:
        return lambda: Draws(xr.Dataset(coords={dim: [0] for dim in SAMPLE_DIMS}), seed)
    return functools.cache(lambda: fit(m, seed=seed, chains=CHAINS, ess=SHARED_ESS, progress=False))


def _with_fixed_sites(m: Model, draws: Draws) -> dict[str, xr.DataArray]:
    fixed = {
        name: xr.DataArray(
            value[None, None], dims=(*SAMPLE_DIMS, *(f"{name}_dim_{axis}" for axis in range(value.ndim)))
        )
        for name, value in m.body.fixed.items()
    }
    return fixed | dict(draws)


def _shared(parts: list[dict[str, xr.DataArray]]) -> dict[str, xr.DataArray]:
    """The quantities that have one shape and the same labels in every model."""
    shared: dict[str, xr.DataArray] = {}
    for name in parts[0]:
        arrays = [each[name] for each in parts if name in each]
        labels = {tuple(tuple(each.indexes[dim]) for dim in each.dims[2:]) for each in arrays if each.indexes}
        if len(arrays) == len(parts) and len({each.shape[2:] for each in arrays}) == 1 and len(labels) <= 1:
            shared[name] = max(arrays, key=lambda each: len(each.indexes))
    if not shared:
        raise ModelError(
            "The models share no site. Record what you want averaged with bd.deterministic, under one name in each."
        )
    return shared


def _effective_draws(sites: Mapping[Any, xr.DataArray], names: list[str]) -> float:
    sizes = [
        np.minimum(effective_size(sites[name].to_numpy()), sites[name].shape[0] * sites[name].shape[1])
        for name in names
    ]
    return float(min(np.nan_to_num(each, nan=np.inf).min() for each in sizes))
