"""Scalar distributions whose log density is a polynomial on each panel of a mesh.

They hold only arrays, so it does not matter in what style the user's functions were written.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import chebyshev, legendre
from numpyro.distributions import Distribution, constraints
from scipy.special import logsumexp

from bayesdsl.dist.improper import ImproperPrior
from bayesdsl.dist.precise import in_float64
from bayesdsl.dist.scalar_law import Curve
from bayesdsl.dist.supports import Between
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import Array, HostArray, Shape

# Panels that cover a domain at every scale, on each of which a log density is a polynomial.
#
# On whole numbers, a panel is one value, or so many that their sum is an integral.

NODES, WEIGHTS = legendre.leggauss(16)
TO_COEFFICIENTS = np.linalg.inv(chebyshev.chebvander(NODES, len(NODES) - 1)).T
LADDER = 2.0 ** np.arange(-120, 121)  # as far as float32 reaches, in which a caller may score the prior
LARGEST_LOG = 1e30
_TO_PROBES = chebyshev.chebvander(np.linspace(-1, 1, 33), len(NODES) - 1).T
_FINEST = 2.0**-44  # of a panel's place
_OCTAVES = np.r_[0, 2.0 ** np.arange(18)]
_SINGLE_VALUES = 1024
_MOST_PANELS = 200_000


@dataclass(frozen=True)
class Domain:
    """An interval of reals or of whole numbers. An open end is infinite."""

    low: float
    high: float
    discrete: bool

    def __post_init__(self) -> None:
        if not (self.low <= self.high if self.discrete else self.low < self.high):
            raise ModelError("The support is empty, or the supports given do not overlap. Check their ends.")

    def __and__(self, other: "Domain") -> "Domain":
        if self.discrete != other.discrete:
            raise ModelError("One support is discrete and another continuous. Give supports of one kind.")
        return Domain(max(self.low, other.low), min(self.high, other.high), self.discrete)

    @property
    def constraint(self) -> Any:
        low, high = (np.float64(end) if np.isfinite(end) else None for end in (self.low, self.high))
        if low is None and high is None and not self.discrete:
            return constraints.real
        return Between(low, high, self.discrete)


def steps_from(place: float) -> HostArray:
    """Distances that double, from the least that can be told from `place`."""
    return np.asarray(LADDER[abs(place) * _FINEST <= LADDER])


@dataclass(frozen=True, eq=False)
class Mesh:
    domain: Domain
    left: HostArray
    right: HostArray

    @classmethod
    def around(cls, domain: Domain, places: Iterable[float] = ()) -> "Mesh":
        """Panels that double in width away from the ends, from 0, and from each of `places`."""
        low, high = domain.low, domain.high
        anchors = {place for place in (0.0, low, high, *places) if np.isfinite(place) and low <= place <= high}
        cuts = np.concatenate([at + np.r_[0, steps_from(at), -steps_from(at)] for at in anchors])
        if domain.discrete:
            head = np.clip(0, low, high) + np.arange(-_SINGLE_VALUES, _SINGLE_VALUES)
            cuts, low, high = np.r_[np.round(cuts), head, min(high + 1, cuts.max() + 1)] - 0.5, low - 0.5, high + 0.5
        edges = np.unique(np.clip(cuts, low, high))
        if not domain.discrete:  # a sliver's nodes would round onto its ends
            edges = edges[np.r_[True, np.diff(edges) > _FINEST / 2 * np.abs(edges[1:])]]
            edges[-1] = min(high, cuts.max())
        return cls(domain, edges[:-1], edges[1:])

    @property
    def width(self) -> HostArray:
        return np.asarray(self.right - self.left)

    @cached_property
    def nodes(self) -> HostArray:
        half = np.where(self.domain.discrete & (self.width == 1), 0, self.width / 2)
        return np.asarray((self.left + self.right)[:, None] / 2 + half[:, None] * NODES)

    @cached_property
    def log_weights(self) -> HostArray:
        return np.asarray(np.log(self.width[:, None] * WEIGHTS / 2))

    def values(self, function: Curve) -> HostArray:
        """At the nodes. A function of whole numbers is joined by straight lines."""
        if not self.domain.discrete:
            return function(self.nodes.ravel()).reshape(self.nodes.shape)
        whole, where = np.unique([np.floor(self.nodes), np.ceil(self.nodes)], return_inverse=True)
        below, above = function(whole)[where].reshape(2, *self.nodes.shape)
        return np.asarray(np.where(below == above, below, below + self.nodes % 1 * (above - below)))

    def quadrature(self, functions: list[Curve]) -> tuple[HostArray, HostArray, HostArray]:
        """Points, their log weights, and a column of values for each function.

        Within rounding of an end, where a pole may hold mass, the functions go on as lines in the log distance.
        """
        table = np.stack([self.values(function) for function in functions], axis=-1)
        kept, parts = np.ones(len(table), bool), []
        for end, inward, outer in ((self.domain.low, 1, self.right), (self.domain.high, -1, self.left)):
            distances = inward * (outer - end)
            near = distances <= max(abs(end) * _FINEST, LADDER[0]) * 64
            if self.domain.discrete or not np.isfinite(end) or not 0 < near.mean() < 0.5:
                continue
            reach = distances[near].max()
            last, before = np.column_stack([each(end + inward * reach * np.array([1.0, 2.0])) for each in functions])
            slope = np.where(np.isfinite(last - before), last - before, 0)
            half = np.diff(_OCTAVES)[:, None] / 2
            depth = (_OCTAVES[:-1, None] + half * (NODES + 1)).ravel()
            log_weights = np.log(reach * np.log(2) * half * WEIGHTS).ravel() - depth * np.log(2)
            parts.append((np.full(depth.shape, end), log_weights, last + depth[:, None] * slope))
            kept &= ~near
        parts.append((self.nodes[kept].ravel(), self.log_weights[kept].ravel(), np.concatenate(table[kept])))
        points, log_weights, table = map(np.concatenate, zip(*parts, strict=True))
        return points, log_weights, table

    def refined(self, log_density: Curve, *, is_proper: bool = True) -> tuple["Mesh", HostArray]:
        """With panels halved until each is resolved, and the log density at its nodes."""
        mesh, logs = self, self.values(log_density)
        while (rough := mesh._rough(logs, is_proper)).any():
            if len(rough) > _MOST_PANELS:
                raise ModelError(
                    "This density is too rough to be integrated. Centre a function whose large values cancel, as in "
                    "(t - mean)**2 for t**2, or give a narrower support."
                )
            left, right = mesh.left[rough], mesh.right[rough]
            middle = left + (np.floor((right - left) / 2) if self.domain.discrete else (right - left) / 2)
            halves = Mesh(self.domain, np.r_[left, middle], np.r_[middle, right])
            logs = np.concatenate([logs[~rough], halves.values(log_density)])
            mesh = Mesh(self.domain, np.r_[mesh.left[~rough], halves.left], np.r_[mesh.right[~rough], halves.right])
        order = np.argsort(mesh.left)
        logs = np.where(_is_usable(logs).all(1, keepdims=True), logs, -np.inf)
        return Mesh(self.domain, mesh.left[order], mesh.right[order]), logs[order]

    def _rough(self, logs: HostArray, is_proper: bool) -> HostArray:
        usable = _is_usable(logs)
        whole, place = np.asarray(usable.all(1)), np.maximum(np.abs(self.left), np.abs(self.right))
        coefficients = np.where(whole[:, None], logs, 0) @ TO_COEFFICIENTS
        probes, size = coefficients @ _TO_PROBES, np.abs(coefficients).max(1)
        error, rise = np.abs(coefficients[:, -2:]).sum(1) - 1e-14 * size, np.ptp(probes, axis=1)
        ceilings = np.where(whole, probes.max(1), np.where(usable, logs, -np.inf).max(1)) + np.log(self.width)
        share = np.exp(np.minimum(ceilings - logsumexp(np.where(usable, logs + self.log_weights, -np.inf)), 0))
        share *= is_proper
        rough = (share > 1e-14) & (~whole | (rise > 3) | ((error > 1e-8) & (share * error > 1e-12)))
        if self.domain.discrete:
            rough |= share * (rise / self.width) ** 2 > 1e-8  # how far a sum may be from the integral
        else:  # data may lead where the prior has no mass, so the tails must be right too
            rough |= (self.width > 1e-3 * place) & (error > 1e-8 * (1 + size)) & (size < 1e4) & (self.width > 1e-30)
        rough |= usable.any(1) & ~whole & (self.width > 1e-3 * place)
        least = np.maximum(2 * _FINEST * place, 1 if self.domain.discrete else LADDER[0])
        return np.asarray(rough & (self.width > least))


def _is_usable(logs: HostArray) -> HostArray:
    return np.asarray(np.abs(logs) < LARGEST_LOG)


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
