"""JAX's gathers and scatters, as flat positions in the array that they index."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from bayesdsl.graph.node import Node
from bayesdsl.numerics.arrays import Array, HostArray, Shape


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
    def strays(self) -> HostArray:
        """Which labels are out of range, if they are known."""
        return np.asarray((self.labels.value < 0) | (self.labels.value >= self.size))


@dataclass(frozen=True)
class Window:
    """The slices of an array that a gather reads or a scatter writes; the fields follow XLA's gather."""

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

    def locate(self, batch: Shape, starts: list[Array]) -> tuple[Array, Array]:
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
        moving, in_range = jnp.zeros(batch, np.int32), jnp.ones(batch, bool)
        for start, axis, choices in zip(starts, self.indexed_axes, self.choices, strict=True):
            moving = moving + jnp.clip(start.astype(np.int32), 0, choices - 1) * np.int32(strides[axis])
            in_range = in_range & (start >= 0) & (start < choices)
        return jnp.expand_dims(moving, self.window_axes) + fixed, jnp.expand_dims(in_range, self.window_axes)
