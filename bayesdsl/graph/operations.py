"""The graph's own few operations, and NumPy's version of JAX's common ones.

All rearranging of elements is one of `reshape`, `broadcast`, `transpose`, `take` and `join`, so an analysis has few
cases. The NumPy versions let constants fold, and a model be checked, with nothing compiled.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import linalg, sparse, special

from bayesdsl.graph.node import Node, Operation, digest_of
from bayesdsl.numerics.arrays import Array, HostArray, Shape, is_a_run
from bayesdsl.numerics.elementary import log_gamma_above_zero
from bayesdsl.numerics.small_matrices import mahalanobis, traced_mahalanobis
from bayesdsl.numerics.sparse import Multiplier, gather
from bayesdsl.numerics.vectorised import log_half_erfc

_FEW_CHOICES = 4

JOIN = Operation(
    "join",
    b"join",
    lambda *parts: jnp.concatenate([jnp.ravel(part) for part in parts]),
    lambda *parts: np.concatenate([np.ravel(part) for part in parts]),
)

TO_INDEX = Operation(
    "convert_element_type",
    digest_of("convert_element_type", np.dtype(np.int32)),
    lambda x: lax.convert_element_type(x, np.int32),
    lambda x: x.astype(np.int32),
    elementwise=True,
)

LOG_GAMMA_ABOVE_ZERO = Operation(
    "lgamma", b"lgamma above zero", log_gamma_above_zero, special.gammaln, elementwise=True
)

LOG_HALF_ERFC = Operation(
    "log_half_erfc", b"log_half_erfc", log_half_erfc, lambda x: special.log_ndtr(-math.sqrt(2) * x), elementwise=True
)

REDUCTIONS: dict[str, Callable[..., Any]] = {
    "reduce_sum": np.sum, "reduce_prod": np.prod, "reduce_max": np.max, "reduce_min": np.min,
    "reduce_and": np.all, "reduce_or": np.any, "argmax": np.argmax, "argmin": np.argmin,
}  # fmt: skip

RUNNING: dict[str, np.ufunc] = {"cumsum": np.add, "cumprod": np.multiply, "cummax": np.maximum, "cummin": np.minimum}


def _take(source: Array, index: Array) -> Array:
    flat = jnp.ravel(source)
    if isinstance(index, np.ndarray) and is_a_run(index):
        first = int(index.flat[0])
        return lax.slice(flat, (first,), (first + index.size,)).reshape(index.shape)
    if flat.size <= _FEW_CHOICES < index.size:  # selects vectorise, and gathers do not
        return functools.reduce(lambda rest, k: jnp.where(index == k, flat[k], rest), range(1, flat.size), flat[0])
    return gather(flat, index)


TAKE = Operation("take", b"take", _take, lambda source, index: np.ravel(source)[index])
"""`source.flat[index]`, for an index that is always in range."""


def output(position: int) -> Operation:
    """One result of an operation that has several."""
    pick = operator.itemgetter(position)
    return Operation("output", digest_of("output", position), pick, pick, work=0)


def summing_by_label(count: int) -> Operation:
    """The sum of the values that carry each label from 0 to `count - 1`. Label -1 is left out."""

    def traced(values: Array, labels: Array) -> Array:
        if count <= _FEW_CHOICES:
            return jnp.stack([jnp.where(labels == label, values, 0).sum() for label in range(count)])
        return jax.ops.segment_sum(jnp.ravel(values), jnp.ravel(labels), count)

    def host(values: HostArray, labels: HostArray) -> HostArray:
        return np.bincount(labels.ravel() + 1, values.ravel(), count + 1)[1:]

    return Operation("sum_by_label", b"sum_by_label", traced, host)


def measuring_distances(count: int, size: int) -> Operation:
    """The `mahalanobis` distances of so many vectors of this size."""
    return Operation("mahalanobis", b"mahalanobis", traced_mahalanobis, mahalanobis, work=count * size * (size + 2) / 2)


def reshaping(shape: Shape) -> Operation:
    return Operation("reshape", b"reshape", lambda x: lax.reshape(x, shape), lambda x: np.reshape(x, shape), work=0)


def broadcasting(shape: Shape) -> Operation:
    traced, host = (lambda x: jnp.broadcast_to(x, shape)), (lambda x: np.broadcast_to(x, shape))
    return Operation("broadcast", b"broadcast", traced, host, work=0)


def multiplying(matrix: sparse.csr_array, *, isolate: bool) -> Operation:
    """`matrix @ source.flat` for a constant matrix."""
    return Operation(
        "matvec",
        digest_of("matvec", matrix.shape, matrix.indptr, matrix.indices, matrix.data, isolate),
        Multiplier(matrix, isolate=isolate),
        lambda source: matrix @ np.ravel(source),
        {"matrix": matrix, "isolate": isolate},
        work=matrix.nnz,
    )


def _divide(a: HostArray, b: HostArray) -> HostArray:
    quotient: HostArray = a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b
    return quotient


def _select(which: HostArray, *cases: HostArray) -> HostArray:
    chosen: HostArray = np.where(which, cases[1], cases[0]) if len(cases) == 2 else np.choose(which, cases, mode="clip")
    return chosen


HOST_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide, "rem": np.fmod, "neg": np.negative,
    "max": np.maximum, "min": np.minimum, "abs": np.abs, "sign": np.sign, "floor": np.floor, "ceil": np.ceil,
    "pow": np.power, "square": np.square, "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x), "cbrt": np.cbrt,
    "exp": np.exp, "exp2": np.exp2, "expm1": np.expm1, "log": np.log, "log1p": np.log1p, "logistic": special.expit,
    "sin": np.sin, "cos": np.cos, "tan": np.tan, "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan,
    "atan2": np.arctan2, "sinh": np.sinh, "cosh": np.cosh, "tanh": np.tanh, "asinh": np.arcsinh,
    "acosh": np.arccosh, "atanh": np.arctanh, "lgamma": special.gammaln, "digamma": special.digamma,
    "erf": special.erf, "erfc": special.erfc, "erf_inv": special.erfinv, "bessel_i0e": special.i0e,
    "bessel_i1e": special.i1e, "igamma": special.gammainc, "igammac": special.gammaincc,
    "regularized_incomplete_beta": special.betainc, "nextafter": np.nextafter,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert, "is_finite": np.isfinite,
    "select_n": _select, "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "stop_gradient": lambda x: x,
}  # fmt: skip


def contraction_layout(array: HostArray, contracted: tuple[int, ...], batch: tuple[int, ...]) -> HostArray:
    """One side of a `dot_general` as (batch, kept, contracted)."""
    kept = [axis for axis in range(array.ndim) if axis not in (*contracted, *batch)]
    sizes = [int(np.prod([array.shape[axis] for axis in axes])) for axes in (batch, kept, contracted)]
    return array.transpose(*batch, *kept, *contracted).reshape(sizes)


def _cholesky(matrices: HostArray) -> HostArray:
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        return np.full(matrices.shape, np.nan) if matrices.ndim == 2 else np.stack([*map(_cholesky, matrices)])


def _triangular_solve(a: HostArray, b: HostArray, params: dict[str, Any]) -> HostArray:
    a = np.tril(a) if params["lower"] else np.triu(a)
    if params["unit_diagonal"]:
        a = np.where(np.eye(a.shape[-1], dtype=bool), 1, a)
    flipped = params["transpose_a"] == params["left_side"]
    a, b = a.mT if flipped else a, b if params["left_side"] else b.mT
    singular = np.asarray(~np.diagonal(a, axis1=-2, axis2=-1).all(-1))[..., None, None]
    solved = linalg.solve_triangular(
        np.where(singular, np.nan, a), b, lower=params["lower"] != flipped, check_finite=False
    )
    return np.asarray(solved if params["left_side"] else solved.mT)


def host_version(name: str, params: dict[str, Any], shape: Shape) -> Callable[..., Any] | None:
    """NumPy's way to run a JAX primitive, where there is one."""
    if name in HOST_ELEMENTWISE:
        return HOST_ELEMENTWISE[name]
    if name in REDUCTIONS:
        axes = tuple(params["axes"])
        return lambda x: REDUCTIONS[name](x, axis=axes[0] if len(axes) == 1 else axes)
    if name in RUNNING:
        flip = functools.partial(np.flip, axis=params["axis"] if params["reverse"] else ())
        return lambda x: flip(RUNNING[name].accumulate(flip(x), axis=params["axis"]))
    if name == "dot_general":
        left, right = zip(*params["dimension_numbers"], strict=True)
        return lambda a, b: (contraction_layout(a, *left) @ contraction_layout(b, *right).mT).reshape(shape)
    simple: dict[str, Callable[..., Any]] = {
        "integer_pow": lambda x: x ** params["y"],
        "convert_element_type": lambda x: x.astype(params["new_dtype"]),
        "transpose": lambda x: x.transpose(params["permutation"]),
        "optimization_barrier": lambda *arrays: arrays,
        "cholesky": _cholesky,
        "triangular_solve": lambda a, b: _triangular_solve(a, b, params),
        "platform_index": lambda: len(params["platforms"]) - 1,  # the default comes last
        "iota": lambda: np.broadcast_to(np.indices(shape, sparse=True)[params["dimension"]], shape),
    }
    return simple.get(name)


