"""Expressions of a model, computed in each draw of a fit."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from bayesdsl.errors import ModelError
from bayesdsl.graph.compiled import compiled
from bayesdsl.graph.evaluate import evaluate, work
from bayesdsl.graph.node import Node
from bayesdsl.language.statements import Statements, missing_cells_of
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.batching import batch_size, batches, map_batches, padded
from bayesdsl.results.compact import Compact, Rows, as_held
from bayesdsl.results.fit import Draws

_WORK_A_NUMBER = 16
"""Work stands for the size of the arrays along the way."""


def site_draws(statements: Statements, fit: Draws, names: frozenset[str]) -> dict[str, HostArray]:
    """As (draw, ...), with the chains end to end. Imputed cells come from their completed arrays."""
    return {name: each[:] for name, each in held_draws(statements, fit, names).items()}


def held_draws(statements: Statements, fit: Draws, names: frozenset[str]) -> dict[str, Compact]:
    """The same, to be read a few at a time."""
    sources, found = {missing_cells_of(name): name for name in statements.imputed}, {}
    for name in sorted(names):
        if (source := sources.get(name, name)) not in fit:
            raise ModelError(f"This needs the draws of '{source}', which the fit did not store. Add it to keep=.")
        draws = as_held(fit[source]).end_to_end()
        found[name] = draws.at(statements.imputed[source], statements.sites[name].shape) if name in sources else draws
    return found


def in_each_draw(nodes: Sequence[Node], draws: Mapping[str, Rows], count: int) -> list[HostArray]:
    """The nodes as (draw, ...), computed in batches of bounded memory."""
    of_rows, size = _batched(nodes, draws, count)
    return list(map_batches(of_rows, count, size))


def in_batches(nodes: Sequence[Node], draws: Mapping[str, Rows], count: int) -> Iterator[list[HostArray]]:
    """The same, one batch of draws after another."""
    of_rows, size = _batched(nodes, draws, count)
    for batch in batches(count, size):
        yield [np.asarray(each)[: batch.stop - batch.start] for each in of_rows(padded(batch, size))]


def _batched(nodes: Sequence[Node], draws: Mapping[str, Rows], count: int) -> tuple[Callable[[HostArray], Any], int]:
    size = sum(node.size for node in nodes) + sum(math.prod(each.shape[1:]) for each in draws.values())
    batch = batch_size(max(size, work(nodes) / _WORK_A_NUMBER), count)
    example = {name: each[np.zeros(batch, int)] for name, each in draws.items()}
    program = compiled(jax.vmap(lambda at: evaluate(nodes, at), axis_size=batch), example)
    return lambda rows: program({name: each[rows] for name, each in draws.items()}), batch
