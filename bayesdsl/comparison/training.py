"""The integral of a model over a few of its rows, for many such training sets at once.

The likelihood is tempered row by row, with the power 1 within a set and 0 outside it, so one compiled density serves
all sets. An integral with no closed form comes from adaptive importance sampling.
"""

import numpy as np
from scipy.special import logsumexp, softmax

from bayesdsl.comparison.evidence import Integrator
from bayesdsl.comparison.gamma_integrals import STRICT, gamma_integral
from bayesdsl.comparison.marginal import Marginal, Points, marginals, smallest
from bayesdsl.errors import ModelError
from bayesdsl.language.statements import steps_of
from bayesdsl.numerics import student_t
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.batching import batch_size, batches
from bayesdsl.program.rewrites import POWER, likelihoods, temper

_LEAKS = (1e-8, 1e-11)  # weights for the other rows: a proper integral does not care which
_ROUNDING = 0.01  # once the form is known: a few rows far from the origin lose many digits
_MOST_REALS = 20
_ENUMERATED_WORK = 1e5
_ROUNDS = 7
_DRAWS_A_ROUND = 512
_FREEDOM = 3.0
_LEAST_ESS_SHARE = 0.03
_RUNAWAY = 300.0  # times the spread that so few rows would give in a regular model


class Training:
    """Rows are numbered through all observations in the order declared, each as many times as its weight says."""

    def __init__(self, integrator: Integrator) -> None:
        self._integrator, program = integrator, integrator.program
        observed = integrator.model.statements.observed
        if chains := [name for name in observed if steps_of(name) in program.factors]:
            raise ModelError(
                f"'{chains[0]}' is a Markov chain, so its rows cannot serve as training sets. Write it as a regression."
            )
        counts = [factor.mask.value * factor.weight.value for factor in likelihoods(program)]
        self._counts = np.concatenate(counts, axis=None)
        self._ends, self._size, self.rows = np.cumsum(self._counts), self._counts.size, int(self._counts.sum())
        rng = np.random.default_rng(0)
        points = [{**point, POWER: rng.uniform(0.5, 1, self._size)} for point in integrator.points]
        candidates = marginals(temper(program, by_row=True), points)
        slack = STRICT if integrator.exact is None else _ROUNDING
        found = gamma_integral(candidates[:2], np.ones(self._size), slack)
        self._form = None if found is None else found[0]
        if self._form is None:
            self._marginal = smallest(candidates, _ENUMERATED_WORK)
            self._centre, self._root = self._whole_posterior(self._marginal)
            self._scorer = self._marginal.scorer()

    @property
    def is_exact(self) -> bool:
        return self._form is not None

    @property
    def work_a_set(self) -> float:
        marginal = self._marginal if self._form is None else self._form.marginal
        points = 30 * (1 + marginal.reals) if self._form else (_ROUNDS + 4) * _DRAWS_A_ROUND
        return points * marginal.states * (marginal.work + self.rows)

    def log_mass(self, sets: HostArray, rng: np.random.Generator) -> HostArray:
        """For each row of (set, member). It is NaN where the integral is not finite."""
        size = batch_size(self._size * (8 if self._form else _DRAWS_A_ROUND), len(sets))
        return np.concatenate([self._of_some(sets[batch], rng) for batch in batches(len(sets), size)])

    def _of_some(self, sets: HostArray, rng: np.random.Generator) -> HostArray:
        weights, cells = np.zeros((len(sets), self._size)), np.searchsorted(self._ends, sets, side="right")
        np.add.at(weights, (np.arange(len(sets))[:, None], cells), 1 / self._counts[cells])
        if self._form is None:
            return self._by_importance(weights, sets.shape[1], rng)
        logs, *leaky = (self._form.log_mass(np.maximum(weights, leak / self.rows)) for leak in (0, *_LEAKS))
        return np.where(np.isfinite(logs) & (np.abs(leaky[0] - leaky[1]) < 0.1), logs, np.nan)

    def _whole_posterior(self, marginal: Marginal) -> tuple[HostArray, HostArray]:
        if marginal.labels or marginal.reals > _MOST_REALS:
            raise ModelError(
                f"The evidence of a training set has no closed form here, and the model has more than {_MOST_REALS} "
                "continuous parameters or many discrete ones, which is too many to simulate for each set. Give proper "
                "priors, or use method='fractional' and choose fraction= yourself."
            )
        draws = self._integrator.draws(marginal, self._integrator.fitted(marginal, 400))
        reals = marginal.points(draws, np.random.default_rng(0)).reals
        return reals.mean(axis=0), np.linalg.cholesky(np.atleast_2d(np.cov(reals.T)))

    def _by_importance(self, weights: HostArray, members: int, rng: np.random.Generator) -> HostArray:
        """Each set adapts a Student t of its own, in units of the spread that it would have in a regular model."""
        count, size = len(weights), len(self._centre)
        unit = self._root * np.sqrt(self.rows / max(members, 1))
        means, roots = np.zeros((count, size)), np.tile(np.eye(size), (count, 1, 1))
        for draws in [_DRAWS_A_ROUND] * _ROUNDS + [4 * _DRAWS_A_ROUND]:
            white = student_t.standard_sample(rng, (count, draws, size), _FREEDOM)
            z = means[:, None] + white @ roots.mT
            log_volumes = np.log(np.diagonal(roots, axis1=1, axis2=2)).sum(axis=1, keepdims=True)
            proposed = student_t.standard_log_density(white, _FREEDOM) - log_volumes - np.log(np.diag(unit)).sum()
            points = Points.of((self._centre + z @ unit.T).reshape(-1, size))
            logs = self._scorer(points, np.repeat(weights, draws, axis=0)).reshape(count, draws) - proposed
            # Clipping the largest weights keeps a poor start from collapsing onto one draw.
            shares = np.nan_to_num(
                softmax(np.minimum(logs, np.sort(logs, axis=1)[:, [-4 * (size + 3)]]), axis=1), nan=1 / draws
            )
            means = np.einsum("sd,sdk->sk", shares, z)
            offsets = z - means[:, None]
            scatter = (shares[..., None] * offsets).mT @ offsets
            roots = np.linalg.cholesky(
                0.7 * scatter + 1e-9 * np.eye(size) * np.trace(scatter, axis1=1, axis2=2)[:, None, None]
            )
        ess = 1 / (softmax(logs, axis=1) ** 2).sum(axis=1)
        is_proper = (ess > _LEAST_ESS_SHARE * draws / size) & (np.abs(roots).max(axis=(1, 2)) < _RUNAWAY)
        return np.where(is_proper, logsumexp(logs, axis=1) - np.log(draws), np.nan)
