"""Marginalisation: a rewrite that sums or integrates some sites out of a program, exactly.

Conjugate sites and Gaussian blocks go by Chib's (1995) identity: for any value x of them, p(rest) is p(x, rest) over
p(x | rest), so their closed form is all that it takes. Finite labels are summed over, each independent group on its
own, and hidden Markov states by the forward algorithm (Rabiner, 1989).
"""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesdsl.errors import quoted
from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, lifted, multiply, subtract, sum_of, where
from bayesdsl.graph.compiled import compiled
from bayesdsl.graph.element_dependence import NONE
from bayesdsl.graph.evaluate import Values, evaluate_on_host, hoisted, substitute, work
from bayesdsl.graph.node import Node, Operation, constant, digest_of, ordered, variable
from bayesdsl.graph.sums import by_group
from bayesdsl.language.statements import Factor
from bayesdsl.numerics.arrays import HUGE, TINY, Array, HostArray
from bayesdsl.numerics.elementary import finite_or_impossible, log_sum
from bayesdsl.program.conditionals import conjugate, conjugate_pairs, enumeration, gaussian, hmm
from bayesdsl.program.conditionals.conjugate_pairs import Conditional
from bayesdsl.program.conditionals.enumeration import CANDIDATE, Choice, candidate
from bayesdsl.program.conditionals.gaussian import NOISE, GaussianBlock
from bayesdsl.program.conditionals.hmm import EVEN, ODD, StateChain
from bayesdsl.program.independence import ColourClass, Coupling, all_at_once, components, one_group
from bayesdsl.program.program import NotApplicableError, Program, Rewrite
from bayesdsl.program.rewrites import masked, with_constants

_UNROLLED_STATES = 8
_WORK_A_STEP = 300  # of a loop, besides its arithmetic
_NEGLIGIBLE = 1e-20  # a term this small leaves room for its rate to grow by 20 powers of ten
_WISHART_POWERS = {conjugate_pairs.WISHART: 1.0, conjugate_pairs.INVERSE_WISHART: -1.0}
_OPAQUE = "integral"

ClosedForm = Conditional | GaussianBlock | Choice | StateChain
"""The conditional distribution of some sites given all the others."""


def marginalize(program: Program, form: ClosedForm, near: Values, *, newton_steps: int = 1) -> Rewrite[ClosedForm]:
    """The program without the form's sites, whose density is the integral over them, with all its constants.

    One differentiable factor takes the place of the terms that read the sites. It has a term for each of their
    independent groups: each element of a conjugate site, each set of labels that are tied together, each Markov chain.
    The form is in the rewrite's `after`, since the sites are drawn from it once the others have moved.

    Args:
        program: No site that stays in it may have a bound that reads one of the form's.
        form: One of the `closed_forms`.
        near: A point where the density is positive. It affects only the rounding.
        newton_steps: To the mean of a Gaussian block. One is exact, and later ones correct its rounding where the mean
            is far from that at `near`.
    """
    names = sites_of(form)
    if isinstance(form, Conditional):
        integral = _integrate_conjugate(program, form, near)
    elif isinstance(form, GaussianBlock):
        integral = _integrate_gaussian(program, form, near, newton_steps)
    elif isinstance(form, StateChain):
        integral = sum_chains(program, names[0])
    elif form.table is not None:
        integral = _sum_table(program, names[0], form.table)
    else:
        integral = sum_labels(program, names, independent_groups(program, names))
    return Rewrite(integral.put_into(program, near), f"{quoted(names)} summed out", after=(form,))


def closed_forms(program: Program, names: Sequence[str], points: Sequence[Values]) -> list[ClosedForm]:
    """The ways to take some of these sites out, each checked at the `points`. Not all can be used together."""
    ends = [end for site in program.sites.values() for end in (site.support.low, site.support.high) if end]
    names = [name for name in names if not any(name in end.reads for end in ends)]
    discrete = [name for name in names if program.is_discrete(name)]
    continuous = [name for name in names if name not in discrete]
    return [*_continuous_forms(program, continuous, points), *_discrete_forms(program, discrete)]


