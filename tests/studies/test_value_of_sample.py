"""The value of a study against closed forms and sums over its outcomes."""

import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
import xarray as xr
from checks import LARGEST_Z
from scipy import special, stats

import bayesdsl as bd
from bayesdsl import dist

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)


def linear_gain(mean, sd):
    return sd * stats.norm.pdf(mean / sd) - abs(mean) * stats.norm.cdf(-abs(mean) / sd)


def adopt(draw, go):
    return -go * draw["effect"]


def assert_close(found, expected):
    assert abs(found.value - expected) <= LARGEST_Z * found.mcse, f"{found}; not {expected}"
    assert found.mcse < 0.06 * found.evpi


@bd.model
def trial(rows, y=None):
    bd.observe("y", dist.Normal(bd.sample("effect", dist.Flat()), 2), y, shape=rows)


@pytest.fixture(scope="module")
def fit():
    return bd.fit(trial(4, [0.5, -1, 1.2, 0.5]), seed=0, draws=1000)  # Normal(0.3, 1)


@pytest.mark.parametrize("rows", [1, 10, 1000])
def test_a_normal_mean(fit, rows):
    found = bd.value_of_sample(trial(rows), fit, adopt, {"keep": 0, "adopt": 1}, seed=0)
    assert_close(found, linear_gain(0.3, (rows / (rows + 4)) ** 0.5))


def test_a_numpyro_model_and_anyones_draws():
    def successes(trials, y=None):
        numpyro.sample("y", dist.Binomial(trials, numpyro.sample("p", dist.Beta(1, 1))), obs=y)

    counts = np.arange(21)
    gains = np.maximum((3 + counts) / 30 - 0.35, 0) @ stats.betabinom(20, 3, 7).pmf(counts)
    draws = {"p": RNG.beta(3, 7, 8000)}
    assert_close(
        bd.value_of_sample(bd.model(successes)(20), draws, lambda d, go: go * (0.35 - d["p"]), [0, 1], seed=0), gains
    )


def test_new_groups_are_drawn_from_the_hierarchy(fit):
    @bd.model
    def centres():
        centre = bd.sample("centre", dist.Normal(bd.sample("effect", dist.Flat()), 1.5), shape=8)
        bd.observe("y", dist.Normal(centre[:, None], 1), None, shape=(8, 25))

    noise = (1.5**2 + 1 / 25) / 8
    assert_close(bd.value_of_sample(centres(), fit, adopt, [0, 1], seed=0), linear_gain(0.3, (1 + noise) ** -0.5))


def test_a_large_study_of_many_unknowns():
    @bd.model
    def arms():
        bd.observe("y", dist.Normal(bd.sample("effect", dist.Flat(), shape=6), 0.3))

    draws = {"effect": bd.as_draws(RNG.normal(size=(8000, 6)), chains=False)}
    found = bd.value_of_sample(arms(), draws, lambda draw, arm: -draw["effect"][arm], range(6), seed=0)
    assert_close(found, 1.26720636 / 1.09**0.5)  # the mean of the largest of six normals


def test_a_support_that_moves():
    @bd.model
    def below():
        bd.observe("y", dist.Uniform(0, bd.sample("top", dist.Flat())))

    # With top 1 or 2 alike, only y > 1 shows anything, and it has probability 1/4.
    found = bd.value_of_sample(
        below(), {"top": RNG.choice([1.0, 2.0], 8000)}, lambda d, a: d["top"] != a, [1, 2], seed=0
    )
    assert_close(found, 0.25)


def test_refusals(fit):
    @bd.model
    def with_spread(y=None):
        bd.observe("y", dist.Normal(bd.sample("effect", dist.Normal(0, 1)), bd.sample("sd", dist.Exponential(1))), y)

    with pytest.raises(bd.ModelError, match="no outcome to simulate"):
        bd.value_of_sample(trial(2, [1.0, 2.0]), fit, adopt, [0, 1])
    with pytest.raises(bd.ModelError, match="the fit has none of them"):
        bd.value_of_sample(trial(2), {"other": np.zeros(500)}, adopt, [0, 1])
    partial = bd.fit(with_spread([0.1, 0.9, -0.4]), seed=0, keep=["effect"])
    with pytest.raises(bd.ModelError, match=r"'sd'.*keep="):
        bd.value_of_sample(with_spread(), partial, adopt, [0, 1])


GRID = np.linspace(-1.4, 1.6, 151)
EFFECT = {"effect": RNG.normal(0.1, 0.3, 2000)}
ARM = np.arange(2)


def worth(likelihood):
    """Of a study whose outcomes are few, from their chances as (effect on the grid, ...), for `EFFECT` and `adopt`."""
    weights = special.softmax(stats.norm.logpdf(GRID, 0.1, 0.3))
    return np.maximum(-np.tensordot(weights * GRID, likelihood, 1), 0).sum()


def value(study):
    m = bd.model(lambda: study(bd.sample("effect", dist.Flat())))()
    return bd.value_of_sample(m, EFFECT, adopt, [0, 1], seed=0)


@pytest.mark.parametrize(("vague", "centres"), [(1e6, 1), (100, 40)])
def test_vague_baselines(vague, centres):
    def study(effect):
        base = bd.sample("base", dist.Normal(0, vague), shape=(centres, 1))
        bd.observe("y", dist.Normal(base + effect * ARM, 0.2 * centres**0.5))

    assert_close(value(study), linear_gain(0.1, 0.09 / (0.09 + 0.08) ** 0.5))


