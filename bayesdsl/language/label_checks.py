"""Labels out of range, which JAX would clamp, wrap or drop without a word. They may stand where nothing reads them."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bayesdsl.errors import ModelError
from bayesdsl.graph import build
from bayesdsl.graph.bounds import Range, bounds
from bayesdsl.graph.evaluate import evaluate_on_host
from bayesdsl.graph.node import Node, constant, ordered
from bayesdsl.graph.operations import Lookup
from bayesdsl.language.binding import is_rows
from bayesdsl.language.checks import probe, rows_in_words
from bayesdsl.language.data import STAND_INS
from bayesdsl.language.perturbation_checks import Written, as_written, change_matters, matters, with_argument
from bayesdsl.language.running import Body, failing_line
from bayesdsl.language.statements import Statements, ranges
from bayesdsl.language.text import argument_in_words
from bayesdsl.language.tracing import trace
from bayesdsl.numerics.arrays import HostArray

_KEEP_BOUNDS_TIGHT = {
    "reshape", "broadcast", "join", "add", "sub", "neg", "mul", "div", "floor", "convert_element_type",
}  # fmt: skip
_FAR_BELOW = -1_000_000_007
_NUMBERS_TO_TRY, _FEWEST_TRIES, _MOST_TRIES = 100_000, 24, 100
_MOST_CASES = 8


def check_labels(body: Body, statements: Statements, lookups: Sequence[Lookup], derived: Sequence[HostArray]) -> None:
    """`lookups` are those of the trace, and `derived` the integer arrays that NumPy computed from the arguments."""
    checker = _Checker(body, statements, derived)
    for lookup in dict.fromkeys([*checker.written, *map(_in_64_bits, lookups)]):
        if lookup.labels.is_constant:
            checker.check_known(lookup)
        else:
            checker.check_unknown(lookup)
    for name, array in body.arguments.arrays.items():
        for rows in _negative_rows(array, derived):
            _check_python_indexing(body, statements, name, rows)


def _in_64_bits(lookup: Lookup) -> Lookup:
    labels = lookup.labels
    return dataclasses.replace(lookup, labels=constant(labels.value.astype(np.int64))) if labels.is_constant else lookup


class _Checker:
    def __init__(self, body: Body, statements: Statements, derived: Sequence[HostArray]) -> None:
        self._body, self._statements, self._derived = body, statements, derived
        self._without = functools.cache(self._lookups_with_changed)
        self.written = self._lookups(body)

    def _lookups(self, body: Body) -> list[Lookup]:
        """As they were written. A trace has wrapped the negative labels, and does not look into loops and branches."""
        run = as_written(body, self._statements, is_scored=False)
        return [*(lookup for lookup, _ in self._of_jax(run) or ()), *run.watch.bad_lookups]

    def _of_jax(self, run: Written, held: dict[str, HostArray] | None = None) -> list[tuple[Lookup, Any]] | None:
        with contextlib.suppress(TypeError, ValueError, NotImplementedError):  # unfolded, it may hold a random key
            return list(run.traced.lookups(self._unwrapped if run.is_folded else None, held))
        return None

    def _unwrapped(self, used: HostArray, size: int) -> HostArray:
        """Where JAX has wrapped negative labels already, the data are searched for the array that was used."""
        matches = [
            array.reshape(used.shape)
            for array in (*self._body.arguments.arrays.values(), *self._derived)
            if array.dtype.kind == "i"
            and array.size == used.size
            and np.array_equal(np.where(array < 0, array + size, array).ravel(), used.ravel())
        ]
        return min(matches, key=lambda match: bool((match < 0).any()), default=used)

    @functools.cached_property
    def _ranges(self) -> dict[str, Range]:
        return ranges(self._statements.sites)

    @functools.cached_property
    def _scored(self) -> Written:
        return as_written(self._body, self._statements, is_scored=True)

    @functools.cached_property
    def _bad_lookups_of_jax(self) -> list[tuple[Lookup, Any]]:
        return [pair for pair in self._of_jax(self._scored) or () if pair[0].labels.is_constant]

    @functools.cached_property
    def _bad_lookups_of_numpy_matter(self) -> bool:
        runs = (as_written(self._body, self._statements, is_scored=True, stand_in=k) for k in range(STAND_INS))
        try:
            return matters(self._scored.traced.changes(run.traced for run in runs), self._statements)
        except ModelError:
            return True

    def check_known(self, lookup: Lookup) -> None:
        if not lookup.out_of_range.any() or self._is_meant(lookup):
            return
        if lookup in self._scored.watch.bad_lookups:
            is_harmful = self._bad_lookups_of_numpy_matter
        else:
            same = [reached for each, reached in self._bad_lookups_of_jax if each == lookup]
            same = same or [reached for each, reached in self._bad_lookups_of_jax if _are_alike(each, lookup)]
            is_harmful = not same or any(matters(reached(), self._statements) for reached in same)
        if is_harmful:
            raise _refusal(lookup, self._sources(lookup))

    def _is_meant(self, lookup: Lookup) -> bool:
        labels, leaves = lookup.labels.value, self._body.arguments.leaves
        if lookup.may_skip:  # `one_hot` may leave out the first level or the last, but then no other column is empty
            is_raw = any(np.array_equal(array, labels) for array in self._body.arguments.arrays.values())
            return bool((labels == 0).any()) and not (is_raw and labels.min() < 0)
        # The code itself may count from the end, as in x[jnp.arange(n) - 1], or write past it in a loop's last turn.
        is_idiom = labels.min() >= -lookup.size and (labels.max() < lookup.size or lookup.is_write)
        is_data = any(np.array_equal(each, labels) for each in (*self._body.arguments.arrays.values(), *self._derived))
        return is_idiom and not is_data and not self._moves_with(lookup, frozenset(leaves))

    def _sources(self, lookup: Lookup) -> list[str]:
        arguments = self._body.arguments
        same = [name for name, array in arguments.arrays.items() if np.array_equal(array, lookup.labels.value)]
        if same or lookup not in self.written:
            return same[:1]
        return [name for name in arguments.leaves if self._moves_with(lookup, frozenset([name]))]

    def _moves_with(self, lookup: Lookup, names: frozenset[str]) -> bool:
        """Whether the labels come from these arguments, through whatever code. Their number may."""

        def stays(other: Lookup) -> bool:
            is_resized = (other.size, other.labels.shape) != (lookup.size, lookup.labels.shape)
            return other.line == lookup.line and (is_resized or other.labels is lookup.labels)

        trials = (self._without(names, change) for change in (_rolled, _raised))
        return any(found is not None and not any(map(stays, found)) for found in trials)

    def _lookups_with_changed(self, names: Collection[str], change: Any) -> list[Lookup] | None:
        arguments = self._body.arguments.changed(
            lambda name, leaf: change(leaf) if name in names and is_rows(leaf) else leaf
        )
        with contextlib.suppress(Exception):  # these data may not suit the body
            return self._lookups(dataclasses.replace(self._body, arguments=arguments))
        return None

    def check_unknown(self, lookup: Lookup) -> None:
        lookup, statements = dataclasses.replace(lookup, labels=_before_wrapping(lookup.labels)), self._statements
        if not lookup.labels.reads <= statements.sites.keys():
            return
        low, high = _ends(lookup.labels, statements, self._ranges)
        if (low >= 0 and high < lookup.size) or (lookup.may_skip and low <= 0):
            return
        cases = _cases_out_of_range(lookup, statements)
        if _has_tight_bounds(lookup.labels, statements):
            is_harmful = not cases or any(self._is_unguarded(lookup, held) is not False for held in cases)
        else:  # the bounds may never be reached, so it takes a case that the priors allow
            harmful = (held for held in cases if _is_possible(held, statements) and self._is_unguarded(lookup, held))
            case = next(harmful, {})
            if is_harmful := bool(case):
                (labels,) = evaluate_on_host([lookup.labels], case)
                low, high = labels.min(), labels.max()
        if is_harmful:
            raise ModelError(
                f"The unknown {' with '.join(map(repr, sorted(lookup.labels.reads)))} gives labels from {low:g} to "
                f"{high:g} for an array of {lookup.size}, at {lookup.line}. An index into that array must be from 0 to "
                f"{lookup.size - 1}, so change the prior or the length of the array."
            )

    def _is_unguarded(self, lookup: Lookup, held: dict[str, HostArray]) -> bool | None:
        """With some sites held. `where(z > 0, a[z - 1], 0)` is guarded. None if that cannot be told."""
        if (found := self._of_jax(self._scored, held)) is None:
            return None
        same = [(each, reached) for each, reached in found if _are_alike(each, lookup)]
        if any(matters(reached(), self._statements) for each, reached in same if each.labels.is_constant):
            return True
        return False if any(each.labels.is_constant for each, _ in same) or not same else None


def _ends(labels: Node, statements: Statements, of_sites: Mapping[str, Range]) -> tuple[float, float]:
    reach = {name: of_sites[name] for name in labels.reads}
    for name in labels.reads:
        if not statements.sites[name].support.is_discrete:  # its ends have no mass
            low, high = reach[name]
            margin = np.nan_to_num(1e-9 * (high - low), posinf=0)
            reach[name] = low + margin, high - margin
    low, high = bounds(labels, reach)
    return low.min(), high.max()


def _is_possible(held: dict[str, HostArray], statements: Statements) -> bool:
    factors = [each for each in statements.factors.values() if each.role != "likelihood"]
    terms = [each.terms for each in factors if not each.terms.reads.isdisjoint(held)]
    return all(np.isfinite(each).all() for each in evaluate_on_host(terms, probe(statements) | held))


def _are_alike(first: Lookup, second: Lookup) -> bool:
    return first.size == second.size and first.line == second.line


def _rolled(rows: Any) -> Any:
    return np.roll(rows, 1, axis=0) if isinstance(rows, np.ndarray) else rows[1:] + rows[:1]


def _raised(rows: Any) -> Any:
    return rows + 1 if isinstance(rows, np.ndarray) and rows.dtype.kind in "if" else rows


def _cases_out_of_range(lookup: Lookup, statements: Statements) -> list[dict[str, HostArray]]:
    """Values of discrete sites, nearest to the range first: alike in all elements, and mixed."""
    sites, reach = {name: statements.sites[name] for name in sorted(lookup.labels.reads)}, ranges(statements.sites)
    if not all(site.support.is_discrete for site in sites.values()):
        return []
    rng, cases = np.random.default_rng(0), {}
    for turn in range(int(np.clip(_NUMBERS_TO_TRY // max(lookup.labels.size, 1), _FEWEST_TRIES, _MOST_TRIES))):
        held = {}
        for name, site in sites.items():
            low, high = reach[name]
            ends = [end for end in (0, lookup.size, low.min(), high.max()) if np.isfinite(end)]
            values = rng.choice(np.add.outer(ends, np.arange(-2, 3)).ravel(), site.shape if turn % 2 else ())
            held[name] = np.broadcast_to(np.clip(values, low, high), site.shape).astype(site.variable.dtype)
        (labels,) = evaluate_on_host([lookup.labels], held)
        if (excess := np.maximum(-labels, labels + 1 - lookup.size).max()) > 0:
            cases[excess, labels.min() < 0, turn % 2 and 1 + turn % 6] = held
    return [cases[key] for key in sorted(cases)[:_MOST_CASES]]


def _refusal(lookup: Lookup, names: Sequence[str]) -> ModelError:
    labels = lookup.labels.value
    for axis in range(labels.ndim if labels.ndim > 1 else 0):  # undo broadcasting
        first = labels.take([0], axis)
        labels = first if (labels == first).all() else labels
    labels = np.squeeze(labels)
    outside = (labels < 0) | (labels >= lookup.size)
    named = " and ".join(map(argument_in_words, names))
    rows = f", in {rows_in_words(outside)}," if labels.ndim else ""
    return ModelError(
        f"The label {labels[outside][0]} of {named or 'an index'}{rows} is out of range for an array of {lookup.size}, "
        f"at {lookup.line}. Labels count from 0 to {lookup.size - 1}. If yours start at 1, as in R, subtract 1 or use "
        f"bd.index. If they are meant to wrap around, write % {lookup.size}."
    )


def _negative_rows(array: HostArray, derived: Sequence[HostArray]) -> Iterator[HostArray]:
    """The argument, or the argument less a number, where that has one negative value, such as -1 for "none"."""
    if array.dtype.kind == "i" and array.size:
        shifts = {0} | {int((each - array).max()) for each in derived if _is_shift(each, array) and each.min() == -1}
        yield from (each for each in (array + shift for shift in shifts) if np.unique(each[each < 0]).size == 1)


def _is_shift(first: HostArray, second: HostArray) -> bool:
    return first.shape == second.shape and not np.ptp(first - second)


def _check_python_indexing(body: Body, statements: Statements, name: str, labels: HostArray) -> None:
    """NumPy and Python wrap negative labels unseen, as in `np.eye(3)[g]`, but complain of one that is far too low."""
    array, rows = body.arguments.arrays[name], labels < 0
    try:
        _, lookups = trace(with_argument(body, name, array + rows * (_FAR_BELOW - labels)))
    except ModelError as error:
        cause = error.__cause__
        found = re.search(rf"index {_FAR_BELOW} .* size (\d+)", str(cause)) if isinstance(cause, IndexError) else None
        others = (array - rows * (labels + k) for k in range(1, min(int(found[1]), STAND_INS) + 1)) if found else ()
        lines = [failing_line(cause)] if found and cause and change_matters(body, statements, name, others) else []
    else:
        lines = [each.line for each in lookups if each.labels.size == 1 and each.labels.equals(_FAR_BELOW + each.size)]
    if lines:
        raise ModelError(
            f"The label {labels[rows][0]} of '{name}', in {rows_in_words(rows)}, is negative, at {lines[0]}, so it "
            "would pick from the end of the array. Labels count from 0, so correct or drop those rows. If they are "
            "meant to wrap around, take them modulo the length with %."
        )


def _has_tight_bounds(labels: Node, statements: Statements) -> bool:
    """Whether the labels reach their bounds: no site counts twice, and none limits another."""
    for node in ordered([labels]):
        is_selection = node.op == "take" and node.inputs[1].is_constant
        if node.inputs and node.op not in _KEEP_BOUNDS_TIGHT and not is_selection:
            return False
        if sum(len(source.reads) for source in node.inputs) > len(node.reads):
            return False
    return len(labels.reads) == 1 or all(statements.factors[name].terms.reads <= {name} for name in labels.reads)


def _before_wrapping(labels: Node) -> Node:
    while build.sources(labels) is not None and labels.inputs[0].size <= labels.size:
        labels = labels.inputs[0]
    while labels.op == "reshape" or (labels.op == "convert_element_type" and labels.inputs[0].dtype.kind == "i"):
        labels = labels.inputs[0]
    if labels.op == "select_n" and labels.inputs[0].op == "lt" and labels.inputs[-1].op == "add":
        return labels.inputs[1]
    return labels
