"""Merged rows and grids leave a density and its gradient as they are, and leave less to do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.graph.algebra import lifted
from bayesdsl.graph.evaluate import evaluate, evaluate_on_host
from bayesdsl.graph.node import ordered, variable
from bayesdsl.graph.rows import with_rows_arranged
from bayesdsl.kernels.adaptation import BlockTarget
from bayesdsl.numerics.arrays import float64
from bayesdsl.program.program import Program

ROWS, SIZE = 1200, 70
RNG = np.random.default_rng(0)
ITEM, PERSON = np.divmod(RNG.permutation(ROWS), 40)
GROUP, FLAGS = RNG.integers(5, size=ROWS), RNG.integers(2, size=(ROWS, 3)).astype(float)
COVARIATE, HEADS, COUNTS = RNG.normal(size=ROWS), RNG.integers(2, size=ROWS), RNG.integers(3, size=ROWS)
SEEN = RNG.random(ROWS) < 0.9


def trials(logits, heads=HEADS):
    return dist.Bernoulli(logits=logits), heads, lambda: stats.bernoulli.logpmf(heads, special.expit(logits))


def counts(rate):
    return dist.Poisson(rate), COUNTS, lambda: stats.poisson.logpmf(COUNTS, rate)


def choices(logits):
    return dist.Categorical(logits=logits), COUNTS, lambda: special.log_softmax(logits, 1)[np.arange(ROWS), COUNTS]


def inflated(logit, rate):
    def by_scipy():
        gate = special.expit(logit)
        return np.log(gate * (COUNTS == 0) + (1 - gate) * stats.poisson.pmf(COUNTS, rate))

    return dist.ZeroInflatedDistribution(dist.Poisson(rate), gate_logits=logit), COUNTS, by_scipy


MERGED = {
    "trials": (lambda b: trials(FLAGS @ b[:3] + b[3:][GROUP]), 40),
    "counts": (lambda b: counts(jnp.exp(FLAGS @ b[:3] + b[3:][GROUP])), 40),
    "choices": (lambda b: choices(FLAGS @ b[:9].reshape(3, 3)), 3 * 24),
    "mixture": (lambda b: inflated(b[0], jnp.exp(FLAGS @ b[1:4])), 2 * 24),
    "table": (lambda b: trials(b[:3] + b[3:][GROUP, None], FLAGS.astype(int)), SIZE),
}
GRIDS = {
    "crossed": lambda b: trials(jnp.exp(b[ITEM]) * (b[30 + PERSON] - b[ITEM + 1])),
    "with holes": lambda b: trials(b[ITEM[SEEN]] * b[30 + PERSON[SEEN]] + FLAGS[SEEN] @ b[:3], HEADS[SEEN]),
    "by group": lambda b: trials(b[GROUP] + b[5 + GROUP] * COVARIATE),
    "columns": lambda b: trials(b[:60].reshape(30, 2)[ITEM] * COVARIATE[:, None], FLAGS[:, :2].astype(int)),
    "low rank": lambda b: trials((b[:60].reshape(30, 2)[ITEM] * b.reshape(35, 2)[PERSON % 20]).sum(1) * COVARIATE),
}


def checked_density(likelihood):
    """After its changes have been compared with SciPy's."""

    @bd.model
    def model():
        bd.observe("y", *likelihood(bd.sample("b", dist.Normal(0, 1), shape=SIZE))[:2])

    with float64():
        target = BlockTarget.of(Program.of(model().statements), ["b"])
        points = np.random.default_rng(1).normal(size=(3, SIZE))
        ours = [evaluate_on_host([target.density], {target.block.name: b})[0] for b in points]
        theirs = [likelihood(b)[2]().sum() + stats.norm.logpdf(b).sum() for b in points]
    np.testing.assert_allclose(np.diff(ours), np.diff(theirs), rtol=1e-10)
    return [node for node in ordered([target.density]) if not node.is_constant]


@pytest.mark.parametrize("name", MERGED)
def test_equal_rows_are_merged(name):
    likelihood, most = MERGED[name]
    assert max(node.size for node in checked_density(likelihood)) <= max(most, SIZE)


@pytest.mark.parametrize("name", GRIDS)
def test_rows_on_a_grid_need_no_gathers(name):
    assert max(node.size for node in checked_density(GRIDS[name]) if node.op == "take") <= SIZE


def test_rows_that_differ_stay_as_they_are():
    nodes = checked_density(lambda b: trials(b[0] + b[1] * COVARIATE))
    assert {node.shape for node in nodes if node.size > SIZE} == {(ROWS,)}


def test_an_empty_cell_that_is_invalid_spoils_no_gradient():
    b = np.r_[np.linspace(1, 3, 30), np.linspace(0, 1.5, 40)]
    first, second = (labels[b[ITEM] > b[30 + PERSON]] for labels in (ITEM, 30 + PERSON))
    gaps = b[first] - b[second]
    with float64():
        plain = lifted(lambda b: jnp.sqrt(b[first] - b[second]).sum())(variable("b", b.shape))
        arranged = with_rows_arranged(plain)
        value, slope = jax.jit(jax.value_and_grad(lambda b: evaluate([arranged], {"b": b})[0]))(b)
    assert len(gaps) < ROWS == max(node.size for node in ordered([arranged]))
    np.testing.assert_allclose(value, np.sqrt(gaps).sum())
    np.testing.assert_allclose(slope, np.bincount(np.r_[first, second], np.r_[gaps**-0.5, -(gaps**-0.5)] / 2))


def test_rows_of_a_sparse_product_are_merged():
    def density(b):
        return jnp.exp(jnp.zeros(ROWS).at[np.arange(ROWS) // 2].add(b[GROUP])).sum()

    b = np.random.default_rng(2).normal(size=5)
    with float64():
        arranged = with_rows_arranged(lifted(density)(variable("b", b.shape)))
    assert max(node.size for node in ordered([arranged])) <= 16
    expected = np.exp(b[GROUP].reshape(-1, 2).sum(1)).sum() + ROWS / 2
    np.testing.assert_allclose(evaluate_on_host([arranged], {"b": b})[0], expected)
