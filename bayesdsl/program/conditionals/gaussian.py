"""One joint draw for Normal or flat sites that enter Normal means affinely.

Each Gaussian factor is put in one form: independent residuals, each with its precision. The draw is a Newton step from
the current point plus noise. Only the precision matrix needs the model's structure; the gradient comes from the
conditional density, and rounding in one sweep is corrected by the next. Where it can be, the matrix is taken in a basis
in which it is diagonal, or at least keeps its digits.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from jax import lax
from scipy import linalg, sparse

from bayesdsl.dist.densities import whiten
from bayesdsl.dist.improper import ConstantDensity
from bayesdsl.errors import ModelError, quoted
from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, lifted, multiply, subtract, sum_of, where
from bayesdsl.graph.band import FILTER
from bayesdsl.graph.elements import Picker, fingerprints
from bayesdsl.graph.elimination import LARGEST_DENSE, gaussian_step
from bayesdsl.graph.evaluate import Values, evaluate, evaluate_on_host, substitute
from bayesdsl.graph.jacobian import Layout, is_affine, jacobian
from bayesdsl.graph.jaxprs import apply
from bayesdsl.graph.linear import LinearForm, fused, linear_form, scalar_times_constant, triangular_root, weighted_form
from bayesdsl.graph.matrix import Matrix, TooLargeError
from bayesdsl.graph.node import Node, constant, ordered, reading, variable
from bayesdsl.graph.wide import WidePrecision
from bayesdsl.language.noiseless import Subspace
from bayesdsl.language.statements import Factor
from bayesdsl.numerics.arrays import Array, HostArray, Shape, positions
from bayesdsl.numerics.sparse import indicator
from bayesdsl.numerics.stopwatch import phase
from bayesdsl.program.conditionals import vectors
from bayesdsl.program.program import NotApplicableError, Program
from bayesdsl.program.transforms import transform_of

_WIDEST_BORDER = 3
_ILL_CONDITIONED = 1e5  # of a design matrix; forming its cross-products squares this
_FLAT = (ConstantDensity, nd.ImproperUniform)
_GAUSSIAN = (nd.Normal, nd.LogNormal, nd.MultivariateNormal)
NOISE = "\0noise"
_ROTATED, _SPARSE = "diagonal in a basis found once", "sparse"
_LARGEST_ROTATION = 1500
_REFINEMENTS = 3
_MOST_SCALARS = 3  # in a design, whose cross-products are then kept for each pair
_FEWEST_WIDE_COLUMNS = 60
_MOST_ROWS_A_COLUMN = 0.7  # beyond it, factorising by the rows saves too little to pay for the further products
_MOST_FLAT_COLUMNS = 32


class Residuals(NamedTuple):
    """The factor is -precision * residual² / 2 on the rows of its mask, as far as the sites in question go."""

    factor: Factor
    residual: Node
    precision: Node

    @property
    def mask(self) -> Node:
        shape = self.factor.shape
        return build.reshape(self.factor.mask, shape + (1,) * (len(self.residual.shape) - len(shape)))

    @property
    def by_row(self) -> Node:
        """The precisions, flattened, and 0 where they are masked."""
        return build.flatten(build.broadcast(where(self.mask, self.precision, 0.0), self.residual.shape))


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

    @property
    def is_dense(self) -> bool:
        """As the precision of a regression is."""
        return not self.method.startswith(_SPARSE)

    @property
    def is_banded(self) -> bool:
        return any(node.op == FILTER for node in ordered([self.log_determinant]))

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

    @property
    def matrix(self) -> Matrix:
        return _gram(self.root).scaled(self.scalar)


@dataclass(frozen=True)
class _ByRow:
    """A share `design' diag(precisions) design`."""

    design: Matrix
    precisions: Node

    @property
    def matrix(self) -> Matrix:
        return self.design.T @ (Matrix.diagonal(self.precisions) @ self.design)

    def in_basis(self, basis: HostArray) -> Matrix:
        """Rotating the design, and not its cross-products, keeps their digits."""
        if self.design.varying is not None:
            return _in_basis(self.matrix, basis)
        return _ByRow(Matrix(sparse.csr_array(self.design.layout @ basis)), self.precisions).matrix


def derive(
    program: Program, names: Sequence[str], points: Sequence[Values], largest_core: int = LARGEST_DENSE
) -> GaussianBlock:
    """The joint draw, checked against the joint density at the `points`; or a `NotApplicableError`."""
    sites = [program.sites[name] for name in names]
    constrained = {site.variable: transform_of(site) for site in sites if site.support.joint is not None}
    free = [constrained[site.variable].unconstrained if site.support.joint else site.variable for site in sites]
    layout = {min(node.reads): node.size for node in free}
    noise = variable(NOISE, (sum(layout.values()),))
    factors, values = residuals(program, names), {node: each.value for node, each in constrained.items()}
    conditional, *moved = substitute([program.conditional(names), *(each.residual for each in factors)], values)
    factors = [each._replace(residual=residual) for each, residual in zip(factors, moved, strict=True)]
    try:
        at_current = gradient(conditional, free)
        with phase("warmup"):
            wide = _wide(factors, layout, largest_core)
            shares = [] if wide else [_share(each, layout) for each in factors]
        step, log_determinant, method = (
            (*wide.step(at_current, noise), f"wide, through its {len(wide.design):,} rows")
            if wide
            else _step(shares, at_current, noise, largest_core)
        )
    except TooLargeError:
        raise NotApplicableError(f"a joint draw would need a dense matrix of more than {largest_core:,} rows") from None
    starts, drawn = np.cumsum([0, *layout.values()]), {}
    for site, node, start in zip(sites, free, starts, strict=False):
        new = add(node, build.take(step, start + np.arange(node.size).reshape(node.shape)))
        (drawn[site.name],) = substitute([values.get(site.variable, node)], {node: new})
    inverses = {each.unconstrained: each.inverse for each in constrained.values()}
    *results, log_determinant = fused(substitute([*drawn.values(), log_determinant], inverses))
    block = GaussianBlock(noise.size, dict(zip(names, results, strict=True)), log_determinant, method)
    _confirm(program, block, points)
    return block


def has_normal_prior(program: Program, name: str) -> bool:
    """Whether the site is Normal, or flat, on the whole line or a subspace."""
    support = program.sites[name].support
    return (support.is_whole_line or isinstance(support.joint, Subspace)) and program.factors[name].family in (
        *_FLAT,
        *_GAUSSIAN,
    )


def residuals(program: Program, names: Sequence[str]) -> list[Residuals]:
    """The whole blanket of these sites, if it is Gaussian in them jointly; else a `NotApplicableError`."""
    found = []
    for factor in program.blanket(names):
        if factor.terms.reads.isdisjoint(names) or (factor.name in names and factor.family in _FLAT):
            continue
        if factor.role == "factor":
            raise NotApplicableError(f"the factor '{factor.name}' reads it")
        if factor.family not in _GAUSSIAN:
            raise NotApplicableError(f"its prior is not conjugate to '{factor.name}', a {factor.family_name}")
        others = {**factor.parameters, "mask": factor.mask, "weight": factor.weight}
        for role, node in others.items():
            if role != "loc" and not node.reads.isdisjoint(names):
                raise NotApplicableError(f"the {role} of '{factor.name}' reads it")
        residual, precision = standard_form(factor)
        if not is_affine(residual, program.layout(names)):
            raise NotApplicableError(f"the mean of '{factor.name}' is not linear in it")
        found.append(Residuals(factor, residual, precision))
    return found


def standard_form(factor: Factor) -> tuple[Node, Node]:
    value = lifted(jnp.log)(factor.value) if factor.family is nd.LogNormal else factor.value
    deviation = build.broadcast(subtract(value, factor.parameters["loc"]), value.shape)
    if factor.family is nd.MultivariateNormal:
        white = lifted(whiten)(factor.parameters["scale_tril"], deviation)
        return white, build.broadcast(build.reshape(factor.weight, (*factor.shape, 1)), white.shape)
    precision = lifted(lambda scale, weight: weight * lax.integer_pow(scale, -2))(
        factor.parameters["scale"], factor.weight
    )
    return deviation, precision


def is_gaussian(program: Program, names: list[str]) -> bool:
    try:
        residuals(program, names)
    except NotApplicableError:
        return False
    return True


def affine_blocks(program: Program, names: Iterable[str]) -> Iterator[list[str]]:
    """Those of the sites that have Gaussian conditionals, in the largest blocks that are jointly Gaussian."""
    normal = [name for name in names if has_normal_prior(program, name) and is_gaussian(program, [name])]
    for group in program.connected(normal):
        if is_gaussian(program, group):
            yield group
            continue
        blocks: list[list[str]] = []  # sites that multiply each other fall into different ones
        for name in group:
            block = next((block for block in blocks if is_gaussian(program, [*block, name])), None)
            blocks.append([name]) if block is None else block.append(name)
        yield from (part for block in blocks for part in program.connected(block))


def gradient(density: Node, variables: Sequence[Node]) -> Node:
    """The gradient in these variables, laid end to end."""
    own = {min(node.reads): node for node in variables}
    others = {min(node.reads): node for node in ordered([density]) if node.op == "variable" and node not in variables}
    found = apply(jax.grad(lambda own, others: evaluate([density], own | others)[0]), own, others)
    return build.join([found[name] for name in own])


def precision_of(program: Program, names: Sequence[str]) -> Matrix:
    """That of the sites' Gaussian conditional."""
    shares = [_share(each, program.layout(names)) for each in residuals(program, names)]
    first, *others = (share if isinstance(share, Matrix) else share.matrix for share in shares)
    return sum(others, first)


