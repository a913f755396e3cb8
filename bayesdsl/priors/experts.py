"""Priors from experts: the member of a family with given moments or quantiles, and linear and logarithmic pools."""

import contextlib
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
import scipy
from numpyro.distributions import conjugate
from scipy.special import expit, logit

from bayesdsl.dist.masses import log_tails
from bayesdsl.dist.precise import plain
from bayesdsl.dist.scoring import is_valid, parameters, requirements, unvalidated
from bayesdsl.dist.supports import ends_of, spanning, support_of
from bayesdsl.dist.tabulated import Mesh
from bayesdsl.errors import ModelError
from bayesdsl.graph.jit import Jitted
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.transforms import IntervalMap
from bayesdsl.priors.inputs import at_once, is_improper, is_traced, number, numbers, read_density
from bayesdsl.priors.normalising import prior_from

_Misses = Callable[[dict[str, Any]], HostArray]
_Parametrisation = Callable[[float], Any]
"""A parameter as a function of an unconstrained number, which is 0 at a start and matters on a scale of 1."""
_STARTS_TRIED = 6
_UNUSABLE = 1e3
_LINEAR_IN_PARAMETERS = (nd.Beta, nd.Gamma, nd.InverseGamma, nd.Exponential, nd.Dirichlet)
_EXACT = 1e-8
_ABOVE_ZERO, _OVERDISPERSED = "a mean above 0", "a mean above 0 and a variance above the mean"
_CONCRETE = {
    nd.Geometric: nd.GeometricProbs,
    nd.Bernoulli: nd.BernoulliProbs,
    nd.Binomial: nd.BinomialProbs,
    conjugate.NegativeBinomial: nd.NegativeBinomialProbs,
}


def from_moments(family: Any, mean: Any = None, variance: Any = None, **fixed: Any) -> Any:
    """The member of a family that has this mean and variance. A family with one free parameter needs only one of them.

    Args:
        family: A class of scalar distributions, such as `dist.Gamma`.
        mean: A number. For a family with a formula it may be an array, or an unknown of the model.
        variance: A number, or in the same cases an array or an unknown.
        **fixed: Parameters to fix, as in `df=4`.

    Returns:
        A distribution of that family.

    Example:
        >>> prior = bd.priors.from_moments(dist.Gamma, mean=2, variance=4)
        >>> print(prior.concentration, prior.rate)
        1.0 0.5
    """
    family = _read_family(family)
    given = {name: value for name, value in (("mean", mean), ("variance", variance)) if value is not None}
    if variance is not None and not is_traced(variance) and (numbers(variance, "The variance") <= 0).any():
        raise ModelError(f"The variance must be above 0; got {variance}.")
    if family in _FORMULAS and len(given) == 2 and not fixed:
        return _by_formula(family, mean, variance)
    targets = np.array([number(value, f"The {name} of a {family.__name__}") for name, value in given.items()])
    names = _free_parameters(family, fixed, len(given), "moments")
    spread = float(targets[-1] ** 0.5 if "variance" in given else abs(targets[0]) or 1)
    centre = float(targets[0]) if "mean" in given else spread

    def misses(member: Any) -> HostArray:
        found = {name: np.float64(getattr(member, name)) for name in given}
        logs = {name: np.log(value / targets[-1]) for name, value in found.items()}
        return np.array([np.arcsinh((found[n] - centre) / spread) if n == "mean" else logs[n] for n in given])

    with at_once(), contextlib.suppress(NotImplementedError):
        search = _ParameterSearch(family, names, _plain(fixed), centre, spread)
        found, miss = search.best(lambda values: misses(family(**values)))
        if miss < _EXACT and is_valid(member := family(**found)):
            return member
    raise ModelError(
        f"No {family.__name__} has {' and '.join(f'{name} {value}' for name, value in given.items())}. Check that the "
        "mean lies in its support and that it has such moments, or use from_quantiles."
    )


