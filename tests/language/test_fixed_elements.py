"""Fixing or restricting one element of a site, against SciPy's densities and closed forms."""

import pickle

import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
import pytest
from checks import LARGEST_Z
from scipy import stats

import bayesdsl as bd
from bayesdsl import dist

TREES = np.array(["Oak", "Ash", "Elm", "Oak", "Ash", "Elm"])
CODES = np.eye(3)[[2, 0, 1, 2, 0, 1]]
Y = np.array([0.4, 1.3, -0.8, 0.9, 1.6, -0.2])
MEAN, COVARIANCE = np.array([0.5, -0.2, 0.3]), np.array([[1, 0.6, 0.3], [0.6, 2, -0.5], [0.3, -0.5, 1.5]])


def independent():
    return dist.Normal(MEAN, np.diag(COVARIANCE) ** 0.5)


def joint():
    return dist.MultivariateNormal(MEAN, COVARIANCE)


@bd.model
def growth(trees, y=None, prior=independent):
    tree = bd.index("tree", trees)
    bd.observe("y", dist.Normal(bd.sample("effect", prior(), dims="tree")[tree], 1), y)


def posterior(covariance):
    after = np.linalg.inv(np.linalg.inv(covariance) + CODES.T @ CODES)
    return after @ (np.linalg.solve(covariance, MEAN) + CODES.T @ Y), after


def of_oak(mean, covariance):
    return stats.norm(mean[2], covariance[2, 2] ** 0.5)


PRIORS = [(independent, np.diag(np.diag(COVARIANCE))), (joint, COVARIANCE)]


@pytest.mark.slow
@pytest.mark.parametrize(("prior", "covariance"), PRIORS)
def test_a_fixed_element_gives_the_savage_dickey_ratio(prior, covariance):
    m = growth(TREES, Y, prior)
    by_label, by_position = (bd.fix(m, **{name: 0.1}) for name in ("effect[Oak]", "effect[2]"))
    found = bd.bayes_factor(by_label, against=m)
    expected = of_oak(*posterior(covariance)).pdf(0.1) / of_oak(MEAN, covariance).pdf(0.1)
    assert (found.method, found.value) == ("exact", pytest.approx(expected, rel=1e-8))
    assert by_label.fingerprint == by_position.fingerprint == pickle.loads(pickle.dumps(by_label)).fingerprint


@pytest.mark.slow
@pytest.mark.parametrize(("prior", "covariance"), PRIORS)
def test_a_restricted_element_gives_the_ratio_of_its_probabilities(prior, covariance):
    m = growth(TREES, Y, prior)
    found = bd.bayes_factor(bd.restrict(m, **{"effect[Oak]": (None, 0)}), against=m, seed=0)
    expected = of_oak(*posterior(covariance)).logcdf(0) - of_oak(MEAN, covariance).logcdf(0)
    assert abs(found.log - expected) < LARGEST_Z * found.mcse + 1e-8 < 0.1


@pytest.mark.slow
def test_the_fixed_model_fits_and_predicts_rows_with_other_levels():
    @bd.model
    def plain(trees, y=None):
        tree = bd.index("tree", trees)
        bd.observe("y", dist.Normal(bd.sample("effect", dist.Normal(0, 1), dims="tree")[tree], 1), y)

    fit = bd.fit(bd.fix(plain(TREES, Y), **{"effect[Elm]": 2}), seed=0)
    rows = fit.summary().loc[["effect[Ash]", "effect[Elm]", "effect[Oak]"]]
    assert not fit.problems
    assert (abs(rows["mean"] - [2.9 / 3, 2, 1.3 / 3]) <= LARGEST_Z * rows["mcse"].fillna(0)).all()
    new = bd.fix(plain(["Yew", "Oak", "Elm"]), **{"effect[Elm]": 2})
    effect = bd.predict(new, fit, new_levels="sample", seed=0)["effect"]
    np.testing.assert_array_equal(effect.sel(tree=["Elm", "Oak"]), fit["effect"].sel(tree=["Elm", "Oak"]))
    assert float(effect.sel(tree="Yew").std()) == pytest.approx(1, abs=0.1)


def of_prior(prior, shape=None):
    return bd.model(lambda: bd.sample("b", prior(), shape=shape))()


def log_density(m, **parts):
    with bd.numerics.arrays.float64():
        return float(bd.log_density(m)({f"b ({name.replace('_', ' ')})": np.array(x) for name, x in parts.items()}))


@pytest.mark.slow
def test_a_student_vector_gets_its_conditional():
    m = of_prior(lambda: dist.MultivariateStudentT(4.0, MEAN, np.linalg.cholesky(COVARIANCE)))
    whole, margin = stats.multivariate_t(MEAN, COVARIANCE, 4).logpdf([1, 3, 2]), stats.t(4, -0.2, 2**0.5)
    assert log_density(bd.fix(m, **{"b[1]": 3}), free=[1, 2]) == pytest.approx(whole - margin.logpdf(3))
    positive = bd.restrict(m, **{"b[1]": (0, None)})
    assert log_density(positive, restricted=[3], free=[1, 2]) == pytest.approx(whole - margin.logsf(0))


