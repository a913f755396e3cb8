"""The last form of a density whose gradient is taken many times: the same function, laid out as a CPU runs it fastest.

XLA vectorises only a long last axis, sums along an axis more slowly than it multiplies by a matrix, and gives each
slice of a vector a gradient as long as the whole. No analysis knows the operations that stand in for those.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesdsl import thresholds
from bayesdsl.graph import build
from bayesdsl.graph.algebra import lifted, multiply, sum_of, where
from bayesdsl.graph.elements import Picker
from bayesdsl.graph.evaluate import rewrite
from bayesdsl.graph.node import Node, Operation, applied, constant, digest_of, ordered
from bayesdsl.graph.operations import LOG_HALF_ERFC, output
from bayesdsl.graph.rows import is_a_sum
from bayesdsl.graph.sums import is_softplus_remainder
from bayesdsl.numerics import vectorised
from bayesdsl.numerics.arrays import Array, Shape, positions
from bayesdsl.numerics.elementary import sum_of_log1p
from bayesdsl.numerics.sparse import gather

_MATVEC = (((1,), (0,)), ((), ()))
_FOLDS = {"reduce_sum": jnp.add, "reduce_prod": jnp.multiply, "reduce_max": jnp.maximum, "reduce_min": jnp.minimum,
          "reduce_and": jnp.logical_and, "reduce_or": jnp.logical_or}  # fmt: skip
_VECTORISED = {"exp": vectorised.exp, "log": vectorised.log, "log1p": vectorised.log1p, "logistic": vectorised.logistic}


def for_gradients(density: Node) -> Node:
    return all_for_gradients([density])[0]


def all_for_gradients(roots: Sequence[Node]) -> list[Node]:
    """What they share, they still share."""
    picker = functools.cache(Picker)
    layouts = functools.partial(_unrolled, picker), functools.partial(_long_axis_last, picker)
    for rule in (_by_columns, *layouts, _as_slice, _softplus, _normal_tails, _of_low_rank):
        roots = rewrite(roots, rule)
    return rewrite(_with_slices_split(roots), _faster)


def _is_long(node: Node) -> bool:
    return node.dtype == np.float64 and node.size >= thresholds.FEWEST_ROWS_VECTORISED


def _running(node: Node, traced: Callable[..., Array] | None = None) -> Node:
    """The same node, which no rule sees through, perhaps computed in another way."""
    assert node.operation is not None
    identity, traced = digest_of("faster", node.operation.identity), traced or node.operation.traced
    operation = replace(node.operation, name=f"faster {node.op}", identity=identity, traced=traced, elementwise=False)
    return applied(operation, node.inputs, node.shape, node.dtype)


def _by_columns(node: Node) -> Node | None:
    """A tall matrix of data is stored by columns, and so is its product."""
    if node.op != "dot_general" or node.params["dimension_numbers"] != _MATVEC or node.dtype != np.float64:
        return None
    data, weights = node.inputs
    if not data.is_constant or len(data.shape) != 2 or len(weights.shape) > 2:
        return None
    if data.shape[0] < max(thresholds.FEWEST_ROWS_VECTORISED, data.shape[1]):
        return None
    product = lifted(lambda weights, columns: jnp.tensordot(weights, columns, (0, 0)))(weights, data.value.T.copy())
    return _running(product) if len(node.shape) == 1 else lifted(jnp.transpose)(_running(product))


def _unrolled(picker: Callable[[int], Picker], node: Node) -> Node | None:
    """A reduction over a short axis, or a choice along one, as of a mixture or a softmax, goes column by column."""
    if node.size < thresholds.FEWEST_ROWS_VECTORISED or node.op not in (*_FOLDS, "take"):
        return None
    source = node.inputs[0]
    width = source.size // node.size
    if not 1 <= width <= thresholds.MOST_COLUMNS_UNROLLED or source.size % node.size:
        return None
    if node.op in _FOLDS:
        axes = tuple(node.params["axes"])
        lines = np.moveaxis(positions(source.shape), axes, range(-len(axes), 0)).reshape(*node.shape, width)
        return functools.reduce(
            lifted(_FOLDS[node.op]), (picker(node.size).at(source, lines[..., k]) for k in range(width))
        )
    index, first = node.inputs[1], width * positions(node.shape)
    if not index.is_constant or node.dtype != np.float64 or (index.value // width * width != first).any():
        return None
    chosen = index.value - first
    return sum_of(where(chosen == k, picker(node.size).at(source, first + k), 0.0) for k in np.unique(chosen))


def _long_axis_last(picker: Callable[[int], Picker], node: Node) -> Node | None:
    if node.size > 1 or not is_a_sum(node) or (terms := node.inputs[0]).size < thresholds.FEWEST_ROWS_ARRANGED:
        return None
    if terms.shape[-1] >= min(max(terms.shape), thresholds.FEWEST_ROWS_VECTORISED):
        return None
    moved = picker(terms.size).at(terms, np.moveaxis(positions(terms.shape), int(np.argmax(terms.shape)), -1))
    if _gathered(moved) > _gathered(terms):
        return None
    assert node.operation is not None
    return build.reshape(lifted(jnp.sum if node.op == "reduce_sum" else node.operation.traced)(moved), node.shape)


def _gathered(terms: Node) -> int:
    return sum(node.size for node in ordered([terms]) if _is_gather(node) and not _as_slice(node))


def _is_gather(node: Node) -> bool:
    return node.op == "take" and node.inputs[1].is_constant and bool((np.diff(node.inputs[1].value.ravel()) != 1).any())


def _as_slice(node: Node) -> Node | None:
    """Columns of a matrix that fills a stretch of an array, as a slice of its transpose."""
    if not _is_gather(node) or not _is_long(node):
        return None
    source, index = node.inputs[0], node.inputs[1].value
    width, length = int(index.flat[1] - index.flat[0]), index.shape[-1]
    start = min(int(index.min()), source.size - width * length)
    if width < 2 or start < 0 or index.max() >= start + width * length:
        return None
    rows, columns = np.divmod(index - start, width)
    if (np.diff((columns * length + rows).ravel()) != 1).any():
        return None
    turned = lifted(jnp.transpose)(build.take(source, start + positions((length, width))))
    return build.take(_running(turned), columns * length + rows)


def _with_slices_split(roots: Sequence[Node]) -> list[Node]:
    """An array that is read in separate stretches is split once, so that the gradients of those are joined once."""
    spans: dict[Node, list[tuple[int, int]]] = {}
    for node in ordered(roots):
        if node.op == "take" and node.inputs[1].is_constant and node.dtype == np.float64:
            spans.setdefault(node.inputs[0], []).append((node.inputs[1].value.min(), node.inputs[1].value.max() + 1))
    cuts = {}
    for source, own in spans.items():
        starts, stops = np.array(sorted(own)).T
        is_apart = starts[1:] >= np.maximum.accumulate(stops)[:-1]
        cuts[source] = (0, *starts[1:][is_apart].tolist(), source.size)
    new: dict[Node, Node] = {}
    for node in ordered(roots):
        inputs = [new[source] for source in node.inputs]
        if node.op == "take" and node.inputs[1].is_constant and len(ends := cuts.get(node.inputs[0], ())) > 2:
            k = int(np.searchsorted(ends, node.inputs[1].value.flat[0], side="right")) - 1
            part = applied(
                output(k), [applied(_splitting(ends), inputs[:1], (), None)], (ends[k + 1] - ends[k],), node.dtype
            )
            new[node] = build.take(part, node.inputs[1].value - ends[k])
        else:
            new[node] = build.remake(node, inputs) if inputs else node
    return [new[root] for root in roots]


def _splitting(ends: Sequence[int]) -> Operation:
    traced, host = (
        (lambda x: lax.split(jnp.ravel(x), np.diff(ends).tolist())),
        (lambda x: np.split(x.ravel(), ends[1:-1])),
    )
    return Operation("split", digest_of("split", ends), traced, host, work=0)


def _faster(node: Node) -> Node | None:
    if node.operation is None or not _is_long(node):
        return None
    if node.op in _VECTORISED:
        return _running(node, _VECTORISED[node.op])
    if _is_gather(node):
        return _running(node, lambda table, index: gather(jnp.ravel(table), index))  # never by selects
    is_table = [not source.is_constant and 1 < source.size < node.size for source in node.inputs]
    if not node.is_elementwise or not any(is_table) or node.size < thresholds.FEWEST_ROWS_ARRANGED:
        return None
    plain = node.operation.traced
    return _running(
        node,
        lambda *arrays: plain(*(_spread(node.shape, x) if k else x for x, k in zip(arrays, is_table, strict=True))),
    )


def _softplus(node: Node) -> Node | None:
    """`log1p(exp(x))` for x up to 0, or its sum, from its own derivative, so that the two share one exponential."""
    is_sum = node.op != "reduce_sum" and is_a_sum(node)
    if not (is_sum or is_softplus_remainder(node)) or (power := node.inputs[0]).op != "exp" or not _is_long(power):
        return None
    softplus = jax.custom_jvp(lambda x: -(sum_of_log1p if is_sum else vectorised.log1p)(-vectorised.logistic(x)))
    softplus.defjvps(lambda tangent, _, x: (tangent * vectorised.logistic(x)).sum(None if is_sum else ()))
    assert node.operation is not None
    plain = node.operation.host
    operation = Operation("softplus", digest_of("softplus", is_sum), softplus, lambda x: plain(np.exp(x)))
    return applied(operation, power.inputs, node.shape, node.dtype)


def _normal_tails(node: Node) -> Node | None:
    """The sum of a probit's rows, with one log for several."""
    if node.op != "reduce_sum" or node.shape or (tails := node.inputs[0]).op != "log_half_erfc" or not _is_long(tails):
        return None
    operation = Operation(
        "normal tails", b"normal tails", vectorised.sum_of_log_half_erfc, lambda x: LOG_HALF_ERFC.host(x).sum()
    )
    return applied(operation, tails.inputs, (), node.dtype)


