"""A latent Gaussian series, or shrunken coefficients, under another likelihood, together with their parameters.

Under Gaussian stand-ins for the likelihood, the sites are a linear map of white noise for any value of the parameters.
The true posterior leaves that noise nearly white, and nearly independent of the parameters (Murray and Adams, 2010). So
they move by Metropolis with the noise held, and the noise by Hamiltonian steps whose Gaussian part is an exact rotation
(Shahbaba and others, 2014). Both moves are tested against the true density, so poor stand-ins only cost time.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesdsl import thresholds
from bayesdsl.errors import quoted
from bayesdsl.graph.algebra import add, multiply, simplify
from bayesdsl.graph.evaluate import Values, evaluate, fixed_inputs, hoisted, substitute, work
from bayesdsl.graph.node import Node
from bayesdsl.kernels.adaptation import BlockTarget
from bayesdsl.kernels.collapsed import few_parameters
from bayesdsl.kernels.gibbs import VARIATE_WORK
from bayesdsl.kernels.metropolis import BlockMetropolis
from bayesdsl.kernels.protocol import CALL_WORK, Kernel, State, States, Updates, accepts, for_chains, stacked
from bayesdsl.kernels.rules import Candidate, Draft
from bayesdsl.numerics import lockstep
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.elementary import finite_or_impossible
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.conditionals import gaussian
from bayesdsl.program.conditionals.gaussian import NOISE
from bayesdsl.program.effects import is_long_gaussian_chain
from bayesdsl.program.local_scales import local_scales
from bayesdsl.program.program import NotApplicableError, Program
from bayesdsl.program.smoothness import roughness
from bayesdsl.program.stand_ins import PULLS, WEIGHTS, StandIns, predictors_of
from bayesdsl.program.transforms import ChangeOfVariables

_BEST_RATE = 0.65
_TURN = 0.9  # the least angle of a trajectory, in radians; a quarter turn would give a fresh draw
_MOST_LEAPFROGS = 16
_SHARE_OF_SHORT_STEPS = 0.1  # they free a chain from a spot that is far sharper than the stand-ins
_TRIES = 3  # of the parameters in a sweep; they share the factorisation that whitens the sites
_REASON = "Normal priors, under a likelihood that is not Gaussian in them"
_TRUST = 10  # the draws that the old stand-ins count for


class _Point(NamedTuple):
    noise: Array
    score: Array
    force: Array
    """The gradient of the score, less that of white noise."""
    sites: list[Array]


@dataclass(frozen=True)
class LatentGaussian(Kernel):
    stand_ins: StandIns
    drawn: list[Node]
    """The sites, given `NOISE` and the parameters' unconstrained coordinates."""
    density: Node
    """Of those two."""
    metropolis: BlockMetropolis | None
    """It proposes the parameters, if there are any, and learns their spread."""
    kind = "latent_gaussian"
    warmup = 300

    def init(self, chains: Sequence[Values]) -> tuple[list[Updates], States]:
        with np.errstate(all="ignore"):
            modes = [self.stand_ins.at_mode(values) for values in chains]
        own = stacked([self._cleared(1, weights, pulls, 0.3) for _, weights, pulls in modes])
        return [sites for sites, _, _ in modes], (own, self.metropolis.init(chains)[1] if self.metropolis else {})

    def _cleared(self, chains: int, weights: HostArray, pulls: HostArray, angle: float) -> States:
        leapfrogs, sums = min(np.ceil(_TURN / angle), _MOST_LEAPFROGS), np.zeros((4, weights.size))
        tuning = {"weights": weights, "pulls": pulls, "angle": angle, "leapfrogs": leapfrogs}
        return for_chains(chains, **tuning, sums=sums, count=0, accepted=0, tried=0)

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        (own, fitted), metropolis, stream = state, self.metropolis, random.fork()
        values = {**values, WEIGHTS: own["weights"], PULLS: own["pulls"]}
        moving = [metropolis.target.block.name] if metropolis else []
        factors = fixed_inputs([self.density, *self.drawn], [NOISE])
        factorised = hoisted(factors, values, moving)
        gradients = evaluate(self.stand_ins.gradients, values)

        def scored(frame: list[Array], noise: Array) -> _Point:
            def score(noise: Array) -> tuple[Array, list[Array]]:
                found = evaluate([self.density, *self.drawn], {NOISE: noise}, dict(zip(factors, frame, strict=True)))
                return found[0], found[1:]

            (value, sites), gradient = jax.value_and_grad(score, has_aux=True)(noise)
            return _Point(noise, finite_or_impossible(value), gradient + noise, sites)

        def whitened(frame: list[Array]) -> Array:
            """The noise that gives the sites as they are is minus the gradient in it, under the stand-ins."""
            drawn = functools.partial(evaluate, self.drawn, known=dict(zip(factors, frame, strict=True)))
            return -jax.vjp(lambda noise: drawn({NOISE: noise}), np.zeros(self.stand_ins.block.size))[1](gradients)[0]

        def attempt(number: Array, at: State) -> State:
            """The first only whitens the sites, in the same loop so that all is compiled once."""
            random, is_first, proposed, correction = stream.at(number), number == 0, at["parameters"], 0.0
            if metropolis:
                proposed, correction, is_independent = metropolis.propose(proposed, at["fitted"], random)
                proposed = jnp.where(is_first, at["parameters"], proposed)
            frame = factorised(dict.fromkeys(moving, proposed))
            point = scored(frame, lockstep.branch(is_first, lambda: whitened(frame), at["point"].noise))
            log_ratio = point.score - at["point"].score + correction
            accepted = accepts(random, log_ratio)[0] | is_first
            if metropolis:
                tried = ~is_first * jnp.stack([1.0 - is_independent, 1.0 * is_independent])
                tuned = metropolis.tuned(at["fitted"], tried, log_ratio, accepted, adaptation_rate / _TRIES)
                at = at | {"fitted": at["fitted"] | tuned}
            at = at | _chosen(accepted, {"parameters": proposed, "frame": frame, "point": point}, at)
            point, chance = _rotated(functools.partial(scored, at["frame"]), at["point"], own, random)
            is_sound = jnp.where(is_first, at["point"].score > -jnp.inf, at["is_sound"])
            return at | {"point": point, "chances": at["chances"] + chance, "is_sound": is_sound}

        start, names = (
            metropolis.target.unconstrained(values) if metropolis else jnp.zeros(0),
            self.stand_ins.block.drawn,
        )
        noise, rounds = jnp.zeros(self.stand_ins.block.size), self._rounds
        begun = {"parameters": start, "fitted": fitted, "chances": 0.0, "is_sound": False}
        begun["frame"] = [jnp.zeros(node.shape, node.dtype) for node in factors]
        begun["point"] = _Point(noise, jnp.zeros(()), noise, [values[name] for name in names])
        end = lax.fori_loop(0, rounds, attempt, begun)
        updates, fitted = dict(zip(names, end["point"].sites, strict=True)), end["fitted"]
        if metropolis:
            has_moved = (end["parameters"] != start).any()
            updates |= _chosen(has_moved, metropolis.target.sites(values, end["parameters"]), values)
            fitted = metropolis.target.observe(fitted, end["parameters"])
        updates = _chosen(end["is_sound"], updates, values)  # the factorisation can fail at extreme parameters
        own = own | lockstep.branch(
            adaptation_rate > 0, lambda: self._observed(own, values | updates), {k: own[k] for k in ("sums", "count")}
        )
        rate = end["chances"] / rounds
        angle = jnp.minimum(own["angle"] * jnp.exp(adaptation_rate * (rate - _BEST_RATE)), np.pi / 2)
        return updates, (own | {"angle": angle, "accepted": own["accepted"] + rate, "tried": own["tried"] + 1}, fitted)

    @property
    def _rounds(self) -> int:
        """Where other steps move the conditional, they are what limits the mixing, and further tries would be lost."""
        if self.metropolis is None:
            return 1
        has_others = bool(self.stand_ins.block.log_determinant.reads - {WEIGHTS, *self.metropolis.target.block.stored})
        return 1 + (1 if has_others else _TRIES)

    def _observed(self, own: State, values: Values) -> State:
        predictors = self.stand_ins.predictors
        x, slopes = evaluate([predictors, self.stand_ins.slopes_at(predictors)], values)
        return {"sums": own["sums"] + jnp.stack([x, slopes, x * x, x * slopes]), "count": own["count"] + 1}

    def adapt(self, states: States, *, reshape: bool) -> States:
        """Each stand-in's slope becomes the least squares line through the true slopes at the draws."""
        own, fitted = states
        chains, count, angle = len(own["count"]), own["count"].sum(), float(np.exp(np.log(own["angle"]).mean()))
        cleared = self._cleared(chains, own["weights"][0], own["pulls"][0], angle)
        weights, pulls = own["weights"], own["pulls"]
        if reshape and count:
            x, slopes, squares, products = own["sums"].sum(axis=0) / count
            with np.errstate(all="ignore"):
                seen = np.maximum((x * slopes - products) / (squares - x * x), 0)
            is_known, old = np.isfinite(seen) & (squares - x * x > 1e-14 * squares), weights.mean(axis=0)
            new = np.where(is_known, old + (seen - old) * count / (count + _TRUST), old)
            pulls = np.tile(np.where(np.isfinite(slopes), slopes + new * x, pulls.mean(axis=0)), (chains, 1))
            weights = np.tile(new, (chains, 1))
        fitted = self.metropolis.adapt(fitted, reshape=reshape) if self.metropolis else fitted
        return cleared | {"weights": weights, "pulls": pulls}, fitted

    def work(self, states: States) -> float:
        leapfrogs, roots = 1 if states is None else float(states[0]["leapfrogs"].mean()), [self.density, *self.drawn]
        gradient = 2.5 * work(roots, [NOISE]) + 10 * self.stand_ins.block.size + 5 * CALL_WORK
        return self._rounds * (work(roots) + (1 + leapfrogs) * gradient + VARIATE_WORK * self.stand_ins.block.size)

    def report(self, states: States) -> dict[str, Any]:
        own = states[0]
        rate = own["accepted"].sum() / max(own["tried"].sum(), 1)
        return {"acceptance_rate": float(rate), "scale": float(own["angle"][0])}


