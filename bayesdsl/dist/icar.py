"""The intrinsic conditional autoregression of Besag (1974), on a sparse graph."""

import functools
import operator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, biject_to, constraints, transforms
from scipy import sparse
from scipy.sparse.csgraph import connected_components, laplacian
from scipy.sparse.linalg import splu

from bayesdsl.numerics.arrays import Array, HostArray, Shape


class Parts:
    """The connected parts of a graph. An island, with no edge, is a part of one."""

    def __init__(self, edges: HostArray, size: int) -> None:
        self.adjacency = sparse.csr_array((np.ones(len(edges)), tuple(edges.T)), shape=(size, size))
        self.count, self.of_node = connected_components(self.adjacency, directed=False)
        self.sizes = np.bincount(self.of_node)
        self.last = np.zeros(self.count, int)
        self.last[self.of_node] = np.arange(size)
        self.is_tied = self.sizes > 1
        self.independent = np.setdiff1d(np.arange(size), self.last[self.is_tied])
        """The nodes that determine the rest."""

    def sums(self, values: Array) -> Array:
        """The sum over each part, and 0 for an island."""
        return jnp.zeros((*values.shape[:-1], self.count)).at[..., self.of_node].add(values) * self.is_tied

    @functools.cached_property
    def log_determinant(self) -> float:
        """Of the Laplacian on the vectors that sum to zero, by the matrix-tree theorem."""
        inner = np.setdiff1d(np.arange(len(self.of_node)), self.last)
        if not inner.size:
            return 0.0
        reduced = sparse.csc_array(sparse.csr_array(laplacian(self.adjacency + self.adjacency.T))[inner][:, inner])
        return float(
            np.log(np.abs(splu(reduced, permc_spec="MMD_AT_PLUS_A").U.diagonal())).sum() + np.log(self.sizes).sum()
        )


class _ZeroSumInEachPart(constraints.Constraint):  # type: ignore[misc]
    event_dim = 1

    def __init__(self, parts: Parts) -> None:
        self.parts = parts

    def __call__(self, value: Array) -> Array:
        value = jnp.asarray(value, float)
        slack = jnp.sqrt(np.finfo(value.dtype).eps) * (jnp.abs(value).sum(-1, keepdims=True) + 1e-30)
        return (jnp.abs(self.parts.sums(value)) <= slack).all(-1)

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.zeros_like(prototype)

    def tree_flatten(self) -> Any:
        return (), ((), {"parts": self.parts})


class _Reflection(transforms.Transform):  # type: ignore[misc]
    """Onto the zero-sum vectors, keeping lengths: one Householder reflection for each part."""

    domain = constraints.real_vector

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self._root = np.sqrt(parts.sizes)

    @property
    def codomain(self) -> Any:
        return _ZeroSumInEachPart(self.parts)

    def __call__(self, unconstrained: Array) -> Array:
        parts = self.parts
        padded = jnp.zeros(self.forward_shape(unconstrained.shape)).at[..., parts.independent].set(unconstrained)
        sums = parts.sums(padded)
        shift = sums / (self._root + parts.sizes)
        return padded.at[..., parts.last].add(shift - sums / self._root) - shift[..., parts.of_node]

    def _inverse(self, value: Array) -> Array:
        parts = self.parts
        shift = -value[..., parts.last] * parts.is_tied / (1 + self._root)
        return (value + shift[..., parts.of_node])[..., parts.independent]

    def log_abs_det_jacobian(self, unconstrained: Array, value: Array, intermediates: Any = None) -> Array:
        return jnp.zeros(unconstrained.shape[:-1])

    def forward_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], len(self.parts.of_node))

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], len(self.parts.independent))

    def tree_flatten(self) -> Any:
        return (), ((), {"parts": self.parts})


biject_to.register(_ZeroSumInEachPart, lambda constraint: _Reflection(constraint.parts))


