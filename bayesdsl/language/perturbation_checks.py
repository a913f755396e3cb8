"""Mistakes that show when the body is traced again with one argument changed."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from bayesdsl.errors import ModelError
from bayesdsl.graph.evaluate import evaluate_on_host
from bayesdsl.graph.labels import Reached, Traced, recorded
from bayesdsl.graph.node import Node, ordered
from bayesdsl.language.checks import EXTREMES, GAP_ADVICE, gaps_in_words, probe
from bayesdsl.language.data import Watch, watching
from bayesdsl.language.running import Body
from bayesdsl.language.statements import Factor, Statements
from bayesdsl.language.tracing import scores, trace
from bayesdsl.numerics.arrays import Array, HostArray

_MOST_LEVELS = 5


def with_argument(body: Body, name: str, value: Any) -> Body:
    return dataclasses.replace(body, arguments=body.arguments.changed(lambda own, leaf: value if own == name else leaf))


def statements_with(body: Body, name: str, value: Any) -> Statements | None:
    """None if the body fails on it."""
    try:
        return trace(with_argument(body, name, value))[0]
    except ModelError:
        return None


class Written(NamedTuple):
    """A run of the body that is kept as it was written."""

    traced: Traced
    watch: Watch
    is_folded: bool


def as_written(
    body: Body, statements: Statements, *, is_scored: bool, folding: bool = False, stand_in: int | None = None
) -> Written:
    """Without `folding` if the body can run so, since folding hides all that reads no unknown."""

    def run(values: Mapping[str, Array], folding: bool = False) -> dict[str, Array]:
        if is_scored:
            return scores(body, values, folding=folding)
        body.run(lambda message: values.get(message["name"]), folding=folding)
        return {}

    def written(function: Callable[..., dict[str, Array]], is_folded: bool) -> Written:
        variables = {name: site.variable for name, site in statements.sites.items()}
        with watching(stand_in) as watch:
            return Written(Traced(function, variables), watch, is_folded)

    for function in () if folding else (run, recorded(run)):
        with contextlib.suppress(Exception):  # it may need a value, as in int(jnp.max(g))
            return written(function, is_folded=False)
    return written(functools.partial(run, folding=True), is_folded=True)


def matters(reached: Reached | None, statements: Statements) -> bool:
    """Whether the density is reached; or a deterministic quantity, other than in cells that a mask leaves out."""
    masks = [factor.mask.value.ravel() for factor in statements.factors.values() if factor.mask.is_constant]
    return reached is None or any(
        name in statements.factors or all(mask.size != cells.size or mask[cells.ravel()].any() for mask in masks)
        for name, cells in reached.items()
        if cells.any()
    )


def change_matters(body: Body, statements: Statements, name: str, values: Iterable[HostArray]) -> bool:
    """Whether any of these in place of an argument can change the model, at any value of the unknowns."""
    bodies = (body, *(with_argument(body, name, value) for value in values))
    try:
        first, *others = (as_written(each, statements, is_scored=True, folding=True).traced for each in bodies)
    except ModelError:
        return True
    return matters(first.changes(others), statements)


def is_same_model(first: Statements, second: Statements | None, *, in_rows_of_first: bool = False) -> bool:
    """Exactly, or for a factor with a mask, at trial values. `in_rows_of_first` passes over cells that it hides."""
    if second is None or first.factors.keys() != second.factors.keys():
        return False
    pairs = [(factor, second.factors[name]) for name, factor in first.factors.items()]
    pairs = [(own, other) for own, other in pairs if own.terms is not other.terms]
    if all(factor.mask.equals(1) for factor in first.factors.values()):
        return not pairs and first.deterministics == second.deterministics
    if any(site.variable is not second.sites[name].variable for name, site in first.sites.items()):
        return False
    for trend in (3, -3):
        values = probe(first, trend, spread=0.1)
        for own, other in pairs:
            terms, others, mask = evaluate_on_host([own.terms, other.terms, own.mask], values)
            if own.shape != other.shape or not (in_rows_of_first or own.mask is other.mask):
                return False
            if not np.allclose(terms[mask], others[mask], rtol=1e-12, atol=0, equal_nan=True):
                return False
    return True


def check_swallowed_gaps(body: Body, statements: Statements) -> None:
    """Refuse NaN that the body takes for a number, as `x > 1` does. Then some numbers in its place change nothing, and
    others do. A body that tests for NaN is trusted, and one that ignores the argument tells it from no number.
    """
    masks = [factor.mask.value for factor in statements.factors.values() if factor.mask.is_constant]
    for name, array in body.arguments.arrays.items():
        gaps = np.isnan(array)
        if not gaps.any() or any(np.array_equal(mask, ~gaps) for mask in masks):
            continue
        run = as_written(body, statements, is_scored=False)
        if run.traced.tests_for_nan(gaps) or any(np.array_equal(each, gaps) for each in run.watch.tested):
            continue
        filled = [np.where(gaps, number, array) for number in (*EXTREMES, *np.unique(array[~gaps])[:_MOST_LEVELS])]
        # What a scan does to constants is folded only in the statements.
        if all(
            change_matters(body, statements, name, [each])
            and not (run.traced.has_scan and is_same_model(statements, statements_with(body, name, each)))
            for each in filled[: len(EXTREMES)]
        ):
            continue
        if change_matters(body, statements, name, filled) and not all(
            is_same_model(statements, statements_with(body, name, each), in_rows_of_first=True) for each in filled
        ):
            raise ModelError(
                f"The argument {gaps_in_words({name: array})}, and the model treats that as a number. A comparison "
                f"such as x > 1, for instance, is silently false for NaN. {GAP_ADVICE}"
            )


def check_columns(body: Body, statements: Statements) -> None:
    """Refuse a column of n that meets a row of n, so that n² terms are summed where n were meant."""
    arrays = body.arguments.arrays
    shapes = {array.shape for array in arrays.values()} | {site.shape for site in statements.sites.values()}
    for name, array in arrays.items():
        rows = len(array) if array.shape[1:] == (1,) else 0
        if rows < 2 or any(other.shape == (rows, rows) for other in arrays.values()):
            continue
        if (rows,) not in shapes:
            continue
        crossed = [factor for factor in statements.factors.values() if _sums_a_square(factor, rows)]
        flat = statements_with(body, name, array.ravel()) if crossed else None
        for factor in crossed:
            if flat is not None and factor.name in flat.factors and not _sums_a_square(flat.factors[factor.name], rows):
                raise ModelError(
                    f"'{factor.name}' counts {rows} x {rows} terms where you probably want {rows}, at {factor.line}. "
                    f"The argument '{name}' has shape {array.shape}, and is broadcast against shape ({rows},). Flatten "
                    "it with .ravel(). If you do want all pairs, pass it flat and write [:, None] in the model."
                )


def _sums_a_square(factor: Factor, rows: int) -> bool:
    def is_summed(node: Node) -> bool:
        return (
            node.is_elementwise or node.op in ("reshape", "broadcast") or (node.op == "reduce_sum" and node.size == 1)
        )

    if factor.role != "factor":
        return factor.role == "likelihood" and factor.shape == (rows, rows)
    return any(node.shape == (rows, rows) for node in ordered([factor.terms], is_summed))
