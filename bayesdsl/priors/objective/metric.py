"""The Fisher information of a family over a whole space, as the volumes that it gives to ordered groups."""

import contextlib
from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesdsl.dist.scoring import parameters, unvalidated, unwrap
from bayesdsl.errors import ModelError
from bayesdsl.information.expectations import exact_information, simulated_information
from bayesdsl.information.family import Family, refuse_invalid
from bayesdsl.information.fixed_rule import traced_information
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.priors.objective.space import Space

_SINGULAR = 1e-13  # the share of an element's information that the later elements leave unexplained
_SPREADS, _PROBES = (0.5, 2.0, 0.05, 5e-3, 5e-5), 4
_BLOCK = 256


class Metric:
    """Points are in the space's box. `base` and `probes` are some at which the information is well conditioned."""

    def __init__(self, family: Callable[[Any], Any], space: Space) -> None:
        self.space = space
        noise = np.random.default_rng(0).normal(size=(len(_SPREADS), _PROBES, len(space.ranges)))
        points = space.point(noise * np.reshape(_SPREADS, (-1, 1, 1))).reshape(-1, len(space.ranges))
        mild = space.point(noise[0, 0] * 1e-3)
        self.family = Family((lambda point: family(space.theta(point))) if callable(family) else family, mild)
        self._refuse_a_wider_support()
        self.is_simulated = bool(self.family.elements.base.event_dim) and not self.family.has_formula
        self.is_cheap = self.family.has_formula and self.family.is_traceable
        matrices = np.stack([self._information(point) for point in points])
        volumes = np.asarray(_log_pivots(matrices))
        health = np.nan_to_num(np.exp(2 * volumes) / matrices.diagonal(0, 1, 2), posinf=0).min(1)
        if health.max() < (1e-12 if self.family.has_formula else 1e-9):
            raise ModelError(
                "The Fisher information is singular or not finite throughout the support, so the rule gives no prior. "
                "Check that the data identify every element of theta."
            )
        self.probes = points[health > 1e-3 * health.max()]
        self.base = points[np.argmax(health > 0.1 * health.max())]
        self.tolerance = 1e-6 + 1e-12 / health.max()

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
        blocks = np.pad(points, ((0, -len(points) % _BLOCK), (0, 0)), "edge").reshape(-1, _BLOCK, points.shape[1])
        return np.concatenate([self._mapped(block) for block in blocks])[: len(points)]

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
        return jax.jit(jax.vmap(self.traced_log_volumes))

    def _information(self, point: HostArray) -> HostArray:
        if self.is_simulated:  # the same seed everywhere keeps the errors smooth in theta
            return np.asarray(simulated_information(self.family, point, 0).mean(0))
        try:
            found = exact_information(self.family, point)
        except (ValueError, ArithmeticError):  # `math` raises where NumPy overflows
            found = None
        return np.full((len(point),) * 2, np.nan) if found is None else found


@jax.jit
def _log_pivots(information: Array) -> Array:
    pivots = jnp.linalg.cholesky(information[..., ::-1, ::-1]).diagonal(0, -2, -1)[..., ::-1]
    return jnp.where(pivots**2 > _SINGULAR * information.diagonal(0, -2, -1), jnp.log(pivots), -jnp.inf)
