"""A smoothing prior that is written as a penalty is whitened like any other effect, and keeps its posterior."""

import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_mean
from scipy import special

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.numerics.arrays import float64
from bayesdsl.program.penalties import penalty_on
from bayesdsl.program.program import Program

SIZE = 14
Y = 50 + 0.3 * np.arange(SIZE) + np.random.default_rng(0).normal(size=SIZE)
DIFFERENCES = np.diff(np.eye(SIZE), 2, axis=0)


@bd.model
def smooth(penalty):
    level = bd.sample("level", dist.Flat(), shape=SIZE)
    penalty(jnp.diff(level, 2), bd.sample("log_sd", dist.Normal(-2, 2)))
    bd.observe("y", dist.Normal(level, 1), Y)


def by_hand(steps, log_sd):
    bd.factor("penalty", -0.5 * jnp.exp(-2 * log_sd) * steps @ steps - len(steps) * log_sd)


def by_log_prob(steps, log_sd):
    bd.factor("penalty", dist.Normal(0, jnp.exp(log_sd)).log_prob(steps).sum())


def by_observed_zeros(steps, log_sd):
    bd.observe("penalty", dist.Normal(steps, jnp.exp(log_sd)), np.zeros(len(steps)))


def found(penalty):
    with float64():
        program = Program.of(smooth(penalty).statements)
        return penalty_on(program, program.sites["level"])


@pytest.mark.parametrize("penalty", [by_hand, by_log_prob, by_observed_zeros])
def test_the_basis_is_that_of_the_penalty(penalty):
    basis = found(penalty).basis
    expected = np.diag(np.linalg.eigvalsh(DIFFERENCES.T @ DIFFERENCES))
    np.testing.assert_allclose(basis.T @ DIFFERENCES.T @ DIFFERENCES @ basis, expected, atol=1e-10)


@pytest.mark.parametrize(
    "terms",
    [
        lambda steps, log_sd: -jnp.exp(-log_sd) * jnp.abs(steps).sum(),
        lambda steps, log_sd: -jnp.exp(-log_sd) * jnp.square(steps - 1).sum(),
        lambda steps, log_sd: -jnp.square(steps).sum() - log_sd,
    ],
    ids=["not quadratic", "not about zero", "of a fixed weight"],
)
def test_other_factors_are_left_alone(terms):
    assert found(lambda *given: bd.factor("penalty", terms(*given))) is None


@pytest.mark.slow
def test_the_posterior_is_exact_into_the_neck_of_the_funnel():
    grid = np.linspace(-12, 4, 801)
    sizes, axes = np.linalg.eigh(DIFFERENCES.T @ DIFFERENCES)
    firmness, seen = np.where(sizes > 1e-9, sizes, 0) * np.exp(-2 * grid[:, None]), Y @ axes
    evidence = -0.5 * (np.log1p(firmness) + seen**2 * firmness / (1 + firmness)).sum(axis=1) - (SIZE - 2) * grid
    weights = special.softmax(evidence - (grid + 2) ** 2 / 8)

    fit = bd.fit(smooth(by_hand), seed=0)
    assert "'level' whitened" in fit.steps[0].kernel and fit.dataset.sizes["draw"] < 3000
    assert_mean(fit["log_sd"], weights @ grid)
    assert_mean(fit["log_sd"] < -6.01, weights @ (grid < -6.01))
    assert_mean(fit["level"], weights @ (seen / (1 + firmness)) @ axes.T)
