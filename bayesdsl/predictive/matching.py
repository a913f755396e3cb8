"""Which draws of a fit stand for which elements of a model that may be bound to other rows."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from bayesdsl.dist.completing import JOINT
from bayesdsl.errors import ModelError
from bayesdsl.language.model import Model
from bayesdsl.language.running import Body
from bayesdsl.language.statements import Statements, missing_cells_of, steps_of
from bayesdsl.language.text import cleaned
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.predictive.probes import Findings, Prober
from bayesdsl.predictive.rebinding import Changes, parents, time_axis, with_fitted_levels, with_outcomes_freed
from bayesdsl.predictive.tied_rows import FittedRows, continued_from, mixing_matrices, untied, with_fitted_rows_first
from bayesdsl.results.compact import Compact, Rows, as_compact
from bayesdsl.results.fit import Fit
from bayesdsl.results.posteriors import Posterior

NO_SITE = "(no site)"
"""Stands in the draws of a model that has no unknowns."""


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
    across_rows: list[str] = field(default_factory=list)
    """Deterministics, such as a total, that take in those added rows, and so are not what the user asked for."""
    continues: bool = False
    """Whether the rows are the fitted ones followed by others, as in a forecast."""


def matched(m: Model, fit: Any, draws: Posterior, *, may_add_levels: bool) -> Matched:
    levels = _fitted_levels(draws)
    changes = _changes(m, fit, levels)
    moved = {m.statements.parts.get(name, name) for step in getattr(fit, "steps", ()) for name in step.sites}
    m, changed = with_fitted_levels(m, levels, changes, may_add_levels).declared, changes.names
    body, statements = with_outcomes_freed(m)
    fitted = {*draws.names, *moved}
    if not fitted & {NO_SITE, *m.statements.sites}:
        raise ModelError(
            f"The model has the sites {list(m.statements.sites)}, and the fit has none of them. It has {draws.names}. "
            "Pass a fit of this model."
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


def matched_with_tied_rows(m: Model, fit: Fit, *, may_add_levels: bool) -> Matched:
    """The same, after the fitted rows have been put before any new ones that depend on them."""
    draws = Posterior(fit)
    whole, added = with_fitted_rows_first(m.declared, fit, _changes(m, fit, _fitted_levels(draws)))
    across_rows = [
        name
        for name, node in whole.statements.deterministics.items()
        if added.keys().isdisjoint(whole.statements.dims[name]) and node != m.declared.statements.deterministics[name]
    ]
    found = matched(whole if added else m, fit, draws, may_add_levels=may_add_levels)
    return replace(found, added=added, across_rows=across_rows)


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
    if name not in seen:
        return None
    factor, site, continued = statements.factors[name], statements.sites[name], matcher.findings.continued
    is_longer, is_a_chain = seen[name].size < site.size, time_axis(statements, name) is not None
    if factor.family in JOINT and not is_a_chain and (dim := statements.dims[name][-1]) in statements.coords:
        goes_on = not statements.coords[dim].isin(matcher.fitted_levels.get(dim, statements.coords[dim])).all()
    else:
        is_read = name in parents(statements) or site.is_scanned
        is_joint = factor.family in JOINT and (name, len(site.shape) - 1) in continued
        goes_on = is_longer and (is_a_chain or is_joint or (is_read and any(each == name for each, _ in continued)))
    if not goes_on:
        return None
    data = seen[name].to_numpy()
    if is_a_chain and name in m.statements.observed:
        start = m.statements.observed[name].value[tuple(map(slice, data.shape))]
        if not np.array_equal(start, data, equal_nan=True):
            return None
    if name not in draws.names and np.isnan(data).any():
        raise ModelError(
            f"A forecast needs the imputed cells of '{name}', which the fit did not store. Fit the model again with "
            f"'{name}' in keep=."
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
                f"The outcomes need '{name.removesuffix(missing_cells_of(''))}', which the fit did not store. Fit the "
                "model again with that name in keep=."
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
                f"The new data of '{name}' bear on '{informed[0]}', but a prediction would draw '{informed[0]}' from "
                "its prior and ignore those data. Fit the new rows together with the old ones, with NaN outcomes and "
                "missing='impute', and read the predictions from that fit."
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
                    "are the fitted rows. If they are new rows, pass new_levels='sample'. If they are the fitted rows "
                    f"with other values of a predictor, give the rows labels with bd.index, declare '{name}' with "
                    "dims=, and fit the model again; each row then keeps its own draws."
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
                f"'{name}' has {length} levels here and {known} in the fit, which has never seen level {known}. If "
                "that level is new, pass new_levels='sample' to draw its random effect from the prior."
            )
        if length < known and not is_by_code:
            raise self._mismatch(name, fitted)
        return _first(known, length)

    def _refuse_if_reordered(self, name: str, known: int) -> None:
        for dim, levels in self.statements.coords.items():
            before, is_named = self.fitted_levels.get(dim, levels), dim in self.statements.dims[name]
            if len(before) - known in (0, 1) and not levels[: len(before)].equals(before) and not is_named:
                raise ModelError(
                    f"The levels of '{dim}' differ from the fit's, and '{name}' has an unnamed axis that may belong to "
                    f"them, so its draws could go to the wrong levels. Declare '{name}' with dims={dim!r}, or pass the "
                    "same levels as in the fit."
                )

    def _mismatch(self, name: str, fitted: tuple[int, ...]) -> ModelError:
        return ModelError(
            f"'{name}' has shape {self.statements.sites[name].shape} in the model, and {fitted} in the fit. Pass the "
            "same predictor columns as in the fit. If its size is a number of groups, convert the group labels with "
            "bd.index and declare it with dims=."
        )


def _is_triangular(matrix: HostArray) -> bool:
    return bool(np.tril(matrix, -1).any() != np.triu(matrix, 1).any())
