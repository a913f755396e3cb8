"""The auxiliary gradient sampler (Titsias and Papaspiliopoulos, 2018), for a Gaussian chain under another likelihood.

Pseudo-data are drawn a gradient step away, and the proposal is the exact Gaussian posterior given them. The prior is
handled exactly, so one tuning suits every value of its parameters. Each element's pseudo-data are the more precise, the
larger the likelihood's curvature is there.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from jax import lax

from bayesdsl.graph.algebra import lifted, sum_of
from bayesdsl.graph.evaluate import Values, hoisted, work
from bayesdsl.graph.node import Node, variable
from bayesdsl.graph.sums import total
from bayesdsl.kernels.protocol import CALL_WORK, Kernel, State, States, Updates, accepts, for_chains
from bayesdsl.kernels.rules import Candidate, Draft
from bayesdsl.language.statements import Factor, Site, steps_of
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.elementary import finite_or_impossible
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.conditionals import gaussian
from bayesdsl.program.conditionals.gaussian import NOISE, GaussianBlock
from bayesdsl.program.effects import is_long_gaussian_chain
from bayesdsl.program.program import NotApplicableError, Program
from bayesdsl.program.smoothness import roughness

PSEUDO_DATA, PSEUDO_ERROR = "\0pseudo data", "\0pseudo error"
_TRIES = 3
_BEST_RATE = 0.55
_LEAST_CURVATURE = 0.03  # of the mean, for elements with no data


@dataclass(frozen=True)
class LatentGaussian:
    site: Site
    likelihood: Node
    block: GaussianBlock
    """The draw from the prior given `PSEUDO_DATA`, which see each element with sd `PSEUDO_ERROR`."""


@dataclass(frozen=True)
class AuxiliaryGradient(Kernel):
    latent: LatentGaussian
    kind = "latent_gaussian"
    warmup = 500

    def init(self, chains: Sequence[Values]) -> tuple[list[Updates], States]:
        return [{} for _ in chains], self._cleared(len(chains), 0.3, np.ones(self.latent.site.shape))

    def _cleared(self, chains: int, error: float, by_element: HostArray) -> States:
        blank = 0 * by_element
        return for_chains(chains, error=error, by_element=by_element, turns=blank, jumps=blank, accepted=0, tried=0)

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        site, stream, error = self.latent.site, random.fork(), state["error"] * state["by_element"]
        likelihood = hoisted([self.latent.likelihood], values, [site.name])
        draw = hoisted(
            [self.latent.block.drawn[site.name]], {**values, PSEUDO_ERROR: error}, [site.name, PSEUDO_DATA, NOISE]
        )
        scored = jax.value_and_grad(lambda x: finite_or_impossible(likelihood({site.name: x})[0]))

        def weight(data: Array, x: Array, value: Array, gradient: Array) -> Array:
            return value + ((data - x - error**2 * gradient / 2) * gradient).sum()

        def attempt(number: Array, carry: tuple[tuple[Array, ...], Array]) -> tuple[tuple[Array, ...], Array]:
            (current, chances), random = carry, stream.at(number)
            data = current[0] + error**2 * current[2] + error * random.normal(site.shape)
            (x,) = draw({site.name: current[0], PSEUDO_DATA: data, NOISE: random.normal((site.size,))})
            proposed = (x, *scored(x))
            accepted, chance = accepts(random, weight(data, *proposed) - weight(data, *current))
            return jax.tree.map(lambda new, old: jnp.where(accepted, new, old), proposed, current), chances + chance

        first = (values[site.name], *scored(values[site.name]))
        (x, _, gradient), chances = lax.fori_loop(0, _TRIES, attempt, (first, jnp.zeros(())))
        rate = chances / _TRIES
        return {site.name: x}, state | {
            "error": jnp.minimum(state["error"] * jnp.exp(0.7 * adaptation_rate * (rate - _BEST_RATE)), 1e6),
            "turns": state["turns"] + (gradient - first[2]) ** 2,
            "jumps": state["jumps"] + (x - first[0]) ** 2,
            "accepted": state["accepted"] + rate,
            "tried": state["tried"] + 1,
        }

    def adapt(self, states: States, *, reshape: bool) -> States:
        by_element, curvatures = (
            states["by_element"][0],
            np.sqrt(states["turns"].sum(axis=0) / states["jumps"].sum(axis=0)),
        )
        if reshape and 0 < curvatures.mean() < np.inf:
            by_element = (curvatures / curvatures.mean() + _LEAST_CURVATURE) ** -0.5
        return self._cleared(len(states["error"]), np.exp(np.log(states["error"]).mean()), by_element)

    def work(self, states: States) -> float:
        latent = self.latent
        return _TRIES * (
            3 * work([latent.likelihood])
            + work(list(latent.block.drawn.values()))
            + 80 * latent.site.size
            + 10 * CALL_WORK
        )

    def report(self, states: States) -> dict[str, Any]:
        return {
            "acceptance_rate": float(states["accepted"].sum() / max(states["tried"].sum(), 1)),
            "scale": float(states["error"][0]),
        }


def gaussian_chains(draft: Draft) -> Iterator[Candidate]:
    """Such as the log variances of stochastic volatility."""
    program = draft.program
    for name in draft.open:
        if is_long_gaussian_chain(program, name) and not roughness(program, [name]):
            with contextlib.suppress(NotApplicableError):
                latent = _derive(program, name, draft.points)
                proposal = "from its Gaussian prior given pseudo-data a gradient step away"
                yield Candidate.of([name], AuxiliaryGradient(latent), f"Metropolis on {latent.site.size:,}, {proposal}")


def _derive(program: Program, name: str, points: Sequence[Values]) -> LatentGaussian:
    site, first = program.sites[name], program.factors[name]
    prior = {name: first, steps_of(name): program.factors.get(steps_of(name), first)}
    data, error = variable(PSEUDO_DATA, site.shape), variable(PSEUDO_ERROR, site.shape)
    terms = lifted(lambda data, x, error: -0.5 * error**-2 * jnp.square(data - x))(data, site.variable, error)
    seen = Factor.of(PSEUDO_DATA, nd.Normal, data, terms, loc=site.variable, scale=error)
    at = [{**point, PSEUDO_DATA: point[name], PSEUDO_ERROR: np.ones(site.shape)} for point in points]
    block = gaussian.derive(Program(program.sites, prior).with_factor(seen), [name], at)
    likelihood = sum_of(total(factor.terms, [name]) for factor in program.blanket([name]) if factor.name not in prior)
    return LatentGaussian(site, likelihood, block)
