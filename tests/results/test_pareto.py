"""Pareto fits against known shapes, and how often a tail is flagged."""

import numpy as np
import pytest
from scipy import stats

from bayesdsl.results.pareto import mean_looks_infinite, pareto_k

SHAPE = (4000, 100)


@pytest.mark.parametrize("k", [-0.3, 0, 0.5, 1.5])
def test_known_shapes(k):
    found = pareto_k(1e9 + 1e3 * stats.genpareto(k).rvs(SHAPE, random_state=0))
    with_prior = (190 * k + 5) / 200
    assert abs(found.mean() - with_prior) < 4 * stats.sem(found) + 0.02  # the fit's bias is of order 1 / tail size


def test_tails_that_cannot_be_fitted():
    values = np.zeros((100, 4))
    values[:2, 1:] = 1, np.inf, np.nan
    np.testing.assert_equal(pareto_k(values), [-np.inf, -np.inf, np.inf, np.nan])
    assert mean_looks_infinite(values).tolist() == [False, False, True, False]


@pytest.mark.parametrize("power", [1, 2])
def test_cauchy_draws_are_flagged(power):
    draws = np.random.default_rng(0).standard_cauchy(SHAPE).T
    assert np.mean([mean_looks_infinite(np.abs(run) ** power, run) for run in draws]) > 0.9


@pytest.mark.parametrize(
    "sample",
    [
        lambda rng: rng.lognormal(size=SHAPE),
        lambda rng: rng.standard_t(5, SHAPE),
        lambda rng: rng.gamma(0.5, size=SHAPE),
        lambda rng: rng.random(SHAPE) < 0.002,
        lambda rng: rng.normal(size=SHAPE) + 100 * (rng.random(SHAPE) < 0.01),
    ],
)
def test_ordinary_draws_are_seldom_flagged(sample):
    draws = sample(np.random.default_rng(0)).astype(float)
    squares = (draws - draws.mean(axis=0)) ** 2
    assert not mean_looks_infinite(squares, draws).any()
    assert np.mean([mean_looks_infinite(*run) for run in zip(squares.T, draws.T, strict=True)]) < 0.04
