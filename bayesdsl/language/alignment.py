"""The order of an axis's levels, which the body relies on whenever it matches arrays by position.

`aligned` keeps each value with its label, where data have a value for each level. `check_order` refuses text labels
whose alphabetical order stands in for the order of time or of a scale.
"""

import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as nd
import pandas as pd
from numpyro.distributions import constraints

from bayesdsl.errors import ModelError
from bayesdsl.graph import build
from bayesdsl.graph.node import Node, ordered
from bayesdsl.graph.operations import RUNNING, Lookup
from bayesdsl.language.axes import shifting_the_list_of
from bayesdsl.language.binding import is_rows
from bayesdsl.language.checks import probe, sums_of_factors
from bayesdsl.language.columns import as_labels
from bayesdsl.language.frames import Table
from bayesdsl.language.perturbation_checks import is_same_model
from bayesdsl.language.running import Body
from bayesdsl.language.series import is_row_numbers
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


def aligned(body: Body, statements: Statements, lookups: Sequence[Lookup]) -> Body:
    """The same body, unless its data or its levels must take another order."""
    for dim in [dim for dim, axis in statements.axes.items() if axis.codes]:
        _refuse_other_labels(body, dim, statements.axes[dim], lookups)
        for step in (_Alignment.with_tables_in_order, _Alignment.with_levels_in_order):
            if (other := step(_Alignment(body, statements, dim))) is not body:
                body, statements = other, trace(other)[0]
    return body


def check_order(body: Body, statements: Statements) -> None:
    for dim, axis in statements.axes.items():
        if _is_accidental(axis) and (
            use := _sure_use(body, statements, dim) or _use_of_calendar(body, statements, dim)
        ):
            raise ModelError(
                f"The levels of '{dim}' are text, so they are sorted in the order of the alphabet, "
                f"{axis.levels[:4].tolist()}, and {use}. That is unlikely to be the order that you mean. Convert the "
                "labels to dates or numbers, or list them in the right order in levels= of bd.index."
            )


class _Sequence(NamedTuple):
    """An array whose elements follow one another along an axis."""

    node: Node
    axis: int
    words: str


def _reordered(body: Body, dim: str, levels: pd.Index) -> Statements | None:
    with contextlib.suppress(ModelError):
        return trace(dataclasses.replace(body, levels={**body.levels, dim: levels}))[0]
    return None


def _sure_use(body: Body, statements: Statements, dim: str) -> str | None:
    """Other data may equal the codes by chance. They do not follow them into another order."""
    if use := _use_of_order(statements, dim):
        levels = statements.axes[dim].levels
        other = _reordered(body, dim, levels[np.r_[1, 0, np.arange(len(levels))[:1:-1]]])
        return use if other is None or _use_of_order(other, dim) else None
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
    moved = [value.take(each, k) for k, length in enumerate(value.shape) for each in orders if len(each) == length]
    return [*moved, value]


def _is_accidental(axis: Axis) -> bool:
    return axis.is_alphabetical and not sorts_by_meaning(axis.levels)


def _use_of_order(statements: Statements, dim: str) -> str | None:
    """In words, how the model depends on the order of the levels as on time or a scale."""
    axis = statements.axes[dim]
    roots = [factor.terms for factor in statements.factors.values()]
    nodes = ordered([*roots, *statements.deterministics.values()])
    for sequence in _sequences(statements, nodes):
        lag = len(axis.levels) - sequence.node.shape[sequence.axis]
        if 0 <= lag <= _MOST_LAG and _runs_along(sequence, statements, dim, nodes):
            return sequence.words
    return _use_as_numbers(statements, axis, nodes)


