"""Moves that keep a product of sites: which are found, and that they leave the joint distribution alone."""

import jax.numpy as jnp
import numpy as np
import pytest
from checks import LARGEST_Z
from kernels.joint_distribution import largest_z, plan_given_data, with_wrong_jacobian

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.graph.evaluate import evaluate_on_host
from bayesdsl.kernels.slice import SliceSampler
from bayesdsl.numerics.arrays import float64
from bayesdsl.program.invariances import keeping_products
from bayesdsl.program.moves import CHANCE, POINT, POSITION
from bayesdsl.program.program import Program

PERSONS, ITEMS = 10, 4
PERSON, ITEM = np.divmod(np.delete(np.arange(PERSONS * ITEMS), [3, 17, 18]), ITEMS)


def normal(name, *shape):
    return bd.sample(name, dist.Normal(0.3, 1), shape=shape)


def two_parameter_logit():
    ability = bd.sample("ability", dist.Normal(0, bd.sample("precision", dist.Gamma(3, 3)) ** -0.5), shape=PERSONS)
    slope = bd.sample("slope", dist.Uniform(0.2, 3), shape=ITEMS)
    difficulty = bd.sample("difficulty", dist.Normal(normal("level"), 1), shape=ITEMS)
    bd.sample("y", dist.Bernoulli(logits=slope[ITEM] * (ability[PERSON] - difficulty[ITEM])))


def factors(rank=2):
    mean = normal("scores", PERSONS, rank) @ normal("loadings", ITEMS, rank).T + normal("mean", ITEMS)
    bd.sample("y", dist.Normal(mean, bd.sample("noise", dist.LogNormal(0, 0.3), shape=ITEMS)))


def items_in_one_site():
    item = normal("item", ITEMS, 2)
    bd.sample("y", dist.Bernoulli(logits=jnp.exp(item[:, 0]) * (normal("ability", PERSONS, 1) - item[:, 1])))


def an_observation_an_indicator():
    trait = normal("trait", PERSONS)
    for k in range(3):
        bd.sample(f"y{k}", dist.Normal(normal(f"loading{k}") * trait, 1))


def rates():
    rows, columns = (
        bd.sample(name, dist.Gamma(2, 2), shape=shape) for name, shape in [("u", (PERSONS, 1)), ("v", ITEMS)]
    )
    bd.sample("y", dist.Poisson(rows * columns))


def with_product(mean):
    return lambda: bd.sample("y", dist.Normal(mean(normal("u", PERSONS, 1), normal("v", ITEMS)), 1))


def move_of(function):
    statements = bd.model(function)().statements
    program = Program.of(statements, given=[name for name in statements.sites if name.startswith("y")])
    return program, keeping_products(program, program.given)


@pytest.mark.parametrize(
    ("function", "count", "sites"),
    [
        (two_parameter_logit, 2, {"ability", "slope", "difficulty", "precision", "level"}),
        (factors, 6, {"scores", "loadings", "mean"}),
        (lambda: factors(3), 6, {"scores", "loadings", "mean"}),
        (items_in_one_site, 2, {"item", "ability"}),
        (an_observation_an_indicator, 1, {"trait", "loading0", "loading1", "loading2"}),
        (rates, 1, {"u", "v"}),
    ],
)
def test_each_move_keeps_the_likelihood_and_its_density_is_that_of_the_joint(function, count, sites):
    rng = np.random.default_rng(1)
    with float64():
        program, move = move_of(function)
        before = {
            name: rng.uniform(0.5, 2, site.shape).astype(site.variable.dtype) for name, site in program.sites.items()
        }
        assert (move.repeats, set(move.results)) == (count, sites)
        data = [factor.terms for name, factor in program.factors.items() if name.startswith("y")]
        for k in range(count):
            at = before | {POSITION: k, CHANCE: k / count, POINT: np.array([0.01])}

            def moved(values, at=at):
                return dict(zip(move.results, evaluate_on_host(list(move.results.values()), at | values), strict=True))

            after = moved({})
            np.testing.assert_allclose(evaluate_on_host(data, before | after), evaluate_on_host(data, before))
            columns = [
                np.concatenate([*moved({name: before[name] + step.reshape(before[name].shape)}).values()], axis=None)
                for name in after
                for step in np.eye(before[name].size)
            ]
            log_jacobian = np.linalg.slogdet(columns - np.concatenate([*after.values()], axis=None))[1]
            old, new = (evaluate_on_host([move.density], at | {POINT: np.array([t])})[0] for t in (0, 0.01))
            np.testing.assert_allclose(new - old, program.change(before, after)[0] + log_jacobian, atol=1e-9)


@pytest.mark.parametrize(
    "mean",
    [
        lambda u, v: u * v + u * u,
        lambda u, v: u * v + jnp.where(u > 100, 1.0, 0),
        lambda u, v: u * v + u * jnp.exp(-1000 * normal("decay", ITEMS)),
        lambda u, v: u * normal("scale") + v,
    ],
)
def test_no_move_scales_a_site_that_the_likelihood_also_reads_in_another_way(mean):
    with float64():
        assert move_of(with_product(mean))[1] is None


@pytest.mark.slow
def test_the_moves_keep_the_joint_distribution_and_a_wrong_jacobian_does_not():
    model = bd.model(two_parameter_logit)()
    with float64():
        sampler = SliceSampler(move_of(two_parameter_logit)[1])
        faulty = with_wrong_jacobian(sampler)
    assert largest_z(model, [sampler])[0] < LARGEST_Z < largest_z(model, [faulty])[0]


@pytest.mark.slow
def test_a_factor_analysis_keeps_the_joint_distribution():
    model = bd.model(factors)()
    steps = [step for step in plan_given_data(model) if step.kind == "gaussian"]
    assert {name for step in steps for name in step.sites} == {"scores", "loadings", "mean"}
    assert any("keeping their products" in step.kernel for step in steps)
    assert largest_z(model, [step.transition for step in steps])[0] < LARGEST_Z
