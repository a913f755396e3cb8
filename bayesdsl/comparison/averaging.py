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
from bayesdsl.results.diagnostics import effective_size
from bayesdsl.results.draws import SAMPLE_DIMS
from bayesdsl.results.fit import Draws, Fit
from bayesdsl.sampling.options import chosen_seed

_NEGLIGIBLE = 1e-6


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
    seed, fits = chosen_seed(seed), checked_fits(models, fits)
    seeds = {label: len(models) * seed + k for k, label in enumerate(models)}
    drawn = {label: drawn_once(m, seeds[label]) for label, m in models.items()}
    if probabilities is None:
        logs = [
            evidence_sharing(m, "auto", fits.get(label), seeds[label], drawn[label]).log for label, m in models.items()
        ]
        probabilities = dict(zip(models, softmax(logs), strict=True))
    shares = model_shares(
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
