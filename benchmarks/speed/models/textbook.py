"""The suite for bayesdsl, as a textbook writes it: discrete unknowns left in, and nothing reparametrised."""

import jax.numpy as jnp

import bayesdsl as bd
from bayesdsl import dist


def pumps(hours, y):
    alpha = bd.sample("alpha", dist.Exponential(1.0))
    beta = bd.sample("beta", dist.Gamma(0.1, 1.0))
    rate = bd.sample("rate", dist.Gamma(alpha, beta), shape=len(y))
    bd.observe("y", dist.Poisson(rate * hours), y)


def coal(y):
    change = bd.sample("change", dist.DiscreteUniform(0, len(y) - 1))
    early = bd.sample("early", dist.Exponential(1.0))
    late = bd.sample("late", dist.Exponential(1.0))
    bd.observe("y", dist.Poisson(jnp.where(jnp.arange(len(y)) < change, early, late)), y)


def diamonds(X, y):
    a = bd.sample("a", dist.Normal(8.0, 10.0))
    b = bd.sample("b", dist.Normal(0.0, 1.0), shape=X.shape[1])
    sigma = bd.sample("sigma", dist.HalfNormal(10.0))
    bd.observe("y", dist.Normal(a + X @ b, sigma), y)


def radon(county, counties, floor, y):
    def varying(name):
        mean = bd.sample(f"{name}_mean", dist.Normal(0.0, 10.0))
        scale = bd.sample(f"{name}_scale", dist.HalfNormal(1.0))
        return bd.sample(name, dist.Normal(mean, scale), shape=counties)

    a, b = varying("a"), varying("b")
    sigma = bd.sample("sigma", dist.HalfNormal(1.0))
    bd.observe("y", dist.Normal(a[county] + b[county] * floor, sigma), y)


def mixture(y):
    w = bd.sample("w", dist.Dirichlet(jnp.ones(3)))
    mu = bd.sample("mu", dist.Normal(jnp.array([-4.0, 0.0, 4.0]), 2.0))
    tau = bd.sample("tau", dist.Gamma(2.0, 2.0), shape=3)
    z = bd.sample("z", dist.Categorical(w), shape=len(y))
    bd.observe("y", dist.Normal(mu[z], tau[z] ** -0.5), y)


def spikeslab(X, y):
    p = bd.sample("p", dist.Beta(1.0, 9.0))
    on = bd.sample("on", dist.Bernoulli(p), shape=X.shape[1])
    b = bd.sample("b", dist.Normal(0.0, 1.0), shape=X.shape[1])
    tau = bd.sample("tau", dist.Gamma(1.0, 1.0))
    effect = bd.deterministic("effect", on * b)
    bd.observe("y", dist.Normal(X @ effect, tau**-0.5), y)


def wells(X, y):
    b = bd.sample("b", dist.Normal(0.0, 5.0), shape=X.shape[1])
    bd.observe("y", dist.Bernoulli(logits=X @ b), y)
