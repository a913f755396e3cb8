"""Joint regions against shapes whose density is known."""

import numpy as np
import pytest
from scipy import signal, stats

import bayesdsl as bd
from tests.checks import LARGEST_Z

SAMPLE = np.array([1.2, -0.4, 2.3, 0.9, 1.7, 0.1, 3.1, 1.4])
normal = stats.norm.pdf


def banana(rng, n):
    a, b = rng.normal(size=(2, n))
    return [a, a**2 + 0.2 * b], normal(a) * normal(b) / 0.2


def ring(rng, n):
    radius, angle = rng.normal(3, 0.1, n), rng.uniform(0, 2 * np.pi, n)
    return [radius * np.cos(angle), radius * np.sin(angle)], normal(radius, 3, 0.1) / (2 * np.pi * radius)


def funnel(rng, n):
    v, z = rng.normal(0, 3, n), rng.normal(size=n)
    return [v, z * np.exp(v / 2)], normal(v, 0, 3) * normal(z) / np.exp(v / 2)


def split(rng, n):
    z, far = rng.normal(size=(2, n)), rng.random(n) < 0.3
    scale = np.where(far, 0.2, 1)
    return list(z * scale + 50 * far), normal(z).prod(axis=0) * np.where(far, 0.3, 0.7) / scale**2


def needle(rng, n):
    a, b = rng.normal(size=(2, n))
    return [1e9 + 1e3 * a, 1e-9 * (a + 1e-4 * b)], normal(a) * normal(b) / 1e-10


def corner(rng, n):
    a, b = rng.exponential(size=(2, n))
    return [a, b], np.exp(-a - b)


def ordered(rng, n):
    a, b = rng.normal(size=n), rng.exponential(size=n)
    return [a, a + b], normal(a) * np.exp(-b)


def triangle(rng, n):
    return list(rng.dirichlet([1, 1, 1], n).T[:2]), np.full(n, 2.0)


def cauchy(rng, n):
    law = stats.multivariate_t(shape=[[1, 0.9], [0.9, 1]], df=1)
    points = law.rvs(n, random_state=rng)
    return list(points.T), law.pdf(points)


def skewed(rng, n):
    points = rng.lognormal(0, 1.5, (2, n))
    return list(points), stats.lognorm(1.5).pdf(points).prod(axis=0)


def twisted(rng, n):
    z = rng.normal(size=(4, n))
    return [z[0], z[1] + z[0] ** 2, z[2] + z[1], np.exp(z[3])], normal(z).prod(axis=0) / np.exp(z[3])


SHAPES = [banana, ring, funnel, split, needle, corner, ordered, triangle, cauchy, skewed, twisted]


def judge(region, shape):
    """The true mass, and the least size for that mass."""
    fresh, density = shape(np.random.default_rng(1), 200_000)
    inside = region.contains(np.column_stack(fresh))
    return inside.mean(), (1 / np.sort(density)[::-1][: inside.sum()]).sum() / len(density)


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_mass_and_size(shape):
    region = bd.joint_hpd(*shape(np.random.default_rng(0), 20_000)[0])
    mass, least = judge(region, shape)
    assert abs(mass - 0.95) < LARGEST_Z * region.mcse < 0.015
    assert 0.98 < region.size / least < 1.1


def test_size_is_that_of_what_it_contains():
    region = bd.joint_hpd(*ring(np.random.default_rng(0), 4000)[0], prob=0.8)
    grid = np.stack(np.meshgrid(*[np.linspace(-4, 4, 801)] * 2), axis=-1)
    assert region.contains(grid).sum() * 0.01**2 == pytest.approx(region.size, rel=0.01)
    assert region.contains([0, 0]) is False
    assert (3, 0) in region
    assert region.density([3, 0]) > region.level > region.density([0, 0])


@pytest.mark.slow
def test_level_for_a_normal_sample():
    rng = np.random.default_rng(0)
    variance = SAMPLE.var() * 8 / rng.chisquare(7, 20_000)
    region = bd.joint_hpd(rng.normal(SAMPLE.mean(), np.sqrt(variance / 8)), variance)
    assert region.level == pytest.approx(0.00818243689, rel=LARGEST_Z * region.mcse / 0.05)


