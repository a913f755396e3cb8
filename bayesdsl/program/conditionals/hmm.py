"""Hidden Markov states: a discrete site whose terms read no more than two neighbours along one of its axes."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesdsl.graph import build
from bayesdsl.graph.algebra import lifted, sum_of, where
from bayesdsl.graph.element_dependence import NONE
from bayesdsl.graph.evaluate import Values, evaluate_on_host, hoisted, substitute, work
from bayesdsl.graph.jacobian import sparsity
from bayesdsl.graph.linear import fused, linear_form
from bayesdsl.graph.node import Node, constant, ordered, variable
from bayesdsl.graph.sums import by_group
from bayesdsl.language.statements import Site
from bayesdsl.numerics.arrays import Array, HostArray, positions
from bayesdsl.numerics.elementary import finite_or_impossible, log_sum_of_finite
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.conditionals.enumeration import value_counts
from bayesdsl.program.program import Program

EVEN, ODD = "\0even", "\0odd"
_IMPOSSIBLE = -1e300  # finite, so that a state that cannot be reached gives no NaN
_SHORTEST = 3
_MANY_OUTCOMES = 4
_MOST_TRANSITIONS = 50_000_000


@dataclass(frozen=True)
class StateChain:
    site: Site
    axis: int
    """That of time."""
    lowest: int
    states: int
    single: Node
    """(chain, time): the terms that read one element, with all in the state `EVEN`."""
    pair: Node
    """(chain, time): those that read it and the next, with even times in the state `EVEN` and odd ones in `ODD`."""

    def in_site(self, by_chain: Array) -> Array:
        """An array by (chain, time), in the shape of the site."""
        shape = self.site.shape
        chains = by_chain.reshape(math.prod(shape[: self.axis]), -1, shape[self.axis])
        return chains.swapaxes(1, 2).reshape(shape)

    def draw(self, values: Values, random: RandomStream) -> Array:
        """The site's whole path given the other sites, by forward filtering and backward sampling (Chib, 1996)."""
        single, pair = self.scores(values)

        def backward(following: Array, scores: tuple[Array, Array]) -> tuple[Array, Array]:
            into = jnp.where(np.arange(self.states)[:, None] == following, scores[1], 0).sum(axis=1)
            current = jnp.argmax(scores[0] + into, axis=0)
            return current, current

        last, filtered = _filtered(single, pair)
        gumbel = -jnp.log(-jnp.log(random.uniform(single.shape)))
        end = jnp.argmax(last + gumbel[-1], axis=0)
        _, earlier = lax.scan(backward, end, (filtered + gumbel[:-1], pair), reverse=True)
        states = jnp.concatenate([earlier, end[None]]).T
        return self.lowest + self.in_site(states).astype(np.int64)

    def log_normaliser(self, values: Values) -> Array:
        """For each chain, the log of the sum over all its paths, by the forward algorithm."""
        sums = log_sum_of_finite(_filtered(*self.scores(values))[0])
        return jnp.where(sums > _IMPOSSIBLE / 2, sums, -jnp.inf)

    def scores(self, values: Values) -> tuple[Array, Array]:
        """As (time, state, chain) and (time, state, next state, chain)."""
        states = np.arange(self.states, dtype=np.int32)
        single, pair = (hoisted([node], values, [EVEN, ODD]) for node in (self.single, self.pair))
        singles = jax.vmap(lambda state: single({EVEN: state})[0])(states).transpose(2, 0, 1)
        pairs = jax.vmap(lambda even: jax.vmap(lambda odd: pair({EVEN: even, ODD: odd})[0])(states))(states).transpose(
            3, 0, 1, 2
        )[:-1]
        starts_even = (jnp.arange(len(pairs)) % 2 == 0).reshape(-1, 1, 1, 1)
        pairs = jnp.where(starts_even, pairs, pairs.swapaxes(1, 2))
        return jnp.maximum(finite_or_impossible(singles), _IMPOSSIBLE), jnp.maximum(
            finite_or_impossible(pairs), _IMPOSSIBLE
        )

    @property
    def work(self) -> float:
        """Of scoring all states and pairs."""
        return self.states * (work([self.single]) + self.states * (work([self.pair]) + 10 * self.site.size))

    def feasible(self, values: Values, rng: np.random.Generator) -> HostArray:
        """A random path through each chain that meets as few impossible terms as it can, found on the host."""
        single, pair = (~np.isfinite(each) for each in self._scores_on_host(values))
        return self._cheapest(single + rng.uniform(size=single.shape) / self.site.size, pair)

    def draw_on_host(self, values: Values, rng: np.random.Generator) -> dict[str, HostArray]:
        """For a start: the likeliest path under scores with noise, which is nearly a draw and needs no compilation."""
        single, pair = (np.fmin(-each, -_IMPOSSIBLE / self.site.size) for each in self._scores_on_host(values))
        return {self.site.name: self.lowest + self._cheapest(single - rng.gumbel(size=single.shape), pair)}

    def _scores_on_host(self, values: Values) -> tuple[HostArray, HostArray]:
        """As (state, chain, time) and (even state, odd state, chain, time)."""
        states = range(self.states)

        def scores(node: Node, even: int, odd: int) -> HostArray:
            return evaluate_on_host([node], {**values, EVEN: even, ODD: odd})[0]

        single = np.array([scores(self.single, state, 0) for state in states])
        return single, np.array([[scores(self.pair, even, odd) for odd in states] for even in states])

    def _cheapest(self, single: HostArray, pair: HostArray) -> HostArray:
        """The path of least cost, by Viterbi's algorithm."""
        cost, pointers = single[..., 0], []
        for time in range(single.shape[-1] - 1):
            through = cost[:, None] + (pair[..., time].swapaxes(0, 1) if time % 2 else pair[..., time])
            cost = through.min(axis=0) + single[..., time + 1]
            pointers.append(through.argmin(axis=0))
        path = [cost.argmin(axis=0)]
        for pointer in reversed(pointers):
            path.append(np.take_along_axis(pointer, path[-1][None], axis=0)[0])
        return np.asarray(self.in_site(np.stack(path[::-1], axis=-1)))


