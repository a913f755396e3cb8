import numpy as np
import pytest
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist


@pytest.mark.parametrize(("n", "gap"), [(10, 0.1595287458), (100, 0.05706626262), (1000, 0.01832148458)])
def test_bernstein_von_mises(n, gap):
    a, b, normal = 2 + 0.3 * n, 2 + 0.7 * n, dist.Normal(0.3, (0.21 / n) ** 0.5)
    for posterior in (dist.Beta(a, b), stats.beta(a, b)):
        assert float(bd.normality_gap(posterior, normal=normal)) == pytest.approx(gap, abs=1e-7)
    found = bd.normality_gap(np.random.default_rng(0).beta(a, b, 100_000), normal=normal)
    assert abs(found.total_variation - gap) < 4 * found.mcse < 0.01


def test_the_default_matches_moments_and_does_not_count_noise():
    rng = np.random.default_rng(0)
    exact, found = bd.normality_gap(dist.Gamma(4.0, 1.0)), bd.normality_gap(rng.gamma(4, size=20_000))
    assert (exact.mean, exact.sd) == (4, 2)
    assert abs(found.total_variation - exact.total_variation) < 4 * found.mcse
    none = bd.normality_gap(rng.normal(size=4000))
    assert none.total_variation < 4 * none.mcse


@pytest.mark.parametrize(
    ("posterior", "words"), [(dist.Poisson(3.0), "discrete"), (dist.Cauchy(), "variance"), ([0.1, 0.2], "at least")]
)
def test_refusals(posterior, words):
    with pytest.raises(bd.ModelError, match=words):
        bd.normality_gap(posterior)
