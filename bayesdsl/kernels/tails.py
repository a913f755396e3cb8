"""Slices that reach the tails of a block, and the test that says whether it needs them.

A fitted proposal seldom lands in a tail that is long and narrow, so the chains can miss one and still agree. A slice
follows a scale that changes. Each goes along one coordinate, or along a curve that keeps a product of sites as it is.
Warm-up makes as many as it can afford, and they stay if they take a chain to where the fitted proposal would not.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd

from bayesdsl import thresholds
from bayesdsl.kernels.adaptation import BlockTarget
from bayesdsl.kernels.protocol import State, States, for_chains, of_chains
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.effects import has_a_bare_funnel
from bayesdsl.program.products import Product, multiplications, products
from bayesdsl.program.program import Program
from bayesdsl.results.nested_rhat import are_many

TRIES_A_SLICE = 5
_WIDTH = 5.0  # far out, a slice changes a distance by a factor of up to e to this power
_NARROWEST = 1e-9
_TURNS_OF_A_PRODUCT = 2  # for each turn of a coordinate
_TESTS = 2  # the last two windows of a round, which have the final fit
_MOST_TESTED_CHAINS = 16  # among more, some would be far out by chance


@dataclass(frozen=True)
class TailSlices:
    """The parts of those slices and of their test. The kernel that holds them scores the trials."""

    size: int
    work_a_try: float
    products: tuple[Product, ...]
    is_small_or_a_funnel: bool
    """Then a poor fit of the proposal is a sign of tails, and not of many dimensions."""
    has_weights: bool
    """No other site moves it either, so its ratios to the proposal can be compared from sweep to sweep."""

    @property
    def directions(self) -> int:
        return self.size + _TURNS_OF_A_PRODUCT * len(self.products)

    def trial(
        self, current: Array, turn: Array, shift: Array, state: State, random: RandomStream
    ) -> tuple[Array, Array]:
        """The point at this shift along the direction whose turn it is, and the log Jacobian."""
        direction = turn.astype(int) % self.directions
        point, log_jacobian = _along_coordinate(current, direction, shift, state)
        for number, product in enumerate(self.products):
            is_chosen = (direction - self.size) // _TURNS_OF_A_PRODUCT == number
            other, own = _along_product(current, product, shift, random)
            point, log_jacobian = jnp.where(is_chosen, other, point), jnp.where(is_chosen, own, log_jacobian)
        return point, log_jacobian

    def next_bracket(self, bracket: Array, shift: Array, is_over: Array, random: RandomStream) -> tuple[Array, Array]:
        """Shrunk, or else new; and whether it is new. To give up is valid, since the way back would end there too."""
        shrunk = jnp.where((shift < 0) == np.array([True, False]), shift, bracket)
        is_over |= shrunk[1] - shrunk[0] < _NARROWEST
        return jnp.where(is_over, _WIDTH * (np.array([0.0, 1.0]) - random.uniform()), shrunk), is_over

    def observe(self, state: State, point: Array, log_weight: Array) -> tuple[State, Array]:
        """The sums for the test; and the point drawn in, since one visit to a tail would spoil the fit to the rest."""
        offset = (point - state["centre"]) / state["spread"]
        distance = jnp.abs(offset).max()
        figures = jnp.stack([distance, jnp.where(distance > thresholds.START_OF_TAIL, log_weight, -jnp.inf)])
        sums = {"extremes": jnp.maximum(state["extremes"], figures), "log_weights": state["log_weights"] + log_weight}
        return state | sums, state["centre"] + state["spread"] * jnp.clip(offset, -state["reach"], state["reach"])

    def first(self, cholesky: HostArray) -> States:
        return _cleared(np.zeros(1), cholesky, tests=0, has_tail=False, is_needed=False, reach=np.inf)

    def adapted(self, states: States, cholesky: HostArray, rate: float, *, reshape: bool) -> States:
        """`rate` is that at which the fitted proposal was accepted. It is tested only once it has its last shape."""
        chains, tests, is_fitted = len(states["count"]), states["tests"][0], rate > thresholds.POOR_FIT
        has_tail, is_needed = states["has_tail"].any(), states["is_needed"].any()
        if states["count"].any() and not reshape:
            has_tail |= self._shows_a_tail(of_chains(states, slice(_MOST_TESTED_CHAINS)))
            is_poor = rate < (thresholds.POOR_FIT_OF_A_PRODUCT if self.products else thresholds.POOR_FIT)
            is_needed, tests = has_tail or (self.has_weights and is_poor), tests + 1
        work_a_slice = TRIES_A_SLICE * self.work_a_try
        if is_needed:
            slices = np.full(chains, max(thresholds.TAIL_WORK / work_a_slice, thresholds.FEWEST_TAIL_SLICES))
        else:
            slices = (np.arange(chains) < _MOST_TESTED_CHAINS) * thresholds.TAIL_TEST_WORK / work_a_slice
            if tests >= _TESTS:  # many chains would all wait for the one that makes a spare slice
                slices = np.minimum(slices, 0 if are_many(chains) else thresholds.SPARE_SLICES)
        tuning = {"has_tail": has_tail, "is_needed": is_needed, "reach": thresholds.FAR_OUT if is_fitted else np.inf}
        return _cleared(np.minimum(slices, self.directions), cholesky, tests=tests, **tuning)

    def _shows_a_tail(self, states: States) -> bool:
        farthest, heaviest = states["extremes"].max(axis=0)
        usual = states["log_weights"].sum() / max(states["count"].sum(), 1)
        return bool(farthest > thresholds.FAR_OUT or heaviest - usual > thresholds.HEAVY_LOG_WEIGHT)


def tail_slices(program: Program, names: Sequence[str], target: BlockTarget, work_a_try: float) -> TailSlices | None:
    """None for a block with nothing in it that makes long tails, since the slices take time to compile."""
    has_funnel = any(
        has_a_bare_funnel(program, name) and not program.factors[name].terms.reads.isdisjoint({*names} - {name})
        for name in program.sites.keys() & {*names, *target.others} - program.given
        if not program.is_discrete(name)
    )
    has_power_tail = not target.others and any(
        program.factors[name].family in (nd.Cauchy, nd.StudentT) for name in names
    )
    if not (has_funnel or has_power_tail or multiplications(program, names)):
        return None
    is_telling = has_funnel or target.size <= thresholds.LARGEST_WEIGHED_BLOCK
    found = tuple(products(program, names))
    return TailSlices(target.size, work_a_try, found, is_telling, has_weights=is_telling and not target.others)


def _cleared(slices: HostArray, cholesky: HostArray, **tuning: Any) -> States:
    sums = {"extremes": np.full(2, -np.inf), "log_weights": 0}
    return for_chains(len(slices), spread=np.linalg.norm(cholesky, axis=1), **sums, **tuning) | {"slices": slices}


def _along_coordinate(current: Array, axis: Array, shift: Array, state: State) -> tuple[Array, Array]:
    """It is the inverse hyperbolic sine of the standardised coordinate that shifts, so steps grow with the distance."""
    is_moved, stretch = np.arange(current.size) == axis, jnp.exp(shift)
    old = (current - state["centre"]) / state["spread"]
    root, sinh, cosh = jnp.sqrt(1 + old**2), (stretch - 1 / stretch) / 2, (stretch + 1 / stretch) / 2
    point = jnp.where(is_moved, current + state["spread"] * (old * (cosh - 1) + root * sinh), current)
    return point, jnp.log(cosh + jnp.where(is_moved, old / root, 0).sum() * sinh)


def _along_product(current: Array, product: Product, shift: Array, random: RandomStream) -> tuple[Array, Array]:
    """Factors that may be negative also change their signs in half of the trials, which joins the two tails."""
    sign = jnp.where(random.uniform() < 0.5, -1, 1) if product.scaled.any() else 1
    grown = (sign * jnp.exp(shift) - 1) * product.scaled * current + shift * product.shifted
    shrunk = (sign * jnp.exp(-product.power * shift) - 1) * (product.projection @ (current - product.origin))
    return current + grown + shrunk, shift * (product.scaled.sum() - product.power * np.trace(product.projection))
