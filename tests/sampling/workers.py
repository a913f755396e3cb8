"""What the workers of `test_copies.py` run. As a program, it forks."""

import multiprocessing

import jax.numpy as jnp
import numpy as np
import pandas as pd
from devices.small_models import normal_mean

import bayesdsl as bd
from bayesdsl import dist

FRAME = pd.DataFrame({"dose": pd.Categorical(["low", "high", "low"], ["low", "high"]), "y": [0.5, 2.0, 1.0]})


@bd.model
def doses(frame):
    codes, scale = bd.index("dose", frame["dose"]), bd.sample("scale", dist.Exponential())
    effect = bd.sample("effect", dist.Normal(), dims="dose")
    bd.observe("y", dist.Normal(effect[codes] + bd.sample("base", dist.Normal()), scale), frame["y"])


def fitted(m):
    return bd.fit(m, seed=0, draws=1000)


def outcome(verb, *arguments):
    try:
        verb(*arguments)
    except bd.ModelError as error:
        return "refused" if "spawn" in str(error) else str(error)
    return "done"


def bound_and_fitted():
    return fitted(normal_mean())


def jax_loss(theta, action):
    return jnp.abs(theta - action)


def forked(*calls):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(*pool.starmap_async(outcome, calls).get(120))


if __name__ == "__main__":
    forked((bound_and_fitted,))
    m = normal_mean()
    draws = np.asarray(fitted(m)["mu"]).ravel()
    forked((bound_and_fitted,), *((verb, m) for verb in (fitted, bd.simulate, bd.log_density, bd.evidence)))
    forked((bd.fisher_information, dist.Poisson, 1.0), (bd.estimate, draws, jax_loss))
    forked((bd.estimate, draws), (bd.hpd, draws))
