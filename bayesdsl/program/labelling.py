"""A rewrite that gives each row of a `MixtureSameFamily` a label, as if the model had declared one."""

import functools
from collections.abc import Mapping
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd

from bayesdsl.dist.scoring import log_terms, parameters, unvalidated
from bayesdsl.graph import build
from bayesdsl.graph.algebra import simplify, where
from bayesdsl.graph.jaxprs import apply
from bayesdsl.graph.node import Node, constant, variable
from bayesdsl.language.statements import Components, Factor, Site, Support, label_of
from bayesdsl.numerics.arrays import Array
from bayesdsl.program.program import Program
from bayesdsl.program.simplify import tidied


def unlabelled_mixtures(program: Program) -> list[tuple[Factor, Components]]:
    """Those of data. A weighted term is no longer a sum over labels."""
    return [
        (factor, factor.components)
        for factor in program.factors.values()
        if factor.components and factor.value.reads <= program.given and not factor.terms.reads <= program.given
        if factor.weight.equals(1) and factor.mask.is_constant
    ]


def with_labels(program: Program) -> Program:
    return functools.reduce(lambda so_far, each: _labelled(so_far, *each), unlabelled_mixtures(program), program)


def _labelled(program: Program, mixture: Factor, parts: Components) -> Program:
    name, (weights,) = label_of(mixture.name), parts.weights.values()
    label = variable(name, mixture.shape, np.int64)
    support = Support(True, constant(0.0), constant(weights.shape[-1] - 1.0))
    program = program.with_site(Site(name, label, (), support, True, None, None, None))
    picked = apply(_picked, dict(parts.parameters), label)
    for factor in (
        replace(_factor(program, name, parts.chooser, parts.weights, label, constant(True)), role="prior"),
        _factor(program, mixture.name, parts.family, picked, mixture.value, mixture.mask),
    ):
        program = program.with_factor(replace(factor, line=mixture.line))
    return program


def _picked(stacks: Mapping[str, Array], label: Array) -> dict[str, Array]:
    """An axis of length 1 is indexed by a plain 0, which gives the graph that `mean[label]` would."""
    indices = (*np.indices(label.shape, sparse=True), label)
    return {
        role: stack[tuple(index if length > 1 else 0 for index, length in zip(indices, stack.shape, strict=False))]
        for role, stack in stacks.items()
    }


def _factor(program: Program, name: str, family: type, given: Mapping[str, Node], value: Node, mask: Node) -> Factor:
    @unvalidated()
    def scored(given: Mapping[str, Array], value: Array) -> tuple[dict[str, Array], Array]:
        law: nd.Distribution = family(**given)
        return {role: jnp.asarray(each, float) for role, each in parameters(law).items()}, log_terms(law, value)

    own, terms = apply(scored, dict(given), value)
    mask = build.broadcast(build.reshape(mask, mask.shape + (1,) * (len(terms.shape) - len(mask.shape))), terms.shape)
    factor = replace(Factor.of(name, family, value, where(mask, terms, 0.0), **own), mask=mask)
    factor = factor.rewritten(simplify).rewritten(functools.partial(tidied, program.bounds))
    return replace(factor, is_discrete=family.support.is_discrete)  # type: ignore[attr-defined]
