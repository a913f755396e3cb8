"""A graph computes what its function does, and what the analyses say of it is true."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from bayesdsl.graph.algebra import simplify
from bayesdsl.graph.bounds import bounds
from bayesdsl.graph.element_dependence import dependence
from bayesdsl.graph.evaluate import evaluate, evaluate_on_host
from bayesdsl.graph.jacobian import is_affine, jacobian, sparsity
from bayesdsl.graph.jaxprs import apply
from bayesdsl.graph.linear import fused
from bayesdsl.graph.node import constant, variable
from bayesdsl.graph.sums import by_group, total
from bayesdsl.numerics.arrays import float64

RNG = np.random.default_rng(0)
GROUP, MATRIX, WIDE = RNG.integers(0, 6, 200), RNG.normal(size=(3, 3)), RNG.normal(size=(200, 6))
VALUES = {"x": RNG.uniform(0.5, 2, (2, 3)), "z": np.array([1, 0, 1, 1])}
X, Z = variable("x", (2, 3)), variable("z", (4,), np.int64)

AFFINE = {
    "slices": lambda x, z: x[::-1, 1:] - x[0, :2],
    "rows by label": lambda x, z: x[z] * 2,
    "cells by label": lambda x, z: x[z, z + 1],
    "along an axis": lambda x, z: jnp.take_along_axis(x, z[:2, None], axis=1),
    "filled": lambda x, z: jnp.take(x, np.array([0, 9]), mode="fill", fill_value=3.0),
    "dynamic slice": lambda x, z: lax.dynamic_slice(x, (z[0], z[1]), (1, 2)),
    "joined": lambda x, z: jnp.concatenate([jnp.stack([x, -x], axis=1).ravel(), jnp.tile(x[0], 2), jnp.ones(2)]),
    "padded": lambda x, z: jnp.pad(jnp.roll(x, 1), 1, constant_values=7.0),
    "spaced and cut": lambda x, z: lax.pad(x, 0.7, [(-1, 2, 1), (1, -2, 0)]),
    "split": lambda x, z: sum(jnp.split(x, 3, axis=1)) + jnp.unstack(x)[1],
    "set": lambda x, z: x.at[0, 1:].set(x[1, :2]).at[np.array([1, 1])].add(x),
    "segments": lambda x, z: jax.ops.segment_sum(x.T, np.array([2, 0, 2]), 3),
    "products": lambda x, z: jnp.einsum("ij,jk,l->lik", x, MATRIX, z * 1.0),
    "running": lambda x, z: jnp.cumsum(x, axis=1) + lax.cumsum(x, axis=0, reverse=True),
    "chosen": lambda x, z: jnp.where(z[:3] > 0, x, x.mean()) / (1 + z[0]),
    "diagonal": lambda x, z: jnp.diag(x[0]) + jnp.diag(x[:, :2]).sum() + jnp.tril(x.T @ np.ones((2, 3))),
    "scalars chosen": lambda x, z: jnp.where(z > 0, x[0, 0], x[1, 1]),
    "long": lambda x, z: WIDE @ x.ravel() + x.ravel()[GROUP] * z[0] + 1,
}
OTHER = {
    "softmax": lambda x, z: jax.nn.softmax(x),
    "softplus": lambda x, z: jax.nn.softplus(x - 1) ** 2,
    "powers": lambda x, z: (3 / jnp.sqrt(x))[z] * z[0] + 0 * x[0],
    "logs": lambda x, z: jnp.log(jax.nn.sigmoid(x)) + jnp.log1p(-1 / (1 + jnp.exp(x))) + jnp.exp(-jnp.log(x) / 2),
    "linear algebra": lambda x, z: jnp.linalg.solve(jnp.linalg.cholesky(x.T @ x + jnp.eye(3)), MATRIX),
    "triangular": lambda x, z: jax.scipy.linalg.solve_triangular(x[:, :2], x, trans=1),
    "scan": lambda x, z: lax.scan(lambda total, row: (total * row, total), jnp.ones(3), x)[1],
    "cond": lambda x, z: lax.cond(z[0] > 0, jnp.sin, jnp.cos, x),
    "sorted": lambda x, z: jnp.sort(x).max(0) + jnp.argmax(x) // 2,
    "set by label": lambda x, z: x.at[z[0]].set(0.0),
    "squares": lambda x, z: -0.5 * jnp.square(WIDE @ x.ravel() - GROUP) / x[0, 0] + jnp.log(x[0, 1] * (1 + GROUP)),
    "sparse squares": lambda x, z: jnp.where(GROUP > 0, (x.ravel()[GROUP] - WIDE[:, 0]) ** 2, 0),
    "exponentials": lambda x, z: jnp.exp(x.ravel()[GROUP] + WIDE[:, 0] * z[0]) * WIDE[:, 1],
    "logistic": lambda x, z: jnp.log(jax.nn.sigmoid(WIDE @ x.ravel())),
}
FUNCTIONS = AFFINE | OTHER


@pytest.fixture(autouse=True)
def in_64_bits():
    with float64():
        yield


def on_host(node, values=VALUES):
    return evaluate_on_host([node], values)[0]


def graph_and_truth(name):
    def function(x):
        return FUNCTIONS[name](x, jnp.asarray(VALUES["z"]))

    (node,) = simplify([apply(FUNCTIONS[name], X, Z)])
    value, slopes = jax.jit(lambda x: (function(x), jax.jacfwd(function)(x)))(VALUES["x"])
    return node, np.asarray(value), np.asarray(slopes).reshape(node.size, X.size)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_gradients_and_what_is_proved(name):
    node, value, slopes = graph_and_truth(name)
    traced = jax.jit(jax.value_and_grad(lambda x: evaluate([node], VALUES | {"x": x})[0].sum()))(VALUES["x"])
    np.testing.assert_allclose([on_host(node), on_host(fused([node])[0])], [value, value], rtol=1e-10, atol=1e-12)
    np.testing.assert_allclose(np.r_[traced[0], traced[1].ravel()], np.r_[value.sum(), slopes.sum(0)], atol=1e-9)

    reads = sparsity(node, {"x": X.size})
    assert reads is None or not slopes[reads.toarray() == 0].any()
    low, high = bounds(node, {"x": (np.array(0.5), np.array(2.0)), "z": (np.array(0.0), np.array(1.0))})
    assert ((low <= value + 1e-12) & (value - 1e-12 <= high)).all()

    assert is_affine(node, {"x": X.size}) == (name in AFFINE)
    if name in AFFINE:
        np.testing.assert_allclose(on_host(jacobian(node, {"x": X.size}).dense()), slopes, atol=1e-12)
    if (found := dependence(node, X, positive=True)) is not None:
        source_index = on_host(found.source_index).ravel()
        assert not slopes[source_index[:, None] != np.arange(X.size)].any()
        if found.form is not None:
            slope, offset = (on_host(part).ravel() for part in (found.form.slope, found.form.offset))
            claimed = slope * VALUES["x"].ravel()[source_index] ** found.form.power + offset
            np.testing.assert_allclose(claimed[source_index >= 0], value.ravel()[source_index >= 0])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_rearranged_sums(name):
    (node,) = simplify([apply(FUNCTIONS[name], X, Z)])
    moved = VALUES | {"x": VALUES["x"][::-1]}
    np.testing.assert_allclose(on_host(total(node)), on_host(node).sum(), atol=1e-9)
    groups = (GROUP if node.size == 200 else np.arange(node.size) % 7 - 1).reshape(node.shape)
    for source_index in (constant(groups.astype(np.int32)), apply(lambda z: (groups * z[0]).astype(np.int32), Z)):
        sums, change = by_group(node, source_index, 6, ["x"]), on_host(node, moved) - on_host(node)
        expected = np.bincount(groups.ravel() + 1, change.ravel(), 7)[1:]
        np.testing.assert_allclose(on_host(sums, moved) - on_host(sums), expected, atol=1e-9)


def test_equal_expressions_are_one_node():
    assert apply(lambda x: jnp.exp(x[1] + 1), X) is apply(jax.jit(lambda x: jnp.exp(x[1, :] + np.ones(3))), X)
    assert apply(lambda x: lax.scan(lambda c, a: (c + a, c), 0.0, x[0])[0], X) is not apply(
        lambda x: lax.scan(lambda c, a: (c - a, c), 0.0, x[0])[0], X
    )
