"""Batches of factorisations, in programs that run side by side."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from bayesdsl.graph.compiled import compiled
from bayesdsl.numerics.arrays import float64

ROOTS = np.random.default_rng(0).normal(size=(7, 11, 16, 16))
MATRICES = ROOTS @ ROOTS.mT + np.eye(16)


@pytest.mark.slow
def test_pieces_give_what_numpy_gives():
    def factorised(xp, each):
        linalg = xp.linalg
        return linalg.solve(each, ROOTS), linalg.cholesky(each), linalg.eigvalsh(each), abs(linalg.qr(each)[0])

    with float64():
        found = compiled(lambda each: factorised(jnp, each), MATRICES)(MATRICES)
    for own, expected in zip(found, factorised(np, MATRICES), strict=True):
        np.testing.assert_allclose(own, expected, atol=1e-9)


@pytest.mark.slow
def test_many_threads_at_once_come_to_an_end():
    """On jaxlib 0.10 and two cores, whole batches would not."""
    fours, sides = np.tile(4 * np.eye(12), (64, 1, 1)), [np.full((64, 12, 45), k + 0.0) for k in range(24)]

    def halfway_to_one(side):
        root = lax.linalg.cholesky(fours + 1e-30 * side[0, 0, 0])
        return lax.linalg.triangular_solve(root, side + 1, left_side=True, lower=True)

    def repeated(sides):
        return lax.fori_loop(0, 35, lambda _, sides: list(map(halfway_to_one, sides)), sides)

    with float64():
        program = compiled(repeated, sides)

    def run(_):
        with float64():
            return jax.device_get(program(sides))

    np.testing.assert_allclose(list(ThreadPoolExecutor(8).map(run, range(8), timeout=120)), 1)
