"""`predict`: the posterior predictive distribution of outcomes for the same or new rows, by composition sampling.

The fit's draws are matched to the sites of the model as it is now bound, and the model is run forward from each draw.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, cast

import numpy as np
import xarray as xr

from bayesdsl.errors import ModelError
from bayesdsl.graph.node import Node
from bayesdsl.language.model import Model, as_model
from bayesdsl.language.row_inputs import square_matrices
from bayesdsl.language.statements import Statements, steps_of
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.numerics.batching import batch_size, batches
from bayesdsl.predictive.matching import Matched, matched_with_tied_rows
from bayesdsl.predictive.mixing import ModelAverage
from bayesdsl.predictive.simulate import Simulator
from bayesdsl.predictive.subset import evenly_spread
from bayesdsl.results.draws import SAMPLE_DIMS
from bayesdsl.results.fit import Draws, Fit, in_groups, labelled
from bayesdsl.results.records import Arrays
from bayesdsl.sampling.options import Budget, chosen_seed
from bayesdsl.sampling.store import Store, bytes_by_name

_COPIES = 4  # of each value, along the way to drawing it


def predict(
    m: Model | Mapping[Any, Model],
    fit: Fit | ModelAverage,
    *,
    draws: int | None = None,
    new_levels: Literal["raise", "sample"] = "raise",
    seed: int | None = None,
) -> Draws:
    """Posterior predictive draws of the outcomes, for the fitted rows or for new ones.

    Args:
        m: The model, bound to the fitted rows or to new ones. Its outcomes may be `None`. For a model average, pass
            `{label: model}`.
        fit: The posterior draws, from `bd.fit`, `bd.load` or `bd.model_average`.
        draws: How many of the fit's draws to use in all, evenly spread. By default all are used.
        new_levels: What to do with a level that the fit has not seen: refuse it, or with `"sample"`, draw its random
            effect from the prior given each draw.
        seed: Fixes the random numbers. By default a new seed is chosen.

    Returns:
        `Draws` in the order of the fit's, of the outcomes and of the sites and deterministics.

    Example:
        >>> @bd.model
        ... def line(x, y=None):
        ...     b = bd.sample("b", dist.Normal(0, 10))
        ...     bd.observe("y", dist.Normal(b * x, 0.1), y)
        >>> fit = bd.fit(line(np.array([1.0, 2, 3]), [2.0, 4, 6]), seed=0, progress=False)
        >>> bd.predict(line(np.array([4.0, 5])), fit, seed=0)["y"].mean(("chain", "draw")).round().values
        array([ 8., 10.])
    """
    seed = chosen_seed(seed)
    if isinstance(fit, ModelAverage):
        return fit.of_each_model(predict, m, draws, new_levels, seed)
    with float64():
        found, fit = prepared("predict", m, fit, draws, new_levels)
        statements = found.statements
        nodes = {name: node for name, node in statements.quantities.items() if not node.reads & found.lacking}
        dataset = for_each_draw(Simulator(found.body, statements, seed, found.known), found, nodes, fit)
    outcomes = [*found.outcomes, *statements.observed]
    dataset = as_asked(found, dataset.assign_coords(_cell_coords(statements, outcomes)), fit)
    dataset = dataset.assign_coords(_weights(as_model(m).statements))
    return Draws(in_groups(dataset, outcomes, "posterior_predictive", "predictions"), seed)


def prepared(verb: str, m: Any, fit: Fit, draws: int | None, new_levels: str) -> tuple[Matched, Fit]:
    """The arguments that `predict` and `expect` share, checked; and the fit with only the draws that are wanted."""
    if not isinstance(fit, Fit):
        raise ModelError(
            f"{verb} needs a fit, from bd.fit or bd.load, or the result of bd.model_average; got a "
            f"{type(fit).__name__}. A saved model average keeps only its draws, so save the fits and average them "
            "again."
        )
    if new_levels not in ("raise", "sample"):
        raise ModelError(f"new_levels= must be 'raise' or 'sample'; got {new_levels!r}.")
    m, fit = as_model(m), evenly_spread(fit, draws)
    found = matched_with_tied_rows(m, fit, may_add_levels=new_levels == "sample")
    for name in found.unfitted:
        if found.statements.factors[name].terms.reads == {name}:
            raise ModelError(
                f"The model has a site '{name}', but the fit has no site '{name}', so the fit was made from another "
                "model. Pass the model that was fitted, bound to the rows that you want."
            )
    return found, fit


def for_each_draw(simulator: Simulator, found: Matched, nodes: Mapping[str, Node], fit: Fit) -> xr.Dataset:
    """Only a batch of the fit's draws, and of the result, is ever at its full width."""
    chains, length = (fit.dataset.sizes[dim] for dim in SAMPLE_DIMS)
    Budget(bytes_by_name(nodes, found.statements, {})).require_of_a_fit(chains, length)
    count, held, store = chains * length, cast(Arrays, found.held), None
    matrices = max((node.size for node in square_matrices(found.statements) if node.reads), default=0)
    size = sum(each.size for each in (found.statements.quantities | dict(nodes)).values()) + matrices
    size = batch_size(_COPIES * size, count)
    for batch, values in zip(batches(count, size), simulator.batches(held, count, nodes, size), strict=True):
        block = {name: values[name].reshape(1, size, *nodes[name].shape)[:, : count - batch.start] for name in nodes}
        if store is None:
            store = Store({name: each[0, 0] for name, each in block.items()}, {}, 1)
            store.resize(count, 0)
        store.write(block, batch.start)
    assert store is not None
    shaped = {
        name: replace(each, held=each.held.reshape(chains, length, *each.held.shape[2:]))
        for name, each in store.draws(count).items()
    }
    return labelled(shaped, found.statements).assign_coords({dim: fit.dataset[dim] for dim in SAMPLE_DIMS})


