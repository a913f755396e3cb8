"""NumPyro's truncated, censored and copula families, scored by tails that do not round to 0 or 1."""

from typing import Any

import jax.numpy as jnp
import numpyro.distributions as nd

from bayesdsl.dist.densities import DENSITIES, TRUNCATED, side_by_side
from bayesdsl.dist.masses import given_bounds, log_mass, log_sf, log_tails
from bayesdsl.dist.quantiles import standard_normal
from bayesdsl.dist.scoring import COMPOUNDS, log_part, log_sum, log_terms
from bayesdsl.dist.supports import ends_of, point_within, support_of
from bayesdsl.numerics.arrays import Array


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
