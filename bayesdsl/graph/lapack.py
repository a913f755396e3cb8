"""Batches of factorisations, cut into pieces that jaxlib 0.10 does not share out among threads.

It shares a large batch out among XLA's threads and waits for them, though it may itself be running in one. Once as many
calls do that as there are cores, as the chains of a fit can, they wait for ever.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from bayesdsl.graph.jaxprs import Rules
from bayesdsl.numerics.arrays import Array

_SHARED_FROM = 200_000  # in jaxlib's count of operations
_OPERATIONS_A_CUBE = {"cholesky": 1, "triangular_solve": 1, "lu": 1} | dict.fromkeys(
    ["geqrf", "geqp3", "householder_product", "ormqr", "eigh", "eig", "schur", "hessenberg", "tridiagonal"], 30
)


def rules(device: Any) -> Rules:
    is_needed = device.platform == "cpu" and jax.__version_info__ < (0, 11)
    return dict.fromkeys(_OPERATIONS_A_CUBE, _in_pieces) if is_needed else {}


def _in_pieces(equation: Any) -> Callable[..., Any] | None:
    primitive, (*batch, side, _) = equation.primitive, equation.invars[0].aval.shape
    cells = max(math.prod(atom.aval.shape[len(batch) :]) for atom in equation.invars)
    is_complex = equation.invars[0].aval.dtype.kind == "c"
    piece = max((_SHARED_FROM - 1) // max(_OPERATIONS_A_CUBE[primitive.name] * 4**is_complex * side * cells, 1), 1)
    if math.prod(batch) <= piece:
        return None
    one = functools.partial(primitive.bind, **equation.params)

    def mapped(*arrays: Array) -> Any:
        flat = [each.reshape(-1, *each.shape[len(batch) :]) for each in arrays]
        results = lax.map(lambda each: one(*each), flat, batch_size=piece)
        return jax.tree.map(lambda each: each.reshape(*batch, *each.shape[1:]), results)

    return mapped
