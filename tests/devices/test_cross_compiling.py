"""The sweep of many chains is lowered for an NVIDIA GPU, which needs none to be there."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices.kernel_cases import CASES

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.kernels import NUTS
from bayesdsl.kernels.protocol import InOrder, of_chains
from bayesdsl.kernels.user import requested_steps
from bayesdsl.numerics.arrays import float64
from bayesdsl.planning.planner import make_plan
from bayesdsl.program.program import Program
from bayesdsl.sampling.devices.runners import Sweep, counters, shaped_like

RNG = np.random.default_rng(0)
X, Y, GROUP = RNG.normal(size=(60, 3)), RNG.normal(size=60), np.arange(60) % 10


def lowered_for_a_gpu(model, kernels=None):
    with float64():
        plan, starts = make_plan(Program.of(model.statements), requested_steps(model.statements, kernels))
        kernel = InOrder(tuple(step.transition for step in plan.for_many_chains().steps))
        chains = shaped_like((starts.points[0], of_chains(kernel.init(starts.points[:1])[1], 0), np.uint64(0)), 64)
        traced = jax.jit(functools.partial(Sweep(kernel, {}, ()).block, 1)).trace(*chains, counters())
        return traced.lower(lowering_platforms=("cuda",)).as_text()


def unordered_sums(text):
    """Threads that add floats to one place do so in any order."""
    scatters = re.findall(r'"stablehlo.scatter".*?\}\) :', text, re.DOTALL)
    return [each for each in scatters if "unique_indices = true" not in each and re.search(r"add.*f64", each)]


@bd.model
def mixture_regression():
    b = bd.sample("b", dist.Normal(0.0, 2.0), shape=(6, 3))
    z = bd.sample("z", dist.Categorical(bd.sample("w", dist.Dirichlet(np.ones(6)))), shape=len(Y))
    bd.observe("y", dist.Normal((X * b[z]).sum(axis=1), 1.0), Y)


@bd.model
def correlated_slopes():
    covariance = bd.sample("covariance", dist.InverseWishart(5.0, scale_matrix=np.eye(3)))
    b = bd.sample("b", dist.MultivariateNormal(jnp.zeros(3), covariance), shape=10)
    bd.observe("y", dist.Normal((X * b[GROUP]).sum(axis=1), 1.0), Y)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "kernels"),
    [
        (mixture_regression, {}),
        (mixture_regression, {"b": NUTS()}),
        (correlated_slopes, {}),
        (CASES["units"].model, {}),
        (CASES["whitened"].model, {}),
    ],
)
def test_no_sum_is_left_to_the_order_of_threads(model, kernels):
    assert not unordered_sums(lowered_for_a_gpu(model(), kernels))


def test_a_plain_scatter_would_be_seen():
    with float64():
        traced = jax.jit(lambda x: jax.ops.segment_sum(x, GROUP, 10)).trace(Y)
        assert unordered_sums(traced.lower(lowering_platforms=("cuda",)).as_text())
