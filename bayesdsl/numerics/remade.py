"""Functions that can go to a worker, though they hold graphs or compiled code, which cannot."""

from collections.abc import Callable
from typing import Any


class Remade:
    """What is sent is `make`, which gives the same function again. It is called on first use."""

    def __init__(self, function: Callable[..., Any] | None, make: Callable[[], Callable[..., Any]]) -> None:
        self._function, self._make = function, make

    def __call__(self, *positional: Any, **keywords: Any) -> Any:
        self._function = self._function or self._make()
        return self._function(*positional, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return Remade, (None, self._make)

    def __deepcopy__(self, _: Any) -> "Remade":
        return self
