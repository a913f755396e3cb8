import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import rosen, rosen_der, rosen_hess_prod

from bayesdsl.numerics.arrays import float64
from bayesdsl.numerics.optimize import (
    NewtonState,
    Objective,
    maximize,
    maximize_rows,
    row_derivatives,
    row_directions,
    truncated_newton,
)


def test_rosenbrocks_valley():
    found = maximize(Objective(lambda x: (-rosen(x), -rosen_der(x)), rosen_hess_prod), np.array([-1.2, 1]), 1e-14)
    assert found.converged
    assert_allclose(found.point, 1, rtol=1e-6)


def students(rows, size):
    """Multivariate t densities in many units, whose modes lie in each other's convex tails."""
    rng = np.random.default_rng(0)
    roots = 10 ** rng.uniform(-3, 3, (rows, size, 1)) * (np.eye(size) + 0.1 * rng.normal(size=(rows, size, size)))
    modes = (roots @ rng.normal(0, 10, (rows, size, 1)))[..., 0]

    def log_density(points):
        return -jnp.log1p((jnp.einsum("rij,rj->ri", np.linalg.inv(roots), points - modes) ** 2).sum(axis=1) / 2)

    return log_density, modes, roots


@pytest.mark.slow
def test_many_modes_side_by_side_with_their_covariances():
    log_density, modes, roots = students(50, 3)
    with float64():
        points, _, found = map(np.asarray, maximize_rows(log_density, np.zeros((50, 3))))
    assert_allclose(np.linalg.solve(roots, (points - modes)[..., None]), 0, atol=1e-5)
    white = np.linalg.solve(roots, found)
    assert_allclose(white @ white.mT - np.eye(3), 0, atol=1e-5)


@pytest.mark.slow
def test_the_same_search_on_the_host():
    log_density, modes, roots = students(50, 3)
    with float64():
        derivatives, state = jax.jit(lambda points: row_derivatives(log_density, points)), NewtonState.at(0 * modes)
        for _ in range(100):
            value, gradient, precision = map(np.asarray, derivatives(state.trial))
            state = state.advanced(value, gradient, row_directions(gradient, precision))
    assert_allclose(np.linalg.solve(roots, (state.point - modes)[..., None]), 0, atol=1e-5)


def test_many_coordinates_need_no_hessian():
    counts = np.random.default_rng(0).integers(1, 1000, (3, 200))

    def of_one(counts, point):
        return truncated_newton(lambda x: (counts * x - jnp.exp(x)).sum(), point, np.ones((1, 200), bool))

    with float64():
        derivatives, state = jax.jit(jax.vmap(of_one)), NewtonState.at(np.zeros(counts.shape))
        for _ in range(40):
            state = state.advanced(*map(np.asarray, derivatives(counts, state.trial)), is_exact=False)
    assert_allclose(state.point, np.log(counts), atol=1e-4)
