"""Models for which an R package has a sampler in C++, with that package's priors. specialists.R calls the packages."""

import jax.numpy as jnp
from jax.scipy.special import ndtr

import bayesdsl as bd
from bayesdsl import dist


def _normal_inverse_wishart(size, freedom, shape=None):
    covariance = bd.sample("covariance", dist.InverseWishart(freedom, freedom * jnp.eye(size)), shape=shape)
    bd.deterministic("variances", jnp.diagonal(covariance, axis1=-2, axis2=-1))
    return bd.sample("mu", dist.MultivariateNormal(jnp.zeros(size), 100 * covariance)), covariance


def _coefficients(X):
    return bd.sample("b", dist.MultivariateNormal(*_normal_inverse_wishart(X.shape[-1], 8)), shape=len(X))


def clusters(y):
    mu, covariance = _normal_inverse_wishart(y.shape[1], 7, shape=3)
    bd.deterministic("centres", jnp.sort(mu[:, 0]))
    w = bd.sample("w", dist.Dirichlet(jnp.full(3, 5.0)))
    z = bd.sample("z", dist.Categorical(w), shape=len(y))
    bd.observe("y", dist.MultivariateNormal(mu[z], covariance[z]), y)


def slopes(X, y):
    variance = bd.sample("variance", dist.InverseGamma(1.5, 1.5), shape=len(y))
    bd.observe("y", dist.Normal(jnp.einsum("irk,ik->ir", X, _coefficients(X)), jnp.sqrt(variance)[:, None]), y)


def volatility(y):
    mu, sigma = bd.sample("mu", dist.Normal(0, 100)), bd.sample("sigma", dist.HalfNormal(1))
    phi = bd.deterministic("phi", 2 * bd.sample("persistence", dist.Beta(5, 1.5)) - 1)
    stationary = dist.Normal(mu, sigma / jnp.sqrt(1 - phi**2))
    h = bd.sample("h", dist.Markov(stationary, lambda last: dist.Normal(mu + phi * (last - mu), sigma), len(y)))
    bd.observe("y", dist.Normal(0, jnp.exp(h / 2)), y)


def items(y):
    difficulty = bd.sample("difficulty", dist.Normal(0, 2), shape=y.shape[1])
    b = bd.sample("b", dist.Normal(0, 2), shape=y.shape[1])
    ability = bd.sample("ability", dist.Normal(0, 1), shape=len(y))
    bd.deterministic("slope", jnp.sign(b.sum()) * b)
    bd.observe("y", dist.Bernoulli(ndtr(ability[:, None] * b - difficulty)), y)


def factors(y):
    loadings = bd.sample("loadings", dist.Normal(0, 1), shape=(2, y.shape[1]))
    unique = bd.sample("unique", dist.InverseGamma(1, 1), shape=y.shape[1])
    scores = bd.sample("scores", dist.Normal(0, 1), shape=(len(y), 2))
    bd.deterministic("common", (loadings**2).sum(0))
    bd.observe("y", dist.Normal(scores @ loadings, jnp.sqrt(unique)), y)


def conjoint(X, y):
    bd.observe("y", dist.Categorical(logits=jnp.einsum("itak,ik->ita", X, _coefficients(X))), y)
