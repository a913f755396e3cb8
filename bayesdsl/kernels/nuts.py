"""The No-U-Turn sampler (Hoffman and Gelman, 2014), on NumPyro's tree, for those who ask for it."""

from dataclasses import dataclass

import jax.numpy as jnp
from numpyro.infer.hmc_util import build_tree, euclidean_kinetic_energy, velocity_verlet

from bayesdsl.kernels.hmc import Energy, GradientKernel, Trajectory
from bayesdsl.kernels.protocol import State
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.random import RandomStream

_DEEPEST_TREE = 10


@dataclass(frozen=True)
class NoUTurn(GradientKernel):
    kind, title = "nuts", "NUTS"

    def _trajectory(
        self, energy: Energy, current: Array, state: State, random: RandomStream
    ) -> tuple[Trajectory, State]:
        size, kinetic = self.target.size, euclidean_kinetic_energy
        begin, leapfrog = velocity_verlet(energy, kinetic)
        start = begin(jnp.zeros(size), random.normal((size,)))
        tree = build_tree(
            leapfrog, kinetic, start, jnp.ones(size), state["step_size"], random.key(), max_tree_depth=_DEEPEST_TREE
        )
        acceptance = tree.sum_accept_probs / tree.num_proposals
        return Trajectory(tree.z_proposal, tree.z_proposal_grad, acceptance, tree.num_proposals, tree.diverging), {}
