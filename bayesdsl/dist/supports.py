"""Where a distribution has its mass: the ends of its support, the tests that a value lies in it, and its atoms."""

import contextlib
import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from numpyro.distributions import (
    Distribution,
    ExpandedDistribution,
    Levy,
    MixtureGeneral,
    MixtureSameFamily,
    TransformedDistribution,
    constraints,
    transforms,
)
from numpyro.distributions.discrete import ZeroInflatedLogits, ZeroInflatedProbs

from bayesdsl.dist.densities import families
from bayesdsl.numerics.arrays import Array

End: TypeAlias = Array | None
"""An end of an interval. None is an open end, and so is an infinite element."""
_MONOTONE = (
    transforms.AffineTransform,
    transforms.ExpTransform,
    transforms.PowerTransform,
    transforms.SigmoidTransform,
    transforms.SoftplusTransform,
)
_LARGE_MATRIX = 100
_IN_WORDS = {
    "positive definite": "a symmetric positive definite matrix",
    "simplex": "non-negative with a sum of one",
    "multinomial": "whole numbers that add up to the total count",
}
ZERO_INFLATED = (ZeroInflatedProbs, ZeroInflatedLogits, nd.ZeroInflatedPoisson)
HURDLES = families("HurdleProbs", "HurdleLogits", "HurdlePoisson", "HurdleGamma", "HurdleLogNormal")
MIXTURES = (nd.MixtureSameFamily, nd.MixtureGeneral)
WRAPPERS = (nd.ExpandedDistribution, nd.Independent, nd.MaskedDistribution)


def elementary(constraint: Any) -> Any:
    """The constraint on one event, without the axes that `to_event` joined to it."""
    return constraint.base_constraint if isinstance(constraint, constraints.independent) else constraint


def interval_of(constraint: Any) -> tuple[Array | None, Array | None] | None:
    """The ends of a scalar constraint, None where there is no end; or None for any other constraint."""
    constraint = elementary(constraint)
    if isinstance(constraint, type(constraints.boolean)):
        return 0, 1
    if constraint.event_dim:
        return None
    ends = getattr(constraint, "lower_bound", None), getattr(constraint, "upper_bound", None)
    if ends[0] is None and ends[1] is None and not isinstance(constraint, type(constraints.real)):
        return None
    low, high = (None if end is None or (is_known(end) and np.isinf(end).all()) else end for end in ends)
    return low, high


def ends_of(constraint: Any) -> tuple[End, End]:
    return interval_of(constraint) or (None, None)


def bounds_of(constraint: Any) -> tuple[Array, Array]:
    """The ends, infinite where they are open."""
    low, high = ends_of(constraint)
    return -np.inf if low is None else low, np.inf if high is None else high


def overlap(first: tuple[End, End], second: tuple[End, End]) -> tuple[End, End]:
    """The ends of what two intervals share. Known ends give known ones."""

    def inner(a: End, b: End, sign: int) -> End:
        if a is None or b is None:
            return b if a is None else a
        xp: Any = np if is_known(a) and is_known(b) else jnp
        return xp.where(sign * xp.asarray(a) >= sign * xp.asarray(b), a, b)

    return inner(first[0], second[0], 1), inner(first[1], second[1], -1)


def point_within(low: End, high: End, *, is_discrete: bool = False) -> Array:
    """A finite point of an interval: off its ends, or its least value if it is discrete."""
    low, high = (
        jnp.asarray(-np.inf if low is None else low, float),
        jnp.asarray(np.inf if high is None else high, float),
    )
    has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
    low, high = jnp.where(has_low, low, 0), jnp.where(has_high, high, 0)
    if is_discrete:
        return jnp.where(has_low, low, high)
    one_sided = jnp.where(
        has_low, low + 1 + jnp.abs(low) / 1024, jnp.where(has_high, high - 1 - jnp.abs(high) / 1024, 0)
    )
    return jnp.where(has_low & has_high, (low + high) / 2, one_sided)


class Between(constraints.ParameterFreeConstraint):  # type: ignore[misc]
    """A closed interval, of whole numbers or not, whose ends may be open in some elements or in all.

    Its parent class lets it into a `MixtureSameFamily`, whose support `support_of` then puts right.
    """

    def __init__(self, low: End, high: End, is_discrete: bool) -> None:
        self.lower_bound, self.upper_bound, self._is_whole = low, high, is_discrete

    @property
    def is_discrete(self) -> bool:
        return self._is_whole

    def __call__(self, value: Array) -> Array:
        return functools.reduce(jnp.logical_and, conditions(self, value, closed=True))

    def __repr__(self) -> str:
        return describe(self)

    def feasible_like(self, prototype: Array) -> Array:
        point = point_within(self.lower_bound, self.upper_bound, is_discrete=self.is_discrete)
        return point.astype(int if self.is_discrete else float) + jnp.zeros(np.shape(prototype), int)

    def tree_flatten(self) -> Any:
        return (self.lower_bound, self.upper_bound), (("lower_bound", "upper_bound"), {"_is_whole": self._is_whole})