def _of_low_rank(node: Node) -> Node | None:
    """A predictor on a grid, as a sum of outer products. Its gradients are then products of one matrix with vectors."""
    if (
        node.op not in ("add", "sub", "neg", "mul")
        or len(node.shape) != 2
        or min(node.shape) == 1
        or not _is_long(node)
    ):
        return None
    first, second = _outer_terms(node.inputs[0]), _outer_terms(node.inputs[-1])
    if not first or not second:
        return None
    if node.op == "mul":
        terms = [(multiply(a, b), multiply(c, d)) for a, c in first for b, d in second]
    else:
        opposite = [(a, multiply(-1.0, b)) if a.equals(1) else (multiply(-1.0, a), b) for a, b in second]
        terms = {"add": first + second, "sub": first + opposite, "neg": opposite}[node.op]
    for _ in range(2):  # terms with the same row become one, and then those with the same column
        terms = [(same, sum_of(a for a, b in terms if b is same)) for same in dict.fromkeys(b for _, b in terms)]
    if len(terms) > thresholds.MOST_COLUMNS_UNROLLED:
        return None
    sides = [build.broadcast(side, (length,)) for term in terms for side, length in zip(term, node.shape, strict=True)]
    return applied(_OUTER_SUM, sides, node.shape, node.dtype)


