"""The Fisher information of a family over the whole space of theta, as the volumes that it gives to ordered groups."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints

from bayesdsl.dist.scoring import parameters, unvalidated, unwrap
from bayesdsl.dist.supports import Between, bounds_of, interval_of
from bayesdsl.errors import ModelError
from bayesdsl.graph.jit import Jitted
from bayesdsl.information.family import Family, refuse_invalid
from bayesdsl.information.fisher import exact_information, simulated_information, traced_information
from bayesdsl.numerics.arrays import Array, HostArray, namespace
from bayesdsl.numerics.batching import map_batches
from bayesdsl.numerics.transforms import IntervalMap

_ORDERED = (type(constraints.ordered_vector), type(constraints.positive_ordered_vector))
_MOST_ELEMENTS = 100
_SINGULAR = 1e-13  # the share of an element's information that the later elements leave unexplained
SPREADS, _PROBES = (0.5, 2.0, 0.05, 5e-3, 5e-5), 4
POINTS_A_BATCH = 256


@dataclass(frozen=True)
class Space:
    """The set that theta lies in, as the image of a box with these ranges."""

    support: Any
    shape: tuple[int, ...]
    ranges: list[IntervalMap]
    order: tuple[int, ...]
    """The elements of theta, in the order of the box's sides. The last of a simplex has no side."""

    @property
    def is_simplex(self) -> bool:
        return isinstance(self.support, type(constraints.simplex))

    @property
    def is_box(self) -> bool:
        return interval_of(self.support) is not None

    def point(self, u: HostArray) -> HostArray:
        """In the box, from unconstrained coordinates along a last axis."""
        return np.stack([side.constrain(u[..., j]) for j, side in enumerate(self.ranges)], -1)

    def theta(self, point: Array) -> Array:
        """A simplex is broken off like a stick, in order: that leaves a reference prior as it is."""
        xp = namespace(point)
        if self.is_simplex:
            point = xp.append(point, 1) * xp.cumprod(xp.append(1, 1 - point))
        elif not self.is_box:
            point = xp.asarray(biject_to(self.support)(point))
        return point[np.argsort(self.order)] if self.shape else point[0]

    def in_box(self, theta: Array) -> tuple[Array, Array]:
        """The point that gives theta, and the log Jacobian from theta to it. Leading axes are kept."""
        theta = theta[..., np.array(self.order)] if self.shape else theta[..., None]
        if self.is_simplex:
            left = jnp.cumsum(theta[..., ::-1], -1)[..., :0:-1]
            return theta[..., :-1] / left, -jnp.log(left).sum(-1)
        if self.is_box:
            return theta, 0.0
        point = biject_to(self.support).inv(theta)
        return point, -biject_to(self.support).log_abs_det_jacobian(point, theta)


class Metric:
    """Points are in the space's box. `base` and `probes` are some at which the information is well conditioned."""

    def __init__(self, family: Callable[[Any], Any], space: Space) -> None:
        self.space = space
        noise = np.random.default_rng(0).normal(size=(len(SPREADS), _PROBES, len(space.ranges)))
        points = space.point(noise * np.reshape(SPREADS, (-1, 1, 1))).reshape(-1, len(space.ranges))
        mild = space.point(noise[0, 0] * 1e-3)
        self.family = Family((lambda point: family(space.theta(point))) if callable(family) else family, mild)
        self._refuse_a_wider_support()
        self.is_simulated = bool(self.family.elements.base.event_dim) and not self.family.has_formula
        self.is_cheap = self.family.has_formula and self.family.is_traceable
        matrices = np.stack([self._information(point) for point in points])
        volumes = np.asarray(_log_pivots(matrices))
        conditioning = np.nan_to_num(np.exp(2 * volumes) / matrices.diagonal(0, 1, 2), posinf=0).min(1)
        if conditioning.max() < (1e-12 if self.family.has_formula else 1e-9):
            raise ModelError(
                "The Fisher information is singular or not finite throughout the support, so the rule gives no prior. "
                "Check that the data identify every element of theta."
            )
        self.probes = points[conditioning > 1e-3 * conditioning.max()]
        self.base = points[np.argmax(conditioning > 0.1 * conditioning.max())]
        self.tolerance = 1e-6 + 1e-12 / conditioning.max()

    def log_volumes(self, point: HostArray) -> HostArray:
        """For each element, half the log of its information with the later ones as nuisances; NaN if unknown.

        They add up to half the log determinant.
        """
        information = self._information(point)
        return np.asarray(_log_pivots(information)) if np.isfinite(information).all() else point * np.nan

    @unvalidated()
    def traced_log_volumes(self, point: Array) -> Array:
        return _log_pivots(traced_information(self.family, point))

    def many_log_volumes(self, points: HostArray) -> HostArray:
        """Of the traced form, by row."""
        return np.asarray(map_batches(lambda rows: self._mapped(points[rows]), len(points), POINTS_A_BATCH))

    def refuse_unless_traceable(self) -> None:
        why = "This prior does not factor into one for each element, so it is worked out inside the sampler, and "
        if not self.family.is_traceable:
            raise ModelError(why + "JAX must trace the family. Write it with jax.numpy, and jnp.where for `if`.")
        if self.is_cheap:
            return
        exact = np.stack([self.log_volumes(point) for point in self.probes])
        if self.is_simulated or not np.median(np.abs(self.many_log_volumes(self.probes) - exact).max(1)) < 1e-3:
            raise ModelError(
                why + f"the information of this {type(self.family.elements.base).__name__} cannot be integrated there. "
                "Give each element a prior of its own, with the others held fixed."
            )

    def _refuse_a_wider_support(self) -> None:
        """Towards each end of each range, the family's parameters must be valid, unless they merely overflow."""
        axes = np.eye(len(self.space.ranges))
        for point in self.space.point(4 * np.r_[axes, -axes] + 1e-3):
            with contextlib.suppress(ArithmeticError):
                elements = unwrap(self.family.member_at(point))
                if all(np.all(np.isfinite(value) & (value != 0)) for value in parameters(elements.base).values()):
                    refuse_invalid(elements, self.space.theta(point))

    @cached_property
    def _mapped(self) -> Any:
        return Jitted(jax.vmap(self.traced_log_volumes))

    def _information(self, point: HostArray) -> HostArray:
        if self.is_simulated:  # the same seed everywhere keeps the errors smooth in theta
            return np.asarray(simulated_information(self.family, point, 0).mean(0))
        try:
            found = exact_information(self.family, point)
        except (ValueError, ArithmeticError):  # `math` raises where NumPy overflows
            found = None
        return np.full((len(point),) * 2, np.nan) if found is None else found


