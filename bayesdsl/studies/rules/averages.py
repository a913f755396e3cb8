"""Averages of the estimators' losses and errors at one point, with their Monte Carlo errors."""

from typing import NamedTuple

import numpy as np

from bayesdsl.numerics.arrays import HostArray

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


@np.errstate(invalid="ignore", over="ignore")
def summed(scores: Scores, chances: HostArray) -> Averages:
    mean = np.tensordot(chances, scores.figures, 1)
    return _with_errors(mean, np.zeros(mean.shape), np.zeros((len(mean), len(mean))), scores.own_variance)


class Running:
    """Takes batches in turn, so that memory does not grow with the replicates."""

    def __init__(self, errs_alike: HostArray) -> None:
        """`errs_alike` marks the estimators whose own errors recur in every batch, and so do not average out."""
        self._own, self._gaps, self._errs_alike = _Moments(), _Moments(), errs_alike[:, None]
        self._variances: list[HostArray] = []
        self._kept: list[HostArray] = []

    @np.errstate(invalid="ignore", over="ignore")
    def add(self, scores: Scores) -> None:
        losses = scores.figures[:, :, 0]
        self._own.add(scores.figures)
        self._gaps.add(losses[:, :, None] - losses[:, None])
        self._variances.append(scores.own_variance)
        if sum(each.size for each in self._kept) < _MOST_KEPT:
            self._kept.append(scores.figures)

    def first_figures(self, estimator: int) -> HostArray:
        return np.concatenate([each[:, estimator] for each in self._kept])

    def averages(self) -> Averages:
        own, variances = self._own, np.array(self._variances)
        added = np.where(self._errs_alike, np.sqrt(variances).sum(axis=0) ** 2, variances.sum(axis=0))
        return _with_errors(own.total / own.count, own.variance, self._gaps.variance, added)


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