def _rotated(
    scored: Callable[[Array], _Point], start: _Point, own: State, random: RandomStream
) -> tuple[_Point, Array]:
    """One Hamiltonian transition of the noise, and the chance that it had."""
    momentum, angle = random.normal(start.noise.shape), jnp.minimum(own["angle"], np.pi / 2 / own["leapfrogs"])
    angle *= jnp.minimum(random.uniform() / _SHARE_OF_SHORT_STEPS, 1) ** 2

    def leapfrog(_: Array, carry: tuple[_Point, Array]) -> tuple[_Point, Array]:
        point, kicked = carry[0], carry[1] + angle / 2 * carry[0].force
        moved = scored(jnp.cos(angle) * point.noise + jnp.sin(angle) * kicked)
        return moved, jnp.cos(angle) * kicked - jnp.sin(angle) * point.noise + angle / 2 * moved.force

    end, last = lax.fori_loop(0, own["leapfrogs"].astype(int), leapfrog, (start, momentum))
    accepted, chance = accepts(random, end.score - start.score + (momentum @ momentum - last @ last) / 2)
    return jax.tree.map(functools.partial(jnp.where, accepted), end, start), chance


def _chosen(condition: Array, new: dict[str, Any], old: Values) -> dict[str, Any]:
    return {name: jax.tree.map(functools.partial(jnp.where, condition), each, old[name]) for name, each in new.items()}


