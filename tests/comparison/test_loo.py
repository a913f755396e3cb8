"""Cross-validation against closed forms, and against exact leave-one-out posteriors on a grid."""

import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
import pytest
from scipy import special, stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.comparison import loo as loo_module

pytestmark = pytest.mark.slow

CLOSE = 0.12
"""For one unit. Its weights have a relative sd of at most about 1, and 1,000 effective draws give an error of 0.03."""
Y = np.random.default_rng(0).normal(1, 1.5, 24)


def scored(m, by=None, **options):
    return bd.loo(m, bd.fit(m, seed=0, progress=False, **options), by=by, seed=0)


def assert_close(found, exact):
    np.testing.assert_allclose(np.ravel(found.pointwise), np.ravel(exact), atol=CLOSE)
    assert found.elpd == pytest.approx(np.sum(exact), abs=3 * CLOSE)
    assert found.pareto_k.max() <= 0.7


def midpoints(low, high, count):
    return low + (high - low) * (np.arange(count) + 0.5) / count


def on_a_grid(log_posterior, terms):
    """Each term is the log density of a unit given the others, over the grid of the parameters."""
    return [special.logsumexp(log_posterior) - special.logsumexp(log_posterior - each) for each in terms]


def of_a_normal_vector(y, covariance, labels):
    """The density of each block of cells given the others, for a mean of 0."""

    def log_density(kept):
        return stats.multivariate_normal(cov=covariance[np.ix_(kept, kept)]).logpdf(y[kept])

    return [log_density(np.ones(len(y), bool)) - log_density(labels != each) for each in np.unique(labels)]


@bd.model
def mean_of(y, **options):
    bd.observe("y", dist.Normal(bd.sample("mu", dist.Normal(0, 1)), 1.5), y, **options)


def test_occupancy_by_visit_and_by_site():
    rng = np.random.default_rng(0)
    y = (rng.random((30, 4)) < 0.35 * (rng.random(30) < 0.6)[:, None]) * 1

    @bd.model
    def occupancy():
        z = bd.sample("z", dist.Bernoulli(bd.sample("psi", dist.Beta(1, 1))), shape=30, dims="site")
        bd.observe("y", dist.Bernoulli(z[:, None] * bd.sample("p", dist.Beta(1, 1))), y)

    psi, p = np.meshgrid(*[midpoints(0, 1, 60)] * 2)

    def site(seen, visits):
        return np.log(psi * p**seen * (1 - p) ** (visits - seen) + (1 - psi) * (seen == 0))

    sites, m = [site(row.sum(), 4) for row in y], occupancy()
    visits = [site(row.sum(), 4) - site(row.sum() - cell, 3) for row in y for cell in row]
    fit = bd.fit(m, seed=0, progress=False, keep=["psi", "p"])
    assert_close(bd.loo(m, fit), on_a_grid(sum(sites), visits))
    assert_close(bd.loo(m, fit, by="site"), on_a_grid(sum(sites), sites))


def test_an_n_mixture_by_visit():
    rng = np.random.default_rng(0)
    y = rng.binomial(rng.poisson(8, (12, 1)), 0.8, (12, 2))

    @bd.model
    def counts():
        n = bd.sample("n", dist.Poisson(bd.sample("rate", dist.Gamma(2, 0.3))), shape=(12, 1))
        bd.observe("y", dist.Binomial(n, 0.8), y)

    rate, n = midpoints(3, 16, 60), np.arange(60)

    def site(seen):
        return np.log(stats.poisson.pmf(n, rate[:, None]) @ stats.binom.pmf(seen[:, None], n, 0.8).prod(axis=0))

    joint = sum(map(site, y)) + stats.gamma.logpdf(rate, 2, scale=1 / 0.3)
    assert_close(scored(counts()), on_a_grid(joint, [site(row) - site(np.delete(row, k)) for row in y for k in (0, 1)]))


