"""Prior draws and fixed sites. Bounds are five standard errors."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist


@bd.model
def counts(hours, y=None, prior=None):
    rate = bd.sample("rate", prior or dist.Gamma(3, 2), shape=len(hours), dims="pump")
    bd.observe("y", dist.Poisson(bd.deterministic("expected", rate * hours)), y)


@pytest.mark.slow
@pytest.mark.parametrize("y", [None, [0, 0]])
def test_prior_predictive_moments(y):
    draws = bd.simulate(counts([1, 4], y), draws=20_000, seed=0)
    assert draws["rate"].dims == ("chain", "draw", "pump") and draws["y"].dtype == np.int64
    np.testing.assert_allclose(draws["expected"], draws["rate"].values * [1, 4])
    law, simulated = stats.nbinom(3, 2 / (2 + np.array([1, 4]))), draws["y"].values[0]
    assert (np.abs(simulated.mean(0) - law.mean()) < 5 * law.std() / np.sqrt(20_000)).all()
    assert abs(np.corrcoef(simulated.T)[0, 1]) < 5 / np.sqrt(20_000)


@pytest.mark.slow
def test_the_seed_decides_the_draws():
    m = counts([1, 4])
    first = bd.simulate(m, draws=5)
    np.testing.assert_array_equal(bd.simulate(m, draws=5, seed=first.seed)["rate"], first["rate"])


@pytest.mark.slow
def test_an_improper_prior_needs_a_given_value():
    m = counts([1, 4], prior=dist.LogFlat())
    with pytest.raises(bd.ModelError, match=r"'rate'.*improper.*given="):
        bd.simulate(m)
    np.testing.assert_array_equal(bd.simulate(m, given={"rate": 2}, draws=1)["expected"][0, 0], [2, 8])


@pytest.mark.slow
def test_what_cannot_be_simulated_is_refused():
    with pytest.raises(bd.ModelError, match="'f'"):
        bd.simulate(bd.model(lambda: bd.factor("f", bd.sample("a", dist.Normal())))())
    with pytest.raises(bd.ModelError, match=r"'y'.*rate"):
        bd.simulate(counts([1, 4], prior=dist.Normal()), seed=0)
    with pytest.raises(bd.ModelError, match="'rates'"):
        bd.simulate(counts([1, 4]), given={"rates": 1})


def test_cells_that_do_not_exist_are_simulated_as_gaps():
    @bd.model
    def ragged(x):
        bd.observe("y", dist.Normal(x, 1), where=~jnp.isnan(x))
        bd.observe("z", dist.Normal(0, 1), shape=2, where=~jnp.isnan(x))

    draws = bd.simulate(ragged([1, np.nan]), draws=3, seed=0)
    for name in "yz":
        np.testing.assert_array_equal(np.isnan(draws[name][0]), [[False, True]] * 3)


def test_fix_drops_the_prior_and_keeps_the_rest():
    m = counts([1, 4], [2, 5])
    assert bd.log_density(bd.fix(m, rate=[1, 2]))({}) == pytest.approx(stats.poisson.logpmf([2, 5], [1, 8]).sum())
    assert list(m.statements.sites) == ["rate"]


@pytest.mark.slow
def test_a_fixed_label_indexes_and_is_indexed():
    @bd.model
    def m(g):
        a, k = bd.sample("a", dist.Normal(), shape=2), bd.sample("k", dist.Bernoulli(0.5))
        bd.factor("f", a[k] + a.at[0].set(0)[g].sum())

    assert bd.log_density(bd.fix(m([0, 1]), a=[1, 2]))({"k": 1}) == pytest.approx(4 + np.log(0.5))
    assert bd.log_density(bd.fix(bd.fix(m([0, 1]), k=0), a=[1, 2]))({}) == pytest.approx(3)


@pytest.mark.parametrize(
    ("values", "words"),
    [({"y": 1}, "'y'"), ({"rate": [1, 2, 3]}, r"\(3,\)"), ({"rate": np.nan}, "finite"), ({"rate": -1}, "rate")],
)
def test_fix_refuses_wrong_values(values, words):
    with pytest.raises(bd.ModelError, match=words):
        bd.fix(counts([1, 4], [2, 5]), **values)
