"""What is too large to hold takes another kernel, and the plan says why."""

import numpy as np
import pytest

import bayesdsl as bd
from bayesdsl import dist


def wide_support():
    bd.observe("y", dist.Poisson(bd.sample("a", dist.DiscreteUniform(1, 10**10))), 5)


def many_labels():
    labels = bd.sample("a", dist.Categorical(np.ones(20_000)), shape=20_000)
    bd.observe("y", dist.Normal(labels, 1), np.arange(20_000.0))


def dense_block():
    design = np.random.default_rng(0).normal(size=(4001, 4002))
    bd.observe("y", dist.Normal(design @ bd.sample("a", dist.Normal(), shape=4002), 1), np.ones(4001))


@pytest.mark.parametrize(
    ("body", "kind", "limit"),
    [
        (wide_support, "slice", "2,000,000"),
        (many_labels, "slice", "200,000,000"),
        pytest.param(dense_block, "hmc", "4,000", marks=pytest.mark.slow),
    ],
)
def test_past_a_limit(body, kind, limit):
    (step,) = bd.plan(bd.model(body)()).steps
    assert step.kind == kind
    assert limit in step.reason
