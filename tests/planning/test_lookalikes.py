"""Models that look conjugate, or independent by element, and are not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_covariance, assert_moments, step_for

import bayesdsl as bd
from bayesdsl import dist


def mean_in_the_scale():
    mu = bd.sample("mu", dist.Normal(1, 1))
    bd.observe("y", dist.Normal(mu, jnp.exp(mu / 2)), [-1.5, 4, 0.5, 3.5, -2])


def cycle_of_differences():
    x = bd.sample("x", dist.Normal(0, 1), shape=3)
    bd.observe("y", dist.Normal(x - jnp.roll(x, 1), 0.7), [1.5, -2, 1])


def softmax():
    x = bd.sample("x", dist.Normal(0, 1), shape=3)
    bd.observe("y", dist.Binomial(12, jax.nn.softmax(x)), [8, 3, 1])


def truncated():
    bd.observe("y", dist.TruncatedNormal(bd.sample("mu", dist.Normal(0, 2)), 1, low=0), [0.2, 0.5, 0.1, 0.9, 0.3])


def background(counts=(0, 3, 4)):
    rate = bd.sample("rate", dist.Gamma(2, 1))
    bd.observe("y", dist.Poisson(rate * np.array([1, 2, 1.5]) + np.array(counts)), [1, 6, 5])


def masked():
    mu, tau = bd.sample("mu", dist.Normal(0, 2)), bd.sample("tau", dist.Gamma(3, 2))
    kept = np.array([1, 0, 1, 1, 0, 1], bool)
    bd.observe("y", dist.Normal(mu, tau**-0.5).mask(kept), [1.2, -99, 0.4, 2.1, 0, 1.5])


def moving_support():
    u = bd.sample("u", dist.Uniform(0, bd.sample("theta", dist.Gamma(2, 1))))
    bd.observe("y", dist.Poisson(u), [4, 6, 3])


# The mean, the sd, and for a vector the correlations of (0, 1), (0, 2) and (1, 2).
EXACT = {
    mean_in_the_scale: {"mu": (1.613062, 0.49169)},
    cycle_of_differences: {"x": ([1.002865, -0.859599, -0.143266], [0.653402] * 3, [0.671141] * 3)},
    softmax: {"x": ([0.89207, -0.10367, -0.788401], [0.65195, 0.689345, 0.729913], [0.703727, 0.543624, 0.414449])},
    truncated: {"mu": (-1.52006, 0.981124)},
    background: {"rate": (1.316105, 0.605384)},
    masked: {"mu": (1.240421, 0.42944), "tau": (1.641387, 0.771422)},
    moving_support: {"theta": (4.5, 1.369306), "u": (3.5, 0.935414)},
}


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [None, bd.kernels.Slice(), bd.kernels.RandomWalk()], ids=repr)
@pytest.mark.parametrize("function", EXACT)
def test_exact_moments_and_correlations(function, kernel):
    kernels = dict.fromkeys(EXACT[function], kernel) if kernel else None
    fit = bd.fit(bd.model(function)(), seed=0, ess=8000, kernels=kernels)
    for name, (mean, sd, *correlations) in EXACT[function].items():
        assert_moments(fit[name], mean, sd)
        for (i, j), correlation in zip([(0, 1), (0, 2), (1, 2)], *correlations, strict=True) if correlations else ():
            assert_covariance(fit[name][..., i], fit[name][..., j], (mean[i], mean[j]), correlation * sd[i] * sd[j])


@pytest.mark.parametrize(
    ("function", "site", "words"),
    [
        (mean_in_the_scale, "mu", "the scale of 'y' reads it"),
        (softmax, "x", "'y', a Binomial"),
        (truncated, "mu", "'y', a truncated"),
        (background, "rate", "the rate of 'y' is not a multiple"),
        (moving_support, "theta", "the high of 'u'"),
    ],
)
def test_the_plan_says_why_a_step_is_not_exact(function, site, words):
    step = step_for(bd.plan(bd.model(function)()), site)
    assert not step.exact
    assert words in step.reason


def test_a_proof_that_rests_on_the_data_is_not_reused():
    model = bd.model(background)
    without = bd.fit(model((0, 0, 0)), seed=0)
    assert without.steps[0].exact
    assert_moments(without["rate"], 14 / 5.5, 14**0.5 / 5.5)
    assert_moments(bd.fit(model(), seed=0)["rate"], *EXACT[background]["rate"])
