"""Which sites may have separate modes.

A generalised linear model has a log-concave likelihood given its scales, in either form of a hierarchy, and needs no
search unless its priors conflict with the data. Every other way of reading a site is suspect.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import numpyro.distributions as nd

from bayesdsl.graph.evaluate import evaluate_on_host
from bayesdsl.graph.jacobian import is_affine
from bayesdsl.graph.node import Node
from bayesdsl.language.statements import Factor
from bayesdsl.program.conditionals.enumeration import is_finite
from bayesdsl.program.effects import scaled_by
from bayesdsl.program.program import Program

_LINEAR_PARAMETERS = {"loc", "logits", "gate_logits", "predictor", "cutpoints", "low", "high"}
_HEAVY_TAILS = (nd.StudentT, nd.Cauchy, nd.MultivariateStudentT)
_OTHER_SHAPES = (nd.MixtureSameFamily, nd.MixtureGeneral, nd.VonMises, nd.FoldedDistribution)
_REARRANGEMENTS = {"reshape", "broadcast", "transpose", "take", "join", "convert_element_type"}
_POWERS = {"pow", "integer_pow", "sqrt", "rsqrt", "square"}
_LINKS = {"logistic", "ndtr"}


def suspect_sites(program: Program, *, as_scales: bool = True) -> list[str]:
    """The continuous sites that some factor reads in a way that could give it separate modes.

    Without `as_scales`, the scales of effects are judged as any other site is.
    """
    unknown = [name for name in program.sites if name not in program.given]
    continuous = {name for name in unknown if not program.is_discrete(name)}
    labels = {name for name in unknown if name not in continuous and is_finite(program, name)}
    effects = continuous - {name for name in continuous if as_scales and scaled_by(program, name)}
    found = set[str]()
    for factor in program.factors.values():
        if factor.terms.reads & continuous and (
            not _is_regular(program, factor, continuous, effects, labels) or _may_conflict(program, factor, continuous)
        ):
            found |= factor.terms.reads
    return [name for name in unknown if name in found and name in continuous]


def nonlinear_sites(program: Program, suspects: Sequence[str]) -> list[str]:
    """Those that are suspect even given all other continuous sites, as a frequency is and its amplitude is not."""
    continuous = {name for name in program.sites if not program.is_discrete(name)}

    def alone(name: str) -> Program:
        factors = {factor.name: factor for factor in program.blanket([name])}
        return replace(program, factors=factors, given=program.given | (continuous - {name}))

    return [name for name in suspects if suspect_sites(alone(name), as_scales=False)]


def _is_regular(program: Program, factor: Factor, continuous: set[str], effects: set[str], labels: set[str]) -> bool:
    parameters = {role: node for role, node in factor.parameters.items() if node.reads & continuous}
    placed = set[str](factor.value.reads).union(*(node.reads for node in parameters.values()))
    is_location = not continuous.isdisjoint(factor.value.reads | parameters.get("loc", factor.value).reads)
    is_half = factor.family is nd.FoldedDistribution and factor.role == "prior"
    if (factor.terms.reads & continuous) - placed or factor.role == "factor":
        return False
    if (factor.family in _OTHER_SHAPES and not is_half) or (factor.family in _HEAVY_TAILS and is_location):
        return False
    if parameters and any(node.reads & labels for node in factor.parameters.values()):  # a mixture
        return factor.role == "prior" and not any(each.reads & labels for each in parameters.values())
    return is_affine(factor.value, dict.fromkeys(effects, 0)) and all(
        _is_linear(node, continuous, effects)
        or (role not in _LINEAR_PARAMETERS and _is_log_linear(program, node, continuous, effects))
        for role, node in parameters.items()
    )


def _may_conflict(program: Program, factor: Factor, continuous: set[str]) -> bool:
    """Whether the errors could either be small, with the priors far off, or large enough to absorb that conflict.

    For n Normal rows there are two such modes only if the data ask for more than 2 sqrt(n) prior standard deviations.
    """
    loc, scale = (factor.parameters.get(role, factor.value) for role in ("loc", "scale"))
    sites = [program.sites[name] for name in sorted(loc.reads)]
    moments = [(site.mean, site.variance) for site in sites]
    is_known = all(each is not None and each.is_constant for pair in moments for each in pair)
    if not (sites and is_known and factor.value.is_constant and scale.reads & continuous and loc.reads <= continuous):
        return False
    means = {site.name: np.broadcast_to(site.mean.value, site.shape) for site in sites if site.mean}
    (centre,), rng = evaluate_on_host([loc], means), np.random.default_rng(0)
    misfit = (np.log(factor.value.value) if factor.family is nd.LogNormal else factor.value.value) - centre
    steps = {site.name: site.variance.value**0.5 * rng.choice([-1, 1], site.shape) for site in sites if site.variance}
    reaches = [evaluate_on_host([loc], means | {name: means[name] + step})[0] - centre for name, step in steps.items()]
    level, spread = max(np.abs(each).mean() for each in reaches), min(each.std() or np.inf for each in reaches)
    return bool(max(abs(misfit.mean()) / level, misfit.std() / spread) > misfit.size**0.5)


def _is_linear(node: Node, continuous: Collection[str], effects: Collection[str]) -> bool:
    """Affine in the effects given the scales of hierarchies, and in those scales given the effects."""
    scales = [name for name in continuous if name not in effects]
    return all(is_affine(node, dict.fromkeys(names, 0)) for names in (effects, scales))


def _is_log_linear(program: Program, node: Node, continuous: set[str], effects: set[str]) -> bool:
    """A product of powers of positive sites, and of the usual inverse links of linear predictors."""
    moving = [source for source in node.inputs if source.reads & continuous]
    if node.op == "exp" or node.op in _LINKS:
        return _is_linear(moving[0], continuous, effects)
    if _is_linear(node, continuous, effects):
        return bool((program.bounds.of(node)[0] >= 0).all())
    if node.op == "pow" and len(moving) > 1:
        return False
    if node.op == "pow" and moving[0] is node.inputs[1]:
        return _is_linear(moving[0], continuous, effects)
    is_product = node.op in {"mul", "div", "cholesky", *_POWERS, *_REARRANGEMENTS}
    return is_product and all(_is_log_linear(program, source, continuous, effects) for source in moving)
