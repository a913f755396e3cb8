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
from bayesdsl.graph.evaluate import Values, evaluate, fixed_inputs, substitute, work
from bayesdsl.graph.gradients import all_for_gradients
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
_TURN = 0.65  # the least angle of a trajectory, in radians; a quarter turn would give a fresh draw
_MOST_LEAPFROGS = 16
_SHARE_OF_SHORT_STEPS = 0.1  # they free a chain from a spot that is far sharper than the stand-ins
_TRIES = 3  # of the parameters in a sweep
_REASON = "Normal priors, under a likelihood that is not Gaussian in them"
_MOST_SHARED = 3
_TRUST = 10  # the draws that the old stand-ins count for


class _Point(NamedTuple):
    noise: Array
    excess: Array
    """Of the true terms over their stand-ins. Given the parameters, the rest of the density is that of white noise."""
    force: Array
    """Its gradient."""
    sites: list[Array]


@dataclass(frozen=True)
class LatentGaussian(Kernel):
    stand_ins: StandIns
    drawn: list[Node]
    """The sites, given `NOISE` and the parameters' unconstrained coordinates."""
    density: Node
    """Of those two."""
    excess: Node
    metropolis: BlockMetropolis | None
    """It proposes the parameters, if there are any, and learns their spread."""
    shared: int
    """The last few sites, such as a mean, are shared by all states. Their noise is proposed with the parameters."""
    kind = "latent_gaussian"
    warmup = 300

    @functools.cached_property
    def _roots(self) -> list[Node]:
        return all_for_gradients([self.density, self.excess, *self.drawn])

    @functools.cached_property
    def _frame(self) -> list[Node]:
        """The factorisation, and all else that a move of the noise leaves as it is."""
        return fixed_inputs(self._roots, [NOISE])

    @property
    def _is_alone(self) -> bool:
        """No other step moves its conditional."""
        own = {NOISE, WEIGHTS, PULLS, *self.stand_ins.block.drawn}
        return (self.metropolis.target.others if self.metropolis else self.density.reads) <= own

    @property
    def _rounds(self) -> int:
        """Where other steps move the conditional, they are what limits the mixing, and further tries would be lost."""
        return 1 + (_TRIES if self._is_alone else 1 if self.metropolis else 0)

    def init(self, chains: Sequence[Values]) -> tuple[list[Updates], States]:
        with np.errstate(all="ignore"):
            modes = [self.stand_ins.at_mode(values) for values in chains]
        own = stacked([self._cleared(1, weights, pulls, 0.3) for _, weights, pulls in modes])
        fitted = self.metropolis.init(chains)[1] if self.metropolis else {}
        return [sites for sites, _, _ in modes], (own, fitted, self._nothing_kept(len(chains)))

    def _cleared(self, chains: int, weights: HostArray, pulls: HostArray, angle: float) -> States:
        leapfrogs, sums = min(np.ceil(_TURN / angle), _MOST_LEAPFROGS), np.zeros((5, weights.size))
        tuning = {"weights": weights, "pulls": pulls, "angle": angle, "leapfrogs": leapfrogs}
        return for_chains(chains, **tuning, sums=sums, count=0, accepted=0, tried=0)

    def _blank(self, *leading: int) -> State:
        def zeros(nodes: Sequence[Node]) -> list[HostArray]:
            return [np.zeros((*leading, *node.shape), node.dtype) for node in nodes]

        noise, score = np.zeros((*leading, self.stand_ins.block.size)), np.full(leading, np.nan)
        parameters = np.zeros((*leading, self.metropolis.target.size if self.metropolis else 0))
        point = _Point(noise, score, noise, zeros(self.drawn))
        return {"parameters": parameters, "frame": zeros(self._frame), "point": point, "score": score}

    def _nothing_kept(self, chains: int) -> States:
        """A sweep can go on from the factorisation and the noise of the last one, if nothing else has moved."""
        return self._blank(chains) if self._is_alone else {}

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        (own, fitted, kept), metropolis, names = state, self.metropolis, self.stand_ins.block.drawn
        values = {**values, WEIGHTS: own["weights"], PULLS: own["pulls"]}
        start = metropolis.target.unconstrained(values) if metropolis else jnp.zeros(0)
        begun, is_kept = (kept or self._blank()) | {"parameters": start}, False
        if kept:
            pairs = zip([start, *map(values.get, names)], [kept["parameters"], *kept["point"].sites], strict=True)
            is_kept = functools.reduce(jnp.logical_and, [(a == b).all() for a, b in pairs], kept["score"] > -jnp.inf)
        attempt = functools.partial(self._attempt, values, own, random.fork(), adaptation_rate)
        first = jnp.asarray(is_kept, int)
        end, fitted, chances, is_sound = lax.fori_loop(first, self._rounds, attempt, (begun, fitted, 0.0, is_kept))
        updates = dict(zip(names, end["point"].sites, strict=True))
        if metropolis:
            has_moved = (end["parameters"] != start).any()
            moved = metropolis.target.sites(values, end["parameters"])
            updates |= {name: jnp.where(has_moved, value, values[name]) for name, value in moved.items()}
            fitted = metropolis.target.observe(fitted, end["parameters"])
            end |= {"parameters": metropolis.target.unconstrained(values | updates)}
        # The factorisation can fail at extreme parameters.
        updates = {name: jnp.where(is_sound, value, values[name]) for name, value in updates.items()}
        own = own | lockstep.branch(
            adaptation_rate > 0, lambda: self._observed(own, values | updates), {k: own[k] for k in ("sums", "count")}
        )
        rate = chances / (self._rounds - first)
        angle = jnp.minimum(own["angle"] * jnp.exp(adaptation_rate * (rate - _BEST_RATE)), np.pi / 2)
        own |= {"angle": angle, "accepted": own["accepted"] + rate, "tried": own["tried"] + 1}
        return updates, (own, fitted, end if kept else {})

    def _attempt(
        self, values: Values, own: State, stream: RandomStream, adaptation_rate: Array, number: Array, carry: State
    ) -> State:
        """One try of the parameters and one of the noise. In the place of the first of all, the sites are whitened."""
        (at, fitted, chances, is_sound), metropolis, random = carry, self.metropolis, stream.at(number)
        is_first, proposed, noise, correction = number == 0, at["parameters"], at["point"].noise, 0.0
        if metropolis:
            proposed, correction, is_independent = metropolis.propose(proposed, fitted, random)
            proposed, old = jnp.where(is_first, at["parameters"], proposed), noise[noise.size - self.shared :]
            new = jnp.where(is_independent, random.normal(old.shape), old)
            noise = lax.dynamic_update_slice(noise, new, [noise.size - self.shared])
            correction += (new @ new - old @ old) / 2
        frame = evaluate(self._frame, {**values, metropolis.target.block.name: proposed} if metropolis else values)
        point, score = self._scored(frame, lockstep.branch(is_first, lambda: self._whitened(frame, values), noise))
        log_ratio = score - at["score"] + correction
        accepted = accepts(random, log_ratio)[0] | is_first
        if metropolis:
            tried = ~is_first * jnp.stack([1.0 - is_independent, 1.0 * is_independent])
            fitted = fitted | metropolis.tuned(fitted, tried, log_ratio, accepted, adaptation_rate / _TRIES)
        at = _chosen(accepted, {"parameters": proposed, "frame": frame, "point": point, "score": score}, at)
        point, chance = _rotated(lambda noise: self._scored(at["frame"], noise)[0], at["point"], own, random)
        at |= {"point": point, "score": at["score"] + _height(point) - _height(at["point"])}
        return at, fitted, chances + chance, jnp.where(is_first, score > -jnp.inf, is_sound)

    def _scored(self, frame: list[Array], noise: Array) -> tuple[_Point, Array]:
        def excess(noise: Array) -> tuple[Array, tuple[Array, list[Array]]]:
            score, excess, *sites = evaluate(self._roots, {NOISE: noise}, dict(zip(self._frame, frame, strict=True)))
            return excess, (score, sites)

        (value, (score, sites)), force = jax.value_and_grad(excess, has_aux=True)(noise)
        return _Point(noise, finite_or_impossible(value), force, sites), finite_or_impossible(score)

    def _whitened(self, frame: list[Array], values: Values) -> Array:
        """The noise that gives the sites as they are is minus the gradient in it, under the stand-ins."""
        drawn = functools.partial(evaluate, self._roots[2:], known=dict(zip(self._frame, frame, strict=True)))
        pulled_back = jax.vjp(lambda noise: drawn({NOISE: noise}), np.zeros(self.stand_ins.block.size))[1]
        return -pulled_back(evaluate(self.stand_ins.gradients, values))[0]

    def _observed(self, own: State, values: Values) -> State:
        predictors = self.stand_ins.predictors
        gains, x, slopes = evaluate([self.stand_ins.gains, predictors, self.stand_ins.slopes_at(predictors)], values)
        sums = gains * jnp.stack([jnp.ones_like(x), x, slopes, x * x, x * slopes])
        return {"sums": own["sums"] + sums, "count": own["count"] + 1}

    def adapt(self, states: States, *, reshape: bool) -> States:
        """Each stand-in's slope becomes the least squares line through the true slopes at the draws."""
        own, fitted, _ = states
        chains, count, angle = len(own["count"]), own["count"].sum(), float(np.exp(np.log(own["angle"]).mean()))
        cleared = self._cleared(chains, own["weights"][0], own["pulls"][0], angle)
        weights, pulls = own["weights"], own["pulls"]
        if reshape and count:
            with np.errstate(all="ignore"):
                x, slopes, squares, products = own["sums"][:, 1:].sum(axis=0) / own["sums"][:, 0].sum(axis=0)
                seen = np.maximum((x * slopes - products) / (squares - x * x), 0)
            is_known, old = np.isfinite(seen) & (squares - x * x > 1e-14 * squares), weights.mean(axis=0)
            new = np.where(is_known, old + (seen - old) * count / (count + _TRUST), old)
            pulls = np.tile(np.where(np.isfinite(slopes), slopes + new * x, pulls.mean(axis=0)), (chains, 1))
            weights = np.tile(new, (chains, 1))
        fitted = self.metropolis.adapt(fitted, reshape=reshape) if self.metropolis else fitted
        return cleared | {"weights": weights, "pulls": pulls}, fitted, self._nothing_kept(chains)

    def work(self, states: States) -> float:
        leapfrogs, roots = 1 if states is None else float(states[0]["leapfrogs"].mean()), [self.density, *self.drawn]
        gradient = 2.5 * work([self.excess], [NOISE]) + 10 * self.stand_ins.block.size + 5 * CALL_WORK
        return (self._rounds - self._is_alone) * (
            work(roots) + (1 + leapfrogs) * gradient + VARIATE_WORK * self.stand_ins.block.size
        )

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
    accepted, chance = accepts(random, _height(end) - _height(start) + (momentum @ momentum - last @ last) / 2)
    return _chosen(accepted, end, start), chance