def test_one_cell_of_a_batch_of_vectors_leaves_the_other_vectors_alone():
    m, law = bd.fix(of_prior(joint, 3), **{"b[1,0]": 1}), stats.multivariate_normal(MEAN, COVARIANCE)
    whole = np.arange(9.0).reshape(3, 3) - 2
    expected = law.logpdf(whole).sum() - stats.norm.logpdf(1, 0.5)
    assert log_density(m, free=whole[::2], free_1=whole[1, 1:]) == pytest.approx(expected)
    given = {"b": whole}
    np.testing.assert_array_equal(bd.simulate(m, given=given, draws=1)["b"][0, 0], whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prior", "total", "law"),
    [
        (lambda: dist.Dirichlet(np.array([1.0, 2, 3, 4])), 1, stats.beta(1, 7, scale=0.8)),
        (lambda: dist.ZeroSumNormal(1.0, (4,)), 0, stats.norm(-0.2 / 3, (2 / 3) ** 0.5)),
    ],
)
def test_a_constrained_vector_keeps_its_total(prior, total, law):
    m = bd.restrict(bd.fix(of_prior(prior), **{"b[1]": 0.2}), **{"b[0]": (0.1, None)})
    b = bd.simulate(m, draws=2000, seed=0)["b"].values[0]
    np.testing.assert_allclose(np.c_[b.sum(1), b[:, 1]], [[total, 0.2]] * 2000, atol=1e-12)
    assert stats.kstest(law.sf(b[:, 0]) / law.sf(0.1), "uniform").pvalue > 1e-4


@pytest.mark.slow
def test_elements_are_fixed_in_turn_within_plates_and_scopes():
    @bd.model
    def scoped():
        with numpyro.handlers.scope(prefix="a"), numpyro.plate("rows", 2, dim=-2), numpyro.plate("columns", 2):
            counts = numpyro.sample("k", dist.Binomial(5, jnp.array([0.1, 0.2])))
        bd.factor("f", jnp.arange(9.0)[counts].sum())

    m = bd.fix(bd.fix(scoped(), **{"a/k[0,1]": 3}), **{"a/k[1,0]": 4})
    expected = stats.binom.logpmf([1, 2], 5, [0.1, 0.2]).sum() + 10
    assert bd.log_density(m)({"a/k (free)": np.array([1, 2])}) == pytest.approx(expected)
    assert bd.log_density(bd.fix(m, **{"a/k": 1}))({}) == pytest.approx(4)


@bd.model
def pooled():
    bd.sample("b", dist.Normal(bd.sample("mu", dist.Normal()), 1), shape=3)


@pytest.mark.parametrize(
    ("verb", "m", "given", "words"),
    [
        (bd.fix, lambda: growth(TREES, Y), {"effect[Yew]": 0}, "'Ash', 'Elm', 'Oak'"),
        (bd.fix, pooled, {"b[3]": 0}, "positions 0 to 2"),
        (bd.fix, pooled, {"b[0]": [0, 1]}, "one number"),
        (bd.fix, pooled, {"b[0]": np.nan}, "finite"),
        (bd.fix, lambda: of_prior(lambda: dist.LKJ(3)), {"b[0,1]": 0}, "LKJ.*ties its elements"),
        (bd.fix, lambda: of_prior(lambda: dist.Dirichlet(np.ones(3))), {"b[0]": 1.5}, "add up to 1"),
        (bd.restrict, pooled, {"b[0]": (0, None)}, "depends on 'mu'"),
        (bd.restrict, pooled, {"mu": (1, 0)}, "low below high"),
        (bd.restrict, lambda: of_prior(joint), {"b[0]": (0, None), "b[1]": (0, None)}, "only one"),
    ],
)
def test_refusals(verb, m, given, words):
    with pytest.raises(bd.ModelError, match=words):
        verb(m(), **given)


def test_values_with_labels_go_to_their_own_elements():
    m, values = growth(TREES, Y), {"Oak": 2.0, "Ash": 0.0, "Elm": 1.0}
    exact = stats.norm.logpdf(Y, CODES @ [0, 1, 2]).sum()
    assert bd.log_density(bd.fix(m, effect=pd.Series(values)))({}) == pytest.approx(exact, rel=1e-6)
    assert bd.simulate(m, given={"effect": values}, draws=1)["effect"].sel(tree="Oak") == 2
    for verb, value in ((bd.fix, 0), (bd.restrict, (0, None))):
        forms = verb(m, **{"effect[Oak]": value}), verb(m, {"effect[Oak]": value}), verb(m, effect={"Oak": value})
        assert len({each.fingerprint for each in forms}) == 1
    with pytest.raises(bd.ModelError, match="one value of 'effect' for each of"):
        bd.fix(m, effect=pd.Series({"Oak": 2.0, "Ash": 0.0, "Yew": 1.0}))