def from_quantiles(family: Any, quantiles: Mapping[float, float], **fixed: Any) -> Any:
    """The member of a family that has these quantiles.

    With more quantiles than free parameters, it has the least sum of squared errors in their probabilities.

    Args:
        family: A class of scalar distributions, such as `dist.Gamma`.
        quantiles: `{p: q}`, each of which asks that P(X <= q) = p.
        **fixed: Parameters to fix, as in `df=4`.

    Returns:
        A distribution of that family.

    Example:
        >>> prior = bd.priors.from_quantiles(dist.Normal, {0.1: 1, 0.9: 5})
        >>> print(prior.loc.round(3), prior.scale.round(3))
        3.0 1.561
    """
    family = _read_family(family)
    if not hasattr(quantiles, "items"):
        raise ModelError(f"quantiles must be {{probability: value}}, as in {{0.1: 1, 0.9: 5}}; got {quantiles!r}.")
    pairs = sorted((number(p, "A probability"), number(q, "A quantile")) for p, q in quantiles.items())
    names = _free_parameters(family, fixed, len(pairs), "quantiles")
    p, q = np.array(pairs).T
    if p[0] <= 0 or p[-1] >= 1:
        raise ModelError(f"The keys of quantiles are probabilities, strictly between 0 and 1; got {p}.")
    if (np.diff(q) <= 0).any():
        raise ModelError(f"The quantiles are out of order: {q} must rise with their probabilities {p}.")
    with at_once():
        program = Jitted(functools.partial(_log_odds, family))

        def log_odds(values: dict[str, Any]) -> HostArray:
            return np.asarray(program(values, q))

        spread = float(np.ptp(q) / np.ptp(logit(p)) * 1.7 if len(q) > 1 else abs(q[0]) or 1)
        search = _ParameterSearch(family, names, _plain(fixed), float(np.interp(0.5, p, q)), spread)
        polish = None if len(q) == len(names) else lambda values: expit(log_odds(values)) - p
        found, miss = search.best(lambda values: np.arcsinh(log_odds(values)) - np.arcsinh(logit(p)), polish)
        if miss < (np.inf if polish else _EXACT) and is_valid(member := family(**found)):
            return member
    raise ModelError(
        f"No {family.__name__} has the quantiles {dict(pairs)}. Check that they lie inside its support, or choose "
        "another family."
    )


def pool(priors: Sequence[Any], weights: Any = None, method: str = "linear") -> Any:
    """One prior from those of several experts.

    Args:
        priors: A list of distributions of one shape.
        weights: One for each prior. They are scaled to sum to one, and are equal by default.
        method: `"linear"` for the weighted mean of the densities, or `"log"` for their weighted geometric mean.

    Returns:
        A distribution. A linear pool is a mixture. A log pool is of a standard family where possible, else tabulated.

    Example:
        >>> both = bd.priors.pool([dist.Beta(2, 6), dist.Beta(8, 3)], method="log")
        >>> print(both.concentration1, both.concentration0)
        5.0 4.5
    """
    if method not in ("linear", "log"):
        raise ModelError(f"method must be 'linear' or 'log'; got {method!r}.")
    priors = [] if isinstance(priors, nd.Distribution) else list(priors)
    if not priors or not all(isinstance(prior, nd.Distribution) for prior in priors):
        raise ModelError("pool takes a list of distributions, as in pool([dist.Beta(2, 6), dist.Beta(8, 3)]).")
    if len({(prior.batch_shape, prior.event_shape, bool(prior.is_discrete)) for prior in priors}) > 1:
        raise ModelError("Priors that are pooled must have one shape, and be all discrete or all continuous.")
    priors = list(map(plain, priors))
    weights = _shares(np.ones(len(priors)) if weights is None else weights, len(priors))
    if not is_traced(weights):
        priors, weights = [prior for prior, w in zip(priors, weights, strict=True) if w], weights[weights > 0]
    if len(priors) == 1:
        return priors[0]
    with unvalidated() if is_traced(priors, weights) else at_once():
        for need in () if is_traced(priors) else (need for prior in priors for need in requirements(prior)):
            if not np.all(need.holds):
                raise ModelError(f"The {need.parameter} of an expert's prior must be {need.must_be}.")
        return (_linear if method == "linear" else _logarithmic)(priors, weights)


def _free_parameters(family: Any, fixed: dict[str, Any], count: int, kind: str) -> list[str]:
    every = [name for name in inspect.signature(family.__init__).parameters if name not in ("self", "validate_args")]
    if unknown := sorted(set(fixed) - set(every)):
        raise ModelError(f"{family.__name__} has the parameters {every}, and not {unknown}.")
    names = [name for name in every if name not in fixed]
    for name in names:
        constraint = family.arg_constraints.get(name)
        if constraint is None or (name not in ("low", "high") and (constraint.is_discrete or constraint.event_dim)):
            raise ModelError(f"The {name} of a {family.__name__} cannot be solved for. Give it, as {name}=.")
    if not 0 < len(names) <= count:
        raise ModelError(
            f"{family.__name__} has the free parameters {names}, which {count} {kind} cannot determine. Give as many "
            f"{kind} as free parameters, or fix a parameter by name, as in df=4."
        )
    return names


