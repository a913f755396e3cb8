"""`risk`: the expected loss of estimators over the data that a model can give."""

import math
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from bayesdsl.errors import FitWarning, ModelError
from bayesdsl.graph.evaluate import evaluate
from bayesdsl.language.model import Model
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.results.fit import labelled
from bayesdsl.sampling.options import chosen_seed, whole_number
from bayesdsl.studies.design import Design
from bayesdsl.studies.rules.averages import Averages, Running, Scores, summed
from bayesdsl.studies.rules.bayes_rule import BayesActions, BayesRule
from bayesdsl.studies.rules.functions import ByRow, Data, Estimator, Losses, rows_of
from bayesdsl.studies.rules.lattice import DEPTHS, MOST_STATES, PILOT, Lattice, ancestry, with_point
from bayesdsl.studies.rules.result import Risk

_NUMBERS_AT_ONCE = 2**22
_STATES_IN_ALL = 2**22
_RIM_SHARES = (1e-6, 1e-4)  # of the risk, from the rarest data listed: what is aimed for, and what will do


def risk(
    m: Model,
    estimators: Mapping[Any, Any],
    loss: Any,
    *,
    target: str,
    at: Mapping[str, Any] | None = None,
    replicates: int = 10_000,
    seed: int | None = None,
    device: Any = "auto",
    progress: bool | Literal["auto"] = "auto",
) -> Risk:
    """The risk, bias and mean squared error of each estimator of `target`, at each point of `at`.

    An estimator is a function of `{observed site: value}`, or `bd.BayesRule()`. Sites that `at` leaves out are drawn
    from their priors, so `at=None` gives the integrated risk. Few and discrete data are summed over, not simulated.
    """
    design, seed, replicates = Design(m), chosen_seed(seed), whole_number("replicates", replicates, 2)
    design.check_target(target)
    points = design.points(at)
    if not isinstance(estimators, Mapping) or not estimators:
        raise ModelError(
            f"estimators maps labels to rules, as in {{'mean': lambda data: data['x'].mean()}}; got {estimators!r}."
        )
    with float64():
        bayes = BayesActions(design, target, loss, replicates, seed=seed, device=device, progress=progress)
        study = _Study(design, estimators, Losses(loss), target, bayes, replicates, seed)
        exact = study.by_summation(points)
        found = exact or [study.by_simulation(point) for point in points]
    problems = (*study.problems, *(bayes.refitter.problems if bayes.refitter else ()))
    for problem in problems:
        warnings.warn(problem, FitWarning, stacklevel=2)
    return Risk(
        **_labelled(found, design, target, list(estimators), points),
        target=target,
        loss=loss,
        at=tuple(points[0]),
        method="summation" if exact else "simulation",
        seed=seed,
        unconverged=bayes.refitter.unconverged if bayes.refitter else 0,
        problems=problems,
    )


