"""What tells one model with its data from another."""

import functools
import sys
from collections.abc import Callable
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
    rounded: str = ""
    """With 8 digits of the constants, whose last bits depend on the machine and its threads."""

    @classmethod
    def of(cls, statements: Statements) -> "Fingerprint":
        digests: dict[Node, bytes] = {}
        for node in ordered(_roots(statements).values()):
            if node.operation is None:
                digests[node] = _rounded(node) if node.is_constant and node.dtype == np.float64 else node.digest
            else:
                digests[node] = digest_of(node.operation.identity, node.shape, *(digests[each] for each in node.inputs))
        return cls(exact_digest(statements), _tracer(), _digest(statements, digests.__getitem__))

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
    levels = [(dim, each.tolist()) for dim, each in statements.coords.items()]
    ties = [type(site.support.joint).__name__ for site in statements.sites.values()]
    nodes = [(name, digest(node)) for name, node in _roots(statements).items()]
    return digest_of(nodes, levels, ties, dict(statements.dims)).hex()


def _rounded(constant: Node) -> bytes:
    """Sums of one sign lose no digits, and their weights show the order. No element is so large as to hide the rest."""
    sizes = np.arcsinh(np.clip(compact(constant.value).ravel(), -HUGE, HUGE))
    sizes *= np.linspace(1, 2, sizes.size)
    return digest_of(constant.shape, f"{np.fmax(sizes, 0).sum() + 0:.7e}", f"{np.fmin(sizes, 0).sum() + 0:.7e}")


@functools.cache
def _tracer() -> str:
    package = Path(__file__).parents[1]
    folders = ("dist", "graph", "language", "numerics")
    sources = [path.read_bytes() for folder in folders for path in sorted((package / folder).glob("*.py"))]
    return digest_of(sys.version_info[:2], jax.__version__, numpyro.__version__, *sources).hex()[:16]
