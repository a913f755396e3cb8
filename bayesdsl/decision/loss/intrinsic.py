"""Losses that compare the distributions that theta and the action give to the data."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from bayesdsl.decision.loss.closed_forms import closed_forms
from bayesdsl.decision.loss.integrals import integrated, is_valid
from bayesdsl.dist.scoring import unvalidated, unwrap
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import Array, HostArray, float64

DISTANCES = ("kl", "hellinger", "tv", "kolmogorov", "l2")
BLOCK = 64
"""Pairs that are integrated in one call, so that one compiled shape serves all."""


@dataclass(frozen=True)
class Intrinsic:
    """A distance from `family(theta)` to `family(action)`, where `family` gives a scalar distribution.

    `"hellinger"` (from 0 to 2) and `"l2"` are squared. If `family` reads a vector, that is the last axis of theta and
    of the action. The loss is NaN where either gives the family a parameter that it does not allow.
    """

    family: Callable[[Any], Any]
    distance: str

    def __post_init__(self) -> None:
        if not callable(self.family) or isinstance(self.family, Distribution):
            raise ModelError(
                f"family must be a function from theta to a distribution, and is a {type(self.family).__name__}. "
                "Write, say, lambda theta: dist.Exponential(theta)."
            )
        if not isinstance(self.distance, str) or self.distance not in DISTANCES:
            raise ModelError(f"Intrinsic does not know the distance {self.distance!r}. Use one of {DISTANCES}.")

    def __call__(self, theta: Any, action: Any) -> Any:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((theta, action))):
            theta, action = jnp.asarray(theta, float), jnp.asarray(action, float)
            signature = "(k),(k)->()" if self.reads_vector(theta) else "(),()->()"
            return jnp.vectorize(self._of_one_pair, signature=signature)(theta, action)
        with float64():
            theta, action = np.broadcast_arrays(np.asarray(theta, np.float64), np.asarray(action, np.float64))
            if not theta.size:
                return np.zeros(theta.shape)
            rank = theta.ndim - self.reads_vector(theta)
            rows = (-1, *theta.shape[rank:])
            return self.of_pairs(theta.reshape(rows), action.reshape(rows)).reshape(theta.shape[:rank])[()]

    def __repr__(self) -> str:
        return f"Intrinsic({getattr(self.family, '__name__', self.family)}, {self.distance!r})"

    def reads_vector(self, theta: Array) -> bool:
        """Whether the family takes the whole last axis of `theta` as its parameter."""
        failure = None
        for rank in range(min(theta.ndim, 1) + 1):
            try:
                with unvalidated():
                    member = self.family(theta[(0,) * (theta.ndim - rank)])
            except (TypeError, IndexError, ValueError, AssertionError) as error:
                failure = error
                continue
            if not isinstance(member, Distribution):
                raise ModelError(
                    f"family must return a distribution, and returned a {type(member).__name__}. Use one from bd.dist."
                )
            if member.shape() == ():
                return bool(rank)
        cause = f"it raised {failure!r}" if failure else f"it gave one of shape {member.shape()}"
        raise ModelError(
            f"family must turn one number, or one vector, into a scalar distribution; for theta of shape {theta.shape} "
            f"{cause}. Give the distribution of a single observation, as in lambda t: dist.Normal(t[0], t[1])."
        ) from failure

    def has_formula(self, theta: HostArray) -> bool:
        """Whether many pairs like this one value of theta cost next to nothing."""
        return self._way(theta.shape) == "formula"

    def of_pairs(self, theta: HostArray, action: HostArray) -> HostArray:
        """The loss for each row of two arrays of one shape."""
        way = self._way(theta.shape[1:])
        if way == "formula":
            return np.asarray(self._compiled(theta, action))
        if way == "untraced":
            with unvalidated():
                pairs = zip(map(self.family, theta), map(self.family, action), strict=True)
                return np.array([_compiled_between(f, g, self.distance) for f, g in pairs])
        blocks = np.arange(0, len(theta), BLOCK)[:, None] + np.arange(BLOCK)
        losses = [self._compiled(theta[rows], action[rows]) for rows in blocks.clip(max=len(theta) - 1)]
        return np.concatenate(losses)[: len(theta)]

    @unvalidated()
    def _of_one_pair(self, theta: Array, action: Array) -> Array:
        return _between(self.family(theta), self.family(action), self.distance)

    @cached_property
    def _compiled(self) -> Any:
        return jax.jit(jax.vmap(self._of_one_pair))

    @cached_property
    def _way(self) -> Callable[[tuple[int, ...]], str]:
        @unvalidated()
        def formulas(theta: Array) -> dict[str, Array]:
            member = unwrap(self.family(theta)).base
            return closed_forms(member, member)

        @cache
        def way(shape: tuple[int, ...]) -> str:
            try:
                return "formula" if self.distance in jax.eval_shape(formulas, np.ones(shape)) else "integral"
            except TypeError:  # written with NumPy, `math` or `if`
                return "untraced"

        return way


def _between(f: Any, g: Any, distance: str) -> Array:
    f, g = unwrap(f).base, unwrap(g).base
    known = closed_forms(f, g)
    value = known[distance] if distance in known else integrated(f, g, distance)
    return jnp.where(is_valid(f) & is_valid(g), jnp.maximum(value, 0), jnp.nan)


_compiled_between = jax.jit(_between, static_argnames="distance")
