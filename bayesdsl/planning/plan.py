"""A plan: the steps of one sweep."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from bayesdsl.graph.evaluate import substitute
from bayesdsl.graph.node import Node
from bayesdsl.kernels.mode_jumps import ModeJump, with_jumps
from bayesdsl.kernels.rules import Candidate
from bayesdsl.program.rolling import Rolling
from bayesdsl.results.display import card, steps_table
from bayesdsl.results.label_switching import Symmetry
from bayesdsl.results.records import Step, steps_in_words


@dataclass(frozen=True, repr=False)
class Plan:
    """The sampler that `bd.plan` chose for a model, as the steps of one MCMC iteration.

    Attributes:
        steps: The steps in the order in which they run. Each has `.sites` (the parameters that it updates), `.kind`
            (the method's name), `.kernel` (the method in words), `.exact` and `.reason`.
        kind: `"first"`, or the kind of the alternative that this plan was built from.
        alternatives: Other plans that warm-up may try if this one mixes slowly.
    """

    steps: tuple[Candidate, ...]
    kind: str = "first"
    alternatives: tuple["Alternative", ...] = ()
    symmetry: Symmetry | None = None
    """How the components of a mixture can change places."""
    harmed_by_underflow: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The sites whose clipped draws would bias these steps, each with the ends, 0 or 1, at which that can happen."""
    has_small_concentration: bool = False
    """One that a step moves given such draws. It makes a funnel, which may keep chains from ever showing the harm."""
    rolling: Rolling = field(default_factory=Rolling)
    """The vectors that the steps move in the place of the sites of a loop. All else here has the user's names."""
    readings: Mapping[Node, Node] = field(default_factory=dict)
    """For a site that the chains hold in another form, the value that the model means by it."""

    def reading(self, quantities: Mapping[str, Node]) -> dict[str, Node]:
        """The model's quantities, as functions of what the chains hold."""
        nodes = list(quantities.values())
        return dict(zip(quantities, substitute(nodes, self.readings) if self.readings else nodes, strict=True))

    @property
    def unrolled_steps(self) -> tuple[Candidate, ...]:
        """For reading."""
        return tuple(replace(step, sites=self.rolling.names(step.sites)) for step in self.steps)

    @property
    def work(self) -> float:
        """The counted arithmetic of a sweep, before any tuning."""
        return sum(step.work for step in self.steps)

    def for_many_chains(self) -> "Plan":
        """The plan that 64 chains or more run: no step lets one chain hold the others up."""
        return replace(self, steps=tuple(step.for_many_chains() for step in self.steps))

    def with_jumps(self, jump: ModeJump) -> "Plan":
        """The plan for a posterior with separate modes. A safeguard has other densities, so it goes without."""

        def jumping(other: Alternative) -> Alternative:
            build = functools.cache(lambda: (plan := other.build()) and plan.with_jumps(jump))
            return other if other.is_safeguard else replace(other, build=build)

        return replace(self, steps=with_jumps(self.steps, jump), alternatives=tuple(map(jumping, self.alternatives)))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is for reading: kernels cannot leave the process."""
        steps = tuple(Step(step.sites, step.kernel, step.exact, step.reason, kind=step.kind) for step in self.steps)
        return Plan, (steps, self.kind, tuple(replace(each, build=type(None)) for each in self.alternatives))

    @property
    def _notes(self) -> list[str]:
        tried = [each.adds for each in self.alternatives if not each.is_safeguard]
        best = "faster" if len(tried) == 1 else "fastest"
        note = f"If this mixes slowly, warm-up also tries {' and '.join(tried)}, and keeps the {best} sampler."
        return [note] if tried else []

    def __repr__(self) -> str:
        return "\n".join([steps_in_words(self.steps), *self._notes])

    def _repr_html_(self) -> str:
        return card(["The steps of one iteration", *self._notes], steps_table(self.steps), index=False)


@dataclass(frozen=True)
class Alternative:
    """Another plan for the same posterior. Planning takes time, so it is built only if it is needed, and once."""

    kind: str
    adds: str
    build: Callable[[], Plan | None]
    is_safeguard: bool = False
    """It is there for right draws where the others would be biased, and not for speed."""
    is_last_resort: bool = False
    """It is seldom quicker, so it is tried only if the leader has all but failed."""
