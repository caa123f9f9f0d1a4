"""From codes to float32 levels, as plain elementwise JAX that XLA fuses into whatever uses them.

A format lists its levels. Lists with a pattern decode by arithmetic, and any other is looked up.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardax.quant.formats import WORD_BITS
from shardax.quant.levels import E2M1, E4M3, E8M0


@dataclasses.dataclass(frozen=True)
class Codebook:
    """Any list of levels."""

    levels: tuple[float, ...]

    def decode(self, q: jax.Array) -> jax.Array:
        """The float32 level of each uint32 code."""
        return jnp.asarray(self.levels, jnp.float32).at[q].get(mode="promise_in_bounds")


class IntegerCodes(Codebook):
    """Consecutive integers."""

    def decode(self, q: jax.Array) -> jax.Array:
        return (q.astype(jnp.int32) + int(self.levels[0])).astype(jnp.float32)


class E2M1Codes(Codebook):
    """4-bit floats."""

    def decode(self, q: jax.Array) -> jax.Array:
        # The bound changes no level. It stops XLA from folding a constant into a scale, and overflowing.
        return jnp.minimum(small_float(q, 2, 1), 6)


class E4M3Codes(Codebook):
    """8-bit floats with NaN but no infinity."""

    def decode(self, q: jax.Array) -> jax.Array:
        return jnp.where(q & 0x7F == 0x7F, jnp.nan, small_float(q, 4, 3))


class E8M0Codes(Codebook):
    """Powers of two."""

    def decode(self, q: jax.Array) -> jax.Array:
        # The top mantissa bit makes 2**-127 of exponent 0, and NaN of exponent 255.
        edge = (q == 0) | (q == 255)
        return lax.bitcast_convert_type((q << 23) | (edge.astype(jnp.uint32) << 22), jnp.float32)


def codebook_of(levels: Sequence[float]) -> Codebook:
    """The cheapest way to decode `levels`."""
    return _recognized(tuple(levels))


@functools.lru_cache(maxsize=256)
def _recognized(levels: tuple[float, ...]) -> Codebook:
    for kind, known in ((E2M1Codes, E2M1), (E4M3Codes, E4M3), (E8M0Codes, E8M0)):
        if np.array_equal(levels, known, equal_nan=True):
            return kind(known)
    counts_up = any(levels == tuple(range(-zero, len(levels) - zero)) for zero in range(len(levels)))
    return (IntegerCodes if counts_up else Codebook)(tuple(map(float, levels)))


def small_float(q: jax.Array, exponent_bits: int, mantissa_bits: int) -> jax.Array:
    """The float in the low bits of `q`, without NaN.

    It goes by way of float16, whose subnormals convert exactly where float32's are flushed to zero.
    """
    width, bias = exponent_bits + mantissa_bits, (1 << (exponent_bits - 1)) - 1
    magnitude = ((1 << width) - 1) << (10 - mantissa_bits)
    on_top = lax.bitcast_convert_type(q << (WORD_BITS - 1 - width), jnp.int32)
    half = ((on_top >> (21 - exponent_bits)) & (0x8000 | magnitude)).astype(jnp.uint16)
    return lax.bitcast_convert_type(half, jnp.float16).astype(jnp.float32) * 2.0 ** (15 - bias)