def compatible(program: Program, forms: Sequence[ClosedForm]) -> list[ClosedForm]:
    """In order, each form that still holds when those chosen before it have been marginalised."""

    def reads(form: ClosedForm) -> set[str]:
        """A sum takes in whole terms, with the parts that do not read its labels."""
        is_sum = isinstance(form, Choice | StateChain)
        return set[str]().union(*map(program.neighbours, sites_of(form))) if is_sum else reads_of(form)

    chosen: list[ClosedForm] = []
    for form in forms:
        if all(reads(form).isdisjoint(sites_of(other)) and reads(other).isdisjoint(sites_of(form)) for other in chosen):
            chosen.append(form)
    return chosen


def sites_of(form: ClosedForm) -> tuple[str, ...]:
    if isinstance(form, Conditional | StateChain):
        return (form.site.name,)
    return tuple(form.drawn if isinstance(form, GaussianBlock) else form.results)


def reads_of(form: ClosedForm) -> set[str]:
    """The variables that the conditional depends on."""
    if isinstance(form, Conditional):
        nodes = list(form.parameters)
    elif isinstance(form, GaussianBlock):
        nodes = [*form.drawn.values(), form.log_determinant]
    else:
        nodes = [form.density] if isinstance(form, Choice) else [form.single, form.pair]
    return set[str]().union(*(node.reads for node in nodes))


@dataclass(frozen=True)
class GroupedIntegral:
    """The integral over some sites of all the terms that read them. It is also the `family` of its factor."""

    names: tuple[str, ...]
    groups: ColourClass
    terms: Node
    """The log of the integral over each group."""

    def put_into(self, program: Program, near: Values) -> Program:
        """The program without the sites. A factor stays for its terms that read none of them, or as a site's prior."""
        sites, factors = dict(program.sites), dict(program.factors)
        for name, group in self.groups.source_indices.items():
            factor, is_prior = factors[name], name in sites and name not in self.names
            if not is_prior and (program.bounds.of(group)[0] > NONE).all():
                del factors[name]
                continue
            if is_prior:
                sites[name] = replace(sites[name], law=None)
            checks = tuple(check for check in factor.requirements if check.holds.reads.isdisjoint(self.names))
            holds = factor.support.holds if factor.support.holds.reads.isdisjoint(self.names) else constant(True)
            factor = replace(factor, requirements=checks, support=replace(factor.support, holds=holds))
            factors[name] = masked(factor, lifted(jnp.equal)(group, NONE))
        rest = with_constants(replace(program, sites=sites, factors=factors), {name: near[name] for name in self.names})
        name, no_value = f"{', '.join(self.names)} (summed out)", constant(np.zeros(self.terms.shape))
        return rest.with_factor(Factor.of(name, GroupedIntegral, no_value, self.terms))


def independent_groups(program: Program, names: Sequence[str]) -> ColourClass:
    """The smallest groups of the sites' elements that no term reads two of."""
    groups = (all_at_once(program, names[0]) if len(names) == 1 else None) or components(program, names)
    indices = {name: build.broadcast(each, program.factors[name].shape) for name, each in groups.source_indices.items()}
    for name, own in zip(names, np.split(groups.group, np.cumsum([*program.layout(names).values()])), strict=False):
        if (index := indices[name]).size == own.size:  # a uniform prior does not read its site, but belongs with it
            indices[name] = where(lifted(jnp.equal)(index, NONE), own.reshape(index.shape).astype(index.dtype), index)
    return replace(groups, source_indices=indices)


def grouped_density(program: Program, groups: ColourClass) -> Node:
    """For each group, the sum of the terms that read it."""
    indices = groups.source_indices.items()
    return sum_of(by_group(program.factors[name].terms, index, groups.count) for name, index in indices)


