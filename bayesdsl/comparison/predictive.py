"""Criteria from posterior draws: leave-one-out prediction, and the deviance information criterion."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp

from bayesdsl.comparison.validity import irregularity
from bayesdsl.compiler.enumeration import value_counts
from bayesdsl.compiler.program import Program
from bayesdsl.errors import ModelError
from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, lifted
from bayesdsl.graph.evaluate import evaluate_on_host, substitute
from bayesdsl.graph.links import pattern
from bayesdsl.graph.node import Node, constant
from bayesdsl.language.statements import Statements
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.results.fit import Draws
from bayesdsl.sampling.pointwise import in_each_draw, pointwise_terms, site_draws

_MOST_TERMS = 2**27
_FEWEST_DRAWS = 400
_MOST_LABELS = 64
_HIGHEST_K = 0.7


class LeftOut(NamedTuple):
    elpd: float
    se: float
    """From the finite number of rows, not of draws."""
    unreliable_rows: int


def leave_one_out(statements: Statements, fit: Draws) -> LeftOut:
    """By Pareto-smoothed importance sampling (Vehtari, Gelman and Gabry, 2017)."""
    from arviz_stats.base import array_stats  # it takes a second to import

    logs = _by_row(statements, fit, [_without_own_labels(statements, name) for name in statements.observed])[1]
    varies = np.ptp(logs, axis=0) > 1e-12
    by_row, k = logs[0].copy(), np.zeros(0)
    if varies.any():
        log_weights, k = array_stats.psislw(logs[:, varies].T, axis=-1)  # it negates the terms itself
        by_row[varies] = logsumexp(log_weights + logs[:, varies].T, axis=1)
    return LeftOut(float(by_row.sum()), float(by_row.std() * np.sqrt(len(by_row))), int((k > _HIGHEST_K).sum()))


def deviance_criterion(statements: Statements, fit: Draws) -> float:
    """Twice the mean deviance, less the deviance at the posterior mean."""
    if why := irregularity(statements):
        raise ModelError(f"DIC needs a posterior mean that stands for the draws, and {why}.")
    nodes = [pointwise_terms(statements, name)[0] for name in statements.observed]
    draws, logs = _by_row(statements, fit, nodes)
    at_the_mean = sum(
        each.sum() for each in evaluate_on_host(nodes, {name: each.mean(axis=0) for name, each in draws.items()})
    )
    if not np.isfinite(at_the_mean):
        raise ModelError("DIC needs the data to be possible at the posterior mean, and they are not.")
    return float(-4 * logs.sum(axis=1).mean() + 2 * at_the_mean)


def _by_row(statements: Statements, fit: Draws, nodes: list[Node]) -> tuple[dict[str, HostArray], HostArray]:
    """The draws that the terms read, thinned if the rows are many; and the terms as (draw, row)."""
    count = fit.dataset.sizes["chain"] * fit.dataset.sizes["draw"]
    stride = max(1, min(1 + count * sum(node.size for node in nodes) // _MOST_TERMS, count // _FEWEST_DRAWS))
    draws = site_draws(statements, fit, frozenset[str]().union(*(node.reads for node in nodes)))
    draws, count = {name: each[::stride] for name, each in draws.items()}, len(range(0, count, stride))
    return draws, np.hstack([each.reshape(count, -1) for each in in_each_draw(nodes, draws, count)])


def _without_own_labels(statements: Statements, name: str) -> Node:
    """An observation's terms, with a label that belongs to its row alone summed out. A new row would not know it."""
    (terms, cells), program = pointwise_terms(statements, name), Program.of(statements)
    likelihood = statements.factors[name].terms
    for label in sorted(likelihood.reads):
        site, prior, counts = statements.sites[label], statements.factors[label].terms, value_counts(program, label)
        is_alone = [child.name for child in program.children(label)] == [name] and counts.max() <= _MOST_LABELS
        if is_alone and site.shape == likelihood.shape and _is_by_row(likelihood, label) and _is_by_row(prior, label):
            lowest = np.broadcast_to(program.ranges[label][0], site.shape).astype(np.int64)
            joint = add(prior, likelihood)
            summed = constant(np.array(-np.inf))
            for step in range(int(counts.max())):
                (term,) = substitute([joint], {site.variable: constant(lowest + step)})
                summed = lifted(_log_sum)(summed, term)
            return summed if cells is None else build.take(summed, cells)
    return terms


def _log_sum(first: Array, second: Array) -> Array:
    return jnp.logaddexp(first, jnp.where(second < jnp.inf, second, -jnp.inf))


def _is_by_row(terms: Node, label: str) -> bool:
    reads = pattern(terms, {label: terms.size})
    return reads is not None and not np.subtract(*reads.nonzero()).any()
