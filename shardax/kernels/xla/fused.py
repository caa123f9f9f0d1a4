"""Few rows times a packed weight on a CPU, as one loop that decodes each word in registers.

    words [groups, spans, units, width, out]    a unit is the fewest words that hold whole codes
      -> sum of code * x over each unit         unrolled, so `out` is the innermost, vectorized loop
      -> sum over the units of a span           unrolled too: a `reduce` would be run on its own
      -> times the scale, plus the offset       once a span, not once a weight
    partial sums [rows, groups, spans, out]     the only temporary, added up by a second loop

For integers that leaves a mask, a conversion and a multiply-add for each weight.

XLA fuses an expression into about 15 uses at most, and beyond that writes it to memory, which is
twenty times slower here. So no value between a word and its sum may be used twice.
"""

import functools
import math
import operator
import os
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardax.kernels.rounding import ceil_div
from shardax.kernels.xla.fences import fenced
from shardax.kernels.xla.unit_levels import UnitLevels, unit_levels
from shardax.quant.formats import WORD_BITS, period
from shardax.quant.local_weight import LocalWeight
from shardax.quant.values import multipliers

_MOST_UNROLLED_SUMS = 32


def fused_product(x: jax.Array, weight: LocalWeight, experts: jax.Array | None = None) -> jax.Array:
    """Returns `x` `[rows, in]` times `weight` `[in, out]`, or each row times its one of `experts`, in float32."""
    levels = unit_levels(weight.format, x.dtype)
    codes = period(weight.format.bits)  # in a unit
    units_per_group = weight.group_size // codes
    most_units = levels.most_units(len(x))
    units = max(count for count in range(1, most_units + 1) if units_per_group % count == 0)  # in a span
    spread = x.astype(jnp.float32).reshape(len(x), weight.groups, units_per_group // units, units, codes)
    corrections = (1 / levels.magnifications()).astype(np.float32)
    inputs = spread * corrections.reshape(1, 1, 1, 1, -1)
    totals = None  # the sum of each span's inputs, by which anything that is added to all codes is multiplied
    if levels.first or weight.offsets is not None:
        totals = spread.sum((3, 4))[..., None]
    gap = math.ceil(_overrun(spread.shape[:3]) * len(x) * weight.outputs / (units * codes))
    if gap:
        no_padding = [(0, 0, 0)] * 4
        inputs = lax.pad(inputs, 0.0, [(gap, len(x), 0), *no_padding])
    return fenced(_product_of(levels, gap), inputs, totals, weight, experts)


def _overrun(sizes: tuple[int, ...]) -> float:
    """Returns how far past its end a loop over `sizes` may seem to write, as a share of its length.

    Threads take equal parts of it, and the last is cut short. LLVM's check for overlap misses that, and if it
    finds the inputs beyond the end it runs scalar code, ten times slower. So the inputs keep this distance.
    """
    most = 0.0
    outer = 1
    threads = os.cpu_count() or 1
    for size in sizes:
        if outer < threads:
            beyond = max(-size % ceil_div(size, parts) for parts in range(1, threads + 1))
            most = max(most, beyond / (outer * size))
        outer *= size
    return most


@functools.cache  # so that XLA sees one function, and compiles it once for all layers of a shape
def _product_of(levels: UnitLevels, gap: int) -> Callable[..., jax.Array]:
    """Returns the loop, for inputs `[rows, groups, spans, units, codes]` that follow `gap` rows of padding."""

    def fused(
        inputs: jax.Array, totals: jax.Array | None, weight: LocalWeight, experts: jax.Array | None
    ) -> jax.Array:
        length, groups, spans, units, codes = inputs.shape
        rows = slice(0, None)
        if gap:  # there are also as many rows of padding after the inputs as there are inputs
            rows = slice(gap, (length + gap) // 2)
        width = codes * weight.format.bits // WORD_BITS
        format = weight.format
        words = weight.words.reshape(-1, groups, spans, units * width, weight.outputs)

        def products(lines: list[jax.Array], unit: int | slice) -> jax.Array:
            terms = (
                levels.level(lines, code) * inputs[rows, :, :, unit, code, None] for code in range(codes)
            )
            return levels.checked(unrolled_sum(terms), lines)

        def unit_sum(unit: int) -> jax.Array:
            lines = [gather_line(words, experts, unit * width + index) for index in range(width)]
            return products(lines, unit)

        def per_group(part: jax.Array) -> jax.Array:
            return gather_line(part.reshape(-1, groups, 1, 1, weight.outputs), experts, 0)

        if experts is None and not levels.reuses_values:  # written once, it compiles in half the time
            stacked = words.reshape(1, groups, spans, units, width, weight.outputs)
            together = products([stacked[..., index, :] for index in range(width)], slice(None))
            sums = unrolled_sum(together[..., unit, :] for unit in range(units))
        else:
            sums = unrolled_sum(map(unit_sum, range(units)))
        factors = multipliers(per_group(weight.scales), format)
        if totals is None:
            return sum_partials(sums * factors)
        if levels.first:
            sums = sums + totals * levels.first
        if weight.offsets is None:
            return sum_partials(sums * factors)
        shifts = totals * per_group(weight.offsets).astype(jnp.float32)
        if format.offsets_are_zeros:
            return sum_partials((sums - shifts) * factors)
        return sum_partials(sums * factors + shifts)

    return fused


def gather_line(part: jax.Array, experts: jax.Array | None, index: int) -> jax.Array:
    """Returns `part[experts, :, :, index]` of `[experts, groups, spans, lines, out]`, or that of its only matrix.

    Each line is fetched by a gather of its own, because XLA would first copy out an expert that many share.
    """
    if experts is None:
        return part[:, :, :, index]
    _, groups, spans, lines, outputs = part.shape
    within = jnp.arange(groups * spans, dtype=jnp.int32)[None] * lines + index
    starts = (experts[:, None] * (groups * spans * lines) + within).reshape(-1, 1)
    numbers = lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(0,), start_index_map=(0,))
    found = lax.gather(part.reshape(-1, outputs), starts, numbers, (1, outputs), mode="promise_in_bounds")
    return found.reshape(len(experts), groups, spans, outputs)


def sum_partials(partial: jax.Array) -> jax.Array:
    """Adds up partial sums `[rows, ..., out]` into `[rows, out]`."""
    partial = lax.optimization_barrier(partial).reshape(len(partial), -1, partial.shape[-1])
    count = partial.shape[1]
    if count > _MOST_UNROLLED_SUMS:
        return partial.sum(1)
    # For so few, XLA's library takes longer to start than a loop takes to add them.
    return unrolled_sum(partial[:, index] for index in range(count))


def unrolled_sum(terms: Iterable[jax.Array]) -> jax.Array:
    """Returns the sum as a chain of additions, which stays inside a loop."""
    return functools.reduce(operator.add, terms)
