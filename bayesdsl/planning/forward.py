"""Sites that no data depend on: they leave the sweep, and are drawn from their priors after it."""

from collections.abc import Mapping

import jax
import numpy as np

from bayesdsl.graph.jaxprs import apply
from bayesdsl.kernels.gibbs import ForwardDraw
from bayesdsl.kernels.user import UserLaw
from bayesdsl.numerics.random import RandomStream
from bayesdsl.planning.plan import PlannedStep
from bayesdsl.program.program import Program


def forward_steps(program: Program, laws: Mapping[tuple[str, ...], UserLaw | None]) -> list[PlannedStep]:
    """In the order declared. A site that a user's kernel moves or reads stays in the sweep."""
    variables = {name: site.variable for name, site in program.sites.items()}
    needed = {name for names in laws for name in names} | program.given
    for law in filter(None, laws.values()):
        drawn = apply(lambda values, law=law: jax.tree.leaves(law.function(values)), variables)
        needed = needed.union(*(node.reads for node in drawn))
    steps: dict[str, PlannedStep] = {}
    for name, site in reversed(list(program.sites.items())):
        prior = program.factors[name]
        is_unread = name not in needed and all(child.name in steps for child in program.children(name))
        # Parameters that may be invalid rule out values of their parents, so then the prior must stay.
        if site.law is None or not is_unread or not all(need.holds.equals(1) for need in prior.requirements):
            continue
        kernel = ForwardDraw(name, site.law)
        if _can_draw(kernel, program):
            words = f"exact {prior.family_name} draw from the prior"
            steps[name] = PlannedStep((name,), words, True, "no data depend on it", transition=kernel)
    return list(steps.values())[::-1]


def _can_draw(kernel: ForwardDraw, program: Program) -> bool:
    """A user's own distribution class may have no `sample`, or fields that NumPyro does not carry along."""
    shapes = {name: jax.ShapeDtypeStruct(site.shape, site.variable.dtype) for name, site in program.sites.items()}
    try:
        jax.eval_shape(lambda values: kernel.step(values, (), RandomStream(np.uint64(0)), 0.0), shapes)
    except (NotImplementedError, AttributeError, TypeError, ValueError, jax.errors.UnexpectedTracerError):
        return False
    return True
