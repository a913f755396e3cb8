"""A rewrite that sums all the discrete unknowns out of a program, unit by unit; and the cases in which that pays."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from bayesdsl import thresholds
from bayesdsl.dist.improper import ConstantDensity
from bayesdsl.errors import quoted
from bayesdsl.graph import build
from bayesdsl.graph.algebra import lifted, sum_of, where
from bayesdsl.graph.evaluate import Values, evaluate, work
from bayesdsl.graph.node import Node, constant
from bayesdsl.graph.sums import total
from bayesdsl.language.statements import Factor
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.conditionals import conjugate, enumeration, gaussian, trellis
from bayesdsl.program.conditionals.trellis import Trellis
from bayesdsl.program.independence import all_at_once, components, one_group
from bayesdsl.program.marginalize import GroupedIntegral
from bayesdsl.program.program import NotApplicableError, Program, Rewrite
from bayesdsl.program.smoothness import roughness
from bayesdsl.program.thinning import Unseen, with_bounded_count


@dataclass(frozen=True)
class DiscreteSites:
    """Their joint distribution given the other sites."""

    trellis: Trellis
    unseen: tuple[Unseen, ...]
    is_beyond: Node | None = None
    """Whether some count is past the end of its sum. Then nothing is summed out, and nothing is drawn."""

    @property
    def names(self) -> list[str]:
        return list(self.trellis.places)

    def draw(self, values: Values, random: RandomStream) -> dict[str, Array]:
        drawn = self.trellis.draw(values, random)
        if self.is_beyond is not None:
            (is_beyond,) = evaluate([self.is_beyond], values)
            return {name: jnp.where(is_beyond, values[name], each) for name, each in drawn.items()}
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
            and (program.size(names) > 1 or not enumeration.is_finite(program, names[0]))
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
                    return _summed_while_small(program, name) if len(names) == 1 else None
                program, unseen = bounded.program, [*unseen, *bounded.after]
        if (found := trellis.derive(program, names)) is None:
            return None
        lowest = {name: program.ranges[name][0] for name in names}
        summed = GroupedIntegral(tuple(names), one_group(program, names), found.terms).put_into(program, lowest)
        return Rewrite(summed, f"{quoted(names)} summed out", after=(DiscreteSites(found, tuple(unseen)),))

    @functools.cached_property
    def measured(self) -> list[str]:
        """The neighbours that share a factor of continuous data with the discrete sites."""
        factors = [each for each in self._program.blanket(self.names) if not each.is_discrete]
        return [name for name in self.neighbours if any(name in each.terms.reads for each in factors)]

    @property
    def is_small(self) -> bool:
        return self._program.size(self.neighbours) <= thresholds.LARGEST_SUMMED_MIXTURE

    @functools.cached_property
    def pays(self) -> bool:
        """Whether the structure and counted work show, before any warm-up, that summing out gives the quicker plan."""
        program, names = self._program, self.names
        if program.given or not self.may_apply or (units := components(program, names).count) == 1:
            return False
        # A measurement says more of its label than a count does, so exact draws given the labels are worth keeping.
        if self.measured and (
            not self.is_small or units < program.size(names) or any(map(self._is_conjugate, self.measured))
        ):
            return False
        if self.rewrite is None:
            return False
        is_exact = all(enumeration.is_finite(program, name) for name in names)
        is_exact = is_exact and all(map(self._is_conjugate, self.neighbours))
        cost = work([self.rewrite.after[0].trellis.terms]) / work([each.terms for each in program.blanket(names)])
        return cost < (thresholds.SUM_AGAINST_EXACT_DRAWS if is_exact else thresholds.COSTLY_SUM)

    def _is_conjugate(self, name: str) -> bool:
        with contextlib.suppress(NotApplicableError):
            return any(gaussian.affine_blocks(self._program, [name])) or bool(conjugate.derive(self._program, name))
        return False


def has_many_hidden_chances(program: Program, names: Sequence[str]) -> bool:
    """Probabilities of events that are summed out may mostly be near 0 or 1, so their logits have long tails."""
    factors = [each for each in program.blanket(names) if each.family is GroupedIntegral or each.components]
    hidden = [name for name in names if any(name in each.terms.reads for each in factors)]
    return (
        program.size(name for name in hidden if (program.ranges[name][1] <= 1).all()) > thresholds.MOST_FITTED_CHANCES
    )


def _summed_while_small(program: Program, name: str) -> Rewrite[DiscreteSites] | None:
    """Independent counts with no bound are summed up to one, as long as none of them is past it.

    So no tail is cut off: another step must move the counts, and while one is beyond, the density is that given them.
    """
    site, blanket = program.sites[name], program.blanket([name])
    data = [each.value.value.max() for each in blanket if each.is_discrete and each.value.is_constant]
    if not data or not np.isfinite(program.ranges[name][0]).all() or all_at_once(program, name) is None:
        return None
    highest = constant(program.ranges[name][0] + thresholds.SPARE_COUNTS + 2.0 * max(data))
    found = trellis.derive(program.with_site(replace(site, support=replace(site.support, high=highest))), [name])
    if found is None or not all(end is None or end.is_constant for end in (site.support.low, site.support.high)):
        return None
    is_beyond = lifted(lambda count, highest: (count > highest).any())(site.variable, highest)
    given_counts = sum_of(total(each.terms) for each in blanket)
    terms = build.join([where(is_beyond, 0.0, found.terms), where(is_beyond, given_counts, 0.0)])
    kept = {each.name: each for each in program.factors.values() if name not in each.terms.reads}
    summed = replace(program, factors=kept, given=program.given | {name})
    summed = summed.with_factor(Factor.of(name, ConstantDensity, site.variable, constant(np.zeros(site.shape))))
    summed = summed.with_factor(
        Factor.of(f"{name} (summed out)", GroupedIntegral, constant(np.zeros(terms.shape)), terms)
    )
    return Rewrite(summed, f"'{name}' summed out", after=(DiscreteSites(found, (), is_beyond),))
