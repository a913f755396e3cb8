"""Models written for NumPyro. Its NUTS and `bd.model` are given the very same function."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist


def shrinkage(X, y):
    a = numpyro.sample("a", dist.Normal(0.0, 5.0))
    scale = numpyro.sample("scale", dist.HalfCauchy(1.0))
    with numpyro.plate("predictors", X.shape[1]):
        b = numpyro.sample("b", dist.Normal(0.0, scale))
    sigma = numpyro.sample("sigma", dist.Exponential(1.0))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(a + X @ b, sigma), obs=y)


def crossed(subject, subjects, item, items, y):
    a = numpyro.sample("a", dist.Normal(0.0, 5.0))
    subject_scale = numpyro.sample("subject_scale", dist.HalfNormal(1.0))
    item_scale = numpyro.sample("item_scale", dist.HalfNormal(1.0))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1.0))
    with numpyro.plate("subjects", subjects):
        u = numpyro.sample("u", dist.Normal(0.0, subject_scale))
    with numpyro.plate("items", items):
        v = numpyro.sample("v", dist.Normal(0.0, item_scale))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(a + u[subject] + v[item], sigma), obs=y)


def beta_binomial(trials, y):
    mean = numpyro.sample("mean", dist.Uniform(0.0, 1.0))
    concentration = numpyro.sample("concentration", dist.Pareto(1.0, 1.5))
    with numpyro.plate("units", len(y)):
        p = numpyro.sample("p", dist.Beta(mean * concentration, (1 - mean) * concentration))
        numpyro.sample("y", dist.Binomial(trials, p), obs=y)


def poisson(X, y):
    numpyro.sample("y", dist.Poisson(jnp.exp(_linear_predictor(X))), obs=y)


def logistic(X, y):
    numpyro.sample("y", dist.Bernoulli(logits=_linear_predictor(X)), obs=y)


def hier_logistic(X, group, groups, y):
    """Non-centred."""
    scale = numpyro.sample("scale", dist.HalfNormal(1.0))
    with numpyro.plate("groups", groups):
        z = numpyro.sample("z", dist.Normal(0.0, 1.0))
    numpyro.sample("y", dist.Bernoulli(logits=_linear_predictor(X) + scale * z[group]), obs=y)


def hier_poisson(X, group, groups, y):
    """Centred."""
    mean = numpyro.sample("mean", dist.Normal(0.0, 5.0))
    scale = numpyro.sample("scale", dist.HalfNormal(1.0))
    with numpyro.plate("groups", groups):
        a = numpyro.sample("a", dist.Normal(mean, scale))
    b = numpyro.sample("b", dist.Normal(0.0, 1.0).expand([X.shape[1]]))
    numpyro.sample("y", dist.Poisson(jnp.exp(a[group] + X @ b)), obs=y)


def robust(X, y):
    nu = numpyro.sample("nu", dist.Gamma(2.0, 0.1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(2.0))
    numpyro.sample("y", dist.StudentT(nu, _linear_predictor(X), sigma), obs=y)


def growth(age, y):
    limit = numpyro.sample("limit", dist.LogNormal(2.0, 1.0))
    speed = numpyro.sample("speed", dist.LogNormal(-1.0, 1.0))
    midpoint = numpyro.sample("midpoint", dist.Normal(10.0, 5.0))
    sigma = numpyro.sample("sigma", dist.HalfNormal(2.0))
    numpyro.sample("y", dist.Normal(limit * jax.nn.sigmoid(speed * (age - midpoint)), sigma), obs=y)


def meta_analysis(error, y):
    mean = numpyro.sample("mean", dist.Normal(0.0, 1.0))
    scale = numpyro.sample("scale", dist.HalfCauchy(0.5))
    with numpyro.plate("studies", len(y)):
        z = numpyro.sample("z", dist.Normal(0.0, 1.0))
        effect = numpyro.deterministic("effect", mean + scale * z)
        numpyro.sample("y", dist.Normal(effect, error), obs=y)


def item_response(y):
    people, items = y.shape
    with numpyro.plate("people", people):
        ability = numpyro.sample("ability", dist.Normal(0.0, 1.0))
    with numpyro.plate("items", items):
        difficulty = numpyro.sample("difficulty", dist.Normal(0.0, 2.0))
        discrimination = numpyro.sample("discrimination", dist.LogNormal(0.0, 0.5))
    numpyro.sample("y", dist.Bernoulli(logits=discrimination * (ability[:, None] - difficulty)), obs=y)


def negative_binomial(X, y):
    dispersion = numpyro.sample("dispersion", dist.Gamma(2.0, 0.2))
    numpyro.sample("y", dist.NegativeBinomial2(jnp.exp(_linear_predictor(X)), dispersion), obs=y)


def _linear_predictor(X):
    a = numpyro.sample("a", dist.Normal(0.0, 5.0))
    b = numpyro.sample("b", dist.Normal(0.0, 1.0).expand([X.shape[1]]))
    return a + X @ b
