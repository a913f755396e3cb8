"""Chains that are written with NumPyro's `scan` or `GaussianRandomWalk`, and tables with several indices."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
import pytest
from checks import step_for
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import log_density
from numpyro.ops.indexing import Vindex
from scipy import stats
from scipy.special import logsumexp

import bayesdsl as bd
from bayesdsl.graph.evaluate import evaluate_on_host
from bayesdsl.numerics.arrays import float64
from bayesdsl.program.initialize import StartFinder
from bayesdsl.program.marginalize import sum_chains
from bayesdsl.program.program import Program

REALS = np.array([0.3, -1.1, 0.8, 2.0, 1.4])
HITS = np.array([[1, 0, 0], [0, 1, 0], [1, 1, 0], [0, 0, 1]])


def table(name, *shape):
    return sample(name, nd.Dirichlet(np.ones(shape)).to_event(len(shape) - 1))


def hidden_states(reverse=False):
    moves, means = table("moves", 3, 3), sample("means", nd.Normal(np.arange(3.0), 1))

    def step(previous, seen):
        state = sample("state", nd.Categorical(moves[previous]))
        sample("y", nd.Normal(means[state], 1), obs=seen)
        return state, None

    scan(step, 1, REALS, reverse=reverse)


def ragged_sequences():
    moves, rates = table("moves", 2, 2), sample("rates", nd.Beta(1, 1).expand([2, 2]).to_event(2))

    def step(carry, seen):
        previous, last_seen, time = carry
        with plate("sequence", 3), handlers.mask(mask=time < jnp.array([4, 2, 3])):
            state = sample("state", nd.Categorical(moves[previous]))
            sample("y", nd.Bernoulli(rates[state, last_seen]), obs=seen)
        return (state, seen, time + 1), None

    scan(step, (jnp.zeros(3, int), jnp.zeros(3, int), 0), HITS)


def two_layers():
    upper_moves, moves = table("upper_moves", 2, 2), table("moves", 2, 3, 3)

    def step(carry, seen):
        upper = sample("upper", nd.Categorical(upper_moves[carry[0]]))
        state = sample("state", nd.Categorical(Vindex(moves)[upper, carry[1]]))
        sample("y", nd.Normal(state - upper, 1), obs=seen)
        return (upper, state), None

    scan(step, (0, 0), REALS)


def second_order():
    moves = table("moves", 2, 2, 2)

    def step(carry, seen):
        state = sample("state", nd.Categorical(moves[carry]))
        sample("y", nd.Normal(state, 1), obs=seen)
        return (carry[1], state), None

    scan(step, (0, 1), REALS, history=2)


def raters(index=lambda confusion, label: confusion[np.array([0, 0, 1]), label]):
    confusion = table("moves", 2, 2, 2)
    with plate("item", 4, dim=-2):
        sample("y", nd.Categorical(index(confusion, sample("state", nd.Bernoulli(0.5)))), obs=HITS)


def walks():
    level = sample("state", nd.GaussianRandomWalk(sample("scale", nd.HalfNormal(np.ones(2))), 5))
    sample("y", nd.Normal(level, 1), obs=np.stack([REALS, -REALS]))


def autoregression():
    slope, scale = sample("slope", nd.Uniform(-1, 1)), sample("scale", nd.HalfNormal())

    def step(previous, seen):
        level = sample("state", nd.Normal(slope * previous, scale))
        sample("y", nd.Normal(level, 1), obs=seen)
        return level, None

    scan(step, sample("start", nd.Normal()), REALS)


def smoothed():
    """The carry of the level is a true recursion, and the other is not."""
    weight, shift = sample("weight", nd.Uniform()), sample("shift", nd.Normal())

    def step(carry, seen):
        sample("y", nd.Normal(carry[0], 1), obs=seen)
        sample("other", nd.Normal(carry[1] + shift, 1), obs=2 * seen)
        return (weight * seen + (1 - weight) * carry[0], seen), None

    scan(step, (0.0, 0.0), REALS)


STATES = {"state": "forward_backward", "moves": "conjugate"}
KINDS = {
    hidden_states: STATES | {"means": "conjugate"},
    ragged_sequences: STATES | {"rates": "conjugate"},
    two_layers: STATES | {"upper": "forward_backward"},
    second_order: {"moves": "conjugate"},
    raters: {"moves": "conjugate"},
    walks: {"state": "gaussian"},
    autoregression: {"state": "gaussian", "start": "gaussian"},
    smoothed: {"shift": "conjugate", "weight": "slice"},
}


def program_and_point(function):
    program = Program.of(bd.model(function)().statements)
    return program, StartFinder(program, {}).points[0]


def by_numpyro(function, point):
    return log_density(function, (), {}, jax.tree.map(jnp.asarray, point))[0]


@pytest.mark.parametrize("function", KINDS)
def test_the_structure_is_seen_and_the_density_is_numpyros(function):
    plan = bd.plan(bd.model(function)())
    assert {name: step_for(plan, name).kind for name in KINDS[function]} == KINDS[function]
    with float64():
        program, point = program_and_point(function)
        terms = evaluate_on_host([factor.terms for factor in program.factors.values()], point)
        expected = jax.jit(lambda point: by_numpyro(function, point))(point)
    assert sum(each.sum() for each in terms) == pytest.approx(float(expected), rel=1e-10)


def test_a_scan_in_reverse_keeps_each_state_beside_its_data():
    m, state = bd.model(hidden_states)(reverse=True), np.array([2, 0, 0, 1, 2])
    moves, means = np.array([[0.5, 0.3, 0.2], [0.1, 0.6, 0.3], [0.2, 0.1, 0.7]]), np.arange(3.0)
    priors = 3 * (np.log(2) + stats.norm.logpdf(0)) + np.log(moves[[*state[1:], 1], state]).sum()
    found = bd.log_density(m)({"moves": moves, "means": means, "state": state})
    assert found == pytest.approx(priors + stats.norm.logpdf(REALS, state).sum())
    assert step_for(bd.plan(m), "state").kind == "forward_backward"


def test_a_column_of_a_table_is_not_taken_for_a_simplex():
    def by_column(confusion, label):
        column = confusion[np.array([0, 0, 1]), :, label]
        return column / column.sum(-1, keepdims=True)

    for index in (by_column, lambda confusion, label: confusion[np.array([0, 0, 1]), label, ::-1]):
        assert not step_for(bd.plan(bd.model(raters)(index)), "moves").exact


def test_chains_along_the_first_axis_sum_to_all_their_paths():
    with float64():
        program, point = program_and_point(ragged_sequences)
        paths = np.array(list(itertools.product([0, 1], repeat=12))).reshape(-1, 4, 3)
        joint = jax.jit(jax.vmap(lambda path: by_numpyro(ragged_sequences, point | {"state": path})))(paths)
        rest = sum_chains(program, "state").put_into(program, point)
        terms = evaluate_on_host([factor.terms for factor in rest.factors.values()], point)
    assert sum(each.sum() for each in terms) == pytest.approx(logsumexp(joint), rel=1e-10)


def test_each_chain_swaps_its_states_though_it_starts_from_a_row_of_its_table():
    def two_chains():
        tables, means = [table(f"moves {k}", 2, 2) for k in "ab"], sample("means", nd.Normal().expand([2, 3]))

        def step(carry, seen):
            a, b = (sample(k, nd.Categorical(moves[at])) for k, moves, at in zip("ab", tables, carry, strict=True))
            sample("y", nd.Normal(means[a, b], 1), obs=seen)
            return (a, b), None

        scan(step, (0, 0), REALS)

    plan = bd.plan(bd.model(two_chains)())
    assert plan.symmetry.unequal_priors == ("a",)
    assert all("components swap" in step_for(plan, name).kernel for name in "ab")


def test_the_states_of_a_chain_of_the_second_order_can_change_places():
    def with_means():
        moves, means = table("moves", 3, 3, 3), sample("means", nd.Normal().expand([3]))

        def step(carry, seen):
            sample("y", nd.Normal(means[state := sample("state", nd.Categorical(moves[carry]))], 1), obs=seen)
            return (carry[1], state), None

        scan(step, (0, 0), REALS, history=2)

    assert bd.plan(bd.model(with_means)()).symmetry.unequal_priors == ("state", "state (steps)")


def test_a_chain_that_starts_from_a_row_of_its_table_can_be_summed_out():
    plan = bd.plan(bd.model(ragged_sequences)())
    assert {"summed", "unsummed"} & {each.kind for each in plan.alternatives if each.build()}


def test_a_table_with_a_known_row_for_the_start_is_conjugate():
    def with_a_first_row():
        moves = jnp.concatenate([table("moves", 2, 2), jnp.full((1, 2), 0.5)])

        def step(previous, seen):
            sample("y", nd.Normal(state := sample("state", nd.Categorical(moves[previous])), 1), obs=seen)
            return state, None

        scan(step, 2, REALS)

    assert step_for(bd.plan(bd.model(with_a_first_row)()), "moves").kind == "conjugate"
