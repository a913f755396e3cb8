"""Two standard models of evidence synthesis, on the studies' own counts."""

import jax.numpy as jnp

import bayesdsl as bd
from bayesdsl import dist


def network(treatment, n, r):
    """Two-arm trials of several treatments, whose effects are measured from the first."""
    d = bd.sample("d", dist.Normal(0.0, 100.0), shape=int(treatment.max()))
    tau = bd.sample("tau", dist.Uniform(0.0, 5.0))
    baseline = bd.sample("baseline", dist.Normal(0.0, 100.0), shape=len(r))
    effect = jnp.pad(d, (1, 0))[treatment]
    delta = bd.sample("delta", dist.Normal(effect[:, 1] - effect[:, 0], tau))
    bd.observe("r", dist.Binomial(n, logits=jnp.stack([baseline, baseline + delta], axis=1)), r)


def diagnostic(n, r):
    """A test's sensitivity and specificity vary together from one study to the next."""
    mu = bd.sample("mu", dist.Normal(0.0, 10.0), shape=2)
    precision = bd.sample("precision", dist.Wishart(3.0, jnp.eye(2)))
    bd.deterministic("covariance", jnp.linalg.inv(precision))
    accuracy = bd.sample("accuracy", dist.MultivariateNormal(mu, precision_matrix=precision), shape=len(r))
    bd.observe("r", dist.Binomial(n, logits=accuracy), r)
