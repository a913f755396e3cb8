"""Bayes estimates: the action that minimises the posterior expected loss."""

from dataclasses import replace
from typing import Any

import numpy as np

from bayesdsl.decision import loss as losses
from bayesdsl.decision.estimates.exact import exact_estimate
from bayesdsl.decision.estimates.formulas import FORMULAS, Action, Estimate, Loss
from bayesdsl.decision.estimates.functions import under_function, under_intrinsic
from bayesdsl.decision.known_law import KnownLaw
from bayesdsl.dist.scalar_law import is_distribution
from bayesdsl.errors import ModelError, Problem, warn
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.results.angles import unwrapped, wrap
from bayesdsl.results.draws import DrawArray, read_draws
from bayesdsl.results.pareto import mean_looks_infinite, pareto_k

__all__ = ["Estimate", "estimate"]

_QUADRATIC = losses.Quadratic()
_RULES = {**FORMULAS, losses.Intrinsic: under_intrinsic}


def estimate(draws: Any, loss: Loss = _QUADRATIC, *, circular: bool | None = None) -> Estimate:
    """The Bayes estimate: the action with the least posterior expected loss, for each element of a site.

    Args:
        draws: A DataArray with the axes chain and draw, such as `fit["name"]`, or a 1-D array. A scalar NumPyro or
            frozen SciPy distribution gives its exact estimate.
        loss: One of `bd.loss`, or any function `(theta, action)` of one draw. It returns a loss for each element, or
            one for the whole site. The default, quadratic loss, gives the posterior mean.
        circular: Whether the values are angles in radians, so that errors are measured round the circle and the mean
            is the circular mean. By default, a fit's angles and a von Mises distribution are.

    Returns:
        An `Estimate`, with the action `.value`, its Monte Carlo error `.mcse`, the `.expected_loss` and `.problems`.

    Example:
        >>> draws = np.random.default_rng().uniform(size=100_000)
        >>> round(bd.estimate(draws, bd.loss.Linear(under=4, over=1)).value, 1)  # the 80% quantile
        0.8
    """
    if isinstance(loss, type) and loss in _RULES:
        raise ModelError(f"loss is the class {loss.__name__}. Call it to make a loss: bd.loss.{loss.__name__}(...).")
    if not callable(loss):
        known = ", ".join(f"bd.loss.{name}" for name in losses.__all__)
        raise ModelError(f"loss must be a function (theta, action), and is {loss!r}. Write one, or use {known}.")
    if is_distribution(draws):
        with float64():
            found = exact_estimate(KnownLaw(draws, circular), loss, _action)
        warn(found.problems)
        return found
    if isinstance(loss, losses.Intrinsic):
        draws = loss.theta_in(draws)
    site = read_draws(draws, circular=circular)
    with float64(needs_jax=False):
        action = _action(site, loss)
        expected, problems = _expected_loss(site, action)
    warn(problems)
    expected_loss = site.label(expected) if expected.shape == site.shape else float(expected)
    return Estimate(site.label(action.value), expected_loss, site.label(action.mcse), loss, problems)


def _action(site: DrawArray, loss: Loss) -> Action:
    rule = _RULES.get(type(loss), under_function)
    if site.origin is None or not isinstance(loss, losses.Absolute | losses.Linear | losses.Linex):
        return rule(site, loss)
    action = rule(replace(site, values=unwrapped(site.values, site.origin)), loss)
    return action._replace(value=wrap(action.value, site.origin))


def _expected_loss(site: DrawArray, action: Action) -> tuple[HostArray, tuple[Problem, ...]]:
    by_draw = action.losses.reshape(site.count, *action.losses.shape[2:])
    source = site.values if action.source is None else action.source
    if source.shape != action.losses.shape:  # a loss on the whole site grows with its farthest element
        source = np.abs(source - np.median(source, axis=(0, 1))).reshape(site.count, -1).max(axis=1)
    judged = by_draw if action.steepest is None else action.steepest.reshape(by_draw.shape)
    infinite = mean_looks_infinite(judged, source.reshape(by_draw.shape))
    expected = np.where(infinite, np.inf, by_draw.mean(axis=0))
    if not infinite.any():
        return expected, ()
    first = tuple(np.argwhere(infinite)[0])
    k = pareto_k(judged[(slice(None), *first)])
    which = f" for {infinite.sum()} of {infinite.size} elements, first {site.name_of(first)}"
    cause = (
        "the loss overflows, or would be infinite for a draw a little beyond these"
        if k == np.inf
        else f"the tail of the loss has Pareto k = {k:.2f}, and a mean needs k below 1"
    )
    message = (
        f"The expected loss looks infinite{which if first else ''}: {cause}. The action and its mcse may not settle "
        "with more draws. Use a loss that grows more slowly, or a bounded one."
    )
    return expected, (Problem("infinite_loss", message, [] if site.name is None else [str(site.name)]),)
