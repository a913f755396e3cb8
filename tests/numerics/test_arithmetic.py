"""The hand-laid products and elementary functions, against SciPy."""

import jax
import numpy as np
import pytest
from scipy import sparse, special

from bayesdsl.numerics.arrays import float64
from bayesdsl.numerics.elementary import cos_pi, log_gamma_above_zero, sum_of_log1p
from bayesdsl.numerics.sparse import Multiplier, indicator

RNG = np.random.default_rng(0)


def scattered(rows, columns, density):
    return sparse.random_array((rows, columns), density=density, rng=RNG)


MATRICES = {
    "dense": scattered(9, 40, 0.8),
    "scattered": scattered(200, 300, 0.01),
    "uneven rows": indicator(RNG.geometric(0.1, 500) % 90, np.arange(500), (90, 500)),
    "even rows": indicator(RNG.permutation(600) % 60, np.arange(600), (60, 600)),
    "bands with holes": sparse.diags_array(
        [RNG.integers(0, 3, 150 - abs(k)) * 1.0 for k in (-40, 0, 1)], offsets=(-40, 0, 1)
    ),
    "arrow": sparse.block_array([[sparse.eye_array(100), scattered(100, 2, 1)], [scattered(2, 100, 0.7), None]]),
    "crossed": sparse.block_array(
        [[sparse.eye_array(90), scattered(90, 40, 0.3)], [scattered(40, 90, 0.3), sparse.eye_array(40)]]
    ),
    "corner": sparse.block_diag([sparse.csr_array((80, 70)), scattered(20, 20, 0.5)]),
}


@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.parametrize("name", MATRICES)
def test_sparse_products(name, isolate):
    matrix = sparse.csr_array(MATRICES[name])
    matrix.eliminate_zeros()
    vector = RNG.normal(size=matrix.shape[1])
    if isolate:
        vector[::17] = -np.inf
    with float64():
        np.testing.assert_allclose(jax.jit(Multiplier(matrix, isolate=isolate))(vector), matrix @ vector, atol=1e-12)


@pytest.mark.slow
def test_elementary_functions():
    x, unit = np.r_[10.0 ** np.arange(-200, 200, 7), np.linspace(0.01, 30, 500)], np.linspace(0, 1, 1003)
    with float64():
        np.testing.assert_allclose(log_gamma_above_zero(x), special.gammaln(x), rtol=1e-14, atol=2e-14)
        np.testing.assert_allclose(
            jax.vmap(jax.grad(log_gamma_above_zero))(x[-500:]), special.digamma(x[-500:]), atol=1e-12
        )
        np.testing.assert_allclose(cos_pi(unit), np.cos(np.pi * unit), atol=1e-15)
        value, gradient = jax.value_and_grad(sum_of_log1p)(unit)
    assert value == pytest.approx(np.log1p(unit).sum(), rel=1e-14)
    np.testing.assert_allclose(gradient, 1 / (1 + unit))
