"""What bayesdsl raises, and how it says that an answer is doubtful."""

import inspect
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_PACKAGE = f"{Path(__file__).parent}{os.sep}"
_NAMES_SHOWN = 4


class ModelError(ValueError):
    """The model, the data or an argument is not valid. The message says what is wrong and what to do."""


class FitWarning(UserWarning):
    """A warning that a result may be wrong. The same message is kept in the result's `.problems`."""


class Problem(str):
    """One reason to doubt a result: a message, as a `str`, with a `.kind` that programs can test.

    Attributes:
        kind: A short name that stays the same when the wording changes, such as `"r_hat"` or `"divergences"`.
        sites: The names of the parameters or derived quantities that are affected, if any.
        message: What is wrong and what to do, as a plain `str`.
    """

    kind: str
    sites: tuple[str, ...]

    def __new__(cls, kind: str, message: str, sites: Iterable[str] = ()) -> "Problem":
        problem = super().__new__(cls, message)
        problem.kind, problem.sites = kind, tuple(sites)
        return problem

    @property
    def message(self) -> str:
        return str.__str__(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Problem, (self.kind, self.message, self.sites)


def warn(messages: Iterable[str], category: type[Warning] = FitWarning) -> None:
    """A warning for each, which points at the user's own line."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    for message in messages:
        warnings.warn(str(message), category, stacklevel=level)


def listed(names: Iterable[str], most: int = _NAMES_SHOWN) -> str:
    """The first few, and how many more there are."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def quoted(names: Iterable[object], most: int = _NAMES_SHOWN) -> str:
    return listed((f"'{name}'" if isinstance(name, str) else repr(name) for name in names), most)
