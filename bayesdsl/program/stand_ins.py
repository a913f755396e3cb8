"""Gaussian stand-ins for the terms of a likelihood that read latent Gaussian sites through a linear predictor.

A stand-in is `pull * predictor - weight * predictor² / 2`. With them the sites have an exact Gaussian conditional,
which is near their true one. Weights and pulls are variables, so that warm-up fits them without compiling again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import numpyro.distributions as nd

from bayesdsl.graph import build
from bayesdsl.graph.algebra import divide, lifted, multiply, subtract, sum_of
from bayesdsl.graph.evaluate import Values, evaluate_on_host, substitute
from bayesdsl.graph.jacobian import is_affine, sparsity
from bayesdsl.graph.node import Node, constant, reading, variable
from bayesdsl.graph.sums import total
from bayesdsl.language.statements import Factor
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.program.conditionals import gaussian
from bayesdsl.program.conditionals.gaussian import NOISE, GaussianBlock
from bayesdsl.program.program import NotApplicableError, Program

WEIGHTS, PULLS, _PREDICTORS = "\0weights", "\0pulls", "\0predictors"
_NUDGE = 1e-3  # of a predictor, for its curvature by differences
_MOST_NEWTON_STEPS = 40
_LONGEST_ROW = 12
_MOST_HALVINGS = 30
_LEAST_GAIN = 0.1  # in log density


@dataclass(frozen=True)
class StandIns:
    block: GaussianBlock
    """The draw under them, given `WEIGHTS` and `PULLS`."""
    gradients: list[Node]
    """Of the log density under them, in each site of the block."""
    conditional: Node
    """The true log density of the sites."""
    excess: Node
    """Of the true terms over their stand-ins."""
    predictors: Node
    """End to end."""
    gains: Node
    """The factor by which the parameters multiply each stand-in."""
    slopes: Node
    """Of the true terms in their predictors, in the units of `WEIGHTS` and `PULLS`."""

    @classmethod
    def of(cls, program: Program, names: Sequence[str], points: Sequence[Values], largest_core: int) -> "StandIns":
        """Or a `NotApplicableError`."""
        found = predictors_of(program, names)
        seen = {name: _centred_if_free(program.factors[name].terms, node, points[0]) for name, node in found.items()}
        joined = build.join(list(seen.values()))
        weights, pulls, own = (variable(name, joined.shape) for name in (WEIGHTS, PULLS, _PREDICTORS))
        rewritten, true_terms, gains, start = program, [], [], 0
        for name, node in found.items():
            places, start = start + np.arange(node.size).reshape(node.shape), start + node.size
            factor, gain = program.factors[name], _gain(program.factors[name], node, names)
            true_terms += substitute([divide(factor.terms, gain)], {node: build.take(own, places)})
            gains.append(build.broadcast(gain, node.shape))
            weight, pull = (multiply(gain, build.take(each, places)) for each in (weights, pulls))
            rewritten = rewritten.with_factor(_stand_in(name, seen[name], weight, pull))
        at = [{**point, WEIGHTS: np.ones(joined.size), PULLS: np.zeros(joined.size)} for point in points]
        block, density = gaussian.derive(rewritten, names, at, largest_core), rewritten.conditional(names)
        variables = [program.sites[name].variable for name in names]
        flat, ends = gaussian.gradient(density, variables), np.cumsum([0, *(node.size for node in variables)])
        gradients = [
            build.take(flat, start + np.arange(node.size).reshape(node.shape))
            for node, start in zip(variables, ends, strict=False)
        ]
        slopes = gaussian.gradient(sum_of(total(terms, [_PREDICTORS]) for terms in true_terms), [own])
        excess = sum_of(
            subtract(*(total(each.factors[name].terms, names) for each in (program, rewritten))) for name in found
        )
        return cls(block, gradients, program.conditional(names), excess, joined, build.join(gains), slopes)

    def slopes_at(self, predictors: Node) -> Node:
        return substitute([self.slopes], {variable(_PREDICTORS, predictors.shape): predictors})[0]

    def at_mode(self, values: Values) -> tuple[dict[str, HostArray], HostArray, HostArray]:
        """The sites' conditional mode, by Newton's method on the host; and the weights and pulls that touch there."""
        sites = {name: np.asarray(values[name]) for name in self.block.drawn}
        (height,) = evaluate_on_host([self.conditional], values)
        for _ in range(_MOST_NEWTON_STEPS):
            weights, pulls = self._touching(at := {**values, **sites})
            at |= {WEIGHTS: weights, PULLS: pulls, NOISE: np.zeros(self.block.size)}
            trial = dict(zip(sites, evaluate_on_host(list(self.block.drawn.values()), at), strict=True))
            for _ in range(_MOST_HALVINGS):
                if (gain := evaluate_on_host([self.conditional], {**values, **trial})[0] - height) > 0:
                    sites, height = trial, height + gain
                    break
                trial = {name: (sites[name] + value) / 2 for name, value in trial.items()}
            if not gain > _LEAST_GAIN:
                break
        return sites, weights, pulls

    def _touching(self, values: Values) -> tuple[HostArray, HostArray]:
        """A term that is not concave there gets the size of its curvature, so that the step still goes uphill."""
        (here,) = evaluate_on_host([self.predictors], values)
        nudge = _NUDGE * (-1) ** np.arange(here.size)  # a softmax would not feel the same one in all its logits
        below, above = (evaluate_on_host([self.slopes], {**values, _PREDICTORS: here + x})[0] for x in (-nudge, nudge))
        weights, slopes = np.abs(below - above) / (2 * _NUDGE), (below + above) / 2
        is_sound = np.isfinite(weights)
        return np.where(is_sound, weights, 1), np.where(is_sound, slopes + weights * here, here)


def predictors_of(program: Program, names: Sequence[str]) -> dict[str, Node]:
    """For each factor that is not Gaussian in these sites, the last affine node through which it reads them."""
    found, layout = {}, program.layout(names)
    for factor in program.blanket(names):
        if gaussian.is_gaussian(Program(program.sites, {factor.name: factor}), list(names)):
            continue
        if not factor.value.reads.isdisjoint(names):
            raise NotApplicableError(f"'{factor.name}' is not Gaussian")
        for node in reversed(reading([factor.terms], names)):
            if is_affine(node, layout) and _is_read_in_short_rows(factor.terms, node, names):
                found[factor.name] = node
                break
        else:
            raise NotApplicableError(f"'{factor.name}' does not read it through one linear predictor")
    return found


def _is_read_in_short_rows(terms: Node, predictor: Node, names: Sequence[str]) -> bool:
    """Whether the terms read the sites through it alone, and each reads only a few of its elements."""
    (terms,) = substitute([terms], {predictor: variable(_PREDICTORS, predictor.shape)})
    if not terms.reads.isdisjoint(names) or (read := sparsity(terms, {_PREDICTORS: predictor.size})) is None:
        return False
    return bool(np.diff(read.indptr).max() <= _LONGEST_ROW)


def _centred_if_free(terms: Node, predictor: Node, point: Values) -> Node:
    """A softmax leaves the mean of each row free, and its stand-ins must not hold that still."""
    if len(predictor.shape) < 2 or predictor.shape[-1] < 2:
        return predictor
    (terms,) = substitute([terms], {predictor: variable(_PREDICTORS, predictor.shape)})
    trial = np.random.default_rng(0).normal(size=predictor.shape)
    own, shifted = (evaluate_on_host([terms], {**point, _PREDICTORS: x})[0] for x in (trial, trial - trial[..., :1]))
    return lifted(lambda x: x - x.mean(-1, keepdims=True))(predictor) if np.allclose(own, shifted) else predictor


def _gain(factor: Factor, predictor: Node, names: Sequence[str]) -> Node:
    """Normal terms around a bent mean grow as their scale shrinks, and so must their stand-ins."""
    scale = factor.parameters.get("scale", constant(1.0))
    is_apart = scale.reads and scale.reads.isdisjoint({*names, *predictor.reads})
    has_square = factor.family in (nd.Normal, nd.LogNormal) and factor.terms.shape == predictor.shape
    return lifted(lambda scale: scale**-2)(scale) if is_apart and has_square else constant(1.0)


def _stand_in(name: str, predictor: Node, weights: Node, pulls: Node) -> Factor:
    terms = lifted(lambda x, weights, pulls: x * (pulls - weights * x / 2))(predictor, weights, pulls)
    factor = Factor.of(name, nd.Normal, constant(np.zeros(predictor.shape)), terms, loc=predictor, scale=constant(1.0))
    return replace(factor, weight=weights)
