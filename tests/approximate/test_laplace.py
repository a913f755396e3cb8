import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist


@bd.model
def alone(prior):
    bd.sample("x", prior)


def test_the_ellipse_of_two_counts():
    @bd.model
    def counts():
        b0, b1 = bd.sample("b0", dist.Flat()), bd.sample("b1", dist.Flat())
        bd.observe("y", dist.Poisson(np.array([4, 5]) * jnp.exp(b0 + b1 * np.arange(2))), [12, 20])

    found = bd.laplace(counts())
    mode, covariance = [1.098612289, 0.2876820725], np.array([[1, -1], [-1, 1.6]]) / 12
    assert_allclose([found.mode["b0"], found.mode["b1"]], mode)
    assert_allclose(found.covariance, covariance)
    region = found.region(0.95)
    assert_allclose([region.radius_squared, region.size], [5.991464547, 1.215002707])
    offsets = np.random.default_rng(0).normal(0, 0.5, (500, 2))
    inside = (offsets @ np.linalg.inv(covariance) * offsets).sum(1) < 5.991464547
    assert (region.contains(mode + offsets) == inside).all()
    assert found.log_evidence is None
    with pytest.raises(bd.ModelError, match="prob"):
        found.region(95)
    with pytest.raises(bd.ModelError, match=r"\(n, 2\)"):
        region.contains(np.zeros((4, 3)))


def test_a_positive_site_keeps_the_users_coordinates():
    found = bd.laplace(alone(dist.Gamma(5, 2e9)))
    assert_allclose(found.covariance, [[1e-18]])
    assert_allclose(found.log_evidence, stats.gamma.logpdf(4, 5) + np.log(2 * np.pi * 4) / 2)
    assert_allclose(found.region(0.9).size, 2e-9 * stats.norm.ppf(0.95))
    assert found.region(0.9).contains([3.6e-9, 3.7e-9]).tolist() == [True, False]


@pytest.mark.slow
def test_a_simplex_has_a_singular_covariance():
    p = np.array([0.2, 0.3, 0.5])
    found, covariance = bd.laplace(alone(dist.Dirichlet(100 * p + 1))), (np.diag(p) - np.outer(p, p)) / 100
    assert_allclose(found.covariance, covariance)
    volume = np.sqrt(np.linalg.det(covariance[:2, :2]))
    assert_allclose(found.log_evidence, stats.dirichlet.logpdf(p, 100 * p + 1) + np.log(2 * np.pi * volume))
    assert found.region().contains([[0.21, 0.3, 0.49], [0.21, 0.3, 0.5], [0.5, 0.3, 0.2]]).tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("prior", "cause"),
    [
        (dist.Beta(1, 5), "boundary"),
        (dist.Laplace(1, 1), "corner"),
        (dist.Flat(), "ridge"),
        (dist.Bernoulli(0.2), "discrete"),
    ],
)
def test_what_has_no_smooth_mode_is_refused(prior, cause):
    with pytest.raises(bd.ModelError, match=f"'x'.*{cause}"):
        bd.laplace(alone(prior))


def test_a_quartic_mode_is_refused():
    @bd.model
    def quartic():
        bd.factor("well", -((bd.sample("x", dist.Flat()) - 1) ** 4))

    with pytest.raises(bd.ModelError, match="no curvature"):
        bd.laplace(quartic())


def test_a_second_mode_is_said():
    two = dist.MixtureSameFamily(dist.Categorical(np.array([0.4, 0.6])), dist.Normal(np.array([-5.0, 5]), 1))
    with pytest.warns(bd.FitWarning):
        found = bd.laplace(alone(two))
    assert_allclose(found.mode["x"], 5)
    assert found.problems[0].kind == "other_mode"
