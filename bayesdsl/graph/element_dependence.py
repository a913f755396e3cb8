"""Which one element of a variable each element of a node reads, and in what form."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, divide, lifted, multiply, where
from bayesdsl.graph.evaluate import substitute
from bayesdsl.graph.jacobian import derivative, is_linear, is_pointwise, reach
from bayesdsl.graph.matrix import TooLargeError
from bayesdsl.graph.node import Node, constant, ordered, reading
from bayesdsl.numerics.arrays import HostArray, Shape, positions
from bayesdsl.numerics.sparse import row_of_entries

NONE = np.int32(-1)
_MOVES = ("reshape", "broadcast", "transpose", "join", "take", "select_n")
_CHOICES = {"take": 1, "select_n": 0}  # the input that says where an element comes from
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0}


@dataclass(frozen=True)
class PowerForm:
    """`slope * x ** power + offset`, where neither changes with x. It holds for the elements that read x."""

    power: float
    slope: Node
    offset: Node

    @property
    def is_monomial(self) -> bool:
        return self.offset.equals(0)


@dataclass(frozen=True)
class Dependence:
    source_index: Node
    """The flat index of the element read, or -1. It is a constant unless other unknowns choose it."""
    form: PowerForm | None


def dependence(root: Node, site: Node, *, positive: bool = False) -> Dependence | None:
    """How the root reads the variable `site`; None if some element may read several of its elements."""
    found: dict[Node, Dependence] = {}
    for node in reading([root], site.reads):
        inputs = [found.get(source) for source in node.inputs]
        choice = _CHOICES.get(node.op)
        if node is site:
            result: Dependence | None = Dependence(constant(positions(site.shape).astype(np.int32)), _plain(site))
        elif node.op in _MOVES and (choice is None or inputs[choice] is None):
            result = _moved(node, inputs, choice)
        elif is_pointwise(node) or (node.op == "take" and inputs[0] is None):
            source_index = _merged([each.source_index for each in inputs if each is not None], node)
            result = None if source_index is None else _computed(node, inputs, source_index, positive)
        else:
            result = _combined(node, inputs, site)
        if result is None and site.size > 1:
            return None
        found[node] = result or Dependence(_filled(np.int32(0), node), None)
    return found.get(root, Dependence(_filled(NONE, root), None))


def _filled(value: float | np.int32, like: Node) -> Node:
    return constant(np.broadcast_to(value, like.shape))


def _plain(like: Node) -> PowerForm:
    return PowerForm(1.0, _filled(1.0, like), _filled(0.0, like))


def _moved(node: Node, inputs: list[Dependence | None], choice: int | None) -> Dependence:
    def replay(parts: list[Node | None], filler: float | np.int32) -> Node:
        operands = [part or _filled(filler, source) for part, source in zip(parts, node.inputs, strict=True)]
        if choice is not None:
            operands[choice] = node.inputs[choice]
        return build.remake(node, operands, np.asarray(filler).dtype)

    source_index = replay([None if each is None else each.source_index for each in inputs], NONE)
    forms = [None if each is None else each.form for each in inputs]
    powers = {None if each.form is None else each.form.power for each in inputs if each is not None}
    if len(powers) > 1 or (power := powers.pop()) is None:
        return Dependence(source_index, None)
    slope = replay([None if form is None else form.slope for form in forms], 1.0)
    offset = replay([None if form is None else form.offset for form in forms], 0.0)
    return Dependence(source_index, PowerForm(power, slope, offset))


def _merged(source_indices: list[Node], node: Node) -> Node | None:
    source_indices = list(dict.fromkeys(build.broadcast(source_index, node.shape) for source_index in source_indices))
    if len(source_indices) == 1:
        return source_indices[0]
    if not all(source_index.is_constant for source_index in source_indices):
        return None
    stacked = np.stack([source_index.value for source_index in source_indices])
    highest = stacked.max(axis=0)
    return constant(highest) if ((stacked == highest) | (stacked < 0)).all() else None


def _computed(node: Node, inputs: list[Dependence | None], source_index: Node, positive: bool) -> Dependence:
    if node.op == "mul" and source_index.is_constant:
        for factor, each in zip(node.inputs, inputs, strict=True):
            if each is None and (zero := known_zeros(factor)).any():
                source_index = constant(np.where(zero, NONE, source_index.value))
    if node.dtype.kind != "f" or any(each is not None and each.form is None for each in inputs):
        return Dependence(source_index, None)
    form = _sum(node, inputs, source_index) if node.op in ("add", "sub") else _product(node, inputs, positive)
    if form is None:
        return Dependence(source_index, None)
    slope, offset = (build.broadcast(each, node.shape) for each in (form.slope, form.offset))
    return Dependence(source_index, PowerForm(form.power, slope, offset))


def _where_read(source_index: Node, if_read: Node | float, otherwise: Node | float) -> Node:
    return where(lifted(lambda index: index >= 0)(source_index), if_read, otherwise)


def _sum(node: Node, inputs: list[Dependence | None], source_index: Node) -> PowerForm | None:
    live = [each for each in inputs if each is not None]
    powers = {each.form.power for each in live if each.form is not None}
    if len(powers) > 1:
        return None
    slopes, offsets = [], []
    for sign, source, each in zip((1.0, 1.0 if node.op == "add" else -1.0), node.inputs, inputs, strict=True):
        slope, offset = (
            (constant(0.0), source) if each is None or each.form is None else (each.form.slope, each.form.offset)
        )
        if each is not None and build.broadcast(each.source_index, node.shape) is not source_index:
            slope, offset = _where_read(each.source_index, slope, 0.0), _where_read(each.source_index, offset, source)
        slopes.append(multiply(sign, slope))
        offsets.append(multiply(sign, offset))
    offset = add(*offsets)
    if source_index.is_constant and (known_zeros(offset) | (source_index.value < 0)).all():
        offset = constant(0.0)
    return PowerForm(powers.pop(), add(*slopes), offset)


def _product(node: Node, inputs: list[Dependence | None], positive: bool) -> PowerForm | None:
    left, right = (None if each is None else each.form for each in (inputs[0], inputs[-1]))
    if node.op == "neg" and left:
        return PowerForm(left.power, multiply(-1.0, left.slope), multiply(-1.0, left.offset))
    if node.op in ("mul", "div"):
        combine = multiply if node.op == "mul" else divide
        if left and not right:
            offset = left.offset if left.is_monomial else combine(left.offset, node.inputs[1])
            return PowerForm(left.power, combine(left.slope, node.inputs[1]), offset)
        if right and not left and node.op == "mul":
            return PowerForm(right.power, multiply(node.inputs[0], right.slope), multiply(node.inputs[0], right.offset))
        if not (positive and right and right.is_monomial):
            return None
        if not left:
            return PowerForm(-right.power, divide(node.inputs[0], right.slope), right.offset)
        source_indices = {build.broadcast(each.source_index, node.shape) for each in inputs if each is not None}
        if not left.is_monomial or len(source_indices) > 1:
            return None
        power = left.power + (right.power if node.op == "mul" else -right.power)
        return PowerForm(power, combine(left.slope, right.slope), left.offset)
    exponent = 1.0 if node.op == "abs" else _POWERS.get(node.op, node.params.get("y"))
    if node.op == "pow" and node.inputs[1].is_constant and node.inputs[1].size == 1:
        exponent = node.inputs[1].value.item()
    if exponent is None or not (positive and left and left.is_monomial):
        return None
    return PowerForm(left.power * exponent, build.remake(node, [left.slope, *node.inputs[1:]]), left.offset)


def _combined(node: Node, inputs: list[Dependence | None], site: Node) -> Dependence | None:
    """A sum or product over an axis, where each result happens to meet one element: a one-hot matrix, say."""
    moving = [k for k, each in enumerate(inputs) if each is not None]
    source_index = np.full(node.size, NONE)
    for position in moving:
        source = inputs[position]
        if source is None or not source.source_index.is_constant:
            return None
        try:
            links = reach(node, position)
        except TooLargeError:
            return None
        if links is None:
            return None
        rows, met = row_of_entries(links), source.source_index.value.ravel()[links.indices]
        rows, met = rows[met >= 0], met[met >= 0]
        source_index[rows] = np.where(source_index[rows] < 0, met, source_index[rows])
        if not np.array_equal(source_index[rows], met):
            return None
    source_indices = constant(source_index.reshape(node.shape))
    if len(moving) > 1 or not (source and source.form and source.form.power > 0 and is_linear(node, moving)):
        return Dependence(source_indices, None)
    slope = derivative(node, moving[0]).times(_where_read(source.source_index, source.form.slope, 0.0))
    (offset,) = substitute([node], {site: _filled(0.0, site)})
    if (known_zeros(offset) | (source_indices.value < 0)).all():
        offset = _filled(0.0, node)
    return Dependence(source_indices, PowerForm(source.form.power, build.reshape(slope, node.shape), offset))


def known_zeros(root: Node) -> HostArray:
    """The elements that constant zeros make zero, whatever the variables are."""
    zero: dict[Node, HostArray] = {}
    for node in ordered([root], lambda node: node.is_constant or node.op in ("mul", "add", "sub", "neg", "broadcast")):
        inputs = [zero.get(source, np.array(False)) for source in node.inputs]
        if node.is_constant:
            zero[node] = node.value == 0
        else:
            zero[node] = inputs[0] | inputs[-1] if node.op == "mul" else inputs[0] & inputs[-1]
    return np.broadcast_to(zero.get(root, False), root.shape)


def event_source(root: Node, site: Node, event_shape: Shape) -> tuple[Node, Node] | None:
    """Which whole event of `site` each event of the root is a multiple of (or -1), and the multiple."""
    size, batch = math.prod(event_shape), root.shape[: len(root.shape) - len(event_shape)]
    found = dependence(root, site)
    if found is None or found.form is None or root.shape != batch + event_shape:
        return None
    if found.form.power != 1 or not found.form.is_monomial or not _runs_through_events(found.source_index, size):
        return None
    slope = found.form.slope
    origins = slope.value if slope.is_constant else np.broadcast_to(positions(build.core(slope).shape), root.shape)
    if np.ptp(origins.reshape(-1, size), axis=1).any():
        return None
    first = positions(root.shape).reshape(-1, size)[:, 0].reshape(batch)
    source_index = lifted(lambda index: jnp.floor_divide(index, np.int32(size)))(build.take(found.source_index, first))
    return source_index, build.take(slope, first)


def _runs_through_events(source_index: Node, size: int, runs: HostArray | None = None) -> bool:
    """Whether each run of `size` source indices is k * size + (0, 1, ...), or is `NONE` throughout."""
    runs = positions(source_index.shape).reshape(-1, size) if runs is None else runs
    if (origins := build.sources(source_index)) is not None:
        return _runs_through_events(source_index.inputs[0], size, origins.ravel()[runs])
    if source_index.op == "take":
        table, index = source_index.inputs
        return table.size % size == 0 and _runs_through_events(table, size) and _runs_through_events(index, size, runs)
    if (fixed := _less_whole_events(source_index, size, runs)) is None:
        return False
    whole = (fixed == fixed[:, :1] // size * size + np.arange(size)).all(axis=1)
    return bool((whole | (source_index.is_constant & (fixed < 0).all(axis=1))).all())


def _less_whole_events(node: Node, size: int, runs: HostArray) -> HostArray | None:
    """The node at these places, less multiples of `size` that are the same along each run; if that is a constant."""
    if node.is_constant:
        return np.asarray(node.value.flat[runs])
    if (origins := build.sources(node)) is not None:
        return _less_whole_events(node.inputs[0], size, origins.ravel()[runs])
    if (runs == runs[:, :1]).all() and _is_multiple(node, size):
        return np.zeros(runs.shape, int)
    if node.op != "add":
        return None
    first, second = (
        _less_whole_events(term, size, np.broadcast_to(positions(term.shape), node.shape).flat[runs])
        for term in node.inputs
    )
    return None if first is None or second is None else first + second


def _is_multiple(node: Node, size: int) -> bool:
    if node.is_constant:
        return not (node.value % size).any()
    if node.op in ("mul", "add", "join"):
        return (any if node.op == "mul" else all)(_is_multiple(source, size) for source in node.inputs)
    return node.op in ("reshape", "broadcast", "transpose", "take") and _is_multiple(node.inputs[0], size)
