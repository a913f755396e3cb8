"""Held-out rows that are tied to the fitted ones or to each other, against Normal densities in each draw."""

import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_mean
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist

X, NEW = np.linspace(0, 5, 7), np.array([1.3, 6.0, 2.1, 0.4])
Y, HELD_OUT, NOISE = np.sin(X), np.array([1.2, 0.3, np.nan, 0.2]), 0.3
SEEN = [0, 1, 3]


def kernel(x, noise):
    return np.exp(-0.5 * (x[:, None] - x) ** 2) + noise**2 * np.eye(len(x))


def kriged(values, noise):
    covariance = kernel(np.r_[X, NEW[SEEN]], noise)
    weights = np.linalg.solve(covariance[:7, :7], covariance[:7, 7:])
    return values @ weights, np.diag(covariance[7:, 7:] - covariance[7:, :7] @ weights)


@pytest.mark.slow
def test_cells_of_a_multivariate_outcome_are_scored_given_the_fitted_cells():
    @bd.model
    def process(x, y):
        mean = bd.sample("mean", dist.Normal())
        bd.observe("y", dist.MultivariateNormal(mean, kernel(x, NOISE)), y, missing="impute")

    fit = bd.fit(process(X, Y), seed=0)
    mean = fit["mean"].values[..., None]
    centre, variance = kriged(Y - mean, NOISE)
    for before, m in ((0, process(NEW, HELD_OUT)), (7, process(np.r_[X, NEW], np.r_[Y, HELD_OUT]))):
        found = bd.log_likelihood(m, fit).log_likelihood["y"]
        np.testing.assert_allclose(found, stats.norm.logpdf(HELD_OUT[SEEN], mean + centre, variance**0.5))
        np.testing.assert_array_equal(found["y_cell"], np.add(SEEN, before))


@pytest.mark.slow
def test_a_latent_process_is_averaged_out_given_its_draws():
    @bd.model
    def process(x, y):
        z = bd.sample("z", dist.Normal(), shape=len(x))
        f = bd.deterministic("f", jnp.linalg.cholesky(kernel(x, 0.01)) @ z)
        bd.observe("y", dist.Normal(f, NOISE), y, missing="impute")

    fit = bd.fit(process(X, Y), seed=0)
    centre, variance = kriged(fit["f"].values, 0.01)
    found = bd.log_likelihood(process(NEW, HELD_OUT), fit).log_likelihood["y"]
    ratio = np.exp(found) / stats.norm.pdf(HELD_OUT[SEEN], centre, (variance + NOISE**2) ** 0.5)
    assert_mean(ratio, 1)
    assert ratio.std() < 0.2


@pytest.mark.slow
def test_the_effect_of_a_new_group_is_averaged_out_of_each_row():
    @bd.model
    def farms(names, y):
        farm = bd.index("farm", names)
        effect = bd.sample("effect", dist.Normal(bd.sample("mean", dist.Normal()), 1), dims="farm")
        bd.observe("y", dist.Normal(effect[farm], 1), y)

    fit = bd.fit(farms(list("aaabbbb"), Y), seed=0)
    found = bd.log_likelihood(farms(list("bcc"), [0.5, 1, 2]), fit, new_levels="sample").log_likelihood["y"]
    np.testing.assert_allclose(found[..., 0], stats.norm.logpdf(0.5, fit["effect"].sel(farm="b")))
    assert_mean(np.exp(found[..., 1:]) / stats.norm.pdf([1, 2], fit["mean"].values[..., None], 2**0.5), 1)
