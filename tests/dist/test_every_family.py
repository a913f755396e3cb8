"""Each of NumPyro's families serves as a prior and as an observation, with NumPyro's density at an ordinary point."""

import jax
import numpy as np
import pytest
from dist.families import FAMILIES

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.graph.evaluate import evaluate_on_host
from bayesdsl.numerics.arrays import float64


@pytest.mark.parametrize("name", FAMILIES)
def test_agrees_with_numpyro(name):
    make = FAMILIES[name]

    @bd.model
    def m(y):
        s = bd.sample("s", dist.Flat(dist.constraints.positive))
        bd.sample("x", make(s))
        bd.observe("y", make(s), y)

    @jax.jit
    def point_and_density(s):
        d = make(s)
        point = d.support.feasible_like(np.zeros(d.shape()))
        point = point.astype(int) if d.is_discrete else point + 1.25 * (name == "TransformedDistribution")
        return point, d.log_prob(point).sum()

    with float64():
        point, expected = map(np.asarray, point_and_density(1.5))
        factors = m(point).statements.factors
        terms = evaluate_on_host([factors["x"].terms, factors["y"].terms], {"s": np.array(1.5), "x": point})
    np.testing.assert_allclose([each.sum() for each in terms], expected, rtol=1e-6, atol=1e-9)
