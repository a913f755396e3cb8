"""One joint draw for Normal or flat sites that enter Normal means affinely.

The draw is a Newton step from the current point plus noise. Only the precision matrix needs the model's structure; the
gradient comes from the conditional density, and rounding in one sweep is corrected by the next.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from bayesdsl.compiler import bases
from bayesdsl.compiler.program import MissError, Program
from bayesdsl.compiler.residuals import Residuals, residuals
from bayesdsl.errors import ModelError
from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, lifted, where
from bayesdsl.graph.elimination import LARGEST_DENSE, gaussian_step
from bayesdsl.graph.evaluate import Values, evaluate, evaluate_on_host
from bayesdsl.graph.jaxprs import apply
from bayesdsl.graph.linear import LinearForm, fused, linear_form, scalar_times_constant
from bayesdsl.graph.links import Layout, jacobian
from bayesdsl.graph.matrix import Matrix, TooLargeError
from bayesdsl.graph.node import Node, constant, ordered, variable
from bayesdsl.graph.squares import triangular_root, weighted_form
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.stopwatch import phase

NOISE = "\0noise"
_ROTATED = "diagonal in a basis found once"
_LARGEST_ROTATION = 1500
_REFINEMENTS = 3


@dataclass(frozen=True)
class GaussianBlock:
    size: int
    drawn: dict[str, Node]
    """The sites' new values, given standard normal `NOISE`."""
    log_determinant: Node
    """Of the precision."""
    method: str

    @property
    def is_rotated(self) -> bool:
        return self.method == _ROTATED

    def means(self, at: Values) -> dict[str, HostArray]:
        """The conditional means. From far away one Newton step lands only within its rounding, so it takes several."""
        for _ in range(_REFINEMENTS):
            means = dict(
                zip(
                    self.drawn,
                    evaluate_on_host(list(self.drawn.values()), {**at, NOISE: np.zeros(self.size)}),
                    strict=True,
                )
            )
            at = {**at, **means}
        return means


@dataclass(frozen=True)
class _Fixed:
    """A share `scalar * root' root` of the precision, with a constant root."""

    scalar: Node
    root: sparse.csr_array


@dataclass(frozen=True)
class _ByRow:
    """A share `design' diag(precisions) design`."""

    design: Matrix
    precisions: Node

    @property
    def matrix(self) -> Matrix:
        return self.design.T @ (Matrix.diagonal(self.precisions) @ self.design)

    def turned(self, basis: HostArray) -> Matrix:
        """Turning the design, and not its cross-products, keeps their digits."""
        if self.design.varying is not None:
            return _turned(self.matrix, basis)
        return _ByRow(Matrix(sparse.csr_array(self.design.layout @ basis)), self.precisions).matrix


def _turned(share: Matrix, basis: HostArray) -> Matrix:
    turn = Matrix(sparse.csr_array(basis))
    return turn.T @ (share @ turn)


def derive(
    program: Program, names: Sequence[str], points: Sequence[Values], largest_core: int = LARGEST_DENSE
) -> GaussianBlock:
    """The joint draw, checked against the joint density at the `points`; or a `MissError`."""
    layout = program.layout(names)
    noise = variable(NOISE, (sum(layout.values()),))
    factors = residuals(program, names)
    try:
        with phase("warmup"):
            shares = [_share(each, layout) for each in factors]
        slope = gradient(program.conditional(names), [program.sites[name].variable for name in names])
        step, log_determinant, method = _step(shares, slope, noise, largest_core)
    except TooLargeError:
        raise MissError(f"a joint draw would need a dense matrix of more than {largest_core:,} rows") from None
    starts = np.cumsum([0, *layout.values()])
    drawn = {}
    for name, start in zip(names, starts, strict=False):
        site = program.sites[name]
        drawn[name] = add(site.variable, build.take(step, start + np.arange(site.size).reshape(site.shape)))
    *values, log_determinant = fused([*drawn.values(), log_determinant])
    block = GaussianBlock(noise.size, dict(zip(names, values, strict=True)), log_determinant, method)
    _confirm(program, block, points)
    return block