def test_a_vague_baseline_for_counts():
    def study(effect, vague=5):
        bd.observe("y", dist.Binomial(60, logits=bd.sample("base", dist.Normal(0, vague)) + effect * ARM))

    bases, counts = np.linspace(-25, 25, 501), np.arange(61)[:, None]
    control = stats.binom.pmf(counts, 60, special.expit(bases)) * special.softmax(stats.norm.logpdf(bases, 0, 5))
    chances = np.array([control @ stats.binom.pmf(counts, 60, special.expit(bases + each)).T for each in GRID])
    assert_close(value(study), worth(chances))
    with pytest.warns(bd.FitWarning, match="certain to come out one way"):
        value(lambda effect: study(effect, 100))
    with pytest.raises(bd.ModelError, match="counts overflow"):
        value(lambda effect: bd.observe("y", dist.Poisson(jnp.exp(bd.sample("base", dist.Normal(0, 100)) + effect))))


def test_rows_with_labels_of_their_own():
    def study(effect):
        is_lost = bd.sample("is_lost", dist.Bernoulli(0.25), shape=16)
        bd.observe("y", dist.Normal(effect + 100 * is_lost, 1))

    kept = np.arange(1, 17)
    assert_close(value(study), stats.binom.pmf(kept, 16, 0.75) @ linear_gain(0.1, 0.09 / (0.09 + 1 / kept) ** 0.5))


def test_a_study_that_ends_early_is_censored():
    # All that is seen of a count is whether it is 0.
    found = value(lambda effect: bd.observe("y", dist.Poisson(3 * jnp.exp(effect)), shape=20, censored=(1, None)))
    assert_close(found, worth(stats.binom.pmf(np.arange(21), 20, np.exp(-3 * np.exp(GRID))[:, None])))


@bd.model
def by_row(patients):
    rate = bd.sample("rate", dist.Beta(1, 1), shape=len(patients))
    bd.deterministic("lead", rate[1] - rate[0])
    bd.observe("cured", dist.Binomial(patients, rate))


@bd.model
def by_label(arm, patients):
    arm = bd.index("arm", arm)
    bd.observe("cured", dist.Binomial(patients, bd.sample("rate", dist.Beta(1, 1), dims="arm")[arm]))


RATES = xr.DataArray(RNG.beta([12, 3], [10, 2], (2000, 2)), {"arm": ["old", "new"]}, ("draw", "arm"))
ARMS = {"rate": RATES, "lead": RATES.sel(arm="new") - RATES.sel(arm="old")}


def switch(draw, go):
    return -go * (draw["rate"][1] - draw["rate"][0])


def worth_of_arms(old, new):
    first, second = np.arange(old + 1), np.arange(new + 1)
    chances = np.outer(stats.betabinom.pmf(first, old, 12, 10), stats.betabinom.pmf(second, new, 3, 2))
    return (chances * np.maximum.outer((12 + first) / (22 + old), (3 + second) / (5 + new))).sum() - 3 / 5


def test_the_arms_of_a_study_are_those_of_the_fit():
    expected = worth_of_arms(2, 40)
    assert_close(bd.value_of_sample(by_row([2, 40]), ARMS, switch, [0, 1], seed=0), expected)
    assert_close(bd.value_of_sample(by_row([2, 40]), ARMS, lambda d, go: -go * d["lead"], [0, 1], seed=0), expected)
    assert_close(bd.value_of_sample(by_label(["new", "old"], [40, 2]), ARMS, switch, [0, 1], seed=0), expected)


def test_a_study_that_may_be_about_other_things_is_refused():
    with pytest.raises(bd.ModelError, match="never seen 'neww' on the axis 'arm'"):
        bd.value_of_sample(by_label(["neww", "old"], [40, 2]), ARMS, switch, [0, 1])
    with pytest.raises(bd.ModelError, match="which elements the study is about"):
        bd.value_of_sample(by_row([5, 5, 5]), ARMS, switch, [0, 1])
    with pytest.raises(bd.ModelError, match="whether the study's rows are the fitted ones"):
        bd.value_of_sample(by_row([5, 5]), ARMS | EFFECT, adopt, [0, 1])
    renamed = bd.model(
        lambda: bd.observe("y", dist.Normal(bd.sample("mu", dist.Normal()), bd.sample("sd", dist.Flat())))
    )
    with pytest.raises(bd.ModelError, match="The fit has no site 'mu'"):
        bd.value_of_sample(renamed(), EFFECT | {"sd": np.ones(2000)}, adopt, [0, 1])
    third = by_label(["third", "old"], [40, 20])
    assert_close(bd.value_of_sample(third, ARMS, switch, [0, 1], new_levels="sample", seed=0), worth_of_arms(20, 0))


def test_a_vague_baseline_that_is_positive_and_bounds_another():
    def study(effect):
        low = bd.sample("low", dist.Exponential(1e-3))
        base = bd.sample("base", dist.Uniform(low, low + 1000))
        bd.observe("y", dist.Normal(base + effect * ARM, 0.2))

    assert_close(value(study), linear_gain(0.1, 0.09 / (0.09 + 0.08) ** 0.5))