def _share(gaussian: Residuals, layout: Layout) -> _Fixed | _ByRow | Matrix:
    """One factor's share of the precision matrix."""
    is_as_written = gaussian.residual.reads <= gaussian.factor.terms.reads  # and not in other coordinates
    if is_as_written and (of_vectors := vectors.precision_in(gaussian.factor, layout)) is not None:
        return of_vectors
    residual, mask = gaussian.residual, gaussian.mask
    precision = build.broadcast(gaussian.precision, residual.shape)
    scaled = scalar_times_constant(precision) if mask.is_constant else None
    if scaled is not None:
        weights = np.where(np.broadcast_to(mask.value, residual.shape).ravel(), np.abs(scaled[1]), 0)
        root, moving = _design(weighted_form(residual, weights), layout)
        scalar = lifted(jnp.abs)(scaled[0]) if (scaled[1] < 0).any() else scaled[0]
        if not moving:
            return _Fixed(scalar, root.layout)
        if (share := _by_pairs_of_scalars(root, moving, scalar)) is not None:
            return share
        if 2 * sum(inner.shape[0] for _, inner in moving) <= residual.size:  # cross-products first, so they are hoisted
            wide = sparse.hstack([root.layout, *(outer.layout for outer, _ in moving)], format="csr")
            chain = Matrix.stacked(
                [Matrix(sparse.eye_array(root.shape[1], format="csr")), *(inner for _, inner in moving)]
            )
            return (chain.T @ (_gram(wide) @ chain)).scaled(scalar)
    design, moving = _design(linear_form(residual), layout)
    rows = _ByRow(sum((outer @ inner for outer, inner in moving), design), gaussian.by_row)
    return _on_a_grid(rows, residual.shape) or rows


