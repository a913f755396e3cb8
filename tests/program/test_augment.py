"""The table of augmentations: each variable has the right law, and a plan that uses them the right posterior."""

from types import SimpleNamespace

import numpy as np
import pytest
from checks import assert_moments
from scipy import special, stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.numerics.arrays import float64
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.augment import AUGMENTATIONS

PRECISIONS = {
    dist.StudentT: lambda z: stats.gamma(2.0, scale=2 / (3 + z**2)),
    dist.Cauchy: lambda z: stats.expon(scale=2 / (1 + z**2)),
    dist.Laplace: lambda z: stats.invgauss(1 / abs(z)) if z else stats.levy(),
}


@pytest.mark.parametrize("z", [0.0, -1e-3, 0.7, -40.0])
@pytest.mark.parametrize("family", AUGMENTATIONS)
def test_the_precision_of_a_scale_mixture_has_its_textbook_conditional(family, z):
    with float64():
        value, given = np.full(20_000, 1 + 2 * z), SimpleNamespace(loc=1.0, scale=2.0, df=3.0)
        drawn = np.asarray(AUGMENTATIONS[family].draw(RandomStream(np.uint64(0)), value, given))
    assert stats.kstest(drawn, PRECISIONS[family](z).cdf).pvalue > 1e-4


def augmented(model):
    return next((each.build() for each in bd.plan(model).alternatives if each.kind == "augmented"), None)


def test_the_degrees_of_freedom_keep_a_step_on_the_model_as_written():
    @bd.model
    def robust(y):
        df, centre = bd.sample("df", dist.Gamma(2, 0.1)), bd.sample("centre", dist.Normal(0, 5))
        bd.observe("y", dist.StudentT(df, centre, 1), y)

    steps = augmented(robust([0.1, 0.5, 9.0])).steps
    assert [(step.sites, step.kind) for step in steps] == [(("centre",), "augmented_gibbs"), (("df",), "slice")]


def test_there_is_no_such_plan_where_no_draw_becomes_exact():
    @bd.model
    def logistic(y):
        bd.observe("y", dist.Bernoulli(logits=bd.sample("b", dist.Cauchy(0, 2.5))), y)

    assert augmented(logistic([0, 1, 1])) is None


@pytest.mark.slow
def test_many_chains_on_the_augmented_plan_agree_with_quadrature(monkeypatch):
    """With a row that is masked, and holds what no density could score."""
    y, is_seen = np.array([-0.5, 0.3, 1.0, 8.0, 1e200]), np.arange(5) < 4

    @bd.model
    def robust():
        bd.observe("y", dist.StudentT(3.0, bd.sample("centre", dist.Laplace(-1.0, 0.5)), 1.0).mask(is_seen), y)

    plan, planner = augmented(robust()), bd.sampling.fit.make_plan
    monkeypatch.setattr(bd.sampling.fit, "make_plan", lambda *given: (plan, planner(*given)[1]))
    fit = bd.fit(robust(), chains=64, draws=500, seed=0)
    assert [step.kind for step in fit.steps] == ["augmented_gibbs"]
    grid = np.linspace(-12, 12, 24_001)
    weights = special.softmax(stats.laplace.logpdf(grid, -1, 0.5) + stats.t.logpdf(y[:4, None], 3, grid).sum(axis=0))
    assert_moments(fit["centre"], weights @ grid, np.sqrt(weights @ grid**2 - (weights @ grid) ** 2))