def sum_labels(
    program: Program,
    names: Sequence[str],
    groups: ColourClass,
    density: Node | None = None,
    counts: HostArray | None = None,
) -> GroupedIntegral:
    """Over all joint states of each group of discrete sites.

    `density` takes the place of the `grouped_density`, and `counts` of the number of values of each element.
    """
    choice = enumeration.joint_states(program, names, groups, density or grouped_density(program, groups), counts)
    states = np.arange(choice.states, dtype=np.int32)
    if choice.states <= _UNROLLED_STATES and all(node.op != _OPAQUE for node in ordered([choice.density])):
        scores = [substitute([choice.density], {candidate: constant(state)})[0] for state in states]
        return GroupedIntegral(tuple(names), groups, lifted(_log_sum_by_element)(scores))

    def summed(values: Values) -> Array:
        score = hoisted([choice.density], values, [CANDIDATE])
        scores = lax.map(jax.checkpoint(lambda state: score({CANDIDATE: state})[0]), states)
        return log_sum(finite_or_impossible(scores).T)

    cost = choice.work + work([choice.density])
    terms = opaque(summed, [choice.density], [CANDIDATE], groups.count, cost, key=choice.states)
    return GroupedIntegral(tuple(names), groups, terms)


def sum_chains(program: Program, name: str) -> GroupedIntegral:
    """Over all paths of each chain of a site that has a `StateChain`."""
    chain, coupling = hmm.derive(program, name, in_full=True), Coupling.of(program, [name])
    assert chain is not None
    assert coupling is not None
    (count, length), nodes = chain.single.shape, [chain.single, chain.pair]
    terms = opaque(
        chain.log_normaliser, nodes, [EVEN, ODD], count, chain.work + _WORK_A_STEP * length, key=chain.states
    )
    return GroupedIntegral((name,), coupling.in_groups(chain.in_site(np.indices((count, length))[0]).ravel()), terms)


def opaque(
    function: Callable[[Values], Array], roots: Sequence[Node], own: Collection[str], size: int, cost: float, key: int
) -> Node:
    """A vector from a JAX function, as one operation that the analyses do not look into.

    The function is given the variables that the `roots` read, less its `own`. The roots and the `key` must determine
    it. `cost` is its counted work.
    """
    inputs = {min(node.reads): node for node in ordered(roots) if node.op == "variable" and node.reads.isdisjoint(own)}

    def traced(*arrays: Array) -> Array:
        return function(dict(zip(inputs, arrays, strict=True)))

    on_host = functools.cache(lambda: compiled(traced, *(np.zeros(each.shape, each.dtype) for each in inputs.values())))
    identity = digest_of(key, sorted(own), *(root.digest for root in roots))
    operation = Operation(_OPAQUE, identity, traced, lambda *arrays: np.asarray(on_host()(*arrays)), work=cost)
    return build.make(operation, list(inputs.values()), (size,), np.dtype(np.float64))


def _continuous_forms(program: Program, names: Sequence[str], points: Sequence[Values]) -> Iterator[ClosedForm]:
    left = list(names)
    for block in gaussian.affine_blocks(program, names):
        largest = [max(block, key=lambda name: program.sites[name].size)]
        for tried in [block, largest] if len(block) > 1 else [block]:
            with contextlib.suppress(NotApplicableError):
                yield gaussian.derive(program, tried, points)
                left = [name for name in left if name not in tried]
                break
    for name in left:
        with contextlib.suppress(NotApplicableError):
            conditional = conjugate.derive(program, name)
            conjugate.confirm(program, conditional, points)
            yield conditional


def _discrete_forms(program: Program, names: Sequence[str]) -> Iterator[ClosedForm]:
    for group in program.connected([name for name in names if enumeration.is_finite(program, name)]):
        if (found := enumeration.jointly(program, group)) is not None:
            yield found[0]
            continue
        for name in group:
            if (chain := hmm.derive(program, name)) is not None:
                yield chain
                continue
            with contextlib.suppress(NotApplicableError):
                first, *others = enumeration.by_element(program, name)[0]
                if not others and first.repeats == 1:
                    yield first