def _on_a_grid(share: _ByRow, shape: Shape) -> Matrix | None:
    """For `scores @ loadings`: each line of a table reads unknowns of its own, and all lines have the same design."""
    design, lengths = share.design, np.diff(share.design.layout.indptr)
    if design.varying is None or len(shape) != 2 or min(shape) == 1 or lengths.min() < lengths.max():
        return None
    (entries,), picker = fused([design.varying]), Picker(lengths.size)
    prints = [np.broadcast_to(fingerprints([each]), each.shape) for each in (entries, share.precisions)]
    for axis in (0, 1):
        slots = np.moveaxis(positions((*shape, lengths[0])), axis, 0)
        columns, cells = design.columns[slots], slots[..., 0] // lengths[0]
        if (columns != columns[:, :1]).any() or (prints[0][slots] != prints[0][slots[:1]]).any():
            continue
        for along in (0, 1):  # precisions that are the same along an axis are taken once
            cells = first if (prints[1][cells] == prints[1][first := cells.take([0], along)]).all() else cells
        grams = lifted(_weighted_grams)(picker.at(entries, slots[0].T), picker.at(share.precisions, cells))
        rows, others = np.broadcast_arrays(columns[:, 0, :, None], columns[:, :1])
        return Matrix.of(rows, others, build.broadcast(grams, rows.shape), (design.shape[1],) * 2)
    return None


def _weighted_grams(columns: Array, weights: Array) -> Array:
    """The cross-products of the columns under each row of weights."""
    if weights.shape[1] == 1:
        return weights[..., None] * (columns @ columns.T)
    return jnp.tensordot(weights, columns[:, None] * columns, (1, 2))


def _by_pairs_of_scalars(root: Matrix, moving: list[tuple[Matrix, Matrix]], precision: Node) -> Matrix | None:
    """For a design that is a few scalars times constant matrices, as in an autoregression."""
    parts = {constant(1.0): root}
    for outer, inner in moving:
        if (found := scalar_times_constant(inner.entries)) is None:
            return None
        part = outer @ Matrix.of(inner.rows, inner.columns, constant(found[1]), inner.shape)
        parts[found[0]] = parts[found[0]] + part if found[0] in parts else part
    if len(parts) > 1 + _MOST_SCALARS:
        return None
    shares = []
    for one, other in itertools.combinations_with_replacement(parts, 2):
        products = parts[one].T @ parts[other]
        products = products if one is other else products + products.T
        shares.append(products.scaled(multiply(precision, multiply(one, other))))
    return sum(shares[1:], shares[0])


