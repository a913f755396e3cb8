"""A traced function on a GPU: the form that suits it there, and the time that it will take."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from bayesdsl import thresholds
from bayesdsl.graph.jaxprs import jaxprs_in, opened, with_equations_replaced
from bayesdsl.graph.operations import Window
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.sparse import repeatable_sums

_TYPICAL_TURNS = 5
_ARRAYS_ALIVE = 6
_PIECE = 256  # of a long inner product
_FEWEST_PIECES = 8
_FULL_FLOAT64 = ("6.0", "7.0", "8.0", "9.0", "10.0")  # CUDA compute capabilities


def in_gpu_form(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, up to rounding, with two kinds of sum done otherwise.

    A scatter that adds floats leaves their order, and so their last bits, to chance. Such scatters come from sums by
    label, from the gradient of any lookup, and from the user's own code. And a matrix product gets threads by the size
    of its result, so one that sums many rows into a few numbers, as the gradient of a regression does, leaves the GPU
    nearly idle.
    """

    def rewritten(*arguments: Any) -> Any:
        closed, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
        flat = jax.core.eval_jaxpr(*opened(with_equations_replaced(closed, _RULES)), *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(results), flat)

    return rewritten


def _in_a_fixed_order(scatter: Any) -> Callable[..., Array] | None:
    params = scatter.params

    def added(array: Array, starts: Array, updates: Array) -> Array:
        window = Window.of_scatter(array.shape, updates.shape, params["dimension_numbers"])
        at, in_range = window.locate(starts.shape[:-1], list(jnp.moveaxis(starts, -1, 0)))
        labels = jnp.where(in_range | (params["mode"] == lax.GatherScatterMode.CLIP), at, -1)
        sums = repeatable_sums(updates, jnp.broadcast_to(labels, updates.shape), array.size).reshape(array.shape)
        return array + sums if scatter.primitive.name == "scatter-add" else array - sums

    return None if params["unique_indices"] else added


def _in_pieces(product: Any) -> Callable[..., Array] | None:
    """The longest summed axis is cut into pieces, whose products go side by side and are then added."""
    (summed, batch), result = product.params["dimension_numbers"], product.outvars[0].aval
    lengths = [product.invars[0].aval.shape[axis] for axis in summed[0]]
    if max(lengths, default=0) < _FEWEST_PIECES * _PIECE or not 1 < result.size <= _PIECE**2:
        return None
    length, which = max(lengths), lengths.index(max(lengths))
    piece = min(range(_PIECE, 2 * _PIECE), key=lambda each: -length % each > 0)  # a divisor spares a padded copy
    pieces = math.ceil(length / piece)

    def cut(array: Array, axis: int) -> Array:
        padded = jnp.pad(array, [(0, (pieces * piece - length) * (each == axis)) for each in range(array.ndim)])
        return jnp.moveaxis(padded.reshape(*array.shape[:axis], pieces, piece, *array.shape[axis + 1 :]), axis, 0)

    def multiplied(left: Array, right: Array) -> Array:
        one = functools.partial(lax.dot_general, dimension_numbers=(summed, batch), preferred_element_type=result.dtype)
        return jax.vmap(one)(cut(left, summed[0][which]), cut(right, summed[1][which])).sum(axis=0)

    return multiplied


_RULES = {"scatter-add": _in_a_fixed_order, "scatter-sub": _in_a_fixed_order, "dot_general": _in_pieces}


class Footprint(NamedTuple):
    operations: int
    """As written, which is what compiling costs."""
    in_sequence: float
    """As run in one turn of the outermost loops, which is what a GPU must launch one after another."""
    bytes: int
    """Of the largest few intermediate arrays."""

    @property
    def seconds_to_compile(self) -> float:
        """Beyond what compiling for a CPU takes."""
        return thresholds.GPU_SECONDS_TO_COMPILE + self.operations * thresholds.GPU_SECONDS_TO_COMPILE_AN_OPERATION

    def seconds(self, work: float, gpu: Any) -> float:
        """Of one run that does this much arithmetic."""
        return self.in_sequence * thresholds.GPU_SECONDS_AN_OPERATION + work / work_a_second(gpu)


def work_a_second(gpu: Any) -> float:
    is_full = getattr(gpu, "compute_capability", None) in _FULL_FLOAT64
    return thresholds.GPU_WORK_A_SECOND if is_full else thresholds.GRAPHICS_CARD_WORK_A_SECOND


def footprint(function: Callable[..., Any], *example: Any) -> Footprint:
    sizes: list[int] = []

    def length(jaxpr: Any, unknown_turns: int) -> float:
        total = 0.0
        for equation in opened(jaxpr)[0].eqns:
            sizes.append(sum(var.aval.size for var in equation.outvars))
            turns = unknown_turns if equation.primitive.name == "while" else equation.params.get("length", 1)
            bodies = [body for value in equation.params.values() for body in jaxprs_in(value)]
            total += 1 + turns * sum(length(body, _TYPICAL_TURNS) for body in bodies)
        return total

    in_sequence = length(jax.make_jaxpr(function)(*example), 1)
    return Footprint(len(sizes), in_sequence, 8 * sum(sorted(sizes)[-_ARRAYS_ALIVE:]))
