"""NumPyro's kernel under `vmap`, which is what `chain_method="vectorized"` runs.

`MCMC.run` cannot be compiled ahead or stopped early, so the same loop runs here in blocks, with the clock read between.
"""

from time import perf_counter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gpu.tasks import Batch, Task, Timed
from benchmarks.speed.engines.numpyro import make_kernel
from benchmarks.speed.jobs import Data

_BLOCK = 10
_ENOUGH_DRAWS = 100
_SHORTEST_SAMPLING, _LONGEST_SAMPLING = 2.0, 10.0  # seconds; between them, it lasts twice as long as warm-up
_USABLE_SHARE = 0.95  # of a turn, so that the draws are handed over before the worker is stopped


def prepare(task: Task, data: Data) -> Timed:
    jax.config.update("jax_enable_x64", True)
    start = perf_counter()
    kernel = make_kernel(task)
    keys = jax.random.split(jax.random.key(task.seed), task.chains)
    first = jax.jit(jax.vmap(lambda key: kernel.init(key, task.warmup, None, (), data)))(keys)
    constrain = kernel.postprocess_fn((), data)

    def step(state: Any, _: None) -> tuple[Any, dict[str, jax.Array]]:
        state = kernel.sample(state, (), data)
        values = constrain(state.z)
        return state, {name: values[name] for name in task.stored or values}

    def block(state: Any) -> tuple[Any, dict[str, jax.Array]]:
        state, draws = jax.lax.scan(jax.vmap(step), state, length=_BLOCK)
        return state, jax.tree.map(lambda each: jnp.swapaxes(each, 0, 1), draws)

    advance = jax.jit(block).lower(first).compile()
    jax.block_until_ready(advance(first))  # loads the kernels onto the device, which is no part of warm-up
    compiling = perf_counter() - start
    (device,) = jax.tree.leaves(first)[0].devices()

    def timed(seconds: float) -> Batch:
        state, began = first, perf_counter()
        end = began + _USABLE_SHARE * seconds
        for done in range(0, task.warmup, _BLOCK):
            if perf_counter() > end:
                raise TimeoutError(f"after {done} of {task.warmup} steps of warm-up")
            state, _ = jax.block_until_ready(advance(state))
        warm = now = perf_counter()
        enough = warm + min(max(2 * (warm - began), _SHORTEST_SAMPLING), _LONGEST_SAMPLING)
        blocks = []
        while (made := _BLOCK * len(blocks)) < task.draws and (now < enough or made < _ENOUGH_DRAWS):
            state, draws = advance(state)
            blocks.append(jax.device_get(draws))
            now = perf_counter()
            if now + 2 * (now - warm) / len(blocks) > end:
                break
        timings = {"compile": compiling, "warmup": warm - began, "sample": now - warm}
        draws = {name: np.concatenate([each[name] for each in blocks], axis=1) for name in blocks[0]}
        return Batch(draws, timings, device=device.platform, chains=task.chains)

    return timed