def _filtered(single: Array, pair: Array) -> tuple[Array, Array]:
    """The log sums over the paths to each last state, and to each state at the earlier times."""

    def forward(sums: Array, moves: Array) -> tuple[Array, Array]:
        return log_sum_of_finite(sums[:, None] + moves), sums

    last, earlier = lax.scan(forward, single[0], pair + single[1:, None])
    return last, earlier


def derive(program: Program, name: str, *, in_full: bool = False) -> StateChain | None:
    """The parts of terms that do not read the site are left out, unless `in_full`."""
    site, (low, high) = program.sites[name], program.ranges[name]
    states = value_counts(program, name).max()
    if site.size < _SHORTEST or np.ptp(low) or np.ptp(high) or site.size * states**2 > _MOST_TRANSITIONS:
        return None
    axis = None
    sums: tuple[list[Node], list[Node]] = ([], [])
    for factor in program.blanket([name]):
        reads = sparsity(factor.terms, {name: site.size})
        if reads is None:
            return None
        reads.sort_indices()
        counts, padded = np.diff(reads.indptr), np.r_[reads.indices, 0, 0]
        first, second = padded[reads.indptr[:-1]], padded[reads.indptr[:-1] + 1]
        if (counts > 2).any():
            return None
        if (is_pair := counts == 2).any():
            own = _axis_of_neighbours(site, first[is_pair], second[is_pair])
            if own is None or axis not in (None, own):
                return None
            axis = own
        for count, parts in enumerate(sums, 1):
            if (counts == count).any():
                source_index = constant(np.where(counts == count, first, NONE).astype(np.int32).reshape(factor.shape))
                parts.append(by_group(factor.terms, source_index, site.size, None if in_full else [name]))
    if axis is None or site.shape[axis] < _SHORTEST:
        return None
    lowest = int(low.min())
    cells = np.moveaxis(positions(site.shape), axis, -1).reshape(-1, site.shape[axis])
    even, odd = (
        lifted(lambda state: lowest + state.astype(np.int64))(variable(key, (), np.int32)) for key in (EVEN, ODD)
    )
    is_even = np.indices(site.shape, sparse=True)[axis] % 2 == 0
    single, pair = (
        build.take(
            build.broadcast(
                substitute([sum_of(parts)], {site.variable: build.broadcast(value, site.shape)})[0], (site.size,)
            ),
            cells,
        )
        for parts, value in zip(sums, (even, where(is_even, even, odd)), strict=True)
    )
    return StateChain(site, axis, lowest, int(states), _as_products(program, single), pair)


def _as_products(program: Program, scores: Node) -> Node:
    """Where a state has many discrete outcomes, as products of their data with a few logs. Those must be finite."""
    if max(node.size for node in ordered([scores])) < _MANY_OUTCOMES * scores.size:
        return scores
    logs = linear_form(scores).matrices
    return (
        fused([scores])[0]
        if all(np.isfinite(end).all() for each in logs for end in program.bounds.of(each))
        else scores
    )


def _axis_of_neighbours(site: Site, first: HostArray, second: HostArray) -> int | None:
    """That along which each second element comes straight after its first."""
    gaps = np.subtract(np.unravel_index(second, site.shape), np.unravel_index(first, site.shape))
    axis = int(gaps[:, 0].argmax())
    return axis if (np.eye(len(gaps))[axis] == gaps.T).all() else None
