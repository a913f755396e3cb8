"""Random effects and fields on graphs, against the Gaussian algebra that they reduce to."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_covariance, assert_mean, assert_moments, grid_moments, step_for
from scipy import linalg, special, stats

import bayesdsl as bd
from bayesdsl import dist

RNG = np.random.default_rng(0)
ROWS, LEVELS = 900, 70
FIRST, SECOND, X = RNG.integers(0, LEVELS, ROWS), RNG.integers(0, LEVELS, ROWS), RNG.normal(1, 1, ROWS)
Y = RNG.normal(2 + RNG.normal(0, 0.5, LEVELS)[FIRST] + RNG.normal(0, 0.5, LEVELS)[SECOND])
BY_FIRST, BY_SECOND = np.eye(LEVELS)[FIRST], np.eye(LEVELS)[SECOND]


def gaussian_posterior(design, prior_covariance):
    covariance = np.linalg.inv(design.T @ design + np.linalg.inv(prior_covariance))
    return covariance @ design.T @ Y, covariance


def assert_gaussian(draws, mean, covariance):
    assert_moments(draws, mean, np.sqrt(np.diag(covariance)))
    assert_covariance(draws[..., 0], draws[..., 1], mean, covariance[0, 1])


def end_to_end(fit):
    return np.concatenate([fit[name].values.reshape(*fit[name].shape[:2], -1) for name in fit], axis=-1)


@pytest.mark.slow
def test_correlated_intercepts_and_slopes_go_in_small_blocks():
    spread = np.array([[0.5, 0.2], [0.2, 0.3]])

    @bd.model
    def varying(group, x, y):
        u = bd.sample("u", dist.MultivariateNormal(bd.sample("mean", dist.Normal(0, 3), shape=2), spread), shape=LEVELS)
        bd.observe("y", dist.Normal(u[group, 0] + u[group, 1] * x, 1), y)

    fit = bd.fit(varying(FIRST, X, Y), seed=0)
    design = np.c_[np.zeros((ROWS, 2)), np.stack([BY_FIRST, BY_FIRST * X[:, None]], axis=-1).reshape(ROWS, -1)]
    prior = np.kron(np.ones((LEVELS + 1, LEVELS + 1)), 9 * np.eye(2)) + linalg.block_diag(
        np.zeros((2, 2)), *[spread] * LEVELS
    )
    assert [step.kind for step in fit.steps] == ["gaussian"]
    assert_gaussian(end_to_end(fit), *gaussian_posterior(design, prior))


@pytest.mark.slow
def test_crossed_factors_need_no_dense_matrix_and_the_intercept_does_not_drift():
    @bd.model
    def crossed(first, second, y):
        intercept = bd.sample("intercept", dist.Normal(0, 10))
        u, v = (bd.sample(name, dist.Normal(0, 2), shape=LEVELS) for name in "uv")
        bd.observe("y", dist.Normal(intercept + u[first] + v[second], 1), y)

    fit = bd.fit(crossed(FIRST, SECOND, Y), seed=0, draws=1000)
    assert fit.steps[0].kernel == "exact joint Gaussian draws of 'u', then 'v', each with 'intercept'"
    assert fit.summary().loc["intercept", "ess_bulk"] > 2000
    design = np.c_[np.ones(ROWS), BY_FIRST, BY_SECOND]
    assert_gaussian(end_to_end(fit), *gaussian_posterior(design, np.diag([100] + [4] * 2 * LEVELS)))


@pytest.mark.slow
def test_centred_crossed_factors_do_not_drift_against_each_other():
    @bd.model
    def crossed(first, second, y):
        u = bd.sample("u", dist.Normal(bd.sample("mean", dist.Flat()), 2), shape=LEVELS)
        bd.observe("y", dist.Normal(u[first] + bd.sample("v", dist.Normal(0, 2), shape=LEVELS)[second], 1), y)

    fit = bd.fit(crossed(FIRST, SECOND, Y), seed=0, draws=1000)
    mean, covariance = gaussian_posterior(np.c_[np.ones(ROWS), BY_FIRST, BY_SECOND], np.diag([1e8] + [4] * 2 * LEVELS))
    assert fit.summary()["ess_bulk"].min() > 1500
    assert_moments(fit["mean"], mean[0], np.sqrt(covariance[0, 0]))


@pytest.mark.slow
@pytest.mark.parametrize("is_centred", [True, False])
@pytest.mark.parametrize("error", [0.1, 6.0], ids=["much data", "little data"])
def test_a_scale_mixes_in_either_form(is_centred, error):
    y = np.random.default_rng(0).normal(0, np.hypot(1, error), 60)

    @bd.model
    def effects(y):
        mean, scale = bd.sample("mean", dist.Normal(0, 2)), bd.sample("scale", dist.HalfNormal(2))
        u = bd.sample("u", dist.Normal(mean, scale) if is_centred else dist.Normal(0, 1), shape=len(y))
        bd.observe("y", dist.Normal(u if is_centred else mean + scale * u, error), y)

    def log_density(scales):
        return np.array(
            [stats.multivariate_normal.logpdf(y, cov=4 + (s**2 + error**2) * np.eye(60)) - s**2 / 8 for s in scales]
        )

    fit = bd.fit(effects(y), seed=0, draws=3000)
    assert fit.summary().loc["scale", "ess_bulk"] > 1200
    assert_moments(fit["scale"], *grid_moments(log_density, np.arange(0.01, 9, 0.02)))


@pytest.mark.slow
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.usefixtures("by_site")
def test_an_intercept_beside_group_effects_in_a_poisson_model(scaled):
    counts = np.random.default_rng(0).poisson(200 * np.exp(np.random.default_rng(1).normal(0, 0.5, 120)))

    @bd.model
    def groups(y):
        intercept, scale = bd.sample("intercept", dist.Normal(0, 10)), bd.sample("scale", dist.LogNormal(-0.7, 1e-6))
        u = (
            scale * bd.sample("u", dist.Normal(0, 1), shape=120)
            if scaled
            else bd.sample("u", dist.Normal(0, scale), shape=120)
        )
        bd.observe("y", dist.Poisson(jnp.exp(intercept + u)), y)

    def log_density(intercepts):
        levels = np.linspace(2, 8, 1500)
        return (
            np.log(
                stats.norm.pdf(intercepts[:, None], levels, np.exp(-0.7))
                @ stats.poisson.pmf(counts, np.exp(levels)[:, None])
            ).sum(1)
            - intercepts**2 / 200
        )

    model = groups(counts)
    assert "moves against 'intercept'" in step_for(bd.plan(model), "u").kernel
    assert_moments(bd.fit(model, seed=0)["intercept"], *grid_moments(log_density, np.linspace(4.8, 5.8, 200)))


@pytest.mark.slow
def test_a_logistic_regression_against_quadrature():
    x, y = X[:30], Y[:30] > 2.5

    @bd.model
    def logistic(x, y):
        b = bd.sample("b", dist.Cauchy(0, 2.5), shape=2)
        bd.observe("y", dist.Bernoulli(1 / (1 + jnp.exp(-b[0] - b[1] * x))), y)

    fit = bd.fit(logistic(x, y), seed=0, ess=10_000)
    b = np.mgrid[-6:6:400j, -6:6:400j].reshape(2, -1).T
    chance = special.softmax(
        special.log_expit((2 * y - 1) * (b[:, :1] + b[:, 1:] * x)).sum(1) + stats.cauchy.logpdf(b, 0, 2.5).sum(1)
    )
    assert_moments(fit["b"], chance @ b, np.sqrt(chance @ b**2 - (chance @ b) ** 2))


def test_a_probit_link_is_smooth_and_a_threshold_is_not():
    def plan(link):
        return bd.plan(
            bd.model(
                lambda: bd.observe(
                    "y", dist.Bernoulli(link(np.c_[X, X**2] @ bd.sample("b", dist.Normal(0, 1), shape=2))), Y > 2
                )
            )()
        )

    assert plan(jax.scipy.special.ndtr).steps[0].kind == "metropolis"
    assert "'y' may jump" in plan(lambda x: jnp.where(x > 0, 0.8, 0.3)).steps[0].reason


# A square with a tail, a pair, and an island.
EDGES = np.array([[0, 1], [1, 2], [2, 3], [3, 0], [3, 4], [5, 7]])
INCIDENCE = np.eye(8)[EDGES[:, 0]] - np.eye(8)[EDGES[:, 1]]
FIELD_COVARIANCE = np.linalg.pinv(INCIDENCE.T @ INCIDENCE + np.diag(np.arange(8) == 6))


@pytest.mark.slow
def test_icar_density_and_draws():
    model = bd.model(lambda edges: bd.sample("u", dist.ICAR(edges, 1.5, size=8)))(EDGES)
    draws = bd.simulate(model, draws=8000, seed=0)["u"].values
    law = stats.multivariate_normal(cov=2.25 * FIELD_COVARIANCE, allow_singular=True)
    assert bd.log_density(model)({"u": draws[0, 0]}) == pytest.approx(law.logpdf(draws[0, 0]), rel=1e-5)
    assert bd.log_density(model)({"u": draws[0, 0] + 1}) == -np.inf
    assert_gaussian(draws, np.zeros(8), law.cov)


@pytest.mark.slow
@pytest.mark.parametrize("by_precision", [False, True])
def test_icar_posterior(by_precision):
    y = np.array([1.5, 0.8, -0.3, 0.2, -2.0, 1.1, 2.2, -0.7])

    @bd.model
    def smoothing(edges, y):
        scale = bd.sample("t", dist.Gamma(3, 2)) ** -0.5 if by_precision else bd.sample("t", dist.Gamma(3, 2))
        bd.observe("y", dist.Normal(bd.sample("u", dist.ICAR(edges, scale, size=8)), 0.7), y)

    fit, grid = bd.fit(smoothing(EDGES, y), seed=0, ess=3000), np.linspace(0.01, 12, 600)
    priors = [FIELD_COVARIANCE * (1 / t if by_precision else t**2) for t in grid]
    evidence = [stats.multivariate_normal.logpdf(y, cov=prior + 0.49 * np.eye(8)) for prior in priors]
    chance = special.softmax(evidence + stats.gamma.logpdf(grid, 3, scale=0.5))
    assert step_for(bd.plan(smoothing(EDGES, y)), "t").exact == by_precision
    assert np.abs(fit["u"][..., :5].sum("u_dim_0")).max() < 1e-9
    assert_mean(fit["t"], chance @ grid)
    assert_mean(fit["u"], chance @ [prior @ np.linalg.solve(prior + 0.49 * np.eye(8), y) for prior in priors])


@pytest.mark.parametrize(("edge", "words"), [([1, 0], "repeats"), ([2, 2], "itself"), ([7, 8], "outside the nodes")])
def test_a_bad_edge_is_refused(edge, words):
    with pytest.raises(bd.ModelError, match=f"row 6, .*{words}"):
        bd.model(lambda edges: bd.sample("u", dist.ICAR(edges, size=8)))(np.vstack([EDGES, edge]))


@pytest.mark.slow
@pytest.mark.usefixtures("by_site")
def test_group_effects_follow_slopes_whose_predictors_differ_between_groups():
    rng = np.random.default_rng(0)
    group = np.arange(400) % 40
    X = rng.normal(1, 0.5, (40, 2))[group] + rng.normal(0, 0.15, (400, 2))
    y = rng.poisson(np.exp(rng.normal(0, 1, 40)[group] + X @ [1.0, 0.5]))

    @bd.model
    def counts(X, group, y):
        effect, slope = bd.sample("effect", dist.Normal(0, 1), shape=40), bd.sample("slope", dist.Normal(0, 1), shape=2)
        bd.observe("y", dist.Poisson(jnp.exp(effect[group] + X @ slope)), y)

    slopes = np.stack(np.meshgrid(np.arange(0.3, 1.7, 0.03), np.arange(-0.2, 1.2, 0.03)), -1).reshape(-1, 2)
    effects, members = np.arange(-5, 5, 0.02), np.eye(40)[group]
    exposure = np.exp(slopes @ X.T) @ members
    terms = (y @ members)[:, None] * effects - exposure[..., None] * np.exp(effects) - effects**2 / 2
    chance = special.softmax(special.logsumexp(terms, -1).sum(-1) + slopes @ (X.T @ y) - (slopes**2).sum(-1) / 2)
    fit = bd.fit(counts(X, group, y), seed=0, draws=1000)
    assert any("'effect' follows" in step.kernel for step in fit.steps)
    assert fit.summary().loc[["slope[0]", "slope[1]"], "ess_bulk"].min() > 1500
    assert_moments(fit["slope"], chance @ slopes, np.sqrt(chance @ (slopes - chance @ slopes) ** 2))
