"""A model as it must run for prediction: with the fit's levels, and with its outcomes free to be drawn."""

import contextlib
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import numpyro.distributions as nd
import pandas as pd

from bayesdsl.errors import ModelError, quoted
from bayesdsl.language.binding import digest, is_rows, length_of
from bayesdsl.language.frames import ColumnOrder
from bayesdsl.language.model import Model
from bayesdsl.language.perturbation_checks import is_same_model, statements_with
from bayesdsl.language.running import Body
from bayesdsl.language.statements import Statements, missing_cells_of, steps_of
from bayesdsl.language.text import case_variants
from bayesdsl.language.tracing import trace


@dataclass(frozen=True)
class Changes:
    """How a model's arguments differ from those that were fitted, as far as digests can tell."""

    names: list[str]
    by_level: dict[str, list[str]]
    """For each labelled axis, the changed arrays that have an element for each level, now as then."""
    appended: set[str]
    """The changed arrays that begin with the fitted rows."""
    once_by_row: set[str]
    """Those by level that are as long as the labels were, and so may be by row too."""

    @classmethod
    def of(
        cls, m: Model, before: Mapping[str, str], fitted_levels: Mapping[str, pd.Index], *, is_fitted: bool
    ) -> "Changes":
        leaves, passed = m.body.arguments.leaves, m.body.arguments.passed.leaves
        # Older fits have no digests of outer data, which then count as unchanged. The very same graph does not show
        # that the data are the same: `x - x.mean()` gives it for `x + 1` too.
        names = [
            name
            for name, leaf in leaves.items()
            if leaf is not None
            and (before[name] != digest(leaf) if name in before else name in passed and not is_fitted)
        ]
        for name in [name for name in names if isinstance(leaves[name], ColumnOrder)]:
            names.remove(name)
            if name in before:
                _refuse_if_a_matrix(m, name, leaves[name])
        lengths = {name: int(before.get(length_of(name), -1)) for name in names if is_rows(leaves[name])}
        by_level = {
            dim: [
                name
                for name, length in lengths.items()
                if (length, len(leaves[name])) == (len(fitted_levels[dim]), len(levels))
            ]
            for dim, levels in m.statements.coords.items()
            if dim in fitted_levels
        }
        appended = {
            name for name, length in lengths.items() if length >= 0 and digest(leaves[name][:length]) == before[name]
        }
        longest = max(lengths.values(), default=0)
        return cls(names, by_level, appended, {name for name, length in lengths.items() if length == longest})


def with_fitted_levels(m: Model, fitted: Mapping[str, pd.Index], changes: Changes, may_add: bool) -> Model:
    """With the fit's codes for its labels, so that the body works on whole sites as it did then.

    Where the user set the order of the levels, or passed an array by level, their order stays and the draws follow it.
    """
    preset, times = {}, _time_dims(m.statements)
    for dim, axis in m.statements.axes.items():
        if dim not in fitted or axis.levels.equals(fitted[dim]):
            continue
        keeps_order = axis.has_given_order or dim in m.body.levels or bool(changes.by_level[dim]) or dim in times
        new = axis.levels[(axis.is_used | keeps_order) & ~axis.levels.isin(fitted[dim])].tolist()
        if not axis.has_given_order and (pair := case_variants(new, fitted[dim])):
            raise ModelError(
                f"The new rows have {pair[0]!r} on the axis '{dim}', and the fit has {pair[1]!r}, which differs only "
                "in case. Correct the spelling. If it really is a new level, list it in levels= of bd.index."
            )
        if new and dim in times:
            _check_continuation(dim, fitted[dim], axis.levels)
        elif new and not may_add:
            raise ModelError(
                f"The fit has never seen {quoted(new, 5)} on the axis '{dim}'. Check the spelling. For a new level, "
                "pass new_levels='sample' to draw its random effect from the prior."
            )
        if not keeps_order:
            preset[dim] = fitted[dim]
    body = m.unchanged_body()
    try:
        return Model(dataclasses.replace(body, levels={**body.levels, **preset})) if preset else m
    except ModelError as error:
        raise ModelError(
            f"The model fails when it is given all the levels of '{min(preset)}' that the fit had. Declare each site "
            f"that has an element for each level with dims={min(preset)!r}, in place of a size from the data. {error}"
        ) from None


def with_outcomes_freed(m: Model) -> tuple[Body, Statements]:
    """An observation that others depend on is a predictor too, and keeps its data."""
    observed = frozenset(m.statements.observed)
    freed = _unread(m, observed)
    if freed is None:
        freed = frozenset(name for name in observed if _unread(m, frozenset([name])))
    body = dataclasses.replace(m.body, freed=freed)
    return body, trace(body)[0] if freed else m.statements


def parents(statements: Statements) -> set[str]:
    """The sites that some other statement's distribution reads."""
    return {
        parent
        for name, factor in statements.factors.items()
        for parent in factor.terms.reads
        if name not in (parent, steps_of(parent)) and parent != missing_cells_of(name)
    }


def time_axis(statements: Statements, name: str) -> int | None:
    """The axis along which a Markov chain or a random walk runs."""
    if (steps := statements.factors.get(steps_of(name))) is not None:
        return steps.time_axis
    factor = statements.factors.get(name)
    return len(factor.shape) if factor is not None and factor.family is nd.GaussianRandomWalk else None


def _refuse_if_a_matrix(m: Model, name: str, order: ColumnOrder) -> None:
    if not is_same_model(m.statements, statements_with(m.body, name, ColumnOrder(order.keys[1:] + order.keys[:1]))):
        raise ModelError(
            f"{name} is {list(order.keys)}, which differs from the fitted columns. The model uses the data frame as a "
            "matrix, so pass the fitted columns, in the same order."
        )


def _time_dims(statements: Statements) -> set[str]:
    return {dims[axis] for name, dims in statements.dims.items() if (axis := time_axis(statements, name)) is not None}


def _check_continuation(dim: str, fitted: pd.Index, levels: pd.Index) -> None:
    """A chain takes one step for each label, so labels that were evenly spaced must stay so."""
    if not levels[: len(fitted)].equals(fitted):
        raise ModelError(f"To forecast, the labels of '{dim}' must be all the fitted ones followed by the new ones.")

    def is_even(labels: pd.Index) -> bool:
        if isinstance(labels, pd.DatetimeIndex):
            return len(labels) > 2 and pd.DatetimeIndex(labels, freq="infer").freq is not None
        return (
            labels.dtype.kind in "if" and len(labels) > 2 and bool(np.allclose(np.diff(labels), labels[1] - labels[0]))
        )

    if is_even(fitted) and not is_even(levels):
        raise ModelError(
            f"The fitted labels of '{dim}' are evenly spaced, and the new ones, from {levels[len(fitted)]}, skip "
            "steps. A chain takes one step for each label, so list every step up to the last that you want."
        )


def _unread(m: Model, names: frozenset[str]) -> frozenset[str] | None:
    """None if the body cannot run without their data."""
    if len(m.statements.observed) + sum(site.is_outcome for site in m.statements.sites.values()) < 2:
        return names
    with contextlib.suppress(ModelError):
        return names - parents(trace(dataclasses.replace(m.body, freed=names))[0])
    return None
