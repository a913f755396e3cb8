"""A distribution cut down to an interval, and one of which some values are known only to lie in an interval.

NumPyro's own truncated, censored and copula families are scored here too, by tails that do not round to 0 or 1.
"""

import copy
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from numpyro.distributions import Distribution, MixtureSameFamily, constraints, transforms
from numpyro.distributions.batch_util import promote_batch_shape

from bayesdsl.dist import variates
from bayesdsl.dist.densities import DENSITIES, TRUNCATED, side_by_side
from bayesdsl.dist.masses import (
    between,
    given_bounds,
    log_cdf,
    log_mass,
    log_sf,
    log_tails,
    rule_for,
    standard_normal,
    truncated_mass,
)
from bayesdsl.dist.scoring import COMPOUNDS, log_part, log_terms, support_conditions, unwrap
from bayesdsl.dist.supports import (
    Between,
    Derived,
    End,
    conditions,
    ends_of,
    is_known,
    overlap,
    point_within,
    support_of,
)
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import Array, HostArray, Shape
from bayesdsl.numerics.elementary import log_sum


class Truncated(Derived):
    """A scalar distribution, given that it lies in an interval. It stays exact far into the tails.

    Args:
        d: Any scalar distribution, continuous or discrete, with no mask.
        low: The least value, which is included. None or -inf leaves that end open.
        high: The greatest value, likewise.

    Example:
        >>> round(float(dist.Truncated(dist.Normal(0, 1), low=0).cdf(1.96)), 3)
        0.95
    """

    arg_constraints: ClassVar[dict[str, Any]] = dict.fromkeys(("low", "high"), constraints.dependent)

    def __init__(self, d: Distribution, low: End = None, high: End = None) -> None:
        if not isinstance(d, Distribution):
            raise ModelError(f"Truncated takes a distribution first, as in Truncated(Normal(0, 1), low=0); got {d!r}.")
        rule_for(d)
        elements = unwrap(d)
        if elements.mask is not None:
            raise ModelError("Truncated cannot take a masked distribution. Truncate first, and mask the result.")
        self.base_dist, self.low, self.high = elements.base, _end(low, -np.inf), _end(high, np.inf)
        shapes = d.batch_shape, *(() if end is None else end.shape for end in (self.low, self.high))
        try:
            batch = np.broadcast_shapes(*shapes)
        except ValueError:
            raise ModelError(
                "Truncated's distribution, low and high have shapes {}, {} and {}, which do not fit.".format(*shapes)
            ) from None
        super().__init__(batch, validate_args=False)

    @property
    def support(self) -> Any:
        whole = support_of(self.base_dist)
        low, high = self.low, self.high
        if whole.is_discrete:
            low = None if low is None else (np if is_known(low) else jnp).ceil(low)
            high = None if high is None else (np if is_known(high) else jnp).floor(high)
        low, high = overlap((low, high), ends_of(whole))
        return whole if self.low is self.high is None else Between(low, high, whole.is_discrete)

    def support_conditions(self, value: Array) -> list[Array]:
        return support_conditions(self.base_dist, value) + conditions(self.support, value, closed=True)

    def log_prob(self, value: Array) -> Array:
        inside = self.support(value)
        return given_bounds(self, log_terms(self.base_dist, value)) + jnp.where(inside, 0.0, -jnp.inf)

    def log_mass(self, low: End, high: End) -> Array:
        return truncated_mass(self, low, high)

    def cdf(self, value: Array) -> Array:
        return jnp.exp(log_cdf(self, value))

    def icdf(self, q: Array) -> Array:
        value = between(self.base_dist, self.low, self.high, jnp.asarray(q, float))
        return jnp.clip(value, *ends_of(self.support)).astype(int if self.is_discrete else float)

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        least = np.finfo(jnp.result_type(float)).eps / 2
        return self.icdf(jnp.maximum(jax.random.uniform(key, self.shape(sample_shape)), least))

    def rough_moment(self, name: str) -> Array:
        """The base's, if its mean is kept."""
        mean = super().rough_moment("mean")
        is_kept = (True if self.low is None else mean > self.low) & (True if self.high is None else mean < self.high)
        return jnp.where(is_kept, super().rough_moment(name), jnp.nan)


def _end(end: Any, open_end: float) -> End:
    if end is None:
        return None
    if not all(map(is_known, jax.tree.leaves(end))):
        return jnp.asarray(end, float)
    known = np.asarray(end, float)
    return None if (known == open_end).all() else known


@promote_batch_shape.register(Truncated)  # type: ignore[untyped-decorator]
def _with_leading_axis(d: Truncated) -> Truncated:
    """After `vmap` or `scan`, which put an axis before each array's own, whatever its rank."""
    rank, base_rank = len(d.batch_shape), len(d.base_dist.batch_shape)
    promoted = copy.copy(d)
    base = jax.tree.map(lambda leaf: jnp.expand_dims(leaf, range(1, 1 + rank - base_rank)), d.base_dist)
    base._batch_shape = (1,) * (rank - base_rank) + base.batch_shape
    promoted.base_dist = promote_batch_shape(base)
    promoted.low, promoted.high = (
        None if end is None else jnp.expand_dims(end, range(1, 2 + rank - end.ndim)) for end in (d.low, d.high)
    )
    promoted._batch_shape = (len(jax.tree.leaves(d)[0]), *d.batch_shape)
    return promoted


