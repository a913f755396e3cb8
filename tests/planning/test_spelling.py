"""The plan, and the posterior, do not depend on how a model was spelt."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from checks import assert_moments, step_for

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.graph.evaluate import evaluate_on_host
from bayesdsl.numerics.arrays import float64

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 3)) + 2
Y = X @ [1.0, -2.0, 0.5] + RNG.normal(size=40)

PRODUCTS = {
    "matmul": lambda X, b: X @ b,
    "dot": lambda X, b: jnp.dot(b, X.T),
    "sum": lambda X, b: (X * b).sum(-1),
    "mean": lambda X, b: 3 * jnp.mean(b[:, None] * X.T, axis=0),
    "einsum": lambda X, b: jnp.einsum("nk,k->n", X, b),
    "loop": lambda X, b: sum(X[:, k] * b[k] for k in range(3)),
    "rows": lambda X, b: jnp.stack([row @ b for row in X]),
    "vmap": lambda X, b: jax.vmap(lambda row: jnp.vdot(row, b))(X),
    "jit": jax.jit(lambda X, b: (X @ b[:, None]).squeeze()),
    "updates": lambda X, b: jnp.zeros(40).at[:20].set(X[:20] @ b).at[np.arange(20, 40)].add(X[20:] @ b),
}


@pytest.mark.parametrize("product", PRODUCTS)
def test_a_linear_predictor_gives_the_same_joint_draw(product):
    @bd.model
    def regression(X, y):
        b = bd.sample("b", dist.Normal(0, 2), shape=3)
        precision = bd.sample("precision", dist.Gamma(2, 1))
        bd.observe("y", dist.Normal(PRODUCTS[product](X, b), precision**-0.5), y)

    plan = bd.plan(regression(X, Y))
    assert step_for(plan, "b").kernel == "exact joint Gaussian draw of 3 (diagonal in a basis found once)"
    assert step_for(plan, "precision").exact
    block = step_for(plan, "b").transition.block
    with float64():
        (mean,) = evaluate_on_host([block.drawn["b"]], {"b": np.ones(3), "precision": 1.5, "\0noise": np.zeros(3)})
    assert mean == pytest.approx(np.linalg.solve(1.5 * X.T @ X + np.eye(3) / 4, 1.5 * X.T @ Y), rel=1e-9)


@pytest.mark.parametrize(
    ("prior", "sd"),
    [
        (dist.Gamma, lambda t: t**-0.5),
        (dist.Gamma, lambda t: 1 / jnp.sqrt(t)),
        (dist.Gamma, lambda t: jnp.sqrt(1 / t)),
        (dist.Gamma, jax.lax.rsqrt),
        (dist.Gamma, lambda t: jnp.power(4 * t, -1 / 2) * 2),
        (dist.Gamma, lambda t: jnp.exp(-0.5 * jnp.log(t))),
        (dist.InverseGamma, jnp.sqrt),
        (dist.InverseGamma, lambda t: t**0.5 * jnp.ones(40)),
    ],
)
def test_sd_variance_and_precision_give_the_same_conditional(prior, sd):
    @bd.model
    def spread(y):
        bd.observe("y", dist.Normal(1.0, sd(bd.sample("t", prior(2.0, 3.0)))), y)

    (step,) = bd.plan(spread(Y)).steps
    shape, rate = (node.value for node in step.transition.conditional.parameters)
    assert (shape, rate) == pytest.approx((22, 3 + ((Y - 1) ** 2).sum() / 2))


def by_scalar_sites(X, y):
    b = [bd.sample(f"b{k}", dist.Normal(0, 2)) for k in range(3)]
    bd.deterministic("b", jnp.stack(b))
    for row in range(len(y)):
        bd.observe(f"y{row}", dist.Normal(sum(x * each for x, each in zip(X[row], b, strict=True)), 1), y[row])


def by_plates(X, y):
    b = numpyro.sample("b", dist.Normal(0, 2).expand([3]).to_event(1))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(X @ b, 1), obs=y)


def by_multivariate_normals(X, y):
    b = bd.sample("b", dist.MultivariateNormal(jnp.zeros(3), 4 * jnp.eye(3)))
    bd.observe("y", dist.MultivariateNormal(X @ b, precision_matrix=jnp.eye(len(y))), y)


def by_residuals(X, y):
    b = bd.sample("b", dist.Normal(0, 2), shape=3)
    bd.observe("residual", dist.Normal(0, 1), y - X @ b)


@pytest.mark.slow
@pytest.mark.parametrize("function", [by_scalar_sites, by_plates, by_multivariate_normals, by_residuals])
def test_a_regression_in_any_style_is_one_exact_draw(function):
    fit = bd.fit(bd.model(function)(X, Y), seed=0)
    assert [step.exact for step in fit.steps] == [True]
    covariance = np.linalg.inv(X.T @ X + np.eye(3) / 4)
    assert_moments(fit["b"], covariance @ X.T @ Y, np.sqrt(np.diag(covariance)))


@pytest.mark.parametrize("spelling", ["precision", "inverse"])
def test_a_wishart_precision_may_be_inverted_to_a_covariance(spelling):
    @bd.model
    def scatter(y):
        precision = bd.sample("precision", dist.Wishart(5.0, scale_matrix=jnp.eye(3)))
        matrix = (
            {"precision_matrix": precision}
            if spelling == "precision"
            else {"covariance_matrix": jnp.linalg.inv(precision)}
        )
        bd.observe("y", dist.MultivariateNormal(jnp.zeros(3), **matrix), y)

    (step,) = bd.plan(scatter(X)).steps
    freedom, squares = (node.value for node in step.transition.conditional.parameters)
    assert freedom == 45
    assert squares == pytest.approx(np.eye(3) + X.T @ X)
