"""A user's function from theta to a distribution, made differentiable however it is written.

For common families the information has a closed form, as a weighted sum of squares of the changes in the parameters.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from jax.scipy.special import polygamma

from bayesdsl.dist.densities import whiten
from bayesdsl.dist.scoring import Elements, check_family, check_member, log_terms, parameters, requirements, unwrap
from bayesdsl.dist.supports import support_of
from bayesdsl.dist.variates import draw
from bayesdsl.errors import ModelError
from bayesdsl.graph.jit import Jitted
from bayesdsl.numerics.arrays import TINY, Array, HostArray
from bayesdsl.numerics.negative_binomial import NEGATIVE_BINOMIALS, shape_information
from bayesdsl.numerics.random import RandomStream

_Squares = list[tuple[Array, Array]]
"""Weights, each with something linear in the change of the parameters. Both have the event's axes, or length 1."""
_Rule = Callable[[Any, Any], _Squares]
_NAMES: dict[type, tuple[str, str]] = {
    nd.MultivariateNormal: ("loc", "scale_tril"),
    **dict.fromkeys((nd.Chi2, *NEGATIVE_BINOMIALS), ("concentration", "rate")),
}
_STENCIL = {-2: 1 / 12, -1: -2 / 3, 1: 2 / 3, 2: -1 / 12}
_ONCE = np.ones(())
_STEPS = 0.1 ** np.arange(2, 14)


class Family:
    """A regular family. Make it and use it in 64 bits, with NumPyro's validation off.

    An *anchor* holds the arrays that fix the family to first order near one theta, so that one compilation serves every
    theta.
    """

    def __init__(self, function: Callable[[Any], Any], theta: HostArray, weight: HostArray = _ONCE) -> None:
        """`weight` says how many times each element of the batch counts."""
        check_family(function)
        self.function, self.size = function, theta.size
        self.member = self.member_at(theta)
        self.elements = unwrap(self.member)
        joined = (1,) * (self.member.event_dim - self.elements.base.event_dim)
        self._weight = weight.reshape(weight.shape + joined)
        self.has_formula = type(self.elements.base) in _RULES
        refuse_invalid(self.elements, theta)
        self._refuse_moving_support(theta)
        self.is_traceable = is_traceable(function, theta)
        self.compiled_formula, self.compiled_scores = Jitted(self.formula), Jitted(self.scored)
        self._compiled_draws = Jitted(jax.vmap(self._drawn, (None, None, 0)))

    def anchor(self, theta: HostArray) -> Any:
        if self.is_traceable:
            return theta
        derivatives = differences(lambda value: jax.tree.leaves(self.function(value)), theta)
        return self.function(theta), [derivative if derivative.any() else None for derivative in derivatives]

    def near(self, anchor: Any, step: Array) -> Elements:
        """The member at theta + step, for a flat and small step."""
        if self.is_traceable:
            return unwrap(self.function(anchor + step.reshape(anchor.shape)))
        leaves, structure = jax.tree.flatten(anchor[0])
        moved = [
            leaf if derivative is None else leaf + derivative @ step
            for leaf, derivative in zip(leaves, anchor[1], strict=True)
        ]
        return unwrap(jax.tree.unflatten(structure, moved))

    def scored(self, anchor: Any, x: Array) -> tuple[Array, Array]:
        """The score and the log density of each element. The score is scaled by the root of the element's weight."""

        def terms(step: Array) -> tuple[Array, Array]:
            elements = self.near(anchor, step)
            logs = log_terms(elements.base, x) + jnp.zeros(elements.shape)
            return logs if elements.mask is None else jnp.where(elements.mask, logs, 0), logs

        scores, logs = jax.jacfwd(terms, has_aux=True)(jnp.zeros(self.size))
        return scores * np.sqrt(self._weight)[..., None], logs

    def formula(self, anchor: Any) -> Array:
        return _by_formula(lambda step: self.near(anchor, step), self.size, self._weight)

    def draws(self, anchor: Any, seed: int, numbers: HostArray) -> HostArray:
        """Values of every element, along a first axis that has the draws with these numbers."""
        return np.asarray(
            self._compiled_draws(anchor, np.random.SeedSequence(seed % 2**64).generate_state(1, np.uint64)[0], numbers)
        )

    def _drawn(self, anchor: Any, key: Array, number: Array) -> Array:
        elements = self.near(anchor, jnp.zeros(self.size))
        return draw(RandomStream(key).at(number), elements.base.expand(elements.shape))

    def member_at(self, theta: HostArray) -> Any:
        try:
            try:
                member = self.function(theta[()])
            except AttributeError:  # written for JAX's arrays alone
                member = self.function(jnp.asarray(theta))
        except (TypeError, IndexError, ValueError) as error:
            raise ModelError(
                f"family raised {error!r} at theta = {theta}. It must be a function of one argument, which is a number "
                "or a vector like this theta."
            ) from error
        check_member(member)
        return member

    def _refuse_moving_support(self, theta: HostArray) -> None:
        """One step in a random direction moves every element at once."""
        step = 1e-6 * (abs(theta) + 1e-6) * np.random.default_rng(0).uniform(0.5, 1, theta.shape)
        here, there = _edges(self.member), _edges(self.member_at(np.asarray(theta + step)))
        if len(here) != len(there) or not all(map(np.array_equal, here, there)):
            raise ModelError(
                "The support of the data moves with theta, so the family is not regular: its score does not average "
                "0, and Fisher information, the Cramér-Rao bound and Jeffreys' prior are not defined. Judge an "
                "estimator with bd.risk instead. For a scale, the usual prior is dist.LogFlat()."
            )


