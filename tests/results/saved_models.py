"""The models of the files in `saved/`. They must stay as they are."""

import numpy as np

import bayesdsl as bd
from bayesdsl import dist

TOWNS, Y = ["Oslo", "Århus", "Oslo"], [1.0, 2.5, np.nan]


@bd.model
def towns(town=TOWNS, y=Y, prior_scale=2.0):
    codes = bd.index("town", town)
    mean = bd.sample("mean/town", dist.Normal(0, prior_scale), dims="town")
    rate = bd.sample("rate", dist.LogNormal(0, 1))
    bd.deterministic("high", rate > 2)
    bd.observe("count", dist.Poisson(rate), 3)
    bd.observe("y", dist.Normal(mean[codes], 1), y, missing="impute")


@bd.model
def logistic():
    """It gets block Metropolis."""
    b = bd.sample("b", dist.Normal(0, 2), shape=2)
    bd.observe("y", dist.Bernoulli(logits=b[0] + b[1] * np.linspace(-1, 1, 6)), np.array([0, 0, 1, 0, 1, 1]))


@bd.model
def ridge():
    """Its exact steps mix so slowly that warm-up adds NUTS."""
    a = bd.sample("a", dist.Gamma(50.0, 50.0))
    b = bd.sample("b", dist.Gamma(50.0, 50.0))
    bd.observe("y", dist.Poisson(a * b * 1e5), 100_000)
