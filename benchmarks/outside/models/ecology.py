"""Ecologists' models, with their discrete unknowns left in."""

import jax
import jax.numpy as jnp

import bayesdsl as bd
from bayesdsl import dist

WAITING, ALIVE, DEAD = range(3)


def n_mixture(y):
    """Repeated counts of a site's animals, each of which may be missed."""
    abundance = bd.sample("abundance", dist.Gamma(1.0, 0.1))
    p = bd.sample("p", dist.Beta(1.0, 1.0))
    N = bd.sample("N", dist.Poisson(abundance), shape=len(y))
    bd.deterministic("total", N.sum())
    bd.observe("y", dist.Binomial(N[:, None], p), y)


def occupancy(habitat, wind, y):
    """A species is seen on a visit only if it lives at the site."""
    b = bd.sample("b", dist.Normal(0.0, 2.5), shape=habitat.shape[1])
    a = bd.sample("a", dist.Normal(0.0, 2.5), shape=2)
    z = bd.sample("z", dist.Bernoulli(logits=habitat @ b), shape=len(y))
    bd.deterministic("occupied", z.sum())
    bd.observe("y", dist.Bernoulli(z[:, None] * jax.nn.sigmoid(a[0] + a[1] * wind)), y)


def jolly_seber(y):
    """An open population as a multistate model. The data are padded with animals that were never caught."""
    animals, occasions = y.shape
    phi = bd.sample("phi", dist.Beta(1.0, 1.0))
    p = bd.sample("p", dist.Beta(1.0, 1.0))
    entry = bd.sample("entry", dist.Beta(1.0, 1.0), shape=occasions)

    def step(state, entering):
        table = jnp.array([[1 - entering, entering, 0.0], [0.0, phi, 1 - phi], [0.0, 0.0, 1.0]])
        return dist.Categorical(table[state])

    first = step(WAITING, entry[0]).expand([animals])
    z = bd.sample("z", dist.Markov(first, step, occasions, inputs=entry[1:]))
    bd.deterministic("total", (z[:, -1] != WAITING).sum())
    bd.observe("y", dist.Bernoulli(p * (z == ALIVE)), y)


def spatial_capture(traps, side, nights, y):
    """Traps catch an animal less often the further they are from its home. The data are padded as above."""
    psi = bd.sample("psi", dist.Beta(1.0, 1.0))
    p0 = bd.sample("p0", dist.Beta(1.0, 1.0))
    sigma = bd.sample("sigma", dist.Uniform(0.0, 5.0))
    z = bd.sample("z", dist.Bernoulli(psi), shape=len(y))
    home = bd.sample("home", dist.Uniform(0.0, side), shape=(len(y), 2))
    squared = ((home[:, None] - traps) ** 2).sum(-1)
    bd.deterministic("total", z.sum())
    bd.observe("y", dist.Binomial(nights, z[:, None] * p0 * jnp.exp(-squared / (2 * sigma**2))), y)


def dynamic_occupancy(y):
    """Sites are settled and abandoned between seasons. Some of the visits in a season were not made."""
    sites, seasons, _ = y.shape
    psi, stay, settle, p = (bd.sample(name, dist.Uniform(0.0, 1.0)) for name in ("psi", "stay", "settle", "p"))
    first = dist.Bernoulli(psi).expand([sites])
    z = bd.sample("z", dist.Markov(first, lambda last: dist.Bernoulli(last * stay + (1 - last) * settle), seasons))
    bd.deterministic("occupied", z.sum(0))
    bd.observe("y", dist.Bernoulli(p * z[..., None]), y, missing="impute")


def gompertz(counts):
    """Yearly counts of a population whose growth slows as it gets denser."""
    growth, memory = bd.sample("growth", dist.Normal(0.0, 10.0)), bd.sample("memory", dist.Uniform(-1.0, 1.0))
    sigma = bd.sample("sigma", dist.Uniform(0.0, 2.0))
    years = dist.Markov(dist.Normal(3.0, 2.0), lambda last: dist.Normal(growth + memory * last, sigma), len(counts))
    bd.observe("counts", dist.Poisson(jnp.exp(bd.sample("log_size", years))), counts)
