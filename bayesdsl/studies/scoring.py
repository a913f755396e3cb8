"""The loss, the squared error and the errors of each estimator on some data sets, and their Monte Carlo averages."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bayesdsl.numerics.arrays import HostArray, Shape
from bayesdsl.studies.estimators import BayesActions, Data, Estimator, Losses
from bayesdsl.studies.rao_blackwell import RaoBlackwell

_MOST_KEPT = 2**22


class Scores(NamedTuple):
    """Of every estimator on a batch of data sets. The figures are the loss, the squared error, then each error."""

    figures: HostArray
    """As (data set, estimator, figure)."""
    own_variance: HostArray
    """What the estimators' own Monte Carlo errors add to the weighted sum of the figures, as (estimator, figure)."""


class Averages(NamedTuple):
    mean: HostArray
    """As (estimator, figure)."""
    mcse: HostArray
    paired_mcse: HostArray
    """Of differences in loss, as (estimator, estimator)."""

    def mark_infinite(self, estimator: int, means: HostArray) -> None:
        """Take those of an estimator's `means` that are infinite or undefined. They have no error."""
        is_marked = ~np.isfinite(means)
        self.mean[estimator, is_marked], self.mcse[estimator, is_marked] = means[is_marked], 0
        if is_marked[0]:
            self.paired_mcse[estimator] = self.paired_mcse[:, estimator] = 0


class Scorer:
    """Estimators go by their positions."""

    def __init__(
        self,
        estimators: Mapping[Any, Any],
        outcomes: list[str],
        shape: Shape,
        losses: Losses,
        bayes: Mapping[int, BayesActions],
    ) -> None:
        self.labels, self.width = list(estimators), 2 + int(np.prod(shape))
        self._given, self._outcomes, self._losses, self._bayes = list(estimators.values()), outcomes, losses, bayes
        self._rules = {
            k: Estimator(rule, shape, f"Estimator {label!r}")
            for k, (label, rule) in enumerate(estimators.items())
            if k not in bayes
        }
        self.plain = [k for k in self._rules if not isinstance(self._given[k], RaoBlackwell)]
        """Those that are cheap, and have no Monte Carlo error of their own."""

    @property
    def refits(self) -> bool:
        return len(self._rules) < len(self.labels)

    @property
    def draws_actions(self) -> bool:
        return any(rule.draws_actions for rule in self._rules.values())

    def errors_recur(self, data_recur: bool) -> HostArray:
        """By estimator: whether its own errors are the same in every batch of data sets."""
        return np.array([data_recur or isinstance(rule, RaoBlackwell) for rule in self._given])

    def __call__(self, values: Data, truth: HostArray, weights: HostArray, seed: int) -> Scores:
        data = {name: values[name] for name in self._outcomes}
        figures = np.zeros((len(truth), len(self.labels), self.width))
        variance = np.zeros(figures.shape[1:])
        for k, rule in enumerate(self._given):
            if k in self.plain:
                figures[:, k] = self.of_plain(k, data, truth, seed)
                continue
            actions, errors, group = rule.with_errors(data) if k in self._rules else self._bayes[k](data)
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


@np.errstate(invalid="ignore", over="ignore")
def summed(scores: Scores, chances: HostArray) -> Averages:
    mean = np.tensordot(chances, scores.figures, 1)
    return _with_errors(mean, np.zeros(mean.shape), np.zeros((len(mean), len(mean))), scores.own_variance)


class RunningAverages:
    """Takes batches in turn, so that memory does not grow with the replicates."""

    def __init__(self, errors_recur: HostArray) -> None:
        """`errors_recur` marks the estimators whose own errors recur in every batch, and so do not average out."""
        self._own, self._differences, self._errors_recur = _Moments(), _Moments(), errors_recur[:, None]
        self._variances: list[HostArray] = []
        self._kept: list[HostArray] = []

    @np.errstate(invalid="ignore", over="ignore")
    def add(self, scores: Scores) -> None:
        losses = scores.figures[:, :, 0]
        self._own.add(scores.figures)
        self._differences.add(losses[:, :, None] - losses[:, None])
        self._variances.append(scores.own_variance)
        if sum(each.size for each in self._kept) < _MOST_KEPT:
            self._kept.append(scores.figures)

    def first_figures(self, estimator: int) -> HostArray:
        return np.concatenate([each[:, estimator] for each in self._kept])

    def averages(self) -> Averages:
        own, variances = self._own, np.array(self._variances)
        added = np.where(self._errors_recur, np.sqrt(variances).sum(axis=0) ** 2, variances.sum(axis=0))
        return _with_errors(own.total / own.count, own.variance, self._differences.variance, added)


class _Moments:
    def __init__(self) -> None:
        self.count, self.total, self._squares = 0, np.zeros(()), np.zeros(())

    def add(self, values: HostArray) -> None:
        mean, count = values.mean(axis=0), len(values)
        shift = (mean - self.total / max(self.count, 1)) ** 2 * self.count * count / (self.count + count)
        self._squares = self._squares + ((values - mean) ** 2).sum(axis=0) + shift
        self.count, self.total = self.count + count, self.total + count * mean

    @property
    def variance(self) -> HostArray:
        """Of the mean."""
        return self._squares / (self.count * (self.count - 1))


def _with_errors(mean: HostArray, variance: HostArray, paired: HostArray, added: HostArray) -> Averages:
    between = (added[:, :1] + added[:, 0]) * (1 - np.eye(len(mean)))
    return Averages(mean, np.sqrt(variance + added), np.sqrt(paired + between))
