"""The steps that a user asks for in `kernels=`, and the user's own distributions as proposals or full conditionals."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from bayesdsl.dist.scoring import log_prob, log_terms, unwrap
from bayesdsl.dist.variates import draw
from bayesdsl.errors import ModelError, quoted
from bayesdsl.graph.bounds import Range
from bayesdsl.graph.compiled import compiled
from bayesdsl.graph.element_dependence import dependence
from bayesdsl.graph.evaluate import Values, evaluate, hoisted, work
from bayesdsl.graph.jaxprs import apply
from bayesdsl.graph.node import Node, variable
from bayesdsl.kernels import requests
from bayesdsl.kernels import slice as slice_sampling
from bayesdsl.kernels.adaptation import BlockTarget
from bayesdsl.kernels.elementwise_metropolis import ElementWalk
from bayesdsl.kernels.gradient_rules import gradient_step
from bayesdsl.kernels.metropolis import BlockMetropolis
from bayesdsl.kernels.nuts import NoUTurn
from bayesdsl.kernels.protocol import CALL_WORK, InOrder, Kernel, State, States, Updates, accepts, for_chains
from bayesdsl.kernels.requests import Request
from bayesdsl.kernels.rules import Candidate, Draft, in_parallel
from bayesdsl.language.statements import Site, Statements
from bayesdsl.numerics.arrays import Array, positions
from bayesdsl.numerics.elementary import finite_or_impossible
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program import moves
from bayesdsl.program.independence import all_at_once, is_elementwise
from bayesdsl.program.program import Program

_TRIAL_DRAWS = 4


@dataclass(frozen=True)
class UserLaw:
    """`function(values)` gives one distribution for the sites laid end to end, or one for each by name."""

    sites: Sequence[Site]
    function: Callable[[Values], Any]

    def _parts(self, values: Values) -> list[tuple[Sequence[Site], Distribution]]:
        given, names = self.function(values), [site.name for site in self.sites]
        if isinstance(given, Mapping) and set(given) == set(names):
            return [([site], _fitted(given[site.name], [site])) for site in self.sites]
        if not isinstance(given, Distribution):
            raise ModelError(f"For {names}, give a distribution, or one for each site by name; got {given!r}.")
        return [(self.sites, _fitted(given, self.sites))]

    def draw(self, values: Values, random: RandomStream) -> dict[str, Array]:
        drawn: dict[str, Array] = {}
        for sites, distribution in self._parts(values):
            pieces = jnp.split(draw(random, distribution).ravel(), np.cumsum([site.size for site in sites])[:-1])
            drawn |= {
                site.name: piece.reshape(site.shape).astype(site.variable.dtype)
                for site, piece in zip(sites, pieces, strict=True)
            }
        return drawn

    def log_density(self, values: Values, of: Values, *, by_element: bool = False) -> Array:
        parts = self._parts(values)
        if by_element:
            (site,), distribution = parts[0]
            terms = log_terms(unwrap(distribution).base, of[site.name].reshape(distribution.shape()))
            return finite_or_impossible(terms).ravel()
        joined = [jnp.concatenate([of[site.name].ravel() for site in sites]).reshape(d.shape()) for sites, d in parts]
        return sum(log_prob(distribution, value) for (_, distribution), value in zip(parts, joined, strict=True))

    def stays_put(self, sites: Mapping[str, Site]) -> bool:
        """Whether it is a point mass at the current values, which is how a user holds sites still."""
        drawn = apply(
            lambda values: [getattr(unwrap(d).base, "v", None) for _, d in self._parts(values)],
            {name: site.variable for name, site in sites.items()},
        )
        return bool(drawn == [site.variable for site in self.sites])

    def is_elementwise(self) -> bool:
        """Whether it proposes each element of its one site from that element alone."""
        site = self.sites[0]
        new = variable("\0proposed", site.shape, site.variable.dtype)

        def terms(old: Array, new: Array) -> Array | None:
            if unwrap(self._parts({site.name: old})[0][1]).base.event_dim:
                return None
            return self.log_density({site.name: old}, {site.name: new}, by_element=True)

        node = apply(terms, site.variable, new) if len(self.sites) == 1 else None
        found = None if node is None else dependence(node, site.variable)
        own = positions((site.size,))
        return (
            found is not None
            and found.source_index.is_constant
            and bool(((found.source_index.value == own) | (found.source_index.value < 0)).all())
        )


@dataclass(frozen=True)
class UserGibbs(Kernel):
    law: UserLaw
    kind = "user_gibbs"

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        return self.law.draw(values, random), state

    def work(self, states: States) -> float:
        return 3 * CALL_WORK


@dataclass(frozen=True)
class UserMetropolis(Kernel):
    law: UserLaw
    density: Node
    """The conditional: a scalar, or one term for each element if they are accepted one by one."""
    ranges: Mapping[str, Range]
    """The density takes these for granted, so a proposal must be tested against them."""
    kind = "user_metropolis"

    def init(self, chains: Sequence[Values]) -> tuple[list[Updates], States]:
        return [{} for _ in chains], for_chains(len(chains), accepted=0, tried=0)

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        by_element, proposed = bool(self.density.shape), self.law.draw(values, random)
        density = hoisted([self.density], values, proposed)
        log_proposal = functools.partial(self.law.log_density, by_element=by_element)
        new, old = (finite_or_impossible(density(at)[0]) for at in (proposed, values))
        log_ratio = new - old + log_proposal({**values, **proposed}, values) - log_proposal(values, proposed)
        for name, value in proposed.items():
            inside = (value >= self.ranges[name][0]) & (value <= self.ranges[name][1])
            log_ratio = jnp.where(inside.ravel() if by_element else inside.all(), log_ratio, -jnp.inf)
        accepted, _ = accepts(random, log_ratio)
        updates = {
            name: jnp.where(accepted.reshape(value.shape) if by_element else accepted, value, values[name])
            for name, value in proposed.items()
        }
        return updates, {"accepted": state["accepted"] + accepted.astype(float).mean(), "tried": state["tried"] + 1}

    def adapt(self, states: States, *, reshape: bool) -> States:
        return for_chains(len(states["tried"]), accepted=0, tried=0)

    def work(self, states: States) -> float:
        return 2 * work([self.density]) + 4 * CALL_WORK

    def report(self, states: States) -> dict[str, Any]:
        return {"acceptance_rate": float(states["accepted"].sum() / max(states["tried"].sum(), 1))}


@dataclass(frozen=True)
class RequestedStep:
    names: tuple[str, ...]
    request: Request
    law: UserLaw | None

    def reads(self, program: Program) -> frozenset[str]:
        """The sites that it moves or reads."""
        variables = {name: site.variable for name, site in program.sites.items()}
        drawn = (
            [] if (law := self.law) is None else apply(lambda values: jax.tree.leaves(law.function(values)), variables)
        )
        return frozenset(self.names).union(*(node.reads for node in drawn))

    def __call__(self, draft: Draft) -> Candidate:
        step = self._built_in(draft.program) if self.law is None else self._from_law(draft, self.law)
        return replace(step, reason="asked for in kernels=", is_final=True)

    def _from_law(self, draft: Draft, law: UserLaw) -> Candidate:
        program, names = draft.program, self.names
        if isinstance(self.request, requests.Gibbs):
            _require_full_conditional(program, law, draft.points)
            return Candidate.of(names, UserGibbs(law), "your Gibbs step", exact=True)
        elements = all_at_once(program, names[0]) if program.sites[names[0]].size > 1 and law.is_elementwise() else None
        density = (
            program.conditional(names) if elements is None else moves.grouped_conditional(program, names, elements)
        )
        method = "independence Metropolis" if isinstance(self.request, requests.Independence) else "Metropolis"
        words = f"{method} from your proposal{in_parallel(elements.count if elements else 1)}"
        return Candidate.of(names, UserMetropolis(law, density, program.ranges), words)

    def _built_in(self, program: Program) -> Candidate:
        names, request = self.names, self.request
        if isinstance(request, requests.Slice):
            parts = [slice_sampling.by_element(program, name) for name in names]
            words = parts[0].kernel if len(parts) == 1 else "slice by element"
            return Candidate.of(names, InOrder(tuple(part.transition for part in parts)), words)
        discrete = list(filter(program.is_discrete, names))
        if (
            isinstance(request, requests.RandomWalk)
            and len(names) == 1
            and (discrete or is_elementwise(program, *names))
        ):
            found, how = moves.by_element(program, names[0])
            walks = InOrder(tuple(ElementWalk(move, request.scale) for move in found))
            return Candidate.of(names, walks, "random-walk Metropolis" + (f", {how}" if how else ""))
        if discrete:
            raise ModelError(
                f"{type(request).__name__} on a block needs continuous sites, and {quoted(discrete)} is discrete. "
                "Leave it out."
            )
        target = BlockTarget.of(program, names)
        if isinstance(request, requests.RandomWalk):
            walk = BlockMetropolis(target, independent=False, fixed_scale=request.scale)
            return Candidate.of(names, walk, f"random-walk Metropolis on {target.size}")
        return gradient_step(names, NoUTurn(target))


def requested_steps(statements: Statements, kernels: Mapping[Any, Any] | None) -> list[RequestedStep]:
    found = requests.checked_requests(statements, kernels)
    return [RequestedStep(names, request, _user_law(statements, names, request)) for names, request in found.items()]


class _Everything(Mapping[str, Array]):
    """What a user's conditional may read: the sites, then the data and the derived quantities."""

    def __init__(self, values: Values, statements: Statements) -> None:
        self._values, self._sites = values, statements.sites
        self._derived: dict[str, Node] = {**statements.observed, **statements.deterministics}

    def __getitem__(self, name: str) -> Array:
        return self._values[name] if name in self._sites else evaluate([self._derived[name]], self._values)[0]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._sites, *self._derived])

    def __len__(self) -> int:
        return len(self._sites) + len(self._derived)


