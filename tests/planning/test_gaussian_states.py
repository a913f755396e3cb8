"""Bands, wide regressions and states without noise, each against dense algebra."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.errors import ModelError
from bayesdsl.graph.algebra import sum_of
from bayesdsl.graph.compiled import compiled
from bayesdsl.graph.evaluate import evaluate_on_host, hoisted
from bayesdsl.graph.sums import total
from bayesdsl.numerics.arrays import float64
from bayesdsl.planning.planner import first_draft
from bayesdsl.program.conditionals import gaussian
from bayesdsl.program.marginalize import marginalize
from bayesdsl.program.program import Program

RNG = np.random.default_rng(0)
Y, WIDE = RNG.normal(size=40), RNG.normal(size=(40, 70))


def assert_exact(model, name, scale, covariance, with_data):
    """`covariance` is that of the data given `scale`, and `with_data` that of the site `name` with them."""
    with float64():
        program = Program.of(model.statements)
        points = first_draft(program)[0].points
        block = gaussian.derive(program, [each for each in program.sites if each != "scale"], points)
        factors = marginalize(program, block, points[0]).program.factors.values()
        marginal = sum_of(total(factor.terms) for factor in factors)
        at = {**points[0], "scale": np.array(scale), gaussian.NOISE: np.zeros(block.size)}
        roots = [marginal, block.drawn[name]]
        results = evaluate_on_host(roots, at), compiled(hoisted(roots, {}, at), at)(at)
    for density, mean in results:
        assert density == pytest.approx(stats.multivariate_normal.logpdf(Y, cov=covariance) - scale)
        np.testing.assert_allclose(np.ravel(mean), with_data @ np.linalg.solve(covariance, Y), atol=1e-8)
    return block


def structural(period, noise):
    """A trend and a dummy seasonal."""
    size = period + 1
    move, seen = np.zeros((size, size)), np.isin(np.arange(size), [0, 2]) * 1.0
    move[0, :2], move[1, 1], move[2, 2:], move[3:, 2:-1] = 1, 1, -1, np.eye(size - 3)
    noise = np.r_[noise, np.zeros(size - 3)]

    @bd.model
    def series(y):
        scale, first = bd.sample("scale", dist.Exponential(1.0)), dist.Normal(jnp.zeros(size), 1).to_event(1)
        x = bd.sample("x", dist.Markov(first, lambda x: dist.Normal(move @ x, scale * noise).to_event(1), len(y)))
        bd.observe("y", dist.Normal(x @ seen, 1), y)

    return series(Y), move, seen, noise


@pytest.mark.slow
@pytest.mark.parametrize(("period", "noise"), [(4, [0, 0.1, 1]), (7, [1, 0.1, 0.5])])
def test_states_without_noise(period, noise):
    model, move, seen, noise = structural(period, noise)
    shocks = np.linalg.inv(np.eye(Y.size * len(move)) - np.kron(np.eye(Y.size, k=-1), move))
    shocks *= np.r_[np.ones(len(move)), np.tile(0.3 * noise, Y.size - 1)]
    in_data = np.kron(np.eye(Y.size), seen) @ shocks
    assert assert_exact(model, "x", 0.3, in_data @ in_data.T + np.eye(Y.size), shocks @ in_data.T).is_banded
    assert "'x' summed out" in bd.plan(model).steps[0].kernel


def test_a_state_without_noise_must_be_linear():
    @bd.model
    def bent(y):
        first, noise = dist.Normal(jnp.zeros(2), 1).to_event(1), np.array([0.0, 1.0])
        x = bd.sample("x", dist.Markov(first, lambda x: dist.Normal(jnp.tanh(x[::-1]), noise).to_event(1), len(y)))
        bd.observe("y", dist.Normal(x[:, 0], 1), y)

    with pytest.raises(ModelError, match="'x' has steps with a scale of 0"):
        bd.plan(bent(Y))


@pytest.mark.parametrize("is_centred", [True, False])
def test_a_wide_regression_goes_through_its_rows(is_centred):
    sizes = np.linspace(0.5, 2, 70)

    @bd.model
    def wide(y):
        scales = bd.sample("scale", dist.Exponential(1.0)) * sizes
        b = bd.sample("b", dist.Normal(0, scales if is_centred else np.ones(70)))
        mean = bd.sample("a", dist.Normal(0, 3)) + WIDE @ (b if is_centred else scales * b)
        bd.observe("y", dist.Normal(mean, 0.5), y)

    root = WIDE * 0.3 * sizes
    with_data = (root * 0.3 * sizes if is_centred else root).T
    assert "wide" in assert_exact(wide(Y), "b", 0.3, root @ root.T + 9 + 0.25 * np.eye(40), with_data).method


def test_a_wide_regression_with_a_flat_intercept_has_the_right_spread():
    @bd.model
    def wide(y):
        mean = bd.sample("a", dist.Flat()) + WIDE @ bd.sample("b", dist.Normal(0, 0.5), shape=70)
        bd.observe("y", dist.Normal(mean, 1), y)

    block, design = bd.plan(wide(Y)).steps[0].closed_form, np.c_[np.ones(40), WIDE]
    start, nodes = {"a": np.zeros(()), "b": np.zeros(70)}, [block.drawn["a"], block.drawn["b"]]
    mean, *draws = (np.hstack(evaluate_on_host(nodes, {**start, gaussian.NOISE: z})) for z in np.eye(72, 71, -1))
    covariance = np.linalg.inv(design.T @ design + np.diag(np.r_[0, np.full(70, 4.0)]))
    assert "wide" in block.method
    np.testing.assert_allclose(mean, covariance @ design.T @ Y, atol=1e-9)
    np.testing.assert_allclose((draws - mean).T @ (draws - mean), covariance, atol=1e-9)


def test_stand_ins_leave_the_level_of_a_softmax_free():
    @bd.model
    def shares(y):
        x = bd.sample("x", dist.Markov(dist.Normal(jnp.zeros(3), 2), lambda x: dist.Normal(x, 0.2), len(y)))
        bd.observe("y", dist.Categorical(logits=x.T), y)

    predictors = bd.plan(shares(np.arange(30) % 3)).steps[0].transition.stand_ins.predictors
    np.testing.assert_allclose(evaluate_on_host([predictors], {"x": np.tile(Y[:30], (3, 1))})[0], 0, atol=1e-12)


def test_terms_that_each_read_many_states_get_no_stand_ins():
    @bd.model
    def tangled(y):
        x = bd.sample("x", dist.Markov(dist.Normal(0, 1), lambda x: dist.Normal(x, 0.2), 70))
        bd.observe("y", dist.Normal(WIDE @ jnp.tanh(x), 1), y)

    assert "latent_gaussian" not in [step.kind for step in bd.plan(tangled(Y)).steps]


def test_nested_groups_are_not_taken_for_a_band():
    @bd.model
    def nested(y):
        parts = (bd.sample(f"u{n}", dist.Normal(0, 1), shape=n)[np.arange(y.size) * n // y.size] for n in (3, 24, 240))
        bd.observe("y", dist.Normal(sum(parts), 1), y)

    assert not bd.plan(nested(np.tile(Y, 12))).steps[0].closed_form.is_banded
