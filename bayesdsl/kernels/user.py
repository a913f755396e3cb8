"""Steps from a user's own distributions."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from bayesdsl.dist.scoring import log_prob, log_terms, unwrap
from bayesdsl.dist.variates import draw
from bayesdsl.errors import ModelError
from bayesdsl.graph.bounds import Range
from bayesdsl.graph.compiled import compiled
from bayesdsl.graph.element_dependence import dependence
from bayesdsl.graph.evaluate import Values, hoisted, work
from bayesdsl.graph.jaxprs import apply
from bayesdsl.graph.node import Node, variable
from bayesdsl.kernels.protocol import CALL_WORK, Kernel, State, States, Updates, accepts, for_chains
from bayesdsl.language.statements import Site
from bayesdsl.numerics.arrays import Array, positions
from bayesdsl.numerics.elementary import finite_or_impossible
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.program import Program

# A user's own distributions over some sites: proposals and full conditionals.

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


def require_full_conditional(program: Program, law: UserLaw, points: Sequence[Values]) -> None:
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
                    f"The Gibbs kernel for {', '.join(map(repr, names))} is not the full conditional. Between two "
                    f"values, its log density changes by {forth - back:.6g} and the model's by {change:.6g}. Check its "
                    "parameters (a Gamma takes a rate, and a Normal a standard deviation), and that it counts every "
                    f"term of {[factor.name for factor in program.blanket(names)]}."
                )
            here = {**here, **new} if np.isfinite(change) else here


def _fitted(distribution: Any, sites: Sequence[Site]) -> Distribution:
    names = ", ".join(repr(site.name) for site in sites)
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


@dataclass(frozen=True)
class UserGibbs(Kernel):
    law: UserLaw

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
