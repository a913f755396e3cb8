"""Jumps between separate modes, by Metropolis-Hastings (after Pompe, Holmes and Łatuszyński, 2020).

Each point belongs to the mode whose approximation gives it the most density. A jump carries it to the same place in
another mode, in units of each one's spread, or draws it afresh there. Labels are summed out, and drawn afterwards. The
approximations bear only on how often a jump is accepted, so the modes get their right weights however rough those are.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.special import softmax

from bayesdsl.dist.variates import categorical
from bayesdsl.errors import quoted
from bayesdsl.graph.evaluate import Values, evaluate, hoisted, work
from bayesdsl.graph.node import Node, constant
from bayesdsl.kernels.discrete_gibbs import Enumerate, ForwardBackward
from bayesdsl.kernels.metropolis import heavy_tails, log_proposal
from bayesdsl.kernels.protocol import CALL_WORK, InOrder, Kernel, State, States, Updates, accepts, for_chains, of_chains
from bayesdsl.kernels.rules import Candidate
from bayesdsl.kernels.summed_out import DrawSummedOut
from bayesdsl.numerics import lockstep
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.ascent import Mode, log_volume
from bayesdsl.numerics.elementary import finite_or_impossible
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.conditionals.enumeration import Choice
from bayesdsl.program.conditionals.hmm import StateChain
from bayesdsl.program.summing import DiscreteSites
from bayesdsl.search.space import SearchSpace

_TRIES = 3
_FRESH_SHARE = 0.3
_MOST_TO_DRAW_AFRESH = 20  # coordinates
_MOST_TO_TRY_AGAIN = 200
_LEAST_CHANCE = 0.02
_LEAST_RATE = 0.1
_WINDOWS_TO_SETTLE = 3  # a start near a peak jumps more easily than a draw, which would hide that jumps fail
_FREE_CROSSING = 0.05
_TIMES_AS_MANY_VISITS = 3
_CROSSINGS_BY_CHANCE = 5
_IDLE_PACE = 0.05
_TALLIES = ("visits", "crossings", "landings")  # by mode: the last two count arrivals by other steps, and by jumps
_REDRAWS = {Choice: Enumerate, StateChain: ForwardBackward, DiscreteSites: DrawSummedOut}


def table_of(modes: Sequence[Mode], rows: int | None = None) -> dict[str, HostArray]:
    """What a jump knows of the modes. Any further `rows` are never proposed."""
    shares = softmax([mode.log_mass for mode in modes])
    # A light mode is proposed more often than its share, since that may be wrong.
    chances = np.maximum(np.sqrt(shares) / np.sqrt(shares).sum(), _LEAST_CHANCE)
    padding = (rows or len(modes)) - len(modes)
    roots = np.array([mode.root for mode in (*modes, *[modes[0]] * padding)])
    return {
        "centres": np.array([mode.point for mode in (*modes, *[modes[0]] * padding)]),
        "roots": roots,
        "inverses": 1 / roots if roots.ndim == 2 else np.linalg.inv(roots),
        "log_volumes": np.array([*map(log_volume, roots)]),
        "chances": np.pad(chances, (0, padding)),
        "rate": np.array((len(modes) > 1) * np.clip(4 * np.sqrt(1 - shares[0]), _LEAST_RATE, 1)),
    }


@dataclass(frozen=True)
class ModeJump(Kernel):
    space: SearchSpace
    table: Mapping[str, Node]
    """The arrays of `table_of`: constants, or variables where each chain has data of its own."""
    groups: Sequence[int] = ()
    """For the first modes, which of them count as one in its report."""
    redraws: bool = True
    """False where no step reads the labels before they are drawn anyway."""
    kind = "mode_jump"

    @property
    def count(self) -> int:
        return self.table["chances"].size

    @property
    def _tries(self) -> int:
        """Between two large modes, as of a product's signs, a further try would only propose the same point."""
        return 1 if self.count == 2 and self.space.size > _MOST_TO_TRY_AGAIN else _TRIES

    @property
    def _redraw(self) -> InOrder:
        return InOrder(tuple(_REDRAWS[type(form)](form) for form in self.space.labels if self.redraws))

    def init(self, chains: Sequence[Values]) -> tuple[list[Updates], States]:
        tallies = dict.fromkeys(_TALLIES, np.zeros(self.count))
        return [{} for _ in chains], for_chains(len(chains), latest=-1, wait=_WINDOWS_TO_SETTLE, pace=1, **tallies)

    def mode_of(self, values: Values) -> Array:
        point = evaluate([self.space.block.inverse], self._in_order(values)[0])[0]
        return _located(self._table(values), point)[0]

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        table, stream = self._table(values), random.fork()
        old = {name: values[name] for name in (self.space.sites if self.redraws else self.space.transforms)}

        def jumped() -> tuple[Updates, Array]:
            moved = self._jumped(values, table, stream.fork())
            states = [()] * len(self._redraw.kernels)
            moved |= self._redraw.step({**values, **moved}, states, stream.fork(), adaptation_rate)[0]
            return moved, self.mode_of({**values, **moved})

        is_due, before = (random.uniform() < table["rate"] * state["pace"]) & (state["wait"] <= 0), self.mode_of(values)
        (updates, mode), modes = lockstep.branch(is_due, jumped, (old, before)), np.arange(self.count)
        return updates, state | {
            "visits": state["visits"] + (modes == mode),
            "latest": mode.astype(float),
            "crossings": state["crossings"]
            + (modes == before) * ((before != state["latest"]) & (state["latest"] >= 0)),
            "landings": state["landings"] + (modes == mode) * (mode != before),
        }

    def _jumped(self, values: Values, table: Values, stream: RandomStream) -> Updates:
        space, block, (ordered, order) = self.space, self.space.block, self._in_order(values)
        density = hoisted([space.density], ordered, [block.name])
        stored = hoisted([*block.stored.values()], ordered, [block.name])

        def sites_at(point: Array) -> Updates:
            return dict(zip(block.stored, stored({block.name: point}), strict=True))

        def attempt(number: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            """Number 0 only scores the current point, so that the density is compiled once."""
            (current, old), random = carry, stream.at(number)
            (origin, white), goal = _located(table, current), categorical(random, table["chances"])
            is_fresh = (goal == origin) | (random.uniform() < _FRESH_SHARE * (space.size <= _MOST_TO_DRAW_AFRESH))
            new_white = jnp.where(is_fresh, random.normal((space.size,)) * heavy_tails(random, ()), white)
            proposed = jnp.where(number > 0, table["centres"][goal] + _times(table["roots"][goal], new_white), current)
            new = finite_or_impossible(density({block.name: proposed})[0])
            back, forth = _log_proposal(table, white)[origin], _log_proposal(table, new_white)[goal]
            has_arrived = _located(table, proposed)[0] == goal  # or the way back would not be proposed
            if order is not None:
                has_arrived &= (jnp.diff(self.space.keys(sites_at(proposed))) > 0).all()
            is_taken = (number == 0) | (accepts(random, new - old + back - forth)[0] & has_arrived)
            return jnp.where(is_taken, proposed, current), jnp.where(is_taken, new, old)

        (start,) = evaluate([block.inverse], ordered)
        point, _ = lax.fori_loop(0, self._tries + 1, attempt, (start, jnp.zeros(())))
        moved = sites_at(point)
        if order is not None and space.symmetry is not None:
            moved |= space.symmetry.apply(moved, jnp.argsort(order), jnp)
        return {name: jnp.where((point != start).any(), value, values[name]) for name, value in moved.items()}

    def _table(self, values: Values) -> dict[str, Array]:
        return dict(zip(self.table, evaluate([*self.table.values()], values), strict=True))

    def _in_order(self, values: Values) -> tuple[Values, Array | None]:
        """The modes of an exchangeable mixture are listed once, with their components in order."""
        if self.space.symmetry is None or not self.space.is_exchangeable:
            return values, None
        order = jnp.argsort(self.space.keys(values))
        return {**values, **self.space.symmetry.apply(values, order, jnp)}, order

    def adapt(self, states: States, *, reshape: bool) -> States:
        """Jumps grow rare if the other steps led into every mode more often than jumps at their full rate would."""
        crossings, landings = (states[name].sum(axis=0) for name in ("crossings", "landings"))
        is_needless = states["wait"][0] <= 0 and (crossings > landings / states["pace"][0] + _CROSSINGS_BY_CHANCE).all()
        pace = np.where(is_needless, _IDLE_PACE, states["pace"])
        return states | {name: 0 * states[name] for name in _TALLIES} | {"wait": states["wait"] - 1, "pace": pace}

    def work(self, states: States) -> float:
        each = work([self.space.density]) + 4 * self.table["roots"].size + 10 * CALL_WORK
        rate, pace = self.table["rate"], 1.0 if states is None else float(states["pace"].mean())
        return (
            (float(rate.value) if rate.is_constant else 1) * pace * ((self._tries + 1) * each + self._redraw.work(None))
        )

    def report(self, states: States) -> dict[str, Any]:
        """What are modes given some held sites may be none, and then the other steps cross between them freely."""
        visits = np.bincount([*self.groups, *range(len(self.groups), self.count)], states["visits"].sum(axis=0))
        if self.space.held and states["crossings"].sum() > _FREE_CROSSING * (visits.sum() - visits.max()):
            return {}
        return {"shares": (visits / max(visits.sum(), 1)).tolist()}


@dataclass(frozen=True)
class TunedInOneMode(Kernel):
    """A kernel that learns only while its chain is in the main mode. Draws from several would teach it no shape."""

    own: Kernel
    jump: ModeJump

    @property
    def main(self) -> Kernel:
        return self.own.main

    @property
    def warmup(self) -> int:  # type: ignore[override]
        return self.own.warmup

    def init(self, chains: Sequence[Values]) -> tuple[list[Updates], States]:
        """All are tuned as at the first chain's start, which is in the heaviest mode. No start is moved."""
        space, first = self.jump.space, chains[0]
        if space.symmetry is None or not space.is_exchangeable:
            states = of_chains(self.own.init([first])[1], np.zeros(len(chains), int))
        else:  # each under its own numbering of the components
            orders = (np.argsort(space.keys(first))[space.keys(each).argsort().argsort()] for each in chains)
            states = self.own.init([{**first, **space.symmetry.apply(first, order, np)} for order in orders])[1]
        return [{} for _ in chains], (states, for_chains(len(chains), home=0, visits=np.zeros(self.jump.count)))

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        (old, tally), mode = state, self.jump.mode_of(values)
        updates, new = self.own.step(values, old, random, adaptation_rate)
        is_ignored = (adaptation_rate > 0) & (mode != tally["home"])
        kept = jax.tree.map(lambda new, old: jnp.where(is_ignored, old, new), new, old)
        return updates, (kept, tally | {"visits": tally["visits"] + (np.arange(self.jump.count) == mode)})

    def adapt(self, states: States, *, reshape: bool) -> States:
        own, tally = states
        visits, home = tally["visits"].sum(axis=0), int(tally["home"][0])
        own = self.own.adapt(own, reshape=reshape and bool(visits[home]))
        home = int(visits.argmax()) if visits.max() > _TIMES_AS_MANY_VISITS * visits[home] else home
        return own, for_chains(len(tally["home"]), home=home, visits=0 * visits)

    def for_many_chains(self) -> Kernel:
        return replace(self, own=self.own.for_many_chains())

    def after_divergences(self, states: States) -> States | None:
        careful = self.own.after_divergences(states[0])
        return None if careful is None else (careful, states[1])

    def has_long_tails(self, states: States) -> bool:
        return self.own.has_long_tails(states[0])

    def work(self, states: States) -> float:
        return self.own.work(states and states[0]) + 2 * self.jump.table["roots"].size

    def report(self, states: States) -> dict[str, Any]:
        return self.own.report(states[0])


def jump_between(space: SearchSpace, modes: Sequence[Mode], groups: Sequence[int] = ()) -> ModeJump:
    return ModeJump(space, {name: constant(array) for name, array in table_of(modes).items()}, groups)


def with_jumps(steps: Sequence[Candidate], jump: ModeJump) -> tuple[Candidate, ...]:
    """The steps of a sweep that begins with the jump."""
    labels = jump.space.summed
    jump = replace(jump, redraws=all(step.kind != DrawSummedOut.kind for step in steps))
    words = f"jumps between {jump.count} modes" + (f", with {quoted(labels)} summed out" if labels else "")
    reason = "a search found separate modes, which the other steps may not cross between"
    others = (
        step
        if step.exact or set(step.sites).isdisjoint(jump.space.sites)
        else replace(step, transition=TunedInOneMode(step.transition, jump))
        for step in steps
    )
    return Candidate.of(jump.space.sites, jump, words, reason), *others


def _located(table: Values, point: Array) -> tuple[Array, Array]:
    """The mode that the point belongs to, and its place there in standard deviations."""
    whites = _times(table["inverses"], point - table["centres"])
    mode = jnp.nan_to_num(_log_proposal(table, whites), nan=-jnp.inf).argmax()
    return mode, whites[mode]


def _log_proposal(table: Values, white: Array) -> Array:
    """For each mode, the log density with which a fresh draw would be this one of it."""
    return jnp.log(table["chances"]) - table["log_volumes"] + log_proposal((white**2).sum(axis=-1), white.shape[-1])


def _times(roots: Array, vectors: Array) -> Array:
    return roots * vectors if roots.ndim == vectors.ndim else (roots * vectors[..., None, :]).sum(axis=-1)
