"""Few rows times a packed weight, as one loop that decodes each word in registers.

    words [groups, spans, units, width, out]    a unit is the fewest words that hold whole codes
      -> sum of code * x over each unit         unrolled, so `out` is the innermost, vectorized loop
      -> sum over the units of a span           unrolled too: a `reduce` would be run on its own
      -> times the scale, plus the offset       once a span, not once a weight
    partial sums [groups, spans, rows, out]     the only temporary, reduced by a second loop

An integer code is masked where it lies instead of being shifted down, and its input is divided by
the same power of two. That leaves a mask, a conversion and a multiply-add for each weight.

XLA fuses an expression into about 15 uses at most, and beyond that writes it to memory, which is
twenty times slower here. So no value between a word and its sum may be used twice.
"""

import functools
import operator
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardax.kernels.xla.fences import fenced
from shardax.quant import values
from shardax.quant.codebooks import E2M1Codes, E4M3Codes, IntegerCodes, codebook_of, small_float
from shardax.quant.formats import WORD_BITS, Format, period
from shardax.quant.local_weight import LocalWeight

# Units in a span, by code width: longer spans leave fewer partial sums, until LLVM stops vectorizing.
_MOST_UNITS = {2: 4, 3: 1, 4: 8, 5: 1, 6: 2, 8: 8}


def fused_product(x: jax.Array, weight: LocalWeight) -> jax.Array:
    """`x` `[rows, in]` times `weight` `[in, out]`, in float32."""
    inputs, totals = spread_inputs(x, weight)
    operands = inputs.transpose(1, 2, 3, 4, 0)[..., None], totals.transpose(1, 2, 0)[..., None]
    return fenced(_partial_sums, *operands, weight).reshape(-1, len(x), weight.outputs).sum(0)


def spread_inputs(x: jax.Array, weight: LocalWeight) -> tuple[jax.Array, jax.Array]:
    """`x` as `[rows, groups, spans, units, codes]`, ready for `unit_products`, and its sum over each span."""
    format, step = weight.format, period(weight.format.bits)
    per_group = weight.group_size // step
    most = _MOST_UNITS[format.bits]
    units = max(count for count in range(1, most + 1) if per_group % count == 0)
    inputs = x.astype(jnp.float32).reshape(len(x), weight.groups, per_group // units, units, step)
    return inputs / _magnifications(format).reshape(1, 1, 1, 1, -1), inputs.sum((3, 4))


def unit_products(words: list[jax.Array], inputs: Sequence[jax.Array], format: Format) -> jax.Array:
    """The sum over a unit's `words` of each code times its input."""
    products = unrolled_sum(_level(words, index, format) * x for index, x in enumerate(inputs))
    if isinstance(codebook_of(format.levels), E4M3Codes):
        # A code whose low seven bits are all set is NaN, and only it carries into its top bit.
        carries = ((words[0] & 0x7F7F7F7F) + 0x01010101) & np.uint32(0x80808080)
        products += jnp.where(carries, jnp.nan, 0)
    return products


def scaled_sums(
    sums: jax.Array, totals: jax.Array, scales: jax.Array, offsets: jax.Array | None, format: Format
) -> jax.Array:
    """A span's share of the product, from the `sums` of its codes times inputs and the `totals` of those inputs."""
    factors = values.multipliers(scales, format)
    if isinstance(codebook_of(format.levels), IntegerCodes) and format.levels[0]:
        sums += totals * format.levels[0]
    if offsets is None:
        return sums * factors
    shifts = totals * offsets.astype(jnp.float32)
    return (sums - shifts) * factors if format.offsets_are_zeros else sums * factors + shifts


def _partial_sums(inputs: jax.Array, totals: jax.Array, weight: LocalWeight) -> jax.Array:
    """`inputs` are `[groups, spans, units, codes, rows, 1]`, and `totals` `[groups, spans, rows, 1]`."""
    stacked = weight.words.reshape(*inputs.shape[:3], -1, 1, weight.outputs)
    words = [stacked[:, :, :, index] for index in range(stacked.shape[3])]
    products = unit_products(words, [inputs[:, :, :, i] for i in range(inputs.shape[3])], weight.format)
    sums = unrolled_sum(products[:, :, unit] for unit in range(inputs.shape[2]))
    scales, offsets = jax.tree.map(lambda part: part[:, None, None], (weight.scales, weight.offsets))
    return scaled_sums(sums, totals, scales, offsets, weight.format)


def unrolled_sum(terms: Iterable[jax.Array]) -> jax.Array:
    """The sum as a chain of additions, which stays inside a loop."""
    return functools.reduce(operator.add, terms)


def _magnifications(format: Format) -> np.ndarray:
    """How much too large `_level` leaves each code of a unit."""
    codebook = codebook_of(format.levels)
    if isinstance(codebook, E2M1Codes):
        return np.full(period(format.bits), 2, np.float32)
    shifts = np.arange(period(format.bits)) * format.bits % WORD_BITS
    in_place = isinstance(codebook, IntegerCodes) & (shifts + format.bits < WORD_BITS)
    return np.where(in_place, 2.0**shifts, 1).astype(np.float32)


def _level(words: list[jax.Array], index: int, format: Format) -> jax.Array:
    """Code `index` of a unit's words, as a float32."""
    word, shift = divmod(index * format.bits, WORD_BITS)
    codebook, mask = codebook_of(format.levels), (1 << format.bits) - 1
    if isinstance(codebook, E2M1Codes):
        return _doubled_e2m1(words[word], shift)
    if isinstance(codebook, E4M3Codes):
        return small_float(words[word] >> shift, 4, 3)
    integers = isinstance(codebook, IntegerCodes)
    if shift + format.bits < WORD_BITS and integers:
        code = words[word] & (mask << shift)
    elif shift + format.bits <= WORD_BITS:  # x86 converts only signed integers in one step
        code = (words[word] >> shift) & mask
    else:
        code = (words[word] >> shift) | ((words[word + 1] << (WORD_BITS - shift)) & mask)
    return code.astype(jnp.int32).astype(jnp.float32) if integers else codebook.decode(code)


def _doubled_e2m1(word: jax.Array, shift: int) -> jax.Array:
    """Twice the level of the 4-bit float at `shift`, from a table that fits in one word.

    Both fields are cut from the word itself: by way of a shared code, it takes twice as long.
    """
    place = ((word >> (shift - 2)) if shift else (word << 2)) & 0b11100
    magnitude = ((np.uint32(0xC8643210) >> place) & 15).astype(jnp.int32).astype(jnp.float32)
    sign = (word << (WORD_BITS - 4 - shift)) & np.uint32(1 << 31)
    return lax.bitcast_convert_type(lax.bitcast_convert_type(magnitude, jnp.uint32) | sign, jnp.float32)
