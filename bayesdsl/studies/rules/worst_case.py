"""`minimax`: the rule whose worst risk over a grid is least."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesdsl.decision import loss as losses
from bayesdsl.errors import ModelError
from bayesdsl.graph.evaluate import evaluate
from bayesdsl.language.columns import to_array
from bayesdsl.language.model import Model
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.numerics.remade import Remade
from bayesdsl.sampling.options import chosen_seed
from bayesdsl.studies.design import Design
from bayesdsl.studies.rules.functions import ByRow, Losses, one_data_set
from bayesdsl.studies.rules.games import Solution, among_actions, under_squared_error
from bayesdsl.studies.rules.lattice import ancestry
from bayesdsl.studies.rules.likelihoods import Experiment, Method, experiment

_MOST_POINTS = 5000
_ACTIONS = 501
_ERRORS = 3


@dataclass(frozen=True, eq=False, repr=False)
class Minimax:
    lower: float
    """The Bayes risk of `prior`: no rule has a smaller worst risk."""
    upper: float
    """The worst risk of `rule` on the grid."""
    mcse: float
    """Where the data were simulated, the bounds have been widened by three of their errors. This is the lower's."""
    prior: HostArray
    """The least favourable weights on the grid."""
    risk: HostArray
    """Of `rule`, at each point of the grid."""
    rule: Callable[[Mapping[str, Any]], Any]
    """From `{observed site: value}` to the action, or to a `bd.Randomised`. It can be given to `bd.risk`."""
    method: Method
    seed: int

    def __repr__(self) -> str:
        return (
            f"Minimax risk between {self.lower:.6g} and {self.upper:.6g}, by {self.method}; the least favourable prior "
            f"weighs {(self.prior > 1e-3 / len(self.prior)).sum()} of {len(self.prior)} points"
        )


def minimax(m: Model, loss: Any, *, target: str, grid: Any, actions: Any = None, seed: int | None = None) -> Minimax:
    """Bounds on the least worst risk, with the rule and the least favourable prior that give them.

    `grid` holds values of the target, or is `{site: points}` for every unknown that the data depend on. `actions` lists
    the only actions allowed. The model's own priors play no part.
    """
    design, seed, summed = Design(m), chosen_seed(seed), Losses(loss)
    design.check_target(target)
    node, points = design.statements.quantities[target], _points(design, target, grid)
    with float64():
        truth = ByRow(lambda point: evaluate([node], point)[0])(points)
        found = experiment(design, points, seed)
        if actions is None and isinstance(loss, losses.Quadratic | losses.Relative):
            solution = under_squared_error(found.chances, truth, _weights(loss, truth))
        else:
            is_free = actions is None and truth.dtype.kind == "f" and not isinstance(loss, losses.ZeroOne)
            solution = among_actions(found.chances, truth, _actions(actions, truth, is_free), summed, is_free)
    risks, errors = _risks(found, solution.losses)
    bayes = (found.chances * solution.bayes_losses).sum(axis=1)
    parts = solution.prior @ (found.chances * (solution.bayes_losses - bayes[:, None]))
    mcse = float(np.linalg.norm(parts)) * (found.method == "simulation")
    slack = found.lost_mass * abs(risks).max()
    lower, upper = solution.prior @ bayes - _ERRORS * mcse - slack, (risks + _ERRORS * errors).max() + slack
    again = functools.partial(_minimax_rule, m, loss, target=target, grid=grid, actions=actions, seed=seed)
    rule = Remade(_rule(design, found, solution), again)
    return Minimax(float(lower), float(upper), mcse, solution.prior, risks, rule, found.method, seed)


def _minimax_rule(m: Model, loss: Any, **arguments: Any) -> Callable[[Mapping[str, Any]], Any]:
    return minimax(m, loss, **arguments).rule


def _points(design: Design, target: str, grid: Any) -> dict[str, HostArray]:
    by_site = grid if isinstance(grid, Mapping) else {target: grid}
    wanted = [*design.outcomes, *design.statements.quantities[target].reads]
    if loose := [name for name in ancestry(design.statements, wanted, by_site) if name in design.unknowns]:
        raise ModelError(
            f"The risk depends on {loose}, which the grid leaves open. Give grid={{site: points}} for each such site, "
            "or hold them with bd.fix."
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
            f"The loss has the weight {weights[~is_sound][0]} where the target is {truth[~is_sound][0]}. Keep the grid "
            "to where it is finite and not negative."
        )
    return weights


def _actions(given: Any, truth: HostArray, is_free: bool) -> HostArray:
    if given is not None:
        if not np.ndim(given) or not len(given):
            raise ModelError(f"actions= must list at least one action; got {given!r}.")
        return to_array("actions", given)
    if not is_free:
        return np.unique(truth, axis=0)
    if truth[0].size > 1:
        raise ModelError("For a vector target, use bd.loss.Quadratic(), or list the possible actions in actions=.")
    return np.union1d(truth, np.linspace(truth.min(), truth.max(), _ACTIONS)).reshape(-1, *truth.shape[1:])


def _risks(found: Experiment, table: HostArray) -> tuple[HostArray, HostArray]:
    risks = (found.chances * table).sum(axis=1)
    return risks, np.linalg.norm(found.chances * (table - risks[:, None]), axis=1) * (found.method == "simulation")


def _rule(design: Design, found: Experiment, solution: Solution) -> Callable[[Mapping[str, Any]], Any]:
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
