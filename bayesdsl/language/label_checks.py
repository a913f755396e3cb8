"""Labels out of range, which JAX would clamp, wrap or drop without a word."""

import contextlib
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from bayesdsl.errors import ModelError
from bayesdsl.graph import build
from bayesdsl.graph.bounds import bounds
from bayesdsl.graph.evaluate import evaluate_on_host
from bayesdsl.graph.indexing import Lookup
from bayesdsl.graph.labels import lookups_of_data
from bayesdsl.graph.node import Node, ordered
from bayesdsl.language.checks import rows_in_words
from bayesdsl.language.running import Body, failing_line
from bayesdsl.language.statements import Statements, ranges
from bayesdsl.language.tracing import trace
from bayesdsl.language.trials import is_same_model, statements_with, with_argument
from bayesdsl.numerics.arrays import Array, HostArray, compact

_KEEP_BOUNDS_TIGHT = {"reshape", "broadcast", "add", "sub", "neg", "mul", "div", "floor", "convert_element_type"}
_FAR_BELOW = -1_000_000_007
_DERIVED = "\0derived "


def check_labels(body: Body, statements: Statements, lookups: Sequence[Lookup], derived: Sequence[HostArray]) -> None:
    """`derived` are the integer arrays that the body computed from its arguments with NumPy."""
    data = {name: array for name, array in body.arguments.arrays.items() if array.dtype.kind != "b"}
    data |= {_name_of(array, data, k): array for k, array in enumerate(derived) if array.size}
    # The trace has wrapped negative labels already. Where the body can run without folding, that run shows them.
    written = _lookups_as_written(body, statements, data)
    uses = [(each, evaluate_on_host([each.labels], data)[0], sorted(each.labels.reads)) for each in written or ()]
    uses += [(each, *_unwrapped(each, data if written is None else {})) for each in lookups if each.labels.is_constant]
    for lookup, labels, sources in uses:
        outside = (labels < 0) | (labels >= lookup.size)
        if (
            outside.any()
            and not _is_meant(lookup, labels, sources, data)
            and not _is_padding(body, statements, lookup, labels, sources)
        ):
            raise _refusal(lookup, labels, sources)
    for lookup in lookups:
        if not lookup.labels.is_constant:
            _check_unknown_labels(lookup, statements)
    for name, array in body.arguments.arrays.items():
        if array.dtype.kind == "i" and np.unique(array[array < 0]).size == 1:  # such as -1 for "none"
            _check_python_indexing(body, name, array)


def _name_of(derived: HostArray, arguments: Mapping[str, HostArray], number: int) -> str:
    """A name of its own, which ends in that of the argument if it is only a view of one."""
    views = (name for name, array in arguments.items() if np.may_share_memory(array, derived))
    return f"{_DERIVED}{number}\0{next(views, '')}"


def _lookups_as_written(body: Body, statements: Statements, data: Mapping[str, HostArray]) -> list[Lookup] | None:
    """A trace computes at once all that reads no unknown, and hides it. This run of the body computes nothing."""

    def run(values: Mapping[str, Array]) -> None:
        body.run(lambda message: values.get(message["name"]), folding=False)

    suspects = {name: array for name, array in data.items() if not name.endswith("\0") or array.min() < 0}
    shapes = {name: jax.ShapeDtypeStruct(site.shape, site.variable.dtype) for name, site in statements.sites.items()}
    with contextlib.suppress(Exception):  # the body is known to run; here it may need a value, as in int(jnp.max(g))
        return lookups_of_data(run, shapes, suspects)
    return None


def _unwrapped(lookup: Lookup, data: Mapping[str, HostArray]) -> tuple[HostArray, list[str]]:
    """JAX has wrapped negative labels by now, so the data are searched for the array that was used."""
    used = compact(lookup.labels.value)
    matches = [
        (array, [name])
        for name, array in data.items()
        if array.dtype.kind == "i"
        and array.size == used.size
        and np.array_equal(np.where(array < 0, array + lookup.size, array).ravel(), used.ravel())
    ]
    return min(matches, key=lambda match: bool((match[0] < 0).any()), default=(used, []))


def _is_meant(lookup: Lookup, labels: HostArray, sources: Sequence[str], data: Mapping[str, HostArray]) -> bool:
    """`one_hot` may leave out the first level or the last, but then no other column is empty."""
    is_raw = any(not name.startswith(_DERIVED) and np.array_equal(data[name], labels) for name in sources)
    return lookup.may_skip and (labels == 0).any() and not (is_raw and labels.min() < 0)


