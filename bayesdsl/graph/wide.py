"""A Gaussian draw for a regression with more columns than rows, which factorises a matrix only as large as the rows.

The mean comes from Woodbury's identity, and the noise from the square root of Andrews (1968), which like a Cholesky
factor takes one standard normal for each unknown.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import sparse

from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, divide, lifted, multiply, subtract, sum_of
from bayesdsl.graph.elimination import border_step
from bayesdsl.graph.jaxprs import apply
from bayesdsl.graph.linear import linear_form
from bayesdsl.graph.node import Node, constant
from bayesdsl.numerics.arrays import Array, HostArray

_MOST_GROUPS = 8  # of columns, whose products with themselves are then taken once and kept


@dataclass(frozen=True)
class WidePrecision:
    """The matrix `diag(prior) + B' diag(weights) B`, where B is `design * stretch`."""

    prior: Node
    design: HostArray
    stretch: Node
    weights: Node
    is_flat: HostArray
    """The few columns whose `prior` is zero. They are drawn first, with the others summed out."""

    def step(self, gradient: Node, noise: Node) -> tuple[Node, Node]:
        """As `gaussian_step`."""
        flat, rest = np.flatnonzero(self.is_flat), np.flatnonzero(~self.is_flat)
        prior, stretch, pull = (build.take(each, rest) for each in (self.prior, self.stretch, gradient))
        design, matmul = constant(np.ascontiguousarray(self.design[:, rest])), lifted(jnp.matmul)
        roots = lifted(jnp.sqrt)(self.weights)
        cholesky = lifted(_of_the_rows)(_spread(design, prior, stretch), roots)

        def seen(factor: Node, coefficients: Node) -> Node:
            return lifted(_solved)(factor, multiply(roots, matmul(design, multiply(stretch, coefficients))))

        mean = divide(pull, prior)
        white, first = seen(cholesky, mean), constant(np.zeros(0))
        log_determinant = lifted(_log_determinant)(cholesky, prior)
        if flat.size:
            columns = lifted(lambda design, stretch, roots: design * stretch * roots[:, None])(
                self.design[:, flat], build.take(self.stretch, flat), roots
            )
            columns = lifted(_solved)(cholesky, columns)
            first, logs = apply(
                lambda columns, white, pull, noise: border_step(columns.T @ columns, pull - white @ columns, noise),
                columns, white, build.take(gradient, flat), build.take(noise, flat),
            )  # fmt: skip
            white, log_determinant = add(white, matmul(columns, first)), add(log_determinant, logs)
        jitter = multiply(build.take(noise, rest), lifted(lax.rsqrt)(prior))
        white = add(white, seen(add(cholesky, np.eye(roots.size)), jitter))
        taken = matmul(
            multiply(roots, lifted(lambda factor, x: _solved(factor, x, back=True))(cholesky, white)), design
        )
        step = subtract(add(mean, jitter), multiply(divide(stretch, prior), taken))
        return build.take(build.join([first, step]), np.argsort(np.r_[flat, rest])), log_determinant


def _spread(design: Node, prior: Node, stretch: Node) -> Node:
    """The prior covariance of the rows' means. Columns whose variances move in proportion share one constant matrix."""
    variances = divide(multiply(stretch, stretch), prior)
    by_prior, by_stretch = _proportions(prior), _proportions(stretch)
    if by_prior is not None and by_stretch is not None:
        _, firsts, group = np.unique([by_prior[0], by_stretch[0]], axis=1, return_index=True, return_inverse=True)
        sizes = by_stretch[1] ** 2 / by_prior[1]
        if firsts.size <= _MOST_GROUPS:
            return sum_of(
                multiply(
                    build.take(variances, np.array(first)),
                    (design.value * np.where(group == k, sizes / sizes[first], 0)) @ design.value.T,
                )
                for k, first in enumerate(firsts)
            )
    return lifted(lambda design, variances: (design * variances) @ design.T)(design, variances)


def _proportions(node: Node) -> tuple[HostArray, HostArray] | None:
    """Which one number each element is a constant multiple of, and the multiple."""
    form = linear_form(node)
    matrix = sparse.hstack([*form.matrices.values(), sparse.csr_array(form.offset[:, None])], format="csr")
    matrix.eliminate_zeros()
    return (matrix.indices, matrix.data) if (np.diff(matrix.indptr) == 1).all() else None


def _of_the_rows(spread: Array, roots: Array) -> Array:
    return lax.linalg.cholesky(np.eye(len(roots)) + roots[:, None] * spread * roots, symmetrize_input=False)


def _solved(factor: Array, sides: Array, *, back: bool = False) -> Array:
    columns = sides.reshape(len(factor), -1)
    solved = lax.linalg.triangular_solve(factor, columns, left_side=True, lower=True, transpose_a=back)
    return solved.reshape(sides.shape)


def _log_determinant(cholesky: Array, prior: Array) -> Array:
    return 2 * jnp.log(cholesky[np.diag_indices(len(cholesky))]).sum() + jnp.log(prior).sum()
