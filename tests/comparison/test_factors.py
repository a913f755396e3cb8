"""Bayes factors against worked answers and closed forms."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from checks import LARGEST_Z
from scipy import integrate, special, stats

import bayesdsl as bd
from bayesdsl import dist

X = np.array([1.2, -0.4, 2.3, 0.9, 1.7, 0.1, 3.1, 1.4])


@bd.model
def mean_of(average, rows, prior=lambda: dist.Normal(0, 1)):
    bd.observe("average", dist.Normal(bd.sample("t", prior()), rows**-0.5), average)


@pytest.mark.parametrize(("rows", "expected"), [(1, 0.5412757587), (100, 1.500469532), (10_000, 14.65251868)])
def test_lindleys_paradox(rows, expected):
    m = mean_of(1.96 / rows**0.5, rows)
    found = bd.bayes_factor(bd.fix(m, t=0), against=m)
    assert (found.method, found.mcse, found.value) == ("exact", 0, pytest.approx(expected, rel=1e-8))


@pytest.mark.parametrize("z", [5, 37, 80])
def test_extreme_factors_are_as_good_as_others(z):
    m = mean_of(z / 10, 100, lambda: dist.Uniform(-100, 100))
    found = bd.bayes_factor(bd.fix(m, t=0), against=m, seed=0)
    assert abs(found.log - stats.norm.logpdf(z / 10, 0, 0.1) - np.log(200)) < LARGEST_Z * found.mcse < 0.1
    assert "inf" not in repr(found)


@pytest.mark.slow
def test_one_sided_and_interval_hypotheses():
    m = mean_of(1.2, 1, lambda: dist.Normal(0.5, 2))
    found = bd.bayes_factor(bd.restrict(m, t=(None, 0)), against=bd.restrict(m, t=(0, None)), seed=0)
    assert (found.method, found.value) == ("exact", pytest.approx(0.1995747733, rel=1e-8))
    far = bd.bayes_factor(bd.restrict(mean_of(3.8, 100), t=(-0.1, 0.1)), against=mean_of(3.8, 100), seed=0)
    expected = stats.norm.logcdf(0.1, 380 / 101, 101**-0.5) - np.log(2 * stats.norm.cdf(0.1) - 1)
    assert (far.method, far.log) == ("exact", pytest.approx(expected, rel=1e-8))
    with pytest.raises(bd.ModelError, match="needs a proper prior"):
        bd.restrict(mean_of(1.2, 1, dist.Flat), t=(0, None))


def test_a_binomial_point_null():
    m = bd.model(lambda: bd.observe("x", dist.Binomial(20, bd.sample("p", dist.Beta(1, 1))), 15))()
    assert bd.bayes_factor(bd.fix(m, p=0.5), against=m).value == pytest.approx(0.3105010986, rel=1e-8)


@bd.model
def vague(x, log_scale=False):
    sd = jnp.exp(bd.sample("log_sd", dist.Flat())) if log_scale else bd.sample("sd", dist.LogFlat())
    bd.observe("x", dist.Normal(bd.sample("mu", dist.Flat()), sd), x)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"method": "intrinsic"}, 6.051784372),
        ({"method": "intrinsic", "average": "geometric"}, 3.545196591),
        ({"method": "intrinsic", "average": "median"}, 2.818678386),
        ({"method": "intrinsic", "training": [0, 1]}, 12.64762846),
        ({"method": "fractional"}, 4.816114302),
    ],
)
def test_factors_under_improper_priors(options, expected):
    found = bd.bayes_factor(vague(X), against=bd.fix(vague(X), mu=0), **options)
    assert (found.value, found.mcse, found.training_size) == (pytest.approx(expected, rel=1e-7), 0, 2)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fractional", "intrinsic"])
def test_frequency_weights_train_as_the_rows_written_out(method):
    @bd.model
    def table(x, counts):
        bd.observe("x", dist.Normal(bd.sample("mu", dist.Flat()), bd.sample("sd", dist.LogFlat())), x, weights=counts)

    counts = np.arange(8) % 3
    models = table(X, counts), vague(X.repeat(counts))
    weighted, written_out = (bd.bayes_factor(m, against=bd.fix(m, mu=0), method=method) for m in models)
    assert weighted.log == pytest.approx(written_out.log, rel=1e-7)


def test_the_larger_model_goes_on_top_in_any_parametrisation():
    m = vague(X, log_scale=True)
    assert bd.bayes_factor(bd.fix(m, mu=0), against=m, method="intrinsic").value == pytest.approx(
        1 / 6.051784372, rel=1e-7
    )


def test_a_flat_variance_takes_three_rows_to_train():
    flat = dist.Flat(dist.constraints.positive)
    m = bd.model(lambda: bd.observe("x", dist.Normal(0, bd.sample("v", flat) ** 0.5), X))()

    def log_ratio(x):
        shape, rate = len(x) / 2 - 1, np.square(x).sum() / 2
        return special.gammaln(shape) - shape * np.log(rate) + rate

    expected = np.mean([np.exp(log_ratio(X) - log_ratio(each)) for each in itertools.combinations(X, 3)])
    found = bd.bayes_factor(m, against=bd.fix(m, v=1), method="intrinsic")
    assert (found.training_size, found.value) == (3, pytest.approx(expected))


@bd.model
def regression(design, y):
    bd.observe(
        "y",
        dist.Normal(design @ bd.sample("b", dist.Flat(), shape=design.shape[1]), bd.sample("sd", dist.LogFlat())),
        y,
    )


def log_integral(design, y):
    freedom, squares = len(y) - design.shape[1], ((y - design @ np.linalg.lstsq(design, y)[0]) ** 2).sum()
    return (
        special.gammaln(freedom / 2)
        - np.linalg.slogdet(design.T @ design)[1] / 2
        - freedom / 2 * np.log(np.pi * squares)
    )


@pytest.mark.slow
def test_a_fraction_of_ones_own():
    x, y = np.arange(-3.5, 4)[:, None], [-1.6, -1.9, 0.4, 0.2, 1.9, 1.7, 3.6, 3.5]
    line, parabola = (regression(x ** np.arange(k), y) for k in (2, 3))
    found = bd.bayes_factor(parabola, against=line, method="fractional", fraction=0.5)
    assert found.log == pytest.approx(-5.612204759 + 4.648218148, rel=1e-7)
    with pytest.raises(bd.ModelError, match="too little"):
        bd.bayes_factor(parabola, against=line, method="fractional", fraction=0.3)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "unit"), [(12, 1), (12, 1e6), (60, 1e-4)])
def test_singular_sets_are_skipped_many_are_sampled_and_units_do_not_matter(rows, unit):
    rng = np.random.default_rng(0)
    design = np.c_[np.ones(rows), rng.integers(3, size=rows)]
    y = design @ [1, 0.5] + rng.normal(size=rows)
    sets = [list(each) for each in itertools.combinations(range(rows), 3) if np.ptp(design[each, 1])]

    def log_ratio(some):
        return log_integral(design[some], y[some]) - log_integral(design[some, :1], y[some])

    expected = log_ratio(slice(None)) + np.log(np.mean(np.exp([-log_ratio(each) for each in sets])))
    found = bd.bayes_factor(
        regression(design * [1, unit], y), against=regression(design[:, :1], y), method="intrinsic", seed=0
    )
    assert abs(found.log - expected) <= LARGEST_Z * found.mcse + 1e-7
    assert found.training_size == 3
    assert found.training_sets == len(sets) if rows == 12 else 0 < found.mcse <= 0.02


@pytest.mark.slow
def test_training_sets_with_no_closed_form():
    m = bd.model(lambda: bd.observe("x", dist.Logistic(bd.sample("mu", dist.Flat()), 1), X))()
    whole = integrate.quad(lambda mu: np.exp((stats.logistic.logpdf(X, mu) - stats.logistic.logpdf(X)).sum()), -9, 9)[0]
    found = bd.bayes_factor(m, against=bd.fix(m, mu=0), method="intrinsic", seed=0)
    assert found.training_size == 1
    assert abs(found.log - np.log(whole * stats.logistic.pdf(X).mean())) < LARGEST_Z * found.mcse < 0.1


@pytest.mark.slow
def test_a_fractional_factor_with_no_closed_form():
    m = bd.model(lambda: bd.observe("x", dist.Logistic(bd.sample("mu", dist.Flat()), 1), X))()

    def over_the_null(power):
        mass = integrate.quad(lambda mu: np.exp(power * stats.logistic.logpdf(X, mu).sum()), -30, 30, epsabs=0)[0]
        return np.log(mass) - power * stats.logistic.logpdf(X).sum()

    found = bd.bayes_factor(m, against=bd.fix(m, mu=0), method="fractional", fraction=0.25, seed=0)
    assert abs(found.log - over_the_null(1) + over_the_null(0.25)) < LARGEST_Z * found.mcse < 0.1


@pytest.mark.parametrize(
    ("other", "options", "words"),
    [
        (lambda: mean_of(2.5, 1), {}, "different data"),
        (lambda: mean_of(2, 1, dist.Flat), {}, "'t'.*improper"),
        (lambda: bd.model(lambda: bd.observe("k", dist.Poisson(1), 2))(), {}, "a probability and the other a density"),
        (lambda: mean_of(2, 1), {"fraction": 0.5}, "goes with method='fractional'"),
        (lambda: mean_of(2, 1), {"method": "intrinsic", "training": [3]}, "rows 0 to 0"),
    ],
)
def test_refusals(other, options, words):
    with pytest.raises(bd.ModelError, match=words):
        bd.bayes_factor(mean_of(2, 1), against=other(), **options)


def test_a_null_that_the_data_rule_out_has_no_evidence():
    @bd.model
    def tosses():
        bd.observe("heads", dist.Binomial(20, bd.sample("p", dist.Beta(1, 1))), 7)

    never, always = bd.fix(tosses(), p=0.0), bd.fix(tosses(), p=1.0)
    assert "-inf" in str(bd.evidence(never))
    assert str(bd.bayes_factor(tosses(), against=never)).startswith("Bayes factor: inf")
    with pytest.raises(bd.ModelError, match="impossible under both"):
        bd.bayes_factor(always, against=never)


def test_cells_censored_at_other_bounds_are_other_data():
    @bd.model
    def lives(last_seen):
        law = dist.Exponential(bd.sample("rate", dist.Gamma(2, 2)))
        bd.observe("life", law, [0.5, np.nan], censored=(last_seen, None))

    with pytest.raises(bd.ModelError, match="censored at different bounds"):
        bd.bayes_factor(lives(2.0), against=lives(3.0))


@pytest.mark.slow
@pytest.mark.parametrize(("origin", "unit", "level"), [(1e7, 1, 0), (1e9, 86_400, 1e8)])
def test_an_intrinsic_factor_ignores_the_origin(origin, unit, level):
    @bd.model
    def line(t, y):
        a, b = bd.sample("a", dist.Flat()), bd.sample("b", dist.Flat())
        bd.observe("y", dist.Normal(a + b * t, bd.sample("s", dist.LogFlat())), y)

    def log_mass(design, y):
        half = (len(y) - design.shape[1]) / 2
        squares = np.linalg.lstsq(design, y)[1][0]
        return special.gammaln(half) - half * np.log(np.pi * squares) - np.linalg.slogdet(design.T @ design)[1] / 2

    t, y = np.arange(8.0), X + 0.013 * np.arange(8) ** 2
    design = np.c_[np.ones(8), t]
    sets = [list(range(8)), *map(list, itertools.combinations(range(8), 3))]
    whole, *trained = (log_mass(design[rows], y[rows]) - log_mass(design[rows, :1], y[rows]) for rows in sets)
    m = line(origin + unit * t, y + level)
    found = bd.bayes_factor(m, against=bd.fix(m, b=0), method="intrinsic", seed=0)
    assert (found.training_size, found.training_sets) == (3, 56)
    expected = whole + np.log(np.mean(np.exp(-np.array(trained))))
    assert found.log == pytest.approx(expected, abs=1e-4 + LARGEST_Z * found.mcse)