@dataclass(frozen=True)
class _ParameterSearch:
    """Least squares over the parameters of any scalar family, from starts that suit the scale of the request."""

    family: Any
    names: list[str]
    fixed: dict[str, Any]
    centre: float
    spread: float

    def best(self, misses: _Misses, polish: _Misses | None = None) -> tuple[dict[str, Any], float]:
        """The parameters with the least squares of `misses`, and then of `polish`; and the size of what is left."""

        def values(maps: tuple[_Parametrisation, ...], z: HostArray) -> dict[str, Any]:
            return self.fixed | {name: np.float64(to(at)) for name, to, at in zip(self.names, maps, z, strict=True)}

        def size(maps: tuple[_Parametrisation, ...], z: HostArray, of: _Misses = misses) -> float:
            return float(np.nan_to_num(np.linalg.norm(of(values(maps, z))), nan=np.inf, posinf=np.inf))

        def descend(maps: tuple[_Parametrisation, ...], z: HostArray, of: _Misses) -> HostArray:
            def finite(at: HostArray) -> HostArray:
                return np.nan_to_num(of(values(maps, at)), nan=_UNUSABLE, posinf=_UNUSABLE, neginf=-_UNUSABLE)

            tolerances = dict.fromkeys(("xtol", "ftol", "gtol"), 1e-15)
            return np.asarray(scipy.optimize.least_squares(finite, z, "3-point", max_nfev=200, **tolerances).x)

        zero, found, least = np.zeros(len(self.names)), self.fixed, np.inf
        starts = sorted(itertools.product(*map(self._maps, self.names)), key=lambda maps: size(maps, zero))
        for maps in starts[:_STARTS_TRIED]:
            z = descend(maps, zero, misses)
            if size(maps, z) == np.inf:
                continue
            z = z if polish is None else descend(maps, z, polish)
            if (left := size(maps, z, polish or misses)) < least:
                found, least = values(maps, z), left
            if least < 1e-11:
                break
        return found, least

    def _maps(self, name: str) -> list[_Parametrisation]:
        centre, spread = self.centre, self.spread
        size = abs(centre) or spread
        ratio = size / spread

        def shifted(start: float, unit: float) -> _Parametrisation:
            return lambda z: start + unit * z

        if name in ("low", "high"):
            return [shifted(centre + (-1 if name == "low" else 1) * far * spread, spread) for far in (2, 20)]
        low, high = ends_of(self.family.arg_constraints[name])
        if low is None:
            return [shifted(centre, spread), shifted(np.log(size), min(1 / ratio, 1))]

        def within(start: float) -> _Parametrisation:
            line = IntervalMap(low, np.inf if high is None else high)
            return lambda z: line.constrain(np.log(start) + z)

        guesses = (1, 5, size, 1 / size, spread, 1 / spread, size / 100, ratio, 1 / ratio, ratio**2)
        return [within(start) for start in {*guesses, ratio**2 / size, ratio**2 * size}]


def _shares(weights: Any, count: int) -> Array:
    weights = jnp.asarray(weights) if is_traced(weights) else numbers(weights, "The weights")
    if weights.shape != (count,):
        raise ModelError(f"Give one weight for each of the {count} priors; got shape {weights.shape}.")
    if not is_traced(weights) and (weights.min() < 0 or not weights.any()):
        raise ModelError(f"The weights must be at least 0, and not all 0; got {weights}.")
    return weights / weights.sum()


def _linear(priors: list[Any], weights: Array) -> Any:
    if any(map(is_improper, priors)):
        raise ModelError(
            "An improper prior has an arbitrary constant, so its weight in a linear pool means nothing. Use "
            "method='log'."
        )
    supports = [support_of(prior) for prior in priors]
    support = supports[0]
    if not support.event_dim and any(each is not support for each in supports):
        support = spanning(supports)
        support = (
            nd.constraints.real
            if support.lower_bound is support.upper_bound is None and not support.is_discrete
            else support
        )
    return nd.MixtureGeneral(nd.CategoricalProbs(weights), priors, support=support)


def _logarithmic(priors: list[Any], weights: Array) -> Any:
    if (closed := _within_family(priors, weights)) is not None:
        return closed
    weights = numbers(weights, "The weights of a log pool across families")
    densities, domains, places = zip(
        *(read_density(prior, "A prior in this log pool") for prior in priors), strict=True
    )

    def log_density(x: HostArray) -> HostArray:
        return np.asarray(weights @ np.stack([density(x) for density in densities]))

    return prior_from(log_density, Mesh.around(functools.reduce(operator.and_, domains), np.concatenate(places)))