def _height(point: _Point) -> Array:
    return point.excess - point.noise @ point.noise / 2


def _chosen(condition: Array, new: Any, old: Any) -> Any:
    """Selects would each get a copy of all the scalar work behind the condition, to repeat for every element."""
    return lax.cond(condition, lambda: new, lambda: old)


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
    tied = set[str]().union(*map(program.neighbours, names))
    parameters = few_parameters(draft, names, [name for name in draft.open if name in tied])
    if not 0 < program.size(parameters) <= thresholds.MOST_HYPERPARAMETERS:  # those of the likelihood can wait
        parameters = few_parameters(draft, names, [name for name in draft.open if name in reads])
    words = f"Metropolis on {block.size:,}, whitened under Gaussian stand-ins ({block.method})"
    drawn, metropolis = list(block.drawn.values()), None
    white = dict(zip([program.sites[name].variable for name in names], drawn, strict=True))
    density, excess = substitute([program.conditional([*names, *parameters]), stand_ins.excess], white)
    density = add(density, multiply(-0.5, block.log_determinant))
    if parameters:
        change = ChangeOfVariables.of([program.sites[name] for name in parameters])
        density, (excess, *drawn) = change.density(density), simplify(substitute([excess, *drawn], change.values))
        metropolis = BlockMetropolis(BlockTarget(change, density, seeks_mode=False, by_differences=True))
        words += f"; and on {quoted(parameters)} with that noise held"
    counts = np.cumsum([0, *(program.sites[name].size for name in reversed(names))])
    shared = int(counts[counts <= _MOST_SHARED][-1])
    kernel = LatentGaussian(stand_ins, drawn, density, excess, metropolis, shared)
    return Candidate.of([*names, *parameters], kernel, words, _REASON, is_final=True)
