"""Text labels are sorted by the alphabet, which must never stand in for the order of time or of a scale."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import numpyro.distributions as nd
import pandas as pd
from numpyro.distributions import constraints

from bayesdsl.errors import ModelError
from bayesdsl.graph import build
from bayesdsl.graph.node import Node, ordered
from bayesdsl.graph.operations import RUNNING
from bayesdsl.language.checks import probe, sums_of_factors
from bayesdsl.language.running import Body
from bayesdsl.language.statements import Axis, Site, Statements, steps_of
from bayesdsl.language.text import sorts_by_meaning
from bayesdsl.language.tracing import trace
from bayesdsl.numerics.arrays import HostArray, compact, positions

_WALKS = (nd.GaussianRandomWalk, nd.GaussianStateSpace, nd.EulerMaruyama)
_SORTED = (type(constraints.ordered_vector), type(constraints.positive_ordered_vector))
_UNORDERED = (nd.CategoricalProbs, nd.CategoricalLogits, nd.MixtureSameFamily)
_MONTH_OR_DAY = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|nov(ember)?|"
    "dec(ember)?|(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?"
)
_PERIOD = "year|quarter|month|week|wk|day|hour|time|period|wave|visit|[qtw]"
_CALENDAR = re.compile(
    rf"[\d\W]*({_MONTH_OR_DAY})[\d\W]*|[\d\W]*({_PERIOD})s?[\d\W_]*|\d+([/.-]\d+){{2}}[\d :]*|\d+[/.-]\d{{4}}",
    re.IGNORECASE,
)
_MOST_LAG = 2
_MOST_TRIES = 64


class _Series(NamedTuple):
    """An array whose elements follow one another along an axis."""

    node: Node
    axis: int
    words: str


def check_order(body: Body, statements: Statements) -> None:
    for dim, axis in statements.axes.items():
        if is_accidental(axis) and (use := _sure_use(body, statements, dim) or _use_of_calendar(body, statements, dim)):
            raise ModelError(
                f"The levels of '{dim}' are text, so they are in the order of the alphabet, "
                f"{axis.levels[:4].tolist()}, and {use}. Convert the labels to dates or numbers, or give their order "
                "in levels= of bd.index."
            )


def _reordered(body: Body, dim: str, levels: pd.Index) -> Statements | None:
    with contextlib.suppress(ModelError):
        return trace(dataclasses.replace(body, levels={**body.levels, dim: levels}))[0]
    return None


def _sure_use(body: Body, statements: Statements, dim: str) -> str | None:
    """Other data may equal the codes by chance. They do not follow them into another order."""
    if use := use_of_order(statements, dim):
        levels = statements.axes[dim].levels
        other = _reordered(body, dim, levels[np.r_[1, 0, np.arange(len(levels))[:1:-1]]])
        return use if other is None or use_of_order(other, dim) else None
    return None


def _use_of_calendar(body: Body, statements: Statements, dim: str) -> str | None:
    """Labels that plainly tell time may only be groups, however the model is written. So it must stay the same with
    its inner levels reversed. The first and the last stay, since either may be a reference.
    """
    axis = statements.axes[dim]
    size = len(axis.levels)
    is_by_row = any(map(axis.is_listed_by, axis.codes))
    has_values_by_level = not is_by_row and any(size in array.shape for array in body.arguments.arrays.values())
    if size < 4 or has_values_by_level or not all(map(_CALENDAR.fullmatch, axis.levels)):
        return None
    order = np.r_[0, np.arange(size - 2, 0, -1), size - 1]
    if (other := _reordered(body, dim, axis.levels[order])) is None:
        return None
    values = probe(statements, -1, spread=0.3)
    values |= {
        name: np.array(2) for name, site in statements.sites.items() if site.support.is_discrete and not site.shape
    }
    ways = [_rearrangements(value, statements.dims.get(name, ()), dim, order) for name, value in values.items()]
    own = sums_of_factors(statements, values)
    for tried, moved in enumerate(itertools.product(*ways)):
        sums = sums_of_factors(other, dict(zip(values, moved, strict=True)))
        if tried == _MOST_TRIES or np.allclose(own, sums, 1e-9, 1e-12, equal_nan=True):
            return None
    return "the model depends on that order"


def _rearrangements(value: HostArray, dims: tuple[str, ...], dim: str, order: HostArray) -> list[HostArray]:
    """What the value of a site may become when the levels take this order."""
    if dim in dims:
        return [value.take(order, dims.index(dim))]
    orders = (order, order[1:] - 1, order[:-1])
    return [value.take(each, k) for k, length in enumerate(value.shape) for each in orders if len(each) == length] + [
        value
    ]


def is_accidental(axis: Axis) -> bool:
    return axis.is_alphabetical and not sorts_by_meaning(axis.levels)


def use_of_order(statements: Statements, dim: str) -> str | None:
    """In words, how the model depends on the order of the levels as on time or a scale."""
    axis = statements.axes[dim]
    roots = [factor.terms for factor in statements.factors.values()]
    nodes = ordered([*roots, *statements.deterministics.values()])
    for series in _series(statements, nodes):
        if 0 <= len(axis.levels) - series.node.shape[series.axis] <= _MOST_LAG and _runs_along(
            series, statements, dim, nodes
        ):
            return series.words
    return _use_as_numbers(statements, axis, nodes)


def _series(statements: Statements, nodes: list[Node]) -> Iterator[_Series]:
    for name, node in statements.quantities.items():
        if (factor := statements.factors.get(name)) is None:
            continue
        if steps_of(name) in statements.factors or issubclass(factor.family, _WALKS):
            yield _Series(node, len(factor.shape), f"'{name}' takes its steps in that order")
        elif name in statements.sites and _is_sorted(statements.sites[name]):
            yield _Series(node, len(node.shape) - 1, f"'{name}' rises in that order")
    for node in nodes:
        if node.op in RUNNING:
            yield _Series(node, node.params["axis"], f"a {node.op} runs in that order")
        elif (
            node.op == "output" and node.inputs[0].op == "scan" and node.shape[:1] == (node.inputs[0].params["length"],)
        ):
            yield _Series(node, 0, "a scan runs in that order")
        elif (axis := _axis_without(node, -1)) is not None:
            later = (each for each in nodes if each.inputs[:1] == node.inputs[:1] and _axis_without(each, 0) == axis)
            padded = (each for each in nodes if each.op == "join" and each.inputs[-1] is build.flatten(node))
            if any(later) or any(padded):
                yield _Series(node.inputs[0], axis, "each level is tied to the one before it")


def _axis_without(node: Node, end: int) -> int | None:
    """That along which the node is `x[1:]`, for the end 0, or `x[:-1]`."""
    if node.op != "take" or (taken := build.sources(node)) is None:
        return None
    shape = node.inputs[0].shape
    for axis, length in enumerate(shape):
        is_one_short = length > 2 and node.size * length == node.inputs[0].size * (length - 1)
        if is_one_short and np.array_equal(taken.ravel(), np.delete(positions(shape), end, axis).ravel()):
            return axis
    return None


def _runs_along(series: _Series, statements: Statements, dim: str, nodes: list[Node]) -> bool:
    """By the names of its sites' axes, or else by whether the codes pick from it."""
    for name, node in statements.quantities.items():
        is_source = node is series.node or (name in series.node.reads and len(node.shape) == len(series.node.shape))
        is_as_long = is_source and node.shape[series.axis] == series.node.shape[series.axis]
        if is_as_long and (own := statements.dims[name][series.axis]) in statements.axes:
            return own == dim
    size, below = len(statements.axes[dim].levels), {series.node}
    for node in nodes:
        if below.intersection(node.inputs):
            below.add(node)
            if node.op == "take" and node.inputs[1].is_constant and node.inputs[0].shape:
                source, codes = node.inputs[0], statements.axes[dim].codes
                places = np.unravel_index(compact(node.inputs[1].value).ravel(), source.shape)
                along = places[min(series.axis, len(places) - 1)]
                if size in source.shape and any(np.array_equal(along, each.ravel()) for each in codes):
                    return True
    return False