def support_of(distribution: Any) -> Any:
    """The support; for a transformed distribution, the image of its base's, where NumPyro gives a wider one."""
    if type(distribution) is Levy:  # it loses its own when flattened
        return constraints.greater_than(distribution.loc)
    if type(distribution) is MixtureSameFamily and isinstance(distribution.support, Between):
        return spanning([distribution.support], over_last_axis=True)
    if type(distribution) is MixtureGeneral and distribution._support is None and not distribution.event_dim:
        supports = [part.support for part in distribution.component_distributions]
        if all(any(end is not None for end in ends_of(each)) for each in supports):  # NumPyro gives the first one's
            return spanning(supports)
    if {"gate", "gate_logits"} & distribution.arg_constraints.keys() and hasattr(distribution, "base_dist"):
        return with_zero(distribution.base_dist)  # a hurdle or a zero-inflated family
    if type(distribution) is not TransformedDistribution or distribution.event_dim:
        return distribution.support
    interval = interval_of(distribution.base_dist.support)
    known = all(map(is_known, jax.tree.leaves((interval, distribution.transforms))))
    if interval is None or not known or not all(isinstance(step, _MONOTONE) for step in distribution.transforms):
        return distribution.support
    ends = [-np.inf if interval[0] is None else interval[0], np.inf if interval[1] is None else interval[1]]
    with jax.ensure_compile_time_eval():
        for step in distribution.transforms:
            ends = [np.asarray(step(jnp.asarray(end, float))) for end in ends]
    low, high = np.minimum(ends[0], ends[1]), np.maximum(ends[0], ends[1])
    if np.isfinite(low).all():
        return constraints.interval(low, high) if np.isfinite(high).all() else constraints.greater_than(low)
    return constraints.less_than(high) if np.isfinite(high).all() else distribution.support


def with_zero(distribution: Any) -> Any:
    """Its support, widened to reach zero if it does not."""
    support = support_of(distribution.base_dist if type(distribution) is ExpandedDistribution else distribution)
    ends = zip(ends_of(support), (1, -1), strict=True)
    has_zero = all(end is None or (is_known(end) and (sign * np.asarray(end) <= 0).all()) for end, sign in ends)
    return support if has_zero else spanning([support, constraints.interval(0, 0)])


def spanning(supports: list[Any], *, over_last_axis: bool = False) -> Between:
    """The least interval that holds those of a mixture's parts."""

    def outermost(ends: tuple[End, ...], which: str) -> End:
        if any(end is None for end in ends):
            return None
        xp: Any = np if all(map(is_known, ends)) else jnp
        ends = tuple(map(xp.asarray, ends))
        return getattr(xp, which)(
            xp.atleast_1d(*ends) if over_last_axis else xp.stack(xp.broadcast_arrays(*ends), -1), -1
        )

    lows, highs = zip(*map(ends_of, supports), strict=True)
    return Between(outermost(lows, "min"), outermost(highs, "max"), supports[0].is_discrete)


def conditions(constraint: Any, value: Array, *, closed: bool) -> list[Array]:
    """Tests that all hold where `value` meets the constraint, one truth value an event.

    They stay apart so that each keeps its own small shape. `closed` admits the ends of an interval.
    """
    inner = elementary(constraint)
    value = jnp.asarray(value)
    interval = interval_of(inner)
    if interval is not None:
        low, high = interval
        closed = closed or inner.is_discrete or _has_closed_ends(inner)
        tests = [] if low is None else [value >= low if closed else value > low]
        tests += [] if high is None else [value <= high if closed else value < high]
        if inner.is_discrete and jnp.issubdtype(value.dtype, jnp.floating):
            tests.append(value == jnp.floor(value))
    elif isinstance(inner, type(constraints.positive_definite)):
        tests = [_is_symmetric(value), jnp.isfinite(jnp.linalg.cholesky(value)).all(axis=(-2, -1))]
    elif isinstance(inner, type(constraints.corr_cholesky)):
        # NumPyro's own test of unit rows is tighter than its bijection is accurate.
        tests = [constraints.lower_cholesky(value), jnp.isclose((value**2).sum(-1), 1).all(-1)]
    else:
        tests = [inner(value)]
    joined = tuple(range(inner.event_dim - constraint.event_dim, 0))
    return [jnp.all(test, axis=joined) if joined else test for test in tests]


