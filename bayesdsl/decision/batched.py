"""Running a NumPy function of one draw on all draws at once, as `jax.vmap` does but with nothing to compile.

The function is given stand-ins that hide the axis of the draws, so a sum or a maximum cannot mix draws. Whatever they
do not support raises an error, and the caller then takes a slower way.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin

from bayesdsl.numerics.arrays import HostArray, Shape
from bayesdsl.results.indexing import LeadsPandas, SiteLabels, aligned, shared_labels

_MOST_BRANCHES = 256
_SMALL_SIZE = 64  # the elements up to which it pays to copy a site, or to treat each on its own
_REDUCTIONS = ("sum", "mean", "max", "min", "amax", "amin", "prod", "any", "all", "std", "var", "argmax", "argmin")
_ELEMENTWISE = ("where", "clip", "round", "isclose")
_METHODS = ("dot", "cumsum", "ravel", "reshape", "exp", "log", "sqrt")  # arrays of objects call the last three


def in_batch(function: Callable[[Callable[[HostArray], Any]], Any], count: int) -> HostArray:
    """The results as (draw, ...). Where an `if` parts the draws, the function runs again on each part."""
    waiting: list[Any] = [slice(None)]
    parts: list[HostArray] = []
    results = []
    while waiting:
        if len(waiting) + len(parts) > min(_MOST_BRANCHES, count):
            raise NotImplementedError("The function branches too often.")
        rows = waiting.pop()
        numbers = np.arange(count)[rows]
        try:
            found = _spread(function(functools.partial(_pick, rows)))
        except _Branch as branch:
            waiting += [numbers[branch.taken], numbers[~branch.taken]]
            continue
        parts.append(numbers)
        results.append(np.moveaxis(np.broadcast_to(found, (*np.shape(found)[:-1], len(numbers))), -1, 0))
    joined = np.concatenate(results)
    ordered = np.empty_like(joined)
    ordered[np.concatenate(parts)] = joined
    return ordered


def _pick(rows: Any, array: HostArray) -> "Batched":
    values = array[rows].transpose(*range(1, array.ndim), 0)
    return Batched(np.ascontiguousarray(values) if array[0].size <= _SMALL_SIZE else values)


class _Branch(BaseException):
    """Not an `Exception`, so that the function's own `except` lets it through."""

    def __init__(self, taken: HostArray) -> None:
        self.taken = taken


def _spread(operand: Any) -> Any:
    """With the draws on a last axis, which has length 1 for a constant."""
    if isinstance(operand, Batched):
        return operand._values
    if operand is None or isinstance(operand, int | float):
        return operand
    if (array := np.asarray(operand)).dtype != object:
        return array[..., None]
    cells = [cell._values if isinstance(cell, Batched) else np.array([cell]) for cell in array.flat]
    return np.stack(np.broadcast_arrays(*cells)).reshape(*array.shape, -1)


def _gathered(result: Any) -> Any:
    return Batched(_spread(result)) if isinstance(result, np.ndarray) and result.dtype == object else result


class Batched(LeadsPandas, NDArrayOperatorsMixin):
    """It acts as the array of one draw, and holds those of all draws as (..., draw)."""

    def __init__(self, values: HostArray, labels: SiteLabels | None = None) -> None:
        self._values, self.labels = values, labels

    @property
    def shape(self) -> Shape:
        return self._values.shape[:-1]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["Batched"]:
        return (self[place] for place in range(len(self)))

    def __getitem__(self, index: Any) -> "Batched":
        index, kept = self.labels.resolved(index) if self.labels else (index, None)
        return Batched(self._values[(*(index if isinstance(index, tuple) else (index,)), slice(None))], kept)

    def __bool__(self) -> bool:
        taken = self._values.reshape(self._values.shape[-1]).astype(bool)
        if taken.any() and not taken.all():
            raise _Branch(taken)
        return bool(taken[0])

    def __array__(self, dtype: Any = None, copy: Any = None) -> HostArray:
        """An array of scalar stand-ins, on which NumPy works through their operators."""
        if self.size > _SMALL_SIZE or dtype not in (None, object):
            raise TypeError("It stands for many draws.")
        cells = np.empty(self.shape, object)
        for index in np.ndindex(self.shape):
            cells[(*index, ...)].fill(Batched(self._values[index]))
        return cells

    def __getattr__(self, name: str) -> Any:
        if name not in (*_REDUCTIONS, *_ELEMENTWISE, *_METHODS):
            raise AttributeError(name)
        return functools.partial(getattr(np, name), self)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, out: Any = None) -> Any:
        operands = tuple(aligned(operands))
        if ufunc is np.matmul:
            return _product(*operands)
        if method != "__call__" or ufunc.signature or (out and not (isinstance(out[0], Batched) and not out[0].ndim)):
            return NotImplemented
        return _elementwise(ufunc, operands)

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: Any) -> Any:
        name, arguments = function.__name__, aligned(arguments)
        if name in _REDUCTIONS and arguments[0] is self:
            return self._reduced(function, *arguments[1:], **options)
        if name in _ELEMENTWISE and not options and len(arguments) > 1:
            return _elementwise(function, arguments)
        if name == "dot":
            return _product(*arguments)
        if name == "norm" and self.ndim == len(arguments) == 1 and not options:
            return np.sqrt(self @ self)
        return _gathered(function(*map(_as_cells, arguments), **options))

    def _reduced(self, function: Any, axis: Any = None, **options: Any) -> "Batched":
        if axis is None:
            return Batched(function(self._values.reshape(self.size, -1), axis=0, **options))
        axes = normalize_axis_tuple(axis, self.ndim)
        return Batched(function(self._values, axis=axes if len(axes) > 1 else axes[0], **options))


def on_numbers(function: Callable[..., Any], operands: Any, ufunc: Any = None) -> Batched:
    """A function of scalars, in each draw. A `ufunc` that does the same is trusted where its results are finite."""
    columns = [each.reshape(-1) for each in np.broadcast_arrays(*map(_spread, operands))]
    if any(getattr(each, "ndim", 0) for each in operands):
        raise NotImplementedError("The function takes scalars.")
    with np.errstate(all="ignore"):
        if ufunc and ufunc.nin == len(columns) and np.isfinite(values := ufunc(*columns, dtype=float)).all():
            return Batched(values)
    try:
        return Batched(np.array(list(map(function, *(each.tolist() for each in columns)))))
    except (ArithmeticError, ValueError) as error:  # the caller's own `except` must not take it for all draws
        raise NotImplementedError("The function fails in some draws.") from error


def _as_cells(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return type(argument)(map(_as_cells, argument))
    return np.asarray(argument) if isinstance(argument, Batched) else argument


def _elementwise(function: Any, operands: Any) -> Batched:
    values = function(*map(_spread, operands))
    return Batched(values, shared_labels(operands, values.shape[:-1]))


def _product(left: Any, right: Any) -> Batched:
    """Of vectors and matrices."""
    left, right = _gathered(left), _gathered(right)
    operands = [each._values if isinstance(each, Batched) else np.asarray(each) for each in (left, right)]
    first, second = {2: "j", 3: "ij"}[_spread(left).ndim], {2: "j", 3: "jk"}[_spread(right).ndim]
    if not isinstance(left, Batched) and second == "j":
        return Batched(operands[0] @ operands[1])
    own = [axes + "d" * isinstance(each, Batched) for axes, each in ((first, left), (second, right))]
    return Batched(np.einsum(f"{own[0]},{own[1]}->{first[:-1]}{second[1:]}d", *operands))
