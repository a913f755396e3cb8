"""The member of a family that has given moments or quantiles."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from numpyro.distributions import conjugate
from scipy.special import expit, logit

from bayesdsl.dist.masses import log_tails
from bayesdsl.dist.scoring import requirements
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.priors.elicited.inputs import at_once, is_traced, number, numbers
from bayesdsl.priors.elicited.searching import Search, free_parameters

_EXACT = 1e-8


def _beta(m: Array, v: Array) -> tuple[Array, Array]:
    size = m * (1 - m) / v - 1
    return m * size, (1 - m) * size


def _log_normal(m: Array, v: Array) -> tuple[Array, Array]:
    xp: Any = jnp if is_traced(m, v) else np
    spread = xp.log1p(v / m**2)
    return xp.log(m) - spread / 2, spread**0.5


_ABOVE_ZERO, _OVERDISPERSED = "a mean above 0", "a mean above 0 and a variance above the mean"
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
_CONCRETE = {
    nd.Geometric: nd.GeometricProbs,
    nd.Bernoulli: nd.BernoulliProbs,
    nd.Binomial: nd.BinomialProbs,
    conjugate.NegativeBinomial: nd.NegativeBinomialProbs,
}


def from_moments(family: Any, mean: Any = None, variance: Any = None, **fixed: Any) -> Any:
    """The member of `family` with this mean and variance. `fixed` holds other parameters, as in `df=4`.

    A family with one free parameter needs only one of the two.
    """
    family = _read_family(family)
    given = {name: value for name, value in (("mean", mean), ("variance", variance)) if value is not None}
    if variance is not None and not is_traced(variance) and (numbers(variance, "The variance") <= 0).any():
        raise ModelError(f"The variance must be above 0; got {variance}.")
    if family in _FORMULAS and len(given) == 2 and not fixed:
        return _by_formula(family, mean, variance)
    targets = np.array([number(value, f"The {name} of a {family.__name__}") for name, value in given.items()])
    names = free_parameters(family, fixed, len(given), "moments")
    spread = float(targets[-1] ** 0.5 if "variance" in given else abs(targets[0]) or 1)
    centre = float(targets[0]) if "mean" in given else spread

    def misses(member: Any) -> HostArray:
        found = {name: np.float64(getattr(member, name)) for name in given}
        logs = {name: np.log(value / targets[-1]) for name, value in found.items()}
        return np.array([np.arcsinh((found[n] - centre) / spread) if n == "mean" else logs[n] for n in given])

    with at_once(), contextlib.suppress(NotImplementedError):
        search = Search(family, names, _plain(fixed), centre, spread)
        found, miss = search.best(lambda values: misses(family(**values)))
        if miss < _EXACT and _is_valid(member := family(**found)):
            return member
    raise ModelError(
        f"No {family.__name__} has {' and '.join(f'{name} {value}' for name, value in given.items())}. Check that the "
        "mean lies in its support and that it has such moments, or use from_quantiles."
    )


def _by_formula(family: Any, mean: Any, variance: Any) -> Any:
    formula, needs = _FORMULAS[family]
    if is_traced(mean, variance):
        return family(*formula(jnp.asarray(mean, float), jnp.asarray(variance, float)))
    with at_once():
        values = formula(numbers(mean, "The mean")[()], numbers(variance, "The variance")[()])
        if all(np.isfinite(value).all() for value in values) and _is_valid(member := family(*values)):
            return member
    raise ModelError(
        f"No {family.__name__} has mean {mean} and variance {variance}. It needs {needs or 'less extreme ones'}."
    )


def from_quantiles(family: Any, quantiles: Mapping[float, float], **fixed: Any) -> Any:
    """The member of `family` with P(X <= q) = p for each `{p: q}`. `fixed` holds other parameters, as in `df=4`.

    With more quantiles than free parameters, it has the least sum of squared errors in those probabilities.
    """
    family = _read_family(family)
    if not hasattr(quantiles, "items"):
        raise ModelError(f"quantiles must be {{probability: value}}, as in {{0.1: 1, 0.9: 5}}; got {quantiles!r}.")
    pairs = sorted((number(p, "A probability"), number(q, "A quantile")) for p, q in quantiles.items())
    names = free_parameters(family, fixed, len(pairs), "quantiles")
    p, q = np.array(pairs).T
    if p[0] <= 0 or p[-1] >= 1:
        raise ModelError(f"The keys of quantiles are probabilities, strictly between 0 and 1; got {p}.")
    if (np.diff(q) <= 0).any():
        raise ModelError(f"The quantiles are out of order: {q} must rise with their probabilities {p}.")
    with at_once():

        def log_odds(values: dict[str, Any]) -> HostArray:
            return np.asarray(_log_odds(family, values, q))

        spread = float(np.ptp(q) / np.ptp(logit(p)) * 1.7 if len(q) > 1 else abs(q[0]) or 1)
        search = Search(family, names, _plain(fixed), float(np.interp(0.5, p, q)), spread)
        polish = None if len(q) == len(names) else lambda values: expit(log_odds(values)) - p
        found, miss = search.best(lambda values: np.arcsinh(log_odds(values)) - np.arcsinh(logit(p)), polish)
        if miss < (np.inf if polish else _EXACT) and _is_valid(member := family(**found)):
            return member
    raise ModelError(
        f"No {family.__name__} has the quantiles {dict(pairs)}. Check that they lie inside its support, or choose "
        "another family."
    )


@functools.partial(jax.jit, static_argnums=0)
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


def _is_valid(member: Any) -> bool:
    return all(np.all(need.holds) for need in requirements(member))