def read_space(family: Callable[[Any], Any], support: Any, size: int | None, first: list[int]) -> Space:
    """`first` are the elements that lead the order."""
    if isinstance(support, (type(constraints.simplex), *_ORDERED)):
        is_simplex = not isinstance(support, _ORDERED)
        size = size or _size_read_by(family, lambda k: np.arange(1, k + 1) / (k * (k + 1) / 2), least=2)
        order = _order(first, size)
        if not is_simplex and list(order) != sorted(order):
            raise ModelError(
                "For an ordered vector, the groups must list the elements in their own order. To choose another "
                "order, write the family in terms of the gaps between the elements."
            )
        ranges = [IntervalMap(0.0, 1.0)] * (size - 1) if is_simplex else [IntervalMap()] * size
        return Space(support, (size,), ranges, order)
    is_list = isinstance(support, list | tuple)
    low, high = np.array([_ends(each) for each in support]).reshape(-1, 2).T if is_list else _ends(support)
    if low.ndim > 1 or not low.size or not (low < high).all() or (size and low.ndim and size != len(low)):
        raise ModelError(f"support must give one range, low to high, for each element of theta, and is {support!r}.")
    if not low.ndim:
        inside = IntervalMap(float(low), float(high)).constrain(np.float64(0.1))
        if size or support.event_dim or _shape_from(family, inside) is None:
            size = size or _size_read_by(family, lambda k: np.full(k, inside), least=1)
            low, high = np.full(size, low), np.full(size, high)
    order = _order(first, low.size)
    ranges = [IntervalMap(float(low.flat[j]), float(high.flat[j])) for j in order]
    if low.ndim:
        ends = [None if np.isinf(end).all() else end for end in (low, high)]
        is_unbounded = all(end is None for end in ends)
        support = constraints.independent(constraints.real if is_unbounded else Between(ends[0], ends[1], False), 1)
    return Space(support, low.shape, ranges, order)


def _ends(support: Any) -> HostArray:
    interval = interval_of(support) if isinstance(support, constraints.Constraint) else None
    if interval is None or support.is_discrete:
        raise ModelError(
            "support must be a continuous range from dist.constraints, a list of them, a simplex or an ordered "
            f"vector, and is {support!r}. Fisher information needs a theta that can move smoothly."
        )
    return np.array(np.broadcast_arrays(*bounds_of(support)), float)


def _order(first: list[int], size: int) -> tuple[int, ...]:
    if len(set(first)) < len(first) or not set(first) <= set(range(size)):
        raise ModelError(f"groups must hold positions in theta, from 0 to {size - 1}, each at most once; got {first}.")
    return (*first, *(j for j in range(size) if j not in first))


def _shape_from(family: Callable[[Any], Any], theta: Array) -> Any:
    """The shapes of the parameters that the family makes, or None if it cannot take this theta."""
    try:
        return [np.shape(leaf) for leaf in jax.tree.leaves(family(theta))]
    except (TypeError, IndexError, ValueError, AssertionError):
        return None


def _size_read_by(family: Callable[[Any], Any], example: Callable[[int], HostArray], least: int) -> int:
    """The shortest vector that the family takes, unless it would as gladly use a longer one."""
    for size in range(least, _MOST_ELEMENTS):
        shapes = _shape_from(family, example(size))
        if shapes is not None:
            if _shape_from(family, example(size + 1)) in (None, shapes):
                return size
            if size > 1 or _shape_from(family, example(3)) is not None:
                break
    raise ModelError(
        "The length of theta cannot be told from the family, which must be a function from theta to a distribution. "
        "Give size=, or a list with one support for each element."
    )


@jax.jit
def _log_pivots(information: Array) -> Array:
    pivots = jnp.linalg.cholesky(information[..., ::-1, ::-1]).diagonal(0, -2, -1)[..., ::-1]
    return jnp.where(pivots**2 > _SINGULAR * information.diagonal(0, -2, -1), jnp.log(pivots), -jnp.inf)