def test_repeats_and_autocorrelation():
    rng = np.random.default_rng(0)
    chains = signal.lfilter([np.sqrt(1 - 0.9**2)], [1, -0.9], rng.normal(size=(2, 5000)))
    chains = chains.repeat(rng.geometric(0.25, 5000), axis=1)
    region, again = bd.joint_hpd(*chains), bd.joint_hpd(*chains)
    assert abs(region.contains(rng.normal(size=(100_000, 2))).mean() - 0.95) < LARGEST_Z * region.mcse
    assert region.mcse > 2 * np.sqrt(0.95 * 0.05 / 10_000)
    assert again.size == region.size


def test_vector_site_counts_as_its_elements():
    points = np.random.default_rng(0).normal(size=(1000, 2))
    assert bd.joint_hpd(bd.as_draws(points, chains=False)).size == bd.joint_hpd(*points.T.tolist()).size


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda a, b: [a], "2 to 5"),
        (lambda a, b: [a, b] * 3, "2 to 5"),
        (lambda a, b: [a, b[1:]], "paired"),
        (lambda a, b: [a[:50], b[:50]], "too few"),
        (lambda a, b: [a, 0 * b], "constant"),
        (lambda a, b: [a, b.round()], "integers"),
        (lambda a, b: [a, b.clip(0)], "atoms"),
        (lambda a, b: [a, b, 1 - a - b], "collinear"),
        (lambda a, b: [a.astype("f4"), (3 * a + 1).astype("f4")], "collinear"),
        (lambda a, b: [a, np.where(b > 2, np.nan, b)], "NaN"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(bd.ModelError, match=message):
        bd.joint_hpd(*arguments(*np.random.default_rng(0).normal(size=(2, 1000))))


def test_a_positional_prob_is_pointed_to_its_keyword():
    with pytest.raises(bd.ModelError, match=r"prob=0\.9"):
        bd.joint_hpd(*np.random.default_rng(0).normal(size=(2, 1000)), 0.9)


@pytest.mark.slow
def test_a_measure_makes_the_region_follow_a_change_of_variable():
    x, y = np.exp(np.random.default_rng(0).normal(size=(2, 4000)))
    region = bd.joint_hpd(x, y, prob=0.9, measure=lambda point: np.prod(1 / point))
    radius = np.sqrt(-2 * np.log(0.1))
    assert abs(region.size - np.pi * radius**2) < 4 * region.size_mcse
    assert region.level == pytest.approx(bd.joint_hpd(np.log(x), np.log(y), prob=0.9).level, rel=0.1)
    circle = radius * np.column_stack([np.cos(np.arange(12)), np.sin(np.arange(12))])
    assert region.contains(np.exp(0.85 * circle)).all() and not region.contains(np.exp(1.15 * circle)).any()
    assert (-1, 1) not in region


@pytest.mark.slow
def test_a_measure_with_light_tails_adds_no_far_points():
    x, y = np.random.default_rng(0).normal(size=(2, 2000))
    region = bd.joint_hpd(x, y, prob=0.9, measure=lambda x, y: np.exp(-(x**2 + y**2) / 8) / (8 * np.pi))
    assert region.size == pytest.approx(1 - 0.1**0.25, rel=0.1) and (20, 20) not in region
    with pytest.raises(bd.ModelError, match="positive and finite"):
        bd.joint_hpd(x, y, measure=lambda point: point[0])


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
def test_the_level_is_the_density_at_the_edge(size):
    region = bd.joint_hpd(*np.random.default_rng(0).normal(size=(size, 40_000)), prob=0.8)
    peak = (2 * np.pi) ** (-size / 2)
    assert region.level == pytest.approx(peak * np.exp(-stats.chi2(size).ppf(0.8) / 2), rel=0.05)
    assert region.density(np.zeros(size)) == pytest.approx(peak, rel=0.05)