@pytest.mark.parametrize("is_centred", [True, False])
def test_eight_schools(is_centred):
    y, se = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    @bd.model
    def schools():
        mu, tau = bd.sample("mu", dist.Normal(0, 5)), bd.sample("tau", dist.HalfNormal(10))
        effect = bd.sample("effect", dist.Normal(mu, tau) if is_centred else dist.Normal(0, 1), shape=8)
        bd.observe("y", dist.Normal(effect if is_centred else mu + tau * effect, se), y)

    mu, tau = np.meshgrid(midpoints(-15, 25, 60), midpoints(0, 40, 60))
    terms = [stats.norm.logpdf(each, mu, np.hypot(tau, error)) for each, error in zip(y, se, strict=True)]
    joint = sum(terms) + stats.norm.logpdf(mu, 0, 5) + stats.norm.logpdf(tau, 0, 10)
    assert_close(scored(schools()), on_a_grid(joint, terms))


def test_a_label_and_a_skewed_effect_for_each_row_with_missing_rows():
    y = np.array([0, 0, 3, np.nan, 11, 0, 1, 6, 0, 2, np.nan, 25, 4])

    @bd.model
    def inflated(y):
        rate = bd.sample("rate", dist.Gamma(0.6, bd.sample("b", dist.Gamma(2, 5))), shape=len(y))
        bd.observe("y", dist.Poisson(bd.sample("z", dist.Bernoulli(0.7), shape=len(y)) * rate), y, missing="impute")

    def term(seen, b):
        return np.log(0.3 * (seen == 0) + 0.7 * stats.nbinom.pmf(seen, 0.6, b / (1 + b)))

    b, m = midpoints(0, 1.5, 300), inflated(y)
    terms, fit = [term(each, b) for each in y[~np.isnan(y)]], bd.fit(m, seed=0, progress=False)
    found = bd.loo(m, fit)
    assert_close(found, on_a_grid(sum(terms) + stats.gamma.logpdf(b, 2, scale=0.2), terms))
    assert found.pointwise["y_cell"].values.tolist() == np.flatnonzero(~np.isnan(y)).tolist()
    held_out = bd.log_likelihood(inflated(np.array([0, 7.0])), fit, draws=40)
    exact = term(np.array([0, 7]), held_out["b"].values[..., None])
    np.testing.assert_allclose(held_out.log_likelihood["y"], exact, atol=0.02)


def test_intercepts_and_slopes_by_subject_and_by_row():
    subjects, x = np.repeat(list("hgfedcba"), 3), np.tile([-1.0, 0, 1], 8)
    root = np.array([[2.0, 0], [0.6, 1]])

    @bd.model
    def growth(subjects, x):
        subject = bd.index("subject", subjects)
        own = (root @ bd.sample("z", dist.Normal(0, 1), shape=(2, 8))).T[subject]
        bd.observe("y", dist.Normal(bd.sample("mu", dist.Normal(0, 1)) + own[:, 0] + own[:, 1] * x, 0.5), Y)

    design, m = np.column_stack([np.ones(24), x]) @ root, growth(subjects, x)
    covariance = 1 + (subjects[:, None] == subjects) * (design @ design.T) + 0.25 * np.eye(24)
    fit = bd.fit(m, seed=0, progress=False)
    by_subject, by_row = bd.loo(m, fit, by="subject"), bd.loo(m, fit)
    assert_close(by_subject, of_a_normal_vector(Y, covariance, subjects))
    assert by_subject.pointwise["subject"].values.tolist() == list("abcdefgh")
    assert by_subject.se == pytest.approx(8**0.5 * float(by_subject.pointwise.std()))
    assert_close(by_row, of_a_normal_vector(Y, covariance, np.arange(24)))
    assert by_row.refitted == by_subject.refitted == []