def contrasts(value: Array, head: Array, tail: Array) -> Array:
    """The difference along each edge, and each island's own value."""
    padded = jnp.concatenate([value, jnp.zeros((*value.shape[:-1], 1))], axis=-1)
    return padded[..., head.astype(int)] - padded[..., tail.astype(int)]


class ICAR(Distribution):  # type: ignore[misc]
    """A field on a graph, with log density -Σ(uᵢ - uⱼ)² / (2 scale²) over the edges, plus its normalising constant.

    Each connected part sums to zero, and an island is Normal(0, scale).

    Args:
        edges: Pairs of node numbers from 0, of shape (m, 2), with each edge once.
        scale: A positive number, or a batch of them.
        size: The number of nodes.

    Example:
        >>> field = dist.ICAR([[0, 1], [1, 2]], size=3)
        >>> field.support(np.array([[-1.0, 0.0, 1.0], [1.0, 1.0, 1.0]])).tolist()
        [True, False]
    """

    arg_constraints: ClassVar[dict[str, Any]] = {
        "scale": constraints.positive,
        **dict.fromkeys(("head", "tail", "rank"), constraints.dependent),
    }
    pytree_aux_fields = ("parts",)

    def __init__(self, edges: Any, scale: Array = 1.0, *, size: int) -> None:
        size = operator.index(size)
        edges = _checked(np.asarray(edges), size)
        self.scale, self.parts = scale, Parts(edges, size)
        islands = self.parts.last[~self.parts.is_tied]
        self.head, self.tail = np.r_[edges[:, 0], islands], np.r_[edges[:, 1], np.full(islands.size, size)]
        self.rank = len(self.parts.independent)
        super().__init__(np.shape(scale), (size,), validate_args=False)

    @property
    def support(self) -> Any:
        return _ZeroSumInEachPart(self.parts)

    def log_prob(self, value: Array) -> Array:
        scale, squares = jnp.asarray(self.scale, float), jnp.square(contrasts(value, self.head, self.tail)).sum(-1)
        constant = (self.parts.log_determinant - self.rank * np.log(2 * np.pi)) / 2
        return -0.5 * scale**-2 * squares - self.rank * jnp.log(scale) + constant

    def sample(self, key: Array, sample_shape: Shape = ()) -> Array:
        """The least squares fit to white noise on the edges."""
        shape = sample_shape + self.batch_shape
        differences = functools.partial(contrasts, head=self.head, tail=self.tail)
        zeros = jnp.zeros(shape + self.event_shape)
        gathered = jax.linear_transpose(differences, zeros)
        (pull,) = gathered(jax.random.normal(key, (*shape, len(self.head))))
        tolerance = 1e3 * np.finfo(zeros.dtype).eps
        field = jax.scipy.sparse.linalg.cg(lambda u: gathered(differences(u))[0], pull, tol=tolerance)[0]
        return jnp.asarray(self.scale)[..., None] * (
            field - (self.parts.sums(field) / self.parts.sizes)[..., self.parts.of_node]
        )


def _checked(edges: HostArray, size: int) -> HostArray:
    edges = edges.reshape(0, 2) if not edges.size else edges
    if edges.ndim != 2 or edges.shape[1] != 2 or (edges % 1).any():
        raise ValueError(f"ICAR's edges must be pairs of node numbers, of shape (m, 2); they have shape {edges.shape}.")
    edges = edges.astype(np.int64)
    is_first = np.zeros(len(edges), bool)
    is_first[np.unique(np.sort(edges, axis=1), axis=0, return_index=True)[1]] = True
    faults = {
        f"is outside the nodes 0 to {size - 1}; subtract 1 if yours start at 1": ((edges < 0) | (edges >= size)).any(
            axis=1
        ),
        "joins a node to itself; drop it": edges[:, 0] == edges[:, 1],
        "repeats an earlier one; give each edge once, in one direction": ~is_first,
    }
    for fault, rows in faults.items():
        if rows.any():
            raise ValueError(f"ICAR's edge {edges[rows][0].tolist()}, in row {np.argmax(rows)}, {fault}.")
    return edges
