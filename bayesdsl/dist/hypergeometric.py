"""The number of successes in a sample that is drawn without replacement."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import gammaln
from numpyro.distributions import constraints

from bayesdsl.dist.densities import log_rising, real
from bayesdsl.dist.family import Family
from bayesdsl.dist.supports import Between, is_known
from bayesdsl.dist.tails import Tails, by_side
from bayesdsl.numerics.arrays import Array, Shape


class Hypergeometric(Family):
    """The number of successes among `draws` items, taken without replacement from a population of `total`.

    Any of the three may be a discrete unknown, as the size of the population is in capture-recapture.

    Args:
        total: The size of the population.
        successes: How many items of the population are successes.
        draws: The size of the sample.

    Example:
        >>> round(float(np.exp(dist.Hypergeometric(5, 2, 2).log_prob(2))), 3)
        0.1
    """

    arg_constraints: ClassVar[dict[str, Any]] = dict.fromkeys(
        ("total", "successes", "draws"), constraints.nonnegative_integer
    )
    at_most: ClassVar[dict[str, str]] = {"successes": "total", "draws": "total"}

    def __init__(self, total: Array, successes: Array, draws: Array, *, validate_args: bool | None = None) -> None:
        super().__init__(total, successes, draws, validate_args=validate_args)

    @property
    def support(self) -> Any:
        xp: Any = np if all(map(is_known, (self.total, self.successes, self.draws))) else jnp
        low = xp.maximum(self.successes + self.draws - self.total, 0)
        return Between(low, xp.minimum(self.successes, self.draws), True)

    @property
    def _sizes(self) -> tuple[Array, Array, Array]:
        """The distribution is symmetric in the last two, and fewer digits cancel with the smaller last."""
        first, second = real(self.successes), real(self.draws)
        return real(self.total), jnp.maximum(first, second), jnp.minimum(first, second)

    def _log_density(self, x: Array) -> Array:
        total, marked, taken = self._sizes
        rest = taken - x
        orders = gammaln(taken + 1) - gammaln(x + 1) - gammaln(rest + 1)
        ways = log_rising(marked - x + 1, x) + log_rising(total - marked - rest + 1, rest)
        return orders + ways - log_rising(total - taken + 1, taken)

    def _ratio(self, x: Array, step: Array) -> Array:
        """P(x + step) / P(x), for a step of 1 or -1. It is 0 at the end of the support."""
        total, marked, taken = map(lax.stop_gradient, self._sizes)
        lower = jnp.minimum(x, x + step)
        up, down = (marked - lower) * (taken - lower), (lower + 1) * (total - marked - taken + lower + 1)
        return jnp.where((up > 0) & (down > 0), jnp.where(step > 0, up / down, down / up), 0)

    @property
    def _mode(self) -> Array:
        total, marked, taken = self._sizes
        return jnp.floor((marked + 1) * (taken + 1) / (total + 2))

    def _tails(self, x: Array) -> Tails:
        """The tail on the far side of the mode is summed outwards, until its terms no longer count."""
        is_left = x < self._mode
        first, step = lax.stop_gradient(jnp.where(is_left, x, x + 1)), jnp.where(is_left, -1.0, 1.0)

        def further(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            at, term, total = state
            term = term * self._ratio(at, step)
            return at + step, term, total + term

        ones, eps = jnp.ones(first.shape), np.finfo(first.dtype).eps
        total = lax.while_loop(lambda state: (state[1] > eps * state[2]).any(), further, (first, ones, ones))[2]
        return by_side(is_left, self._log_density(first) + jnp.log(total))

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        """By inversion, with the values taken in turn on either side of the mode."""
        shape = self.shape(sample_shape)
        mode, sides = jnp.broadcast_to(self._mode, shape), np.reshape([-1.0, 1.0], (2, *(1,) * len(shape)))
        peak = jnp.broadcast_to(jnp.exp(self._log_density(self._mode)), shape)

        def further(state: tuple[Array, ...]) -> tuple[Array, ...]:
            reach, masses, left, found = state
            masses = masses * self._ratio(mode + sides * reach, sides)
            for side, mass in zip((-1, 1), masses, strict=True):
                found, left = jnp.where((left >= 0) & (left < mass), mode + side * (reach + 1), found), left - mass
            return reach + 1, masses, left, found

        def is_waiting(state: tuple[Array, ...]) -> Array:
            return ((state[2] >= 0) & (state[1].sum(0) > 1e-20)).any()

        start = jnp.zeros(()), jnp.stack([peak, peak]), jax.random.uniform(key, shape) - peak, mode
        return lax.while_loop(is_waiting, further, start)[3].astype(int)

    @property
    def mean(self) -> Array:
        total, marked, taken = self._sizes
        return jnp.broadcast_to(taken * marked / jnp.maximum(total, 1), self.batch_shape)

    @property
    def variance(self) -> Array:
        total, marked, taken = self._sizes
        return self.mean * (total - marked) / jnp.maximum(total, 1) * (total - taken) / jnp.maximum(total - 1, 1)
