"""From words to float32 values, as plain elementwise JAX that XLA fuses into whatever uses them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardax.quant import formats
from shardax.quant.formats import WORD_BITS, Format, period
from shardax.quant.local_weight import LocalWeight


def codes(units: jax.Array, bits: int) -> jax.Array:
    """The uint32 codes `[..., period, out]` in `units` `[..., width, out]`, the words of one period."""
    axis, width = units.ndim - 2, units.shape[-2]
    start = lax.broadcasted_iota(jnp.uint32, (1,) * axis + (period(bits), 1), axis) * bits
    if width == 1:
        return (units >> start) & ((1 << bits) - 1)
    low = high = units[..., :1, :]
    for word in range(1, width):
        low = jnp.where(start // WORD_BITS == word, units[..., word : word + 1, :], low)
        high = jnp.where(start // WORD_BITS == word - 1, units[..., word : word + 1, :], high)
    # XLA defines a shift by 32 as zero. Bits of `high` that the code does not reach are masked off.
    shift = start % WORD_BITS
    return ((low >> shift) | (high << (WORD_BITS - shift))) & ((1 << bits) - 1)


def levels(q: jax.Array, format: Format, *, exact: bool = True) -> jax.Array:
    """The float32 number that each uint32 code stands for, before its scale and offset.

    Table formats ignore the bits above the code. Unless `exact`, NF4 may be off in its last bits, and
    E4M3's NaN is left for the caller to find.
    """
    match format:
        case formats.MXFP4() | formats.NVFP4():
            # The bound changes no level. It stops XLA from folding a constant into a scale, and overflowing.
            return jnp.minimum(_small_float(q, 2, 1), 6)
        case formats.MXFP8() | formats.FP8():
            return _e4m3(q) if exact else _small_float(q, 4, 3)
        case formats.NF4() if exact:
            return jnp.asarray(formats.NF4_TABLE, jnp.float32).at[q & 15].get(mode="promise_in_bounds")
        case formats.NF4():
            return _nf4_by_polynomials(q)
    return q.astype(jnp.int32).astype(jnp.float32)


def doubled_e2m1(word: jax.Array, shift: int) -> jax.Array:
    """Twice the level of the 4-bit float at `shift`, from a table that fits in one word.

    Both fields are cut from the word itself: by way of a shared code, it takes twice as long.
    """
    place = ((word >> (shift - 2)) if shift else (word << 2)) & 0b11100
    magnitude = ((np.uint32(0xC8643210) >> place) & 15).astype(jnp.int32).astype(jnp.float32)
    sign = (word << (WORD_BITS - 4 - shift)) & np.uint32(1 << 31)
    return _as_float(lax.bitcast_convert_type(magnitude, jnp.uint32) | sign)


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


def grouped_values(weight: LocalWeight) -> jax.Array:
    """The float32 weights of `weight` as `[..., groups, periods, period, out]`.

    XLA's loops are simplest if all elementwise work is done in this shape, before merging its axes.
    """
    format, leading = weight.format, weight.words.shape[:-2]
    step = period(format.bits)
    shape = (
        *leading,
        weight.groups,
        weight.group_size // step,
        step * format.bits // WORD_BITS,
        weight.outputs,
    )
    level = levels(codes(weight.words.reshape(shape), format.bits), format)
    offsets = None if weight.offsets is None else weight.offsets[..., None, None, :]
    return scaled(level, weight.scales[..., None, None, :], offsets, format)


def values(weight: LocalWeight) -> jax.Array:
    """The float32 weights `[..., in, out]` of `weight`."""
    return grouped_values(weight).reshape(*weight.words.shape[:-2], weight.inputs, weight.outputs)


def _as_float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _small_float(q: jax.Array, exponent_bits: int, mantissa_bits: int) -> jax.Array:
    """Decodes by way of float16, whose subnormals convert exactly where float32's are flushed to zero."""
    width, bias = exponent_bits + mantissa_bits, (1 << (exponent_bits - 1)) - 1
    magnitude = ((1 << width) - 1) << (10 - mantissa_bits)
    on_top = lax.bitcast_convert_type(q << (WORD_BITS - 1 - width), jnp.int32)
    half = (on_top >> (21 - exponent_bits)) & (0x8000 | magnitude)
    return lax.bitcast_convert_type(half.astype(jnp.uint16), jnp.float16).astype(jnp.float32) * 2.0 ** (
        15 - bias
    )


def _e4m3(q: jax.Array) -> jax.Array:
    return jnp.where(q & 0x7F == 0x7F, jnp.nan, _small_float(q, 4, 3))


def _nf4_by_polynomials(q: jax.Array) -> jax.Array:
    """The table to within 3e-7, from one polynomial through each side of zero. No look-up vectorizes."""
    steps = (q & 15).astype(jnp.int32).astype(jnp.float32) - 7
    total: Any = 0
    for side, points in ((jnp.minimum(steps, 0), np.arange(-7, 0)), (jnp.maximum(steps, 0), np.arange(1, 9))):
        slopes, middle = np.array(formats.NF4_TABLE)[points + 7] / points, float(points.mean())
        slope, *rest = np.polyfit(points - middle, slopes, len(points) - 1).tolist()
        centred = side - middle
        for coefficient in rest:
            slope = slope * centred + coefficient
        total = total + side * slope
    return total
