"""Slices that reach the tails of a block, and the test that says whether it needs them.

A fitted proposal seldom lands in a tail that is long and narrow, so the chains can miss one and still agree. A slice
follows a scale that changes. Each goes along one coordinate, or along a curve that keeps a product of sites as it is.
Warm-up makes as many as it can afford, and they stay if they take a chain to where the fitted proposal would not.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from bayesdsl import thresholds
from bayesdsl.kernels.protocol import State, States, for_chains
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.products import Product

TRIES_A_SLICE = 5
_WIDTH = 5.0  # far out, a slice changes a distance by a factor of up to e to this power
_NARROWEST = 1e-9
_TURNS_OF_A_PRODUCT = 2  # for each turn of a coordinate
_PASSES_NEEDED = 2  # the last two windows of a round, which have the final fit
_USUAL_CHAINS = 4


@dataclass(frozen=True)
class TailSlices:
    """The parts of those slices and of their test. The kernel that holds them scores the trials."""

    size: int
    work_a_try: float
    products: tuple[Product, ...]
    has_weights: bool
    """No other site moves the density, so its ratios to the proposal's can be compared from sweep to sweep."""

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
        extremes = jnp.maximum(state["extremes"], jnp.stack([jnp.abs(offset).max(), log_weight]))
        drawn_in = state["centre"] + state["spread"] * jnp.clip(offset, -state["reach"], state["reach"])
        return state | {"extremes": extremes, "log_weights": state["log_weights"] + log_weight}, drawn_in

    def first(self, cholesky: HostArray, chains: int) -> States:
        """Of one of so many chains."""
        return self._cleared(1, cholesky, self._slices(chains, 0), passes=0, is_needed=False, reach=np.inf)

    def adapted(self, states: States, cholesky: HostArray, rate: float, *, reshape: bool) -> States:
        """`rate` is that at which the fitted proposal was accepted. It is tested only once it has its last shape."""
        chains, count, is_needed, passes = len(states["count"]), states["count"].sum(), states["is_needed"].any(), 0
        is_fitted = rate > thresholds.POOR_FIT
        if count and not reshape:
            farthest, heaviest = states["extremes"].max(axis=0)
            is_heavy = heaviest - states["log_weights"].sum() / count > thresholds.HEAVY_LOG_WEIGHT
            is_misfit = (
                self.has_weights and self.size <= thresholds.LARGEST_WEIGHED_BLOCK and (is_heavy or not is_fitted)
            )
            is_needed |= is_misfit or farthest > thresholds.FAR_OUT
            passes = states["passes"][0] + 1
            import os

            if os.environ.get("DBG"):
                print(
                    f"   [d{self.size} p{len(self.products)} z {farthest:.1f} w {heaviest - states['log_weights'].sum() / count:.1f} rate {rate:.2f} work {self.work_a_try:.0f} sl {states['slices'][0]:.2f}]"
                )
        slices = self._slices(chains, None if is_needed else passes)
        reach = thresholds.FAR_OUT if is_fitted else np.inf
        return self._cleared(chains, cholesky, slices, passes=passes, is_needed=is_needed, reach=reach)

    def _slices(self, chains: int, passes: int | None) -> float:
        """In a sweep, after so many passes of the test; None stands for a failure."""
        affordable = 1 / (TRIES_A_SLICE * self.work_a_try)
        if passes is None:
            return float(np.clip(thresholds.TAIL_WORK * affordable, thresholds.FEWEST_TAIL_SLICES, self.directions))
        testing = thresholds.TAIL_TEST_WORK * min(_USUAL_CHAINS / chains, 1) * affordable
        return min(testing, self.directions if passes < _PASSES_NEEDED else thresholds.SPARE_SLICES)

    def _cleared(self, chains: int, cholesky: HostArray, slices: float, **tuning: float) -> States:
        spread = np.linalg.norm(cholesky, axis=1)
        return for_chains(chains, slices=slices, spread=spread, extremes=np.full(2, -np.inf), log_weights=0, **tuning)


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
