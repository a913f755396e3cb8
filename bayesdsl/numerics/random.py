"""Random numbers that fuse into the compiled sweep.

`jax.random` runs a loop for each request, which costs more than the algebra of a small model. This is the SplitMix64
generator (Steele, Lea and Flood, 2014) read by position, so a number is a few integer operations on a key and a count.
"""

import hashlib
import math
import struct
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import define_prng_impl

from bayesdsl.numerics.arrays import Array, Shape
from bayesdsl.numerics.elementary import cos_pi
from bayesdsl.numerics.vectorised import quickest_log

_STRIDE = 0x9E3779B97F4A7C15
_EXPONENT_OF_ONE = np.uint64(0x3FF0000000000000)


def _scramble(bits: Array) -> Array:
    bits = lax.mul(_folded(bits, 30), np.uint64(0xBF58476D1CE4E5B9))
    return _folded(lax.mul(_folded(bits, 27), np.uint64(0x94D049BB133111EB)), 31)


def _folded(bits: Array, shift: int) -> Array:
    return lax.bitwise_xor(bits, lax.shift_right_logical(bits, np.uint64(shift)))


def _halves(bits: Array) -> Array:
    """JAX holds a key as 32-bit words."""
    return (bits[..., None] >> np.array([0, 32], np.uint64)).astype(np.uint32)


def _stream_of(halves: Array, offset: int) -> "RandomStream":
    return RandomStream(halves[0].astype(np.uint64) | halves[1].astype(np.uint64) << np.uint64(32), offset)


_SPLIT_MIX = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: _halves(_scramble(seed.astype(np.uint64))),
    random_bits=lambda key, width, shape: _stream_of(key, 0).bits(shape).astype(f"uint{width}"),
    split=lambda key, shape: _halves(_stream_of(key, 1).bits(shape)),
    fold_in=lambda key, number: _halves(_stream_of(key, 2).fork().at(number).bits()),
    name="splitmix64",
    tag="splitmix64",
)
"""The same generator behind `jax.random`, whose own takes XLA about a second to compile for each request."""


class RandomStream:
    """A stream of random arrays from one uint64 key. Each request moves it on; use it in 64-bit mode.

    A request reads from a place far from the key, which is chosen while tracing and so adds nothing to the program. The
    body of a compiled loop is traced once, so it takes its own stream: `stream.at(iteration)`.
    """

    def __init__(self, key: Array, offset: int = 0) -> None:
        self._key, self._offset = key, offset

    def _next_offset(self) -> int:
        """By another hash than the stream's own, with which a plain key such as 0 would make places coincide."""
        self._offset, offset = struct.unpack_from("<2Q", hashlib.sha256(struct.pack("<Q", self._offset)).digest())
        return int(offset)

    def _bits(self, offset: int, positions: Array | None = None) -> Array:
        start = lax.add(jnp.asarray(self._key), np.uint64(offset))
        return _scramble(start if positions is None else start + lax.mul(positions, np.uint64(_STRIDE)))

    def fork(self) -> "RandomStream":
        """An independent stream."""
        return RandomStream(self._key, self._next_offset())

    def at(self, position: Array) -> "RandomStream":
        """The independent stream with this number. Make no other request of a stream that is read by position."""
        first = (self._offset + _STRIDE) % 2**64  # not from 0, which scrambling leaves as it is
        return RandomStream(self._bits(first, jnp.asarray(position).astype(np.uint64)))

    def bits(self, shape: Shape = ()) -> Array:
        return self._bits(self._next_offset(), lax.iota(np.uint64, math.prod(shape)).reshape(shape) if shape else None)

    def uniform(self, shape: Shape = ()) -> Array:
        """Uniform on (0, 1), never at either end."""
        bits = lax.bitwise_or(lax.shift_right_logical(self.bits(shape), np.uint64(12)), _EXPONENT_OF_ONE)
        return lax.sub(lax.bitcast_convert_type(bits, np.float64), 1 - 2.0**-53)

    def normal(self, shape: Shape = ()) -> Array:
        """Standard normal, by the Box-Muller map."""
        return jnp.sqrt(-2 * quickest_log(self.uniform(shape))) * cos_pi(self.uniform(shape))

    def key(self, generator: Any = _SPLIT_MIX) -> Array:
        """A key for `jax.random`."""
        return jax.random.wrap_key_data(_halves(self.bits()), impl=generator)

    @classmethod
    def from_key(cls, key: Array) -> "RandomStream":
        """The stream that a `jax.random` key stands for."""
        return cls(jax.random.bits(key, dtype=np.uint64))
