"""The rows of a sum, merged where they are equal and laid out on a grid where their labels fill one.

Both only reorder a sum, so the density and its gradient stay as they are. On a grid a gather is a broadcast, and its
gradient is a plain sum in place of a scatter.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
import pandas as pd

from bayesdsl import thresholds
from bayesdsl.graph import build
from bayesdsl.graph.algebra import lifted, multiply, sum_of, where
from bayesdsl.graph.elements import Picker, fingerprints, is_by_row
from bayesdsl.graph.evaluate import substitute, work
from bayesdsl.graph.node import Node, ordered
from bayesdsl.numerics.arrays import HostArray, Shape, compact, positions
from bayesdsl.numerics.elementary import sum_of_log1p

_SMALL_GRID = 2048  # cells, which a fit spends less time on than on compiling
_MOST_LABELS = 5
_Piece = tuple[HostArray, Node]
"""A constant weight, and the terms that it multiplies."""


def with_rows_arranged(density: Node) -> Node:
    """A scalar that is made of long sums, with less work by row."""
    for arrange in (_merged, _on_a_grid):
        by_shape: dict[Shape, list[Node]] = {}
        for node in ordered([density], lambda node: node.size == 1):
            if is_a_sum(node) and node.inputs[0].size >= thresholds.FEWEST_ROWS_ARRANGED:
                by_shape.setdefault(node.inputs[0].shape, []).append(node)
        # Sums of one shape are arranged alike, so that what they share is still computed once.
        pairs = (zip(sums, arrange(sums) or (), strict=False) for sums in by_shape.values())
        (density,) = substitute([density], {old: build.reshape(new, old.shape) for old, new in itertools.chain(*pairs)})
    return density


def is_a_sum(node: Node) -> bool:
    return node.dtype == np.float64 and (node.op == "reduce_sum" or node.params.get("name") == "sum_of_log1p")


def _merged(sums: list[Node]) -> list[Node] | None:
    """Rows that differ only in their weights become one, as trials with the same predictors become a count."""
    shape = sums[0].inputs[0].shape
    pieces = [list(_pieces(np.ones(()), _terms(each))) for each in sums]
    weights, nodes = zip(*itertools.chain(*pieces), strict=True)
    prints = np.broadcast_to(fingerprints(nodes), shape).ravel()
    rows = np.flatnonzero(np.broadcast_to(sum(weight != 0 for weight in weights), shape))
    kinds = pd.factorize(prints[rows])[0]
    count = _rounded_up(distinct := int(kinds.max(initial=0)) + 1)
    if count > min(thresholds.MOST_ROWS_LEFT * prints.size, rows.size):
        return None
    repeats = np.flatnonzero(np.diff(np.maximum.accumulate(kinds), prepend=-1) == 0)
    kinds[repeats[: count - distinct]] = np.arange(distinct, count)
    chosen, picker = np.zeros(count, int), Picker(prints.size)
    chosen[kinds] = rows

    def weighted(weight: HostArray, node: Node) -> Node:
        summed = np.bincount(kinds, np.broadcast_to(weight, shape).ravel()[rows])
        return where(summed != 0, multiply(summed, picker.at(build.broadcast(node, shape), chosen)), 0.0)

    merged = [lifted(jnp.sum)(build.broadcast(sum_of(weighted(*each) for each in own), (count,))) for own in pieces]
    return merged if work(merged) < work(sums) else None


def _rounded_up(count: int) -> int:
    """To three binary digits, so that like data give the same shapes, and need no second compilation."""
    unit = 1 << max(count.bit_length() - 3, 0)
    return -(-count // unit) * unit


def _terms(summed: Node) -> Node:
    return summed.inputs[0] if summed.op == "reduce_sum" else lifted(jnp.log1p)(summed.inputs[0])


def _pieces(weight: HostArray, node: Node) -> Iterator[_Piece]:
    """The node as a sum of pieces, with as much of the data as possible in the weights."""
    stack = [(weight, node)]
    while stack:
        weight, node = stack.pop()
        if (smaller := _split(node := build.core(node))) is None:
            yield weight, node
        else:
            stack += [(weight * own, part) for own, part in smaller if not part.equals(0)]


def _split(node: Node) -> Sequence[tuple[HostArray | float, Node]] | None:
    fixed = [compact(source.value) if source.is_constant else None for source in node.inputs]
    match node.op, fixed:
        case "add" | "sub" | "neg", _:
            return list(zip({"add": (1, 1), "sub": (1, -1), "neg": (-1,)}[node.op], node.inputs, strict=True))
        case "mul", [None, np.ndarray() as weight] | [np.ndarray() as weight, None] if np.isfinite(weight).all():
            return [(weight, node.inputs[fixed[0] is not None])]
        case "select_n", [np.ndarray() as which, *_] if any(case.equals(0) for case in node.inputs[1:]):
            return [(which == k, case) for k, case in enumerate(node.inputs[1:])]
        case "select_n", [None, None, np.ndarray()] if node.inputs[2].equals(0):
            return _by_sign(*node.inputs[:2])
    return None


def _by_sign(is_idle: Node, product: Node) -> list[_Piece] | None:
    """`where(test, a, b) * x` for constant a and b, as the densities of trials write their misses."""
    if is_idle.op != "eq" or product.op != "mul" or not is_idle.inputs[1].equals(0):
        return None
    slope, x = product.inputs
    if slope is not is_idle.inputs[0] or slope.op != "select_n" or slope.inputs[0].dtype != np.bool_:
        return None
    test, if_not, if_so = slope.inputs
    if not (if_not.is_constant and if_so.is_constant):
        return None
    return [(if_not.value, where(test, 0.0, x)), (if_so.value, where(test, x, 0.0))]


def _on_a_grid(sums: list[Node]) -> list[Node] | None:
    terms = [each.inputs[0] for each in sums]
    shape, size = terms[0].shape, terms[0].size
    by_row = ordered(terms, lambda node: is_by_row(node, size))
    gathers = [node.inputs[1].value for node in by_row if node.op == "take" and node.inputs[1].is_constant]
    labels = [_ranked(index.reshape(shape[0], -1)[:, 0]) for index in gathers if len(index) == shape[0]]
    leaves = {source for node in by_row for source in node.inputs} - set(by_row)
    whole = [leaf for leaf in leaves if leaf.size >= size and leaf.operation is not None]
    row_work = work(terms) - work([*leaves, *(node for node in by_row if node.op == "take")])
    if (grid := _best_grid(labels + [np.arange(shape[0])] * len(whole), max(row_work / size, 1))) is None:
        return None
    cells = grid.reshape(grid.shape + (1,) * (len(shape) - 1))
    index, picker = np.where(cells < 0, -1, cells * (size // shape[0]) + positions(shape[1:])), Picker(size)
    arranged = [where(cells >= 0, picker.at(each, index), 0.0) for each in terms]
    return [
        lifted(jnp.sum if old.op == "reduce_sum" else sum_of_log1p)(new)
        for old, new in zip(sums, arranged, strict=True)
    ]


def _ranked(labels: HostArray) -> HostArray:
    """Numbered from 0 in their own order, so that a table is read as a slice."""
    return np.asarray(pd.factorize(labels, sort=True)[0])


def _best_grid(labels: Sequence[HostArray], row_work: float) -> HostArray | None:
    """The row in each cell, or -1, for the grid with the least counted work. Its last axis holds repeats."""
    if not labels:
        return None
    rows, axes = len(labels[0]), list[HostArray]()
    for label in sorted(labels, key=lambda label: -label.max()):
        is_new = not any(axis.max() == label.max() and _decides(axis, label) for axis in axes)
        if is_new and 2 * label.max() < rows and len(axes) < _MOST_LABELS:
            axes.append(label)
    axes.sort(key=lambda axis: np.count_nonzero(np.diff(axis)))  # rows that are in order stay so
    spared = [{k for k, label in enumerate(labels) if _decides(axis, label)} for axis in axes]
    slices = {k for k, label in enumerate(labels) if (np.diff(label) == 1).all()}
    best = None
    least = thresholds.MOST_WORK_ON_A_GRID * rows * (row_work + thresholds.GATHER_WORK * (len(labels) - len(slices)))
    for chosen in (each for count in (1, 2, 3) for each in itertools.combinations(range(len(axes)), count)):
        lengths = [int(axes[k].max()) + 1 for k in chosen]
        if math.prod(lengths) * row_work > least:
            continue
        cell = np.ravel_multi_index([axes[k] for k in chosen], lengths)
        size = math.prod(lengths) * (repeats := int(np.bincount(cell).max()))
        is_in_order = size == rows and (np.diff(cell) >= 0).all()
        left = len(labels) - len(set[int]().union(*(spared[k] for k in chosen), slices if is_in_order else ()))
        guards = len(labels) if size > rows else 0
        if (cost := size * (row_work + guards + thresholds.GATHER_WORK * left)) < least:
            best, least = (cell, [*lengths, repeats]), cost
    if best is None:
        return None
    cell, lengths = best
    if (
        lengths[-1] > 1 and rows < math.prod(lengths) <= _SMALL_GRID
    ):  # so that other data of this size share its program
        lengths[-1] += -lengths[-1] % 2 ** max(lengths[-1].bit_length() - 2, 0)
    order, grid = np.argsort(cell, kind="stable"), np.full((math.prod(lengths[:-1]), lengths[-1]), -1)
    grid[cell[order], np.arange(rows) - np.searchsorted(cell[order], cell[order])] = order
    return grid.reshape([length for length in lengths if length > 1])


def _decides(axis: HostArray, label: HostArray) -> bool:
    table = np.zeros(axis.max() + 1, label.dtype)
    table[axis] = label
    return np.array_equal(table[axis], label)
