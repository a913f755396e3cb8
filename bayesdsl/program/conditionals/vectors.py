"""What a multivariate Normal factor of short vectors adds to the conditionals of its location and of its matrix."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd

from bayesdsl.dist.densities import LONGEST_POOLED_VECTOR, inverse_of_tril
from bayesdsl.graph import build
from bayesdsl.graph.algebra import lifted, multiply, subtract, where
from bayesdsl.graph.jacobian import Layout, jacobian
from bayesdsl.graph.mahalanobis import Pooled, pooled
from bayesdsl.graph.matrix import Matrix
from bayesdsl.graph.node import Node, constant
from bayesdsl.graph.tables import once_a_label
from bayesdsl.language.statements import Factor
from bayesdsl.numerics.arrays import positions
from bayesdsl.numerics.small_matrices import squared


def by_label(factor: Factor, role: str) -> Pooled:
    """The factor's rows with the matrix of this role: pooled by label where they can be, and else each on its own."""
    value, loc, matrix = factor.value, factor.parameters["loc"], factor.parameters[role]
    weights = build.broadcast(where(factor.mask, factor.weight, 0.0), factor.shape)
    if (found := pooled(value, loc, [matrix], weights)) is not None:
        return found
    event = value.shape[-1:]
    value, loc, matrix = (
        build.reshape(build.broadcast(node, factor.shape + event * rank), (weights.size, *event * rank))
        for node, rank in ((value, 1), (loc, 1), (matrix, 2))
    )
    return Pooled(build.flatten(weights), value, constant(np.zeros(())), loc, [matrix])


def scatter_about_loc(rows: Pooled) -> Node:
    """The weighted sums of squares and products of each label's deviations."""
    between = lifted(lambda count, d: jnp.where(count > 0, count * d[:, :, None] * d[:, None], 0))
    count = build.reshape(rows.weight, (rows.weight.size, 1, 1))
    deviation = build.broadcast(subtract(rows.mean, rows.loc), rows.mean.shape)
    return lifted(jnp.add)(rows.scatter, between(count, deviation))


def precision_in(factor: Factor, layout: Layout) -> Matrix | None:
    """Its share of the precision of the sites that its deviations are affine in, with one inverse for each label.

    None for another kind of factor, and for one whose share is a constant, which is better kept as a root.
    """
    if factor.family is not nd.MultivariateNormal or factor.value.shape[-1] > LONGEST_POOLED_VECTOR:
        return None
    value, loc, tril = factor.value, factor.parameters["loc"], factor.parameters["scale_tril"]
    weights, deviation = where(factor.mask, factor.weight, 0.0), build.broadcast(subtract(value, loc), value.shape)
    if value.reads.isdisjoint(layout) and not (rows := by_label(factor, "scale_tril")).loc.is_constant:
        weights, deviation, (tril,) = rows.weight, rows.loc, rows.matrices
    if tril.is_constant and weights.is_constant and deviation.reads <= layout.keys():
        return None
    size, batch = deviation.shape[-1], deviation.shape[:-1]
    root = lifted(inverse_of_tril)(build.core(tril) if size > 1 else tril)
    (inverse,) = once_a_label([lifted(squared)(root)])
    entries = multiply(build.reshape(weights, (*weights.shape, 1, 1)), inverse)
    cells = positions(deviation.shape)
    first, second = np.broadcast_arrays(cells[..., None], cells[..., None, :])
    inner = Matrix.of(first, second, build.broadcast(entries, (*batch, size, size)), (deviation.size, deviation.size))
    design = jacobian(deviation, layout)
    return design.T @ (inner @ design)
