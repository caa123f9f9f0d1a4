"""A few rows, each times its own expert, as one loop that reads the experts where they lie.

It is the loop of `fused`, with the rows outermost. Each line of a span is fetched by an operation of
its own, because XLA would first copy out an expert that many operations share.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from shardax.kernels.expert_tiles import expert_of_each_row, only_routed
from shardax.kernels.xla.fences import fenced
from shardax.kernels.xla.fused import scaled_sums, spread_inputs, unit_products, unrolled_sum
from shardax.quant.local_weight import LocalWeight

_DENSE_SPAN = 8
_ROWS_AT_ONCE = 16  # bounds the partial sums


def fused_grouped_product(x: jax.Array, w: LocalWeight | jax.Array, bounds: jax.Array) -> jax.Array:
    """`x` `[rows, in]` times `w` `[experts, in, out]`, in at least float32. Rows outside `bounds` give zeros."""
    product: Callable[..., jax.Array] = _packed if isinstance(w, LocalWeight) else _dense
    rows, experts = len(x), expert_of_each_row(bounds, len(x))
    steps = -(-rows // _ROWS_AT_ONCE)
    if steps == 1:
        y = product(x, w, experts)
    else:
        spare = -rows % steps
        batches = jnp.pad(x, ((0, spare), (0, 0))).reshape(steps, -1, x.shape[1])
        chosen = jnp.pad(experts, (0, spare)).reshape(steps, -1)
        y = lax.map(lambda batch: product(batch[0], w, batch[1]), (batches, chosen))
        y = y.reshape(rows + spare, -1)[:rows]
    return only_routed(y, bounds)


def _dense(x: jax.Array, w: jax.Array, experts: jax.Array) -> jax.Array:
    wide, span = jnp.result_type(x.dtype, w.dtype, jnp.float32), math.gcd(x.shape[1], _DENSE_SPAN)

    def partial_sums(inputs: jax.Array, w: jax.Array, experts: jax.Array) -> jax.Array:
        spans = w.reshape(len(w), -1, 1, span, w.shape[-1])
        return unrolled_sum(_line(spans, experts, i).astype(wide) * inputs[..., i, None] for i in range(span))

    return _total(fenced(partial_sums, x.astype(wide).reshape(len(x), -1, 1, span), w, experts))


def _packed(x: jax.Array, weight: LocalWeight, experts: jax.Array) -> jax.Array:
    return _total(fenced(_packed_partial_sums, *spread_inputs(x, weight), weight, experts))


def _packed_partial_sums(
    inputs: jax.Array, totals: jax.Array, weight: LocalWeight, experts: jax.Array
) -> jax.Array:
    _, groups, spans, units, codes = inputs.shape
    words = weight.words.reshape(len(weight.words), groups, spans, -1, weight.outputs)
    width = words.shape[3] // units

    def of_unit(unit: int) -> jax.Array:
        lines = [_line(words, experts, unit * width + index) for index in range(width)]
        return unit_products(lines, [inputs[..., unit, code, None] for code in range(codes)], weight.format)

    scales, offsets = jax.tree.map(
        lambda part: _line(part[:, :, None, None], experts, 0), (weight.scales, weight.offsets)
    )
    sums = unrolled_sum(map(of_unit, range(units)))
    return scaled_sums(sums, totals[..., None], scales, offsets, weight.format)


def _line(part: jax.Array, experts: jax.Array, index: int) -> jax.Array:
    """`part[experts, :, :, index]` of `[experts, groups, spans, lines, out]`, as a single gather."""
    sizes = (1, *part.shape[1:3], 1, part.shape[4])

    def of_row(expert: jax.Array) -> jax.Array:
        starts = [expert, *(jnp.int32(start) for start in (0, 0, index, 0))]
        return lax.dynamic_slice(part, starts, sizes, allow_negative_indices=False)[0, :, :, 0]

    return jax.vmap(of_row)(experts)


def _total(partial: jax.Array) -> jax.Array:
    return partial.reshape(len(partial), -1, partial.shape[-1]).sum(1)
