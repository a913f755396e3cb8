"""The arguments of `fit`, checked before anything is compiled."""

import math
import secrets
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from bayesdsl.errors import ModelError
from bayesdsl.graph.node import Node

MOST_STORED_BYTES = 8 * 2**30


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ModelError(f"{name} must be a whole number of at least {least}; got {value!r}.")
    return int(value)


def positive_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ModelError(f"{name} must be a positive number; got {value!r}.")
    return float(value)


def chosen_seed(seed: int | None) -> int:
    return secrets.randbelow(2**31) if seed is None else whole_number("seed", seed, 0)


def chosen_names(argument: str, names: str | Iterable[str] | None, available: Mapping[str, Node]) -> dict[str, Node]:
    """Those of the available quantities that are named, or all of them."""
    if names is None:
        return dict(available)
    wanted = [names] if isinstance(names, str) else list(names)
    for name in wanted or [""]:
        if name not in available:
            raise ModelError(f"{argument}= must name some of {list(available)}; got {name!r}.")
    return {name: node for name, node in available.items() if name in wanted}


def bytes_in_words(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def refuse_if_too_large(stored: Mapping[str, Node], draws: int, mend: str) -> None:
    size = draws * sum(node.size * node.dtype.itemsize for node in stored.values())
    if size > MOST_STORED_BYTES:
        largest = max(stored, key=lambda name: stored[name].size)
        raise ModelError(
            f"{draws:,} draws would take {bytes_in_words(size)}, most of it for '{largest}' with "
            f"{stored[largest].size:,} elements, and the limit is {MOST_STORED_BYTES // 2**30} GiB. {mend}"
        )
