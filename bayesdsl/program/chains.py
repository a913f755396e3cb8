"""Other spellings of a latent chain, in the form of `dist.Markov`: a factor for its start, and one for its steps."""

import functools
from dataclasses import replace

import numpy as np
import numpyro.distributions as nd

from bayesdsl.dist.scoring import log_terms, unvalidated
from bayesdsl.graph import build
from bayesdsl.graph.algebra import lifted, subtract
from bayesdsl.graph.bounds import Bounds
from bayesdsl.graph.node import Node, constant
from bayesdsl.graph.operations import REDUCTIONS
from bayesdsl.language.statements import Factor, Site, steps_of
from bayesdsl.numerics.arrays import positions


def as_start_and_steps(factor: Factor, bounds: Bounds) -> list[Factor]:
    """The factor alone, unless it is the prior of a chain."""
    if factor.role != "prior" or factor.value.op != "variable":
        return [factor]
    if factor.family is nd.GaussianRandomWalk and factor.is_plain and factor.value.shape[-1] > 1:
        return _of_random_walk(factor)
    if _is_recursive(factor) and factor.shape and (length := factor.shape[0]) > 1:
        turns = range(length)
        for first, later in ((turns[:1], turns[1:]), (turns[-1:], turns[:-1])):  # a scan may run in reverse
            start = _turns_of(factor, first, bounds)
            if not _is_recursive(start):
                return [start, replace(_turns_of(factor, later, bounds), name=steps_of(factor.name))]
    return [factor]


def as_chain(site: Site, start: Factor) -> Site:
    """Its events are its states, and it has no law, since that goes with a prior that is one factor."""
    return replace(site, law=None, event_shape=start.value.shape[len(start.shape) :])


def first_states(prior: Factor, site: Node) -> Node:
    """The value of a chain's first factor, with an axis of length 1 for time, to broadcast against the site."""
    cells = build.sources(prior.value)
    assert cells is not None
    places = np.unravel_index(cells.ravel(), site.shape)
    return build.reshape(prior.value, tuple(int(np.ptp(along)) + 1 for along in places))


def _is_recursive(prior: Factor) -> bool:
    """Whether its site was sampled in a `scan`, given its own earlier values."""
    return any(prior.name in node.reads for node in (prior.mask, prior.weight, *prior.parameters.values()))


def _of_random_walk(walk: Factor) -> list[Factor]:
    cells, scale = np.moveaxis(positions(walk.value.shape), -1, 0), walk.parameters["scale"]
    score = lifted(unvalidated()(lambda x, loc, scale: log_terms(nd.Normal(loc, scale), x)))

    def normal(name: str, value: Node, loc: Node) -> Factor:
        factor = Factor.of(name, nd.Normal, value, score(value, loc, scale), loc=loc, scale=scale)
        return replace(factor, role="prior", line=walk.line, requirements=walk.requirements)

    first, earlier, later = (build.take(walk.value, np.asarray(each)) for each in (cells[0], cells[:-1], cells[1:]))
    return [normal(walk.name, first, constant(0.0)), normal(steps_of(walk.name), later, earlier)]


def _turns_of(prior: Factor, turns: range, bounds: Bounds) -> Factor:
    """Some rows of the first axis, taken as early as can be, to have the form and cost of those rows alone."""

    @functools.cache
    def rows(node: Node, wanted: range) -> Node:
        shape, within = (len(wanted), *node.shape[1:]), slice(wanted.start, wanted.stop)
        if node.operation is None or prior.name not in node.reads or shape == node.shape:
            return build.take(node, positions(node.shape)[within])
        cells = None if node.op == "broadcast" else build.sources(node)
        if (cells is not None or node.op == "take") and (source := node.inputs[0]).shape and prior.name in source.reads:
            index = rows(node.inputs[1], wanted) if cells is None else constant(cells[within].astype(np.int32))
            (low, high), width = bounds.of(index), source.size // source.shape[0]
            needed = range(int(max(low.min(), 0)) // width, int(min(high.max(), source.size - 1)) // width + 1)
            return build.take(rows(source, needed), subtract(index, np.array(needed.start * width, index.dtype)))
        inputs = tuple(rows(each, wanted) if _is_by_row(node, k) else each for k, each in enumerate(node.inputs))
        if inputs == node.inputs:
            return build.take(node, positions(node.shape)[within])
        return build.make(node.operation, inputs, shape, node.dtype)

    def is_by_turn(node: Node) -> bool:
        return len(node.shape) >= len(prior.shape) and node.shape[0] == prior.shape[0]

    return prior.rewritten(lambda roots: [rows(root, turns) if is_by_turn(root) else root for root in roots])


def _is_by_row(node: Node, position: int) -> bool:
    """Whether each row of the node reads only that row of this input."""
    source = node.inputs[position]
    if node.is_elementwise or node.op == "broadcast":
        keeps_rows = len(source.shape) == len(node.shape)
    else:
        keeps_rows = (node.op == "take" and position == 1) or (node.op in REDUCTIONS and 0 not in node.params["axes"])
    return keeps_rows and source.shape[:1] == node.shape[:1]
