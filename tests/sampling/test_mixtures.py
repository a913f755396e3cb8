"""Mixtures: exact answers by enumeration, label switching, and Dirichlet processes."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_mean, assert_moments
from scipy import special, stats

import bayesdsl as bd
from bayesdsl import dist

pytestmark = pytest.mark.slow

FEW = np.array([-2.1, -1.4, -0.2, 0.3, 1.9, 2.6])
RNG = np.random.default_rng(0)
MANY = np.r_[RNG.normal(-5, 1, 150), RNG.normal(0, 0.5, 50), RNG.normal(6, 1, 100)]


def evidence(labels, centres, variance=4.0):
    return stats.multivariate_normal.logpdf(FEW, centres, 0.5 * np.eye(6) + variance * (labels[:, None] == labels))


def test_components_with_unequal_priors_get_every_labelling_right():
    @bd.model
    def mixture(y):
        weight, mean = (
            bd.sample("weight", dist.Dirichlet(jnp.array([1.0, 2.0]))),
            bd.sample("mean", dist.Normal(jnp.array([-0.5, 0.5]), 2)),
        )
        bd.observe("y", dist.Normal(mean[bd.sample("z", dist.Categorical(weight), shape=len(y))], 0.5**0.5), y)

    with pytest.warns(bd.FitWarning):
        fit = bd.fit(mixture(FEW), seed=0, draws=5000)
    assert "label_switching" in [problem.kind for problem in fit.problems]
    states = np.array(list(itertools.product(range(2), repeat=6)))
    chance = special.softmax([evidence(z, z - 0.5) + special.betaln(7 - z.sum(), 2 + z.sum()) for z in states])
    assert all(step.exact for step in fit.steps)
    assert_mean(fit["z"], chance @ states)
    assert_mean(fit["weight"][..., 1], chance @ (2 + states.sum(1)) / 9)


def test_priors_that_tell_components_apart_give_one_labelling():
    @bd.model
    def mixture(y):
        weight, mean = (
            bd.sample("weight", dist.Dirichlet(jnp.ones(3))),
            bd.sample("mean", dist.Normal(jnp.array([4.0, -4, 0]), 2)),
        )
        bd.observe("y", dist.Normal(mean[bd.sample("z", dist.Categorical(weight), shape=len(y))], 1), y)

    fit = bd.fit(mixture(MANY), seed=0, chains=8)
    assert (abs(fit["mean"].mean("draw") - [6, -5, 0]) < 0.5).all()
    assert fit.warmup <= 200, "labels that are all but certain must not hold warm-up back"


def with_labels(y):
    weight, mean = bd.sample("weight", dist.Dirichlet(jnp.ones(3))), bd.sample("mean", dist.Normal(0, 10), shape=3)
    precision = bd.sample("precision", dist.Gamma(1, 1), shape=3)
    bd.deterministic("overall", weight @ mean)
    sd = bd.deterministic("sd", precision**-0.5)
    z = bd.sample("z", dist.Categorical(weight), shape=len(y))
    bd.observe("y", dist.Normal(mean[z], sd[z]), y)


def test_label_switching_is_named_and_relabel_removes_it():
    model = bd.model(with_labels)(MANY)
    with pytest.warns(bd.FitWarning):
        fit = bd.fit(model, seed=0, chains=6)
    assert [(problem.kind, problem.sites) for problem in fit.problems] == [("label_switching", ("mean",))]
    ordered = bd.relabel(model, fit, by="mean")
    assert ordered.problems == []
    assert ordered["mean"].mean(("chain", "draw")).values == pytest.approx(
        [MANY[:150].mean(), MANY[150:200].mean(), MANY[200:].mean()], abs=0.05
    )
    assert ordered["weight"].mean(("chain", "draw")).values == pytest.approx(
        [151 / 303, 51 / 303, 101 / 303], abs=0.005
    )
    assert (ordered["z"].mean(("chain", "draw")).round() == np.repeat([0, 1, 2], [150, 50, 100])).all()
    np.testing.assert_allclose(ordered["sd"], ordered["precision"] ** -0.5)
    np.testing.assert_array_equal(ordered["overall"], fit["overall"])


@pytest.mark.filterwarnings("ignore:Label switching")
def test_multivariate_components_that_share_a_coordinate():
    centres = np.array([[0.0, 0], [0, 8], [8, 0]])
    y = np.repeat(centres, 50, axis=0) + np.random.default_rng(0).normal(size=(150, 2))

    @bd.model
    def clusters(y):
        weight, mean = (
            bd.sample("weight", dist.Dirichlet(jnp.ones(3))),
            bd.sample("mean", dist.Normal(0, 10), shape=(3, 2)),
        )
        precision = bd.sample("precision", dist.Wishart(4.0, scale_matrix=jnp.eye(2) / 4), shape=3)
        z = bd.sample("z", dist.Categorical(weight), shape=len(y))
        bd.observe("y", dist.MultivariateNormal(mean[z], precision_matrix=precision[z]), y)

    model = clusters(y)
    fit = bd.relabel(model, bd.fit(model, seed=0), by="mean")
    found = fit["mean"].mean(("chain", "draw")).values
    assert all(step.exact for step in fit.steps)
    assert "150 in parallel" in fit.steps[-1].kernel
    assert fit.problems == []
    assert (np.abs(found[:, None] - y.reshape(3, 50, 2).mean(1)).max(-1).min(0) < 0.05).all()


def test_what_does_not_depend_on_the_labels_is_no_problem():
    assert bd.fit(bd.model(with_labels)(MANY), seed=0, keep=["overall"]).problems == []


@pytest.mark.filterwarnings("ignore:Label switching")
@pytest.mark.parametrize("is_summed", [False, True])
def test_a_scalar_weight_follows_its_component(is_summed):
    @bd.model
    def two(y):
        share, mean = bd.sample("share", dist.Beta(1, 1)), bd.sample("mean", dist.Normal(0, 10), shape=2)
        if is_summed:
            bd.observe(
                "y", dist.MixtureSameFamily(dist.Categorical(jnp.array([1 - share, share])), dist.Normal(mean, 1)), y
            )
        else:
            bd.observe("y", dist.Normal(mean[bd.sample("z", dist.Bernoulli(share), shape=len(y))], 1), y)

    model = two(np.r_[MANY[:150], MANY[200:]])
    ordered = bd.relabel(model, bd.fit(model, seed=0, chains=6), by="mean")
    assert ordered.problems == []
    assert_moments(ordered["share"], stats.beta.mean(101, 151), stats.beta.std(101, 151))


@pytest.mark.filterwarnings("ignore:Label switching")
def test_relabel_refuses_what_it_cannot_do():
    model = bd.model(with_labels)(MANY)
    fit = bd.fit(model, seed=0, keep=["mean", "sd"])
    with pytest.raises(bd.ModelError, match=r"one of \['mean'\]"):
        bd.relabel(model, fit, by="weight")
    with pytest.raises(bd.ModelError, match=r"'sd' must be computed again from \['precision'\]"):
        bd.relabel(model, fit, by="mean")
    with pytest.raises(bd.ModelError, match="this very model"):
        bd.relabel(bd.model(with_labels)(MANY + 1), fit, by="mean")


@bd.model
def dirichlet_process(y, size):
    weight = bd.sample("weight", dist.StickBreaking(bd.sample("mass", dist.Gamma(2, 3)), size))
    mean, z = bd.sample("mean", dist.Normal(0, 2), shape=size), bd.sample("z", dist.Categorical(weight), shape=len(y))
    bd.deterministic("clusters", (z[:, None] == np.arange(size)).any(0).sum())
    bd.observe("y", dist.Normal(mean[z], 0.5**0.5), y)


def test_a_dirichlet_process_against_the_sum_over_partitions():
    fit = bd.fit(dirichlet_process(FEW, 30), seed=0, ess=4000, keep=["mass", "clusters"])
    partitions = [
        np.array(z)
        for z in itertools.product(range(6), repeat=6)
        if all(k <= max(z[:i], default=-1) + 1 for i, k in enumerate(z))
    ]
    mass, counts = np.linspace(0.005, 12, 1200)[:, None], np.array([z.max() + 1 for z in partitions])
    shapes = [evidence(z, np.zeros(6)) + special.gammaln(np.bincount(z)).sum() for z in partitions]
    chance = special.softmax(
        shapes + counts * np.log(mass) + special.gammaln(mass) - special.gammaln(mass + 6) + np.log(mass) - 3 * mass
    )
    assert_mean(fit["clusters"], (chance * counts).sum())
    assert_mean(fit["mass"], (chance * mass).sum())


def test_a_truncation_that_the_posterior_runs_into_is_a_problem():
    with pytest.warns(bd.FitWarning):
        fit = bd.fit(dirichlet_process(MANY, 3), seed=0, keep=["mass"])
    assert ("truncation", ("weight",)) in [(problem.kind, problem.sites) for problem in fit.problems]


def test_stick_breaking_density_and_draws():
    model = bd.model(lambda: bd.sample("w", dist.StickBreaking(2.0, 3)))()
    by_hand = stats.beta.logpdf([0.2, 0.5 / 0.8], 1, 2).sum() - np.log(0.8)
    assert bd.log_density(model)({"w": np.array([0.2, 0.5, 0.3])}) == pytest.approx(by_hand, rel=1e-5)
    assert_mean(bd.simulate(model, draws=4000, seed=0)["w"], [1 / 3, 2 / 9, 4 / 9])