def test_a_random_walk_as_states_and_as_one_vector():
    time = np.arange(1, 25)
    covariance = 4 * np.minimum.outer(time, time) + 0.09 * np.eye(24)

    @bd.model
    def walk(has_states):
        mu = bd.sample("mu", dist.Normal(0, 1))
        if not has_states:
            return bd.observe("y", dist.MultivariateNormal(mu * jnp.ones(24), covariance), Y)
        level = bd.sample("level", dist.Markov(dist.Normal(mu, 2), lambda last: dist.Normal(last, 2), 24))
        return bd.observe("y", dist.Normal(level, 0.3), Y)

    for has_states in (True, False):
        found = scored(walk(has_states), time // 5)
        assert_close(found, of_a_normal_vector(Y, covariance + 1, time // 5))
        assert found.refitted == []


@pytest.mark.parametrize("shape", [(3, 8), (70,)], ids=["short chains", "a long chain"])
def test_hidden_markov_states(shape):
    rng, moves, mu = np.random.default_rng(0), np.array([[0.9, 0.1], [0.2, 0.8]]), midpoints(3, 5, 40)
    y = 4 * (np.cumsum(rng.random(shape) < 0.2, axis=-1) % 2) + rng.normal(0, 0.5, shape)

    @bd.model
    def switching():
        first = dist.Categorical(jnp.full((*shape[:-1], 2), 0.5))
        z = bd.sample("z", dist.Markov(first, lambda last: dist.Categorical(jnp.asarray(moves)[last]), shape[-1]))
        bd.observe("y", dist.Normal(bd.sample("mu", dist.Normal(4, 1)) * z, 0.5), y)

    def forward(series, left_out=None):
        chances, densities = np.full((40, 2), 0.5), stats.norm.pdf(series[:, None, None], np.outer(mu, [0, 1]), 0.5)
        for time, density in enumerate(densities):
            chances = (chances * (1 if time == left_out else density)) @ moves
        return np.log(chances.sum(axis=1))

    chains = np.atleast_2d(y)
    terms = [forward(each) - forward(each, time) for each in chains for time in range(shape[-1])]
    assert_close(scored(switching()), on_a_grid(sum(map(forward, chains)) + stats.norm.logpdf(mu, 4, 1), terms))


def test_a_simplex_for_each_row():
    y = np.array([[5, 1, 4], [0, 3, 7], [2, 2, 6], [8, 0, 2]])

    @bd.model
    def shares():
        bd.observe("y", dist.Multinomial(10, bd.sample("p", dist.Dirichlet(np.array([2.0, 1, 3])), shape=4)), y)

    found = scored(shares())
    np.testing.assert_allclose(found.pointwise, stats.dirichlet_multinomial.logpmf(y, [2, 1, 3], 10), atol=0.02)


@bd.model
def spread_of(y, weights=None):
    bd.observe("y", dist.Normal(0, bd.sample("v", dist.InverseGamma(2, 2)) ** 0.5), y, weights=weights)


@pytest.mark.parametrize("weights", [np.ones(10), np.r_[1:10, 1]], ids=["rows", "weights"])
def test_a_gross_outlier_is_refitted(weights):
    y, shape = np.r_[Y[:9], 30], 2 + (weights.sum() - 1) / 2
    exact = stats.t.logpdf(y, 2 * shape, 0, np.sqrt((2 + (weights @ y**2 - y**2) / 2) / shape))
    found = scored(spread_of(y, weights))
    assert found.refitted == [9]
    np.testing.assert_allclose(found.pointwise[:9], exact[:9], atol=CLOSE)
    assert found.elpd == pytest.approx(weights @ exact, abs=0.8)  # some ten steps, each with an error under 0.1


def test_past_the_limit_on_refits_it_is_a_problem(monkeypatch):
    monkeypatch.setattr(loo_module, "MOST_REFITS", 0)
    with pytest.warns(bd.FitWarning, match=r"unreliable for 1 of 10 rows \(9\)"):
        found = scored(spread_of(np.r_[Y[:9], 30]))
    assert [each.kind for each in found.problems] == ["pareto_k"]
    assert found.pareto_k[9] > 0.7


def test_the_row_that_bounds_a_uniform_is_refitted():
    y = np.r_[np.linspace(0.1, 1, 9), 1.2]

    @bd.model
    def bounded():
        bd.observe("y", dist.Uniform(0, bd.sample("top", dist.Pareto(0.1, 1))), y)

    found = scored(bounded())
    assert found.refitted == [9]
    np.testing.assert_allclose(found.pointwise, np.log(10 / 11 / 1.2 * np.r_[np.ones(9), 1.2**-10]), atol=3 * CLOSE)


def test_frequency_weights_are_repeated_rows():
    values, counts = np.array([0, 1, 2, 3, 9]), np.array([40, 35, 15, 10, 0])

    @bd.model
    def table(values, counts, by_handler=False):
        law = dist.Poisson(bd.sample("rate", dist.Gamma(1, 1)))
        with numpyro.handlers.scale(scale=counts if by_handler else 1):
            bd.observe("y", law, values, weights=None if by_handler else counts)

    rows, total = np.repeat(values, counts), counts @ values
    models = {"weights": table(values, counts), "handler": table(values[:4], counts[:4], True), "rows": table(rows, 1)}
    found = bd.compare(models, criteria=["evidence", "loo"], seed=0)
    each = stats.nbinom.logpmf(rows, 1 + total - rows, 100 / 101)
    evidence = special.gammaln(1 + total) - (1 + total) * np.log(101) - special.gammaln(1 + rows).sum()
    np.testing.assert_allclose(found["log_evidence"], evidence)
    np.testing.assert_allclose(found["elpd_loo"], each.sum(), atol=CLOSE)
    np.testing.assert_allclose(found["elpd_se"], 10 * each.std(), rtol=0.02)
    assert (found["diff_se"] < CLOSE).all()
    for m in (models["weights"], models["handler"]):
        fit = bd.fit(m, seed=0, progress=False)
        assert [step.kernel for step in fit.steps] == [step.kernel for step in bd.plan(models["rows"]).steps]
        assert float(bd.predict(m, fit, seed=0)["y"].mean()) == pytest.approx((1 + total) / 101, abs=0.08)


def test_weights_that_are_not_whole_give_a_weighted_likelihood():
    m = mean_of(Y, weights=np.linspace(0.1, 2, 24))
    exact = stats.norm.logpdf(0.3) + np.linspace(0.1, 2, 24) @ stats.norm.logpdf(Y, 0.3, 1.5)
    assert float(bd.log_density(m)({"mu": 0.3})) == pytest.approx(exact)
    with pytest.raises(bd.ModelError, match="whole"):
        bd.evidence(m)
    with pytest.raises(bd.ModelError, match="not whole numbers"):
        scored(m)


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1, -2, 1], "negative in row 1"), ([1, 1, np.nan], "NaN or infinite in row 2"), ([1, 2], r"has shape \(2,\)")],
)
def test_bad_weights(weights, message):
    with pytest.raises(bd.ModelError, match=message):
        mean_of(Y[:3], weights=weights)