def _user_law(statements: Statements, names: tuple[str, ...], request: Request) -> UserLaw | None:
    """The user's distribution, tried once so that a fault in it shows before anything is compiled."""
    function: Callable[[Values], Any]
    match request:
        case requests.Gibbs(conditional):
            function = lambda values: conditional(_Everything(values, statements))  # noqa: E731
        case requests.Metropolis(proposal):
            function = lambda values: proposal(values[names[0]] if len(names) == 1 else {n: values[n] for n in names})  # noqa: E731
        case requests.Independence(fixed):
            function = lambda values: fixed  # noqa: E731
        case _:
            return None
    law = UserLaw([statements.sites[name] for name in names], function)
    shapes = {name: jax.ShapeDtypeStruct(site.shape, site.variable.dtype) for name, site in statements.sites.items()}
    try:
        jax.eval_shape(lambda values: law.draw(values, RandomStream(np.uint64(0))), shapes)
    except (TypeError, ValueError, KeyError, NotImplementedError) as error:
        if isinstance(error, ModelError):
            raise
        raise ModelError(f"The {type(request).__name__} kernel for {quoted(names)} fails: {error!r}") from error
    return law


def _require_full_conditional(program: Program, law: UserLaw, points: Sequence[Values]) -> None:
    """Hold a Gibbs step against the joint density, between the feasible points and between its own draws."""
    names = [site.name for site in law.sites]
    if law.stays_put(program.sites):
        return

    def trial(here: Values, there: Values, key: Array) -> tuple[Values, Array, Array]:
        """A draw, or for key 0 the sites as they are `there`; and the log densities of going there and back."""
        drawn = law.draw(here, RandomStream(key))
        new = {name: jnp.where(key == 0, there[name], drawn[name]) for name in names}
        return new, law.log_density(here, new), law.log_density({**here, **new}, here)

    run = compiled(trial, points[0], points[0], np.uint64(0))
    for number, (start, there) in enumerate(zip(points, [*points[1:], points[0]], strict=True)):
        here = start
        for key in [*range(1 + number * _TRIAL_DRAWS, 1 + (number + 1) * _TRIAL_DRAWS), 0]:
            new, forth, back = jax.tree.map(np.asarray, run(here, there, np.uint64(key)))
            change, rounding = program.change(here, new)
            if any(
                ((new[name] < program.ranges[name][0]) | (new[name] > program.ranges[name][1])).any() for name in names
            ):
                change = -np.inf
            slack = rounding + 1e-6 * (1 + abs(change)) + 1e-11 * abs(forth)
            if not (abs(forth - back - change) <= slack if np.isfinite(change) else forth == -np.inf):
                raise ModelError(
                    f"The Gibbs kernel for {quoted(names)} is not the full conditional. Between two "
                    f"values, its log density changes by {forth - back:.6g} and the model's by {change:.6g}. Check its "
                    "parameters (a Gamma takes a rate, and a Normal a standard deviation), and that it counts every "
                    f"term of {[factor.name for factor in program.blanket(names)]}."
                )
            here = {**here, **new} if np.isfinite(change) else here


def _fitted(distribution: Any, sites: Sequence[Site]) -> Distribution:
    names = quoted(site.name for site in sites)
    if not isinstance(distribution, Distribution):
        raise ModelError(f"For {names}, give a distribution; got {distribution!r}.")
    shape = sites[0].shape if len(sites) == 1 else (sum(site.size for site in sites),)
    split = len(shape) - distribution.event_dim
    pairs = zip(distribution.batch_shape[::-1], shape[:split][::-1], strict=False)
    if (
        len(distribution.shape()) > len(shape)
        or shape[split:] != distribution.event_shape
        or any(own not in (1, size) for own, size in pairs)
    ):
        raise ModelError(f"For {names} you gave a distribution of shape {distribution.shape()}, and {shape} is needed.")
    is_point = type(unwrap(distribution).base).__name__ == "Delta"
    if not is_point and any(site.support.is_discrete != distribution.is_discrete for site in sites):
        kinds = ("continuous", "discrete")
        raise ModelError(
            f"For {names} you gave a {kinds[distribution.is_discrete]} distribution for a "
            f"{kinds[not distribution.is_discrete]} site."
        )
    return distribution.expand(shape[:split])
