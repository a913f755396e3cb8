"""`minimax`: the rule whose worst risk over a grid is least, and the least favourable prior (Wald, 1950).

It is a game between nature, who picks a prior on the grid, and the statistician, who picks a rule. A prior's Bayes risk
bounds the game's value from below, and any rule's worst risk bounds it from above. `chances` is (point, data set)
throughout.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from scipy.special import softmax

from bayesdsl.decision import loss as losses
from bayesdsl.errors import ModelError
from bayesdsl.graph.evaluate import evaluate
from bayesdsl.language.columns import to_array
from bayesdsl.language.model import Model
from bayesdsl.numerics.arrays import Array, HostArray, float64
from bayesdsl.numerics.quadrature import gauss_legendre
from bayesdsl.numerics.runtime import Remade
from bayesdsl.predictive.simulate import Simulator
from bayesdsl.sampling.options import chosen_seed
from bayesdsl.studies.design import Design
from bayesdsl.studies.estimators import ByRow, Data, Losses, Randomised, one_data_set, rows_of
from bayesdsl.studies.lattice import DEPTHS, Lattice, ancestry

_LEAST_WEIGHT = 1e-12
_RESTARTS, _STEPS = 4, 1000
_ROUNDS, _GAP = 150, 1e-6
_TIE_BREAK = 1e-9
_Method = Literal["summation", "quadrature", "simulation"]
_CELLS = 4_000_000
_DATA_SETS = (4_000, 100_000)
_NODES = (1_200, 40_000)
_NODES_A_PANEL = 4
_LOST_MASS = 1e-4
_MOST_SIMULATED_NUMBERS = 2**24
_MOST_POINTS = 5000
_ACTIONS = 501
_ERRORS = 3


def minimax(m: Model, loss: Any, *, target: str, grid: Any, actions: Any = None, seed: int | None = None) -> "Minimax":
    """The minimax rule over a grid of true values, with bounds on its worst risk and the least favourable prior.

    Args:
        m: The model. Its own priors play no part, and its data give only the shapes.
        loss: A function `(theta, action)`, such as `bd.loss.Quadratic()`.
        target: The site or deterministic quantity that is estimated.
        grid: Values of the target, or `{site: points}` for every unknown that the data depend on.
        actions: The only actions allowed, if there is such a list.
        seed: Fixes the data sets, where they are simulated.

    Returns:
        A `Minimax`, with the bounds `lower` and `upper`, the `rule`, its `risk` on the grid, and the `prior`.

    Example:
        >>> @bd.model
        ... def trials(n):
        ...     bd.observe("x", dist.Binomial(n, bd.sample("p", dist.Beta(1, 1))))
        >>> best = bd.minimax(trials(4), bd.loss.Quadratic(), target="p", grid=np.linspace(0, 1, 21))
        >>> print(round(best.upper, 4), best.rule({"x": 4}).round(2))
        0.0278 0.83
    """
    design, seed, summed = Design(m), chosen_seed(seed), Losses(loss)
    design.add_target(target)
    node, points = design.statements.quantities[target], _points(design, target, grid)
    with float64():
        truth = ByRow(lambda point: evaluate([node], point)[0])(points)
        found = _experiment(design, points, seed)
        if actions is None and isinstance(loss, losses.Quadratic | losses.Relative):
            solution = _under_squared_error(found.chances, truth, _weights(loss, truth))
        else:
            is_continuous = actions is None and truth.dtype.kind == "f" and not isinstance(loss, losses.ZeroOne)
            solution = _among_actions(
                found.chances, truth, _actions(actions, truth, is_continuous), summed, is_continuous
            )
    risks, residuals = found.means(solution.losses)
    bayes, bayes_residuals = found.means(solution.bayes_losses)
    errors, mcse = np.linalg.norm(residuals, axis=1), float(np.linalg.norm(solution.prior @ bayes_residuals))
    slack = found.lost_mass * abs(risks).max()
    lower, upper = solution.prior @ bayes - _ERRORS * mcse - slack, (risks + _ERRORS * errors).max() + slack
    again = functools.partial(_minimax_rule, m, loss, target=target, grid=grid, actions=actions, seed=seed)
    rule = Remade(_rule(design, found, solution), again)
    return Minimax(float(lower), float(upper), mcse, solution.prior, risks, rule, found.method, seed)


@dataclass(frozen=True, eq=False, repr=False)
class Minimax:
    """What `bd.minimax` returns.

    Attributes:
        lower: The Bayes risk of `prior`: no rule has a smaller worst risk.
        upper: The worst risk of `rule` on the grid.
        mcse: The Monte Carlo error of `lower`. Each bound has been widened by three of its own errors.
        prior: The least favourable weights on the grid.
        risk: The risk of `rule` at each point of the grid.
        rule: From `{observed site: value}` to the action, or to a `bd.Randomised`. It can be given to `bd.risk`.
        method: `"summation"`, `"quadrature"` or `"simulation"`.
        seed: The seed that repeats the result.
    """

    lower: float
    upper: float
    mcse: float
    prior: HostArray
    risk: HostArray
    rule: Callable[[Mapping[str, Any]], Any]
    method: _Method
    seed: int

    def __repr__(self) -> str:
        return (
            f"Minimax risk between {self.lower:.6g} and {self.upper:.6g}, by {self.method}; the least favourable prior "
            f"weighs {(self.prior > 1e-3 / len(self.prior)).sum()} of {len(self.prior)} points"
        )


class _Experiment(NamedTuple):
    """A finite stand-in for the study: some data sets, and the probability of each at every point of the grid."""

    chances: HostArray
    """As (point, data set). Each row adds up to 1."""
    method: _Method
    lost_mass: float
    """The most that a row was short of 1, or over it, before it was scaled."""
    log_likelihoods: Callable[[Mapping[str, Array]], Array]
    """Of one data set, at every point."""

    def means(self, losses: HostArray) -> tuple[HostArray, HostArray]:
        """The risk at each point, and each data set's part in its Monte Carlo error."""
        risks = (self.chances * losses).sum(axis=1)
        return risks, self.chances * (losses - risks[:, None]) if self.method == "simulation" else 0 * self.chances


