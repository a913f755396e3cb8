"""Models with enough work in a sweep that a GPU might pay, each with data that are generated at any size."""

import jax.numpy as jnp
import numpy as np
from numpy.random import Generator
from scipy.special import expit

import bayesdsl as bd
from bayesdsl import dist
from benchmarks.speed.jobs import Data


def logistic(X, y):
    b = bd.sample("b", dist.Normal(0, 2), shape=X.shape[1])
    bd.observe("y", dist.Bernoulli(logits=X @ b), y)


def logistic_data(rng: Generator, rows: int) -> Data:
    X = rng.normal(size=(rows, 20))
    return {"X": X, "y": rng.binomial(1, expit(X @ rng.normal(0, 0.3, 20)))}


def counts(X, y):
    a, b = bd.sample("a", dist.Normal(0, 2)), bd.sample("b", dist.Normal(0, 2), shape=X.shape[1])
    bd.observe("y", dist.NegativeBinomial2(jnp.exp(a + X @ b), bd.sample("shape", dist.Gamma(2, 0.1))), y)


def counts_data(rng: Generator, rows: int) -> Data:
    X = rng.normal(size=(rows, 8))
    return {"X": X, "y": rng.poisson(np.exp(1 + X @ rng.normal(0, 0.2, 8)) * rng.gamma(3, 1 / 3, rows))}


def glmm(X, group, groups, y):
    mean, sd = bd.sample("mean", dist.Normal(0, 2)), bd.sample("sd", dist.HalfNormal(1))
    a, b = bd.sample("a", dist.Normal(mean, sd), shape=groups), bd.sample("b", dist.Normal(0, 2), shape=X.shape[1])
    bd.observe("y", dist.Bernoulli(logits=a[group] + X @ b), y)


def glmm_data(rng: Generator, rows: int) -> Data:
    X, groups = rng.normal(size=(rows, 5)), rows // 100
    group = rng.integers(groups, size=rows)
    logits = rng.normal(0, 0.7, groups)[group] + X @ rng.normal(0, 0.3, 5)
    return {"X": X, "group": group, "groups": groups, "y": rng.binomial(1, expit(logits))}


def multinomial(X, y):
    b = bd.sample("b", dist.Normal(0, 1), shape=(X.shape[1], 6))
    bd.observe("y", dist.Categorical(logits=X @ b), y)


def multinomial_data(rng: Generator, rows: int) -> Data:
    X = rng.normal(size=(rows, 20))
    return {"X": X, "y": (X @ rng.normal(0, 0.3, (20, 6)) + rng.gumbel(size=(rows, 6))).argmax(axis=1)}


def items(y):
    ability = bd.sample("ability", dist.Normal(0, 1), shape=len(y))
    slope = bd.sample("slope", dist.LogNormal(0, 0.5), shape=y.shape[1])
    difficulty = bd.sample("difficulty", dist.Normal(0, 2), shape=y.shape[1])
    bd.observe("y", dist.Bernoulli(logits=slope * ability[:, None] - difficulty), y)


def items_data(rng: Generator, rows: int) -> Data:
    return {"y": rng.binomial(1, expit(rng.lognormal(0, 0.3, 50) * rng.normal(size=(rows, 1)) - rng.normal(size=50)))}


def process(x, y):
    length, height, noise = (bd.sample(name, dist.LogNormal(0, 1)) for name in ("length", "height", "noise"))
    covariance = height**2 * jnp.exp(-0.5 * ((x[:, None] - x) / length) ** 2) + noise**2 * jnp.eye(len(x))
    bd.observe("y", dist.MultivariateNormal(jnp.zeros(len(x)), covariance), y)


def process_data(rng: Generator, rows: int) -> Data:
    x = np.sort(rng.uniform(0, 10, rows))
    return {"x": x, "y": rng.normal(np.sin(x), 0.3)}
