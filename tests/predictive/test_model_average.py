"""Predictions from a model average, against the mixture of conjugate posteriors."""

import numpy as np
import pytest
from checks import assert_mean, assert_moments
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist

X, Y, NEW = np.array([1.0, 2, 3]), np.array([0.9, 0.4, 1.9]), np.array([4.0, -1])


@bd.model
def line(x, y=None):
    bd.observe("y", dist.Normal(bd.sample("slope", dist.Normal()) * x, 1), y)


@bd.model
def level(n, y=None):
    bd.observe("y", dist.Normal(bd.sample("height", dist.Normal()), 1), y, shape=n)


def conjugate(x, new):
    """The evidence, and the mean and second moment of the regression function at the new rows."""
    variance = 1 / (1 + x @ x)
    mean = variance * (x @ Y)
    return stats.multivariate_normal.pdf(Y, cov=np.eye(3) + np.outer(x, x)), mean * new, (variance + mean**2) * new**2


def mixture(*parts):
    evidences, means, squares = zip(*parts, strict=True)
    weights = np.divide(evidences, sum(evidences))
    return weights @ means, weights @ squares - (weights @ means) ** 2


@pytest.mark.slow
def test_models_that_share_no_site_predict_together():
    average = bd.model_average({"line": line(X, Y), "level": level(3, Y)}, seed=0)
    mean, variance = mixture(conjugate(X, NEW), conjugate(np.ones(3), np.ones(2)))
    new = {"line": line(NEW), "level": level(2)}
    assert_moments(bd.expect(new, average)["y"], mean, np.sqrt(variance))
    assert_moments(bd.predict(new, average, seed=0)["y"], mean, np.sqrt(variance + 1))
    few = bd.expect(new, average, draws=100)["y"]
    np.testing.assert_array_equal(few[0, :, 0] == few[0, :, 1], few["model"] == "level")
    assert float((few["model"] == "line").mean()) == pytest.approx(average.probabilities["line"], abs=0.011)
    with pytest.raises(bd.ModelError, match="Pass a dictionary"):
        bd.predict(line(NEW), average)
    with pytest.raises(bd.ModelError, match="same rows"):
        bd.predict(new | {"level": level(3)}, average)


@pytest.mark.slow
def test_one_model_stands_for_all_that_were_fixed_from_it():
    average = bd.model_average({"null": bd.fix(line(X, Y), slope=0), "line": line(X, Y)}, seed=0)
    contrast = bd.expect(line(NEW + 1), average) - bd.expect(line(NEW), average)
    np.testing.assert_allclose(contrast["y"][..., 0], average["slope"], atol=1e-12)
    assert_mean(contrast["y"], mixture(conjugate(X, np.ones(2)), conjugate(0 * X, np.zeros(2)))[0])
