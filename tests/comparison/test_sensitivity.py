"""Power scaling against the exact posteriors of a conjugate model, and which priors of a hierarchy are scaled."""

import arviz_stats
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.numerics.arrays import float64
from bayesdsl.program.levels import top_level_priors

Y = np.random.default_rng(0).normal(3, 1, 12)


@bd.model
def mean_of(prior, y=Y):
    bd.observe("y", dist.Normal(bd.sample("mu", prior()), 1), y)


def exact(scale, which):
    """The cumulative Jensen-Shannon distance between posteriors, for each doubling of the power."""

    def posterior(of_prior=1.0, of_likelihood=1.0):
        precision = of_prior / scale**2 + of_likelihood * len(Y)
        return stats.norm(of_likelihood * Y.sum() / precision, precision**-0.5)

    grid = posterior().ppf(0.5) + posterior().std() * np.linspace(-4, 4, 2001)  # the range of some 20,000 draws

    def distance(p, q):
        return np.sqrt(
            (special.rel_entr(p, (p + q) / 2) + special.rel_entr(q, (p + q) / 2)).sum() / np.log(2) / (p + q).sum()
        )

    return np.mean(
        [
            max(
                distance(getattr(posterior(), side)(grid), getattr(posterior(**{which: power}), side)(grid))
                for side in ("cdf", "sf")
            )
            / abs(np.log2(power))
            for power in (0.99, 1.01)
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scale", "diagnosis"),
    [(10, "✓"), (0.5, "potential prior-data conflict"), (0.002, "potential strong prior / weak likelihood")],
)
def test_a_normal_mean(scale, diagnosis):
    m = mean_of(lambda: dist.Normal(0, scale))
    found = bd.sensitivity(m, bd.fit(m, seed=0, draws=5000, progress=False)).loc["mu"]
    # The distance goes as the root of the range of the draws, which varies by some 6%.
    assert [found["prior"], found["likelihood"]] == pytest.approx(
        [exact(scale, "of_prior"), exact(scale, "of_likelihood")], rel=0.12
    )
    assert found["diagnosis"] == diagnosis


@pytest.mark.slow
def test_a_flat_prior_has_no_influence_and_refusals():
    m = mean_of(dist.Flat)
    fit = bd.fit(m, seed=0, progress=False)
    assert bd.sensitivity(m, fit).loc["mu", "prior"] == 0
    with pytest.raises(bd.ModelError, match="priors= names 'nu'"):
        bd.sensitivity(m, fit, priors="nu")
    with pytest.raises(bd.ModelError, match="this very model"):
        bd.sensitivity(mean_of(dist.Flat, Y + 1), fit)


@pytest.mark.slow
def test_arviz_gets_the_same_priors(tmp_path):
    m = hierarchy(lambda mu, tau: bd.sample("u", dist.Normal(mu, tau), shape=12))
    fit = bd.fit(m, seed=0, progress=False)
    bd.log_likelihood(m, fit).save(tmp_path / "fit.nc")
    tree = bd.load(tmp_path / "fit.nc").thinned(1).to_arviz()
    assert list(tree["log_prior"]) == ["mu", "tau"]
    np.testing.assert_allclose(tree["log_prior"]["tau"], stats.halfnorm.logpdf(fit["tau"]))
    found, theirs = bd.sensitivity(m, fit), arviz_stats.psense_summary(tree, round_to=9)
    assert list(found.index) == list(fit.summary().index)
    np.testing.assert_allclose(found[["prior", "likelihood"]], theirs[["prior", "likelihood"]], rtol=1e-3)


@bd.model
def hierarchy(effects):
    mu, tau = bd.sample("mu", dist.Normal(0, 1)), bd.sample("tau", dist.HalfNormal(1))
    bd.observe("y", dist.Normal(effects(mu, tau), 1), Y)


def standard(*shape):
    return bd.sample("u", dist.Normal(0, 1), shape=shape)


@pytest.mark.parametrize(
    ("effects", "others"),
    [
        (lambda mu, tau: mu + tau * standard(4)[np.arange(12) % 4], []),
        (lambda mu, tau: mu + jnp.cumsum(standard(12)) / jnp.sqrt(tau), []),
        (lambda mu, tau: mu + jnp.linalg.cholesky(tau + np.eye(12)) @ standard(12), []),
        (lambda mu, tau: mu + tau * bd.sample("u", dist.Bernoulli(0.3), shape=12), []),
        (lambda mu, tau: mu + tau + np.ones((12, 2)) @ standard(2), ["u"]),
        (lambda mu, tau: mu + tau * jnp.exp(np.ones((12, 2)) @ standard(2)), ["u"]),
        (lambda mu, tau: mu + tau + bd.sample("u", dist.Normal(0, 10 * tau)), ["u"]),
    ],
    ids=["non-centred", "a walk", "a process", "labels", "coefficients", "a log link", "conjugate"],
)
def test_only_top_level_priors_are_scaled(effects, others):
    with float64():
        assert list(top_level_priors(hierarchy(effects).statements)) == ["mu", "tau", *others]
