"""A Markov chain as one distribution."""

import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Delta, Distribution, constraints
from numpyro.distributions.batch_util import promote_batch_shape

from bayesdsl.dist import variates
from bayesdsl.dist.scoring import unwrap
from bayesdsl.dist.supports import elementary, interval_of, support_of
from bayesdsl.numerics.arrays import Array, Shape


class Markov(Distribution):  # type: ignore[misc]
    """A Markov chain, such as a random walk, an autoregression or the states of a state-space model.

    Time is the axis after the batch, so it is the last axis for scalar states. For a vector of states, use
    `.to_event(1)` on `first` and on the step. A Normal, Student t, Cauchy, Laplace or logistic step may have a scale of
    0 in some elements, as lags and smooth trends do. The means of those must be linear, with known coefficients.

    Args:
        first: The distribution of the first state. A batch of them gives independent chains.
        step: A function from the previous state to the distribution of the next.
        length: The number of states, the first included.
        inputs: Arrays with a row for each step. State t is then drawn from `step(previous, inputs[t - 1])`.

    Example:
        >>> walk = dist.Markov(dist.Normal(0, 1), lambda previous: dist.Normal(previous, 0.1), 50)
        >>> walk.event_shape
        (50,)
    """

    def __init__(
        self, first: Distribution, step: Callable[..., Distribution], length: int, *, inputs: Any = None
    ) -> None:
        length = operator.index(length)
        if not isinstance(first, Distribution) or not callable(step) or length < 1:
            raise ValueError(
                "Markov takes a distribution, a function from a state to a distribution, and a length of 1 or more."
            )
        rows = [len(leaf) if np.ndim(leaf) else 0 for leaf in jax.tree.leaves(inputs)]
        if min(rows, default=length) < length - 1:
            raise ValueError(
                f"Markov's inputs need a row for each of its {length - 1} steps, on their first axis; they have "
                f"{min(rows)}."
            )
        self.step, self.length = step, length
        self.inputs = jax.tree.map(lambda leaf: jnp.asarray(leaf)[: length - 1], inputs)
        is_point = type(unwrap(first).base) is Delta
        self._dtype = (
            int if (jnp.result_type(unwrap(first).base.v).kind in "bi" if is_point else first.is_discrete) else float
        )
        batch, self._support = self._try_a_step(first, is_point)
        self.first = first.expand(batch)
        super().__init__(batch, (length, *first.event_shape), validate_args=False)

    def _try_a_step(self, first: Distribution, is_point: bool) -> tuple[Shape, Any]:
        """The batch shape and the support of the whole chain."""
        found: dict[str, Any] = {}

        def inspect(previous: Array, row: Any) -> None:
            following = self._following(previous, row)
            if not isinstance(following, Distribution) or following.event_shape != first.event_shape:
                raise ValueError(
                    f"Markov's step must give a distribution of events shaped {first.event_shape}; got {following!r}."
                )
            if following.is_discrete != (self._dtype is int) or (is_point and not following.is_discrete):
                raise ValueError(
                    "Markov's first state and its steps must be both discrete or both continuous. For a continuous "
                    "chain from a known point, leave that point out and start from step(point)."
                )
            start = (
                constraints.integer_interval(*[unwrap(first).base.v] * 2)
                if is_point
                else support_of(unwrap(first).base)
            )
            found["batch"] = np.broadcast_shapes(first.batch_shape, following.batch_shape)
            found["support"] = _hull(elementary(start), elementary(support_of(unwrap(following).base)))

        row = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), self.inputs)
        jax.eval_shape(inspect, jax.ShapeDtypeStruct(first.shape(), jnp.result_type(self._dtype)), row)
        support = found["support"]
        return found["batch"], constraints.independent(support, 1 + first.event_dim - support.event_dim)

    def _following(self, previous: Array, row: Any) -> Distribution:
        return self.step(previous) if self.inputs is None else self.step(previous, row)

    def _following_each(self, previous: Array, row: Any) -> Distribution:
        return self._following(previous, row).expand(self.batch_shape)

    @property
    def support(self) -> Any:
        return self._support

    def expand(self, batch_shape: Shape) -> "Markov":
        if tuple(batch_shape) == self.batch_shape:
            return self
        return Markov(self.first.expand(batch_shape), self.step, self.length, inputs=self.inputs)

    def pieces(self, value: Array) -> list[tuple[Distribution, Array]]:
        """The first state and all later ones, each with its distribution.

        The later ones have time as their first axis.
        """
        states = jnp.moveaxis(jnp.asarray(value), len(self.batch_shape), 0)
        if self.length == 1:
            return [(self.first, states[0])]
        steps = jax.vmap(self._following_each)(states[:-1].astype(self._dtype), self.inputs)
        later = promote_batch_shape(steps).expand((self.length - 1, *self.batch_shape))
        return [(self.first, states[0]), (later, states[1:])]

    def log_prob(self, value: Array) -> Array:
        leading = np.ndim(value) - len(self.shape())
        if leading > 0:
            return jax.vmap(self.log_prob)(value)
        (first, start), *later = self.pieces(value)
        return first.log_prob(start) + sum(steps.log_prob(states).sum(0) for steps, states in later)

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        if sample_shape:
            keys = jax.random.split(key, math.prod(sample_shape))
            return jax.vmap(self.sample)(keys).reshape(self.shape(sample_shape))
        return self.continued(key, jnp.zeros(self.shape(), self._dtype), np.zeros(self.shape(), bool))

    def continued(self, key: Array, given: Array, is_given: Array) -> Array:
        """A draw that keeps the given states, which must be the first ones of each chain."""
        keys = jax.random.split(key, self.length)
        return self.followed(lambda d, t: variates.sample(keys[t], d).astype(self._dtype), given, is_given)

    def followed(self, choose: Callable[[Distribution, Array], Array], given: Array, is_given: Array) -> Array:
        """The path on which each state that is not given is chosen from its distribution and its time."""
        given, is_given = (
            jnp.moveaxis(jnp.broadcast_to(each, self.shape()), len(self.batch_shape), 0) for each in (given, is_given)
        )

        def advance(previous: Array, step: tuple[Array, Any, Array, Array]) -> tuple[Array, Array]:
            time, row, given, is_given = step
            state = jnp.where(is_given, given, choose(self._following_each(previous, row), time))
            return state, state

        start = jnp.where(is_given[0], given[0], choose(self.first, 0))
        later = jax.lax.scan(advance, start, (np.arange(1, self.length), self.inputs, given[1:], is_given[1:]))[1]
        return jnp.moveaxis(jnp.concatenate([start[None], later]), 0, len(self.batch_shape))


def _hull(first: Any, later: Any) -> Any:
    """A fixed constraint that holds both. An end that depends on anything unknown is left open."""
    intervals = interval_of(first), interval_of(later)
    if intervals[0] is None or intervals[1] is None:
        return later

    def end(at: Any, open_end: float) -> Any:
        return open_end if at is None or isinstance(at, jax.core.Tracer) else np.asarray(at)

    low = min(np.min(end(low, -np.inf)).item() for low, _ in filter(None, intervals))
    high = max(np.max(end(high, np.inf)).item() for _, high in filter(None, intervals))
    if later.is_discrete:
        return constraints.integer_interval(low, high)
    return constraints.real if (low, high) == (-np.inf, np.inf) else constraints.interval(low, high)
