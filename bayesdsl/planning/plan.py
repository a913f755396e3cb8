"""A plan, and the draft that the rules fill in."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bayesdsl.graph.evaluate import Values
from bayesdsl.graph.node import reading
from bayesdsl.kernels.hmc import Hamiltonian
from bayesdsl.kernels.nuts import NoUTurn
from bayesdsl.kernels.protocol import Kernel
from bayesdsl.numerics.stopwatch import phase
from bayesdsl.program.conditionals.conjugate_pairs import Conditional
from bayesdsl.program.conditionals.gaussian import GaussianBlock
from bayesdsl.program.initialize import StartFinder
from bayesdsl.program.program import NotApplicableError, Program
from bayesdsl.results.display import card, steps_table
from bayesdsl.results.label_switching import Symmetry
from bayesdsl.results.records import Step, steps_in_words

_CHECK_POINTS = 2


@dataclass(frozen=True, repr=False)
class PlannedStep(Step):
    transition: Kernel = field(kw_only=True)

    def extended(self, transition: Kernel, words: str) -> "PlannedStep":
        return replace(self, kernel=f"{self.kernel}; {words}", transition=transition)

    def for_many_chains(self) -> "PlannedStep":
        kernel = self.transition
        if type(kernel) is NoUTurn and not kernel.is_requested:
            words = self.kernel.replace("NUTS", "Hamiltonian Monte Carlo")
            return replace(self, kernel=words, transition=Hamiltonian(kernel.target, kernel.is_only_kernel))
        return replace(self, transition=kernel.for_many_chains())


@dataclass(frozen=True, repr=False)
class Plan:
    """The steps of one sweep, in order."""

    steps: tuple[PlannedStep, ...]
    rival: "Alternative | None" = None
    symmetry: Symmetry | None = None
    """How the components of a mixture can change places."""
    underflow: "Underflow | None" = None

    @property
    def harmed_by_underflow(self) -> dict[str, tuple[int, ...]]:
        """The sites whose clipped draws would bias these steps, each with the ends at which that can happen."""
        if self.underflow is None:
            return {}
        exposed = self.underflow.read_by_parents.union(*(step.sites for step in self.steps if not step.exact))
        return {name: ends for name, ends in self.underflow.ends.items() if name in exposed}

    def for_many_chains(self) -> "Plan":
        """The plan that 64 chains or more run: no step lets one chain hold the others up."""
        return replace(self, steps=tuple(step.for_many_chains() for step in self.steps))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is for reading: kernels cannot leave the process."""
        steps = tuple(Step(step.sites, step.kernel, step.exact, step.reason) for step in self.steps)
        return Plan, (steps, self.rival and Alternative(self.rival.adds, type(None)))

    @property
    def _notes(self) -> list[str]:
        return [f"If this mixes slowly, warm-up tries {self.rival.adds}, and keeps the quicker."] if self.rival else []

    def __repr__(self) -> str:
        return "\n".join([steps_in_words(self.steps), *self._notes])

    def _repr_html_(self) -> str:
        return card(["The steps of one sweep", *self._notes], steps_table(self.steps), index=False)


@dataclass(frozen=True)
class Alternative:
    """A costlier plan, for warm-up to try if the first mixes slowly. Its first step is the one that it adds."""

    adds: str
    build: Callable[[], Plan | None]


@dataclass(frozen=True)
class Underflow:
    """Sites that may come nearer to 0 or 1 than a float can, and the slower plan that is right even then."""

    ends: Mapping[str, tuple[int, ...]]
    read_by_parents: frozenset[str]
    """Those of them that the step of a concentration reads, and does not sum out."""
    build: Callable[[], Plan]


class Draft:
    """The sites that still need a step, and why the rules so far passed them over."""

    def __init__(self, program: Program, starts: StartFinder) -> None:
        self.program, self.starts = program, starts
        self.open = [name for name in program.sites if name not in program.given]
        self.steps: list[PlannedStep] = []
        self.conditionals: dict[str, Conditional] = {}
        """The closed forms of the sites that may yet be summed out."""
        self.gaussian_blocks: list[GaussianBlock] = []
        self.in_a_sum: set[str] = set()
        """The sites that are summed out, and those whose step does it. Nothing may come between the two steps."""
        self._misses: dict[str, list[str]] = defaultdict(list)

    @functools.cached_property
    def points(self) -> list[Values]:
        """Feasible points at which to check a derived conditional."""
        rng = np.random.default_rng(0)
        with phase("warmup"):
            return [self.starts.find(rng) for _ in range(_CHECK_POINTS)]

    def add(self, sites: Sequence[str], kernel: str, transition: Kernel, reason: str, *, exact: bool = False) -> None:
        self.steps.append(PlannedStep(tuple(sites), kernel, exact, reason, transition=transition))
        self.open = [name for name in self.open if name not in sites]

    def draw_next(self, name: str) -> None:
        """Move the exact step of a site that has just been summed out, so that nothing reads its old value."""
        self.conditionals.pop(name, None)
        summing, step = (
            self.steps[-1],
            self.steps.pop(next(k for k, step in enumerate(self.steps) if name in step.sites)),
        )
        self.steps.append(step)
        self.in_a_sum |= {*summing.sites, *step.sites}

    def miss(self, name: str, error: NotApplicableError) -> None:
        is_scanned = any(
            node.op == "scan" for node in reading([factor.terms for factor in self.program.blanket([name])], [name])
        )
        words = (
            "it is read inside a scan, which the compiler cannot see into (it can into dist.Markov)"
            if is_scanned
            else str(error)
        )
        if words not in self._misses[name]:
            self._misses[name].append(words)

    def why_not_exact(self, names: Iterable[str]) -> str:
        names = list(names)
        return "; ".join(
            ("" if len(names) == 1 else f"{name}: ") + ", and ".join(self._misses[name])
            for name in names
            if self._misses[name]
        )


def in_parallel(count: int) -> str:
    return f", {count:,} in parallel" if count > 1 else ""


def connected(names: Sequence[str], neighbours: Callable[[str], set[str]]) -> list[list[str]]:
    """The names in groups that no link joins, each in the order given."""
    groups, left = [], set(names)
    for name in names:
        if name in left:
            found, edge = set[str](), {name}
            while edge:
                found |= edge
                edge = set[str]().union(*map(neighbours, edge)) & (left - found)
            left -= found
            groups.append([each for each in names if each in found])
    return groups
