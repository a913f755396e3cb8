"""Skewed relatives of the Normal. Their tails rest on Mills' ratio M(x) = Φ(-x) / φ(x), which never underflows."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erf
from numpyro.distributions import constraints

from bayesdsl.dist.densities import log_complement, log_half_erfc, real
from bayesdsl.dist.family import Family
from bayesdsl.dist.tails import Tails, by_side
from bayesdsl.numerics.arrays import Array, Shape
from bayesdsl.numerics.elementary import polynomial

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
_SERIES_FROM = 12.0
_MILLS = tuple((-1) ** k * math.prod(range(1, 2 * k, 2)) for k in range(1, 14))  # of x M(x) - 1, in 1 / x²
_STEP = 0.08
_NODES = _STEP * np.arange(-45, 41)  # of the exp-sinh rule


def _log_phi(z: Array) -> Array:
    return -0.5 * z * z - _LOG_ROOT_TWO_PI


def _log_below(z: Array) -> Array:
    return log_half_erfc(z * math.sqrt(0.5), -1)


def _far_mills(x: Array) -> Array:
    """x M(x) - 1, for a large x."""
    step = jnp.square(1 / x)
    return step * polynomial(step, [float(each) for each in _MILLS])


def _log_mills(x: Array) -> Array:
    is_far = x > _SERIES_FROM
    near, far = jnp.where(is_far, 0, x), jnp.where(is_far, x, _SERIES_FROM)
    return jnp.where(is_far, jnp.log1p(_far_mills(far)) - jnp.log(far), _log_below(-near) - _log_phi(near))


def _log_shifted(x: Array, gap: Array, end: Array) -> Array:
    """log(φ(x) M(end)), where `end` is x + `gap`."""
    is_right = end > 0
    of_right = _log_phi(jnp.where(is_right, x, 0)) + _log_mills(jnp.where(is_right, end, 0))
    return jnp.where(is_right, of_right, gap * (x + gap / 2) + _log_below(-jnp.where(is_right, 0, end)))


def _less_and_more(x: Array, gap: Array, end: Array) -> Tails:
    """The logs of Φ(-x) - φ(x) M(end) and of Φ(x) + φ(x) M(end), which add up to 1."""
    shifted, beyond = _log_shifted(x, gap, end), _log_below(-x)
    of_start, of_end = _log_mills(jnp.where(x > 0, x, -x)), _log_mills(jnp.where(end > 0, end, 0))
    log_ratio = jnp.where(x > 0, of_end - of_start, shifted - beyond)
    # Across a narrow gap the two ratios cancel, and the slope of log M between them has the digits.
    is_narrow = gap < float(np.finfo(x.dtype).eps) ** 0.25 * jnp.maximum(x, 1)
    middle = x + gap / 2
    near, far = jnp.where(middle > _SERIES_FROM, 0, middle), jnp.where(middle > _SERIES_FROM, middle, _SERIES_FROM)
    excess = _far_mills(far)
    slope = jnp.where(middle > _SERIES_FROM, far * excess / (1 + excess), near - jnp.exp(-_log_mills(near)))
    less = beyond + log_complement(jnp.where(is_narrow, gap * slope, log_ratio))
    is_apart, before = (x < 0) & (end > 0), _log_below(x)
    more = jnp.where(is_apart, before + jnp.log1p(jnp.exp(of_end - of_start)), jnp.logaddexp(before, shifted))
    return by_side(less < more, jnp.where(less < more, less, more))


def _log_wedge(h: Array, a: Array) -> Array:
    """The log of the integral from `a` to infinity of exp(-h² (x² - a²) / 2) / (1 + x²), for h and a of 0 or more.

    It is what Owen's T(h, a) lacks of T(h, ∞), scaled so that it does not underflow.
    """
    h, a = h[..., None], a[..., None]
    width = 1 / (h * (h * a + 1) + 1 / (1 + a))
    steps = np.exp(math.pi / 2 * np.sinh(_NODES))
    u = width * steps
    terms = jnp.exp(-(h * u) * (h * (a + u / 2))) / (jnp.square(1 / (1 + a)) + jnp.square((a + u) / (1 + a)))
    total = terms @ (_STEP * math.pi / 2 * np.cosh(_NODES) * steps)
    return jnp.log(total) + (jnp.log(width) - 2 * jnp.log1p(a))[..., 0]


@jax.custom_jvp
def _log_short_tail(h: Array, a: Array) -> Array:
    """log P(Z <= -h), for a standard skew-normal Z with the skewness `a`."""
    return _log_wedge(h, a) - (h * h + jnp.square(h * a)) / 2 - math.log(math.pi)


@_log_short_tail.defjvp
def _log_short_tail_jvp(primals: Tails, tangents: Tails) -> Tails:
    (h, a), wedge = primals, _log_wedge(*primals)
    by_h, by_a = jnp.exp(_log_mills(a * h) - wedge), jnp.exp(-2 * jnp.log(jnp.hypot(1, a)) - wedge)
    return wedge - (h * h + jnp.square(h * a)) / 2 - math.log(math.pi), -by_h * tangents[0] - by_a * tangents[1]


class SkewNormal(Family):
    """Azzalini's skew-normal distribution, with density 2 φ(z) Φ(skewness z) / scale at z = (x - loc) / scale.

    Args:
        loc: The location, which is the mean only if the skewness is 0.
        scale: The scale, which is the standard deviation only if the skewness is 0.
        skewness: Any real number: SciPy's `a` and Stan's `alpha`. A positive one gives a long right tail.

    Example:
        >>> round(float(dist.SkewNormal(0, 1, 1).mean), 3)
        0.564
    """

    arg_constraints: ClassVar[dict[str, Any]] = {
        "loc": constraints.real,
        "scale": constraints.positive,
        "skewness": constraints.real,
    }
    support = constraints.real

    def __init__(
        self, loc: Array = 0.0, scale: Array = 1.0, skewness: Array = 0.0, *, validate_args: bool | None = None
    ) -> None:
        super().__init__(loc, scale, skewness, validate_args=validate_args)

    def _log_density(self, x: Array) -> Array:
        z = (x - self.loc) / self.scale
        return _log_phi(z) + _log_below(self.skewness * z) + math.log(2) - jnp.log(real(self.scale))

    def _tails(self, x: Array) -> Tails:
        z, a = jnp.broadcast_arrays((x - self.loc) / self.scale, real(self.skewness))
        is_mirrored = a < 0
        z, a = jnp.where(is_mirrored, -z, z), jnp.where(is_mirrored, -a, a)
        h = jnp.where(z > 0, z, -z)
        short, both = _log_short_tail(h, a), math.log(2) + _log_below(-h)
        below = jnp.where(z > 0, jnp.log(erf(jnp.where(z > 0, h, 1) * math.sqrt(0.5)) + jnp.exp(short)), short)
        above = both + jnp.log1p(-jnp.exp(jnp.minimum(short - both, -0.5)))
        is_left = (z <= 0) | (below < above)
        return by_side(is_left != is_mirrored, jnp.where(is_left, below, above))

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        half, whole = jax.random.normal(key, (2, *self.shape(sample_shape)))
        return self.loc + self.scale * (self.skewness * jnp.abs(half) + whole) / jnp.hypot(1.0, self.skewness)

    @property
    def _shift(self) -> Array:
        return math.sqrt(2 / math.pi) * self.skewness / jnp.hypot(1.0, self.skewness)

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(self.loc + self.scale * self._shift, self.batch_shape)

    @property
    def variance(self) -> Array:
        return jnp.broadcast_to(self.scale**2 * (1 - self._shift**2), self.batch_shape)


class ExGaussian(Family):
    """The sum of a Normal(loc, scale) and an Exponential(rate) variable, as is usual for reaction times.

    Args:
        loc: The mean of the Normal part. The mean of the whole is `loc + 1 / rate`.
        scale: The standard deviation of the Normal part.
        rate: The rate of the Exponential part, as in Stan. It is 1 / `beta` of brms, and 1 / `nu` of PyMC.

    Example:
        >>> float(dist.ExGaussian(1.0, 0.1, 4.0).mean)
        1.25
    """

    arg_constraints: ClassVar[dict[str, Any]] = {
        "loc": constraints.real,
        "scale": constraints.positive,
        "rate": constraints.positive,
    }
    support = constraints.real

    def __init__(
        self, loc: Array = 0.0, scale: Array = 1.0, rate: Array = 1.0, *, validate_args: bool | None = None
    ) -> None:
        super().__init__(loc, scale, rate, validate_args=validate_args)

    def _places(self, x: Array) -> tuple[Array, Array, Array]:
        start, gap = (self.loc - x) / self.scale, real(self.rate) * self.scale
        return start, gap, start + gap

    def _log_density(self, x: Array) -> Array:
        return jnp.log(real(self.rate)) + _log_shifted(*self._places(x))

    def _tails(self, x: Array) -> Tails:
        return _less_and_more(*self._places(x))

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        keys, shape = jax.random.split(key), self.shape(sample_shape)
        wait = jax.random.exponential(keys[1], shape) / self.rate
        return self.loc + self.scale * jax.random.normal(keys[0], shape) + wait

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(self.loc + 1 / real(self.rate), self.batch_shape)

    @property
    def variance(self) -> Array:
        return jnp.broadcast_to(self.scale**2 + real(self.rate) ** -2, self.batch_shape)


class InverseGaussian(Family):
    """The inverse Gaussian (Wald) distribution of a positive number, with variance loc³ / concentration.

    Args:
        loc: The mean, often written μ.
        concentration: The shape, often written λ.

    Example:
        >>> float(dist.InverseGaussian(2.0, 4.0).variance)
        2.0
    """

    arg_constraints: ClassVar[dict[str, Any]] = dict.fromkeys(("loc", "concentration"), constraints.positive)
    support = constraints.positive
    has_open_ends = True

    def __init__(self, loc: Array = 1.0, concentration: Array = 1.0, *, validate_args: bool | None = None) -> None:
        super().__init__(loc, concentration, validate_args=validate_args)

    def _log_density(self, x: Array) -> Array:
        shape = real(self.concentration)
        return (jnp.log(shape) - 3 * jnp.log(x) - shape * (jnp.square(x / self.loc - 1) / x)) / 2 - _LOG_ROOT_TWO_PI

    def _tails(self, x: Array) -> Tails:
        root, ratio = jnp.sqrt(real(self.concentration)) / jnp.sqrt(x), x / self.loc
        return _less_and_more(root * (ratio - 1), 2 * root, root * (ratio + 1))[::-1]

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        """By the method of Michael, Schucany and Haas (1976), with the root that does not cancel."""
        keys, shape = jax.random.split(key), self.shape(sample_shape)
        w = self.loc / self.concentration * jnp.square(jax.random.normal(keys[0], shape)) / 2
        ratio = 1 + w + jnp.sqrt(w) * jnp.sqrt(w + 2)
        return self.loc * jnp.where(jax.random.uniform(keys[1], shape) * (1 + ratio) < ratio, 1 / ratio, ratio)

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(real(self.loc), self.batch_shape)

    @property
    def variance(self) -> Array:
        return jnp.broadcast_to(real(self.loc) ** 3 / self.concentration, self.batch_shape)