def gradient(density: Node, variables: Sequence[Node]) -> Node:
    """The gradient in these variables, laid end to end."""
    own = {min(node.reads): node for node in variables}
    others = {min(node.reads): node for node in ordered([density]) if node.op == "variable" and node not in variables}
    found = apply(jax.grad(lambda own, others: evaluate([density], own | others)[0]), own, others)
    return build.join([found[name] for name in own])


def _share(gaussian: Residuals, layout: Layout) -> _Fixed | _ByRow | Matrix:
    """One factor's share of the precision matrix."""
    factor, residual, precision = gaussian
    mask = build.reshape(factor.mask, factor.shape + (1,) * (len(residual.shape) - len(factor.shape)))
    precision = build.broadcast(precision, residual.shape)
    scaled = scalar_times_constant(precision) if mask.is_constant else None
    if scaled is not None:
        weights = np.where(np.broadcast_to(mask.value, residual.shape).ravel(), np.abs(scaled[1]), 0)
        root, moving = _design(weighted_form(residual, weights), layout)
        scalar = lifted(jnp.abs)(scaled[0]) if (scaled[1] < 0).any() else scaled[0]
        if not moving:
            return _Fixed(scalar, root.layout)
        if 2 * sum(inner.shape[0] for _, inner in moving) <= residual.size:  # cross-products first, so they are hoisted
            wide = sparse.hstack([root.layout, *(outer.layout for outer, _ in moving)], format="csr")
            chain = Matrix.stacked(
                [Matrix(sparse.eye_array(root.shape[1], format="csr")), *(inner for _, inner in moving)]
            )
            return (chain.T @ (_gram(wide) @ chain)).scaled(scalar)
    design, moving = _design(linear_form(residual), layout)
    design = sum((outer @ inner for outer, inner in moving), design)
    by_row = build.flatten(build.broadcast(where(mask, precision, 0.0), residual.shape))
    return _ByRow(design, by_row)


def _design(form: LinearForm, layout: Layout) -> tuple[Matrix, list[tuple[Matrix, Matrix]]]:
    """The form's Jacobian in the block: a constant matrix, plus products whose second factor reads other sites."""
    fixed, moving = Matrix(sparse.csr_array((form.offset.size, sum(layout.values())))), []
    for feature, matrix in form.matrices.items():
        if not feature.reads.isdisjoint(layout):
            inner = jacobian(feature, layout)
            if inner.varying is None:
                fixed += Matrix(matrix) @ inner
            else:
                moving.append((Matrix(matrix), inner))
    return fixed, moving


def _gram(root: sparse.csr_array) -> Matrix:
    return Matrix(root).T @ Matrix(root)