def _wide(factors: list[Residuals], layout: Layout, largest_core: int) -> WidePrecision | None:
    """If one factor is a dense regression with far fewer rows than columns, and a row of any other reads one column."""
    size, rows = sum(layout.values()), sum(each.residual.size for each in factors)
    if size < _FEWEST_WIDE_COLUMNS or rows > (1 + _MOST_ROWS_A_COLUMN) * size:
        return None
    priors, regressions, is_flat = [], [], np.ones(size, bool)
    for each in factors:
        fixed, moving = _design(linear_form(each.residual), layout)
        if moving or np.diff(fixed.layout.indptr).max() > 1:
            regressions.append((each.by_row, fixed, moving))
            continue
        priors.append(build.matvec(fixed.layout.power(2).T, each.by_row))
        if not each.factor.is_plain:
            return None
        is_flat[fixed.columns] = False
    if len(regressions) != 1 or is_flat.sum() > _MOST_FLAT_COLUMNS:
        return None
    weights, fixed, moving = regressions[0]
    is_plain = np.isin(np.arange(size), fixed.columns) | ~np.isin(
        np.arange(size), [column for _, inner in moving for column in inner.columns]
    )
    columns = np.concatenate([np.flatnonzero(is_plain), *(inner.columns for _, inner in moving)])
    if columns.size > size or weights.size > min(_MOST_ROWS_A_COLUMN * size, largest_core):
        return None  # a column that has two scales, or too many rows
    design = sum(
        (outer.layout @ indicator(inner.rows, inner.columns, inner.shape) for outer, inner in moving), fixed.layout
    )
    prior = build.broadcast(sum_of(priors), (size,))
    if 3 * design.nnz < weights.size * size:
        return None
    stretch = build.join([constant(np.ones(is_plain.sum())), *(inner.entries for _, inner in moving)])
    return WidePrecision(prior, design.toarray(), build.take(stretch, np.argsort(columns)), weights, is_flat)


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


def _in_basis(share: Matrix, basis: HostArray) -> Matrix:
    change = Matrix(sparse.csr_array(basis))
    return change.T @ (share @ change)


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
    if crowded and not (general or by_row) and (rotated := _rotated(roots)) is not None:
        rotation, grams = rotated
        precision = sum(
            (Matrix(gram).scaled(scalar) for scalar, gram in zip(roots, grams, strict=True)),
            Matrix(sparse.csr_array((size, size))),
        )
        matmul = lifted(jnp.matmul)
        step, log_determinant = gaussian_step(precision, matmul(rotation.T.copy(), gradient), noise, largest_core)
        return matmul(rotation, step), _in_own_basis(log_determinant, rotation), _ROTATED
    basis = next((axes for axes in map(_steadier, crowded) if axes is not None), None)
    if basis is not None:
        change = Matrix(sparse.csr_array(basis))
        roots = {scalar: sparse.csr_array(triangular_root([root]) @ basis) for scalar, root in roots.items()}
        general, gradient = [_in_basis(share, basis) for share in general], change.T.times(gradient)
    general += [share.matrix if basis is None else share.in_basis(basis) for share in by_row]
    parts = [*(_gram(root).scaled(scalar) for scalar, root in roots.items()), *general]
    step, log_determinant = gaussian_step(
        sum(parts, Matrix(sparse.csr_array((size, size)))), gradient, noise, largest_core
    )
    dense = [node.shape[0] for node in reading([step], [NOISE]) if node.op == "triangular_solve"]
    method = "dense" if dense == [size] else _SPARSE + "".join(f", with a dense core of {rows}" for rows in dense)
    return (
        (step, log_determinant, method)
        if basis is None
        else (change.times(step), _in_own_basis(log_determinant, basis), method)
    )


def _in_own_basis(log_determinant: Node, basis: HostArray) -> Node:
    return add(log_determinant, constant(-2 * np.linalg.slogdet(basis).logabsdet))


