"""Array types and the working precision."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from bayesdsl.numerics.runtime import keep_precision_in_callbacks, refuse_if_forked, refusing_compilation_if_forked

Array: TypeAlias = Any
"""A NumPy array, a JAX array or a tracer."""
HostArray: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

TINY = 1e-300
"""The least positive draw. It leaves room to be scaled before it underflows."""
HUGE = 1e300
BELOW_ONE = float(np.nextafter(1.0, 0.0))


def host_device() -> Any:
    """This process's CPU, unless JAX was told to do without it."""
    platforms = jax.config.values["jax_platforms"] or "cpu"
    return jax.local_devices(backend="cpu" if "cpu" in platforms else None)[0]


@contextmanager
def float64(*, needs_jax: bool = True) -> Iterator[None]:
    """Work in 64 bits on this thread alone. Infinities and NaN are values here, not NumPy warnings.

    Work that is not sent to a device stays on the CPU, where small operations are quickest. A forked process that
    cannot run JAX is refused here; or, without `needs_jax`, only if the work turns out to compile something.
    """
    if needs_jax:
        refuse_if_forked()
    keep_precision_in_callbacks()
    with (
        refusing_compilation_if_forked(),
        jax.enable_x64(True),
        jax.default_device(host_device()),
        np.errstate(all="ignore"),
    ):
        yield


def namespace(*values: Any) -> Any:
    """`jax.numpy` if any of these is a JAX array or a tracer, and else NumPy."""
    return jnp if any(isinstance(value, jax.Array) for value in values) else np


def compact(array: HostArray) -> HostArray:
    """The array with each broadcast axis cut back to length one."""
    if all(array.strides):
        return array[...]
    return array[(*(slice(0, 1) if stride == 0 else slice(None) for stride in array.strides), ...)]


def spread(array: HostArray, shape: Shape) -> HostArray:
    """`np.broadcast_to`, which takes ten times as long where there is nothing to do."""
    if array.shape != shape or 1 in shape:
        return np.broadcast_to(array, shape)
    (view := array.view()).flags.writeable = False
    return view


def positions(shape: Shape) -> HostArray:
    """The flat index of every element of an array of this shape."""
    return np.arange(math.prod(shape)).reshape(shape)


def is_a_run(index: HostArray) -> bool:
    """Whether the indices rise by one, as those of a slice do."""
    return index.size > 0 and index.flat[-1] - index.flat[0] == index.size - 1 and (np.diff(index.ravel()) == 1).all()


def element_name(name: str, index: tuple[int | str, ...]) -> str:
    """`b[2,0]` or `a[north]`, or the bare name for a scalar."""
    return f"{name}[{','.join(map(str, index))}]" if index else name
