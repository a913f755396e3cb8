"""Regions in a reference measure, and the worked examples in their from-draws form."""

import math

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from decision.shapes import SHAPES
from scipy import stats
from scipy.special import expit, logit

from bayesdsl.decision import hpd
from bayesdsl.errors import ModelError
from bayesdsl.results.draws import as_draws

SAMPLE = np.array([1.2, -0.4, 2.3, 0.9, 1.7, 0.1, 3.1, 1.4])
VARIANCE = stats.invgamma(3.5, scale=4 * SAMPLE.var())
LOG_NORMAL = stats.lognorm(1, scale=math.e)


@pytest.mark.parametrize(
    ("law", "change", "measure", "ends"),
    [
        (stats.t(7, SAMPLE.mean(), stats.sem(SAMPLE)), np.array, None, (0.3443592454, 2.230640755)),
        (VARIANCE, np.array, None, (0.374405879, 4.148770487)),
        (VARIANCE, np.sqrt, None, (0.6626852845, 2.067047068)),
        (VARIANCE, np.array, lambda v: v**-0.5, (0.6626852845**2, 2.067047068**2)),
        (LOG_NORMAL, np.log, None, (-0.9599639845, 2.959963985)),
        (LOG_NORMAL, np.array, None, (0.07092406026, 14.09958759)),
        (LOG_NORMAL, np.array, lambda e: 1 / e, (0.3829066763, 19.29727674)),
        (stats.pareto(6, scale=3.4), np.array, None, (3.4, 5.601666506)),
    ],
)
def test_worked_examples(law, change, measure, ends):
    region = hpd(change(law.rvs(20_000, random_state=0)), measure=measure)
    assert len(region.intervals) == 1
    assert (np.abs(np.subtract(region.intervals, ends)) < 4 * region.mcse).all()


@pytest.mark.parametrize("name", ["normal", "two modes", "exponential", "narrow and wide modes"])
@pytest.mark.parametrize(
    ("forth", "back", "measure"),
    [
        (np.exp, np.log, lambda x: 1 / x),
        (lambda x: expit(x / 3), lambda p: 3 * logit(p), lambda p: 3 / (p * (1 - p))),
        (lambda x: x**3, np.cbrt, lambda x: np.abs(x) ** (-2 / 3) / 3),
    ],
)
def test_regions_follow_a_reparametrisation(name, forth, back, measure):
    draws = SHAPES[name].draw(np.random.default_rng(0), 4000)
    plain, moved = hpd(draws), hpd(forth(draws), measure=measure)
    assert back(np.array(moved.intervals)) == pytest.approx(np.array(plain.intervals))
    assert (moved.size, moved.level) == pytest.approx((plain.size, plain.level), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("measure", [lambda x: jnp.exp(-jnp.log(x)), lambda x: math.pow(x, -1) if x > 0 else 0])
def test_any_style_of_function_serves_each_element(measure):
    logs = np.random.default_rng(0).normal(size=(500, 2))
    regions = hpd(as_draws(np.exp(logs), chains=False), measure=measure)
    assert regions.size.values == pytest.approx(hpd(as_draws(logs, chains=False)).size.values)


def test_atoms_take_up_no_room_even_at_a_pole():
    rng = np.random.default_rng(0)
    logs, zero = rng.normal(0, 3, 4000), rng.random(4000) < 0.4
    region, plain = hpd(np.where(zero, 0, np.exp(logs)), measure=lambda x: 1 / x), hpd(np.where(zero, -99, logs))
    assert region.intervals[0] == (0, 0)
    assert np.log(region.intervals[1]) == pytest.approx(plain.intervals[1])
    assert region.size == pytest.approx(plain.size)


def test_angles():
    angles = np.random.default_rng(0).vonmises(np.pi, 2, 4000)
    # The reference is densest opposite the mode, so the arc across the seam is still the answer.
    region = hpd(angles, measure=lambda x: 1 + np.cos(x) / 2, circular=True)
    plain = hpd(angles + np.sin(angles) / 2, circular=True)
    ends = np.array(region.intervals)
    assert ends + np.sin(ends) / 2 == pytest.approx(np.array(plain.intervals))
    assert region.size == pytest.approx(plain.size)


def test_integers():
    labels = np.random.default_rng(0).choice([0, 1, 7], 4000, p=[0.5, 0.2, 0.3])
    region = hpd(labels, 0.45, measure=lambda k: [10, 1, 1, 1, 1, 1, 1, 2][k])
    assert (region.values.tolist(), region.size) == ([1, 7], 3)
    assert region.level == np.mean(labels == 7) / 2


def test_thinly_drawn_integers():
    law = stats.nbinom(3, 0.001)
    region, exact = (
        hpd(law.rvs(20_000, random_state=0), measure=lambda k: 1 / (k + 1)),
        hpd(law, measure=lambda k: 1 / (k + 1)),
    )
    assert (np.abs(np.subtract(region.intervals, exact.intervals)) < 4 * region.mcse).all()
    assert region.size == pytest.approx(np.sum(1 / (region.values + 1)))


@pytest.mark.parametrize("law", [LOG_NORMAL, dist.LogNormal(1.0, 1.0)])
def test_a_distribution_gives_its_exact_region(law):
    region = hpd(law, measure=lambda e: 1 / e)
    assert region.intervals[0] == pytest.approx((0.3829066763, 19.29727674))
    assert region.size == pytest.approx(2 * stats.norm.ppf(0.975))


@pytest.mark.parametrize(
    ("measure", "cause"),
    [
        (2.0, "must be a function"),
        (lambda x: 1 / x, "positive and finite"),
        (np.sqrt, "is nan"),
        (lambda x: 0.0, "is 0.0"),
        (lambda x: np.ones(3), "one number"),
    ],
)
def test_refusals(measure, cause):
    with pytest.raises(ModelError, match=cause):
        hpd(np.random.default_rng(0).normal(size=200), measure=measure)
