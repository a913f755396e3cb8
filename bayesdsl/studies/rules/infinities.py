"""Finding the risks, mean squared errors and biases that are infinite, though an average over some data is not."""

import math
from collections.abc import Collection, Iterator

import numpy as np

from bayesdsl.graph.evaluate import evaluate_on_host
from bayesdsl.language.statements import Statements
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.results.tails import mean_looks_infinite, outgrows_a_log_normal, pareto_k
from bayesdsl.studies.rules.functions import Data

PLENTY = 500_000
"""With this many data sets, a tail on the border of having a mean is told from one whose mean is finite."""
_GROWTH = 8
_LEAST_K = 0.6
_EXTREMES = 12
_TIES_AT_A_CAP = 5
_MOST_CELLS = 64


def infinite_means(figures: HostArray, more: Iterator[HostArray]) -> HostArray:
    """For each figure of (data set, figure): what its mean is if the tail makes it infinite, and otherwise 0.

    While a tail is heavy enough to leave doubt, batches of `more` are added.
    """
    while (is_doubtful := _may_be_too_heavy(figures)) and len(figures) < PLENTY:
        parts, wanted = [figures], min(_GROWTH * len(figures), PLENTY)
        while sum(map(len, parts)) < wanted and (part := next(more, None)) is not None:
            parts.append(part)
        if len(parts) == 1:
            break
        figures = np.concatenate(parts)
    if not is_doubtful:
        return np.zeros(figures.shape[1])
    errors = figures[:, 2:]
    size = errors if errors.shape[1] == 1 else np.sqrt(figures[:, 1:2])
    sizes = np.abs(figures)
    with np.errstate(invalid="ignore"):
        is_infinite = mean_looks_infinite(sizes, np.hstack([size, size, errors]))
        if len(figures) >= PLENTY // 5:
            is_infinite |= outgrows_a_log_normal(sizes)
    is_infinite &= (sizes == sizes.max(axis=0)).sum(axis=0) < _TIES_AT_A_CAP
    is_infinite[1] |= is_infinite[2:].any()
    signs = np.sign(np.take_along_axis(figures, np.argsort(sizes, axis=0)[-_EXTREMES:], axis=0))
    return np.where(is_infinite, np.where(np.ptp(signs, axis=0) < 2, np.copysign(np.inf, signs[-1]), np.nan), 0)


def _may_be_too_heavy(figures: HostArray) -> bool:
    """Whether k of the loss or the squared error is within three standard errors of 1, or above it."""
    error = 2 / math.sqrt(3 * math.sqrt(len(figures)))
    return bool((pareto_k(np.abs(figures[:, :2])) > max(1 - 3 * error, _LEAST_K)).any())


def at_the_ends(statements: Statements, outcomes: Collection[str], row: Data) -> Data:
    """Copies of one row of values, with counts moved to the ends of their range: singly, by site, and all together.

    Such data may be too rare to be listed or simulated, and are where estimators divide by zero.
    """
    changes: list[dict[str, HostArray]] = []
    for side in ("low", "high"):
        together = {}
        for site in (statements.sites[name] for name in outcomes):
            if not site.support.is_discrete or (node := getattr(site.support, side)) is None:
                continue
            value, end = row[site.name], evaluate_on_host([node], row)[0]
            together[site.name] = end = np.where(np.isfinite(end), end, value).astype(value.dtype)
            places = np.arange(site.size).reshape(site.shape)
            cells = np.unique(np.linspace(0, site.size - 1, _MOST_CELLS).astype(int))
            changes += [{site.name: end}, *({site.name: np.where(places == cell, end, value)} for cell in cells)]
        changes += [together] * bool(together)
    return {name: np.stack([each.get(name, row[name]) for each in changes]) for name in row} if changes else {}
