"""From a model's body to its statements, in the precision that is in force."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from numpyro.distributions import constraints

from bayesdsl.dist.constructed import Ordered
from bayesdsl.dist.flattening import flattened
from bayesdsl.dist.improper import ImproperPrior
from bayesdsl.dist.scoring import (
    Elements,
    is_discrete,
    log_terms,
    parameters,
    requirements,
    support_conditions,
    unvalidated,
    unwrap,
)
from bayesdsl.dist.supports import Derived, describe, elementary, hides_atoms, interval_of, is_atom, support_of
from bayesdsl.errors import ModelError
from bayesdsl.graph.algebra import simplify
from bayesdsl.graph.evaluate import substitute
from bayesdsl.graph.folding import folded
from bayesdsl.graph.jaxprs import apply
from bayesdsl.graph.loops import with_scans_opened
from bayesdsl.graph.mahalanobis import with_distances
from bayesdsl.graph.node import Node, constant, ordered, variable
from bayesdsl.graph.operations import Lookup
from bayesdsl.graph.tables import once_a_label
from bayesdsl.language.noiseless import with_noiseless_states
from bayesdsl.language.running import Body, Message, distribution_of
from bayesdsl.language.statements import (
    Axis,
    Check,
    Components,
    Factor,
    Law,
    Site,
    Statements,
    Support,
    axis_names,
    completed,
    missing_cells_of,
    steps_of,
)
from bayesdsl.language.turns import VALUE, Turn, alike, is_array
from bayesdsl.language.weights import check_weights
from bayesdsl.numerics.arrays import Array, Shape

IMPROPER = (ImproperPrior, nd.ImproperUniform)
_WORTH_LABELS = (
    nd.Normal, nd.LogNormal, nd.MultivariateNormal, nd.Exponential, nd.Gamma, nd.Poisson, nd.BernoulliProbs,
    nd.BinomialProbs, nd.CategoricalProbs, nd.GeometricProbs,
)  # fmt: skip
_MASK, _WEIGHT = "(mask)", "(weight)"
_NOT_NEGATIVE = (type(constraints.simplex), constraints.multinomial, type(constraints.positive_ordered_vector))


def trace(body: Body) -> tuple[Statements, list[Lookup]]:
    """The statements, and the lookups that their indexing makes."""
    variables = _discover(body)
    lookups: list[Lookup] = []
    facts: dict[str, _Facts] = {}
    axes: dict[str, Axis] = {}

    origins: dict[str, tuple[Any, ...]] = {}
    loops: list[tuple[list[Turn], dict[str, Array]]] = []

    def arrays_of_statements(values: Mapping[str, Array], blank: Array) -> dict[str, dict[str, Any]]:
        messages = body.run(functools.partial(_supply, values, blank), axes=axes)
        loops.extend(alike(messages, values))
        origins.update((name, message["origin"]) for name, message in messages.items())
        arrays = {
            turn.message["name"]: {role: jnp.asarray(each) for role, each in turn.arrays.items() if role not in common}
            for turns, common in loops
            for turn in turns
        }
        for name, message in messages.items():
            if name in arrays:
                facts[name] = _Facts("", message["line"], message["infer"])
                continue
            facts[name], arrays[name] = _describe(message, values.get(name))
            for steps in message.get("pieces", ())[1:]:
                facts[steps_of(name)], arrays[steps_of(name)] = _describe_steps(message, *steps)
        return arrays

    nodes = apply(arrays_of_statements, variables, variable("", (), np.bool_), lookups=lookups)
    for turns, common in loops:
        for name, fact, own in _replayed(turns, common, nodes, lookups):
            facts[name], nodes[name] = fact, own
    nodes = _simplified(nodes)
    sites: dict[str, Site] = {}
    for name in (name for name in facts if name in variables):
        sites[name] = _site(name, variables[name], facts[name], nodes[name]).given_only(sites.keys())
    factors = {
        name: _factor(name, fact, nodes[name], origins.get(name, ()))
        for name, fact in facts.items()
        if fact.role != "deterministic"
    }
    given = {
        name: nodes[name]["given"] for name, fact in facts.items() if fact.role != "factor" and "given" in nodes[name]
    }
    imputed = {name: fact.notes["imputed"] for name, fact in facts.items() if "imputed" in fact.notes}
    derived = {name: node for name, node in given.items() if facts[name].role == "deterministic"}
    derived |= {name: derived.pop(completed(name)) for name in imputed}
    given |= {name: constant(np.array(fact.notes["data"])) for name, fact in facts.items() if "data" in fact.notes}
    hidden = {rename(name) for name in imputed for rename in (completed, missing_cells_of)}
    statements = Statements(
        sites,
        factors,
        deterministics=derived,
        observed={name: node for name, node in given.items() if facts[name].role == "likelihood"},
        dims={
            name: _all_axis_names(name, facts[name], node.shape) for name, node in given.items() if name not in hidden
        },
        axes=axes,
        repeats=_repeated_axes(facts, axes),
        imputed=imputed,
        censored={name: fact.notes["censored"] for name, fact in facts.items() if "censored" in fact.notes},
        limits={name: each for name, fact in facts.items() if (each := fact.notes.get("limits")) is not None},
        parts={name: fact.notes["part_of"] for name, fact in facts.items() if "part_of" in fact.notes},
    )
    if body.power == 1:
        check_weights(statements, [name for name, fact in facts.items() if "weights" in fact.notes])
    return with_noiseless_states(statements), lookups


def _replayed(
    turns: Sequence[Turn], common: Mapping[str, Array], inputs: Mapping[str, Mapping[str, Node]], lookups: list[Lookup]
) -> Iterator[tuple[str, "_Facts", dict[str, Any]]]:
    """What `_describe` gives for each turn, from one trace. `inputs` has, by name, the arrays that are not common."""
    first, names, uses = turns[0], [turn.message["name"] for turn in turns], list[Lookup]()
    blanks = {role: variable(f"\0{role}", node.shape, node.dtype) for role, node in inputs[names[0]].items()}
    facts, nodes = _from_parts(
        first.message, type(first.elements.base), first.elements.shape, {**common, **blanks}, uses
    )
    leaves, structure = jax.tree.flatten((nodes, [use.labels for use in uses]))
    shared = {
        role: node for role, node in inputs[names[0]].items() if all(inputs[name][role] is node for name in names)
    }
    leaves = substitute(leaves, {blanks[role]: node for role, node in shared.items()})
    settled = {node: node for node in ordered(leaves) if not any(name.startswith("\0") for name in node.reads)}
    for name, turn in zip(names, turns, strict=True):
        own = {blanks[role]: node for role, node in inputs[name].items()}
        nodes, labels = jax.tree.unflatten(structure, substitute(leaves, settled | own))
        lookups += [dataclasses.replace(use, labels=each) for use, each in zip(uses, labels, strict=True)]
        support = describe(support_of(turn.elements.base))
        yield name, dataclasses.replace(facts, notes=turn.message["infer"], support=support), nodes


def restated(factor: Factor) -> tuple[Factor, Site | None]:
    """The statement that has this one's family, parameters, value, mask and weight; and its site, if it is a prior."""
    name, is_prior = factor.name, factor.role == "prior"
    parts = {**factor.parameters, VALUE: factor.value, _WEIGHT: factor.weight}
    parts |= {} if factor.mask.equals(1) else {_MASK: factor.mask}
    message = {"type": "sample", "name": name, "line": factor.line, "is_observed": not is_prior}
    known = {role: np.array(node.value) for role, node in parts.items() if node.is_constant}
    facts, nodes = _from_parts(message, factor.family, factor.mask.shape, {**parts, **known}, None)
    nodes = _simplified(nodes)
    return _factor(name, facts, nodes), _site(name, factor.value, facts, nodes) if is_prior else None


