"""Discrete unknowns are summed out to the density that listing all their values gives, and are drawn to match it."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import LARGEST_Z, assert_mean
from scipy import special, stats

import bayesdsl as bd
from bayesdsl import dist, thresholds
from bayesdsl.graph.evaluate import evaluate_on_host
from bayesdsl.numerics.arrays import float64
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.labelling import with_labels
from bayesdsl.program.program import Program
from bayesdsl.program.summing import Summation

POINT = {"a": np.array(0.35), "b": np.array(0.6)}
CAUGHT = np.array([[0, 1, 0], [0, 0, 0], [0, 1, 0]])
COUNTS = np.array([[2, 3, 0], [0, 0, 0], [5, 1, 4], [3, 0, 2]])
DRAWS = 20_000


def chances():
    return bd.sample("a", dist.Beta(2.0, 2.0)), bd.sample("b", dist.Beta(2.0, 3.0))


def occupancy():
    (a, b), wind = chances(), np.linspace(-1, 1, 9).reshape(3, 3)
    z = bd.sample("z", dist.Bernoulli(a), shape=3)
    bd.observe("y", dist.Bernoulli(z[:, None] * jax.nn.sigmoid(b + wind)), CAUGHT, where=wind < 0.9)


def entry_by_a_loop():
    """An animal enters only once, so each state reads all those before it."""
    (a, b), alive = chances(), [np.zeros(3)]
    for t in range(3):
        waiting = jnp.prod(1 - jnp.stack(alive), axis=0)
        alive.append(bd.sample(f"z{t}", dist.Bernoulli(a * alive[-1] + b / 2 * waiting)))
    bd.observe("y", dist.Bernoulli(b * jnp.stack(alive[1:], 1)), CAUGHT)


def markov_chains():
    a, b = chances()
    chain = dist.Markov(dist.Bernoulli(a).expand([2]), lambda z: dist.Bernoulli(jnp.where(z, a, b)), 6)
    bd.observe("y", dist.Poisson(b + 2 * bd.sample("z", chain)), COUNTS.reshape(2, 6))


def classes_of_ragged_rows():
    a, b = chances()
    table = jnp.array([[a, 1 - a], [b, 1 - b], [0.0, 1.0]])
    z = bd.sample("z", dist.Categorical(jnp.array([a / 2, 0.5, 0.5 - a / 2])), shape=4)
    bd.observe("y", dist.Categorical(table[z[np.array([0, 0, 0, 1, 3])]]), np.array([1, 0, 1, 1, 1]))


def a_bound_that_is_unknown():
    a, b = chances()
    n = bd.sample("n", dist.DiscreteUniform(1, 3), shape=2)
    bd.observe("y", dist.Binomial(bd.sample("k", dist.Binomial(n, a)), b), np.array([2, 0]))


def a_switch_that_all_rows_share():
    a, b = chances()
    on, z = bd.sample("on", dist.Bernoulli(0.3)), bd.sample("z", dist.Bernoulli(a), shape=4)
    bd.observe("y", dist.Normal(on * z + z.sum(), b), np.array([1.5, 2.0, 3.0, 2.5]))


def summed(model):
    """The log density at `POINT` once the discrete sites are summed out, and many draws of them there."""
    with float64():
        rewrite = Summation(Program.of(model.statements)).rewrite
        terms = evaluate_on_host([factor.terms for factor in rewrite.program.factors.values()], POINT)
        draw = jax.vmap(lambda number: rewrite.after[0].draw(POINT, RandomStream(np.uint64(1)).at(number)))
        return sum(each.sum() for each in terms), jax.tree.map(np.asarray, jax.jit(draw)(np.arange(DRAWS)))


def assert_frequencies(drawn, probabilities):
    """Of whole numbers, with the rarest taken together."""
    seen, is_rare = np.bincount(drawn, minlength=probabilities.size), probabilities * DRAWS < 20
    assert not seen[probabilities == 0].any()
    seen, expected = (np.r_[each[~is_rare], each[is_rare].sum()] for each in (seen, DRAWS * probabilities))
    assert (np.abs(seen - expected) <= LARGEST_Z * np.sqrt(expected + 1)).all()


@pytest.mark.parametrize(
    ("function", "most_paths"),
    [
        (occupancy, 256),
        (entry_by_a_loop, 256),
        (entry_by_a_loop, 1),
        (markov_chains, 256),
        (classes_of_ragged_rows, 256),
        (a_bound_that_is_unknown, 256),
        (a_switch_that_all_rows_share, 256),
    ],
)
def test_finite_sites_against_a_list_of_all_their_values(function, most_paths, monkeypatch):
    monkeypatch.setattr(thresholds, "MOST_PATHS", most_paths)
    model = bd.model(function)()
    density, drawn = summed(model)
    program = Program.of(model.statements)
    low, high = (
        np.concatenate([np.broadcast_to(program.ranges[name][k], x.shape[1:]) for name, x in drawn.items()], None)
        for k in (0, 1)
    )
    listed = np.array(list(itertools.product(*map(np.arange, low, high + 1))), int)
    parts = np.split(listed, np.cumsum([x[0].size for x in drawn.values()]), axis=1)
    values = {name: part.reshape(-1, *drawn[name].shape[1:]) for name, part in zip(drawn, parts, strict=False)}
    with float64():
        joint = np.asarray(jax.jit(jax.vmap(lambda own: bd.log_density(model)(POINT | own)))(values))
    assert density == pytest.approx(special.logsumexp(joint), abs=1e-9)
    digits = (np.hstack([x.reshape(DRAWS, -1) for x in drawn.values()]) - low).astype(int)
    assert_frequencies(np.ravel_multi_index(tuple(digits.T), (high - low + 1).astype(int)), special.softmax(joint))


@pytest.mark.parametrize(
    ("prior", "law"),
    [
        (lambda a: dist.Poisson(20 * a), stats.poisson(7.0)),
        (lambda a: dist.Poisson(4000 * a), stats.poisson(1400.0)),
        (lambda a: dist.NegativeBinomial2(20 * a, 1.5), stats.nbinom(1.5, 1.5 / 8.5)),
    ],
)
def test_a_count_with_no_bound_against_a_long_sum(prior, law):
    effort = np.array([0.5, 1.0, 0.2]) * 7 / law.mean()
    was_visited = np.arange(12).reshape(4, 3) != 7

    def model():
        a, b = chances()
        bd.observe(
            "y", dist.Binomial(bd.sample("N", prior(a), shape=4)[:, None], b * effort), COUNTS, where=was_visited
        )

    density, drawn = summed(bd.model(model)())
    n = np.arange(3000)
    seen = np.where(was_visited, stats.binom.logpmf(COUNTS, n[:, None, None], 0.6 * effort), 0)
    joint = law.logpmf(n) + seen.sum(axis=-1).T
    priors = stats.beta.logpdf(0.35, 2, 2) + stats.beta.logpdf(0.6, 2, 3)
    assert density == pytest.approx(priors + special.logsumexp(joint, axis=1).sum(), abs=1e-8)
    for site in range(4):
        assert_frequencies(drawn["N"][:, site], special.softmax(joint[site]))


def test_equal_histories_are_summed_once():
    step = bd.plan(bd.model(entry_by_a_loop)()).steps[-1]
    assert (step.kind, step.sites) == ("summed_out", ("z0", "z1", "z2"))
    assert "3 units merged into 2" in step.reason


def test_many_probabilities_of_hidden_events_follow_the_gradient():
    @bd.model
    def classes(items):
        p = bd.sample("p", dist.Beta(1.0, 1.0), shape=(2, items))
        bd.observe("y", dist.Bernoulli(p[bd.sample("z", dist.Bernoulli(0.3), shape=300)]), np.eye(300, items))

    assert [bd.plan(classes(items)).steps[0].transition.main.follows_gradient for items in (2, 3)] == [False, True]


def test_each_way_has_the_other_as_an_alternative():
    first = bd.plan(bd.model(occupancy)())
    (other,) = (each.build() for each in first.alternatives if each.kind == "unsummed")
    assert (first.steps[-1].kind, other.steps[0].kind) == ("summed_out", "enumeration")
    first = bd.plan(bd.model(a_switch_that_all_rows_share)())
    (other,) = (each.build() for each in first.alternatives if each.kind == "summed")
    assert (first.steps[0].kind, other.steps[-1].kind) == ("enumeration", "summed_out")


ROWS = np.random.default_rng(0).normal(size=(12, 2))
COMPONENTS = {
    "Normal": (lambda m, z: dist.Normal(m[z], jnp.array([1.0, 2.0, 0.5])[z]), ROWS[:, 0]),
    "regressions": (lambda m, z: dist.Normal(m[z] * (ROWS[:, 1:] if z is ... else ROWS[:, 1]), 1.0), ROWS[:, 0]),
    "vectors": (lambda m, z: dist.MultivariateNormal(m[z][:, None] * np.ones(2), np.eye(2) + 0.5), ROWS),
    "columns": (lambda m, z: dist.Normal(m[z][:, None] * np.array([1.0, 2.0]), 1.0).to_event(1), ROWS),
    "not conjugate": (lambda m, z: dist.Normal(0.0, jnp.exp(m[z])), ROWS[:, 0]),
    "counts": (lambda m, z: dist.Poisson(jnp.exp(m[z])), COUNTS.ravel()),
}


@pytest.mark.parametrize("case", COMPONENTS)
def test_a_mixture_gets_the_density_and_the_plan_of_its_explicit_labels(case):
    component, y = COMPONENTS[case]

    @bd.model
    def mixture(is_explicit):
        chooser = dist.Categorical(bd.sample("w", dist.Dirichlet(np.ones(3))))
        m = bd.sample("m", dist.Normal(0.0, 1.0), shape=3)
        if is_explicit:
            bd.observe("y", component(m, bd.sample("y (label)", chooser, shape=12)), y, where=np.arange(12) != 3)
        else:
            bd.observe("y", dist.MixtureSameFamily(chooser, component(m, ...)), y, where=np.arange(12) != 3)

    point = {"w": np.array([0.2, 0.3, 0.5]), "m": np.array([-1.0, 0.3, 1.0]), "y (label)": np.arange(12) % 3}
    with float64():
        terms = [factor.terms for factor in with_labels(Program.of(mixture(False).statements)).factors.values()]
        density = sum(each.sum() for each in evaluate_on_host(terms, point))
        assert density == pytest.approx(float(bd.log_density(mixture(True))(point)))
    hidden, explicit = (
        {step.sites: step.kernel for step in bd.plan(mixture(each)).steps if step.kind != "summed_out"}
        for each in (False, True)
    )
    assert hidden == explicit
    assert (("y (label)",) in hidden) == (case not in ("not conjugate", "counts"))


@pytest.mark.slow
def test_counts_pass_the_end_of_their_sum(monkeypatch):
    monkeypatch.setattr(thresholds, "SPARE_COUNTS", 0)
    detections = np.array([0, 1, 1, 3])

    @bd.model
    def royle_nichols():
        n = bd.sample("n", dist.Poisson(bd.sample("mean", dist.Gamma(4.0, 1.0))), shape=4)
        bd.observe("y", dist.Binomial(4, 1 - 0.9**n), detections)

    fit = bd.fit(royle_nichols(), seed=0, ess=4000)
    mean, n = np.linspace(0.01, 25, 1000), np.arange(80)
    joint = stats.poisson.pmf(n, mean[:, None, None]) * stats.binom.pmf(detections[:, None], 4, 1 - 0.9**n)
    weights = stats.gamma.pdf(mean, 4) * joint.sum(axis=-1).prod(axis=1)
    beyond = weights @ (joint[..., 7:].sum(axis=-1) / joint.sum(axis=-1)) / weights.sum()
    assert "up to 7 joint values" in fit.steps[1].kernel
    assert 0.2 < beyond[-1] < 0.5
    assert_mean(fit["n"] > 6, beyond)
    assert_mean(fit["mean"], weights @ mean / weights.sum())
