"""The mean of some targets given some predictors, by ridge regression on as rich a basis as the data support."""

from collections.abc import Callable, Iterable

import numpy as np
import scipy
from scipy.special import ndtri, stdtrit

from bayesdsl.numerics.arrays import HostArray

MOST_PREDICTORS = 1000
FOLDS = 10
_MOST_TERMS = 400  # of each kind beyond the linear ones
_MOST_KNOTS = 24
_MOST_RADIAL = 160
_BATCHES = 40
_TARGETS_SCREENED = 3
_MOST_FITTED = 40_000
_PENALTIES = np.append(1e-13, np.geomspace(1e-9, 10, 11))

_Basis = Callable[[HostArray], HostArray]


def fold_of_each(count: int) -> HostArray:
    """Stretches of consecutive rows, since neighbours in a chain are alike."""
    return np.arange(count) * FOLDS // count


class Regression:
    """Of (row, target) on (row, predictor). Cross-validation chooses the basis and the ridge."""

    def __init__(self, predictors: HostArray, targets: HostArray, *, is_linear: bool = False) -> None:
        self._varies = np.ptp(predictors, axis=0) > 0
        x = predictors[:, self._varies]
        self._x_mean, self._range = x.mean(axis=0), np.ptp(x, axis=0)
        self._unit = ((x - self._x_mean) / self._range).std(axis=0)
        self._predictors, self._stride = predictors, 1 + len(predictors) // _MOST_FITTED
        x, y = self._standardised(predictors[:: self._stride]), targets[:: self._stride]
        self._bases = _bases(x, y) if not is_linear else [lambda x: x]
        terms = [basis(x) for basis in self._bases]
        design, sizes = np.hstack(terms), np.cumsum([each.shape[1] for each in terms])
        self._centre = design.mean(axis=0)
        self._spread = np.where(np.ptp(design, axis=0) > 0, design.std(axis=0), np.inf)
        self._mean, scale = y.mean(axis=0), np.abs(y).max() or 1
        folds = fold_of_each(len(predictors))[:: self._stride]
        self.error, weights = _best_weights(
            (design - self._centre) / self._spread, (y - self._mean) / scale, folds, sizes
        )
        """Held out, relative to that of the mean; it compares regressions of the same targets."""
        self._weights, self._bases = scale * weights, self._bases[: 1 + np.searchsorted(sizes, weights.shape[1])]

    def held_out(self) -> HostArray:
        """For each row, the prediction by a fit that left out its fold."""
        return self._predicted(self._predictors, self._weights)

    def in_sample(self, predictors: HostArray | None = None) -> HostArray:
        """The predictions by the mean of those fits, from these predictors or the fitted ones."""
        weights = np.broadcast_to(self._weights.mean(axis=0), self._weights.shape)
        return self._predicted(self._predictors if predictors is None else predictors, weights)

    def _standardised(self, predictors: HostArray) -> HostArray:
        return np.asarray((predictors[:, self._varies] - self._x_mean) / self._range / self._unit)

    def _predicted(self, predictors: HostArray, weights: HostArray) -> HostArray:
        folds, size, parts = fold_of_each(len(predictors)), weights.shape[1], []
        for fold in range(FOLDS):
            for rows in np.array_split(predictors[folds == fold], self._stride):
                design = np.hstack([basis(self._standardised(rows)) for basis in self._bases])[:, :size]
                parts.append((design - self._centre[:size]) / self._spread[:size] @ weights[fold] + self._mean)
        return np.concatenate(parts)


def best_regression(candidates: Iterable[HostArray], targets: HostArray, *, is_linear: bool = False) -> Regression:
    """On whichever set of predictors predicts best."""
    return min((Regression(each, targets, is_linear=is_linear) for each in candidates), key=lambda fit: fit.error)


def normal_scores(x: HostArray) -> HostArray:
    """Of each column."""
    return np.asarray(ndtri((scipy.stats.rankdata(x, axis=0) - 0.5) / len(x)))


def _bases(x: HostArray, y: HostArray) -> list[_Basis]:
    """Each adds to those before it: linear terms, products of pairs, linear splines, and Gaussian radial functions."""
    count, width = x.shape
    bases: list[_Basis] = [lambda x: x]
    if len(pairs := _pairs(x, y)):
        bases.append(lambda x: x[:, pairs[:, 0]] * x[:, pairs[:, 1]])
    if knots := min(_MOST_TERMS // max(width, 1), _MOST_KNOTS, count // 40):
        at = np.quantile(x, (np.arange(knots) + 0.5) / knots, axis=0, method="lower").T
        bases.append(lambda x: np.maximum(x[:, :, None] - at, 0).reshape(len(x), -1))
    if 1 < width <= _MOST_KNOTS:
        levels = np.linspace(0.005, 0.995, 41)
        quantiles = np.quantile(x, levels, axis=0).T

        def scores(x: HostArray) -> HostArray:
            return np.column_stack(
                [np.interp(own, each, ndtri(levels)) for own, each in zip(x.T, quantiles, strict=True)]
            )

        centres = scores(x[:: 1 + count // _MOST_RADIAL])
        bases.append(
            lambda x: np.exp(-scipy.spatial.distance.cdist(scores(x), centres, "sqeuclidean") / (width**2 / 4))
        )
    return bases


def _pairs(x: HostArray, y: HostArray) -> HostArray:
    """All of them; or, of too many, those whose products go with some target beyond doubt."""
    pairs = np.array(np.triu_indices(x.shape[1]))
    if x.shape[1] ** 2 < 2 * _MOST_TERMS:
        return pairs.T
    targets = (y - y.mean(axis=0)) / (np.abs(y).max() or 1)
    batches, z = np.array_split(np.arange(len(x)), _BATCHES), np.zeros(pairs.shape[1])
    for target in targets.T[np.argsort(targets.var(axis=0))[-_TARGETS_SCREENED:]]:
        sums = np.stack([((x[rows].T * target[rows]) @ x[rows])[*pairs] for rows in batches])
        z = np.maximum(z, np.abs(sums.mean(axis=0)) / (sums.std(axis=0, ddof=1) / _BATCHES**0.5 + 1e-300))
    best = np.argsort(-z)[:_MOST_TERMS]
    return np.asarray(pairs.T[best[z[best] > -stdtrit(_BATCHES - 1, 0.01 / len(z))]])


def _best_weights(design: HostArray, targets: HostArray, folds: HostArray, sizes: HostArray) -> tuple[float, HostArray]:
    """The least held-out error over the numbers of terms and the ridges, and its weights as (fold, term, target)."""
    parts = [(design[folds == fold], targets[folds == fold]) for fold in range(FOLDS)]
    grams, crosses = np.stack([x.T @ x for x, _ in parts]), np.stack([x.T @ y for x, y in parts])
    least, best = 0.0, np.zeros((FOLDS, 0, targets.shape[1]))
    for size in np.unique(sizes[sizes > 0]):
        gram, cross = grams[:, :size, :size], crosses[:, :size]
        eigenvalues, axes = np.linalg.eigh(gram.sum(axis=0) - gram)
        along = axes.mT @ (cross.sum(axis=0) - cross)
        for penalty in _PENALTIES * len(design):
            weights = axes @ (along / (np.abs(eigenvalues) + penalty)[..., None])
            if (error := float((weights * (gram @ weights - 2 * cross)).sum())) < least:
                least, best = error, weights
    return least, best
