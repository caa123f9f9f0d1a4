"""From words to float32 values, as plain elementwise JAX that XLA fuses into whatever uses them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardax.quant import formats
from shardax.quant.formats import WORD_BITS, Format, period
from shardax.quant.pieces import Piece


def codes(words: jax.Array, bits: int) -> jax.Array:
    """The uint32 codes `[..., in, out]` in `words` `[..., in * bits / 32, out]`."""
    *leading, count, outputs = words.shape
    step = period(bits)
    width = step * bits // WORD_BITS
    words = words.reshape(*leading, count // width, width, outputs)
    start = lax.broadcasted_iota(jnp.uint32, (1,) * (words.ndim - 2) + (step, 1), words.ndim - 2) * bits
    shift = start % WORD_BITS
    low = high = words[..., :1, :]
    for word in range(1, width):
        low = jnp.where(start // WORD_BITS == word, words[..., word : word + 1, :], low)
        high = jnp.where(start // WORD_BITS == word - 1, words[..., word : word + 1, :], high)
    # XLA defines a shift by 32 as zero. Bits of `high` that the code does not reach are masked off.
    found = low >> shift if width == 1 else (low >> shift) | (high << (WORD_BITS - shift))
    return (found & ((1 << bits) - 1)).reshape(*leading, count // width * step, outputs)


def levels(q: jax.Array, format: Format) -> jax.Array:
    """The float32 number that each uint32 code stands for, before its scale and offset."""
    match format:
        case formats.MXFP4() | formats.NVFP4():
            return _e2m1(q)
        case formats.MXFP8() | formats.FP8():
            return _e4m3(q)
        case formats.NF4():
            return _looked_up(q, formats.NF4_TABLE)
    return q.astype(jnp.int32).astype(jnp.float32)


def multipliers(scales: jax.Array, format: Format) -> jax.Array:
    """The stored `scales` as float32 factors."""
    match format:
        case formats.MXFP4() | formats.MXFP8():
            exponent = scales.astype(jnp.uint32)
            # The top mantissa bit makes 2**-127 of exponent 0, and NaN of exponent 255.
            edge = (exponent == 0) | (exponent == 255)
            return _as_float((exponent << 23) | (edge.astype(jnp.uint32) << 22))
        case formats.NVFP4():
            return _e4m3(scales.astype(jnp.uint32))
    return scales.astype(jnp.float32)


def scaled(level: jax.Array, scales: jax.Array, offsets: jax.Array | None, format: Format) -> jax.Array:
    """The float32 weights for `level`, with stored `scales` and `offsets` that broadcast against it."""
    factor = multipliers(scales, format)
    if isinstance(format, formats.Integer):
        return (
            level - (2.0 ** (format.bits - 1) if offsets is None else offsets.astype(jnp.float32))
        ) * factor
    return level * factor if offsets is None else level * factor + offsets.astype(jnp.float32)


def values(piece: Piece) -> jax.Array:
    """The float32 weights `[..., in, out]` of `piece`."""
    level = levels(codes(piece.words, piece.format.bits), piece.format)
    grouped = level.reshape(*level.shape[:-2], piece.groups, piece.group_size, piece.outputs)
    offsets = None if piece.offsets is None else piece.offsets[..., None, :]
    return scaled(grouped, piece.scales[..., None, :], offsets, piece.format).reshape(level.shape)


def _as_float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _small_float(q: jax.Array, exponent_bits: int, mantissa_bits: int) -> jax.Array:
    """Decodes a sign, an exponent and a mantissa without passing through a float32 subnormal."""
    width, bias = exponent_bits + mantissa_bits, (1 << (exponent_bits - 1)) - 1
    magnitude = q & ((1 << width) - 1)
    normal = _as_float((magnitude << (23 - mantissa_bits)) + ((127 - bias) << 23))
    # Read as a normal number, a subnormal m comes out as (smallest normal + m) / 2, which is more than m.
    value = jnp.minimum(normal, 2 * normal - 2.0 ** (1 - bias))
    return _as_float(lax.bitcast_convert_type(value, jnp.uint32) | ((q >> width) << 31))


def _e2m1(q: jax.Array) -> jax.Array:
    return _small_float(q, 2, 1)


def _e4m3(q: jax.Array) -> jax.Array:
    return jnp.where(q & 0x7F == 0x7F, np.float32(np.nan), _small_float(q, 4, 3))


def _looked_up(q: jax.Array, table: tuple[float, ...]) -> jax.Array:
    """A tree of selects, one level for each bit: unlike a gather, it vectorizes."""
    found: list = [np.float32(entry) for entry in table]
    for bit in range(len(table).bit_length() - 1):
        is_set = q & (1 << bit) != 0
        found = [jnp.where(is_set, odd, even) for even, odd in zip(found[::2], found[1::2], strict=True)]
    return found[0]
