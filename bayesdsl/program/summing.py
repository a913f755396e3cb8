"""A rewrite that sums all the discrete unknowns out of a program, unit by unit; and the cases in which that pays."""

import contextlib
import functools
from dataclasses import dataclass

import numpy as np

from bayesdsl import thresholds
from bayesdsl.errors import quoted
from bayesdsl.graph.evaluate import Values, work
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.conditionals import conjugate, enumeration, trellis
from bayesdsl.program.conditionals.trellis import Trellis
from bayesdsl.program.independence import one_group
from bayesdsl.program.marginalize import GroupedIntegral
from bayesdsl.program.program import NotApplicableError, Program, Rewrite
from bayesdsl.program.smoothness import roughness
from bayesdsl.program.thinning import Unseen, with_bounded_count


@dataclass(frozen=True)
class DiscreteSites:
    """Their joint distribution given the other sites."""

    trellis: Trellis
    unseen: tuple[Unseen, ...]

    @property
    def names(self) -> list[str]:
        return list(self.trellis.places)

    def draw(self, values: Values, random: RandomStream) -> dict[str, Array]:
        drawn = self.trellis.draw(values, random)
        return drawn | {each.name: each.added({**values, **drawn}, random) for each in self.unseen}

    def draw_on_host(self, values: Values, rng: np.random.Generator) -> dict[str, HostArray]:
        """For a start. A count has only the individuals that were seen."""
        return self.trellis.draw_on_host(values, rng)


class Summation:
    """What can be done with one program. Planning and the search for modes share it, and so their compiled density."""

    def __init__(self, program: Program) -> None:
        self._program = program
        unknown = [name for name in program.sites if name not in program.given]
        self.names = [name for name in unknown if program.is_discrete(name)]
        tied = set[str]().union(*map(program.neighbours, self.names))
        self.neighbours = [name for name in unknown if name in tied and name not in self.names]

    @functools.cached_property
    def may_apply(self) -> bool:
        """As far as shows with no derivation. Labels of continuous unknowns stay, so that those keep exact steps."""
        program, names = self._program, self.names
        moving = program.sites.keys() - program.given - {*names}
        ends = [end for name in moving for end in (program.sites[name].support.low, program.sites[name].support.high)]
        return (
            bool(self.neighbours)
            and program.size(names) > 1
            and all(program.sites[name].support.joint is None for name in names)
            and all(end is None or end.reads.isdisjoint(names) for end in ends)
            and all(each.role != "prior" or moving.isdisjoint(each.value.reads) for each in program.blanket(names))
            and roughness(program, self.neighbours) is None
        )

    @functools.cached_property
    def rewrite(self) -> Rewrite[DiscreteSites] | None:
        program, names, unseen = self._program, self.names, list[Unseen]()
        for name in names:
            if not enumeration.is_finite(program, name):
                if (bounded := with_bounded_count(program, name)) is None:
                    return None
                program, unseen = bounded.program, [*unseen, *bounded.after]
        if (found := trellis.derive(program, names)) is None:
            return None
        lowest = {name: program.ranges[name][0] for name in names}
        summed = GroupedIntegral(tuple(names), one_group(program, names), found.terms).put_into(program, lowest)
        return Rewrite(summed, f"{quoted(names)} summed out", after=(DiscreteSites(found, tuple(unseen)),))

    @functools.cached_property
    def has_discrete_data(self) -> bool:
        """Such data say little of each unit, so that its unknowns and the parameters hold each other still."""
        return all(factor.is_discrete for factor in self._program.blanket(self.names))

    @functools.cached_property
    def is_conjugate(self) -> bool:
        with contextlib.suppress(NotApplicableError):
            return all(conjugate.derive(self._program, name) for name in self.neighbours)
        return False

    @functools.cached_property
    def pays(self) -> bool:
        """Whether counted work shows, before any warm-up, that the plan without the discrete sites is the quicker."""
        program = self._program
        if program.given or not self.may_apply or not self.has_discrete_data:
            return False
        is_finite = all(enumeration.is_finite(program, name) for name in self.names)
        is_large = program.size(self.neighbours) > thresholds.LARGEST_FITTED_BLOCK
        if (is_large and is_finite and self.is_conjugate) or self.rewrite is None:
            return False
        cost = work([self.rewrite.after[0].trellis.terms]) / work([each.terms for each in program.blanket(self.names)])
        return cost < (thresholds.SUM_AGAINST_EXACT_DRAWS if is_finite and self.is_conjugate else thresholds.COSTLY_SUM)
