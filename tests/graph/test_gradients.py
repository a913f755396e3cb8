"""The form of a density for gradients is the same function, and its elementary functions keep their digits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import ndtr
from scipy import special, stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.graph.gradients import for_gradients
from bayesdsl.graph.node import ordered
from bayesdsl.kernels.adaptation import BlockTarget
from bayesdsl.numerics import vectorised
from bayesdsl.numerics.arrays import float64
from bayesdsl.program.program import Program

RNG = np.random.default_rng(0)
PERSONS, ITEMS = 150, 4
SIZE = 2 * PERSONS + 3 * ITEMS
HEADS, LABELS = RNG.integers(2, size=(PERSONS, ITEMS)), RNG.integers(ITEMS, size=PERSONS)
DESIGN, CUBE = RNG.normal(size=(PERSONS, 3)), RNG.normal(size=(3, PERSONS, ITEMS))
EDGES = [0, np.inf, -np.inf, np.nan, 1, -1]


def scores(b):
    return b[PERSONS : PERSONS + ITEMS] * (b[:PERSONS, None] - b[-ITEMS:]) - b[0]


def choices(b):
    return DESIGN @ b[:12].reshape(3, ITEMS)


def spread(b):
    return b[:PERSONS, None] * CUBE + b[-ITEMS:] + b[:3, None, None]


def latent(b):
    return (b[1 : 1 + 2 * PERSONS].reshape(PERSONS, 2) ** 2 * DESIGN[:, 1:]).sum(1)


def inflated(b):
    gate = special.expit(b[0])
    return np.log(
        gate * (LABELS == 0) + (1 - gate) * stats.poisson.pmf(LABELS, np.exp(DESIGN @ b[1:4] + b[4:][LABELS]))
    )


CASES = {
    "logit": (
        lambda b: dist.Bernoulli(logits=scores(b)),
        HEADS,
        lambda b: special.log_expit((2 * HEADS - 1) * scores(b)),
    ),
    "probit": (
        lambda b: dist.Bernoulli(ndtr(scores(b))),
        HEADS,
        lambda b: special.log_ndtr((2 * HEADS - 1) * scores(b)),
    ),
    "softmax": (
        lambda b: dist.Categorical(logits=choices(b)),
        LABELS,
        lambda b: special.log_softmax(choices(b), 1)[np.arange(PERSONS), LABELS],
    ),
    "mixture": (
        lambda b: dist.ZeroInflatedDistribution(
            dist.Poisson(jnp.exp(DESIGN @ b[1:4] + b[4:][LABELS])), gate_logits=b[0]
        ),
        LABELS,
        inflated,
    ),
    "latent": (
        lambda b: dist.Cauchy(latent(b), 1),
        DESIGN[:, 0],
        lambda b: stats.cauchy.logpdf(DESIGN[:, 0], latent(b)),
    ),
    "three axes": (lambda b: dist.StudentT(4, spread(b), 1), CUBE, lambda b: stats.t.logpdf(CUBE, 4, spread(b))),
}


@pytest.mark.parametrize("name", CASES)
def test_the_density_and_its_gradient_are_scipys_with_the_long_axis_last(name):
    likelihood, data, by_scipy = CASES[name]

    @bd.model
    def model():
        bd.observe("y", likelihood(bd.sample("b", dist.Normal(0, 1), shape=SIZE)), data)

    def exact(b):
        return by_scipy(b).sum() - b @ b / 2

    point, other = np.random.default_rng(1).normal(size=(2, SIZE))
    with float64():
        target = BlockTarget.of(Program.of(model().statements), ["b"])
        both = jax.jit(jax.value_and_grad(target.given({})))
        (value, gradient), (other_value, _) = jax.device_get([both(point), both(other)])
        nodes = [node for node in ordered([for_gradients(target.density)]) if not node.is_constant]
    np.testing.assert_allclose(value - other_value, exact(point) - exact(other), rtol=1e-11)
    differences = [(exact(point + nudge) - exact(point - nudge)) / 2e-5 for nudge in 1e-5 * np.eye(SIZE)]
    np.testing.assert_allclose(gradient, differences, rtol=1e-6, atol=1e-6)
    assert all(node.shape[-1] == PERSONS for node in nodes if node.size > 3 * PERSONS and node.op != "transpose")
    assert sum(node.op in ("log_half_erfc", "normal tails") for node in nodes) == (name == "probit")


@pytest.mark.parametrize(
    ("name", "exact", "points"),
    [
        ("exp", np.exp, np.r_[np.linspace(-707, 709, 4001), -750, 750, 1e300, -1e300]),
        ("logistic", special.expit, np.linspace(-707, 900, 4001)),
        ("log", np.log, np.r_[np.geomspace(1e-307, 1e308, 2001), np.linspace(0.5, 2, 2000)]),
        ("log1p", np.log1p, np.r_[np.geomspace(1e-300, 1e300, 2001), -np.geomspace(1e-20, 1, 2000)]),
    ],
)
def test_vectorised_functions_keep_their_digits(name, exact, points):
    points = np.r_[points, EDGES]
    with float64(), np.errstate(all="ignore"):
        np.testing.assert_allclose(jax.jit(getattr(vectorised, name))(points), exact(points), rtol=2e-15)


def test_the_normal_tail_and_its_slope_keep_their_digits():
    x = np.r_[np.linspace(-26, 30, 4001), np.geomspace(30, 1e15, 50)]
    with float64():
        value, slope = jax.jit(jax.vmap(jax.value_and_grad(vectorised.log_half_erfc)))(np.r_[x, EDGES])
    np.testing.assert_allclose(value, special.log_ndtr(-(2**0.5) * np.r_[x, EDGES]), rtol=1e-13, atol=2e-14)
    np.testing.assert_allclose(slope[: len(x)], -2 / np.pi**0.5 / special.erfcx(x), rtol=1e-12)
