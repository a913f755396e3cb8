"""Single elements of large nodes: which of them are equal, and some of them without computing the rest."""

import math
from collections.abc import Sequence

import numpy as np
from jax import lax

from bayesdsl.graph import build
from bayesdsl.graph.algebra import lifted, where
from bayesdsl.graph.node import Node, constant, digest_of, ordered
from bayesdsl.numerics.arrays import HostArray, compact, positions

_SYMMETRIC = {"reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_and", "reduce_or"}
_MOVING = {"reshape", "broadcast", "transpose", "join"}
_DEEPEST = 150


def is_by_row(node: Node, rows: int) -> bool:
    """Whether each element follows from known elements of its inputs. A node smaller than the rows is a table."""
    if node.size < rows or node.operation is None:
        return node.op == "broadcast"
    if node.op == "dot_general":
        (contracted, _), (batch, _) = node.params["dimension_numbers"]
        return not batch and tuple(contracted) == (len(node.inputs[0].shape) - 1,)
    is_plain = node.is_elementwise or node.op in (*_SYMMETRIC, *_MOVING, "matvec")
    return is_plain or (node.op == "take" and node.inputs[1].is_constant)


def fingerprints(roots: Sequence[Node]) -> HostArray:
    """64 bits for each element of the roots, broadcast together. They agree where the expressions are the same."""
    prints: dict[Node, HostArray] = {}

    def of(node: Node) -> HostArray:
        if node not in prints:
            is_data = node.is_constant and node.dtype.kind != "c"
            own = compact(node.value) if is_data else positions(node.shape)
            bits = own.astype(np.float64 if own.dtype.kind == "f" else np.int64).view(np.uint64)
            prints[node] = _mixed(bits + _salt(b"" if is_data else node.digest))
        return prints[node]

    for node in ordered(roots, lambda node: is_by_row(node, 1)):
        prints[node] = _through(node, [of(source) for source in node.inputs])
    return _chained(b"", [of(root) for root in roots])