def _sequences(statements: Statements, nodes: list[Node]) -> Iterator[_Sequence]:
    for name, node in statements.quantities.items():
        if (factor := statements.factors.get(name)) is None:
            continue
        if steps_of(name) in statements.factors or issubclass(factor.family, _WALKS):
            yield _Sequence(node, len(factor.shape), f"'{name}' takes its steps in that order")
        elif name in statements.sites and _is_sorted(statements.sites[name]):
            yield _Sequence(node, len(node.shape) - 1, f"'{name}' rises in that order")
    for node in nodes:
        if node.op in RUNNING:
            yield _Sequence(node, node.params["axis"], f"a {node.op} runs in that order")
        elif (
            node.op == "output" and node.inputs[0].op == "scan" and node.shape[:1] == (node.inputs[0].params["length"],)
        ):
            yield _Sequence(node, 0, "a scan runs in that order")
        elif (axis := _axis_without(node, -1)) is not None:
            later = (each for each in nodes if each.inputs[:1] == node.inputs[:1] and _axis_without(each, 0) == axis)
            padded = (each for each in nodes if each.op == "join" and each.inputs[-1] is build.flatten(node))
            if any(later) or any(padded):
                yield _Sequence(node.inputs[0], axis, "each level is tied to the one before it")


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


def _runs_along(sequence: _Sequence, statements: Statements, dim: str, nodes: list[Node]) -> bool:
    """By the names of its sites' axes, or else by whether the codes pick from it."""
    for name, node in statements.quantities.items():
        is_source = node is sequence.node or (
            name in sequence.node.reads and len(node.shape) == len(sequence.node.shape)
        )
        is_as_long = is_source and node.shape[sequence.axis] == sequence.node.shape[sequence.axis]
        if is_as_long and (own := statements.dims[name][sequence.axis]) in statements.axes:
            return own == dim
    size, below = len(statements.axes[dim].levels), {sequence.node}
    for node in nodes:
        if below.intersection(node.inputs):
            below.add(node)
            if node.op == "take" and node.inputs[1].is_constant and node.inputs[0].shape:
                source, codes = node.inputs[0], statements.axes[dim].codes
                places = np.unravel_index(compact(node.inputs[1].value).ravel(), source.shape)
                along = places[min(sequence.axis, len(places) - 1)]
                if size in source.shape and any(np.array_equal(along, each.ravel()) for each in codes):
                    return True
    return False


