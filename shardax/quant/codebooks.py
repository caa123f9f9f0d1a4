"""Converting between codes and float32 levels, in plain elementwise steps that XLA fuses into whatever uses them.

A format lists its levels. Lists with a pattern decode by arithmetic, and any other is looked up.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardax.quant.formats import WORD_BITS
from shardax.quant.levels import E2M1, E4M3, E8M0

AnyArray = TypeVar("AnyArray", np.ndarray, jax.Array)


@dataclasses.dataclass(frozen=True)
class Codebook:
    """Any list of levels."""

    levels: tuple[float, ...]

    @functools.cached_property
    def rising(self) -> tuple[float, ...]:
        """The distinct finite levels, from the lowest to the highest."""
        return tuple(sorted(set(filter(math.isfinite, self.levels))))

    def decode(self, q: jax.Array) -> jax.Array:
        """Returns the float32 level of each uint32 code."""
        return jnp.asarray(self.levels, jnp.float32).at[q].get(mode="promise_in_bounds")

    def encode(self, x: AnyArray) -> AnyArray:
        """Returns the uint8 code of the level that is nearest to each float32 value."""
        xp = x.__array_namespace__()
        rank = xp.zeros_like(x, dtype=np.uint8)
        for below, above in itertools.pairwise(self.rising):
            rank += x > (below + above) / 2
        if self.rising == self.levels:
            return rank
        code_of_rank = [self.levels.index(level) for level in self.rising]
        return xp.asarray(code_of_rank, dtype=np.uint8)[rank]

    def nearest(self, x: jax.Array) -> jax.Array:
        """Returns the level that is nearest to each float32 value."""
        level = jnp.full_like(x, self.rising[0])
        for below, above in itertools.pairwise(self.rising):
            level = jnp.where(x > (below + above) / 2, above, level)
        return level


class IntegerCodes(Codebook):
    """Consecutive integers."""

    def decode(self, q: jax.Array) -> jax.Array:
        return (q.astype(jnp.int32) + int(self.levels[0])).astype(jnp.float32)

    def encode(self, x: AnyArray) -> AnyArray:
        return (x.round().clip(self.levels[0], self.levels[-1]) - self.levels[0]).astype(np.uint8)

    def nearest(self, x: jax.Array) -> jax.Array:
        return x.round().clip(self.levels[0], self.levels[-1])


class E2M1Codes(Codebook):
    """4-bit floats."""

    def decode(self, q: jax.Array) -> jax.Array:
        # The bound changes no level. It stops XLA from folding a constant into a scale, and overflowing.
        return jnp.minimum(small_float(q, 2, 1), 6)

    def encode(self, x: AnyArray) -> AnyArray:
        codes = x.__array_namespace__().signbit(x).astype(np.uint8) << 3
        magnitude = abs(x)
        for code, (below, above) in enumerate(itertools.pairwise(self.levels[:8])):
            midpoint = (below + above) / 2
            codes += (
                (magnitude >= midpoint) if code % 2 else (magnitude > midpoint)
            )  # a tie takes the even code
        return codes


class E4M3Codes(Codebook):
    """8-bit floats with NaN but no infinity."""

    def decode(self, q: jax.Array) -> jax.Array:
        return jnp.where(q & 0x7F == 0x7F, jnp.nan, small_float(q, 4, 3))

    def encode(self, x: AnyArray) -> AnyArray:
        return x.clip(self.rising[0], self.rising[-1]).astype(jnp.float8_e4m3fn).view(np.uint8)

    def nearest(self, x: jax.Array) -> jax.Array:
        return self.decode(self.encode(x).astype(jnp.uint32))


class E8M0Codes(Codebook):
    """Powers of two."""

    def decode(self, q: jax.Array) -> jax.Array:
        # The top mantissa bit makes 2**-127 of exponent 0, and NaN of exponent 255.
        edge = (q == 0) | (q == 255)
        return lax.bitcast_convert_type((q << 23) | (edge.astype(jnp.uint32) << 22), jnp.float32)


def codebook_of(levels: Sequence[float]) -> Codebook:
    """Returns the cheapest way to encode and decode `levels`."""
    return _recognized(tuple(levels))


@functools.lru_cache(maxsize=256)
def _recognized(levels: tuple[float, ...]) -> Codebook:
    for kind, known in ((E2M1Codes, E2M1), (E4M3Codes, E4M3), (E8M0Codes, E8M0)):
        if np.array_equal(levels, known, equal_nan=True):
            return kind(known)
    floats = tuple(map(float, levels))
    for zero in range(len(levels)):
        if levels == tuple(range(-zero, len(levels) - zero)):
            return IntegerCodes(floats)
    return Codebook(floats)


def small_float(q: jax.Array, exponent_bits: int, mantissa_bits: int) -> jax.Array:
    """Returns the float in the low bits of `q`, without NaN.

    It goes by way of float16, whose subnormals convert exactly where float32's are flushed to zero.
    """
    width = exponent_bits + mantissa_bits
    bias = (1 << (exponent_bits - 1)) - 1
    magnitude_mask = ((1 << width) - 1) << (10 - mantissa_bits)
    # With its sign in the top bit, an arithmetic shift puts the sign and the other fields where float16 has them.
    on_top = lax.bitcast_convert_type(q << (WORD_BITS - 1 - width), jnp.int32)
    half = ((on_top >> (21 - exponent_bits)) & (0x8000 | magnitude_mask)).astype(jnp.uint16)
    return lax.bitcast_convert_type(half, jnp.float16).astype(jnp.float32) * 2.0 ** (15 - bias)