def _use_as_numbers(statements: Statements, axis: Axis, nodes: list[Node]) -> str | None:
    codes = [each.ravel() for each in axis.codes if each.size > 1]
    for name, node in statements.observed.items():
        if node.is_constant and any(np.array_equal(node.value.ravel(), each) for each in codes):
            factor = statements.factors[name]
            cuts = [
                each for each in _series(statements, ordered([factor.terms])) if each.node.reads & factor.terms.reads
            ]
            is_ordinal = "Ordered" in factor.family.__name__ or any(
                abs(each.node.shape[each.axis] - len(axis.levels)) == 1 for each in cuts
            )
            if is_ordinal or (len(axis.levels) > 2 and not issubclass(factor.family, _UNORDERED)):
                return f"'{name}' takes that for the order of its outcomes"
            return None
    may_be_counted = all(_CALENDAR.fullmatch(label) or re.search(r"\d", label) for label in axis.levels.astype(str))
    follows = _is_linear_in if may_be_counted else np.array_equal
    constants = [compact(node.value).ravel() for node in nodes if node.is_constant and node.dtype == np.float64]
    if len(axis.levels) > 2 and any(follows(values, each) for values in constants for each in codes):
        return "their codes are used as numbers"
    return None


def _is_linear_in(values: HostArray, codes: HostArray) -> bool:
    if len(values) != len(codes) or len(np.unique(codes)) < 3:
        return False
    return bool(abs(np.corrcoef(values, codes)[0, 1]) > 1 - 1e-12)


def _is_sorted(site: Site) -> bool:
    return isinstance(site.support.joint, _SORTED)