@dataclass(frozen=True)
class Lookup:
    """A use of labels as indices, which must lie from 0 to `size - 1`. JAX itself would clamp them."""

    labels: Node
    size: int
    line: str
    may_skip: bool = False
    """Labels out of range may be meant, as for the reference level of `one_hot(g - 1, k - 1)`."""
    is_write: bool = False

    @property
    def out_of_range(self) -> HostArray:
        """Which labels are out of range, if they are known."""
        return np.asarray((self.labels.value < 0) | (self.labels.value >= self.size))


@dataclass(frozen=True)
class Window:
    """The slices of an array that a gather reads or a scatter writes, as flat positions in it.

    The fields follow XLA's gather.
    """

    array_shape: Shape
    slice_sizes: Shape
    window_axes: tuple[int, ...]
    """The axes of the result that run within a slice."""
    indexed_axes: tuple[int, ...]
    dropped_axes: tuple[int, ...] = ()
    paired_axes: tuple[tuple[int, int], ...] = ()
    """(axis of the array, axis of the starts) that move together."""

    @classmethod
    def of_gather(cls, array_shape: Shape, slice_sizes: Shape, numbers: Any) -> "Window":
        paired = tuple(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True))
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        return cls(array_shape, slice_sizes, numbers.offset_dims, numbers.start_index_map, dropped, paired)

    @classmethod
    def of_scatter(cls, array_shape: Shape, update_shape: Shape, numbers: Any) -> "Window":
        paired = tuple(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True))
        dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        lengths = iter(update_shape[axis] for axis in numbers.update_window_dims)
        sizes = tuple(1 if axis in dropped else next(lengths) for axis in range(len(array_shape)))
        return cls(
            array_shape, sizes, numbers.update_window_dims, numbers.scatter_dims_to_operand_dims, dropped, paired
        )

    @classmethod
    def of_slice(cls, array_shape: Shape, slice_sizes: Shape) -> "Window":
        axes = tuple(range(len(array_shape)))
        return cls(array_shape, slice_sizes, axes, axes)

    @property
    def choices(self) -> list[int]:
        """How many starts are in range, for each indexed axis."""
        return [self.array_shape[axis] - self.slice_sizes[axis] + 1 for axis in self.indexed_axes]

    def locate(self, batch: Shape, starts: list[Array], xp: Any = jnp) -> tuple[Array, Array]:
        """The flat position of each element of each slice, starts clamped; and whether its start was in range."""
        strides = [math.prod(self.array_shape[axis + 1 :]) for axis in range(len(self.array_shape))]
        rank = len(batch) + len(self.window_axes)
        batch_axes = [axis for axis in range(rank) if axis not in self.window_axes]

        def along(axis: int, length: int) -> Array:
            return np.arange(length, dtype=np.int32).reshape((length,) + (1,) * (rank - axis - 1))

        fixed = np.zeros((), np.int32)
        kept = [axis for axis in range(len(self.array_shape)) if axis not in self.dropped_axes]
        for axis, result_axis in zip(kept, self.window_axes, strict=True):
            fixed = fixed + strides[axis] * along(result_axis, self.slice_sizes[axis])
        for axis, batch_axis in self.paired_axes:
            fixed = fixed + strides[axis] * along(batch_axes[batch_axis], batch[batch_axis])
        moving, in_range = xp.zeros(batch, np.int32), xp.ones(batch, bool)
        for start, axis, choices in zip(starts, self.indexed_axes, self.choices, strict=True):
            moving = moving + xp.clip(start.astype(np.int32), 0, choices - 1) * np.int32(strides[axis])
            in_range = in_range & (start >= 0) & (start < choices)
        within = tuple(self.window_axes)
        return xp.expand_dims(moving, within) + fixed, xp.expand_dims(in_range, within)
