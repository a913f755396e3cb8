"""`predict`: the posterior predictive distribution of outcomes for the same or new rows, by composition sampling.

The fit's draws are matched to the sites of the model as it is now bound, and the model is run forward from each draw.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, cast

import numpy as np
import pandas as pd
import xarray as xr

from bayesdsl.dist.completing import JOINT
from bayesdsl.errors import ModelError
from bayesdsl.graph.node import Node
from bayesdsl.language.model import Model, as_model
from bayesdsl.language.row_inputs import square_matrices
from bayesdsl.language.running import Body
from bayesdsl.language.statements import Statements, missing_cells_of, steps_of
from bayesdsl.language.text import cleaned
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.numerics.batching import batch_size, batches
from bayesdsl.predictive.mixing import ModelAverage
from bayesdsl.predictive.probes import Findings, Prober
from bayesdsl.predictive.rebinding import Changes, parents, time_axis, with_fitted_levels, with_outcomes_freed
from bayesdsl.predictive.simulate import Simulator
from bayesdsl.predictive.subset import evenly_spread
from bayesdsl.predictive.tied_rows import FittedRows, continued_from, mixing_matrices, untied, with_fitted_rows_first
from bayesdsl.results.compact import Compact, Rows, as_compact
from bayesdsl.results.draws import SAMPLE_DIMS
from bayesdsl.results.fit import Draws, Fit, in_groups, labelled
from bayesdsl.results.posteriors import Posterior
from bayesdsl.results.records import Arrays
from bayesdsl.sampling.options import Budget, chosen_seed
from bayesdsl.sampling.store import Store, bytes_by_name

NO_SITE = "(no site)"
"""Stands in the draws of a model that has no unknowns."""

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
    dataset = found.as_asked(dataset.assign_coords(_cell_coords(statements, outcomes)), fit)
    return Draws(in_groups(dataset, outcomes, "posterior_predictive", "predictions"), seed)


def prepared(verb: str, m: Any, fit: Fit, draws: int | None, new_levels: str) -> tuple["Matched", Fit]:
    """The arguments that `predict` and `expect` share, checked; and the fit with only the draws that are wanted."""
    if not isinstance(fit, Fit):
        raise ModelError(
            f"{verb} needs a fit, from bd.fit or bd.load, or the result of bd.model_average; got a "
            f"{type(fit).__name__}. A saved model average keeps only its draws, so save the fits and average them "
            "again."
        )
    if new_levels not in ("raise", "sample"):
        raise ModelError(f"new_levels= is 'raise' or 'sample'; got {new_levels!r}.")
    m, fit = as_model(m), evenly_spread(fit, draws)
    posterior = Posterior(fit)
    m, added = with_fitted_rows_first(m.declared, fit, _changes(m, fit, _fitted_levels(posterior)))
    found = matched(m, fit, posterior, may_add_levels=new_levels == "sample")
    found.added = added
    for name in found.unfitted:
        if found.statements.factors[name].terms.reads == {name}:
            raise ModelError(f"The fit has no site '{name}', so this is not the model that it was made from.")
    return found, fit


def for_each_draw(simulator: Simulator, found: "Matched", nodes: Mapping[str, Node], fit: Fit) -> xr.Dataset:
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


@dataclass
class Matched:
    """Which draws of a fit stand for which elements of a model's sites. The other elements must be drawn afresh."""

    body: Body
    statements: Statements
    """With the outcomes as sites."""
    outcomes: list[str]
    held: dict[str, Rows] = field(default_factory=dict)
    """By draw."""
    known: dict[str, HostArray] = field(default_factory=dict)
    """For a site that is held only in part: which elements are."""
    by_row: list[str] = field(default_factory=list)
    """Sites with an element for each new row."""
    unfitted: list[str] = field(default_factory=list)
    """Sites that the fit never had."""
    lacking: set[str] = field(default_factory=set)
    """Sites that the fit did not store, and that no outcome needs."""
    added: dict[str, int] = field(default_factory=dict)
    """By axis, how many fitted rows were put before those that the user asked for."""
    continues: bool = False
    """Whether the rows are the fitted ones followed by others, as in a forecast."""

    def as_asked(self, dataset: xr.Dataset, fit: Fit) -> xr.Dataset:
        """Without any fitted rows that were added, and with the history of a forecast."""
        for name, seen in fit.observed.items() if self.continues and not self.added else ():
            if name in dataset and seen.ndim == dataset[name].ndim - 2:
                room = np.subtract(dataset[name].shape[2:], seen.shape)
                if np.count_nonzero(room) == 1 and room.sum() > 0:
                    padded = np.pad(seen.astype(float), [(0, each) for each in room], constant_values=np.nan)
                    dataset = dataset.assign_coords({history_of(str(name)): (dataset[name].dims[2:], padded)})
        kept = {dim: slice(count, None) for dim, count in self.added.items() if dim in dataset.dims}
        dataset = dataset.isel(kept)
        return dataset.assign_coords({dim: np.arange(dataset.sizes[dim]) for dim in kept})


