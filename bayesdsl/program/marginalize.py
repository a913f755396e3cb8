"""Summing a conjugate site out of its neighbours' conditional.

For any value of x, p(s | rest) = p(s, x | rest) / p(x | s, rest) (Chib, 1995), so the closed form is all that it takes.
"""

from collections.abc import Sequence

import numpy as np
import numpyro.distributions as nd

from bayesdsl.graph.algebra import multiply, subtract
from bayesdsl.graph.evaluate import Values, substitute
from bayesdsl.graph.node import Node, constant, variable
from bayesdsl.graph.sums import total
from bayesdsl.program.conditionals import conjugate_pairs
from bayesdsl.program.conditionals.conjugate_pairs import Conditional
from bayesdsl.program.conditionals.gaussian import NOISE, GaussianBlock
from bayesdsl.program.program import Program

LARGEST_HYPERPARAMETERS = 8


def marginal(program: Program, names: Sequence[str], summed: Conditional) -> Node:
    """The conditional of these sites without `summed`, which must be drawn afresh before anything reads it."""
    return subtract(program.conditional(names), total(program.bounds.settled([summed.log_density()])[0], names))


def without_gaussian_block(program: Program, names: Sequence[str], block: GaussianBlock, near: Values) -> Node:
    """The same for a Gaussian block. The identity is taken at the block's mean, where no large terms cancel."""
    variables = [program.sites[name].variable for name in block.drawn]
    start = {node: constant(mean) for node, mean in zip(variables, block.means(near).values(), strict=True)}
    means = substitute(
        list(block.drawn.values()), start | {variable(NOISE, (block.size,)): constant(np.zeros(block.size))}
    )
    (at_the_mean,) = substitute([program.conditional([*names, *block.drawn])], dict(zip(variables, means, strict=True)))
    return subtract(at_the_mean, multiply(0.5, block.log_determinant))


def worth_summing(program: Program, names: Sequence[str], conditionals: Sequence[Conditional]) -> Conditional | None:
    """The conjugate site that most ties these hyperparameters down, among those that are cheap to sum out."""
    if sum(program.sites[name].size for name in names) > LARGEST_HYPERPARAMETERS:
        return None
    usable = [each for each in conditionals if each.family not in (conjugate_pairs.PARETO, conjugate_pairs.NORMAL)]
    usable = [each for each in usable if each.site.name not in program.lumped]
    blanket = program.blanket(names)
    for each in usable:  # the other parameter of one population, as its rate is to its shape
        shared = [factor for factor in blanket if each.site.name in factor.terms.reads and factor.terms.size > 1]
        if each.site.size == 1 and any(factor.family in (nd.Gamma, nd.InverseGamma) for factor in shared):
            return each
    children = [each for each in usable if each.site.size > 1 and each.site.name in {factor.name for factor in blanket}]
    return max(children, key=lambda each: each.site.size, default=None)
