"""Jeffreys' prior, and the reference prior of Berger and Bernardo (1992), which is Jeffreys' for a single group."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy

from bayesdsl.errors import ModelError
from bayesdsl.language.model import Model
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.quadrature import sinh_trapezoid
from bayesdsl.priors.inputs import at_once
from bayesdsl.priors.metric import Metric, read_space
from bayesdsl.priors.objective_densities import CurveSamples, interpolated, joint_prior, product_prior
from bayesdsl.priors.whole_model import with_jeffreys_prior

_NODES, _REACH, _SHORTER = 512, 20.0, 14.0


def jeffreys(family: Model | Callable[[Any], Any], support: Any = None, *, size: int | None = None) -> Any:
    """Jeffreys' prior, which is proportional to the root of the determinant of the Fisher information.

    Args:
        family: A function from theta to the distribution of the data, or a model with its data bound. The support of
            the data must not depend on the parameters.
        support: For a function, the set that theta lies in: a range, a list with one range for each element, a simplex
            or an ordered vector. In a model, each parameter keeps the support of the prior that it was declared with.
        size: The length of theta, where neither the support nor the family tells it.

    Returns:
        For a function, a distribution of theta, which is of a standard family where possible, and is either normalised
        or marked improper. For a model, the same model with one joint Jeffreys prior in the place of its priors.

    Example:
        >>> prior = bd.priors.jeffreys(dist.Bernoulli, dist.constraints.unit_interval)
        >>> print(type(prior).__name__, prior.concentration1, prior.concentration0)
        Beta 0.5 0.5
    """
    if not isinstance(family, Model):
        return _prior(family, support, size, [])
    if support is not None or size is not None:
        raise ModelError("A model's own priors give the support and size of each parameter, so pass the model alone.")
    return with_jeffreys_prior(family)


def reference(
    family: Callable[[Any], Any],
    support: Any,
    groups: Sequence[int | Sequence[int]] | None = None,
    *,
    size: int | None = None,
) -> Any:
    """Bernardo's reference prior, for groups of parameters in order of interest.

    Args:
        family: A function from theta to the distribution of the data. The support must not move with theta.
        support: The set that theta lies in: a range, a list with one for each element, a simplex or an ordered vector.
        groups: Positions in theta, those of most interest first. Any that are left out form a last group. By default
            each element is a group, in theta's order.
        size: The length of theta, where neither the support nor the family tells it.

    Returns:
        A distribution of theta: a standard family if it is one. It is normalised, or else marked improper.

    Example:
        >>> both = [dist.constraints.real, dist.constraints.positive]
        >>> prior = bd.priors.reference(lambda t: dist.Normal(t[0], t[1]), both)  # 1 / sigma
        >>> round(float(np.exp(prior.log_prob(np.array([0.0, 4.0])))), 3)
        0.25
    """
    try:
        positions = None if groups is None else [list(map(operator.index, np.atleast_1d(group))) for group in groups]
    except TypeError:
        raise ModelError(
            f"groups must be a list of positions in theta, such as [[1], [0, 2]]; got {groups!r}."
        ) from None
    return _prior(family, support, size, positions)


def _prior(family: Callable[[Any], Any], support: Any, size: int | None, groups: list[list[int]] | None) -> Any:
    if size is not None and not (isinstance(size, int | np.integer) and size > 0):
        raise ModelError(f"size must be the length of theta, a positive whole number, and is {size!r}.")
    with at_once():
        metric = Metric(family, read_space(family, support, size, [j for group in groups or [] for j in group]))
        sides = np.arange(len(metric.base))
        labels = sides if groups is None else np.searchsorted(np.cumsum([len(g) for g in groups]), sides, "right")
        return _for_groups(metric, [labels == label for label in np.unique(labels)])


def _for_groups(metric: Metric, groups: list[HostArray]) -> Any:
    """Where each group's volume factors, the prior is the product of the factors that read their own group."""
    base = metric.base

    def log_volume(group: HostArray, point: HostArray) -> float:
        return float(metric.log_volumes(point)[group].sum())

    def log_density(point: HostArray) -> float:
        return sum(log_volume(group, np.where(group, point, base)) for group in groups)

    def traced(point: Array) -> Array:
        return sum(metric.traced_log_volumes(jnp.where(group, point, base))[group].sum() for group in groups)

    if not all(_is_additive(functools.partial(log_volume, group), [group, ~group], metric) for group in groups):
        return joint_prior(metric.space, _nested_log_density(metric))
    if _is_additive(log_density, list(np.eye(len(base), dtype=bool)), metric):
        return product_prior(metric, log_density)
    metric.refuse_unless_traceable()
    return joint_prior(metric.space, traced)


def _nested_log_density(metric: Metric) -> Callable[[Array], Array]:
    """Bernardo's construction by quadrature, for one parameter of interest and one nuisance.

    The nuisance has Jeffreys' prior given the interest, normalised on compact sets that grow.
    """
    unsolved = ModelError(
        "The information of a group does not factor into a function of that group times a function of the other "
        "parameters. The reference prior can then be found only for two parameters, and only if it converges as the "
        "range of the nuisance parameter grows. Bound the support of the nuisance parameter, reparametrise so that it "
        "is orthogonal to the parameter of interest, or use bd.priors.jeffreys."
    )
    if len(metric.base) != 2:
        raise unsolved
    metric.refuse_unless_traceable()
    interest, nuisance = metric.space.ranges
    u, weights = sinh_trapezoid(_NODES, np.arcsinh(_REACH))

    def correction(x: float, reach: float = _REACH) -> float:
        """The log of the interest's marginal density, less that of the nuisance's normaliser."""
        volumes = metric.many_log_volumes(np.stack([np.full(_NODES, x), nuisance.constrain(u)], 1))
        is_kept = np.isfinite(volumes).all(1) & (np.abs(u) <= reach)
        if not is_kept.any():
            return np.nan
        logs = (volumes[:, 1] + nuisance.log_jacobian(u) + np.log(weights))[is_kept]
        return float(scipy.special.softmax(logs) @ volumes[is_kept, 0] - scipy.special.logsumexp(logs))

    if not np.ptp([correction(x) - correction(x, _SHORTER) for x in metric.probes[:, 0]]) < 2e-3:
        raise unsolved
    of_interest = interpolated(CurveSamples(correction, interest, 12, metric.base[0]), 1e-5)
    return lambda point: metric.traced_log_volumes(point)[1] + of_interest.log_prob(point[0])


def _is_additive(function: Callable[[HostArray], float], parts: list[HostArray], metric: Metric) -> bool:
    """Whether, at the probes, the function is a sum of terms that each read one part of the point."""
    if sum(part.any() for part in parts) == 1:
        return True
    level = function(metric.base)
    for probe in metric.probes:
        apart = sum(function(np.where(part, probe, metric.base)) - level for part in parts)
        if abs(function(probe) - level - apart) > metric.tolerance * len(parts):
            return False
    return True
