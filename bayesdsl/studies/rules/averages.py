"""Averages of the estimators' losses and errors at one point, with their Monte Carlo errors."""

from typing import NamedTuple

import numpy as np

from bayesdsl.numerics.arrays import HostArray


class Scores(NamedTuple):
    """Of every estimator on a batch of data sets. The figures are the loss, the squared error, then each error."""

    figures: HostArray
    """As (data set, estimator, figure)."""
    refit_variance: HostArray
    """What the Monte Carlo error of refits adds to the weighted sum of the figures, as (estimator, figure)."""


class Averages(NamedTuple):
    mean: HostArray
    """As (estimator, figure)."""
    mcse: HostArray
    paired_mcse: HostArray
    """Of differences in loss, as (estimator, estimator)."""


def summed(scores: Scores, chances: HostArray) -> Averages:
    mean = np.tensordot(chances, scores.figures, 1)
    return _with_errors(mean, np.zeros(mean.shape), np.zeros((len(mean), len(mean))), scores.refit_variance)


class Running:
    """Takes batches in turn, so that memory does not grow with the replicates."""

    def __init__(self) -> None:
        self._own, self._gaps, self._refit_variance = _Moments(), _Moments(), np.zeros(())

    def add(self, scores: Scores) -> None:
        losses = scores.figures[:, :, 0]
        self._own.add(scores.figures)
        self._gaps.add(losses[:, :, None] - losses[:, None])
        self._refit_variance = self._refit_variance + scores.refit_variance

    def averages(self) -> Averages:
        own = self._own
        return _with_errors(own.total / own.count, own.variance, self._gaps.variance, self._refit_variance)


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


def _with_errors(mean: HostArray, variance: HostArray, paired: HostArray, refit: HostArray) -> Averages:
    between = (refit[:, :1] + refit[:, 0]) * (1 - np.eye(len(mean)))
    return Averages(mean, np.sqrt(variance + refit), np.sqrt(paired + between))
