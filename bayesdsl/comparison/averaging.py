"""`model_average`: draws from several models, weighed as by Hoeting, Madigan, Raftery and Volinsky (1999)."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import softmax

from bayesdsl.comparison.choosing import checked_fits, drawn_once, model_shares
from bayesdsl.comparison.evidence import SHARED_ESS, evidence_sharing
from bayesdsl.errors import ModelError
from bayesdsl.language.model import Model
from bayesdsl.language.row_inputs import recorded_arguments
from bayesdsl.predictive.matching import NO_SITE
from bayesdsl.predictive.mixing import ModelAverage, mixed, shared, with_fixed_sites
from bayesdsl.predictive.subset import with_draws
from bayesdsl.results.diagnostics import effective_size
from bayesdsl.results.draws import SAMPLE_DIMS
from bayesdsl.results.fit import Fit, labelled
from bayesdsl.sampling.options import chosen_seed

_NEGLIGIBLE = 1e-6


def model_average(
    models: Mapping[Any, Model],
    probabilities: Any = None,
    *,
    fits: Mapping[Any, Fit] | None = None,
    seed: int | None = None,
) -> ModelAverage:
    """Bayesian model averaging: draws from each model in proportion to its probability, for estimates and prediction.

    Args:
        models: `{label: model}`. All must observe the same data.
        probabilities: `{label: probability}`, or the result of `bd.compare`. By default they are the posterior
            probabilities of the models, from the evidence and equal prior probabilities.
        fits: `{label: fit}` for any of the models that you have already fitted.
        seed: Fixes the random numbers. By default a new seed is chosen.

    Returns:
        `Draws` in one chain, nearly independent, of each quantity that has the same name, shape and labels in all the
        models. A site that `bd.fix` holds counts at its fixed value. `.probabilities` has the weights of the models.
        `bd.predict` and `bd.expect` take the result in place of a fit, with `{label: model}` in place of the model.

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
    seed, fits = chosen_seed(seed), checked_fits(models, fits)
    seeds = {label: len(models) * seed + k for k, label in enumerate(models)}
    drawn = {label: drawn_once(m, seeds[label]) for label, m in models.items()}
    if probabilities is None:
        logs = [
            evidence_sharing(m, "auto", fits.get(label), seeds[label], drawn[label], among=list(models.values())).log
            for label, m in models.items()
        ]
        probabilities = dict(zip(models, softmax(logs), strict=True))
    if isinstance(probabilities, pd.DataFrame) and "probability" not in probabilities:
        raise ModelError(
            "This table has no 'probability' column, since it was made without the evidence. Call bd.compare with "
            "criteria='evidence', or give weights of your own as {label: weight}."
        )
    given = probabilities["probability"] if isinstance(probabilities, pd.DataFrame) else probabilities
    shares = dict(zip(models, model_shares("probabilities", models, given).tolist(), strict=True))
    whole = {
        label: fits[label] if label in fits else drawn[label]() if m.statements.sites else _fit_of_nothing(m, seed)
        for label, m in models.items()
        if shares[label] > _NEGLIGIBLE
    }
    named = {label: with_fixed_sites(models[label], each) for label, each in whole.items()}
    names = list(shared(list(named.values())))
    total = min(_effective_draws(each, names or list(each)) / shares[label] for label, each in named.items())
    total, rng = int(total if total < math.inf else SHARED_ESS), np.random.default_rng(seed)
    counts = np.diff(np.floor(np.cumsum([0, *map(shares.get, whole)]) * total + rng.uniform())).astype(int)
    parts = {
        label: (models[label], with_draws(each, np.arange(count)[None] * _count(each) // count))
        for (label, each), count in zip(whole.items(), counts, strict=True)
        if count
    }
    order = rng.permutation(counts.sum())
    dataset = mixed(parts, order)
    return ModelAverage(dataset.drop_vars(set(dataset) - set(names)), seed, shares, parts, order)


def _count(fit: Fit) -> int:
    return math.prod(fit.dataset.sizes[dim] for dim in SAMPLE_DIMS)


def _fit_of_nothing(m: Model, seed: int) -> Fit:
    """For a model with no unknowns."""
    data = labelled({name: node.value for name, node in m.statements.observed.items()}, m.statements, ())
    draws = xr.Dataset({NO_SITE: (SAMPLE_DIMS, [[0.0]])}, {**data.coords, **{dim: [0] for dim in SAMPLE_DIMS}})
    return Fit(draws, seed, data, m.fingerprint, (), [], 0, arguments=recorded_arguments(m.body, m.statements))


def _effective_draws(sites: Mapping[Any, xr.DataArray], names: list[str]) -> float:
    sizes = [
        np.minimum(effective_size(sites[name].to_numpy()), sites[name].shape[0] * sites[name].shape[1])
        for name in names
    ]
    return float(min((np.nan_to_num(each, nan=np.inf).min() for each in sizes), default=math.inf))
