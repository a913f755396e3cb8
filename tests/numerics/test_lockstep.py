"""The forms for chains side by side give what the plain forms give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import sparse

from bayesdsl.dist.variates import gamma
from bayesdsl.graph.gpu import in_gpu_form
from bayesdsl.graph.operations import summing_by_label
from bayesdsl.numerics import lockstep
from bayesdsl.numerics.arrays import float64
from bayesdsl.numerics.random import RandomStream
from bayesdsl.numerics.runtime import GPU_OPTIONS
from bayesdsl.numerics.sparse import Multiplier, gather

RNG = np.random.default_rng(0)
GROUPS = np.minimum(RNG.zipf(1.3, 3000), 150) - 1  # some are large, and some empty
VECTORS = RNG.normal(size=(3, 3000))


def side_by_side(function, *arguments):
    with float64():
        mapped = jax.jit(lockstep.side_by_side(in_gpu_form(function)))
        assert "scatter" not in mapped.lower(*arguments).as_text()
        return np.asarray(mapped(*arguments))


def test_sums_over_ragged_groups():
    matrix = sparse.csr_array((RNG.normal(size=3000), (GROUPS, np.arange(3000))), shape=(160, 3000))
    np.testing.assert_allclose(side_by_side(Multiplier(matrix, isolate=True), VECTORS), VECTORS @ matrix.T, atol=1e-10)


def test_the_gradient_of_a_lookup():
    slope = jax.grad(lambda effects: gather(effects, GROUPS) @ VECTORS[0])
    np.testing.assert_allclose(side_by_side(slope, VECTORS[:, :160]), [np.bincount(GROUPS, VECTORS[0], 160)] * 3)


@pytest.mark.parametrize("count", [20, 1500])
def test_sums_by_label(count):
    labels = RNG.integers(-1, count, (3, 3000))
    values = np.where(labels == 7, np.inf, VECTORS)  # which must reach no other label
    expected = [np.bincount(own + 1, each, count + 1)[1:] for own, each in zip(labels, values, strict=True)]
    np.testing.assert_allclose(side_by_side(summing_by_label(count).traced, values, labels), expected)


def test_scatters_of_gradients_and_of_the_user_inside_loops_and_branches():
    def function(table, labels):
        def turn(total, own):
            slope = jax.grad(lambda table: jnp.sin(table[own, 1:]).sum())(total)
            return lax.cond(own[0] > 1, lambda: slope.at[:, own].add(total[:, :1]), lambda: slope), None

        return lax.scan(turn, table, labels)[0].at[labels[0] + 3].subtract(table[0], mode="clip")

    tables, labels = RNG.normal(size=(3, 6, 5)), RNG.integers(0, 6, (3, 4, 9))
    with float64():
        expected = np.asarray(jax.jit(jax.vmap(function))(tables, labels))
    np.testing.assert_allclose(side_by_side(function, tables, labels), expected)


def test_gamma_variates():
    def variates(key):
        return gamma(RandomStream(key), np.geomspace(0.01, 100, 5000), 2.0)

    keys = np.arange(3, dtype=np.uint64)
    with float64():
        expected = np.array([jax.jit(variates)(key) for key in keys])
    np.testing.assert_allclose(side_by_side(variates, keys), expected, rtol=1e-9)


@pytest.mark.parametrize("values", [[1.0, -2.0, 3.0], [-1.0, -2.0, -3.0]])
def test_a_branch(values):
    found = side_by_side(lambda x: lockstep.branch(x > 0, lambda: jnp.sqrt(x), x), np.array(values))
    np.testing.assert_allclose(found, [value**0.5 if value > 0 else value for value in values])


@pytest.mark.parametrize("rows", [3000, 3001])
@pytest.mark.parametrize("spec", ["np,n->p", "pn,nk->kp", "gnp,ng->gp", "nkp,kn->p"])
def test_products_that_sum_many_rows_go_in_pieces(spec, rows):
    sizes = {"n": rows, "p": 4, "k": 2, "g": 5}
    left, right = (RNG.normal(size=[3, *map(sizes.get, axes)]) for axes in spec.split("->")[0].split(","))

    def product(each):
        return jnp.einsum(spec, left[0], each)

    np.testing.assert_allclose(side_by_side(product, right), [np.einsum(spec, left[0], each) for each in right])
    with float64():
        lines = jax.jit(in_gpu_form(product)).lower(right[0]).as_text().splitlines()
    assert not [line for line in lines if "dot_general" in line and str(rows) in line]


def test_this_xla_knows_the_options_for_a_gpu():
    assert jax.jit(jnp.negative).lower(1.0).compile(GPU_OPTIONS)(1.0) == -1
