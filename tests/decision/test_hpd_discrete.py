"""Regions of integers, and of densities with atoms."""

import numpy as np
import pytest
from decision.shapes import random_walk
from scipy import stats

from bayesdsl.decision import hpd


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, float])
def test_integers_with_gaps(dtype):
    draws = np.random.default_rng(0).choice([0, 1, 7], 4000, p=[0.5, 0.2, 0.3]).astype(dtype)
    region = hpd(draws)
    assert region.values.tolist() == [0, 1, 7]
    assert (region.intervals, region.size, region.mass) == (((0, 1), (7, 7)), 3, 1)
    assert region.contains([0, 0.5, 3, 7]).tolist() == [True, False, False, True]
    assert hpd(draws, 0.7).values.tolist() == [0, 7]
    assert "{0, 1} and {7}" in repr(region)


def test_poisson():
    region = hpd(np.random.default_rng(0).poisson(3.5, 20_000), 0.8)
    assert region.values.tolist() == [1, 2, 3, 4, 5]
    assert region.mass == pytest.approx(0.8274161697, abs=4 * np.sqrt(0.83 * 0.17 / 20_000))
    assert region.level == pytest.approx(stats.poisson(3.5).pmf(1), abs=4 * np.sqrt(0.1 * 0.9 / 20_000))


@pytest.mark.parametrize("law", [stats.poisson(300), stats.poisson(1e8), stats.geom(0.01), stats.randint(0, 500)])
def test_thinly_drawn_integers_have_no_chance_holes(law):
    region = hpd(law.rvs(4000, random_state=0))
    ((low, high),) = region.intervals
    assert region.mass >= 0.95
    assert law.cdf(high) - law.cdf(low - 1) == pytest.approx(0.95, abs=4 * np.sqrt(0.95 * 0.05 / 4000))


def test_real_holes_stay():
    rng = np.random.default_rng(0)
    counts = rng.poisson(300, 4000)
    assert (hpd(2 * counts + 1).values % 2 == 1).all()
    inflated = hpd(counts * (rng.random(4000) < 0.5))
    assert len(inflated.intervals) == 2
    assert inflated.intervals[0] == (0, 0)
    labels = rng.choice(6, 4000, p=[0.3, 0.01, 0.3, 0.1, 0.01, 0.28])
    assert hpd(labels).values.tolist() == [0, 2, 3, 5]


def test_one_integer_that_never_comes_is_left_out():
    counts = np.random.default_rng(0).poisson(2000, 20_000)
    assert hpd(counts[counts != 2000], 0.99).contains([1999, 2000, 2001]).tolist() == [True, False, True]


@pytest.mark.parametrize(("labels", "prob"), [(100, 0.99), (300, 0.95), (1000, 0.8)])
def test_many_unordered_labels(labels, prob):
    rng = np.random.default_rng(0)
    chances = rng.dirichlet(np.ones(labels))
    region = hpd(rng.choice(labels, 20_000, p=chances), prob)
    mass = chances[region.values].sum()
    assert mass == pytest.approx(prob, abs=0.015)
    assert region.size <= 1.04 * (np.searchsorted(np.sort(chances)[::-1].cumsum(), mass) + 1)


def test_a_heavy_tail_of_integers_is_one_piece():
    ((low, high),) = hpd(stats.zipf(1.5).rvs(20_000, random_state=0), 0.95).intervals
    assert low == 1
    assert stats.zipf(1.5).cdf(high) == pytest.approx(0.95, abs=0.015)


def test_many_atoms_side_by_side():
    rng = np.random.default_rng(0)
    region = hpd(np.where(rng.random(20_000) < 0.6, rng.integers(-100, 100, 20_000) / 7, rng.normal(size=20_000)))
    assert region.contains(np.arange(-100, 100) / 7).all()
    assert region.size == pytest.approx(2 * stats.norm.ppf(1 - 0.05 / 0.4 / 2), rel=0.04)


def test_booleans_and_constants():
    assert hpd(np.arange(100) % 50 > 0).values.tolist() == [1]
    assert hpd(np.full(100, 4)).values.tolist() == [4]
    assert hpd(np.full(100, 0.3)).intervals == ((0.3, 0.3),)


@pytest.mark.parametrize("arrange", [np.array, np.sort, lambda x: x[np.argsort(x != 0, kind="stable")]])
def test_an_atom_beside_a_density(arrange):
    rng = np.random.default_rng(0)
    draws = arrange(np.where(rng.random(20_000) < 0.6, 0, rng.normal(5, 1, 20_000)))
    region = hpd(draws)
    atom, ends = region.intervals
    assert atom == (0, 0)
    assert region.values is None
    assert (np.abs(np.subtract(ends, stats.norm(5).interval(0.35 / 0.4))) < 4 * region.mcse[1]).all()
    alone = hpd(draws, 0.5)
    assert (alone.intervals, alone.size, alone.level) == (((0, 0),), 0, np.inf)


def test_an_atom_in_one_block_before_rounded_draws():
    draws = np.concatenate([np.zeros(12_000), np.random.default_rng(0).normal(5, 1, 8000).round(3)])
    assert hpd(draws).contains([0, 2, 5]).tolist() == [True, False, True]


def test_an_atom_among_rejections():
    chain = random_walk(np.random.default_rng(0), 2.4, (1, 4400))[0]
    atom, (low, high) = hpd(np.where(chain < 0.25, 0, chain + 5)).intervals
    assert atom == (0, 0)
    assert 5 < low < high


def test_one_long_stall_is_no_atom():
    chain = random_walk(np.random.default_rng(0), 2.4, (1, 4400))[0]
    chain[1000:1100] = 3.0
    assert len(hpd(chain).intervals) == 1


def test_an_atom_within_or_at_the_edge_of_a_piece_joins_it():
    rng = np.random.default_rng(0)
    draws = rng.normal(1, 1, 4000)
    assert len(hpd(np.where(rng.random(4000) < 0.3, 1, draws)).intervals) == 1
    censored = hpd(np.maximum(draws, 0))
    ((low, high),) = censored.intervals
    assert low == 0
    assert abs(high - stats.norm(1).ppf(0.95)) < 4 * censored.mcse[0, 1]


def test_a_few_real_values_are_all_atoms():
    region = hpd(np.random.default_rng(0).choice([0, 0.5, 7.25], 1000, p=[0.5, 0.2, 0.3]), 0.7)
    assert region.intervals == ((0, 0), (7.25, 7.25))
