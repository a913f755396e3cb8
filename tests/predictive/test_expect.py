"""Expected values against closed forms in each draw, and contrasts between them."""

import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_moments
from scipy import special

import bayesdsl as bd
from bayesdsl import dist

X, NEW = np.array([-1.0, 0.0, 1.0, 2.0]), np.array([0.5, 1.5, -2.0])


@bd.model
def regression(x, outcome, y=None):
    """Each outcome is a function of the same line, so that one fit serves for all."""
    outcome(bd.sample("b", dist.Normal(0, 0.5)) * x, y)


def normal(line, y):
    bd.observe("y", dist.Normal(line, 1), y)


@pytest.fixture(scope="module")
def fit():
    return bd.fit(regression(X, normal, X / 2), seed=0)


def lines(fit, x=NEW):
    return fit["b"].values[..., None] * x


def ordinal(line, y):
    bd.observe("y", dist.OrderedLogistic(line, np.array([-1.0, 1.0])), y)


def mediated(line, y):
    bd.observe("y", dist.Normal(2 * bd.observe("m", dist.Poisson(jnp.exp(line))), 1), y)


def overdispersed(line, y):
    bd.observe("y", dist.Poisson(jnp.exp(bd.sample("u", dist.Normal(line, 1.5)))), y)


def labelled(line, y):
    z = bd.sample("z", dist.Bernoulli(logits=line))
    bd.observe("y", dist.LogNormal(bd.sample("u", dist.Normal(jnp.array([0.0, 1.0])[z], 1)), 1), y)


EXACT = {
    normal: lambda line: line,
    ordinal: lambda line: np.diff(special.expit(np.array([-np.inf, -1, 1, np.inf]) - line[..., None])),
    mediated: lambda line: 2 * np.exp(line),
    overdispersed: lambda line: np.exp(line + 1.5**2 / 2),
    labelled: lambda line: np.e * (1 + (np.e - 1) * special.expit(line)),
}


@pytest.mark.slow
@pytest.mark.parametrize("outcome", EXACT)
def test_the_mean_in_each_draw_is_exact(fit, outcome):
    found = bd.expect(regression(NEW, outcome), fit)
    np.testing.assert_allclose(found["y"], EXACT[outcome](lines(fit)), rtol=1e-6)
    assert not {"u", "z"} & set(found)


@pytest.mark.slow
def test_noise_with_no_formula_is_simulated(fit):
    def squared(line, y):
        bd.observe("y", dist.Normal(bd.observe("m", dist.Laplace(line, 1)) ** 2, 1), y)

    errors = bd.expect(regression(NEW, squared), fit)["y"].values - (lines(fit) ** 2 + 2)
    assert abs(errors.mean()) < 4 * errors.std() / errors.size**0.5
    assert errors.std() < 0.4  # one draw of m ** 2 has an sd of about 5


@pytest.mark.slow
def test_an_outcome_with_no_mean_in_some_draws_is_refused(fit):
    def heavy(line, y):
        bd.observe("y", dist.StudentT(jnp.exp(line)), y)

    with pytest.raises(bd.ModelError, match=r"'y' \(StudentT.* no finite mean in some"):
        bd.expect(regression(X[2:], heavy), fit)


@pytest.mark.slow
def test_contrasts_pair_the_draws(fit):
    new, one, old = (bd.expect(regression(x, normal), fit) for x in (NEW, NEW[:1], X))
    np.testing.assert_allclose((new - one)["y"], lines(fit, NEW - NEW[0]), atol=1e-12)
    np.testing.assert_allclose((one / new)["y"], np.broadcast_to(NEW[0] / NEW, lines(fit).shape))
    assert float(bd.hypothesis(new - one, lambda draw: draw["y"][1] > 0).prob_null) == (fit["b"] > 0).mean()
    with pytest.raises(bd.ModelError, match="3 rows on one side"):
        new - old
    with pytest.raises(bd.ModelError, match="same draws="):
        new - bd.expect(regression(NEW, normal), fit, draws=8)


@pytest.mark.slow
@pytest.mark.parametrize("verb", [bd.expect, bd.predict])
def test_fewer_draws_are_evenly_spread(fit, verb):
    every = fit["b"].values.ravel()
    for count in (40, 7):
        found = verb(regression(NEW, normal), fit, draws=count)["b"].values.ravel()
        np.testing.assert_array_equal(found, every[np.arange(count) * len(every) // count])
    with pytest.raises(bd.ModelError, match="more than the"):
        verb(regression(NEW, normal), fit, draws=len(every) + 1)


@pytest.mark.slow
def test_a_weighted_row_is_predicted_as_one_row(fit):
    def weighted(line, y):
        bd.observe("y", dist.Normal(line, 1), y, weights=np.array([1, 5, 2]))

    m = regression(NEW, weighted, NEW)
    np.testing.assert_allclose(bd.expect(m, fit)["y"], lines(fit))
    drawn = bd.predict(m, fit, seed=0)["y"]
    assert_moments(drawn - lines(fit), 0, 1)
    assert drawn["y (weights)"].values.tolist() == [1, 5, 2]
    assert_moments(bd.simulate(m, given={"b": 1.0}, seed=0)["y"], NEW, 1)


@pytest.mark.slow
def test_a_contrast_has_the_deterministics_that_differ(fit):
    def with_totals(line, y):
        bd.deterministic("total", line.sum())
        bd.deterministic("same", jnp.ones(2))
        normal(line, y)

    contrast = bd.expect(regression(X, with_totals), fit) - bd.expect(regression(NEW[:1], with_totals), fit)
    assert list(contrast) == ["y", "total"]
    np.testing.assert_allclose(contrast["total"], fit["b"] * (X.sum() - NEW[0]))


@pytest.mark.slow
def test_angles_are_averaged_and_compared_on_the_circle(fit):
    def veering(line, y):
        loc = bd.sample("u", dist.Normal(np.pi + line, 0.5))[:, None] + np.array([-0.4, 0.4])
        bd.observe("y", dist.Mixture(dist.Categorical(np.array([0.3, 0.7])), dist.VonMises(loc, np.array([2.0, 9]))), y)

    first, second = (bd.expect(regression(x, veering), fit) for x in (NEW, -NEW))
    lean = np.angle(np.sum([0.3, 0.7] * special.i1([2, 9]) / special.i0([2, 9]) * np.exp([-0.4j, 0.4j])))
    np.testing.assert_allclose(np.exp(1j * first["y"]), np.exp(1j * (np.pi + lines(fit) + lean)), atol=1e-6)
    np.testing.assert_allclose((first - second)["y"], np.angle(np.exp(2j * lines(fit))), atol=1e-6)
