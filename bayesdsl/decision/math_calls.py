"""Letting a function that calls `math` run on all draws at once.

`math` takes only floats. So the function is copied, and the copy finds versions of those names that also take the
stand-ins of `batched.py`. The user's function and the `math` module stay as they are.
"""

import functools
import math
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from scipy import special

from bayesdsl.decision.batched import Batched, on_numbers

_AS_IN_NUMPY = ("exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "fabs", "hypot", "sin", "cos", "tan", "tanh")
_UFUNCS = {name: getattr(np, name) for name in _AS_IN_NUMPY} | {
    "pow": np.power,
    "erf": special.erf,
    "erfc": special.erfc,
    "lgamma": special.gammaln,
}
_DEEPEST = 4


def _for_stand_ins(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*operands: Any, **options: Any) -> Any:
        if not any(isinstance(each, Batched) and not each.ndim for each in operands):
            return function(*operands, **options)
        return on_numbers(functools.partial(function, **options), operands, _UFUNCS.get(function.__name__))

    return call


_MATH = SimpleNamespace(
    **{name: _for_stand_ins(each) if callable(each) else each for name, each in vars(math).items() if name[0] != "_"}
)


def with_batched_math(value: Any, depth: int = 0) -> Any:
    """A copy if the function, or a helper in its module, uses `math`. Anything else is returned as it is."""
    if value is math:
        return _MATH
    if callable(value) and getattr(value, "__self__", None) is math:
        return getattr(_MATH, value.__name__)
    if type(value) is functools.partial:
        inner = with_batched_math(value.func, depth)
        return value if inner is value.func else functools.partial(inner, *value.args, **value.keywords)
    if type(value) is not FunctionType or depth > _DEEPEST:
        return value

    def changed(each: Any) -> Any:
        is_of_a_library = type(each) is FunctionType and each.__globals__ is not value.__globals__
        return each if is_of_a_library else with_batched_math(each, depth + 1)

    try:
        enclosed = [(cell, cell.cell_contents) for cell in value.__closure__ or ()]
    except ValueError:  # a variable that has no value yet
        return value
    cells = tuple(cell if (new := changed(old)) is old else CellType(new) for cell, old in enclosed)
    read = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
    names = {name: new for name, old in read.items() if (new := changed(old)) is not old}
    if not names and all(new is old for new, (old, _) in zip(cells, enclosed, strict=True)):
        return value
    copy = FunctionType(value.__code__, value.__globals__ | names, value.__name__, value.__defaults__, cells)
    copy.__kwdefaults__ = value.__kwdefaults__
    return copy


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _names(each)
