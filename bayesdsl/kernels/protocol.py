"""What every kernel offers to the sweep."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesdsl.graph.evaluate import Values
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.moves import POSITION

State = Any
"""A kernel's own arrays, for one chain: its tuning, and sums that can be pooled over chains."""
States = Any
"""The same on the host, with a first axis for the chains."""
Updates = dict[str, Array]

CALL_WORK = 300.0
"""The cost of launching a few small operations, in the units of `graph.evaluate.work`."""


class Kernel(ABC):
    """A transition that leaves the posterior unchanged.

    It holds graphs, in which all that is constant has been folded.
    """

    kind: ClassVar[str]
    """The method's name in `Step.kind`, which saved fits hold."""
    title: ClassVar[str] = ""
    """Its name in a step's words, for a kernel that `for_many_chains` exchanges for another."""
    follows_gradient: ClassVar[bool] = False
    """It moves all its sites together along their gradient, so correlations among them need no further move."""
    warmup = 100
    """The sweeps that it needs for tuning."""

    @property
    def main(self) -> "Kernel":
        """For a kernel that is made of several, the one that gives its step a kind."""
        return self

    def init(self, chains: Sequence[Values]) -> tuple[list[Updates], States]:
        """Better starts for its sites, where it knows any, and its first states."""
        return [{} for _ in chains], ()

    @abstractmethod
    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        """Move one chain. `adaptation_rate` is how far it may retune itself, and is 0 once warm-up is over."""

    def adapt(self, states: States, *, reshape: bool) -> States:
        """Pool the tuning of all chains after a window, and clear the sums.

        With `reshape`, learn the covariance too.
        """
        return states

    def for_many_chains(self) -> "Kernel":
        """A kernel in which no chain may take much longer than the others, since side by side all would wait."""
        return self

    def after_divergences(self, states: States) -> States | None:
        """More cautious states, if a window without tuning showed a need for them."""
        return None

    def has_long_tails(self, states: States) -> bool:
        """Whether a chain has been so far out since `adapt` that a few such draws decide the means and the sds."""
        return False

    @abstractmethod
    def work(self, states: States | None) -> float:
        """The counted arithmetic of one step; with no `states`, that of a typical one before any tuning."""

    def report(self, states: States) -> dict[str, Any]:
        """Fields of a `StepReport`, from the sums since `adapt`."""
        return {}


@dataclass(frozen=True)
class InOrder(Kernel):
    """Several kernels as one. It reports for the last."""

    kernels: tuple[Kernel, ...]

    @property
    def main(self) -> Kernel:
        return self.kernels[-1].main

    @property
    def warmup(self) -> int:  # type: ignore[override]
        return max(kernel.warmup for kernel in self.kernels)

    def init(self, chains: Sequence[Values]) -> tuple[list[Updates], States]:
        updates: list[Updates] = [{} for _ in chains]
        states = []
        for kernel in self.kernels:
            found, state = kernel.init([{**values, **moved} for values, moved in zip(chains, updates, strict=True)])
            updates = [moved | more for moved, more in zip(updates, found, strict=True)]
            states.append(state)
        return updates, states

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        updates: Updates = {}
        states = []
        for kernel, own in zip(self.kernels, state, strict=True):
            moved, own = kernel.step({**values, **updates}, own, random.fork(), adaptation_rate)
            updates |= moved
            states.append(own)
        return updates, states

    def adapt(self, states: States, *, reshape: bool) -> States:
        return [kernel.adapt(own, reshape=reshape) for kernel, own in zip(self.kernels, states, strict=True)]

    def for_many_chains(self) -> Kernel:
        return InOrder(tuple(kernel.for_many_chains() for kernel in self.kernels))

    def after_divergences(self, states: States) -> States | None:
        careful = [kernel.after_divergences(own) for kernel, own in zip(self.kernels, states, strict=True)]
        if all(each is None for each in careful):
            return None
        return [own if each is None else each for own, each in zip(states, careful, strict=True)]

    def has_long_tails(self, states: States) -> bool:
        return any(kernel.has_long_tails(own) for kernel, own in zip(self.kernels, states, strict=True))

    def work(self, states: States) -> float:
        return sum(kernel.work(states and states[k]) for k, kernel in enumerate(self.kernels))

    def report(self, states: States) -> dict[str, Any]:
        return self.kernels[-1].report(states[-1])


def for_chains(count: int, /, **arrays: Any) -> dict[str, HostArray]:
    """The same state for every chain."""
    return {name: np.repeat(np.asarray(array, float)[None], count, axis=0) for name, array in arrays.items()}


def stacked(groups: Sequence[States]) -> States:
    """The states of several groups of chains, as one."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *groups)


def of_chains(states: States, chains: Any) -> States:
    """The states of the chains that an index picks."""
    return jax.tree.map(lambda array: array[chains], states)


def repeated(
    repeats: int,
    once: Callable[[Values, State, RandomStream], tuple[Updates, State]],
    changing: Values,
    values: Values,
    state: State,
    random: RandomStream,
) -> tuple[Updates, State]:
    """Run `once` for each `POSITION`, with that row of the state. It updates the sites named in `changing`."""
    if repeats == 1:
        updates, row = once({**values, POSITION: 0}, jax.tree.map(lambda rows: rows[0], state), random)
        return updates, jax.tree.map(lambda each: each[None], row)

    def body(moved: Updates, inputs: tuple[Array, State]) -> tuple[Updates, State]:
        position, row = inputs
        return once({**values, **moved, POSITION: position}, row, random.at(position))

    return lax.scan(body, {name: values[name] for name in changing}, (jnp.arange(repeats), state))


def chance_of(log_ratio: Array) -> Array:
    """That of a Metropolis move. NaN, as between two impossible points, refuses."""
    return jnp.where(jnp.isnan(log_ratio), 0, jnp.exp(jnp.minimum(log_ratio, 0)))


def accepts(random: RandomStream, log_ratio: Array) -> tuple[Array, Array]:
    """The Metropolis decision, and its probability."""
    chance = chance_of(log_ratio)
    return random.uniform(jnp.shape(log_ratio)) < chance, chance
