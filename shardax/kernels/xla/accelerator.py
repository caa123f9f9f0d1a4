"""Packed products in plain XLA for a GPU or a TPU: the gradient, and whatever has no kernel.

    few rows     decode * x, summed over the inputs    a fusion for each row, which reads only packed words
    many rows    words[:, panel] -> dense panel        the only temporary, of a bounded size
                 -> the vendor's matmul                which gives a finished panel of the result

Every loop has a length that is known when it is compiled, so the host never waits for the device.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from shardax.kernels.expert_tiles import expert_of_each_row, only_routed
from shardax.kernels.xla.dense import dense_product
from shardax.quant.formats import WORD_BITS, period
from shardax.quant.local_weight import LocalWeight
from shardax.quant.values import grouped_values

PANEL_VALUES = 1 << 25
_PANEL_MULTIPLE = 256


def reduced_product(x: jax.Array, weight: LocalWeight, bounds: jax.Array | None) -> jax.Array:
    """A few rows `x` times `weight`, or with `bounds` each times its expert, in float32."""

    def of_row(row: jax.Array, expert: jax.Array | None) -> jax.Array:
        row, own = lax.optimization_barrier((row, weight))
        if expert is not None:
            own = own.map(lambda part: lax.dynamic_index_in_dim(part, expert, keepdims=False))
        dense = grouped_values(own)
        return (dense * row.astype(jnp.float32).reshape(*dense.shape[:-1], 1)).sum((0, 1, 2))

    # A row at a time: if several shared the decoded weight, XLA would write it out.
    experts = None if bounds is None else expert_of_each_row(bounds, len(x))
    y = lax.map(lambda each: of_row(*each), (x, experts))
    return y if bounds is None else only_routed(y, bounds)


def panel_product(x: jax.Array, weight: LocalWeight, *, transposed: bool, dtype: Any) -> jax.Array:
    """`x` `[rows, in]` times `weight`, or `x` `[rows, out]` times its transpose, in `dtype`."""
    # Decoding depends on the weight alone, so XLA might otherwise do it for every layer ahead of time.
    x, weight = lax.optimization_barrier((x, weight))

    def product(panel: LocalWeight) -> jax.Array:
        dense = grouped_values(panel).astype(x.dtype).reshape(panel.inputs, panel.outputs)
        return dense_product(
            x, lax.optimization_barrier(dense), transposed=transposed, on_cpu=False, dtype=dtype
        )

    length, grain, cut = weight.outputs, _PANEL_MULTIPLE, _columns
    if transposed:
        length, grain, cut = weight.inputs, weight.group_size if weight.groups > 1 else _PANEL_MULTIPLE, _rows
    grains = -(-length // grain)
    panels = -(-grains // max(1, PANEL_VALUES // (x.shape[1] * grain)))
    if panels == 1:
        return product(weight)
    size = -(-grains // panels) * grain

    def step(index: jax.Array, y: jax.Array) -> jax.Array:
        start = jnp.minimum(index * size, length - size)  # the last panel overlaps its neighbour
        return lax.dynamic_update_slice_in_dim(y, product(cut(weight, start, size)), start, 1)

    return lax.fori_loop(0, panels, step, jnp.zeros_like(x, dtype, (len(x), length)))


def _columns(weight: LocalWeight, start: jax.Array, size: int) -> LocalWeight:
    return weight.map(lambda part: lax.dynamic_slice_in_dim(part, start, size, 1))


def _rows(weight: LocalWeight, start: jax.Array, size: int) -> LocalWeight:
    bits, group_size = weight.format.bits, weight.group_size
    first_word = start // period(bits) * (period(bits) * bits // WORD_BITS)
    words = lax.dynamic_slice_in_dim(weight.words, first_word, size * bits // WORD_BITS)
    grouped = weight.scales, weight.offsets
    if weight.groups > 1:
        grouped = jax.tree.map(
            lambda part: lax.dynamic_slice_in_dim(part, start // group_size, size // group_size), grouped
        )
    return LocalWeight(words, *grouped, weight.format)
