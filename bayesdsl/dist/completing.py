"""The rest of a vector given some of its elements, for the families whose elements are tied together.

In each vector of a batch, either the same elements are given or none is.
"""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from jax.scipy.linalg import solve_triangular

from bayesdsl.dist.markov import Markov
from bayesdsl.dist.means import mean_of
from bayesdsl.dist.scoring import unwrap
from bayesdsl.dist.variates import draw, gamma
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.random import RandomStream

JOINT = (nd.MultivariateNormal, nd.LowRankMultivariateNormal, nd.MultivariateStudentT)
"""Any of their elements may be given. Those of a `Markov` chain or a `GaussianRandomWalk` must be the first."""


def completed(d: nd.Distribution, value: Array, is_given: HostArray, random: RandomStream | None) -> Array:
    """The value with a draw in place of each element that is not given; or with no `random`, its conditional mean.

    For a `Markov` chain, that is the mean only if each step's mean is linear in the state before.
    """
    base = unwrap(d).base
    if type(d) is Markov:
        if random is None:
            return d.followed(lambda step, _: mean_of(step), value, is_given)
        return d.continued(random.key(), value, is_given)
    if type(base) is nd.GaussianRandomWalk:
        fresh = 0.0 if random is None else jnp.asarray(base.scale)[..., None] * random.normal(d.shape())
        rest = jnp.cumsum(jnp.where(is_given, jnp.diff(value, prepend=0.0), fresh), -1)
    elif type(base) in JOINT and is_given.any():
        rest = _elliptical(base, value, is_given, random)
    else:
        rest = mean_of(d) if random is None else draw(random, d)
    return jnp.where(is_given, value, rest)


def _elliptical(d: nd.Distribution, value: Array, is_given: HostArray, random: RandomStream | None) -> Array:
    """With the given elements first, they fix the first of the white variates that the Cholesky factor mixes."""
    order = np.argsort(~is_given.reshape(-1, is_given.shape[-1]).any(0), kind="stable")
    root, count = d.scale_tril, int(is_given.sum(-1).max())
    if (np.diff(order) < 0).any():
        root = jnp.linalg.cholesky(root[..., order, :] @ root[..., order, :].mT)
    is_given, residuals = is_given[..., order], (value - d.loc)[..., order[:count]]
    solve = jnp.vectorize(
        lambda matrix, vector: solve_triangular(matrix, vector, lower=True), signature="(n,n),(n)->(n)"
    )
    white = jnp.where(is_given[..., :count], solve(root[..., :count, :count], residuals), 0)
    white = jnp.pad(white, [(0, 0)] * (white.ndim - 1) + [(0, len(order) - count)])
    fresh = 0.0 if random is None else random.normal(value.shape)
    if type(d) is nd.MultivariateStudentT:  # the given elements tell of the scale that all share
        df, squares = jnp.asarray(d.df)[..., None], (white**2).sum(-1, keepdims=True)
        left = jnp.broadcast_to(df + is_given.sum(-1, keepdims=True), squares.shape)
        if random is None:
            fresh = jnp.where(left > 1, 0.0, jnp.nan)
        else:
            fresh = fresh / jnp.sqrt(gamma(random, left / 2, (df + squares) / 2))
    mixed = jnp.einsum("...ij,...j->...i", root, jnp.where(is_given, white, fresh))
    return d.loc + mixed[..., np.argsort(order)]
