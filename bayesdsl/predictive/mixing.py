"""Draws that come from several models in turn, and the predictions that are made from each with its own model."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import xarray as xr

from bayesdsl.errors import ModelError
from bayesdsl.language.model import Model, as_model
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.predictive.subset import spread_places, with_draws
from bayesdsl.results.draws import SAMPLE_DIMS
from bayesdsl.results.fit import Draws, Fit

_Result = TypeVar("_Result", bound=Draws)


@dataclass(frozen=True, eq=False, repr=False)
class ModelAverage(Draws):
    """Draws from several models. `bd.predict` and `bd.expect` take it in place of a fit.

    Attributes:
        dataset: All the draws, as an `xarray.Dataset`. Its coordinate `model` says which model gave each.
        seed: The seed that gives them again.
        probabilities: The probability of each model, by label.
        parts: For each model that gave draws, that model and a fit with just those draws.
        order: Where each draw stands when those of the parts are laid end to end.
    """

    probabilities: Mapping[Any, float] = field(default_factory=dict)
    parts: Mapping[Any, tuple[Model, Fit]] = field(default_factory=dict)
    order: HostArray = field(default_factory=lambda: np.zeros(0, int))

    def thinned(self, every: int) -> "ModelAverage":
        """One draw in `every`, from the first."""
        return dataclasses.replace(super().thinned(every), order=self.order[::every])

    def of_each_model(
        self, verb: Callable[..., _Result], models: Any, draws: int | None, new_levels: str, seed: int
    ) -> _Result:
        """The result of `predict` or `expect`, with each draw from the model that gave it here."""
        models, start, results = self._rebound(models), 0, {}
        chosen = np.sort(self.order)[spread_places(len(self.order), draws)]
        for k, (label, (_, fit)) in enumerate(self.parts.items()):
            count = fit.dataset.sizes["draw"]
            if (own := chosen[(start <= chosen) & (chosen < start + count)] - start).size:
                results[label] = verb(
                    models[label], with_draws(fit, own[None]), new_levels=new_levels, seed=len(self.parts) * seed + k
                )
            start += count
        numbers = np.flatnonzero(np.isin(self.order, chosen))
        parts = {label: (models[label], each) for label, each in results.items()}
        dataset = mixed(parts, np.searchsorted(chosen, self.order[numbers])).assign_coords(draw=numbers)
        for name in next(iter(self.parts.values()))[1].observed:
            if name not in dataset:
                raise ModelError(
                    f"The models give the outcome '{name}' different shapes or labels, so it cannot be averaged. Bind "
                    "every model to the same rows."
                )
        return dataclasses.replace(next(iter(results.values())), dataset=dataset, seed=seed)

    def _rebound(self, models: Any) -> dict[Any, Model]:
        """One model stands for all, if they differ only by `fix` and `restrict`."""
        if isinstance(models, Mapping):
            if lacking := [label for label in self.parts if label not in models]:
                raise ModelError(
                    f"The average has draws from the model {lacking[0]!r}, which is not among {list(models)}. Pass "
                    "every model, under the label that it had in bd.model_average."
                )
            return {label: as_model(models[label]) for label in self.parts}
        body, fitted = as_model(models).body, {label: m.body for label, (m, _) in self.parts.items()}
        digests = next(iter(fitted.values())).arguments.digests
        if any(each.function is not body.function or each.arguments.digests != digests for each in fitted.values()):
            raise ModelError(
                "The models of this average have different functions or arguments. Pass a dictionary with each of "
                f"them bound to the new rows, under the labels {list(self.probabilities)}."
            )
        return {
            label: Model(dataclasses.replace(body, fixed=each.fixed, edits=each.edits))
            for label, each in fitted.items()
        }


def mixed(parts: Mapping[Any, tuple[Model, Draws]], order: HostArray) -> xr.Dataset:
    """One chain of each quantity that has the same name, shape and labels in all the parts, each of one chain."""
    counts = [draws.dataset.sizes["draw"] for _, draws in parts.values()]
    named = [with_fixed_sites(m, draws) for m, draws in parts.values()]
    arrays = {}
    for name, like in shared(named).items():
        values = [
            np.broadcast_to(each[name][0], (count, *like.shape[2:])) for each, count in zip(named, counts, strict=True)
        ]
        coords = {key: each for key, each in like.coords.items() if set(each.dims).isdisjoint(SAMPLE_DIMS)}
        arrays[name] = xr.DataArray(np.concatenate(values)[order][None], coords, like.dims, attrs=like.attrs)
    labels = np.repeat([str(label) for label in parts], counts)[order]
    origin = (
        {}
        if "model" in arrays or any("model" in each.dims for each in arrays.values())
        else {"model": ("draw", labels)}
    )
    return xr.Dataset(arrays, {"chain": [0], "draw": np.arange(len(order)), **origin})


def with_fixed_sites(m: Model, draws: Draws) -> dict[str, xr.DataArray]:
    fixed = {
        name: xr.DataArray(
            value[None, None], dims=(*SAMPLE_DIMS, *(f"{name}_dim_{axis}" for axis in range(value.ndim)))
        )
        for name, value in m.body.fixed.items()
    }
    return fixed | {name: each for name, each in draws.items() if name in m.declared.statements.dims}


def shared(parts: list[dict[str, xr.DataArray]]) -> dict[str, xr.DataArray]:
    """The quantities that have one shape and the same labels in every model."""
    found: dict[str, xr.DataArray] = {}
    for name in parts[0]:
        arrays = [each[name] for each in parts if name in each]
        labels = {tuple(tuple(each.indexes[dim]) for dim in each.dims[2:]) for each in arrays if each.indexes}
        if len(arrays) == len(parts) and len({each.shape[2:] for each in arrays}) == 1 and len(labels) <= 1:
            found[name] = max(arrays, key=lambda each: len(each.indexes))
    return found
