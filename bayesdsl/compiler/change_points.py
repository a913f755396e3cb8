"""All values of a change point scored at once, in time linear in the rows.

The site must enter each factor only through one comparison with a constant array, such as `year < k`. Each row then has
one term for before and one for after, and running sums in the order of that array give every split.
"""

import jax
import jax.numpy as jnp
import numpy as np

from bayesdsl.compiler.program import Program
from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, lifted, sum_of
from bayesdsl.graph.evaluate import evaluate, substitute
from bayesdsl.graph.jaxprs import apply
from bayesdsl.graph.linear import linear_form
from bayesdsl.graph.links import is_pointwise
from bayesdsl.graph.node import Node, constant, reading
from bayesdsl.graph.sums import by_group, total
from bayesdsl.graph.thresholds import split_at_threshold
from bayesdsl.language.statements import Site
from bayesdsl.numerics.arrays import Array, HostArray

_FEW_FEATURES = 8
_SMALL_FACTOR = 16


def table(program: Program, name: str) -> Node | None:
    """The conditional log density of each value of a scalar site, if it is a change point."""
    site, (low, high) = program.sites[name], program.ranges[name]
    values = np.arange(low.item(), high.item() + 1).astype(np.int64)
    parts, has_split = [], False
    for factor in program.blanket([name]):
        split = _split(factor.terms, site, values) if factor.terms.size > _SMALL_FACTOR else None
        if split is None and factor.terms.size > _SMALL_FACTOR:
            return None
        has_split |= split is not None
        parts.append(split or _at_each(total(factor.terms, [name]), site, values))
    return build.broadcast(sum_of(parts), values.shape) if has_split else None


def _at_each(scalar: Node, site: Site, values: HostArray) -> Node:
    others = {min(node.reads): node for node in reading([scalar], scalar.reads - {site.name}) if not node.inputs}

    def at_each(values: Array, others: dict[str, Array]) -> Array:
        return jax.vmap(
            lambda value: evaluate([scalar], others | {site.name: value.reshape(site.shape)})[0].reshape(())
        )(values)

    found: Node = apply(at_each, values, others)
    return found


def _split(terms: Node, site: Site, values: HostArray) -> Node | None:
    splits = {
        node: split
        for node in reading([terms], [site.name])
        if (split := split_at_threshold(node)) and split.comparison is node
    }
    splits = {node: split for node, split in splits.items() if split.threshold.reads == {site.name}}
    if len({(split.array, split.threshold, split.ties_are_below) for split in splits.values()}) != 1:
        return None
    if not _is_row_by_row(terms, set(splits)):
        return None
    before, after = (
        substitute(
            [terms],
            {node: constant(np.broadcast_to(each.is_true_below == below, node.shape)) for node, each in splits.items()},
        )[0]
        for below in (True, False)
    )
    split = next(iter(splits.values()))
    if site.name in before.reads:
        return None
    levels, level_of_row = np.unique(np.broadcast_to(split.array.value, terms.shape), return_inverse=True)
    cuts = np.searchsorted(
        levels, _at_each(split.threshold, site, values).value, "right" if split.ties_are_below else "left"
    )
    owner = level_of_row.reshape(terms.shape).astype(np.int32)
    last = np.int32(levels.size - 1)
    return add(_first(before, owner, cuts), _first(after, last - owner, levels.size - cuts))


def _is_row_by_row(terms: Node, comparisons: set[Node]) -> bool:
    """Whether each term sees only its own element of the comparisons."""
    touched = set(comparisons)
    for node in reading([terms], next(iter(comparisons)).reads):
        if not touched.isdisjoint(node.inputs):
            if not (
                is_pointwise(node) or node.op == "broadcast" or (node.op == "take" and node.inputs[0] not in touched)
            ):
                return False
            touched.add(node)
    return True


def _first(terms: Node, owner: HostArray, counts: HostArray) -> Node:
    """For each count, the sum of the terms whose owner is below it."""
    levels = int(owner.max()) + 1
    form = linear_form(terms)
    if form.width <= _FEW_FEATURES and np.isfinite(form.offset).all():  # then the running sums are of data alone
        columns = np.column_stack([form.offset, *(matrix.toarray() for matrix in form.matrices.values())])
        running = np.zeros((levels + 1, columns.shape[1]))
        np.add.at(running, owner.ravel() + 1, columns)
        running = np.cumsum(running, axis=0)[counts]
        features = build.join([constant(1.0), *form.matrices])
        scaled = lifted(lambda column, feature: jnp.where(column == 0, 0, column * feature))
        return sum_of(scaled(running[:, k].copy(), build.take(features, np.array(k))) for k in range(running.shape[1]))
    sums = lifted(jnp.cumsum)(by_group(terms, constant(owner), levels))
    return build.take(build.join([constant(0.0), sums]), counts)