def refuse_invalid(elements: Elements, theta: HostArray) -> None:
    for need in requirements(elements.base):
        if not np.all(need.holds if elements.mask is None else need.holds | ~elements.mask):
            raise ModelError(
                f"At theta = {theta}, the {need.parameter} of the {type(elements.base).__name__} is not "
                f"{need.must_be}. Keep theta to the values that the family allows."
            )


def is_traceable(function: Callable[[Any], Any], theta: HostArray) -> bool:
    try:
        jax.eval_shape(lambda value: jax.tree.leaves(function(value)), theta)
    except TypeError:  # written with NumPy, `math` or `if`
        return False
    return True


def differences(function: Callable[[HostArray], list[Any]], theta: HostArray) -> list[HostArray]:
    """The derivatives of some arrays, with a last axis over the elements of theta."""
    columns = [_along(function, theta, unit.reshape(theta.shape)) for unit in np.eye(theta.size)]
    return [np.stack(derivatives, -1) for derivatives in zip(*columns, strict=True)]


def _along(function: Callable[[HostArray], list[Any]], theta: HostArray, unit: HostArray) -> list[HostArray]:
    """The step shrinks until two estimates agree, for neither the scale of theta nor its range is known."""
    best, least, before = [np.full(np.shape(leaf), np.nan) for leaf in function(theta)], np.inf, None
    for step in _STEPS * max(abs(np.sum(theta * unit)), 1):
        try:
            moved = [function(theta + count * step * unit) for count in _STENCIL]
        except (ValueError, ArithmeticError):
            continue
        each = [np.stack(values, -1).astype(float) for values in zip(*moved, strict=True)]
        derivatives = [(values - values[..., :1]) @ list(_STENCIL.values()) / step for values in each]
        flat = np.concatenate(derivatives, axis=None)
        gap = np.inf if before is None else np.abs(flat - before).max() / (np.abs(flat).max() + TINY)
        if gap < least:
            best, least = derivatives, gap
        if least < 1e-7 or (least < 1e-3 and gap > least):
            break
        before = flat
    return best


def _edges(distribution: Any) -> list[Any]:
    """The ends of the support, and of those of a mixture's parts."""
    base = unwrap(distribution).base
    held = vars(base)
    parts = [held.get("_component_distribution"), *held.get("_component_distributions", [])]
    inner = [edge for part in parts if part is not None for edge in _edges(part)]
    return [*jax.tree.leaves(support_of(base)), *inner]


def _by_formula(near: Callable[[Array], Elements], size: int, counts: HostArray) -> Array:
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
    counts, total = counts.reshape(counts.shape + inner), jnp.zeros((size, size))
    for weight, lines in zip(*jax.vmap(squares, out_axes=(None, -1))(jnp.eye(size)), strict=True):
        weighted = jnp.where(present[..., None] & (lines != 0), (counts * weight)[..., None] * lines, 0)
        total += weighted.reshape(-1, size).T @ jnp.where(present[..., None], lines, 0 * weighted).reshape(-1, size)
    return total


def _trigamma(x: Array) -> Array:
    return polygamma(1, x)


