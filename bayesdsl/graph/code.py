"""The user's Python code: where it is, and what a function within a graph computes."""

import contextlib
import dis
import functools
import io
import linecache
import pickle
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np
import numpyro
from jax.extend.linear_util import WrappedFun

from bayesdsl.graph.node import digest_of

LIBRARIES = (
    *(f"{Path(path).parent}/" for path in (jax.__file__, numpyro.__file__, np.__file__, Path(__file__).parent)),
    contextlib.__file__,
)
PACKAGES = frozenset({"bayesdsl", "jax", "jaxlib", "numpyro", "numpy", "scipy", "builtins", "math", "_operator"})
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def line_in_words(file: str, number: int) -> str:
    """As `file:line (source)`."""
    source = linecache.getline(file, number).strip()
    return f"{Path(file).name}:{number}" + (f" ({source})" if source else "")


def users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The first frame that is the user's own code."""
    own = ((frame.f_code.co_filename, number) for frame, number in frames)
    return next((line_in_words(*each) for each in own if not each[0].startswith(LIBRARIES)), "an unknown line")


@functools.lru_cache(256)
def keywords_of_call(code: CodeType, offset: int) -> tuple[Any, ...]:
    """Python loads their names, as a tuple, just before the call."""
    *before, call = (step for step in dis.get_instructions(code) if step.offset <= offset)
    names = next((step for step in reversed(before) if step.opname not in ("PRECALL", "EXTENDED_ARG")), call)
    is_named = names.opname == "KW_NAMES" or call.opname == "CALL_KW"
    return code.co_consts[names.arg] if is_named and names.arg is not None else ()


def reaches_users_code(value: Any, seen: set[int] | None = None) -> bool:
    """Whether this is a function of the user's, or one that JAX has wrapped around such a function."""
    seen = set() if seen is None else seen
    if id(value) in seen:
        return False
    seen.add(id(value))
    if isinstance(value, FunctionType):
        if not value.__code__.co_filename.startswith(LIBRARIES):
            return True
        inner = [cell.cell_contents for cell in value.__closure__ or ()]
    elif isinstance(value, functools.partial):
        inner = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, WrappedFun):
        inner = [value.f]
    elif isinstance(value, tuple | list):
        inner = [*value]
    else:  # such as an object with a `__call__`
        return callable(value) and type(value).__module__.partition(".")[0] not in PACKAGES
    return any(reaches_users_code(each, seen) for each in inner)


def digest_of_code(value: Any) -> bytes:
    """By its code and by what it reads, since an address means nothing later.

    Of a function, or of anything that holds one. What cannot be looked into is equal only to itself.
    """
    describer = _Describer(written := io.BytesIO())
    try:
        describer.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError):
        return digest_of(id(value))
    return digest_of(written.getvalue())


class _Describer(pickle.Pickler):
    """What it writes is only ever hashed."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # or the bytes would depend on which equal objects are the same object
        self._seen: set[FunctionType] = set()

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if isinstance(value, type) and "<locals>" in value.__qualname__:
            return value.__bases__, [each for each in vars(value).values() if isinstance(each, FunctionType)]
        if not isinstance(value, FunctionType):
            return None
        if value in self._seen:
            return value.__qualname__
        self._seen.add(value)
        code, cells = value.__code__, [cell.cell_contents for cell in value.__closure__ or ()]
        if code.co_filename.startswith(_INSTALLED):
            return value.__module__, value.__qualname__, cells
        outer = [value.__globals__.get(name) for name in _names_in(code)]
        return code, value.__defaults__, value.__kwdefaults__, cells, outer


def _names_in(code: CodeType) -> list[str]:
    inner = [name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each)]
    return [*code.co_names, *inner]
