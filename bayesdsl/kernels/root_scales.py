"""Square roots in the place of logs, as the coordinates of scales whose Gaussian sites are summed out.

The likelihood of such a scale levels off toward zero. Its log then has a long tail, which bends where another scale can
take its place, and a fitted proposal misses both. Its square root has neither.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd

from bayesdsl.dist.heavy_tailed import HalfStudentT
from bayesdsl.dist.truncated import Truncated
from bayesdsl.graph.algebra import add, lifted, multiply, where
from bayesdsl.graph.evaluate import Values, substitute
from bayesdsl.kernels.adaptation import BlockTarget
from bayesdsl.kernels.protocol import States, Updates
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.program.program import Program
from bayesdsl.program.transforms import transform_of

_LEVEL_AT_ZERO = (nd.HalfNormal, nd.HalfCauchy, HalfStudentT, nd.Exponential, nd.FoldedDistribution, Truncated)


@dataclass(frozen=True)
class RootTarget(BlockTarget):
    in_logs: BlockTarget = field(kw_only=True)
    """The mode is sought there, since a scale may be of any size."""
    is_root: HostArray = field(kw_only=True)

    def start(self, chains: Sequence[Values]) -> tuple[list[Updates], States, bool]:
        updates, states, has_mode = self.in_logs.start(chains)
        centre = np.where(self.is_root, np.exp(self.is_root * states["centre"] / 2), states["centre"])
        cholesky = np.where(self.is_root, centre / 2, 1)[..., None] * states["cholesky"]
        return updates, states | {"centre": centre, "cholesky": cholesky}, has_mode


def in_roots(program: Program, target: BlockTarget) -> RootTarget:
    """A negative root has a density of NaN, and so is refused."""
    block, sites = target.block, [program.sites[name] for name in target.block.stored]
    is_scale = [program.factors[site.name].family in _LEVEL_AT_ZERO and site.support.high is None for site in sites]
    is_root = np.repeat(is_scale, [transform_of(site).unconstrained.size for site in sites])
    is_root &= np.logical_not(block.is_unbounded)
    logs = lifted(jnp.log)(where(is_root, block.unconstrained, 1.0))
    old = {block.unconstrained: where(is_root, multiply(2.0, logs), block.unconstrained)}
    log_jacobian = lifted(lambda logs: -logs.sum())(logs)
    roots = replace(
        block,
        values=dict(zip(block.values, substitute(list(block.values.values()), old), strict=True)),
        stored=dict(zip(block.stored, substitute(list(block.stored.values()), old), strict=True)),
        log_jacobians=[*substitute(block.log_jacobians, old), log_jacobian],
        inverse=where(is_root, lifted(lambda x: jnp.exp(x / 2))(block.inverse), block.inverse),
    )
    density = add(substitute([target.density], old)[0], log_jacobian)
    return RootTarget(roots, density, by_differences=True, in_logs=target, is_root=is_root)
