"""1,000 refits of eight schools, beside a loop over NumPyro: `python -m benchmarks.refits`."""

import contextlib
import io
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import numpyro
from numpyro.infer import MCMC, NUTS

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.results.diagnostics import diagnose
from bayesdsl.studies.design import Design
from bayesdsl.studies.refits import Refitter

ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
NAMES = ("mu", "tau", "theta")
REPLICATES = 1000
LOOPED = 40  # NumPyro's time is in proportion to the refits, so only these are timed
ESS = 200
WARMUP, DRAWS = 300, 1000


@bd.model
def centred() -> None:
    mu, tau = bd.sample("mu", dist.Normal(0, 5)), bd.sample("tau", dist.HalfNormal(5))
    bd.observe("y", dist.Normal(bd.sample("theta", dist.Normal(mu, tau), shape=8), ERRORS))


def non_centred(y: Any) -> None:
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfNormal(5))
    theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("z", dist.Normal().expand([8])))
    numpyro.sample("y", dist.Normal(theta, ERRORS), obs=y)


def least_ess(draws: dict[str, Any]) -> Any:
    """For each replicate of (chain, draw, replicate, ...)."""
    return np.min([diagnose(each).ess_bulk.reshape(each.shape[2], -1).min(axis=1) for each in draws.values()], axis=0)


def ours(data: Any) -> tuple[float, float]:
    refitter = Refitter(Design(centred()), NAMES, seed=0, ess=ESS, progress=False)
    list(refitter.each({"y": data}))
    began = time.perf_counter()
    batches = list(refitter.each({"y": data}))
    return time.perf_counter() - began, float(np.median(np.concatenate([least_ess(draws) for _, draws in batches])))


def looped(refit: Callable[[Any, Any], dict[str, Any]], data: Any) -> tuple[float, float]:
    jax.block_until_ready(refit(jax.random.key(0), data[0]))
    began = time.perf_counter()
    fits = [jax.block_until_ready(refit(jax.random.key(k), y)) for k, y in enumerate(data[:LOOPED])]
    seconds = (time.perf_counter() - began) * REPLICATES / LOOPED
    draws = {name: np.stack([each[name] for each in fits], axis=1)[None] for name in NAMES}
    return seconds, float(np.median(least_ess(draws)))


def through_mcmc() -> Callable[[Any, Any], dict[str, Any]]:
    # Without its progress bar, MCMC compiles again in every run.
    mcmc = MCMC(NUTS(non_centred), num_warmup=WARMUP, num_samples=DRAWS, progress_bar=True, jit_model_args=True)

    def refit(key: Any, y: Any) -> dict[str, Any]:
        with contextlib.redirect_stderr(io.StringIO()):
            mcmc.run(key, y)
        return mcmc.get_samples()

    return refit


def wholly_compiled(key: Any, y: Any) -> dict[str, Any]:
    mcmc = MCMC(NUTS(non_centred), num_warmup=WARMUP, num_samples=DRAWS, progress_bar=False)
    mcmc.run(key, y)
    return mcmc.get_samples()


def main() -> None:
    warnings.simplefilter("ignore")
    numpyro.enable_x64()
    data = bd.simulate(centred(), draws=REPLICATES, seed=0)["y"].to_numpy()[0]
    runs = {
        "bayesdsl": ours(data),
        "NumPyro, `MCMC(jit_model_args=True)`": looped(through_mcmc(), data),
        "NumPyro, the whole run under `jax.jit`": looped(jax.jit(wholly_compiled), data),
    }
    own = runs["bayesdsl"][0] / runs["bayesdsl"][1]
    print("| 1,000 refits | Seconds | Median least ESS | Time at equal ESS, over ours |\n|---|---|---|---|")
    for name, (seconds, ess) in runs.items():
        print(f"| {name} | {seconds:.1f} | {ess:.0f} | {seconds / ess / own:.2g} |")


if __name__ == "__main__":
    main()
