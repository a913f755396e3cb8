"""The arguments of `fit`, checked before anything is compiled."""

import math
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from bayesdsl.errors import ModelError
from bayesdsl.graph.node import Node
from bayesdsl.results.nested_rhat import are_many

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


# What a call of `fit` asks for, and the lengths of run that follow from it.

_ESS_A_DRAW = 0.625  # a first guess
_FEWEST_DRAWS = 200
_FEWEST_DRAWS_OF_MANY = 10
_LONGEST_WARMUP = 13_000
_WARMUP_SHARE_OF_MANY = 0.3  # they pool what they learn
_SHORTEST_WARMUP = 100


@dataclass(frozen=True)
class Request:
    chains: int | None
    draws: int | None
    warmup: int | None
    ess: float
    thin: int
    stored: Mapping[str, Node]
    monitored: Mapping[str, Node]

    @property
    def longest_warmup(self) -> int:
        return _LONGEST_WARMUP if self.draws is None else min(_LONGEST_WARMUP, max(2000, 2 * self.draws * self.thin))

    def first_warmup(self, chains: int, for_a_few: int) -> int:
        """The sweeps of its first round, given what the kernels need to tune a few chains."""
        if self.warmup is not None:
            return self.warmup
        return max(int(_WARMUP_SHARE_OF_MANY * for_a_few), _SHORTEST_WARMUP) if are_many(chains) else for_a_few

    def first_draws(self, chains: int) -> int:
        """The draws of each chain before they are first judged."""
        fewest = _FEWEST_DRAWS_OF_MANY if are_many(chains) else _FEWEST_DRAWS
        return self.draws or max(math.ceil(self.ess / _ESS_A_DRAW / chains), fewest)

    def sampling_sweeps(self, chains: int, sweeps_a_draw: float) -> float:
        """Of all chains, given the sweeps for each effective draw."""
        return self.ess * sweeps_a_draw if self.draws is None else chains * self.draws * self.thin