def _from_parts(
    like: Message, family: type, shape: Shape, parts: Mapping[str, Any], lookups: list[Lookup] | None
) -> tuple["_Facts", dict[str, Any]]:
    """`_describe` for a distribution that is made afresh. Each part is a node or a known array."""
    found = []

    def arrays_of_statement(unknown: Mapping[str, Array]) -> dict[str, Any]:
        given = _as_given({**parts, **unknown})
        value, mask, weight = (given.pop(role, None) for role in (VALUE, _MASK, _WEIGHT))
        with unvalidated(), folded():
            d = family(**given).expand(shape)
        message: Message = like | {
            "fn": d if mask is None else d.mask(mask),
            "value": value,
            "scale": weight,
            "kwargs": {},
        }
        facts, arrays = _describe(message, None if like["is_observed"] else value)
        found.append(facts)
        return arrays

    nodes = apply(
        arrays_of_statement, {role: each for role, each in parts.items() if isinstance(each, Node)}, lookups=lookups
    )
    return found[0], nodes


def _simplified(nodes: Any) -> Any:
    leaves, structure = jax.tree.flatten(nodes)
    return jax.tree.unflatten(structure, once_a_label(with_distances(simplify(with_scans_opened(leaves)))))


def scores(body: Body, values: Mapping[str, Array], *, folding: bool) -> dict[str, Array]:
    """The terms of each factor, and each deterministic quantity, at these values of all the sites."""
    found = {}
    for name, message in body.run(lambda message: values.get(message["name"]), folding=folding).items():
        arrays = _describe(message, values.get(name))[1]
        found[name] = arrays.get("terms", arrays["given"])
        found |= {
            steps_of(name): _describe_steps(message, *steps)[1]["terms"] for steps in message.get("pieces", ())[1:]
        }
    return found


