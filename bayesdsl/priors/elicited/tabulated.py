"""Scalar distributions whose log density is a polynomial on each panel of a mesh.

They hold only arrays, so it does not matter in what style the user's functions were written.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution
from scipy.special import logsumexp

from bayesdsl.dist.improper import ImproperPrior
from bayesdsl.dist.precise import in_float64
from bayesdsl.numerics.arrays import Array, HostArray, Shape
from bayesdsl.priors.elicited.mesh import NODES, TO_COEFFICIENTS, WEIGHTS, Mesh

_NEWTON_STEPS = 10


@jax.jit
def _chebyshev(coefficients: Array, z: Array) -> Array:
    """By Clenshaw's recurrence."""
    latest = before = 0.0
    for degree in range(len(NODES) - 1, 0, -1):
        latest, before = coefficients[..., degree] + 2 * z * latest - before, latest
    return coefficients[..., 0] + z * latest - before


class _Table(Distribution):  # type: ignore[misc]
    arg_constraints: ClassVar[dict[str, Any]] = {}
    pytree_data_fields: tuple[str, ...] = ("edges", "coefficients")
    pytree_aux_fields = ("domain",)

    def __init__(self, mesh: Mesh, logs: HostArray) -> None:
        self.domain, self.edges = mesh.domain, np.r_[mesh.left, mesh.right[-1]]
        possible = np.isfinite(logs[:, 0])
        self.coefficients = np.where(possible[:, None], logs - logs[:, :1], 0) @ TO_COEFFICIENTS
        self.coefficients[:, 0] += logs[:, 0]
        Distribution.__init__(self, validate_args=False)

    @property
    def support(self) -> Any:
        return self.domain.constraint

    def _locate(self, value: Array) -> tuple[Array, Array]:
        """The panel, and the place in it from -1 to 1."""
        edges = jnp.asarray(self.edges)
        panel, last = jnp.zeros(jnp.shape(value), int), len(edges) - 2
        for bit in reversed(range(last.bit_length())):  # `searchsorted` loops, and the compiler cannot see into a loop
            further = jnp.minimum(panel + 2**bit, last)
            panel = jnp.where(edges[further] <= value, further, panel)
        return panel, 2 * (value - edges[panel]) / (edges[panel + 1] - edges[panel]) - 1

    @in_float64
    def log_prob(self, value: Array) -> Array:
        value = jnp.asarray(value, float)
        inside = self.support(value) & (value >= self.edges[0]) & (value <= self.edges[-1])
        panel, z = self._locate(value)
        return jnp.where(inside, _chebyshev(jnp.asarray(self.coefficients)[panel], jnp.where(inside, z, 0)), -jnp.inf)


class ImproperTabulated(_Table, ImproperPrior):
    """A density with no finite integral."""


class Tabulated(_Table):
    """A normalised density, from its log at the nodes of a mesh, up to a constant."""

    pytree_data_fields = ("below", "moments")

    def __init__(self, mesh: Mesh, logs: HostArray) -> None:
        logs = logs - logsumexp(logs + mesh.log_weights)
        masses = np.exp(logs + mesh.log_weights)
        mean = np.sum(masses * mesh.nodes)
        self.below = np.r_[0, np.cumsum(masses.sum(1))]
        spread, entropy = np.sum(masses * (mesh.nodes - mean) ** 2), -np.sum(masses * logs, where=masses > 0)
        far = np.abs(mesh.nodes) > 1e30  # a moment that still gathers weight out there does not exist
        if np.sum(masses * mesh.nodes**2, where=far) > 1e-6 * spread:
            spread = np.inf
        if np.sum(masses * np.abs(mesh.nodes), where=far) > 1e-6 * np.sum(masses * np.abs(mesh.nodes)):
            mean = np.nan
        self.moments = np.array([mean, spread, entropy])
        super().__init__(mesh, logs)

    @property
    def mean(self) -> Array:
        return self.moments[0]

    @property
    def variance(self) -> Array:
        return self.moments[1]

    def entropy(self) -> Array:
        return self.moments[2]

    def _mass_to(self, panel: Array, z: Array) -> tuple[Array, Array]:
        """The distribution function at a place in a panel, and its slope in `z`."""
        coefficients, half = jnp.asarray(self.coefficients)[panel], jnp.diff(jnp.asarray(self.edges))[panel] / 2
        reach = (z + 1) / 2
        within = jnp.exp(_chebyshev(coefficients[..., None, :], reach[..., None] * (NODES + 1) - 1)) @ WEIGHTS
        return jnp.asarray(self.below)[panel] + half * reach * within, half * jnp.exp(_chebyshev(coefficients, z))

    @in_float64
    @jax.jit
    def cdf(self, value: Array) -> Array:
        value = jnp.asarray(value, float)
        panel, z = self._locate(jnp.floor(value) + 0.5 if self.domain.discrete else value)
        return jnp.minimum(self._mass_to(panel, jnp.clip(z, -1, 1))[0], 1)

    @in_float64
    @jax.jit
    def icdf(self, q: Array) -> Array:
        below, edges = jnp.asarray(self.below), jnp.asarray(self.edges)
        q = jnp.clip(jnp.asarray(q, float) * below[-1], np.finfo(below.dtype).tiny)
        panel = jnp.searchsorted(below[1:-1], q)

        def closer(_: int, z: Array) -> Array:
            mass, slope = self._mass_to(panel, z)
            return jnp.clip(z - (mass - q) / jnp.where(slope > 0, slope, 1), -1, 1)

        z = jax.lax.fori_loop(0, _NEWTON_STEPS, closer, jnp.zeros_like(q))
        value = edges[panel] + (z + 1) / 2 * (edges[panel + 1] - edges[panel])
        if not self.domain.discrete:
            return value
        return jnp.clip(jnp.ceil(value - 0.5), edges[panel] + 0.5, edges[panel + 1] - 0.5).astype(int)

    @in_float64
    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        return self.icdf(jax.random.uniform(key, sample_shape))
