"""Fisher information in closed form, as a weighted sum of squares of the changes in a family's parameters."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from jax.scipy.special import polygamma

from bayesdsl.dist.densities import whiten
from bayesdsl.dist.scoring import Elements, parameters
from bayesdsl.numerics.arrays import Array

Squares = list[tuple[Array, Array]]
"""Weights, each with something linear in the change of the parameters. Both have the event's axes, or length 1."""
Rule = Callable[[Any, Any], Squares]


def has_formula(base: Any) -> bool:
    return type(base) in _RULES


def by_formula(near: Callable[[Array], Elements], size: int) -> Array:
    """The information matrix of all the elements together. `near` gives them a step away from theta."""

    def given(step: Array) -> dict[str, Array]:
        base = near(step).base
        names = _NAMES.get(type(base)) or parameters(base)
        return {name: jnp.asarray(getattr(base, name), float) for name in names}

    origin = jnp.zeros(size)
    elements = near(origin)

    def squares(direction: Array) -> tuple[list[Array], list[Array]]:
        at, change = jax.jvp(given, (origin,), (direction,))
        pairs = _RULES[type(elements.base)](SimpleNamespace(**at), SimpleNamespace(**change))
        return [jnp.asarray(weight, float) for weight, _ in pairs], [line for _, line in pairs]

    inner = (1,) * (1 if type(elements.base) in _BY_CATEGORY else elements.base.event_dim)
    present = jnp.broadcast_to(True if elements.mask is None else elements.mask, elements.shape)
    present = present.reshape(elements.shape + inner)
    total = jnp.zeros((size, size))
    for weight, lines in zip(*jax.vmap(squares, out_axes=(None, -1))(jnp.eye(size)), strict=True):
        weighted = jnp.where(present[..., None] & (lines != 0), weight[..., None] * lines, 0)
        total += weighted.reshape(-1, size).T @ jnp.where(present[..., None], lines, 0 * weighted).reshape(-1, size)
    return total


def _trigamma(x: Array) -> Array:
    return polygamma(1, x)


def _location_scale(of_location: float, of_scale: float) -> Rule:
    return lambda at, by: [(of_location, by.loc / at.scale), (of_scale, by.scale / at.scale)]


def _student(at: Any, by: Any) -> Squares:
    df = at.df
    of_scale, shared = 2 * df / (df + 3), -2 / ((df + 1) * (df + 3))
    exact = (_trigamma(df / 2) - _trigamma((df + 1) / 2)) / 4 - (df + 5) / (2 * df * (df + 1) * (df + 3))
    series = jnp.polyval(jnp.array([363.5, -119, 39.5, -13, 3.5]), 1 / df) / df**4  # where those terms cancel
    return [
        ((df + 1) / (df + 3), by.loc / at.scale),
        (of_scale, by.scale / at.scale + shared / of_scale * by.df),
        (jnp.where(df > 200, series, exact) - shared**2 / of_scale, by.df),
    ]


def _gamma(at: Any, by: Any) -> Squares:
    shape = at.concentration
    of_shape = jnp.where(shape > 1e3, (1 + 1 / (3 * shape)) / (2 * shape**2), _trigamma(shape) - 1 / shape)
    return [(of_shape, by.concentration), (shape, by.concentration / shape - by.rate / at.rate)]


def _weibull(at: Any, by: Any) -> Squares:
    of_shape = by.concentration / at.concentration
    return [(np.pi**2 / 6, of_shape), (1, at.concentration * by.scale / at.scale - (1 - np.euler_gamma) * of_shape)]


def _beta(at: Any, by: Any) -> Squares:
    return [
        (_trigamma(at.concentration1), by.concentration1),
        (_trigamma(at.concentration0), by.concentration0),
        (-_trigamma(at.concentration1 + at.concentration0), by.concentration1 + by.concentration0),
    ]


def _dirichlet(at: Any, by: Any) -> Squares:
    total, change = (each.concentration.sum(-1, keepdims=True) for each in (at, by))
    return [(_trigamma(at.concentration), by.concentration), (-_trigamma(total), change)]


def _trials_by_probs(at: Any, by: Any) -> Squares:
    return [(getattr(at, "total_count", 1) / (at.probs * (1 - at.probs)), by.probs)]


def _trials_by_logits(at: Any, by: Any) -> Squares:
    return [(getattr(at, "total_count", 1) * jax.nn.sigmoid(at.logits) * jax.nn.sigmoid(-at.logits), by.logits)]


def _categories(at: Any, probs: Array, change_of_log: Array) -> Squares:
    count = jnp.asarray(getattr(at, "total_count", 1))[..., None]
    return [(count * probs, change_of_log - (probs * change_of_log).sum(-1, keepdims=True))]


def _categories_by_probs(at: Any, by: Any) -> Squares:
    return _categories(at, at.probs / at.probs.sum(-1, keepdims=True), by.probs / jnp.where(by.probs == 0, 1, at.probs))


def _multivariate_normal(at: Any, by: Any) -> Squares:
    turn = jax.vmap(whiten, (None, -1), -1)(at.scale_tril, by.scale_tril)
    return [(1, whiten(at.scale_tril, by.loc)), (0.5, (turn + turn.mT).reshape(*turn.shape[:-2], -1))]


_BY_CATEGORY: dict[type, Rule] = {
    **dict.fromkeys((nd.CategoricalProbs, nd.MultinomialProbs), _categories_by_probs),
    **dict.fromkeys(
        (nd.CategoricalLogits, nd.MultinomialLogits),
        lambda at, by: _categories(at, jax.nn.softmax(at.logits), by.logits),
    ),
}
_RULES: dict[type, Rule] = {
    **_BY_CATEGORY,
    **dict.fromkeys((nd.Normal, nd.LogNormal), _location_scale(1, 2)),
    **dict.fromkeys((nd.Gamma, nd.InverseGamma, nd.Chi2), _gamma),
    **dict.fromkeys((nd.BernoulliProbs, nd.BinomialProbs), _trials_by_probs),
    **dict.fromkeys((nd.BernoulliLogits, nd.BinomialLogits), _trials_by_logits),
    nd.Cauchy: _location_scale(0.5, 0.5),
    nd.Laplace: _location_scale(1, 1),
    nd.Logistic: _location_scale(1 / 3, (3 + np.pi**2) / 9),
    nd.HalfNormal: lambda at, by: [(2, by.scale / at.scale)],
    nd.HalfCauchy: lambda at, by: [(0.5, by.scale / at.scale)],
    nd.Exponential: lambda at, by: [(1, by.rate / at.rate)],
    nd.Poisson: lambda at, by: [(1 / at.rate, by.rate)],
    nd.GeometricProbs: lambda at, by: [(1 / (1 - at.probs), by.probs / at.probs)],
    nd.StudentT: _student,
    nd.Weibull: _weibull,
    nd.Beta: _beta,
    nd.Dirichlet: _dirichlet,
    nd.MultivariateNormal: _multivariate_normal,
}
"""By exact type: a subclass may mean something else."""
_NAMES = {nd.MultivariateNormal: ("loc", "scale_tril"), nd.Chi2: ("concentration", "rate")}