def _use_as_numbers(statements: Statements, axis: Axis, nodes: list[Node]) -> str | None:
    codes = [each.ravel() for each in axis.codes if each.size > 1]
    for name, node in statements.observed.items():
        if node.is_constant and any(np.array_equal(node.value.ravel(), each) for each in codes):
            factor = statements.factors[name]
            cuts = [
                each for each in _sequences(statements, ordered([factor.terms])) if each.node.reads & factor.terms.reads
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


def _refuse_other_labels(body: Body, dim: str, axis: Axis, lookups: Sequence[Lookup]) -> None:
    """A table that is about the levels, and has other labels too, cannot be read by their codes."""
    for name, table in body.arguments.tables.items():
        index = table.index
        if index is None or index.nlevels > 1 or is_row_numbers(index) or not index.is_unique:
            continue
        has, is_text = axis.levels.isin(index), index.inferred_type == "string"
        if len(index) == len(has) and is_text and 0.5 <= has.mean() < 1:
            raise ModelError(
                f"'{name}' is indexed by the levels of '{dim}', but has {index[~index.isin(axis.levels)][0]!r} and "
                f"lacks {axis.levels[~has][0]!r}. Correct the index of '{name}' so that it has one row for each level."
            )
        if len(index) > len(has) and has.all() and not index[: len(has)].equals(axis.levels):
            uses = [each for each in lookups if each.size == len(index) and each.labels.is_constant]
            if uses := [u for u in uses if any(np.array_equal(u.labels.value.ravel(), c.ravel()) for c in axis.codes)]:
                raise ModelError(
                    f"'{name}' has {len(index):,} labels, but '{dim}' has only {len(has):,} levels, so indexing "
                    f"'{name}' by their codes would pick the wrong rows, at {uses[0].line}. Give levels={name}.index "
                    "in bd.index."
                )


@dataclass(frozen=True)
class _Alignment:
    body: Body
    statements: Statements
    dim: str

    @property
    def axis(self) -> Axis:
        return self.statements.axes[self.dim]

    @functools.cached_property
    def listing(self) -> HostArray | None:
        """The codes of labels that name each level once, if in another order than the axis has."""
        lists = [codes for codes in self.axis.codes if self.axis.is_listed_by(codes)]
        return next((codes for codes in lists if (np.diff(codes) < 0).any()), None)

    @functools.cached_property
    def uses_listing(self) -> bool:
        with contextlib.suppress(ModelError), shifting_the_list_of(self.dim):
            return not is_same_model(self.statements, trace(self.body)[0])
        return True

    def with_tables_in_order(self) -> Body:
        """A Series or a frame that is indexed by the levels follows them, and so do columns that are named for them."""
        levels, tables = self.axis.levels, {}
        for name, table in self.body.arguments.tables.items():
            index, columns = table.index, _column_labels(table)
            if index is not None and self._is_by_level(name, index) and not index.equals(self._order):
                table = tables[name] = table.in_rows(index.get_indexer(self._order))
            if self.listing is None and self._has_levels(columns) and not columns.equals(levels):
                tables[name] = table.in_columns(columns.get_indexer(levels))
        if not tables:
            return self.body
        if others := [name for name in self._unlabelled(with_series=True) if name not in tables]:
            raise ModelError(
                f"'{next(iter(tables))}' lists the levels of '{self.dim}' in a different order from the axis. "
                f"'{others[0]}' has the same length but no labels, so there is no way to tell which of the two orders "
                "it follows. Give both the same index, or put both in the order of the levels, which begin "
                f"{levels[:4].tolist()}."
            )
        return replace(self.body, arguments=self.body.arguments.with_parts(tables.get))

    @property
    def _order(self) -> pd.Index:
        """Where each level has one row, a table follows those rows if the body does, or if the levels can."""
        follows_rows = self.listing is not None and (self._may_move_levels or self.uses_listing)
        return self.axis.levels[self.listing] if follows_rows else self.axis.levels

    @functools.cached_property
    def _may_move_levels(self) -> bool:
        axis = self.axis
        return not axis.has_given_order and (_is_accidental(axis) or not _use_of_order(self.statements, self.dim))

    def _has_levels(self, labels: pd.Index) -> bool:
        """Each once, and not in the order of another axis that has them too."""
        others = (axis.levels for dim, axis in self.statements.axes.items() if dim != self.dim)
        is_as_many = len(labels) == len(self.axis.levels) and labels.nlevels == 1 and labels.is_unique
        return is_as_many and labels.isin(self.axis.levels).all() and not any(map(labels.equals, others))

    def _is_by_level(self, name: str, index: pd.Index) -> bool:
        if not self._has_levels(index) or not is_row_numbers(index):
            return self._has_levels(index)
        if any(codes.shape[:1] == index.shape for axis in self.statements.axes.values() for codes in axis.codes):
            return False
        if index.min() == 0 and not index.equals(self.axis.levels):
            raise ModelError(
                f"The index of '{name}' begins {index[:4].tolist()}. These could be the levels of '{self.dim}', or row "
                f"numbers left over from sorting. If they are levels, pass {name}.rename_axis({self.dim!r}). If they "
                f"are row numbers, pass {name}.reset_index(drop=True)."
            )
        return True

    def with_levels_in_order(self) -> Body:
        """With one row for each level, a body may take row k for level k. Then the levels must follow the rows."""
        if self.listing is None:
            return self.body
        labels, is_given = self.axis.levels[self.listing], self.axis.has_given_order
        if plain := self._unlabelled(with_series=False):  # they may be in the order of the levels already
            if is_given or self.uses_listing:
                return self.body
            raise self._refusal(labels, plain[0])
        tables, by_rows = self._sorted_tables(labels), replace(self.body, levels={**self.body.levels, self.dim: labels})
        names_columns = any(_column_labels(table).equals(labels) for table in self.body.arguments.tables.values())
        if self._may_move_levels and (names_columns or self._has_unlabelled_outcome) and not self.uses_listing:
            return by_rows
        if not tables or self._is_unmoved_by(tables):
            return self.body
        is_text = labels.inferred_type == "string"
        if self.uses_listing and (is_given if is_text else labels.is_monotonic_decreasing):  # the rows may be a series
            return self.body
        if self._may_move_levels:
            return by_rows
        if is_given or self.uses_listing:
            raise self._refusal(labels, next(iter(tables)))
        return replace(self.body, arguments=self.body.arguments.with_parts(tables.get))

    @property
    def _has_unlabelled_outcome(self) -> bool:
        """Whoever reads its draws takes them to be in the order of the rows."""
        outcomes = [(name, site.shape) for name, site in self.statements.sites.items() if site.is_outcome]
        return any(
            len(self.axis.levels) in shape and self.dim not in self.statements.dims[name] for name, shape in outcomes
        )

    def _refusal(self, labels: pd.Index, name: str) -> ModelError:
        return ModelError(
            f"The labels of '{self.dim}' begin {labels[:4].tolist()}, but bd.index puts its levels in the order "
            f"{self.axis.levels[:4].tolist()}. '{name}' has a value for each level and is matched by position, so its "
            f"values could go to the wrong levels. Give levels= in bd.index, in the order that '{name}' has."
        )

    def _unlabelled(self, *, with_series: bool) -> list[str]:
        """The arrays that could have a value for each level, and have no index to tell in which order."""

        def kept(_: str, part: Any) -> Any:
            is_kept = not isinstance(part, Table) or (with_series and part.is_series and _is_by_position(part))
            return part if is_kept else None

        labels = self.axis.levels if self.listing is None else self.axis.levels[self.listing]
        return [
            name
            for name, array in self.body.arguments.with_parts(kept).arrays.items()
            if len(labels) in array.shape and not (array.ndim == 1 and as_labels(array).equals(labels))
        ]

    def _sorted_tables(self, labels: pd.Index) -> dict[str, Table]:
        """Those whose rows or columns go with these labels, put in the order of the levels."""
        order, found = labels.get_indexer(self.axis.levels), {}
        for name, table in self.body.arguments.tables.items():
            if len(table) == len(labels) and (_is_by_position(table) or not self.axis.levels.equals(table.index)):
                table = found[name] = table.in_rows(order)
            if _column_labels(table).equals(labels):
                found[name] = table.in_columns(order)
        return found

    def _is_unmoved_by(self, tables: dict[str, Table]) -> bool:
        """Whether the model is the same with these tables, and with its lists of labels sorted too."""
        order = np.argsort(np.asarray(self.listing))

        def change(name: str, part: Any) -> Any:
            if not is_rows(part) or np.shape(part) != order.shape:
                return tables.get(name, part)
            return part[order] if isinstance(part, np.ndarray) else type(part)(part[k] for k in order)

        with contextlib.suppress(ModelError):
            other = trace(replace(self.body, arguments=self.body.arguments.with_parts(change)))[0]
            return bool(np.allclose(self._sums(self.statements), self._sums(other), 1e-9, 1e-12, equal_nan=True))
        return True

    def _sums(self, statements: Statements) -> list[float]:
        """Of each factor, at a point where the sites on the axis differ by level, and no others differ by row."""
        values, spread = probe(statements, -1), probe(statements, -1, spread=0.01)
        values |= {name: spread[name] for name in values if self.dim in statements.dims.get(name, ())}
        return sums_of_factors(statements, values)


def _is_by_position(table: Table) -> bool:
    return table.index is None or is_row_numbers(table.index)


def _column_labels(table: Table) -> pd.Index:
    """Of a frame that may serve as a matrix. Mere numbers from 0 are none."""
    labels = pd.Index(list(table.columns) if table.is_numeric and not table.is_series else [], tupleize_cols=False)
    return labels[:0] if labels.equals(pd.RangeIndex(len(labels))) else as_labels(labels)
