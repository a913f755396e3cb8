"""A user's Gibbs step is held against the joint density."""

import jax.numpy as jnp
import numpy as np
import pytest

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.kernels import Gibbs

COUNTS = np.array([3, 0, 2, 4, 1])


@bd.model
def rates():
    shared = bd.sample("shared", dist.Gamma(2, 1))
    bd.observe("y", dist.Poisson(bd.sample("rate", dist.Gamma(3, shared), shape=5)), COUNTS)


@bd.model
def mean():
    bd.observe("y", dist.Normal(bd.sample("mu", dist.Normal(0, 2)), 1), 1e3 + COUNTS)


@bd.model
def label():
    bd.observe("y", dist.Normal(bd.sample("z", dist.Bernoulli(0.2)), 1), 1.5)


CENTRE, VARIANCE = 5010 / 5.25, 1 / 5.25
RIGHT = {
    "vector": (rates, "rate", lambda v: dist.Gamma(3 + v["y"], v["shared"] + 1)),
    "parent": (rates, "shared", lambda v: dist.Gamma(17, 1 + v["rate"].sum())),
    "far from the start": (mean, "mu", lambda v: dist.Normal(CENTRE, VARIANCE**0.5)),
    "label": (label, "z", lambda v: dist.Bernoulli(logits=jnp.log(0.25) + 1)),
}
WRONG = {
    "a scale for a rate": (rates, "rate", lambda v: dist.Gamma(3 + v["y"], 1 / (v["shared"] + 1))),
    "one element": (rates, "rate", lambda v: dist.Gamma(3 + v["y"] + np.eye(5)[3], v["shared"] + 1)),
    "the prior forgotten": (rates, "shared", lambda v: dist.Gamma(15, v["rate"].sum())),
    "outside the support": (rates, "shared", lambda v: dist.Normal(-5, 1)),
    "a variance for an sd": (mean, "mu", lambda v: dist.Normal(CENTRE, VARIANCE)),
    "its mode": (mean, "mu", lambda v: dist.Delta(CENTRE)),
    "label": (label, "z", lambda v: dist.Bernoulli(logits=1.0)),
}


@pytest.mark.parametrize("case", RIGHT)
def test_the_full_conditional_is_taken(case):
    model, name, conditional = RIGHT[case]
    assert bd.plan(model(), {name: Gibbs(conditional)}).steps[0].sites == (name,)


@pytest.mark.parametrize("case", WRONG)
def test_any_other_is_refused(case):
    model, name, conditional = WRONG[case]
    with pytest.raises(bd.ModelError, match=f"'{name}' is not the full conditional"):
        bd.plan(model(), {name: Gibbs(conditional)})
