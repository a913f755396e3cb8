"""The random stream is uniform, and its parts are independent. Bounds are five standard errors."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from bayesdsl.numerics.random import RandomStream

SIZE = 100_000


def computed(function, key=0):
    with jax.enable_x64():
        return np.asarray(jax.jit(function)(np.uint64(key)))


def test_requests_forks_positions_and_elements_are_independent_uniforms():
    def streams(key):
        random, count = RandomStream(key), jnp.arange(SIZE + 1)
        stream = random.fork()
        by_position = jax.vmap(lambda k: stream.at(k).uniform((2,)))(count)
        by_key = jax.vmap(lambda k: RandomStream(key + k.astype(np.uint64)).uniform())(count[2:] + 7)
        elements = random.uniform((SIZE + 1,))
        whole = [random.uniform((SIZE,)), random.fork().uniform((SIZE,)), random.fork().fork().uniform((SIZE,))]
        whole += [jax.random.uniform(random.key(), (SIZE,)), jnp.append(by_key, 0.5)]
        key = random.key()
        split, folded = jax.random.split(key, SIZE), jax.vmap(jax.random.fold_in, (None, 0))(key, count[:-1])
        whole += [jax.vmap(jax.random.uniform)(keys) for keys in (split, folded)]
        whole += [*jax.vmap(lambda key: jax.vmap(jax.random.uniform)(jax.random.split(key)))(split).T]
        return jnp.stack([*whole, elements[1:], elements[:-1], *by_position[1:].T, by_position[:-1, 0]])

    rows = computed(streams)
    assert rows.min() > 0 and rows.max() < 1
    assert min(stats.kstest(row, "uniform").pvalue for row in rows) > 1e-6
    for view in (rows, np.abs(rows - 0.5), rows * 2**30 % 1):
        assert np.abs(np.corrcoef(view) - np.eye(len(rows))).max() < 5 / np.sqrt(SIZE)


def test_no_number_is_shared_between_nested_streams():
    def tree(key):
        def branch(random):
            return jnp.concatenate([random.uniform((4,)), random.uniform()[None], random.fork().uniform((4,))])

        def sweep(k):
            random = RandomStream(key).at(k)
            own, inner = branch(random), random.fork()
            return jnp.concatenate([own, *(branch(inner.at(turn)) for turn in range(3))])

        return jax.vmap(sweep)(jnp.arange(50))

    for key in (0, 1, 2**63):
        numbers = computed(tree, key)
        assert np.unique(numbers).size == numbers.size


def test_normals():
    draws = computed(lambda key: RandomStream(key).normal((10 * SIZE,)))
    assert stats.kstest(draws, "norm").pvalue > 1e-5
    assert stats.binomtest((np.abs(draws) > 3.5).sum(), draws.size, 2 * stats.norm.sf(3.5)).pvalue > 1e-5