class _Study:
    def __init__(
        self,
        design: Design,
        estimators: Mapping[Any, Any],
        losses: Losses,
        target: str,
        bayes: BayesActions,
        replicates: int,
        seed: int,
    ) -> None:
        self._design, self._losses, self._target, self._bayes = design, losses, target, bayes
        self._replicates, self._seed, self._node = replicates, seed, design.statements.quantities[target]
        self._rules = {
            label: None if isinstance(rule, BayesRule) else Estimator(rule, self._node.shape, f"Estimator {label!r}")
            for label, rule in estimators.items()
        }
        self.problems: list[str] = []

    def by_summation(self, points: list[dict[str, HostArray]]) -> list[Averages] | None:
        """None unless every point can be summed."""
        statements, found = self._design.statements, []
        names = ancestry(statements, [*self._design.outcomes, *self._node.reads], points[0])
        lattice, truth = Lattice(statements, names), ByRow(lambda values: evaluate([self._node], values)[0])
        if not lattice.is_countable:
            return None
        most = min(MOST_STATES, _STATES_IN_ALL // len(points), 8 * _NUMBERS_AT_ONCE // self._figures)
        most = min(most, max(self._replicates, PILOT)) if None in self._rules.values() else most
        for point in points:
            pilot = self._design.simulated(point, PILOT, self._seed, names)
            averages, share = None, np.inf
            for depth in DEPTHS:
                if share <= _RIM_SHARES[0] or (states := lattice.at(point, pilot, depth, most)) is None:
                    break
                scores = self._scores(states.values, truth(with_point(states.values, point)), states.chances, 0)
                parts = states.chances[:, None] * np.abs(scores.figures[:, :, 0])
                share = np.nan_to_num(parts[states.is_rim].sum(axis=0) / parts.sum(axis=0)).max()
                averages = summed(scores, states.chances)
            if averages is None or any(rule and rule.draws_actions for rule in self._rules.values()):
                return None
            found.append(averages)
            if share > _RIM_SHARES[1]:
                self.problems.append(
                    "Very rare data carry much of the risk, and the sum over them did not settle. The risk may be "
                    "infinite, or well above this simulated figure."
                )
                return None
        return found

    def by_simulation(self, point: Data) -> Averages:
        design, running = self._design, Running()
        numbers = self._figures + len(self._rules) ** 2
        numbers += sum(design.statements.sites[name].size for name in design.outcomes)
        size = math.ceil(self._replicates / math.ceil(self._replicates * numbers / _NUMBERS_AT_ONCE))
        firsts = range(0, self._replicates, size)
        for first, seed in zip(firsts, np.random.SeedSequence(self._seed).generate_state(len(firsts)), strict=True):
            count = min(size, self._replicates - first)
            values = rows_of(design.simulated(point, size, int(seed), [*design.outcomes, self._target]), slice(count))
            running.add(self._scores(values, values[self._target], np.full(count, 1 / self._replicates), int(seed)))
        return running.averages()

    @property
    def _figures(self) -> int:
        return len(self._rules) * (2 + self._node.size)

    def _scores(self, values: Data, truth: HostArray, weights: HostArray, seed: int) -> Scores:
        data = {name: values[name] for name in self._design.outcomes}
        figures = np.zeros((len(truth), len(self._rules), 2 + self._node.size))
        variance = np.zeros(figures.shape[1:])
        for k, (label, rule) in enumerate(self._rules.items()):
            if rule is None:
                actions, errors, group = self._bayes(data)
                figures[:, k] = self._of_actions(truth, actions, label)
                # Rows that share a fit share its error.
                shifts = np.zeros((group.max() + 1, figures.shape[2]))
                moved = self._of_actions(truth, actions + errors, label) if errors.any() else figures[:, k]
                np.add.at(shifts, group, np.nan_to_num(moved - figures[:, k], posinf=0, neginf=0) * weights[:, None])
                variance[k] = (shifts**2).sum(axis=0)
                continue
            for actions, chances in zip(*(np.moveaxis(each, 1, 0) for each in rule(data, seed)), strict=True):
                if (rows := np.flatnonzero(chances)).size:
                    figures[rows, k] += chances[rows, None] * self._of_actions(truth[rows], actions[rows], label)
        return Scores(figures, variance)

    def _of_actions(self, truth: HostArray, actions: HostArray, label: Any) -> HostArray:
        errors = (1.0 * actions - truth).reshape(len(truth), -1)
        losses = self._losses.checked(truth, actions, f"the action of {label!r}")
        return np.column_stack([losses, (errors**2).sum(axis=1), errors])


def _labelled(
    found: list[Averages], design: Design, target: str, labels: list[Any], points: list[dict[str, HostArray]]
) -> dict[str, Any]:
    mean, mcse, paired = (np.stack(each, axis=-2) for each in zip(*found, strict=True))
    scalars = {name: np.array([each[name] for each in points]) for name, value in points[0].items() if not value.ndim}
    varying = [name for name in points[0] if any((each[name] != points[0][name]).any() for each in points)]
    setting = varying or list(points[0])
    index = pd.Index(labels, tupleize_cols=False)
    coords = {
        **{name: ("point", each) for name, each in scalars.items()},
        "estimator": ("estimator", index),
        "point": scalars[setting[0]] if len(setting) == 1 and setting[0] in scalars else np.arange(len(points)),
    }
    dims, shape = ("estimator", "point"), (*mean.shape[:2], *design.statements.quantities[target].shape)
    arrays = {"paired_mcse": xr.DataArray(paired.swapaxes(1, 2), dims=("estimator", "rival", "point"))}
    for names, figures in ((("risk", "mse", "bias"), mean), (("mcse", "mse_mcse", "bias_mcse"), mcse)):
        arrays |= {name: xr.DataArray(figures[..., k], dims=dims) for k, name in enumerate(names[:2])}
        arrays[names[2]] = labelled({target: figures[..., 2:].reshape(shape)}, design.statements, dims)[target]
    arrays["paired_mcse"].coords["rival"] = ("rival", index)
    return {name: each.assign_coords(coords).rename(name) for name, each in arrays.items()}