def test_a_by_that_does_not_partition_the_rows():
    @bd.model
    def matches(home, away):
        home, away = bd.index("team", home), bd.index("team", away)
        skill = bd.sample("skill", dist.Normal(0, 1), dims="team")
        bd.observe("y", dist.Normal(skill[home] - skill[away], 1), Y[:3])

    m = matches(list("abc"), list("bca"))
    fit = bd.fit(m, seed=0, progress=False)
    for by, message in [
        ("team", "some rows belong to several levels"),
        ("teem", "not an axis of the model"),
        ([1, 2], r"labels of shape \(2,\), and 'y' has shape \(3,\)"),
        (["a", np.nan, "b"], "no label for row 1 of 'y'"),
        (pd.Series(["a", "b", None], dtype="category"), "no label for row 2 of 'y'"),
        (["a", "a", "a"], "all the rows in one unit"),
        ({"x": [1, 2, 3]}, "for each of the outcomes"),
        (3, "name of an axis, or a label for each row"),
    ]:
        with pytest.raises(bd.ModelError, match=message):
            bd.loo(m, fit, by=by)
    with pytest.raises(bd.ModelError, match="not an axis"):
        bd.compare({"m": m}, by="teem")


def test_paired_differences_cost_no_evidence(monkeypatch):
    monkeypatch.setattr("bayesdsl.comparison.choosing.evidence_sharing", None)
    folds = np.arange(24) % 6
    table = bd.compare({"null": bd.fix(mean_of(Y), mu=0), "free": mean_of(Y)}, by=folds, criteria="loo", seed=0)
    gaps = np.bincount(folds, stats.norm.logpdf(Y, 0, 1.5)) - of_a_normal_vector(Y, 2.25 * np.eye(24) + 1, folds)
    assert list(table) == ["elpd_loo", "elpd_se", "elpd_diff", "diff_se", "note"]
    np.testing.assert_allclose(table["elpd_diff"], [gaps.sum(), 0], atol=2 * CLOSE)
    np.testing.assert_allclose(table["diff_se"], [6**0.5 * gaps.std(), 0], atol=CLOSE)
    reordered = bd.compare({"free": mean_of(Y), "backwards": mean_of(Y[::-1])}, criteria="loo", seed=0)
    assert reordered["diff_se"].max() < CLOSE
    with pytest.raises(bd.ModelError, match="criteria= takes one or more of"):
        bd.compare({"free": mean_of(Y)}, criteria="waic")


