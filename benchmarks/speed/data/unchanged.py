"""Generated data for the models that were written for NumPyro."""

import numpy as np
from numpy.random import Generator
from scipy.special import expit

from benchmarks.speed.jobs import Data


def shrinkage(rng: Generator) -> Data:
    X = _predictors(rng, 2000, 50)
    return {"X": X, "y": rng.normal(1 + X @ rng.normal(0, 0.3, 50))}


def crossed(rng: Generator) -> Data:
    rows, subjects, items = 10_000, 200, 100
    subject, item = _unequal_groups(rng, rows, subjects), _unequal_groups(rng, rows, items)
    mean = 2 + rng.normal(0, 0.7, subjects)[subject] + rng.normal(0, 0.4, items)[item]
    return {"subject": subject, "subjects": subjects, "item": item, "items": items, "y": rng.normal(mean)}


def beta_binomial(rng: Generator) -> Data:
    trials = rng.integers(10, 100, 1000)
    return {"trials": trials, "y": rng.binomial(trials, rng.beta(4, 12, 1000))}


def poisson(rng: Generator) -> Data:
    X = _predictors(rng, 2000, 30)
    return {"X": X, "y": rng.poisson(np.exp(0.5 + X @ rng.normal(0, 0.1, 30)))}


def logistic(rng: Generator) -> Data:
    X = _predictors(rng, 2000, 30)
    return {"X": X, "y": rng.binomial(1, expit(-0.5 + X @ rng.normal(0, 0.3, 30)))}


def hier_logistic(rng: Generator) -> Data:
    X, group = _predictors(rng, 3000, 5), _unequal_groups(rng, 3000, 100)
    logits = rng.normal(-0.5, 0.8, 100)[group] + X @ rng.normal(0, 0.5, 5)
    return {"X": X, "group": group, "groups": 100, "y": rng.binomial(1, expit(logits))}


def hier_poisson(rng: Generator) -> Data:
    X, group = _predictors(rng, 3000, 5), _unequal_groups(rng, 3000, 100)
    log_rate = rng.normal(0.5, 0.6, 100)[group] + X @ rng.normal(0, 0.2, 5)
    return {"X": X, "group": group, "groups": 100, "y": rng.poisson(np.exp(log_rate))}


def robust(rng: Generator) -> Data:
    X = _predictors(rng, 1000, 8)
    return {"X": X, "y": 1 + X @ rng.normal(size=8) + 0.7 * rng.standard_t(3, 1000)}


def growth(rng: Generator) -> Data:
    age = rng.uniform(0, 20, 200)
    return {"age": age, "y": rng.normal(10 * expit(0.5 * (age - 8)), 0.6)}


def meta_analysis(rng: Generator) -> Data:
    error = rng.uniform(0.1, 0.5, 40)
    return {"error": error, "y": rng.normal(rng.normal(0.3, 0.2, 40), error)}


def item_response(rng: Generator) -> Data:
    ability, difficulty, discrimination = rng.normal(size=(200, 1)), rng.normal(size=20), rng.lognormal(0, 0.3, 20)
    return {"y": rng.binomial(1, expit(discrimination * (ability - difficulty)))}


def negative_binomial(rng: Generator) -> Data:
    X, dispersion = _predictors(rng, 1000, 6), 3.0
    mean = np.exp(1 + X @ rng.normal(0, 0.3, 6))
    return {"X": X, "y": rng.negative_binomial(dispersion, dispersion / (dispersion + mean))}


def _predictors(rng: Generator, rows: int, columns: int) -> np.ndarray:
    """Standard columns, with a correlation of a half between neighbours."""
    lags = np.abs(np.arange(columns)[:, None] - np.arange(columns))
    return rng.multivariate_normal(np.zeros(columns), 0.5**lags, rows, method="cholesky")


def _unequal_groups(rng: Generator, rows: int, groups: int) -> np.ndarray:
    return rng.choice(groups, rows, p=rng.dirichlet(np.full(groups, 2.0)))