class Censored(Derived):
    """`d`, save that a censored cell counts by the chance that it lies from `low` to `high`, whatever its value."""

    pytree_data_fields = ("is_censored", "bounds")

    def __new__(cls, d: Any = None, *_: Any) -> Any:
        return object.__new__(cls if d is None else _named(type(unwrap(d).base).__name__))

    def __init__(self, d: Distribution, is_censored: HostArray, low: End, high: End) -> None:
        rule_for(d)
        self.base_dist, self.is_censored, self.bounds = d, is_censored, (low, high)
        super().__init__(d.batch_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return support_of(unwrap(self.base_dist).base)

    def support_conditions(self, value: Array) -> list[Array]:
        return [test | self.is_censored for test in support_conditions(unwrap(self.base_dist).base, value)]

    def log_prob(self, value: Array) -> Array:
        stand_in = point_within(*ends_of(self.support), is_discrete=self.is_discrete)
        seen = log_part(self.base_dist, jnp.where(self.is_censored, stand_in, value))
        mask = unwrap(self.base_dist).mask
        return jnp.where(self.is_censored, jnp.where(True if mask is None else mask, self._log_masses(), 0), seen)

    def _log_masses(self) -> Array:
        """Right in the censored cells, and computed for those alone where the distribution can be taken apart."""
        shape, base = self.batch_shape, unwrap(self.base_dist).base
        if not is_known(self.is_censored):
            return log_mass(base, *self.bounds)
        cells = np.flatnonzero(self.is_censored)
        try:
            part = at_cells(base, shape, cells)
        except NotImplementedError:
            return log_mass(base, *self.bounds)
        ends = (None if end is None else jnp.broadcast_to(end, shape).ravel()[cells] for end in self.bounds)
        return log_mass(part, *ends)[np.maximum(np.cumsum(self.is_censored) - 1, 0).reshape(shape)]

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        return variates.sample(key, self.base_dist.expand(self.shape(sample_shape)))


@functools.cache
def _named(family: str) -> type:
    """Messages give the name of a distribution's class, and the user never wrote `Censored`."""
    return type(family, (Censored,), {})


def at_cells(distribution: Any, batch: Shape, cells: HostArray) -> Any:
    """Some elements of an unwrapped distribution that is broadcast to `batch`, by their flat positions in that.

    Raises `NotImplementedError` if it holds an array whose axes are not declared.
    """
    index = np.unravel_index(cells, batch or (1,))

    def picked(value: Any, inner_axes: int | None) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(picked(each, inner_axes) for each in value)
        if isinstance(value, Distribution | transforms.Transform | constraints.Constraint):
            return rebuilt(value, inner_axes or 0)
        if not isinstance(value, jax.Array | np.ndarray) or not value.ndim:
            return value
        if inner_axes is None:
            raise NotImplementedError
        inner = value.shape[max(value.ndim - inner_axes, 0) :]
        if value.size == np.prod(inner):
            return value.reshape(inner)
        return jnp.broadcast_to(value, (batch or (1,)) + inner)[index]

    def rebuilt(holder: Any, inner_axes: int) -> Any:
        part = copy.copy(holder)
        for name, value in vars(holder).items():
            if name == "_batch_shape":
                part._batch_shape = (len(cells), *value[len(value) - inner_axes :])
            elif name != "_inv":
                own = _own_axes(holder, name, value)
                vars(part)[name] = picked(value, None if own is None else inner_axes + own)
        return part

    return rebuilt(distribution, 0)


def _own_axes(holder: Any, name: str, value: Any) -> int | None:
    """How many last axes of an attribute are not those of the batch."""
    if isinstance(holder, MixtureSameFamily) and name == "_component_distribution":
        return 1
    if isinstance(value, Distribution):
        return max(holder.event_dim - value.event_dim, 0)
    if not isinstance(holder, Distribution):
        is_scalar = not (holder.domain if isinstance(holder, transforms.Transform) else holder).event_dim
        return 0 if is_scalar else None
    for family in type(holder).__mro__:
        declared = vars(family).get("arg_constraints", {})
        if isinstance(declared, dict) and name in declared:
            return 0 if constraints.is_dependent(declared[name]) else int(declared[name].event_dim)
    return 0 if name == "_mask" else None


def _truncated(d: Any, x: Array) -> Array:
    return given_bounds(d, log_terms(d.base_dist, x))


def _interval_censored(d: Any, x: Array) -> Array:
    """As NumPyro reads the two flags: with neither, the value lies between the bounds, and with both, outside them."""
    base, left, right, low, high = d.base_dist, d.left_censored, d.right_censored, x[..., 0], x[..., 1]
    is_exact = ~left & ~right & jnp.isclose(low, high)
    exact = log_part(base, jnp.where(is_exact, low, point_within(*ends_of(support_of(base)))))
    start = jnp.floor(low) + 1 if base.is_discrete else low
    between = log_mass(base, jnp.where(left, -jnp.inf, start), jnp.where(right, jnp.inf, high))
    outside = log_sum(side_by_side(log_mass(base, None, low), log_sf(base, high)))
    return jnp.where(is_exact, exact, jnp.where(left & right, outside, between))


def _copula(d: Any, x: Array) -> Array:
    scores = standard_normal(*log_tails(d.marginal_dist, x))
    independent = DENSITIES[nd.Normal](nd.Normal(), scores).sum(-1)
    return DENSITIES[nd.MultivariateNormal](d.base_dist, scores) - independent + log_part(d.marginal_dist, x).sum(-1)


COMPOUNDS.update(
    {
        **dict.fromkeys(TRUNCATED, _truncated),
        **dict.fromkeys((nd.GaussianCopula, nd.GaussianCopulaBeta), _copula),
        nd.LeftCensoredDistribution: lambda d, x: jnp.where(
            d.censored, log_mass(d.base_dist, None, x), log_part(d.base_dist, x)
        ),
        nd.RightCensoredDistribution: lambda d, x: jnp.where(
            d.censored, log_sf(d.base_dist, x), log_part(d.base_dist, x)
        ),
        nd.IntervalCensoredDistribution: _interval_censored,
    }
)
