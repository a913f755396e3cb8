"""Against sums over the counts."""

import numpy as np
import pytest
from scipy import stats

from bayesdsl.numerics.arrays import float64
from bayesdsl.numerics.negative_binomial import divergence, shape_information

SHAPES, MEANS = (each.ravel() for each in np.meshgrid([0.03, 1, 7, 300, 1e5], [1e-3, 0.2, 9, 400]))


def counts_and_law(shape, mean):
    law = stats.nbinom(shape, shape / (shape + mean))
    return np.arange(law.isf(1e-15) + 10), law


@pytest.mark.slow
def test_the_information_is_the_variance_of_the_score():
    exact = []
    for shape, mean in zip(SHAPES, MEANS, strict=True):
        y, law = counts_and_law(shape, mean)
        steps = (mean - y) / (shape + y) / (shape + mean)  # of the score, from each count to the next
        score = np.r_[0, steps.cumsum()[:-1]]
        exact.append(np.cov(score, aweights=law.pmf(y), ddof=0))
    with float64():
        np.testing.assert_allclose(shape_information(SHAPES, SHAPES / MEANS), exact, rtol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("ratio", [1, 0.9, 30])
def test_the_divergence(ratio):
    exact = []
    for shape, mean in zip(SHAPES, MEANS, strict=True):
        (y, law), (_, other) = counts_and_law(shape, mean), counts_and_law(ratio * shape, 1.2 * mean)
        exact.append(law.pmf(y) @ (law.logpmf(y) - other.logpmf(y)))
    with float64():
        found = divergence(SHAPES, SHAPES / MEANS, ratio * SHAPES, ratio * SHAPES / (1.2 * MEANS))
    np.testing.assert_allclose(found, exact, rtol=1e-6, atol=1e-8)