def _location_scale(of_location: float, of_scale: float) -> _Rule:
    return lambda at, by: [(of_location, by.loc / at.scale), (of_scale, by.scale / at.scale)]


def _student(at: Any, by: Any) -> _Squares:
    df = at.df
    of_scale, shared = 2 * df / (df + 3), -2 / ((df + 1) * (df + 3))
    exact = (_trigamma(df / 2) - _trigamma((df + 1) / 2)) / 4 - (df + 5) / (2 * df * (df + 1) * (df + 3))
    series = jnp.polyval(jnp.array([363.5, -119, 39.5, -13, 3.5]), 1 / df) / df**4  # where those terms cancel
    return [
        ((df + 1) / (df + 3), by.loc / at.scale),
        (of_scale, by.scale / at.scale + shared / of_scale * by.df),
        (jnp.where(df > 200, series, exact) - shared**2 / of_scale, by.df),
    ]


def _gamma(at: Any, by: Any) -> _Squares:
    shape = at.concentration
    of_shape = jnp.where(shape > 1e3, (1 + 1 / (3 * shape)) / (2 * shape**2), _trigamma(shape) - 1 / shape)
    return [(of_shape, by.concentration), (shape, by.concentration / shape - by.rate / at.rate)]


def _negative_binomial(at: Any, by: Any) -> _Squares:
    shape = at.concentration
    return [
        (shape_information(shape, at.rate), by.concentration),
        (shape / (1 + at.rate), by.concentration / shape - by.rate / at.rate),
    ]


def _weibull(at: Any, by: Any) -> _Squares:
    of_shape = by.concentration / at.concentration
    return [(np.pi**2 / 6, of_shape), (1, at.concentration * by.scale / at.scale - (1 - np.euler_gamma) * of_shape)]


def _beta(at: Any, by: Any) -> _Squares:
    return [
        (_trigamma(at.concentration1), by.concentration1),
        (_trigamma(at.concentration0), by.concentration0),
        (-_trigamma(at.concentration1 + at.concentration0), by.concentration1 + by.concentration0),
    ]


def _dirichlet(at: Any, by: Any) -> _Squares:
    total, change = (each.concentration.sum(-1, keepdims=True) for each in (at, by))
    return [(_trigamma(at.concentration), by.concentration), (-_trigamma(total), change)]


def _trials_by_probs(at: Any, by: Any) -> _Squares:
    return [(getattr(at, "total_count", 1) / (at.probs * (1 - at.probs)), by.probs)]


def _trials_by_logits(at: Any, by: Any) -> _Squares:
    return [(getattr(at, "total_count", 1) * jax.nn.sigmoid(at.logits) * jax.nn.sigmoid(-at.logits), by.logits)]


def _categories(at: Any, probs: Array, change_of_log: Array) -> _Squares:
    count = jnp.asarray(getattr(at, "total_count", 1))[..., None]
    return [(count * probs, change_of_log - (probs * change_of_log).sum(-1, keepdims=True))]


def _categories_by_probs(at: Any, by: Any) -> _Squares:
    return _categories(at, at.probs / at.probs.sum(-1, keepdims=True), by.probs / jnp.where(by.probs == 0, 1, at.probs))


def _multivariate_normal(at: Any, by: Any) -> _Squares:
    turn = jax.vmap(whiten, (None, -1), -1)(at.scale_tril, by.scale_tril)
    return [(1, whiten(at.scale_tril, by.loc)), (0.5, (turn + turn.mT).reshape(*turn.shape[:-2], -1))]


_BY_CATEGORY: dict[type, _Rule] = {
    **dict.fromkeys((nd.CategoricalProbs, nd.MultinomialProbs), _categories_by_probs),
    **dict.fromkeys(
        (nd.CategoricalLogits, nd.MultinomialLogits),
        lambda at, by: _categories(at, jax.nn.softmax(at.logits), by.logits),
    ),
}


_RULES: dict[type, _Rule] = {
    **_BY_CATEGORY,
    **dict.fromkeys((nd.Normal, nd.LogNormal), _location_scale(1, 2)),
    **dict.fromkeys((nd.Gamma, nd.InverseGamma, nd.Chi2), _gamma),
    **dict.fromkeys((nd.BernoulliProbs, nd.BinomialProbs), _trials_by_probs),
    **dict.fromkeys((nd.BernoulliLogits, nd.BinomialLogits), _trials_by_logits),
    **dict.fromkeys(NEGATIVE_BINOMIALS, _negative_binomial),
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