def latent_blocks(draft: Draft) -> Iterator[Candidate]:
    """Such as the log variances of stochastic volatility, or the coefficients of a logistic horseshoe."""
    program = draft.program
    for name in draft.open:
        is_latent = name in draft.open and (is_long_gaussian_chain(program, name) or local_scales(program, name))
        if is_latent and not gaussian.is_gaussian(program, [name]) and (step := _step_for(draft, name)) is not None:
            yield step
            draft = draft.taking(step)


def _step_for(draft: Draft, name: str) -> Candidate | None:
    """With all the Normal sites that can join it; or if those fill in the precision, with the small ones."""
    program, small = draft.program, thresholds.LARGEST_SHARED_SITE
    if not _can_stand_in(program, [name]):
        return None
    normal = [other for other in draft.open if gaussian.has_normal_prior(program, other)]
    few = [other for other in normal if program.sites[other].size <= small]
    largest_core = thresholds.LARGEST_CORE_OF_STAND_INS
    for names in dict.fromkeys(_grown(program, name, others) for others in (normal, few, [])):
        with contextlib.suppress(NotApplicableError):
            return _candidate(draft, names, StandIns.of(program, names, draft.points, largest_core))
    return None


def _grown(program: Program, name: str, others: Sequence[str]) -> tuple[str, ...]:
    names, left = [name], sorted(set(others) - {name}, key=lambda other: (-program.sites[other].size, other))
    while near := [other for other in left if not program.neighbours(other).isdisjoint(names)]:
        left.remove(near[0])
        names += near[:1] if _can_stand_in(program, [*names, near[0]]) else []
    return tuple(names)


def _can_stand_in(program: Program, names: list[str]) -> bool:
    try:
        return bool(predictors_of(program, names)) and not roughness(program, names)
    except NotApplicableError:
        return False


def _candidate(draft: Draft, names: Sequence[str], stand_ins: StandIns) -> Candidate:
    program, block = draft.program, stand_ins.block
    reads = block.log_determinant.reads.union(*(node.reads for node in block.drawn.values()))
    parameters = few_parameters(draft, names, [name for name in draft.open if name in reads])
    drawn, metropolis = list(block.drawn.values()), None
    words = f"Metropolis on {block.size:,}, whitened under Gaussian stand-ins ({block.method})"
    variables = [program.sites[name].variable for name in names]
    density = add(
        substitute([program.conditional([*names, *parameters])], dict(zip(variables, drawn, strict=True)))[0],
        multiply(-0.5, block.log_determinant),
    )
    if parameters:
        change = ChangeOfVariables.of([program.sites[name] for name in parameters])
        density, drawn = change.density(density), simplify(substitute(drawn, change.values))
        metropolis = BlockMetropolis(BlockTarget(change, density, seeks_mode=False, by_differences=True))
        words += f"; and on {quoted(parameters)} with that noise held"
    kernel = LatentGaussian(stand_ins, drawn, density, metropolis)
    return Candidate.of([*names, *parameters], kernel, words, _REASON, is_final=True)
