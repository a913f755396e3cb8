"""Python functions within a graph, known by their code and by what they read, since an address means nothing later."""

import io
import pickle
import sysconfig
from types import CodeType, FunctionType, ModuleType
from typing import Any

from bayesdsl.graph.node import digest_of

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def digest_of_code(value: Any) -> bytes:
    """Of a function, or of anything that holds one. What cannot be looked into is equal only to itself."""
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