def _all_axis_names(name: str, facts: "_Facts", shape: Shape) -> tuple[str, ...]:
    """The names that the user gave to the first axes, and made-up ones for the rest."""
    dims = facts.notes.get("dims")
    given = _numbered(axis_names(dims))
    if len(given) > len(shape) or len(set(given)) < len(given):
        raise ModelError(
            f"'{name}' has shape {shape}, so dims={dims!r} does not fit it. Give one name for each axis, at "
            f"{facts.line}."
        )
    return (*given, *(f"{name}_dim_{axis}" for axis in range(len(given), len(shape))))


def _numbered(dims: tuple[str, ...]) -> tuple[str, ...]:
    """xarray cannot hold one name twice, so a second "term" is "term_2"."""
    return tuple(f"{dim}_{dims[:k].count(dim) + 1}" if dim in dims[:k] else dim for k, dim in enumerate(dims))


def _repeated_axes(facts: Mapping[str, "_Facts"], axes: Mapping[str, Axis]) -> dict[str, str]:
    named = [axis_names(fact.notes.get("dims")) for fact in facts.values()]
    repeats = {new: dim for dims in named for dim, new in zip(dims, _numbered(dims), strict=True) if new != dim}
    for new in repeats.keys() & axes.keys():
        raise ModelError(
            f"The second use of the axis '{repeats[new]}' in dims= is called '{new}', but bd.index defines another "
            "axis of that name. Rename one of them."
        )
    return repeats


def _supply(values: Mapping[str, Array], blank: Array, message: Message) -> Array | None:
    if message["is_observed"]:
        return None
    if message["name"] in values:
        return values[message["name"]]
    d = distribution_of(message)
    return jnp.broadcast_to(blank, d.shape()).astype(int if is_discrete(d) else float)


def _discover(body: Body) -> dict[str, Node]:
    """A variable for each site. It takes a run of its own, since a site inside a `scan` learns its length late."""
    found: dict[str, Node] = {}

    def note(name: str, value: Array) -> None:
        found[name] = variable(name, value.shape, value.dtype)

    def supply(blank: Array, message: Message) -> Array | None:
        value = _supply({}, blank, message)
        if value is not None and "_scan_current_index" not in message["infer"]:
            note(message["name"], value)
        return value

    def run(blank: Array) -> None:
        for name, message in body.run(functools.partial(supply, blank)).items():
            if message["type"] == "sample" and not message["is_observed"]:
                note(name, message["value"])

    with contextlib.suppress(ModelError):  # the next run fails at the same place, and can name the unknown
        jax.eval_shape(run, True)
    return found


