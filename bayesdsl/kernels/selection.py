"""Gibbs draws of each switch with its coefficient summed out, then of that coefficient.

The predictors are visited in order. Most visits leave an effect at zero and change nothing, so all are scored at once
and the loop jumps straight to the next one that changes.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from bayesdsl.compiler.selection import Selection
from bayesdsl.graph.evaluate import Values, evaluate, work
from bayesdsl.graph.node import Node
from bayesdsl.kernels.protocol import CALL_WORK, Kernel, State, States, Updates
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.noise import Noise

_TYPICAL_SHARE_ON = 0.2


@dataclass(frozen=True)
class SwitchAndCoefficient(Kernel):
    selection: Selection

    @property
    def _nodes(self) -> list[Node]:
        s = self.selection
        return [s.effect, s.gradient, s.precision, s.slope, s.prior_mean, s.prior_precision, s.log_prior]

    def step(self, values: Values, state: State, noise: Noise, gain: Array) -> tuple[Updates, State]:
        selection, size = self.selection, self.selection.switch.size
        effect, gradient, precision, slope, mean, prior_precision, log_prior = evaluate(self._nodes, values)
        everything, index = selection.cross_products.value, np.arange(size, dtype=np.int32)
        cross_products, loadings, fixed_pull = everything[:size, :size].copy(), jnp.zeros((size, 0)), jnp.zeros(0)
        if selection.fixed:  # summing them out takes a term of low rank from the curvature
            root = jnp.linalg.cholesky(
                precision * everything[size:, size:] + jnp.diag(evaluate([selection.fixed_precision], values)[0])
            )
            solved = solve_triangular(
                root, jnp.column_stack([precision * everything[size:, :size], gradient[size:]]), lower=True
            )
            loadings, fixed_pull = solved[:, :-1].T, solved[:, -1]
        gradient = gradient[:size] - loadings @ fixed_pull
        curvature = precision * np.diag(cross_products).copy() - (loadings**2).sum(axis=1)
        variance, prior_shift = 1 / (prior_precision + slope**2 * curvature), mean * prior_precision
        score = log_prior + (jnp.log(prior_precision * variance) - mean * prior_shift) / 2
        uniform, jitter = noise.uniform((size,)), noise.normal((size,)) * jnp.sqrt(variance)
        threshold = jnp.log(uniform / (1 - uniform)) + score[0] - score[1]

        def drawn(pull: Array) -> tuple[Array, Array, Array]:
            """Each switch, coefficient and effect, given the likelihood's slope with that effect taken out."""
            shift = [prior_shift[k] + slope[k] * pull for k in (0, 1)]
            on = (shift[1] ** 2 * variance[1] - shift[0] ** 2 * variance[0]) / 2 > threshold
            coefficient = jnp.where(on, shift[1] * variance[1] + jitter[1], shift[0] * variance[0] + jitter[0])
            return on, coefficient, jnp.where(on, slope[1], slope[0]) * coefficient

        def next_change(pull: Array, after: Array) -> Array:
            return jnp.where((index > after) & (drawn(pull)[2] != effect), index, size).min()

        def change(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            at, pull = carry
            step = jnp.where(index == at, drawn(pull)[2] - effect, 0).sum()
            row = precision * lax.dynamic_index_in_dim(cross_products, at, keepdims=False) - loadings @ loadings[at]
            pull = jnp.where(index > at, pull - step * row, pull)
            return next_change(pull, at), pull

        pull = gradient + curvature * effect
        _, pull = lax.while_loop(lambda carry: carry[0] < size, change, (next_change(pull, -1), pull))
        on, coefficient, new_effect = drawn(pull)
        updates = {selection.switch.name: on.astype(np.int64), selection.coefficient.name: coefficient}
        if selection.fixed:
            white = fixed_pull - (new_effect - effect) @ loadings + noise.normal(fixed_pull.shape)
            steps = jnp.split(
                solve_triangular(root, white, lower=True, trans=1),
                np.cumsum([site.size for site in selection.fixed])[:-1],
            )
            updates |= {
                site.name: values[site.name].ravel() + step for site, step in zip(selection.fixed, steps, strict=True)
            }
        return {name: value.reshape(values[name].shape) for name, value in updates.items()}, state

    def work(self, states: States) -> float:
        size = self.selection.switch.size
        return work(self._nodes) + 80 * size + _TYPICAL_SHARE_ON * size * (25 * size + CALL_WORK)
