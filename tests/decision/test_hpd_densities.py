"""Regions of continuous draws against the true mass and the least size."""

import numpy as np
import pytest
from decision.shapes import SHAPES, autoregression, normals, random_walk
from scipy import stats
from scipy.special import ndtr

from bayesdsl.decision import hpd

# Samplers with about 1,000 effective draws of a standard normal, ten runs each.
SAMPLERS = {
    "tuned walk": lambda rng: random_walk(rng, 2.4, (10, 4400)),
    "walk that rejects 95%": lambda rng: random_walk(rng, 25, (10, 28_000)),
    "slow, no repeats": lambda rng: autoregression(rng, 0.9, (10, 19_000)),
    "shuffled walk": lambda rng: rng.permuted(random_walk(rng, 2.4, (10, 4400)), axis=1),
}


@pytest.mark.parametrize("name", SHAPES)
def test_mass_and_size(name):
    shape = SHAPES[name]
    region = hpd(shape.draw(np.random.default_rng(0), 20_000))
    assert len(region.intervals) == shape.pieces
    assert region.mass >= 0.95
    assert shape.mass(region) == pytest.approx(0.95, abs=0.015)
    assert region.size < 1.04 * shape.least_size(shape.mass(region))


@pytest.mark.parametrize("prob", [0.1, 0.5, 0.8, 0.99])
@pytest.mark.parametrize("name", ["two modes", "exponential", "cauchy", "narrow and wide modes", "arcsine"])
def test_other_probabilities(name, prob):
    shape = SHAPES[name]
    region = hpd(shape.draw(np.random.default_rng(0), 20_000), prob)
    assert shape.mass(region) == pytest.approx(prob, abs=0.015)
    assert region.size < 1.04 * shape.least_size(shape.mass(region))


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_noise_and_repeats_neither_split_nor_make_atoms(sampler):
    for levels in ndtr(SAMPLERS[sampler](np.random.default_rng(0))):
        for name in ("normal", "cauchy", "log-normal", "uniform", "shallow valley", "two modes"):
            region = hpd(SHAPES[name].ppf(levels))
            assert len(region.intervals) == SHAPES[name].pieces, name
            assert all(low < high for low, high in region.intervals), name


@pytest.mark.slow
def test_many_pieces_hold_what_they_claim():
    shape = normals(*[(0.02, 10 * k, 1) for k in range(50)], pieces=50)
    assert shape.mass(hpd(shape.draw(np.random.default_rng(0), 20_000), 0.8)) == pytest.approx(0.8, abs=0.015)


def test_ends_and_level_of_two_unequal_modes():
    region = hpd(normals((0.6, -2, 0.5), (0.4, 2, 1), pieces=2).draw(np.random.default_rng(0), 20_000), 0.9)
    exact = [[-2.996269638, -0.9968328986], [0.668467322, 3.331529107]]
    assert (np.abs(np.subtract(region.intervals, exact)) < 4 * region.mcse).all()
    # The level rests on the few hundred draws nearest the ends.
    assert region.level == pytest.approx(0.06576193217, rel=4 / np.sqrt(400))


def test_a_mode_on_a_bound_is_reached():
    draws = np.random.default_rng(0).exponential(size=4000)
    assert hpd(draws).intervals[0][0] == draws.min()
    assert hpd(-draws).intervals[0][1] == -draws.min()


@pytest.mark.parametrize(("offset", "scale"), [(1e9, 1e-2), (0, 1e-200), (0, 1e200), (-5, 3)])
def test_any_scale_and_offset(offset, scale):
    draws = SHAPES["two modes"].draw(np.random.default_rng(0), 4000)
    plain, moved = hpd(draws), hpd(offset + scale * draws)
    assert (np.abs((np.array(moved.intervals) - offset) / scale - plain.intervals) < plain.mcse).all()


@pytest.mark.parametrize("store", [lambda x: x.round(1), lambda x: x.round(3), lambda x: (x / 100 + 1000).astype("f4")])
def test_rounding_makes_no_atoms(store):
    ((low, high),) = hpd(store(np.random.default_rng(0).normal(size=20_000))).intervals
    assert low < high


@pytest.mark.parametrize("arrange", [np.array, np.sort])
def test_modes_drawn_one_after_the_other(arrange):
    rng = np.random.default_rng(0)
    region = hpd(arrange(np.concatenate([rng.normal(0, 1, 3800), rng.normal(30, 0.1, 200)])))
    assert region.contains([0, 15, 29.9, 30.1]).tolist() == [True, False, True, True]


@pytest.mark.parametrize("turn", [lambda x: x, lambda x: x % (2 * np.pi), lambda x: x - 4 * np.pi])
@pytest.mark.parametrize("centre", [np.pi, 0.0, 2.0])
def test_angles(centre, turn):
    region = hpd(turn(np.random.default_rng(0).vonmises(centre, 8, 20_000)), circular=True)
    half = stats.vonmises(8).ppf(0.975)
    (ends,) = region.intervals
    error = np.angle(np.exp(1j * (np.array(ends) - centre - [-half, half])))
    assert (np.abs(error) < 4 * region.mcse[0]).all()
    assert abs(region.size - 2 * half) < 4 * region.mcse.sum()
    assert region.contains(centre + np.array([-0.5, 0.5, 2 * np.pi, np.pi])).tolist() == [True, True, True, False]


def test_two_opposite_directions():
    rng = np.random.default_rng(0)
    region = hpd(rng.vonmises(rng.choice([0, np.pi], 4000), 8), circular=True)
    assert len(region.intervals) == 2
    assert region.contains([0, 1.5, 3.1, -3.1]).tolist() == [True, False, True, True]
