"""The estimate of a regression under an intrinsic loss, by following the exact gradient.

Each value of the expected loss costs a pass over all draws and rows, so there must be few. A few draws give its Hessian
roughly, and from there BFGS takes a handful of steps.
"""

import functools

import jax
import numpy as np
import scipy
from scipy.special import logsumexp, softmax

from bayesdsl.decision.estimates.formulas import Action
from bayesdsl.decision.loss.intrinsic import Intrinsic
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.batching import batch_size, map_batches
from bayesdsl.results.diagnostics import mcse_mean

_NUMBERS_AT_ONCE = 2**19
_OTHER_STARTS = 6
_FEWEST_DRAWS = 32
_CHEAP = 2e7  # draws times rows, in all the passes that choose the start or measure the Hessian
_TOLERANCE = 1e-3  # in standard deviations of the posterior
_FLATTEST = 1e-4
_NUDGE = 1e-3


def by_gradient(
    loss: Intrinsic, theta: HostArray, chains: int, row_of: HostArray | slice = slice(None)
) -> Action | None:
    """`row_of` gives the row of `theta` that stands for each draw. None if the loss is not smooth near the draws."""
    if loss.data_size(theta[0]) < 2:
        return None
    risk, centre = _Risk(loss, theta), theta.mean(axis=0)
    root = _root_of_covariance(theta - centre)
    starts = [centre, *theta[np.linspace(0, len(theta) - 1, _OTHER_STARTS).astype(int)]]
    risks = [risk(start, risk.affordable(len(starts)))[0] for start in starts]
    start = starts[np.argmin(risks)]
    if not root.size or not 0 < min(risks) < np.inf or not np.isfinite(hessian := risk.hessian(start, root)).all():
        return None
    curvatures, axes = np.linalg.eigh(hessian)
    unit = np.abs(curvatures).max()
    steps = root @ axes / np.sqrt((np.abs(curvatures) / unit).clip(_FLATTEST))

    @functools.lru_cache(1)
    def at(*step: float) -> tuple[float, HostArray, HostArray]:
        return risk(start + steps @ step, theta)

    def scaled(step: HostArray) -> tuple[float, HostArray]:
        value, gradients, _ = at(*step)
        return value / unit, np.nan_to_num(gradients.mean(axis=0) @ steps / unit)

    found = scipy.optimize.minimize(scaled, np.zeros(root.shape[1]), jac=True, options={"gtol": _TOLERANCE})
    if not np.isfinite(found.fun) or np.abs(found.jac).max() > 10 * _TOLERANCE:
        return None
    action, (_, gradients, totals) = start + steps @ found.x, at(*found.x)
    influences = (gradients @ root @ np.linalg.pinv(np.nan_to_num(risk.hessian(action, root))) @ root.T)[row_of]
    losses = (totals if loss.distance == "kl" else -2 * np.expm1(-totals))[row_of]
    return Action(action, mcse_mean(influences.reshape(chains, -1, len(action))), losses.reshape(chains, -1))


class _Risk:
    """The expected entropy loss; or minus the log of the expected affinity, which Hellinger's loss would round to 2."""

    def __init__(self, loss: Intrinsic, theta: HostArray) -> None:
        self._theta, self._is_entropy, self._rows = theta, loss.distance == "kl", loss.data_size(theta[0])
        self._batch = batch_size(self._rows, min(len(theta), 256), _NUMBERS_AT_ONCE)
        # A sum or an integral is a loop of unknown length, which has derivatives in forward mode only.
        derivative = jax.grad if loss.has_formula(theta[0]) else jax.jacfwd
        both = derivative(lambda action, draw: (loss.summed_over_rows(draw, action),) * 2, has_aux=True)
        self._of_draws = jax.jit(jax.vmap(both, (None, 0)))

    def hessian(self, action: HostArray, root: HostArray) -> HostArray:
        """Along the columns of `root`, by differences of the gradient."""
        some = self.affordable(root.shape[1])
        here, *nearby = (self(action + _NUDGE * way, some)[1].mean(axis=0) @ root for way in (0, *root.T))
        slopes = (np.array(nearby) - here) / _NUDGE
        return np.asarray((slopes + slopes.T) / 2)

    def affordable(self, passes: int) -> HostArray:
        """An even share of the draws."""
        count = max(_FEWEST_DRAWS, int(_CHEAP / passes / self._rows))
        return self._theta[:: max(1, len(self._theta) // count)]

    def __call__(self, action: HostArray, draws: HostArray) -> tuple[float, HostArray, HostArray]:
        """The risk; each draw's share of its gradient, to be averaged; and each draw's sum over the rows."""
        gradients, totals = map_batches(lambda rows: self._of_draws(action, draws[rows]), len(draws), self._batch)
        if not (np.isfinite(totals).all() and np.isfinite(gradients).all()):
            return np.inf, gradients, totals
        if self._is_entropy:
            return float(totals.mean()), gradients, totals
        weights = len(draws) * softmax(-totals)
        return float(np.log(len(draws)) - logsumexp(-totals)), weights[:, None] * gradients, totals


def _root_of_covariance(offsets: HostArray) -> HostArray:
    """With a column for each direction in which the draws vary, so that a simplex stays one."""
    scale = np.where(np.ptp(offsets, axis=0) > 0, offsets.std(axis=0), 1)
    _, lengths, axes = np.linalg.svd(offsets / scale / np.sqrt(len(offsets)), full_matrices=False)
    is_kept = lengths > 1e-7
    return np.asarray(scale[:, None] * axes[is_kept].T * lengths[is_kept])
