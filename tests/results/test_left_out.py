"""Leave-one-out densities from batches of draws, against ArviZ with all the draws at once."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy.special import logsumexp

from bayesdsl.results.left_out import left_out_densities


@pytest.mark.parametrize("draws", [40, 1000])
def test_agrees_with_arviz(draws):
    logs = -np.square(np.random.default_rng(0).normal(size=(draws, 30))) * np.linspace(0.01, 1, 30) - 2000
    weights, k = array_stats.psislw(logs.T, axis=-1)
    found = left_out_densities(np.array_split(logs, 7), *logs.shape)
    np.testing.assert_allclose(found.smoothed, logsumexp(weights + logs.T, axis=1), rtol=0, atol=1e-8)
    np.testing.assert_allclose(found.k, k, atol=1e-8)
    np.testing.assert_allclose(found.fitted, logsumexp(logs, axis=0) - np.log(draws), rtol=0, atol=1e-8)


def test_rows_without_a_tail_to_fit():
    logs = np.stack([np.full(200, -3.0), np.tile([-1.0, -2.0], 100), np.r_[-5000, np.linspace(-2, -1, 199)]], axis=1)
    found = left_out_densities([logs], *logs.shape)
    np.testing.assert_allclose(found.smoothed, np.log(200) - logsumexp(-logs, axis=0))
    assert found.k.tolist() == [-np.inf, -np.inf, np.inf]
