"""Batches of factorisations, in programs that run side by side."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bayesdsl.graph.compiled import compiled
from bayesdsl.numerics.arrays import float64

ROOTS = np.random.default_rng(0).normal(size=(7, 11, 16, 16))
MATRICES = ROOTS @ ROOTS.mT + np.eye(16)


def factorised(xp, matrices):
    solved = [xp.linalg.solve(matrices, ROOTS + k) for k in range(6)]
    return *solved, xp.linalg.cholesky(matrices), xp.linalg.eigvalsh(matrices), abs(xp.linalg.qr(matrices)[0])


@pytest.mark.slow
def test_many_threads_at_once_get_what_numpy_gets():
    """On jaxlib 0.10 and two cores, the whole batches would never end."""
    with float64():
        program = compiled(lambda matrices: factorised(jnp, matrices), MATRICES)

    def run(_):
        with float64():
            return jax.device_get(program(MATRICES))

    for found in ThreadPoolExecutor(8).map(run, range(32), timeout=120):
        for own, expected in zip(found, factorised(np, MATRICES), strict=True):
            np.testing.assert_allclose(own, expected, atol=1e-9)
