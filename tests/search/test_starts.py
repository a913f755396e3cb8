"""Which models are searched, and where the others start."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.numerics.arrays import float64
from bayesdsl.planning.planner import first_draft
from bayesdsl.program.program import Program
from bayesdsl.search.unimodality import suspect_sites

X = np.linspace(1, 2, 12)
COUNTS = np.arange(12) % 3

LIKELIHOODS = {
    "linear": (lambda a, b, s, z: dist.Normal(a + b * X, s**-0.5), []),
    "log link": (lambda a, b, s, z: dist.Poisson(s * X * jnp.exp(a + b * X)), []),
    "inverse logit": (lambda a, b, s, z: dist.Binomial(2, jax.nn.sigmoid(a + b * X)), []),
    "non-centred": (lambda a, b, s, z: dist.Binomial(2, logits=a + s * z), []),
    "product": (lambda a, b, s, z: dist.Normal(a * b * X, 1), ["a", "b"]),
    "decay": (lambda a, b, s, z: dist.Normal(a * jnp.exp(-s * X), 1), ["a", "s"]),
    "wave": (lambda a, b, s, z: dist.Poisson(jnp.exp(jnp.sin(b * X))), ["b"]),
    "squared scale": (lambda a, b, s, z: dist.Normal(0, a**2), ["a"]),
    "heavy tails": (lambda a, b, s, z: dist.Cauchy(a, 1), ["a"]),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_only_a_generalised_linear_model_goes_unsearched(name):
    likelihood, expected = LIKELIHOODS[name]

    @bd.model
    def model():
        a, b = bd.sample("a", dist.Normal()), bd.sample("b", dist.Normal())
        s, z = bd.sample("s", dist.Gamma(1, 1)), bd.sample("z", dist.Normal(), shape=12)
        bd.observe("y", likelihood(a, b, s, z), COUNTS)

    with float64():
        assert suspect_sites(Program.of(model().statements)) == expected


def starts_of(model):
    with float64():
        return first_draft(Program.of(model.statements))[0].points


@pytest.mark.parametrize("unit", [1e3, 1e6, 1e12])
def test_coefficients_start_on_the_scale_of_their_predictors(unit):
    x, w = unit * (X - 1.5), unit**0.5 * X

    @bd.model
    def counts():
        a, b = bd.sample("a", dist.Normal(0, 10)), bd.sample("b", dist.Normal(0, 10))
        bd.observe("y", dist.Poisson(jnp.exp(a * x + b * w)), COUNTS)

    assert all(np.abs(start["a"] * x + start["b"] * w).max() < 10 for start in starts_of(counts()))


def test_vague_cutpoints_and_multipliers_start_near_one():
    @bd.model
    def ratings():
        cuts, slope = bd.sample("cuts", dist.Ordered(dist.Normal(0, 1000), 2)), bd.sample("slope", dist.HalfNormal(500))
        bd.observe("y", dist.OrderedLogistic(np.zeros(12), cuts), COUNTS)
        bd.observe("w", dist.Bernoulli(logits=slope * bd.sample("z", dist.Normal(), shape=12)), COUNTS % 2)

    assert all(np.abs(start["cuts"]).max() < 20 and start["slope"] < 20 for start in starts_of(ratings()))
