"""What can be seen to be wrong with a model and its data before any sampling."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from bayesdsl.errors import ModelError
from bayesdsl.graph.bounds import bounds
from bayesdsl.graph.evaluate import evaluate_on_host, substitute
from bayesdsl.graph.node import Node, constant, ordered
from bayesdsl.language.statements import Factor, Statements
from bayesdsl.language.text import argument_in_words
from bayesdsl.numerics.arrays import HostArray, compact

_SHOWN_ROWS = 5
EXTREMES = (-1e30, 1e30)
_ANGLE_ADVICE = (
    "Give angles in radians, from -π to π. Convert degrees with np.radians(x), and then wrap them with "
    "(x + np.pi) % (2 * np.pi) - np.pi"
)
GAP_ADVICE = (
    "Drop those rows, or leave them out with observe(..., where=). To impute the values, give them a distribution with "
    "observe(..., missing='impute'), and use the array that observe returns."
)


def check(statements: Statements, arrays: Mapping[str, HostArray]) -> None:
    """`arrays` are the arguments."""
    _check_names(statements)
    # NaN in an argument breaks every other rule too; without it, NaN is more often the result of a broken rule.
    gaps = gaps_in_words(arrays)
    if gaps:
        _check_gaps(statements, f"The argument {gaps}. {GAP_ADVICE}")
    for factor in statements.factors.values():
        _check_parameters(factor)
        if factor.role == "likelihood":
            _check_data(factor)
        _check_infinities(factor, statements, arrays)
    if not gaps:
        _check_gaps(statements, "Look for a log or a root of a negative number, or for 0 / 0.")


def rows_in_words(flagged: HostArray) -> str:
    """`row 3`, or `rows 3, 8 and 12 more`, for the true cells."""
    cells = np.argwhere(np.atleast_1d(flagged))
    shown = ", ".join(str(cell[0] if len(cell) == 1 else tuple(cell)) for cell in cells[:_SHOWN_ROWS].tolist())
    more = f" and {len(cells) - _SHOWN_ROWS} more" if len(cells) > _SHOWN_ROWS else ""
    return f"{'row' if cells.shape[1] == 1 else 'cell'}{'s' if len(cells) > 1 else ''} {shown}{more}"


def _check_names(statements: Statements) -> None:
    nodes = {name: site.variable for name, site in statements.sites.items()}
    nodes |= {**statements.deterministics, **statements.observed}
    at = {name: f", at {statements.factors[name].line}" if name in statements.factors else "" for name in nodes}
    lengths = {dim: ("bd.index", len(levels)) for dim, levels in statements.coords.items()}
    for name, dims in statements.dims.items():
        for dim, length in zip(dims, nodes[name].shape, strict=True):
            first, known = lengths.setdefault(dim, (name, length))
            if dim in ("chain", "draw"):
                raise ModelError(
                    f"'{name}' has an axis named '{dim}', but 'chain' and 'draw' are reserved for the draws. Rename "
                    f"the axis{at[name]}."
                )
            if known != length:
                raise ModelError(
                    f"The axis '{dim}' has length {known} in '{first}' and {length} in '{name}'{at[name]}. An axis "
                    "must have one length, so correct the shape or give the two axes different names."
                )
    for name, node in nodes.items():
        if name in ("chain", "draw", *lengths):
            raise ModelError(
                f"'{name}' names both a site and an axis of the draws, and a fit cannot hold both. Rename the "
                f"site{at[name]}."
            )
        if not node.size and name in statements.sites:
            raise ModelError(
                f"'{name}' has shape {node.shape}, with no elements{at[name]}. Check whether the data that give its "
                "size are empty."
            )
    if statements.observed and not any(node.size for node in statements.observed.values()):
        name = next(iter(statements.observed))
        raise ModelError(
            f"'{name}' has no rows{at[name]}. If you want to look at the prior, pass None in place of the data."
        )


def _filled(roots: Sequence[Node], is_gap: Callable[[HostArray], HostArray], number: float) -> list[Node]:
    """The roots with a number in the gaps of their constants. A scalar that a `where` chooses is meant, and stays."""
    nodes = ordered(roots)
    inputs = {source for node in nodes for source in node.inputs if node.op != "select_n" or source.size > 1}
    floats = [
        node for node in {*inputs, *roots} if node.is_constant and node.dtype is not None and node.dtype.kind == "f"
    ]
    gappy = [node for node in floats if is_gap(compact(node.value)).any()]
    return substitute(roots, {node: constant(np.where(is_gap(node.value), number, node.value)) for node in gappy})


def without_hidden_gaps(statements: Statements) -> Statements:
    """NaN that a mask or a `where` hides does not reach the density, but would reach its gradient."""
    factors = {
        name: factor.rewritten(lambda roots: _filled(roots, np.isnan, 1)) for name, factor in statements.factors.items()
    }
    return dataclasses.replace(statements, factors=factors)


def probe(statements: Statements, trend: float = 0, spread: float = 0) -> dict[str, HostArray]:
    """Trial values near 1, which rise or fall from one continuous site to the next, and by `spread` within one."""
    values = {}
    for k, (name, site) in enumerate(statements.sites.items()):
        within = 1 + spread * np.arange(site.size).reshape(site.shape) / site.size
        if site.support.is_discrete:
            values[name] = np.ones(site.shape)
        else:
            value, joint = within * 2 ** (trend * (k + 1) / len(statements.sites)), site.support.joint
            values[name] = value if joint is None else np.asarray(joint.feasible_like(value))
    return values


def sums_of_factors(statements: Statements, values: Mapping[str, HostArray]) -> list[float]:
    """Of their finite terms, since a trial value may lie outside a support."""
    terms = evaluate_on_host([factor.terms for factor in statements.factors.values()], values)
    return [float(each[np.isfinite(each)].sum()) for each in terms]


def _rows_with_gaps(factor: Factor, statements: Statements) -> HostArray:
    """The rows that no mask hides, and whose terms depend on what stands in a gap or are NaN at every trial."""
    if _filled([factor.terms, factor.value], np.isnan, 1) == [factor.terms, factor.value]:
        return np.zeros(factor.shape, bool)
    roots = [factor.terms, factor.value, factor.mask]
    roots += [_filled([factor.terms], np.isnan, number)[0] for number in (1, *EXTREMES)]
    spoilt, always_nan = np.zeros(factor.shape, bool), np.ones(factor.shape, bool)
    may_choose = _unknown_may_choose_a_gap(factor, statements)
    for trend in (0, 3, -3):
        terms, value, mask, *others = evaluate_on_host(roots, probe(statements, trend))
        missing = np.isnan(value).reshape(*factor.shape, -1).any(-1) & factor.value.is_constant
        moved = ~np.isclose(terms, others, rtol=1e-12, atol=0, equal_nan=True).all(0)
        spoilt, always_nan = spoilt | (mask & (missing | moved | may_choose)), always_nan & np.isnan(terms)
    return np.asarray(spoilt | always_nan)


def _unknown_may_choose_a_gap(factor: Factor, statements: Statements) -> bool:
    """A label or a condition that reads an unknown can reach cells that one trial value does not."""
    options = []
    for node in ordered([factor.terms]) if factor.mask.equals(1) else []:
        if node.op == "take" and not node.inputs[1].is_constant:
            options.append(node.inputs[0])
        elif node.op == "select_n" and not node.inputs[0].is_constant:
            options += [case for case in node.inputs[1:] if case.size > 1]
    results = evaluate_on_host([*options, *_filled(options, np.isnan, 1)], probe(statements))
    pairs = zip(results[: len(options)], results[len(options) :], strict=True)
    return any((np.isnan(option) & ~np.isnan(filled)).any() for option, filled in pairs)


def gaps_in_words(arrays: Mapping[str, HostArray]) -> str:
    """Where the arguments hold NaN; empty if nowhere."""
    return "; ".join(
        f"{argument_in_words(name)} is NaN or missing in {rows_in_words(np.isnan(array))}"
        for name, array in arrays.items()
        if np.isnan(array).any()
    )


def _check_gaps(statements: Statements, cause: str) -> None:
    for name, factor in statements.factors.items():
        if (spoilt := _rows_with_gaps(factor, statements)).any():
            place = f" in {rows_in_words(spoilt)}" if factor.shape else ""
            raise ModelError(f"The density of '{name}' is NaN{place}, at {factor.line}. {cause}")


def _check_infinities(factor: Factor, statements: Statements, arrays: Mapping[str, HostArray]) -> None:
    for name, array in arrays.items():
        if np.isinf(array).any() and factor.role != "prior":
            roots = [factor.terms, *_filled([factor.terms], np.isinf, 1)]
            terms, filled = evaluate_on_host(roots, probe(statements))
            if (spoilt := ~np.isfinite(terms) & np.isfinite(filled)).any():
                raise ModelError(
                    f"'{factor.name}' has no finite density in {rows_in_words(spoilt)}, at {factor.line}. The argument "
                    f"'{name}' is infinite in {rows_in_words(np.isinf(array))}: fix or drop those rows."
                )


def _kept(factor: Factor) -> HostArray:
    return np.asarray(factor.mask.value if factor.mask.is_constant else np.zeros(factor.shape, bool))


def _check_parameters(factor: Factor) -> None:
    for need in factor.requirements:
        if need.holds.is_constant and (invalid := ~need.holds.value & _kept(factor)).any():
            parameter = factor.parameters.get(need.subject)
            is_scalar = parameter is not None and parameter.is_constant and parameter.size == 1
            got = f"it is {parameter.value.item():g}" if parameter and is_scalar else "it is not"
            place = f" in {rows_in_words(invalid)}" if need.holds.size > 1 else ""
            raise ModelError(
                f"'{factor.name}': the {need.subject} of {factor.family_name} must be {need.must_be}, but "
                f"{got}{place}, at {factor.line}."
            )


def _check_data(factor: Factor) -> None:
    if not factor.value.is_constant or not factor.value.size:
        return
    values = factor.value.value.reshape(*factor.shape, -1)
    inside = (bounds(factor.support.holds, {})[1] > 0) & np.isfinite(values).all(-1)
    if (outside := ~inside & _kept(factor)).any():
        first = ", ".join(f"{number:g}" for number in values[outside][0][:_SHOWN_ROWS])
        advice = _ANGLE_ADVICE if factor.family_name == "VonMises" else "Fix the data or choose another distribution"
        raise ModelError(
            f"'{factor.name}' is outside the support of {factor.family_name} in {rows_in_words(outside)}: {first} is "
            f"not {factor.support.must_be}. {advice}, at {factor.line}."
        )
