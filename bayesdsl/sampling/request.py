"""What a call of `fit` asks for, and the lengths of run that follow from it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from bayesdsl.graph.node import Node
from bayesdsl.results.groups import are_many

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