def matched(m: Model, fit: Any, draws: Posterior, *, may_add_levels: bool) -> Matched:
    levels = _fitted_levels(draws)
    changes = _changes(m, fit, levels)
    moved = {m.statements.parts.get(name, name) for step in getattr(fit, "steps", ()) for name in step.sites}
    m, changed = with_fitted_levels(m, levels, changes, may_add_levels).declared, changes.names
    body, statements = with_outcomes_freed(m)
    fitted = {*draws.names, *moved}
    if not fitted & {NO_SITE, *m.statements.sites}:
        raise ModelError(
            f"The model has the sites {list(m.statements.sites)}, and the fit has none of them: {draws.names}."
        )
    statements = _with_outcomes_marked(statements, fitted)
    found = Matched(body, statements, [name for name, site in statements.sites.items() if site.is_outcome])
    rows = FittedRows.of(m, fit, changes) if isinstance(fit, Fit) else None
    before = None if rows is None else continued_from(body, statements, rows)
    prober = Prober(body, statements, changes, levels)
    findings = prober.findings() if before is None else prober.findings_given(before)
    matcher = _Matcher(statements, levels, findings, may_add_levels)
    hidden = {missing_cells_of(name): name for name in statements.imputed}
    values: Rows | None
    for name, site in statements.sites.items():
        if name in hidden:
            source, as_fitted = hidden[name], before if changed else statements
            if as_fitted is None or name not in as_fitted.sites:
                continue
            if source not in draws.names:
                if source in fitted or source in getattr(fit, "observed", {}):
                    found.lacking.add(name)
                continue
            values = as_compact(draws.rows(source)).at(as_fitted.imputed[source], as_fitted.sites[name].shape)
        elif site.is_outcome:
            if (values := _data_so_far(name, m, matcher, fit, draws)) is None:
                continue
        elif name in draws.names:
            values = draws.rows(name, statements.dims[name])
        elif matcher.is_for_new_rows(name):
            continue
        elif name in fitted:
            found.lacking.add(name)
            continue
        else:
            found.unfitted.append(name)
            continue
        shape = values.shape[1:]
        if (
            sources := list(map(_first, shape, site.shape)) if name in hidden else matcher.sources(name, shape)
        ) is not None:
            _hold(found, name, replace(as_compact(values), dtype=np.dtype(site.variable.dtype)), sources)
    found.by_row = [name for name in statements.sites if matcher.is_for_new_rows(name)]
    found.by_row += [name for name in untied(statements, before) if name in found.known]
    found.continues = rows is not None and rows.come_first and bool(changes.appended or found.known)
    _refuse_if_needed(found, draws.count)
    _refuse_unused_evidence(found, m.statements.observed.keys())
    return found


def _changes(m: Model, fit: Any, levels: Mapping[str, pd.Index]) -> Changes:
    is_fitted = getattr(fit, "fingerprint", None) == m.fingerprint
    return Changes.of(m, getattr(fit, "arguments", {}), levels, is_fitted=is_fitted)


def _first(fitted: int, length: int) -> HostArray:
    return np.where(np.arange(length) < fitted, np.arange(length), -1)


def _fitted_levels(draws: Posterior) -> dict[str, pd.Index]:
    """Older fits kept the spaces around a label."""
    levels = {dim: cleaned(labels) for dim, labels in draws.coords.items()}
    for dim, labels in levels.items():
        if not labels.is_unique:
            raise ModelError(
                f"The fit has several levels for {labels[labels.duplicated()][0]!r} on the axis '{dim}', which differ "
                "only in spaces or Unicode form, and are one label now. Fit the model again."
            )
    return levels


