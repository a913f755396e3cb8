"""The No-U-Turn sampler (Hoffman and Gelman, 2014), on NumPyro's tree."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
from numpyro.infer.hmc_util import build_tree, euclidean_kinetic_energy, velocity_verlet

from bayesdsl.graph.node import Node
from bayesdsl.kernels.adaptation import BlockTarget
from bayesdsl.kernels.hmc import Energy, GradientKernel, Hamiltonian, Trajectory
from bayesdsl.kernels.metropolis import BlockMetropolis
from bayesdsl.kernels.protocol import Kernel, State
from bayesdsl.kernels.rules import WON_THE_RACE, AlternativeDraft, Candidate, Draft
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.effects import has_a_bare_funnel, is_long_gaussian_chain
from bayesdsl.program.program import Program
from bayesdsl.program.smoothness import roughness

_DEEPEST_TREE = 10


@dataclass(frozen=True)
class NoUTurn(GradientKernel):
    is_requested: bool = False
    kind, title = "nuts", "NUTS"

    def _trajectory(
        self, energy: Energy, state: State, random: RandomStream, adaptation_rate: Array
    ) -> tuple[Trajectory, State]:
        size, kinetic = self.target.size, euclidean_kinetic_energy
        begin, leapfrog = velocity_verlet(energy, kinetic)
        start = begin(jnp.zeros(size), random.normal((size,)))
        tree = build_tree(
            leapfrog, kinetic, start, jnp.ones(size), state["step_size"], random.key(), max_tree_depth=_DEEPEST_TREE
        )
        acceptance = tree.sum_accept_probs / tree.num_proposals
        return Trajectory(tree.z_proposal, tree.z_proposal_grad, acceptance, tree.num_proposals, tree.diverging), {}

    def for_many_chains(self) -> Kernel:
        return self if self.is_requested else Hamiltonian(self.target, self.is_only_kernel)


def smooth_block(draft: Draft, names: list[str], marginal: Node | None) -> Candidate:
    return nuts_step(names, NoUTurn(BlockTarget.of(draft.program, names, marginal)))


def nuts_step(names: Sequence[str], kernel: NoUTurn, reason: str = "") -> Candidate:
    return Candidate.of(names, kernel, f"{kernel.title} on {kernel.target.size:,}", reason)


def all_smooth_sites(draft: Draft) -> AlternativeDraft | None:
    """For sites in separate steps that are so correlated that each holds the others still."""
    program = draft.program
    names = [name for name in program.sites if not program.is_discrete(name) and name not in draft.held]
    if roughness(program, names) is not None:
        names = [name for name in names if roughness(program, [name]) is None]
    steps = [step for step in draft.steps if set(step.sites) & set(names)]
    is_one_draw = len(steps) == 1 and (steps[0].exact or steps[0].transition.main.follows_gradient)
    is_held_by_labels = draft.symmetry is not None and any(each.is_label for each in draft.symmetry.renamings.values())
    is_held_by_switches = any(program.is_discrete(name) for step in steps for name in step.sites)
    # On a long centred chain it would meet a funnel at every step.
    has_funnel = any(not step.exact and is_long_gaussian_chain(program, step.sites[0]) for step in steps)
    if is_one_draw or is_held_by_labels or is_held_by_switches or has_funnel or program.size(names) < 2:
        return None
    return AlternativeDraft("nuts", "NUTS on all smooth sites together", lambda: _with_nuts(draft, names))


def _with_nuts(draft: Draft, names: list[str]) -> Draft:
    """NUTS takes the place of the steps that cost as much as it does. The cheap ones stay, and cover its funnels."""

    def is_costly(step: Candidate) -> bool:
        is_large = not step.exact and draft.program.size(step.sites) > 1
        return is_large and not step.sums_out and set(step.sites) <= set(names)

    cheap = [step for step in draft.steps if not is_costly(step)]
    target = BlockTarget.of(draft.program, names, seeks_mode=not any(set(step.sites) & set(names) for step in cheap))
    joint = nuts_step(names, NoUTurn(target, is_only_kernel=len(cheap) < len(draft.steps)), WON_THE_RACE)
    kept = [step for step in draft.steps if not is_costly(step) or _reaches_further(draft.program, step)]
    return replace(draft, steps=(joint, *kept))


def _reaches_further(program: Program, step: Candidate) -> bool:
    """Than one step size can: into the tails of a small block, or into a funnel that no interweaving covers."""
    if step.parallel_move is not None:
        return has_a_bare_funnel(program, step.sites[0])
    kernel = step.transition.main
    return isinstance(kernel, BlockMetropolis) and kernel.tails is not None and kernel.tails.is_small_or_a_funnel
