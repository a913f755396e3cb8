"""Scalar densities as tables: the log density is a Chebyshev series on each panel of an adaptive mesh.

A panel that touches a *break*, a place where there may be a pole, holds a power of the distance to the break instead.
That counts the mass which lies too near a pole for floats to tell apart. On whole numbers, a panel is one value, or so
many that their sum is an integral. A table holds only arrays, however the function behind it was written.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import jax
import numpy as np
from numpy.polynomial import chebyshev, legendre
from numpy.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from scipy.special import logsumexp

from bayesdsl.dist.improper import ImproperPrior
from bayesdsl.dist.precise import in_float64
from bayesdsl.dist.scalar_law import Curve
from bayesdsl.dist.supports import Between
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HUGE, Array, HostArray, Shape, namespace
from bayesdsl.numerics.quadrature import gauss_legendre, subdivide

LADDER = 2.0 ** np.arange(-120, 121)
"""Distances as far as float32 reaches, in which a caller may score a table."""
FINEST = 2.0**-50
"""The least width of a panel, as a share of its distance from 0."""

_NODES, _WEIGHTS = legendre.leggauss(16)
_NODES_AND_ENDS = np.r_[-1 + 2.0**-44, _NODES, 1 - 2.0**-44]  # the ends show the jumps that the nodes would step over
_TO_COEFFICIENTS = np.linalg.inv(chebyshev.chebvander(_NODES, len(_NODES) - 1)).T
_TO_PROBES = chebyshev.chebvander(np.linspace(-1, 1, 33), len(_NODES) - 1).T
_LARGEST_LOG = 1e30
_NEGLIGIBLE_SHARE, _LARGEST_SHARE = 1e-16, 0.01  # of the mass, in one panel
_LEAST_POWER = 1e-3  # below this, a panel at a break is taken to be flat
_LOG_DEPTHS = np.log(2) * np.r_[0, 2.0 ** np.arange(18)]  # panels in minus the log of the distance to a pole
_SINGLE_VALUES = 1024
_MOST_SPLITS = 200_000
_MOST_COMPARISONS = 1024  # up to here, comparing with every edge is quicker than bisection
_NEWTON_STEPS = 10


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

    def within(self, *places: ArrayLike) -> HostArray:
        """Those of the places that are finite and inside, sorted."""
        found = np.unique(np.hstack(places).astype(float))
        return np.asarray(found[np.isfinite(found) & (self.low <= found) & (found <= self.high)])


@dataclass(frozen=True, eq=False)
class Mesh:
    """Panels with Gauss-Legendre nodes. Arrays of values have the shape (panel, node)."""

    domain: Domain
    left: HostArray
    right: HostArray
    breaks: HostArray = field(default_factory=lambda: np.empty(0))
    least_width: float = LADDER[0]

    @classmethod
    def around(
        cls, domain: Domain, places: ArrayLike = (), breaks: ArrayLike = (), ladder: HostArray = LADDER
    ) -> "Mesh":
        """Panels that widen by the ladder's steps away from 0, the places and the breaks, which include the ends."""
        low, high = domain.low, domain.high
        breaks = domain.within(breaks, low, high)
        anchors = domain.within(breaks, places, 0)
        reach = min(max(ladder[-1], 4 * np.abs(anchors).max()), HUGE)
        outer, half_gaps = (
            np.append(anchors, np.clip([low, high], -reach, reach)),
            np.diff(np.r_[low, anchors, high]) / 2,
        )
        rungs = [outer]
        for anchor, before, after in zip(anchors, half_gaps[:-1], half_gaps[1:], strict=True):
            steps = ladder[ladder > FINEST * abs(anchor)]
            rungs += [anchor - steps[steps < before], anchor + steps[steps < after]]
        cuts = np.concatenate(rungs).clip(-reach, reach)
        if domain.discrete:
            singles = np.clip(0, low, high) + np.arange(-_SINGLE_VALUES, _SINGLE_VALUES)
            edges = np.unique(np.r_[cuts.round(), singles, cuts.max() + 1].clip(low, high + 1) - 0.5)
            return cls(domain, edges[:-1], edges[1:], least_width=1)
        for place in breaks:  # rounding blurs the nodes very near a pole, so that stretch is left to one panel
            distances = np.abs(outer - place)
            room = distances[distances > 1e-12 * abs(place)].min(initial=HUGE)
            margin = max(min(1e-9 * abs(place), 1e-6 * room), FINEST * abs(place), ladder[0])
            cuts = np.append(cuts[np.abs(cuts - place) > margin], [place - margin, place + margin])
        edges = domain.within(cuts, breaks)
        return cls(domain, edges[:-1], edges[1:], breaks, ladder[0])

    @property
    def edges(self) -> HostArray:
        return np.append(self.left, self.right[-1])

    @property
    def width(self) -> HostArray:
        return np.asarray(self.right - self.left)

    @property
    def nodes(self) -> HostArray:
        return self._nodes_and_ends[:, 1:-1]

    @cached_property
    def log_weights(self) -> HostArray:
        return np.asarray(np.log(self.width[:, None] * _WEIGHTS / 2))

    @cached_property
    def poles(self) -> HostArray:
        """The break that each panel touches. For any other panel, its left edge."""
        return np.where(np.isin(self.right, self.breaks), self.right, self.left)

    @cached_property
    def at_break(self) -> HostArray:
        return np.isin(self.poles, self.breaks)

    def values(self, function: Curve, points: HostArray | None = None) -> HostArray:
        """At the nodes, or at other points. A function of whole numbers is joined by straight lines."""
        points = self.nodes if points is None else points
        if not self.domain.discrete:
            return function(points.ravel()).reshape(points.shape)
        whole, where = np.unique([np.floor(points), np.ceil(points)], return_inverse=True)
        below, above = function(whole)[where].reshape(2, *points.shape)
        return np.asarray(np.where(below == above, below, below + points % 1 * (above - below)))

    def power_laws(self, values: HostArray, least_power: float = 0) -> tuple[HostArray, HostArray]:
        """The values as power * log(distance to the break / width) + rest. The power is 0 away from the breaks."""
        at, powers, rest = self.at_break, np.zeros(len(values)), values.copy()
        distances = np.log(np.abs(self.nodes[at] - self.poles[at, None]) / self.width[at, None])
        found = (values[at, -1] - values[at, 0]) / (distances[:, -1] - distances[:, 0])
        powers[at] = np.where(np.isfinite(found) & (np.abs(found) > least_power), found, 0)
        rest[at] -= np.nan_to_num(powers[at, None] * distances)
        return powers, rest

    def quadrature(self, functions: list[Curve]) -> tuple[HostArray, HostArray, HostArray]:
        """Points, their log weights, and a column of values for each function.

        Towards a break the functions go on as lines in the log distance, so the rule suits a pole of any power.
        """
        at, columns = self.at_break, []
        depths, weights = map(np.ravel, gauss_legendre(_LOG_DEPTHS[:-1], _LOG_DEPTHS[1:], len(_NODES)))
        for function in functions:
            powers, rest = self.power_laws(self.values(function))
            columns.append(np.append(rest[~at], rest[at, :1] - powers[at, None] * depths))
        points = np.append(self.nodes[~at], self.poles[at].repeat(len(depths)))
        log_weights = np.append(self.log_weights[~at], np.log(self.width[at, None] * weights) - depths)
        return points, log_weights, np.column_stack(columns)

    def refined(
        self, log_density: Curve, *, is_proper: bool = True, tails: bool = True, settle_after: int | None = None
    ) -> tuple["Mesh", HostArray]:
        """The mesh with its panels halved until each is resolved, and the log density at its nodes.

        With `tails`, the log density is resolved even where there is no mass, since data may lead there. A density too
        noisy to resolve is refused, unless `settle_after` gives the number of splits in a round at which to stop.
        """

        def part(left: HostArray, right: HostArray) -> Mesh:
            return replace(self, left=left, right=right)

        def middle(left: HostArray, right: HostArray) -> list[HostArray]:
            return [left + ((right - left) // 2 if self.domain.discrete else (right - left) / 2)]

        panels = subdivide(
            self.left,
            self.right,
            lambda *ends: self.values(log_density, part(*ends)._nodes_and_ends),
            lambda left, right, logs: part(left, right)._is_rough(logs, is_proper, tails),
            cuts=middle,
            most_splits=settle_after or _MOST_SPLITS,
        )
        if not panels.is_resolved and settle_after is None:
            raise ModelError(
                "This density is too rough to be integrated. Centre a function whose large values cancel, as in "
                "(t - mean)**2 for t**2, or give a narrower support."
            )
        order = np.argsort(panels.left)
        logs = panels.values[order, 1:-1]
        is_usable = (np.abs(logs) < _LARGEST_LOG).all(1, keepdims=True)
        return part(panels.left[order], panels.right[order]), np.where(is_usable, logs, -np.inf)

    @cached_property
    def _nodes_and_ends(self) -> HostArray:
        """At a break, they lie in the half of the panel that is further from it."""
        centre, half = self.left + self.width / 2, np.where(self.domain.discrete & (self.width == 1), 0, self.width / 2)
        centre = np.where(self.at_break, centre + (centre - self.poles) / 2, centre)
        return np.asarray(centre[:, None] + np.where(self.at_break, half / 2, half)[:, None] * _NODES_AND_ENDS)

    def _is_rough(self, logs: HostArray, is_proper: bool, tails: bool) -> HostArray:
        """From the log density at each panel's nodes and ends."""
        usable = np.abs(logs) < _LARGEST_LOG
        whole, place = np.asarray(usable.all(1)), np.maximum(np.abs(self.left), np.abs(self.right))
        known, logs = np.where(whole[:, None], logs, 0), np.where(usable, logs, -np.inf)
        powers, rest = self.power_laws(known[:, 1:-1])
        coefficients = rest @ _TO_COEFFICIENTS
        probes, size = coefficients @ _TO_PROBES, np.abs(coefficients).max(1)
        rise, miss_at_ends = np.ptp(probes, axis=1), np.abs(probes[:, [0, -1]] - known[:, [0, -1]]).max(1)
        error = np.where(self.at_break, rise, np.maximum(np.abs(coefficients[:, -2:]).sum(1), miss_at_ends / 8))
        error -= 1e-14 * size + 8 * np.spacing(place) / self.width * (rise + 4 * np.abs(powers))  # rounding's part

        log_exponents = np.log(_exponents(powers))
        log_total = logsumexp(np.where(whole[:, None], rest, logs[:, 1:-1]) + self.log_weights - log_exponents[:, None])
        # A narrow mode between the nodes shows only as an error in the series, so the error counts as possible mass.
        highest = np.where(whole, np.maximum(probes.max(1), rest.max(1)) + 8 * np.maximum(error, 0), logs.max(1))
        ceilings = highest + np.log(self.width) - log_exponents
        share = np.exp(np.minimum(ceilings - log_total, 0)) if is_proper else np.zeros(len(logs))
        is_inexact = ~whole | (rise > 3) | (error > 1e-3) | ((error > 1e-8) & (share * error > 1e-12))
        rough = ((share > _NEGLIGIBLE_SHARE) & is_inexact) | ((share > _LARGEST_SHARE) & ~self.at_break)
        if self.domain.discrete:
            rough |= share * (rise / self.width) ** 2 > 1e-8  # how far a sum may be from the integral
        if tails:
            is_off = (error > 1e-8 * (1 + size)) & (size < 1e4) & (self.width > 1e-30) & (not self.domain.discrete)
            rough |= (is_off | (usable.any(1) & ~whole)) & (self.width > 1e-3 * place)
        return np.asarray(rough & (self.width > np.maximum(2 * FINEST * place, self.least_width)))


class LogTable(Distribution):  # type: ignore[misc]
    """A log density, from its values at the nodes of a mesh."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    pytree_data_fields: tuple[str, ...] = ("edges", "coefficients", "poles", "powers")
    pytree_aux_fields = ("domain", "has_poles")

    def __init__(self, mesh: Mesh, logs: HostArray) -> None:
        self.domain, self.edges, self.poles = mesh.domain, mesh.edges, mesh.poles
        self.powers, rest = mesh.power_laws(logs, _LEAST_POWER)
        is_series = (np.isfinite(logs[:, 0]) & ~mesh.at_break)[:, None]
        coefficients = np.where(is_series, rest - rest[:, :1], 0) @ _TO_COEFFICIENTS
        coefficients[:, 0] += rest[:, 0]
        # A sampler pays for every term, so those that are rounding errors in all panels go.
        matters = np.abs(coefficients) > 1e-14 * (1 + np.abs(rest).max(1, keepdims=True))
        self.coefficients = coefficients[:, : np.flatnonzero(matters.any(0)).max(initial=0) + 1]
        self.has_poles = bool(self.powers.any())
        Distribution.__init__(self, validate_args=False)

    @property
    def support(self) -> Any:
        return self.domain.constraint

    @in_float64
    @jax.jit
    def log_prob(self, value: Array) -> Array:
        xp = namespace(value)
        inside = self.support(value) & (value >= self.edges[0]) & (value <= self.edges[-1])
        panel, z, from_pole = self._locate(xp.where(inside, value, self.edges[0]))
        logs = _clenshaw(self.coefficients[panel], z)
        if self.has_poles:  # infinite at the pole itself: a large finite value there would trap a sampler
            logs += self.powers[panel] * xp.log(xp.where(self.powers[panel] == 0, 1, from_pole))
        return xp.where(inside, logs, -np.inf)

    def _locate(self, value: Array) -> tuple[Array, Array, Array]:
        """The panel, the place in it from -1 to 1, and the distance to its pole as a share of its width."""
        xp, edges = namespace(value), self.edges
        panel = _panel_of(edges, value)
        width = edges[panel + 1] - edges[panel]
        width = xp.where(width > 0, width, 1)  # 32 bits may not tell the edges apart
        return panel, 2 * (value - edges[panel]) / width - 1, xp.abs(value - self.poles[panel]) / width


class ImproperTabulated(LogTable, ImproperPrior):
    """A density with no finite integral."""


class Tabulated(LogTable):
    """A normalised density, from its log at the nodes of a mesh, up to the constant `log_total`.

    `mass_below` and `quantile` are `cdf` and `icdf` for NumPy arrays too, and then compile nothing.
    """

    pytree_data_fields = ("below", "moments")

    def __init__(self, mesh: Mesh, logs: HostArray) -> None:
        powers, rest = mesh.power_laws(logs, _LEAST_POWER)
        exponents, poles = _exponents(powers)[:, None], mesh.poles[:, None]
        log_masses = rest + mesh.log_weights - np.log(exponents)
        self.log_total = float(logsumexp(log_masses))
        masses = np.exp(log_masses - self.log_total)
        self.below = np.r_[0, np.cumsum(masses.sum(1))]
        # A panel at a break counts at its mean, and with the mean of its log density.
        spans = (mesh.left - mesh.poles + (mesh.right - mesh.poles))[:, None]
        x = np.where(mesh.at_break[:, None], poles + spans * exponents / (exponents + 1), mesh.nodes)
        entropy = -np.sum(masses * (rest - self.log_total - powers[:, None] / exponents), where=masses > 0)
        self.moments = np.array([*_mean_and_variance(x, masses), entropy])
        super().__init__(mesh, logs - self.log_total)

    @property
    def mean(self) -> Array:
        return self.moments[0]

    @property
    def variance(self) -> Array:
        return self.moments[1]

    def entropy(self) -> Array:
        return self.moments[2]

    def mass_below(self, value: Array) -> Array:
        xp = namespace(value)
        value = xp.floor(value) + 0.5 if self.domain.discrete else value
        panel, z, from_pole = self._locate(xp.clip(value, self.edges[0], self.edges[-1]))
        below, above, powers = self.below[panel], self.below[panel + 1], self.powers[panel]
        near_pole = (above - below) * from_pole ** _exponents(powers)
        by_power = xp.where(self.poles[panel] == self.edges[panel], below + near_pole, above - near_pole)
        return xp.clip(xp.where(powers == 0, self._by_series(panel, z)[0], by_power), below, above) / self.below[-1]

    def quantile(self, q: Array) -> Array:
        xp = namespace(q)
        q = xp.clip(q * self.below[-1], np.finfo(self.below.dtype).tiny, self.below[-1])
        panel = xp.searchsorted(self.below[1:-1], q)
        left, right, below, above = self.edges[panel], self.edges[panel + 1], self.below[panel], self.below[panel + 1]

        def newton_step(_: int, z: Array) -> Array:
            mass, derivative = self._by_series(panel, z)
            return xp.clip(z - (mass - q) / xp.where(derivative > 0, derivative, 1), -1, 1)

        z = xp.zeros_like(q)
        if xp is np:
            for step in range(_NEWTON_STEPS):
                z = newton_step(step, z)
        else:
            z = jax.lax.fori_loop(0, _NEWTON_STEPS, newton_step, z)
        value = left + (z + 1) / 2 * (right - left)
        if self.domain.discrete:
            return xp.clip(xp.ceil(value - 0.5), left + 0.5, right - 0.5).astype(int)
        is_left, powers = self.poles[panel] == left, self.powers[panel]
        inset = (right - left) * (xp.where(is_left, q - below, above - q) / (above - below)) ** (1 / _exponents(powers))
        return xp.where(powers == 0, value, xp.where(is_left, left + inset, right - inset))

    cdf = in_float64(jax.jit(mass_below))
    icdf = in_float64(jax.jit(quantile))

    @in_float64
    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        return self.icdf(jax.random.uniform(key, sample_shape))

    def _by_series(self, panel: Array, z: Array) -> tuple[Array, Array]:
        """The distribution function at a place in a panel with no pole, and its derivative in `z`."""
        xp, coefficients = namespace(z), self.coefficients[panel]
        half, share = (self.edges[panel + 1] - self.edges[panel]) / 2, (z + 1) / 2
        within = xp.exp(_clenshaw(coefficients[..., None, :], share[..., None] * (_NODES + 1) - 1)) @ _WEIGHTS
        return self.below[panel] + half * share * within, half * xp.exp(_clenshaw(coefficients, z))


def _panel_of(edges: Array, value: Array) -> Array:
    """JAX's `searchsorted` loops, and the compiler cannot see into a loop."""
    xp, last = namespace(value), len(edges) - 2
    if value.size * last <= _MOST_COMPARISONS:
        return (edges[1:-1] <= value[..., None]).sum(-1)
    panel = xp.zeros(value.shape, int)
    for bit in reversed(range(last.bit_length())):
        further = xp.minimum(panel + 2**bit, last)
        panel = xp.where(edges[further] <= value, further, panel)
    return panel


def _exponents(powers: Array) -> Array:
    """Of the distance, in the mass near a pole. One of infinite mass was judged negligible, and counts as flat."""
    return namespace(powers).where(powers > -1, powers + 1, 1)


def _mean_and_variance(x: HostArray, masses: HostArray) -> tuple[float, float]:
    """A moment that still gathers weight at the end of the mesh does not exist."""
    far, mean = np.abs(x) > 1e30, np.sum(masses * x)
    variance, sizes = np.sum(masses * (x - mean) ** 2), masses * np.abs(x)
    return (
        np.nan if sizes.sum(where=far) > 1e-6 * sizes.sum() else mean,
        np.inf if np.sum(masses * x**2, where=far) > 1e-6 * variance else variance,
    )


def _clenshaw(coefficients: Array, z: Array) -> Array:
    """The sum of a Chebyshev series. NumPy's `chebval` cannot be traced."""
    latest = before = 0.0
    for degree in range(coefficients.shape[-1] - 1, 0, -1):
        latest, before = coefficients[..., degree] + 2 * z * latest - before, latest
    return coefficients[..., 0] + z * latest - before