def _rotated(roots: dict[Node, sparse.csr_array]) -> tuple[HostArray, list[sparse.csr_array]] | None:
    """A basis in which the precision is diagonal for all values of its scalars, and each root's cross-products in it.

    Two roots can share such a basis. The few elements that any further root touches, such as an intercept with a prior
    of its own, stay as they are and form a border.
    """
    touched = [np.bincount(root.indices, minlength=root.shape[1]) > 0 for root in roots.values()]
    by_width = sorted(range(len(roots)), key=lambda k: -touched[k].sum())
    inner = ~np.any([np.zeros_like(touched[0]), *(touched[k] for k in by_width[2:])], axis=0)
    if (~inner).sum() > _WIDEST_BORDER or not inner.any():
        return None
    with phase("warmup"):
        short = [triangular_root([root]) for root in roots.values()]
        main = [k for k in by_width[:2] if touched[k][inner].any()]
        found = _diagonalised([short[k][:, inner] for k in main]) if main else None
    if found is None or (not inner.all() and any(_steadier(sparse.csr_array(root)) is not None for root in short)):
        return None
    basis, grams = np.eye(inner.size), []
    basis[np.ix_(inner, inner)] = found[0]
    for k, root in enumerate(short):
        gram = (root @ basis).T @ (root @ basis)
        gram[np.ix_(inner, inner)] = np.diag(found[1][main.index(k)]) if k in main else 0
        grams.append(sparse.csr_array(gram))
    return basis, grams


def _diagonalised(roots: list[HostArray]) -> tuple[HostArray, list[HostArray]] | None:
    """A basis in which the cross-products of one or two roots are all diagonal, if one is found to full accuracy."""
    for balance in (1.0, 1e-4, 1e4):
        scaled = [root / np.linalg.norm(root) * weight for root, weight in zip(roots, (1.0, balance), strict=False)]
        orthogonal, joint = np.linalg.qr(np.vstack(scaled))
        if joint.shape[0] < joint.shape[1] or not np.diag(joint).all():
            return None
        for part in np.split(orthogonal, [len(roots[0])])[: len(roots)]:
            basis = linalg.solve_triangular(joint, np.linalg.svd(part)[2].T)
            images = [root @ basis for root in roots]
            # What a root cannot see, it must give no weight at all, however its scalar may grow.
            noise_floor = [1e-14 * np.linalg.norm(np.abs(root) @ np.abs(basis), axis=0) for root in roots]
            images = [
                image * (np.linalg.norm(image, axis=0) > floor)
                for image, floor in zip(images, noise_floor, strict=True)
            ]
            grams = [image.T @ image for image in images]
            diagonals = [np.diag(gram).copy() for gram in grams]
            if all(
                (np.abs(g - np.diag(d)) <= 1e-7 * np.sqrt(np.outer(d, d))).all()
                for g, d in zip(grams, diagonals, strict=True)
            ):
                return basis, diagonals
    return None


def _steadier(root: sparse.csr_array) -> HostArray | None:
    """The principal axes of a design so ill conditioned that its cross-products would lose their digits."""
    short = triangular_root([root])
    lengths = np.linalg.norm(short, axis=0)
    used = np.flatnonzero(lengths)
    _, singular, axes = np.linalg.svd(short[:, used] / lengths[used])
    blurred = (singular < singular[0] / _ILL_CONDITIONED) & (singular > singular[0] * 1e-14)
    if not blurred.any():
        return None
    basis = np.eye(root.shape[1])
    basis[np.ix_(used, used)] = axes.T / lengths[used, None]
    return basis


def _confirm(program: Program, block: GaussianBlock, points: Sequence[Values]) -> None:
    """From the mean, the noise z must cost |z|²/2 of log density, in either direction."""
    names, noise = list(block.drawn), np.random.default_rng(0).normal(size=block.size)

    def drawn(at: Values, z: HostArray) -> Values:
        return dict(zip(names, evaluate_on_host(list(block.drawn.values()), {**at, NOISE: z}), strict=True))

    for point in points:
        centre = {**point, **block.means(point)}
        changes = [program.change(centre, drawn(centre, sign * noise)) for sign in (1, -1)]
        # Where the other sites are far from their posterior, the last digit of the mean can outweigh the noise.
        last_digit = {name: centre[name] * (1 + 1e-15 * np.resize(noise, centre[name].shape)) for name in names}
        slack = 30 * abs(program.change(centre, last_digit)[0]) + 1e-3 * np.sqrt(noise.size)
        if all(abs(change + noise @ noise / 2) <= rounding + slack for change, rounding in changes):
            continue
        flat = [name for name in names if not program.sites[name].is_proper]
        if flat and _is_singular(program, names, point):
            raise ModelError(
                f"The posterior is improper: the data do not determine {quoted(flat)}, under a flat "
                "prior. Drop a predictor that others add up to, or give a proper prior."
            )
        raise NotApplicableError("a joint Gaussian draw was derived, but it failed its numerical check")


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