def _outer_terms(node: Node) -> list[tuple[Node, Node]]:
    if node.operation is _OUTER_SUM:
        sides = [build.core(side) for side in node.inputs]
        return list(zip(sides[::2], sides[1::2], strict=True))
    if node.size not in (1, *node.shape) or (node.is_constant and not np.isfinite(node.value).all()):
        return []
    flat = build.core(build.flatten(node))
    return [(flat, constant(1.0)) if node.shape[-1:] == (1,) else (constant(1.0), flat)]


def _by_product(column: Array, row: Array) -> Array:
    """An outer product whose transpose is a matrix times a vector."""
    return lax.dot_general(column, row, (((), ()), ((), ())))


@jax.custom_jvp
def _outer(column: Array, row: Array) -> Array:
    return column[:, None] * row


_outer.defjvps(
    lambda tangent, _, column, row: _by_product(tangent, row),
    lambda tangent, _, column, row: _by_product(column, tangent),
)


_OUTER_SUM = Operation(
    "outer sum",
    b"outer sum",
    lambda *sides: sum(map(_outer, sides[::2], sides[1::2])),
    lambda *sides: sum(map(np.outer, sides[::2], sides[1::2])),
)


def _spread(shape: Shape, table: Array) -> Array:
    """A broadcast whose gradient sums the leading and the trailing axes by products with ones."""
    if table.dtype != np.float64:
        return table
    own = (1,) * (len(shape) - table.ndim) + table.shape
    first, *_, last = np.repeat(np.flatnonzero(np.array(own) > 1), 2)
    before, after = math.prod(shape[:first]), math.prod(shape[last + 1 :])

    def pushed(tangent: Array, *_: Any) -> Array:
        flat = jnp.broadcast_to(tangent.reshape(own[first : last + 1]), shape[first : last + 1]).ravel()
        flat = _by_product(flat, np.ones(after)).ravel() if after > 1 else flat
        return (_by_product(np.ones(before), flat) if before > 1 else flat).reshape(shape)

    spread = jax.custom_jvp(lambda table: jnp.broadcast_to(table, shape))
    spread.defjvps(pushed)
    return spread(table)
