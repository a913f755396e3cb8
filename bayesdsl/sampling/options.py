"""What a call asks for: checks of its arguments before anything is compiled, and the lengths of run that follow."""

import functools
import math
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np

from bayesdsl import thresholds
from bayesdsl.errors import ModelError
from bayesdsl.graph.node import Node
from bayesdsl.numerics import memory
from bayesdsl.numerics.memory import bytes_in_words as bytes_in_words
from bayesdsl.results.nested_rhat import are_many
from bayesdsl.sampling.devices.hardware import Machines

MOST_STORED_BYTES = 8 * 2**30
"""For the choice of a number of chains, which should not depend on the machine's memory."""
_SAFE_SHARE = 0.9  # of what fits now, for advice that must hold a moment later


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


@dataclass(frozen=True)
class Budget:
    """How many draws may be stored. Every machine holds them all, so the smallest decides."""

    sizes: Mapping[str, int]
    """The bytes of one draw, by name."""
    machines: Machines = field(default_factory=Machines)

    @classmethod
    def of_plain(cls, stored: Mapping[str, Node]) -> "Budget":
        return cls({name: node.size * node.dtype.itemsize for name, node in stored.items()})

    @functools.cached_property
    def _limit(self) -> int:
        return int(self.machines.gathered(np.array([memory.most_stored_bytes()]), self.machines.count).min())

    def allowed(self, draws: int, chains: int = 1) -> int:
        """This many in each chain, or as many as fit."""
        size = chains * sum(self.sizes.values())
        return draws if draws * size <= memory.ALWAYS_FITS else min(draws, self._limit // size)

    def require(self, draws: int, advice: str) -> None:
        if self.allowed(draws) < draws:
            raise ModelError(
                f"{draws:,} draws would take {bytes_in_words(draws * sum(self.sizes.values()))}, most of it for "
                f"'{max(self.sizes, key=self.sizes.__getitem__)}', but the memory limit for draws on this machine is "
                f"{bytes_in_words(self._limit)}. {advice}"
            )

    def require_of_a_fit(self, chains: int, length: int) -> None:
        """For a result with a draw for each of the fit's."""
        advice = "Bind the model to fewer rows at a time."
        if most := self.allowed(length, chains):
            every = math.ceil(length / max(_SAFE_SHARE * most, 1))
            advice = f"Pass fit.thinned({every}) in place of the fit, to use one draw in {every}."
        self.require(chains * length, advice)


def refuse_if_too_large(stored: Mapping[str, Node], draws: int, advice: str) -> None:
    Budget.of_plain(stored).require(draws, advice)


@dataclass(frozen=True)
class Request:
    """The arguments of `fit` that decide how long it runs and what it stores."""

    chains: int | None
    draws: int | None
    warmup: int | None
    ess: float
    thin: int
    stored: Mapping[str, Node]
    monitored: Mapping[str, Node]

    @property
    def longest_warmup(self) -> int:
        """Of any one plan. Where the draws are few, warm-up is not much longer than they are."""
        wanted = math.inf if self.draws is None else max(thresholds.WARMUP_FOR_FEW_DRAWS, 2 * self.draws * self.thin)
        return int(min(thresholds.LONGEST_WARMUP, wanted))

    def first_warmup(self, chains: int, for_a_few: int) -> int:
        """The sweeps of its first round, given what the kernels need to tune a few chains."""
        if self.warmup is not None:
            return self.warmup
        for_many = max(int(thresholds.WARMUP_SHARE_OF_MANY * for_a_few), thresholds.SHORTEST_WARMUP)
        return for_many if are_many(chains) else for_a_few

    def first_draws(self, chains: int) -> int:
        """The draws of each chain before they are first judged."""
        fewest = thresholds.FEWEST_DRAWS_OF_MANY if are_many(chains) else thresholds.FEWEST_DRAWS
        return self.draws or max(math.ceil(self.ess / thresholds.GUESSED_ESS_A_DRAW / chains), fewest)

    def sampling_sweeps(self, chains: int, sweeps_a_draw: Any) -> Any:
        """Of all chains, given the sweeps for each effective draw: a number, or an array of them."""
        return self.ess * sweeps_a_draw if self.draws is None else chains * self.draws * self.thin