def _integrate_conjugate(program: Program, conditional: Conditional, near: Values) -> GroupedIntegral:
    site = conditional.site
    is_by_element = site.size > 1 and not site.event_shape and all_at_once(program, site.name)
    groups = (independent_groups if is_by_element else one_group)(program, [site.name])
    log_conditional = conditional.log_density()
    if conditional.family.power is not None and not site.is_proper:
        # With too few data the shape is negative and the integral diverges, though its formula stays finite.
        log_conditional = where(lifted(jnp.greater)(conditional.parameters[0], 0), log_conditional, -np.inf)
    (log_conditional,) = program.bounds.settled([log_conditional])
    index = groups.group[: log_conditional.size].reshape(log_conditional.shape).astype(np.int32)
    terms = subtract(grouped_density(program, groups), by_group(log_conditional, constant(index), groups.count))
    point = build.broadcast(_where_little_cancels(conditional, near), site.shape)
    return GroupedIntegral((site.name,), groups, substitute([terms], {site.variable: point})[0])


def _where_little_cancels(conditional: Conditional, near: Values) -> Node:
    """A value of the site at which Chib's identity keeps its digits. A constant is best, since its terms then fold."""
    site, family, parameters = conditional.site, conditional.family, conditional.parameters
    if conjugate_pairs.NORMAL in (family, family.whole):
        ends = site.support.low, site.support.high
        return lifted(lambda precision, shift, *ends: jnp.clip(shift / precision, *ends))(*parameters[:2], *ends)
    if family is conjugate_pairs.PARETO:
        return multiply(2.0, parameters[0])
    if (power := _WISHART_POWERS.get(family, family.power)) is None:  # probabilities enter by their logs alone
        return constant(np.array(near[site.name], float))
    # The term rate * x ** power is on both sides, and must stay small however the other sites move the rate.
    shape, rate = (np.max(each, initial=TINY) for each in evaluate_on_host(parameters, near))
    log_value = (np.log(shape if parameters[1].is_constant else _NEGLIGIBLE) - np.log(rate)) / power
    value = np.exp(np.clip(log_value, np.log(TINY), np.log(HUGE)))
    return constant(value * np.eye(site.shape[-1]) if family in _WISHART_POWERS else value)


def _integrate_gaussian(program: Program, block: GaussianBlock, near: Values, newton_steps: int) -> GroupedIntegral:
    """The identity is taken at the block's mean, where the conditional density is its normaliser."""
    names, no_noise = tuple(block.drawn), {variable(NOISE, (block.size,)): constant(np.zeros(block.size))}
    means = {program.sites[name].variable: constant(mean) for name, mean in block.means(near).items()}
    # A filter along a band carries the gradient too, so the determinant shares the first step's filter.
    (log_determinant,) = substitute([block.log_determinant], means)
    for _ in range(newton_steps):
        means = dict(zip(means, substitute(list(block.drawn.values()), means | no_noise), strict=True))
    groups = one_group(program, names)
    log_normaliser = add(multiply(-0.5, log_determinant), block.size * math.log(2 * math.pi) / 2)
    return GroupedIntegral(names, groups, add(substitute([grouped_density(program, groups)], means)[0], log_normaliser))


def _sum_table(program: Program, name: str, table: Node) -> GroupedIntegral:
    """A change point's table of scores lacks their common constant, so the identity is taken at the best value."""
    site, groups, scores = program.sites[name], one_group(program, [name]), lifted(finite_or_impossible)(table)
    best = lifted(lambda scores, lowest: lowest + scores.argmax())(scores, program.ranges[name][0].astype(np.int64))
    (joint,) = substitute([grouped_density(program, groups)], {site.variable: build.reshape(best, site.shape)})
    log_conditional = lifted(lambda scores: scores[scores.argmax()] - log_sum(scores))(scores)
    return GroupedIntegral((name,), groups, subtract(joint, log_conditional))


def _log_sum_by_element(scores: list[Array]) -> Array:
    """With elementwise operations alone, so that the analyses see which elements each term reads."""
    scores = [finite_or_impossible(score) for score in scores]
    highest = lax.stop_gradient(functools.reduce(jnp.maximum, scores, jnp.asarray(-HUGE)))
    return highest + jnp.log(sum(jnp.exp(score - highest) for score in scores))