def _with_outcomes_marked(statements: Statements, fitted: set[str]) -> Statements:
    """NumPyro does not mark an outcome that was left without data: it is a childless site that the fit lacks."""
    if any(site.is_outcome for site in statements.sites.values()):
        return statements
    inner = fitted | parents(statements)
    return replace(
        statements, sites={name: replace(site, is_outcome=name not in inner) for name, site in statements.sites.items()}
    )


def _data_so_far(name: str, m: Model, matcher: "_Matcher", fit: Any, draws: Posterior) -> HostArray | None:
    """An outcome that is now longer goes on from its data, if its new elements or other outcomes depend on them.

    A chain that was bound to another series does not.
    """
    seen, statements = getattr(fit, "observed", {}), matcher.statements
    if name not in seen or seen[name].size >= statements.sites[name].size:
        return None
    factor, last = statements.factors[name], seen[name].ndim - 1
    is_continued = any(site == name for site, _ in matcher.findings.continued)
    is_by_level = statements.dims[name][last:] and statements.dims[name][last] in statements.coords
    is_joint = factor.family in JOINT and ((name, last) in matcher.findings.continued or is_by_level)
    is_joint = is_joint and seen[name].shape[last] < statements.sites[name].shape[last]
    is_a_chain = time_axis(statements, name) is not None
    is_read = name in parents(statements) or statements.sites[name].is_scanned
    if not (is_a_chain or is_joint or (is_continued and is_read)):
        return None
    data = seen[name].to_numpy()
    if is_a_chain and name in m.statements.observed:
        start = m.statements.observed[name].value[tuple(map(slice, data.shape))]
        if not np.array_equal(start, data, equal_nan=True):
            return None
    if name not in draws.names and np.isnan(data).any():
        raise ModelError(
            f"A forecast needs the imputed cells of '{name}', which the fit did not store. Add it to keep=."
        )
    return draws[name] if name in draws.names else np.broadcast_to(data, (draws.count, *data.shape))


def _hold(found: Matched, name: str, values: Compact, sources: list[HostArray]) -> None:
    known = np.ones(found.statements.sites[name].shape, bool)
    for axis, source in enumerate(sources):
        if not np.array_equal(source, np.arange(values.shape[axis + 1])):
            held = values.held if values.cells is None else values[:]
            values = Compact(held.take(np.maximum(source, 0), axis=axis + 1), values.dtype)
            np.moveaxis(known, axis, 0)[source < 0] = False
    found.held[name] = values
    if not known.all():
        found.known[name] = known


def _refuse_if_needed(found: Matched, count: int) -> None:
    statements = found.statements
    needed = {*found.outcomes, *statements.observed}
    for name, factor in reversed(list(statements.factors.items())):
        site = name.removesuffix(steps_of(""))
        if site in needed - found.lacking and (site not in found.held or site in found.known):
            needed |= factor.terms.reads
    for name in sorted(found.lacking):
        if name in needed:
            raise ModelError(
                f"The outcomes need '{name.removesuffix(missing_cells_of(''))}', which the fit did not store. Add it "
                "to keep=."
            )
        variable = statements.sites[name].variable
        found.held[name] = np.broadcast_to(np.ones((), variable.dtype), (count, *variable.shape))
    for name, factor in statements.factors.items():
        if name in statements.sites and name not in found.held and factor.terms.reads & found.lacking:
            found.lacking.add(name)


def _refuse_unused_evidence(found: Matched, bound: Collection[str]) -> None:
    """A site that is drawn afresh comes from its prior, which is wrong if data in the new rows bear on it.

    Outcomes that are still bound count as such data only beside one that is `None`.
    """
    statements = found.statements
    fresh = {name for name in statements.sites if name not in found.held or name in found.known} - {*found.outcomes}
    asked = [name for name in found.outcomes if name not in bound]
    wanted = fresh & frozenset[str]().union(*(statements.factors[name].terms.reads for name in asked))
    for name in bound:
        reads = statements.factors[name].terms.reads - {missing_cells_of(name)}
        if informed := sorted(reads & (wanted if name in found.outcomes else fresh)):
            raise ModelError(
                f"The new data of '{name}' bear on '{informed[0]}', which predict would draw without them. Fit the new "
                "rows with the old, with NaN outcomes under missing='impute', and read the predictions from that fit."
            )