def test_held_out_rows_use_the_levels_of_the_fit():
    @bd.model
    def farms(names, y):
        farm = bd.index("farm", names)
        bd.observe("y", dist.Normal(bd.sample("mean", dist.Normal(0, 3), dims="farm")[farm], 1), y)

    fit = bd.fit(farms(list("abc") * 8, Y), seed=0, progress=False)
    found = bd.log_likelihood(farms(list("cbc"), [0.5, 1, 2]), fit, draws=100)
    exact = stats.norm.logpdf([0.5, 1, 2], found["mean"].sel(farm=list("cbc")))
    np.testing.assert_allclose(found.log_likelihood["y"], exact)
    assert exact.shape == (4, 25, 3)
    with pytest.raises(bd.ModelError, match="never seen 'd' on the axis 'farm'"):
        bd.log_likelihood(farms(list("ad"), [0.5, 1]), fit)


def test_the_steps_of_several_vector_series():
    y = Y[:18].reshape(3, 3, 2)

    @bd.model
    def series():
        first = dist.Normal(bd.sample("mu", dist.Normal(0, 1e-9)) + np.zeros((3, 2)), 2).to_event(1)
        bd.observe("y", dist.Markov(first, lambda last: dist.Normal(last / 2, 1).to_event(1), 3), y)

    exact = np.hstack([stats.norm.logpdf(y[:, :1], 0, 2), stats.norm.logpdf(y[:, 1:], y[:, :-1] / 2)])
    np.testing.assert_allclose(scored(series()).pointwise, exact, atol=1e-6)
    np.testing.assert_allclose(scored(series(), list("abc")).pointwise, exact.sum(axis=(1, 2)), atol=1e-6)


def test_copies_cannot_share_the_imputed_cells_of_a_vector():
    @bd.model
    def pairs(weights):
        law = dist.MultivariateNormal(np.zeros(2), np.eye(2))
        bd.observe("y", law, [[1, np.nan], [0, 2]], missing="impute", weights=weights)

    assert "y [2, 2]" in repr(pairs([1, 3]))
    with pytest.raises(bd.ModelError, match="partly missing in row 0, where its weight is above 1"):
        pairs([3, 1])


def test_copies_share_a_latent_variable_only_if_the_rows_are_labelled():
    @bd.model
    def classes(is_labelled):
        row = bd.index("row", list("abc")) if is_labelled else np.arange(3)
        z = bd.sample("z", dist.Bernoulli(0.5), shape=3, dims="row")
        bd.observe("y", dist.Normal(z[row], 1), Y[:3], weights=[1, 4, 2])

    exact = 3 * np.log(0.5) + stats.norm.logpdf(Y[:3], 1) @ [1, 4, 2]
    assert float(bd.log_density(classes(True))({"z": np.ones(3, int)})) == pytest.approx(exact)
    with pytest.raises(bd.ModelError, match="copies of a row would all share that unknown"):
        classes(False)


def test_a_prior_with_a_point_mass_can_be_refitted():
    y = np.r_[Y[:9] / 2, 9]

    @bd.model
    def sparse():
        parts = [dist.Delta(0.0), dist.Normal(0, 1)]
        mu = bd.sample(
            "mu", dist.MixtureGeneral(dist.Categorical(jnp.ones(2) / 2), parts, support=dist.constraints.real)
        )
        bd.observe("y", dist.Normal(mu, bd.sample("v", dist.InverseGamma(2, 2)) ** 0.5), y)

    mu, v = midpoints(-4, 4, 400)[:, None], np.exp(midpoints(-3, 5, 200))

    def evidence(rows):
        given = stats.norm.pdf(rows[:, None, None], np.r_[mu, [[0]]], v**0.5).prod(axis=0)
        return np.r_[0.02 * stats.norm.pdf(mu[:, 0]), 1] @ given @ (v * stats.invgamma.pdf(v, 2, scale=2))

    found = scored(sparse())
    assert found.refitted == [9]
    assert float(found.pointwise[9]) == pytest.approx(np.log(evidence(y) / evidence(y[:9])), abs=4 * CLOSE)


def test_the_statements_of_a_python_loop():
    @bd.model
    def loop():
        mu = bd.sample("mu", dist.Normal(0, 1))
        for k, rows in enumerate(Y.reshape(12, 2)):
            bd.observe(f"y{k}", dist.Normal(bd.sample(f"effect{k}", dist.Normal(mu, 1)), 1), rows)

    pairs = np.arange(24) // 2
    assert_close(scored(loop(), pairs), of_a_normal_vector(Y, 1 + (pairs[:, None] == pairs) + np.eye(24), pairs))


