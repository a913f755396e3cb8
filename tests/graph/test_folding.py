"""Constants that are computed while a function is traced are JAX's own, and the common ones compile nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bayesdsl.graph.folding import folded
from bayesdsl.numerics.arrays import float64

LABELS = np.array([2, -1, 0, 1, 2, 0, -3])
QUICK = {
    "a range": lambda: jnp.arange(23),
    "an identity": lambda: 1e-3 * jnp.eye(13) - 2,
    "a weak scalar": lambda: jnp.multiply(3, 0.1),
    "wrapped labels": lambda: jnp.where(jnp.less(LABELS, 0), jnp.add(LABELS, 3), LABELS).astype(np.int32)[:, None],
    "truth values": lambda: ~jnp.greater(np.array([np.nan, 1.0, -0.0]), 0) & jnp.asarray([1.5, 0.0, np.nan], bool),
    "a square root": lambda: jnp.sqrt(np.array([0.0, 0.1, 7.0])),
    "joined arrays": lambda: jnp.concatenate([jnp.stack([LABELS, LABELS])[:, 1:], np.ones((2, 1), int)], axis=1),
    "padding": lambda: jax.lax.pad(np.arange(6.0).reshape(2, 3), 0.5, [(1, 0, 1), (-1, 2, 2)]),
}
OTHERS = {
    "a weak array": lambda: jnp.full((2, 3), 0.5) * 3,
    "single precision": lambda: jnp.ones(3, np.float32) * 0.1,
    "rounding": lambda: jnp.asarray([np.nan, 1e30, -2.7]).astype(int),
    "a log": lambda: jnp.log(jnp.arange(1.0, 4.0)),
    "random bits": lambda: jax.random.uniform(jax.random.key(0), (3,)),
}


def computed(function):
    found = []

    def traced(x):
        with folded():
            found.append(function())
        return x

    jax.eval_shape(traced, 0.0)
    return found[0]


@pytest.mark.parametrize("name", QUICK | OTHERS)
def test_results_are_those_of_jax(name):
    events = []
    with float64():
        jax.monitoring.register_event_duration_secs_listener(listener := lambda event, *_, **__: events.append(event))
        try:
            own = computed((QUICK | OTHERS)[name])
        finally:
            jax.monitoring.unregister_event_duration_listener(listener)
        plain = (QUICK | OTHERS)[name]()
        assert jax.typeof(own) == jax.typeof(plain)
        np.testing.assert_array_equal(own, plain, strict=True)
    assert name in OTHERS or not [event for event in events if "backend_compile" in event]
