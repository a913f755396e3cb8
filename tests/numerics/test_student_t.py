import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from bayesdsl.numerics.student_t import StudentMixture, fit_cauchy, growing_mixtures

WEIGHTS, MEANS = np.array([0.3, 0.7]), np.array([[0.0, 1], [5, -2]])
DENSE, DIAGONAL = np.array([[[1, 0], [0.5, 2]], [[0.1, 0], [-3, 1]]]), np.array([[1, 2], [0.1, 3]])


def scatters_of(choleskys):
    return choleskys @ choleskys.mT if choleskys.ndim == 3 else np.array([np.diag(each**2) for each in choleskys])


@pytest.mark.parametrize("choleskys", [DENSE, DIAGONAL])
def test_the_density_is_scipys(choleskys):
    x = np.random.default_rng(0).standard_cauchy((20_000, 2))
    parts = [stats.multivariate_t(*each, df=4).pdf(x) for each in zip(MEANS, scatters_of(choleskys), strict=True)]
    assert_allclose(StudentMixture(WEIGHTS, MEANS, choleskys, 4).log_density(x), np.log(WEIGHTS @ parts))


@pytest.mark.parametrize("choleskys", [DENSE, DIAGONAL])
def test_a_projection_of_the_draws_follows_its_exact_law(choleskys):
    mixture, axis = StudentMixture(WEIGHTS, MEANS, choleskys, 4), np.array([1.0, 0.7])
    parts = stats.t(4, MEANS @ axis, np.sqrt(scatters_of(choleskys) @ axis @ axis))
    for draws in (mixture.sample(2**14, np.random.default_rng(0)), mixture.quasi_random_sample(2**14)):
        assert stats.kstest(draws @ axis, lambda x: parts.cdf(x[:, None]) @ WEIGHTS).pvalue > 1e-4


def test_the_fits_recover_what_made_the_points():
    rng = np.random.default_rng(0)
    centre, cholesky = fit_cauchy(stats.multivariate_t(MEANS[1], DENSE[0] @ DENSE[0].T, df=1).rvs(20_000, rng))
    assert_allclose(np.vstack([centre, cholesky]), np.vstack([MEANS[1], DENSE[0]]), atol=0.1)
    fits = growing_mixtures(StudentMixture(WEIGHTS, MEANS, DENSE / 4, 12).sample(10_000, rng))
    _, two = next(fits), next(fits)
    order = two.weights.argsort()
    assert_allclose(two.weights[order], WEIGHTS, atol=0.02)
    assert_allclose(two.means[order], MEANS, atol=0.05)
    assert_allclose(two.choleskys[order], DENSE / 4, atol=0.05)


def test_copies_of_a_few_points_still_have_a_density():
    points = np.repeat([[0.0, 0, 0], [0.1, 0.7, 1.3], [0.3, 2.1, 3.9]], 2000, axis=0)
    assert all(np.isfinite(each.log_density(points)).all() for each in growing_mixtures(points))
