"""Partial evaluation, element by element: what is left of a node once some discrete variables have known values.

Each element that is asked for has values of its own, so one pass covers every state of every row. What is left is a
constant or an expression in the other variables. Expressions of one form share a `_Form`, which later becomes one
vector operation, and equal ones share a key, so that each is computed once however many rows and states have it.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import sparse

from bayesdsl.graph import build
from bayesdsl.graph.bounds import Bounds, Range
from bayesdsl.graph.evaluate import substitute
from bayesdsl.graph.jacobian import reach
from bayesdsl.graph.jaxprs import apply
from bayesdsl.graph.matrix import TooLargeError
from bayesdsl.graph.node import Node, constant, ordered, variable
from bayesdsl.graph.operations import contraction_layout
from bayesdsl.numerics.arrays import Array, HostArray, positions

_FOLDS = {
    "reduce_sum": (jnp.add, 0), "cumsum": (jnp.add, 0), "matvec": (jnp.add, 0), "dot_general": (jnp.add, 0),
    "reduce_prod": (jnp.multiply, 1), "cumprod": (jnp.multiply, 1),
    "reduce_max": (jnp.maximum, -np.inf), "cummax": (jnp.maximum, -np.inf),
    "reduce_min": (jnp.minimum, np.inf), "cummin": (jnp.minimum, np.inf),
    "reduce_and": (jnp.logical_and, 1), "reduce_or": (jnp.logical_or, 0),
}  # fmt: skip
_MOST_FORMS = 1000
_MOST_ELEMENTS = 1e8  # in all, which take about two seconds

Known = Callable[[str, HostArray], HostArray]
"""The values of a variable at some flat places. Their last axis runs over the elements that were asked for."""


class OpaqueError(Exception):
    """The variables are read in a way that cannot be followed element by element."""


@dataclass(frozen=True)
class Elements:
    """Scalar expressions. Two are equal if their forms and keys are."""

    forms: HostArray
    """0 for a constant."""
    keys: HostArray
    """The bits of a constant, the place of an element in a node, or a hash of the keys of the operands."""

    @classmethod
    def of_numbers(cls, numbers: HostArray) -> "Elements":
        return cls(np.zeros(numbers.shape, np.int64), (numbers + 0.0).astype(float).view(np.uint64))

    @classmethod
    def joined(cls, parts: Sequence["Elements"]) -> "Elements":
        return cls(np.concatenate([each.forms for each in parts]), np.concatenate([each.keys for each in parts]))

    @property
    def numbers(self) -> HostArray:
        """They mean something only for the constants."""
        return self.keys.view(float)

    def __getitem__(self, index: HostArray | int | slice) -> "Elements":
        return Elements(self.forms[index], self.keys[index])

    def where(self, keeps: HostArray, other: "Elements") -> "Elements":
        return Elements(np.where(keeps, self.forms, other.forms), np.where(keeps, self.keys, other.keys))


@dataclass(eq=False)
class _Form:
    """An operation on operands of given forms; or, with no operands, the elements of a node."""

    node: Node
    operands: tuple[int, ...]
    is_spread: bool
    """It read the known variables. A sum that never did is best left as it was written."""
    low: float = np.inf
    high: float = -np.inf
    rows: list[HostArray] = field(default_factory=list)
    """A key and then the keys of its operands, along the first axis."""

    def operands_of(self, keys: HostArray) -> HostArray:
        if len(self.rows) > 1 or not (self.rows[0][0, 1:] > self.rows[0][0, :-1]).all():
            rows = np.concatenate(self.rows, axis=1)
            self.rows = [rows[:, np.unique(rows[0], return_index=True)[1]]]
        return np.asarray(self.rows[0][1:, np.searchsorted(self.rows[0][0], keys)])


class PartialEvaluator:
    """Raises `OpaqueError` or `TooLargeError` where it cannot go on."""

    def __init__(self, names: Sequence[str], ranges: Mapping[str, Range]) -> None:
        """The variables with these `names` will be known. The `ranges` are those of all variables."""
        self._names, self._bounds, self._done = frozenset(names), Bounds(ranges), 0
        self._forms, self._numbered = [_Form(constant(0.0), (), False)], dict[object, int]()
        self._origins, self._links = functools.cache(build.sources), functools.cache(lambda node: reach(node, 0))

    def evaluated(self, root: Node, places: HostArray, known: Known) -> Elements:
        """The root at these flat places."""
        found: dict[tuple[Node, tuple[int, ...], bytes], Elements] = {}

        def at(node: Node, places: HostArray) -> Elements:
            if (key := (node, places.shape, places.tobytes())) not in found:
                self._done += places.size
                if self._done > _MOST_ELEMENTS:
                    raise TooLargeError
                found[key] = self._at(node, places, at, known)
            return found[key]

        return at(root, places)

    def _at(self, node: Node, places: HostArray, at: Callable[[Node, HostArray], Elements], known: Known) -> Elements:
        is_spread, inputs = not self._names.isdisjoint(node.reads), node.inputs
        if node.is_constant:
            return Elements.of_numbers(node.value.flat[places])
        if is_spread and not inputs:
            return Elements.of_numbers(known(min(node.reads), places))
        if (origins := self._origins(node)) is not None:
            return at(inputs[0], origins.flat[places])
        if node.is_elementwise:
            spread = (np.broadcast_to(positions(each.shape), node.shape) for each in inputs)
            operands = [
                at(each, places if each.size == node.size else own.flat[places])
                for each, own in zip(inputs, spread, strict=True)
            ]
            return self._applied(node, operands, is_spread)
        if node.op == "join":
            ends = np.cumsum([part.size for part in inputs])
            part_of, parts = np.searchsorted(ends, places, side="right"), Elements.of_numbers(places)
            for k in np.flatnonzero(np.bincount(part_of.ravel())):
                own = np.where(part_of == k, places - ends[k] + inputs[k].size, 0)
                parts = at(inputs[k], own).where(part_of == k, parts)
            return parts
        if not is_spread:
            low, high = self._bounds.of(node)
            return Elements(np.full(places.shape, self._form(node, node, (), low, high)), places.astype(np.uint64))
        if node.op == "take" and not (index := at(inputs[1], places)).forms.any():
            return at(inputs[0], np.clip(index.numbers, 0, inputs[0].size - 1).astype(np.int64))
        if node.op in _FOLDS:
            return self._folded(node, places, at)
        if node.params.get("pointwise"):
            body = node.params["body"]
            given = {each: inputs[int(min(each.reads))] for each in ordered([body]) if each.op == "variable"}
            return at(substitute([body], given)[0], places)
        raise OpaqueError

    def _folded(self, node: Node, places: HostArray, at: Callable[[Node, HostArray], Elements]) -> Elements:
        """A sum, or the like, as one operation after another."""
        (combine, identity), times = _FOLDS[node.op], _binary(jnp.multiply, node.dtype)
        if node.op == "dot_general":
            axes = zip(*node.params["dimension_numbers"], strict=True)
            left, right = (
                contraction_layout(positions(x.shape), *own) for x, own in zip(node.inputs, axes, strict=True)
            )
            batch, row, column = np.unravel_index(places, (*left.shape[:2], right.shape[1]))
            _require_few(places.size * left.shape[-1])
            sides = zip(node.inputs, (left[batch, row], right[batch, column]), strict=True)
            terms = self._applied(times, [at(side, np.moveaxis(own, -1, 0)) for side, own in sides], True)
        else:
            links = self._links(node)
            assert links is not None
            first, lengths = links.indptr[places], np.diff(links.indptr)[places]
            _require_few(places.size * int(lengths.max()))
            turns = np.arange(max(lengths.max(), 1)).reshape(-1, *[1] * places.ndim)
            entries = np.where(turns < lengths, first + turns, 0)
            terms = at(node.inputs[0], links.indices[entries])
            if node.op == "matvec":
                terms = self._applied(times, [Elements.of_numbers(node.params["matrix"].data[entries]), terms], True)
            last = np.sign(identity) * 2**30 if np.isinf(identity) and node.dtype.kind != "f" else identity
            terms = terms.where(turns < lengths, Elements.of_numbers(np.array(last)))
        step, rows = _binary(combine, node.dtype), (terms[k] for k in range(len(terms.keys)))
        return functools.reduce(lambda so_far, row: self._applied(step, [so_far, row], True), rows)

    def _applied(self, node: Node, operands: Sequence[Elements], is_spread: bool) -> Elements:
        """The node's elementwise operation. Operands are told apart by form, and as 0 or 1, which may fold it."""
        if not any(each.forms.any() for each in operands):
            return _computed(node, operands)
        kinds = [each.forms for each in operands]
        for k, each in enumerate(operands if is_spread else ()):
            kinds[k] = each.forms - (each.forms == 0) * ((each.numbers == 0) + 2 * (each.numbers == 1))
        codes = functools.reduce(lambda code, kind: code * (_MOST_FORMS + 3) + kind + 2, kinds)
        forms, keys = np.empty(codes.shape, np.int64), np.empty(codes.shape, np.uint64)
        for code in pd.unique(codes.ravel()):
            chosen = codes == code
            found = self._of_one_kind(node, [each[chosen] for each in operands], is_spread)
            forms[chosen], keys[chosen] = found.forms, found.keys
        return Elements(forms, keys)

    def _of_one_kind(self, node: Node, operands: Sequence[Elements], is_spread: bool) -> Elements:
        forms = tuple(int(each.forms[0]) for each in operands)
        if not any(forms):
            return _computed(node, operands)
        ranges = tuple(
            (self._forms[form].low, self._forms[form].high) if form else (each.numbers.min(), each.numbers.max())
            for form, each in zip(forms, operands, strict=True)
        )
        outcome, low, high = _outcome(_on_scalars(node), tuple(map(bool, forms)), ranges)
        if outcome.is_constant:
            return Elements.of_numbers(np.full(operands[0].keys.shape, outcome.value))
        if not outcome.inputs:
            return operands[int(min(outcome.reads))]
        scalar = _on_scalars(node)
        form = self._form((scalar, forms, is_spread), scalar, forms, low, high, is_spread)
        keys = hashed(*(each.keys for each in operands))
        self._forms[form].rows.append(np.stack([keys, *(each.keys for each in operands)]))
        return Elements(np.full(keys.shape, form), keys)

    def _form(
        self, key: object, node: Node, operands: tuple[int, ...], low: HostArray, high: HostArray, spread: bool = False
    ) -> int:
        if (number := self._numbered.setdefault(key, len(self._forms))) == len(self._forms):
            if number == _MOST_FORMS:
                raise TooLargeError
            self._forms.append(_Form(node, operands, spread))
        form = self._forms[number]
        form.low, form.high = min(form.low, float(low.min())), max(form.high, float(high.max()))
        return number

    def as_sums(self, elements: Elements) -> tuple[HostArray, "Summands"]:
        """Each element of a vector as a constant, plus multiples of expressions that are no sums."""
        count = elements.keys.size
        offset, found = np.zeros(count), [(np.zeros(0, np.int64), np.zeros(0), elements[:0])]
        stack = [(np.arange(count), np.ones(count), elements)]
        while stack:
            rows, weights, elements = stack.pop()
            for number, chosen in _by_form(elements.forms):
                form, at, times, own = self._forms[number], rows[chosen], weights[chosen], elements[chosen]
                op, is_linear = form.node.op, form.is_spread and form.node.dtype.kind == "f"
                if not number:
                    offset[at] += times * own.numbers
                elif is_linear and (op in ("add", "sub", "neg") or (op == "mul" and 0 in form.operands)):
                    parts = zip(form.operands, form.operands_of(own.keys), strict=True)
                    *first, last = (Elements(np.full(at.size, each), keys) for each, keys in parts)
                    if op == "mul":
                        factor, last = (last, first[0]) if form.operands[0] else (first[0], last)
                        first, times = [], times * factor.numbers
                    stack += [(at, times, each) for each in first]
                    stack.append((at, -times if op in ("sub", "neg") else times, last))
                else:
                    found.append((at, times, own))
        all_rows, all_weights, rest = zip(*found, strict=True)
        return offset, Summands(np.concatenate(all_rows), np.concatenate(all_weights), Elements.joined(rest))

    def node(self, elements: Elements) -> Node:
        """A vector of expressions that are not constants, which come in the order of their forms."""
        return build.join([self._vector(form, elements.keys[chosen]) for form, chosen in _by_form(elements.forms)])

    def _vector(self, number: int, keys: HostArray) -> Node:
        form, (places, distinct) = self._forms[number], pd.factorize(keys)
        if not form.operands:
            return build.take(form.node, keys.astype(np.int64))
        if 2 * distinct.size <= keys.size:
            return build.take(self._vector(number, distinct), places)
        operands = [
            self._vector(each, own) if each else constant(own.view(float).astype(source.dtype))
            for each, own, source in zip(form.operands, form.operands_of(keys), form.node.inputs, strict=True)
        ]
        assert form.node.operation is not None
        return build.make(form.node.operation, operands, keys.shape, form.node.dtype)