@dataclasses.dataclass
class _Facts:
    """What is known of a statement besides its arrays."""

    role: Any
    line: str
    notes: Mapping[str, Any]
    """What `sample` or `observe` passed on."""
    family: type = object
    event_shape: Shape = ()
    is_discrete: bool = False
    support: str = ""
    joint: Any = None
    requirements: tuple[tuple[str, str], ...] = ()
    rebuild: Any = None
    mixed: tuple[type, type] | None = None
    time_axis: int = 0


@unvalidated()
def _describe(message: Message, unknown: Array | None) -> tuple[_Facts, dict[str, Any]]:
    facts = _Facts("deterministic", message["line"], message.get("infer", {}))
    try:
        given = jnp.asarray(message["value"] if unknown is None else unknown)
        if message["type"] == "deterministic":
            return facts, {"given": given}
        d = distribution_of(message)
        scored, value = message.get("pieces", [(d, given)])[0]
        arrays = {"given": given} | _density(message, scored, value, facts)
        return facts, arrays if unknown is None else arrays | _prior(unwrap(d), facts)
    except (TypeError, ValueError, NotImplementedError) as error:
        if isinstance(error, ModelError):
            raise
        raise ModelError(
            f"'{message['name']}' cannot be scored, at {message['line']}: {error!r}. Its parameters must be numbers or "
            "arrays (jnp.array([...]), not a list), and its distribution needs a `log_prob` and a `support`."
        ) from error


@unvalidated()
def _describe_steps(message: Message, d: Any, states: Array) -> tuple[_Facts, dict[str, Any]]:
    """The steps of a Markov chain are a factor of their own, so every rule sees their family and parameters."""
    facts = _Facts("prior", message["line"], {}, time_axis=len(distribution_of(message).batch_shape))
    return facts, _density(message, d, states, facts)


def _density(message: Message, d: Any, given: Array, facts: _Facts) -> dict[str, Any]:
    elements = unwrap(d)
    base, shape = elements.base, elements.shape
    facts.role = "factor" if type(base) is nd.Unit else "likelihood" if message["is_observed"] else "prior"
    facts.family, facts.event_shape, facts.support = type(base), base.event_shape, describe(support_of(base))
    facts.is_discrete = is_discrete(base)
    mask = jnp.broadcast_to(True if elements.mask is None else elements.mask, shape)
    weight = jnp.asarray(1.0 if message["scale"] is None else message["scale"], float)
    weight = jnp.broadcast_to(weight.reshape(weight.shape + (1,) * (d.event_dim - base.event_dim)), shape)
    value = given
    if facts.role != "factor":
        value = given.astype(int if given.dtype == bool else given.dtype).reshape(d.shape())
    if elements.mask is not None and facts.role == "likelihood":
        value = jnp.where(mask.reshape(shape + (1,) * base.event_dim), value, support_of(base).feasible_like(value))
    scored = base if elements.mask is None else _valid_where_masked(base, mask)
    needs = requirements(base)
    facts.requirements = tuple((need.parameter, need.must_be) for need in needs)
    return {
        "value": value,
        "parameters": {name: jnp.asarray(array, float) for name, array in parameters(base).items() if is_array(array)},
        "terms": jnp.where(mask, weight * log_terms(scored, value, message["value"]), 0),
        "mask": mask,
        "weight": weight,
        "requirements": [jnp.asarray(need.holds) for need in needs],
        "atoms": is_atom(base, value) if hides_atoms(base) else None,
        "inside": functools.reduce(jnp.logical_and, support_conditions(base, value), jnp.ones(shape, bool)),
        "components": _components(base, len(shape), facts) if type(base) is nd.MixtureSameFamily else None,
    }


def _components(mixture: Any, rank: int, facts: _Facts) -> tuple[dict[str, Array], dict[str, Array]] | None:
    """The weights and the parameters of `Components`, for a family in which labels could lead to exact draws."""
    chooser, parts = unwrap(mixture.mixing_distribution).base, unwrap(mixture.component_distribution)
    if type(parts.base) not in _WORTH_LABELS or parts.mask is not None:
        return None
    facts.mixed, stacks, given = (type(chooser), type(parts.base)), {}, parameters(parts.base)
    for role in _as_given(given):
        own = mixture.event_dim - parts.base.event_dim + parts.base.arg_constraints[role].event_dim
        stacks[role] = jnp.array(given[role], ndmin=rank + 1 + own)
    role = "logits" if type(chooser) is nd.CategoricalLogits else "probs"
    return {role: jnp.asarray(getattr(chooser, role), float)}, stacks