def _is_padding(body: Body, statements: Statements, lookup: Lookup, labels: HostArray, sources: Sequence[str]) -> bool:
    """Negative labels in cells that a mask hides: other negative labels there give the same density."""
    arrays = body.arguments.arrays
    if len(sources) != 1 or sources[0] not in arrays or labels.max() >= lookup.size or (arrays[sources[0]] >= 0).all():
        return False
    array = arrays[sources[0]]
    if not any(
        factor.mask.is_constant
        and factor.mask.size == array.size
        and not factor.mask.value.ravel()[array.ravel() < 0].any()
        for factor in statements.factors.values()
    ):
        return False
    others = (statements_with(body, sources[0], np.where(array < 0, label, array)) for label in (-1, -lookup.size))
    return all(is_same_model(statements, other) for other in others)


def _refusal(lookup: Lookup, labels: HostArray, sources: Sequence[str]) -> ModelError:
    for axis in range(labels.ndim if labels.ndim > 1 else 0):  # undo broadcasting
        first = labels.take([0], axis)
        labels = first if (labels == first).all() else labels
    labels = np.squeeze(labels)
    outside = (labels < 0) | (labels >= lookup.size)
    names = filter(None, (source.rpartition("\0")[2] for source in sources))
    named = " and ".join(name if "[" in name else repr(name) for name in names)
    rows = f", in {rows_in_words(outside)}," if labels.ndim else ""
    return ModelError(
        f"The label {labels[outside][0]} of {named or 'an index'}"
        f"{rows if lookup.step is None else f', in row {lookup.step},'} is out of range for an array of {lookup.size}, "
        f"at {lookup.line}. Labels count from 0 to {lookup.size - 1}: subtract 1 if yours start at 1, and write "
        f"% {lookup.size} if they are meant to wrap around."
    )


def _check_python_indexing(body: Body, name: str, array: HostArray) -> None:
    """NumPy and Python wrap negative labels unseen, as in `np.eye(3)[g]`, but complain of one that is far too low."""
    try:
        _, lookups = trace(with_argument(body, name, np.where(array < 0, _FAR_BELOW, array)))
    except ModelError as error:
        is_used = isinstance(error.__cause__, IndexError) and f"index {_FAR_BELOW} " in str(error.__cause__)
        lines = [failing_line(error.__cause__)] if is_used and error.__cause__ else []
    else:
        lines = [each.line for each in lookups if each.labels.size == 1 and each.labels.equals(_FAR_BELOW + each.size)]
    if lines:
        raise ModelError(
            f"The label {array[array < 0][0]} of '{name}', in {rows_in_words(array < 0)}, is negative, at {lines[0]}. "
            "Labels count from 0: mend or drop those rows, and write % the length if they are meant to wrap around."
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


def _check_unknown_labels(lookup: Lookup, statements: Statements) -> None:
    labels = lookup.labels
    while build.sources(labels) is not None and labels.inputs[0].size <= labels.size:
        labels = labels.inputs[0]
    while labels.op == "reshape" or (labels.op == "convert_element_type" and labels.inputs[0].dtype.kind == "i"):
        labels = labels.inputs[0]
    if labels.op == "select_n" and labels.inputs[0].op == "lt" and labels.inputs[-1].op == "add":
        labels = labels.inputs[1]  # JAX's wrapping of negative labels
    if not labels.reads <= statements.sites.keys() or not _has_tight_bounds(labels, statements):
        return
    reach = ranges(statements.sites)
    for name in labels.reads:
        if not statements.sites[name].support.is_discrete:  # its ends have no mass
            low, high = reach[name]
            margin = np.nan_to_num(1e-9 * (high - low), posinf=0)
            reach[name] = low + margin, high - margin
    low, high = bounds(labels, reach)
    if (low.min() < 0 or high.max() >= lookup.size) and not (lookup.may_skip and low.min() <= 0):
        raise ModelError(
            f"The unknown {' with '.join(map(repr, sorted(labels.reads)))} gives labels from {low.min():g} to "
            f"{high.max():g} for an array of {lookup.size}, at {lookup.line}. Labels count from 0 to "
            f"{lookup.size - 1}: mend its prior or the array."
        )
