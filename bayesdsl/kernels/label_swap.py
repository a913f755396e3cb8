"""Swapping two components of a mixture whose priors differ.

In warm-up each chain goes to the labelling that the priors prefer. If the others have much mass too, it goes on
swapping; if not, it stays, since they are the same components under other numbers.

The priors are tested first and the rest of the density only if they pass (Christen and Fox, 2005), so most sweeps pay
nothing for the rows.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from bayesdsl import thresholds
from bayesdsl.dist.sticks import StickBreaking
from bayesdsl.errors import quoted
from bayesdsl.graph.algebra import sum_of
from bayesdsl.graph.evaluate import Values, evaluate, work
from bayesdsl.graph.node import Node
from bayesdsl.graph.sums import total
from bayesdsl.kernels.protocol import CALL_WORK, Kernel, State, States, Updates, accepts, for_chains
from bayesdsl.kernels.rules import Draft, JointMove, before
from bayesdsl.numerics import lockstep
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.elementary import finite_or_impossible
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.program import Program
from bayesdsl.program.symmetry import of_other_labels
from bayesdsl.results.label_switching import Symmetry

_NEGLIGIBLE_ODDS = math.exp(-thresholds.NEGLIGIBLE_LOG_MASS)


@dataclass(frozen=True)
class SwapComponents(Kernel):
    symmetry: Symmetry
    priors: Node
    rest: Node
    always: bool
    """For stick-breaking weights, where the order of the components bears on everything else; and for a second set of
    labels."""
    kind = "label_swap"

    def init(self, chains: Sequence[Values]) -> tuple[list[Updates], States]:
        return [{} for _ in chains], for_chains(len(chains), share=self.always, odds=0, tried=0)

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        count, index = self.symmetry.count, np.arange(self.symmetry.count)
        # Early components are picked more often, since a stick-breaking prior leaves the late ones empty.
        first = (count ** random.uniform()).astype(int) - 1
        second = first + ((count - first) ** random.uniform()).astype(int)
        order = jnp.where(index == first, second, jnp.where(index == second, first, index))
        unmoved, stream = {name: values[name] for name in self.symmetry.renamings}, random.fork()

        def log_ratio(density: Node, swapped: Values) -> Array:
            new, old = (finite_or_impossible(evaluate([density], at)[0]) for at in ({**values, **swapped}, values))
            return new - old

        def in_full() -> Updates:
            swapped = self.symmetry.apply(unmoved, order, jnp)
            accepted, _ = accepts(stream, log_ratio(self.rest, swapped))
            return {name: jnp.where(accepted, swapped[name], old) for name, old in unmoved.items()}

        read_by_priors = {name: value for name, value in unmoved.items() if name in self.priors.reads}
        by_priors = log_ratio(self.priors, self.symmetry.apply(read_by_priors, order, jnp))
        passes, chance = accepts(random, by_priors)
        is_tuning = (adaptation_rate > 0) & (not self.always)
        is_promising = jnp.where(is_tuning, by_priors > 0, passes & (state["share"] > 0))
        counts = is_tuning & (by_priors <= 0)
        state = state | {"odds": state["odds"] + counts * chance, "tried": state["tried"] + counts}
        return lockstep.branch(is_promising, in_full, unmoved), state

    def adapt(self, states: States, *, reshape: bool) -> States:
        tried, pairs = states["tried"].sum(), math.comb(self.symmetry.count, 2)
        share = pairs * states["odds"].sum() / tried > _NEGLIGIBLE_ODDS if tried else states["share"][0]
        return for_chains(len(states["share"]), share=share, odds=0, tried=0)

    def work(self, states: States) -> float:
        return 2 * work([self.priors]) + 3 * CALL_WORK


def swap_components(draft: Draft) -> Iterator[JointMove]:
    """Draws are sorted by one set of labels at most, so the chains must visit every numbering of any other."""
    if (first := draft.symmetry) is None:
        return
    for symmetry in (first, *of_other_labels(draft.program, draft.points, first)):
        if (symmetry.unequal_priors or symmetry is not first) and _ranges_are_alike(draft.program, symmetry):
            yield _swaps(draft, symmetry)


def _swaps(draft: Draft, symmetry: Symmetry) -> JointMove:
    program = draft.program
    priors, rest = (
        sum_of(
            total(factor.terms, symmetry.renamings)
            for factor in program.blanket(symmetry.renamings)
            if (factor.name in symmetry.unequal_priors) == is_prior
        )
        for is_prior in (True, False)
    )
    labels = {name for name, renaming in symmetry.renamings.items() if renaming.is_label} or set(symmetry.renamings)
    step = next((step for step in draft.extensible if labels & set(step.sites)), draft.steps[0])
    has_sticks = any(
        each.family is StickBreaking for each in program.factors.values() if each.name in symmetry.unequal_priors
    )
    swap = SwapComponents(symmetry, priors, rest, has_sticks or symmetry is not draft.symmetry)
    why = f" to suit the prior of {quoted(symmetry.unequal_priors)}" if symmetry.unequal_priors else ""
    return JointMove(symmetry.renamings, step.sites[0], before(swap), f"components swap{why}")


def _ranges_are_alike(program: Program, symmetry: Symmetry) -> bool:
    """The densities take each site's range for granted, so a swap must not be able to leave it."""
    for name, renaming in symmetry.renamings.items():
        low, high = program.ranges[name]
        if (
            low.min() < low.max()
            or high.min() < high.max()
            or (renaming.is_share and abs(low.min() + high.max() - 1) > 1e-12)
        ):
            return False
    return True
