"""Refits over simulated data, against exact posteriors and exact coverage."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import LARGEST_Z, assert_moments, grid_moments
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.studies import refits
from bayesdsl.studies.design import Design

pytestmark = pytest.mark.slow


@bd.model
def schools(spread=5.0):
    mu, tau = bd.sample("mu", dist.Normal(0, 5)), bd.sample("tau", dist.HalfNormal(spread))
    bd.observe("y", dist.Normal(bd.sample("theta", dist.Normal(mu, tau), shape=4), 4.0), np.zeros(4))


@bd.model
def assorted():
    k, rate = bd.sample("k", dist.DiscreteUniform(0, 5)), bd.sample("rate", dist.Gamma(3, 1), shape=2)
    bd.observe("counts", dist.Poisson(jnp.where(np.arange(6) < k, rate[0], rate[1])))
    bd.observe("below", dist.Uniform(0, bd.sample("top", dist.LogNormal(0, 2))), shape=3)
    bd.observe(
        "hits", dist.Binomial(9, logits=np.c_[np.ones(5), np.arange(5) - 2] @ bd.sample("b", dist.Normal(), shape=2))
    )


@pytest.mark.parametrize("model", [schools, assorted])
def test_a_sound_sampler_is_calibrated(model):
    found = bd.calibrate(model(), replicates=300, seed=0)
    assert found.passed
    assert found.plans["first"] > 290
    for ranks in found.ranks.values():
        assert ranks.sizes["replicate"] == 300
        assert stats.chisquare(np.bincount(ranks.values.reshape(300, -1)[:, 0] // 10)).pvalue > 1e-5


def test_a_wrong_prior_fails_and_its_picture_shows_where():
    found = bd.calibrate(schools(), truth=schools(2.0), replicates=300, seed=0)
    assert not found.passed
    assert "failed" in repr(found)
    first = bd.plot.calibration(found).axes[0]
    assert first.get_title(loc="left") == "tau"
    assert first.lines[0].get_ydata().max() > 0.2


def test_each_replicate_gets_its_own_posterior_on_devices_and_in_batches(monkeypatch):
    monkeypatch.setattr(refits, "_MOST_AT_ONCE", 3)
    m = bd.model(lambda: bd.observe("y", dist.Poisson(bd.sample("rate", dist.Gamma(2, 1))), shape=2))()
    data = np.array([[0, 0], [5, 7], [100, 90], [1, 0], [3, 3]])
    batches = list(refits.Refitter(Design(m), ["rate"], seed=0, device=jax.devices("cpu")).each({"y": data}))
    assert [rows.tolist() for rows, _ in batches] == [[0, 1, 2], [3, 4]]
    for rows, draws in batches:
        assert_moments(draws["rate"], (2 + data[rows].sum(1)) / 3, np.sqrt(2 + data[rows].sum(1)) / 3)


def ridge():
    """Gibbs steps along it need about 2,000 sweeps for an effective draw."""
    a, b = bd.sample("a", dist.Gamma(50.0, 50.0)), bd.sample("b", dist.Gamma(50.0, 50.0))
    bd.observe("y", dist.Poisson(a * b * 1e5))


def small_concentration():
    k = bd.sample("k", dist.LogNormal(-7, 0.5))
    bd.observe("y", dist.Poisson(0.5 + bd.sample("rate", dist.Gamma(k, 0.2), shape=3)))


def test_a_model_that_needs_hmc_in_a_fit_gets_it_in_its_refits():
    found = bd.calibrate(bd.model(ridge)(), replicates=50, seed=0)
    assert found.plans == {"hmc": 50}
    assert found.passed


def test_refits_whose_draws_underflow_get_lumped_tails():
    found = bd.calibrate(bd.model(small_concentration)(), replicates=30, seed=0)
    assert found.plans == {"lumped_tails": 30}
    assert found.p_values["k"] > 1e-4


@pytest.mark.parametrize("device", ["cpu", jax.devices("cpu")], ids=["threads", "devices"])
def test_only_the_replicates_that_need_another_plan_get_it(device):
    @bd.model
    def sometimes_a_ridge():
        a, b = bd.sample("a", dist.Gamma(50.0, 50.0)), bd.sample("b", dist.Gamma(50.0, 50.0))
        bd.observe("y", dist.Poisson(a * b * bd.observe("exposure", dist.LogNormal(0, 1))))

    exposure = np.array([1e5, 1, 2, 2e5, 3])
    y = np.array([120_000, 0, 5, 160_000, 1])
    refitter = refits.Refitter(Design(sometimes_a_ridge()), ["a"], seed=0, device=device)
    ((_, draws),) = refitter.each({"exposure": exposure, "y": y})
    assert (refitter.plans, refitter.problems) == ({"hmc": 2, "first": 3}, [])
    for k in range(5):
        exact = grid_moments(
            lambda a, k=k: stats.gamma.logpdf(50 * a, 50) + stats.nbinom.logpmf(y[k], 50, 50 / (50 + a * exposure[k])),
            np.linspace(0.3, 2.5, 500),
        )
        assert_moments(draws["a"][:, :, k], *exact)


def test_refits_with_a_frozen_site_are_counted():
    @bd.model
    def chosen_range():
        t = bd.sample("t", dist.Bernoulli(0.5))
        bd.observe("y", dist.Normal(bd.sample("x", dist.Uniform(t, t + 1)), 1))

    with pytest.warns(bd.FitWarning):
        found = bd.calibrate(chosen_range(), replicates=20, seed=0)
    assert "frozen" in [problem.kind for problem in found.problems]


def test_refits_that_do_not_converge_are_counted():
    m = bd.model(
        lambda: bd.observe(
            "y", dist.Normal(bd.sample("a", dist.Normal(0, 9)) * bd.sample("b", dist.Normal(0, 9)), 0.01)
        )
    )()
    with pytest.warns(bd.FitWarning, match="of 20 refits"):
        found = bd.calibrate(m, replicates=20, seed=0)
    assert "r_hat" in [problem.kind for problem in found.problems]
    assert found.unconverged > 10
    assert not found.passed
    assert len(found.ranks["a"]) == 20


@pytest.mark.parametrize(
    ("prior", "kind", "expected"),
    [
        (dist.LogFlat, "upper", 0.95),
        (dist.LogFlat, "equal-tailed", 0.95),
        (lambda: dist.Flat(dist.constraints.positive), "upper", 0.9790874894),
    ],
)
def test_a_matching_prior(prior, kind, expected):
    m = bd.model(lambda: bd.observe("x", dist.Exponential(bd.sample("rate", prior())), shape=5))()
    found = bd.coverage(m, target="rate", at={"rate": [0.5, 40]}, kind=kind, replicates=2000, seed=0)
    assert found.coverage["rate"].values.tolist() == [0.5, 40]
    assert (abs(found.coverage - expected) < LARGEST_Z * found.mcse).all()


def test_the_coverage_of_a_shrunk_hpd_region_by_element():
    m = bd.model(lambda: bd.observe("x", dist.Normal(bd.sample("mu", dist.Normal(), shape=2), 1)))()
    found = bd.coverage(m, target="mu", at={"mu": [[0, 3]]}, replicates=200, seed=0)
    expected = np.diff(stats.norm.cdf(np.array([[0], [3]]) + np.array([-1, 1]) * 1.96 * 2**0.5)).T
    assert (abs(found.coverage - expected) < LARGEST_Z * found.mcse).all()


def test_refusals():
    with pytest.raises(bd.ModelError, match="'f' is a factor"):
        bd.calibrate(bd.model(lambda: bd.factor("f", -(bd.sample("x", dist.Normal()) ** 2)))())
    with pytest.raises(bd.ModelError, match="target= must name"):
        bd.coverage(schools(), target="y", at=None)
    with pytest.raises(bd.ModelError, match="at= must map some of"):
        bd.coverage(schools(), target="mu", at={"nu": [1]})
