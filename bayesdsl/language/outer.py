"""Data that a model's body reaches without being passed them: in globals, in closures and in the objects there."""

import copy
import dis
import functools
import inspect
import sysconfig
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from numpyro.primitives import Messenger

from bayesdsl.language.frames import is_frame, is_series

Replace = Callable[[str, Any, frozenset[str]], Any]
"""Given the name of some data, their value, and the words in the code that reads them."""

_INSTALLED = tuple(f"{sysconfig.get_path(kind)}/" for kind in ("stdlib", "purelib", "platlib"))
_OURS = f"{Path(__file__).parent.parent}/"
_WRITES = {"STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "DELETE_SUBSCR"}
_WRITING_METHODS = {"append", "extend", "insert", "pop", "remove", "clear", "update", "setdefault", "sort", "fill"}
_JITTED: Any = type(jax.jit(abs))
_MOST_ITEMS = 200
_DEEPEST = 12


class _Usage(NamedTuple):
    """By a function, with those that are nested in it."""

    globals: tuple[str, ...]
    written: frozenset[str]
    """Variables that it sets or changes in place, which are therefore not data."""
    words: frozenset[str]
    """Its attribute names and strings."""
    sets_a_global: bool


def with_outer_data(values: tuple[Any, ...], names: tuple[str, ...], replace: Replace) -> tuple[Any, ...]:
    """A model's function and arguments, each as a copy that reaches what `replace` gives. The originals stay."""
    package = getattr(inspect.unwrap(values[0]), "__module__", None) or ""
    walk = _Walk(replace, package.partition(".")[0])
    return tuple(walk.copied(name, value, frozenset(), 0) for name, value in zip(names, values, strict=True))


class _Walk:
    def __init__(self, replace: Replace, package: str) -> None:
        self._replace, self._package = replace, package
        self._done: dict[Any, Any] = {}
        self._holders: dict[str, list[Any]] = {}

    def copied(self, name: str, value: Any, words: frozenset[str], depth: int) -> Any:
        if _is_data(value):
            return self._replace(name, value, words)
        key = id(value), None if callable(value) else name
        if key not in self._done and depth < _DEEPEST:
            self._done[key] = value  # it may lead back to itself
            self._done[key] = self._with_parts_copied(name, value, words, depth + 1)
        return self._done.get(key, value)

    def _with_parts_copied(self, name: str, value: Any, words: frozenset[str], depth: int) -> Any:
        def changed(parts: Any, spelling: str) -> dict[Any, Any]:
            pairs = [(key, part) for key, part in parts if not _is_number(part) or type(value) is dict]
            copies = [(key, part, self.copied(spelling.format(name, key), part, words, depth)) for key, part in pairs]
            return {key: new for key, part, new in copies if new is not part}

        if isinstance(value, types.FunctionType):
            return self._function(value, depth)
        if isinstance(value, _JITTED):  # it would keep the arrays of its first call, as they were rounded then
            inner = self.copied(name, value.__wrapped__, words, depth)
            return value if inner is value.__wrapped__ else inner
        if isinstance(value, types.MethodType):
            words |= _usage(value.__code__).words if hasattr(value, "__code__") else frozenset()
            parts = (self.copied(name or "self", part, words, depth) for part in (value.__func__, value.__self__))
            return types.MethodType(*parts)
        if type(value) is functools.partial:
            keywords = value.keywords | changed(value.keywords.items(), "{1}")
            given = dict(enumerate(value.args)) | changed(enumerate(value.args), "{}.args[{}]")
            return functools.partial(self.copied(name, value.func, words, depth), *given.values(), **keywords)
        if type(value) is dict and len(value) <= _MOST_ITEMS:
            keys = [key for key in value if key in words] or value
            return value | new if (new := changed(((key, value[key]) for key in keys), "{}[{!r}]")) else value
        if (type(value) in (list, tuple) or hasattr(type(value), "_make")) and len(value) <= _MOST_ITEMS:
            new = changed(enumerate(value), "{}[{}]")
            return getattr(value, "_make", type(value))((dict(enumerate(value)) | new).values()) if new else value
        if new := changed(self._attributes(value, words), "{}.{}"):
            if isinstance(value, type):
                return type(value.__name__, (value,), new)
            is_module = isinstance(value, types.ModuleType)
            other = types.ModuleType(value.__name__) if is_module else copy.copy(value)
            vars(other).update(vars(value) | new)
            return other
        return value

    def _attributes(self, value: Any, words: frozenset[str]) -> list[tuple[str, Any]]:
        if isinstance(value, Messenger):
            return [("fn", value.fn)]
        if isinstance(value, types.ModuleType):
            return [pair for pair in vars(value).items() if pair[0] in words] if self._is_users(value) else []
        if type(value) is type and self._is_users(inspect.getmodule(value)):
            return [(name, each) for name, each in vars(value).items() if name[0] != "_" and hasattr(each, "shape")]
        is_record = type(value) is types.SimpleNamespace or self._is_users(inspect.getmodule(type(value)))
        return list(getattr(value, "__dict__", {}).items()) if is_record and not isinstance(value, type) else []

    def _is_users(self, module: types.ModuleType | None) -> bool:
        if module is None:  # loaded from a file, under no importable name
            return True
        return self._is_users_code(module.__name__, vars(module).get("__file__") or _INSTALLED[0])

    def _is_users_code(self, module: str, file: str) -> bool:
        package = module.partition(".")[0]
        return not file.startswith(_OURS) and (
            package in (self._package, "__main__") or not file.startswith(_INSTALLED)
        )

    def _function(self, function: types.FunctionType, depth: int) -> types.FunctionType:
        """In a library's function, such as a decorator's wrapper, only the functions that it wraps are followed."""
        code, scope = function.__code__, function.__globals__
        is_users = self._is_users_code(scope.get("__name__", ""), code.co_filename)
        if not is_users and not function.__closure__:
            return function
        usage = _usage(code)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        read: dict[str, tuple[Any, Any]] = {name: (cell, _contents(cell)) for name, cell in cells.items()}
        if is_users and not usage.sets_a_global:
            read |= {name: (scope, scope[name]) for name in usage.globals if name in scope and name not in cells}
        words = usage.words.union(*(value for _, value in read.values() if _is_list_of(value, str)))
        new: dict[str, Any] = {}
        for name, (holder, value) in read.items():
            if name not in usage.written and (is_users or isinstance(value, types.FunctionType | Messenger)):
                own = self.copied(self._unique(name, holder) if is_users else name, value, words, depth)
                new |= {} if own is value else {name: own}
        defaults = function.__defaults__
        if is_users and depth > 1:  # those of the model itself are arguments
            defaults = self.copied(f"the defaults of {function.__name__}", defaults, words, depth)
        if not new and defaults is function.__defaults__:
            return function
        closure = tuple(types.CellType(new.pop(name)) if name in new else cell for name, cell in cells.items())
        other = types.FunctionType(code, scope | new if new else scope, None, defaults, closure)
        other.__kwdefaults__ = function.__kwdefaults__
        for attribute in (*functools.WRAPPER_ASSIGNMENTS, "__dict__"):
            setattr(other, attribute, getattr(function, attribute))
        return other

    def _unique(self, name: str, holder: Any) -> str:
        """Two functions may each have a variable of this name."""
        holders = self._holders.setdefault(name, [])
        if id(holder) not in map(id, holders):
            holders.append(holder)
        return name + "′" * [*map(id, holders)].index(id(holder))


@functools.lru_cache(1024)
def _usage(code: types.CodeType) -> _Usage:
    steps = list(dis.get_instructions(code))
    inner = [_usage(each) for each in code.co_consts if isinstance(each, types.CodeType)]

    def start(step: dis.Instruction) -> Any:
        return step.positions and (step.positions.lineno, step.positions.col_offset)

    # `x[0] = 1` and `x.append(1)` begin in the source where the `x` does.
    writes = {
        start(step)
        for step in steps
        if step.opname in _WRITES or (step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _WRITING_METHODS)
    }
    written = {
        step.argval
        for step in steps
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF")
        or (step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and start(step) in writes)
    }
    names = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    constants = [part for each in code.co_consts for part in (each if isinstance(each, tuple) else [each])]
    words = {*code.co_names, *(each for each in constants if isinstance(each, str))}
    return _Usage(
        tuple(dict.fromkeys([*names, *(name for each in inner for name in each.globals)])),
        frozenset(written.union(*(each.written for each in inner))),
        frozenset(words.union(*(each.words for each in inner))),
        any(step.opname == "STORE_GLOBAL" for step in steps) or any(each.sets_a_global for each in inner),
    )


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it is not yet assigned
        return None


def _is_data(value: Any) -> bool:
    if type(value) is np.ndarray or (isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)):
        if not isinstance(value.dtype, np.dtype) or (value.dtype == np.uint32 and value.shape[-1:] == (2,)):
            return False  # a random key
        return value.dtype.kind in "biufUMm" or (
            value.ndim == 1 and all(map(np.isscalar, value[:1])) and value.dtype == object
        )
    return (
        isinstance(value, pd.Categorical)
        or is_series(value)
        or is_frame(value)
        or _is_number(value)
        or _is_list_of(value, int | float)
        or _is_list_of(value, str)
    )


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) or isinstance(value, np.integer | np.floating)


def _is_list_of(value: Any, kind: Any) -> bool:
    return type(value) is list and bool(value) and all(isinstance(item, kind) for item in value)
