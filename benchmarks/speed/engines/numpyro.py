"""NumPyro's NUTS, inside its Gibbs sampler where discrete unknowns cannot be summed out.

`MCMC.run` compiles and samples in one call. The same loop is compiled ahead here, so that each can be timed.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import NUTS, DiscreteHMCGibbs, init_to_median, init_to_uniform
from numpyro.infer.mcmc import MCMCKernel

from benchmarks.speed.jobs import Data, Job, Run
from benchmarks.speed.models import for_numpyro, unchanged

_WITH_DISCRETE_SITES = {"spikeslab"}
_MOST_DIVERGENT = 0.01  # of the draws


def make_kernel(job: Job) -> MCMCKernel:
    start = init_to_median if job.median_start else init_to_uniform
    kernel = NUTS(job.find(for_numpyro, unchanged), dense_mass=job.correlated, init_strategy=start)
    return DiscreteHMCGibbs(kernel, modified=True) if job.model in _WITH_DISCRETE_SITES else kernel


def run(job: Job, data: Data) -> Run:
    jax.config.update("jax_enable_x64", True)
    start = job.clock()
    kernel = make_kernel(job)
    state = kernel.init(jax.random.key(job.seed), job.warmup, None, (), data)
    constrain = kernel.postprocess_fn((), data)

    def stored(state: Any) -> dict[str, jax.Array]:
        values = constrain(state.z)
        return {name: values[name] for name in job.stored or values} | {
            "diverging": getattr(state, "hmc_state", state).diverging
        }

    def step(index: jax.Array, carried: Any) -> Any:
        state, draws = carried
        state = kernel.sample(state, (), data)
        return state, jax.tree.map(lambda rows, row: rows.at[index % job.draws].set(row), draws, stored(state))

    def advance(state: Any, steps: int) -> Any:
        blank = jax.tree.map(lambda row: jnp.zeros((job.draws, *row.shape), row.dtype), jax.eval_shape(stored, state))
        return jax.lax.fori_loop(0, steps, step, (state, blank))

    compiled = jax.jit(advance).lower(state, 0).compile()
    ready = job.clock()
    state, _ = jax.block_until_ready(compiled(state, job.warmup))
    warm = job.clock()
    count = job.draws_after(warm - ready)
    _, draws = jax.block_until_ready(compiled(state, count))
    seconds = {"compile": ready - start, "warmup": warm - ready, "sample": job.clock() - warm}
    draws = {name: np.asarray(values)[:count] for name, values in draws.items()}
    notes = ["divergences"] if draws.pop("diverging").mean() > _MOST_DIVERGENT else []
    return Run(draws, seconds, notes)
