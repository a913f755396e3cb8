"""Random numbers that fuse into the compiled sweep.

`jax.random` runs a loop for each request, which costs more than the algebra of a small model. This is the SplitMix64
generator (Steele, Lea and Flood, 2014) read by position, so a number is a few integer operations on a key and a count.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesdsl.numerics.arrays import Array, Shape
from bayesdsl.numerics.elementary import cos_pi
from bayesdsl.numerics.vectorised import quickest_log

_STRIDE = 0x9E3779B97F4A7C15
_EXPONENT_OF_ONE = np.uint64(0x3FF0000000000000)


def _scramble(bits: Array) -> Array:
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


class RandomStream:
    """A stream of random arrays from one uint64 key. Each request moves it on; use it in 64-bit mode.

    The body of a compiled loop is traced once, so it takes its own stream: `stream.at(iteration)`.
    """

    def __init__(self, key: Array) -> None:
        self._key = key
        self._requests = 0

    def _next_key(self) -> Array:
        self._requests += 1
        return _scramble(jnp.asarray(self._key) + np.uint64(self._requests * _STRIDE % 2**64))

    def fork(self) -> "RandomStream":
        """An independent stream."""
        return RandomStream(self._next_key())

    def at(self, position: Array) -> "RandomStream":
        """The independent stream with this number. Make no other request of a stream that is read by position."""
        steps = jnp.asarray(position).astype(np.uint64) + np.uint64(1)  # from 1, since scrambling leaves 0 as it is
        return RandomStream(_scramble(self._key + steps * np.uint64(_STRIDE)))

    def uniform(self, shape: Shape = ()) -> Array:
        """Uniform on (0, 1), never at either end."""
        bits = self._next_key()
        if shape:
            bits = _scramble(bits + lax.iota(np.uint64, math.prod(shape)).reshape(shape) * np.uint64(_STRIDE))
        return lax.bitcast_convert_type((bits >> np.uint64(12)) | _EXPONENT_OF_ONE, np.float64) - (1 - 2.0**-53)

    def normal(self, shape: Shape = ()) -> Array:
        """Standard normal, by the Box-Muller map."""
        return jnp.sqrt(-2 * quickest_log(self.uniform(shape))) * cos_pi(self.uniform(shape))

    def key(self) -> Array:
        """A key for `jax.random`."""
        return jax.random.wrap_key_data(lax.bitcast_convert_type(self._next_key(), np.uint32), impl="threefry2x32")

    @classmethod
    def from_key(cls, key: Array) -> "RandomStream":
        """The stream that a `jax.random` key stands for."""
        return cls(jax.random.bits(key, dtype=np.uint64))
