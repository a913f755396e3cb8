"""The suite for NumPyro, with discrete unknowns summed out wherever that can be done."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import logsumexp


def pumps(hours, y):
    alpha = numpyro.sample("alpha", dist.Exponential(1.0))
    beta = numpyro.sample("beta", dist.Gamma(0.1, 1.0))
    with numpyro.plate("pumps", len(y)):
        rate = numpyro.sample("rate", dist.Gamma(alpha, beta))
        numpyro.sample("y", dist.Poisson(rate * hours), obs=y)


def coal(y):
    early = numpyro.sample("early", dist.Exponential(1.0))
    late = numpyro.sample("late", dist.Exponential(1.0))
    if_early, if_late = dist.Poisson(early).log_prob(y), dist.Poisson(late).log_prob(y)
    before, from_then_on = jnp.cumsum(if_early) - if_early, jnp.cumsum(if_late[::-1])[::-1]
    numpyro.factor("y", logsumexp(before + from_then_on))


def diamonds(X, y):
    a = numpyro.sample("a", dist.Normal(8.0, 10.0))
    b = numpyro.sample("b", dist.Normal(0.0, 1.0).expand([X.shape[1]]))
    sigma = numpyro.sample("sigma", dist.HalfNormal(10.0))
    numpyro.sample("y", dist.Normal(a + X @ b, sigma), obs=y)


def radon(county, counties, floor, y):
    def varying(name):
        mean = numpyro.sample(f"{name}_mean", dist.Normal(0.0, 10.0))
        scale = numpyro.sample(f"{name}_scale", dist.HalfNormal(1.0))
        return numpyro.sample(name, dist.Normal(mean, scale).expand([counties]))

    a, b = varying("a"), varying("b")
    sigma = numpyro.sample("sigma", dist.HalfNormal(1.0))
    numpyro.sample("y", dist.Normal(a[county] + b[county] * floor, sigma), obs=y)


def mixture(y):
    w = numpyro.sample("w", dist.Dirichlet(jnp.ones(3)))
    mu = numpyro.sample("mu", dist.Normal(jnp.array([-4.0, 0.0, 4.0]), 2.0))
    tau = numpyro.sample("tau", dist.Gamma(2.0, 2.0).expand([3]))
    numpyro.sample("y", dist.MixtureSameFamily(dist.Categorical(w), dist.Normal(mu, tau**-0.5)), obs=y)


def spikeslab(X, y):
    p = numpyro.sample("p", dist.Beta(1.0, 9.0))
    with numpyro.plate("predictors", X.shape[1]):
        on = numpyro.sample("on", dist.Bernoulli(p))
        b = numpyro.sample("b", dist.Normal(0.0, 1.0))
    tau = numpyro.sample("tau", dist.Gamma(1.0, 1.0))
    effect = numpyro.deterministic("effect", on * b)
    numpyro.sample("y", dist.Normal(X @ effect, tau**-0.5), obs=y)


def wells(X, y):
    b = numpyro.sample("b", dist.Normal(0.0, 5.0).expand([X.shape[1]]))
    numpyro.sample("y", dist.Bernoulli(logits=X @ b), obs=y)
