"""Each engine turns a case into a function from a seed to the draws, and whether a problem was reported."""

import sys
import warnings

import jax
import numpy as np
from arviz_stats.base import array_stats
from numpyro.infer import MCMC, NUTS

import bayesdsl as bd
from benchmarks.modes.judging import LEAST_ESS

_LARGEST_R_HAT = 1.01
_MOST_DIVERGENCES = 5


def bayesdsl(case):
    m = bd.model(case.model)()

    def run(seed):
        try:
            with warnings.catch_warnings(action="ignore", category=bd.FitWarning):
                fit = bd.fit(m, seed=seed, progress=False)
        except bd.ModelError as refusal:
            print(f"Seed {seed} was refused: {refusal}", file=sys.stderr)
            return {}, True
        draws = {name: fit[name].to_numpy() for name in fit}
        return draws, any(problem.kind != "label_switching" for problem in fit.problems)

    return run


def numpyro(case):
    def chain(key):
        mcmc = MCMC(NUTS(case.summed_out or case.model), num_warmup=1000, num_samples=1000, progress_bar=False)
        mcmc.run(key)
        return mcmc.get_samples(), mcmc.get_extra_fields()["diverging"].sum()

    chains = jax.jit(lambda key: jax.lax.map(chain, jax.random.split(key, 4)))  # compiled once for all seeds

    def run(seed):
        with jax.enable_x64(True):
            draws, divergences = jax.tree.map(np.asarray, chains(jax.random.key(seed)))
        return draws, divergences.sum() > _MOST_DIVERGENCES or not all(map(_has_converged, draws.values()))

    return run


def _has_converged(values):
    """A chain that found no start never moves, and so fails here."""
    with np.errstate(all="ignore"):
        r_hat = array_stats.rhat(values, chain_axis=0, draw_axis=1)
        ess = array_stats.ess(values, chain_axis=0, draw_axis=1, method="bulk")
    return np.all(r_hat <= _LARGEST_R_HAT) and np.all(ess >= LEAST_ESS)


ENGINES = {"bayesdsl": bayesdsl, "numpyro": numpyro}