def bounds_of(outcome: str) -> tuple[str, str]:
    """The names of the coordinates that hold its censoring bounds."""
    return f"{outcome} (censored from)", f"{outcome} (censored to)"


def history_of(outcome: str) -> str:
    """The name of the coordinate that holds a forecast's fitted data, with NaN in the cells that lie ahead."""
    return f"{outcome} (history)"


def existence_of(outcome: str) -> str:
    """The name of the coordinate that says which of its cells exist."""
    return f"{outcome} (exists)"


def as_asked(found: Matched, dataset: xr.Dataset, fit: Fit) -> xr.Dataset:
    """Without any fitted rows that were added, and with the history of a forecast."""
    for name, seen in fit.observed.items() if found.continues and not found.added else ():
        if name in dataset and seen.ndim == dataset[name].ndim - 2:
            room = np.subtract(dataset[name].shape[2:], seen.shape)
            if np.count_nonzero(room) == 1 and room.sum() > 0:
                padded = np.pad(seen.astype(float), [(0, each) for each in room], constant_values=np.nan)
                dataset = dataset.assign_coords({history_of(str(name)): (dataset[name].dims[2:], padded)})
    kept = {dim: slice(count, None) for dim, count in found.added.items() if dim in dataset.dims}
    dataset = dataset.drop_vars(found.across_rows, errors="ignore").isel(kept)
    return dataset.assign_coords({dim: np.arange(dataset.sizes[dim]) for dim in kept})


def _cell_coords(statements: Statements, outcomes: Iterable[str]) -> dict[str, tuple[tuple[str, ...], HostArray]]:
    """What a predictive check must know of the outcomes' cells, as coordinates that stay with the predictions."""
    coords: dict[str, tuple[tuple[str, ...], HostArray]] = {}
    for name in outcomes:
        dims, factor = statements.dims[name], statements.factors[name]
        shape = statements.quantities[name].shape
        if name in statements.limits and statements.limits[name].shape[1:] == shape:  # a scan adds an axis
            coords |= {key: (dims, end) for key, end in zip(bounds_of(name), statements.limits[name], strict=True)}
        # A real number that does not exist is NaN, but a count is 0.
        if factor.is_discrete and factor.mask.is_constant and steps_of(name) not in statements.factors:
            mask = np.broadcast_to(np.transpose(factor.mask.value), shape[::-1]).T
            if not (exists := mask | statements.imputed.get(name, False)).all():
                coords[existence_of(name)] = dims, exists
    return coords


def _weights(statements: Statements) -> dict[str, tuple[tuple[str, ...], HostArray]]:
    """Those of the data that are bound. A prediction is of one row, so a predictive check must be told of them."""
    return {
        f"{name} (weights)": (statements.dims[name][: len(factor.shape)], factor.weight.value)
        for name, factor in statements.factors.items()
        if name in statements.observed and steps_of(name) not in statements.factors
        if factor.weight.is_constant and not factor.weight.equals(1)
    }