def describe(constraint: Any) -> str:
    """A constraint in words, for error messages."""
    inner = elementary(constraint)
    interval = interval_of(inner)
    if interval is None:
        words = "".join(f" {c.lower()}" if c.isupper() else c for c in type(inner).__name__.lstrip("_")).strip()
        return _IN_WORDS.get(words, f"a {words}")
    low, high = (_end_in_words(end) for end in interval)
    kind = "a whole number" if inner.is_discrete else "a number"
    if low and high:
        return f"{kind} from {low} to {high}"
    closed = inner.is_discrete or _has_closed_ends(inner)
    if low:
        return f"{kind} {'of at least' if closed else 'above'} {low}"
    return f"{kind} {'of at most' if closed else 'below'} {high}" if high else "a finite number"


def _end_in_words(end: Array | None) -> str:
    if end is None:
        return ""
    return f"{np.ravel(end)[0]:g}" if is_known(end) and np.ptp(np.asarray(end)) == 0 else "its bound"


def _has_closed_ends(constraint: Any) -> bool:
    closed = (Between, constraints.greater_than_eq, constraints.less_than_eq, constraints.interval)
    return isinstance(constraint, closed) and not isinstance(constraint, constraints.open_interval)


def is_known(value: Array) -> bool:
    return not isinstance(value, jax.core.Tracer)


def _is_symmetric(matrix: Array) -> Array:
    spread = jnp.sqrt(jnp.abs(jnp.diagonal(matrix, axis1=-2, axis2=-1)))
    if (size := matrix.shape[-1]) > _LARGE_MATRIX:
        # A transpose would cost more than a Cholesky factor, so compare the products with one vector from either side.
        vector = (1.5 + np.sin(np.arange(size) ** 2)) / spread
        left, right = (jnp.einsum(f"...ij,...{axis}->...{other}", matrix, vector) for axis, other in ("ij", "ji"))
        return (jnp.abs(left - right) <= 1e-5 * size**0.5 * spread).all(axis=-1)
    gap = jnp.abs(matrix - jnp.swapaxes(matrix, -2, -1))
    return (gap <= 1e-5 * spread[..., :, None] * spread[..., None, :]).all(axis=(-2, -1))


class Derived(Distribution):  # type: ignore[misc]
    """A distribution that is made from one scalar distribution. Its base's parameters count as its own."""

    pytree_data_fields: tuple[str, ...] = ("base_dist",)
    base_dist: Any

    def support_conditions(self, value: Array) -> list[Array]:
        """Tests that all hold where the value is possible."""
        raise NotImplementedError

    def log_mass(self, low: End, high: End) -> Array:
        raise NotImplementedError

    def rough_moment(self, name: str) -> Array:
        """A guess at the "mean" or the "variance", good enough to start from. NaN where there is none."""
        with contextlib.suppress(NotImplementedError):
            base = self.base_dist
            return base.rough_moment(name) if isinstance(base, Derived) else jnp.asarray(getattr(base, name), float)
        return jnp.array(jnp.nan)


def parts_of(d: Any) -> list[Any]:
    """The distributions that its values come from, where it is made of others."""
    if isinstance(d, MIXTURES):
        return [d.component_distribution] if isinstance(d, nd.MixtureSameFamily) else list(d.component_distributions)
    if type(d) in (*ZERO_INFLATED, *HURDLES):
        return [nd.Delta(0.0), d.base_dist]
    return [d.base_dist] if isinstance(d, (*WRAPPERS, Derived, nd.TransformedDistribution)) else []


def has_atoms(d: Any) -> bool:
    """Whether any value has a probability above zero."""
    parts = parts_of(d)
    return any(map(has_atoms, parts)) if parts else isinstance(d, nd.Delta) or _is_counted(d)


def hides_atoms(d: Any) -> bool:
    """Whether it has atoms on a continuous support, where a sampler would never land on them."""
    return bool(parts_of(d)) and has_atoms(d) and not _is_counted(d)


def _is_counted(d: Any) -> bool:
    support = support_of(d)
    return support is not None and not nd.constraints.is_dependent(support) and bool(support.is_discrete)


def is_atom(d: Any, x: Array) -> Array:
    """Whether the log density at x is that of a probability, by event."""
    if not has_atoms(d):
        return jnp.array(False)
    if isinstance(d, nd.Delta):
        return (x == d.v).all(tuple(range(-d.event_dim, 0)))
    if not (parts := parts_of(d)):
        return support_of(d)(x)
    if isinstance(d, nd.MixtureSameFamily):
        return is_atom(parts[0], jnp.expand_dims(x, -d.event_dim - 1)).any(-1)
    for step in reversed(d.transforms) if isinstance(d, nd.TransformedDistribution) else ():
        x = step.inv(x)
    found = functools.reduce(jnp.logical_or, (is_atom(part, x) for part in parts))
    return found.all(tuple(range(parts[-1].event_dim - d.event_dim, 0)))
