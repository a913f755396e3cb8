"""One element of a random vector, and the rest given some elements, for the families that have both in closed form."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from jax.scipy.linalg import solve_triangular

from bayesdsl.numerics.arrays import Array, HostArray


class Remainder(NamedTuple):
    """The other elements are `shift + stretch * x`, where x follows `law`. Without a law they are `shift`."""

    law: Any
    shift: Array = 0.0
    stretch: Array = 1.0


def can_condition(law: Any) -> bool:
    return type(law) in _RULES and law.event_dim == 1


def marginal(law: Any, place: int) -> Any:
    """The distribution of one element of a single vector."""
    return _RULES[type(law)][0](law, place)


def conditional(law: Any, is_given: HostArray, values: Array) -> Remainder:
    """The distribution of the other elements of a single vector, when those that `is_given` marks have these values."""
    return _RULES[type(law)][1](law, is_given, values)


def _elliptical(law: Any) -> tuple[Array, Array]:
    """The centre and the scale matrix."""
    (size,) = law.event_shape
    return jnp.broadcast_to(jnp.ravel(law.loc), size), jnp.reshape(law.covariance_matrix, (size, size))


def _elliptical_marginal(law: Any, place: int) -> Any:
    centre, matrix = _elliptical(law)
    parameters = centre[place], jnp.sqrt(matrix[place, place])
    is_student = type(law) is nd.MultivariateStudentT
    return nd.StudentT(jnp.reshape(law.df, ()), *parameters) if is_student else nd.Normal(*parameters)


def _elliptical_conditional(law: Any, is_given: HostArray, values: Array) -> Remainder:
    """With the given elements first, the lower corner of the Cholesky factor is that of the conditional."""
    (centre, matrix), count = _elliptical(law), len(values)
    order = np.argsort(~is_given, kind="stable")
    centre, root = centre[order], jnp.linalg.cholesky(matrix[order][:, order])
    white = solve_triangular(root[:count, :count], values - centre[:count], lower=True)
    loc, corner = centre[count:] + root[count:, :count] @ white, root[count:, count:]
    if type(law) is not nd.MultivariateStudentT:
        return Remainder(nd.MultivariateNormal(loc, scale_tril=corner))
    df = jnp.reshape(law.df, ())
    return Remainder(nd.MultivariateStudentT(df + count, loc, corner * jnp.sqrt((df + white @ white) / (df + count))))


def _dirichlet_marginal(law: Any, place: int) -> Any:
    counts = jnp.ravel(law.concentration)
    return nd.Beta(counts[place], counts.sum() - counts[place])


def _dirichlet_conditional(law: Any, is_given: HostArray, values: Array) -> Remainder:
    counts, left = jnp.ravel(law.concentration)[np.flatnonzero(~is_given)], 1 - values.sum()
    return Remainder(nd.Dirichlet(counts), stretch=left) if len(counts) > 1 else Remainder(None, left)


def _zero_sum_marginal(law: Any, _: int) -> Any:
    return nd.Normal(0, jnp.reshape(law.scale, ()) * np.sqrt(1 - 1 / law.event_shape[0]))


def _zero_sum_conditional(law: Any, is_given: HostArray, values: Array) -> Remainder:
    size = int((~is_given).sum())
    return Remainder(nd.ZeroSumNormal(jnp.reshape(law.scale, ()), (size,)) if size > 1 else None, -values.sum() / size)


_RULES: dict[type, tuple[Callable[..., Any], Callable[..., Remainder]]] = {
    **dict.fromkeys(
        (nd.MultivariateNormal, nd.LowRankMultivariateNormal, nd.MultivariateStudentT),
        (_elliptical_marginal, _elliptical_conditional),
    ),
    nd.Dirichlet: (_dirichlet_marginal, _dirichlet_conditional),
    nd.ZeroSumNormal: (_zero_sum_marginal, _zero_sum_conditional),
}
