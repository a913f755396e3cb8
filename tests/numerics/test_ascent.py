import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import rosen, rosen_der

from bayesdsl.numerics.ascent import LOG_WIDTH, UNKNOWN_WIDTH, RowObjective, ascend, mode_at


@pytest.fixture(autouse=True)
def quietly():
    with np.errstate(all="ignore"):
        yield


def objective(log_density, gradient):
    return RowObjective(log_density, lambda x: (log_density(x), gradient(x)))


def mode_from(target, start, width=UNKNOWN_WIDTH, rough=None):
    widths = np.full(len(start), width)
    return mode_at(target, ascend(target, np.array([start], float), widths), 0, widths, rough)


def test_many_climbs_follow_rosenbrocks_valley():
    valley = objective(lambda x: -100 * rosen(x.T), lambda x: -100 * rosen_der(x.T).T)
    ends = ascend(valley, np.random.default_rng(0).uniform(-2, 2, (20, 2)), np.full(2, LOG_WIDTH))
    assert ends.converged.all()
    assert_allclose(ends.points, 1, atol=0.03)


@pytest.mark.parametrize("unit", [1e-7, 1, 1e5])
def test_the_mode_of_a_badly_scaled_gaussian(unit):
    cholesky, mode = unit * np.array([[1e-4, 0], [300, 20]]), unit * np.array([5.0, -4000])
    inverse = np.linalg.inv(cholesky)
    gaussian = objective(
        lambda x: -(((x - mode) @ inverse.T) ** 2).sum(axis=1) / 2, lambda x: -(x - mode) @ inverse.T @ inverse
    )
    found = mode_from(gaussian, [0, 0])
    assert found.is_peak
    assert np.linalg.norm(inverse @ (found.point - mode)) < 0.1
    assert_allclose(found.root, cholesky, rtol=1e-3)
    assert found.log_mass == pytest.approx(np.log(np.linalg.det(cholesky)), abs=0.01)


def test_values_alone_lead_to_a_mode_beside_an_impossible_region():
    gamma = RowObjective.by_differences(lambda x: np.where(x > 0, 4 * np.log(x) - 20 * x, -np.inf)[:, 0])
    found = mode_from(gamma, [3.0])
    assert_allclose([found.point[0], found.root[0, 0]], [0.2, 0.1], rtol=0.05)


def test_a_density_that_keeps_rising_has_no_peak():
    assert not mode_from(objective(lambda x: x.sum(axis=1), np.ones_like), [0, 0], LOG_WIDTH).is_peak


def test_the_spread_along_a_step_is_its_length():
    step = objective(lambda x: -20.0 * (np.abs(x[:, 0]) > 0.01) - x[:, 1] ** 2 / 8, lambda x: x * [0, -1 / 4])
    spread = np.diag(mode_from(step, [0, 1], LOG_WIDTH, np.array([True, False])).root)
    assert 0.005 <= spread[0] <= 0.01
    assert spread[1] == pytest.approx(2, rel=0.01)