def _step(
    shares: list[_Fixed | _ByRow | Matrix], gradient: Node, noise: Node, largest_core: int
) -> tuple[Node, Node, str]:
    size = noise.size
    groups: dict[Node, list[sparse.csr_array]] = {}
    for share in shares:
        if isinstance(share, _Fixed):
            is_known = share.scalar.is_constant
            root = share.root * np.sqrt(share.scalar.value) if is_known else share.root
            groups.setdefault(constant(1.0) if is_known else share.scalar, []).append(root)
    roots = {scalar: sparse.vstack(parts, format="csr") for scalar, parts in groups.items()}
    general = [share for share in shares if isinstance(share, Matrix)]
    by_row = [share for share in shares if isinstance(share, _ByRow)]
    filled = max(size, size * size / 3)
    crowded = [
        root
        for root in [*roots.values(), *(each.design.layout for each in by_row if each.design.varying is None)]
        if size <= min(_LARGEST_ROTATION, largest_core) and _gram(root).layout.nnz > filled
    ]
    if crowded and not (general or by_row) and (rotated := bases.rotated(roots)) is not None:
        rotation, grams = rotated
        precision = sum(
            (Matrix(gram).scaled(scalar) for scalar, gram in zip(roots, grams, strict=True)),
            Matrix(sparse.csr_array((size, size))),
        )
        matmul = lifted(jnp.matmul)
        step, log_determinant = gaussian_step(precision, matmul(rotation.T.copy(), gradient), noise, largest_core)
        return matmul(rotation, step), _before_turning(log_determinant, rotation), _ROTATED
    basis = next((axes for axes in map(bases.steadier, crowded) if axes is not None), None)
    if basis is not None:
        turn = Matrix(sparse.csr_array(basis))
        roots = {scalar: sparse.csr_array(triangular_root([root]) @ basis) for scalar, root in roots.items()}
        general, gradient = [_turned(share, basis) for share in general], turn.T.times(gradient)
    general += [share.matrix if basis is None else share.turned(basis) for share in by_row]
    parts = [*(_gram(root).scaled(scalar) for scalar, root in roots.items()), *general]
    step, log_determinant = gaussian_step(
        sum(parts, Matrix(sparse.csr_array((size, size)))), gradient, noise, largest_core
    )
    dense = [node.shape[0] for node in ordered([step]) if node.op == "triangular_solve" and NOISE in node.reads]
    method = "dense" if dense == [size] else "sparse" + "".join(f", with a dense core of {rows}" for rows in dense)
    return (
        (step, log_determinant, method)
        if basis is None
        else (turn.times(step), _before_turning(log_determinant, basis), method)
    )


def _before_turning(log_determinant: Node, basis: HostArray) -> Node:
    return add(log_determinant, constant(-2 * np.linalg.slogdet(basis).logabsdet))


def _confirm(program: Program, block: GaussianBlock, points: Sequence[Values]) -> None:
    """From the mean, the noise z must cost |z|²/2 of log density, in either direction."""
    names, noise = list(block.drawn), np.random.default_rng(0).normal(size=block.size)

    def drawn(at: Values, z: HostArray) -> Values:
        return dict(zip(names, evaluate_on_host(list(block.drawn.values()), {**at, NOISE: z}), strict=True))

    for point in points:
        centre = {**point, **block.means(point)}
        changes = [program.change(centre, drawn(centre, sign * noise)) for sign in (1, -1)]
        # Where the other sites are far from their posterior, the last digit of the mean can outweigh the noise.
        last_digit = {
            name: centre[name] * (1 + 1e-15 * noise[: centre[name].size].reshape(centre[name].shape)) for name in names
        }
        slack = 30 * abs(program.change(centre, last_digit)[0]) + 1e-3 * np.sqrt(noise.size)
        if all(abs(change + noise @ noise / 2) <= rounding + slack for change, rounding in changes):
            continue
        flat = [name for name in names if not program.sites[name].is_proper]
        if flat and _is_singular(program, names, point):
            raise ModelError(
                f"The posterior is improper: the data do not determine {', '.join(map(repr, flat))}, under a flat "
                "prior. Drop a predictor that others add up to, or give a proper prior."
            )
        raise MissError("a joint Gaussian draw was derived, but it failed its numerical check")


def _is_singular(program: Program, names: Sequence[str], point: Values) -> bool:
    layout = program.layout(names)
    rows = [sparse.csr_array((0, sum(layout.values())))]
    for each in residuals(program, names):
        design = jacobian(each.residual, layout)
        entries, mask = evaluate_on_host([design.entries, each.factor.mask], point)
        matrix = sparse.csr_array((entries, design.layout.indices, design.layout.indptr), shape=design.shape)
        rows.append(matrix[np.flatnonzero(np.repeat(mask.ravel(), design.shape[0] // mask.size))])
    if rows[0].shape[1] > LARGEST_DENSE:
        return False
    root = triangular_root([sparse.vstack(rows, format="csr")])
    lengths = np.linalg.norm(root, axis=0)
    return not lengths.all() or np.linalg.matrix_rank(root / lengths, tol=1e-12) < root.shape[1]
