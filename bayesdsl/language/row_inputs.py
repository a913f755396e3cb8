"""The inputs of a covariance matrix over the rows, such as a Gaussian process has.

Prediction at new rows needs the fitted ones, so the fit of such a model keeps them, as text beside the digests.
"""

import json
from collections.abc import Mapping

import numpy as np

from bayesdsl.graph.node import Node, ordered
from bayesdsl.language.binding import is_rows
from bayesdsl.language.running import Body
from bayesdsl.language.statements import Statements
from bayesdsl.numerics.arrays import HostArray


def square_matrices(statements: Statements) -> list[Node]:
    """Every node of the densities whose last two axes have one length."""
    roots = [node for factor in statements.factors.values() for node in (factor.terms, *factor.parameters.values())]
    return [node for node in ordered(roots) if len(node.shape) > 1 and node.shape[-1] == node.shape[-2] > 1]


def recorded_arguments(body: Body, statements: Statements) -> dict[str, str]:
    """What `Fit.arguments` holds. A matrix of distances is left out, since new rows could not be joined to it."""
    sides, recorded = {node.shape[-1] for node in square_matrices(statements)}, body.arguments.digests
    for name, leaf in body.arguments.leaves.items():
        if is_rows(leaf) and len(leaf) in sides and np.shape(leaf)[1:2] != (len(leaf),):
            array = np.asarray(leaf)
            items = (array.astype(str) if array.dtype.kind == "M" else array).tolist()
            try:
                recorded[_values_of(name)] = json.dumps([array.dtype.str, items])
            except TypeError:  # objects that have no plain form
                continue
    return recorded


def fitted_inputs(arguments: Mapping[str, str], name: str) -> HostArray | None:
    """The value that an argument had in a fit, if the fit kept it."""
    if _values_of(name) not in arguments:
        return None
    dtype, items = json.loads(arguments[_values_of(name)])
    return np.array(items, dtype)


def _values_of(argument: str) -> str:
    return f"values({argument})"
