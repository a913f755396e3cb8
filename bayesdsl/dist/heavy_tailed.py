"""The half Student t and the generalised extreme value distribution."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from jax.scipy.special import gammaln
from numpyro.distributions import constraints

from bayesdsl.dist import variates
from bayesdsl.dist.densities import DENSITIES, log_rising, real
from bayesdsl.dist.family import Family
from bayesdsl.dist.supports import Between, is_known
from bayesdsl.dist.tails import Tails, beta_log_odds, by_hazard, by_odds
from bayesdsl.numerics.arrays import Array, Shape
from bayesdsl.numerics.elementary import barrier, polynomial

_SLIGHT = 0.01
_LOG1P = tuple((-1) ** k / (k + 1) for k in range(8))  # of log1p(u) / u
_EXPM1 = tuple(1 / math.factorial(k + 1) for k in range(8))  # of expm1(u) / u
_ZETA = (1.6449340668482264, 1.2020569031595942, 1.0823232337111381, 1.03692775514337, 1.0173430619844492)
_LOG_GAMMA = tuple(zeta / k for k, zeta in enumerate(_ZETA, 2))  # of (log Γ(1 - u) - γ u) / u²


class HalfStudentT(Family):
    """The absolute value of a Student t variable that is centred at 0. It is brms's default prior for a scale.

    Args:
        df: The degrees of freedom. With 1 it is the half-Cauchy distribution.
        scale: The scale of the Student t variable.

    Example:
        >>> round(float(dist.HalfStudentT(4, 2.5).mean), 3)
        2.5
    """

    arg_constraints: ClassVar[dict[str, Any]] = dict.fromkeys(("df", "scale"), constraints.positive)
    support = constraints.positive

    def __init__(self, df: Array, scale: Array = 1.0, *, validate_args: bool | None = None) -> None:
        super().__init__(df, scale, validate_args=validate_args)

    @property
    def _whole(self) -> Any:
        return nd.StudentT(real(self.df), 0.0, real(self.scale), validate_args=False)

    def _log_density(self, x: Array) -> Array:
        return DENSITIES[nd.StudentT](self._whole, x) + math.log(2)

    def _tails(self, x: Array) -> Tails:
        df = real(self.df)
        return by_odds(beta_log_odds(0.5, df / 2, 2 * (jnp.log(x) - jnp.log(real(self.scale))) - jnp.log(df)))

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        return jnp.abs(variates.sample(key, self._whole.expand(self.shape(sample_shape))))

    @property
    def mean(self) -> Array:
        df = jnp.where(self.df > 1, real(self.df), 2)
        mean = self.scale * jnp.sqrt(df / math.pi) * jnp.exp(-log_rising((df - 1) / 2, 0.5))
        return jnp.broadcast_to(jnp.where(self.df > 1, mean, jnp.inf), self.batch_shape)

    @property
    def variance(self) -> Array:
        df = jnp.where(self.df > 2, real(self.df), 3)
        return jnp.where(self.df > 2, self.scale**2 * df / (df - 2) - self.mean**2, jnp.inf)


def _over_argument(function: Any, series: tuple[float, ...], u: Array) -> Array:
    """function(u) / u, which is smooth through 0."""
    is_slight = jnp.abs(u) < _SLIGHT
    large = jnp.where(is_slight, _SLIGHT, u)
    return jnp.where(is_slight, polynomial(jnp.where(is_slight, u, 0), series), function(large) / large)


def _curvature(u: Array) -> Array:
    """(log Γ(1 - u) - γ u) / u², for u below 1."""
    is_slight = jnp.abs(u) < _SLIGHT
    large = jnp.where(is_slight, _SLIGHT, u)
    return jnp.where(is_slight, polynomial(u, _LOG_GAMMA), (gammaln(1 - large) - np.euler_gamma * large) / large**2)


class GeneralizedExtremeValue(Family):
    """The generalised extreme value (GEV) distribution of a maximum, with cdf exp(-(1 + ξ z) ** (-1 / ξ)).

    Here z is (x - loc) / scale. The support ends at loc - scale / ξ, on the left if ξ > 0 and on the right if ξ < 0.

    Args:
        loc: The location.
        scale: The scale.
        concentration: The shape ξ, which is minus SciPy's `c`. With 0 it is the Gumbel distribution.

    Example:
        >>> round(float(dist.GeneralizedExtremeValue(0, 1, 0.1).icdf(0.99)), 2)  # the 100-year return level
        5.84
    """

    arg_constraints: ClassVar[dict[str, Any]] = {
        "loc": constraints.real,
        "scale": constraints.positive,
        "concentration": constraints.real,
    }
    has_open_ends = True

    def __init__(
        self, loc: Array = 0.0, scale: Array = 1.0, concentration: Array = 0.0, *, validate_args: bool | None = None
    ) -> None:
        super().__init__(loc, scale, concentration, validate_args=validate_args)

    @property
    def support(self) -> Any:
        """An unknown shape throws the end out to infinity as it passes 0, which no change of variable can follow."""
        if not is_known(xi := self.concentration):
            return constraints.real
        sides = zip(self._ends, (1, -1), strict=True)
        low, high = (end if np.any(sign * np.asarray(xi) > 0) else None for end, sign in sides)
        return Between(low, high, False)

    @property
    def _ends(self) -> tuple[Array, Array]:
        xp: Any = np if all(map(is_known, (self.loc, self.scale, self.concentration))) else jnp
        xi = xp.asarray(self.concentration)
        end = self.loc - self.scale / xp.where(xi == 0, 1, xi)
        return xp.where(xi > 0, end, -np.inf), xp.where(xi < 0, end, np.inf)

    def _log_hazard(self, x: Array) -> tuple[Array, Array]:
        """log(-log(cdf)), and whether x is off the end."""
        z = (x - self.loc) / self.scale
        u = self.concentration * z
        return -z * _over_argument(jnp.log1p, _LOG1P, jnp.where(u > -1, u, 0)), u > -1

    def _log_density(self, x: Array) -> Array:
        log_hazard, inside = self._log_hazard(x)
        return (self.concentration + 1) * log_hazard - jnp.exp(log_hazard) - jnp.log(real(self.scale)) + barrier(inside)

    def _tails(self, x: Array) -> Tails:
        log_hazard, inside = self._log_hazard(x)
        return by_hazard(jnp.where(inside, log_hazard, jnp.where(self.concentration > 0, jnp.inf, -jnp.inf)))[::-1]

    def _from_gumbel(self, g: Array) -> Array:
        return self.loc + self.scale * g * _over_argument(jnp.expm1, _EXPM1, self.concentration * g)

    def icdf(self, q: Array) -> Array:
        q, (low, high) = real(q), self._ends
        inside = self._from_gumbel(-jnp.log(-jnp.log(jnp.where((q == 0) | (q == 1), 0.5, q))))
        return jnp.where(q == 0, low, jnp.where(q == 1, high, inside))

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        return self._from_gumbel(jax.random.gumbel(key, self.shape(sample_shape)))

    @property
    def mean(self) -> Array:
        xi = jnp.where(self.concentration < 1, real(self.concentration), 0)
        return jnp.where(self.concentration < 1, self._from_gumbel(np.euler_gamma + xi * _curvature(xi)), jnp.inf)

    @property
    def variance(self) -> Array:
        xi = jnp.where(self.concentration < 0.5, real(self.concentration), 0)
        spread = 4 * _curvature(2 * xi) - 2 * _curvature(xi)
        unit = jnp.exp(2 * gammaln(1 - xi)) * spread * _over_argument(jnp.expm1, _EXPM1, xi**2 * spread)
        return jnp.broadcast_to(jnp.where(self.concentration < 0.5, self.scale**2 * unit, jnp.inf), self.batch_shape)