def _as_given(kept: Mapping[str, Any]) -> dict[str, Any]:
    """Of the parameters that a distribution keeps. A multivariate Normal adds a root of its matrix."""
    has_matrix = kept.keys() & {"covariance_matrix", "precision_matrix"}
    return {role: each for role, each in kept.items() if role != "scale_tril" or not has_matrix}


def _valid_where_masked(base: Any, mask: Array) -> Any:
    """A scale of 0 in a cell that does not exist would spoil the gradient. The counting families are safe already."""
    if base.event_dim or base.is_discrete:
        return base
    valid = copy.copy(base)
    for name, value in parameters(base).items():
        if base.arg_constraints.get(name) is constraints.positive and np.size(value) > 1:
            setattr(valid, name, jnp.where(mask, value, 1.0))
    return valid


def _prior(elements: Elements, facts: _Facts) -> dict[str, Any]:
    base = elements.base
    support = elementary(support_of(base))
    interval = interval_of(support)
    facts.is_discrete, facts.joint = support.is_discrete, support if interval is None else None
    low, high = interval or (0 if isinstance(support, _NOT_NEGATIVE) else None, None)
    if isinstance(base, Ordered):
        low, high = base.ends
    arrays: dict[str, Any] = {
        end: jnp.asarray(at, float) for end, at in (("low", low), ("high", high)) if at is not None
    }
    for moment in ("mean", "variance"):
        with contextlib.suppress(NotImplementedError, TypeError, ValueError, ZeroDivisionError):  # it may have none
            guess = base.rough_moment(moment) if isinstance(base, Derived) else getattr(base, moment)
            arrays[moment] = jnp.broadcast_to(jnp.asarray(guess, float), elements.shape + base.event_shape)
    leaves, make = flattened(base)
    if all(map(is_array, leaves)):
        facts.rebuild = functools.partial(_rebuilt, make, elements.shape)
        arrays["leaves"] = [jnp.asarray(leaf) for leaf in leaves]
    return arrays


def _rebuilt(make: Callable[[list[Array]], Any], shape: Shape, leaves: list[Array]) -> Any:
    return make(leaves).expand(shape)


def _factor(name: str, facts: _Facts, nodes: Mapping[str, Any], origin: tuple[Any, ...] = ()) -> Factor:
    needs = zip(facts.requirements, nodes["requirements"], strict=True)
    return Factor(
        name,
        facts.line,
        facts.role,
        facts.family,
        **{part: nodes[part] for part in ("value", "parameters", "terms", "mask", "weight", "atoms")},
        requirements=tuple(Check(*words, holds) for words, holds in needs),
        support=Check("value", facts.support, nodes["inside"]),
        is_discrete=facts.is_discrete,
        origin=origin,
        time_axis=facts.time_axis,
        components=facts.mixed
        and Components(facts.mixed[0], nodes["components"][0], facts.mixed[1], nodes["components"][1]),
    )


def _site(name: str, unknown: Node, facts: _Facts, nodes: Mapping[str, Any]) -> Site:
    is_data = facts.notes.get("is_outcome") or name.endswith(missing_cells_of(""))
    if facts.family is nd.Delta and nodes["value"] is unknown and not is_data:
        raise ModelError(f"'{name}' has a Delta prior, so it is not unknown. Use bd.deterministic, at {facts.line}.")
    is_proper = not issubclass(facts.family, IMPROPER) and nodes["mask"].equals(1) and nodes["weight"].equals(1)
    can_draw = is_proper and facts.rebuild is not None
    return Site(
        name,
        unknown,
        facts.event_shape,
        Support(facts.is_discrete, nodes.get("low"), nodes.get("high"), facts.joint),
        is_proper,
        Law(tuple(nodes["leaves"]), facts.rebuild) if can_draw else None,
        nodes.get("mean"),
        nodes.get("variance"),
        facts.notes.get("is_outcome", False),
        "_scan_current_index" in facts.notes,
    )
