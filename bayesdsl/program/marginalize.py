"""Summing a conjugate site out of its neighbours' conditional.

For any value of x, p(s | rest) = p(s, x | rest) / p(x | s, rest) (Chib, 1995), so the closed form is all that it takes.
"""

from collections.abc import Sequence

import numpy as np

from bayesdsl.graph.algebra import multiply, subtract
from bayesdsl.graph.evaluate import Values, substitute
from bayesdsl.graph.node import Node, constant, variable
from bayesdsl.graph.sums import total
from bayesdsl.program.conditionals.conjugate_pairs import Conditional
from bayesdsl.program.conditionals.gaussian import NOISE, GaussianBlock
from bayesdsl.program.program import Program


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
