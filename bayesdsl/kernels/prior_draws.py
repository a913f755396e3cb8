"""Draws from a site's prior: for a site that no data depend on, and as proposals between tails that are lumped."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from bayesdsl.dist.variates import draw
from bayesdsl.graph.evaluate import Values, evaluate, hoisted, work
from bayesdsl.graph.node import Node
from bayesdsl.kernels.protocol import CALL_WORK, Kernel, State, States, Updates, accepts
from bayesdsl.kernels.rules import AlternativeDraft, Candidate, Draft, JointMove, before
from bayesdsl.language.statements import Law
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.elementary import finite_or_impossible
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program import moves, underflow
from bayesdsl.program.independence import all_at_once
from bayesdsl.program.program import Program, Rewrite
from bayesdsl.program.underflow import spread_over_bands


@dataclass(frozen=True)
class ForwardDraw(Kernel):
    name: str
    law: Law
    kind = "prior"

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        return {self.name: draw(random, self.law.build(evaluate(self.law.leaves, values)))}, state

    def work(self, states: States) -> float:
        return work(self.law.leaves) + CALL_WORK


@dataclass(frozen=True)
class PriorProposal(Kernel):
    """Metropolis by element, with the lumped prior as the proposal."""

    prior: ForwardDraw
    likelihood: Node
    """Of each element."""
    ends: tuple[int, ...]
    kind = "prior_proposal"

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        name = self.prior.name
        drawn = self.prior.step(values, (), random, adaptation_rate)[0][name]
        proposed = spread_over_bands(drawn, self.ends, random.uniform(drawn.shape))
        likelihood = hoisted([self.likelihood], values, [name])
        new, old = (finite_or_impossible(likelihood({name: at})[0]) for at in (proposed, values[name]))
        return {name: jnp.where(accepts(random, new - old)[0].reshape(drawn.shape), proposed, values[name])}, state

    def work(self, states: States) -> float:
        return self.prior.work(None) + 2 * work([self.likelihood])


def without_unread_sites(program: Program, needed: Collection[str]) -> Rewrite[Candidate]:
    """Sites that no data depend on leave the sweep, unless `needed`, and are drawn after it in the order declared."""
    reason, steps = "no data depend on it", dict[str, Candidate]()
    for name, site in reversed(list(program.sites.items())):
        prior = program.factors[name]
        is_read = (
            name in needed or name in program.given or any(each.name not in steps for each in program.children(name))
        )
        # Parameters that may be invalid rule out values of their parents, so then the prior must stay.
        if site.law is None or is_read or not all(need.holds.equals(1) for need in prior.requirements):
            continue
        if _can_draw(kernel := ForwardDraw(name, site.law), program):
            words = f"exact {prior.family_name} draw from the prior"
            steps[name] = Candidate.of([name], kernel, words, reason, exact=True)
    return Rewrite(program.without(steps), reason, after=tuple(steps.values())[::-1])


def lumped_tails(draft: Draft) -> AlternativeDraft | None:
    """A slower plan, which is right even where draws come nearer to 0 or 1 than a float can."""
    program = draft.program
    names = [name for name in program.sites if underflow.tail_powers(program, name)]
    if not names:
        return None
    words = "lumping the mass beyond the floats at their end"
    return AlternativeDraft(
        "lumped_tails", words, lambda: draft.restarted(underflow.with_lumped_tails(program, names)), is_safeguard=True
    )


def leap_between_tails(draft: Draft) -> Iterator[JointMove]:
    """A lumped tail is a narrow spike, which a slice is slow to enter or leave."""
    program = draft.program
    for step in draft.extensible:
        for name in sorted(program.lumped.intersection(step.sites)):
            site, elements = program.sites[name], all_at_once(program, name)
            if not step.exact and site.law is not None and elements is not None:
                children = {key: index for key, index in elements.source_indices.items() if key != name}
                likelihood = moves.grouped_conditional(program, [name], replace(elements, source_indices=children))
                leap = PriorProposal(
                    ForwardDraw(name, site.law), likelihood, tuple(underflow.tail_powers(program, name))
                )
                yield JointMove([name], name, before(leap), f"'{name}' is also proposed from its prior")


def _can_draw(kernel: ForwardDraw, program: Program) -> bool:
    """A user's own distribution class may have no `sample`, or fields that NumPyro does not carry along."""
    shapes = {name: jax.ShapeDtypeStruct(site.shape, site.variable.dtype) for name, site in program.sites.items()}
    try:
        jax.eval_shape(lambda values: kernel.step(values, (), RandomStream(np.uint64(0)), 0.0), shapes)
    except (NotImplementedError, AttributeError, TypeError, ValueError, jax.errors.UnexpectedTracerError):
        return False
    return True
