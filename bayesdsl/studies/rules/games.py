"""The game between nature, who picks a prior on a grid, and the statistician, who picks a rule.

`chances` is (point, data set) throughout. A prior's Bayes risk bounds the game's value from below, and any rule's worst
risk bounds it from above.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.optimize import linprog, minimize

from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.studies.rules.functions import Losses, Randomised

_LEAST_WEIGHT = 1e-12
_RESTARTS, _STEPS = 4, 1000
_ROUNDS, _GAP = 150, 1e-6
_TIE_BREAK = 1e-9


class Solution(NamedTuple):
    prior: HostArray
    bayes_losses: HostArray
    """Of the prior's Bayes rule, as (point, data set)."""
    losses: HostArray
    """Of `rule`."""
    rule: Callable[[Array], Array | Randomised]
    """From the likelihood of one data set at each point, up to a constant."""


def under_squared_error(chances: HostArray, truth: HostArray, weights: HostArray) -> Solution:
    """The Bayes risk is smooth and concave in the prior, and its gradient is the Bayes rule's risk."""
    shape, centre = truth.shape[1:], truth.mean(axis=0).ravel()
    theta, weights = truth.reshape(len(truth), -1) - centre, weights.reshape(len(truth), -1)

    def means(prior: HostArray, likelihoods: Array) -> Array:
        weighted = prior[:, None] * weights
        return likelihoods.T @ (weighted * theta) / (likelihoods.T @ weighted + 1e-300)

    def risks(prior: HostArray) -> HostArray:
        actions = means(prior, chances)
        return np.asarray((weights * (chances @ actions**2 - 2 * theta * (chances @ actions) + theta**2)).sum(axis=1))

    def objective(mass: HostArray) -> tuple[float, HostArray]:
        """The Bayes risk grows in proportion to the mass, so a penalty on the total stands for the constraint."""
        slopes = risks(mass) / scale
        return mass.sum() ** 2 / 2 - mass @ slopes, mass.sum() - slopes

    prior = np.full(len(truth), 1 / len(truth))
    for _ in range(_RESTARTS):
        scale = prior @ risks(prior)
        if risks(prior).max() - scale <= _GAP * scale or scale <= 0:
            break
        options = {"maxiter": _STEPS, "ftol": 0, "gtol": 1e-10, "maxcor": 30}
        mass = minimize(objective, prior, jac=True, bounds=[(_LEAST_WEIGHT, None)] * len(prior), options=options).x
        prior = mass / mass.sum()
    pairs = zip(weights.T, theta.T, means(prior, chances).T, strict=True)
    losses = np.asarray(sum(weight[:, None] * (action - value[:, None]) ** 2 for weight, value, action in pairs))
    return Solution(prior, losses, losses, lambda likelihoods: (means(prior, likelihoods) + centre).reshape(shape))


def among_actions(chances: HostArray, truth: HostArray, actions: HostArray, loss: Losses, may_blend: bool) -> Solution:
    """A linear programme over mixtures of Bayes rules, to which each round adds the best reply to its dual prior.

    With `may_blend`, the mixture's mean action replaces it if that is no worse, as under any convex loss.
    """
    table = _table(loss, truth, actions)
    if not np.isfinite(table).all():
        point, action = np.argwhere(~np.isfinite(table))[0]
        raise ModelError(
            f"The loss is {table[point, action]} where the target is {truth[point]} and the action {actions[action]}. "
            "Keep the grid and actions= to where it is finite."
        )
    prior, priors, shares = _mixture(chances, table)

    def replies(priors: HostArray, likelihoods: Array) -> list[Array]:
        return [(likelihoods.T @ (each[:, None] * table)).argmin(axis=-1) for each in priors]

    def randomised(likelihoods: Array) -> Randomised:
        return Randomised(actions, jnp.zeros(len(actions)).at[jnp.array(replies(priors, likelihoods))].add(shares))

    def blended(likelihoods: Array) -> Array:
        return jnp.tensordot(shares, jnp.asarray(actions)[jnp.array(replies(priors, likelihoods))], 1)

    bayes_losses = table[:, replies(prior[None], chances)[0]]
    losses: Array = sum(share * table[:, reply] for share, reply in zip(shares, replies(priors, chances), strict=True))
    if may_blend:
        others = _table(loss, truth, np.asarray(blended(chances)))
        worst = (chances * losses).sum(axis=1).max()
        if (chances * others).sum(axis=1).max() <= worst + 1e-9 * abs(worst):
            return Solution(prior, bayes_losses, others, blended)
    return Solution(prior, bayes_losses, losses, randomised)


def _table(loss: Losses, truth: HostArray, actions: HostArray) -> HostArray:
    points, choices = np.indices((len(truth), len(actions))).reshape(2, -1)
    return loss(truth[points], actions[choices]).reshape(len(truth), -1)


def _mixture(chances: HostArray, table: HostArray) -> tuple[HostArray, HostArray, HostArray]:
    """The least favourable prior found; and the priors whose Bayes rules are mixed, with their shares."""
    count, rng = len(table), np.random.default_rng(0)
    best = dual = np.full(count, 1 / count)
    priors, risks, lower = [], [], -np.inf
    for _ in range(_ROUNDS):
        for pull in (1.0, 0.2):  # the dual alone swings widely from round to round
            prior = best + pull * (dual - best) + _TIE_BREAK * rng.random(count)
            priors.append(prior := prior / prior.sum())
            risks.append((chances * table[:, (chances.T @ (prior[:, None] * table)).argmin(axis=1)]).sum(axis=1))
            if prior @ risks[-1] > lower:
                best, lower = prior, prior @ risks[-1]
        scale = abs(risks[0]).max() or 1.0
        worst = np.eye(1, len(risks) + 1, len(risks))
        excess = np.column_stack([*risks, np.full(count, -scale)]) / scale
        bounds = [(0, None)] * len(risks) + [(None, None)]
        found = linprog(worst[0], excess, np.zeros(count), 1 - worst, [1.0], bounds)
        dual, shares = np.maximum(-found.ineqlin.marginals, 0), found.x[:-1]
        if found.fun * scale - lower <= _GAP * abs(lower):
            break
    is_used = shares > _LEAST_WEIGHT
    return best, np.array(priors)[is_used], shares[is_used] / shares[is_used].sum()