@dataclass(frozen=True)
class Summands:
    """Multiples of expressions, each of which is added to one row."""

    rows: HostArray
    weights: HostArray
    elements: Elements

    def of_rows(self, is_kept: HostArray) -> "Summands":
        kept = is_kept[self.rows]
        return Summands(np.cumsum(is_kept)[self.rows[kept]] - 1, self.weights[kept], self.elements[kept])

    @staticmethod
    def as_matrices(parts: Sequence["Summands"], rows: Sequence[int]) -> tuple[list[sparse.csr_array], Elements]:
        """Matrices of so many rows, with a column for each distinct expression; and those, in the order of forms."""
        elements = Elements.joined([part.elements for part in parts])
        order = np.argsort(elements.forms, kind="stable")
        columns = np.empty_like(order)
        columns[order] = pd.factorize(hashed(elements.forms, elements.keys)[order])[0]
        first = np.unique(columns, return_index=True)[1]
        ends = np.cumsum([part.rows.size for part in parts])
        matrices = [
            sparse.csr_array((part.weights, (part.rows, own)), shape=(count, first.size))
            for part, own, count in zip(parts, np.split(columns, ends[:-1]), rows, strict=True)
        ]
        return matrices, elements[first]


def hashed(*parts: HostArray) -> HostArray:
    """64 bits for each element, from arrays of numbers of that width."""
    bits = np.full(1, len(parts), np.uint64)
    for part in parts:
        bits = bits * np.uint64(0x9E3779B97F4A7C15) + part.view(np.uint64)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray(bits)


