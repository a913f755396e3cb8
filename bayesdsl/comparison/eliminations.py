"""Sites that can be integrated out exactly, given the others.

At any value x of them, p(rest) = p(x, rest) / p(x | rest) (Chib, 1995). So each needs only a likely x, and its
conditional density there.
"""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp

from bayesdsl.graph.evaluate import Values, evaluate, hoisted, work
from bayesdsl.graph.node import Node
from bayesdsl.kernels.protocol import Updates
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.elementary import finite_or_impossible
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.conditionals import conjugate, enumeration, gaussian, hmm
from bayesdsl.program.conditionals.conjugate_pairs import Conditional
from bayesdsl.program.conditionals.enumeration import CANDIDATE, CHOSEN, Choice
from bayesdsl.program.conditionals.gaussian import NOISE, GaussianBlock
from bayesdsl.program.program import NotApplicableError, Program

_NEWTON_STEPS = 3  # the later ones mend the rounding of the first


class Elimination(ABC):
    names: tuple[str, ...]

    @property
    @abstractmethod
    def nodes(self) -> list[Node]:
        """All that its conditional is computed from."""

    @abstractmethod
    def settled(self, values: Values) -> tuple[Updates, Array]:
        """Likely values of its sites, and the log of their conditional density."""

    @property
    def reads(self) -> frozenset[str]:
        return frozenset[str]().union(*(node.reads for node in self.nodes))

    @property
    def work(self) -> float:
        return work(self.nodes)


@dataclass
class Conjugate(Elimination):
    names: tuple[str, ...]
    conditional: Conditional

    @property
    def nodes(self) -> list[Node]:
        return list(self.conditional.parameters)

    def settled(self, values: Values) -> tuple[Updates, Array]:
        family, parameters = self.conditional.family, evaluate(self.nodes, values)
        value = family.draw(RandomStream(np.uint64(0)), *parameters)
        return {self.names[0]: value}, family.log_density(value, *parameters).sum()


@dataclass
class Gaussian(Elimination):
    names: tuple[str, ...]
    block: GaussianBlock

    @property
    def nodes(self) -> list[Node]:
        return [*self.block.drawn.values(), self.block.log_determinant]

    def settled(self, values: Values) -> tuple[Updates, Array]:
        step = hoisted(self.nodes, {**values, NOISE: jnp.zeros(self.block.size)}, self.names)
        means = {name: values[name] for name in self.names}
        for _ in range(_NEWTON_STEPS):
            *moved, log_determinant = step(means)
            means = dict(zip(self.names, moved, strict=True))
        return means, (log_determinant - self.block.size * math.log(2 * math.pi)) / 2


@dataclass
class FiniteSites(Elimination):
    """Finite sites whose elements fall into independent groups."""

    names: tuple[str, ...]
    choice: Choice

    @property
    def nodes(self) -> list[Node]:
        return [self.choice.density if self.choice.table is None else self.choice.table]

    @property
    def work(self) -> float:
        return self.choice.work

    def settled(self, values: Values) -> tuple[Updates, Array]:
        if self.choice.table is not None:
            scores = evaluate(self.nodes, values)[0][:, None]
        else:
            density = hoisted(self.nodes, values, [CANDIDATE])
            scores = lax.map(
                lambda state: density({CANDIDATE: state})[0], np.arange(self.choice.states, dtype=np.int32)
            )
        scores = finite_or_impossible(scores)
        results = evaluate(list(self.choice.results.values()), {**values, CHOSEN: scores.argmax(axis=0)})
        return dict(zip(self.choice.results, results, strict=True)), (
            scores.max(axis=0) - logsumexp(scores, axis=0)
        ).sum()


@dataclass
class HiddenStates(Elimination):
    names: tuple[str, ...]
    chain: hmm.StateChain

    @property
    def nodes(self) -> list[Node]:
        return [self.chain.single, self.chain.pair]

    @property
    def work(self) -> float:
        return self.chain.work + 300 * self.chain.site.shape[-1]

    def settled(self, values: Values) -> tuple[Updates, Array]:
        drawn = {self.names[0]: self.chain.draw(values, RandomStream(np.uint64(0)))}
        return drawn, self.chain.log_conditional({**values, **drawn})


def of_continuous_sites(program: Program, names: Sequence[str], points: Sequence[Values]) -> Iterator[Elimination]:
    left = list(names)
    for block in gaussian.affine_blocks(program, names):
        largest = [max(block, key=lambda name: program.sites[name].size)]
        for tried in [block, largest][: 1 + (len(block) > 1)]:
            with contextlib.suppress(NotApplicableError):
                yield Gaussian(tuple(tried), gaussian.derive(program, tried, points))
                left = [name for name in left if name not in tried]
                break
    for name in left:
        with contextlib.suppress(NotApplicableError):
            conditional = conjugate.derive(program, name)
            conjugate.confirm(program, conditional, points)
            yield Conjugate((name,), conditional)


def of_discrete_sites(program: Program, names: Sequence[str]) -> Iterator[Elimination]:
    finite = [name for name in names if enumeration.value_counts(program, name).max() <= enumeration.MOST_VALUES]
    for group in program.connected(finite):
        if (found := enumeration.jointly(program, group)) is not None:
            yield FiniteSites(tuple(group), found[0])
            continue
        for name in group:
            if (chain := hmm.derive(program, name)) is not None:
                yield HiddenStates((name,), chain)
                continue
            with contextlib.suppress(NotApplicableError):
                first, *others = enumeration.by_element(program, name)[0]
                if not others and first.repeats == 1:
                    yield FiniteSites((name,), first)


def compatible(eliminations: Sequence[Elimination]) -> list[Elimination]:
    """In order, each that is independent of those before it, given the sites that are left."""
    chosen: list[Elimination] = []
    for each in eliminations:
        if all(each.reads.isdisjoint(other.names) and other.reads.isdisjoint(each.names) for other in chosen):
            chosen.append(each)
    return chosen
