"""Arrays as a model's body sees them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from bayesdsl.errors import ModelError
from bayesdsl.language.watching import in_range, note_test_for_nan
from bayesdsl.numerics.arrays import HostArray

_derived: ContextVar[list[HostArray] | None] = ContextVar("derived", default=None)


@contextmanager
def noting_derived_integers() -> Iterator[list[HostArray]]:
    """The integer arrays that the body computes from its arguments, such as `g - 1`, which may serve as labels."""
    found: list[HostArray] = []
    token = _derived.set(found)
    try:
        yield found
    finally:
        _derived.reset(token)


def noted(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind == "i" and (derived := _derived.get()) is not None:
        derived.append(np.asarray(value))
    return value


def is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def _open_to_unknowns(name: str) -> Callable[..., Any]:
    """NumPy's method, or JAX's where it is given an unknown."""

    def method(self: "Data", *positional: Any, **keywords: Any) -> Any:
        owner = jnp.asarray(self) if is_traced((positional, keywords)) else super(Data, self)
        return getattr(owner, name)(*positional, **keywords)

    return method


def _rebinding(name: str) -> Callable[..., Any]:
    """`x += y` makes a new array, as in JAX, unless it can change a copy of the user's own as in NumPy."""

    def method(self: "Data", other: Any) -> Any:
        in_place = self.flags.writeable and not isinstance(other, jax.Array)
        return getattr(super(Data, self), f"__i{name}__")(other) if in_place else NotImplemented

    return method


def _not_text(numbers: "Data", other: Any) -> Any:
    if numbers.dtype.kind in "biuf" and isinstance(other, str):
        raise ModelError(
            f"Numbers, which begin {numbers.ravel()[:3].tolist()}, are compared with the text {other!r}, so that no "
            "row can match. Convert one of them."
        )
    return other


class Data(np.ndarray[Any, Any]):
    """An argument as the model's body sees it: a NumPy array that an unknown can index, and that has JAX's `.at`."""

    dot, clip, take = map(_open_to_unknowns, ("dot", "clip", "take"))
    __iadd__, __isub__, __imul__, __itruediv__, __ipow__ = map(_rebinding, ("add", "sub", "mul", "truediv", "pow"))

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if is_traced(parts):
            return jnp.asarray(self)[index]
        index = in_range(np.asarray(self), parts)
        return noted(super().__getitem__(index))

    def __eq__(self, other: object) -> Any:
        return super().__eq__(_not_text(self, other))

    def __ne__(self, other: object) -> Any:
        return super().__ne__(_not_text(self, other))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"The data have no column or attribute {name!r}: the body sees them as NumPy arrays. Use a function of "
            "NumPy, or compute it outside the model and pass it in."
        )

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        note_test_for_nan(*(context or (None, ()))[:2])
        if array.ndim == 0:
            return np.asarray(array)[()]
        return noted(array).view(Data)

    @property
    def at(self) -> Any:
        return jnp.asarray(self).at

    @property
    def values(self) -> "Data":
        """For bodies that were written for pandas."""
        return self.view()

    def to_numpy(self, dtype: Any = None) -> "Data":
        return self.view() if dtype is None else cast("Data", self.view().astype(dtype))


class Codes(Data):
    """What `bd.index` returns. A Series that they index gives its values for the labels that they stand for."""

    levels: pd.Index | None

    def __array_finalize__(self, source: Any) -> None:
        self.levels = source.levels if isinstance(source, Codes) else None


def fresh_view(array: HostArray) -> Any:
    """JAX remembers an array object in the precision that it first met it in, so each run of a body gets new views."""
    view = array.view() if isinstance(array, Data) else array.view(Data)
    view.flags.writeable = False
    return view
