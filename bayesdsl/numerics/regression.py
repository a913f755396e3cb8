"""The mean of some targets given some predictors, by ridge regression on as rich a basis as the data support."""

from collections.abc import Callable

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import ndtri

from bayesdsl.numerics.arrays import HostArray

MOST_PREDICTORS = 1000
FOLDS = 10
_MOST_TERMS = 400  # of each kind beyond the linear ones
_MOST_KNOTS = 24
_MOST_BUMPS = 160
_MOST_FITTED = 40_000
_RIDGES = np.geomspace(1e-9, 10, 11)

Basis = Callable[[HostArray], HostArray]


def fold_of_each(count: int) -> HostArray:
    """Stretches of consecutive rows, since neighbours in a chain are alike."""
    return np.arange(count) * FOLDS // count


def held_out_predictions(predictors: HostArray, targets: HostArray) -> HostArray:
    """For each row of (row, predictor), the prediction of (row, target) by a fit that left out its fold."""
    predictors = _standardised(predictors[:, np.ptp(predictors, axis=0) > 0])
    stride, folds = 1 + len(predictors) // _MOST_FITTED, fold_of_each(len(predictors))
    x, y = predictors[::stride], targets[::stride] / (np.abs(targets).max() or 1)
    bases = _bases(x)
    terms = [basis(x) for basis in bases]
    design = np.hstack(terms)
    centre, spread = design.mean(axis=0), np.where(np.ptp(design, axis=0) > 0, design.std(axis=0), np.inf)
    sizes = np.unique(np.cumsum([each.shape[1] for each in terms]))
    weights = _best_weights((design - centre) / spread, y - y.mean(axis=0), folds[::stride], sizes)
    predicted = np.empty(targets.shape)
    for rows in np.array_split(np.arange(len(predictors)), FOLDS * stride):
        design = (np.hstack([basis(predictors[rows]) for basis in bases]) - centre) / spread
        for fold in np.unique(folds[rows]):
            own = folds[rows] == fold
            predicted[rows[own]] = design[own, : weights.shape[1]] @ weights[fold] + y.mean(axis=0)
    return predicted


def _standardised(x: HostArray) -> HostArray:
    x = x - x.mean(axis=0)
    x /= np.abs(x).max(axis=0)
    return np.asarray(x / x.std(axis=0))


def _bases(x: HostArray) -> list[Basis]:
    """Each adds to those before it: lines, products of pairs, broken lines, and bumps for any other interaction."""
    count, width = x.shape
    bases: list[Basis] = [lambda x: x]
    if 0 < width**2 < 2 * _MOST_TERMS:
        pairs = np.array(np.triu_indices(width)).T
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

        centres = scores(x[:: 1 + count // _MOST_BUMPS])
        bases.append(lambda x: np.exp(-cdist(scores(x), centres, "sqeuclidean") / (width**2 / 4)))
    return bases


def _best_weights(design: HostArray, targets: HostArray, folds: HostArray, sizes: HostArray) -> HostArray:
    """As (fold, term, target), for the number of terms and the ridge with the least held-out error."""
    parts = [(design[folds == fold], targets[folds == fold]) for fold in range(FOLDS)]
    grams, pulls = np.stack([x.T @ x for x, _ in parts]), np.stack([x.T @ y for x, y in parts])
    least, best = 0.0, np.zeros((FOLDS, 0, targets.shape[1]))
    for size in sizes[sizes > 0]:
        gram, pull = grams[:, :size, :size], pulls[:, :size]
        strengths, axes = np.linalg.eigh(gram.sum(axis=0) - gram)
        along = axes.mT @ (pull.sum(axis=0) - pull)
        for ridge in _RIDGES * len(design):
            weights = axes @ (along / (np.abs(strengths) + ridge)[..., None])
            if (error := float((weights * (gram @ weights - 2 * pull)).sum())) < least:
                least, best = error, weights
    return best
