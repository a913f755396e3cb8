"""Known scales make every step of a sparse elimination constant, and those steps must not merge into a dense one."""

import numpy as np
import pytest
from checks import assert_mean

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.graph.evaluate import work
from bayesdsl.numerics.arrays import float64
from bayesdsl.program.conditionals import gaussian
from bayesdsl.program.initialize import StartFinder
from bayesdsl.program.program import Program

GROUPS = 1000
GROUP, X, Y = np.arange(2 * GROUPS) // 2, *np.random.default_rng(0).normal(0.5, 1, (2, 2 * GROUPS))


@bd.model
def effects(slope=False):
    a = bd.sample("a", dist.Normal(bd.sample("mu", dist.Normal(0, 1)), 1), shape=GROUPS)
    bd.observe("y", dist.Normal(a[GROUP] + (bd.sample("b", dist.Normal(0, 1)) * X if slope else 0), 1), Y)


@pytest.mark.parametrize("slope", [False, True])
def test_the_work_of_a_joint_draw_is_linear_in_the_effects(slope):
    with float64():
        program = Program.of(effects(slope).statements)
        block = gaussian.derive(program, list(program.sites), StartFinder(program, {}).points)
    assert work(list(block.drawn.values())) < 200 * GROUPS


@pytest.mark.slow
def test_the_draws_have_the_exact_mean():
    assert_mean(bd.fit(effects(), seed=0, keep=["mu"])["mu"], Y.mean() / (1 + 1.5 / GROUPS))
