"""The loss, the squared error and the errors of each estimator on some data sets."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bayesdsl.numerics.arrays import HostArray, Shape
from bayesdsl.studies.rules.averages import Scores
from bayesdsl.studies.rules.bayes_rule import BayesActions, BayesRule
from bayesdsl.studies.rules.conditioning import Improved
from bayesdsl.studies.rules.functions import Data, Estimator, Losses


class Scorer:
    """Estimators go by their positions."""

    def __init__(
        self, estimators: Mapping[Any, Any], outcomes: list[str], shape: Shape, losses: Losses, bayes: BayesActions
    ) -> None:
        self.labels, self.width = list(estimators), 2 + int(np.prod(shape))
        self._given, self._outcomes, self._losses, self._bayes = list(estimators.values()), outcomes, losses, bayes
        self._rules = {
            k: Estimator(rule, shape, f"Estimator {label!r}")
            for k, (label, rule) in enumerate(estimators.items())
            if not isinstance(rule, BayesRule)
        }
        self.plain = [k for k in self._rules if not isinstance(self._given[k], Improved)]
        """Those that are cheap, and have no Monte Carlo error of their own."""

    @property
    def refits(self) -> bool:
        return len(self._rules) < len(self.labels)

    @property
    def draws_actions(self) -> bool:
        return any(rule.draws_actions for rule in self._rules.values())

    def errs_alike(self, data_recur: bool) -> HostArray:
        """By estimator: whether its own errors are the same in every batch of data sets."""
        return np.array([data_recur or isinstance(rule, Improved) for rule in self._given])

    def __call__(self, values: Data, truth: HostArray, weights: HostArray, seed: int) -> Scores:
        data = {name: values[name] for name in self._outcomes}
        figures = np.zeros((len(truth), len(self.labels), self.width))
        variance = np.zeros(figures.shape[1:])
        for k, rule in enumerate(self._given):
            if k in self.plain:
                figures[:, k] = self.of_plain(k, data, truth, seed)
                continue
            actions, errors, group = rule.with_errors(data) if k in self._rules else self._bayes(data)
            if k in self._rules:
                actions, errors = self._rules[k].shaped(actions), self._rules[k].shaped(errors)
            figures[:, k] = self._of_actions(k, truth, actions, checks=True)
            if errors.any():
                with np.errstate(invalid="ignore"):
                    moved = np.stack([self._of_actions(k, truth, actions + way * errors) for way in (1, -1)])
                    up, down = np.nan_to_num(moved - figures[:, k], posinf=0, neginf=0) * weights[:, None]
                # Rows of a group share their error. Noise also raises a convex loss, in every row alike.
                shifts = np.zeros((group.max() + 1, self.width))
                np.add.at(shifts, group, (up - down) / 2)
                variance[k] = (shifts**2).sum(axis=0) + ((up + down).sum(axis=0) / 2) ** 2
        return Scores(figures, variance)

    def of_plain(self, k: int, values: Data, truth: HostArray, seed: int, *, checks: bool = True) -> HostArray:
        """As (data set, figure). Without `checks`, figures may be NaN."""
        rule, data = self._rules[k], {name: values[name] for name in self._outcomes}
        choices, figures = (rule if checks else rule.unchecked)(data, seed), np.zeros((len(truth), self.width))
        for actions, chances in zip(*(np.moveaxis(each, 1, 0) for each in choices), strict=True):
            if (rows := np.flatnonzero(chances)).size:
                figures[rows] += chances[rows, None] * self._of_actions(k, truth[rows], actions[rows], checks=checks)
        return figures

    @np.errstate(over="ignore")
    def _of_actions(self, k: int, truth: HostArray, actions: HostArray, *, checks: bool = False) -> HostArray:
        errors, whose = (1.0 * actions - truth).reshape(len(truth), -1), f"the action of {self.labels[k]!r}"
        losses = self._losses.checked(truth, actions, whose) if checks else self._losses(truth, actions)
        return np.column_stack([losses, (errors**2).sum(axis=1), errors])
