"""Samplers visit 1e±300. There every density and tail is right, or -inf where that loses nothing; never too high."""

import inspect
import zlib

import jax
import mpmath as mp
import numpy as np
import pytest
from dist.exact import CASES, COUNTING

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.dist.masses import log_tails
from bayesdsl.dist.scoring import unvalidated
from bayesdsl.graph.evaluate import evaluate_on_host
from bayesdsl.numerics.arrays import float64
from bayesdsl.program.program import Program

pytestmark = pytest.mark.slow

WITH_NO_DENSITY_OF_THEIR_OWN = {
    *("Distribution", "ExpandedDistribution", "Independent", "MaskedDistribution"),
    *("Delta", "ImproperUniform", "LogFlat", "Unit"),
}
PEAKED = {"Gamma", "InverseGamma", "Beta", "Dirichlet", "Wishart", "InverseWishartCholesky", "Weibull", "Dagum"}
"""These are also tried on one value at the peak, where all their terms cancel. The sampler may score it too low."""
EXPONENTS = np.array([1, 3, 5, 7, 9, 12, 15, 17, 20, 30, 45, 90, 200, 299])
NUDGE = mp.mpf(10) ** -13
NO_LOSS = 1e80
"""With a parameter beyond this or its inverse, an intermediate result may overflow, and -inf will do."""


def test_every_exported_family_is_covered():
    """The parameters of a Hypergeometric are whole numbers, which no sampler takes far."""
    classes = {name for name in dist.__all__ if inspect.isclass(getattr(dist, name))}
    assert classes - CASES.keys() - {"Hypergeometric"} <= WITH_NO_DENSITY_OF_THEIR_OWN


def parameters_of(name, kinds):
    """Every exponent for each parameter in turn, for all at once, and at random."""
    rng, size = np.random.default_rng(zlib.crc32(name.encode())), len(kinds)
    ladder = np.r_[0, EXPONENTS, -EXPONENTS]
    rows = [10.0 ** (ladder[:, None] * (np.arange(size) == k)) for k in range(size)]
    rows += [10.0 ** rng.choice(ladder, (20, size))] * (size > 1)
    rows = np.concatenate(rows)
    rows = np.r_[rows * rng.uniform(1, 3, rows.shape), np.repeat(10.0 ** ladder[:16, None], size, 1)]
    kinds = np.broadcast_to(list(kinds), rows.shape)
    signs = np.where(np.arange(len(rows))[:, None] % 2, -1, 1)
    choices = [rows * signs, np.minimum(rows / (1 + rows), 1 - 1e-9), 1 + 1 / (1 + rows)]
    return np.select([kinds == kind for kind in "rp1"], choices, rows)


def exactly(function, x, at):
    """The value, how far rounding the parameters moves it, its slopes in their logs, and how far those move."""
    with mp.workdps(60 + int(1.3 * np.abs(np.log10(np.abs(at))).sum())):
        x = np.vectorize(mp.mpf, [object])(np.asarray(x, float))[()]
        at = [mp.mpf(each) for each in at]
        value = function(x, *at)
        nudged = [
            [function(x, *at[:k], each * (1 + sign * NUDGE), *at[k + 1 :]) - value for sign in (1, -1)]
            for k, each in enumerate(at)
        ]
        slopes, bends = ([(up + sign * down) / (2 * NUDGE) for up, down in nudged] for sign in (-1, 1))
        return float(value), float(sum(max(map(abs, each)) for each in nudged)), *np.array([slopes, bends], float)


def faults(found, slopes, expected, at, tolerance):
    value, play, exact_slopes, bends = expected
    reach = np.maximum(np.abs(at), 1 / np.abs(at)).max()
    if value < -1e250 or not found > -np.inf:
        is_right = not found > -1e250 and (value < -1e100 or reach > NO_LOSS)
        return [] if is_right else [f"{found} for {value} at {at}"]
    if not abs(found - value) <= tolerance + 1e-9 * abs(value) + play:
        return [f"{found} for {value} at {at}"]
    room = 100 * tolerance * (1 + np.abs(exact_slopes)) + 1e-9 * abs(value) + np.abs(bends).sum() + play
    if slopes is not None and reach < 1e50 and value > -1e100 and not (abs(slopes * at - exact_slopes) <= room).all():
        return [f"slopes {slopes * at} for {exact_slopes} at {at}"]
    return []


@pytest.mark.parametrize("name", CASES)
def test_densities(name):
    """The joint density with its gradient; and the sums that the sampler evaluates, up to their constant."""
    case = CASES[name]
    points, values = parameters_of(name, case.kinds), np.array(case.values)
    tolerance = 2e-5 if "Truncated" in name else 1e-6  # by the tails, of which each row has one
    names = [str(k) for k in range(len(case.kinds))]

    @bd.model
    def m(y):
        d = case.make(*(bd.sample(each, dist.Flat()) for each in names))
        bd.observe("y", d, y[0] if name == "Markov" else y)

    for data in [values, *([values[-2:-1]] if name in PEAKED else [])]:
        rows = data[:1] if name == "Markov" else data
        expected = [exactly(lambda x, *at: sum(case.density(row, *at) for row in x), rows, at) for at in points]
        with float64():
            bound = m(data)
            density = jax.jit(jax.vmap(jax.value_and_grad(bd.log_density(bound))))
            found, slopes = jax.tree.map(np.asarray, density(dict(zip(names, points.T, strict=True))))
            sums = Program.of(bound.statements).conditional(names)
            sampled = np.array([evaluate_on_host([sums], dict(zip(names, at, strict=True)))[0] for at in points])
        slopes = np.stack([slopes[each] for each in names], -1)
        assert not [
            fault for row in zip(found, slopes, expected, points, strict=True) for fault in faults(*row, tolerance)
        ]
        ordinary = np.argmin(
            [abs(each[0]) + np.abs(np.log(np.abs(at))).sum() for each, at in zip(expected, points, strict=True)]
        )
        sampled += expected[ordinary][0] - sampled[ordinary]
        wrong = [
            fault
            for value, exact, at in zip(sampled, expected, points, strict=True)
            if value > exact[0] or np.abs(at).max() < 1e6 or data is values
            for fault in faults(value, None, exact, at, tolerance)
        ]
        assert not wrong


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.tails])
def test_tails(name):
    case = CASES[name]
    points = parameters_of(name, case.kinds)
    values = np.resize(case.values, len(points)).astype(float)
    values *= 1 if name in COUNTING else 0.9  # the exact fractions are slow at the very centre

    def both(at, x):
        tails = jax.numpy.stack(log_tails(case.make(*at), x))
        return tails, tails

    with float64(), unvalidated():
        slopes, found = map(np.asarray, jax.jit(jax.vmap(jax.jacrev(both, has_aux=True)))(points, values))
    wrong = []
    for row, (at, x) in enumerate(zip(points, values, strict=True)):
        side = int(found[row, 1] < found[row, 0])  # the other tail is 1 less this one
        expected = exactly(lambda *at, side=side: mp.log(case.tails(*at)[side]), x, at)
        wrong += [(x, fault) for fault in faults(found[row, side], slopes[row, side], expected, at, 3e-6)]
        assert not np.logaddexp(*found[row]) > 1e-9
    assert not wrong