@bd.model
def by_arm(rows, slope=1, weights=None):
    arm = bd.index("arm", rows["arm"])
    rate = bd.sample("rate", dist.Gamma(1, 1), dims="arm")
    bd.observe("y", dist.Poisson(rate[arm * slope]), rows["y"], weights=weights)


ARMS = pd.DataFrame({"arm": list("aab") * 20, "y": np.random.default_rng(0).poisson([1, 1, 3] * 20)})


def test_rows_are_paired_by_their_columns_in_any_order():
    table = ARMS.value_counts().reset_index()
    # Sorted by the outcome alone, the rows seem to be in the same order.
    models = {
        "table": by_arm(table, weights=table["count"]),
        "rows": by_arm(ARMS),
        "pooled": by_arm(ARMS.sample(frac=1, random_state=0).sort_values("y"), 0),
    }
    fits = {label: bd.fit(m, seed=0, progress=False) for label, m in models.items()}

    def exact(group):
        total, size = group.transform("sum"), group.transform("size")
        return stats.nbinom.logpmf(ARMS["y"], 1 + total - ARMS["y"], size / (size + 1))

    own, pooled = exact(ARMS.groupby("arm")["y"]), exact(ARMS.groupby(np.zeros(60))["y"])
    for rival, error in [("rows", 0), ("pooled", 60**0.5 * (own - pooled).std())]:
        found = bd.compare({label: models[label] for label in ("table", rival)}, fits=fits, criteria="loo", seed=0)
        assert found["diff_se"].sum(skipna=False) == pytest.approx(error, abs=CLOSE)
    total, size = (ARMS.groupby("arm")["y"].transform(each) for each in ("sum", "size"))
    p_loo = stats.nbinom.logpmf(ARMS["y"], 1 + total, (size + 1) / (size + 2)).sum() - own.sum()
    assert bd.loo(models["table"], fits["table"]).p_loo == pytest.approx(p_loo, abs=2 * CLOSE)
    with pytest.raises(bd.ModelError, match="same index labels in different orders"):
        bd.loo(models["pooled"], fits["pooled"], by=ARMS["arm"])
    with pytest.raises(bd.ModelError, match="not their fits"):
        bd.compare(fits)
    with pytest.raises(bd.ModelError, match="no 'probability' column"):
        bd.model_average(models, found, fits=fits)


def test_the_biases_of_many_rows_do_not_add_up():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(1000, 1)) + rng.normal(size=(1000, 4))

    @bd.model
    def groups():
        bd.observe("y", dist.Normal(bd.sample("u", dist.Normal(0, 1), shape=(1000, 1)), 1), y)

    exact = stats.norm.logpdf(y, (y.sum(axis=1, keepdims=True) - y) / 4, 1.25**0.5).sum()
    # The noise is about 1, and smoothed weights give a bias of about 4.
    assert scored(groups(), ess=2000).elpd == pytest.approx(exact, abs=2.5)


def test_against_refits_of_a_logistic_model_with_random_intercepts():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6, 8))
    y = rng.random((6, 8)) < special.expit(x + rng.normal(size=(6, 1)))

    @bd.model
    def logistic(x, y):
        effect = bd.sample("effect", dist.Normal(0, bd.sample("tau", dist.HalfNormal(1))), shape=len(x))
        bd.observe("y", dist.Bernoulli(logits=effect[:, None] + bd.sample("b", dist.Normal(0, 2)) * x), y)

    nodes, weights = special.roots_hermitenorm(40)
    exact = []
    for left in range(6):
        refit = bd.fit(logistic(np.delete(x, left, 0), np.delete(y, left, 0)), seed=1, ess=2000, progress=False)
        tau, b = (refit[name].values.reshape(-1, 1, 1) for name in ("tau", "b"))
        chances = special.expit((2 * y[left] - 1) * (tau * nodes[:, None] + b * x[left])).prod(axis=2)
        exact.append(np.log(np.average(chances.mean(axis=0), weights=weights)))
    assert_close(scored(logistic(x, y), by=np.arange(6), ess=2000), exact)