def _experiment(design: Design, grid: Data, seed: int) -> _Experiment:
    lattice, points = Lattice(design.statements, design.outcomes), len(next(iter(grid.values())))
    numbers = sum(site.size for site in lattice.sites)

    def log_likelihoods(data: Mapping[str, Array]) -> Array:
        return jax.vmap(lambda point: lattice.density.of_one({**data, **point}))(grid)

    def tabulated(logs: HostArray, widths: HostArray, method: _Method) -> _Experiment | None:
        chances = np.exp(logs.T) * widths
        totals = chances.sum(axis=1, keepdims=True)
        lost = float(abs(totals - 1).max())
        return _Experiment(chances / totals, method, lost, log_likelihoods) if lost < _LOST_MASS else None

    logs_of = ByRow(log_likelihoods, points * numbers)
    wanted = min(int(np.clip(_CELLS // points, *_DATA_SETS)), max(_MOST_SIMULATED_NUMBERS // numbers, _DATA_SETS[0]))
    origins = np.arange(max(wanted // points, 2) * points) % points
    data = Simulator(design.body, design.statements, seed).run(rows_of(grid, origins), len(origins), design.outcomes)
    found = None
    if lattice.is_countable:
        states = lattice.spread(data, lambda values: logs_of(values).max(axis=1), DEPTHS[0], 2 * wanted)
        found = states and tabulated(logs_of(states[0]), np.ones(1), "summation")
    elif numbers == 1 and not (site := lattice.sites[0]).support.is_discrete:
        nodes, widths = _quadrature(data[site.name], int(np.clip(_CELLS // 40 // points, *_NODES)))
        found = tabulated(logs_of({site.name: nodes.reshape(-1, *site.shape)}), widths, "quadrature")
    if found:
        return found
    logs = logs_of(data)
    if not np.isfinite(logs.max(axis=1)).all():
        raise ModelError(
            "Some data simulated on the grid have no finite density. Keep the points of the grid away from the ends "
            "of each site's range."
        )
    chances = softmax(logs, axis=1).T  # importance weights, as the data come from an even mixture of the points
    return _Experiment(chances / chances.sum(axis=1, keepdims=True), "simulation", 0.0, log_likelihoods)


def _quadrature(sample: HostArray, count: int) -> tuple[HostArray, HostArray]:
    """Gauss-Legendre panels between the sample's quantiles, and ever wider ones outwards from near its ends."""
    edges = np.quantile(sample, np.linspace(0, 1, count // _NODES_A_PANEL))
    outwards = (edges[-1] - edges[0]) * np.geomspace(1e-9, 1e3, 60)
    even = np.linspace(edges[0], edges[-1], 50)
    edges = np.unique(np.concatenate([edges, even, edges[0] - outwards, edges[-1] + outwards, [0.0]]))
    nodes, weights = gauss_legendre(edges[:-1], edges[1:], _NODES_A_PANEL)
    return nodes.ravel(), weights.ravel()


class _Solution(NamedTuple):
    prior: HostArray
    bayes_losses: HostArray
    """Of the prior's Bayes rule, as (point, data set)."""
    losses: HostArray
    """Of `rule`."""
    rule: Callable[[Array], Array | Randomised]
    """From the likelihood of one data set at each point, up to a constant."""


def _under_squared_error(chances: HostArray, truth: HostArray, weights: HostArray) -> _Solution:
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
        gradient = risks(mass) / scale
        return mass.sum() ** 2 / 2 - mass @ gradient, mass.sum() - gradient

    prior = np.full(len(truth), 1 / len(truth))
    for _ in range(_RESTARTS):
        scale = prior @ risks(prior)
        if risks(prior).max() - scale <= _GAP * scale or scale <= 0:
            break
        options = {"maxiter": _STEPS, "ftol": 0, "gtol": 1e-10, "maxcor": 30}
        mass = scipy.optimize.minimize(
            objective, prior, jac=True, bounds=[(_LEAST_WEIGHT, None)] * len(prior), options=options
        ).x
        prior = mass / mass.sum()
    pairs = zip(weights.T, theta.T, means(prior, chances).T, strict=True)
    losses = np.asarray(sum(weight[:, None] * (action - value[:, None]) ** 2 for weight, value, action in pairs))
    return _Solution(prior, losses, losses, lambda likelihoods: (means(prior, likelihoods) + centre).reshape(shape))


def _among_actions(
    chances: HostArray, truth: HostArray, actions: HostArray, loss: Losses, may_blend: bool
) -> _Solution:
    """A linear programme over mixtures of Bayes rules, to which each round adds the best reply to its dual prior.

    With `may_blend`, the mixture's mean action replaces it if that is no worse, as under any convex loss.
    """
    table = _table(loss, truth, actions)
    if not np.isfinite(table).all():
        point, action = np.argwhere(~np.isfinite(table))[0]
        raise ModelError(
            f"The loss is {table[point, action]} where the target is {truth[point]} and the action is "
            f"{actions[action]}. Limit the grid and actions= to values at which the loss is finite."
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
            return _Solution(prior, bayes_losses, others, blended)
    return _Solution(prior, bayes_losses, losses, randomised)


def _table(loss: Losses, truth: HostArray, actions: HostArray) -> HostArray:
    points, choices = np.indices((len(truth), len(actions))).reshape(2, -1)
    return loss(truth[points], actions[choices]).reshape(len(truth), -1)


def _mixture(chances: HostArray, table: HostArray) -> tuple[HostArray, HostArray, HostArray]:
    """The least favourable prior found; and the priors whose Bayes rules are mixed, with their shares."""
    count, rng = len(table), np.random.default_rng(0)
    best = dual = np.full(count, 1 / count)
    priors, risks, lower = [], [], -np.inf
    for _ in range(_ROUNDS):
        for share in (1.0, 0.2):  # the dual alone swings widely from round to round
            prior = best + share * (dual - best) + _TIE_BREAK * rng.random(count)
            priors.append(prior := prior / prior.sum())
            risks.append((chances * table[:, (chances.T @ (prior[:, None] * table)).argmin(axis=1)]).sum(axis=1))
            if prior @ risks[-1] > lower:
                best, lower = prior, prior @ risks[-1]
        scale = abs(risks[0]).max() or 1.0
        worst = np.eye(1, len(risks) + 1, len(risks))
        excess = np.column_stack([*risks, np.full(count, -scale)]) / scale
        bounds = [(0, None)] * len(risks) + [(None, None)]
        found = scipy.optimize.linprog(worst[0], excess, np.zeros(count), 1 - worst, [1.0], bounds)
        dual, shares = np.maximum(-found.ineqlin.marginals, 0), found.x[:-1]
        if found.fun * scale - lower <= _GAP * abs(lower):
            break
    is_used = shares > _LEAST_WEIGHT
    return best, np.array(priors)[is_used], shares[is_used] / shares[is_used].sum()


def _minimax_rule(m: Model, loss: Any, **arguments: Any) -> Callable[[Mapping[str, Any]], Any]:
    return minimax(m, loss, **arguments).rule


def _points(design: Design, target: str, grid: Any) -> dict[str, HostArray]:
    by_site = grid if isinstance(grid, Mapping) else {target: grid}
    wanted = [*design.outcomes, *design.statements.quantities[target].reads]
    if unfixed := [name for name in ancestry(design.statements, wanted, by_site) if name in design.unknowns]:
        raise ModelError(
            f"The risk depends on {unfixed}, for which the grid has no values. Give grid={{site: points}} with each "
            "of these sites, or hold them constant with bd.fix."
        )
    if not set(design.outcomes).isdisjoint(design.statements.quantities[target].reads):
        raise ModelError(f"The target '{target}' depends on the data. Give one that depends on the unknowns alone.")
    if (count := max(len(np.atleast_1d(each)) for each in by_site.values())) > _MOST_POINTS:
        raise ModelError(f"The grid has {count:,} points, and the limit is {_MOST_POINTS:,}. Give a coarser one.")
    points = design.points(by_site)
    return {name: np.stack([point[name] for point in points]) for name in by_site}


def _weights(loss: Any, truth: HostArray) -> HostArray:
    weight = (lambda theta: theta**-2.0) if isinstance(loss, losses.Relative) else loss.weight or np.ones_like
    weights = np.array([np.broadcast_to(weight(1.0 * each), each.shape) for each in truth], float)
    if not (is_sound := np.isfinite(weights) & (weights >= 0)).all():
        raise ModelError(
            f"The loss has the weight {weights[~is_sound][0]} where the target is {truth[~is_sound][0]}. Limit the "
            "grid to values at which the weight is finite and not negative."
        )
    return weights


def _actions(given: Any, truth: HostArray, is_continuous: bool) -> HostArray:
    if given is not None:
        if not np.ndim(given) or not len(given):
            raise ModelError(f"actions= must list at least one action; got {given!r}.")
        return to_array("actions", given)
    if not is_continuous:
        return np.unique(truth, axis=0)
    if truth[0].size > 1:
        raise ModelError("For a vector target, use bd.loss.Quadratic(), or list the possible actions in actions=.")
    return np.union1d(truth, np.linspace(truth.min(), truth.max(), _ACTIONS)).reshape(-1, *truth.shape[1:])


def _rule(design: Design, found: _Experiment, solution: _Solution) -> Callable[[Mapping[str, Any]], Any]:
    log_likelihoods, act = found.log_likelihoods, solution.rule

    def rule(data: Mapping[str, Any]) -> Any:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(dict(data))):
            return act(jax.nn.softmax(log_likelihoods(data)))
        with float64():
            logs = log_likelihoods(one_data_set(design, data))
            if not jnp.isfinite(logs.max()):
                raise ModelError(f"No point of the grid can give the data {dict(data)}. Check them, or widen the grid.")
            return jax.tree.map(lambda each: np.asarray(each)[()], act(jax.nn.softmax(logs)))

    return rule
