"""Maps between an interval and the whole line: a logit, a log or an inverse hyperbolic sine.

`IntervalMap` keeps its digits near both ends and draws in heavy tails, as quadrature and searches need. `on_interval`
and `on_open_interval` are a sampler's forms: they leave the whole line alone, and the compiler can simplify them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesdsl.numerics.arrays import BELOW_ONE, HUGE, TINY, Array, namespace
from bayesdsl.numerics.elementary import log_sigmoid, log_sigmoid_of_negative

_Form = Callable[[], Array]


@dataclass(frozen=True)
class IntervalMap:
    """A rising map from x between `low` and `high` to an unconstrained u, for NumPy and JAX arrays alike.

    An open end is infinite, and ends may differ by element. With no end, u is asinh((x - `centre`) / `unit`).
    """

    low: Array = -np.inf
    high: Array = np.inf
    centre: Array = 0.0
    unit: Array = 1.0

    @property
    def finite_ends(self) -> list[float]:
        """Of an interval whose ends are plain numbers."""
        return [end for end in (self.low, self.high) if np.isfinite(end)]

    def unconstrain(self, x: Array) -> Array:
        """NaN outside the interval."""
        xp = self._namespace(x)
        return self._by_ends(
            xp,
            both=lambda: xp.log(x - self.low) - xp.log(self.high - x),
            lower=lambda: xp.log(x - self.low),
            upper=lambda: -xp.log(self.high - x),
            neither=lambda: xp.arcsinh((x - self.centre) / self.unit),
        )

    def constrain(self, u: Array) -> Array:
        xp = self._namespace(u)
        small = xp.exp(-xp.abs(u))  # one exponential serves every form

        def from_nearer_end() -> Array:
            inset = (self.high - self.low) * small / (1 + small)
            return xp.where(u < 0, self.low + inset, self.high - inset)

        return self._by_ends(
            xp,
            both=from_nearer_end,
            lower=lambda: self.low + xp.where(u < 0, small, 1 / small),
            upper=lambda: self.high - xp.where(u < 0, 1 / small, small),
            neither=lambda: self.centre + self.unit / 2 * xp.where(u < 0, small - 1 / small, 1 / small - small),
        )[()]

    def log_jacobian(self, u: Array) -> Array:
        """log(dx / du), which is finite even where x overflows."""
        xp = self._namespace(u)
        small = xp.exp(-xp.abs(u))
        factor = self._by_ends(
            xp,
            both=lambda: (self.high - self.low) / (1 + small) ** 2,
            lower=lambda: 1,
            upper=lambda: 1,
            neither=lambda: self.unit / 2 * (1 + small**2),
        )
        return xp.log(factor) + self._by_ends(xp, lambda: -xp.abs(u), lambda: u, lambda: -u, lambda: xp.abs(u))

    def _namespace(self, value: Array) -> Any:
        return namespace(value, self.low, self.high, self.centre, self.unit)

    def _by_ends(self, xp: Any, both: _Form, lower: _Form, upper: _Form, neither: _Form) -> Array:
        """The form for the ends that are finite. Where that is the same for all elements, no other is computed."""

        def choose(end: Array, if_finite: _Form, if_open: _Form) -> Array:
            if namespace(end) is np and (np.isfinite(end).all() or np.isinf(end).all()):
                return if_finite() if np.isfinite(end).all() else if_open()
            return xp.where(xp.isfinite(end), if_finite(), if_open())

        return choose(self.low, lambda: choose(self.high, both, lower), lambda: choose(self.high, upper, neither))


def on_interval(u: Array, x: Array, low: Array | None, high: Array | None) -> tuple[Array, ...]:
    """The value at `u`, the same kept off the ends, the log Jacobian at `u`, and the unconstrained form of `x`."""
    if low is not None and high is not None:
        value = low + (high - low) * jax.lax.logistic(u)
        log_jacobian = jnp.log(high - low) + log_sigmoid(u) + log_sigmoid_of_negative(u)
        inverse = jnp.log(x - low) - jnp.log(high - x)
    elif low is not None:
        value, log_jacobian, inverse = low + jnp.exp(u), u, jnp.log(x - low)
    else:
        assert high is not None
        value, log_jacobian, inverse = high - jnp.exp(u), u, jnp.log(high - x)
    least = -HUGE if low is None else low + jnp.maximum(jnp.abs(low) * (1 - BELOW_ONE) * 2, TINY)
    most = HUGE if high is None else high - jnp.maximum(jnp.abs(high) * (1 - BELOW_ONE) * 2, TINY)
    return value, jnp.clip(value, least, most), log_jacobian, jnp.clip(inverse, -1000, 1000)


def on_open_interval(u: Array, x: Array, low: Array | None, high: Array | None) -> tuple[Array, ...]:
    """As `on_interval`, but it keeps order, and each element's ends may be infinite."""
    low, high = -jnp.inf if low is None else low, jnp.inf if high is None else high
    has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
    low = jnp.where(has_low, low, jnp.where(has_high, high, 0) - 1)
    high = jnp.where(has_high, high, low + 1)
    both = on_interval(u, x, low, high)
    above = on_interval(jnp.where(has_low & ~has_high, u, 0), x, low, None)
    *below, inverse = on_interval(jnp.where(has_high & ~has_low, -u, 0), x, None, high)
    cases = zip(both, above, (*below, -inverse), (u, u, 0.0, x), strict=True)
    return tuple(jnp.where(has_low, jnp.where(has_high, a, b), jnp.where(has_high, c, d)) for a, b, c, d in cases)