def _within_family(priors: list[Any], weights: Array) -> Any:
    """Members of one exponential family pool to the member with the mean of their natural parameters."""
    family, xp = type(priors[0]), jnp if is_traced(priors, weights) else np

    def mean(values: Any) -> Array:
        return sum(weights[k] * xp.asarray(value, float) for k, value in enumerate(values))

    if any(type(prior) is not family for prior in priors):
        return None
    if family in _LINEAR_IN_PARAMETERS:
        return family(**{name: mean(getattr(prior, name) for prior in priors) for name in parameters(priors[0])})
    if family in (nd.Normal, nd.LogNormal):
        precision = mean(xp.asarray(prior.scale, float) ** -2 for prior in priors)
        return family(
            mean(prior.loc / xp.asarray(prior.scale, float) ** 2 for prior in priors) / precision, precision**-0.5
        )
    if family is nd.MultivariateNormal:
        roots = [xp.linalg.inv(xp.asarray(prior.scale_tril, float)) for prior in priors]
        precisions = [root.mT @ root for root in roots]
        pulled = mean(each @ xp.asarray(prior.loc)[..., None] for each, prior in zip(precisions, priors, strict=True))
        return family(xp.linalg.solve(mean(precisions), pulled)[..., 0], precision_matrix=mean(precisions))
    return None


def _beta(m: Array, v: Array) -> tuple[Array, Array]:
    size = m * (1 - m) / v - 1
    return m * size, (1 - m) * size


def _log_normal(m: Array, v: Array) -> tuple[Array, Array]:
    xp: Any = jnp if is_traced(m, v) else np
    spread = xp.log1p(v / m**2)
    return xp.log(m) - spread / 2, spread**0.5


_FORMULAS: dict[Any, tuple[Callable[[Array, Array], tuple[Array, ...]], str]] = {
    nd.Normal: (lambda m, v: (m, v**0.5), ""),
    nd.Laplace: (lambda m, v: (m, (v / 2) ** 0.5), ""),
    nd.Logistic: (lambda m, v: (m, (3 * v) ** 0.5 / np.pi), ""),
    nd.Gumbel: (lambda m, v: (m - np.euler_gamma * (6 * v) ** 0.5 / np.pi, (6 * v) ** 0.5 / np.pi), ""),
    nd.Uniform: (lambda m, v: (m - (3 * v) ** 0.5, m + (3 * v) ** 0.5), ""),
    nd.Gamma: (lambda m, v: (m**2 / v, m / v), _ABOVE_ZERO),
    nd.InverseGamma: (lambda m, v: (m**2 / v + 2, m * (m**2 / v + 1)), _ABOVE_ZERO),
    nd.LogNormal: (_log_normal, _ABOVE_ZERO),
    nd.Beta: (_beta, "a mean between 0 and 1 and a variance below mean * (1 - mean)"),
    nd.GammaPoisson: (lambda m, v: (m**2 / (v - m), m / (v - m)), _OVERDISPERSED),
    nd.NegativeBinomial2: (lambda m, v: (m, m**2 / (v - m)), _OVERDISPERSED),
}


def _by_formula(family: Any, mean: Any, variance: Any) -> Any:
    formula, needs = _FORMULAS[family]
    if is_traced(mean, variance):
        return family(*formula(jnp.asarray(mean, float), jnp.asarray(variance, float)))
    with at_once():
        values = formula(numbers(mean, "The mean")[()], numbers(variance, "The variance")[()])
        if all(np.isfinite(value).all() for value in values) and is_valid(member := family(*values)):
            return member
    raise ModelError(
        f"No {family.__name__} has mean {mean} and variance {variance}. It needs {needs or 'less extreme ones'}."
    )


def _log_odds(family: Any, values: dict[str, Array], q: Array) -> Array:
    below, above = log_tails(family(**values), q)
    return below - above


def _read_family(family: Any) -> Any:
    family = _CONCRETE.get(family, family) if callable(family) else family
    if not (isinstance(family, type) and issubclass(family, nd.Distribution)):
        raise ModelError(f"Give the family itself, such as dist.Gamma with no brackets; got {family!r}.")
    return family


def _plain(fixed: dict[str, Any]) -> dict[str, Any]:
    return {name: np.float64(number(value, name)) for name, value in fixed.items()}