def _by_form(forms: HostArray) -> Iterator[tuple[int, HostArray]]:
    return ((int(form), forms == form) for form in np.flatnonzero(np.bincount(forms)))


def _require_few(elements: int) -> None:
    if elements > _MOST_ELEMENTS / 10:
        raise TooLargeError


def _computed(node: Node, operands: Sequence[Elements]) -> Elements:
    assert node.operation is not None
    arrays = (each.numbers.astype(source.dtype, copy=False) for each, source in zip(operands, node.inputs, strict=True))
    return Elements.of_numbers(np.asarray(node.operation.host(*arrays), node.dtype))


def _binary(function: Callable[..., Array], dtype: np.dtype[np.generic]) -> Node:
    found: Node = apply(function, variable("0", (), dtype), variable("1", (), dtype))
    return found


def _on_scalars(node: Node) -> Node:
    assert node.operation is not None
    return build.make(
        node.operation, [variable(str(k), (), x.dtype) for k, x in enumerate(node.inputs)], (), node.dtype
    )


@functools.lru_cache(4096)
def _outcome(
    scalar: Node, is_unknown: tuple[bool, ...], ranges: tuple[tuple[float, float], ...]
) -> tuple[Node, HostArray, HostArray]:
    """What identities and bounds make of an operation on numbered variables within these ranges; and its own range."""
    known = {
        each: constant(np.asarray(low).astype(each.dtype))
        for each, unknown, (low, high) in zip(scalar.inputs, is_unknown, ranges, strict=True)
        if not unknown and low == high
    }
    bounds = Bounds({str(k): (np.asarray(low), np.asarray(high)) for k, (low, high) in enumerate(ranges)})
    (outcome,) = bounds.settled(substitute([scalar], known))
    return outcome, *bounds.of(outcome)
