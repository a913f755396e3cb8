"""What tells one model with its data from another."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import numpyro

from bayesdsl.graph.node import Node, digest_of, ordered
from bayesdsl.language.statements import Statements
from bayesdsl.numerics.arrays import HUGE, compact


class Fingerprint(NamedTuple):
    """As text, the parts are joined by hyphens. Older files hold the first alone."""

    exact: str
    tracer: str = ""
    """Of the code that traced the model. Other code may give other graphs for the same model."""
    outline: str = ""
    """Of the operations and their constants. It is the same on any machine and in any process, as `exact` is not."""

    @classmethod
    def of(cls, statements: Statements) -> "Fingerprint":
        rounded = functools.cache(_rounded)
        outline = _digest(statements, lambda root: digest_of(*sorted(set(_features([root], rounded, is_outer=True)))))
        return cls(exact_digest(statements), _tracer(), outline)

    @classmethod
    def read(cls, text: str) -> "Fingerprint":
        return cls(*text.split("-", 2))

    def __str__(self) -> str:
        return "-".join(self)


def exact_digest(statements: Statements) -> str:
    return _digest(statements, lambda node: node.digest)


def _roots(statements: Statements) -> dict[tuple[str, str], Node]:
    roots = {("density", name): factor.terms for name, factor in statements.factors.items()}
    roots |= {("quantity", name): node for name, node in statements.deterministics.items()}
    for name, site in statements.sites.items():
        ends = {"low": site.support.low, "high": site.support.high}
        roots |= {(end, name): node for end, node in ends.items() if node is not None}
    return roots


def _digest(statements: Statements, digest: Callable[[Node], bytes]) -> str:
    levels = {dim: each.tolist() for dim, each in statements.coords.items()}
    ties = {name: type(site.support.joint).__name__ for name, site in statements.sites.items()}
    nodes = {name: digest(node) for name, node in _roots(statements).items()}
    return digest_of(*(sorted(each.items()) for each in (nodes, levels, ties, statements.dims))).hex()


def _features(roots: Sequence[Node], rounded: Callable[[Node], bytes], *, is_outer: bool) -> Iterator[bytes]:
    """In no order, since the terms of a sum and the results of a `scan` may come in that of a Python set."""
    yield from (rounded(root) for root in roots if root.is_constant)
    for node in ordered(roots):
        constants = [(k, rounded(each)) for k, each in enumerate(node.inputs) if each.is_constant]
        if node.bodies or node.op in ("add", "output"):
            yield from (digest_of(node.op, each) for _, each in constants)
            yield from _features(node.bodies, rounded, is_outer=False)
        elif node.operation is not None:
            yield digest_of(node.operation.identity, constants, sorted(node.reads) if is_outer else [])


def _rounded(constant: Node) -> bytes:
    """To 8 digits. Sums of one sign lose none, their weights show the order, and no element can hide the rest."""
    if constant.dtype != np.float64:
        return constant.digest
    sizes = np.arcsinh(np.clip(compact(constant.value).ravel(), -HUGE, HUGE))
    sizes *= np.linspace(1, 2, sizes.size)
    return digest_of(constant.shape, f"{np.fmax(sizes, 0).sum() + 0:.7e}", f"{np.fmin(sizes, 0).sum() + 0:.7e}")


@functools.cache
def _tracer() -> str:
    package = Path(__file__).parents[1]
    folders = ("dist", "graph", "language", "numerics")
    sources = [path.read_bytes() for folder in folders for path in sorted((package / folder).glob("*.py"))]
    return digest_of(sys.version_info[:2], jax.__version__, numpyro.__version__, *sources).hex()[:16]
