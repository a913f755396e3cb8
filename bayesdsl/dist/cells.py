"""Some elements of a batch, as a distribution of their own."""

import copy
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, MixtureSameFamily, constraints, transforms

from bayesdsl.numerics.arrays import HostArray, Shape


def at_cells(distribution: Any, batch: Shape, cells: HostArray) -> Any:
    """For an unwrapped distribution that is broadcast to `batch`, and flat positions in that.

    Raises `NotImplementedError` if it holds an array whose axes are not declared.
    """
    index = np.unravel_index(cells, batch or (1,))

    def picked(value: Any, inner_axes: int | None) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(picked(each, inner_axes) for each in value)
        if isinstance(value, Distribution | transforms.Transform | constraints.Constraint):
            return rebuilt(value, inner_axes or 0)
        if not isinstance(value, jax.Array | np.ndarray) or not value.ndim:
            return value
        if inner_axes is None:
            raise NotImplementedError
        inner = value.shape[max(value.ndim - inner_axes, 0) :]
        if value.size == np.prod(inner):
            return value.reshape(inner)
        return jnp.broadcast_to(value, (batch or (1,)) + inner)[index]

    def rebuilt(holder: Any, inner_axes: int) -> Any:
        part = copy.copy(holder)
        for name, value in vars(holder).items():
            if name == "_batch_shape":
                part._batch_shape = (len(cells), *value[len(value) - inner_axes :])
            elif name != "_inv":
                own = _own_axes(holder, name, value)
                vars(part)[name] = picked(value, None if own is None else inner_axes + own)
        return part

    return rebuilt(distribution, 0)


def _own_axes(holder: Any, name: str, value: Any) -> int | None:
    """How many last axes of an attribute are not those of the batch."""
    if isinstance(holder, MixtureSameFamily) and name == "_component_distribution":
        return 1
    if isinstance(value, Distribution):
        return max(holder.event_dim - value.event_dim, 0)
    if not isinstance(holder, Distribution):
        is_scalar = not (holder.domain if isinstance(holder, transforms.Transform) else holder).event_dim
        return 0 if is_scalar else None
    for family in type(holder).__mro__:
        declared = vars(family).get("arg_constraints", {})
        if isinstance(declared, dict) and name in declared:
            return 0 if constraints.is_dependent(declared[name]) else int(declared[name].event_dim)
    return 0 if name == "_mask" else None
