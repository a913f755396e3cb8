"""What the planner's rules read, and what they propose. A rule changes nothing, and asks no kernel for its class.

Each kernel's file holds its own rules, and `planning/planner.py` lists them in order.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from bayesdsl.errors import quoted
from bayesdsl.graph.evaluate import Values
from bayesdsl.graph.node import reading
from bayesdsl.kernels.protocol import InOrder, Kernel
from bayesdsl.program.conditionals.conjugate_pairs import Conditional
from bayesdsl.program.conditionals.gaussian import GaussianBlock
from bayesdsl.program.initialize import StartFinder
from bayesdsl.program.moves import Move
from bayesdsl.program.program import Program
from bayesdsl.results.label_switching import Symmetry
from bayesdsl.results.records import Step

WON_THE_RACE = "in warm-up it gave more effective draws for its work than the plan without it"
"""The reason for the step that an alternative plan adds."""
_IN_A_SCAN = "it is read inside a scan that carries a computed value, which the compiler cannot see into"


@dataclass(frozen=True, repr=False, kw_only=True)
class Candidate(Step):
    """A step that a rule proposes. Those that the planner takes are the steps of a plan."""

    transition: Kernel
    closed_form: Conditional | GaussianBlock | None = None
    """The full conditional that it draws from, if a later step may sum that out."""
    sums_out: tuple[str, ...] = ()
    """Sites that its density is without. Their exact step comes next, so that nothing reads their old values."""
    parallel_move: Move | None = None
    """The density of each element, if it updates all the elements of one site at once."""
    is_final: bool = False
    """No joint move may be added to it."""

    @classmethod
    def of(
        cls, sites: Iterable[str], transition: Kernel, words: str, reason: str = "", *, exact: bool = False, **rest: Any
    ) -> "Candidate":
        return cls(tuple(sites), words, exact, reason, kind=transition.main.kind, transition=transition, **rest)

    @property
    def work(self) -> float:
        return self.transition.work(None)

    def noting(self, words: str) -> "Candidate":
        return replace(self, kernel=f"{self.kernel}; {words}")

    def for_many_chains(self) -> "Candidate":
        old, new = self.transition, self.transition.for_many_chains()
        words = self.kernel.replace(old.main.title, new.main.title, 1)
        return replace(self, kernel=words, kind=new.main.kind, transition=new)


class Rejection(NamedTuple):
    """Why a rule has no exact step for a site."""

    site: str
    reason: str


@dataclass(frozen=True)
class JointMove:
    """A further move of several sites together, for where their separate steps would crawl."""

    sites: Collection[str]
    beside: str
    """The site in whose step it is made."""
    added_to: Callable[[Kernel], Kernel]
    words: str


class SummedOut(NamedTuple):
    """What a draft has left behind, if its program has the discrete sites summed out."""

    closing: tuple[Candidate, ...]
    """The steps of the discrete sites, which end the sweep."""
    symmetry: Symmetry | None
    """With the labels."""


@dataclass(frozen=True)
class Draft:
    """A program, and the steps that it has so far."""

    program: Program
    starts: StartFinder
    requests: Mapping[tuple[str, ...], Callable[["Draft"], Candidate]] = field(default_factory=dict)
    """For the sites whose kernel the user chose: how to make that step."""
    may_seek_modes_again: bool = True
    """False where each chain has data of its own, since a search on the host would be needed for every one."""
    steps: tuple[Candidate, ...] = ()
    rejections: tuple[Rejection, ...] = ()
    given_points: Sequence[Values] | None = None
    """For a program with sites that `starts` does not know."""
    is_complete: bool = False
    """Every site has its step, and every joint move has been added."""
    symmetry: Symmetry | None = None
    """How the components of a mixture can change places. It is known once the draft is complete."""
    summed: SummedOut | None = None
    is_by_site: bool = False
    """Effects get steps of their own, and do not move with all that they are tied to."""
    opening: tuple[Candidate, ...] = ()
    """They begin the sweep, and draw labels that the model does not have. No chain keeps those."""

    @property
    def points(self) -> Sequence[Values]:
        """Feasible points at which to check a derived conditional."""
        return self.given_points or self.starts.points

    @property
    def held(self) -> frozenset[str]:
        """The sites that no rule may move."""
        return self.program.given.union(*self.requests)

    @functools.cached_property
    def open(self) -> list[str]:
        """The sites that still need a step."""
        closed = self.held.union(*(step.sites for step in (*self.opening, *self.steps)))
        return [name for name in self.program.sites if name not in closed]

    @property
    def closed_forms(self) -> list[Conditional | GaussianBlock]:
        return [step.closed_form for step in self.steps if step.closed_form is not None]

    @property
    def extensible(self) -> list[Candidate]:
        return [step for step in self.steps if not step.is_final]

    def restarted(self, program: Program) -> "Draft":
        return replace(self, program=program, steps=(), rejections=(), is_complete=False)

    @property
    def as_written(self) -> "Draft":
        """A new beginning, with the sites that the model has."""
        return Draft(self.starts.program, self.starts, self.requests, self.may_seek_modes_again)

    def taking(self, proposal: Candidate | Rejection) -> "Draft":
        if isinstance(proposal, Rejection):
            return replace(self, rejections=(*self.rejections, proposal))
        step = replace(proposal, reason=proposal.reason or self.why_not_exact(proposal.sites))
        others = tuple(each for each in self.steps if not set(each.sites) <= set(step.sites))
        if not step.sums_out:
            return replace(self, steps=(*(others if step.transition.main.follows_gradient else self.steps), step))
        (redraw,) = (each for each in self.steps if step.sums_out[0] in each.sites)
        pair = replace(step, is_final=True), replace(redraw, is_final=True, closed_form=None)
        return replace(self, steps=(*(each for each in others if each is not redraw), *pair))

    def extended(self, move: JointMove) -> "Draft":
        """As it is, if the move would disturb a site that is held."""
        steps = (
            replace(step.noting(move.words), transition=move.added_to(step.transition))
            if move.beside in step.sites
            else step
            for step in self.steps
        )
        return replace(self, steps=tuple(steps)) if self.held.isdisjoint(move.sites) else self

    def why_not_exact(self, names: Sequence[str]) -> str:
        if self.summed is not None and not set(names).isdisjoint(self.starts.summation.neighbours):
            return f"it moves with {quoted(self.summed.closing[0].sites)} summed out, which would hold it still"
        found = {name: list(dict.fromkeys(why for site, why in self.rejections if site == name)) for name in names}
        return "; ".join(
            ("" if len(names) == 1 else f"{name}: ") + (_IN_A_SCAN if self._is_scanned(name) else ", and ".join(whys))
            for name, whys in found.items()
            if whys
        )

    def _is_scanned(self, name: str) -> bool:
        return any(node.op == "scan" for node in reading([each.terms for each in self.program.blanket([name])], [name]))


@dataclass(frozen=True)
class AlternativeDraft:
    """The beginning of another plan, for warm-up to race against the first. The rules fill in what it leaves open."""

    kind: str
    words: str
    draft: Callable[[], Draft | None]
    """Called only if the plan is needed. None if it turns out not to apply."""
    is_safeguard: bool = False
    """It is there for right draws where the others would be biased, and not for speed."""
    is_last_resort: bool = False
    """It is seldom quicker, so it is tried only if the leader has all but failed."""


def before(*kernels: Kernel) -> Callable[[Kernel], Kernel]:
    """For a joint move that is made every time, before the step's own kernel."""
    return lambda own: InOrder((*kernels, own))


def in_parallel(count: int) -> str:
    return f", {count:,} in parallel" if count > 1 else ""
