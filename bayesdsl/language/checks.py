"""What can be seen to be wrong with a model and its data before any sampling."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from bayesdsl.errors import ModelError
from bayesdsl.graph.bounds import bounds
from bayesdsl.graph.evaluate import evaluate_on_host, substitute
from bayesdsl.graph.indexing import Lookup
from bayesdsl.graph.node import Node, constant, ordered
from bayesdsl.language.statements import Factor, Statements, ranges
from bayesdsl.numerics.arrays import HostArray, compact

_SHOWN_ROWS = 5
_RELABELLINGS = ("variable", "constant", "reshape", "broadcast", "add", "sub", "convert_element_type")


def check(statements: Statements, lookups: Sequence[Lookup], arrays: Mapping[str, HostArray]) -> None:
    _check_names(statements)
    _check_gaps(statements, arrays)
    for factor in statements.factors.values():
        _check_parameters(factor)
        if factor.role == "likelihood":
            _check_data(factor)
    for lookup in lookups:
        if lookup.labels.is_constant:
            _check_labels(lookup, arrays)
        else:
            _check_unknown_labels(lookup, statements)


def rows_in_words(flagged: HostArray) -> str:
    """`row 3`, or `rows 3, 8 and 12 more`, for the true cells."""
    cells = np.argwhere(np.atleast_1d(flagged))
    shown = ", ".join(str(cell[0] if len(cell) == 1 else tuple(cell)) for cell in cells[:_SHOWN_ROWS].tolist())
    more = f" and {len(cells) - _SHOWN_ROWS} more" if len(cells) > _SHOWN_ROWS else ""
    return f"{'row' if cells.shape[1] == 1 else 'cell'}{'s' * (len(cells) > 1)} {shown}{more}"


def _check_names(statements: Statements) -> None:
    nodes = {name: site.variable for name, site in statements.sites.items()}
    nodes |= {**statements.deterministics, **statements.observed}
    lengths: dict[str, tuple[str, int]] = {}
    for name, dims in statements.dims.items():
        for dim, length in zip(dims, nodes[name].shape, strict=True):
            first, known = lengths.setdefault(dim, (name, length))
            if dim in ("chain", "draw"):
                raise ModelError(f"'{name}' has an axis named '{dim}', which the draws need for themselves. Rename it.")
            if known != length:
                raise ModelError(f"The axis '{dim}' has length {known} in '{first}' and {length} in '{name}'.")
    for name, node in nodes.items():
        if name in ("chain", "draw", *lengths):
            raise ModelError(f"'{name}' names both a site and an axis of the draws. Rename the site.")
        if not node.size and name in statements.sites:
            raise ModelError(f"'{name}' has shape {node.shape}, with no elements. Are the data empty?")
    if statements.observed and not any(node.size for node in statements.observed.values()):
        raise ModelError(f"'{next(iter(statements.observed))}' has no rows. To look at the prior, pass None for it.")


def _gaps_filled(roots: Sequence[Node]) -> dict[Node, Node]:
    found = [node for node in ordered(roots) if node.is_constant and node.dtype is not None and node.dtype.kind == "f"]
    return {
        node: constant(np.where(np.isnan(node.value), 1, node.value))
        for node in found
        if np.isnan(compact(node.value)).any()
    }


def without_hidden_gaps(statements: Statements) -> Statements:
    """NaN that a mask hides does not reach the density, but would reach its gradient."""
    factors = {
        name: factor
        if factor.mask.equals(1)
        else factor.rewritten(lambda roots: substitute(roots, _gaps_filled(roots)))
        for name, factor in statements.factors.items()
    }
    return dataclasses.replace(statements, factors=factors)


def _rows_with_gaps(factor: Factor, statements: Statements) -> HostArray:
    """The rows that a NaN constant spoils, and that no mask hides."""
    filled = _gaps_filled([factor.terms, factor.value])
    if not filled:
        return np.zeros(factor.shape, bool)
    probe = {name: np.ones(site.shape) for name, site in statements.sites.items()}
    roots = [factor.terms, *substitute([factor.terms], filled), factor.value, factor.mask]
    terms, mended, value, mask = evaluate_on_host(roots, probe)
    missing = np.isnan(value).reshape(*factor.shape, -1).any(-1) & factor.value.is_constant
    return np.asarray(mask & (missing | (np.isnan(terms) & ~np.isnan(mended))))


def _check_gaps(statements: Statements, arrays: Mapping[str, HostArray]) -> None:
    gaps = [
        f"'{name}' is NaN or missing in {rows_in_words(np.isnan(array))}"
        for name, array in arrays.items()
        if np.isnan(array).any()
    ]
    mend = "Drop those rows, or leave them out with observe(..., where=)."
    for name, factor in statements.factors.items():
        if (spoilt := _rows_with_gaps(factor, statements)).any():
            cause = (
                f"The argument {'; '.join(gaps)}. {mend}" if gaps else "Is there a log or a root of a negative number?"
            )
            raise ModelError(f"'{name}' meets NaN in {rows_in_words(spoilt)}, at {factor.line}. {cause}")
    if gaps and all(factor.mask.equals(1) for factor in statements.factors.values()):
        raise ModelError(f"The argument {'; '.join(gaps)}. {mend}")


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
                f"'{factor.name}': the {need.subject} of {factor.family_name} must be {need.must_be}, and {got}"
                f"{place}, at {factor.line}."
            )


def _check_data(factor: Factor) -> None:
    if not factor.value.is_constant or not factor.value.size:
        return
    values = factor.value.value.reshape(*factor.shape, -1)
    inside = (bounds(factor.support.holds, {})[1] > 0) & np.isfinite(values).all(-1)
    if (outside := ~inside & _kept(factor)).any():
        first = ", ".join(f"{number:g}" for number in values[outside][0][:_SHOWN_ROWS])
        raise ModelError(
            f"'{factor.name}' is outside the support of {factor.family_name} in {rows_in_words(outside)}: {first} is "
            f"not {factor.support.must_be}. Mend the data or choose another distribution, at {factor.line}."
        )


def _check_labels(lookup: Lookup, arrays: Mapping[str, HostArray]) -> None:
    """JAX has wrapped negative labels by now, so the arguments are searched for the one that was used."""
    labels, source = lookup.labels.value.ravel(), "an index"
    for name, array in arrays.items():
        flat = array.ravel()
        if (
            array.dtype.kind == "i"
            and flat.size == labels.size
            and np.array_equal(np.where(flat < 0, flat + lookup.size, flat), labels)
        ):
            labels, source = flat, f"'{name}'"
            if (flat >= 0).all():
                break
    if (outside := (labels < 0) | (labels >= lookup.size)).any():
        raise ModelError(
            f"The label {labels[outside][0]} of {source}, in {rows_in_words(outside)}, is out of range for an array of "
            f"{lookup.size}, at {lookup.line}. Labels count from 0 to {lookup.size - 1}: subtract 1 if yours start at "
            "1."
        )


def _check_unknown_labels(lookup: Lookup, statements: Statements) -> None:
    labels = lookup.labels
    while labels.op in ("convert_element_type", "reshape"):
        labels = labels.inputs[0]
    if labels.op == "select_n" and labels.inputs[0].op == "lt":  # JAX's wrapping of negative labels
        labels = labels.inputs[1]
    if len(labels.reads) > 1 or any(node.op not in _RELABELLINGS for node in ordered([labels])):
        return  # bounds would not be tight
    low, high = bounds(labels, ranges(statements.sites))
    if low.min() < 0 or high.max() >= lookup.size:
        raise ModelError(
            f"The unknown '{min(labels.reads)}' gives labels from {low.min():g} to {high.max():g} for an array of "
            f"{lookup.size}, at {lookup.line}. Labels count from 0 to {lookup.size - 1}: mend its prior or the array."
        )
