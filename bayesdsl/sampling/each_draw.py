"""Expressions of a model, computed in each draw of a fit."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np

from bayesdsl.errors import ModelError
from bayesdsl.graph.compiled import compiled
from bayesdsl.graph.evaluate import evaluate, work
from bayesdsl.graph.node import Node
from bayesdsl.language.statements import Statements, missing_cells_of
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.batching import batch_size, map_batches
from bayesdsl.results.fit import Draws

_WORK_A_NUMBER = 16
"""Work stands for the size of the arrays along the way."""


def site_draws(statements: Statements, fit: Draws, names: frozenset[str]) -> dict[str, HostArray]:
    """As (draw, ...), with the chains end to end. Imputed cells come from their completed arrays."""
    sources, found = {missing_cells_of(name): name for name in statements.imputed}, {}
    for name in sorted(names):
        if (source := sources.get(name, name)) not in fit:
            raise ModelError(f"This needs the draws of '{source}', which the fit did not store. Add it to keep=.")
        draws = fit[source].to_numpy()
        draws = draws[:, :, statements.imputed[source]] if name in sources else draws
        found[name] = draws.reshape(-1, *statements.sites[name].shape)
    return found


def in_each_draw(nodes: Sequence[Node], draws: Mapping[str, HostArray], count: int) -> list[HostArray]:
    """The nodes as (draw, ...), computed in batches of bounded memory."""
    size = sum(node.size for node in nodes) + sum(each[0].size for each in draws.values())
    batch = batch_size(max(size, work(nodes) / _WORK_A_NUMBER), count)
    example = {name: each[np.zeros(batch, int)] for name, each in draws.items()}
    program = compiled(jax.vmap(lambda at: evaluate(nodes, at), axis_size=batch), example)
    return list(map_batches(lambda rows: program({name: each[rows] for name, each in draws.items()}), count, batch))
