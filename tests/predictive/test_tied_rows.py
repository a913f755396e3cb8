"""Gaussian processes and random walks at new rows, against the formulas of kriging."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
import pytest
from checks import assert_mean, assert_moments
from numpyro.contrib.control_flow import scan

import bayesdsl as bd
from bayesdsl import dist

X, NEW = np.linspace(0, 5, 7), np.array([1.3, 6.0, 2.1])
BOTH, Y, NOISE = np.r_[X, NEW], np.sin(X), 0.3


def kernel(x, noise=1e-3):
    return np.exp(-0.5 * (x[:, None] - x[None, :]) ** 2) + noise**2 * np.eye(len(x))


def kriged(values, covariance):
    """The mean and the sd of the last elements of a centred Normal vector, given the first."""
    n = values.shape[-1]
    weights = np.linalg.solve(covariance[:n, :n], covariance[:n, n:])
    return values @ weights, np.sqrt(np.diag(covariance[n:, n:] - covariance[n:, :n] @ weights))


FORMS = {
    "covariance": lambda loc, matrix: dist.MultivariateNormal(loc, matrix),
    "precision": lambda loc, matrix: dist.MultivariateNormal(loc, precision_matrix=np.linalg.inv(matrix)),
    "Cholesky": lambda loc, matrix: dist.MultivariateNormal(loc, scale_tril=np.linalg.cholesky(matrix)),
    "Student": lambda loc, matrix: dist.MultivariateStudentT(4.0, loc, np.linalg.cholesky(matrix)),
}


@bd.model
def marginal(x, dose, y=None, form="covariance"):
    bd.observe("y", FORMS[form](bd.sample("b", dist.Normal()) * dose, kernel(x, NOISE)), y)


@pytest.fixture(scope="module")
def by_marginal():
    return bd.fit(marginal(X, X, Y), seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_an_outcome_is_drawn_given_its_data(by_marginal, form):
    b, covariance = by_marginal["b"].values[..., None], kernel(BOTH, NOISE)
    residuals = Y - b * X
    mean, sd = kriged(residuals, covariance)
    if form == "Student":
        squares = (residuals * (residuals @ np.linalg.inv(covariance[:7, :7]))).sum(-1, keepdims=True)
        sd = sd * np.sqrt((4 + squares) / (4 + 7 - 2))
    m = marginal(BOTH, BOTH, form=form)
    np.testing.assert_allclose(bd.expect(m, by_marginal)["y"][..., 7:], b * NEW + mean, atol=1e-9)
    drawn = bd.predict(m, by_marginal, seed=0)["y"]
    assert (drawn[..., :7] == Y).all()
    assert_moments((drawn[..., 7:] - b * NEW - mean) / sd, 0, 1)


@pytest.mark.slow
def test_new_rows_alone_are_joined_to_those_that_a_saved_fit_keeps(by_marginal, tmp_path):
    by_marginal.save(tmp_path / "fit.nc")
    b = by_marginal["b"].values[..., None]
    found = bd.expect(marginal(NEW, NEW), bd.load(tmp_path / "fit.nc"))["y"]
    np.testing.assert_allclose(found, b * NEW + kriged(Y - b * X, kernel(BOTH, NOISE))[0], atol=1e-9)
    older = replace(by_marginal, arguments=marginal(X, X, Y).body.arguments.digests)
    with pytest.raises(bd.ModelError, match=r"ties the rows together.*followed by the new rows"):
        bd.expect(marginal(NEW, NEW), older)


@pytest.mark.slow
def test_the_fitted_places_with_another_predictor_give_its_contrast(by_marginal):
    contrast = bd.expect(marginal(X, X + 1), by_marginal) - bd.expect(marginal(X, X), by_marginal)
    np.testing.assert_allclose(contrast["y"], by_marginal["b"].values[..., None] + 0 * X)


@bd.model
def latent(frame, is_centred, scaled=lambda x: x):
    x, size = scaled(frame["x"].to_numpy()), bd.sample("size", dist.LogNormal(0, 0.2))
    if is_centred:
        f = bd.sample("f", dist.MultivariateNormal(0, size**2 * kernel(x)))
    else:
        root = jnp.linalg.cholesky(size**2 * kernel(x))
        f = bd.deterministic("f", root @ bd.sample("z", dist.Normal(), shape=len(x)))
    bd.observe("y", dist.Normal(f, NOISE), frame.get("y"))


@pytest.mark.slow
@pytest.mark.parametrize("is_centred", [True, False])
def test_a_latent_process_is_drawn_given_its_draws(is_centred):
    fit = bd.fit(latent(pd.DataFrame({"x": X, "y": Y}), is_centred), seed=0)
    mean, sd = kriged(fit["f"].values, kernel(BOTH))
    for x in (BOTH, NEW):
        found = bd.expect(latent(pd.DataFrame({"x": x}), is_centred), fit)["y"]
        assert found.shape[-1] == len(x)
        assert_moments((found[..., -3:] - mean) / sd / fit["size"], 0, 1)
    with pytest.raises(bd.ModelError, match="depends on the other rows"):
        bd.predict(latent(pd.DataFrame({"x": BOTH}), is_centred, lambda x: x / x.std()), fit)


@pytest.mark.slow
def test_new_levels_are_drawn_given_the_fitted_ones():
    @bd.model
    def model(place, x, y=None):
        place = bd.index("place", place)
        f = bd.sample("f", dist.MultivariateNormal(0, kernel(x)), dims="place")
        bd.observe("y", dist.Normal(f[place], NOISE), y)

    fit = bd.fit(model([*"aacc"], np.array([0.0, 1]), [1, 1.2, 0, 0.2]), seed=0)
    drawn = bd.predict(model([*"abc"], np.array([0, 0.3, 1])), fit, new_levels="sample", seed=0)["f"]
    mean, sd = kriged(fit["f"].values, kernel(np.array([0, 1, 0.3])))
    assert_moments((drawn.sel(place=["b"]) - mean) / sd, 0, 1)
    with pytest.raises(bd.ModelError, match="all the fitted levels"):
        bd.predict(model([*"ab"], np.array([0, 0.3])), fit, new_levels="sample")


def scanned(name, n, data=None):
    def step(previous, seen):
        state = numpyro.sample(name, dist.Normal(previous, 1), obs=seen)
        return state, state

    return scan(step, 0.0, data, length=n)[1]


WALKS = {
    "scan": lambda n: scanned("level", n),
    "running sum": lambda n: bd.deterministic("level", jnp.cumsum(bd.sample("z", dist.Normal(), shape=n))),
    "GaussianRandomWalk": lambda n: bd.sample("level", dist.GaussianRandomWalk(1.0, n)),
    "covariance": lambda n: bd.sample("level", dist.MultivariateNormal(0, 1.0 + np.minimum(*np.indices((n, n))))),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", WALKS)
def test_a_walk_goes_on_from_its_last_step_and_never_starts_again(form):
    @bd.model
    def walk(push, y=None):
        bd.observe("y", dist.Normal(WALKS[form](len(push)) + push, 1), y)

    fit = bd.fit(walk(X, 3 * X), seed=0)
    level = bd.predict(walk(BOTH), fit, seed=0)["level"].values
    np.testing.assert_allclose(level[..., :7], fit["level"])
    assert_moments(level[..., 7:] - fit["level"].values[..., -1:], 0, np.sqrt([1, 2, 3]))
    with pytest.raises(bd.ModelError, match="followed by the new"):
        bd.predict(walk(NEW), fit)


@pytest.mark.slow
def test_an_observed_series_is_forecast_from_its_data():
    @bd.model
    def series(n, walk=None, returning=None):
        scale = bd.sample("scale", dist.LogNormal())
        bd.observe("walk", dist.GaussianRandomWalk(scale, n), walk)
        bd.observe("returning", dist.Markov(dist.Normal(), lambda x: dist.Normal(x / 2, scale), n), returning)

    fit = bd.fit(series(3, [1.0, 2, 4], [0.0, 1, 8]), seed=0)
    found = bd.expect(series(5), fit)
    assert (found["walk"] == [1, 2, 4, 4, 4]).all()
    np.testing.assert_array_equal(found["walk"].coords["walk (history)"], [1, 2, 4, np.nan, np.nan])
    assert (found["returning"] == [0, 1, 8, 4, 2]).all()
    assert_mean((bd.predict(series(5), fit, seed=0)["walk"][..., -1] - 4) ** 2 / fit["scale"] ** 2, 2)


@pytest.mark.slow
def test_an_outcome_with_new_labels_is_never_drawn_without_its_data():
    @bd.model
    def model(place, x, y=None):
        bd.index("place", place)
        bd.observe("y", dist.MultivariateNormal(bd.sample("b", dist.Normal()) * x, kernel(x, NOISE)), y, dims="place")

    fit = bd.fit(model([*"abcdefg"], X, Y), seed=0)
    b = fit["b"].values[..., None]
    found = bd.expect(model([*"abcdefghij"], BOTH), fit, new_levels="sample")["y"][..., 7:]
    np.testing.assert_allclose(found, b * NEW + kriged(Y - b * X, kernel(BOTH, NOISE))[0], atol=1e-9)
    with pytest.raises(bd.ModelError, match="all the fitted levels"):
        bd.expect(model([*"hij"], NEW), fit, new_levels="sample")


@pytest.mark.slow
def test_the_fitted_rows_never_stand_in_for_new_rows_alone():
    @bd.model
    def coded(x, codes=None, y=None):
        f = bd.sample("f", dist.MultivariateNormal(0, kernel(x)))
        bd.deterministic("total", f.sum())
        bd.observe("y", dist.Normal(f if codes is None else f[codes], NOISE), y)

    fit = bd.fit(coded(X, np.arange(7), Y), seed=0)
    with pytest.raises(bd.ModelError, match="followed by the new rows"):
        bd.expect(coded(NEW, np.arange(3)), fit)
    assert list(bd.expect(coded(NEW), fit)) == ["f", "y"]
