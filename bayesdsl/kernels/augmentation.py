"""Gibbs draws that are exact given auxiliary variables, from the table in `program/augment.py`.

The variables are drawn afresh at the start of the step and dropped at its end. So no chain stores them, and all other
steps work on the model as it was written, where they mix better.
"""

import functools
from dataclasses import dataclass, replace

import numpy as np

from bayesdsl.graph.evaluate import Values, work
from bayesdsl.kernels import gibbs
from bayesdsl.kernels.protocol import InOrder, Kernel, State, States, Updates
from bayesdsl.kernels.rules import WON_THE_RACE, AlternativeDraft, Candidate, Draft
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.augment import Auxiliary, augment, augmentable


@dataclass(frozen=True)
class AugmentedGibbs(Kernel):
    auxiliaries: tuple[Auxiliary, ...]
    kernels: tuple[Kernel, ...]
    """Exact draws, which have no state."""
    kind = "augmented_gibbs"

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        drawn, draws = {each.site.name: each.draw(values, random) for each in self.auxiliaries}, InOrder(self.kernels)
        return draws.step({**values, **drawn}, draws.init([])[1], random.fork(), adaptation_rate)[0], state

    def work(self, states: States) -> float:
        drawing = sum(work(each.inputs) + gibbs.VARIATE_WORK * each.site.size for each in self.auxiliaries)
        return drawing + InOrder(self.kernels).work(None)


def augmented_gibbs(draft: Draft) -> AlternativeDraft | None:
    """Never the first plan: for a few coefficients it gives no more effective draws a sweep than Metropolis does."""
    program = draft.program
    inexact = {name for step in draft.steps if not step.exact for name in step.sites} - draft.held
    helped = inexact & {name for factor in augmentable(program) for name in factor.terms.reads}
    if not any(program.sites[name].support.is_whole_line for name in helped):
        return None
    # Exact draws of an intercept or two would not replace a gradient step, but split it.
    is_slight = all(factor.terms.size == 1 for factor in augmentable(program))
    return AlternativeDraft(
        "augmented",
        "exact draws given auxiliary variables",
        lambda: _augmented(draft, helped),
        is_last_resort=is_slight and any(step.transition.main.follows_gradient for step in draft.steps),
    )


def _augmented(draft: Draft, helped: set[str]) -> Draft | None:
    rewrite, rng = augment(draft.program), np.random.default_rng(0)
    held = draft.held.union(*({each.site.name, *each.held} for each in rewrite.before))
    points = [
        {**at, **{each.site.name: rng.uniform(0.5, 2, each.site.shape) for each in rewrite.before}}
        for at in draft.points
    ]
    inner = replace(draft.restarted(replace(rewrite.program, given=held)), given_points=points)
    for rule in (gibbs.gaussian_blocks, gibbs.conjugate_pairs):
        inner = functools.reduce(Draft.taking, rule(inner), inner)
    if not (exact := [step for step in inner.steps if helped & set(step.sites)]):
        return None
    kernel = AugmentedGibbs(rewrite.before, tuple(step.transition for step in exact))
    words = "exact draw of auxiliary variables, then " + ", then ".join(step.kernel for step in exact)
    sites = [name for step in exact for name in step.sites]
    step = Candidate.of(sites, kernel, words, f"{rewrite.reason}; {WON_THE_RACE}", exact=True)
    return draft.restarted(draft.program).taking(step)