def _through(node: Node, prints: list[HostArray]) -> HostArray:
    assert node.operation is not None
    if node.is_elementwise:
        return _chained(node.operation.identity, prints)
    whole = [np.broadcast_to(own, source.shape) for own, source in zip(prints, node.inputs, strict=True)]
    if node.op in (*_MOVING, "take"):
        return np.asarray(node.operation.host(*([whole[0], node.inputs[1].value] if node.op == "take" else whole)))
    if node.op in _SYMMETRIC:
        summed = whole[0].sum(tuple(node.params["axes"]))
    elif node.op == "matvec":
        matrix = node.params["matrix"]
        entries = _chained(b"", [matrix.data.astype(np.float64).view(np.uint64), matrix.indices.astype(np.uint64)])
        summed = np.diff(np.append(np.uint64(0), np.cumsum(entries))[matrix.indptr])
    else:
        left = _mixed(whole[0] + _mixed(np.arange(whole[0].shape[-1], dtype=np.uint64))).sum(-1).ravel()
        summed = _chained(b"", [left[:, None], np.arange(node.size // left.size, dtype=np.uint64)])
    return _chained(node.digest, [summed.reshape(node.shape)])


def _salt(digest: bytes) -> HostArray:
    return np.frombuffer(digest_of(digest)[:8], np.uint64).reshape(())


def _chained(digest: bytes, prints: Sequence[HostArray]) -> HostArray:
    joint = _salt(digest)
    for each in prints:
        joint = _mixed(joint + each)
    return joint


def _mixed(bits: HostArray) -> HostArray:
    """The last step of SplitMix64."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = np.multiply(bits ^ (bits >> np.uint64(shift)), np.uint64(factor))
    return np.asarray(bits ^ (bits >> np.uint64(31)))


class Picker:
    """`node.flat[index]`, with the picking done on the data and the tables that the node is computed from."""

    def __init__(self, rows: int) -> None:
        self._rows, self._depth = rows, 0
        self._picked: dict[tuple[Node, bytes], Node] = {}

    def at(self, node: Node, index: HostArray) -> Node:
        """Where the index is -1 the result is arbitrary, and no gradient passes, not even a NaN."""
        least = _least(index)
        squeezed = np.squeeze(least)
        if (key := (node, digest_of(squeezed))) not in self._picked:
            self._depth += 1
            self._picked[key] = self._at(node, squeezed)
            self._depth -= 1
        picked = build.broadcast(build.reshape(self._picked[key], least.shape), index.shape)
        return picked if least.size == index.size else _guarded(picked, index)

    def _at(self, node: Node, index: HostArray) -> Node:
        filled = np.where(index < 0, index.max(), index)
        if not is_by_row(node, self._rows) or self._depth > _DEEPEST:
            return _guarded(build.take(node, filled), index)
        assert node.operation is not None
        source = node.inputs[0]

        def within(origins: HostArray) -> HostArray:
            """`origins` has the node's elements on its first axis."""
            return np.where((index < 0).reshape(index.shape + (1,) * (origins.ndim - 1)), -1, origins[filled])

        if node.is_elementwise:
            spread = [np.broadcast_to(positions(each.shape), node.shape).ravel() for each in node.inputs]
            origins = [
                index if each.size == node.size else within(own) for each, own in zip(node.inputs, spread, strict=True)
            ]
            return build.make(node.operation, list(map(self.at, node.inputs, origins)), index.shape, node.dtype)
        if (moved := build.sources(node)) is not None:
            return self.at(source, within(moved.ravel()))
        if node.op in _SYMMETRIC:
            axes = tuple(node.params["axes"])
            lines = np.moveaxis(positions(source.shape), axes, range(-len(axes), 0)).reshape(node.size, -1)
            reduced: Node = lifted(lambda x: getattr(lax, node.op)(x, (index.ndim,)))(self.at(source, within(lines)))
            return reduced
        if node.op == "join":
            return _guarded(self._of_parts(node.inputs, filled), index)
        if node.op == "matvec":
            product = build.matvec(node.params["matrix"][filled.ravel()], source, isolate=node.params["isolate"])
            return _guarded(build.reshape(product, index.shape), index)
        return _guarded(self._of_product(node, index), index)

    def _of_parts(self, parts: Sequence[Node], index: HostArray) -> Node:
        starts = np.cumsum([0, *(part.size for part in parts)])
        owner = np.searchsorted(starts, index, side="right") - 1
        picked = [self.at(parts[k], index[owner == k] - starts[k]) for k in np.unique(owner)]
        places = np.argsort(np.argsort(owner.ravel(), kind="stable"))
        return build.take(build.join(picked), places.reshape(index.shape))

    def _of_product(self, node: Node, index: HostArray) -> Node:
        left, right = node.inputs
        inner, columns = left.shape[-1], node.size // math.prod(left.shape[:-1])
        rows = _least(index // columns)
        rows = np.where(rows < 0, rows.max(), rows)
        matrix = self.at(left, rows.reshape(-1, 1) * inner + np.arange(inner))
        numbers = (((1,), tuple(node.params["dimension_numbers"][0][1])), ((), ()))
        product = lifted(lambda a, b: lax.dot_general(a, b, numbers, preferred_element_type=node.dtype))(matrix, right)
        column = np.maximum(_least(np.where(index < 0, -1, index % columns)), 0)
        return build.take(product, np.broadcast_to(positions(rows.shape) * columns + column, index.shape))


def _least(index: HostArray) -> HostArray:
    """With one element along each axis on which it does not change. -1 agrees with anything."""
    for axis in range(index.ndim):
        most = index.max(axis, keepdims=True)
        if ((index == most) | (index < 0)).all():
            index = most
    return index


def _guarded(picked: Node, index: HostArray) -> Node:
    if picked.is_constant or picked.dtype.kind != "f" or index.min() >= 0:
        return picked
    guarded: Node = where(constant(index >= 0), picked, lifted(lax.stop_gradient)(picked))
    return guarded
