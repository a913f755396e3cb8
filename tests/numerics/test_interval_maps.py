"""Maps between an interval and the line, against SciPy and automatic derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from bayesdsl.numerics.arrays import float64
from bayesdsl.numerics.transforms import IntervalMap

U = np.array([-9.0, -0.3, 0.0, 0.5, 8.0])
CASES = [
    (2.0, 5.0, 2 + 3 * expit(U)),
    (2.0, np.inf, 2 + np.exp(U)),
    (-np.inf, 5.0, 5 - np.exp(-U)),
    (-np.inf, np.inf, 1 + 4 * np.sinh(U)),
]


@pytest.mark.parametrize(("low", "high", "x"), CASES)
def test_each_kind_of_interval(low, high, x):
    line = IntervalMap(low, high, centre=1.0, unit=4.0)
    assert isinstance(line.constrain(U), np.ndarray)
    assert_allclose(line.constrain(U), x, rtol=1e-14)
    assert_allclose(line.unconstrain(x), U, atol=1e-11)
    with float64():
        derivatives = jax.jit(jax.vmap(jax.grad(line.constrain)))(U)
    assert_allclose(line.log_jacobian(U), np.log(np.asarray(derivatives)), atol=1e-13)


def test_ends_may_differ_by_element_and_be_traced():
    low, high, x = map(np.array, zip(*CASES, strict=True))

    def mapped(low, high):
        line = IntervalMap(low[:, None], high[:, None], 1.0, 4.0)
        return line.constrain(U), line.log_jacobian(U), line.unconstrain(x)

    each = [IntervalMap(*ends, 1.0, 4.0).log_jacobian(U) for *ends, _ in CASES]
    with float64():
        for found in (mapped(low, high), jax.jit(mapped)(jnp.asarray(low), jnp.asarray(high))):
            assert_allclose(np.array(found), [x, each, np.broadcast_to(U, x.shape)], rtol=1e-14, atol=1e-11)


def test_digits_are_kept_near_either_end():
    assert IntervalMap(-1.0, 0.0).constrain(600.0) == pytest.approx(-np.exp(-600), rel=1e-14, abs=0)
    assert IntervalMap(0.0, 1.0).constrain(-600.0) == pytest.approx(np.exp(-600), rel=1e-14, abs=0)
    assert IntervalMap().log_jacobian(5000.0) == pytest.approx(5000 - np.log(2))
