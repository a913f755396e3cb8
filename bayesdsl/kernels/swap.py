"""Swapping two components of a mixture whose priors differ, so that each ends up under the prior that suits it.

The priors are tested first and the rest of the density only if they pass (Christen and Fox, 2005), so most sweeps pay
nothing for the rows.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesdsl.dist.scoring import finite_or_impossible
from bayesdsl.graph.evaluate import Values, evaluate, work
from bayesdsl.graph.node import Node
from bayesdsl.kernels.protocol import CALL_WORK, Kernel, State, States, Updates, accepts
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.noise import Noise
from bayesdsl.results.labels import Symmetry


@dataclass(frozen=True)
class SwapComponents(Kernel):
    symmetry: Symmetry
    priors: Node
    rest: Node
    keeps_swapping: bool
    """If not, it acts in warm-up alone and only for the better: the chain then holds the labelling that the priors
    prefer.
    """

    def step(self, values: Values, state: State, noise: Noise, gain: Array) -> tuple[Updates, State]:
        count, index = self.symmetry.count, np.arange(self.symmetry.count)
        # Early components are picked more often, since a stick-breaking prior leaves the late ones empty.
        first = (count ** noise.uniform()).astype(int) - 1
        second = first + ((count - first) ** noise.uniform()).astype(int)
        order = jnp.where(index == first, second, jnp.where(index == second, first, index))
        unmoved, stream = {name: values[name] for name in self.symmetry.renamings}, noise.fork()

        def passes(density: Node, swapped: Values, noise: Noise) -> Array:
            new, old = (finite_or_impossible(evaluate([density], at)[0]) for at in ({**values, **swapped}, values))
            return accepts(noise, new - old)[0] if self.keeps_swapping or density is self.rest else new > old

        def in_full() -> Updates:
            swapped = self.symmetry.apply(unmoved, order, jnp)
            accepted = passes(self.rest, swapped, stream)
            return {name: jnp.where(accepted, swapped[name], old) for name, old in unmoved.items()}

        read_by_priors = {name: value for name, value in unmoved.items() if name in self.priors.reads}
        is_promising = passes(self.priors, self.symmetry.apply(read_by_priors, order, jnp), noise)
        is_promising &= self.keeps_swapping | (gain > 0)
        return lax.cond(is_promising, in_full, lambda: unmoved), state

    def work(self, states: States) -> float:
        return 2 * work([self.priors]) + 3 * CALL_WORK
