"""Bases in which a Gaussian block's precision is diagonal, or at least keeps its digits."""

import numpy as np
from scipy import linalg, sparse

from bayesdsl.graph.node import Node
from bayesdsl.graph.squares import triangular_root
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.stopwatch import phase

_WIDEST_BORDER = 3
_ILL_CONDITIONED = 1e5  # of a design matrix; forming its cross-products squares this


def rotated(roots: dict[Node, sparse.csr_array]) -> tuple[HostArray, list[sparse.csr_array]] | None:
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
    if found is None or (not inner.all() and any(steadier(sparse.csr_array(root)) is not None for root in short)):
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


def steadier(root: sparse.csr_array) -> HostArray | None:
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
