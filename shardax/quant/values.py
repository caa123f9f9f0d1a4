"""From words to float32 values, as plain elementwise JAX that XLA fuses into whatever uses them."""

import jax
import jax.numpy as jnp
from jax import lax

from shardax.quant.codebooks import codebook_of
from shardax.quant.formats import WORD_BITS, Format, period
from shardax.quant.local_weight import LocalWeight


def codes(units: jax.Array, bits: int) -> jax.Array:
    """Returns the uint32 codes `[..., period, out]` in `units` `[..., width, out]`, the words of one period."""
    axis = units.ndim - 2
    width = units.shape[-2]
    start = lax.broadcasted_iota(jnp.uint32, (1,) * axis + (period(bits), 1), axis) * bits
    if width == 1:
        return (units >> start) & ((1 << bits) - 1)
    # A code may straddle two words, so each takes the word in which it starts and the next.
    low = units[..., :1, :]
    high = low
    for word in range(1, width):
        low = jnp.where(start // WORD_BITS == word, units[..., word : word + 1, :], low)
        high = jnp.where(start // WORD_BITS == word - 1, units[..., word : word + 1, :], high)
    # XLA defines a shift by 32 as zero. Bits of `high` that the code does not reach are masked off.
    shift = start % WORD_BITS
    return ((low >> shift) | (high << (WORD_BITS - shift))) & ((1 << bits) - 1)


def words_of(codes: jax.Array, bits: int) -> jax.Array:
    """Packs the codes `[in, out]` into words `[in * bits / 32, out]`."""
    units = codes.astype(jnp.uint32).reshape(-1, period(bits), codes.shape[-1])
    words = [jnp.zeros_like(units[:, 0])] * (period(bits) * bits // WORD_BITS)
    for index in range(period(bits)):
        word, shift = divmod(index * bits, WORD_BITS)
        words[word] |= units[:, index] << shift
        if shift + bits > WORD_BITS:
            words[word + 1] |= units[:, index] >> (WORD_BITS - shift)
    return jnp.stack(words, axis=1).reshape(-1, codes.shape[-1])


def multipliers(scales: jax.Array, format: Format) -> jax.Array:
    """Returns the stored `scales` as float32 factors."""
    if format.scale_levels is None:
        return scales.astype(jnp.float32)
    return codebook_of(format.scale_levels).decode(scales.astype(jnp.uint32))


def scaled(level: jax.Array, scales: jax.Array, offsets: jax.Array | None, format: Format) -> jax.Array:
    """Returns the float32 weights for `level`, with stored `scales` and `offsets` that broadcast against it."""
    factor = multipliers(scales, format)
    if offsets is None:
        return level * factor
    offsets = offsets.astype(jnp.float32)
    if format.offsets_are_zeros:
        return (level - offsets) * factor
    return level * factor + offsets


def grouped_values(weight: LocalWeight) -> jax.Array:
    """Returns the float32 weights of `weight` as `[..., groups, periods, period, out]`.

    XLA's loops are simplest if all elementwise work is done in this shape, before merging its axes.
    """
    format = weight.format
    leading = weight.words.shape[:-2]
    step = period(format.bits)
    periods = weight.group_size // step
    words_per_period = step * format.bits // WORD_BITS
    units = weight.words.reshape(*leading, weight.groups, periods, words_per_period, weight.outputs)
    level = codebook_of(format.levels).decode(codes(units, format.bits))
    offsets = None if weight.offsets is None else weight.offsets[..., None, None, :]
    return scaled(level, weight.scales[..., None, None, :], offsets, format)


def values(weight: LocalWeight) -> jax.Array:
    """Returns the float32 weights `[..., in, out]` of `weight`."""
    return grouped_values(weight).reshape(*weight.words.shape[:-2], weight.inputs, weight.outputs)