@dataclass(frozen=True)
class _Matcher:
    statements: Statements
    fitted_levels: Mapping[str, pd.Index]
    findings: Findings
    may_add_levels: bool

    def is_for_new_rows(self, name: str) -> bool:
        """Whether it has an element for each row, which new rows must draw afresh."""
        return any(site == name and axis != time_axis(self.statements, name) for site, axis in self.findings.by_row)

    def sources(self, name: str, fitted: tuple[int, ...]) -> list[HostArray] | None:
        """For each axis, the fit's position of each element, or -1 for a new one. None if all are new."""
        shape = self.statements.sites[name].shape
        if self.is_for_new_rows(name):
            if fitted == shape and not self.may_add_levels:
                raise ModelError(
                    f"'{name}' has an element for each row, and the data have changed, so it is unclear whether these "
                    "are the fitted rows. To keep their draws, label the rows with bd.index and size it with dims=. "
                    "For new rows, give new_levels='sample'."
                )
            return None
        if len(shape) != len(fitted):
            raise self._mismatch(name, fitted)
        sources = [self._along(name, axis, fitted) for axis in range(len(shape))]
        factor = self.statements.factors[name]
        for axis, source in enumerate(sources):
            if (source < 0).any() and axis >= len(factor.shape) and axis != time_axis(self.statements, name):
                if factor.family not in JOINT:
                    raise ModelError(
                        f"'{name}' has one joint prior ({factor.family_name}) for all its levels, so a new level "
                        "cannot be drawn on its own. Fit the model again with that level listed in levels= of bd.index."
                    )
                if (source >= 0).sum() < fitted[axis]:
                    raise ModelError(
                        f"The new levels of '{name}' are correlated with the fitted ones, and some of those are not in "
                        "the model now. Pass all the fitted levels together with the new ones."
                    )
            if not np.array_equal(source, _first(fitted[axis], len(source))):
                self._refuse_if_mixed(name, axis)
        return sources

    def _refuse_if_mixed(self, name: str, axis: int) -> None:
        """The elements of `z` in `L @ z` belong to places in the Cholesky factor, and not to levels."""
        length = self.statements.sites[name].shape[axis]
        for matrix, _, names in mixing_matrices(self.statements):
            if name in names and matrix.shape[-1] == length and (matrix.reads or _is_triangular(matrix.value)):
                raise ModelError(
                    f"'{name}' is multiplied by a matrix, as in L @ {name}, so its draws hold only for the fitted "
                    f"order of '{self.statements.dims[name][axis]}'. List the fitted levels first, in that order, and "
                    "then any new ones, in levels= of bd.index."
                )

    def _along(self, name: str, axis: int, fitted: tuple[int, ...]) -> HostArray:
        dim, length, known = self.statements.dims[name][axis], self.statements.sites[name].shape[axis], fitted[axis]
        levels, is_time = self.statements.coords.get(dim), axis == time_axis(self.statements, name)
        if levels is not None and dim in self.fitted_levels:
            return np.asarray(self.fitted_levels[dim].get_indexer(levels))
        if (name, axis) in self.findings.continued:
            return _first(known, length)
        self._refuse_if_reordered(name, known)
        if length < known and is_time:
            raise ModelError(
                f"'{name}' has {length} steps here and {known} in the fit. To forecast, bind the fitted steps followed "
                "by the new ones."
            )
        is_by_code = (name, axis) in self.findings.by_code
        if length > known and not is_time and not self.may_add_levels:
            raise ModelError(
                f"'{name}' has {length} levels here and {known} in the fit, which has never seen level {known}. If it "
                "is new, give new_levels='sample' to draw its effect from the hierarchy."
            )
        if length < known and not is_by_code:
            raise self._mismatch(name, fitted)
        return _first(known, length)

    def _refuse_if_reordered(self, name: str, known: int) -> None:
        for dim, levels in self.statements.coords.items():
            before, is_named = self.fitted_levels.get(dim, levels), dim in self.statements.dims[name]
            if len(before) - known in (0, 1) and not levels[: len(before)].equals(before) and not is_named:
                raise ModelError(
                    f"The levels of '{dim}' differ from the fit's, and '{name}' has an axis of their length with no "
                    f"name. Declare it with dims={dim!r}, or pass the fit's levels."
                )

    def _mismatch(self, name: str, fitted: tuple[int, ...]) -> ModelError:
        return ModelError(
            f"'{name}' has shape {self.statements.sites[name].shape} in the model, and {fitted} in the fit. Pass the "
            "same columns as then; and for groups, use bd.index and dims=."
        )


def _is_triangular(matrix: HostArray) -> bool:
    return bool(np.tril(matrix, -1).any() != np.triu(matrix, 1).any())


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
