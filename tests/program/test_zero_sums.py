"""Effects that sum to zero, against the marginal Normal law of the data."""

import numpy as np
import pytest
from checks import assert_mean
from scipy import special, stats

import bayesdsl as bd
from bayesdsl import dist

ROW, COLUMN = np.divmod(np.arange(24) % 12, 3)
Y = np.random.default_rng(0).normal(0.4 * (ROW - COLUMN) ** 2, 1)


@bd.model
def interaction():
    effect = bd.sample("effect", dist.ZeroSumNormal(bd.sample("sd", dist.HalfNormal(1)), (4, 3)))
    bd.deterministic("first", 2 * effect[0, 0])
    bd.sample("unread", dist.ZeroSumNormal(3.0, (2,)))
    bd.observe("y", dist.Normal(effect[ROW, COLUMN], 1), Y)


def exact():
    """The posterior means of the sd and of the effects."""
    centring, design = np.kron(np.eye(4) - 1 / 4, np.eye(3) - 1 / 3), np.eye(12)[3 * ROW + COLUMN]
    sds = np.linspace(0.005, 4, 400)
    covariances = sds[:, None, None] ** 2 * (design @ centring @ design.T) + np.eye(24)
    logs = [stats.multivariate_normal.logpdf(Y, cov=each) for each in covariances] + stats.halfnorm.logpdf(sds)
    effects = sds[:, None] ** 2 * (np.linalg.solve(covariances, Y) @ design @ centring)
    return special.softmax(logs) @ sds, (special.softmax(logs) @ effects).reshape(4, 3)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", [None, {"effect": bd.kernels.NUTS()}])
def test_the_posterior_is_exact_and_every_draw_sums_to_zero(kernels):
    fit = bd.fit(interaction(), seed=0, kernels=kernels)
    fit = bd.fit(interaction(), resume=fit, kernels=kernels, ess=1500)
    sd, effects = exact()
    assert_mean(fit["sd"], sd)
    assert_mean(fit["effect"], effects)
    assert_mean(fit["unread"] ** 2, np.full(2, 4.5))
    np.testing.assert_allclose(fit["first"], 2 * fit["effect"][..., 0, 0])
    for name, axis in (("effect", -1), ("effect", -2), ("unread", -1)):
        np.testing.assert_allclose(fit[name].to_numpy().sum(axis), 0, atol=1e-12)


def test_the_effects_are_drawn_exactly():
    assert next(step for step in bd.plan(interaction()).steps if "effect" in step.sites).exact
